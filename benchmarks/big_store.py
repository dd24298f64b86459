"""A store of any number of labelled bags, written by the workers."""

import dask.array as da
import numpy as np
from dask import delayed

import kmedist as km

BAG_SIZE = 200
BLOCK_POINTS = 500_000


def block(seed: int, bag_size: int) -> np.ndarray:
    shape = (BLOCK_POINTS // bag_size, bag_size, 8)
    points = np.random.default_rng(seed).standard_normal(shape, np.float32)
    points[1::2] *= 1.05
    return points.reshape(-1, 8)


def lazy_points(n_bags: int, bag_size: int) -> da.Array:
    """Every second bag is a little wider."""
    blocks = [delayed(block)(seed, bag_size) for seed in range(n_bags * bag_size // BLOCK_POINTS)]
    return da.concatenate([da.from_delayed(each, (BLOCK_POINTS, 8), np.float32) for each in blocks])


def stored(path: str, n_bags: int) -> km.Bags:
    points = lazy_points(n_bags, BAG_SIZE)
    km.Bags(points, BAG_SIZE * np.arange(n_bags + 1), labels=np.arange(n_bags) % 2).save(path)
    return km.load(path)
