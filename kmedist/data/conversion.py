"""Bringing data that one preprocessor made to what another would have made of the same files.

This is what lets a model take data that was read without ``like=``, and lets two samples be
compared that were read apart.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from kmedist.data.lacking_columns import may_differ, require_fillable, warn_of_lacking
from kmedist.data.preprocessing import (
    GAP,
    MAX_PLAIN_CATEGORIES,
    Impute,
    Indicate,
    OneHot,
    Preprocessor,
    Transform,
    transform_columns,
    warn_of_new_gaps,
)
from kmedist.errors import DataError, UnclearGapsError, listing, warn

# A message lists the transforms of up to so many columns one by one.
_MAX_LISTED_TRANSFORMS = 8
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
    """How each output column of ``result`` is made from data that is preprocessed already.

    Attributes
    ----------
    result
        The preprocessor that describes the converted data.
    sources
        For each of its output columns, the positions of the data's columns that add up to it.
        There is none for a category that the data lacks, and several for one that it splits.
    transforms, refills
        What is then done to a column, by its position in the result.
    undone
        The columns whose ``lognorm`` is undone first, since it counted columns that are dropped.
    constants
        The value throughout each column that stands in for one that the data lacks.
    """

    result: Preprocessor
    sources: tuple[tuple[int, ...], ...]
    transforms: dict[int, Transform]
    refills: dict[int, Refill]
    undone: list[int]
    constants: dict[int, float]

    @classmethod
    def between(cls, current: Preprocessor, wanted: Preprocessor) -> Self | None:
        """Find the conversion that comes nearest to ``wanted``, or None if there is nothing to do.

        Transforms can be added but not undone. ``require_alike`` refuses what still differs.
        """
        kept = current.without(_needless_columns(current, wanted)).with_empty_text_of(wanted)
        lacking: list[str] = []
        if set(kept.columns) != set(wanted.columns) and may_differ(wanted, current.columns):
            kept, lacking = _with_wanted_columns(kept, wanted)
        refills = _refills(kept, wanted)
        fillings = [replace(refill.filled_by, mean=refill.mean) for refill in refills.values()]
        encodings = _reachable_encodings(kept, wanted)
        result = kept.with_steps([*fillings, *encodings]).with_transforms_of(wanted)
        if _can_indicate(kept, wanted):
            result = result.with_indicators(wanted.steps_of(Indicate))
        if result == current:
            return None

        categories = current.categories
        for encoding in encodings:
            encoding.warn_of_unseen(categories.get(encoding.column, ()))
        if wanted.findings.with_gaps is not None:
            unmarked = kept.steps_of(Indicate).keys() - result.steps_of(Indicate).keys()
            warn_of_new_gaps(sorted(unmarked))
        warn_of_lacking(lacking, "this data")
        redone = _with_changed_totals(current, result)
        added = redone if kept.transforms else result.steps_of(Transform)
        names = result.output_columns
        means = result.means
        stand_ins = {
            name: means[column] if name == column else 1.0
            for column in lacking
            for name in result.outputs_of(column)
        }
        return cls(
            result,
            sources=_sources(current, result),
            transforms={i: added[name] for i, name in enumerate(names) if name in added},
            refills={names.index(name): refill for name, refill in refills.items()},
            undone=[i for i, name in enumerate(names) if name in redone],
            constants={i: stand_ins[name] for i, name in enumerate(names) if name in stand_ins},
        )

    @property
    def description(self) -> list[object]:
        """What it does, in plain values. Stored fingerprints rest on this form."""
        functions = {i: transform.function for i, transform in self.transforms.items()}
        origins = [
            (sources[0] if len(sources) == 1 else sources or None, functions.get(i))
            for i, sources in enumerate(self.sources)
        ]
        refills = [(i, (refill.filled_by.mean, refill.mean)) for i, refill in self.refills.items()]
        return [*origins, *refills, *self.undone, *self.constants.items()]

    def apply(self, block: np.ndarray) -> np.ndarray:
        """Convert an (n, current columns) block to an (n, result columns) one."""
        converted = block.take(self._first_sources, axis=1)
        for i, sources in enumerate(self.sources):
            if len(sources) != 1:
                converted[:, i] = block[:, sources].sum(axis=1)
        # A filled gap must add nothing to its row's total.
        for i in self.refills:
            converted[self._look_filled(block, i), i] = 0
        if self.transforms:
            converted = self._transformed(converted)
        for i, refill in self.refills.items():
            converted[self._look_filled(block, i), i] = refill.mean
        converted[:, list(self.constants)] = list(self.constants.values())
        return converted

    @cached_property
    def _first_sources(self) -> np.ndarray:
        return np.array([sources[0] if sources else 0 for sources in self.sources])

    def _transformed(self, block: np.ndarray) -> np.ndarray:
        """Transform an (n, result columns) block, which is used up. Marked gaps stay marked."""
        is_gap = block == GAP
        block[is_gap] = 0
        block[:, self.undone] = np.expm1(block[:, self.undone])
        for i in np.flatnonzero((block < 0).any(axis=0)).tolist():
            if i in self.transforms and self.transforms[i].total is not None:
                raise DataError(
                    f"Column {self.transforms[i].column!r} has a negative value, and the earlier "
                    "data was read with lognorm, which takes counts. Give the raw counts."
                )
        transformed = transform_columns(block, self.transforms)
        transformed[is_gap] = GAP
        return transformed

    def count_filled(self, block: np.ndarray) -> np.ndarray:
        """Count, for each refill, the rows of a block that have the value that filled its gaps."""
        return np.array([self._look_filled(block, i).sum() for i in self.refills])

    def require_recognisable(self, counts: np.ndarray, is_subset: bool) -> None:
        """Refuse unless ``counts``, the sum of ``count_filled`` over all rows, are of gaps alone.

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
        [source] = self.sources[position]
        return block[:, source] == block.dtype.type(self.refills[position].filled_by.mean)


def _needless_columns(current: Preprocessor, wanted: Preprocessor) -> set[str]:
    """Name the columns that ``wanted`` lacks, and that one reading may use and another not."""
    many_valued = [
        name for name, words in current.categories.items() if len(words) > MAX_PLAIN_CATEGORIES
    ]
    return {*wanted.findings.set_aside, *many_valued} - set(wanted.columns)


def _with_wanted_columns(
    current: Preprocessor, wanted: Preprocessor
) -> tuple[Preprocessor, list[str]]:
    """Drop the columns of wide data that are not wanted, and add those that it lacks.

    Return the result, and the names of the latter.
    """
    present = set(current.columns)
    lacking = [name for name in wanted.columns if name not in present]
    # Finished numbers have a text column's categories, and not the column itself.
    lacking = [name for name in lacking if present.isdisjoint(wanted.outputs_of(name))]
    require_fillable(wanted, lacking, "This data")
    extra = present.difference(wanted.columns, wanted.output_columns)
    return current.without(extra).with_columns_of(wanted, set(lacking)), lacking


def _with_changed_totals(current: Preprocessor, result: Preprocessor) -> dict[str, Transform]:
    """Find, by column, the result's ``lognorm`` steps whose totals counted a dropped column."""
    steps = result.steps_of(Transform)
    dropped = [step for name, step in current.steps_of(Transform).items() if name not in steps]
    functions = {step.function for step in dropped if step.total is not None}
    return {name: step for name, step in steps.items() if step.function in functions}


def _reachable_encodings(current: Preprocessor, wanted: Preprocessor) -> list[OneHot]:
    """List the wanted encodings that the current ones can be turned into.

    Words that were pooled cannot be told apart again.
    """
    encodings = wanted.steps_of(OneHot)
    return [
        encodings[column]
        for column, step in current.steps_of(OneHot).items()
        if column in encodings and not step.is_pooled
    ]


def _sources(current: Preprocessor, result: Preprocessor) -> tuple[tuple[int, ...], ...]:
    """Find the current output columns that add up to each of the result's."""
    positions = {name: i for i, name in enumerate(current.output_columns)}
    categories = current.categories
    encodings = result.steps_of(OneHot)
    sources: list[tuple[int, ...]] = []
    for column in result.columns:
        outputs = result.outputs_of(column)
        if column not in encodings or column not in categories:
            sources += [(positions[name],) if name in positions else () for name in outputs]
            continue
        own = np.array([positions[name] for name in current.outputs_of(column)], int)
        targets = np.array(encodings[column].positions(categories[column]), int)
        sources += [tuple(own[targets == i].tolist()) for i in range(len(outputs))]
    return tuple(sources)


def _can_indicate(current: Preprocessor, wanted: Preprocessor) -> bool:
    """Say whether their marks of gaps differ, and each mark that is lacking would be all zeros."""
    own = current.steps_of(Indicate).keys()
    theirs = wanted.steps_of(Indicate).keys()
    fillings = current.steps_of(Impute)
    return own != theirs and all(
        column in fillings and fillings[column].n_filled == 0 for column in theirs - own
    )


def require_alike(current: Preprocessor, wanted: Preprocessor) -> None:
    """Refuse data whose weights, transforms or filled gaps differ from those of earlier data."""
    if (current.timing is None) != (wanted.timing is None):
        columns = [each.timing and each.timing.column for each in (current, wanted)]
        raise _refusal_of_option("time", *columns)
    if bool(current.weight) != bool(wanted.weight):
        raise _refusal_of_option("weight", current.weight, wanted.weight)
    if current.transforms != wanted.transforms:
        raise _refusal_of_option("transform", _transforms_of(current), _transforms_of(wanted))
    if current.is_compensated != wanted.is_compensated:
        raise _refusal_of_option("compensate", current.is_compensated, wanted.is_compensated)
    if current.alignment != wanted.alignment:
        batches = [each.alignment and each.alignment.column for each in (current, wanted)]
        if batches[0] != batches[1]:
            raise _refusal_of_option("batch", *batches)
        raise DataError(
            "These batches were aligned to another reference than the earlier data's. Read them "
            "with like= (the model or the earlier data), or without batch= (--batch)."
        )
    for column in (*current.pooled, *wanted.pooled):
        own = current.categories.get(column)
        theirs = wanted.categories.get(column)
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


def _transforms_of(preprocessor: Preprocessor) -> object:
    """Give the transforms for a message: by column, or in short if the columns are many."""
    transforms = preprocessor.transforms
    if len(transforms) <= _MAX_LISTED_TRANSFORMS:
        return transforms or None
    return f"{' and '.join(sorted(set(transforms.values())))} of {len(transforms):,} columns"


def _with_other_means(current: Preprocessor, wanted: Preprocessor) -> list[Impute]:
    """List the current steps that fill gaps with another value than the wanted ones do."""
    means = wanted.means
    steps = current.steps_of(Impute).values()
    return [step for step in steps if means.get(step.column, step.mean) != step.mean]


def _refills(current: Preprocessor, wanted: Preprocessor) -> dict[str, Refill]:
    """Find, by column, the gaps that are known to have been filled with the wrong value."""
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
