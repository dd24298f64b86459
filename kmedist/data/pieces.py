"""Cutting bags into pieces by rows: a giant bag spreads over many, and tiny bags share few."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from kmedist.compute.graphs import Key
from kmedist.data.checks import check_covariances, check_point_weights, check_points
from kmedist.kernels import Block
from kmedist.kernels.blocks import join_blocks
from kmedist.store.columns import Column

# One chunk of the rows of ``Points``: its arrays by name, and any vocabulary.
Chunk: TypeAlias = dict[str, np.ndarray]
# A piece, and the key in a graph of the chunk that it lies in.
KeyedPiece: TypeAlias = tuple["Piece", Key]


def offsets_of(sizes: np.ndarray) -> np.ndarray:
    """Where each of some consecutive runs begins, and last where they end."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, dtype=np.int64, out=offsets[1:])
    return offsets


def rows_of(starts: np.ndarray, sizes: np.ndarray) -> slice | np.ndarray:
    """The rows of some runs: a slice where they adjoin, so that nothing is copied."""
    if len(starts) and np.array_equal(starts[1:], (starts + sizes)[:-1]):
        return slice(int(starts[0]), int(starts[-1] + sizes[-1]))
    offsets = offsets_of(sizes)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], sizes)


@dataclass(frozen=True, eq=False)
class Piece:
    """Consecutive bags' rows within one chunk of the source.

    The first and last bag may go on outside it. ``starts`` and ``sizes`` give each bag's rows
    within the chunk, and ``totals`` its sum of weights over the whole bag.
    """

    chunk: int
    first_bag: int
    starts: np.ndarray
    sizes: np.ndarray
    ids: Column
    totals: np.ndarray
    columns: tuple[str, ...] | None

    def __reduce__(self) -> tuple[Any, ...]:
        """A job sends a piece for every bag, so what follows from the sizes is left out."""
        gaps = self.starts - offsets_of(self.sizes)[:-1]
        arrays = [_narrowed(values) for values in (gaps, self.sizes, self.totals)]
        return _piece_again, (self.chunk, self.first_bag, *arrays, self.ids, self.columns)

    @property
    def n_bags(self) -> int:
        return len(self.sizes)

    @property
    def last_bag(self) -> int:
        return self.first_bag + self.n_bags - 1

    @property
    def n_rows(self) -> int:
        return int(self.sizes.sum())

    def take(self, chunk: np.ndarray) -> np.ndarray:
        """This piece's rows of a chunk of any array."""
        return np.asarray(chunk)[rows_of(self.starts, self.sizes)]

    def checked(self, chunk: np.ndarray, name: str) -> np.ndarray:
        """This piece's rows of a chunk of the named array. A bad value is refused by its bag."""
        rows = self.take(chunk)
        if name == "samples":
            check_points(rows, self.sizes, self.ids, self.columns)
        elif name == "covariances":
            check_covariances(rows, self.ids)
        return rows

    def shares(self, weights: np.ndarray | None) -> np.ndarray:
        """This piece's normalised weights, which sum to 1 over each whole bag."""
        if weights is None:
            return np.repeat(1 / self.totals, self.sizes)
        return self.take(weights) / np.repeat(self.totals, self.sizes)

    def block(self, chunk: Chunk) -> Block:
        """This piece's rows of a chunk of ``Points``, checked and ready for the formulas."""
        rows = {
            name: self.checked(chunk[name], name)
            for name in ("samples", "covariances", "words")
            if name in chunk
        }
        points = rows.pop("samples") if "samples" in rows else chunk["vocabulary"]
        return Block(points, self.shares(chunk.get("weights")), offsets_of(self.sizes), **rows)

    def weight_summary(self, chunk: np.ndarray) -> np.ndarray:
        """Each bag's sum, least and greatest weight here, as (bags, 3)."""
        weights = self.take(chunk).astype(np.float64, copy=False)
        offsets = offsets_of(self.sizes)
        check_point_weights(weights, offsets, self.ids)
        ufuncs = (np.add, np.minimum, np.maximum)
        return np.column_stack([ufunc.reduceat(weights, offsets[:-1]) for ufunc in ufuncs])


def _narrowed(values: np.ndarray) -> np.ndarray:
    """Whole numbers in the smallest type that holds them, or just the first if all are equal."""
    if values.dtype.kind != "i" or not len(values):
        return values
    if (values == values[0]).all():
        return values[:1]
    return values.astype(np.min_scalar_type(-1 - np.abs(values).max()))


def _piece_again(
    chunk: int,
    first_bag: int,
    gaps: np.ndarray,
    sizes: np.ndarray,
    totals: np.ndarray,
    ids: Column,
    columns: tuple[str, ...] | None,
) -> Piece:
    sizes = np.broadcast_to(sizes, len(ids)).astype(np.int64)
    starts = offsets_of(sizes)[:-1] + gaps
    totals = np.broadcast_to(totals, len(ids)).astype(np.float64)
    return Piece(chunk, first_bag, starts, sizes, ids, totals, columns)


def combine_weight_summaries(parts: np.ndarray) -> np.ndarray:
    """The ``Piece.weight_summary`` of a bag, from those of its parts."""
    totals, least, greatest = parts.T
    return np.array([np.cumsum(totals)[-1], least.min(), greatest.max()])


def joined_block(*chunks: Chunk, pieces: Sequence[Piece]) -> Block:
    """Consecutive pieces as one block, given each piece's chunk."""
    blocks = [piece.block(chunk) for piece, chunk in zip(pieces, chunks, strict=True)]
    return join_blocks(blocks, [piece.first_bag for piece in pieces])


def cut(
    starts: np.ndarray,
    sizes: np.ndarray,
    chunk_bounds: np.ndarray,
    bag_cuts: np.ndarray,
    most_rows: int,
) -> list[tuple[int, slice, np.ndarray, np.ndarray]]:
    """Cut bags in source order at each chunk's edge, before each of ``bag_cuts``, and to size.

    Returns, for each piece: its chunk, its bags, and their starts within the chunk and sizes.
    """
    # Cuts are placed among these bags' rows laid end to end, which may skip rows of the source.
    offsets = offsets_of(sizes)
    edge_bags = np.maximum(np.searchsorted(starts, chunk_bounds, side="right") - 1, 0)
    edges = offsets[edge_bags] + np.clip(chunk_bounds - starts[edge_bags], 0, sizes[edge_bags])
    row_type = np.int32 if np.diff(chunk_bounds).max() < 2**31 else np.int64
    pieces = []
    for start, stop in pairwise(np.unique(np.concatenate([edges, offsets[bag_cuts]]))):
        n_pieces = -(-(stop - start) // most_rows)
        for low, high in pairwise(start + (stop - start) * np.arange(n_pieces + 1) // n_pieces):
            first_bag = int(np.searchsorted(offsets, low, side="right")) - 1
            bags = slice(first_bag, int(np.searchsorted(offsets, high)))
            inside = np.clip(offsets[bags.start : bags.stop + 1], low, high)
            source_rows = starts[bags] + inside[:-1] - offsets[bags]
            chunk = int(np.searchsorted(chunk_bounds, source_rows[0], side="right")) - 1
            within_chunk = (source_rows - chunk_bounds[chunk]).astype(row_type)
            pieces.append((chunk, bags, within_chunk, np.diff(inside).astype(row_type)))
    return pieces
