"""The loss of logistic regression."""

import numpy as np
from scipy import special

from kmedist.solvers.losses.base import Loss


class Logistic(Loss, name="logistic"):
    """log(1 + exp(s))"""

    margin = 0.0
    is_lipschitz = True
    gives_log_odds = True

    def value(self, slacks: np.ndarray) -> np.ndarray:
        return np.logaddexp(0, slacks)

    def gradient(self, slacks: np.ndarray) -> np.ndarray:
        return special.expit(slacks)

    def hessian(self, slacks: np.ndarray) -> np.ndarray:
        return special.expit(slacks) * special.expit(-slacks)
