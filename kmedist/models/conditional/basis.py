"""The functions of x that a model is linear in, and the test of whether a query is far from the data."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from kmedist.data.rows import tiles
from kmedist.data.sampling import distinct_points
from kmedist.embedding.feature_selection import relative_norm
from kmedist.features import FeatureMap, Nystrom
from kmedist.features.nystrom import EIGENVALUE_CUT, whitening
from kmedist.kernels import Block, Kernel, Scaled
from kmedist.kernels.k_means import k_means
from kmedist.kernels.lengthscale import median_distance
from kmedist.models.conditional.ranges import neighbour_reach

_ANCHORS, _PROBE_ROWS = 256, 256
_FARTHEST_LENGTHSCALES = 4


@dataclass(frozen=True, eq=False)
class Basis:
    """Kernel values at ``landmarks``, or else the features of a fitted map. ``is_exact`` if every row is a landmark."""

    kernel: Kernel
    dtype: str
    landmarks: Any = None
    features: FeatureMap | None = None
    is_exact: bool = False

    @classmethod
    def fitted(
        cls,
        kernel: Kernel,
        features: FeatureMap | None,
        x: np.ndarray,
        weights: Any,
        seed: int,
        dtype: str,
    ) -> Self:
        if features is None:
            return cls(kernel, "float64", x, is_exact=True)
        if features.is_fitted or not isinstance(features, Nystrom):
            return cls(
                kernel,
                dtype,
                None,
                features if features.is_fitted else features.fit(kernel, x, weights, seed, dtype),
            )
        x, weights = distinct_points(x, weights)
        if len(x) > features.n_components:
            # A few rounds of k-means did better for regression than drawn landmarks, at the same size.
            x = k_means(x, weights, features.n_components, kernel.column_units(x), seed, 3)
        return cls(kernel, dtype, x)

    def __len__(self) -> int:
        return self.features.n_components if self.features else len(self.landmarks)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        if self.features:
            return self.features.embed(Block.of_points(x)).astype(np.float64)
        return (
            self.kernel.matrix(x, self.landmarks)
            if self.is_exact
            else self.kernel.between(x, self.landmarks, self.dtype)
        )

    def whitening(self) -> np.ndarray:
        """To features whose inner products approximate the kernel."""
        if self.features:
            return np.eye(len(self))
        return whitening(
            self.kernel.matrix(self.landmarks, self.landmarks), EIGENVALUE_CUT[self.dtype]
        )

    def error(self, projection: np.ndarray, x: np.ndarray) -> float:
        """Of the Gram matrix of some rows, given an orthonormal ``projection`` of this basis."""
        if self.is_exact:
            return 0.0
        features, exact = (
            self(x[:_PROBE_ROWS]) @ projection,
            self.kernel.matrix(x[:_PROBE_ROWS], x[:_PROBE_ROWS]),
        )
        return relative_norm(features @ features.T - exact, exact)

    @property
    def settings(self) -> FeatureMap | None:
        return None if self.is_exact else self.features or Nystrom(len(self))


@dataclass(frozen=True, eq=False)
class Support:
    """What lies within ``reach`` of an anchor. Weights cannot tell: with random features they sum to anything."""

    center: np.ndarray
    units: np.ndarray
    anchors: np.ndarray
    reach: np.ndarray
    floor: np.ndarray

    @classmethod
    def of(
        cls, kernel: Kernel, x: np.ndarray, are_bounded: bool, groups: np.ndarray | None
    ) -> Self:
        """Bounded rows, such as embeddings, never lie far apart. A far one has little in common with their centre."""
        center, units = np.median(x, axis=0), kernel.column_units(x)
        scaled, chosen, nearest = (x - center) / units, [0], np.full(len(x), np.inf)
        norms = np.einsum("ij,ij->i", scaled, scaled)
        # Each anchor is the row farthest from those before it, so rare kinds of row get their own.
        for _ in range(_ANCHORS):
            np.minimum(
                nearest, norms - 2 * scaled @ scaled[chosen[-1]] + norms[chosen[-1]], out=nearest
            )
            chosen.append(int(nearest.argmax()))
        usual = 3 * median_distance(scaled, np.ones(len(x)))
        usual = min(usual, _FARTHEST_LENGTHSCALES) if isinstance(kernel, Scaled) else usual
        if are_bounded:
            usual = min(usual, neighbour_reach(scaled, np.unique(chosen), groups))
        reach, least = max(usual, 2 * max(nearest.max(), 0) ** 0.5), (x @ center).min()
        floor = least / 3 if are_bounded and least > 0 else -np.inf
        return cls(center, units, scaled[np.unique(chosen)], np.array([reach]), np.array([floor]))

    def excludes(self, x: np.ndarray) -> np.ndarray:
        scaled = np.clip((x - self.center) / self.units, -1e100, 1e100)
        halves = np.einsum("ij,ij->i", self.anchors, self.anchors) / 2
        closest = np.concatenate(
            [(scaled[rows] @ self.anchors.T - halves).max(axis=1) for rows in tiles(len(x), 1024)]
        )
        return (np.einsum("ij,ij->i", scaled, scaled) - 2 * closest > self.reach[0] ** 2) | (
            x @ self.center < self.floor[0]
        )
