"""The automatic lengthscale: each column's robust spread, times the median distance."""

import numpy as np
from scipy.spatial.distance import squareform

from kmedist.kernels.distances import safe_origin, squared_distances

MAX_MEDIAN_POINTS = 1000
# Summing a bag's points in another order moves its embedding by up to this share of its length,
# since Nyström's whitening amplifies the rounding of float32.
EMBEDDING_RESOLUTION = 1e-3
# Sentinels are codes such as −9999, which say nothing of a column's scale. They lie this many
# times farther from the median than any other value does, and are few.
MIN_SENTINEL_GAP = 30.0
MAX_SENTINEL_SHARE = 0.1
MAX_SENTINEL_CODES = 8


def column_spreads(points: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Estimate a robust standard deviation for each column of weighted (n, d) points.

    Wild values are first winsorised, or one stray −9999 would hide its column from the kernel.
    """
    columns = [_winsorised(column, weights) for column in np.asfortranarray(points).T]
    return standard_deviations(np.array(columns).T, weights)


def standard_deviations(points: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Compute each column's weighted standard deviation, or 1 where it is constant."""
    # Dividing by the range first keeps the squares of very large or very small units finite.
    ranges = np.ptp(points, axis=0)
    unit = (points - points[0]) / np.where(ranges > 0, ranges, 1)
    deviations = unit - np.average(unit, axis=0, weights=weights)
    spreads = ranges * np.sqrt(np.average(deviations**2, axis=0, weights=weights))
    return np.where(spreads > 0, spreads, 1.0)


def _winsorised(column: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Clip a column at three times its 1–99% range beyond either end of that range.

    Clipping is no help where that range is empty, or where sentinels set it. There the sentinels
    are first replaced by the median.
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
    """Apply the median heuristic: find the weighted median distance between (n, d) points.

    Distances within ``resolution`` do not count. If there are no others, the result is 1.
    """
    if len(points) > MAX_MEDIAN_POINTS:
        chosen = np.random.default_rng(0).choice(
            len(points), MAX_MEDIAN_POINTS, p=weights / weights.sum()
        )
        points = points[chosen]
        weights = np.ones(MAX_MEDIAN_POINTS)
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
    """Find the ``median_distance`` from an (n, n) matrix of squared distances."""
    pairs = squareform(squared, checks=False)
    apart = pairs > resolution**2
    if not apart.any():
        return 1.0
    pair_weights = weights
    if np.ptp(weights):
        pair_weights = squareform(np.outer(weights, weights), checks=False)[apart]
    return float(np.sqrt(_quantiles(pairs[apart], pair_weights, [0.5])[0]))


def _quantiles(values: np.ndarray, weights: np.ndarray, levels: list[float]) -> np.ndarray:
    """Find weighted quantiles, each of which is one of the values.

    If the weights are all equal, they need not be as many as the values.
    """
    if np.ptp(weights):
        order = np.argsort(values)
        running = np.cumsum(weights[order])
        return values[order[np.searchsorted(running, np.multiply(levels, running[-1]))]]
    ranks = np.ceil(np.multiply(levels, len(values))).astype(np.int64) - 1
    # NumPy selects with vector instructions only for one rank at a time.
    return np.array([np.partition(values, rank)[rank] for rank in ranks])


def sentinel_threshold(deviations: np.ndarray, weights: np.ndarray, is_sparse: bool) -> float:
    """Find the distance from a column's median beyond which values are sentinels, or infinity.

    ``deviations`` holds each value's distance from the median. ``is_sparse`` says that nearly all
    of the column is one value. Only ratios count, so the column's unit does not matter.
    """
    sizes = np.sort(deviations[(deviations > 0) & (weights > 0)])
    for threshold in sizes[:-1][sizes[1:] / MIN_SENTINEL_GAP > sizes[:-1]]:
        is_beyond = deviations > threshold
        weight_beyond = weights[is_beyond].sum()
        if weight_beyond > MAX_SENTINEL_SHARE * weights.sum():
            continue
        is_minority = weight_beyond <= weights[(deviations > 0) & ~is_beyond].sum()
        are_few_codes = len(np.unique(deviations[is_beyond])) <= MAX_SENTINEL_CODES
        # Among a few measurements, one may be tiny by chance. Flags and codes repeat, which
        # measurements do not. Where repeated points have been merged, one point holds most of the
        # weight instead.
        has_repeats = (sizes[1:] == sizes[:-1]).any() or weights.max() > weights.sum() / 2
        if (is_sparse and is_minority) or (are_few_codes and (is_minority or has_repeats)):
            return float(threshold)
    return np.inf


def without_sentinels(column: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Put the median in the place of any sentinels. A column of mostly one value is left alone."""
    # With vector instructions, and on many equal values, sorting is quicker than np.median.
    ordered = np.sort(column)
    median = (ordered[(len(column) - 1) // 2] + ordered[len(column) // 2]) / 2
    deviations = np.abs(column - median)
    if 2 * np.count_nonzero(deviations) < len(column):
        return column
    threshold = sentinel_threshold(deviations, weights, is_sparse=False)
    return np.where(deviations > threshold, median, column)
