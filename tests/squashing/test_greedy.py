"""The fast solvers behind a coreset, against SciPy's and against single steps."""

import numpy as np
import pytest
from scipy import linalg, optimize

import kmedist as km
from kmedist.squashing import greedy
from kmedist.squashing.greedy import solve_non_negative


@pytest.mark.parametrize("share_negative", [0, 0.05, 0.4, 0.95])
@pytest.mark.parametrize("size", [5, 400])
def test_non_negative_least_squares_agree_with_scipy(size, share_negative):
    rng = np.random.default_rng(size)
    points = rng.normal(size=(size, 4))
    upper = linalg.cholesky(km.RBF(1.0)(points, points) + 1e-6 * np.eye(size))
    target = upper @ (rng.random(size) - share_negative)
    expected, _ = optimize.nnls(upper, target, maxiter=50 * size)
    np.testing.assert_allclose(solve_non_negative(upper, target), expected, atol=1e-6)


def test_runs_among_the_leaders_choose_about_as_well_as_single_steps(monkeypatch):
    points = np.random.default_rng(0).normal(size=(1200, 6))
    gram = km.RBF(2.0)(points, points)

    def mmd():
        chosen, weights = greedy.choose_greedily(gram.__getitem__, np.ones(1200), gram.mean(0), 200)
        assert (len(set(chosen)), weights.min() > 0) == (200, True)
        errors = np.bincount(chosen, weights, 1200) - 1 / 1200
        return np.sqrt(errors @ gram @ errors)

    by_single_steps = mmd()
    monkeypatch.setattr(greedy, "_CACHED_VALUES", 50 * 1200)
    assert mmd() < 1.1 * by_single_steps


def test_the_effective_size_follows_the_weights():
    rows = np.repeat([[0.0], [5.0]], [30, 10], axis=0)
    assert km.squash_rows(rows, 2).fidelity["effective_size"] == pytest.approx(1.6, rel=1e-3)
