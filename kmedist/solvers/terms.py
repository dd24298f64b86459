"""How the terms of a loss follow from the rows' scores.

Classification has one term for each row, ε-insensitive regression has two, and ranking has one for
each pair of rows. The solvers work on terms, so the same code serves all three.
"""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy import sparse

from kmedist.solvers.queries import Curvature, MomentsQuery, Query, RowsQuery

MomentsPass = Generator[Query, Any, tuple[np.ndarray, Curvature]]

# A sample of this many rows for each feature gives a good enough Hessian.
_CURVED_ROWS_PER_FEATURE = 16
_MIN_FEATURES = 256
# A hinge's Hessian is sampled so many times more thinly.
_HINGE_THINNING = 5
_MAX_DENSE_ROWS = 2048


class ScoreTerms:
    """A linear map from rows' scores to terms. This one has a term for each row."""

    has_bias: ClassVar[bool] = True
    # Whether the terms list all the rows in order, once or more. Only then can rows be left out.
    are_by_row: ClassVar[bool] = True

    def from_scores(self, scores: np.ndarray) -> np.ndarray:
        """Map the (rows,) scores to (terms,) values."""
        return scores

    def to_rows(self, values: np.ndarray) -> np.ndarray:
        """Map (terms,) values to (rows,) by the transpose of ``from_scores``."""
        return values

    def any_by_row(self, mask: np.ndarray) -> np.ndarray:
        """Mark the rows that have any of the terms in a (terms,) mask."""
        return self.to_rows(mask).astype(bool, copy=False)

    def count_rows(self, n_terms: int) -> int:
        """Give the number of rows that have so many terms."""
        return n_terms

    def weights(self, row_weights: np.ndarray) -> np.ndarray:
        """Derive the (terms,) weights from the (rows,) weights."""
        return self.from_scores(row_weights)

    def thinned(self, curvatures: np.ndarray, n_features: int, seed: int) -> np.ndarray:
        """Subsample the (terms,) curvatures of a hinge loss, without bias.

        Far more terms than features lie on the margin only early in a solve, when a rough direction
        will do.
        """
        return _subsample(curvatures, _max_curved_rows(n_features // _HINGE_THINNING), seed)

    def moments(
        self,
        values: np.ndarray,
        curvatures: np.ndarray,
        center: np.ndarray,
        seed: int,
        is_rough: bool = False,
    ) -> MomentsPass:
        """Ask the matrix for Σ value · r, and for the curvature Σ curvature · r rᵀ.

        ``values`` and ``curvatures`` are (terms,), and r is a term's vector of features, less
        ``center``. Many curvatures are subsampled, with ``seed``. Use this with ``yield from``.
        """
        row_curvatures = _subsample(self.to_rows(curvatures), _max_curved_rows(len(center)), seed)
        sums, curvature = yield MomentsQuery(
            self.to_rows(values)[None], row_curvatures, center, is_rough
        )
        return sums[0] - values.sum() * center, curvature


class BothSides(ScoreTerms):
    """Two terms for each row: first all those for falling short, then those for overshooting."""

    def from_scores(self, scores: np.ndarray) -> np.ndarray:
        return np.tile(scores, 2)

    def to_rows(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(2, -1).sum(axis=0)

    def count_rows(self, n_terms: int) -> int:
        return n_terms // 2


@dataclass(frozen=True, eq=False)
class Pairs(ScoreTerms):
    """A term for each pair of rows: the winner's score less the loser's, in which a bias cancels.

    ``winners`` and ``losers`` are (pairs,) positions among the ``n_rows`` rows.
    """

    has_bias: ClassVar[bool] = False
    are_by_row: ClassVar[bool] = False

    winners: np.ndarray
    losers: np.ndarray
    n_rows: int

    def from_scores(self, scores: np.ndarray) -> np.ndarray:
        return scores[self.winners] - scores[self.losers]

    def to_rows(self, values: np.ndarray) -> np.ndarray:
        wins = np.bincount(self.winners, values, self.n_rows)
        losses = np.bincount(self.losers, values, self.n_rows)
        return wins - losses

    def count_rows(self, n_terms: int) -> int:
        return self.n_rows

    def weights(self, row_weights: np.ndarray) -> np.ndarray:
        return row_weights[self.winners] * row_weights[self.losers]

    def thinned(self, curvatures: np.ndarray, n_features: int, seed: int) -> np.ndarray:
        """Keep every curvature: pairs share rows, so many stay on the margin at the solution."""
        return curvatures

    def moments(
        self,
        values: np.ndarray,
        curvatures: np.ndarray,
        center: np.ndarray,
        seed: int,
        is_rough: bool = False,
    ) -> MomentsPass:
        """Compute the same sums as the base class, from rows that are fetched to the solver.

        A pair's two rows may lie on different workers, so no block can compute its curvature.
        """
        max_rows = _max_curved_rows(len(center)) // 2
        if self.n_rows > max_rows:
            curvatures = _subsample(curvatures, max_rows // 2, seed)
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
    """Make the curvature whose factor is ``differences @ rows``.

    ``differences`` is (pairs, n) and ``rows`` is (n, features). The last row and column of the
    result stand for the bias, which gets a curvature of its own and so never moves.
    """
    width = rows.shape[1]
    if differences.shape[0] < width:
        factor = np.pad(differences @ rows, (0, 1))
        factor[-1, -1] = 1
        return Curvature(None, factor)
    laplacian = differences.T @ differences
    if len(rows) <= _MAX_DENSE_ROWS:
        laplacian = laplacian.toarray()
    square = np.pad(rows.T @ (laplacian @ rows), (0, 1))
    square[-1, -1] = 1
    return Curvature(square, np.empty((0, width + 1)))


def _max_curved_rows(n_features: int) -> int:
    return _CURVED_ROWS_PER_FEATURE * max(n_features, _MIN_FEATURES)


def _subsample(curvatures: np.ndarray, max_nonzero: int, seed: int) -> np.ndarray:
    """Estimate the curvatures without bias, with about ``max_nonzero`` of them above zero."""
    if np.count_nonzero(curvatures) <= max_nonzero:
        return curvatures
    odds = np.minimum(curvatures * (max_nonzero / curvatures.sum()), 1)
    kept = np.random.default_rng(seed).random(len(curvatures)) < odds
    return np.divide(curvatures, odds, out=np.zeros_like(odds), where=kept)
