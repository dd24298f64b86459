"""Passes over the points of bags: a row of numbers for each bag, or a total for each pool.

A reduction is a record of three functions, and ``reduce_bags`` runs any of them, however a bag's
points are spread over chunks::

    pieces ─partial─▶ a row for each part of a bag ─combine─▶ a row for each bag ─finish─▶ result

A *pool* takes its rows from anywhere in the data, so ``pooled_means`` is one total over all the
pieces, which ``sum_blocks`` adds up.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

import dask.array as da
import numpy as np
from numpy.typing import DTypeLike

from kmedist.compute.execution import compute
from kmedist.compute.graphs import (
    Graph,
    Key,
    add_task,
    add_value,
    array_of,
    even_chunks,
    in_row_blocks,
    unique_name,
)
from kmedist.compute.planning import CHUNK_BYTES
from kmedist.compute.progress import StageLike
from kmedist.data.points import Chunk, KeyedPiece, Piece, joined_block, offsets_of
from kmedist.kernels import Block
from kmedist.store.checkpoints import Identify, sum_blocks

if TYPE_CHECKING:
    from kmedist.data.distributions import Distributions

# A bag that takes more tasks than this has its partial rows checkpointed.
_GIANT_TASKS = 4


def add_rows(rows: np.ndarray) -> np.ndarray:
    """Add a matrix's rows in order, so that the rounding does not vary with its shape."""
    return sum(rows[1:], rows[0])


@dataclass(frozen=True, kw_only=True)
class BagReduction:
    """How to reduce a bag to one row. Several outputs of one pass are adjacent columns.

    The record travels to each worker once, so its functions may hold large arrays.

    Attributes
    ----------
    partial
        Takes a ``Block`` of bags or parts of bags, and gives a partial row for each.
    combine
        Takes the partial rows of one bag's parts, in order and in float64, and gives the partial
        row of the whole. It is not called for a bag that lies in one piece.
    finish
        Takes the partial rows of whole bags, and gives their rows of the result.
    width, dtype
        The number of columns of the result, and their type.
    partial_width
        The number of columns of a partial row, if that is not ``width``.
    max_bags
        A bound on the bags in a chunk, where partial rows are far larger than the result's.
    """

    partial: Callable[..., np.ndarray]
    combine: Callable[[np.ndarray], np.ndarray] = add_rows
    finish: Callable[[np.ndarray], np.ndarray] = np.asarray
    width: int
    dtype: DTypeLike = np.float64
    partial_width: int | None = None
    max_bags: int | None = None

    @property
    def row_bytes(self) -> int:
        return self.width * np.dtype(self.dtype).itemsize

    def apply(self, block: Block) -> np.ndarray:
        """Reduce whole bags that are in memory, with no graph, to (bags, width)."""
        return _finish(self, self.partial(block))


@dataclass(frozen=True)
class ReducedBags:
    """The lazy (bags, width) result of a reduction, in regular chunks.

    ``checkpoint`` holds the partial rows of giant bags, for a writer to save on the way.
    """

    values: da.Array
    checkpoint: da.Array | None = None

    def compute(self, label: str | None = None) -> np.ndarray:
        return compute(self.values, label)


def reduce_bags(
    bags: "Distributions",
    reduction: BagReduction,
    *,
    streamed: bool = False,
    cut: tuple[Graph, Sequence[KeyedPiece]] | None = None,
) -> ReducedBags:
    """Plan a reduction of each bag. The result's rows are in the order of ``bags``.

    Parameters
    ----------
    streamed
        Plan a long job whose result is stored or used chunk by chunk. Each chunk then takes about
        one task's worth of points, and giant bags are checkpointed. Otherwise chunks are as large
        as they may be.
    cut
        A graph and the pieces of bags in source order, for a reduction of something other than
        their points. ``partial`` then takes a piece and the value of its key, and the result is
        one chunk.
    """
    if cut is not None:
        graph, pieces = cut
        plan = _ReductionPlan(dict(graph), reduction, _partial_of_value)
        plan.add_combined_chunk(0, pieces)
        return plan.result((len(bags),))

    bags, restore = bags.in_source_order()
    per_chunk = min(len(bags), CHUNK_BYTES // reduction.row_bytes)
    if reduction.max_bags is not None:
        per_chunk = min(per_chunk, reduction.max_bags)
    is_giant = np.zeros(len(bags), bool)
    joins_points = False
    if streamed:
        per_chunk = min(per_chunk, round(bags.task_rows / bags.sizes.mean()))
        is_giant = bags.sizes > _GIANT_TASKS * bags.task_rows
        # Where bags are smaller than their rows of the result, it is cheaper to join the points.
        joins_points = bags.sizes.mean() * bags.points.row_bytes < reduction.row_bytes
    per_chunk = max(1, per_chunk)

    graph, pieces = bags.cut(np.arange(0, len(bags), per_chunk))
    by_chunk = defaultdict(list)
    for piece, key in pieces:
        by_chunk[piece.first_bag // per_chunk].append((piece, key))
    plan = _ReductionPlan(graph, reduction, _partial_of_block)
    for chunk, members in by_chunk.items():
        has_giant = any(is_giant[piece.first_bag] for piece, _ in members)
        if joins_points and len(members) <= 2 and not has_giant:
            plan.add_joined_chunk(chunk, members)
        else:
            plan.add_combined_chunk(chunk, members, is_giant)
    result = plan.result(even_chunks(len(bags), per_chunk))
    if restore is None:
        return result
    # Reordering the result is far cheaper than reading the points out of order.
    return ReducedBags(in_row_blocks(result.values[restore], per_chunk), result.checkpoint)


class _ReductionPlan:
    """The graph of a reduction, built one chunk of the result at a time."""

    def __init__(
        self, graph: Graph, reduction: BagReduction, partial_task: Callable[..., np.ndarray]
    ) -> None:
        self._graph = graph
        self._reduction = reduction
        self._partial_task = partial_task
        self._shared = add_value(graph, unique_name("reduction"), reduction)
        self._result_name = unique_name("reduced")
        self._partial_name = unique_name("partial")
        self._giant_name = unique_name("giant-partial")
        self._n_giant_pieces = 0

    def add_joined_chunk(self, chunk: int, members: Sequence[KeyedPiece]) -> None:
        """Add one task, which joins the pieces' points and reduces whole bags."""
        pieces, sources = zip(*members, strict=True)
        key = (self._result_name, chunk, 0)
        add_task(self._graph, key, _reduce_joined, self._shared, *sources, pieces=pieces)

    def add_combined_chunk(
        self, chunk: int, members: Sequence[KeyedPiece], is_giant: np.ndarray | None = None
    ) -> None:
        """Add a task for each piece's partial rows, and one that combines and finishes them."""
        keys = []
        for position, (piece, source) in enumerate(members):
            key: Key = (self._partial_name, chunk, position)
            if is_giant is not None and piece.n_bags == 1 and is_giant[piece.first_bag]:
                key = (self._giant_name, self._n_giant_pieces, 0)
                self._n_giant_pieces += 1
            add_task(self._graph, key, self._partial_task, self._shared, source, piece=piece)
            keys.append(key)
        first_bag = members[0][0].first_bag
        first_rows = [piece.first_bag - first_bag for piece, _ in members]
        key = (self._result_name, chunk, 0)
        add_task(self._graph, key, _combine_and_finish, self._shared, *keys, first_rows=first_rows)

    def result(self, row_chunks: tuple[int, ...]) -> ReducedBags:
        reduction = self._reduction
        chunks = (row_chunks, (reduction.width,))
        values = array_of(self._graph, self._result_name, chunks, reduction.dtype)
        if not self._n_giant_pieces:
            return ReducedBags(values)
        chunks = ((1,) * self._n_giant_pieces, (reduction.partial_width or reduction.width,))
        return ReducedBags(values, array_of(self._graph, self._giant_name, chunks, np.float64))


def _partial_of_block(reduction: BagReduction, chunk: Chunk, piece: Piece) -> np.ndarray:
    return reduction.partial(piece.block(chunk))


def _partial_of_value(reduction: BagReduction, value: object, piece: Piece) -> np.ndarray:
    return reduction.partial(piece, value)


def _finish(reduction: BagReduction, rows: np.ndarray) -> np.ndarray:
    return reduction.finish(rows).astype(reduction.dtype, copy=False)


def _reduce_joined(reduction: BagReduction, *chunks: Chunk, pieces: Sequence[Piece]) -> np.ndarray:
    return reduction.apply(joined_block(*chunks, pieces=pieces))


def _combine_and_finish(
    reduction: BagReduction, *partials: np.ndarray, first_rows: Sequence[int]
) -> np.ndarray:
    """Make one chunk of the result from its pieces' partial rows.

    ``first_rows`` has the row of the chunk at which each piece begins.
    """
    if len(partials) == 1:
        return _finish(reduction, partials[0])
    shape = (first_rows[-1] + len(partials[-1]), partials[0].shape[1])
    rows = np.empty(shape, np.result_type(*{partial.dtype for partial in partials}))
    # Only a piece's first and last bag can go on outside it.
    edge_parts = defaultdict(list)
    for first_row, partial in zip(first_rows, partials, strict=True):
        rows[first_row : first_row + len(partial)] = partial
        for edge in {0, len(partial) - 1}:
            edge_parts[first_row + edge].append(partial[edge])
    for row, parts in edge_parts.items():
        if len(parts) > 1:
            rows[row] = reduction.combine(np.array(parts, np.float64))
    return _finish(reduction, rows)


# Pools


class Pools(Protocol):
    """Up to 32,767 pools, and the one that each row goes into."""

    @property
    def count(self) -> int: ...

    def assign(self, piece: Piece, first_row: int) -> np.ndarray:
        """Give the pool of each of a piece's rows, or −1 to leave the row out.

        ``first_row`` is the number of rows in all the earlier pieces.
        """


@dataclass(frozen=True)
class RandomBatches:
    """Deals rows into ``n_dealt`` batches, of which the first ``count`` are kept.

    A row's batch comes from a hash of its number. It is thus random, so sorted data is no trap,
    yet does not depend on the chunking.
    """

    count: int
    n_dealt: int
    salt: int

    def assign(self, piece: Piece, first_row: int) -> np.ndarray:
        hashes = _split_mix(np.arange(first_row, first_row + piece.n_rows), self.salt)
        batches = (hashes % np.uint64(self.n_dealt)).astype(np.int64)
        return np.where(batches < self.count, batches, -1)


@dataclass(frozen=True, eq=False)
class PoolsOfBags:
    """Puts all of bag i, in source order, into the pool ``bag_pools[i]``."""

    count: int
    bag_pools: np.ndarray

    def assign(self, piece: Piece, first_row: int) -> np.ndarray:
        return np.repeat(self.bag_pools[piece.first_bag : piece.last_bag + 1], piece.sizes)


@dataclass(frozen=True)
class _PooledSum:
    sums: Callable[[Block], np.ndarray]
    width: int
    pools: Pools


def pooled_means(
    bags: "Distributions",
    sums: Callable[[Block], np.ndarray],
    width: int,
    pools: Pools,
    stage: StageLike,
    identify: Identify | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Compute each pool's weighted mean of ``width`` features, and count its rows.

    ``bags`` are in source order, and each has a total weight of 1. ``sums`` gives Σ w · features
    over each bag of a block. The means are (pools, width), and an empty pool's are zero. With
    ``identify``, which tells ``sums`` from others, the pass can resume.
    """
    graph, pieces = bags.cut()
    name = unique_name("pooled")
    shared = add_value(graph, unique_name("pooled-sum"), _PooledSum(sums, width, pools))
    first_rows = offsets_of(np.array([piece.n_rows for piece, _ in pieces])).tolist()
    keys = [
        add_task(graph, (name, i), _sum_piece, shared, chunk, piece=piece, first_row=first_rows[i])
        for i, (piece, chunk) in enumerate(pieces)
    ]
    identify_pass = identify and (lambda: (identify(), bags.fingerprint(), pools, first_rows))
    totals, weights, counts = sum_blocks(graph, keys, stage, identify_pass)
    return totals / np.where(weights > 0, weights, 1)[:, None], counts


def _sum_piece(job: _PooledSum, chunk: Chunk, piece: Piece, first_row: int) -> list[np.ndarray]:
    """Sum the features, the weights and the number of rows of each pool, within one piece."""
    block = piece.block(chunk)
    # NumPy sorts 16-bit integers in linear time.
    pools = job.pools.assign(piece, first_row).astype(np.int16)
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
    """Take some rows of a block, as one bag."""
    return Block(
        block.points if block.words is not None else block.points.take(rows, axis=0),
        block.weights[rows],
        np.array([0, len(rows)]),
        None if block.covariances is None else block.covariances[rows],
        None if block.words is None else block.words[rows],
    )


def _split_mix(rows: np.ndarray, salt: int) -> np.ndarray:
    """Hash each row's number with SplitMix64."""
    state = rows.astype(np.uint64) + np.uint64(((salt + 1) << 40) % 2**64)
    state = state * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return state ^ (state >> np.uint64(31))
