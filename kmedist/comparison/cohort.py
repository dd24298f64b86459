"""The bags that are compared, with what is known of each: its side, its group and its covariates.

A *side* is one of the things that are set against each other: one of two samples, a class, or a
half of a numeric label or of the risks. A *part* is one of the one or two collections that hold
the bags.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from kmedist.comparison.labelling import Kind, labelling_like, labelling_of
from kmedist.comparison.sides import Side, as_one_bag
from kmedist.compute.execution import compute
from kmedist.data import Bags, Distributions
from kmedist.data.bag_table import group_names
from kmedist.data.batches import with_batch
from kmedist.data.covariates import covariate_table
from kmedist.data.events import Events
from kmedist.data.points import Points
from kmedist.data.table import Table
from kmedist.errors import DataError
from kmedist.learn.permutation.exchange import label_codes

# Up to this many rows of two tables are held as one-point bags.
_MAX_LISTED_ROWS = 2**16


@dataclass(frozen=True, eq=False)
class Cohort:
    """One labelled collection, or two. Each array has an entry for every bag of all the ``parts``.

    Attributes
    ----------
    parts : list of Distributions
        The collections, each in source order.
    kind, side_names, sides, scores
        Those of the bags' ``Labelling``.
    groups : ndarray
        Each bag's ``group_codes``.
    covariates : DataFrame
        A column for each covariate.
    are_rows : bool
        Whether the parts are tables. Two large tables are each held as a single bag, which takes no
        memory for each row. Smaller ones are held as one-point bags.
    """

    parts: list[Distributions]
    kind: Kind
    side_names: list[str]
    sides: np.ndarray
    scores: np.ndarray | None
    groups: np.ndarray
    covariates: pd.DataFrame
    are_rows: bool

    @classmethod
    def from_sides(
        cls,
        sides: Sequence[Side],
        covariates: Sequence[str],
        like: tuple[Kind, list[str]] | None = None,
    ) -> Self:
        """Lay out one labelled collection or table, or two, with the named ``covariates``.

        ``like`` has the kind and the sides' names of an earlier comparison, which must fit.
        """
        covariates = with_batch(covariates, sides[0])
        parts = [part.in_source_order()[0] for part in _as_parts(sides, bool(covariates))]
        for part in parts:
            require_equal_bag_weights(part)
        groups = group_codes(parts)
        labelling = labelling_like(parts, groups, *like) if like else labelling_of(parts, groups)
        tables = [covariate_table(part, covariates) for part in parts]
        are_rows = all(map(is_table, parts))
        table = pd.concat(tables, ignore_index=True)
        return cls(parts, *labelling, groups, table, are_rows)

    def __len__(self) -> int:
        return len(self.sides)

    @property
    def is_batched(self) -> bool:
        """Whether these are two large tables, whose rows have to be dealt into batches."""
        return self.are_rows and len(self.parts) == len(self) == 2

    @property
    def ids(self) -> np.ndarray:
        return np.concatenate([part.ids.astype(object) for part in self.parts])

    @property
    def sizes(self) -> np.ndarray:
        """Each bag's number of rows, which for events may be 0."""
        return np.concatenate(
            [part.counts for part in self.events] or [part.sizes for part in self.parts]
        )

    @property
    def events(self) -> list[Events]:
        """The parts if they are events, and else none."""
        return [part for part in self.parts if isinstance(part, Events)]

    @property
    def side_rows(self) -> list[int]:
        """The number of rows on each side."""
        return np.bincount(self.sides, self.sizes).astype(np.int64).tolist()

    @property
    def side_sizes(self) -> list[int]:
        """The number of bags on each side, or of rows if the parts are tables."""
        return self.sizes.tolist() if self.is_batched else np.bincount(self.sides).tolist()

    @property
    def label_codes(self) -> np.ndarray:
        """A code for each bag's label: its side, or the rank of its score."""
        return self.sides if self.scores is None else label_codes(self.scores)


def split_by_part(values: np.ndarray, parts: Sequence[Distributions]) -> list[np.ndarray]:
    """Split an array that has an entry for each bag of all the ``parts`` into one for each part."""
    return np.split(values, [len(part) for part in parts[:-1]])


def group_codes(parts: Sequence[Distributions], sort: bool = False) -> np.ndarray:
    """Number the groups of all the parts' bags from 0, in order of appearance or of their names.

    Groups of one name are one group, in whichever part their bags lie. A bag without a group gets a
    code of its own.
    """
    names = [
        np.full(len(part), None) if part.groups is None else group_names(part.groups).astype(object)
        for part in parts
    ]
    codes, _ = pd.factorize(np.concatenate(names), sort=sort)
    is_alone = codes < 0
    codes[is_alone] = codes.max() + 1 + np.arange(is_alone.sum())
    return codes


def is_table(part: Distributions) -> bool:
    """Tell whether a collection is only rows of a table: a single bag, or bags of one point."""
    if isinstance(part, Events):
        return False
    return isinstance(part, Bags) and (len(part) == 1 or part.sizes.max() == 1)


def has_exchangeable_rows(part: Distributions) -> bool:
    """Tell whether a collection is a table whose rows can be permuted singly: it has no groups."""
    return is_table(part) and (len(part) == 1 or part.groups is None)


def require_equal_bag_weights(part: Distributions) -> None:
    """Refuse bags of unequal weight, which are not exchangeable."""
    if part.bag_weights is not None and np.ptp(part.bag_weights) > 0:
        raise DataError(
            "Bags or rows of unequal weight cannot be permuted fairly. Leave out the weights."
        )


def require_equal_point_weights(table: Bags) -> None:
    """Refuse a single bag whose points differ in weight, since its points are to be permuted."""
    if len(table) == 1 and table.weights is not None and np.ptp(compute(table.weights)) > 0:
        raise DataError(
            "Points of unequal weight cannot be permuted fairly. Leave out the weights."
        )


def require_same_form(parts: Sequence[Distributions]) -> None:
    """Refuse to compare one-point bags with anything else."""
    are_points = {is_table(part) and part.sizes.max() == 1 for part in parts}
    if len(are_points) > 1:
        raise DataError(
            "One sample is a table of points, and the other is not. Give both in the same form."
        )


def _as_parts(sides: Sequence[Side], has_covariates: bool) -> list[Distributions]:
    """Turn the sides into bags. Two large tables without covariates become single bags."""
    tables = [_plain_table(side) for side in sides]
    plain = [table for table in tables if table is not None]
    if len(plain) == 2 and not has_covariates and sum(map(len, plain)) > _MAX_LISTED_ROWS:
        return [as_one_bag(table) for table in plain]
    if len(plain) == 2:
        sides = [
            table if len(side) == 1 else side for side, table in zip(sides, plain, strict=True)
        ]
    parts = [side.as_bags() if isinstance(side, Table) else side for side in sides]
    require_same_form(parts)
    return parts


def _plain_table(side: Side) -> Table | None:
    """View a side's points as a table. Return None unless they have no groups and no weights."""
    if isinstance(side, Table):
        return side if side.groups is None and side.weights is None else None
    if not isinstance(side, Bags) or not has_exchangeable_rows(side) or side.points.has("words"):
        return None
    require_equal_point_weights(side)
    if len(side) > 1 and side.bag_weights is not None:
        return None
    points = Points({"samples": side.samples}) if side.is_subset else side.points
    return Table.from_points(points, side.columns, recipe=side.recipe)
