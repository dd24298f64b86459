import numpy as np
import pytest
from scipy.spatial.distance import pdist
from sklearn.kernel_approximation import RBFSampler
from sklearn.metrics.pairwise import rbf_kernel

import kmedist as km
from kmedist.kernels import Block
from tests.kernels.built_in import APPROXIMATE_MAPS
from tests.reference import assert_close


def gram_error(features, kernel, points, seed=0):
    mapped = features.fit(kernel, points, np.ones(len(points)), seed, "float32").embed(
        Block.from_points(points)
    )
    exact = kernel(points, points)
    return np.linalg.norm(mapped.astype(float) @ mapped.T - exact) / np.linalg.norm(exact)


def test_gamma_is_scikit_learns():
    x = np.random.default_rng(0).normal(size=(30, 4))
    assert_close(km.RBF.from_gamma(0.3)(x, x), rbf_kernel(x, gamma=0.3), "float64")


def test_automatic_lengthscale_is_spread_times_median_standardised_distance():
    x = np.random.default_rng(0).normal(size=(202, 3)) * [1, 100, 1e-3]
    expected = x.std(axis=0) * np.median(pdist(x / x.std(axis=0)))
    np.testing.assert_allclose(km.RBF().fit(x, np.ones(len(x))).lengthscale, expected)


def test_constant_data_gets_a_usable_lengthscale():
    assert km.RBF().fit(np.full((5, 2), 0.1), np.ones(5)).lengthscale == (1.0, 1.0)


@pytest.mark.parametrize("features", APPROXIMATE_MAPS, ids=repr)
def test_error_falls_as_features_grow(features):
    points = np.random.default_rng(0).normal(size=(600, 4))
    # Hadamard blocks are 128 frequencies wide, however few the columns.
    counts = (
        (128, 512, 2048) if getattr(features, "method", None) == "structured" else (32, 128, 512)
    )
    errors = [
        gram_error(features.with_params(n_components=n), km.RBF([1.0, 2.0, 1.5, 3.0]), points)
        for n in counts
    ]
    assert errors[2] < errors[1] / 1.5 < errors[0] / 2.25
    assert errors[2] < 0.06


@pytest.mark.parametrize("d", [2, 16])
def test_random_features_have_a_third_of_rbfsamplers_error(d):
    points, kernel = np.random.default_rng(0).normal(size=(300, d)), km.RBF(np.sqrt(2 * d))
    exact = kernel(points, points)
    theirs = [
        RBFSampler(gamma=1 / (4 * d), n_components=1024, random_state=s).fit_transform(points)
        for s in range(3)
    ]
    their_error = np.mean(
        [np.linalg.norm(each @ each.T - exact) for each in theirs]
    ) / np.linalg.norm(exact)
    assert gram_error(km.RandomFeatures(), kernel, points) < their_error / 3


@pytest.mark.parametrize(("n_components", "error"), [(16, 0.02), (500, 1e-5)])
def test_nystrom_explains_a_few_repeated_points_by_landmarks_around_them(n_components, error):
    points = np.repeat(np.random.default_rng(0).normal(size=(5, 2)), 40, axis=0)
    assert gram_error(km.Nystrom(n_components), km.RBF(1.0), points) < error


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: km.RBF(0), "positive"),
        (lambda: km.RBF([1, np.nan]), "positive"),
        (lambda: km.RBF("median"), "auto"),
        (lambda: km.RBF()([[0.0]], [[0.0]]), "still 'auto'"),
        (lambda: km.RandomFeatures(7), "even"),
        (lambda: km.RandomFeatures(method="halton"), "sobol"),
        (lambda: km.Nystrom(0), "at least 1"),
    ],
)
def test_bad_parameters(make, message):
    with pytest.raises(km.KmedistError, match=message):
        make()
