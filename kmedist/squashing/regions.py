"""Cutting a table into regions that are squashed apart, and sharing the points out among them.

Each stratum is a region. One that needs many points is halved, again and again, as in a k-d tree.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from kmedist.data.sampling import first_of_each
from kmedist.squashing.source_table import StratifiedSample, rows_by_code

# The cost of choosing points grows with the cube of their number.
MAX_REGION_POINTS = 1024


@dataclass(frozen=True)
class _Cut:
    """A node of a tree of regions. Rows up to the threshold go low. A leaf is a region's number."""

    column: int
    threshold: float
    low: "_Cut | int"
    high: "_Cut | int"


@dataclass(frozen=True, eq=False)
class Partition:
    """A tree of cuts for each stratum, and in ``sizes`` the points to keep in each region.

    If rows ``may_repeat`` in the coreset, a region gets points in proportion to its weight, however
    few distinct rows it has.
    """

    trees: list[_Cut | int]
    sizes: list[int]
    may_repeat: bool

    @classmethod
    def from_sample(
        cls,
        sample: StratifiedSample,
        sizes: np.ndarray,
        units: np.ndarray,
        may_repeat: bool = False,
    ) -> Self:
        """Cut up a sample, to keep ``sizes[s]`` points of stratum s.

        The columns' spreads are compared in their (d,) ``units``.
        """
        partition = cls([], [], may_repeat)
        for rows, size in zip(rows_by_code(sample.strata, len(sizes)), sizes, strict=True):
            partition.trees.append(
                partition._grow(sample.x[rows], sample.weights[rows], int(size), units)
            )
        return partition

    def _grow(self, x: np.ndarray, weights: np.ndarray, size: int, units: np.ndarray) -> _Cut | int:
        """Add regions for these rows, halving the widest column while they need too many points."""
        if size <= MAX_REGION_POINTS or not np.ptp(x, axis=0).any():
            self.sizes.append(size)
            return len(self.sizes) - 1
        spreads = np.where(np.ptp(x, axis=0) > 0, x.std(axis=0, dtype=np.float64), 0)
        column = int((spreads / units).argmax())
        values = x[:, column]
        second_highest = values[values < values.max()].max()
        threshold = min(np.quantile(values, 0.5, method="lower"), second_highest)
        is_low = values <= threshold
        sides = [is_low, ~is_low]
        masses = np.array([weights[side].sum() for side in sides])
        max_sizes = [size, size]
        if not self.may_repeat:
            max_sizes = [len(first_of_each(x[side])) for side in sides]
        low_size, high_size = apportion(size, masses, np.array(max_sizes))
        low = self._grow(x[is_low], weights[is_low], int(low_size), units)
        high = self._grow(x[~is_low], weights[~is_low], int(high_size), units)
        return _Cut(column, threshold, low, high)

    def members(self, x: np.ndarray, strata: np.ndarray) -> list[np.ndarray]:
        """List the positions of each region's rows, given (n, d) rows and their (n,) strata."""

        def descend(tree: _Cut | int, rows: np.ndarray) -> list[np.ndarray]:
            if isinstance(tree, int):
                return [rows]
            is_low = x[rows, tree.column] <= tree.threshold
            return descend(tree.low, rows[is_low]) + descend(tree.high, rows[~is_low])

        members = []
        for tree, rows in zip(self.trees, rows_by_code(strata, len(self.trees)), strict=True):
            members += descend(tree, rows)
        return members


def apportion(size: int, masses: np.ndarray, max_sizes: np.ndarray) -> np.ndarray:
    """Share out ``size`` as whole numbers in proportion to ``masses``, by Webster's method.

    Each is at least 1 and at most its entry of ``max_sizes``. They sum to ``size`` if they can.
    """
    min_sizes = np.minimum(max_sizes, 1)

    def sizes_at(rate: float) -> np.ndarray:
        return np.clip(np.round(rate * masses), min_sizes, max_sizes)

    # Bisect, on a logarithmic scale, for the highest rate of points to mass that fits in the size.
    low = 0.0
    high = (size + 1) / masses[max_sizes > 0].min()
    for _ in range(200):
        middle = (low * high) ** 0.5 if low else high / 1e30
        if sizes_at(middle).sum() <= size:
            low = middle
        else:
            high = middle
    sizes = sizes_at(low).astype(np.int64)
    # What is left goes to the first of those that are tied for one more.
    tied = np.flatnonzero(sizes_at(high) > sizes)
    sizes[tied[: max(0, size - sizes.sum())]] += 1
    return sizes
