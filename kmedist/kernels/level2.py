"""From inner products of embeddings to a Gram matrix's values: diagonal, normalising, level 2."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from kmedist.errors import OptionError, warn
from kmedist.hashing import fingerprint
from kmedist.kernels.distances import squared_mmd
from kmedist.kernels.dot_product import DotProduct, Linear
from kmedist.kernels.kernel import Kernel, as_kernel
from kmedist.kernels.lengthscale import embedding_resolution, weighted_median_distance
from kmedist.kernels.stationary import Stationary

_FLAGS = ("normalize", "unbiased", "trace")
# Rounding moves a level-2 kernel's values by about the inverse of its resolution.
MIN_RESOLUTION = 20
_SHARP_RESOLUTION = 100


def as_level2(level2: object) -> Kernel | None:
    """Turn an argument into a kernel between embeddings. None stands for the linear kernel."""
    kernel = None if level2 is None else as_kernel(level2)
    if isinstance(kernel, Stationary) and isinstance(kernel.lengthscale, tuple):
        raise OptionError("At level 2 the lengthscale is one number, in units of MMD, or 'auto'.")
    return None if isinstance(kernel, Linear) else kernel


@dataclass(frozen=True)
class Finish:
    """What is done to the inner products of embeddings to give a Gram matrix's values.

    ``unbiased`` and ``trace`` change the self-kernels (*selves*: each bag's product with itself).
    ``normalize`` and then ``level2`` change every value.
    """

    level2: Kernel | None = None
    normalize: bool = False
    unbiased: bool = False
    trace: bool = False

    def __post_init__(self) -> None:
        if self.level2 is not None and not self.level2.works_from_gram:
            raise OptionError(
                f"{self.level2} cannot be computed from a Gram matrix. "
                "At level 2 use a built-in kernel, or fit on embeddings (features='nystrom')."
            )

    def __str__(self) -> str:
        """List the options that are set, each after a comma, to go in a longer description."""
        options = [f"level2={self.level2}"] if self.level2 else []
        options += [flag for flag in _FLAGS if getattr(self, flag)]
        return "".join(f", {option}" for option in options)

    @property
    def identity(self) -> str:
        return fingerprint(self.to_json())

    @property
    def needs_fitting(self) -> bool:
        return self.level2 is not None and self.level2.has_automatic_lengthscale

    def fitted(self, products: np.ndarray, selves: np.ndarray, weights: np.ndarray) -> "Finish":
        """Make a copy whose level-2 lengthscale is the median MMD within a sample of bags.

        ``products`` holds the (m, m) inner products of the bags' embeddings, ``selves`` their (m,)
        squared norms, and ``weights`` the (m,) bag weights.
        """
        assert self.level2 is not None
        products, selves, _ = self._normalized(products, selves, selves)
        squared = squared_mmd(products, selves, selves)
        # Rounding leaves a trace of distance between bags that are the same.
        resolution = embedding_resolution(selves)
        cancelled = np.sqrt(4 * np.finfo(products.dtype).eps * np.abs(selves).max())
        if squared.max() > cancelled**2:
            resolution = max(resolution, cancelled)
        lengthscale = weighted_median_distance(squared, weights, resolution)
        return replace(self, level2=self.level2.with_params(lengthscale=lengthscale))

    def check_rounding(self, selves: np.ndarray, dtype: str | np.dtype) -> None:
        """Refuse a level 2 that would be mostly rounding error, and warn of a slight blur."""
        if self._resolution(selves, dtype) < MIN_RESOLUTION:
            raise OptionError(
                "The bags differ so little, if at all, that the level-2 kernel would be mostly "
                f"rounding error. {_rounding_remedy(dtype)}."
            )
        self.warn_of_rounding(selves, dtype)

    def warn_of_rounding(self, selves: np.ndarray, dtype: str | np.dtype) -> None:
        """Warn if MMD², which is a difference of inner products, is blurred by their rounding."""
        if self._resolution(selves, dtype) < _SHARP_RESOLUTION:
            warn(
                "rounding",
                "The bags differ so little that rounding blurs the level-2 kernel. "
                f"{_rounding_remedy(dtype)}.",
            )

    def _resolution(self, selves: np.ndarray, dtype: str | np.dtype) -> float:
        """Measure the squared level-2 lengthscale in units of the inner products' rounding."""
        if not isinstance(self.level2, Stationary):
            return np.inf
        size = 1.0 if self.normalize else float(np.median(np.abs(selves)))
        noise = float(np.finfo(dtype).eps) * size
        return self.level2.lengthscale**2 / noise if noise else np.inf

    def _normalized(
        self, products: np.ndarray, rows: np.ndarray, columns: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Divide the products by both sides' norms if asked to. Return them and both selves."""
        if not self.normalize:
            return products, rows, columns
        return (
            products / np.sqrt(rows)[:, None] / np.sqrt(columns),
            np.ones_like(rows),
            np.ones_like(columns),
        )

    def values(
        self, products: np.ndarray, row_selves: np.ndarray, column_selves: np.ndarray
    ) -> np.ndarray:
        """Compute a Gram matrix's (n, m) values, from inner products and both sides' selves."""
        products, row_selves, column_selves = self._normalized(products, row_selves, column_selves)
        if isinstance(self.level2, Stationary):
            squared = squared_mmd(products, row_selves, column_selves)
            squared /= self.level2.lengthscale**2
            return self.level2.of_squared_distance(np.maximum(squared, 0, out=squared))
        if isinstance(self.level2, DotProduct):
            return self.level2.checked(self.level2.of_product(products.astype(np.float64)))
        return products

    def self_values(self, selves: np.ndarray) -> np.ndarray:
        """Compute the Gram matrix's value for each bag with itself."""
        if self.normalize or isinstance(self.level2, Stationary):
            selves = np.ones_like(selves)
        if isinstance(self.level2, DotProduct):
            return self.level2.of_product(selves)
        return selves

    def to_json(self) -> dict[str, Any]:
        level2 = None if self.level2 is None else self.level2.to_json()
        return {"level2": level2, **{flag: getattr(self, flag) for flag in _FLAGS}}

    @classmethod
    def from_json(cls, description: dict[str, Any]) -> Self:
        level2 = Kernel.from_json(description["level2"]) if description["level2"] else None
        return cls(level2, **{flag: description[flag] for flag in _FLAGS})


def _rounding_remedy(dtype: str | np.dtype) -> str:
    return "Use dtype='float64' (--dtype)" if np.dtype(dtype) == np.float32 else "Centre the data"
