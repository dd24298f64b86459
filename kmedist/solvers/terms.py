"""How a loss's terms follow from the rows' scores: one for each row, two, or one for each pair."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy import sparse

from kmedist.solvers.passes import Curvature, MomentsQuery, Query, RowsQuery

MomentsPass = Generator[Query, Any, tuple[np.ndarray, Curvature]]

# A sample of this many rows for each feature gives a good enough Hessian.
_CURVED_ROWS_PER_FEATURE = 16
_MIN_FEATURES = 256
# A hinge's Hessian is sampled so many times more thinly.
_HINGE_THINNING = 5
_MOST_DENSE_ROWS = 2048


class Terms:
    """One term for each row."""

    has_bias: ClassVar[bool] = True
    # The terms are whole runs of the rows, in order.
    are_by_row: ClassVar[bool] = True

    def of(self, scores: np.ndarray) -> np.ndarray:
        """The terms, from the rows' scores."""
        return scores

    def to_rows(self, values: np.ndarray) -> np.ndarray:
        """The transpose of ``of``."""
        return values

    def any_by_row(self, mask: np.ndarray) -> np.ndarray:
        """Which rows have any of the terms in a mask."""
        return self.to_rows(mask).astype(bool, copy=False)

    def count_rows(self, n_terms: int) -> int:
        return n_terms

    def weights(self, of_rows: np.ndarray) -> np.ndarray:
        """The terms' weights, from the rows'."""
        return self.of(of_rows)

    def thinned(self, curvatures: np.ndarray, n_features: int, seed: int) -> np.ndarray:
        """A small sample of a hinge's curvatures.

        Far more terms than features lie on the margin only while a rough direction will do.
        """
        return _sampled(curvatures, _most_curved_rows(n_features // _HINGE_THINNING), seed)

    def moments(
        self,
        values: np.ndarray,
        curvatures: np.ndarray,
        center: np.ndarray,
        seed: int,
        is_rough: bool = False,
    ) -> MomentsPass:
        """Σ value · r and Σ curvature · r rᵀ, over the terms' centred vectors r."""
        row_curvatures = _sampled(self.to_rows(curvatures), _most_curved_rows(len(center)), seed)
        sums, curvature = yield MomentsQuery(
            self.to_rows(values)[None], row_curvatures, center, is_rough
        )
        return sums[0] - values.sum() * center, curvature


class BothSides(Terms):
    """A term for falling short of each row's target, and then one for passing it."""

    def of(self, scores: np.ndarray) -> np.ndarray:
        return np.tile(scores, 2)

    def to_rows(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(2, -1).sum(axis=0)

    def count_rows(self, n_terms: int) -> int:
        return n_terms // 2


@dataclass(frozen=True, eq=False)
class Pairs(Terms):
    """The winner's score less the loser's, in which a bias cancels."""

    has_bias: ClassVar[bool] = False
    are_by_row: ClassVar[bool] = False

    winners: np.ndarray
    losers: np.ndarray
    n_rows: int

    def of(self, scores: np.ndarray) -> np.ndarray:
        return scores[self.winners] - scores[self.losers]

    def to_rows(self, values: np.ndarray) -> np.ndarray:
        wins = np.bincount(self.winners, values, self.n_rows)
        losses = np.bincount(self.losers, values, self.n_rows)
        return wins - losses

    def count_rows(self, n_terms: int) -> int:
        return self.n_rows

    def weights(self, of_rows: np.ndarray) -> np.ndarray:
        return of_rows[self.winners] * of_rows[self.losers]

    def thinned(self, curvatures: np.ndarray, n_features: int, seed: int) -> np.ndarray:
        """Pairs share their rows, so many stay on the margin even at the solution."""
        return curvatures

    def moments(
        self,
        values: np.ndarray,
        curvatures: np.ndarray,
        center: np.ndarray,
        seed: int,
        is_rough: bool = False,
    ) -> MomentsPass:
        """A pair's rows may lie on different workers, so the curved pairs' rows are fetched."""
        most_rows = _most_curved_rows(len(center)) // 2
        if self.n_rows > most_rows:
            curvatures = _sampled(curvatures, most_rows // 2, seed)
        sums, _ = yield MomentsQuery(self.to_rows(values)[None])

        curved = np.flatnonzero(curvatures)
        pairs = np.stack([self.winners[curved], self.losers[curved]], axis=1).ravel()
        is_wanted = np.zeros(self.n_rows, bool)
        is_wanted[pairs] = True
        places, rows = yield RowsQuery(np.where(is_wanted, np.arange(self.n_rows), -1))
        rows = rows[np.argsort(places)] - center

        positions = (np.cumsum(is_wanted) - 1)[pairs]
        entries = np.outer(np.sqrt(curvatures[curved]), [1, -1]).ravel()
        offsets = 2 * np.arange(len(curved) + 1)
        differences = sparse.csr_array((entries, positions, offsets), (len(curved), len(rows)))
        return sums[0], _curvature_of_differences(differences, rows)


def _curvature_of_differences(differences: sparse.csr_array, rows: np.ndarray) -> Curvature:
    """The curvature whose factor is ``differences @ rows``.

    The last row and column stand for the bias, which gets a curvature of its own and so stays put.
    """
    width = rows.shape[1]
    if differences.shape[0] < width:
        factor = np.pad(differences @ rows, (0, 1))
        factor[-1, -1] = 1
        return Curvature(None, factor)
    laplacian = differences.T @ differences
    if len(rows) <= _MOST_DENSE_ROWS:
        laplacian = laplacian.toarray()
    square = np.pad(rows.T @ (laplacian @ rows), (0, 1))
    square[-1, -1] = 1
    return Curvature(square, np.empty((0, width + 1)))


def _most_curved_rows(n_features: int) -> int:
    return _CURVED_ROWS_PER_FEATURE * max(n_features, _MIN_FEATURES)


def _sampled(curvatures: np.ndarray, most: int, seed: int) -> np.ndarray:
    """An unbiased estimate of the curvatures, in which about ``most`` are not zero."""
    if np.count_nonzero(curvatures) <= most:
        return curvatures
    odds = np.minimum(curvatures * (most / curvatures.sum()), 1)
    kept = np.random.default_rng(seed).random(len(curvatures)) < odds
    return np.divide(curvatures, odds, out=np.zeros_like(odds), where=kept)
