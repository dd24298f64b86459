"""What novelty sees of a bag: each column's mean and spread, and a sketch of its embedding."""

from functools import lru_cache

import dask.array as da
import numpy as np

from kmedist.compute.graphs import matmul
from kmedist.data import Collection, Distributions, Embeddings
from kmedist.data.bag_statistics import means_and_deviations
from kmedist.data.space import Space
from kmedist.embedding.embed import plan_embedding
from kmedist.kernels import Block
from kmedist.kernels.features import Views

_SKETCH_WIDTH = 48
_MOMENTS_VIEW = "moments_standard"


def column_descriptors(data: Collection, space: Space) -> da.Array | None:
    """Each bag's means and then its spreads, as (bags, 2d). None if the data does not hold them."""
    features = space.features
    if isinstance(features, Views) and _MOMENTS_VIEW in features.names:
        # On the view's own scale, bags and their stored views give the same numbers.
        if isinstance(data, Embeddings):
            return data.values[:, features.columns[_MOMENTS_VIEW]]
        if isinstance(data, Distributions):
            return plan_embedding(data, features.only([_MOMENTS_VIEW]))[0]
    return means_and_deviations(data) if isinstance(data, Distributions) else None


def block_descriptors(block: Block, space: Space) -> np.ndarray:
    """The same for bags of points that are in memory."""
    features = space.features
    if isinstance(features, Views) and _MOMENTS_VIEW in features.names:
        return features.only([_MOMENTS_VIEW]).embed(block)
    return means_and_deviations(block)


def block_sketch(embeddings: np.ndarray) -> np.ndarray:
    return embeddings @ _projection(embeddings.shape[1])


def sketch(embeddings: da.Array) -> da.Array:
    """A few columns in which the rows keep their distances, up to a factor."""
    return matmul(embeddings, _projection(embeddings.shape[1]))


@lru_cache(maxsize=8)
def _projection(width: int) -> np.ndarray:
    if width <= _SKETCH_WIDTH:
        return np.eye(width)
    # Stored models depend on this matrix, and only RandomState's stream never changes.
    return np.random.RandomState(0).standard_normal((width, _SKETCH_WIDTH))
