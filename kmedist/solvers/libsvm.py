"""The same hinge problems through libsvm, on a Gram matrix that fits in one worker."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kmedist.loops.linear import submatrix, weighted_sums
from kmedist.solvers.problem import Problem, Solution
from kmedist.solvers.terms import BothSides


def centred_gram(*blocks: np.ndarray) -> np.ndarray:
    """The Gram matrix of rows about their mean, so that an offset in the features does not cancel."""
    rows = np.concatenate(blocks, dtype=np.float64)
    rows -= rows.mean(axis=0)
    return rows @ rows.T


def plain_gram(*blocks: np.ndarray) -> np.ndarray:
    rows = np.concatenate(blocks, dtype=np.float64)
    return rows @ rows.T


def solve_with_libsvm(
    gram: np.ndarray, problems: Sequence[Problem], tol: float, max_iter: int
) -> list[Solution]:
    """Solutions without ``coef``. ``tol`` is libsvm's own, on the margins; the gap is measured afterwards."""
    from sklearn import config_context

    solutions, rows, part = [], np.empty(0, np.int64), gram
    for problem in problems:
        if not np.array_equal(rows, used := np.flatnonzero(problem.costs[: len(gram)])):
            # Centring spares libsvm's float32 cache a large common term. With two sides it changes only the bias.
            rows, (part, means) = used, submatrix(gram, used, centred=not problem.bias_cost)
        with config_context(assume_finite=True, skip_parameter_validation=True):
            machine, factor = _fitted(
                problem, part, rows, {"kernel": "precomputed", "tol": tol, "max_iter": max_iter}
            )
        signed = np.zeros(len(gram))
        signed[rows[machine.support_]] = factor * machine.dual_coef_[0]
        duals = np.maximum(problem.terms.of(signed) * problem.signs, 0)
        intercept = factor * float(machine.intercept_[0]) - float(signed[rows] @ means)
        scores = weighted_sums(gram, signed, np.array([0, len(gram)]))[0] + intercept
        squared_norm = float(signed @ (scores - intercept))
        primal = problem.objective(squared_norm, scores, intercept)
        gap = problem.gap(primal, (duals * problem.margins).sum() - squared_norm / 2)
        solutions.append(
            Solution(None, intercept, duals, scores, primal, gap, int(np.max(machine.n_iter_)))
        )
    return solutions


def _fitted(
    problem: Problem, gram: np.ndarray, rows: np.ndarray, options: dict[str, Any]
) -> tuple[Any, float]:
    """The machine that poses this problem, and the factor from its scores to ours."""
    from kmedist.solvers.sklearn_svms import SVC, SVR, OneClassSVM

    costs = problem.costs[rows]
    if problem.bias_cost:
        machine = OneClassSVM(nu=problem.bias_cost / costs.sum(), **options)
        return machine.fit(gram, sample_weight=costs / costs.mean()), costs.mean()
    if isinstance(problem.terms, BothSides):
        below, above = problem.margins.reshape(2, -1)[:, rows]
        machine = SVR(epsilon=max(0.0, -(below[0] + above[0]) / 2), **options)
        return machine.fit(gram, (below - above) / 2, sample_weight=costs), 1.0
    return SVC(**options).fit(gram, problem.signs[rows] > 0, sample_weight=costs), 1.0
