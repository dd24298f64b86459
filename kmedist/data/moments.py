"""Each bag's mean and covariance, in one pass over its points.

A partial row holds a part's weight, its mean, and its scatter Σ w (x − mean)(x − mean)ᵀ, flattened
or only the diagonal. Raw moments would be simpler to combine, but they cancel.
"""

from functools import partial

import numpy as np

from kmedist.data.distributions import Distributions
from kmedist.data.reduction import BagReduction, reduce_bags
from kmedist.kernels import Block
from kmedist.typing import Array


def bag_moments(bags: Distributions, full: bool) -> tuple[Array, Array]:
    """Means (m, d), and covariances (m, d, d) or variances (m, d). Lazy if the bags are."""
    d = bags.n_columns
    width = d + (d * d if full else d)
    reduction = BagReduction(
        partial=partial(_partial_moments, full=full),
        combine=partial(_combine_moments, n_columns=d, full=full),
        finish=_without_weight,
        width=width,
        partial_width=1 + width,
    )
    reduced = reduce_bags(bags, reduction)
    moments = reduced.values if bags.points.is_lazy else reduced.compute("Fitting Gaussians")
    means = moments[:, :d]
    scatters = moments[:, d:]
    return means, scatters.reshape(-1, d, d) if full else scatters


def _partial_moments(block: Block, full: bool) -> np.ndarray:
    """The weight, mean and scatter of each bag or part of a bag in a block."""
    block = block.expand_words()
    starts = block.offsets[:-1]
    sizes = np.diff(block.offsets)
    masses = np.add.reduceat(block.weights, starts)
    # Measured from one of the bag's points, a constant column has a variance of exactly zero.
    anchors = block.points[starts].astype(np.float64)
    deviations = block.points - np.repeat(anchors, sizes, axis=0)
    shifts = block.reduce(deviations) / np.where(masses > 0, masses, 1)[:, None]
    deviations -= np.repeat(shifts, sizes, axis=0)
    if full:
        scatters = [block.reduce(deviations * column[:, None]) for column in deviations.T]
    else:
        scatters = [block.reduce(deviations**2)]
    return np.column_stack([masses, anchors + shifts, *scatters])


def _combine_moments(parts: np.ndarray, n_columns: int, full: bool) -> np.ndarray:
    """A bag's scatter is that of its parts' means, plus the scatter within each part."""
    masses = parts[:, 0].copy()
    means = parts[:, 1 : 1 + n_columns].copy()
    [combined] = _partial_moments(Block(means, masses, np.array([0, len(parts)])), full)
    combined[1 + n_columns :] += np.add.reduceat(parts[:, 1 + n_columns :], [0])[0]
    return combined


def _without_weight(rows: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(rows[:, 1:])
