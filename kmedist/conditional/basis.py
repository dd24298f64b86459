"""The basis functions of x in which a conditional model is linear.

Usually they are the kernel's values at landmarks, as in the Nyström method. The L1 Laplacian kernel
on a small table gets ``ProductFeatures`` in their place.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from kmedist.conditional.far_queries import clip_wild_values
from kmedist.conditional.fit_options import FitOptions, max_landmarks
from kmedist.data.rows import tiles
from kmedist.data.sampling import distinct_points
from kmedist.embedding.space_fitting import relative_norm
from kmedist.kernels import Block, Kernel
from kmedist.kernels.features import FeatureMap, Nystrom
from kmedist.kernels.features.nystrom import EIGENVALUE_CUT, pivoted_whitening
from kmedist.kernels.k_means import k_means
from kmedist.kernels.microaggregation import MIN_GROUP_ROWS, microaggregate, outermost_first

# The rows on which a basis's error is measured.
_PROBE_ROWS = 256
_K_MEANS_ROUNDS = 3

_PRODUCTS_PER_LANDMARK = 4
_MAX_PRODUCTS = 4096
# The nodes at which one column's eigenfunctions are computed.
_MIN_NODES = 48
_MAX_NODES = 192
# The outermost nodes lie this share of a column's range beyond it.
_OVERHANG = 0.01
_COLUMN_EIGENVALUE_CUT = 1e-12


@dataclass(frozen=True, eq=False)
class Basis:
    """A set of functions of x. Exactly one of ``landmarks``, ``features`` and ``products`` is set.

    The functions are the kernel's values at the (m, d) ``landmarks``, or the outputs of a fitted
    feature map, or product features. The basis ``is_exact`` if its landmarks are the training rows.
    Any other landmarks are means of several rows, so that a stored model holds no row.
    """

    kernel: Kernel
    dtype: str
    landmarks: np.ndarray | None = None
    features: FeatureMap | None = None
    is_exact: bool = False
    products: "ProductFeatures | None" = None

    @classmethod
    def fitted(
        cls, kernel: Kernel, x: np.ndarray, weights: np.ndarray, options: FitOptions
    ) -> Self:
        """Fit the basis that the options ask for to (n, d) rows with (n,) weights."""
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
        count = min(features.n_components, max_landmarks(len(x)))
        units = kernel.column_units(x)
        # A wild value would take the digits of every mean that it is in.
        x = clip_wild_values(x)
        if options.is_in_memory and options.are_features_automatic and kernel.is_l1_product:
            count = min(_PRODUCTS_PER_LANDMARK * count, _MAX_PRODUCTS)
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
        """Evaluate every basis function at (n, d) rows, as (n, m)."""
        if self.features is not None:
            return self.features.embed(Block.from_points(x)).astype(np.float64)
        if self.products is not None:
            return self.products(x)
        assert self.landmarks is not None
        if self.is_exact:
            return self.kernel.matrix(x, self.landmarks)
        return self.kernel.between(x, self.landmarks, self.dtype)

    def whitening(self) -> tuple[np.ndarray, np.ndarray]:
        """Find the map from basis values to features whose inner products approximate the kernel.

        Return the positions of the r basis functions that it uses, and an (r, r) upper triangle to
        multiply their values by. For landmarks this is a pivoted Cholesky factor's inverse.
        """
        if self.landmarks is None:
            return np.arange(len(self)), np.eye(len(self))
        gram = self.kernel.matrix(self.landmarks, self.landmarks)
        return pivoted_whitening(gram, EIGENVALUE_CUT[self.dtype])

    def error(self, projection: np.ndarray, x: np.ndarray) -> float:
        """Measure the relative error of the Gram matrix that this basis gives the first rows of x.

        ``projection`` is the (m, r) map from basis values to whitened features.
        """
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


@dataclass(frozen=True, eq=False)
class ProductFeatures:
    """Features for the L1 Laplacian kernel that depend on each column's quantiles, and on no row.

    That kernel has a kink at every coordinate of a landmark, so landmarks that are not the rows
    serve it badly. But it is a product over the columns, so its eigenfunctions are products of
    theirs:

        φ_m(x) = scales[m] · Π_j e_j,a(x_j), where a = factors[j, m]
        e_j,a(x_j) = Σ_g coef[j, a, g] · exp(−|x_j − nodes[j, g]| / lengthscales[j])
    """

    lengthscales: np.ndarray
    nodes: np.ndarray
    coef: np.ndarray
    factors: np.ndarray
    scales: np.ndarray

    @classmethod
    def fitted(cls, x: np.ndarray, lengthscales: np.ndarray, count: int, seed: int) -> Self:
        """Choose up to ``count`` products for the (n, d) rows x, by their eigenvalues."""
        rng = np.random.default_rng([seed, 27])
        nodes = _column_nodes(x)
        n_nodes = nodes.shape[1]
        coef = np.zeros((len(nodes), n_nodes, n_nodes))
        factors = np.zeros((0, 1), np.int64)
        variances = np.ones(1)
        for j, column in enumerate(nodes):
            gram = _laplacian_matrix(column, column, lengthscales[j])
            values, vectors = np.linalg.eigh(gram / n_nodes)
            is_used = values > _COLUMN_EIGENVALUE_CUT
            values = values[is_used]
            coef[j, : len(values)] = (vectors[:, is_used] / values).T / np.sqrt(n_nodes)
            kept, variances = _priority_sample(np.outer(variances, values).ravel(), count, rng)
            earlier, latest = np.divmod(kept, len(values))
            factors = np.vstack([factors[:, earlier], latest])
        return cls(np.array(lengthscales, np.float64), nodes, coef, factors, np.sqrt(variances))

    def __len__(self) -> int:
        return len(self.scales)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Compute the features of (n, d) rows, as (n, features)."""
        features = np.empty((len(x), len(self)))
        # Short tiles stay in the processor's cache from one column to the next.
        for rows in tiles(len(x), 8 * len(self)):
            products = np.repeat(self.scales[:, None], len(x[rows]), axis=1)
            for j, column in enumerate(x[rows].T):
                values = self.coef[j] @ _laplacian_matrix(
                    self.nodes[j], column, self.lengthscales[j]
                )
                products *= values[self.factors[j]]
            features[rows] = products.T
        return features


def _column_nodes(x: np.ndarray) -> np.ndarray:
    """Average runs of each column's sorted values, and add both ends. Return (d, nodes)."""
    ordered = np.sort(x, axis=0)
    n_runs = np.clip(len(x) // MIN_GROUP_ROWS, 1, _MAX_NODES)
    means = [run.mean(axis=0) for run in np.array_split(ordered, n_runs)]
    overhang = _OVERHANG * (ordered[-1] - ordered[0])
    nodes = np.column_stack([ordered[0] - overhang, *means, ordered[-1] + overhang])
    # Few rows give few means, so further nodes go between them.
    places = np.arange(n_runs + 2)
    finer = np.linspace(0, n_runs + 1, (n_runs + 1) * max(1, _MIN_NODES // n_runs) + 1)
    return np.array([np.interp(finer, places, column) for column in nodes])


def _laplacian_matrix(nodes: np.ndarray, values: np.ndarray, lengthscale: float) -> np.ndarray:
    """Compute one column's kernel between its nodes and some values, as (nodes, values)."""
    with np.errstate(under="ignore", over="ignore"):
        return np.exp(-np.abs(nodes[:, None] - values) / lengthscale)


def _priority_sample(
    variances: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Keep ``count`` of the variances by priority sampling, which keeps their sum unbiased.

    The large ones stay as they are, and a sample of the small ones is raised to stand for the rest.
    Return their positions and their new values.
    """
    if len(variances) <= count:
        return np.arange(len(variances)), variances
    priorities = variances / (1 - rng.random(len(variances)))
    order = np.argpartition(-priorities, count)
    kept = np.sort(order[:count])
    return kept, np.maximum(variances[kept], priorities[order[count]])
