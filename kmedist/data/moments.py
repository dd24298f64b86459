"""Each bag's mean and covariance, in one pass over its points.

A partial row holds a part's weight, its mean, and its scatter Σ w (x − mean)(x − mean)ᵀ, flattened
or only the diagonal. Raw moments would be simpler to combine, but they cancel.
"""

from dataclasses import replace
from functools import partial
from typing import Any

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


def means_and_deviations(bags: Distributions | Block) -> Any:
    """Give each column's mean and then each one's standard deviation, as (bags, 2d).

    The result is a NumPy array for a ``Block`` of whole bags, and otherwise a lazy Dask array.
    """
    if isinstance(bags, Block):
        return _deviations_reduction(bags.points.shape[1], bags.covariances is not None).apply(bags)
    reduction = _deviations_reduction(bags.n_columns, bags.points.has("covariances"))
    return reduce_bags(bags, reduction).values


def _deviations_reduction(d: int, are_gaussians: bool) -> BagReduction:
    if are_gaussians:
        return BagReduction(partial=_of_gaussians, width=2 * d)
    return replace(_reduction(d, full=False), finish=_with_roots)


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
