"""The losses. Importing a module here registers those that it defines."""

from kmedist.solvers.losses import hinge, logistic, regression  # noqa: F401
from kmedist.solvers.losses.base import Loss, loss_named, margin_losses, regression_losses

__all__ = ["Loss", "loss_named", "margin_losses", "regression_losses"]
