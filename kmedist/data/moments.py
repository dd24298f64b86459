"""Each bag's mean and covariance, in one pass over its points.

A partial row holds a part's weight, its mean, and its scatter Σ w (x − mean)(x − mean)ᵀ, flattened
or only the diagonal. Raw moments would be simpler to combine, but they cancel.
"""

from dataclasses import replace
from functools import partial

import dask.array as da
import numpy as np

from kmedist.data.distributions import Distributions
from kmedist.data.reduction import BagReduction, reduce_bags
from kmedist.kernels import Block
from kmedist.kernels.gaussians import variances_of
from kmedist.loops.linear import weighted_moments
from kmedist.typing import Array


def bag_moments(bags: Distributions, full: bool) -> tuple[Array, Array]:
    """Means (m, d), and covariances (m, d, d) or variances (m, d). Lazy if the bags are."""
    d = bags.n_columns
    reduced = reduce_bags(bags, _reduction(d, full))
    moments = reduced.values if bags.points.is_lazy else reduced.compute("Fitting Gaussians")
    means = moments[:, :d]
    scatters = moments[:, d:]
    return means, scatters.reshape(-1, d, d) if full else scatters


def means_and_deviations(bags: Distributions) -> da.Array:
    """A lazy row for each bag or Gaussian: each column's mean, and then each one's deviation."""
    d = bags.n_columns
    if bags.points.has("covariances"):
        return reduce_bags(bags, BagReduction(partial=_of_gaussians, width=2 * d)).values
    return reduce_bags(bags, replace(_reduction(d, full=False), finish=_with_roots)).values


def block_means_and_deviations(block: Block) -> np.ndarray:
    """The same for bags of points that are in memory."""
    return _with_roots(_partial_moments(block, full=False))


def _reduction(d: int, full: bool) -> BagReduction:
    width = d + (d * d if full else d)
    return BagReduction(
        partial=partial(_partial_moments, full=full),
        combine=partial(_combine_moments, n_columns=d, full=full),
        finish=_without_weight,
        width=width,
        partial_width=1 + width,
    )


def _partial_moments(block: Block, full: bool) -> np.ndarray:
    """The weight, mean and scatter of each bag or part of a bag in a block."""
    block = block.expand_words()
    moments = weighted_moments(block.points, block.weights, block.offsets)
    if not full:
        return moments
    masses_and_means = moments[:, : 1 + block.points.shape[1]]
    deviations = block.points - np.repeat(masses_and_means[:, 1:], np.diff(block.offsets), axis=0)
    scatters = [block.reduce(deviations * column[:, None]) for column in deviations.T]
    return np.column_stack([masses_and_means, *scatters])


def _combine_moments(parts: np.ndarray, n_columns: int, full: bool) -> np.ndarray:
    """A bag's scatter is that of its parts' means, plus the scatter within each part."""
    masses = parts[:, 0].copy()
    means = parts[:, 1 : 1 + n_columns].copy()
    [combined] = _partial_moments(Block(means, masses, np.array([0, len(parts)])), full)
    combined[1 + n_columns :] += np.add.reduceat(parts[:, 1 + n_columns :], [0])[0]
    return combined


def _without_weight(rows: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(rows[:, 1:])


def _with_roots(rows: np.ndarray) -> np.ndarray:
    means, variances = np.split(rows[:, 1:], 2, axis=1)
    return np.hstack([means, np.sqrt(variances)])


def _of_gaussians(block: Block) -> np.ndarray:
    return np.hstack([block.points, np.sqrt(variances_of(block))])
