"""Microclusters: fine partitions of the points' space by k-means, from which regions are built.

Narrow data has one partition. Wide data has a second, on its leading principal components. No label
plays a part in placing them, so the permutations need not place them again.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import linalg
from scipy.cluster import hierarchy

from kmedist.comparison.coding import Coding
from kmedist.data.points import offsets_of
from kmedist.data.sampling import distinct_points
from kmedist.hashing import fingerprint
from kmedist.kernels.features.projection import Projection
from kmedist.kernels.k_means import k_means
from kmedist.loops.nearest import nearest_centres

_MAX_MICROCLUSTERS = 256
_MIN_POINTS_IN_A_MICROCLUSTER = 12
_K_MEANS_ROUNDS = 8
# Centres are saved, so each is the mean of at least so many rows.
_MIN_BLENDED_ROWS = 3
# A rare population may not stand out in fewer components, and more add mostly noise.
_LEADING_COMPONENTS = 30
# Of more columns, only those that vary most are projected.
_MAX_PROJECTED_COLUMNS = 4096
_ROWS_AT_ONCE = 512


@dataclass(frozen=True, eq=False)
class Partition:
    """Cells of the space, in which a point belongs to the nearest of the (k, p) ``centres``.

    The centres lie among the coordinates, or among the first p components of a ``projection``.
    """

    centres: np.ndarray
    projection: Projection | None = None

    @classmethod
    def fit(cls, places: np.ndarray, weights: np.ndarray, seed: int) -> Self:
        """Place up to 256 centres among a weighted sample of (n, p) places."""
        count = int(np.clip(len(places) // _MIN_POINTS_IN_A_MICROCLUSTER, 2, _MAX_MICROCLUSTERS))
        points, weights = distinct_points(places.astype(np.float64), weights)
        scales = np.ones(points.shape[1])
        centres = k_means(points, weights, count, scales, seed % 2**32, _K_MEANS_ROUNDS)
        return cls(_without_copies(centres.astype(np.float32), places.astype(np.float32)))

    @classmethod
    def fit_projected(
        cls, coding: Coding, codes: np.ndarray, weights: np.ndarray, examples: np.ndarray, seed: int
    ) -> Self | None:
        """Partition the leading components of a sample with (n, columns) codes and (n,) weights.

        ``examples`` has the coordinates of a smaller sample. Return None if the points are too few.
        """
        spreads = examples.std(axis=0)
        chosen = np.sort(np.argsort(-spreads, kind="stable")[:_MAX_PROJECTED_COLUMNS])
        strips = np.array_split(codes, len(codes) // _ROWS_AT_ONCE + 1)
        places = np.concatenate([coding.coordinates(strip)[:, chosen] for strip in strips])
        # Coordinates are on one scale already.
        scales = np.ones(len(chosen), np.float32)
        fitted = Projection.fit(places, weights, np.zeros_like(scales), scales, seed)
        if fitted is None:
            return None
        centres = cls.fit(fitted(places, _LEADING_COMPONENTS), weights, seed).centres
        return cls(centres, replace(fitted, columns=chosen[fitted.columns]))

    def __len__(self) -> int:
        return len(self.centres)

    def _places(self, coordinates: np.ndarray) -> np.ndarray:
        """Bring (n, coordinates) places into the space of the centres."""
        if self.projection is None:
            return coordinates
        return self.projection(coordinates, self.centres.shape[1]).astype(np.float32)

    def assign(self, coordinates: np.ndarray) -> np.ndarray:
        """Find the nearest centre of each of some (n, coordinates) places."""
        return nearest_centres(self._places(coordinates), self.centres)

    def unions(self) -> np.ndarray:
        """Give the branches of Ward's tree but its leaves and its root, as (branches, k) masks."""
        masks = list(np.eye(len(self), dtype=bool))
        if len(self) > 2:
            for left, right, *_ in hierarchy.ward(self.centres)[:-1]:
                masks.append(masks[int(left)] | masks[int(right)])
        return np.array(masks)[len(self) :]

    def borders(self, coordinates: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Sum, as (k, k), the weights of the places to which each pair are the nearest two."""
        borders = np.zeros((len(self), len(self)))
        if len(self) > 1:
            closeness = self._places(coordinates) @ self.centres.T
            closeness -= np.square(self.centres).sum(axis=1) / 2
            nearest = closeness.argmax(axis=1)
            closeness[np.arange(len(nearest)), nearest] = -np.inf
            np.add.at(borders, (nearest, closeness.argmax(axis=1)), weights)
        return borders + borders.T


def _without_copies(centres: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Move each centre that stands for one row or two to the mean of its few nearest rows."""
    nearest = nearest_centres(places, centres)
    is_copied = np.isclose(places, centres[nearest], atol=1e-5).all(axis=1)
    n_members = np.bincount(nearest, minlength=len(centres))
    n_copied = np.bincount(nearest[is_copied], minlength=len(centres))
    is_telling = (n_members < _MIN_BLENDED_ROWS) | ((n_copied > 0) & (n_copied < _MIN_BLENDED_ROWS))
    distances = np.square(places).sum(axis=1) - 2 * centres[is_telling] @ places.T
    neighbours = np.argsort(distances, axis=1, kind="stable")[:, :_MIN_BLENDED_ROWS]
    blended = centres.copy()
    blended[is_telling] = places[neighbours].mean(axis=1)
    return blended


@dataclass(frozen=True, eq=False)
class Microclusters:
    """The k cells of all the ``partitions``, numbered one partition after another.

    A point lies in one cell of each. Cells of different partitions never touch or share a branch,
    so a region keeps to one partition, and its share is the sum of its cells' shares.
    """

    partitions: list[Partition]

    @cached_property
    def bounds(self) -> np.ndarray:
        """Where each partition's microclusters begin, and last where they end."""
        return offsets_of(np.array([len(partition) for partition in self.partitions]))

    def __len__(self) -> int:
        return int(self.bounds[-1])

    @property
    def identity(self) -> str:
        """A fingerprint of where they lie, for checkpoints."""
        return fingerprint(self.partitions)

    def assign(self, coordinates: np.ndarray) -> np.ndarray:
        """Find the microclusters of some (n, coordinates) places, as (n, partitions)."""
        within = [partition.assign(coordinates) for partition in self.partitions]
        return np.column_stack(within) + self.bounds[:-1]

    @cached_property
    def branches(self) -> np.ndarray:
        """Candidate regions at every scale, as (branches, k) masks.

        First comes each microcluster alone, and then each branch of Ward's trees but their roots.
        """
        unions = linalg.block_diag(*(partition.unions() for partition in self.partitions))
        return np.vstack([np.eye(len(self), dtype=bool), unions])

    def complements(self, masks: np.ndarray) -> np.ndarray:
        """Mark, for each of some (regions, k) masks, the rest of its partition."""
        is_used = np.logical_or.reduceat(masks, self.bounds[:-1], axis=1)
        return np.repeat(is_used, np.diff(self.bounds), axis=1) & ~masks

    def borders(self, coordinates: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Weigh, as (k, k), each pair's border, in a sample of (n, coordinates) places."""
        return linalg.block_diag(*(each.borders(coordinates, weights) for each in self.partitions))
