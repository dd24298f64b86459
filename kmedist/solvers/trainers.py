"""Newton's method and libsvm behind one interface, ``Trainer``, and the choice between them."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Protocol

import dask.array as da
import numpy as np
from dask.utils import format_bytes

from kmedist.compute import progress
from kmedist.compute.execution import run_graph
from kmedist.compute.graphs import add_task, array_of, graph_of, row_key, unique_name
from kmedist.compute.persist import persist
from kmedist.compute.planning import Resources
from kmedist.errors import OptionError
from kmedist.loops.linear import matrix_vector
from kmedist.solvers import working_set
from kmedist.solvers.libsvm import gram_of_rows, solve_with_libsvm
from kmedist.solvers.matrix import BlockMatrix, SolverFactory
from kmedist.solvers.newton import Solver, solve_hinge, solve_resumably, solve_smooth
from kmedist.solvers.problem import Problem, Solution

SOLVERS = ("auto", "libsvm", "distributed")
# libsvm wins on few rows with many features. With few features it crawls, and Newton is cheap.
_LIBSVM_MAX_ROWS = 2500
_LIBSVM_ROWS_PER_FEATURE = 3
# Good enough to compare values of C.
_ROUGH_GAP = 3e-3

Starts = Sequence[Solution] | None


class Trainer(Protocol):
    """A solver of any number of problems on one matrix of features or kernel values."""

    name: str

    def variance(self, weights: np.ndarray) -> float:
        """Compute the rows' weighted mean squared distance from their mean, in feature space."""

    def explore(self, problems: Sequence[Problem], starts: Starts) -> list[Solution]:
        """Solve roughly, to compare values of C. ``starts`` solved the same at a smaller C."""

    def solve(
        self, problems: Sequence[Problem], tol: float, starts: Starts = None
    ) -> list[Solution]:
        """Solve each problem to a relative duality gap of ``tol``, if that can be reached."""


class NewtonTrainer:
    """Newton's method, on a matrix of features that may be spread over a cluster."""

    name = "distributed"

    def __init__(self, matrix: BlockMatrix, max_iter: int) -> None:
        self._matrix = matrix
        self._max_iter = max_iter

    def variance(self, weights: np.ndarray) -> float:
        return self._matrix.variance(weights)

    def explore(self, problems: Sequence[Problem], starts: Starts) -> list[Solution]:
        return self._run(problems, _ROUGH_GAP, starts, None)

    def solve(
        self, problems: Sequence[Problem], tol: float, starts: Starts = None
    ) -> list[Solution]:
        if not all(working_set.suits(self._matrix, problem) for problem in problems):
            return self._run(problems, tol, starts, "Solving")
        with progress.stage("Solving") as advance, progress.listening(None):

            def solve(
                matrix: BlockMatrix, problem: Problem, gap: float, start: Solution | None
            ) -> Solution:
                factory = _solver_factory(matrix, problem, gap, self._max_iter, start)
                return matrix.run_solvers([factory], advance)[0]

            return [
                working_set.solve_on_working_set(self._matrix, problem, tol, self._max_iter, solve)
                for problem in problems
            ]

    @contextmanager
    def on_rows(self, rows: np.ndarray) -> Iterator["NewtonTrainer"]:
        """Make a trainer on some sorted rows of the matrix, for a ``with`` block."""
        with self._matrix.part(rows) as part:
            yield NewtonTrainer(part, self._max_iter)

    def _run(
        self, problems: Sequence[Problem], tol: float, starts: Starts, label: str | None
    ) -> list[Solution]:
        factories = [
            _solver_factory(self._matrix, problem, tol, self._max_iter, start)
            for problem, start in zip_longest(problems, starts or ())
        ]
        with progress.stage(label) as advance:
            return self._matrix.run_solvers(factories, advance)


def _solver_factory(
    matrix: BlockMatrix, problem: Problem, tol: float, max_iter: int, start: Solution | None
) -> SolverFactory:
    """Choose the solver for a problem's loss, and bind its arguments."""
    solver: Solver = solve_hinge if problem.loss.is_hinge else solve_smooth
    if not matrix.is_small:
        solver = partial(solve_resumably, solver)
    return partial(solver, problem, matrix.center, tol, max_iter, start)


class GramTrainer:
    """libsvm, on a Gram matrix in one block.

    ``polisher``, if given, makes the trainer that finishes the problems which libsvm leaves short
    of the gap.
    """

    name = "libsvm"

    def __init__(
        self, gram: da.Array, max_iter: int, polisher: Callable[[], NewtonTrainer] | None
    ) -> None:
        self._gram = persist(gram)
        self._polisher = polisher
        # One of Newton's iterations does the work of about one of libsvm's for each row.
        self._max_iter = min(2**31 - 1, max_iter * max(len(gram), 500))

    def variance(self, weights: np.ndarray) -> float:
        graph = graph_of(self._gram)
        shares = weights / weights.sum()
        name = unique_name("variance")
        key = add_task(graph, name, _variance, row_key(self._gram, 0), shares=shares)
        return run_graph(graph, [key])[0]

    def explore(self, problems: Sequence[Problem], starts: Starts) -> list[Solution]:
        return self._run(problems, _ROUGH_GAP)

    def solve(
        self, problems: Sequence[Problem], tol: float, starts: Starts = None
    ) -> list[Solution]:
        solutions = self._with_coefs(problems, self._run(problems, tol / 100))
        unconverged = [i for i, solution in enumerate(solutions) if solution.gap > tol]
        if self._polisher is not None and unconverged:
            polished = self._polisher().solve(
                [problems[i] for i in unconverged], tol, [solutions[i] for i in unconverged]
            )
            for i, solution in zip(unconverged, polished, strict=True):
                solutions[i] = solution
        return solutions

    def _with_coefs(self, problems: Sequence[Problem], solutions: list[Solution]) -> list[Solution]:
        """Add each solution's w. A Gram matrix alone has no features to give one."""
        return solutions

    def _run(self, problems: Sequence[Problem], tol: float) -> list[Solution]:
        """Run libsvm at its own tolerance ``tol``, with the problems shared among the threads."""
        graph = graph_of(self._gram)
        gram_key = row_key(self._gram, 0)
        name = unique_name("libsvm")
        per_task = math.ceil(len(problems) / Resources.current().threads)
        solve = partial(solve_with_libsvm, tol=tol, max_iter=self._max_iter)
        keys = []
        for start in range(0, len(problems), per_task):
            batch = problems[start : start + per_task]
            keys.append(add_task(graph, (name, start), solve, gram_key, problems=batch))
        return [solution for part in run_graph(graph, keys) for solution in part]


def _variance(gram: np.ndarray, shares: np.ndarray) -> float:
    return max(0.0, float(shares @ (np.diagonal(gram) - matrix_vector(gram, shares))))


class LibsvmTrainer(GramTrainer):
    """libsvm on the Gram matrix of some features, so that its solutions get a ``coef`` too."""

    def __init__(self, matrix: BlockMatrix, max_iter: int, polish: bool, centred: bool) -> None:
        graph, key = matrix.in_one_task(partial(gram_of_rows, centred=centred))
        name = unique_name("gram")
        add_task(graph, (name, 0, 0), np.asarray, key)
        n_rows = len(matrix.array)
        gram = array_of(graph, name, ((n_rows,), (n_rows,)), np.float64)
        polisher = partial(NewtonTrainer, matrix, max_iter) if polish else None
        super().__init__(gram, max_iter, polisher)
        self._matrix = matrix
        self._centred = centred

    def _with_coefs(self, problems: Sequence[Problem], solutions: list[Solution]) -> list[Solution]:
        center = self._matrix.center if self._centred else np.zeros(self._matrix.array.shape[1])
        coefficients = np.stack(
            [
                problem.row_coefficients(solution.duals)
                for problem, solution in zip(problems, solutions, strict=True)
            ]
        )
        coefs = self._matrix.transposed_times(coefficients)
        coefs = coefs - np.outer(coefficients.sum(axis=1), center)
        return [
            replace(solution, coef=coef, intercept=solution.intercept - float(coef @ center))
            for solution, coef in zip(solutions, coefs, strict=True)
        ]


def gram_fits(n_rows: int) -> bool:
    """Say whether one thread's share of memory holds a Gram matrix and a fold's copy of it."""
    resources = Resources.current()
    return 2.5 * 8 * n_rows**2 <= resources.spare_bytes / resources.threads


def require_gram_fits(n_rows: int) -> None:
    """Refuse libsvm on so many rows unless ``gram_fits``."""
    if not gram_fits(n_rows):
        raise OptionError(
            f"libsvm needs the Gram matrix of all {n_rows:,} bags ({format_bytes(8 * n_rows**2)}) "
            "in one worker, and it does not fit. Use solver='auto' or 'distributed'."
        )


def trainer_for(matrix: BlockMatrix, solver: str, max_iter: int, centred: bool = True) -> Trainer:
    """Choose the trainer for a matrix of features. ``solver`` is one of ``SOLVERS``.

    Pass ``centred=False`` for a problem in which the origin matters, as it does to the one-class
    machine.
    """
    n_rows, n_features = matrix.array.shape
    if solver == "libsvm":
        require_gram_fits(n_rows)
        return LibsvmTrainer(matrix, max_iter, polish=False, centred=centred)
    suits_libsvm = n_rows <= min(_LIBSVM_MAX_ROWS, _LIBSVM_ROWS_PER_FEATURE * n_features)
    if solver == "auto" and suits_libsvm and gram_fits(n_rows):
        return LibsvmTrainer(matrix, max_iter, polish=True, centred=centred)
    return NewtonTrainer(matrix, max_iter)
