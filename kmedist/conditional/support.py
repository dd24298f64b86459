"""The region that the training rows fill, in the kernel's own distance."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from kmedist.conditional.ranges import drawn_in
from kmedist.data.rows import tiles
from kmedist.kernels import Kernel
from kmedist.kernels.distances import squared_distances
from kmedist.kernels.lengthscale import median_distance
from kmedist.kernels.microaggregation import MIN_GROUP_ROWS, microaggregate

_ANCHORS = 256
_FARTHEST_LENGTHSCALES = 4
_MOST_EMBEDDINGS = 512
# The share of training embeddings that must be within reach of the others.
_ORDINARY = 0.99
_NEIGHBOUR_MARGIN = 1.5
# As a share of the embeddings' diameter.
_LEAST_REACH = 0.25
# A stray lies this many times as far from its neighbours as nine in ten embeddings do.
_STRAY_RATIO = 2.5


@dataclass(frozen=True, eq=False)
class Support:
    """What lies within ``reach`` of an anchor, once it is centred and divided by ``units``.

    Anchors are means of several rows.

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
        cls, kernel: Kernel, x: np.ndarray, are_bounded: bool, groups: np.ndarray | None, seed: int
    ) -> Self:
        """The support of the training rows x.

        Bounded rows, such as embeddings, never lie far apart. A far one instead has little in
        common with their centre.
        """
        tame = drawn_in(x)
        center = tame.mean(axis=0)
        units = kernel.column_units(x)
        scaled = (tame - center) / units
        spread_out = _spread_out(scaled)
        count = max(1, min(len(spread_out), len(x) // MIN_GROUP_ROWS))
        anchors = microaggregate(scaled, scaled[spread_out], count, np.ones(len(units)), seed)
        distances = np.sqrt(_squared_to_nearest(scaled, anchors).clip(0))
        covering_radius = np.quantile(distances, _ORDINARY, method="lower")

        usual_reach = 3 * median_distance(scaled, np.ones(len(x)))
        if kernel.has_lengthscale:
            usual_reach = min(usual_reach, _FARTHEST_LENGTHSCALES)
        floor = -np.inf
        if are_bounded:
            usual_reach = min(usual_reach, _neighbour_reach(scaled, spread_out, groups))
            least_overlap = (x @ center).min()
            if least_overlap > 0:
                floor = least_overlap / 3
        reach = max(usual_reach, 2 * covering_radius)
        return cls(center, units, anchors, np.array([reach]), np.array([floor]))

    def excludes(self, x: np.ndarray) -> np.ndarray:
        """Whether each row of x lies outside."""
        scaled = np.clip((x - self.center) / self.units, -1e100, 1e100)
        is_beyond_reach = _squared_to_nearest(scaled, self.anchors) > self.reach[0] ** 2
        return is_beyond_reach | (x @ self.center < self.floor[0])


def are_strays(embeddings: np.ndarray) -> np.ndarray:
    """Say which embeddings lie nearly alone, as that of a bag full of sentinels does.

    Far bags all look alike to a kernel, so one stray would vouch for every one of them.
    """
    others = embeddings[:_MOST_EMBEDDINGS]
    rank = min(MIN_GROUP_ROWS, len(others)) - 1
    parts = (squared_distances(embeddings[rows], others) for rows in tiles(len(embeddings), 1024))
    squared = np.concatenate([np.partition(part, rank)[:, rank] for part in parts])
    usual = np.quantile(squared, 0.9, method="lower")
    return (squared > _STRAY_RATIO**2 * usual) & (usual > 0)


def _squared_to_nearest(x: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """Find each row's squared distance from the nearest anchor."""
    half_norms = np.einsum("ij,ij->i", anchors, anchors) / 2
    closeness = [(x[rows] @ anchors.T - half_norms).max(axis=1) for rows in tiles(len(x), 1024)]
    return np.einsum("ij,ij->i", x, x) - 2 * np.concatenate(closeness)


def _spread_out(x: np.ndarray) -> np.ndarray:
    """Choose the positions of rows that cover x.

    Each is the row farthest from those before it, so rare kinds of row get an anchor too.
    """
    norms = np.einsum("ij,ij->i", x, x)
    squared_to_nearest = np.full(len(x), np.inf)
    chosen = [0]
    for _ in range(min(_ANCHORS, len(x) - 1)):
        latest = chosen[-1]
        squared_to_latest = norms - 2 * x @ x[latest] + norms[latest]
        np.minimum(squared_to_nearest, squared_to_latest, out=squared_to_nearest)
        chosen.append(int(squared_to_nearest.argmax()))
    return np.array(list(dict.fromkeys(chosen)))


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
