"""Each registered loss has the derivatives and the properties that it declares."""

import numpy as np
import pytest

import kmedist as km
from kmedist.solvers.losses import loss_named, margin_losses, regression_losses

LOSSES = [loss_named(name) for name in (*margin_losses(), *regression_losses())]
SLACKS = np.random.default_rng(0).normal(scale=3, size=200)


def derivative(function):
    return (function(SLACKS + 1e-6) - function(SLACKS - 1e-6)) / 2e-6


@pytest.mark.parametrize("loss", LOSSES, ids=lambda loss: loss.name)
def test_derivatives_and_properties(loss):
    gradients = derivative(loss.value)
    assert loss.is_lipschitz == (np.abs(gradients).max() <= 1 + 1e-6)
    assert loss.is_hinge == np.array_equal(loss.value(SLACKS), SLACKS.clip(0))
    if not loss.is_hinge:
        np.testing.assert_allclose(loss.gradient(SLACKS), gradients, atol=1e-6)
        np.testing.assert_allclose(loss.hessian(SLACKS), derivative(loss.gradient), atol=1e-6)
        assert loss.has_constant_hessian == (np.ptp(loss.hessian(SLACKS)) == 0)


def test_an_unknown_loss_is_refused():
    with pytest.raises(km.KmedistError, match="loss must be one of"):
        loss_named("absolute")
