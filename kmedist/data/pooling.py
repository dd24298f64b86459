"""Sums over pools of points, which take their rows from anywhere in the data.

A pool's sum is one total over all the chunks, and no per-bag reduction.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from kmedist.compute.graphs import add_task, add_value, unique_name
from kmedist.compute.stage import StageLike
from kmedist.data.distributions import Distributions
from kmedist.data.pieces import Chunk, Piece, offsets_of
from kmedist.kernels import Block
from kmedist.store.checkpoints import sum_blocks


class Pools(Protocol):
    """Up to 32,767 pools, and the one that each row goes into."""

    @property
    def count(self) -> int: ...

    def of_rows(self, piece: Piece, first_row: int) -> np.ndarray:
        """The pool of each of a piece's rows. A row with −1 is left out."""


@dataclass(frozen=True)
class RandomBatches:
    """Deals rows into ``n_dealt`` batches, of which the first ``count`` are kept.

    A row's batch comes from a hash of its number. It is thus random, so sorted data is no trap,
    yet does not depend on the chunking.
    """

    count: int
    n_dealt: int
    salt: int

    def of_rows(self, piece: Piece, first_row: int) -> np.ndarray:
        hashes = _split_mix(np.arange(first_row, first_row + piece.n_rows), self.salt)
        batches = (hashes % np.uint64(self.n_dealt)).astype(np.int64)
        return np.where(batches < self.count, batches, -1)


@dataclass(frozen=True, eq=False)
class PoolsOfBags:
    """Puts all of bag i, in source order, into the pool ``of_bags[i]``."""

    count: int
    of_bags: np.ndarray

    def of_rows(self, piece: Piece, first_row: int) -> np.ndarray:
        return np.repeat(self.of_bags[piece.first_bag : piece.last_bag + 1], piece.sizes)


@dataclass(frozen=True)
class _PooledSum:
    sums: Callable[[Block], np.ndarray]
    width: int
    pools: Pools


def pooled_means(
    bags: Distributions,
    sums: Callable[[Block], np.ndarray],
    width: int,
    pools: Pools,
    stage: StageLike,
) -> tuple[np.ndarray, np.ndarray]:
    """Each pool's weighted mean of ``width`` features, and its number of rows.

    ``bags`` are in source order, and each has a total weight of 1. ``sums`` gives Σ w · features
    over each bag of a block. An empty pool's means are zero.
    """
    graph, pieces = bags.cut()
    name = unique_name("pooled")
    shared = add_value(graph, unique_name("pooled-sum"), _PooledSum(sums, width, pools))
    first_rows = offsets_of(np.array([piece.n_rows for piece, _ in pieces])).tolist()
    keys = [
        add_task(graph, (name, i), _sum_piece, shared, chunk, piece=piece, first_row=first_rows[i])
        for i, (piece, chunk) in enumerate(pieces)
    ]
    totals, weights, counts = sum_blocks(graph, keys, stage)
    return totals / np.where(weights > 0, weights, 1)[:, None], counts


def _sum_piece(job: _PooledSum, chunk: Chunk, piece: Piece, first_row: int) -> list[np.ndarray]:
    """Each pool's sums, weight and number of rows, within one piece."""
    block = piece.block(chunk)
    # NumPy sorts 16-bit integers in linear time.
    pools = job.pools.of_rows(piece, first_row).astype(np.int16)
    order = np.argsort(pools, kind="stable")[np.count_nonzero(pools < 0) :]
    pools = pools[order]
    counts = np.bincount(pools, minlength=job.pools.count)
    is_present = counts > 0
    pooled = replace(_rows_at(block, order), offsets=offsets_of(counts[is_present]))
    totals = np.zeros((len(counts), job.width))
    if len(order):
        totals[is_present] = job.sums(pooled)
    return [totals, np.bincount(pools, pooled.weights, len(counts)), counts]


def _rows_at(block: Block, rows: np.ndarray) -> Block:
    """Some rows of a block, as one bag."""
    return Block(
        block.points if block.words is not None else block.points.take(rows, axis=0),
        block.weights[rows],
        np.array([0, len(rows)]),
        None if block.covariances is None else block.covariances[rows],
        None if block.words is None else block.words[rows],
    )


def _split_mix(rows: np.ndarray, salt: int) -> np.ndarray:
    """The SplitMix64 hash of each row's number."""
    state = rows.astype(np.uint64) + np.uint64(((salt + 1) << 40) % 2**64)
    state = state * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return state ^ (state >> np.uint64(31))
