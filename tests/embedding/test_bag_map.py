import numpy as np
import pytest
from scipy.spatial.distance import pdist
from sklearn.decomposition import KernelPCA

import kmedist as km
from kmedist.embedding import bag_map
from tests.reference import random_bags


def test_coordinates_are_those_of_kernel_pca_and_go_by_id():
    bags = km.Bags.from_arrays(list(random_bags(0, 15)), ids=list("abcdefghijklmno"))
    matrix = km.gram(bags, dtype="float64")
    expected = KernelPCA(3, kernel="precomputed").fit_transform(np.asarray(matrix.values))
    places = km.bag_map(matrix, n_components=3)
    assert (list(places), list(places.index)) == (["axis_1", "axis_2", "axis_3"], list(bags.ids))
    np.testing.assert_allclose(np.abs(places), np.abs(expected), atol=1e-8)
    np.testing.assert_allclose(km.bag_map(bags), places.iloc[:, :2], atol=1e-3)


@pytest.mark.parametrize("job", [km.gram, km.embed])
def test_bags_beyond_the_sample_are_projected(job, monkeypatch):
    monkeypatch.setattr(bag_map, "MAX_MAPPED_BAGS", 10)
    x = np.random.default_rng(0).normal(size=(40, 2))
    places = km.bag_map(job(x, kernel="linear", dtype="float64"), n_components=3)
    np.testing.assert_allclose(pdist(places), pdist(x), atol=1e-6)


def test_axes_that_the_bags_cannot_fill_are_zero():
    places = km.bag_map(random_bags(0, 2), n_components=4).to_numpy()
    assert places[0, 0] == pytest.approx(-places[1, 0]) != 0
    np.testing.assert_allclose(places[:, 1:], 0, atol=1e-6)
