"""Keeping account of what the regions that were chosen so far have taken."""

import numpy as np

from kmedist.comparison.cells import Cells
from kmedist.comparison.regions import Region
from kmedist.comparison.rules import Condition, RuleFinder

# A core may have this much of its weight in earlier regions.
_MOST_OVERLAP = 0.15
# Joining stops before the region's rule falls below this F1 score.
_READABLE = 0.7


class Claims:
    """What the regions so far have taken: of the cells, of the sample, and of each unit."""

    def __init__(self, cells: Cells, finder: RuleFinder, n_units: int) -> None:
        coordinates = finder.coding.coordinates(finder.codes)
        self._finder = finder
        self._sample_cells = cells.of_points(coordinates)
        self._neighbours = cells.neighbours(coordinates)
        self.is_free_cell = np.ones(len(cells), bool)
        # Each sample point's region, from 1, and each unit's share in each region.
        self._owners = np.zeros(len(coordinates), np.int64)
        self.shares = np.zeros((n_units, 0))

    def _members(self, region: Region) -> np.ndarray:
        if isinstance(region, Condition):
            return region.holds(self._finder.coding, self._finder.codes)
        return region[self._sample_cells]

    def _by_owner(self, is_member: np.ndarray | slice) -> np.ndarray:
        weights = self._finder.weights[is_member]
        return np.bincount(self._owners[is_member], weights, self.shares.shape[1] + 1)

    def leave_room_for(self, region: Region) -> bool:
        if not isinstance(region, Condition) and not self.is_free_cell[region].all():
            return False
        weights = self._by_owner(self._members(region))
        return weights[1:].sum() <= _MOST_OVERLAP * weights.sum()

    def taken_of(self, region: Region) -> np.ndarray:
        """About how much of each unit's share in a region lies in the earlier ones."""
        totals = self._by_owner(slice(None))[1:]
        return self.shares @ (self._by_owner(self._members(region))[1:] / totals.clip(1e-300))

    @property
    def rest(self) -> np.ndarray:
        """Each unit's share outside the regions."""
        return np.maximum(1 - self.shares.sum(axis=1), 0)

    def rule_f1(self, region: Region) -> float:
        return 1.0 if isinstance(region, Condition) else self._finder.find(self._members(region)).f1

    def fit_together(self, region: np.ndarray, addition: np.ndarray) -> bool:
        """Whether two masks of cells touch, and a rule for both is readable, or no less so."""
        if not self.around(region)[addition].any():
            return False
        f1 = self.rule_f1(region | addition)
        return f1 >= _READABLE or f1 >= self.rule_f1(region)

    def around(self, cells: np.ndarray) -> np.ndarray:
        """A mask of some cells and those that touch them."""
        return self._neighbours[cells].any(axis=0)

    def pass_over(self, region: Region) -> None:
        if not isinstance(region, Condition):
            self.is_free_cell &= ~region

    def add(self, region: Region, shares: np.ndarray) -> None:
        self.shares = np.c_[self.shares, shares]
        self._owners[self._members(region) & (self._owners == 0)] = self.shares.shape[1]
        self.pass_over(region)
