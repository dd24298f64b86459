"""The exceptions and warnings that kmedist raises."""

import numbers
import re
import secrets
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol, runtime_checkable

from kmedist import context

# What a terminal would act on: control characters but for tab and newline, and those that
# reorder a line or end it.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class KmedistError(Exception):
    """Base of every error that a user can cause. The message names the cause and the remedy.

    ``code`` names its kind, and ``retryable`` says whether running the same job again may succeed.

    Examples
    --------
    >>> from kmedist import RBF
    >>> try:
    ...     RBF(-1)
    ... except KmedistError as error:
    ...     print(error.code, error.retryable)
    bad-option False
    """

    code = "error"
    retryable = False

    def __str__(self) -> str:
        return printable(super().__str__())


class DataError(KmedistError, ValueError):
    """The data cannot be used as it is."""

    code = "bad-data"


class BagIndexError(DataError, IndexError):
    """An index does not pick out bags."""


class UnclearGapsError(DataError):
    """The gaps of some ``columns`` were filled, and cannot be found again."""

    columns: Sequence[str] = ()


class DataTypeError(DataError, TypeError):
    """A value is of a type that cannot be a number."""


class OptionError(KmedistError, ValueError):
    """An argument has a value that is not allowed, or conflicts with another."""

    code = "bad-option"


class StoreError(KmedistError):
    """A store is absent, unfinished or damaged, or holds something else."""

    code = "bad-store"


class StorageError(StoreError):
    """The disk or object store failed. Running the job again resumes it."""

    code = "storage-failed"
    retryable = True


class ClusterError(KmedistError):
    """The cluster is set up wrongly."""

    code = "bad-cluster"


class ClusterUnavailableError(ClusterError):
    """The scheduler or the workers cannot be reached at the moment."""

    code = "cluster-unavailable"
    retryable = True


class KmedistWarning(UserWarning):
    """A result that deserves a second look. ``code`` names the kind of concern.

    Examples
    --------
    >>> from kmedist import squash_rows
    >>> with warnings.catch_warnings(record=True) as caught:
    ...     warnings.simplefilter("always", KmedistWarning)
    ...     coreset = squash_rows([[0.0], [1.0]], 5)
    >>> caught[0].message.code
    'nothing-to-squash'
    """

    def __init__(self, message: str, code: str = "warning") -> None:
        super().__init__(printable(message))
        self.code = code


def warn(code: str, message: str) -> None:
    """Warn of a result that deserves a second look. ``code`` names the kind of concern."""
    emit(KmedistWarning(message, code), stacklevel=4)


def emit(warning: KmedistWarning, stacklevel: int = 3) -> None:
    """Record a warning for whoever collects them, and show it unless warnings are withheld."""
    run = context.current()
    for record in run.warning_records:
        if str(warning) not in map(str, record):
            record.append(warning)
    if run.shows_warnings:
        warnings.warn(warning, stacklevel=stacklevel)


@contextmanager
def recording_warnings() -> Iterator[list[KmedistWarning]]:
    """Collect kmedist's warnings, each once, as well as showing them."""
    record: list[KmedistWarning] = []
    with context.using(warning_records=(*context.current().warning_records, record)):
        yield record


@contextmanager
def withholding_warnings() -> Iterator[list[KmedistWarning]]:
    """Collect kmedist's warnings in place of showing them."""
    record: list[KmedistWarning] = []
    with context.using(warning_records=(record,), shows_warnings=False):
        yield record


def printable(text: str) -> str:
    """Spell out control characters, so that a file's text cannot clear or recolour a terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def listing(items: Iterable[object], limit: int = 8) -> str:
    """Quote the first few items for a message."""
    items = list(items)
    shown = ", ".join(repr(str(item)) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    """Refuse an argument that is none of the choices."""
    if not isinstance(value, str) or value not in choices:
        raise OptionError(f"{name} must be one of {listing(choices)}, not {value!r}.")


def check_integer(name: str, value: object, minimum: int = 1) -> int:
    """Return an argument as an int. Refuse all but a whole number of at least ``minimum``."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise OptionError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def check_positive(name: str, value: object) -> float:
    """Return an argument as a float. It must be positive, and small enough to be squared."""
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not 0 < float(value) < 1e150
    ):
        raise OptionError(f"{name} must be a finite, positive number, not {value!r}.")
    return float(value)


def check_dtype(dtype: object) -> str:
    """Return "float32" or "float64", from any of NumPy's spellings of those types."""
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype)
    check_choice("dtype", name, ("float32", "float64"))
    return name


@runtime_checkable
class _RandomGenerator(Protocol):
    """NumPy's ``Generator`` or ``RandomState``. The command starts without importing NumPy."""

    def bytes(self, length: int) -> bytes: ...


def check_seed(random_state: object) -> int:
    """Return a whole number, from any of scikit-learn's spellings of a seed."""
    if random_state is None:
        return secrets.randbelow(2**31)
    if isinstance(random_state, _RandomGenerator):
        return int.from_bytes(random_state.bytes(3))
    return check_integer("random_state", random_state, 0)
