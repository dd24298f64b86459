"""Exact kernel sums between collections, as tasks that each take a like number of pairs of points.

A *panel* is a run of rows that is loaded once, and then paired with many others. Panels never cross
the edge of a chunk of the result, and a giant bag takes several. Bags are ragged, so this graph is
built by hand and not from Dask's array operations.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby, product
from typing import Self

import dask.array as da
import numpy as np

from kmedist.compute.graphs import (
    Graph,
    Key,
    add_task,
    add_tree,
    array_of,
    even_chunks,
    unique_name,
)
from kmedist.compute.planning import CHUNK_BYTES
from kmedist.data import Distributions
from kmedist.data.points import KeyedPiece, joined_block
from kmedist.kernels import Block, Kernel
from kmedist.kernels.self_sums import symmetric_sums

_SECONDS_PER_TASK = 0.5
_MIN_PANELS = 6
_MAX_PANELS = 200
_PATCHES_JOINED_AT_ONCE = 16


@dataclass(frozen=True)
class Panel:
    """The key of a ``Block`` in a graph, and the bags that it holds in whole or in part."""

    key: Key
    first_bag: int
    last_bag: int


def panel_shape(data: Distributions, pair_seconds: float, max_bags: int) -> tuple[int, int]:
    """Choose the most rows in a panel, and the number of bags in a chunk of the result.

    ``pair_seconds`` is the cost of one pair of rows, and ``max_bags`` limits the bags in a chunk.
    """
    n_rows = int(data.sizes.sum())
    ideal_rows = (_SECONDS_PER_TASK / pair_seconds) ** 0.5
    # A small job takes shorter tasks, so that several threads share it, and a huge one longer.
    target_rows = min(ideal_rows, max(ideal_rows / 8, n_rows / _MIN_PANELS))
    target_rows = max(target_rows, n_rows / _MAX_PANELS)
    panel_rows = max(1, int(min(target_rows, CHUNK_BYTES // data.points.row_bytes)))
    per_chunk = max(1, min(len(data), max_bags, round(panel_rows * len(data) / n_rows)))
    # A little slack lets the bags of a chunk fit one panel, though their sizes vary.
    return panel_rows + panel_rows // 4, per_chunk


@dataclass(frozen=True)
class Panels:
    """A collection in source order, cut into panels.

    ``graph`` has the tasks that load the panels. ``by_chunk`` lists the panels of each chunk of the
    result, and ``chunks`` counts each chunk's bags.
    """

    graph: Graph
    by_chunk: list[list[Panel]]
    chunks: tuple[int, ...]

    @classmethod
    def from_bags(cls, data: Distributions, max_rows: int, per_chunk: int) -> Self:
        """Cut bags into chunks of ``per_chunk``, and those into panels of up to ``max_rows``."""
        graph, pieces = data.cut(np.arange(0, len(data), per_chunk), max_rows)
        name = unique_name("panel")
        by_chunk = [
            [_add_panel(graph, name, run) for run in _runs(members, max_rows)]
            for _, members in groupby(pieces, lambda keyed: keyed[0].first_bag // per_chunk)
        ]
        return cls(graph, by_chunk, even_chunks(len(data), per_chunk))

    @property
    def all(self) -> list[Panel]:
        return [panel for chunk in self.by_chunk for panel in chunk]


def _runs(pieces: Iterable[KeyedPiece], max_rows: int) -> list[list[KeyedPiece]]:
    """Gather consecutive pieces into runs of at most ``max_rows`` rows."""
    runs: list[list[KeyedPiece]] = []
    n_rows = 0
    for piece, source in pieces:
        if not runs or n_rows + piece.n_rows > max_rows:
            runs.append([])
            n_rows = 0
        runs[-1].append((piece, source))
        n_rows += piece.n_rows
    return runs


def _add_panel(graph: Graph, name: str, run: list[KeyedPiece]) -> Panel:
    """Add the task that joins a run of pieces into one block."""
    pieces, sources = zip(*run, strict=True)
    key = add_task(graph, (name, len(graph)), joined_block, *sources, pieces=pieces)
    return Panel(key, pieces[0].first_bag, pieces[-1].last_bag)


def plan_products(
    left: Panels, right: Panels, kernel: Kernel, scales: Sequence[float], dtype: str
) -> da.Array:
    """Plan the (scales, m, n) inner products between the embeddings of two collections' bags.

    If ``right`` is ``left``, only the chunks on and above the diagonal are planned, and the
    diagonal itself is left incomplete: it is the self-kernels, which are computed apart.
    """
    graph = left.graph | right.graph
    name = unique_name("products")
    pair_name = unique_name("pairs")
    for (i, rows), (j, columns) in product(enumerate(left.by_chunk), enumerate(right.by_chunk)):
        if right is left and j < i:
            continue
        on_diagonal = right is left and i == j
        sum_pair = partial(
            _sum_pair,
            kernel=kernel,
            scales=scales,
            dtype=dtype,
            shape=(left.chunks[i], right.chunks[j]),
            mirror=on_diagonal,
        )
        keys = []
        for a, b in _pairs_to_sum(rows, columns, on_diagonal):
            corner = (
                rows[a].first_bag - rows[0].first_bag,
                columns[b].first_bag - columns[0].first_bag,
            )
            inputs = [rows[a].key] if rows[a] is columns[b] else [rows[a].key, columns[b].key]
            keys.append(add_task(graph, (pair_name, i, j, a, b), sum_pair, *inputs, corner=corner))
        patches = add_tree(graph, keys, _join_patches, _PATCHES_JOINED_AT_ONCE)
        add_task(graph, (name, 0, i, j), _Patches.dense, patches)
    return array_of(graph, name, ((len(scales),), left.chunks, right.chunks), np.float64)


def _pairs_to_sum(
    rows: list[Panel], columns: list[Panel], on_diagonal: bool
) -> Iterator[tuple[int, int]]:
    """Yield the positions in ``rows`` and ``columns`` of the pairs that one chunk needs."""
    for a, b in product(range(len(rows)), range(len(columns))):
        # Pairs within one bag belong to its self-kernel. The first stays, so no chunk is empty.
        is_within_bag = rows[a].first_bag == columns[b].last_bag and (a, b) != (0, 0)
        if not on_diagonal or (a <= b and not is_within_bag):
            yield a, b


@dataclass(frozen=True)
class _Patches:
    """Parts of one chunk of the given shape, each with the position of its corner."""

    shape: tuple[int, int]
    parts: list[tuple[tuple[int, int], np.ndarray]]

    def dense(self) -> np.ndarray:
        """Add the parts up into a (scales, rows, columns) chunk."""
        _, first = self.parts[0]
        if len(self.parts) == 1 and first.shape[1:] == self.shape:
            return first
        chunk = np.zeros((len(first), *self.shape))
        for (row, column), values in self.parts:
            chunk[:, row : row + values.shape[1], column : column + values.shape[2]] += values
        return chunk


def _join_patches(*many: _Patches) -> _Patches:
    """Merge patches of one chunk, and make them dense once that takes less memory.

    A giant bag's patch is a single row, so many of those are smaller than their chunk.
    """
    joined = _Patches(many[0].shape, [part for patches in many for part in patches.parts])
    if sum(values[0].size for _, values in joined.parts) <= np.prod(joined.shape):
        return joined
    return _Patches(joined.shape, [((0, 0), joined.dense())])


def _sum_pair(
    left: Block,
    right: Block | None = None,
    *,
    kernel: Kernel,
    scales: Sequence[float],
    dtype: str,
    shape: tuple[int, int],
    corner: tuple[int, int],
    mirror: bool,
) -> _Patches:
    """Sum the kernel between the bags of two panels, or within ``left`` if ``right`` is None.

    The result is a patch at ``corner`` of a chunk of the given ``shape``. ``mirror`` adds its
    transpose too, for a chunk on the diagonal.
    """
    if right is None:
        if left.n_bags == 1:
            sums = np.zeros((len(scales), 1, 1))
        else:
            sums = symmetric_sums(kernel, left, scales, dtype)
        return _Patches(shape, [(corner, sums)])
    sums = kernel.pair_sums_at_scales(left, right, scales, dtype)
    parts = [(corner, sums)]
    if mirror:
        parts.append(((corner[1], corner[0]), sums.transpose(0, 2, 1)))
    return _Patches(shape, parts)
