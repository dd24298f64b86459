"""The risk deviation: how far a bag's loss is from the mean loss of its points; and its bound."""

from typing import NamedTuple

import numpy as np

from kmedist.compute.execution import compute
from kmedist.data import Distributions
from kmedist.data.bag_statistics import bag_moments
from kmedist.embedding.space_fitting import asks_for_views
from kmedist.kernels.gaussians import variances_of
from kmedist.machines.routes import Machine
from kmedist.machines.stack.machine import StackMachine
from kmedist.solvers.losses import Loss


class BagLosses(NamedTuple):
    """A loss of Lipschitz constant 1, and the signs and margins of its (bags, terms) terms."""

    loss: Loss
    signs: np.ndarray
    margins: np.ndarray

    def take(self, rows: slice) -> "BagLosses":
        return BagLosses(self.loss, self.signs[rows], self.margins[rows])

    def at(self, bags: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """The loss of each score, were it that of the bag at the same place in ``bags``."""
        slacks = self.margins[bags] - self.signs[bags] * scores[:, None]
        return self.loss.value(slacks).sum(axis=1)


def is_linear(machine: Machine | StackMachine) -> bool:
    """Whether a bag's score is the weighted mean of those that its points would get alone."""
    return machine.level2 is None and not asks_for_views(machine.space.features)


def has_risk_bound(machine: Machine | StackMachine) -> bool:
    """Whether the score is linear in the points' weights, and of known steepness."""
    space = machine.space
    return is_linear(machine) and space.kernel.lipschitz_units(space.n_columns) is not None


def risk_bounds(machine: Machine, norms: np.ndarray, data: Distributions) -> np.ndarray:
    """Each bag's bound, 2 C ‖f‖ σ, given the norm ‖f‖ of the function that scores it.

    σ is the bag's spread, in units within which a function of norm 1 changes by at most C.
    """
    features = machine.space.features
    lipschitz_constant = 1.0 if features is None else features.lipschitz_constant
    if data.points.has("covariances"):
        variances = variances_of(data.as_block())
    else:
        variances = compute(bag_moments(data, full=False)[1])
    units = machine.space.kernel.lipschitz_units(data.n_columns)
    assert units is not None
    return 2 * lipschitz_constant * norms * np.sqrt((variances / units**2).sum(axis=1))
