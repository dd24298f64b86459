import dask.array as da
import numpy as np
import pytest

import kmedist as km
from tests.kernels.built_in import KERNELS, name_of
from tests.reference import unpack


def slow_unbiased(kernel, bags):
    values = []
    for points, weights in unpack(bags):
        pairs = np.outer(weights, weights)
        np.fill_diagonal(pairs, 0)
        values.append((pairs * kernel(points, points)).sum() / pairs.sum())
    return np.array(values)


def dominated_bags(chunk=None):
    """Bags with one heavy point each, out of source order. The largest spans chunks and tiles."""
    rng = np.random.default_rng(0)
    sizes = np.array([2, 30, 300, 7, 20, 9])
    offsets = np.r_[0, np.cumsum(sizes)]
    weights = 0.5 + rng.random(offsets[-1])
    weights[offsets[:-1] + sizes // 2] = [1e6, 1e4, 1e12, 1, 1e100, 30]
    points = 1 + rng.normal(size=(offsets[-1], 3))
    if chunk:
        points = da.from_array(points, (chunk, 3))
    return km.Bags(points, offsets, weights=weights)[[4, 2, 0, 5, 1, 3, 2]]


@pytest.mark.parametrize("kernel", KERNELS, ids=name_of)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float64", 1e-10)])
def test_one_heavy_point_does_not_cancel(kernel, dtype, tolerance):
    bags = dominated_bags()
    matrix = km.gram(bags, kernel=kernel, unbiased=True, dtype=dtype)
    np.testing.assert_allclose(
        np.diag(matrix.values.compute()), slow_unbiased(kernel, bags), rtol=tolerance
    )


@pytest.mark.parametrize("kernel", [km.RBF(1.3), km.Linear()], ids=name_of)
def test_a_heavy_point_in_a_bag_that_spans_chunks(kernel, small_panels):
    bags = dominated_bags(chunk=70)
    matrix = km.gram(bags, kernel=kernel, unbiased=True)
    np.testing.assert_allclose(matrix.self_kernels, slow_unbiased(kernel, bags), rtol=2e-5)


@pytest.mark.parametrize("chunk", [None, 70])
def test_a_heavy_point_under_random_features(chunk):
    bags = dominated_bags(chunk)
    matrix = km.gram(bags, kernel=km.RBF(2.0), features=km.RandomFeatures(128), unbiased=True)

    def approximate(points, _):
        features = km.embed(points, like=matrix, dtype="float64").values.compute()
        return features @ features.T

    np.testing.assert_allclose(matrix.self_kernels, slow_unbiased(approximate, bags), rtol=2e-5)


@pytest.mark.parametrize("kernel", KERNELS, ids=name_of)
def test_mmd_with_a_heavy_point(kernel):
    bags = dominated_bags()
    selves = slow_unbiased(kernel, bags)
    expected = (
        selves[:3, None]
        + selves[3:]
        - 2 * km.gram(bags[:3], bags[3:], kernel=kernel).values.compute()
    )
    squared = km.mmd(bags[:3], bags[3:], kernel=kernel, squared=True, unbiased=True)
    np.testing.assert_allclose(squared, expected, atol=1e-5)


def test_scales_with_a_heavy_point():
    bags = dominated_bags()
    for matrix in km.gram(bags, kernel=km.RBF(1.3), unbiased=True, scales=[1, 3]):
        np.testing.assert_allclose(
            matrix.self_kernels, slow_unbiased(matrix.kernel, bags), rtol=2e-5
        )


@pytest.mark.filterwarnings("ignore:The lengthscale")
def test_a_narrow_kernel_does_not_cancel():
    bags = km.Bags.from_arrays([np.arange(n)[:, None] * 7.0 for n in (3, 12)])
    matrix = km.gram(bags, kernel=km.RBF(1.0), unbiased=True)
    np.testing.assert_allclose(matrix.self_kernels, slow_unbiased(km.RBF(1.0), bags), rtol=1e-6)


def test_a_bag_needs_two_points_with_weight():
    with pytest.raises(km.KmedistError, match="one point with any weight"):
        km.gram(km.Bags([[0.0], [1.0]], [0, 2], weights=[3, 0]), unbiased=True)
