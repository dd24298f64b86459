"""The two solvers behind one interface, and the choice between them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

import dask.array as da
import numpy as np
from dask.utils import format_bytes

from kmedist.cluster import progress
from kmedist.cluster.execution import persist, run
from kmedist.cluster.graphs import add_task, array_of, graph_of, row_key, unique_name
from kmedist.cluster.planning import Resources
from kmedist.errors import OptionError
from kmedist.loops.linear import matrix_vector
from kmedist.solvers.checkpoints import resumable
from kmedist.solvers.hinge import solve_hinge
from kmedist.solvers.libsvm import centred_gram, plain_gram, solve_with_libsvm
from kmedist.solvers.matrix import BlockMatrix
from kmedist.solvers.problem import Problem, Solution
from kmedist.solvers.smooth import solve_smooth

SOLVERS = ("auto", "libsvm", "distributed")
# libsvm wins on few rows with many features. With few features it crawls, and Newton's steps are cheap.
LIBSVM_MOST_ROWS, _LIBSVM_ROWS_PER_FEATURE = 2500, 3
# Good enough to compare values of C.
_ROUGH_GAP = 3e-3

Starts = Sequence[Solution] | None


class Trainer(Protocol):
    name: str

    def variance(self, weights: np.ndarray) -> float:
        """The weighted mean squared distance of the rows from their mean, in feature space."""

    def explore(self, problems: Sequence[Problem], starts: Starts) -> list[Solution]:
        """Rough solutions, for their scores. ``starts`` are those of the same folds at a smaller C."""

    def solve(
        self, problems: Sequence[Problem], tol: float, starts: Starts = None
    ) -> list[Solution]:
        """Solutions to a relative duality gap of ``tol``, if that can be reached."""


class NewtonTrainer:
    name = "distributed"

    def __init__(self, matrix: BlockMatrix, max_iter: int) -> None:
        self._matrix, self._max_iter = matrix, max_iter

    def variance(self, weights: np.ndarray) -> float:
        return self._matrix.variance(weights)

    def explore(self, problems: Sequence[Problem], starts: Starts) -> list[Solution]:
        return self._run(problems, _ROUGH_GAP, starts, None)

    def solve(
        self, problems: Sequence[Problem], tol: float, starts: Starts = None
    ) -> list[Solution]:
        return self._run(problems, tol, starts, "Solving")

    def _run(
        self, problems: Sequence[Problem], tol: float, starts: Starts, label: str | None
    ) -> list[Solution]:
        recipes = [
            partial(
                solver if self._matrix.is_small else resumable(solver),
                problem,
                self._matrix.center,
                tol,
                self._max_iter,
                starts[i] if starts else None,
            )
            for i, problem in enumerate(problems)
            for solver in [solve_hinge if problem.loss.is_hinge else solve_smooth]
        ]
        with progress.stage(label) as advance:
            return self._matrix.drive(recipes, advance)


class GramTrainer:
    """libsvm on a Gram matrix in one block. ``polisher`` gives a trainer for what libsvm leaves short of the gap."""

    name = "libsvm"

    def __init__(
        self, gram: da.Array, max_iter: int, polisher: Callable[[], NewtonTrainer] | None
    ) -> None:
        self._gram, self._polisher = persist(gram), polisher
        # One of Newton's iterations does the work of about one of libsvm's for each row.
        self._max_iter = min(2**31 - 1, max_iter * max(len(gram), 500))

    def variance(self, weights: np.ndarray) -> float:
        graph, shares = graph_of(self._gram), weights / weights.sum()
        return run(
            graph,
            [
                add_task(
                    graph, unique_name("variance"), _variance, row_key(self._gram, 0), shares=shares
                )
            ],
        )[0]

    def explore(self, problems: Sequence[Problem], starts: Starts) -> list[Solution]:
        return self._run(problems, _ROUGH_GAP)

    def solve(
        self, problems: Sequence[Problem], tol: float, starts: Starts = None
    ) -> list[Solution]:
        solutions = self._completed(problems, self._run(problems, tol / 100))
        if self._polisher and (short := [i for i, each in enumerate(solutions) if each.gap > tol]):
            polished = self._polisher().solve(
                [problems[i] for i in short], tol, [solutions[i] for i in short]
            )
            for i, solution in zip(short, polished, strict=True):
                solutions[i] = solution
        return solutions

    def _completed(self, problems: Sequence[Problem], solutions: list[Solution]) -> list[Solution]:
        return solutions

    def _run(self, problems: Sequence[Problem], tol: float) -> list[Solution]:
        graph, name = graph_of(self._gram), unique_name("libsvm")
        size = -(-len(problems) // Resources.current().threads)
        solve = partial(solve_with_libsvm, tol=tol, max_iter=self._max_iter)
        keys = [
            add_task(
                graph,
                (name, start),
                solve,
                row_key(self._gram, 0),
                problems=problems[start : start + size],
            )
            for start in range(0, len(problems), size)
        ]
        return [solution for part in run(graph, keys) for solution in part]


def _variance(gram: np.ndarray, shares: np.ndarray) -> float:
    return max(0.0, float(shares @ (np.diagonal(gram) - matrix_vector(gram, shares))))


class LibsvmTrainer(GramTrainer):
    """libsvm on the Gram matrix of some features, so that its solutions get a ``coef`` too."""

    def __init__(self, matrix: BlockMatrix, max_iter: int, polish: bool, centred: bool) -> None:
        whole = centred_gram if centred else plain_gram
        (graph, key), name, m = matrix.in_one_task(whole), unique_name("gram"), len(matrix.array)
        add_task(graph, (name, 0, 0), np.asarray, key)
        polisher = partial(NewtonTrainer, matrix, max_iter) if polish else None
        super().__init__(array_of(graph, name, ((m,), (m,)), np.float64), max_iter, polisher)
        self._matrix, self._centred = matrix, centred

    def _completed(self, problems: Sequence[Problem], solutions: list[Solution]) -> list[Solution]:
        center = self._matrix.center * self._centred
        signed = np.stack(
            [
                problem.row_coefficients(each.duals)
                for each, problem in zip(solutions, problems, strict=True)
            ]
        )
        coefs = self._matrix.transposed_times(signed) - np.outer(signed.sum(axis=1), center)
        return [
            replace(each, coef=coef, intercept=each.intercept - float(coef @ center))
            for each, coef in zip(solutions, coefs, strict=True)
        ]


def gram_fits(n_rows: int) -> bool:
    """Whether one thread's share of memory holds a Gram matrix and a fold's copy of it."""
    resources = Resources.current()
    return 2.5 * 8 * n_rows**2 <= resources.spare_bytes / resources.threads


def require_gram_fits(n_rows: int) -> None:
    if not gram_fits(n_rows):
        raise OptionError(
            f"libsvm needs the Gram matrix of all {n_rows:,} bags ({format_bytes(8 * n_rows**2)}) in one worker, "
            "and it does not fit. Use solver='auto' or 'distributed'."
        )


def trainer_for(matrix: BlockMatrix, solver: str, max_iter: int, centred: bool = True) -> Trainer:
    """``centred`` is false for a problem in which the origin matters."""
    n_rows, n_features = matrix.array.shape
    if solver == "libsvm":
        require_gram_fits(n_rows)
        return LibsvmTrainer(matrix, max_iter, polish=False, centred=centred)
    if (
        solver == "auto"
        and n_rows <= min(LIBSVM_MOST_ROWS, _LIBSVM_ROWS_PER_FEATURE * n_features)
        and gram_fits(n_rows)
    ):
        return LibsvmTrainer(matrix, max_iter, polish=True, centred=centred)
    return NewtonTrainer(matrix, max_iter)
