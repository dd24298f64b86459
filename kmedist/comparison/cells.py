"""A partition of the points' space into cells, of which regions are made."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.cluster import hierarchy

from kmedist.data.sampling import distinct_points
from kmedist.kernels.k_means import k_means
from kmedist.loops.nearest import nearest_centres

_MOST_CELLS = 256
_FEWEST_POINTS_IN_A_CELL = 12
_ROUNDS = 8


@dataclass(frozen=True, eq=False)
class Cells:
    """A point lies in the cell of the nearest centre. No label plays a part in placing those."""

    centres: np.ndarray

    @classmethod
    def fit(cls, coordinates: np.ndarray, weights: np.ndarray, seed: int) -> Self:
        count = int(np.clip(len(coordinates) // _FEWEST_POINTS_IN_A_CELL, 2, _MOST_CELLS))
        points, weights = distinct_points(coordinates.astype(np.float64), weights)
        units = np.ones(points.shape[1])
        return cls(k_means(points, weights, count, units, seed % 2**32, _ROUNDS).astype(np.float32))

    def __len__(self) -> int:
        return len(self.centres)

    def of_points(self, coordinates: np.ndarray) -> np.ndarray:
        return nearest_centres(coordinates, self.centres)

    @cached_property
    def branches(self) -> np.ndarray:
        """Regions at every scale, as rows of masks: each cell, and each branch of Ward's tree."""
        masks = list(np.eye(len(self), dtype=bool))
        if len(self) > 2:
            for left, right, *_ in hierarchy.ward(self.centres)[:-1]:
                masks.append(masks[int(left)] | masks[int(right)])
        return np.array(masks)

    def neighbours(self, coordinates: np.ndarray) -> np.ndarray:
        """Whether each two cells touch: whether they are the nearest two of any of these points."""
        touch = np.eye(len(self), dtype=bool)
        if len(self) > 1:
            closeness = coordinates @ self.centres.T - np.square(self.centres).sum(axis=1) / 2
            nearest = closeness.argmax(axis=1)
            closeness[np.arange(len(nearest)), nearest] = -np.inf
            touch[nearest, closeness.argmax(axis=1)] = True
        return touch | touch.T
