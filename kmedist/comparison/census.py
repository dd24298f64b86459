"""Counting all the points in the regions: each bag's shares, and what the regions are made of."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from kmedist.comparison.categories import Categories, cut_with_kept, holds_numbers, kept_by_all
from kmedist.comparison.cohort import Cohort
from kmedist.comparison.regions import Atlas
from kmedist.compute.graphs import add_task, add_value, unique_name
from kmedist.data import Distributions
from kmedist.data.points import Chunk, Piece
from kmedist.store.checkpoints import resumable_rows

# Whole numbers with more values than this are measurements, and no clusters' numbers.
_MAX_NUMBERED_CATEGORIES = 50
_MIN_LISTED_SHARE = 0.05
# A kept column of numbers marks a region that lies so many standard deviations from the rest.
_MIN_MARKER_SHIFT = 0.8
_COMPOSITION = {"region": int, "column": object, "category": object} | dict.fromkeys(
    ("share", "share_of_all", "recall"), float
)


class Census(NamedTuple):
    """Each bag's ``shares`` in the regions, as (bags, regions), which are NaN if it has no rows.

    ``composition`` is that of ``Differences``. ``markers`` has, for each region, the kept columns
    of numbers in which it is high or low.
    """

    shares: np.ndarray
    composition: pd.DataFrame
    markers: list[list[str]]


@dataclass(frozen=True, eq=False)
class _Counter:
    """What is summed in each piece: by region, the kept ``categories`` and ``numbers``."""

    atlas: Atlas
    categories: list[Categories]
    numbers: list[str]

    @property
    def columns(self) -> list[str]:
        return [*(each.column for each in self.categories), *self.numbers]

    @property
    def widths(self) -> list[int]:
        """A sum for each category, the blanks and the changes within bags; and three moments."""
        return [len(each.names) + 2 for each in self.categories] + [3] * len(self.numbers)


def take_census(atlas: Atlas, cohort: Cohort) -> Census:
    """Make one pass over all the cohort's points, unless there are no regions."""
    n_regions = len(atlas.regions)
    if not n_regions:
        return Census(np.zeros((len(cohort), 0)), _composition([]), [])
    counter = _counter(atlas, cohort.parts)
    by_part = [_count(counter, part) for part in cohort.parts]
    shares = np.vstack([shares for shares, _ in by_part])
    shares[cohort.sizes == 0] = np.nan
    totals = np.sum([totals for _, totals in by_part], axis=0)
    by_column = np.split(totals, np.cumsum(counter.widths), axis=1)

    rows = []
    for categories, sums in zip(counter.categories, by_column, strict=False):
        # A column with one value in each bag names donors or batches, and no kind of point.
        if cohort.are_rows or sums[:, -1].any():
            rows += _commonest(categories, sums[:, :-1])
    markers: list[list[str]] = [[] for _ in range(n_regions)]
    for name, moments in zip(counter.numbers, by_column[len(counter.categories) :], strict=False):
        for own, shift in zip(markers, _shifts(moments), strict=True):
            if abs(shift) > _MIN_MARKER_SHIFT:
                own.append(f"{'high' if shift > 0 else 'low'} {name}")
    return Census(shares, _composition(rows), markers)


def _counter(atlas: Atlas, parts: Sequence[Distributions]) -> _Counter:
    """Sort the kept columns into categories and numbers. Ids and the like are neither."""
    categories = []
    numbers = []
    for name in kept_by_all(parts):
        found = Categories.from_kept(parts, name)
        is_numeric = all(holds_numbers(part, name) for part in parts)
        if found and not (is_numeric and len(found.names) > _MAX_NUMBERED_CATEGORIES):
            categories.append(found)
        elif is_numeric:
            numbers.append(name)
    return _Counter(atlas, categories, numbers)


def _count(counter: _Counter, part: Distributions) -> tuple[np.ndarray, np.ndarray]:
    """Sum a part's (bags, regions) shares, and its kept columns as (1 + regions, widths)."""
    graph, pieces = cut_with_kept(part, counter.columns)
    name = unique_name("census")
    shared = add_value(graph, unique_name("counter"), counter)
    keys = [
        add_task(graph, (name, i), _count_piece, shared, *chunks, piece=piece)
        for i, (piece, chunks) in enumerate(pieces)
    ]

    def identify() -> object:
        sizes = [piece.n_rows for piece, _ in pieces]
        return "census", part.fingerprint(), counter.atlas.identity, sizes

    n_regions = len(counter.atlas.regions)
    shares = np.zeros((len(part), n_regions))
    totals = np.zeros((1 + n_regions, sum(counter.widths)))
    for bags, of_bags, of_pieces in resumable_rows(graph, keys, "Counting regions", identify):
        np.add.at(shares, bags, of_bags)
        totals = sum(of_pieces, totals)
    return shares, totals


def _count_piece(
    counter: _Counter, chunk: Chunk, *kept: np.ndarray, piece: Piece
) -> list[np.ndarray]:
    """Give a piece's bags, their weights in each region, and one row of its kept columns' sums."""
    block = piece.block(chunk)
    atlas = counter.atlas
    n_rows = 1 + len(atlas.regions)
    bags = piece.first_bag + np.arange(piece.n_bags)
    if not kept:
        return [bags, atlas.sums(block), np.zeros((1, n_rows, 0))]
    regions = atlas.assign_rows(block).astype(np.int64)
    owners = np.repeat(np.arange(piece.n_bags), piece.sizes)

    def by_region(codes: np.ndarray, count: int) -> np.ndarray:
        return np.bincount(regions * count + codes, block.weights, n_rows * count).reshape(
            -1, count
        )

    sums = []
    for categories, values in zip(counter.categories, kept, strict=False):
        codes = categories.codes(piece.take(values))
        n_changes = np.count_nonzero(np.diff(codes)[np.diff(owners) == 0])
        sums += [by_region(codes + 1, 1 + len(categories.names)), np.full((n_rows, 1), n_changes)]
    for values in kept[len(counter.categories) :]:
        numbers = piece.take(values).astype(np.float64)
        is_known = np.isfinite(numbers)
        for power in range(3):
            terms = (block.weights * numbers**power)[is_known]
            sums.append(np.bincount(regions[is_known], terms, n_rows)[:, None])
    # A Gaussian is described by its mean, but shared among the regions by its whole mass.
    are_points = block.covariances is None
    of_bags = by_region(owners, piece.n_bags)[1:].T if are_points else atlas.sums(block)
    return [bags, of_bags, np.hstack(sums)[None]]


def _commonest(categories: Categories, weights: np.ndarray) -> list[tuple[object, ...]]:
    """List each region's main categories, given (1 + regions, 1 + categories) ``weights``."""
    shares = (weights / weights.sum(axis=1, keepdims=True).clip(1e-300))[1:, 1:]
    totals = weights.sum(axis=0)[1:]
    return [
        (
            region + 1,
            categories.column,
            categories.names[code],
            shares[region, code],
            totals[code] / weights.sum(),
            weights[region + 1, code + 1] / totals[code],
        )
        for region, code in np.argwhere(shares >= _MIN_LISTED_SHARE)
    ]


def _composition(rows: list[tuple[object, ...]]) -> pd.DataFrame:
    table = pd.DataFrame(rows, columns=list(_COMPOSITION)).astype(_COMPOSITION)
    return table.sort_values(["region", "share"], ascending=[True, False], ignore_index=True)


def _shifts(moments: np.ndarray) -> np.ndarray:
    """Give each region's mean less the other points', in the standard deviation of all.

    ``moments`` is (1 + regions, 3): the weight, and the sums of the values and of their squares.
    """
    total = moments.sum(axis=0)
    inside = moments[1:]
    outside = total - inside
    with np.errstate(divide="ignore", invalid="ignore"):
        variance = total[2] / total[0] - (total[1] / total[0]) ** 2
        shifts = (inside[:, 1] / inside[:, 0] - outside[:, 1] / outside[:, 0]) / np.sqrt(variance)
        # A constant column's variance is rounding.
        return np.where(np.isfinite(shifts) & (variance > 1e-12 * total[2] / total[0]), shifts, 0)
