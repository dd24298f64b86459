"""The support vector machine's loss, and its square."""

import numpy as np

from kmedist.solvers.losses.base import Loss


class Hinge(Loss, name="hinge"):
    """max(0, s)"""

    is_hinge = True
    is_lipschitz = True

    def value(self, slacks: np.ndarray) -> np.ndarray:
        return np.maximum(slacks, 0)


class SquaredHinge(Loss, name="squared_hinge"):
    """max(0, s)²"""

    def value(self, slacks: np.ndarray) -> np.ndarray:
        return np.maximum(slacks, 0) ** 2

    def gradient(self, slacks: np.ndarray) -> np.ndarray:
        return 2 * np.maximum(slacks, 0)

    def hessian(self, slacks: np.ndarray) -> np.ndarray:
        return np.where(slacks > 0, 2.0, 0.0)
