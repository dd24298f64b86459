"""Newton's method for the smooth losses, as a generator of questions like the hinge solver."""

from functools import partial
from typing import Any

import numpy as np

from kmedist.solvers import losses
from kmedist.solvers.newton_steps import Solving, newton_direction, root
from kmedist.solvers.passes import Curvature, ScoresQuery
from kmedist.solvers.problem import Problem, Solution


def solve_smooth(
    problem: Problem,
    center: np.ndarray,
    tol: float,
    max_iter: int,
    start: Solution | None = None,
    note: Any = None,
) -> Solving:
    """With the bias solved exactly, the duality gap is ½‖gradient‖²."""
    signs, costs, terms = problem.signs, problem.costs, problem.terms
    w, bias, scores = np.zeros(len(center)), 0.0, np.zeros(len(terms.to_rows(signs)))
    if start is not None and start.coef is not None:
        w, bias, scores = start.coef, start.intercept, start.scores
    fixed, n_iter, gaps = _earlier_curvature(problem, start), 0, list[float]()
    while True:
        if terms.has_bias:
            shift = root(partial(_rise, problem, problem.slacks(scores), signs, 0.0, 0.0))
            scores, bias = scores + shift, bias + shift
        slacks = problem.slacks(scores)
        duals, bends = (
            costs * losses.slope(problem.loss, slacks),
            costs * losses.bend(problem.loss, slacks),
        )
        total, curvature = yield from terms.moments(
            duals * signs, bends * (fixed is None), center, n_iter
        )
        if problem.loss == "squared":
            fixed = curvature = fixed or curvature
        gradient = w - total
        dual = problem.objective(float(w @ w), scores, bias) - (
            excess := float(gradient @ gradient) / 2
        )
        # The step is taken even if the gap is small already: it is cheap, and about squares the error.
        direction, bias_direction = newton_direction(curvature, gradient)
        bias_direction -= center @ direction
        moves = (yield ScoresQuery(direction)) + bias_direction
        gaps.append(problem.gap(dual + excess, dual))
        if length := direction @ direction:
            step = root(
                partial(_rise, problem, slacks, signs * terms.of(moves), w @ direction, length)
            )
            w, bias, scores = (
                w + step * direction,
                bias + step * bias_direction,
                scores + step * moves,
            )
        n_iter += 1
        if note:
            note(w, bias, duals)
        if gaps[-1] <= tol or n_iter == max_iter:
            primal = problem.objective(float(w @ w), scores, bias)
            memo = fixed and (costs, fixed)
            return Solution(
                w, bias, duals, scores, primal, problem.gap(primal, dual), n_iter, memo, tuple(gaps)
            )


def _rise(
    problem: Problem,
    slacks: np.ndarray,
    falls: np.ndarray,
    along: float,
    length: float,
    step: float,
) -> float:
    """The objective's derivative along a line on which the slacks fall."""
    return (
        along
        + step * length
        - (problem.costs * falls) @ losses.slope(problem.loss, slacks - step * falls)
    )


def _earlier_curvature(problem: Problem, start: Solution | None) -> Curvature | None:
    """The squared loss has one Hessian, which only grows with C."""
    if start is None or start.memo is None:
        return None
    costs, curvature = start.memo
    ratio = problem.costs.sum() / costs.sum()
    if not np.allclose(ratio * costs, problem.costs, rtol=1e-9, atol=0):
        return None
    return Curvature(
        None if curvature.square is None else ratio * curvature.square,
        ratio**0.5 * curvature.factor,
    )
