"""A matrix whose blocks stay on the workers, or stream from a store, while solvers ask about it."""

from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from functools import cached_property, partial
from typing import Any

import dask.array as da
import numpy as np

from kmedist.cluster.execution import active_client, one_blas_thread, run
from kmedist.cluster.graphs import add_task, add_tree, graph_of, row_bounds, row_key, unique_name
from kmedist.cluster.planning import Resources
from kmedist.solvers.passes import MomentsQuery, Query, ScoresQuery

# Below this size a round costs less than its messages, so one task runs the whole solver.
_ONE_TASK_BYTES = 16 * 2**20
_PROBLEMS_PER_PASS = 8

SolverFactory = Callable[[], Generator[Query, Any, Any]]


class BlockMatrix:
    """``array`` is chunked by rows alone; ``resident`` says that its blocks are held in memory."""

    def __init__(self, array: da.Array, resident: bool) -> None:
        self.array, self._resident = array, resident
        self._graph, self._bounds = graph_of(array), row_bounds(array)
        self._keys = [row_key(array, block) for block in range(array.numblocks[0])]
        self._threads = Resources.current().threads

    @property
    def is_small(self) -> bool:
        return self.array.nbytes <= _ONE_TASK_BYTES

    def ask(self, questions: Sequence[Query]) -> list[Any]:
        """One round: one pass over the matrix answers all the questions."""
        graph, name, keys = dict(self._graph), unique_name("round"), []
        groups = self._groups()
        rows = [
            np.r_[tuple(slice(*self._bounds[block : block + 2]) for block in group)]
            for group in groups
        ]
        for group, own in zip(groups, rows, strict=True):
            parts = [question.of_rows(own) for question in questions]
            keys.append(
                add_task(
                    graph,
                    (name, group[0]),
                    _answer,
                    *(self._keys[b] for b in group),
                    questions=parts,
                )
            )
        kinds = [type(question) for question in questions]
        answers = run(graph, [add_tree(graph, keys, partial(_merge, kinds))])[0]
        for kind, answer in zip(kinds, answers, strict=True):
            if kind is ScoresQuery:
                answer[np.concatenate(rows)] = answer.copy()
        return answers

    def _groups(self) -> list[list[int]]:
        """The blocks of each task: one task for each thread if they are in memory, else one for each block."""
        blocks = list(range(len(self._keys)))
        if not self._resident:
            return [[block] for block in blocks]
        holders: dict[Any, list[int]] = {None: blocks}
        if client := active_client():
            # Asked afresh each round, since workers come and go.
            where, holders = (
                client.sync(client.scheduler.who_has, keys=self._keys),
                defaultdict(list),
            )
            for block, key in enumerate(self._keys):
                holders[min(where.get(key) or [None])].append(block)
        each = max(1, self._threads // len(holders))
        return [
            own[thread::each] for own in holders.values() for thread in range(min(each, len(own)))
        ]

    def in_one_task(self, function: Callable[..., Any]) -> tuple[Any, Any]:
        """A graph, and the key in it of ``function(*blocks)``."""
        graph = dict(self._graph)
        return graph, add_task(graph, unique_name("whole"), function, *self._keys)

    def transposed_times(self, coefficients: np.ndarray) -> np.ndarray:
        """(k, rows) to (k, columns)."""
        return self.ask([MomentsQuery(coefficients)])[0][0]

    @cached_property
    def center(self) -> np.ndarray:
        return self.transposed_times(np.full((1, len(self.array)), 1 / len(self.array)))[0]

    def variance(self, weights: np.ndarray) -> float:
        """The weighted mean squared distance of the rows from their weighted mean."""
        shares = weights / weights.sum()
        mean = self.transposed_times(shares[None])[0]
        graph, name = dict(self._graph), unique_name("variance")
        keys = [
            add_task(
                graph,
                (name, block),
                _spread,
                key,
                mean=mean,
                shares=shares[slice(*self._bounds[block : block + 2])],
            )
            for block, key in enumerate(self._keys)
        ]
        return float(sum(run(graph, keys)))

    def drive(
        self, recipes: Sequence[SolverFactory], advance: Callable[[], None] = lambda: None
    ) -> list[Any]:
        """Run solvers to their ends, and return their results. ``advance`` is called after each round."""
        if self.is_small:
            graph, whole = self.in_one_task(stack_rows)
            name = unique_name("solve")
            return run(
                graph,
                [
                    add_task(graph, (name, i), _drive_here, whole, recipe=r)
                    for i, r in enumerate(recipes)
                ],
            )
        batches = [
            recipes[start : start + _PROBLEMS_PER_PASS]
            for start in range(0, len(recipes), _PROBLEMS_PER_PASS)
        ]
        with one_blas_thread():
            return [result for batch in batches for result in _drive(batch, self.ask, advance)]


def stack_rows(*blocks: np.ndarray) -> np.ndarray:
    return np.concatenate(blocks)


def _answer(*blocks: np.ndarray, questions: Sequence[Query]) -> list[Any]:
    return [question.answer(blocks) for question in questions]


def _merge(kinds: Sequence[Any], *parts: list[Any]) -> list[Any]:
    return [
        kind.merge(answers) for kind, answers in zip(kinds, zip(*parts, strict=True), strict=True)
    ]


def _spread(block: np.ndarray, mean: np.ndarray, shares: np.ndarray) -> float:
    deviations = block - mean.astype(block.dtype)
    return float(np.einsum("ij,ij->i", deviations, deviations) @ shares)


def _drive_here(matrix: np.ndarray, recipe: SolverFactory) -> Any:
    return _drive([recipe], lambda questions: _answer(matrix, questions=questions), lambda: None)[0]


def _drive(
    recipes: Sequence[SolverFactory],
    ask: Callable[[list[Query]], list[Any]],
    advance: Callable[[], None],
) -> list[Any]:
    solvers, results = [recipe() for recipe in recipes], {}
    waiting = {i: next(solver) for i, solver in enumerate(solvers)}
    while waiting:
        for i, answer in zip(list(waiting), ask(list(waiting.values())), strict=True):
            try:
                waiting[i] = solvers[i].send(answer)
            except StopIteration as stop:
                results[i] = stop.value
                del waiting[i]
        advance()
    return [results[i] for i in range(len(solvers))]
