import numpy as np
import pytest

import kmedist as km
from kmedist.kernels import Block
from tests.kernels.built_in import APPROXIMATE_MAPS, built_in_kernels, plain_kernel
from tests.reference import assert_close

OFFSETS = [1e6, -1e8, 2.0**40, 1e17, -1e30]
DTYPES = ["float32", "float64"]
SCALED = [kernel for kernel in built_in_kernels(1.5) if kernel.has_lengthscale]
POINTS = np.random.default_rng(0).normal(size=(40, 5))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kernel", SCALED, ids=repr)
@pytest.mark.parametrize("n_far", [1, 20, 30])
@pytest.mark.usefixtures("either_way")
def test_far_points_leave_every_exact_value_right(kernel, dtype, n_far):
    for offset in OFFSETS:
        points = POINTS.copy()
        points[:n_far, :2] += offset
        expected = plain_kernel(kernel)(points, points)
        # Between two far points, the input's own digits are all there is.
        matrices = [kernel.between(points, points, dtype), kernel.matrix(points, points)]
        for matrix in matrices:
            np.testing.assert_allclose(matrix[n_far:], expected[n_far:], atol=1e-5)
            np.testing.assert_allclose(matrix, expected, atol=1e-3)
        np.testing.assert_allclose(kernel.columns_of(points)(39), expected[39], atol=1e-5)


def test_a_far_gaussian_leaves_the_others_right():
    means = np.r_[np.full((1, 5), 1e30), POINTS]
    with_far, without = (
        Block.from_points(rows, np.full(len(rows), 0.3)) for rows in (means, POINTS)
    )
    sums = km.RBF(1.5).pair_sums(with_far, with_far, "float64")
    assert_close(sums[1:, 1:], km.RBF(1.5).pair_sums(without, without, "float64"), "float64")
    assert not sums[0, 1:].any()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("features", APPROXIMATE_MAPS, ids=repr)
@pytest.mark.parametrize("variances", [None, np.full(40, 0.1)], ids=["points", "gaussians"])
def test_far_points_are_unlike_all_ordinary_ones(features, dtype, variances):
    fitted = features.fit(km.RBF(3.0), POINTS, np.ones(40), 0, dtype)
    ordinary = fitted.embed(Block.from_points(POINTS, variances))
    for offset in [*OFFSETS, 1e300]:
        for columns in (slice(None), slice(1)):
            far = POINTS.copy()
            far[:, columns] += offset
            assert np.abs(fitted.embed(Block.from_points(far, variances)) @ ordinary.T).max() < 0.25


@pytest.mark.parametrize(
    "features", [each for each in APPROXIMATE_MAPS if each.name == "random"], ids=repr
)
def test_bags_that_mix_far_and_near_points_have_the_plain_random_features(features):
    fitted = features.fit(km.RBF(2.0), POINTS, np.ones(40), 0, "float32")
    points = POINTS.copy()
    points[[3, 20, 21, 39]] += 1e8
    block = Block(points, np.full(40, 0.1), np.arange(0, 41, 10))
    angles = (points - fitted.arrays["center"]) / 2 @ fitted.arrays["frequencies"].T
    expected = np.c_[np.cos(angles), np.sin(angles)].reshape(4, 10, -1).mean(axis=1) / 512**0.5
    assert_close(fitted.embed(block), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"features": "random", "level2": None},
        {"features": "random", "level2_features": "random"},
        {"features": "nystrom"},
        {"features": None},
        {"kernel": "linear", "level2_features": "random"},
        {"kernel": "linear"},
        {"kernel": "polynomial"},
    ],
    ids=str,
)
def test_a_far_bag_is_an_anomaly(options):
    rng = np.random.default_rng(0)
    bags = [rng.normal(size=(30, 3)) for _ in range(40)]
    model = km.OneClassSMM(**options).fit(bags)
    assert (model.predict([bags[0] + offset for offset in OFFSETS]) == -1).all()
