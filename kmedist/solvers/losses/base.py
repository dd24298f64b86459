"""The base class of losses, and their names."""

from typing import ClassVar

import numpy as np

from kmedist.errors import check_choice

_REGISTRY: dict[str, "Loss"] = {}


class Loss:
    """A convex function of a term's slack, which is its margin less its signed score.

    In classification and ranking, the margin is the loss's own. In regression, the slack is the
    residual, in units of the response's standard deviation.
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
        raise NotImplementedError

    def gradient(self, slacks: np.ndarray) -> np.ndarray:
        """The first derivative at each slack."""
        raise NotImplementedError

    def hessian(self, slacks: np.ndarray) -> np.ndarray:
        """The second derivative at each slack."""
        raise NotImplementedError


def margin_losses() -> list[str]:
    """The names of the losses for classification and ranking."""
    return [name for name, loss in _REGISTRY.items() if not loss.is_for_regression]


def regression_losses() -> list[str]:
    """The names of the losses for regression."""
    return [name for name, loss in _REGISTRY.items() if loss.is_for_regression]


def loss_named(name: str) -> Loss:
    check_choice("loss", name, list(_REGISTRY))
    return _REGISTRY[name]
