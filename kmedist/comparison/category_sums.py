"""Summing every column over each unit's points of each category, in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from kmedist.comparison.categories import Categories, cut_with_kept
from kmedist.comparison.coding import Coding
from kmedist.comparison.units import Units
from kmedist.compute.graphs import add_task, add_value, unique_name
from kmedist.compute.progress import Stage
from kmedist.data import Distributions
from kmedist.data.points import Chunk, Piece, offsets_of
from kmedist.data.reduction import Pools
from kmedist.errors import DataError
from kmedist.kernels import Block
from kmedist.store.checkpoints import sum_blocks

# The client holds these sums, and three copies of them while it permutes.
_MAX_SUMS = 2**28
_STAGE = Stage("Comparing within categories", is_long=True)


class CategorySums(NamedTuple):
    """Weighted sums of the *measures*: each number in its own units, and then each coordinate.

    Attributes
    ----------
    totals : dict of ndarray of shape (categories, 2 + measures)
        By unit, the sums of the weights, of their squares, and of the measures. A gap adds 0.
    gaps : dict of ndarray of shape (categories, columns of numbers)
        By unit, the weight of the gaps. Units without any are left out.
    squares : ndarray of shape (categories, measures)
        The sums of the measures' squares, over all the units.
    """

    totals: dict[int, np.ndarray]
    gaps: dict[int, np.ndarray]
    squares: np.ndarray


@dataclass(frozen=True, eq=False)
class _Job:
    coding: Coding
    categories: Categories
    pools: Pools
    # The unit of the first pool.
    first_unit: int


def sum_by_category(
    parts: Sequence[Distributions], units: Units, coding: Coding, categories: Categories
) -> CategorySums:
    """Make the pass. A task holds sums only for the units that its piece has points of."""
    n_sums = len(units) * len(categories.names) * _n_measures(coding)
    if n_sums > _MAX_SUMS:
        raise DataError(
            f"{len(coding.columns):,} columns within {len(categories.names)} categories of "
            f"{len(units):,} bags would take {32 * n_sums / 2**30:.0f} GB. Choose fewer columns "
            "(columns=, --columns), such as the variable genes, or join some categories."
        )
    totals: dict[int, np.ndarray] = {}
    gaps: dict[int, np.ndarray] = {}
    squares = []
    first_unit = 0
    for part, pools in zip(parts, units.pools(parts), strict=True):
        own = CategorySums(*_sum_part(part, _Job(coding, categories, pools, first_unit)))
        # Each unit lies in one part.
        totals |= own.totals
        gaps |= own.gaps
        squares.append(own.squares)
        if units.of_bags is None:
            first_unit += pools.count
    return CategorySums(totals, gaps, np.sum(squares, axis=0))


def _n_measures(coding: Coding) -> int:
    return len(coding.numbers) + len(coding.coordinate_owners)


def _sum_part(part: Distributions, job: _Job) -> CategorySums:
    is_kept = job.categories.position is None
    graph, pieces = cut_with_kept(part, [job.categories.column] if is_kept else [])
    name = unique_name("by-category")
    shared = add_value(graph, unique_name("category-job"), job)
    starts = offsets_of(np.array([piece.n_rows for piece, _ in pieces])).tolist()
    keys = [
        add_task(graph, (name, i), _sum_piece, shared, *chunks, piece=piece, first_row=starts[i])
        for i, (piece, chunks) in enumerate(pieces)
    ]

    def identify() -> object:
        return part.fingerprint(), job.coding.identity, job.categories, job.pools, starts

    return sum_blocks(graph, keys, _STAGE, identify)


def _sum_piece(
    job: _Job, chunk: Chunk, kept: np.ndarray | None = None, *, piece: Piece, first_row: int
) -> CategorySums:
    """Sum one piece, a strip at a time. A Gaussian counts as its mean."""
    coding = job.coding
    block = piece.block(chunk)
    pools, places = np.unique(job.pools.assign(piece, first_row), return_inverse=True)
    of_kept = None if kept is None else job.categories.codes(piece.take(kept))
    n_categories = len(job.categories.names)
    totals = np.zeros((len(pools), n_categories, 2 + _n_measures(coding)))
    gaps = np.zeros((len(pools), n_categories, len(coding.numbers)))
    squares = np.zeros((n_categories, _n_measures(coding)))

    stop = 0
    means = Block(block.points, block.weights, block.offsets, words=block.words)
    for _, strip in coding.strips(means):
        rows = slice(stop, stop + len(strip))
        stop = rows.stop
        codes = coding.codes(strip.points)
        if of_kept is None:
            of_rows = codes[:, job.categories.position].astype(np.int64) - 1
        else:
            of_rows = of_kept[rows]
        is_used = (of_rows >= 0) & (pools[places[rows]] >= 0)
        weights = strip.weights * is_used
        of_rows = of_rows.clip(0)
        keys = places[rows] * n_categories + of_rows
        numbers = coding.in_own_units(strip.points)
        values = np.column_stack([is_used, weights, numbers, coding.coordinates(codes)])
        _add_by_key(totals, keys, weights, values)
        _add_by_key(squares, of_rows, weights, np.square(values[:, 2:]))
        is_gap = codes[:, : len(coding.numbers)] == 0
        if is_gap.any():
            _add_by_key(gaps, keys, weights, is_gap)

    units = {job.first_unit + int(pool): i for i, pool in enumerate(pools) if pool >= 0}
    return CategorySums(
        {unit: totals[i] for unit, i in units.items()},
        {unit: gaps[i].copy() for unit, i in units.items() if gaps[i].any()},
        squares,
    )


def _add_by_key(
    sums: np.ndarray, keys: np.ndarray, weights: np.ndarray, values: np.ndarray
) -> None:
    """Add weighted (n, k) values to ``sums``, in place. A key counts through its leading axes."""
    present, places = np.unique(keys, return_inverse=True)
    adder = sparse.csr_array((weights, (places, np.arange(len(keys)))))
    sums.reshape(-1, sums.shape[-1])[present] += adder @ values
