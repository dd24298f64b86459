"""The functions of x that a conditional model is linear in."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from kmedist.data.sampling import distinct_points
from kmedist.embedding.feature_selection import relative_norm
from kmedist.features import FeatureMap, Nystrom
from kmedist.features.nystrom import EIGENVALUE_CUT, pivoted_whitening
from kmedist.kernels import Block, Kernel
from kmedist.kernels.k_means import k_means

_PROBE_ROWS = 256
_K_MEANS_ROUNDS = 3


@dataclass(frozen=True, eq=False)
class Basis:
    """The kernel's values at ``landmarks``, or else the features of a fitted map.

    It ``is_exact`` if every training row is a landmark.
    """

    kernel: Kernel
    dtype: str
    landmarks: np.ndarray | None = None
    features: FeatureMap | None = None
    is_exact: bool = False

    @classmethod
    def fitted(
        cls,
        kernel: Kernel,
        features: FeatureMap | None,
        x: np.ndarray,
        weights: np.ndarray,
        seed: int,
        dtype: str,
    ) -> Self:
        """The basis that ``features`` asks for, on the rows x. None asks for the exact kernel."""
        if features is None:
            return cls(kernel, "float64", landmarks=x, is_exact=True)
        if features.is_fitted:
            return cls(kernel, dtype, features=features)
        if not features.uses_landmarks:
            return cls(kernel, dtype, features=features.fit(kernel, x, weights, seed, dtype))
        x, weights = distinct_points(x, weights)
        if len(x) > features.n_components:
            # For regression, a few rounds of k-means did better than as many drawn landmarks.
            units = kernel.column_units(x)
            x = k_means(x, weights, features.n_components, units, seed, _K_MEANS_ROUNDS)
        return cls(kernel, dtype, landmarks=x)

    def __len__(self) -> int:
        if self.features is not None:
            return self.features.n_components
        assert self.landmarks is not None
        return len(self.landmarks)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """The value of every basis function at each row of x."""
        if self.features is not None:
            return self.features.embed(Block.of_points(x)).astype(np.float64)
        assert self.landmarks is not None
        if self.is_exact:
            return self.kernel.matrix(x, self.landmarks)
        return self.kernel.between(x, self.landmarks, self.dtype)

    def whitening(self) -> tuple[np.ndarray, np.ndarray]:
        """Some of the basis functions, and the upper triangle that takes their values to features
        whose inner products approximate the kernel.
        """
        if self.features is not None:
            return np.arange(len(self)), np.eye(len(self))
        assert self.landmarks is not None
        gram = self.kernel.matrix(self.landmarks, self.landmarks)
        return pivoted_whitening(gram, EIGENVALUE_CUT[self.dtype])

    def error(self, projection: np.ndarray, x: np.ndarray) -> float:
        """The relative error of some rows' Gram matrix. ``projection`` whitens this basis."""
        if self.is_exact:
            return 0.0
        probes = x[:_PROBE_ROWS]
        features = self(probes) @ projection
        exact = self.kernel.matrix(probes, probes)
        return relative_norm(features @ features.T - exact, exact)

    @property
    def settings(self) -> FeatureMap | None:
        """The feature map that this basis amounts to, or None for the exact kernel."""
        if self.is_exact:
            return None
        return self.features or Nystrom(len(self))
