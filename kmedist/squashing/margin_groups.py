"""Gathering labelled rows into groups: by class, by band of a pilot's margin, and by nearness.

The hinge loss at a group's mean is its rows' mean loss only if they lie on one side of the margin.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from kmedist.data.rows import Rows, tiles
from kmedist.kernels import Block
from kmedist.kernels.features import FeatureMap
from kmedist.kernels.k_means import k_means, nearest
from kmedist.models.smm import SupportMeasureMachine
from kmedist.squashing.cells import apportion, rows_by_code

_K_MEANS_ROUNDS = 10


class Banding(NamedTuple):
    """The margins at which bands part, and how much a row of each band draws on the budget."""

    edges: tuple[float, ...]
    draws: tuple[float, ...]


NO_BANDS = Banding(edges=(), draws=(1.0,))
BANDINGS = (
    # One broad group for a class's misclassified rows keeps the machine from chasing them.
    Banding(edges=(0.0,), draws=(1e-9, 1.0)),
    Banding(edges=(-1.0, 0.0, 1.0), draws=(1.0, 1.0, 1.0, 1.0)),
)


class Groups(NamedTuple):
    """Groups of rows as weighted Gaussians. ``y`` has their mean responses, or classes' codes."""

    means: np.ndarray
    variances: np.ndarray
    y: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True, eq=False)
class Pilot:
    """A rough classifier of single rows, linear in ``features``, that says where the margin is."""

    features: FeatureMap
    vectors: np.ndarray
    intercepts: np.ndarray

    @classmethod
    def of(cls, model: SupportMeasureMachine) -> Self:
        return cls(model.features_, model.features_.on_sums(model.coef_), model.intercept_)

    def margins(self, x: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """By how much each row's class leads the best other one. It is negative for a mistake."""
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
    """Sorts rows into cells, numbered class × bands + band. Without classes, there is one."""

    n_classes: int
    pilot: Pilot | None
    banding: Banding

    @property
    def n_bands(self) -> int:
        return len(self.banding.draws)

    @property
    def n_cells(self) -> int:
        return max(1, self.n_classes) * self.n_bands

    def cells_of(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        codes = y[:, 0].astype(np.int64) if self.n_classes else np.zeros(len(x), np.int64)
        if self.pilot is None or not self.banding.edges:
            return codes
        return codes * self.n_bands + np.digitize(self.pilot.margins(x, codes), self.banding.edges)


@dataclass(frozen=True, eq=False)
class Grouping:
    """Sends each row to the nearest of the centres in its cell. ``cells`` has each centre's."""

    bands: Bands
    units: np.ndarray
    centres: np.ndarray
    cells: np.ndarray

    @classmethod
    def fitted(cls, rows: Rows, size: int, bands: Bands, units: np.ndarray, seed: int) -> Self:
        """Up to ``size`` centres, shared out among the cells and placed by k-means in each."""
        cell_of_row = bands.cells_of(rows.x, rows.y)
        members = rows_by_code(cell_of_row, bands.n_cells)
        draws = np.resize(bands.banding.draws, bands.n_cells)
        masses = np.bincount(cell_of_row, rows.weights, bands.n_cells) * draws
        sizes = apportion(size, masses, np.array([len(cell) for cell in members]))
        centres = [
            k_means(rows.x[cell], rows.weights[cell], count, units, seed, _K_MEANS_ROUNDS)
            for cell, count in zip(members, sizes, strict=True)
        ]
        cells = np.repeat(np.arange(bands.n_cells), list(map(len, centres)))
        return cls(bands, units, np.concatenate(centres), cells)

    @property
    def identity(self) -> object:
        """The fitted arrays that decide the groups."""
        pilot = self.bands.pilot
        return self.centres, None if pilot is None else pilot.vectors

    def sums(
        self, x: np.ndarray, y: np.ndarray, weights: np.ndarray, first_row: int = 0
    ) -> list[np.ndarray]:
        """One array with a row for each group, which adds up over blocks of rows.

        It has Σ w, and then Σ w times the offsets from the centre, their squares, and y.
        """
        x, y, weights = (values[weights > 0].astype(np.float64) for values in (x, y, weights))
        groups = self._groups_of(x, y)
        offsets = x - self.centres[groups]
        columns = (np.ones(len(x)), *offsets.T, *(offsets**2).T, *y.T)
        sums = [np.bincount(groups, weights * column, len(self.centres)) for column in columns]
        return [np.stack(sums, axis=1)]

    def _groups_of(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The position of each row's centre."""
        groups = np.empty(len(x), np.int64)
        if not len(x):
            return groups
        n_bands = self.bands.n_bands
        for cell, rows in enumerate(rows_by_code(self.bands.cells_of(x, y), self.bands.n_cells)):
            if not len(rows):
                continue
            candidates = np.flatnonzero(self.cells == cell)
            if not len(candidates):
                # A band that the sample lacked borrows its class's centres.
                candidates = np.flatnonzero(self.cells // n_bands == cell // n_bands)
            groups[rows] = candidates[nearest(x[rows], self.centres[candidates], self.units)]
        return groups

    def finish(self, sums: np.ndarray) -> Groups:
        """The groups that have any rows, from their ``sums`` over all the blocks."""
        d = self.centres.shape[1]
        has_rows = sums[:, 0] > 0
        weights = sums[has_rows, 0]
        offsets, squares, y = np.split(sums[has_rows, 1:] / weights[:, None], [d, 2 * d], axis=1)
        variances = np.maximum(squares - offsets**2, 0)
        return Groups(self.centres[has_rows] + offsets, variances, y, weights)
