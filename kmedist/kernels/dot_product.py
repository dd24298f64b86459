"""Kernels that depend only on the inner product. They see the data unshifted and unscaled."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from kmedist.errors import OptionError, check_integer
from kmedist.kernels.blocks import Block
from kmedist.kernels.gaussians import polynomial_of_gaussians
from kmedist.kernels.kernel import Kernel
from kmedist.loops import pairs


class DotProduct(Kernel):
    """The base of kernels that are a function of ⟨x, z⟩."""

    needs_float64 = True
    works_from_gram = True

    def of_product(self, products: np.ndarray) -> np.ndarray:
        """Evaluate the kernel at these inner products."""
        raise NotImplementedError

    def nanoseconds_per_pair(self, n_columns: int) -> float:
        # Vectors hold half as many numbers in float64.
        return 2 * pairs.nanoseconds_per_pair(n_columns)

    def __call__(self, x: np.ndarray, z: np.ndarray) -> np.ndarray:
        return self.of_product(np.asarray(x, np.float64) @ np.asarray(z, np.float64).T)

    def diagonal(self, x: np.ndarray) -> np.ndarray:
        return self.of_product(np.einsum("ij,ij->i", x, x, dtype=np.float64))


@dataclass(frozen=True)
class Linear(DotProduct, name="linear"):
    """k(x, z) = ⟨x, z⟩. A bag's embedding is its mean.

    Examples
    --------
    >>> Linear()([[1.0, 2.0]], [[3.0, 4.0]])
    array([[11.]])
    """

    embeds_as_mean = True

    def of_product(self, products: np.ndarray) -> np.ndarray:
        return products

    @property
    def has_gaussian_formula(self) -> bool:
        return True

    def lipschitz_units(self, n_columns: int) -> np.ndarray:
        return np.ones(n_columns)

    def pair_sums_at_scales(
        self, left: Block, right: Block, scales: Sequence[float], dtype: DTypeLike
    ) -> np.ndarray:
        return np.stack(
            [self.rescaled(scale).matrix(left.sums(), right.sums()) for scale in scales]
        )


@dataclass(frozen=True)
class Polynomial(DotProduct, name="polynomial"):
    """k(x, z) = (⟨x, z⟩ + offset)^degree. A bag's embedding holds its moments up to that degree.

    Examples
    --------
    >>> Polynomial(degree=2, offset=1.0)([[1.0, 2.0]], [[3.0, 4.0]])
    array([[144.]])
    """

    degree: int = 2
    offset: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.offset, numbers.Real) or not 0 <= float(self.offset) < np.inf:
            raise OptionError(
                f"offset must be zero or more, or the kernel is not valid; it is {self.offset!r}."
            )
        object.__setattr__(self, "degree", check_integer("degree", self.degree))
        object.__setattr__(self, "offset", float(self.offset))

    def of_product(self, products: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return (products + self.offset) ** self.degree

    def level2_gradient(
        self,
        coef: np.ndarray,
        products: np.ndarray,
        row_selves: np.ndarray,
        column_selves: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        on_columns = coef * self.degree * (products + self.offset) ** (self.degree - 1)
        return np.zeros(len(coef)), on_columns

    def _point_sums(
        self, left: Block, right: Block, scales: Sequence[float], dtype: DTypeLike
    ) -> np.ndarray:
        return np.concatenate([self.rescaled(scale)._loop_sums(left, right) for scale in scales])

    def _loop_sums(self, left: Block, right: Block) -> np.ndarray:
        sums = pairs.polynomial_pair_sums(
            left.arrays, right.arrays, degree=self.degree, offset=self.offset
        )
        return self.checked(sums)

    @property
    def has_gaussian_formula(self) -> bool:
        return self.degree <= 3

    def _gaussian_matrix(self, left: Block, right: Block) -> np.ndarray:
        return polynomial_of_gaussians(left, right, self.degree, self.offset)
