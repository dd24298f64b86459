"""What the Newton solvers share: the direction of a step, and the search along it."""

from collections.abc import Callable, Generator
from typing import Any

import numpy as np
from scipy import linalg, optimize

from kmedist.solvers.passes import Curvature, Query
from kmedist.solvers.problem import Solution

Solving = Generator[Query, Any, Solution]


def newton_direction(curvature: Curvature, gradient: np.ndarray) -> tuple[np.ndarray, float]:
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


def root(rising: Callable[[float], float]) -> float:
    """Where a rising function crosses zero."""
    at_zero = rising(0.0)
    near, far = 0.0, -float(np.sign(at_zero))
    while far and rising(far) * np.sign(at_zero) > 0:
        near, far = far, 4 * far
        if abs(far) > 1e30:
            return 0.0
    return far and optimize.brentq(rising, near, far, xtol=1e-15, rtol=1e-12, disp=False)
