"""Losses of a regression's residuals."""

import numpy as np

from kmedist.solvers.losses.base import Loss
from kmedist.solvers.losses.hinge import Hinge


class Ridge(Loss, name="ridge"):
    """r²"""

    is_for_regression = True
    has_constant_hessian = True

    def value(self, slacks: np.ndarray) -> np.ndarray:
        return slacks**2

    def gradient(self, slacks: np.ndarray) -> np.ndarray:
        return 2 * slacks

    def hessian(self, slacks: np.ndarray) -> np.ndarray:
        return np.full(len(slacks), 2.0)


class EpsilonInsensitive(Hinge, name="epsilon_insensitive"):
    """max(0, |r| − ε), which is a hinge on each side of the target."""

    is_for_regression = True
    uses_epsilon = True
