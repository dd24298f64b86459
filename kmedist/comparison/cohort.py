"""The bags that are compared, with what is known of each: its side, group and covariates."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from kmedist.comparison.inputs import Side, as_one_bag
from kmedist.compute.execution import compute
from kmedist.data import Bags, Distributions
from kmedist.data.bag_table import group_names
from kmedist.data.covariates import covariate_table
from kmedist.data.points import Points
from kmedist.data.table import Table
from kmedist.errors import DataError, listing
from kmedist.tasks import infer_task
from kmedist.tasks.targets import numeric_labels, single_output

_MOST_CLASSES = 50
# Up to this many rows of two tables are held as one-point bags.
_MOST_LISTED_ROWS = 2**16
_TWO_SIDES = ["first", "second"]
_HALVES = ["lower", "upper"]


@dataclass(frozen=True, eq=False)
class Cohort:
    """One labelled collection, or two. The arrays run through the bags of all the ``parts``.

    Attributes
    ----------
    parts
        Each is in source order.
    side_names, sides
        The classes, the two collections, or the halves of a numeric label; and each bag's.
    ranks
        For a numeric label, each bag's rank, from 0 to 1.
    groups
        A code for each bag. A bag without a group has one of its own.
    are_rows
        Whether the parts are tables. Each large one is a single bag, and small ones are one-point
        bags.
    """

    parts: list[Distributions]
    side_names: list[str]
    sides: np.ndarray
    ranks: np.ndarray | None
    groups: np.ndarray
    covariates: pd.DataFrame
    are_rows: bool

    @classmethod
    def of(cls, sides: Sequence[Side], covariates: Sequence[str]) -> Self:
        parts = [part.in_source_order()[0] for part in _as_parts(sides, bool(covariates))]
        _refuse_bag_weights(parts)
        if len(parts) == 2:
            names = _TWO_SIDES
            codes = np.repeat([0, 1], [len(part) for part in parts])
            ranks = None
        else:
            names, codes, ranks = _sides_of_labels(parts[0])
        tables = [covariate_table(part, covariates) for part in parts]
        are_rows = all(map(_is_table, parts))
        table = pd.concat(tables, ignore_index=True)
        return cls(parts, names, codes, ranks, _group_codes(parts), table, are_rows)

    def __len__(self) -> int:
        return len(self.sides)

    @property
    def is_dealt(self) -> bool:
        """Whether these are two large tables, whose rows have to be dealt into batches."""
        return self.are_rows and len(self.parts) == len(self) == 2

    @property
    def ids(self) -> np.ndarray:
        return np.concatenate([part.ids.astype(object) for part in self.parts])

    @property
    def sizes(self) -> np.ndarray:
        return np.concatenate([part.sizes for part in self.parts])

    @property
    def side_sizes(self) -> list[int]:
        """The number of bags on each side, or of rows if the parts are tables."""
        return self.sizes.tolist() if self.is_dealt else np.bincount(self.sides).tolist()

    def by_part(self, values: np.ndarray) -> list[np.ndarray]:
        """Split values, one for each bag, among the parts."""
        return np.split(values, [len(part) for part in self.parts[:-1]])


def _is_table(part: Distributions) -> bool:
    return isinstance(part, Bags) and (len(part) == 1 or part.sizes.max() == 1)


def _as_parts(sides: Sequence[Side], has_covariates: bool) -> list[Distributions]:
    """The sides as bags. Two large tables become single bags, unless rows have more than values."""
    tables = [_plain_table(side) for side in sides]
    plain = [table for table in tables if table is not None]
    if len(plain) == 2 and not has_covariates and sum(map(len, plain)) > _MOST_LISTED_ROWS:
        return [as_one_bag(table) for table in plain]
    if len(plain) == 2:
        sides = [
            table if len(side) == 1 else side for side, table in zip(sides, plain, strict=True)
        ]
    parts = [side.as_bags() if isinstance(side, Table) else side for side in sides]
    are_points = {part.sizes.max() == 1 and isinstance(part, Bags) for part in parts}
    if len(are_points) > 1:
        raise DataError(
            "One sample is a table of points, and the other is not. Give both in the same form."
        )
    return parts


def _plain_table(side: Side) -> Table | None:
    """A side's points as a table, if they stand alone with no groups or weights."""
    if isinstance(side, Table):
        return side if side.groups is None and side.weights is None else None
    if not isinstance(side, Bags) or not _is_table(side) or side.points.has("words"):
        return None
    if len(side) == 1 and side.weights is not None and np.ptp(compute(side.weights)) > 0:
        raise DataError(
            "Points of unequal weight cannot be permuted fairly. Leave out the weights."
        )
    if len(side) > 1 and (side.groups is not None or side.bag_weights is not None):
        return None
    points = Points({"samples": side.samples}) if side.is_subset else side.points
    return Table.from_points(points, side.columns, recipe=side.recipe)


def _refuse_bag_weights(parts: Sequence[Distributions]) -> None:
    for part in parts:
        if part.bag_weights is not None and np.ptp(part.bag_weights) > 0:
            raise DataError(
                "Bags or rows of unequal weight cannot be permuted fairly. Leave out the weights."
            )


def _sides_of_labels(bags: Distributions) -> tuple[list[str], np.ndarray, np.ndarray | None]:
    """The sides' names, each bag's side, and any ranks."""
    if bags.labels is None:
        raise DataError(
            "There is nothing to compare these with. Give a second sample, or labels (label=, "
            "--label). To look at bags without labels, use bag_map."
        )
    labels = single_output(bags.labels)
    values, codes = np.unique(labels, return_inverse=True)
    if len(values) < 2:
        raise DataError(f"Every label is {str(values[0])!r}. A comparison needs two or more.")
    if len(values) > 2 and not infer_task(labels)[0].predicts_classes:
        numbers = pd.Series(numeric_labels(labels, bags.ids))
        ranks = (numbers.rank().to_numpy() - 0.5) / len(numbers)
        return _HALVES, (ranks > 0.5).astype(np.int64), ranks
    if len(values) > _MOST_CLASSES:
        raise DataError(
            f"The label has {len(values):,} classes, such as {listing(values, 3)}, and at most "
            f"{_MOST_CLASSES} can be compared. Check that it is the right column, or join some."
        )
    return [str(value) for value in values], codes, None


def _group_codes(parts: Sequence[Distributions]) -> np.ndarray:
    """Groups of one name are one group, on whichever side their bags lie."""
    names = [
        np.full(len(part), None) if part.groups is None else group_names(part.groups).astype(object)
        for part in parts
    ]
    codes, _ = pd.factorize(np.concatenate(names))
    is_alone = codes < 0
    codes[is_alone] = codes.max() + 1 + np.arange(is_alone.sum())
    return codes
