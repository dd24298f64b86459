"""Finding the bags whose embedding would give their rows away.

A stored model must not reveal a training row. The embedding of a bag of several distinct rows is a
*summary*, which may be stored. That of a bag that is in effect one row could be inverted.
"""

import numpy as np

from kmedist.compute import progress
from kmedist.compute.execution import compute
from kmedist.data import Bags, Collection, Embeddings
from kmedist.data.bag_statistics import means_and_deviations
from kmedist.data.sampling import distinct_points
from kmedist.kernels.features import Views
from kmedist.kernels.lengthscale import column_spreads
from kmedist.kernels.microaggregation import MIN_GROUP_ROWS

# A bag is in effect one row if no column varies by more than this share of its spread between bags.
_MAX_SPREAD_OF_COPIES = 0.01
# Larger bags are taken to vary, which spares a pass over their points.
_MAX_CHECKED_POINTS = 1024
_COLUMNS_AT_ONCE = 16
_MOMENTS_VIEW = "moments_standard"


def are_summaries(data: Collection) -> np.ndarray:
    """Mark the bags whose embedding sums up several rows, so that a model may store it.

    The others have one or two rows, or copies of one row, or nearly all their weight on one. A
    Gaussian is one row. Embeddings other than views show only how many rows a bag had.
    """
    is_summary = data.sizes >= MIN_GROUP_ROWS
    checked = np.flatnonzero(is_summary & (data.sizes <= _MAX_CHECKED_POINTS))
    moments = _moments(data[checked]) if len(checked) else None
    if moments is not None:
        means, deviations = moments
        is_summary[checked] = _do_vary(means, deviations)
    return is_summary


def _do_vary(means: np.ndarray, deviations: np.ndarray) -> np.ndarray:
    """Mark the bags that spread out in some column, beside the spread of all the bags' means."""
    varies = np.zeros(len(means), bool)
    # The first few columns nearly always settle it.
    for start in range(0, means.shape[1], _COLUMNS_AT_ONCE):
        strip = slice(start, start + _COLUMNS_AT_ONCE)
        limits = _MAX_SPREAD_OF_COPIES * column_spreads(means[:, strip], np.ones(len(means)))
        varies |= (deviations[:, strip] > limits).any(axis=1)
        if varies.all():
            break
    return varies


def distinct_bags(
    embeddings: np.ndarray, weights: np.ndarray, is_summary: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Merge the equal rows of (bags, D) embeddings.

    Returns the distinct rows in float64, the sum of the ``weights`` of each, and a mask of those
    that only summaries share.
    """
    points, weights = distinct_points(embeddings, weights)
    _, n_small = distinct_points(embeddings, np.where(is_summary, 0.0, 1.0))
    return points.astype(np.float64), weights, n_small == 0


def _moments(data: Collection) -> tuple[np.ndarray, np.ndarray] | None:
    """Compute each bag's (bags, d) means and deviations, if the data holds them."""
    with progress.listening(None):
        if isinstance(data, Bags):
            means, deviations = np.split(compute(means_and_deviations(data)), 2, axis=1)
            return means, deviations
        if not isinstance(data, Embeddings) or not isinstance(data.features, Views):
            return None
        moments = compute(data.values[:, data.features.columns[_MOMENTS_VIEW]]).astype(np.float64)
    means, spreads = np.split(moments, 2, axis=1)
    # The view adds a floor to each variance, which is all that a bag of one point shows.
    one_point = data.features.views[_MOMENTS_VIEW].link(np.zeros((1, moments.shape[1])))
    floor = np.nextafter(one_point[0, -1].astype(data.values.dtype), np.inf)
    return means, np.sqrt(np.maximum(spreads**2 - np.float64(floor) ** 2, 0))
