import numpy as np
import pytest
from sklearn.decomposition import PCA

from kmedist.kernels.features import projection
from kmedist.kernels.features.projection import Projection


def fitted(points, weights=None):
    weights = np.ones(len(points)) if weights is None else weights
    spreads = points.std(axis=0)
    return Projection.fit(points, weights, points.mean(axis=0), np.where(spreads, spreads, 1), 0)


@pytest.fixture(scope="module")
def points():
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(600, 3)) * [9, 5, 2]
    return (factors @ rng.normal(size=(3, 80)) + rng.normal(size=(600, 80))) * np.arange(1, 81)


def test_the_components_are_scikit_learns_on_standardised_columns(points):
    expected = PCA(3, whiten=True).fit_transform(points / points.std(axis=0))
    np.testing.assert_allclose(np.abs(fitted(points)(points, 3)), np.abs(expected), atol=5e-3)


def test_components_are_white_under_the_weights(points):
    weights = np.random.default_rng(1).uniform(0.1, 3, len(points))
    components = fitted(points, weights)(points)
    np.testing.assert_allclose(weights @ components / weights.sum(), 0, atol=1e-3)
    covariance = np.cov(components.T, aweights=weights, ddof=0)
    np.testing.assert_allclose(covariance, np.eye(64), atol=0.02)


def test_a_wild_value_moves_a_point_no_further_than_ten_deviations(points):
    model = fitted(points)
    far = np.tile(points[0], (2, 1))
    far[:, 0] = points[:, 0].mean() + np.array([10, 1e9]) * points[:, 0].std()
    np.testing.assert_allclose(*model(far), atol=1e-4)


def test_only_the_columns_that_vary_most_are_projected(points, monkeypatch):
    monkeypatch.setattr(projection, "_MAX_COLUMNS", 40)
    chosen = fitted(np.c_[points, np.full(len(points), 7.0)]).columns
    assert chosen.tolist() == sorted(np.argsort(-points.std(axis=0))[:40])


def test_directions_that_the_data_lacks_are_dropped(points):
    assert fitted(np.tile(points[:, :4], 10)).n_components == 4


@pytest.mark.parametrize(("n_rows", "n_columns"), [(600, 31), (7, 80)])
def test_narrow_or_scant_data_is_not_projected(points, n_rows, n_columns):
    assert fitted(points[:n_rows, :n_columns]) is None


def test_an_outlying_row_is_not_stored_as_a_component():
    points = np.random.default_rng(0).normal(size=(500, 200))
    points[7] *= 4
    assert np.abs(np.corrcoef(points[7], fitted(points).axes.T)[0, 1:]).max() < 0.5
