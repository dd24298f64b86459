import numpy as np
import pytest
from scipy.spatial.distance import cdist

from kmedist.loops.columns import histograms, interpolate_columns, outer_sums, quantile_integrals
from kmedist.loops.landmarks import landmark_sums

# Many one-point bags overflow a tile's segments, and the long ones span several tiles.
SIZES = [3, 129, *[1] * 60, 601, 7, 128, 2]


def ragged_block(d, dtype="float64"):
    rng = np.random.default_rng(d)
    points = rng.normal(size=(sum(SIZES), d)).astype(dtype)
    return points, rng.uniform(0.1, 2, len(points)), np.cumsum([0, *SIZES])


def bag_sums(block, values):
    _, weights, offsets = block
    return np.add.reduceat(np.einsum("i,i...->i...", weights, values), offsets[:-1])


def check_landmark_sums(block, landmarks, n_gaussians, dtype):
    spacing = 0.4 * landmarks.shape[1] ** 0.5
    lengthscale = 3 * spacing
    squared = cdist(block[0].astype(float), landmarks, "sqeuclidean")
    closeness = np.maximum((1 + squared / spacing**2) ** -8, 2.0**-88)
    shares = closeness / closeness.sum(axis=1, keepdims=True)
    wide = np.exp(-squared[:, :n_gaussians] / (2 * lengthscale**2))

    sums = landmark_sums(block, landmarks, spacing, lengthscale, n_gaussians, dtype)

    tolerance = {"float32": 1e-4, "float64": 1e-11}[dtype]
    # Presence takes a root of closeness, so even its smallest values must be right.
    np.testing.assert_allclose(sums[0], bag_sums(block, closeness), rtol=tolerance)
    np.testing.assert_allclose(sums[1], bag_sums(block, shares), rtol=tolerance)
    np.testing.assert_allclose(sums[2], bag_sums(block, wide), rtol=tolerance, atol=1e-12)
    np.testing.assert_allclose(sums[3], bag_sums(block, wide**6), rtol=tolerance, atol=1e-12)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("d", [1, 3, 5, 33])
@pytest.mark.parametrize(("count", "n_gaussians"), [(1, 1), (37, 37), (70, 19), (256, 128)])
@pytest.mark.usefixtures("either_way")
def test_landmark_sums(dtype, d, count, n_gaussians):
    block = ragged_block(d)
    check_landmark_sums(block, block[0][:count], n_gaussians, dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("d", [2, 9])
@pytest.mark.parametrize("first_landmark", [0, 10])
@pytest.mark.usefixtures("either_way")
def test_landmark_sums_with_far_points(dtype, d, first_landmark):
    block = ragged_block(d)
    block[0][1] = 256
    block[0][2] = 1e6
    block[0][140] = -1e6
    check_landmark_sums(block, block[0][first_landmark:47], 20, dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("n_distinct", [1, 2, 41, 64])
def test_interpolation(dtype, n_distinct):
    points = 2 * ragged_block(3, dtype)[0]
    points[5] = [1e30, -1e30, 0]
    rising = np.sort(np.random.default_rng(0).normal(size=(2, 3, n_distinct)))
    knots, scores = np.pad(rising, [(0, 0), (0, 0), (0, 64 - n_distinct)], "edge")
    points[10:74] = knots.T
    expected = [np.interp(points[:, j], rising[0, j], rising[1, j]) for j in range(3)]
    np.testing.assert_allclose(interpolate_columns(points, knots, scores).T, expected, atol=1e-12)


@pytest.mark.parametrize("n_nodes", [17, 65])
def test_histograms(n_nodes):
    block = ragged_block(3)
    block[0][4] = [4, -4, 1e9]
    nodes = np.linspace(-4, 4, n_nodes)
    gaps = np.abs(np.clip(block[0], -4, 4)[:, :, None] - nodes)
    tents = np.maximum(1 - gaps / (nodes[1] - nodes[0]), 0)
    np.testing.assert_allclose(histograms(block, 4, n_nodes), bag_sums(block, tents), atol=1e-8)


def test_quantile_integrals():
    nodes = np.linspace(-4, 4, 17)
    counts = np.random.default_rng(0).multinomial(20, np.full(17, 1 / 17), size=37)
    counts[0] = 20 * (nodes == 4)
    counts[1] = 20 * (nodes == -4)
    ranks = np.array([0, 1, 2, 10, 19, 20])
    expected = [[np.repeat(nodes, row)[:rank].sum() / 20 for rank in ranks] for row in counts]
    integrals = quantile_integrals(counts / 20, nodes, ranks / 20)
    np.testing.assert_allclose(integrals, expected, atol=1e-12)


@pytest.mark.parametrize("d", [1, 2, 7, 40])
def test_outer_sums(d):
    block = ragged_block(d)
    expected = bag_sums(block, block[0][:, :, None] * block[0][:, None, :])
    np.testing.assert_allclose(outer_sums(block), expected, atol=1e-10)
