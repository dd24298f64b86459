"""Kernels that fall off with the distance between two points, measured in lengthscales."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike
from scipy import special
from scipy.spatial.distance import cdist

from kmedist.errors import OptionError, check_positive
from kmedist.kernels.blocks import Block
from kmedist.kernels.distances import (
    in_lengthscales,
    reach_from,
    safe_origin,
    squared_distances,
    squared_mmd,
)
from kmedist.kernels.gaussians import rbf_of_gaussians
from kmedist.kernels.kernel import Kernel, LengthscaleGradient
from kmedist.kernels.lengthscale import column_spreads, embedding_resolution, median_distance
from kmedist.loops import pairs
from kmedist.loops.manhattan import minus_distances, weighted_distances

# For the L1 kernel, in lengthscales from the centre. Past the first, float32 blurs close points;
# past the second, it may overflow.
MAX_L1_FLOAT32_REACH = 1024
MAX_L1_FLOAT32_VALUE = 1e30
MAX_SHOWN_LENGTHSCALES = 6
# Past this many lengthscales from the centre, float32 is too coarse to tell close points apart.
MAX_FLOAT32_REACH = 64
# Relative steps in a squared distance, for derivatives by differences.
_CENTRAL_STEP = 1e-4
_FORWARD_STEP = 1e-5
# Embeddings within this squared distance, in lengthscales, are those of the same bag.
_SAME_BAG = 1e-6
# For each ν: the loop's profile, and the polynomial in √(2ν) r that multiplies the exponential.
_MATERN = {
    0.5: (pairs.MATERN_12, [1.0]),
    1.5: (pairs.MATERN_32, [1.0, 1.0]),
    2.5: (pairs.MATERN_52, [1 / 3, 1.0, 1.0]),
}


@dataclass(frozen=True, repr=False)
class Scaled(Kernel):
    """The base of kernels that are 1 on the diagonal, and fall off over a lengthscale.

    ``lengthscale`` is "auto", one number, or a tuple with one for each column.
    """

    has_lengthscale = True

    lengthscale: Any = "auto"

    def __post_init__(self) -> None:
        value = self.lengthscale
        if isinstance(value, str) and value == "auto":
            return
        if np.ndim(value) == 1 and len(value):
            value = tuple(check_positive("Each lengthscale", length) for length in value)
        else:
            value = check_positive(
                "lengthscale, unless it is 'auto' or one number per column,", value
            )
        object.__setattr__(self, "lengthscale", value)

    def __repr__(self) -> str:
        shown = {name: repr(value) for name, value in self.get_params().items()}
        if isinstance(self.lengthscale, tuple):
            lengths = [f"{length:.4g}" for length in self.lengthscale[:MAX_SHOWN_LENGTHSCALES]]
            if len(self.lengthscale) > MAX_SHOWN_LENGTHSCALES:
                lengths.append("...")
            shown["lengthscale"] = f"[{', '.join(lengths)}]"
        elif self.lengthscale != "auto":
            shown["lengthscale"] = f"{self.lengthscale:.6g}"
        arguments = ", ".join(f"{name}={value}" for name, value in shown.items())
        return f"{type(self).__name__}({arguments})"

    @property
    def has_automatic_lengthscale(self) -> bool:
        return self.lengthscale == "auto"

    def lengthscales(self, d: int) -> np.ndarray:
        """Give the lengthscale of each of d columns, as (d,)."""
        if self.lengthscale == "auto":
            raise OptionError(
                "The lengthscale is still 'auto'. Give a number, or use a result's .kernel."
            )
        if isinstance(self.lengthscale, tuple) and len(self.lengthscale) != d:
            raise OptionError(
                f"The kernel has {len(self.lengthscale)} lengthscales, "
                f"but the data has {d} columns. Give one number, or one for each column."
            )
        return np.full(d, self.lengthscale, dtype=np.float64)

    def fit(self, points: np.ndarray, weights: np.ndarray) -> Self:
        if self.lengthscale != "auto":
            self.lengthscales(points.shape[1])
            return self
        spreads = column_spreads(points, weights)
        standardised = in_lengthscales(points, safe_origin(points[0], points, spreads), spreads)
        return self.with_params(lengthscale=spreads * median_distance(standardised, weights))

    def fit_isotropic(self, points: np.ndarray, weights: np.ndarray) -> Self:
        if self.lengthscale != "auto":
            return self.fit(points, weights)
        resolution = embedding_resolution(np.einsum("ij,ij->i", points, points))
        return self.with_params(lengthscale=median_distance(points, weights, resolution))

    def column_units(self, x: np.ndarray) -> np.ndarray:
        return self.lengthscales(x.shape[1])

    def rescaled(self, factor: float) -> Self:
        return self.with_params(lengthscale=np.multiply(self.lengthscale, factor).tolist())

    def diagonal(self, x: np.ndarray) -> np.ndarray:
        return np.ones(len(x))


@dataclass(frozen=True, repr=False)
class Stationary(Scaled):
    """The base of kernels that are a function of the Euclidean distance, in lengthscales.

    A subclass defines that function, its *profile*, as ``of_squared_distance``. That gives it exact
    sums, Nyström features, level 2 and derivatives. With ``frequency_radii`` it has random features
    too. One with parameters of its own checks them before it calls ``super().__post_init__()``.
    """

    works_from_gram = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._loop_profile() is not None:
            return
        # Diagonals are taken to be 1, and never computed.
        peak = self.of_squared_distance(np.zeros(1))[0]
        if not abs(peak - 1) < 1e-12:
            raise OptionError(
                f"A stationary kernel is 1 at distance zero, but {type(self).__name__} is {peak}. "
                "Mend its of_squared_distance, or subclass kmedist.Kernel."
            )

    def of_squared_distance(self, squared: np.ndarray) -> np.ndarray:
        """Evaluate the kernel at squared distances that are measured in lengthscales."""
        raise NotImplementedError

    def _loop_profile(self) -> tuple[int, float] | None:
        """Give the compiled loop's code for this kernel and its factor on distances, or None."""
        return None

    @property
    def has_spectrum(self) -> bool:
        return type(self).frequency_radii is not Kernel.frequency_radii

    def require_spectrum(self) -> None:
        if not self.has_spectrum:
            raise OptionError(
                f"Random features need a kernel's spectrum, and {self} does not define "
                "frequency_radii. Use features='auto' or Nystrom()."
            )

    def nanoseconds_per_pair(self, n_columns: int) -> float:
        if self._loop_profile() is None:
            # NumPy makes several passes over each tile, and BLAS takes the distances.
            return 20 + n_columns / 10
        return pairs.nanoseconds_per_pair(n_columns)

    def __call__(self, x: np.ndarray, z: np.ndarray) -> np.ndarray:
        x = np.asarray(x, np.float64)
        z = np.asarray(z, np.float64)
        lengthscales = self.lengthscales(z.shape[1])
        origin = safe_origin(z.mean(axis=0), z, lengthscales)
        squared = squared_distances(
            in_lengthscales(x, origin, lengthscales), in_lengthscales(z, origin, lengthscales)
        )
        return self.of_squared_distance(squared)

    def columns_of(self, x: np.ndarray) -> Callable[[int], np.ndarray]:
        lengthscales = self.lengthscales(x.shape[1])
        origin = safe_origin(np.median(x, axis=0), x, lengthscales)
        scaled = in_lengthscales(x, origin, lengthscales)

        def column(j: int) -> np.ndarray:
            return self.of_squared_distance(cdist(scaled[j : j + 1], scaled, "sqeuclidean")[0])

        return column

    def between(self, x: np.ndarray, z: np.ndarray, dtype: str) -> np.ndarray:
        if self._loop_profile() is None:
            return self.matrix(x, z)
        return self.pair_sums(Block.from_points(x), Block.from_points(z), dtype)

    def _point_sums(
        self, left: Block, right: Block, scales: Sequence[float], dtype: DTypeLike
    ) -> np.ndarray:
        if self._loop_profile() is None:
            return super()._point_sums(left, right, scales, dtype)
        return self._pair_loop(right, scales, dtype).sums(left.arrays)

    def sums_against(
        self, points: np.ndarray, dtype: DTypeLike, *, round_alike: bool = False
    ) -> Callable[[Block], np.ndarray]:
        any_sums = super().sums_against(points, dtype)
        if self._loop_profile() is None:
            return any_sums
        loop = self._pair_loop(Block.from_points(points), (1.0,), dtype)
        plain_sums = loop.compiled_sums if round_alike else loop.sums

        def sums(block: Block) -> np.ndarray:
            is_plain = block.words is None and block.covariances is None
            return plain_sums(block.arrays)[0] if is_plain else any_sums(block)

        return sums

    def _pair_loop(self, right: Block, scales: Sequence[float], dtype: DTypeLike) -> pairs.PairLoop:
        """Lay out a block's points for the compiled loop, in float64 if they lie too far apart."""
        loop_profile = self._loop_profile()
        assert loop_profile is not None
        profile, factor = loop_profile
        column_factors = factor / self.lengthscales(right.points.shape[1])
        probed = right.points[:: len(right.points) // 64 + 1]
        center = np.median(probed.astype(np.float64), axis=0)
        reach = reach_from(center, right.points) * column_factors
        if reach.max() > MAX_FLOAT32_REACH * min(scales):
            dtype = np.float64
            center = safe_origin(center, right.points, 1 / column_factors)
        multiples = np.asarray(scales, np.float64)
        return pairs.PairLoop.of_profile(
            right.arrays, center, column_factors, profile, multiples, dtype
        )

    def gram_with_gradient(self, x: np.ndarray) -> tuple[np.ndarray, LengthscaleGradient]:
        squared = squared_distances(x, x)
        gram = self.of_squared_distance(squared)
        decay = self._decay(squared, gram)

        def by_lengthscales(by_gram: np.ndarray) -> np.ndarray:
            # Σ_ij weights_ij (x_ik − x_jk)² for each column k, with the square expanded.
            weights = by_gram * decay
            squares = (weights.sum(axis=0) + weights.sum(axis=1)) @ x**2
            return squares - 2 * ((weights @ x) * x).sum(axis=0)

        return gram, by_lengthscales

    def _decay(self, squared: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Compute −2 times the profile's derivative, given squared distances and its values."""
        fall = values - self.of_squared_distance(squared * (1 + _FORWARD_STEP))
        return fall / (_FORWARD_STEP / 2 * np.maximum(squared, 1e-12))

    def level2_gradient(
        self,
        coef: np.ndarray,
        products: np.ndarray,
        row_selves: np.ndarray,
        column_selves: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        squared = squared_mmd(products, row_selves, column_selves) / self.lengthscale**2
        squared = np.maximum(squared, _SAME_BAG)
        farther = self.of_squared_distance(squared * (1 + _CENTRAL_STEP))
        nearer = self.of_squared_distance(squared * (1 - _CENTRAL_STEP))
        twice_derivative = (farther - nearer) / (_CENTRAL_STEP * squared)
        # Where μ_i is ν_j the gradient is zero, or, at the Laplacian's peak, best taken as zero.
        twice_derivative = np.where(squared > _SAME_BAG, twice_derivative, 0)
        on_columns = -coef * twice_derivative / self.lengthscale**2
        return -on_columns.sum(axis=1), on_columns


@dataclass(frozen=True, repr=False)
class RBF(Stationary, name="rbf"):
    """The Gaussian kernel, k(x, z) = exp(−‖x − z‖² / 2ℓ²).

    Parameters
    ----------
    lengthscale : "auto", float or sequence of d floats
        ℓ, in the data's own units. "auto" is each column's standard deviation times the median
        distance between standardised points, so no scaler is needed. At level 2 it is the median
        MMD.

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

    def _loop_profile(self) -> tuple[int, float]:
        return pairs.GAUSSIAN, 1.0

    def _decay(self, squared: np.ndarray, values: np.ndarray) -> np.ndarray:
        return values

    def lipschitz_units(self, n_columns: int) -> np.ndarray:
        return self.lengthscales(n_columns)

    @property
    def has_gaussian_formula(self) -> bool:
        return True

    def _gaussian_matrix(self, left: Block, right: Block) -> np.ndarray:
        return rbf_of_gaussians(left, right, self.lengthscales(left.points.shape[1]))


class _MaternFamily(Stationary):
    """The formulas of the Matérn kernels, of which the Laplacian is the one with ν = 0.5."""

    @property
    def _nu(self) -> float:
        return 0.5

    def of_squared_distance(self, squared: np.ndarray) -> np.ndarray:
        r = np.sqrt(2 * self._nu * squared)
        if self._nu == 0.5:
            return np.exp(-r)
        _, polynomial = _MATERN[self._nu]
        return np.polyval(polynomial, r) * np.exp(-r)

    def _decay(self, squared: np.ndarray, values: np.ndarray) -> np.ndarray:
        if self._nu != 0.5:
            return super()._decay(squared, values)
        return np.divide(values, np.sqrt(squared), out=np.zeros_like(values), where=squared > 1e-12)

    def frequency_radii(self, quantiles: np.ndarray, d: int) -> np.ndarray:
        # The spectrum is a multivariate Student t with 2ν degrees of freedom,
        # so ‖ω‖²/d follows an F law.
        return np.sqrt(d * special.fdtri(d, 2 * self._nu, quantiles))

    def _loop_profile(self) -> tuple[int, float]:
        profile, _ = _MATERN[self._nu]
        return profile, (2 * self._nu) ** 0.5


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
    """With r = ‖x − z‖₂ / ℓ: (1 + √3r) exp(−√3r) for ν = 1.5, and (1 + √5r + 5r²/3) exp(−√5r) for
    ν = 2.5.

    ``lengthscale`` is as for ``RBF``. ν = 0.5 is the Laplacian kernel.

    Examples
    --------
    >>> Matern(1.0, nu=2.5)([[0.0]], [[1.0]]).round(3)
    array([[0.524]])
    """

    nu: float = field(default=1.5, kw_only=True)

    @property
    def _nu(self) -> float:
        return self.nu

    def __post_init__(self) -> None:
        if check_positive("nu", self.nu) not in _MATERN:
            raise OptionError(
                f"nu must be 0.5, 1.5 or 2.5, not {self.nu}. For a smoother kernel, use RBF."
            )
        object.__setattr__(self, "nu", float(self.nu))
        super().__post_init__()


@dataclass(frozen=True, repr=False)
class LaplacianL1(Scaled, name="laplacian_l1"):
    """k(x, z) = exp(−Σ_j |x_j − z_j| / ℓ_j), which suits tables whose columns act separately.

    ``lengthscale`` is as for ``RBF``. It has no random features, and no formula for Gaussians.

    Examples
    --------
    >>> LaplacianL1(7.0)([[0.0, 0.0]], [[3.0, 4.0]]).round(3)
    array([[0.368]])
    """

    is_l1_product = True

    def fit(self, points: np.ndarray, weights: np.ndarray) -> Self:
        fitted = super().fit(points, weights)
        if not self.has_automatic_lengthscale:
            return fitted
        # This norm is up to √d times the Euclidean one.
        return fitted.rescaled(points.shape[1] ** 0.5)

    def gram_with_gradient(self, x: np.ndarray) -> tuple[np.ndarray, LengthscaleGradient]:
        gram = self(x, x)
        return gram, lambda by_gram: weighted_distances(x, by_gram * gram)

    def __call__(self, x: np.ndarray, z: np.ndarray) -> np.ndarray:
        return self.between(np.asarray(x, np.float64), np.asarray(z, np.float64), "float64")

    def between(self, x: np.ndarray, z: np.ndarray, dtype: str) -> np.ndarray:
        lengthscales = self.lengthscales(z.shape[1])
        origin = safe_origin(np.median(z[:: len(z) // 64 + 1], axis=0), z, lengthscales)
        x = in_lengthscales(x, origin, lengthscales)
        z = in_lengthscales(z, origin, lengthscales)
        if (
            np.abs(z).max() > MAX_L1_FLOAT32_REACH
            or np.abs(x).max(initial=0) > MAX_L1_FLOAT32_VALUE
        ):
            dtype = "float64"
        values = minus_distances(x.astype(dtype, copy=False), z.astype(dtype, copy=False))
        return np.exp(values, out=values).astype(np.float64, copy=False)
