"""What the Newton solvers share: where they start, the direction of a step, and its length."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import linalg, optimize

from kmedist.solvers.cholesky import shifted_cholesky
from kmedist.solvers.passes import Curvature, Query, ScoresQuery
from kmedist.solvers.problem import Problem, Solution

# A running solver, which yields queries about the matrix and is sent their answers.
Solving = Generator[Query, Any, Solution]
# Is called after each step, with w, the bias and the duals.
StepCallback = Callable[[np.ndarray, float, np.ndarray], None]


@dataclass(frozen=True, eq=False)
class Iterate:
    """A value of w and the bias, with the rows' scores there; or a direction in all three."""

    coef: np.ndarray
    bias: float
    scores: np.ndarray

    @classmethod
    def first(cls, problem: Problem, n_features: int, start: Solution | None) -> Self:
        if start is None or start.coef is None:
            return cls(np.zeros(n_features), 0.0, np.zeros(problem.n_rows))
        return cls(start.coef, start.intercept, start.scores)

    def shifted(self, shift: float) -> Self:
        """The iterate with a larger bias."""
        return type(self)(self.coef, self.bias + shift, self.scores + shift)

    def moved(self, direction: "Iterate", step: float) -> Self:
        return type(self)(
            self.coef + step * direction.coef,
            self.bias + step * direction.bias,
            self.scores + step * direction.scores,
        )

    def objective(self, problem: Problem) -> float:
        return problem.objective(float(self.coef @ self.coef), self.scores, self.bias)


def newton_direction(
    curvature: Curvature, gradient: np.ndarray, center: np.ndarray
) -> Generator[Query, Any, Iterate]:
    """Newton's direction, whose effect on the scores takes one pass over the matrix."""
    coef, centred_bias = _solve_newton_system(curvature, gradient)
    bias = centred_bias - center @ coef
    products = yield ScoresQuery(coef)
    return Iterate(coef, bias, products + bias)


def _solve_newton_system(curvature: Curvature, gradient: np.ndarray) -> tuple[np.ndarray, float]:
    """The steps for w and for the centred bias.

    Eliminating the bias centres the curved rows on their own mean.
    """
    if curvature.square is not None:
        square = curvature.square
        mean = square[-1, :-1] / square[-1, -1]
        direction = -_solve_shifted(square[:-1, :-1] - np.outer(mean, square[-1, :-1]), gradient)
    elif len(curvature.factor):
        rows = curvature.factor[:, :-1].astype(np.float64, copy=False)
        roots = curvature.factor[:, -1].astype(np.float64)
        mean = roots @ rows / (roots @ roots)
        rows = rows - np.outer(roots, mean)
        direction = rows.T @ _solve_shifted(rows @ rows.T, rows @ gradient) - gradient
    else:
        return -gradient, 0.0
    return direction, float(-mean @ direction)


def _solve_shifted(square: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """(I + square)⁻¹ vector. Where rounding swamps the identity, the shift is raised."""
    factor = shifted_cholesky(square, 1.0, growth=100)
    solution = linalg.cho_solve((factor, True), vector.astype(square.dtype), check_finite=False)
    return solution.astype(np.float64, copy=False)


def root(rising: Callable[[float], float]) -> float:
    """The point at which a rising function crosses zero, or 0 if it never does."""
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
