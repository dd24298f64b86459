"""Plain, slow versions that judge the fast ones, and data to judge them on."""

from pathlib import Path

import dask.array as da
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import kmedist as km

# As a share of the largest value compared.
TOLERANCE = {"float32": 1e-5, "float64": 1e-11}
ROOT = Path(__file__).parents[1]


def real_data(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the real data set {name} is not beside this checkout")
    return str(path)


def assert_close(actual, expected, dtype="float32"):
    expected = np.asarray(expected)
    np.testing.assert_allclose(
        actual, expected, rtol=0, atol=TOLERANCE[dtype] * np.abs(expected).max()
    )


def rbf(lengthscale):
    scale = np.asarray(lengthscale)
    return lambda x, z: np.exp(-cdist((x - z[0]) / scale, (z - z[0]) / scale, "sqeuclidean") / 2)


def unpack(bags):
    """Each bag's points and normalised weights."""
    points = np.split(np.asarray(bags.samples, np.float64), bags.offsets[1:-1])
    if bags.weights is None:
        return [(each, np.full(len(each), 1 / len(each))) for each in points]
    return list(zip(points, np.split(np.asarray(bags.weights), bags.offsets[1:-1]), strict=True))


def slow_gram(kernel, a, b=None):
    left = unpack(a)
    right = unpack(a if b is None else b)
    return np.array([[u @ kernel(x, z) @ v for z, v in right] for x, u in left])


def random_bags(seed, n_bags=12, d=3, most=60, weighted=False, chunked=False, shift=0.0, **options):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, most + 1, n_bags)
    n = sizes.sum()
    points = (
        rng.normal(size=(n, d)) + np.repeat(rng.normal(size=(n_bags, d)), sizes, axis=0) + shift
    )
    weights = rng.exponential(size=n) if weighted else None
    if chunked:
        cuts = np.unique(np.r_[0, rng.integers(0, n, 9), n])
        points = da.from_array(points, (tuple(np.diff(cuts)), 2))
        weights = None if weights is None else da.from_array(weights, n // 3 + 1)
    return km.Bags(points, np.r_[0, np.cumsum(sizes)], weights=weights, **options)


def spread_bags(seed, n_bags=40, size=40, classes=("narrow", "wide"), **options):
    """Classes with the same mean, which differ only in spread."""
    rng = np.random.default_rng(seed)
    codes = np.arange(n_bags) % len(classes)
    arrays = [rng.normal(scale=2.2**code, size=(size, 2)) for code in codes]
    return km.Bags.from_arrays(
        arrays, labels=np.array(classes)[codes], columns=["u", "v"], **options
    )


def long_table(bags):
    import pandas as pd

    frame = pd.DataFrame(np.asarray(bags.samples), columns=bags.columns)
    frame.insert(0, "bag", np.repeat([f"b{each}" for each in bags.ids], bags.sizes))
    return frame.assign(label=np.repeat(bags.labels, bags.sizes))


def chunk_files(store, array):
    return sorted(path for path in Path(store).glob(f"g*/{array}/c/**/*") if path.is_file())


def snapshot(store):
    return {
        str(path.relative_to(store)): path.read_bytes()
        for path in Path(store).rglob("*")
        if path.is_file()
    }


def flip_bit(path, at=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if at is None else at] ^= 1
    path.write_bytes(content)
