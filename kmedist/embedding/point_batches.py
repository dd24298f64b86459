"""Embeddings of random batches of two tables' points, for a two-sample test in linear time.

A batch takes rows from every chunk, so its sum is one total over the table, and no per-bag
reduction.
"""

import dask.array as da
import numpy as np

from kmedist.cluster.execution import run
from kmedist.cluster.graphs import add_task, add_tree, add_value, total, unique_name
from kmedist.data import Bags
from kmedist.data.pieces import Chunk, Piece, offsets_of
from kmedist.embedding.space import fit_space
from kmedist.features import FeatureMap
from kmedist.kernels import Block, Kernel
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
        feature_map = feature_map.holding(space.kernel, "float64", **feature_map.arrays)
    batch_size = max(1.0, min(n_points / _BATCHES, min(len(x), len(y)) / _FEWEST_BATCHES))
    return (
        _embed_batches_of(first, feature_map, batch_size, salt=2 * seed),
        _embed_batches_of(second, feature_map, batch_size, salt=2 * seed + 1),
        space.kernel,
    )


def _embed_batches_of(bag: Bags, features: FeatureMap, batch_size: float, salt: int) -> np.ndarray:
    """Deal a single bag's points into batches, and embed those that get any."""
    graph, pieces = bag.cut()
    name = unique_name("batches")
    shared = add_value(graph, unique_name("features"), features)
    n_batches = round(bag.sizes[0] / batch_size)
    keys = []
    first_row = 0
    for piece, chunk in pieces:
        key = add_task(
            graph,
            (name, first_row),
            _batch_sums,
            shared,
            chunk,
            piece=piece,
            first_row=first_row,
            salt=salt,
            n_batches=n_batches,
        )
        keys.append(key)
        first_row += piece.n_rows
    [sums] = run(graph, [add_tree(graph, keys, total)], "Embedding batches")
    sums = sums[sums[:, -1] > 0]
    return features.finish(sums[:, :-1] / sums[:, -1:]).astype(np.float64)


def _batch_sums(
    features: FeatureMap, chunk: Chunk, piece: Piece, first_row: int, salt: int, n_batches: int
) -> np.ndarray:
    """Each batch's sum of features within one piece, and in the last column its count."""
    points = piece.checked(chunk["samples"], "samples")
    hashes = _split_mix(np.arange(first_row, first_row + len(points)), salt)
    batches = (hashes % np.uint64(n_batches)).astype(np.int64)
    sums = np.zeros((min(n_batches, _MOST_BATCHES), features.sum_width + 1))
    n_used = (batches < len(sums)).sum()
    if n_used:
        order = np.argsort(batches, kind="stable")[:n_used]
        present, counts = np.unique(batches[order], return_counts=True)
        sums[present, :-1] = features.sums(
            Block(points[order], np.ones(n_used), offsets_of(counts))
        )
        sums[present, -1] = counts
    return sums


def _split_mix(rows: np.ndarray, salt: int) -> np.ndarray:
    """The SplitMix64 hash of each row's number.

    A row's batch is thus random, so sorted data is no trap, yet does not depend on the chunking.
    """
    state = rows.astype(np.uint64) + np.uint64(((salt + 1) << 40) % 2**64)
    state = state * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return state ^ (state >> np.uint64(31))
