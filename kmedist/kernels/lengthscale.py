"""The automatic lengthscale, and distances in float64."""

import numpy as np
from scipy.spatial.distance import squareform

from kmedist.kernels.origin import safe_origin
from kmedist.kernels.sentinels import sentinel_threshold

_MEDIAN_POINTS = 1000
# Summing a bag's points in another order moves its embedding by up to this share of its length,
# since Nyström's whitening amplifies the rounding of float32.
EMBEDDING_RESOLUTION = 1e-3


def squared_distances(x: np.ndarray, z: np.ndarray) -> np.ndarray:
    """All ‖x_i − z_j‖², by a matrix product, with the close pairs that it gets wrong done again."""
    norms = np.add.outer(np.einsum("ik,ik->i", x, x), np.einsum("jk,jk->j", z, z))
    squared = x @ z.T
    squared *= -2
    squared += norms
    norms *= 1e-4
    rows, columns = np.nonzero(squared < norms)
    step = max(1, 2**20 // x.shape[1])
    for start in range(0, len(rows), step):
        i = rows[start : start + step]
        j = columns[start : start + step]
        squared[i, j] = np.square(x[i] - z[j]).sum(axis=1)
    return squared


def squared_mmd(
    products: np.ndarray, row_selves: np.ndarray, column_selves: np.ndarray
) -> np.ndarray:
    """All ‖μ_i − ν_j‖², from the inner products ⟨μ_i, ν_j⟩ and the squared norms of both sides."""
    squared = np.multiply(products, -2, dtype=np.float64)
    squared += row_selves[:, None]
    squared += column_selves
    return squared


def column_spreads(points: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each column's standard deviation, or 1 where it is constant.

    Wild values are first drawn in, or one stray −9999 would hide its column from the kernel.
    """
    points = np.array([_winsorised(column, weights) for column in np.asfortranarray(points).T]).T
    # Dividing by the range first keeps the squares of very large or very small units finite.
    ranges = np.ptp(points, axis=0)
    unit = (points - points[0]) / np.where(ranges > 0, ranges, 1)
    deviations = unit - np.average(unit, axis=0, weights=weights)
    spreads = ranges * np.sqrt(np.average(deviations**2, axis=0, weights=weights))
    return np.where(spreads > 0, spreads, 1.0)


def _winsorised(column: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The column, clipped at three times its 1–99% range beyond either end of that range.

    That is no help where the range is empty, or where sentinels set it. There they give way to the
    median first.
    """
    low, median, high = _quantiles(column, weights, [0.01, 0.5, 0.99])
    deviations = np.abs(column - median)
    threshold = sentinel_threshold(deviations, weights, is_sparse=low == high)
    if threshold < np.inf and (low == high or max(median - low, high - median) > threshold):
        column = np.where(deviations > threshold, median, column)
        low, high = _quantiles(column, weights, [0.01, 0.99])
    reach = 3 * (high - low) if high > low else np.inf
    return np.clip(column, low - reach, high + reach)


def embedding_resolution(squared_lengths: np.ndarray) -> float:
    """Give the distance within which embeddings of these squared lengths differ only by rounding.

    Lengths beyond 1 come from a linear kernel's origin, and say nothing of the bags' differences.
    """
    return EMBEDDING_RESOLUTION * min(1.0, float(np.abs(squared_lengths).max())) ** 0.5


def median_distance(points: np.ndarray, weights: np.ndarray, resolution: float = 0.0) -> float:
    """The weighted median of the distances beyond ``resolution``, or 1 if there is none."""
    if len(points) > _MEDIAN_POINTS:
        chosen = np.random.default_rng(0).choice(
            len(points), _MEDIAN_POINTS, p=weights / weights.sum()
        )
        points = points[chosen]
        weights = np.ones(_MEDIAN_POINTS)
    # A small deviation from the median stands in for the lengthscale, which is not known yet.
    probed = points[:: len(points) // 64 + 1]
    deviations = np.abs(probed - np.quantile(probed, 0.5, axis=0, method="lower"))
    points = points - safe_origin(
        points.mean(axis=0), points, np.quantile(deviations, 0.25, axis=0, method="lower")
    )
    return weighted_median_distance(squared_distances(points, points), weights, resolution)


def weighted_median_distance(
    squared: np.ndarray, weights: np.ndarray, resolution: float = 0.0
) -> float:
    """``median_distance``, from a square matrix of squared distances."""
    pairs = squareform(squared, checks=False)
    apart = pairs > resolution**2
    if not apart.any():
        return 1.0
    odds = weights
    if np.ptp(weights):
        odds = squareform(np.outer(weights, weights), checks=False)[apart]
    return float(np.sqrt(_quantiles(pairs[apart], odds, [0.5])[0]))


def _quantiles(values: np.ndarray, weights: np.ndarray, levels: list[float]) -> np.ndarray:
    """Weighted quantiles, each one of the values. Equal weights may be of any length."""
    if np.ptp(weights):
        order = np.argsort(values)
        running = np.cumsum(weights[order])
        return values[order[np.searchsorted(running, np.multiply(levels, running[-1]))]]
    ranks = np.ceil(np.multiply(levels, len(values))).astype(np.int64) - 1
    # NumPy selects with vector instructions only for one rank at a time.
    return np.array([np.partition(values, rank)[rank] for rank in ranks])
