"""Semismooth Newton on the augmented Lagrangian of the hinge loss.

The solver is a generator that yields questions about the matrix and is sent their answers, so the
same code runs on one block or a cluster, and several problems can share each pass over the data.

With shares a = α / cost in [0, 1] and a penalty ρ, the trial shares are clip(a + ρ(1 − y·score), 0, 1).
Newton steps minimise over w, with an exact line search and the bias solved exactly. Once the
gradient is small, the shares take the trial values and ρ grows.
"""

from collections.abc import Callable, Generator
from functools import partial
from typing import Any

import numpy as np
from scipy import linalg, optimize

from kmedist.loops.linear import clipped_dot
from kmedist.solvers.passes import Curvature, Moments, Question, Scores
from kmedist.solvers.problem import HingeProblem, Solution, relative_gap

Solving = Generator[Question, Any, Solution]

_FIRST_PENALTY, _PENALTY_GROWTH, _LARGEST_PENALTY = 0.5, 3.0, 1e6
# A sample of this many rows for each feature gives a good enough Hessian.
_CURVED_ROWS_PER_FEATURE = 16


def solve_hinge(
    problem: HingeProblem, center: np.ndarray, tol: float, max_iter: int, start: Solution | None = None
) -> Solving:
    """Solve until the relative duality gap is at most ``tol``. ``center`` is roughly the mean row."""
    signs, costs = problem.signs, problem.costs
    signed_costs = signs * costs
    w, bias, scores, shares = np.zeros(len(center)), 0.0, np.zeros(len(signs)), np.zeros(len(signs))
    if start is not None and start.coef is not None:
        w, bias, scores = start.coef, start.intercept, start.scores
        shares = np.clip(np.divide(start.duals, costs, out=shares, where=costs > 0), 0, 1)
    penalty, n_iter, stepped = _FIRST_PENALTY, 0, False
    # Xᵀ(αy) is kept up to date from the changes in αy, which soon touch few rows.
    signed_duals, total = np.zeros(len(signs)), np.zeros(len(center))
    best_dual, best_duals, best = 0.0, shares * costs, (np.inf, w, bias, scores)
    while True:
        # The best bias also makes Σ αy = 0, without which the dual objective bounds nothing.
        trial = shares + penalty * (1 - signs * scores)
        shift = _root(partial(_imbalance, trial, signs, penalty, signed_costs))
        scores, bias, trial = scores + shift, bias + shift, trial - penalty * shift * signs
        duals = problem.balanced(costs * np.clip(trial, 0, 1))
        change = duals * signs - signed_duals
        change[np.abs(change) <= 1e-14 * duals] = 0
        curvatures = _sampled(penalty * costs * ((trial > 0) & (trial < 1)), len(center), n_iter)
        sums, curvature = yield Moments(change[None], curvatures, center)
        signed_duals, total = signed_duals + change, total + sums[0] - change.sum() * center
        primal, dual = problem.objective(float(w @ w), scores), duals.sum() - total @ total / 2
        if primal < best[0]:
            best = (primal, w, bias, scores)
        if dual > best_dual:
            best_dual, best_duals = dual, duals
        if relative_gap(best[0], best_dual) <= tol or n_iter == max_iter:
            primal, w, bias, scores = best
            return Solution(w, bias, best_duals, scores, primal, relative_gap(primal, best_dual), n_iter)
        # The gap is ½‖gradient‖², which Newton steps remove, plus a part that only new shares can.
        gradient = w - total
        if stepped and gradient @ gradient <= primal - dual:
            shares, penalty = np.clip(trial, 0, 1), min(penalty * _PENALTY_GROWTH, _LARGEST_PENALTY)
            stepped = False
            continue
        direction, bias_direction = _newton_direction(curvature, gradient)
        bias_direction -= center @ direction
        moves = (yield Scores(direction)) + bias_direction
        step = _line_search(w, direction, trial, penalty * signs * moves, signed_costs * moves)
        w, bias, scores = w + step * direction, bias + step * bias_direction, scores + step * moves
        n_iter, stepped = n_iter + 1, True


def _imbalance(trial: np.ndarray, signs: np.ndarray, penalty: float, signed_costs: np.ndarray, shift: float) -> float:
    """−Σ αy after a shift of the bias."""
    return -clipped_dot(trial, signs, penalty * shift, signed_costs)


def _sampled(curvatures: np.ndarray, width: int, seed: int) -> np.ndarray:
    count, most = np.count_nonzero(curvatures), _CURVED_ROWS_PER_FEATURE * max(width, 256)
    if count <= most:
        return curvatures
    odds = np.minimum(curvatures * (most / curvatures.sum()), 1)
    kept = np.random.default_rng(seed).random(len(curvatures)) < odds
    return np.divide(curvatures, odds, out=np.zeros_like(odds), where=kept)


def _newton_direction(curvature: Curvature, gradient: np.ndarray) -> tuple[np.ndarray, float]:
    """Steps for w and for the centred bias. Eliminating the bias centres the curved rows on their own mean."""
    if curvature.square is not None:
        square = curvature.square
        mean = square[-1, :-1] / square[-1, -1]
        direction = -_solve_shifted(square[:-1, :-1] - np.outer(mean, square[-1, :-1]), gradient)
    elif len(curvature.factor):
        rows, roots = curvature.factor[:, :-1], curvature.factor[:, -1]
        mean = roots @ rows / (roots @ roots)
        rows = rows - np.outer(roots, mean)
        direction = rows.T @ _solve_shifted(rows @ rows.T, rows @ gradient) - gradient
    else:
        return -gradient, 0.0
    return direction, float(-mean @ direction)


def _solve_shifted(square: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """(I + square)⁻¹ vector. Where rounding swamps the identity, the shift is raised."""
    shift = 1.0
    while True:
        try:
            shifted = square + shift * np.eye(len(square))
            return linalg.cho_solve(linalg.cho_factor(shifted, overwrite_a=True), vector)
        except linalg.LinAlgError:
            shift *= 100


def _line_search(
    w: np.ndarray, direction: np.ndarray, trial: np.ndarray, slopes: np.ndarray, weights: np.ndarray
) -> float:
    along, length = float(w @ direction), float(direction @ direction)
    return _root(lambda step: along + step * length - clipped_dot(trial, slopes, step, weights)) if length else 0.0


def _root(rising: Callable[[float], float]) -> float:
    """Where a rising, piecewise linear function crosses zero."""
    at_zero = rising(0.0)
    near, far = 0.0, -float(np.sign(at_zero))
    while far and rising(far) * np.sign(at_zero) > 0:
        near, far = far, 4 * far
        if abs(far) > 1e30:
            return 0.0
    return far and optimize.brentq(rising, near, far, xtol=1e-15, rtol=1e-12, disp=False)
