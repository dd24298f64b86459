"""Kernels that depend only on the inner product. They see the data unshifted and unscaled, so they use float64."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kmedist.errors import OptionError, check_integer
from kmedist.kernels.base import Kernel
from kmedist.kernels.blocks import Block
from kmedist.kernels.gaussians import polynomial_of_gaussians
from kmedist.loops import pairs


class DotProduct(Kernel):
    def of_product(self, products: np.ndarray) -> np.ndarray:
        raise NotImplementedError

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

    def of_product(self, products: np.ndarray) -> np.ndarray:
        return products

    @property
    def has_gaussian_formula(self) -> bool:
        return True

    def pair_sums_at_scales(
        self, left: Block, right: Block, stretches: Sequence[float], dtype: Any
    ) -> np.ndarray:
        return self.matrix(left.sums(), right.sums())[None]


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

    def _point_sums(
        self, left: Block, right: Block, stretches: Sequence[float], dtype: Any
    ) -> np.ndarray:
        sides = ((block.points, block.weights, block.offsets) for block in (left, right))
        return self.checked(
            pairs.polynomial_pair_sums(*sides, degree=self.degree, offset=self.offset)
        )

    @property
    def has_gaussian_formula(self) -> bool:
        return self.degree <= 3

    def _gaussian_matrix(self, left: Block, right: Block) -> np.ndarray:
        return polynomial_of_gaussians(left, right, self.degree, self.offset)
