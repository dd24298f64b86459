"""The job behind a coreset.

It draws a sample and shortlists candidates on it. If the sample is not the whole table, it then
weighs those candidates against every row.
"""

from contextlib import nullcontext
from functools import partial

import numpy as np

from kmedist.compute.execution import run_jobs
from kmedist.compute.progress import Stage
from kmedist.data.rows import BlockFunction, Rows
from kmedist.squashing.cells import Cells, apportion
from kmedist.squashing.equal_weights import halved, systematic_draw
from kmedist.squashing.sample import StratifiedSample, draw_sample, tally
from kmedist.squashing.selection import Selection, Selector
from kmedist.store.checkpoints import checkpointing_in
from kmedist.store.writer import StoreWriter

SQUASHING = Stage("Squashing", is_long=True)

_SAMPLE_ROWS = 2**18
_SAMPLE_VALUES = 2**22
# A stratum gets at least this many rows of the sample, over the root of the number of strata.
_FEWEST_ROWS = 4096
_POOL_PER_POINT = 16
_SMALLEST_POOL = 512
_LARGEST_POOL = 4096
_SHORTLIST_PER_POINT = 1.5


class CoresetJob:
    """Makes coresets of any size from one table, whose ``rows.y`` holds its strata's codes.

    ``counts`` and ``totals`` are each stratum's number of rows with any weight, and its weight.
    """

    def __init__(self, rows: Rows, n_strata: int, seed: int) -> None:
        self.rows = rows
        self.seed = seed
        self.counts, self.totals = tally(rows, n_strata)
        self._latest_sample: tuple[np.ndarray, StratifiedSample] | None = None

    def sample(self, size: int) -> StratifiedSample:
        """The sample that a coreset of this size is chosen from. Small sizes share one."""
        budget = max(8 * size, min(_SAMPLE_ROWS, _SAMPLE_VALUES // self.rows.x.shape[1]))
        wanted = self.counts
        if self.counts.sum() > budget:
            by_weight = np.ceil(budget * self.totals / self.totals.sum())
            fewest = _FEWEST_ROWS / len(self.totals) ** 0.5
            wanted = np.minimum(np.maximum(by_weight, fewest).astype(np.int64), self.counts)
        if self._latest_sample is None or not np.array_equal(self._latest_sample[0], wanted):
            self._latest_sample = (wanted, draw_sample(self.rows, wanted, self.counts, self.seed))
        return self._latest_sample[1]

    def keeps_all(self, selector: Selector, size: int) -> bool:
        """Whether the rows, as they are, already are a coreset of at most this size."""
        if size < self.counts.sum():
            return False
        if not selector.equal_weights:
            return True
        sample = self.sample(size)
        mean_weights = self.totals[sample.strata] / self.counts[sample.strata]
        return np.allclose(sample.weights, mean_weights, rtol=1e-9, atol=0)

    def select(self, selector: Selector, size: int, writer: StoreWriter | None = None) -> Selection:
        """The coreset, as rising places in ``sample(size)`` and their weights.

        With a writer, the long pass can be resumed.
        """
        sample = self.sample(size)
        if self.keeps_all(selector, size):
            return np.arange(len(sample.x)), sample.weights
        most = np.where(self.counts > 0, size, 0) if selector.equal_weights else self.counts
        sizes = apportion(size, self.totals, most)
        units = selector.kernel.column_units(sample.x)
        cells = Cells.of(sample, sizes, units, may_repeat=selector.equal_weights)

        selections = self._shortlist_cells(selector, sample, cells)
        if not sample.is_complete:
            selections = self._weigh_cells(selector, sample, cells, selections, writer)
        places, weights = _joined(selections)
        if selector.equal_weights:
            strata = sample.strata[places]
            weights = self.totals[strata] / np.bincount(strata)[strata]
        order = np.argsort(places)
        return places[order], weights[order]

    def _shortlist_cells(
        self, selector: Selector, sample: StratifiedSample, cells: Cells
    ) -> list[Selection]:
        """Each cell's ``_shortlist``, as places in the sample."""
        members = cells.members(sample.x, sample.strata)
        jobs = [
            partial(
                _shortlist,
                selector,
                sample.x[rows],
                sample.weights[rows],
                size=cells.sizes[cell],
                is_final=sample.is_complete,
                seed=[self.seed, cell],
            )
            for cell, rows in enumerate(members)
        ]
        return _within(members, run_jobs(jobs, "Choosing"))

    def _weigh_cells(
        self,
        selector: Selector,
        sample: StratifiedSample,
        cells: Cells,
        shortlists: list[Selection],
        writer: StoreWriter | None,
    ) -> list[Selection]:
        """Each cell's final choice from its shortlist, after one pass over all the rows."""
        candidates = [places for places, _ in shortlists]
        pools = [sample.x[places] for places in candidates]
        sums = squashing_pass(self.rows, _cell_sums, (selector, cells, pools), pools, writer)
        # One vector travels better than an array for each of very many cells.
        ends = np.cumsum([len(pool) + 1 for pool in pools])
        sums_by_cell = np.split(sums, ends[:-1])
        jobs = [
            partial(
                _weigh,
                selector,
                pools[cell],
                sums_by_cell[cell],
                size=cells.sizes[cell],
                counts=counts,
                seed=[self.seed, cell],
            )
            for cell, (_, counts) in enumerate(shortlists)
        ]
        return _within(candidates, run_jobs(jobs, "Weighing"))


def squashing_pass(
    rows: Rows,
    function: BlockFunction,
    shared: object,
    identity: object,
    writer: StoreWriter | None,
) -> np.ndarray:
    """The long pass of a job: ``rows.sum_blocks`` of one array, with checkpoints in the writer's store.

    ``identity`` covers whatever in ``shared`` another attempt at the same job could change.
    """
    with nullcontext() if writer is None else checkpointing_in(writer.checkpoints):
        [total] = rows.sum_blocks(function, shared, SQUASHING, identity)
    return total


def select_in_memory(
    selector: Selector, x: np.ndarray, weights: np.ndarray, size: int, seed: int
) -> Selection:
    """A coreset of rows that are all in memory, chosen within the task that calls this."""
    rows = np.flatnonzero(weights)
    if len(rows) <= size:
        return rows, weights[rows]
    strata = np.zeros(len(rows), np.int64)
    sample = StratifiedSample(rows, x[rows], strata, weights[rows], is_complete=True)
    cells = Cells.of(sample, np.array([size]), selector.kernel.column_units(sample.x))
    members = cells.members(sample.x, strata)
    selections = [
        _shortlist(selector, sample.x[cell], sample.weights[cell], cell_size, True, [seed])
        for cell, cell_size in zip(members, cells.sizes, strict=True)
    ]
    places, new_weights = _joined(_within(members, selections))
    return rows[places], new_weights


def _within(subsets: list[np.ndarray], selections: list[Selection]) -> list[Selection]:
    """Selections that were each made in a subset, as positions in what the subsets are of."""
    return [
        (subset[chosen], weights)
        for subset, (chosen, weights) in zip(subsets, selections, strict=True)
    ]


def _joined(selections: list[Selection]) -> Selection:
    places, weights = zip(*selections, strict=True)
    return np.concatenate(places), np.concatenate(weights)


def _pool_size(size: int) -> int:
    """The number of candidates among which ``size`` points are chosen."""
    return max(2 * size, min(_LARGEST_POOL, max(_SMALLEST_POOL, _POOL_PER_POINT * size)))


def _shortlist(
    selector: Selector,
    x: np.ndarray,
    weights: np.ndarray,
    size: int,
    is_final: bool,
    seed: list[int],
) -> Selection:
    """A cell's candidates, with their weights or, for equal weights, how often each was drawn.

    If x has all of the cell's rows, the shortlist ``is_final``: it is the coreset itself.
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


def _cell_sums(
    shared: tuple[Selector, Cells, list[np.ndarray]],
    x: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    first_row: int,
) -> list[np.ndarray]:
    """Cell after cell: its candidates' kernel sums over its rows here, then those rows' weight."""
    selector, cells, pools = shared
    parts = []
    for rows, pool in zip(cells.members(x, y[:, 0].astype(np.int64)), pools, strict=True):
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
    """The final choice from a ``_shortlist``, given its ``_cell_sums``.

    Only equal weights need the counts and the seed.
    """
    if not size:
        return np.empty(0, np.int64), np.empty(0)
    total_weight = sums[-1]
    means = sums[:-1] / total_weight
    if selector.equal_weights:
        rng = np.random.default_rng([*seed, 16])
        chosen = halved(selector.kernel, pool, counts, means, size, rng)
        return chosen, np.full(size, total_weight / size)
    chosen, shares = selector.choose(pool, means, size)
    return chosen, shares * total_weight
