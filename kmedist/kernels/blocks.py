"""The unit that formulas work on: a few bags, or parts of bags, in memory."""

from typing import NamedTuple, Self

import numpy as np

from kmedist.loops.linear import weighted_sums


class Block(NamedTuple):
    """Bag i is rows ``offsets[i]:offsets[i + 1]``. A whole bag's weights sum to 1, a part's to less."""

    points: np.ndarray
    weights: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of_points(cls, points: np.ndarray) -> Self:
        """Each row as a bag of its own."""
        return cls(points, np.ones(len(points)), np.arange(len(points) + 1))

    @property
    def n_bags(self) -> int:
        return len(self.offsets) - 1

    def sums(self) -> np.ndarray:
        """Σ w x for each bag, as (bags, d)."""
        return weighted_sums(self.points, self.weights, self.offsets)

    def bags(self, start: int, stop: int) -> Self:
        top, bottom = self.offsets[start], self.offsets[stop]
        return type(self)(self.points[top:bottom], self.weights[top:bottom], self.offsets[start : stop + 1] - top)
