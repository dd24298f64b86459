"""Distances between points and between embeddings, without rounding away small differences."""

import numpy as np

from kmedist.loops.small import squared_distances as squared_distances

# Subtracting a centre this many lengthscales from zero costs the points near zero about 1e-10.
MAX_CENTER_DISTANCE = 2.0**20
# Squares of values up to this stay finite when summed over any realistic number of columns.
MAX_SCALED_VALUE = 1e150


def safe_origin(
    center: np.ndarray, points: np.ndarray, lengthscales: np.ndarray | float
) -> np.ndarray:
    """Choose the (d,) origin from which to measure (n, d) points.

    It is ``center``, but zero in each column where far points have drawn the centre away from the
    others. Measured from 1e20, all ordinary points are the same point. Measured from zero, each
    keeps the digits that it came with.
    """
    limit = MAX_CENTER_DISTANCE * lengthscales
    is_large = np.abs(center) > limit
    if not is_large.any():
        return center
    return np.where(is_large & (reach_from(center, points) > limit), 0.0, center)


def reach_from(center: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Find the greatest distance of a point from the centre, in each column."""
    return np.maximum(points.max(axis=0) - center, center - points.min(axis=0))


def in_lengthscales(
    points: np.ndarray, origin: np.ndarray | float, lengthscales: np.ndarray | float
) -> np.ndarray:
    """Compute (points − origin) / lengthscales, clipped to stay small enough to square."""
    with np.errstate(over="ignore"):
        scaled = (points - origin) / lengthscales
    return np.clip(scaled, -MAX_SCALED_VALUE, MAX_SCALED_VALUE, out=scaled)


def squared_mmd(
    products: np.ndarray, row_selves: np.ndarray, column_selves: np.ndarray
) -> np.ndarray:
    """Compute all ‖μ_i − ν_j‖² from the (n, m) products ⟨μ_i, ν_j⟩ and both sides' ‖μ‖²."""
    squared = np.multiply(products, -2, dtype=np.float64)
    squared += row_selves[:, None]
    squared += column_selves
    return squared
