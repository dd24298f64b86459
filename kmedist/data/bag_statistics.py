"""Each bag's mean, covariance, standard deviations and quantiles, in one pass over its points.

For moments, a partial row holds a part's weight, its mean, and its scatter
Σ w (x − mean)(x − mean)ᵀ, flattened or only the diagonal. Parts are combined as in Chan's parallel
algorithm. Raw moments would be simpler to combine, but they cancel.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import dask.array as da
import numpy as np
from scipy import special

from kmedist.compute.planning import CHUNK_BYTES
from kmedist.data.distributions import Distributions
from kmedist.data.reduction import BagReduction, reduce_bags
from kmedist.kernels import Block
from kmedist.kernels.gaussians import variances_of
from kmedist.loops.linear import weighted_moments
from kmedist.typing import Array

LEVELS = np.array([0, 0.1, 0.25, 0.5, 0.75, 0.9, 1])
# A bag that lies in several pieces gets its quantiles from these quantiles of each part, which
# puts them within half a percentile of the exact ones.
_SKETCH_LEVELS = np.linspace(0, 1, 101)
_SKETCH_SHARES = np.r_[0.005, np.full(99, 0.01), 0.005]
# Rounding in a sum of weights must not move a quantile to the next point.
_ROUNDING = 1e-9
# A mean or a deviation may be off by these shares of a bag's deviation, and of its mean.
_ERROR_OF_DEVIATION = 1e-9
_ERROR_OF_MEAN = 1e-14


# Moments


def bag_moments(bags: Distributions, full: bool) -> tuple[Array, Array]:
    """Compute means (m, d), and variances (m, d) or, if ``full``, covariances (m, d, d).

    They are lazy if the bags are.
    """
    d = bags.n_columns
    reduced = reduce_bags(bags, _moments_reduction(d, full))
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
        return BagReduction(partial=_gaussian_deviations, width=2 * d)
    return replace(_moments_reduction(d, full=False), finish=_variances_to_deviations)


def _moments_reduction(d: int, full: bool) -> BagReduction:
    width = d + (d * d if full else d)
    return BagReduction(
        partial=partial(_partial_moments, full=full),
        combine=partial(_combine_moments, n_columns=d, full=full),
        finish=_drop_weight,
        width=width,
        partial_width=1 + width,
    )


def _partial_moments(block: Block, full: bool) -> np.ndarray:
    """Compute the weight, mean and scatter of each bag, or part of a bag, in a block."""
    block = block.expand_words()
    moments = weighted_moments(block.points, block.weights, block.offsets)
    if not full:
        return moments
    masses_and_means = moments[:, : 1 + block.points.shape[1]]
    deviations = block.points - np.repeat(masses_and_means[:, 1:], np.diff(block.offsets), axis=0)
    scatters = [block.reduce(deviations * column[:, None]) for column in deviations.T]
    return np.column_stack([masses_and_means, *scatters])


def _combine_moments(parts: np.ndarray, n_columns: int, full: bool) -> np.ndarray:
    """Combine a bag's parts: add the scatter of their means to the scatter within each."""
    masses = parts[:, 0].copy()
    means = parts[:, 1 : 1 + n_columns].copy()
    [combined] = _partial_moments(Block(means, masses, np.array([0, len(parts)])), full)
    combined[1 + n_columns :] += np.add.reduceat(parts[:, 1 + n_columns :], [0])[0]
    return combined


def _drop_weight(rows: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(rows[:, 1:])


def _variances_to_deviations(rows: np.ndarray) -> np.ndarray:
    means, variances = np.split(rows[:, 1:], 2, axis=1)
    return np.hstack([means, np.sqrt(variances)])


def _gaussian_deviations(block: Block) -> np.ndarray:
    return np.hstack([block.points, np.sqrt(variances_of(block))])


# Quantiles


def bag_summaries(bags: Distributions) -> da.Array:
    """Plan a row for each bag: d means, d standard deviations, and d quantiles for each level.

    A quantile is the least value with that share of the bag's weight at or below it. A Gaussian
    has no least or greatest value, and so two levels fewer.
    """
    d = bags.n_columns
    if bags.points.has("covariances"):
        reduction = BagReduction(partial=_gaussian_summaries, width=len(LEVELS) * d)
        return reduce_bags(bags, reduction).values
    width = len(LEVELS) * d
    partial_width = width + 1 + len(_SKETCH_LEVELS) * d
    reduction = BagReduction(
        partial=_partial_quantiles,
        combine=partial(_combine_quantiles, n_columns=d),
        finish=partial(_first_columns, count=width),
        width=width,
        partial_width=partial_width,
        max_bags=CHUNK_BYTES // (8 * partial_width),
    )
    quantiles = reduce_bags(bags, reduction).values
    return da.hstack([means_and_deviations(bags), quantiles]).rechunk({1: -1}, method="tasks")


@dataclass(frozen=True, eq=False)
class TableScaling:
    """A robust scaling of each column of a table to a unit spread about zero.

    ``steps`` has each column's rounding error, to which its values are rounded first.
    """

    centres: np.ndarray
    steps: np.ndarray
    units: np.ndarray

    @classmethod
    def from_rows(cls, rows: np.ndarray, steps: np.ndarray | None = None) -> Self:
        """Fit to some rows, by medians of distinct values, so that a sentinel counts only once."""
        steps = np.zeros(rows.shape[1]) if steps is None else steps
        centres = np.array([np.quantile(np.unique(each), 0.5, method="lower") for each in rows.T])
        deviations = np.abs(cls(centres, steps, np.ones(len(centres)))(rows))
        distinct = [np.unique(each[each > 0]) if each.any() else [1.0] for each in deviations.T]
        units = np.array([np.quantile(each, 0.5, method="lower") for each in distinct])
        return cls(centres, steps, units)

    @classmethod
    def from_summaries(cls, summaries: np.ndarray, n_columns: int) -> Self:
        """Fit to some rows of ``bag_summaries``, whose sums vary with the order of the points."""
        means, deviations = np.split(np.median(np.abs(summaries[:, : 2 * n_columns]), axis=0), 2)
        steps = np.zeros(summaries.shape[1])
        steps[: 2 * n_columns] = np.tile(_ERROR_OF_DEVIATION * deviations, 2)
        steps[:n_columns] += _ERROR_OF_MEAN * means
        return cls.from_rows(summaries, steps)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        deviations = rows - self.centres
        steps = np.where(self.steps > 0, self.steps, 1)
        with np.errstate(over="ignore"):
            rounded = np.where(self.steps > 0, np.rint(deviations / steps) * steps, deviations)
            return rounded / self.units


def _gaussian_summaries(block: Block) -> np.ndarray:
    deviations = np.sqrt(variances_of(block))
    quantiles = [block.points + z * deviations for z in special.ndtri(LEVELS[1:-1])]
    return np.hstack([block.points, deviations, *quantiles])


def _partial_quantiles(block: Block) -> np.ndarray:
    """Compute the quantiles, weight and sketch of each bag, or part of a bag, in a block."""
    block = block.expand_words()
    d = block.points.shape[1]
    width = len(LEVELS) * d
    rows = np.zeros((block.n_bags, width + 1 + len(_SKETCH_LEVELS) * d))
    rows[:, :width] = _quantiles(block, np.arange(block.n_bags), LEVELS)
    rows[:, width] = np.add.reduceat(block.weights, block.offsets[:-1])
    # Only the first and the last bag can go on outside the block.
    edges = np.unique([0, block.n_bags - 1])
    parts = edges[rows[edges, width] < 1 - _ROUNDING]
    rows[parts, width + 1 :] = _quantiles(block, parts, _SKETCH_LEVELS)
    return rows


def _combine_quantiles(parts: np.ndarray, n_columns: int) -> np.ndarray:
    """Estimate a bag's quantiles from its parts' sketches, taken as weighted points."""
    width = len(LEVELS) * n_columns
    masses = parts[:, width]
    # A part that holds all the weight has the exact quantiles, and no sketch.
    combined = parts[masses.argmax()].copy()
    if masses.max() < 1 - _ROUNDING:
        points = parts[:, width + 1 :].reshape(-1, n_columns)
        weights = np.outer(masses, _SKETCH_SHARES).ravel()
        sketches = Block(points, weights, np.array([0, len(points)]))
        combined[:width] = _quantiles(sketches, np.array([0]), LEVELS)[0]
    return combined


def _first_columns(rows: np.ndarray, count: int) -> np.ndarray:
    return np.ascontiguousarray(rows[:, :count])


def _quantiles(block: Block, bags: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Compute some bags' quantiles, as (bags, levels × d). Bags of one size sort together."""
    d = block.points.shape[1]
    sizes = np.diff(block.offsets)[bags]
    shares = np.maximum(levels - _ROUNDING, _ROUNDING)
    quantiles = np.empty((len(bags), len(levels), d))
    for size in np.unique(sizes):
        has_size = sizes == size
        rows = block.offsets[bags[has_size], None] + np.arange(size)
        values = np.ascontiguousarray(block.points[rows].transpose(0, 2, 1))
        chosen = _values_at_shares(values, block.weights[rows], shares)
        quantiles[has_size] = chosen.transpose(0, 2, 1)
    return quantiles.reshape(len(bags), len(levels) * d)


def _values_at_shares(values: np.ndarray, weights: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Find the (bags, d, shares) quantiles of (bags, d, size) values with (bags, size) weights."""
    n_bags, d, size = values.shape
    if not np.ptp(weights, axis=1).any():
        return np.sort(values)[:, :, np.ceil(shares * size).astype(np.int64) - 1]
    order = np.argsort(values)
    cumulative = np.take_along_axis(weights[:, None], order, axis=2).cumsum(axis=2)
    totals = cumulative[:, :, -1:]
    cumulative = cumulative / np.where(totals > 0, totals, 1)
    # Raising each column's shares above those of the column before lets one search serve all.
    steps = np.arange(n_bags * d).reshape(n_bags, d, 1)
    places = np.searchsorted((cumulative + steps).ravel(), shares + steps) - steps * size
    rows = np.take_along_axis(order, np.minimum(places, size - 1), axis=2)
    return np.take_along_axis(values, rows, axis=2)
