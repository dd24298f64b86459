"""Choosing a coreset's rows and weights, so that its MMD to the table is small.

The table is cut into ``regions``, and each gets a shortlist of candidates from the sample. If the
sample is the whole table, the shortlists are the coreset. Otherwise one pass sums the candidates'
kernels over all the rows, and the final choice is made from those sums.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from kmedist.compute.execution import run_jobs
from kmedist.data.sampling import first_of_each
from kmedist.kernels import Block, Kernel
from kmedist.squashing.greedy import N_REFILLS, choose_greedily
from kmedist.squashing.halving import halve_to_size, systematic_draw
from kmedist.squashing.regions import Partition, apportion
from kmedist.squashing.source_table import StratifiedRows, StratifiedSample, sum_long_pass
from kmedist.store.writer import StoreWriter

# The positions of the rows that were chosen, and a weight for each.
Selection = tuple[np.ndarray, np.ndarray]

# The points from which the data's density is estimated.
_DENSITY_POINTS = 256
# A larger pool's Gram matrix is computed column by column, as each is needed.
_MAX_WHOLE_GRAM = 1024
_POOL_PER_POINT = 16
_MIN_POOL = 512
_MAX_POOL = 4096
_SHORTLIST_PER_POINT = 1.5


def as_one_bag(x: np.ndarray, weights: np.ndarray, covariances: np.ndarray | None = None) -> Block:
    """Make a block in which (n, d) rows are one bag. The weights are not normalised."""
    return Block(x, weights, np.array([0, len(x)]), covariances)


@dataclass(frozen=True)
class Selector:
    """How to choose points among rows in memory: by their MMD under ``kernel``.

    Kernel sums are computed in ``dtype``.
    """

    kernel: Kernel
    equal_weights: bool
    dtype: str

    def kernel_sums(self, points: np.ndarray, data: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Compute Σ_j weights_j k(point, data_j) for each of the (m, d) points, as (m,)."""
        bag = as_one_bag(data, np.asarray(weights, np.float64))
        return self.kernel.pair_sums(bag, Block.from_points(points), self.dtype)[0]

    def squash(
        self,
        x: np.ndarray,
        weights: np.ndarray,
        size: int,
        pool_size: int,
        rng: np.random.Generator,
        n_refills: int = N_REFILLS,
    ) -> Selection:
        """Choose up to ``size`` of (n, d) rows, with new weights that have the old ones' sum.

        They are chosen greedily from a random pool of ``pool_size`` candidates.
        """
        pool = self._draw_pool(x, weights, pool_size, rng)
        means = self.kernel_sums(x[pool], x, weights / weights.sum())
        chosen, shares = self.choose(x[pool], means, size, n_refills)
        return pool[chosen], shares * weights.sum()

    def choose(
        self, pool: np.ndarray, means: np.ndarray, size: int, n_refills: int = N_REFILLS
    ) -> Selection:
        """Choose ``size`` rows of an (m, d) pool, or all of them, with weights that sum to 1.

        ``means`` has the embedding to approach, evaluated at each row of the pool.
        """
        pool = pool.astype(np.float64)
        diagonal = self.kernel.diagonal(pool)
        gram_column: Callable[[int], np.ndarray]
        if len(pool) <= _MAX_WHOLE_GRAM:
            gram_column = self.kernel.matrix(pool, pool).__getitem__
        else:
            gram_column = cache(self.kernel.columns_of(pool))
        return choose_greedily(gram_column, diagonal, means, min(size, len(pool)), n_refills)

    def _draw_pool(
        self, x: np.ndarray, weights: np.ndarray, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Draw up to ``count`` distinct candidates: half by weight, half where the data is thin."""
        rows = np.flatnonzero(weights)
        if len(rows) > count:
            pilot_points = x[rng.choice(len(x), _DENSITY_POINTS, p=weights / weights.sum())]
            pilot = as_one_bag(pilot_points, np.full(_DENSITY_POINTS, 1 / _DENSITY_POINTS))
            sums = self.kernel.pair_sums(Block.from_points(x[rows]), pilot, self.dtype)
            density = np.abs(sums[:, 0])
            rarity = weights[rows] / (density + 0.02 * density.mean() + 1e-300)
            odds = weights[rows] / weights.sum() + rarity / rarity.sum()
            rows = rows[np.argsort(rng.exponential(size=len(rows)) / odds)]
        distinct = rows[first_of_each(x[rows[: 2 * count]])]
        if len(distinct) < count:
            distinct = rows[first_of_each(x[rows])]
        return distinct[:count]


@dataclass(frozen=True, eq=False)
class CoresetSearch:
    """The search for a coreset, of any size, of one table."""

    table: StratifiedRows
    selector: Selector

    def keeps_all(self, size: int) -> bool:
        """Say whether the rows, as they are, already are a coreset of at most this size."""
        table = self.table
        if size < table.counts.sum():
            return False
        if not self.selector.equal_weights:
            return True
        sample = table.sample(size)
        mean_weights = table.totals[sample.strata] / table.counts[sample.strata]
        return np.allclose(sample.weights, mean_weights, rtol=1e-9, atol=0)

    def select(self, size: int, writer: StoreWriter | None = None) -> Selection:
        """Choose the coreset, as rising positions in ``table.sample(size)`` and their weights.

        With a writer, the pass over all the rows can be resumed.
        """
        table = self.table
        equal_weights = self.selector.equal_weights
        sample = table.sample(size)
        if self.keeps_all(size):
            return np.arange(len(sample.x)), sample.weights
        max_sizes = np.where(table.counts > 0, size, 0) if equal_weights else table.counts
        sizes = apportion(size, table.totals, max_sizes)
        units = self.selector.kernel.column_units(sample.x)
        partition = Partition.from_sample(sample, sizes, units, may_repeat=equal_weights)

        selections = self._shortlist_regions(sample, partition)
        if not sample.is_complete:
            selections = self._weigh_regions(sample, partition, selections, writer)
        positions, weights = _concatenate(selections)
        if equal_weights:
            strata = sample.strata[positions]
            weights = table.totals[strata] / np.bincount(strata)[strata]
        order = np.argsort(positions)
        return positions[order], weights[order]

    def _shortlist_regions(self, sample: StratifiedSample, partition: Partition) -> list[Selection]:
        """Make each region's ``_shortlist``, as positions in the sample."""
        members = partition.members(sample.x, sample.strata)
        jobs = [
            partial(
                _shortlist,
                self.selector,
                sample.x[rows],
                sample.weights[rows],
                size=partition.sizes[region],
                is_final=sample.is_complete,
                seed=[self.table.seed, region],
            )
            for region, rows in enumerate(members)
        ]
        return _to_outer_positions(members, run_jobs(jobs, "Choosing"))

    def _weigh_regions(
        self,
        sample: StratifiedSample,
        partition: Partition,
        shortlists: list[Selection],
        writer: StoreWriter | None,
    ) -> list[Selection]:
        """Make each region's final choice from its shortlist, after one pass over all the rows."""
        candidates = [positions for positions, _ in shortlists]
        pools = [sample.x[positions] for positions in candidates]
        shared = (self.selector, partition, pools)
        sums = sum_long_pass(self.table.rows, _region_sums, shared, pools, writer)
        ends = np.cumsum([len(pool) + 1 for pool in pools])
        sums_by_region = np.split(sums, ends[:-1])
        jobs = [
            partial(
                _weigh,
                self.selector,
                pools[region],
                sums_by_region[region],
                size=partition.sizes[region],
                counts=counts,
                seed=[self.table.seed, region],
            )
            for region, (_, counts) in enumerate(shortlists)
        ]
        return _to_outer_positions(candidates, run_jobs(jobs, "Weighing"))


def select_in_memory(
    selector: Selector, x: np.ndarray, weights: np.ndarray, size: int, seed: int
) -> Selection:
    """Choose a coreset of (n, d) rows that are in memory, without starting any task."""
    rows = np.flatnonzero(weights)
    if len(rows) <= size:
        return rows, weights[rows]
    strata = np.zeros(len(rows), np.int64)
    sample = StratifiedSample(rows, x[rows], strata, weights[rows], is_complete=True)
    partition = Partition.from_sample(
        sample, np.array([size]), selector.kernel.column_units(sample.x)
    )
    members = partition.members(sample.x, strata)
    selections = [
        _shortlist(selector, sample.x[region], sample.weights[region], region_size, True, [seed])
        for region, region_size in zip(members, partition.sizes, strict=True)
    ]
    places, new_weights = _concatenate(_to_outer_positions(members, selections))
    return rows[places], new_weights


def _to_outer_positions(subsets: list[np.ndarray], selections: list[Selection]) -> list[Selection]:
    """Turn positions within each subset into positions in the array that the subsets index."""
    return [
        (subset[chosen], weights)
        for subset, (chosen, weights) in zip(subsets, selections, strict=True)
    ]


def _concatenate(selections: list[Selection]) -> Selection:
    places, weights = zip(*selections, strict=True)
    return np.concatenate(places), np.concatenate(weights)


def _pool_size(size: int) -> int:
    """Give the number of candidates among which ``size`` points are chosen."""
    return max(2 * size, min(_MAX_POOL, max(_MIN_POOL, _POOL_PER_POINT * size)))


def _shortlist(
    selector: Selector,
    x: np.ndarray,
    weights: np.ndarray,
    size: int,
    is_final: bool,
    seed: list[int],
) -> Selection:
    """Choose one region's candidates from its (n, d) rows in the sample.

    Each comes with its weight or, for equal weights, with how often it was drawn. If x has all of
    the region's rows, the shortlist ``is_final``: it is the region's coreset itself.
    """
    if not size:
        return np.empty(0, np.int64), np.empty(0)
    rng = np.random.default_rng(seed)
    if not selector.equal_weights:
        if is_final:
            return selector.squash(x, weights, size, _pool_size(size), rng)
        # A shortlist has points to spare, so those that got no weight need no replacing.
        length = int(_SHORTLIST_PER_POINT * size) + 16
        return selector.squash(x, weights, length, _pool_size(size), rng, n_refills=0)

    n_halvings = int(np.log2(_pool_size(size) / size))
    units = selector.kernel.column_units(x)
    rows, counts = systematic_draw(x, weights, size * 2**n_halvings, units, rng)
    if not is_final:
        return rows, counts
    sums = np.r_[selector.kernel_sums(x[rows], x, weights), weights.sum()]
    chosen, chosen_weights = _weigh(selector, x[rows], sums, size, counts, seed)
    return rows[chosen], chosen_weights


def _region_sums(
    shared: tuple[Selector, Partition, list[np.ndarray]],
    x: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    first_row: int,
) -> list[np.ndarray]:
    """Sum, over one block, each candidate's kernel with the rows of its own region.

    The result has each region's sums and then its weight, all in one vector, since that travels
    better than an array for each of very many regions.
    """
    selector, partition, pools = shared
    parts = []
    for rows, pool in zip(partition.members(x, y[:, 0].astype(np.int64)), pools, strict=True):
        sums = np.zeros(len(pool) + 1)
        if len(rows) and len(pool):
            sums[:-1] = selector.kernel_sums(pool, x[rows], weights[rows])
        sums[-1] = weights[rows].sum(dtype=np.float64)
        parts.append(sums)
    return [np.concatenate(parts)]


def _weigh(
    selector: Selector,
    pool: np.ndarray,
    sums: np.ndarray,
    size: int,
    counts: np.ndarray,
    seed: list[int],
) -> Selection:
    """Make the final choice from a region's shortlist, given its part of ``_region_sums``.

    Only equal weights need the counts and the seed.
    """
    if not size:
        return np.empty(0, np.int64), np.empty(0)
    total_weight = sums[-1]
    means = sums[:-1] / total_weight
    if selector.equal_weights:
        rng = np.random.default_rng([*seed, 16])
        chosen = halve_to_size(selector.kernel, pool, counts, means, size, rng)
        return chosen, np.full(size, total_weight / size)
    chosen, shares = selector.choose(pool, means, size)
    return chosen, shares * total_weight
