"""A store of any number of labelled bags, written by the workers."""

import dask.array as da
import numpy as np
from dask import delayed

import kmedist as km

BAG_SIZE = 200
BLOCK_BAGS = 2500


def block(seed: int) -> np.ndarray:
    points = np.random.default_rng(seed).standard_normal((BLOCK_BAGS, BAG_SIZE, 8), np.float32)
    points[1::2] *= 1.05
    return points.reshape(-1, 8)


def stored(path: str, n_bags: int) -> km.Bags:
    shape = (BLOCK_BAGS * BAG_SIZE, 8)
    points = da.concatenate(
        [da.from_delayed(delayed(block)(i), shape, np.float32) for i in range(n_bags // BLOCK_BAGS)]
    )
    km.Bags(points, BAG_SIZE * np.arange(n_bags + 1), labels=np.arange(n_bags) % 2).save(path)
    return km.load(path)
