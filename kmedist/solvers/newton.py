"""Newton's method for a ``Problem``: one solver for the hinge loss, and one for smooth losses.

A solver is a generator that yields queries about the matrix and is sent their answers. So the same
code runs on one block or on a cluster, and several problems can share each pass over the data.
``BlockMatrix.run_solvers`` drives them.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from scipy import linalg, optimize

from kmedist.loops.linear import clipped_dot
from kmedist.solvers.problem import Problem, Solution
from kmedist.solvers.queries import Curvature, Query, ScoresQuery
from kmedist.solvers.ridge import shifted_cholesky
from kmedist.store.checkpoints import Checkpoint

# A running solver, which yields queries about the matrix and is sent their answers.
SolverRun = Generator[Query, Any, Solution]
# ``solve_hinge`` or ``solve_smooth``.
Solver = Callable[..., SolverRun]
# Is called after each step, with w, the bias and the dual variables.
StepCallback = Callable[[np.ndarray, float, np.ndarray], None]

# The augmented Lagrangian's ρ.
_FIRST_PENALTY = 0.5
_PENALTY_GROWTH = 3.0
_MAX_PENALTY = 1e6
# Reading a value in a pass costs about as much as this many multiply-adds of a curvature.
_PASS_COST = 16


@dataclass(frozen=True, eq=False)
class _Iterate:
    """A point of the search (w, the bias, and the rows' scores), or a direction in all three."""

    coef: np.ndarray
    bias: float
    scores: np.ndarray

    @classmethod
    def first(cls, problem: Problem, n_features: int, start: Solution | None) -> Self:
        """Start from an earlier solution if that has a w, and otherwise from zero."""
        if start is None or start.coef is None:
            return cls(np.zeros(n_features), 0.0, np.zeros(problem.n_rows))
        return cls(start.coef, start.intercept, start.scores)

    def shifted(self, shift: float) -> Self:
        """Add to the bias, and so to every score."""
        return type(self)(self.coef, self.bias + shift, self.scores + shift)

    def moved(self, direction: "_Iterate", step: float) -> Self:
        return type(self)(
            self.coef + step * direction.coef,
            self.bias + step * direction.bias,
            self.scores + step * direction.scores,
        )

    def objective(self, problem: Problem) -> float:
        return problem.objective(float(self.coef @ self.coef), self.scores, self.bias)


def _newton_direction(
    curvature: Curvature, gradient: np.ndarray, center: np.ndarray
) -> Generator[Query, Any, _Iterate]:
    """Find Newton's direction, and in one pass over the matrix its effect on the scores."""
    coef, centred_bias = _solve_newton_system(curvature, gradient)
    bias = centred_bias - center @ coef
    products = yield ScoresQuery(coef)
    return _Iterate(coef, bias, products + bias)


def _solve_newton_system(curvature: Curvature, gradient: np.ndarray) -> tuple[np.ndarray, float]:
    """Solve for the (features,) step of w, and the step of the centred bias.

    Eliminating the bias centres the curved rows on their own mean. A curvature that is held as a
    factor is inverted by the Woodbury identity.
    """
    if curvature.square is not None:
        square = curvature.square
        mean = square[-1, :-1] / square[-1, -1]
        direction = -_solve_plus_identity(
            square[:-1, :-1] - np.outer(mean, square[-1, :-1]), gradient
        )
    elif len(curvature.factor):
        rows = curvature.factor[:, :-1].astype(np.float64, copy=False)
        roots = curvature.factor[:, -1].astype(np.float64)
        mean = roots @ rows / (roots @ roots)
        rows = rows - np.outer(roots, mean)
        direction = rows.T @ _solve_plus_identity(rows @ rows.T, rows @ gradient) - gradient
    else:
        return -gradient, 0.0
    return direction, float(-mean @ direction)


def _solve_plus_identity(square: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Compute (I + square)⁻¹ vector. If rounding swamps I, a multiple of I is used."""
    factor = shifted_cholesky(square, 1.0, growth=100)
    solution = linalg.cho_solve((factor, True), vector.astype(square.dtype), check_finite=False)
    return solution.astype(np.float64, copy=False)


def _find_root(rising: Callable[[float], float]) -> float:
    """Find where a rising function crosses zero, by Brent's method. Give 0 if it never does."""
    sign = float(np.sign(rising(0.0)))
    if not sign:
        return 0.0
    near = 0.0
    far = -sign
    while rising(far) * sign > 0:
        near = far
        far *= 4
        if abs(far) > 1e30:
            return 0.0
    return optimize.brentq(rising, near, far, xtol=1e-15, rtol=1e-12, disp=False)


def solve_hinge(
    problem: Problem,
    center: np.ndarray,
    tol: float,
    max_iter: int,
    start: Solution | None = None,
    on_step: StepCallback | None = None,
) -> SolverRun:
    """Minimise a hinge loss, by semismooth Newton steps on its augmented Lagrangian.

    With shares a = α / cost in [0, 1] and a penalty ρ, the trial shares are clip(a + ρ · slack, 0,
    1). Newton steps minimise over w, with an exact line search and the bias solved exactly. Once
    the gradient is small, the shares take the trial values and ρ grows.

    ``center`` is roughly the matrix's mean row, as (features,). The solver begins at any ``start``,
    and stops at a relative duality gap of ``tol`` or after ``max_iter`` steps.
    """
    problem = problem.as_float64()
    signs = problem.signs
    costs = problem.costs
    signed_costs = signs * costs
    iterate = _Iterate.first(problem, len(center), start)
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
        curvature_cost = np.count_nonzero(curvatures) * len(center)
        defers_curvature = has_stepped and curvature_cost > _PASS_COST * problem.n_rows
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
            penalty = min(penalty * _PENALTY_GROWTH, _MAX_PENALTY)
            has_stepped = False
            continue

        if defers_curvature:
            _, curvature = yield from moments(np.zeros_like(change), curvatures)
        direction = yield from _newton_direction(curvature, gradient, center)
        step = _hinge_line_search(problem, signed_costs, trial, penalty, iterate, direction)
        iterate = iterate.moved(direction, step)
        has_stepped = True
        gaps.append(gap)
        if on_step is not None:
            on_step(iterate.coef, iterate.bias, duals)


def _first_shares(costs: np.ndarray, start: Solution | None) -> np.ndarray:
    """Give the start's dual variables as shares of their costs, or zeros if there is none."""
    shares = np.zeros(len(costs))
    if start is None or start.coef is None:
        return shares
    return np.clip(np.divide(start.duals, costs, out=shares, where=costs > 0), 0, 1)


def _balancing_shift(
    problem: Problem, signed_costs: np.ndarray, trial: np.ndarray, penalty: float
) -> float:
    """Find the best change of the bias, which also makes Σ α · sign equal the bias's cost.

    Without that balance, the dual objective bounds nothing.
    """

    def imbalance(shift: float) -> float:
        return problem.bias_cost - clipped_dot(trial, problem.signs, penalty * shift, signed_costs)

    return _find_root(imbalance)


def _hinge_line_search(
    problem: Problem,
    signed_costs: np.ndarray,
    trial: np.ndarray,
    penalty: float,
    iterate: _Iterate,
    direction: _Iterate,
) -> float:
    """Find the step along a direction that minimises the augmented Lagrangian."""
    squared_length = float(direction.coef @ direction.coef)
    if not squared_length:
        return 0.0
    linear_part = iterate.coef @ direction.coef + problem.bias_cost * direction.bias
    term_rates = problem.terms.from_scores(direction.scores)
    trial_rates = penalty * problem.signs * term_rates
    weights = signed_costs * term_rates

    def derivative(step: float) -> float:
        return linear_part + step * squared_length - clipped_dot(trial, trial_rates, step, weights)

    return _find_root(derivative)


def solve_smooth(
    problem: Problem,
    center: np.ndarray,
    tol: float,
    max_iter: int,
    start: Solution | None = None,
    on_step: StepCallback | None = None,
) -> SolverRun:
    """Minimise a loss that has a Hessian, by Newton steps with an exact line search.

    The arguments are those of ``solve_hinge``. The bias is solved exactly before each step, which
    makes the duality gap ½‖gradient‖².
    """
    iterate = _Iterate.first(problem, len(center), start)
    known_curvature = _earlier_curvature(problem, start)
    gaps: list[float] = []
    while True:
        if problem.terms.has_bias:
            shift = _smooth_line_search(problem, problem.slacks(iterate.scores), problem.signs)
            iterate = iterate.shifted(shift)
        slacks = problem.slacks(iterate.scores)
        duals = problem.costs * problem.loss.gradient(slacks)
        if known_curvature is None:
            curvatures = problem.costs * problem.loss.hessian(slacks)
        else:
            curvatures = np.zeros(len(slacks))
        dual_coef, curvature = yield from problem.terms.moments(
            duals * problem.signs, curvatures, center, seed=len(gaps)
        )
        if known_curvature is not None:
            curvature = known_curvature
        elif problem.loss.has_constant_hessian:
            known_curvature = curvature

        gradient = iterate.coef - dual_coef
        excess = float(gradient @ gradient) / 2
        dual = iterate.objective(problem) - excess
        gaps.append(problem.gap(dual + excess, dual))

        # The step is taken even if the gap is small already: it is cheap, and squares the error.
        direction = yield from _newton_direction(curvature, gradient, center)
        squared_length = direction.coef @ direction.coef
        if squared_length:
            slack_falls = problem.signs * problem.terms.from_scores(direction.scores)
            linear_part = iterate.coef @ direction.coef
            step = _smooth_line_search(problem, slacks, slack_falls, linear_part, squared_length)
            iterate = iterate.moved(direction, step)
        if on_step is not None:
            on_step(iterate.coef, iterate.bias, duals)

        if gaps[-1] <= tol or len(gaps) == max_iter:
            primal = iterate.objective(problem)
            return Solution(
                iterate.coef,
                iterate.bias,
                duals,
                iterate.scores,
                objective=primal,
                gap=problem.gap(primal, dual),
                n_iter=len(gaps),
                earlier_gaps=tuple(gaps),
                constant_hessian=(problem.costs, known_curvature) if known_curvature else None,
            )


def _smooth_line_search(
    problem: Problem,
    slacks: np.ndarray,
    slack_falls: np.ndarray,
    linear_part: float = 0.0,
    squared_length: float = 0.0,
) -> float:
    """Find the best step along a line on which the slacks fall at the rates ``slack_falls``.

    The derivative of ½‖w‖² along that line is ``linear_part + step · squared_length``.
    """
    weights = problem.costs * slack_falls

    def derivative(step: float) -> float:
        gradients = problem.loss.gradient(slacks - step * slack_falls)
        return linear_part + step * squared_length - weights @ gradients

    return _find_root(derivative)


def _earlier_curvature(problem: Problem, start: Solution | None) -> Curvature | None:
    """Rescale the start's constant Hessian, if it solved this problem at another C."""
    if start is None or start.constant_hessian is None:
        return None
    costs, curvature = start.constant_hessian
    ratio = problem.costs.sum() / costs.sum()
    if not np.allclose(ratio * costs, problem.costs, rtol=1e-9, atol=0):
        return None
    square = None if curvature.square is None else ratio * curvature.square
    return Curvature(square, ratio**0.5 * curvature.factor)


def solve_resumably(
    solver: Solver,
    problem: Problem,
    center: np.ndarray,
    tol: float,
    max_iter: int,
    start: Solution | None,
) -> SolverRun:
    """Run a solver from its checkpoint, and save its progress there, if the job keeps any.

    Any vector is a sound start, since its scores are computed afresh. So a stale checkpoint can
    only cost time.
    """
    # The costs are rounded, since an automatic C may differ in its last digits between runs.
    total_cost = f"{problem.costs.sum():.3e}"
    checkpoint = Checkpoint(
        problem.signs, problem.costs > 0, total_cost, problem.margins, len(center)
    )
    saved = checkpoint.load()
    if saved:
        products = yield ScoresQuery(saved["coef"])
        scores = products + saved["intercept"]
        start = Solution(**saved, scores=scores, objective=np.inf, gap=np.inf, n_iter=0)

    def save_step(coef: np.ndarray, intercept: float, duals: np.ndarray) -> None:
        checkpoint.save_if_due(coef=coef, intercept=intercept, duals=duals)

    solution = yield from solver(problem, center, tol, max_iter, start, save_step)
    checkpoint.save(coef=solution.coef, intercept=solution.intercept, duals=solution.duals)
    return solution
