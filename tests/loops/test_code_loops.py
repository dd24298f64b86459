import numpy as np
import pytest
from scipy.spatial.distance import cdist

from kmedist.loops.codes import bin_columns, code_sums
from kmedist.loops.nearest import nearest_centres


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_bins_are_those_of_a_search(dtype):
    points = np.random.default_rng(0).normal(size=(300, 2)).round(1).astype(dtype)
    points[0] = -99
    edges = np.array([[-0.7, 0.1, 0.3, 1.1, np.inf], [-1e300, 0, 0.2, 0.6, 1e300]])
    expected = 1 + (edges[None] < points[..., None].astype(np.float64)).sum(axis=2)
    expected[0] = 0
    np.testing.assert_array_equal(bin_columns(points, edges, -99.0), expected)


def test_codes_are_counted_by_bag():
    codes = np.array([[0, 2], [1, 2], [1, 0]])
    sums = code_sums(codes, np.array([0, 2, 5]), np.array([1.0, 2, 4]), np.array([0, 2, 3]))
    assert sums.tolist() == [[1, 2, 0, 0, 3], [0, 4, 4, 0, 0]]


@pytest.mark.parametrize(("n", "count", "d"), [(1, 1, 1), (77, 5, 3), (300, 256, 20)])
def test_the_nearest_centre_is_found(n, count, d):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(n, d)).astype(np.float32)
    centres = rng.normal(size=(count, d)).astype(np.float32)
    np.testing.assert_array_equal(
        nearest_centres(points, centres), cdist(points, centres).argmin(1)
    )
