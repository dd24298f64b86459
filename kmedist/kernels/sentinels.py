"""Finding values such as −9999, which are codes and say nothing of a column's scale."""

import numpy as np

# Sentinels lie this many times farther from the median than any other value does.
_GAP = 30.0
_LARGEST_SHARE = 0.1
_MOST_CODES = 8


def sentinel_threshold(deviations: np.ndarray, weights: np.ndarray, is_sparse: bool) -> float:
    """The largest ordinary one of a column's distances from its median; infinity if all are.

    ``is_sparse`` says that nearly all of the column is one value. Only ratios count, so its unit
    does not matter.
    """
    sizes = np.sort(deviations[(deviations > 0) & (weights > 0)])
    for threshold in sizes[:-1][sizes[1:] / _GAP > sizes[:-1]]:
        is_beyond = deviations > threshold
        weight_beyond = weights[is_beyond].sum()
        if weight_beyond > _LARGEST_SHARE * weights.sum():
            continue
        is_minority = weight_beyond <= weights[(deviations > 0) & ~is_beyond].sum()
        are_few_codes = len(np.unique(deviations[is_beyond])) <= _MOST_CODES
        # Among a few measurements, one may be tiny by chance. Flags and codes repeat, which
        # measurements do not. Where repeated points have been merged, one point holds most of the
        # weight instead.
        has_repeats = (sizes[1:] == sizes[:-1]).any() or weights.max() > weights.sum() / 2
        if (is_sparse and is_minority) or (are_few_codes and (is_minority or has_repeats)):
            return float(threshold)
    return np.inf


def without_sentinels(column: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Put the median in the place of any sentinels. A column of mostly one value is left alone."""
    median = np.median(column)
    deviations = np.abs(column - median)
    if not np.median(deviations):
        return column
    threshold = sentinel_threshold(deviations, weights, is_sparse=False)
    return np.where(deviations > threshold, median, column)
