"""Bringing data that one preprocessor made to what another would have made of the same files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from kmedist.data.preprocessing.preprocessor import Preprocessor
from kmedist.data.preprocessing.steps import Impute, Indicate, OneHot, Step, Transform
from kmedist.errors import DataError, UnclearGapsError, listing, warn

_REMEDY = (
    "Read it with like= (the model or the earlier data), so that its gaps get the earlier means."
)


@dataclass(frozen=True)
class Refill:
    """Gaps that one step filled, and the mean that should have filled them."""

    filled_by: Impute
    mean: float


@dataclass(frozen=True)
class Conversion:
    """How each column of ``result`` is made from the columns of data that is preprocessed already.

    ``sources`` has the position of each in that data, or None for a category that it never has.
    ``transforms`` and ``refills`` are keyed by position in the result.
    """

    result: Preprocessor
    sources: tuple[int | None, ...]
    transforms: dict[int, Transform]
    refills: dict[int, Refill]

    @classmethod
    def between(cls, current: Preprocessor, wanted: Preprocessor) -> Self | None:
        """The conversion that comes nearest to ``wanted``, or None if there is nothing to do.

        Transforms can be added but not undone. ``require_alike`` refuses what still differs.
        """
        positions = {name: i for i, name in enumerate(current.output_columns)}
        original = current
        current = current.without(wanted.set_aside - set(wanted.columns))
        refills = _refills(current, wanted)
        replacements: list[Step] = [
            replace(refill.filled_by, mean=refill.mean) for refill in refills.values()
        ]
        wanted_encodings = wanted.steps_of(OneHot)
        for column, categories in current.categories.items():
            # Rare words that were pooled cannot be told apart again, nor are others pooled here.
            if column in wanted_encodings and column not in (*current.pooled, *wanted.pooled):
                wanted_encodings[column].warn_of_unseen(categories)
                replacements.append(wanted_encodings[column])
        result = current.with_steps(replacements).with_transforms_of(wanted)
        if _can_indicate(current, wanted):
            result = result.with_indicators(wanted.steps_of(Indicate))
        if result == original:
            return None

        added = {} if current.transforms else result.steps_of(Transform)
        names = result.output_columns
        return cls(
            result,
            sources=tuple(positions.get(name) for name in names),
            transforms={i: added[name] for i, name in enumerate(names) if name in added},
            refills={names.index(name): refill for name, refill in refills.items()},
        )

    @property
    def description(self) -> list[object]:
        """What it does, in plain values. Stored fingerprints rest on this form."""
        functions = {i: transform.function for i, transform in self.transforms.items()}
        origins = [(source, functions.get(i)) for i, source in enumerate(self.sources)]
        refills = [(i, (refill.filled_by.mean, refill.mean)) for i, refill in self.refills.items()]
        return [*origins, *refills]

    def apply(self, block: np.ndarray) -> np.ndarray:
        """Convert a block of rows."""
        converted = np.zeros((len(block), len(self.sources)), block.dtype)
        for i, source in enumerate(self.sources):
            if source is None:
                continue
            values = block[:, source]
            converted[:, i] = self.transforms[i].apply(values) if i in self.transforms else values
            if i in self.refills:
                converted[self._look_filled(block, i), i] = self.refills[i].mean
        return converted

    def count_filled(self, block: np.ndarray) -> np.ndarray:
        """How many rows of a block have the value that filled the gaps, for each refill."""
        return np.array([self._look_filled(block, i).sum() for i in self.refills])

    def require_recognisable(self, counts: np.ndarray, is_subset: bool) -> None:
        """Refuse unless the ``count_filled`` of all the rows are of gaps alone.

        Filled gaps are found again by their value, which is sound only if no measurement has that
        value too. How many of the gaps a subset of the rows should hold is not known.
        """
        unclear = []
        for refill, count in zip(self.refills.values(), counts, strict=True):
            if count and (is_subset or count != refill.filled_by.n_filled):
                unclear.append(refill.filled_by.column)
        if unclear:
            raise _refusal_of_means(unclear)

    def _look_filled(self, block: np.ndarray, position: int) -> np.ndarray:
        filling = block.dtype.type(self.refills[position].filled_by.mean)
        return block[:, self.sources[position]] == filling


def _can_indicate(current: Preprocessor, wanted: Preprocessor) -> bool:
    """Whether their marks of gaps differ, and each that is lacking would be all zeros."""
    own = current.steps_of(Indicate).keys()
    theirs = wanted.steps_of(Indicate).keys()
    fillings = current.steps_of(Impute)
    return own != theirs and all(
        column in fillings and fillings[column].n_filled == 0 for column in theirs - own
    )


def require_alike(current: Preprocessor, wanted: Preprocessor) -> None:
    """Refuse data whose weights, transforms or filled gaps differ from those of earlier data."""
    if bool(current.weight) != bool(wanted.weight):
        raise _refusal_of_option("weight", current.weight, wanted.weight)
    if current.transforms != wanted.transforms:
        raise _refusal_of_option("transform", current.transforms or None, wanted.transforms or None)
    if current.is_compensated != wanted.is_compensated:
        raise _refusal_of_option("compensate", current.is_compensated, wanted.is_compensated)
    for column in (*current.pooled, *wanted.pooled):
        own, theirs = (each.categories.get(column) for each in (current, wanted))
        if own and theirs and own != theirs:
            raise DataError(
                f"The rare values of {column!r} are pooled in another way than in the earlier "
                "data. Read this with like= (the model or the earlier data)."
            )
    uncounted = [
        step.column for step in _with_other_means(current, wanted) if step.n_filled is None
    ]
    if uncounted:
        warn(
            "own-means",
            f"Any gaps in {listing(uncounted)} were filled with this data's own means. {_REMEDY}",
        )
    misfilled = list(_refills(current, wanted))
    if misfilled:
        raise _refusal_of_means(misfilled)


def _with_other_means(current: Preprocessor, wanted: Preprocessor) -> list[Impute]:
    """The current steps that fill gaps with another value than the wanted ones do."""
    means = wanted.means
    steps = current.steps_of(Impute).values()
    return [step for step in steps if means.get(step.column, step.mean) != step.mean]


def _refills(current: Preprocessor, wanted: Preprocessor) -> dict[str, Refill]:
    """By column, the gaps that are known to have been filled with the wrong value."""
    means = wanted.means
    return {
        step.column: Refill(step, means[step.column])
        for step in _with_other_means(current, wanted)
        if step.n_filled
    }


def _refusal_of_option(name: str, current: object, wanted: object) -> DataError:
    return DataError(
        f"The earlier data was read with {name}={wanted!r}, and this with {name}={current!r}. "
        f"Read both in the same way: pass like= to the reader, or leave out --{name}."
    )


def _refusal_of_means(columns: Sequence[str]) -> DataError:
    error = UnclearGapsError(
        f"The gaps in {listing(columns)} were filled with this data's own means. {_REMEDY}"
    )
    error.columns = columns
    return error
