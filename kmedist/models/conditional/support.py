"""The region that the training rows fill, in the kernel's own distance."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from kmedist.data.rows import tiles
from kmedist.kernels import Kernel
from kmedist.kernels.lengthscale import median_distance, squared_distances

_ANCHORS = 256
_FARTHEST_LENGTHSCALES = 4
_MOST_EMBEDDINGS = 512
# The share of training embeddings that must be within reach of the others.
_ORDINARY = 0.99
_NEIGHBOUR_MARGIN = 1.5
# As a share of the embeddings' diameter.
_LEAST_REACH = 0.25


@dataclass(frozen=True, eq=False)
class Support:
    """What lies within ``reach`` of an anchor, once it is centred and divided by ``units``.

    A query's weights cannot tell whether it lies there: with random features they sum to anything.
    A row is also outside if its inner product with the centre is below ``floor``. That and
    ``reach`` are arrays of one number, as they are stored.
    """

    center: np.ndarray
    units: np.ndarray
    anchors: np.ndarray
    reach: np.ndarray
    floor: np.ndarray

    @classmethod
    def of(
        cls, kernel: Kernel, x: np.ndarray, are_bounded: bool, groups: np.ndarray | None
    ) -> Self:
        """The support of the training rows x.

        Bounded rows, such as embeddings, never lie far apart. A far one instead has little in
        common with their centre.
        """
        center = np.median(x, axis=0)
        units = kernel.column_units(x)
        scaled = (x - center) / units
        anchors, covering_radius = _choose_anchors(scaled)

        usual_reach = 3 * median_distance(scaled, np.ones(len(x)))
        if kernel.has_lengthscale:
            usual_reach = min(usual_reach, _FARTHEST_LENGTHSCALES)
        floor = -np.inf
        if are_bounded:
            usual_reach = min(usual_reach, _neighbour_reach(scaled, anchors, groups))
            least_overlap = (x @ center).min()
            if least_overlap > 0:
                floor = least_overlap / 3
        reach = max(usual_reach, 2 * covering_radius)
        return cls(center, units, scaled[anchors], np.array([reach]), np.array([floor]))

    def excludes(self, x: np.ndarray) -> np.ndarray:
        """Whether each row of x lies outside."""
        scaled = np.clip((x - self.center) / self.units, -1e100, 1e100)
        half_norms = np.einsum("ij,ij->i", self.anchors, self.anchors) / 2
        closeness = np.concatenate(
            [
                (scaled[rows] @ self.anchors.T - half_norms).max(axis=1)
                for rows in tiles(len(x), 1024)
            ]
        )
        squared_to_nearest = np.einsum("ij,ij->i", scaled, scaled) - 2 * closeness
        return (squared_to_nearest > self.reach[0] ** 2) | (x @ self.center < self.floor[0])


def _choose_anchors(x: np.ndarray) -> tuple[np.ndarray, float]:
    """The positions of rows that cover x, and the farthest that any row lies from them.

    Each is the row farthest from those before it, so rare kinds of row get an anchor too.
    """
    norms = np.einsum("ij,ij->i", x, x)
    squared_to_nearest = np.full(len(x), np.inf)
    anchors = [0]
    for _ in range(_ANCHORS):
        latest = anchors[-1]
        squared_to_latest = norms - 2 * x @ x[latest] + norms[latest]
        np.minimum(squared_to_nearest, squared_to_latest, out=squared_to_nearest)
        anchors.append(int(squared_to_nearest.argmax()))
    return np.unique(anchors), max(squared_to_nearest.max(), 0) ** 0.5


def _neighbour_reach(x: np.ndarray, anchors: np.ndarray, groups: np.ndarray | None) -> float:
    """A distance from the nearest anchor that a new embedding rarely exceeds.

    ``anchors`` are positions in x.
    """
    embeddings = x[:_MOST_EMBEDDINGS]
    distances = np.sqrt(squared_distances(embeddings, x[anchors]))
    diameter = distances.max()
    # A new bag has no copy of itself among the anchors, and none of its group.
    distances[distances <= 1e-6 * diameter] = np.inf
    if groups is not None:
        distances[groups[: len(embeddings), None] == groups[anchors]] = np.inf
    nearest = np.quantile(distances.min(axis=1), _ORDINARY, method="higher")
    return float(max(_NEIGHBOUR_MARGIN * nearest, _LEAST_REACH * diameter))
