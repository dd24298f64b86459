"""Products with a float32 or float64 matrix, summed in float64 without converting the matrix."""

import numpy as np

from kmedist.loops import small
from kmedist.loops.jit import reduction
from kmedist.loops.tiles import loop_input


def matrix_vector(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """The product of an (n, d) matrix and a (d,) vector."""
    out = np.empty(len(matrix))
    _matrix_vector(loop_input(matrix), loop_input(vector, np.float64), out)
    return out


def weighted_sums(points: np.ndarray, weights: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Σ w x over each bag, as (bags, d). Rows of weight zero are not read."""
    out = np.zeros((len(offsets) - 1, points.shape[1]))
    _weighted_sums(
        loop_input(points), loop_input(weights, np.float64), loop_input(offsets, np.int64), out
    )
    return out


def centred_rows(
    matrix: np.ndarray, rows: np.ndarray, center: np.ndarray, factors: np.ndarray, out: np.ndarray
) -> None:
    """Write (row − center, 1) · factor for some rows of a matrix."""
    _centred_rows(loop_input(matrix), rows, loop_input(center, np.float64), factors, out)


@reduction
def _centred_rows(
    matrix: np.ndarray, rows: np.ndarray, center: np.ndarray, factors: np.ndarray, out: np.ndarray
) -> None:
    for i in range(len(rows)):
        source = matrix[rows[i]]
        target = out[i]
        for k in range(len(source)):
            target[k] = (source[k] - center[k]) * factors[i]
        target[len(source)] = factors[i]


def weighted_moments(points: np.ndarray, weights: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Each bag's Σ w, its weighted mean, and each column's Σ w (x − mean)², as (bags, 1 + 2d)."""
    out = np.zeros((len(offsets) - 1, 1 + 2 * points.shape[1]))
    _weighted_moments(
        loop_input(points), loop_input(weights, np.float64), loop_input(offsets, np.int64), out
    )
    return out


@reduction
def _weighted_moments(
    points: np.ndarray, weights: np.ndarray, offsets: np.ndarray, out: np.ndarray
) -> None:
    d = points.shape[1]
    for bag in range(len(offsets) - 1):
        first = offsets[bag]
        means = out[bag, 1 : 1 + d]
        scatters = out[bag, 1 + d :]
        mass = 0.0
        # Measured from one of the bag's points, a constant column has a variance of exactly zero.
        for row in range(first, offsets[bag + 1]):
            mass += weights[row]
            for k in range(d):
                means[k] += weights[row] * (np.float64(points[row, k]) - points[first, k])
        for k in range(d):
            means[k] = points[first, k] + (means[k] / mass if mass > 0 else 0.0)
        for row in range(first, offsets[bag + 1]):
            if weights[row] != 0:
                for k in range(d):
                    scatters[k] += weights[row] * (points[row, k] - means[k]) ** 2
        out[bag, 0] = mass


@reduction
def _matrix_vector(matrix: np.ndarray, vector: np.ndarray, out: np.ndarray) -> None:
    for row in range(matrix.shape[0]):
        total = 0.0
        for k in range(matrix.shape[1]):
            total += matrix[row, k] * vector[k]
        out[row] = total


@reduction
def _weighted_sums(
    points: np.ndarray, weights: np.ndarray, offsets: np.ndarray, out: np.ndarray
) -> None:
    for bag in range(len(offsets) - 1):
        for row in range(offsets[bag], offsets[bag + 1]):
            weight = weights[row]
            if weight != 0:
                for k in range(points.shape[1]):
                    out[bag, k] += weight * points[row, k]


@reduction
def clipped_dot(start: np.ndarray, rate: np.ndarray, step: float, weights: np.ndarray) -> float:
    """Σ weights · clip(start − step · rate, 0, 1): all that a line search on a hinge needs."""
    total = 0.0
    for i in range(len(start)):
        total += weights[i] * min(max(start[i] - step * rate[i], 0.0), 1.0)
    return total


def are_finite(values: np.ndarray) -> bool:
    """Whether all values are finite. Large arrays take one pass, with nothing allocated."""
    if values.flags.c_contiguous and values.size > small.MAX_SIZE:
        return _sum_of_zeros(loop_input(values).reshape(-1)) == 0
    return bool(np.isfinite(values).all())


@reduction
def _sum_of_zeros(values: np.ndarray) -> float:
    """Σ 0 · value, which is NaN if any value is NaN or infinite."""
    total = zero = values.dtype.type(0)
    for i in range(len(values)):
        total += values[i] * zero
    return total


def submatrix(square: np.ndarray, rows: np.ndarray, centred: bool) -> tuple[np.ndarray, np.ndarray]:
    """Some rows and the same columns of a symmetric matrix, in float64.

    Also returns the rows' means that centring took off, which are zeros unless ``centred``.
    """
    out = np.empty((len(rows), len(rows)))
    means = np.zeros(len(rows))
    _submatrix(loop_input(square), loop_input(rows, np.uint64), centred, out, means)
    return out, means


@reduction
def _submatrix(
    square: np.ndarray, rows: np.ndarray, centred: bool, out: np.ndarray, means: np.ndarray
) -> None:
    for i in range(len(rows)):
        source = square[rows[i]]
        total = 0.0
        for j in range(len(rows)):
            out[i, j] = source[rows[j]]
            total += out[i, j]
        means[i] = total / len(rows) if centred else 0.0
    overall = means.mean()
    for i in range(len(rows)):
        for j in range(len(rows)):
            out[i, j] -= means[j] + (means[i] - overall)
