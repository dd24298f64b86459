"""Exact kernel sums between collections, as tasks that each take a like number of pairs of points.

A *panel* is a run of rows, loaded once and then paired with many others. Panels never cross the
edge of a chunk of the result, and a giant bag takes several.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, product
from typing import Any, Self

import dask.array as da
import numpy as np

from kmedist.cluster.graphs import Graph, add_task, add_tree, array_of, even_chunks, unique_name
from kmedist.cluster.planning import CHUNK_BYTES
from kmedist.data import Distributions
from kmedist.data.pieces import Piece, joined_block
from kmedist.kernels import Block, Kernel
from kmedist.kernels.self_sums import pair_sums_by_stretch, symmetric_sums

_SECONDS_PER_TASK = 0.5
_FEWEST_PANELS, _MOST_PANELS = 6, 200


@dataclass(frozen=True)
class Panel:
    key: Any
    first_bag: int
    n_bags: int
    n_rows: int

    @property
    def last_bag(self) -> int:
        return self.first_bag + self.n_bags - 1


def panel_shape(data: Distributions, pair_seconds: float, most_bags: int) -> tuple[int, int]:
    """The most rows in a panel, and the bags in a chunk."""
    n, ideal = int(data.sizes.sum()), (_SECONDS_PER_TASK / pair_seconds) ** 0.5
    rows = max(min(ideal, max(ideal / 8, n / _FEWEST_PANELS)), n / _MOST_PANELS)
    rows = max(1, int(min(rows, CHUNK_BYTES // data.points.row_bytes)))
    # A little slack lets the bags of a chunk fit one panel, though their sizes vary.
    return rows + rows // 4, max(1, min(len(data), most_bags, round(rows * len(data) / n)))


@dataclass(frozen=True)
class Panels:
    """A collection in source order, as panels grouped by chunk."""

    graph: Graph
    by_chunk: list[list[Panel]]
    chunks: tuple[int, ...]

    @classmethod
    def of(cls, data: Distributions, most_rows: int, per_chunk: int) -> Self:
        graph, pieces = data.cut(np.arange(0, len(data), per_chunk), most_rows)
        name, by_chunk = unique_name("panel"), []
        for _, own in groupby(pieces, lambda each: each[0].first_bag // per_chunk):
            runs: list[list[tuple[Piece, Any]]] = []
            rows = most_rows
            for piece, source in own:
                if (rows := rows + piece.sizes.sum()) > most_rows:
                    runs.append([])
                    rows = piece.sizes.sum()
                runs[-1].append((piece, source))
            by_chunk.append([_add_panel(graph, name, run) for run in runs])
        return cls(graph, by_chunk, even_chunks(len(data), per_chunk))

    @property
    def all(self) -> list[Panel]:
        return [panel for chunk in self.by_chunk for panel in chunk]


def _add_panel(graph: Graph, name: str, run: list[tuple[Piece, Any]]) -> Panel:
    pieces, sources = zip(*run, strict=True)
    key = add_task(graph, (name, len(graph)), joined_block, *sources, pieces=pieces)
    first, last = pieces[0], pieces[-1]
    n_rows = sum(int(piece.sizes.sum()) for piece in pieces)
    return Panel(key, first.first_bag, last.first_bag + last.n_bags - first.first_bag, n_rows)


def plan_products(
    left: Panels, right: Panels, kernel: Kernel, stretches: Sequence[float], dtype: str
) -> da.Array:
    """Inner products of embeddings, as lazy (stretches, m, n).

    If ``right`` is ``left``, only the chunks on and above the diagonal are planned, and the diagonal itself is
    left incomplete: it is the self-kernels, which are computed apart.
    """
    graph, name, pair_name = left.graph | right.graph, unique_name("products"), unique_name("pairs")
    for (i, rows), (j, columns) in product(enumerate(left.by_chunk), enumerate(right.by_chunk)):
        if right is left and j < i:
            continue
        on_diagonal, keys = right is left and i == j, []
        shape, corner = (left.chunks[i], right.chunks[j]), (rows[0].first_bag, columns[0].first_bag)
        for (a, p), (b, q) in product(enumerate(rows), enumerate(columns)):
            if on_diagonal and (b < a or (p.first_bag == q.last_bag and (a, b) != (0, 0))):
                continue
            options = {"kernel": kernel, "stretches": stretches, "dtype": dtype, "shape": shape}
            place = {
                "at": (p.first_bag - corner[0], q.first_bag - corner[1]),
                "mirror": on_diagonal,
            }
            inputs = [p.key] if p is q else [p.key, q.key]
            keys.append(
                add_task(graph, (pair_name, i, j, a, b), _pair, *inputs, **options, **place)
            )
        add_task(graph, (name, 0, i, j), _Patches.dense, add_tree(graph, keys, _Patches.joined, 16))
    return array_of(graph, name, ((len(stretches),), left.chunks, right.chunks), np.float64)


@dataclass(frozen=True)
class _Patches:
    """Parts of one chunk, each with its corner. A giant bag's part is one row, so they stay apart while small."""

    shape: tuple[int, ...]
    parts: list[tuple[tuple[int, int], np.ndarray]]

    def joined(*many: "_Patches") -> "_Patches":
        joined = _Patches(many[0].shape, [part for each in many for part in each.parts])
        too_large = sum(values[0].size for _, values in joined.parts) > np.prod(joined.shape)
        return _Patches(joined.shape, [((0, 0), joined.dense())]) if too_large else joined

    def dense(self) -> np.ndarray:
        first = self.parts[0][1]
        if len(self.parts) == 1 and first.shape[1:] == self.shape:
            return first
        chunk = np.zeros((len(first), *self.shape))
        for (top, side), values in self.parts:
            chunk[:, top : top + values.shape[1], side : side + values.shape[2]] += values
        return chunk


def _pair(
    *blocks: Block,
    kernel: Kernel,
    stretches: Sequence[float],
    dtype: str,
    shape: Any,
    at: tuple[int, int],
    mirror: bool,
) -> _Patches:
    if len(blocks) == 1:
        alone = blocks[0].n_bags == 1
        return _Patches(
            shape,
            [
                (
                    at,
                    np.zeros((len(stretches), 1, 1))
                    if alone
                    else symmetric_sums(kernel, blocks[0], stretches, dtype),
                )
            ],
        )
    sums = pair_sums_by_stretch(kernel, blocks[0], blocks[1], stretches, dtype)
    return _Patches(
        shape, [(at, sums), *([((at[1], at[0]), sums.transpose(0, 2, 1))] if mirror else [])]
    )
