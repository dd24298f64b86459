"""Solving hinge problems with libsvm, on a Gram matrix that fits in one worker."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from kmedist.loops.linear import submatrix, weighted_sums
from kmedist.solvers.problem import Problem, Solution
from kmedist.solvers.terms import BothSides

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator


def gram_of_rows(*blocks: np.ndarray, centred: bool) -> np.ndarray:
    """Compute the (rows, rows) inner products of a matrix that is given as blocks of rows.

    Centring the rows first keeps a large offset in the features from cancelling their digits.
    """
    rows = np.concatenate(blocks, dtype=np.float64)
    if centred:
        # Equal rows then become exactly zero, which the rounding of their mean would prevent.
        rows -= rows[0].copy()
        rows -= rows.mean(axis=0)
    return rows @ rows.T


def solve_with_libsvm(
    gram: np.ndarray, problems: Sequence[Problem], tol: float, max_iter: int
) -> list[Solution]:
    """Solve each problem on the (rows, rows) Gram matrix. The solutions have no ``coef``.

    ``tol`` is libsvm's own tolerance, on the margins. The duality gap is measured afterwards.
    Consecutive problems that train on the same rows share one copy of their submatrix.
    """
    from sklearn import config_context

    solutions = []
    rows = np.empty(0, np.int64)
    for problem in problems:
        training_rows = np.flatnonzero(problem.costs[: len(gram)])
        if not np.array_equal(rows, training_rows):
            rows = training_rows
            # Centring spares libsvm's float32 cache a large common term. Unless the bias has a
            # cost, it changes only the bias.
            training_gram, means = submatrix(gram, rows, centred=not problem.bias_cost)
        with config_context(assume_finite=True, skip_parameter_validation=True):
            svm, factor = _fit_svm(problem, training_gram, rows, tol, max_iter)
        coefficients = np.zeros(len(gram))
        coefficients[rows[svm.support_]] = factor * svm.dual_coef_[0]
        intercept = factor * float(svm.intercept_[0]) - float(coefficients[rows] @ means)
        n_iter = int(np.max(svm.n_iter_))
        solutions.append(_measured_solution(problem, gram, coefficients, intercept, n_iter))
    return solutions


def _fit_svm(
    problem: Problem, gram: np.ndarray, rows: np.ndarray, tol: float, max_iter: int
) -> tuple["BaseEstimator", float]:
    """Fit the scikit-learn machine that poses a problem, on the Gram matrix of its ``rows``.

    Return the machine, and the factor that takes its scores to the problem's.
    """
    from kmedist.solvers._compat import SVC, SVR, OneClassSVM

    options = {"kernel": "precomputed", "tol": tol, "max_iter": max_iter}
    costs = problem.costs[rows]
    if problem.bias_cost:
        svm = OneClassSVM(nu=problem.bias_cost / costs.sum(), **options)
        return svm.fit(gram, sample_weight=costs / costs.mean()), costs.mean()
    if isinstance(problem.terms, BothSides):
        below, above = np.reshape(problem.margins, (2, -1))[:, rows]
        svm = SVR(epsilon=max(0.0, -(below[0] + above[0]) / 2), **options)
        return svm.fit(gram, (below - above) / 2, sample_weight=costs), 1.0
    return SVC(**options).fit(gram, problem.signs[rows] > 0, sample_weight=costs), 1.0


def _measured_solution(
    problem: Problem, gram: np.ndarray, coefficients: np.ndarray, intercept: float, n_iter: int
) -> Solution:
    """Make the solution that has these (rows,) coefficients, with its objective and gap."""
    duals = np.maximum(problem.terms.from_scores(coefficients) * problem.signs, 0)
    scores = weighted_sums(gram, coefficients, np.array([0, len(gram)]))[0] + intercept
    squared_norm = float(coefficients @ (scores - intercept))
    primal = problem.objective(squared_norm, scores, intercept)
    dual = (duals * problem.margins).sum() - squared_norm / 2
    return Solution(None, intercept, duals, scores, primal, problem.gap(primal, dual), n_iter)
