"""Gathering labelled rows into groups: by class, by band of a pilot machine's margin, and by nearness.

The hinge loss at a group's mean is its rows' mean loss only if they lie on one side of the margin.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from kmedist.data.rows import Rows, tiles
from kmedist.kernels import Block
from kmedist.kernels.k_means import k_means, nearest
from kmedist.squashing.cells import members
from kmedist.squashing.sample import shared_out

# Each is the margins at which bands part, and how much of the budget a row of each band draws.
# One broad group for a class's misclassified rows keeps the machine from chasing them.
NO_BANDS: Any = ((), (1.0,))
BANDINGS = (((0.0,), (1e-9, 1.0)), ((-1.0, 0.0, 1.0), (1.0, 1.0, 1.0, 1.0)))


@dataclass(frozen=True, eq=False)
class Pilot:
    features: Any
    vectors: np.ndarray
    intercepts: np.ndarray

    @classmethod
    def of(cls, model: Any) -> Self:
        return cls(model.features_, model.features_.on_sums(model.coef_), model.intercept_)

    def margins(self, x: np.ndarray, codes: np.ndarray) -> np.ndarray:
        parts = [
            self.features.sums(Block.of_points(x[rows])) @ self.vectors.T
            for rows in tiles(len(x), self.vectors.shape[1])
        ]
        scores, rows = np.concatenate(parts) + self.intercepts, np.arange(len(x))
        if scores.shape[1] == 1:
            return scores[:, 0] * (2 * codes - 1)
        own, scores[rows, codes] = scores[rows, codes], -np.inf
        return (own - scores.max(axis=1)) / 2


@dataclass(frozen=True, eq=False)
class Grouping:
    """``cells`` has each centre's class × bands + band. Without classes, all rows are one cell."""

    n_classes: int
    pilot: Pilot | None
    edges: tuple[float, ...]
    units: np.ndarray
    centres: np.ndarray
    cells: np.ndarray

    @classmethod
    def fitted(
        cls,
        rows: Rows,
        size: int,
        n_classes: int,
        pilot: Pilot | None,
        banding: Any,
        units: np.ndarray,
        seed: int,
    ) -> Self:
        edges, draws = banding
        cells = cls(n_classes, pilot, edges, units, rows.x, rows.y)._cells_of(rows.x, rows.y)
        own = members(cells, max(1, n_classes) * len(draws))
        masses = np.bincount(cells, rows.weights, len(own)) * np.resize(draws, len(own))
        sizes = shared_out(size, masses, np.array([len(each) for each in own]))
        centres = [
            k_means(rows.x[each], rows.weights[each], count, units, seed, 10)
            for each, count in zip(own, sizes, strict=True)
        ]
        return cls(
            n_classes,
            pilot,
            edges,
            units,
            np.concatenate(centres),
            np.repeat(np.arange(len(own)), list(map(len, centres))),
        )

    def _cells_of(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        codes = y[:, 0].astype(np.int64) if self.n_classes else np.zeros(len(x), np.int64)
        if self.pilot is None or not self.edges:
            return codes
        return codes * (len(self.edges) + 1) + np.digitize(self.pilot.margins(x, codes), self.edges)

    def sums(
        self, x: np.ndarray, y: np.ndarray, weights: np.ndarray, top: int = 0
    ) -> list[np.ndarray]:
        """For each group, flattened: Σ w, and Σ w times the offsets from its centre, their squares, and y."""
        x, y, weights = (each[weights > 0].astype(np.float64) for each in (x, y, weights))
        groups, bands = np.empty(len(x), np.int64), len(self.edges) + 1
        for cell, rows in enumerate(
            members(self._cells_of(x, y), max(1, self.n_classes) * bands) if len(x) else ()
        ):
            # A band that the sample lacked borrows its class's centres.
            near = np.flatnonzero(
                self.cells == cell if cell in self.cells else self.cells // bands == cell // bands
            )
            if len(rows):
                groups[rows] = near[nearest(x[rows], self.centres[near], self.units)]
        offsets = x - self.centres[groups]
        columns = (np.ones(len(x)), *offsets.T, *(offsets**2).T, *y.T)
        return [
            np.stack(
                [np.bincount(groups, weights * each, len(self.centres)) for each in columns], axis=1
            ).ravel()
        ]

    def finish(self, sums: np.ndarray) -> tuple[np.ndarray, ...]:
        """The means, variances, mean responses (or classes' codes) and weights of the groups that have any rows."""
        sums, d = sums.reshape(len(self.centres), -1), self.centres.shape[1]
        filled = sums[:, 0] > 0
        offsets, squares, y = np.split(sums[filled, 1:] / sums[filled, :1], [d, 2 * d], axis=1)
        return (
            self.centres[filled] + offsets,
            np.maximum(squares - offsets**2, 0),
            y,
            sums[filled, 0],
        )
