"""The statistics by which a summary is compared with its data, each a weighted sum over rows."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from kmedist.data.rows import tiles
from kmedist.kernels import Block, Kernel
from kmedist.kernels.features import FeatureMap, Nystrom, RandomFeatures
from kmedist.kernels.gaussians import variances_of
from kmedist.squashing.selection import as_one_bag

_FEATURES = 2048
_MOST_PAIRED_COLUMNS = 1024
_LEVELS = np.array([0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99])


class GaugeSums(NamedTuple):
    """Weighted sums over rows, which are measured from the gauge's centre."""

    weight: np.ndarray
    values: np.ndarray
    squares: np.ndarray
    # Between the paired columns.
    products: np.ndarray
    # The weight at or below each threshold.
    below: np.ndarray
    # Zero, if the gauge has no feature map.
    features: np.ndarray

    def per_weight(self) -> "GaugeSums":
        """The means that these sums give."""
        return GaugeSums(*(part / self.weight for part in self))


@dataclass(frozen=True, eq=False)
class Gauge:
    """What is measured: moments, the cdf at ``thresholds``, and the embedding in ``features``.

    Every column's variance is measured, but covariances only among the ``paired`` columns, as they
    cost their square. Without ``features``, the MMD is to be computed exactly.
    """

    paired: np.ndarray
    center: np.ndarray
    thresholds: np.ndarray
    features: FeatureMap | None

    @classmethod
    def fitted(
        cls, kernel: Kernel, x: np.ndarray, weights: np.ndarray, seed: int, is_exact: bool
    ) -> Self:
        """A gauge for data of which x is a weighted sample."""
        features: FeatureMap | None = None
        if not is_exact:
            if kernel.has_spectrum:
                features = RandomFeatures(_FEATURES, method="orthogonal")
            else:
                features = Nystrom()
            features = features.fit(kernel, x, weights, seed + 1, "float32")
        return cls(
            paired=_paired_columns(x, seed),
            center=np.average(x, axis=0, weights=weights),
            thresholds=np.quantile(x, _LEVELS, axis=0, weights=weights, method="inverted_cdf"),
            features=features,
        )

    def sums(
        self, x: np.ndarray, weights: np.ndarray, covariances: np.ndarray | None = None
    ) -> GaugeSums:
        """The sums over the points x or, with ``covariances``, over Gaussians with those means."""
        weights = weights.astype(np.float64)
        values = np.zeros(x.shape[1])
        squares = np.zeros(x.shape[1])
        products = np.zeros((len(self.paired), len(self.paired)))
        below = np.zeros(self.thresholds.shape)
        embedded = np.zeros(())
        for rows in tiles(len(x), 8 * x.shape[1]):
            centred = x[rows] - self.center
            values += weights[rows] @ centred
            squares += weights[rows] @ centred**2
            if covariances is None:
                below += [weights[rows] @ (x[rows] <= threshold) for threshold in self.thresholds]
        for rows in tiles(len(x), len(self.paired)):
            centred = x[rows, self.paired] - self.center[self.paired]
            products += centred.T * weights[rows] @ centred
        if covariances is None:
            if self.features is not None:
                embedded = np.asarray(self.features.sums(as_one_bag(x, weights))[0], np.float64)
            return GaugeSums(weights.sum(), values, squares, products, below, embedded)

        gaussians = Block.from_points(x, covariances)
        variances = variances_of(gaussians)
        squares += weights @ variances
        if covariances.ndim == 3:
            products += np.tensordot(weights, covariances, 1)[np.ix_(self.paired, self.paired)]
        else:
            products += np.diag(weights @ variances[:, self.paired])
        # The two tiny numbers count a Gaussian of no width at a threshold as below it.
        deviations = np.sqrt(variances).clip(1e-300)
        for i, threshold in enumerate(self.thresholds):
            below[i] = weights @ special.ndtr((threshold - x + 1e-290) / deviations)
        if self.features is not None:
            embedded = weights @ self.features.sums(gaussians)
        return GaugeSums(weights.sum(), values, squares, products, below, embedded)

    def central_moments(self, means: GaugeSums) -> tuple[np.ndarray, np.ndarray]:
        """Every column's variance, and the paired ones' covariances, from sums ``per_weight``."""
        paired_means = means.values[self.paired]
        variances = means.squares - means.values**2
        return variances, means.products - np.outer(paired_means, paired_means)

    def covariance_error(self, means: GaugeSums, others: GaugeSums, spreads: np.ndarray) -> float:
        """The largest difference between two sets of covariances, in products of ``spreads``."""
        variances, covariances = self.central_moments(means)
        other_variances, other_covariances = self.central_moments(others)
        paired_spreads = spreads[self.paired]
        of_variances = (variances - other_variances) / spreads**2
        of_pairs = (covariances - other_covariances) / np.outer(paired_spreads, paired_spreads)
        return float(max(np.abs(of_variances).max(), np.abs(of_pairs).max()))


def _paired_columns(x: np.ndarray, seed: int) -> np.ndarray:
    """All the columns, or of a wide table a random choice, in which those that vary come first."""
    shuffled = np.random.default_rng([seed, 17]).permutation(x.shape[1])
    is_constant = np.ptp(x, axis=0)[shuffled] == 0
    return np.sort(shuffled[np.argsort(is_constant, kind="stable")[:_MOST_PAIRED_COLUMNS]])
