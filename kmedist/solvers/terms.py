"""How the terms of a loss follow from the rows' scores: one for each row, two, or one for each pair of rows."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy import sparse

from kmedist.solvers.passes import Curvature, MomentsQuery, Query, RowsQuery

Asking = Generator[Query, Any, tuple[np.ndarray, Curvature]]

# A sample of this many rows for each feature gives a good enough Hessian.
_CURVED_ROWS_PER_FEATURE, _FEWEST_FEATURES = 16, 256
_MOST_DENSE_ROWS = 2048


class Terms:
    """One term for each row."""

    has_bias: ClassVar[bool] = True

    def of(self, scores: np.ndarray) -> np.ndarray:
        return scores

    def to_rows(self, values: np.ndarray) -> np.ndarray:
        """The transpose of ``of``."""
        return values

    def weights(self, of_rows: np.ndarray) -> np.ndarray:
        return self.of(of_rows)

    def moments(
        self, values: np.ndarray, curvatures: np.ndarray, center: np.ndarray, seed: int
    ) -> Asking:
        """Over the terms' centred vectors r: Σ value · r, and Σ curvature · r rᵀ."""
        most = _CURVED_ROWS_PER_FEATURE * max(len(center), _FEWEST_FEATURES)
        sums, curvature = yield MomentsQuery(
            self.to_rows(values)[None], _sampled(self.to_rows(curvatures), most, seed), center
        )
        return sums[0] - values.sum() * center, curvature


class BothSides(Terms):
    """A term for falling short of each row's target, and then one for passing it."""

    def of(self, scores: np.ndarray) -> np.ndarray:
        return np.tile(scores, 2)

    def to_rows(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(2, -1).sum(axis=0)


@dataclass(frozen=True, eq=False)
class Pairs(Terms):
    """The winner's score less the loser's, in which a bias cancels."""

    has_bias: ClassVar[bool] = False

    winners: np.ndarray
    losers: np.ndarray
    n_rows: int

    def of(self, scores: np.ndarray) -> np.ndarray:
        return scores[self.winners] - scores[self.losers]

    def to_rows(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.winners, values, self.n_rows) - np.bincount(
            self.losers, values, self.n_rows
        )

    def weights(self, of_rows: np.ndarray) -> np.ndarray:
        return of_rows[self.winners] * of_rows[self.losers]

    def moments(
        self, values: np.ndarray, curvatures: np.ndarray, center: np.ndarray, seed: int
    ) -> Asking:
        """A pair's rows may lie on different workers, so the curved ones, or a sample of them, are fetched."""
        width, most = (
            len(center),
            _CURVED_ROWS_PER_FEATURE * max(len(center), _FEWEST_FEATURES) // 2,
        )
        curvatures = curvatures if self.n_rows <= most else _sampled(curvatures, most // 2, seed)
        sums, _ = yield MomentsQuery(self.to_rows(values)[None])
        curved = np.flatnonzero(curvatures)
        wanted = np.zeros(self.n_rows, bool)
        wanted[self.winners[curved]] = wanted[self.losers[curved]] = True
        places, rows = yield RowsQuery(np.where(wanted, np.arange(self.n_rows), -1))
        rows, position = rows[np.argsort(places)] - center, np.cumsum(wanted) - 1
        ends = np.stack(
            [position[self.winners[curved]], position[self.losers[curved]]], axis=1
        ).ravel()
        entries = np.outer(np.sqrt(curvatures[curved]), [1, -1]).ravel()
        differences = sparse.csr_array(
            (entries, ends, 2 * np.arange(len(curved) + 1)), (len(curved), len(rows))
        )
        # The last row and column stand for the bias, which is given a curvature of its own and so stays put.
        if len(curved) < width:
            factor = np.pad(differences @ rows, (0, 1))
            factor[-1, -1] = 1
            return sums[0], Curvature(None, factor)
        laplacian = differences.T @ differences
        square = np.pad(
            rows.T @ ((laplacian.toarray() if len(rows) <= _MOST_DENSE_ROWS else laplacian) @ rows),
            (0, 1),
        )
        square[-1, -1] = 1
        return sums[0], Curvature(square, np.empty((0, width + 1)))


def _sampled(curvatures: np.ndarray, most: int, seed: int) -> np.ndarray:
    if np.count_nonzero(curvatures) <= most:
        return curvatures
    odds = np.minimum(curvatures * (most / curvatures.sum()), 1)
    kept = np.random.default_rng(seed).random(len(curvatures)) < odds
    return np.divide(curvatures, odds, out=np.zeros_like(odds), where=kept)
