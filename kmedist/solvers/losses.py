"""Losses, as functions of a term's slack: its margin less its signed score."""

import numpy as np
from scipy import special


def value(loss: str, slacks: np.ndarray) -> np.ndarray:
    if loss == "logistic":
        return np.logaddexp(0, slacks)
    clipped = slacks if loss == "squared" else np.maximum(slacks, 0)
    return clipped if loss == "hinge" else clipped**2


def slope(loss: str, slacks: np.ndarray) -> np.ndarray:
    """The first derivative of a smooth loss."""
    if loss == "logistic":
        return special.expit(slacks)
    return 2 * (slacks if loss == "squared" else np.maximum(slacks, 0))


def bend(loss: str, slacks: np.ndarray) -> np.ndarray:
    """The second derivative of a smooth loss."""
    if loss == "logistic":
        return special.expit(slacks) * special.expit(-slacks)
    return np.full(len(slacks), 2.0) if loss == "squared" else 2.0 * (slacks > 0)
