"""The rows behind bags and Gaussians, and how they are cut into the pieces that tasks take.

A *chunk* is a run of rows of a Dask or Zarr array. A *piece* is some consecutive bags' rows within
one chunk: a giant bag spreads over many pieces, and tiny bags share few. A task turns its piece
into a ``Block``, which is what every formula takes.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self, TypeAlias

import dask.array as da
import numpy as np

from kmedist.compute.execution import run_each
from kmedist.compute.graphs import (
    Graph,
    Key,
    add_task,
    add_value,
    graph_of,
    in_row_blocks,
    map_rows,
    row_key,
    unique_name,
)
from kmedist.compute.planning import chunk_rows
from kmedist.data.checks import check_covariances, check_point_weights, check_points
from kmedist.data.conversion import Conversion
from kmedist.hashing import fingerprint
from kmedist.kernels import Block
from kmedist.kernels.blocks import join_blocks
from kmedist.store.columns import Column
from kmedist.store.generation import Generation
from kmedist.typing import Array

# A Dask array with no more blocks than this keeps them, however small they are.
_FEW_BLOCKS = 64
# The arrays that ``Points`` may have, besides kept columns, and the names of their dimensions.
DIMENSIONS = {
    "samples": ("point", "column"),
    "words": ("point",),
    "weights": ("point",),
    "covariances": ("point", "column", "other_column"),
    "events": ("point", "field"),
    "source_rows": ("point",),
}

# One chunk of the rows of ``Points``: its arrays by name, and any vocabulary.
Chunk: TypeAlias = dict[str, np.ndarray]
# A piece, and the key in a graph of the chunk that it lies in.
KeyedPiece: TypeAlias = tuple["Piece", Key]


@dataclass(frozen=True, eq=False)
class Points:
    """The arrays that have a row for each point, and where those rows come from.

    Attributes
    ----------
    arrays
        Each is NumPy or Dask, and ``DIMENSIONS`` lists their names. There are either ``samples``,
        or ``words`` that index the ``vocabulary``.
    files
        The name and number of rows of each file. The array ``source_rows`` counts rows through
        them; without it, the points are still in that order.
    identity
        A fingerprint, where one is known without reading the values.
    kept
        The names of the columns that are only carried along, as ``kept_0``, ``kept_1`` and so on.
    input_paths
        The files or stores that the points were read from.
    input_stamps
        For files, what tells whether each has changed since.
    """

    arrays: Mapping[str, Any]
    vocabulary: np.ndarray | None = None
    files: tuple[tuple[str, int], ...] = ()
    identity: str | None = None
    kept: tuple[str, ...] = ()
    input_paths: tuple[str, ...] = ()
    input_stamps: tuple[str, ...] = ()

    @property
    def essential(self) -> list[str]:
        """The arrays that kernels need."""
        return [name for name in self.arrays if name in DIMENSIONS and name != "source_rows"]

    def has(self, name: str) -> bool:
        return name in self.arrays

    @property
    def coordinates(self) -> Any:
        """The array that has the d columns."""
        return self.arrays["samples"] if self.vocabulary is None else self.vocabulary

    @property
    def is_lazy(self) -> bool:
        return any(isinstance(array, da.Array) for array in self.arrays.values())

    @property
    def _widest(self) -> Array:
        """The largest array, which decides how all are cut into blocks."""
        return max(self.arrays.values(), key=lambda array: array.nbytes)

    @property
    def row_bytes(self) -> int:
        return self._widest.nbytes // max(1, len(self._widest))

    def array(self, name: str) -> Any:
        """Give one of the arrays. ``source_rows`` is made up if the points are in file order."""
        if name != "source_rows" or name in self.arrays:
            return self.arrays[name]
        if self.is_lazy:
            return da.arange(len(self._widest), chunks=(row_chunks(self._widest),))
        return np.arange(len(self._widest))

    def chunked(self, name: str) -> da.Array:
        """Give one of the arrays as a Dask array, in the same blocks of rows as the others."""
        return in_row_blocks(self.array(name), row_chunks(self._widest))

    def chunk_tasks(self) -> tuple[Graph, list[Key], da.Array]:
        """Build a graph with a task for each ``Chunk``.

        Return the graph, the tasks' keys in order, and one of the chunked arrays, for its bounds.
        """
        arrays = {name: self.chunked(name) for name in self.essential}
        graph = graph_of(*arrays.values())
        task = unique_name("chunk")
        names = list(arrays)
        shared_keys = []
        if self.has("words"):
            names.append("vocabulary")
            shared_keys.append(add_value(graph, unique_name("vocabulary"), self.vocabulary))
        first_array = next(iter(arrays.values()))
        keys = []
        for chunk in range(first_array.numblocks[0]):
            inputs = [row_key(array, chunk) for array in arrays.values()]
            keys.append(
                add_task(graph, (task, chunk), _name_arrays, *inputs, *shared_keys, names=names)
            )
        return graph, keys, first_array

    def identity_after(self, change: object) -> str | None:
        """Derive the identity after a change that is given in plain values. None stays None."""
        return fingerprint(self.identity, change) if self.identity else None

    def with_samples(self, samples: Array, identity: str | None) -> Self:
        return replace(self, arrays={**self.arrays, "samples": samples}, identity=identity)

    def converted(self, conversion: Conversion) -> Self:
        """Preprocess the samples in another way, lazily, as a job reads each chunk."""
        samples = self.chunked("samples")
        width = len(conversion.sources)
        samples = map_rows(samples, Conversion.apply, conversion, width, samples.dtype)
        return self.with_samples(samples, self.identity_after(conversion.description))

    def with_column_order(self, order: list[int]) -> Self:
        """Pick the columns at these positions, on every axis that runs over columns."""
        arrays = dict(self.arrays)
        for name in arrays.keys() & {"samples", "covariances"}:
            if arrays[name].ndim >= 2:
                arrays[name] = arrays[name][:, order]
            if arrays[name].ndim == 3:
                arrays[name] = arrays[name][:, :, order]
        vocabulary = None if self.vocabulary is None else self.vocabulary[:, order]
        identity = self.identity_after(order)
        return replace(self, arrays=arrays, vocabulary=vocabulary, identity=identity)

    def shifted(self, shift: np.ndarray) -> Self:
        """Add a (d,) vector to every point."""
        if self.vocabulary is None:
            return self.with_samples(self.arrays["samples"] + shift, identity=None)
        return replace(self, vocabulary=self.vocabulary + shift, identity=None)

    @classmethod
    def from_store(cls, stored: Generation, prefix: str = "") -> Self:
        """Open the stored arrays lazily. Only the vocabulary is read."""
        members = {
            name.removeprefix(prefix): array
            for name, array in stored.arrays.items()
            if name.startswith(prefix)
        }
        arrays = {
            name: array.to_dask()
            for name, array in members.items()
            if name in DIMENSIONS or name.startswith("kept_")
        }
        return cls(
            arrays,
            vocabulary=members["vocabulary"].read() if "vocabulary" in members else None,
            files=tuple((name, count) for name, count in stored.attributes[f"{prefix}files"]),
            identity=stored.attributes["fingerprint"],
            kept=tuple(stored.attributes[f"{prefix}kept"]),
        )

    def fingerprint(self) -> str:
        """Return the identity if there is one, or else hash all the values."""
        if self.identity:
            return self.identity
        contents = {name: content_fingerprint(array) for name, array in self.arrays.items()}
        return fingerprint(contents, self.vocabulary)


def _name_arrays(*arrays: np.ndarray, names: list[str]) -> dict[str, np.ndarray]:
    return dict(zip(names, arrays, strict=True))


def row_chunks(array: Array) -> tuple[int, ...] | int:
    """Choose the rows per block. A Dask array keeps its own, unless they are too small."""
    row_bytes = array.dtype.itemsize * math.prod(array.shape[1:])
    wanted = chunk_rows(len(array), row_bytes)
    if not isinstance(array, da.Array):
        return wanted
    if array.numblocks[0] <= _FEW_BLOCKS or 16 * max(array.chunks[0]) >= wanted:
        return array.chunks[0]
    return wanted


def content_fingerprint(array: Array) -> str:
    """Hash an array's values. A Dask array's name may stay the same when a file changes."""
    if not isinstance(array, da.Array):
        return fingerprint(array)
    blocks = in_row_blocks(array, row_chunks(array))
    return fingerprint(run_each(fingerprint, blocks, "Fingerprinting"))


def file_and_row(
    files: tuple[tuple[str, int], ...], rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Find the file of each of some rows, and its place in that file, from 1.

    ``files`` has each file's name and number of rows, and ``rows`` count through them all from 0.
    A row of −1, which pads an empty bag, has no file and the place 0.
    """
    names = np.array([*(name for name, _ in files), ""], object)
    bounds = offsets_of(np.array([count for _, count in files]))
    within = np.searchsorted(bounds, rows, side="right") - 1
    return names[within], np.where(rows < 0, 0, rows - bounds[within] + 1)


# Pieces


def offsets_of(sizes: np.ndarray) -> np.ndarray:
    """Turn the sizes of m consecutive runs into their m + 1 boundaries."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, dtype=np.int64, out=offsets[1:])
    return offsets


def rows_of(starts: np.ndarray, sizes: np.ndarray) -> slice | np.ndarray:
    """Index the rows of some runs. Runs that adjoin give a slice, so that nothing is copied."""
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
        """Pickle compactly, since a job's pieces together describe every bag."""
        gaps = self.starts - offsets_of(self.sizes)[:-1]
        arrays = [_narrow(values) for values in (gaps, self.sizes, self.totals)]
        return _unpickle_piece, (self.chunk, self.first_bag, *arrays, self.ids, self.columns)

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
        """Take this piece's rows from a chunk of any array."""
        return np.asarray(chunk)[rows_of(self.starts, self.sizes)]

    def checked(self, chunk: np.ndarray, name: str) -> np.ndarray:
        """Take this piece's rows from a chunk of the named array, and refuse bad values."""
        rows = self.take(chunk)
        if name == "samples":
            check_points(rows, self.sizes, self.ids, self.columns)
        elif name == "covariances":
            check_covariances(rows, self.ids)
        return rows

    def shares(self, weights: np.ndarray | None) -> np.ndarray:
        """Normalise this piece's weights, so that they sum to 1 over each whole bag."""
        if weights is None:
            return np.repeat(1 / self.totals, self.sizes)
        return self.take(weights) / np.repeat(self.totals, self.sizes)

    def block(self, chunk: Chunk) -> Block:
        """Make this piece's rows of a chunk into a checked ``Block``."""
        rows = {
            name: self.checked(chunk[name], name)
            for name in ("samples", "covariances", "words", "events")
            if name in chunk
        }
        points = rows.pop("samples") if "samples" in rows else chunk["vocabulary"]
        return Block(points, self.shares(chunk.get("weights")), offsets_of(self.sizes), **rows)

    def weight_summary(self, chunk: np.ndarray) -> np.ndarray:
        """Check the weights, and give each bag's sum, least and greatest here, as (bags, 3)."""
        weights = self.take(chunk).astype(np.float64, copy=False)
        offsets = offsets_of(self.sizes)
        check_point_weights(weights, offsets, self.ids)
        ufuncs = (np.add, np.minimum, np.maximum)
        return np.column_stack([ufunc.reduceat(weights, offsets[:-1]) for ufunc in ufuncs])


def _narrow(values: np.ndarray) -> np.ndarray:
    """Cast whole numbers to the smallest type that holds them. Of equal ones, keep one."""
    if values.dtype.kind != "i" or not len(values):
        return values
    if (values == values[0]).all():
        return values[:1]
    return values.astype(np.min_scalar_type(-1 - np.abs(values).max()))


def _unpickle_piece(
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
    """Combine the (parts, 3) rows of ``Piece.weight_summary`` into that of their whole bag."""
    totals, least, greatest = parts.T
    return np.array([np.cumsum(totals)[-1], least.min(), greatest.max()])


def joined_block(*chunks: Chunk, pieces: Sequence[Piece]) -> Block:
    """Join consecutive pieces into one block, given each piece's chunk."""
    blocks = [piece.block(chunk) for piece, chunk in zip(pieces, chunks, strict=True)]
    return join_blocks(blocks, [piece.first_bag for piece in pieces])


def cut_bags(
    starts: np.ndarray,
    sizes: np.ndarray,
    chunk_bounds: np.ndarray,
    bag_cuts: np.ndarray,
    max_rows: int,
) -> list[tuple[int, slice, np.ndarray, np.ndarray]]:
    """Cut bags that are in source order into the runs of rows that become pieces.

    ``starts`` and ``sizes`` give each bag's rows. Cuts fall at each of the ``chunk_bounds``, before
    each bag in ``bag_cuts``, and wherever a piece would exceed ``max_rows``. Return, for each
    piece, its chunk, a slice of the bags, and their starts within the chunk and their sizes.
    """
    # Cuts are placed among these bags' rows laid end to end, which may skip rows of the source.
    offsets = offsets_of(sizes)
    edge_bags = np.maximum(np.searchsorted(starts, chunk_bounds, side="right") - 1, 0)
    edges = offsets[edge_bags] + np.clip(chunk_bounds - starts[edge_bags], 0, sizes[edge_bags])
    row_type = np.int32 if np.diff(chunk_bounds).max() < 2**31 else np.int64
    pieces = []
    for start, stop in pairwise(np.unique(np.concatenate([edges, offsets[bag_cuts]]))):
        n_pieces = -(-(stop - start) // max_rows)
        for low, high in pairwise(start + (stop - start) * np.arange(n_pieces + 1) // n_pieces):
            first_bag = int(np.searchsorted(offsets, low, side="right")) - 1
            bags = slice(first_bag, int(np.searchsorted(offsets, high)))
            inside = np.clip(offsets[bags.start : bags.stop + 1], low, high)
            source_rows = starts[bags] + inside[:-1] - offsets[bags]
            chunk = int(np.searchsorted(chunk_bounds, source_rows[0], side="right")) - 1
            within_chunk = (source_rows - chunk_bounds[chunk]).astype(row_type)
            pieces.append((chunk, bags, within_chunk, np.diff(inside).astype(row_type)))
    return pieces
