import os
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
from scipy import sparse
from scipy.linalg import hadamard
from scipy.spatial.distance import cdist

from kmedist.loops import binning, pairs
from kmedist.loops.fourier import fourier_sums, structured_fourier_sums, structured_frequencies
from kmedist.loops.linear import are_finite, matrix_vector, weighted_sums
from kmedist.loops.simd import VECTOR_BYTES
from tests.reference import assert_close

# The polynomial's code comes after those of all the profiles.
PROFILES = range(pairs._POLYNOMIAL)
SCALES = np.array([1.0, 2.5])
PLAIN_PROFILES = {
    pairs.GAUSSIAN: lambda r: np.exp(-(r**2) / 2),
    pairs.MATERN_12: lambda r: np.exp(-r),
    pairs.MATERN_32: lambda r: (1 + r) * np.exp(-r),
    pairs.MATERN_52: lambda r: (1 + r + r**2 / 3) * np.exp(-r),
}


def ragged(rng, d):
    """Sizes on either side of every tile boundary, and a matrix that sums each bag."""
    sizes = rng.permutation([*rng.integers(1, 6, 60), 127, 128, 129, 255, 256, 257, 700])
    offsets, n = np.r_[0, np.cumsum(sizes)], sizes.sum()
    weights = rng.random(n) / np.repeat(sizes, sizes)
    summing = (np.repeat(np.arange(len(sizes)), sizes) == np.arange(len(sizes))[:, None]) * weights
    return (rng.normal(size=(n, d)), weights, offsets), summing


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("d", "count"), [(1, 1), (2, 17), (7, 64), (40, 100)])
def test_fourier_sums(d, count, dtype):
    rng = np.random.default_rng(d)
    (points, weights, offsets), summing = ragged(rng, d)
    frequencies, center, scale = rng.normal(size=(count, d)), rng.normal(size=d), rng.random(d)
    angles = (points - center) * scale @ frequencies.T
    actual = fourier_sums((points, weights, offsets), center, scale, frequencies, dtype)
    assert_close(actual, summing @ np.c_[np.cos(angles), np.sin(angles)], dtype)


@cache
def plain_pair_sums(d, factor, profile):
    (points, _, _), summing = ragged(np.random.default_rng(d), d)
    # A few rows at a time stay in cache.
    sums = np.zeros((len(SCALES), len(summing), len(summing)))
    summing = sparse.csc_array(summing)
    for start in range(0, len(points), 32):
        rows = slice(start, start + 32)
        distances = cdist(points, points[rows])
        for scale_sums, scale in zip(sums, SCALES, strict=True):
            by_bag = summing @ PLAIN_PROFILES[profile](distances * (factor / scale))
            scale_sums += by_bag @ summing[:, rows].toarray().T
    return sums


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize(("d", "factor"), [(1, 1.0), (3, 4.0), (20, 0.2), (20, 2.0)])
@pytest.mark.usefixtures("either_way")
def test_pair_sums(d, factor, profile, dtype):
    side, _ = ragged(np.random.default_rng(d), d)
    loop = pairs.PairLoop.of_profile(side, np.zeros(d), np.full(d, factor), profile, SCALES, dtype)
    sums = loop.sums(side)
    for actual, expected in zip(sums, plain_pair_sums(d, factor, profile), strict=True):
        assert_close(actual, expected, dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("far", [0, 5, 30])
@pytest.mark.parametrize("d", [1, 2, 16])
@pytest.mark.usefixtures("either_way")
def test_gaussian_sums_of_equally_weighted_bags(d, far, dtype):
    rng = np.random.default_rng(d)
    sizes = np.array([9, 200, 131, 8, 258, 700, 3])
    offsets = np.r_[0, np.cumsum(sizes)]
    points = rng.normal(size=(offsets[-1], d)) / d**0.5
    points[[20, 900], 0] = far, -far
    weights = np.repeat(rng.normal(size=len(sizes)) / sizes, sizes)
    side = points, weights, offsets
    loop = pairs.PairLoop.of_profile(
        side, np.zeros(d), np.ones(d), pairs.GAUSSIAN, SCALES[:1], dtype
    )
    values = weights[:, None] * np.exp(-cdist(points, points, "sqeuclidean") / 2) * weights
    expected = np.add.reduceat(np.add.reduceat(values, offsets[:-1]), offsets[:-1], axis=1)
    assert_close(loop.sums(side)[0], expected, dtype)


@pytest.mark.parametrize(("d", "size"), [(1, 3000), (2, 9000), (3, 90_000)])
def test_float32_fourier_sums_of_large_bags_go_through_a_grid(d, size, monkeypatch):
    rng = np.random.default_rng(d)
    offsets = np.cumsum([0, 5, size, 40, size + 1])
    points = 100 + rng.normal(size=(offsets[-1], d)) / d
    points[[7, 11, 13]] += [[30], [-1e7], [1e300]]
    bags = points, rng.normal(1, size=len(points)) / size, offsets
    arguments = bags, np.full(d, 100.0), np.full(d, 0.5), rng.normal(size=(1024, d))
    spread = []
    original = binning._spread
    monkeypatch.setattr(binning, "_spread", lambda *a: spread.append(a[2]) or original(*a))
    found = fourier_sums(*arguments, "float32")
    assert np.diff(spread[0]).ravel().tolist() == [size, size + 1]
    np.testing.assert_allclose(found, fourier_sums(*arguments, "float64"), atol=3e-6)


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.usefixtures("either_way")
def test_a_wild_outlier_gives_zero_not_nan(profile):
    far, near = ((np.full((1, 6), value), np.ones(1), np.arange(2)) for value in (1e200, 0.0))
    loop = pairs.PairLoop.of_profile(near, np.zeros(6), np.ones(6), profile, np.ones(1), "float32")
    assert 0 <= loop.sums(far).item() < 1e-20


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("degree", [1, 3])
def test_polynomial_sums(degree):
    side, summing = ragged(np.random.default_rng(degree), 5)
    expected = summing @ (side[0] @ side[0].T + 0.5) ** degree @ summing.T
    actual = pairs.polynomial_pair_sums(side, side, degree=degree, offset=0.5)
    assert_close(actual[0], expected, "float64")


def test_float32_matrices_are_summed_in_float64():
    rng = np.random.default_rng(0)
    matrix, vector = rng.normal(size=(300, 37)).astype(np.float32), rng.normal(size=300)
    assert_close(matrix_vector(matrix, vector[:37]), matrix.astype(float) @ vector[:37], "float64")
    assert_close(
        weighted_sums(matrix, vector, np.array([0, 300]))[0],
        vector @ matrix.astype(float),
        "float64",
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("d", "width", "count"), [(3, 128, 5), (128, 128, 300), (700, 1024, 512)])
def test_structured_sums_are_those_of_the_plain_matrices(d, width, count, dtype):
    rng = np.random.default_rng(d)
    side, summing = ragged(rng, d)
    signs, radii = rng.choice([-1.0, 1.0], (-(-count // width), 3, width)), rng.random(count)
    h = hadamard(width) / width**0.5
    frequencies = (
        np.concatenate([(h * c) @ (h * b) @ (h * a) for a, b, c in signs])[:count, :d]
        * radii[:, None]
    )
    assert_close(structured_frequencies(signs, radii, d), frequencies, "float64")
    angles = (side[0] - 1) * 2 @ frequencies.T
    actual = structured_fourier_sums(side, np.ones(d), np.full(d, 2.0), signs, radii, dtype)
    assert_close(actual, summing @ np.c_[np.cos(angles), np.sin(angles)], dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3e38])
def test_one_bad_value_among_many_is_found(value, dtype):
    for place in (0, 30_001, -1):
        values = np.full(150_003, 3e38, dtype)
        values[place] = value
        assert are_finite(values) == np.isfinite(value)


@pytest.mark.skipif(VECTOR_BYTES == 32, reason="the other tests ran with such vectors")
def test_the_loops_are_right_with_narrower_vectors_too():
    older = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-k",
        "float32 and sums and not 90000 and not numpy",
        __file__,
    ]
    done = subprocess.run(command, env=os.environ | older, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
