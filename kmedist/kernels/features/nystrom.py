"""Nyström features: kernel values at landmarks, whitened."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import linalg

from kmedist.kernels.blocks import Block
from kmedist.kernels.features.feature_map import FeatureMap
from kmedist.kernels.kernel import Kernel
from kmedist.kernels.memory import require_memory
from kmedist.kernels.microaggregation import safe_landmarks

# Directions below this share of the largest eigenvalue would only amplify the loops' rounding.
EIGENVALUE_CUT = {"float32": 1e-9, "float64": 1e-14}
_CANDIDATES_PER_LANDMARK = 4
# A few points explain themselves, but it takes more landmarks that are none of them.
MIN_LANDMARKS = 128
# The square float64 matrices that exist at once during whitening, LAPACK's workspace included.
_WHITENING_COPIES = 4


@dataclass(frozen=True)
class Nystrom(FeatureMap, name="nystrom"):
    """φ(x) = K_LL^(−½) k(L, x), for landmarks L that are means of a few nearby points of the data.
    It suits any kernel.

    Parameters
    ----------
    n_components : int
        The number of features. Where the data needs fewer landmarks, the rest are zero.

    Examples
    --------
    >>> Nystrom(256)
    Nystrom(n_components=256)
    """

    uses_landmarks = True

    @property
    def min_sample_size(self) -> int:
        return _CANDIDATES_PER_LANDMARK * self.n_components

    def fit(
        self, kernel: Kernel, points: np.ndarray, weights: np.ndarray, seed: int, dtype: str
    ) -> Self:
        is_summary = np.zeros(len(points), bool)
        landmarks = self._landmarks(kernel, points, weights, is_summary, seed, dtype)
        whiten = whitening(kernel.matrix(landmarks, landmarks), EIGENVALUE_CUT[dtype])
        return self.with_fitted_state(kernel, dtype, landmarks=landmarks, whitening=whiten)

    def fit_in_any_basis(
        self,
        kernel: Kernel,
        points: np.ndarray,
        weights: np.ndarray,
        seed: int,
        dtype: str,
        is_summary: np.ndarray | None = None,
    ) -> Self:
        """Whiten by a pivoted Cholesky factor, in a tenth of the time of an eigendecomposition."""
        if is_summary is None:
            is_summary = np.zeros(len(points), bool)
        points = self._landmarks(kernel, points, weights, is_summary, seed, dtype)
        # Pivots follow the order of the points, which should not follow that of the bags.
        points = points[np.argsort(np.linalg.norm(points - points.mean(axis=0), axis=1))]
        pivots, triangle = pivoted_whitening(kernel.matrix(points, points), EIGENVALUE_CUT[dtype])
        return self.with_fitted_state(kernel, dtype, landmarks=points[pivots], whitening=triangle)

    def _landmarks(
        self,
        kernel: Kernel,
        points: np.ndarray,
        weights: np.ndarray,
        is_summary: np.ndarray,
        seed: int,
        dtype: str,
    ) -> np.ndarray:
        """Make up to ``n_components`` landmarks that span the points well, but are none of them."""
        rng = np.random.default_rng(seed)
        if len(points) > self.min_sample_size:
            kept = np.sort(rng.choice(len(points), self.min_sample_size, replace=False))
            points = points[kept]
            weights = weights[kept]
            is_summary = is_summary[kept]

        def columns(chosen: np.ndarray) -> np.ndarray:
            return kernel.matrix(points, points[chosen])

        if len(points) <= self.n_components:
            _require_whitening_memory(len(points), _WHITENING_COPIES)
            chosen = np.arange(len(points))
        else:
            diagonal = kernel.diagonal(points)
            cut = EIGENVALUE_CUT[dtype]
            chosen = choose_landmarks(columns, diagonal, weights, self.n_components, cut, rng)
        count = min(self.n_components, max(len(chosen), MIN_LANDMARKS))
        units = kernel.column_units(points)
        return safe_landmarks(points, is_summary, chosen, count, units, seed)

    @property
    def sum_width(self) -> int:
        return len(self.arrays["landmarks"])

    @property
    def n_columns(self) -> int:
        return self.arrays["landmarks"].shape[1]

    @cached_property
    def _landmark_sums(self) -> Callable[[Block], np.ndarray]:
        # The whitening amplifies rounding, which must not change with the size of a block.
        return self.kernel.sums_against(self.arrays["landmarks"], self.dtype, round_alike=True)

    def sums(self, block: Block) -> np.ndarray:
        return self._landmark_sums(block)

    def finish(self, sums: np.ndarray) -> np.ndarray:
        whiten = self.arrays["whitening"]
        self._require_memory_for(len(sums))
        features = np.zeros((len(sums), self.n_components), self.dtype)
        features[:, : whiten.shape[1]] = sums @ whiten
        return features

    def embed_roughly(self, block: Block) -> np.ndarray:
        whiten = self.arrays["whitening"]
        if self.dtype != "float32" or whiten.shape[1] != self.n_components:
            return self.embed(block)
        self._require_memory_for(block.n_bags)
        sums = self.sums(block)
        # The whitening amplifies rounding, so only the deviations are multiplied in float32.
        mean = sums.mean(axis=0)
        deviations = np.subtract(sums, mean, out=np.empty(sums.shape, np.float32))
        features = deviations @ whiten.astype(np.float32)
        features += (mean @ whiten).astype(np.float32)
        return features

    def on_sums(self, vectors: np.ndarray) -> np.ndarray:
        whiten = self.arrays["whitening"]
        return vectors[:, : whiten.shape[1]] @ whiten.T

    def level2_gradient(self, coef: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
        landmarks = self.arrays["landmarks"]
        on_embeddings, on_landmarks = self.kernel.level2_gradient(
            self.on_sums(coef),
            embeddings @ landmarks.T,
            np.einsum("ij,ij->i", embeddings, embeddings),
            np.einsum("ij,ij->i", landmarks, landmarks),
        )
        return on_embeddings[:, None] * embeddings + on_landmarks @ landmarks

    def trimmed(self) -> Self:
        rank = self.arrays["whitening"].shape[1]
        return self.with_params(n_components=rank).with_fitted_state(
            self.kernel, self.dtype, **self.arrays
        )


def _require_whitening_memory(n_landmarks: int, copies: int) -> None:
    require_memory(8 * copies * n_landmarks**2, f"Whitening {n_landmarks:,} landmarks")


def whitening(gram: np.ndarray, cut: float) -> np.ndarray:
    """Find W with Wᵀ gram W = I, by eigendecomposition, with the largest eigenvalue first.

    Directions whose eigenvalue is below ``cut`` times the largest are dropped.
    """
    _require_whitening_memory(len(gram), _WHITENING_COPIES - 1)
    values, vectors = linalg.eigh(gram, driver="evd")
    if values[-1] <= 0:
        return np.zeros((len(gram), 1))
    kept = np.flatnonzero(values > cut * values[-1])[::-1]
    vectors = vectors[:, kept]
    # An eigenvector's sign is arbitrary; a fixed probe makes it the same under every LAPACK.
    signs = np.where(np.cos(np.arange(len(gram)) ** 2) @ vectors < 0, -1, 1)
    return np.ascontiguousarray(vectors * (signs / np.sqrt(values[kept])))


def pivoted_whitening(gram: np.ndarray, cut: float) -> tuple[np.ndarray, np.ndarray]:
    """Whiten a Gram matrix by a pivoted Cholesky factorisation.

    Return the positions of the rows that span the rest, up to ``cut`` times the trace; and an upper
    triangular W with Wᵀ gram W = I on those rows.
    """
    lower, order, rank, _ = linalg.lapack.dpstrf(gram, tol=cut * np.trace(gram), lower=True)
    if not rank:
        return np.zeros(1, np.int64), np.zeros((1, 1))
    inverse, _ = linalg.lapack.dtrtri(np.tril(lower[:rank, :rank]), lower=True)
    return order[:rank].astype(np.int64) - 1, np.ascontiguousarray(inverse.T)


def choose_landmarks(
    columns: Callable[[np.ndarray], np.ndarray],
    diagonal: np.ndarray,
    weights: np.ndarray,
    count: int,
    cut: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Choose up to ``count`` of n candidates as landmarks, by randomly pivoted Cholesky.

    Each is drawn in proportion to its weight times the part of its kernel ``diagonal``, (n,), that
    the landmarks so far leave unexplained. ``columns(indices)`` gives those columns of the
    candidates' Gram matrix. The search stops early once every residual is negligible beside
    ``cut``. Return the sorted positions, none of which repeats.
    """
    purpose = f"Choosing {count:,} landmarks from {len(diagonal):,} candidates"
    require_memory(8 * len(diagonal) * count, purpose)
    factor = np.empty((len(diagonal), count), order="F")
    residual = diagonal.astype(np.float64)
    floor = 100 * cut * diagonal.max()
    chosen = np.empty(0, np.int64)
    while len(chosen) < count and (residual > floor).any():
        rank = len(chosen)
        chances = np.where(residual > floor, residual * weights, 0)
        batch = min(count - rank, 16 + rank // 4)
        # The factor takes up memory only as it is filled, and a batch needs a few temporaries.
        require_memory(4 * 8 * len(diagonal) * batch, purpose)
        drawn = np.unique(rng.choice(len(chances), batch, p=chances / chances.sum()))
        unexplained = columns(drawn) - factor[:, :rank] @ factor[drawn, :rank].T
        lower, order, n_added, _ = linalg.lapack.dpstrf(
            unexplained[drawn], tol=floor / 2, lower=True
        )
        order = order[:n_added] - 1
        if n_added:
            added = linalg.solve_triangular(
                lower[:n_added, :n_added], unexplained[:, order].T, lower=True
            ).T
            factor[:, rank : rank + n_added] = added
            residual -= np.einsum("ij,ij->i", added, added)
            chosen = np.concatenate([chosen, drawn[order]])
        residual[drawn] = 0
    return np.sort(chosen) if len(chosen) else np.zeros(1, np.int64)
