"""Kernel sums within one block, which need only half of the pairs.

Each result has a first axis for the ``scales``, which are multiples of the kernel's lengthscale.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from kmedist.kernels.blocks import Block
from kmedist.kernels.kernel import Kernel

# A call has a fixed cost, so small bags share one, and the pairs between them are thrown away.
_SHARED_POINTS = 640
_SHARED_GAUSSIANS = 40
_SHARED_BAGS_OF_WORDS = 256
MAX_VOCABULARY = 1024
_TILE_ROWS = 256
_CHEAP_PAIR_NANOSECONDS = 1.0


def symmetric_sums(
    kernel: Kernel, block: Block, scales: Sequence[float], dtype: DTypeLike
) -> np.ndarray:
    """Compute the kernel between all of a block's bags, as (scales, bags, bags)."""
    width = _strip_width(kernel, block)
    half = np.zeros((len(scales), block.n_bags, block.n_bags))
    for start in range(0, len(block), width):
        columns, strip = block.rows(start, start + width)
        rows, above = block.rows(0, start + width)
        # The strip meets itself in both orders, so that part counts half.
        weights = above.weights.copy()
        weights[start:] /= 2
        above = replace(above, weights=weights)
        half[:, rows, columns] += kernel.pair_sums_at_scales(above, strip, scales, dtype)
    return half + half.transpose(0, 2, 1)


def _strip_width(kernel: Kernel, block: Block) -> int:
    """Choose the columns of a call. Wider strips make fewer calls, but compute more pairs twice."""
    if block.words is not None:
        return len(block)
    pair_cost = kernel.nanoseconds_per_pair(block.points.shape[1])
    are_pairs_cheap = block.covariances is None and pair_cost < _CHEAP_PAIR_NANOSECONDS
    narrowest = min(512, max(256, len(block) // 128 * 16)) if are_pairs_cheap else 256
    return min(1024, max(narrowest, len(block) // 512 * 16))


def self_sums(
    kernel: Kernel, block: Block, scales: Sequence[float], dtype: DTypeLike
) -> np.ndarray:
    """Compute the kernel between each bag and itself, as (scales, bags)."""
    if block.words is not None and len(block.points) > MAX_VOCABULARY:
        block = block.expand_words()
    if block.covariances is None and block.words is None and len(block) == block.n_bags:
        diagonals = [kernel.rescaled(scale).diagonal(block.points) for scale in scales]
        return np.stack(diagonals) * block.weights**2

    shared_rows = _rows_per_call(block)
    sums = np.empty((len(scales), block.n_bags))
    first = 0
    while first < block.n_bags:
        start = block.offsets[first]
        last_to_fit = int(np.searchsorted(block.offsets, start + shared_rows, side="right")) - 1
        last = max(first + 1, last_to_fit)
        _, batch = block.rows(start, block.offsets[last])
        if len(batch) > 2 * shared_rows:
            square = symmetric_sums(kernel, batch, scales, dtype)
        else:
            square = kernel.pair_sums_at_scales(batch, batch, scales, dtype)
        sums[:, first:last] = np.einsum("sii->si", square)
        first = last
    return sums


def _rows_per_call(block: Block) -> int:
    """Choose how many rows of small bags share one call of the kernel."""
    if block.words is not None:
        return _SHARED_BAGS_OF_WORDS * len(block) // block.n_bags
    if block.covariances is not None:
        return _SHARED_GAUSSIANS
    return _SHARED_POINTS


def distinct_pair_sums(kernel: Kernel, block: Block, scales: Sequence[float]) -> np.ndarray:
    """Compute Σ w_i w_j k(x_i, x_j) over each bag's pairs with i ≠ j, as (scales, bags).

    It works in float64 and only adds, since taking the diagonal from a whole sum could cancel.
    """
    kernels = [kernel.rescaled(scale) for scale in scales]
    sums = np.zeros((len(scales), block.n_bags))
    for start in range(0, len(block), _TILE_ROWS):
        bags, tile = block.rows(start, start + _TILE_ROWS)
        owners = np.repeat(np.arange(tile.n_bags), np.diff(tile.offsets))
        is_pair = owners[:, None] == owners
        np.fill_diagonal(is_pair, False)
        for scale_sums, rescaled in zip(sums, kernels, strict=True):
            values = np.where(is_pair, rescaled.matrix(tile.points, tile.points), 0)
            scale_sums[bags] += np.bincount(owners, (values @ tile.weights) * tile.weights)
        # The tile's first bag may have begun in earlier tiles.
        if block.offsets[bags.start] < start:
            _, earlier = block.rows(block.offsets[bags.start], start)
            _, continued = tile.rows(0, tile.offsets[1])
            across = kernel.pair_sums_at_scales(earlier, continued, scales, "float64")
            sums[:, bags.start] += 2 * across[:, 0, 0]
    return sums
