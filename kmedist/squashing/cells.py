"""Cutting a table into cells that are squashed apart, and sharing the points out among them.

The cells are its strata, and halves of those that need many points.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from kmedist.data.sampling import first_of_each
from kmedist.squashing.sample import StratifiedSample

# The cost of choosing points grows with the cube of their number.
MOST_POINTS = 1024


@dataclass(frozen=True)
class _Cut:
    """A node of a tree of cells. Rows up to the threshold go low. A leaf is a cell's number."""

    column: int
    threshold: float
    low: "_Cut | int"
    high: "_Cut | int"


@dataclass(frozen=True, eq=False)
class Cells:
    """A tree of cuts for each stratum, and the number of points to keep in each cell.

    With ``may_repeat``, a cell gets points in proportion to its weight, however few distinct rows
    it has.
    """

    trees: list[_Cut | int]
    sizes: list[int]
    may_repeat: bool

    @classmethod
    def of(
        cls,
        sample: StratifiedSample,
        sizes: np.ndarray,
        units: np.ndarray,
        may_repeat: bool = False,
    ) -> Self:
        """The cells in which to keep ``sizes`` points of the strata. Columns count in ``units``."""
        cells = cls([], [], may_repeat)
        for rows, size in zip(rows_by_code(sample.strata, len(sizes)), sizes, strict=True):
            cells.trees.append(cells._grow(sample.x[rows], sample.weights[rows], int(size), units))
        return cells

    def _grow(self, x: np.ndarray, weights: np.ndarray, size: int, units: np.ndarray) -> _Cut | int:
        """Add cells for these rows, halving along the widest column while they need many points."""
        if size <= MOST_POINTS or not np.ptp(x, axis=0).any():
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
        most = [size if self.may_repeat else len(first_of_each(x[side])) for side in sides]
        low_size, high_size = apportion(size, masses, np.array(most))
        low = self._grow(x[is_low], weights[is_low], int(low_size), units)
        high = self._grow(x[~is_low], weights[~is_low], int(high_size), units)
        return _Cut(column, threshold, low, high)

    def members(self, x: np.ndarray, strata: np.ndarray) -> list[np.ndarray]:
        """The positions of the rows in each cell."""

        def descend(tree: _Cut | int, rows: np.ndarray) -> list[np.ndarray]:
            if isinstance(tree, int):
                return [rows]
            is_low = x[rows, tree.column] <= tree.threshold
            return descend(tree.low, rows[is_low]) + descend(tree.high, rows[~is_low])

        members = []
        for tree, rows in zip(self.trees, rows_by_code(strata, len(self.trees)), strict=True):
            members += descend(tree, rows)
        return members


def rows_by_code(codes: np.ndarray, n_codes: int) -> list[np.ndarray]:
    """For each code from 0, the rising positions of the rows that have it."""
    if n_codes == 1:
        return [np.arange(len(codes))]
    ends = np.cumsum(np.bincount(codes, minlength=n_codes))
    return np.split(np.argsort(codes, kind="stable"), ends[:-1])


def apportion(size: int, masses: np.ndarray, most: np.ndarray) -> np.ndarray:
    """Whole numbers in proportion to ``masses``, each from 1 up to its ``most``.

    They sum to ``size`` if they can.
    """
    least = np.minimum(most, 1)

    def sizes_at(rate: float) -> np.ndarray:
        return np.clip(np.round(rate * masses), least, most)

    # Bisect, on a logarithmic scale, for the highest rate of points to mass that fits in the size.
    low = 0.0
    high = (size + 1) / masses[most > 0].min()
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
