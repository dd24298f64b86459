"""Kernels with a lengthscale, and the one among them that does not measure Euclidean distance."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from kmedist.errors import OptionError, check_positive
from kmedist.kernels.base import Kernel, LengthscaleGradient
from kmedist.kernels.lengthscale import column_spreads, embedding_resolution, median_distance
from kmedist.kernels.origin import in_lengthscales, safe_origin
from kmedist.loops.manhattan import minus_distances, weighted_distances

# In lengthscales from the centre. Past the first, float32 blurs close points; past the second,
# it may overflow.
_FLOAT32_REACH = 1024
_FLOAT32_LARGEST = 1e30
_MOST_SHOWN = 6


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
            lengths = [f"{length:.4g}" for length in self.lengthscale[:_MOST_SHOWN]]
            if len(self.lengthscale) > _MOST_SHOWN:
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
        """One lengthscale for each of d columns."""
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
        if np.abs(z).max() > _FLOAT32_REACH or np.abs(x).max(initial=0) > _FLOAT32_LARGEST:
            dtype = "float64"
        values = minus_distances(x.astype(dtype, copy=False), z.astype(dtype, copy=False))
        return np.exp(values, out=values).astype(np.float64, copy=False)
