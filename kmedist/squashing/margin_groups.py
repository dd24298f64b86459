"""Gathering labelled rows into groups: by class, by band of a pilot's margin, and by k-means.

The hinge loss at a group's mean equals its rows' mean loss only if they all lie on one side of the
margin. So a rough pilot classifier sorts each class's rows into bands, and no group crosses one.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from kmedist.data.rows import Rows, tiles
from kmedist.kernels import Block
from kmedist.kernels.features import FeatureMap
from kmedist.kernels.k_means import k_means, nearest
from kmedist.learn.kernel_smm import SMMClassifier
from kmedist.squashing.regions import apportion
from kmedist.squashing.source_table import rows_by_code

_K_MEANS_ROUNDS = 10


class Banding(NamedTuple):
    """The margins that divide the bands, and a factor on each band's claim to groups."""

    edges: tuple[float, ...]
    priorities: tuple[float, ...]


NO_BANDS = Banding(edges=(), priorities=(1.0,))
BANDINGS = (
    # One broad group for a class's misclassified rows keeps the machine from chasing them.
    Banding(edges=(0.0,), priorities=(1e-9, 1.0)),
    Banding(edges=(-1.0, 0.0, 1.0), priorities=(1.0, 1.0, 1.0, 1.0)),
)


class GaussianGroups(NamedTuple):
    """Groups of rows, as weighted Gaussians with (g, d) means and variances.

    ``y`` is (g, k), and has their mean responses or their classes' codes.
    """

    means: np.ndarray
    variances: np.ndarray
    y: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True, eq=False)
class PilotClassifier:
    """A rough classifier of single rows, linear in ``features``, that locates the margin."""

    features: FeatureMap
    vectors: np.ndarray
    intercepts: np.ndarray

    @classmethod
    def from_model(cls, model: SMMClassifier) -> Self:
        """Take the linear function from a classifier that has features and no level 2."""
        return cls(model.features_, model.features_.on_sums(model.coef_), model.intercept_)

    def margins(self, x: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Compute how far each row's own class leads the others. A mistake is negative."""
        parts = [
            self.features.sums(Block.from_points(x[rows])) @ self.vectors.T
            for rows in tiles(len(x), self.vectors.shape[1])
        ]
        scores = np.concatenate(parts) + self.intercepts
        if scores.shape[1] == 1:
            return scores[:, 0] * (2 * codes - 1)
        rows = np.arange(len(x))
        true_scores = scores[rows, codes]
        scores[rows, codes] = -np.inf
        return (true_scores - scores.max(axis=1)) / 2


@dataclass(frozen=True, eq=False)
class Bands:
    """The bands of every class, numbered class × n_bands + band. Regression has a single one."""

    n_classes: int
    pilot: PilotClassifier | None
    banding: Banding

    @property
    def n_bands(self) -> int:
        return len(self.banding.priorities)

    @property
    def n_class_bands(self) -> int:
        return max(1, self.n_classes) * self.n_bands

    def assign(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Give the number of the band of each of (n, d) rows, whose (n, 1) y holds class codes."""
        codes = y[:, 0].astype(np.int64) if self.n_classes else np.zeros(len(x), np.int64)
        if self.pilot is None or not self.banding.edges:
            return codes
        return codes * self.n_bands + np.digitize(self.pilot.margins(x, codes), self.banding.edges)


@dataclass(frozen=True, eq=False)
class Grouping:
    """A rule that sends each row to the nearest of the (g, d) centres in its own band.

    Distances are measured in the columns' (d,) ``units``.
    """

    bands: Bands
    units: np.ndarray
    centres: np.ndarray
    band_of_centre: np.ndarray

    @classmethod
    def fitted(cls, rows: Rows, size: int, bands: Bands, units: np.ndarray, seed: int) -> Self:
        """Share up to ``size`` centres among the bands, and place them by k-means in each."""
        band_of_row = bands.assign(rows.x, rows.y)
        members = rows_by_code(band_of_row, bands.n_class_bands)
        priorities = np.resize(bands.banding.priorities, bands.n_class_bands)
        masses = np.bincount(band_of_row, rows.weights, bands.n_class_bands) * priorities
        sizes = apportion(size, masses, np.array(list(map(len, members))))
        centres = [
            k_means(rows.x[band], rows.weights[band], count, units, seed, _K_MEANS_ROUNDS)
            for band, count in zip(members, sizes, strict=True)
        ]
        band_of_centre = np.repeat(np.arange(bands.n_class_bands), list(map(len, centres)))
        return cls(bands, units, np.concatenate(centres), band_of_centre)

    @property
    def identity(self) -> object:
        """The fitted arrays that decide the groups, by which a checkpoint is recognised."""
        pilot = self.bands.pilot
        return self.centres, None if pilot is None else pilot.vectors

    def sums(
        self, x: np.ndarray, y: np.ndarray, weights: np.ndarray, first_row: int = 0
    ) -> list[np.ndarray]:
        """Sum one block of rows by group, as a list of one (g, 1 + 2d + k) array.

        Its columns are Σw, and then Σw times the offsets from the centre, their squares, and y.
        """
        x, y, weights = (values[weights > 0].astype(np.float64) for values in (x, y, weights))
        groups = self._assign_groups(x, y)
        offsets = x - self.centres[groups]
        columns = (np.ones(len(x)), *offsets.T, *(offsets**2).T, *y.T)
        sums = [np.bincount(groups, weights * column, len(self.centres)) for column in columns]
        return [np.stack(sums, axis=1)]

    def _assign_groups(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Find the position of each row's centre."""
        groups = np.empty(len(x), np.int64)
        if not len(x):
            return groups
        n_bands = self.bands.n_bands
        members = rows_by_code(self.bands.assign(x, y), self.bands.n_class_bands)
        for band, rows in enumerate(members):
            if not len(rows):
                continue
            candidates = np.flatnonzero(self.band_of_centre == band)
            if not len(candidates):
                # A band that the sample lacked borrows its class's centres.
                candidates = np.flatnonzero(self.band_of_centre // n_bands == band // n_bands)
            groups[rows] = candidates[nearest(x[rows], self.centres[candidates], self.units)]
        return groups

    def finish(self, sums: np.ndarray) -> GaussianGroups:
        """Turn the ``sums`` over all the blocks into Gaussians, leaving out empty groups."""
        d = self.centres.shape[1]
        has_rows = sums[:, 0] > 0
        weights = sums[has_rows, 0]
        offsets, squares, y = np.split(sums[has_rows, 1:] / weights[:, None], [d, 2 * d], axis=1)
        variances = np.maximum(squares - offsets**2, 0)
        return GaussianGroups(self.centres[has_rows] + offsets, variances, y, weights)
