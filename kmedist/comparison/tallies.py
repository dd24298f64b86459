"""What the one pass over the points adds up for each unit."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from kmedist.comparison.cells import Cells
from kmedist.comparison.coding import Coding
from kmedist.comparison.units import Units
from kmedist.compute.graphs import sum_parts
from kmedist.compute.stage import Stage
from kmedist.data import Distributions
from kmedist.data.pooling import pooled_means
from kmedist.data.preprocessing import GAP
from kmedist.kernels import Block
from kmedist.loops.codes import code_sums
from kmedist.loops.columns import outer_sums

_MOST_PAIRED = 48
_LEAST_PAIRED_VARIANCE = 0.02
_STAGE = Stage("Comparing", is_long=True)


class Tallies(NamedTuple):
    """Weighted means over the points of each unit.

    Attributes
    ----------
    shares
        For each column, the (units, codes) share of the points with each code.
    cells
        The share in each cell.
    values
        The mean of each column of numbers in its file's units, where a gap counts as 0.
    coordinates, products
        The means of the paired coordinates, and of their (units, p, p) products.
    """

    shares: list[np.ndarray]
    cells: np.ndarray
    values: np.ndarray
    coordinates: np.ndarray
    products: np.ndarray
    n_points: np.ndarray


@dataclass(frozen=True, eq=False)
class Tally:
    """The features of a point. ``paired`` are the coordinates whose products are among them."""

    coding: Coding
    cells: Cells
    paired: np.ndarray

    @classmethod
    def fit(cls, coding: Coding, coordinates: np.ndarray, weights: np.ndarray, seed: int) -> Self:
        """The numbers and the commonest categories are paired, unless the numbers are too many."""
        paired = np.zeros(0, np.int64)
        if len(coding.numbers) <= _MOST_PAIRED and len(coding.columns) > 1:
            owners = coding.coordinate_owners
            is_number = owners < len(coding.numbers)
            is_gap_mark = is_number & (np.diff(owners, prepend=-1) == 0)
            variances = np.where(is_gap_mark, 0, coordinates.var(axis=0))
            usable = np.flatnonzero(variances > _LEAST_PAIRED_VARIANCE)
            order = np.lexsort((-variances[usable], ~is_number[usable]))
            paired = np.sort(usable[order[:_MOST_PAIRED]])
        return cls(coding, Cells.fit(coordinates, weights, seed), paired)

    @cached_property
    def _code_bounds(self) -> np.ndarray:
        """A point's cell counts as the code of one more column."""
        bounds = self.coding.code_bounds
        return np.r_[bounds, bounds[-1] + len(self.cells)]

    @cached_property
    def _widths(self) -> list[int]:
        n_paired = len(self.paired)
        return [self._code_bounds[-1], len(self.coding.numbers), n_paired, n_paired**2]

    @property
    def width(self) -> int:
        return int(sum(self._widths))

    def sums(self, block: Block) -> np.ndarray:
        sums = np.zeros((block.n_bags, self.width))
        for bags, strip in self.coding.strips(block):
            sums[bags] += self._sums_of_points(strip)
        return sums

    def _sums_of_points(self, block: Block) -> np.ndarray:
        codes = self.coding.codes(block.points)
        coordinates = self.coding.coordinates(codes)
        codes = np.column_stack([codes, self.cells.of_points(coordinates)])
        paired = coordinates.take(self.paired, axis=1).astype(np.float64)
        parts = [
            code_sums(codes, self._code_bounds, block.weights, block.offsets),
            block.reduce(self._in_own_units(block.points)),
            block.reduce(paired),
            outer_sums((paired, block.weights, block.offsets)).reshape(block.n_bags, -1),
        ]
        return np.hstack(parts)

    def _in_own_units(self, points: np.ndarray) -> np.ndarray:
        values = self.coding.number_values(points).astype(np.float64)
        values[values == GAP] = 0
        for i, column in enumerate(self.coding.numbers):
            if column.transform is not None:
                values[:, i] = column.transform.invert(values[:, i])
        return values

    def over(self, parts: Sequence[Distributions], units: Units) -> Tallies:
        """Make the pass. A unit that no point fell into has ``n_points`` of 0."""
        passes = [
            pooled_means(part, self.sums, self.width, pools, _STAGE)
            for part, pools in zip(parts, units.pools, strict=True)
        ]
        if units.of_bags is None:
            means, n_points = map(np.concatenate, zip(*passes, strict=True))
            means = means[n_points > 0]
        else:
            # All the parts number the same visits, and each visit lies in one part.
            means, n_points = (sum_parts(*arrays) for arrays in zip(*passes, strict=True))
        by_code, values, coordinates, products = np.split(means, np.cumsum(self._widths)[:-1], 1)
        *shares, cells = np.split(by_code, self._code_bounds[1:-1], axis=1)
        products = products.reshape(len(means), len(self.paired), len(self.paired))
        return Tallies(shares, cells, values, coordinates, products, n_points)
