"""The witness's formulas, against plain ones."""

from functools import partial
from types import SimpleNamespace

import dask.array as da
import numpy as np
import pytest
from scipy import optimize, special

import kmedist as km
from kmedist.kernels import Block
from kmedist.kernels.features.projection import Projection
from kmedist.learn.stack import witness
from kmedist.learn.stack.witness import Witnesses
from kmedist.learn.stack.witness_solving import fit_witnesses, minimize_together, witness_losses

D = 5
IDENTITY = Projection(np.arange(D), np.zeros(D), np.ones(D), np.eye(D), np.zeros(D))


@pytest.fixture(scope="module")
def block():
    rng = np.random.default_rng(0)
    offsets = np.r_[0, np.cumsum(rng.integers(1, 40, 30))]
    points = rng.normal(size=(offsets[-1], D)).astype(np.float32)
    points[offsets[:-1:2], 0] += 4
    weights = rng.uniform(0.2, 2, len(points))
    weights /= np.repeat(np.add.reduceat(weights, offsets[:-1]), np.diff(offsets))
    return Block(points, weights, offsets)


def plain_scores(block, parameters):
    logs = block.points @ parameters[:-1] + np.log(block.weights) + parameters[-1]
    return np.array([special.logsumexp(bag) for bag in np.split(logs, block.offsets[1:-1])])


def plain_loss(block, chances, weights, parameters):
    scores = plain_scores(block, parameters)
    losses = -chances * special.log_expit(scores) - (1 - chances) * special.log_expit(-scores)
    return np.average(losses, weights=weights) + 0.01 * np.square(parameters[:-1]).sum()


def test_losses_and_gradients_are_the_plain_ones(block):
    rng = np.random.default_rng(1)
    chances = rng.random((3, 30))
    shares = rng.dirichlet(np.ones(30), 3)
    parameters = rng.normal(size=(2, D + 1))
    active = np.array([2, 0])
    losses, gradients = witness_losses([(slice(30), block)], chances, shares, parameters, active)
    for i, own in enumerate(active):
        loss = partial(plain_loss, block, chances[own], shares[own])
        assert losses[i] == pytest.approx(loss(parameters[i]), rel=1e-5)
        expected = optimize.approx_fprime(parameters[i], loss)
        np.testing.assert_allclose(gradients[i], expected, atol=1e-4)


def test_each_fit_reaches_scipys_minimum_on_its_own_bags(block):
    chances = (np.arange(30) % 2 == 0)[:, None].astype(float)
    weights = np.c_[np.arange(30) < 20, np.arange(30) >= 8].astype(float)
    for own, [found] in zip(weights.T, fit_witnesses(block, chances, weights), strict=True):
        loss = partial(plain_loss, block, chances[:, 0], own)
        assert loss(found) < optimize.minimize(loss, np.zeros(D + 1)).fun + 1e-3


def test_problems_of_unlike_scales_are_minimised_side_by_side():
    curvatures = np.array([[1, 2, 3], [100, 1, 30], [0.1, 0.1, 0.3]])

    def losses(x, active):
        return (curvatures[active] * (x - 1) ** 2).sum(axis=1), 2 * curvatures[active] * (x - 1)

    np.testing.assert_allclose(minimize_together(losses, np.zeros((3, 3))), 1, atol=0.02)


@pytest.mark.parametrize("chunk_rows", [7, 10_000])
def test_scores_do_not_depend_on_where_bags_are_cut(block, chunk_rows, monkeypatch):
    monkeypatch.setattr(witness, "block_if_few", lambda bags: None)
    # Scores of some hundreds would overflow a plain sum.
    directions = np.random.default_rng(2).normal(size=(3, D + 1)) * [[0.1], [1], [100]]
    samples = da.from_array(block.points, (chunk_rows, D))
    bags = km.Bags(samples, block.offsets, weights=block.weights)
    expected = np.transpose([plain_scores(block, each) for each in directions])
    scores = Witnesses.from_directions(IDENTITY, directions)(bags)
    np.testing.assert_allclose(scores, expected, rtol=1e-4, atol=1e-4)


def test_thinning_keeps_far_points_and_the_bags_sum():
    points = np.random.default_rng(3).normal(size=(20_000, D))
    points[[5_000, 15_000], 0] = 9.5
    whole = Block(points, np.full(len(points), 1 / len(points)), np.array([0, len(points)]))
    piece = SimpleNamespace(block=lambda chunk: whole)
    thinned = witness._thinned_components(IDENTITY, None, piece, np.array([0.06]), [0])
    assert len(thinned.points) < 1400
    assert (thinned.points[:, 0] == 9.5).sum() == 2
    along = np.r_[1.0, np.zeros(D)]
    assert plain_scores(thinned, along) == pytest.approx(plain_scores(whole, along), abs=0.1)


def test_only_the_larger_bags_are_thinned(monkeypatch):
    monkeypatch.setattr(witness, "_MAX_SAMPLE_POINTS", 100)
    assert witness._size_limit(np.array([500, 10, 20, 60])) == 35
    assert witness._size_limit(np.array([40, 10, 20])) == np.inf
