"""Kernel sums within one block, which need only half of the pairs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from kmedist.kernels.base import Kernel
from kmedist.kernels.blocks import Block
from kmedist.kernels.stationary import Stationary

# A call has a fixed cost, so small bags share one, and the pairs between them are thrown away.
_SMALL_BAG_ROWS = 640
_TILE_ROWS = 256


def pair_sums_by_stretch(
    kernel: Kernel, left: Block, right: Block, stretches: Sequence[float], dtype: DTypeLike
) -> np.ndarray:
    """Kernel sums as (stretches, left bags, right bags). Only stationary kernels share one pass among stretches."""
    if isinstance(kernel, Stationary):
        return kernel.pair_sums_at_scales(left, right, stretches, dtype)
    return np.stack(
        [kernel.rescaled(stretch).pair_sums(left, right, dtype) for stretch in stretches]
    )


def symmetric_sums(
    kernel: Kernel, block: Block, stretches: Sequence[float], dtype: Any
) -> np.ndarray:
    """``pair_sums_by_stretch`` of a block against itself."""
    half = np.zeros((len(stretches), block.n_bags, block.n_bags))
    width = len(block) if block.words is not None else min(1024, max(256, len(block) // 512 * 16))
    for start in range(0, len(block), width):
        columns, strip = block.rows(start, start + width)
        rows, above = block.rows(0, start + width)
        # The strip meets itself in both orders, so that part counts half.
        weights = above.weights.copy()
        weights[start:] /= 2
        half[:, rows, columns] += pair_sums_by_stretch(
            kernel, replace(above, weights=weights), strip, stretches, dtype
        )
    return half + half.transpose(0, 2, 1)


def self_sums(kernel: Kernel, block: Block, stretches: Sequence[float], dtype: Any) -> np.ndarray:
    """Each bag against itself, as (stretches, bags)."""
    block = block.expand_words() if block.words is not None and len(block.points) > 1024 else block
    if block.covariances is None and block.words is None and len(block) == block.n_bags:
        return (
            np.stack([kernel.rescaled(stretch).diagonal(block.points) for stretch in stretches])
            * block.weights**2
        )
    reach = _SMALL_BAG_ROWS // 16 if block.covariances is not None else _SMALL_BAG_ROWS
    reach = reach if block.words is None else 256 * len(block) // block.n_bags
    sums, first = np.empty((len(stretches), block.n_bags)), 0
    while first < block.n_bags:
        last = max(
            first + 1,
            int(np.searchsorted(block.offsets, block.offsets[first] + reach, side="right")) - 1,
        )
        _, some = block.rows(block.offsets[first], block.offsets[last])
        halving = len(some) > 2 * reach
        square = (
            symmetric_sums(kernel, some, stretches, dtype)
            if halving
            else pair_sums_by_stretch(kernel, some, some, stretches, dtype)
        )
        sums[:, first:last] = np.einsum("sii->si", square)
        first = last
    return sums


def distinct_pair_sums(kernel: Kernel, block: Block, stretches: Sequence[float]) -> np.ndarray:
    """Σ w_i w_j k(x_i, x_j) over each bag's pairs with i ≠ j, as (stretches, bags), in float64 and by adding only."""
    kernels = [kernel.rescaled(stretch) for stretch in stretches]
    sums = np.zeros((len(stretches), block.n_bags))
    for start in range(0, len(block), _TILE_ROWS):
        bags, tile = block.rows(start, start + _TILE_ROWS)
        owners = np.repeat(np.arange(tile.n_bags), np.diff(tile.offsets))
        is_pair = owners[:, None] == owners
        np.fill_diagonal(is_pair, False)
        for row, rescaled in zip(sums, kernels, strict=True):
            by_point = (
                np.where(is_pair, rescaled.matrix(tile.points, tile.points), 0) @ tile.weights
            )
            row[bags] += np.bincount(owners, by_point * tile.weights)
        if block.offsets[bags.start] < start:
            _, earlier = block.rows(block.offsets[bags.start], start)
            _, continued = tile.rows(0, tile.offsets[1])
            sums[:, bags.start] += (
                2 * pair_sums_by_stretch(kernel, earlier, continued, stretches, "float64")[:, 0, 0]
            )
    return sums
