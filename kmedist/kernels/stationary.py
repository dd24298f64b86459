"""Kernels that depend only on the distance between two points, measured in lengthscales."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from scipy import special
from scipy.spatial.distance import cdist

from kmedist.errors import OptionError, check_positive
from kmedist.kernels.blocks import Block
from kmedist.kernels.gaussians import rbf_of_gaussians
from kmedist.kernels.lengthscale import squared_distances
from kmedist.kernels.origin import in_lengthscales, reach_from, safe_origin
from kmedist.kernels.scaled import Scaled
from kmedist.loops import pairs

# Past this many lengthscales from the centre, float32 is too coarse to tell close points apart.
_FLOAT32_REACH = 64
# For each ν: the inner loop's profile, and the polynomial in √(2ν) r that multiplies the exponential.
_MATERN = {
    0.5: (pairs.MATERN_12, [1.0]),
    1.5: (pairs.MATERN_32, [1.0, 1.0]),
    2.5: (pairs.MATERN_52, [1 / 3, 1.0, 1.0]),
}


@dataclass(frozen=True, repr=False)
class Stationary(Scaled):
    def of_squared_distance(self, squared: np.ndarray) -> np.ndarray:
        """The kernel's value at squared distances that are measured in lengthscales."""
        raise NotImplementedError

    def frequency_radii(self, quantiles: np.ndarray, d: int) -> np.ndarray:
        """Quantiles of ‖ω‖ under the kernel's spectrum in d dimensions, at lengthscale 1."""
        raise NotImplementedError

    def _profile(self) -> tuple[int, float]:
        """The inner loop's name for this kernel, and the factor that it needs on distances."""
        raise NotImplementedError

    def __call__(self, x: np.ndarray, z: np.ndarray) -> np.ndarray:
        x, z = np.asarray(x, np.float64), np.asarray(z, np.float64)
        lengthscales = self.lengthscales(z.shape[1])
        origin = safe_origin(z.mean(axis=0), z, lengthscales)
        squared = squared_distances(
            in_lengthscales(x, origin, lengthscales), in_lengthscales(z, origin, lengthscales)
        )
        return self.of_squared_distance(squared)

    def columns_of(self, x: np.ndarray) -> Callable[[int], np.ndarray]:
        lengthscales = self.lengthscales(x.shape[1])
        scaled = in_lengthscales(
            x, safe_origin(np.median(x, axis=0), x, lengthscales), lengthscales
        )
        return lambda j: self.of_squared_distance(
            cdist(scaled[j : j + 1], scaled, "sqeuclidean")[0]
        )

    def between(self, x: np.ndarray, z: np.ndarray, dtype: str) -> np.ndarray:
        return self.pair_sums(Block.of_points(x), Block.of_points(z), dtype)

    def _point_sums(
        self, left: Block, right: Block, stretches: Sequence[float], dtype: Any
    ) -> np.ndarray:
        profile, factor = self._profile()
        scale = factor / self.lengthscales(right.points.shape[1])
        center = np.median(right.points[:: len(right.points) // 64 + 1].astype(np.float64), axis=0)
        reach = reach_from(center, right.points) * scale
        if reach.max() > _FLOAT32_REACH * min(stretches):
            dtype = np.float64
            center = safe_origin(center, right.points, 1 / scale)
        x, z = ((block.points, block.weights, block.offsets) for block in (left, right))
        return pairs.pair_sums(
            x, z, center, scale, profile, np.asarray(stretches, np.float64), dtype
        )


@dataclass(frozen=True, repr=False)
class RBF(Stationary, name="rbf"):
    """The Gaussian kernel, k(x, z) = exp(−‖x − z‖² / 2ℓ²).

    Parameters
    ----------
    lengthscale : "auto", float or sequence of d floats
        ℓ, in the data's own units. "auto" is each column's standard deviation times the median
        distance between standardised points, so no scaler is needed. At level 2 it is the median MMD.

    Examples
    --------
    >>> RBF(2.0)([[0.0]], [[0.0], [2.0]]).round(3)
    array([[1.   , 0.607]])
    """

    @classmethod
    def from_gamma(cls, gamma: float) -> Self:
        """The kernel exp(−γ‖x − z‖²), with scikit-learn's γ."""
        return cls((2 * check_positive("gamma", gamma)) ** -0.5)

    def of_squared_distance(self, squared: np.ndarray) -> np.ndarray:
        return np.exp(-0.5 * squared)

    def frequency_radii(self, quantiles: np.ndarray, d: int) -> np.ndarray:
        return np.sqrt(2 * special.gammaincinv(d / 2, quantiles))

    def _profile(self) -> tuple[int, float]:
        return pairs.GAUSSIAN, 1.0

    @property
    def has_gaussian_formula(self) -> bool:
        return True

    def _gaussian_matrix(self, left: Block, right: Block) -> np.ndarray:
        return rbf_of_gaussians(left, right, self.lengthscales(left.points.shape[1]))


class _MaternFamily(Stationary):
    @property
    def _nu(self) -> float:
        return getattr(self, "nu", 0.5)

    def of_squared_distance(self, squared: np.ndarray) -> np.ndarray:
        r = np.sqrt(2 * self._nu * squared)
        return np.exp(-r) if self._nu == 0.5 else np.polyval(_MATERN[self._nu][1], r) * np.exp(-r)

    def frequency_radii(self, quantiles: np.ndarray, d: int) -> np.ndarray:
        # The spectrum is a multivariate Student t with 2ν degrees of freedom, so ‖ω‖²/d follows an F law.
        return np.sqrt(d * special.fdtri(d, 2 * self._nu, quantiles))

    def _profile(self) -> tuple[int, float]:
        return _MATERN[self._nu][0], (2 * self._nu) ** 0.5


@dataclass(frozen=True, repr=False)
class Laplacian(_MaternFamily, name="laplacian"):
    """k(x, z) = exp(−‖x − z‖₂ / ℓ). scikit-learn's kernel of this name is ``LaplacianL1``.

    ``lengthscale`` is as for ``RBF``.

    Examples
    --------
    >>> Laplacian(5.0)([[0.0, 0.0]], [[3.0, 4.0]]).round(3)
    array([[0.368]])
    """


@dataclass(frozen=True, repr=False)
class Matern(_MaternFamily, name="matern"):
    """With r = ‖x − z‖₂ / ℓ: (1 + √3r) exp(−√3r) for ν = 1.5, and (1 + √5r + 5r²/3) exp(−√5r) for ν = 2.5.

    ``lengthscale`` is as for ``RBF``. ν = 0.5 is the Laplacian kernel.

    Examples
    --------
    >>> Matern(1.0, nu=2.5)([[0.0]], [[1.0]]).round(3)
    array([[0.524]])
    """

    nu: float = field(default=1.5, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if check_positive("nu", self.nu) not in _MATERN:
            raise OptionError(
                f"nu must be 0.5, 1.5 or 2.5, not {self.nu}. For a smoother kernel, use RBF."
            )
        object.__setattr__(self, "nu", float(self.nu))
