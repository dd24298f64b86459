"""The functions of x that a conditional model is linear in."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from kmedist.conditional.options import FitOptions, most_landmarks
from kmedist.conditional.products import ProductFeatures
from kmedist.conditional.ranges import drawn_in
from kmedist.data.sampling import distinct_points
from kmedist.embedding.space_fitting import relative_norm
from kmedist.kernels import Block, Kernel
from kmedist.kernels.features import FeatureMap, Nystrom
from kmedist.kernels.features.nystrom import EIGENVALUE_CUT, pivoted_whitening
from kmedist.kernels.k_means import k_means
from kmedist.kernels.microaggregation import MIN_GROUP_ROWS, microaggregate, outermost_first

_PROBE_ROWS = 256
_K_MEANS_ROUNDS = 3
_PRODUCTS_PER_LANDMARK = 4
_MOST_PRODUCTS = 4096


@dataclass(frozen=True, eq=False)
class Basis:
    """The kernel's values at ``landmarks``, or the features of a fitted map, or ``products``.

    It ``is_exact`` if the training rows are the landmarks. Other landmarks are no rows.
    """

    kernel: Kernel
    dtype: str
    landmarks: np.ndarray | None = None
    features: FeatureMap | None = None
    is_exact: bool = False
    products: ProductFeatures | None = None

    @classmethod
    def fitted(
        cls, kernel: Kernel, x: np.ndarray, weights: np.ndarray, options: FitOptions
    ) -> Self:
        """Fit the basis that the options ask for to the rows x."""
        features = options.features
        seed = options.seed
        dtype = options.dtype
        if features is None:
            return cls(kernel, "float64", landmarks=x, is_exact=True)
        if features.is_fitted:
            return cls(kernel, dtype, features=features)
        if not features.uses_landmarks:
            return cls(kernel, dtype, features=features.fit(kernel, x, weights, seed, dtype))
        x, weights = distinct_points(x, weights)
        count = min(features.n_components, most_landmarks(len(x)))
        units = kernel.column_units(x)
        # A wild value would take the digits of every mean that it is in.
        x = drawn_in(x)
        if options.is_small and options.are_features_automatic and kernel.is_l1_product:
            count = min(_PRODUCTS_PER_LANDMARK * count, _MOST_PRODUCTS)
            return cls(kernel, dtype, products=ProductFeatures.fitted(x, units, count, seed))
        places = x
        if len(x) > MIN_GROUP_ROWS * count:
            # For regression, a few rounds of k-means did better than as many drawn landmarks.
            places = k_means(x, weights, count, units, seed, _K_MEANS_ROUNDS)
        landmarks = microaggregate(x, outermost_first(places, units), count, units, seed)
        return cls(kernel, dtype, landmarks=landmarks)

    def __len__(self) -> int:
        if self.features is not None:
            return self.features.n_components
        if self.products is not None:
            return len(self.products)
        assert self.landmarks is not None
        return len(self.landmarks)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """The value of every basis function at each row of x."""
        if self.features is not None:
            return self.features.embed(Block.from_points(x)).astype(np.float64)
        if self.products is not None:
            return self.products(x)
        assert self.landmarks is not None
        if self.is_exact:
            return self.kernel.matrix(x, self.landmarks)
        return self.kernel.between(x, self.landmarks, self.dtype)

    def whitening(self) -> tuple[np.ndarray, np.ndarray]:
        """Some of the basis functions, and the upper triangle that takes their values to features
        whose inner products approximate the kernel.
        """
        if self.landmarks is None:
            return np.arange(len(self)), np.eye(len(self))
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
