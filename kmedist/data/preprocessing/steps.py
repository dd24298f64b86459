"""The fitted steps of preprocessing. Each acts on one column."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np

from kmedist.errors import OptionError, listing, warn

# What fills a gap that has to be found again. Float32 holds it exactly, and no measurement has it.
GAP = -(2.0**100)
_AS_BOOLEANS = {"0": "false", "1": "true"}
_POOLED = "(other)"
# Each cycle's length in days.
_CYCLES = {"day": 1.0, "week": 7.0, "year": 365.2425}


@dataclass(frozen=True, eq=False)
class TextColumn:
    """A column of text, in which row i holds ``words[codes[i]]``. A code of −1 is a gap."""

    words: Sequence[str]
    codes: np.ndarray


ColumnValues: TypeAlias = np.ndarray | TextColumn


@dataclass(frozen=True)
class Step(ABC):
    """Something that is done to every value of the named column."""

    column: str

    def outputs(self, inputs: tuple[str, ...]) -> tuple[str, ...]:
        """The names of its columns, given those that the earlier steps made of this one."""
        return inputs

    @abstractmethod
    def apply(self, values: ColumnValues) -> np.ndarray:
        """The new values of n rows, as (n,) or as (n, output columns)."""


@dataclass(frozen=True)
class Transform(Step):
    """log(1 + x), or arcsinh(x / cofactor). ``function`` is as ``check_transform`` spells it."""

    function: str

    def apply(self, values: ColumnValues) -> np.ndarray:
        """A value outside the domain becomes infinite, so that it is not taken for a gap."""
        assert isinstance(values, np.ndarray)
        if self.function == "log1p":
            with np.errstate(divide="ignore"):
                return np.log1p(np.maximum(values, -1))
        return np.arcsinh(values / self._cofactor)

    def invert(self, values: np.ndarray) -> np.ndarray:
        """Transformed values in the units of their files again."""
        return np.expm1(values) if self.function == "log1p" else np.sinh(values) * self._cofactor

    @property
    def _cofactor(self) -> float:
        return float(self.function.removeprefix("arcsinh:"))


@dataclass(frozen=True)
class Calendar(Step):
    """Days since 1970 as they are, and as a point on the circle of each day, week and year.

    A gap lies at the circles' centres.
    """

    def outputs(self, inputs: tuple[str, ...]) -> tuple[str, ...]:
        waves = [f"{self.column} {cycle} {wave}" for cycle in _CYCLES for wave in ("sin", "cos")]
        return (self.column, *waves)

    def apply(self, values: ColumnValues) -> np.ndarray:
        assert isinstance(values, np.ndarray)
        angles = [2 * np.pi * (values % days) / days for days in _CYCLES.values()]
        waves = [np.nan_to_num(wave(angle)) for angle in angles for wave in (np.sin, np.cos)]
        return np.column_stack([values, *waves])


@dataclass(frozen=True)
class Indicate(Step):
    """Adds a column that is 1 where this one has a gap."""

    def outputs(self, inputs: tuple[str, ...]) -> tuple[str, ...]:
        return (*inputs, f"{self.column} is missing")

    def apply(self, values: ColumnValues) -> np.ndarray:
        assert isinstance(values, np.ndarray)
        return np.column_stack([values, np.isnan(values if values.ndim == 1 else values[:, 0])])


@dataclass(frozen=True)
class Impute(Step):
    """Fills gaps with the column's mean, which is taken after any transform.

    ``n_filled`` counts the gaps that it filled in the data that carries it. It is None for stores
    of version 0.1, which do not say.
    """

    mean: float
    n_filled: int | None = 0

    def apply(self, values: ColumnValues) -> np.ndarray:
        assert isinstance(values, np.ndarray)
        return np.nan_to_num(values, nan=self.mean)


@dataclass(frozen=True)
class OneHot(Step):
    """Gives each category a column of 0 and 1. A gap has 0 in all of them.

    So has any other word, unless it ``is_pooled``: then the last category takes all those.
    """

    categories: tuple[str, ...]
    is_pooled: bool = False

    @classmethod
    def pooling(cls, column: str, apart: Sequence[str]) -> Self:
        return cls(column, (*(word for word in apart if word != _POOLED), _POOLED), is_pooled=True)

    def outputs(self, inputs: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(f"{self.column}={category}" for category in self.categories)

    def apply(self, values: ColumnValues) -> np.ndarray:
        assert isinstance(values, TextColumn)
        positions = {category: i for i, category in enumerate(self.categories)}
        otherwise = len(self.categories) - 1 if self.is_pooled else -1
        word_positions = [positions.get(self.spelling(word), otherwise) for word in values.words]
        # The last entry is the one that a gap's code picks.
        row_positions = np.array([*word_positions, -1])[values.codes]
        rows = np.flatnonzero(row_positions >= 0)
        indicators = np.zeros((len(row_positions), len(self.categories)), bool)
        indicators[rows, row_positions[rows]] = True
        return indicators

    def spelling(self, word: str) -> str:
        """A word as the categories have it. Where those are true and false, so are 1 and 0."""
        is_boolean = 0 < len(self.categories) <= 2 and {*self.categories} <= {"false", "true"}
        return _AS_BOOLEANS.get(word, word) if is_boolean else word

    def warn_of_unseen(self, words: Iterable[str]) -> None:
        """Warn if new data has words that are not among the categories."""
        unseen = set(map(self.spelling, words)) - set(self.categories)
        if unseen and not self.is_pooled:
            warn(
                "unseen-category",
                f"Column {self.column!r} has {listing(sorted(unseen))}, which the earlier data "
                "lacked. Such rows count as having none of its values.",
            )


def check_transform(text: str) -> str:
    """The one spelling of a transform that a user named: ``log1p``, or ``arcsinh:<cofactor>``."""
    name, _, argument = text.lower().replace(" ", "").partition(":")
    if name == "log1p" and not argument:
        return name
    try:
        cofactor = float(argument or 1)
    except ValueError:
        cofactor = math.nan
    if name in ("arcsinh", "asinh") and 0 < cofactor < math.inf:
        return f"arcsinh:{cofactor!r}".removesuffix(".0")
    raise OptionError(
        f"A transform is log1p, or arcsinh with a positive cofactor as in arcsinh:5, not {text!r}."
    )
