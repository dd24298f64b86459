"""Newton's method for the smooth losses, as a generator of queries like the hinge solver."""

import numpy as np

from kmedist.solvers.newton_steps import Iterate, Solving, StepCallback, newton_direction, root
from kmedist.solvers.passes import Curvature
from kmedist.solvers.problem import Problem, Solution


def solve_smooth(
    problem: Problem,
    center: np.ndarray,
    tol: float,
    max_iter: int,
    start: Solution | None = None,
    on_step: StepCallback | None = None,
) -> Solving:
    """Solve to a relative duality gap of ``tol``.

    The bias is solved exactly, which makes the gap ½‖gradient‖².
    """
    iterate = Iterate.first(problem, len(center), start)
    known_curvature = _earlier_curvature(problem, start)
    gaps: list[float] = []
    while True:
        if problem.terms.has_bias:
            shift = _line_search(problem, problem.slacks(iterate.scores), problem.signs)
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
        direction = yield from newton_direction(curvature, gradient, center)
        squared_length = direction.coef @ direction.coef
        if squared_length:
            slack_falls = problem.signs * problem.terms.from_scores(direction.scores)
            linear_part = iterate.coef @ direction.coef
            step = _line_search(problem, slacks, slack_falls, linear_part, squared_length)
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


def _line_search(
    problem: Problem,
    slacks: np.ndarray,
    slack_falls: np.ndarray,
    linear_part: float = 0.0,
    squared_length: float = 0.0,
) -> float:
    """The best step along a line on which the slacks fall at these rates.

    The penalty's derivative along it is ``linear_part + step · squared_length``.
    """
    weights = problem.costs * slack_falls

    def derivative(step: float) -> float:
        gradients = problem.loss.gradient(slacks - step * slack_falls)
        return linear_part + step * squared_length - weights @ gradients

    return root(derivative)


def _earlier_curvature(problem: Problem, start: Solution | None) -> Curvature | None:
    """A constant Hessian from the same problem at another C, scaled to this one."""
    if start is None or start.constant_hessian is None:
        return None
    costs, curvature = start.constant_hessian
    ratio = problem.costs.sum() / costs.sum()
    if not np.allclose(ratio * costs, problem.costs, rtol=1e-9, atol=0):
        return None
    square = None if curvature.square is None else ratio * curvature.square
    return Curvature(square, ratio**0.5 * curvature.factor)
