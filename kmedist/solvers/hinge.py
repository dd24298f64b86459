"""Semismooth Newton on the augmented Lagrangian of the hinge loss.

The solver is a generator that yields questions about the matrix and is sent their answers, so the
same code runs on one block or a cluster, and several problems can share each pass over the data.

With shares a = α / cost in [0, 1] and a penalty ρ, the trial shares are clip(a + ρ · slack, 0, 1).
Newton steps minimise over w, with an exact line search and the bias solved exactly. Once the
gradient is small, the shares take the trial values and ρ grows.
"""

from functools import partial
from typing import Any

import numpy as np

from kmedist.loops.linear import clipped_dot
from kmedist.solvers.newton_steps import Solving, newton_direction, root
from kmedist.solvers.passes import ScoresQuery
from kmedist.solvers.problem import Problem, Solution

_FIRST_PENALTY, _PENALTY_GROWTH, _LARGEST_PENALTY = 0.5, 3.0, 1e6


def solve_hinge(
    problem: Problem,
    center: np.ndarray,
    tol: float,
    max_iter: int,
    start: Solution | None = None,
    note: Any = None,
) -> Solving:
    """Solve until the relative duality gap is at most ``tol``. ``center`` is roughly the mean row."""
    signs, costs, terms = problem.signs, problem.costs, problem.terms
    signed_costs, shares = signs * costs, np.zeros(len(signs))
    w, bias, scores = np.zeros(len(center)), 0.0, np.zeros(len(terms.to_rows(signs)))
    if start is not None and start.coef is not None:
        w, bias, scores = start.coef, start.intercept, start.scores
        shares = np.clip(np.divide(start.duals, costs, out=shares, where=costs > 0), 0, 1)
    penalty, n_iter, stepped, gaps = _FIRST_PENALTY, 0, False, list[float]()
    # Xᵀ(αy) is kept up to date from the changes in αy, which soon touch few rows.
    signed_duals, total = np.zeros(len(signs)), problem.bias_cost * center
    best_dual, best_duals, best = (
        -np.inf if problem.bias_cost else 0.0,
        shares * costs,
        (np.inf, w, bias, scores),
    )
    while True:
        trial = shares + penalty * problem.slacks(scores)
        if terms.has_bias:
            # The best bias also balances the duals, without which the dual objective bounds nothing.
            shift = root(
                partial(_imbalance, problem.bias_cost, trial, signs, penalty, signed_costs)
            )
            scores, bias, trial = scores + shift, bias + shift, trial - penalty * shift * signs
        duals = problem.balanced(costs * np.clip(trial, 0, 1))
        change = duals * signs - signed_duals
        change[np.abs(change) <= 1e-14 * duals] = 0
        curvatures = penalty * costs * ((trial > 0) & (trial < 1))
        sums, curvature = yield from terms.moments(change, curvatures, center, n_iter)
        signed_duals, total = signed_duals + change, total + sums
        primal = problem.objective(float(w @ w), scores, bias)
        dual = (duals * problem.margins).sum() - total @ total / 2
        if primal < best[0]:
            best = (primal, w, bias, scores)
        if dual > best_dual:
            best_dual, best_duals = dual, duals
        if (gap := problem.gap(best[0], best_dual)) <= tol or n_iter == max_iter:
            primal, w, bias, scores = best
            return Solution(w, bias, best_duals, scores, primal, gap, n_iter, None, tuple(gaps))
        # The gap is ½‖gradient‖², which Newton steps remove, plus a part that only new shares can.
        gradient = w - total
        if stepped and gradient @ gradient <= primal - dual:
            shares, penalty = np.clip(trial, 0, 1), min(penalty * _PENALTY_GROWTH, _LARGEST_PENALTY)
            stepped = False
            continue
        direction, bias_direction = newton_direction(curvature, gradient)
        bias_direction -= center @ direction
        moves = (yield ScoresQuery(direction)) + bias_direction
        along, term_moves = w @ direction + problem.bias_cost * bias_direction, terms.of(moves)
        step = _line_search(
            along, direction, trial, penalty * signs * term_moves, signed_costs * term_moves
        )
        w, bias, scores = w + step * direction, bias + step * bias_direction, scores + step * moves
        n_iter, stepped, gaps = n_iter + 1, True, [*gaps, gap]
        if note:
            note(w, bias, duals)


def _imbalance(
    wanted: float,
    trial: np.ndarray,
    signs: np.ndarray,
    penalty: float,
    signed_costs: np.ndarray,
    shift: float,
) -> float:
    """What Σ αy lacks after a shift of the bias."""
    return wanted - clipped_dot(trial, signs, penalty * shift, signed_costs)


def _line_search(
    along: float, direction: np.ndarray, trial: np.ndarray, slopes: np.ndarray, weights: np.ndarray
) -> float:
    length = float(direction @ direction)
    return (
        root(lambda step: along + step * length - clipped_dot(trial, slopes, step, weights))
        if length
        else 0.0
    )
