"""Products with a float32 or float64 matrix, summed in float64 without converting the matrix."""

import numpy as np

from kmedist.loops.jit import reduction
from kmedist.loops.tiles import loop_input


def matrix_vector(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """(n, d) by (d,) to (n,)."""
    out = np.empty(len(matrix))
    _matrix_vector(loop_input(matrix), loop_input(vector, np.float64), out)
    return out


def weighted_sums(points: np.ndarray, weights: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Σ w x over each bag, as (bags, d). Rows of weight zero are not read."""
    out = np.zeros((len(offsets) - 1, points.shape[1]))
    _weighted_sums(loop_input(points), loop_input(weights, np.float64), loop_input(offsets, np.int64), out)
    return out


@reduction
def _matrix_vector(matrix: np.ndarray, vector: np.ndarray, out: np.ndarray) -> None:
    for row in range(matrix.shape[0]):
        total = 0.0
        for k in range(matrix.shape[1]):
            total += matrix[row, k] * vector[k]
        out[row] = total


@reduction
def _weighted_sums(points: np.ndarray, weights: np.ndarray, offsets: np.ndarray, out: np.ndarray) -> None:
    for bag in range(len(offsets) - 1):
        for row in range(offsets[bag], offsets[bag + 1]):
            weight = weights[row]
            if weight != 0:
                for k in range(points.shape[1]):
                    out[bag, k] += weight * points[row, k]


@reduction
def clipped_dot(start: np.ndarray, slope: np.ndarray, step: float, weights: np.ndarray) -> float:
    """Σ weights · clip(start − step · slope, 0, 1), which is all that a line search on a hinge needs."""
    total = 0.0
    for i in range(len(start)):
        total += weights[i] * min(max(start[i] - step * slope[i], 0.0), 1.0)
    return total
