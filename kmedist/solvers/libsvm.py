"""The same hinge problem through libsvm, on a Gram matrix that fits in one worker."""

import warnings
from collections.abc import Sequence

import numpy as np

from kmedist.loops.linear import weighted_sums
from kmedist.solvers.problem import HingeProblem, Solution, relative_gap


def centred_gram(*blocks: np.ndarray) -> np.ndarray:
    """The Gram matrix of rows about their mean, so that an offset in the features does not cancel."""
    rows = np.concatenate(blocks, dtype=np.float64)
    rows -= rows.mean(axis=0)
    return rows @ rows.T


def solve_with_libsvm(gram: np.ndarray, problems: Sequence[HingeProblem], tol: float, max_iter: int) -> list[Solution]:
    """Solutions without ``coef``. ``tol`` is libsvm's own, on the margins; the gap is measured afterwards."""
    from sklearn import config_context
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.svm import SVC

    # The gap tells of any shortfall. Filters are shared by threads, so this one is not put back.
    warnings.filterwarnings("ignore", "Solver terminated early", ConvergenceWarning)
    solutions, rows, part = [], np.empty(0, np.int64), gram
    for problem in problems:
        if not np.array_equal(rows, used := np.flatnonzero(problem.costs)):
            # Centring changes only the bias, and spares libsvm's float32 cache a large common term.
            rows, part = used, gram[np.ix_(used, used)].astype(np.float64, copy=False)
            means = part.mean(axis=0)
            part -= means
            part -= (means - means.mean())[:, None]
        with config_context(assume_finite=True, skip_parameter_validation=True):
            machine = SVC(kernel="precomputed", tol=tol, max_iter=max_iter)
            machine.fit(part, problem.signs[rows], sample_weight=problem.costs[rows])
        support, duals = rows[machine.support_], np.zeros(len(gram))
        duals[support] = np.abs(machine.dual_coef_[0])
        signed, intercept = duals * problem.signs, float(machine.intercept_[0])
        intercept -= float(signed[rows] @ means)
        scores = weighted_sums(gram, signed, np.array([0, len(gram)]))[0] + intercept
        squared_norm = float(signed @ (scores - intercept))
        primal = problem.objective(squared_norm, scores)
        gap = relative_gap(primal, duals.sum() - squared_norm / 2)
        solutions.append(Solution(None, intercept, duals, scores, primal, gap, int(machine.n_iter_[0])))
    return solutions
