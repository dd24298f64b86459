"""The views that are made of single columns, or of pairs of them."""

import numpy as np

from kmedist.kernels.views.base import View
from kmedist.kernels.views.scalings import NORMAL, NORMAL_REACH, STANDARD, ScaledBlock
from kmedist.loops.columns import histograms, outer_sums, quantile_integrals

# From this many columns on, each column's distribution is described coarsely.
_MANY_COLUMNS = 60
_MOST_COVARIANCE_COLUMNS = 40
# These keep the links from being infinitely steep at a bag of one point.
_VARIANCE_FLOOR = 0.01
_COVARIANCE_FLOOR = 0.05


class Quantiles(View, kind="quantiles", scalings=(NORMAL,)):
    """Each column's mean within bands of its quantiles, which are narrower in the tails.

    Unlike single quantiles, these change smoothly with the points' weights.
    """

    sees = "each column's own distribution"

    @property
    def _nodes(self) -> np.ndarray:
        count = 65 if self.n_columns < _MANY_COLUMNS else 17
        return np.linspace(-NORMAL_REACH, NORMAL_REACH, count)

    @property
    def _levels(self) -> np.ndarray:
        """The edges of the bands."""
        n_bands = 16 if self.n_columns < _MANY_COLUMNS else 3
        return (1 - np.cos(np.linspace(0, np.pi, n_bands + 1))) / 2

    @property
    def _band_scales(self) -> np.ndarray:
        return 1 / np.diff(self._levels) / (4 * self.width) ** 0.5

    @property
    def sum_width(self) -> int:
        return self.n_columns * len(self._nodes)

    @property
    def width(self) -> int:
        return self.n_columns * (len(self._levels) - 1)

    def sums(self, block: ScaledBlock) -> np.ndarray:
        masses = histograms(block.loop_arrays, NORMAL_REACH, len(self._nodes))
        return masses.reshape(len(masses), -1)

    def link(self, sums: np.ndarray) -> np.ndarray:
        masses = np.ascontiguousarray(sums).reshape(-1, len(self._nodes))
        integrals = quantile_integrals(masses, self._nodes, self._levels)
        return (np.diff(integrals) * self._band_scales).reshape(len(sums), -1)

    def pull_back(self, sums: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        nodes = self._nodes
        cumulative = np.cumsum(sums.reshape(-1, len(nodes)), axis=1)
        by_band = gradients.reshape(len(cumulative), -1) * self._band_scales
        by_integral = -np.diff(by_band, append=0)
        # The integral over all levels is the mean.
        result = by_integral[:, -1:] * nodes
        for i, level in enumerate(self._levels[1:-1]):
            quantiles = nodes[(cumulative[:, :-1] < level).sum(axis=1)]
            # Weight that is added below a quantile takes the place of weight at that quantile.
            result += by_integral[:, i, None] * np.minimum(nodes - quantiles[:, None], 0)
        return result.reshape(sums.shape)


class Moments(View, kind="moments", scalings=(STANDARD,)):
    """Each column's mean and standard deviation, which suit sparse and wide data."""

    sees = "each column's mean and spread"

    @property
    def sum_width(self) -> int:
        return 2 * self.n_columns

    def sums(self, block: ScaledBlock) -> np.ndarray:
        return np.hstack([block.reduce(block.points), block.reduce(np.square(block.points))])

    @staticmethod
    def _means_and_spreads(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        means, squares = np.split(sums, 2, axis=1)
        return means, np.sqrt(np.maximum(squares - means**2, 0) + _VARIANCE_FLOOR)

    def link(self, sums: np.ndarray) -> np.ndarray:
        return np.hstack(self._means_and_spreads(sums)) / self.width**0.5

    def pull_back(self, sums: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        means, spreads = self._means_and_spreads(sums)
        by_mean, by_spread = np.split(gradients / self.width**0.5, 2, axis=1)
        by_square = by_spread / (2 * spreads)
        return np.hstack([by_mean - 2 * means * by_square, by_square])


class Covariance(View, kind="covariance", scalings=(NORMAL,)):
    """The matrix logarithm of the covariance."""

    sees = "how the columns depend on one another"

    @property
    def suits_data(self) -> bool:
        return 2 <= self.n_columns <= _MOST_COVARIANCE_COLUMNS

    @property
    def sum_width(self) -> int:
        return self.n_columns + self.n_columns**2

    @property
    def width(self) -> int:
        return self.n_columns * (self.n_columns + 1) // 2

    @property
    def _triangle(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The upper triangle's rows and columns, and the scales that give it the whole's norm."""
        rows, columns = np.triu_indices(self.n_columns)
        return rows, columns, np.where(rows == columns, 1, 2**0.5) / (4 * self.n_columns) ** 0.5

    def sums(self, block: ScaledBlock) -> np.ndarray:
        products = outer_sums(block.loop_arrays)
        return np.hstack([block.reduce(block.points), products.reshape(len(products), -1)])

    def _spectra(self, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        d = self.n_columns
        means = sums[:, :d]
        covariances = sums[:, d:].reshape(-1, d, d) - means[:, :, None] * means[:, None, :]
        return np.linalg.eigh(covariances + _COVARIANCE_FLOOR * np.eye(d))

    def link(self, sums: np.ndarray) -> np.ndarray:
        values, vectors = self._spectra(sums)
        logarithms = (vectors * np.log(values)[:, None, :]) @ vectors.mT
        rows, columns, scales = self._triangle
        return logarithms[:, rows, columns] * scales

    def pull_back(self, sums: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        d = self.n_columns
        rows, columns, scales = self._triangle
        by_logarithm = np.zeros((len(sums), d, d))
        by_logarithm[:, rows, columns] = gradients * scales / 2
        by_logarithm = by_logarithm + by_logarithm.mT
        # In the eigenvectors' basis, a matrix function's derivative is by divided differences.
        values, vectors = self._spectra(sums)
        excess = values[:, :, None] / values[:, None, :] - 1
        ratios = np.divide(np.log1p(excess), excess, out=np.ones_like(excess), where=excess != 0)
        rotated = vectors.mT @ by_logarithm @ vectors * ratios / values[:, None, :]
        by_covariance = vectors @ rotated @ vectors.mT
        by_mean = -2 * np.einsum("nij,nj->ni", by_covariance, sums[:, :d])
        return np.hstack([by_mean, by_covariance.reshape(len(sums), -1)])
