"""The losses that a support measure machine can minimise.

To add one, subclass ``Loss`` with a ``name``. It is then a value of ``loss=`` and ``--loss``.
"""

from typing import ClassVar

import numpy as np
from scipy import special

from kmedist.errors import check_choice

_REGISTRY: dict[str, "Loss"] = {}


class Loss:
    """A convex function of a term's slack, which is the margin less the term's signed score.

    In classification and ranking, the margin is the loss's own ``margin``. In regression, the slack
    is the residual, in units of the response's standard deviation. Solvers read the class
    attributes below, and never ask which class a loss is. Every method maps (terms,) slacks to
    (terms,) values.
    """

    name: ClassVar[str]
    is_for_regression: ClassVar[bool] = False
    margin: ClassVar[float] = 1.0
    # max(0, slack) has no Hessian. It has a solver of its own, and is all that libsvm can solve.
    is_hinge: ClassVar[bool] = False
    # A regression loss that is applied to each side of the target, less ε.
    uses_epsilon: ClassVar[bool] = False
    has_constant_hessian: ClassVar[bool] = False
    # Its gradient lies within ±1, so an explanation can bound the risk deviation.
    is_lipschitz: ClassVar[bool] = False
    # The best score is the log odds, so two classes need no calibration.
    gives_log_odds: ClassVar[bool] = False

    def __init_subclass__(cls, name: str) -> None:
        cls.name = name
        _REGISTRY[name] = cls()

    def value(self, slacks: np.ndarray) -> np.ndarray:
        """Compute the loss at each slack."""
        raise NotImplementedError

    def gradient(self, slacks: np.ndarray) -> np.ndarray:
        """Compute the first derivative at each slack."""
        raise NotImplementedError

    def hessian(self, slacks: np.ndarray) -> np.ndarray:
        """Compute the second derivative at each slack."""
        raise NotImplementedError


def margin_losses() -> list[str]:
    """List the names of the losses for classification and ranking."""
    return [name for name, loss in _REGISTRY.items() if not loss.is_for_regression]


def regression_losses() -> list[str]:
    """List the names of the losses for regression."""
    return [name for name, loss in _REGISTRY.items() if loss.is_for_regression]


def loss_named(name: str) -> Loss:
    """Look up a loss by name. Refuse an unknown name, listing the known ones."""
    check_choice("loss", name, list(_REGISTRY))
    return _REGISTRY[name]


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
