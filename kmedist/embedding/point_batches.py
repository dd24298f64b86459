"""Embeddings of random batches of two tables' points, for a two-sample test in linear time."""

import dask.array as da
import numpy as np

from kmedist.data import Bags
from kmedist.data.pooling import RandomBatches, pooled_means
from kmedist.embedding.space import fit_space
from kmedist.kernels import Kernel
from kmedist.kernels.features import FeatureMap
from kmedist.typing import Array, FeaturesLike, KernelLike

# The batches of both samples together, and the fewest of the smaller sample.
_BATCHES = 512
_FEWEST_BATCHES = 16
# Beyond so many batches of one sample, more rows add no power.
_MOST_BATCHES = 2048


def embed_batches(
    x: Array, y: Array, kernel: KernelLike, features: FeaturesLike, seed: int, dtype: str
) -> tuple[np.ndarray, np.ndarray, Kernel]:
    """The embeddings of x's batches and of y's, all of about one size, and the fitted kernel."""
    first = Bags(x, [0, len(x)])
    second = Bags(y, [0, len(y)])
    n_points = len(x) + len(y)
    points = da.concatenate([bag.points.chunked("samples") for bag in (first, second)])
    space = fit_space(Bags(points, [0, n_points]), kernel, features, seed=seed, dtype=dtype).space
    feature_map = space.features
    if space.kernel.needs_float64:
        # The batches' means differ little beside an uncentred origin.
        feature_map = feature_map.with_fitted_state(space.kernel, "float64", **feature_map.arrays)
    batch_size = max(1.0, min(n_points / _BATCHES, min(len(x), len(y)) / _FEWEST_BATCHES))
    return (
        _embed_batches_of(first, feature_map, batch_size, salt=2 * seed),
        _embed_batches_of(second, feature_map, batch_size, salt=2 * seed + 1),
        space.kernel,
    )


def _embed_batches_of(bag: Bags, features: FeatureMap, batch_size: float, salt: int) -> np.ndarray:
    """Deal a single bag's points into batches, and embed those that get any."""
    n_dealt = round(bag.sizes[0] / batch_size)
    batches = RandomBatches(min(n_dealt, _MOST_BATCHES), n_dealt, salt)
    means, sizes = pooled_means(
        bag, features.sums, features.sum_width, batches, "Embedding batches"
    )
    return features.finish(means[sizes > 0]).astype(np.float64)
