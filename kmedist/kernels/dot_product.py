"""Kernels that depend only on the inner product. They see the data unshifted and unscaled."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from kmedist.kernels.base import Kernel
from kmedist.kernels.blocks import Block


@dataclass(frozen=True)
class Linear(Kernel, name="linear"):
    """k(x, z) = ⟨x, z⟩. A bag's embedding is its mean.

    Examples
    --------
    >>> Linear()([[1.0, 2.0]], [[3.0, 4.0]])
    array([[11.]])
    """

    def __call__(self, x: np.ndarray, z: np.ndarray) -> np.ndarray:
        return np.asarray(x, np.float64) @ np.asarray(z, np.float64).T

    def pair_sums(self, left: Block, right: Block, dtype: Any) -> np.ndarray:
        return left.sums() @ right.sums().T
