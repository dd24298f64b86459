"""Weights that are the same for every bag, and take no memory. They are read-only."""

import numpy as np


def constant(value: float, count: int) -> np.ndarray:
    return np.broadcast_to(np.float64(value), count)


def is_constant(values: np.ndarray) -> bool:
    """Whether an array was made by ``constant``."""
    return values.strides == (0,) and len(values) > 0


def scaled(values: np.ndarray, factors: float | np.ndarray) -> np.ndarray:
    """The product, which takes no memory either if neither side does."""
    if isinstance(factors, np.ndarray) and is_constant(factors):
        factors = factors[0]
    if is_constant(values) and np.ndim(factors) == 0:
        return constant(values[0] * factors, len(values))
    return values * factors
