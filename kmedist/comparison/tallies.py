"""Tallying each unit's points in one pass: by code, by microcluster, and by products of columns.

All the tests of ``compare`` are functions of these tallies, so permuting needs no further pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from kmedist.comparison.coding import Coding
from kmedist.comparison.microclusters import Microclusters
from kmedist.comparison.units import Units
from kmedist.compute.progress import Stage
from kmedist.data import Distributions
from kmedist.kernels import Block
from kmedist.loops.codes import code_sums
from kmedist.loops.columns import outer_sums

# Correlations are tested among at most this many coordinates, each of at least this variance.
_MAX_PAIRED = 48
_MIN_PAIRED_VARIANCE = 0.02
_STAGE = Stage("Comparing", is_long=True)


class Tallies(NamedTuple):
    """Weighted means over the points of each unit.

    Attributes
    ----------
    shares : list of ndarray of shape (units, codes)
        For each column, the share of the points that have each code.
    microclusters : ndarray of shape (units, k)
        The share in each microcluster. Those of one partition add up to 1.
    values : ndarray of shape (units, columns of numbers)
        The mean of each column in its file's units, where a gap counts as 0.
    coordinates, products : ndarray of shape (units, p) and (units, p, p)
        The means of the paired coordinates, and of their products.
    n_points : ndarray
        The number of points in each unit, including any empty batch that has no row above.
    groups : ndarray of shape (units,)
        A code for each unit's group.
    has_rows : ndarray of shape (units,), or None
        For events, the units that have any. The others' tallies are filled in, and tell nothing.
    """

    shares: list[np.ndarray]
    microclusters: np.ndarray
    values: np.ndarray
    coordinates: np.ndarray
    products: np.ndarray
    n_points: np.ndarray
    groups: np.ndarray
    has_rows: np.ndarray | None

    def filled(self, features: np.ndarray, has_values: np.ndarray) -> np.ndarray:
        """Fill in the (units, k) features of units that lack values, so that they tell nothing."""
        return filled_from_groups(features, has_values, self.groups)

    @property
    def are_of_events(self) -> bool:
        """Whether the sides keep their unlike sizes.

        Every feature must then be linear in the tallies. The mean of any other depends on the
        number of rows, so a loss of rows would seem to change every column.
        """
        return self.has_rows is not None

    def share_features(self, inside: np.ndarray, outside: np.ndarray) -> np.ndarray:
        """Give the features by which these units' shares are tested."""
        return share_features(inside, outside, self.are_of_events)


def share_features(inside: np.ndarray, outside: np.ndarray, are_of_events: bool) -> np.ndarray:
    """Give the features by which the shares ``inside / (inside + outside)`` are tested.

    The arcsine square-root transform makes the noise the same for rare and common shares.
    """
    if are_of_events:
        return inside / (inside + outside).clip(1e-300)
    return np.arctan2(np.sqrt(inside), np.sqrt(outside))


def filled_from_groups(values: np.ndarray, is_known: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Give the unknown rows of (units, k) values their group's mean, or else that of all.

    Within pairs, the mean of all would differ from a rare feature's zeros, always in one direction.
    """
    if is_known.all():
        return values
    known = pd.DataFrame(values[is_known])
    means = known.groupby(groups[is_known]).mean().reindex(groups[~is_known]).to_numpy()
    filled = values.copy()
    filled[~is_known] = np.where(np.isnan(means), np.nan_to_num(known.mean()), means)
    return filled


@dataclass(frozen=True, eq=False)
class TallyPlan:
    """What is tallied of each point. ``paired`` lists the coordinates whose products are."""

    coding: Coding
    microclusters: Microclusters
    paired: np.ndarray

    @classmethod
    def fit(cls, coding: Coding, microclusters: Microclusters, coordinates: np.ndarray) -> Self:
        """Choose the coordinates to pair, from a sample of (n, coordinates) places.

        Those are the numbers and the commonest categories, or none if the numbers are too many.
        """
        paired = np.zeros(0, np.int64)
        if len(coding.numbers) <= _MAX_PAIRED and len(coding.columns) > 1:
            owners = coding.coordinate_owners
            is_number = owners < len(coding.numbers)
            is_gap_mark = is_number & (np.diff(owners, prepend=-1) == 0)
            # The categories of several tables would go together as the tables' shares do.
            is_unfit = is_gap_mark | (~is_number & bool(coding.tables))
            variances = np.where(is_unfit, 0, coordinates.var(axis=0))
            usable = np.flatnonzero(variances > _MIN_PAIRED_VARIANCE)
            order = np.lexsort((-variances[usable], ~is_number[usable]))
            paired = np.sort(usable[order[:_MAX_PAIRED]])
        return cls(coding, microclusters, paired)

    @cached_property
    def _code_bounds(self) -> np.ndarray:
        """The coding's ``code_bounds``, with each partition as one more column."""
        bounds = self.coding.code_bounds
        return np.r_[bounds, bounds[-1] + self.microclusters.bounds[1:]]

    @cached_property
    def _widths(self) -> list[int]:
        n_paired = len(self.paired)
        return [self._code_bounds[-1], len(self.coding.numbers), n_paired, n_paired**2]

    @property
    def width(self) -> int:
        """The number of values that are tallied for each unit."""
        return int(sum(self._widths))

    def sums(self, block: Block) -> np.ndarray:
        """Sum the weighted tallies over each bag of a block, giving (bags, width)."""
        sums = np.zeros((block.n_bags, self.width))
        for bags, strip in self.coding.strips(block):
            sums[bags] += self._sums_of_points(strip)
        return sums

    def _sums_of_points(self, block: Block) -> np.ndarray:
        """Compute ``sums`` for one strip of plain points, in the order of ``_widths``."""
        codes = self.coding.codes(block.points)
        coordinates = self.coding.coordinates(codes)
        within_partitions = self.microclusters.assign(coordinates) - self.microclusters.bounds[:-1]
        codes = np.hstack([codes, within_partitions.astype(codes.dtype)])
        paired = coordinates.take(self.paired, axis=1).astype(np.float64)
        parts = [
            code_sums(codes, self._code_bounds, block.weights, block.offsets),
            block.reduce(self.coding.in_own_units(block.points)),
            block.reduce(paired),
            outer_sums((paired, block.weights, block.offsets)).reshape(block.n_bags, -1),
        ]
        return np.hstack(parts)

    def _identify(self) -> object:
        return self.coding.identity, self.microclusters.identity, self.paired

    def compute(self, parts: Sequence[Distributions], units: Units, are_events: bool) -> Tallies:
        """Make the pass over the parts' points."""
        means, n_points = units.means(parts, self.sums, self.width, _STAGE, self._identify)
        has_rows = None
        if are_events:
            has_rows = n_points > 0
            means = filled_from_groups(means, has_rows, units.groups)
        by_code, values, coordinates, products = np.split(means, np.cumsum(self._widths)[:-1], 1)
        *shares, microclusters = np.split(by_code, self.coding.code_bounds[1:], axis=1)
        products = products.reshape(len(means), len(self.paired), len(self.paired))
        groups = units.without_empty_batches(n_points).groups
        return Tallies(
            shares, microclusters, values, coordinates, products, n_points, groups, has_rows
        )
