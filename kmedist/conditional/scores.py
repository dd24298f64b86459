"""The quantile levels, intervals and loss by which conditional distributions are scored."""

import numpy as np

from kmedist.kernels.weighted_sample import WeightedSample

# The levels of the quantiles that the pinball loss scores.
LEVELS = np.arange(1, 20) / 20
# The coverages at which intervals are calibrated.
COVERAGES = np.r_[np.arange(1, 100) / 100, 0.995, 0.999]


def pinball(y: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """The mean pinball loss over ``LEVELS``, as (rows, responses). It is about half the CRPS."""
    errors = y[:, None] - quantiles
    return np.maximum(LEVELS[:, None] * errors, (LEVELS[:, None] - 1) * errors).mean(axis=1)


def central_interval(sample: WeightedSample, coverages: np.ndarray) -> list[np.ndarray]:
    """The low and the high ends of central intervals, each as (queries, coverages, responses)."""
    levels = np.r_[(1 - coverages) / 2, (1 + coverages) / 2]
    return np.split(sample.quantile(levels), 2, axis=1)
