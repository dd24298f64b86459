"""An analyst's summaries of a bag: each column's mean, deviation and quantiles."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import dask.array as da
import numpy as np
from scipy import special

from kmedist.compute.planning import CHUNK_BYTES
from kmedist.data.distributions import Distributions
from kmedist.data.moments import means_and_deviations
from kmedist.data.reduction import BagReduction, reduce_bags
from kmedist.kernels import Block
from kmedist.kernels.gaussians import variances_of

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


def bag_summaries(bags: Distributions) -> da.Array:
    """A lazy row for each bag: the means, the standard deviations, and the quantiles at each level.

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
    """Brings each column of a table to a unit spread about zero, whatever its units and offset.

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
    """The quantiles, weight and sketch of each bag or part of a bag in a block."""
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
    """A bag's quantiles are those of its parts' sketches, taken as weighted points."""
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
    """Some of a block's bags' quantiles, as (bags, levels × d). Bags of one size sort together."""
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
    """The (bags, d, shares) quantiles of (bags, d, size) values with (bags, size) weights."""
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
