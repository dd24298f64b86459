"""Semismooth Newton on the augmented Lagrangian of the hinge loss.

The solver is a generator that yields queries about the matrix and is sent their answers, so the
same code runs on one block or a cluster, and several problems can share each pass over the data.

With shares a = α / cost in [0, 1] and a penalty ρ, the trial shares are clip(a + ρ · slack, 0, 1).
Newton steps minimise over w, with an exact line search and the bias solved exactly. Once the
gradient is small, the shares take the trial values and ρ grows.
"""

from functools import partial

import numpy as np

from kmedist.loops.linear import clipped_dot
from kmedist.solvers.newton_steps import Iterate, Solving, StepCallback, newton_direction, root
from kmedist.solvers.problem import Problem, Solution

_FIRST_PENALTY = 0.5
_PENALTY_GROWTH = 3.0
_LARGEST_PENALTY = 1e6
# Reading a value in a pass costs about as much as this many multiply-adds of a curvature.
_PASS_COST = 16


def solve_hinge(
    problem: Problem,
    center: np.ndarray,
    tol: float,
    max_iter: int,
    start: Solution | None = None,
    on_step: StepCallback | None = None,
) -> Solving:
    """Solve to a relative duality gap of ``tol``. ``center`` is roughly the mean row."""
    problem = problem.spelled_out()
    signs = problem.signs
    costs = problem.costs
    signed_costs = signs * costs
    iterate = Iterate.first(problem, len(center), start)
    shares = _first_shares(costs, start)
    penalty = _FIRST_PENALTY
    has_stepped = False
    gaps: list[float] = []

    # The duals' own w, Xᵀ(αy), is kept up to date from the changes in αy, which soon are few.
    signed_duals = np.zeros(len(signs))
    dual_coef = problem.bias_cost * center

    best = iterate
    best_primal = np.inf
    best_duals = shares * costs
    best_dual = -np.inf if problem.bias_cost else 0.0

    while True:
        trial = shares + penalty * problem.slacks(iterate.scores)
        if problem.terms.has_bias:
            shift = _balancing_shift(problem, signed_costs, trial, penalty)
            iterate = iterate.shifted(shift)
            trial = trial - penalty * shift * signs
        duals = problem.balanced(costs * np.clip(trial, 0, 1))

        change = duals * signs - signed_duals
        change[np.abs(change) <= 1e-14 * duals] = 0
        is_on_margin = (trial > 0) & (trial < 1)
        curvatures = problem.terms.thinned(penalty * costs * is_on_margin, len(center), len(gaps))
        moments = partial(problem.terms.moments, center=center, seed=len(gaps), is_rough=True)
        # After a step, the solver often stops or takes new shares, and so needs no curvature.
        defers_curvature = has_stepped and np.count_nonzero(curvatures) * len(center) > (
            _PASS_COST * problem.n_rows
        )
        asked = np.zeros_like(curvatures) if defers_curvature else curvatures
        coef_change, curvature = yield from moments(change, asked)
        signed_duals = signed_duals + change
        dual_coef = dual_coef + coef_change

        primal = iterate.objective(problem)
        dual = (duals * problem.margins).sum() - dual_coef @ dual_coef / 2
        if primal < best_primal:
            best = iterate
            best_primal = primal
        if dual > best_dual:
            best_duals = duals
            best_dual = dual
        gap = problem.gap(best_primal, best_dual)
        if gap <= tol or len(gaps) == max_iter:
            return Solution(
                best.coef,
                best.bias,
                best_duals,
                best.scores,
                objective=best_primal,
                gap=gap,
                n_iter=len(gaps),
                earlier_gaps=tuple(gaps),
            )

        # The gap is ½‖gradient‖², which Newton steps remove, plus a part that only new shares can.
        gradient = iterate.coef - dual_coef
        if has_stepped and gradient @ gradient <= primal - dual:
            shares = np.clip(trial, 0, 1)
            penalty = min(penalty * _PENALTY_GROWTH, _LARGEST_PENALTY)
            has_stepped = False
            continue

        if defers_curvature:
            _, curvature = yield from moments(np.zeros_like(change), curvatures)
        direction = yield from newton_direction(curvature, gradient, center)
        step = _line_search(problem, signed_costs, trial, penalty, iterate, direction)
        iterate = iterate.moved(direction, step)
        has_stepped = True
        gaps.append(gap)
        if on_step is not None:
            on_step(iterate.coef, iterate.bias, duals)


def _first_shares(costs: np.ndarray, start: Solution | None) -> np.ndarray:
    shares = np.zeros(len(costs))
    if start is None or start.coef is None:
        return shares
    return np.clip(np.divide(start.duals, costs, out=shares, where=costs > 0), 0, 1)


def _balancing_shift(
    problem: Problem, signed_costs: np.ndarray, trial: np.ndarray, penalty: float
) -> float:
    """The best change of the bias, which is also the one that makes Σ αy equal the bias's cost.

    Without that balance, the dual objective bounds nothing.
    """

    def imbalance(shift: float) -> float:
        return problem.bias_cost - clipped_dot(trial, problem.signs, penalty * shift, signed_costs)

    return root(imbalance)


def _line_search(
    problem: Problem,
    signed_costs: np.ndarray,
    trial: np.ndarray,
    penalty: float,
    iterate: Iterate,
    direction: Iterate,
) -> float:
    """The step along a direction that minimises the augmented Lagrangian."""
    squared_length = float(direction.coef @ direction.coef)
    if not squared_length:
        return 0.0
    linear_part = iterate.coef @ direction.coef + problem.bias_cost * direction.bias
    term_rates = problem.terms.from_scores(direction.scores)
    trial_rates = penalty * problem.signs * term_rates
    weights = signed_costs * term_rates

    def derivative(step: float) -> float:
        return linear_part + step * squared_length - clipped_dot(trial, trial_rates, step, weights)

    return root(derivative)
