"""Kernel sums within one block, which need only half of the pairs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kmedist.kernels.base import Kernel
from kmedist.kernels.blocks import Block

# A call has a fixed cost, so small bags share one, and the pairs between them are thrown away.
_SMALL_BAG_ROWS = 640


def symmetric_sums(kernel: Kernel, block: Block, stretches: Sequence[float], dtype: Any) -> np.ndarray:
    """``stretched_pair_sums`` of a block against itself."""
    half = np.zeros((len(stretches), block.n_bags, block.n_bags))
    width = len(block) if block.words is not None else min(1024, max(256, len(block) // 512 * 16))
    for start in range(0, len(block), width):
        columns, strip = block.rows(start, start + width)
        rows, above = block.rows(0, start + width)
        # The strip meets itself in both orders, so that part counts half.
        weights = above.weights.copy()
        weights[start:] /= 2
        half[:, rows, columns] += kernel.stretched_pair_sums(replace(above, weights=weights), strip, stretches, dtype)
    return half + half.transpose(0, 2, 1)


def self_sums(kernel: Kernel, block: Block, stretches: Sequence[float], dtype: Any) -> np.ndarray:
    """Each bag against itself, as (stretches, bags)."""
    block = block.spelled_out() if block.words is not None and len(block.points) > 1024 else block
    if block.covariances is None and block.words is None and len(block) == block.n_bags:
        return np.tile(kernel.diagonal(block.points) * block.weights**2, (len(stretches), 1))
    reach = _SMALL_BAG_ROWS // 16 if block.covariances is not None else _SMALL_BAG_ROWS
    reach = reach if block.words is None else 256 * len(block) // block.n_bags
    sums, first = np.empty((len(stretches), block.n_bags)), 0
    while first < block.n_bags:
        last = max(first + 1, int(np.searchsorted(block.offsets, block.offsets[first] + reach, side="right")) - 1)
        _, some = block.rows(block.offsets[first], block.offsets[last])
        halving = len(some) > 2 * reach
        square = (
            symmetric_sums(kernel, some, stretches, dtype)
            if halving
            else kernel.stretched_pair_sums(some, some, stretches, dtype)
        )
        sums[:, first:last] = np.einsum("sii->si", square)
        first = last
    return sums
