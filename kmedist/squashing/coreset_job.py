"""The job behind a coreset: draw a sample, shortlist candidates on it, and weigh those against every row."""

from functools import partial
from typing import Any

import numpy as np

from kmedist.cluster.execution import compute, run_jobs
from kmedist.cluster.graphs import add_task, array_of, unique_name
from kmedist.data.rows import Rows, in_blocks
from kmedist.hashing import fingerprint
from kmedist.squashing.cells import Cells
from kmedist.squashing.equal_weights import halved, systematic_draw
from kmedist.squashing.sample import StratifiedSample, draw, shared_out, tally
from kmedist.squashing.selection import Goal
from kmedist.store.writer import StoreWriter

_SAMPLE_ROWS, _SAMPLE_VALUES, _FEWEST_ROWS = 2**18, 2**22, 4096
_POOL_PER_POINT, _LARGEST_POOL, _SMALLEST_POOL = 16, 4096, 512
_SHORTLIST_PER_POINT = 1.5


class CoresetJob:
    """``rows.y`` holds the strata's codes."""

    def __init__(self, rows: Rows, n_strata: int, seed: int) -> None:
        self.rows, self.seed = rows, seed
        self.counts, self.totals = tally(rows, n_strata)
        self._drawn: dict[bytes, StratifiedSample] = {}

    def drawn(self, size: int) -> StratifiedSample:
        budget = max(8 * size, min(_SAMPLE_ROWS, _SAMPLE_VALUES // self.rows.x.shape[1]))
        wanted = np.maximum(
            np.ceil(budget * self.totals / self.totals.sum()),
            _FEWEST_ROWS / len(self.totals) ** 0.5,
        )
        wanted = (
            self.counts
            if self.counts.sum() <= budget
            else np.minimum(wanted.astype(np.int64), self.counts)
        )
        if wanted.tobytes() not in self._drawn:
            self._drawn = {wanted.tobytes(): draw(self.rows, wanted, self.counts, self.seed)}
        return self._drawn[wanted.tobytes()]

    def keeps_all(self, goal: Goal, size: int) -> bool:
        """Whether the rows, as they are, already are a coreset of at most this size."""
        if size < self.counts.sum():
            return False
        if not goal.equal_weights:
            return True
        drawn = self.drawn(size)
        return np.allclose(
            drawn.weights, self.totals[drawn.strata] / self.counts[drawn.strata], rtol=1e-9, atol=0
        )

    def reduce(
        self, goal: Goal, size: int, writer: StoreWriter | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Rising places in ``drawn(size)``, and their weights. With a writer, the long pass can be resumed."""
        drawn = self.drawn(size)
        if self.keeps_all(goal, size):
            return np.arange(len(drawn.x)), drawn.weights
        most = np.where(self.counts > 0, size, 0) if goal.equal_weights else self.counts
        units = goal.kernel.column_units(drawn.x)
        cells = Cells.of(
            drawn, shared_out(size, self.totals, most), units, may_repeat=goal.equal_weights
        )
        members = cells.members(drawn.x, drawn.strata)
        jobs = [
            partial(
                _shortlist,
                goal,
                drawn.x[rows],
                drawn.weights[rows],
                each,
                drawn.is_whole,
                [self.seed, cell],
            )
            for cell, (rows, each) in enumerate(zip(members, cells.sizes, strict=True))
        ]
        found = [
            (rows[chosen], weights)
            for rows, (chosen, weights) in zip(members, run_jobs(jobs, "Choosing"), strict=True)
        ]
        if not drawn.is_whole:
            pools = [drawn.x[rows] for rows, _ in found]
            ends = np.cumsum([len(pool) + 1 for pool in pools])
            sums = np.split(
                resumable_total(
                    self.rows, _cell_sums, (goal, cells, pools), ends[-1], pools, writer
                ),
                ends[:-1],
            )
            jobs = [
                partial(
                    _weigh,
                    goal,
                    pools[cell],
                    sums[cell],
                    cells.sizes[cell],
                    counts,
                    [self.seed, cell],
                )
                for cell, (_, counts) in enumerate(found)
            ]
            found = [
                (rows[chosen], weights)
                for (rows, _), (chosen, weights) in zip(
                    found, run_jobs(jobs, "Weighing"), strict=True
                )
            ]
        places, weights = map(np.concatenate, zip(*found, strict=True))
        if goal.equal_weights:
            strata = drawn.strata[places]
            weights = self.totals[strata] / np.bincount(strata)[strata]
        return np.sort(places), weights[np.argsort(places)]


def resumable_total(
    rows: Rows, function: Any, shared: Any, width: int, identity: Any, writer: StoreWriter | None
) -> Any:
    """``rows.total`` of one vector. Each block's part is stored, for as long as ``identity`` stays the same."""
    if writer is None:
        return rows.total(function, shared, "Squashing")[0]
    (graph, keys), name = rows.tasks(function, shared), unique_name("sums")
    for block, key in enumerate(keys):
        add_task(graph, (name, block, 0), np.stack, key)
    sums = array_of(graph, name, ((1,) * len(keys), (width,)), np.float64)
    writer.write_header({"partial": fingerprint(identity, in_blocks(rows.x).chunks)}, {})
    writer.write_blocks({"sums": (sums, ("block", "sum"))}, "Squashing")
    return compute(writer.array("sums").to_dask().sum(axis=0))


def squash_here(
    goal: Goal, x: np.ndarray, weights: np.ndarray, size: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """The same for rows that are at hand, within one task."""
    rows = np.flatnonzero(weights)
    drawn = StratifiedSample(rows, x[rows], np.zeros(len(rows), np.int64), weights[rows], True)
    if len(rows) <= size:
        return rows, drawn.weights
    cells, found = Cells.of(drawn, np.array([size]), goal.kernel.column_units(drawn.x)), []
    for own, each in zip(cells.members(drawn.x, drawn.strata), cells.sizes, strict=True):
        chosen, shares = _shortlist(goal, drawn.x[own], drawn.weights[own], each, True, seed)
        found.append((rows[own[chosen]], shares))
    return np.concatenate([each for each, _ in found]), np.concatenate([each for _, each in found])


def pool_size(size: int) -> int:
    return max(2 * size, min(_LARGEST_POOL, max(_SMALLEST_POOL, _POOL_PER_POINT * size)))


def _shortlist(
    goal: Goal, x: np.ndarray, weights: np.ndarray, size: int, is_whole: bool, seed: Any
) -> tuple[np.ndarray, Any]:
    """Candidates, with their weights or, for equal weights, how often each was drawn.

    Of the whole data, they are the final choice.
    """
    rng = np.random.default_rng(seed)
    if not size:
        return np.empty(0, np.int64), np.empty(0)
    if goal.equal_weights:
        n_halvings = int(np.log2(pool_size(size) / size))
        rows, counts = systematic_draw(
            x, weights, size * 2**n_halvings, goal.kernel.column_units(x), rng
        )
        if not is_whole:
            return rows, counts
        sums = np.r_[goal.means(x[rows], x, weights), weights.sum()]
        chosen, chosen_weights = _weigh(goal, x[rows], sums, size, counts, seed)
        return rows[chosen], chosen_weights
    return goal.squash(
        x,
        weights,
        size if is_whole else int(_SHORTLIST_PER_POINT * size) + 16,
        pool_size(size),
        rng,
    )


def _cell_sums(
    shared: Any, x: np.ndarray, y: np.ndarray, weights: np.ndarray, top: int
) -> list[np.ndarray]:
    """For each cell, its candidates' kernel sums over its rows, and then those rows' weight."""
    goal, cells, pools = shared
    parts = [
        np.r_[
            goal.means(pool, x[rows], weights[rows])
            if len(rows) and len(pool)
            else np.zeros(len(pool)),
            weights[rows].sum(dtype=np.float64),
        ]
        for rows, pool in zip(cells.members(x, y[:, 0].astype(np.int64)), pools, strict=True)
    ]
    return [np.concatenate(parts)]


def _weigh(
    goal: Goal, pool: np.ndarray, sums: np.ndarray, size: int, counts: np.ndarray, seed: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """The final choice from a ``_shortlist``, given its ``_cell_sums``. Only equal weights need counts and a seed."""
    if not size:
        return np.empty(0, np.int64), np.empty(0)
    total = sums[-1]
    means = sums[:-1] / total
    if goal.equal_weights:
        chosen = halved(goal.kernel, pool, counts, means, size, np.random.default_rng([*seed, 16]))
        return chosen, np.full(size, total / size)
    chosen, shares = goal.choose(pool, means, size)
    return chosen, shares * total
