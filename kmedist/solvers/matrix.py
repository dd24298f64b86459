"""A matrix whose blocks stay on the workers, or stream from a store, while solvers query it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import dask.array as da
import numpy as np

from kmedist.compute import dask_internals
from kmedist.compute.execution import active_client, one_blas_thread, run_graph
from kmedist.compute.graphs import (
    Graph,
    add_task,
    add_tree,
    graph_of,
    in_row_blocks,
    row_bounds,
    row_key,
    stack_rows,
    take_rows,
    unique_name,
)
from kmedist.compute.planning import CHUNK_BYTES, Resources
from kmedist.compute.recovery import is_short_lived
from kmedist.solvers.newton import SolverRun
from kmedist.solvers.problem import Solution
from kmedist.solvers.queries import MomentsQuery, Query, ScoresQuery
from kmedist.store.scratch import materialize

_MEAN_ROUNDING = 1e-14
# Below this size a round costs less than its messages, so one task runs the whole solver.
_ONE_TASK_BYTES = 16 * 2**20
_PROBLEMS_PER_PASS = 8

# A generator cannot be sent to a worker, but the function that starts one can.
SolverFactory = Callable[[], SolverRun]


class BlockMatrix:
    """A (rows, features) Dask array, chunked by rows alone, that answers solvers' queries.

    It is ``resident`` if its blocks are held in the workers' memory. Otherwise each pass reads
    them.
    """

    def __init__(self, array: da.Array, resident: bool) -> None:
        self.array = array
        self._resident = resident
        self._graph = graph_of(array)
        self._bounds = row_bounds(array)
        self._keys = [row_key(array, block) for block in range(array.numblocks[0])]
        self._threads = Resources.current().threads

    @property
    def is_small(self) -> bool:
        """Whether the matrix is so small that one task should run a whole solver."""
        return self.array.nbytes <= _ONE_TASK_BYTES

    def ask(self, queries: Sequence[Query]) -> list[Any]:
        """Answer all the queries, in their order, in one pass over the matrix."""
        graph = dict(self._graph)
        name = unique_name("round")
        keys = []
        by_task = self._blocks_by_task()
        for blocks in by_task:
            rows = [self._block_slice(block) for block in blocks]
            block_keys = [self._keys[block] for block in blocks]
            parts = [query.restricted_to(rows) for query in queries]
            keys.append(add_task(graph, (name, blocks[0]), _answer, *block_keys, queries=parts))
        kinds = [type(query) for query in queries]
        [answers] = run_graph(graph, [add_tree(graph, keys, partial(_merge, kinds))])
        order = np.concatenate(by_task)
        return [
            self._in_row_order(answer, order) if kind is ScoresQuery else answer
            for kind, answer in zip(kinds, answers, strict=True)
        ]

    def _in_row_order(self, values: np.ndarray, blocks: np.ndarray) -> np.ndarray:
        """Put (rows,) values, which came in the order of ``blocks``, in the rows' order."""
        parts = np.split(values, np.cumsum(np.diff(self._bounds)[blocks])[:-1])
        return np.concatenate([parts[place] for place in np.argsort(blocks)])

    @contextmanager
    def part(self, rows: np.ndarray, more: np.ndarray | None = None) -> Iterator["BlockMatrix"]:
        """Make a matrix of the sorted ``rows`` and then any rows ``more``, for a ``with`` block.

        The rows are copied into memory or a scratch store if there is room, and otherwise stay
        lazy.
        """
        resources = Resources.current()
        array = take_rows(self.array, rows)
        if more is not None and len(more):
            array = stack_rows([array, in_row_blocks(more, len(more))])
        row_bytes = array.shape[1] * array.dtype.itemsize
        rows_per_block = max(1, min(CHUNK_BYTES // row_bytes, len(array) // resources.threads + 1))
        if resources.one_host or resources.can_hold(array.nbytes):
            with materialize(in_row_blocks(array, rows_per_block), False, None, None) as held:
                yield BlockMatrix(*held)
        else:
            yield BlockMatrix(array, resident=False)

    def _block_slice(self, block: int) -> slice:
        return slice(self._bounds[block], self._bounds[block + 1])

    def _blocks_by_task(self) -> list[list[int]]:
        """Group the blocks into the tasks of one pass.

        Resident blocks make one task for each of their worker's threads. Streamed blocks, and those
        on workers that may soon go, make one task each.
        """
        if not self._resident or is_short_lived(active_client()):
            return [[block] for block in range(len(self._keys))]
        by_worker = self._blocks_by_worker()
        threads = max(1, self._threads // len(by_worker))
        return [
            blocks[thread::threads]
            for blocks in by_worker
            for thread in range(min(threads, len(blocks)))
        ]

    def _blocks_by_worker(self) -> list[list[int]]:
        """Group the blocks by the worker that holds them."""
        client = active_client()
        if client is None:
            return [list(range(len(self._keys)))]
        # Asked afresh each round, since workers come and go.
        holders = dask_internals.holders_of(client, self._keys)
        blocks: dict[str | None, list[int]] = defaultdict(list)
        for block, key in enumerate(self._keys):
            blocks[min(holders.get(key) or (), default=None)].append(block)
        return list(blocks.values())

    def in_one_task(self, function: Callable[..., np.ndarray]) -> tuple[Graph, Hashable]:
        """Make a graph that calls ``function(*blocks)``, and give that task's key too."""
        graph = dict(self._graph)
        return graph, add_task(graph, unique_name("whole"), function, *self._keys)

    def transposed_times(self, coefficients: np.ndarray) -> np.ndarray:
        """Compute ``coefficients @ X``, from shape (k, rows) to (k, features)."""
        [(sums, _)] = self.ask([MomentsQuery(coefficients)])
        return sums

    @cached_property
    def center(self) -> np.ndarray:
        """The mean row."""
        n_rows = len(self.array)
        return self.transposed_times(np.full((1, n_rows), 1 / n_rows))[0]

    def variance(self, weights: np.ndarray) -> float:
        """Compute the rows' mean squared distance from their mean, under (rows,) weights."""
        shares = weights / weights.sum()
        mean = self.transposed_times(shares[None])[0]
        graph = dict(self._graph)
        name = unique_name("variance")
        keys = []
        for block, key in enumerate(self._keys):
            block_shares = shares[self._block_slice(block)]
            keys.append(
                add_task(graph, (name, block), _scatter, key, mean=mean, shares=block_shares)
            )
        variance = float(sum(run_graph(graph, keys)))
        # Equal rows differ from their mean by its rounding, which must not set the scale of C.
        return variance if variance > _MEAN_ROUNDING**2 * (mean @ mean) else 0.0

    def run_solvers(
        self, factories: Sequence[SolverFactory], advance: Callable[[], None]
    ) -> list[Solution]:
        """Run a solver from each factory to its end, and give their solutions in order.

        On a small matrix, each solver runs whole in a task of its own. Otherwise the solvers run
        here and share their passes, and ``advance`` is called after each pass.
        """
        if self.is_small:
            graph, matrix_key = self.in_one_task(_stack_rows)
            name = unique_name("solve")
            keys = [
                add_task(graph, (name, i), _run_in_memory, matrix_key, factory=factory)
                for i, factory in enumerate(factories)
            ]
            return run_graph(graph, keys)
        solutions = []
        with one_blas_thread():
            for start in range(0, len(factories), _PROBLEMS_PER_PASS):
                batch = factories[start : start + _PROBLEMS_PER_PASS]
                solutions += _run_together(batch, self.ask, advance)
        return solutions


def _stack_rows(*blocks: np.ndarray) -> np.ndarray:
    return np.concatenate(blocks)


def _answer(*blocks: np.ndarray, queries: Sequence[Query]) -> list[Any]:
    return [query.answer(blocks) for query in queries]


def _merge(kinds: Sequence[type[Query]], *parts: list[Any]) -> list[Any]:
    return [kind.merge([part[i] for part in parts]) for i, kind in enumerate(kinds)]


def _scatter(block: np.ndarray, mean: np.ndarray, shares: np.ndarray) -> float:
    """Sum one block's squared distances from the mean, weighted by the rows' shares."""
    deviations = block - mean.astype(block.dtype)
    return float(np.einsum("ij,ij->i", deviations, deviations) @ shares)


def _run_in_memory(matrix: np.ndarray, factory: SolverFactory) -> Solution:
    def ask(queries: list[Query]) -> list[Any]:
        return _answer(matrix, queries=queries)

    [solution] = _run_together([factory], ask, lambda: None)
    return solution


def _run_together(
    factories: Sequence[SolverFactory],
    ask: Callable[[list[Query]], list[Any]],
    advance: Callable[[], None],
) -> list[Solution]:
    """Run solvers in step, so that one pass answers the next query of each."""
    solvers = [factory() for factory in factories]
    queries = {i: next(solver) for i, solver in enumerate(solvers)}
    solutions = {}
    while queries:
        answers = ask(list(queries.values()))
        for i, answer in zip(list(queries), answers, strict=True):
            try:
                queries[i] = solvers[i].send(answer)
            except StopIteration as stop:
                solutions[i] = stop.value
                del queries[i]
        advance()
    return [solutions[i] for i in range(len(solvers))]
