import numpy as np
import pytest
from sklearn.cluster import KMeans

from kmedist.kernels.k_means import k_means


@pytest.mark.parametrize(("count", "start"), [(12, "k-means++"), (401, "random")])
def test_centres_are_scikit_learns(count, start):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(3000, 3))
    weights = rng.random(3000)
    theirs = KMeans(count, init=start, n_init=1, max_iter=3, random_state=5).fit(
        points, sample_weight=weights
    )
    ours = k_means(points, weights, count, np.ones(3), 5, 3)
    np.testing.assert_allclose(ours, np.unique(theirs.cluster_centers_, axis=0), atol=1e-9)


@pytest.mark.parametrize("count", [8, 401])
def test_repeated_points_are_their_own_centres_without_a_warning(count):
    distinct = np.random.default_rng(0).normal(size=(5, 2))
    centres = k_means(np.repeat(distinct, 100, axis=0), np.ones(500), count, np.ones(2), 0, 10)
    np.testing.assert_allclose(centres, np.unique(distinct, axis=0))
