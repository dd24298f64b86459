"""The embedding job as a graph: sum each piece, combine the pieces of a chunk of bags, and finish."""

from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np

from kmedist.cluster.graphs import (
    add_task,
    add_value,
    array_of,
    even_chunks,
    in_row_blocks,
    unique_name,
)
from kmedist.cluster.planning import CHUNK_BYTES
from kmedist.data import Distributions
from kmedist.data.pieces import Piece, joined_block
from kmedist.features import FeatureMap

# A bag that takes more tasks than this has its partial sums checkpointed.
_GIANT_TASKS = 4


def plan_embedding(bags: Distributions, features: FeatureMap) -> tuple[da.Array, da.Array | None]:
    """The lazy (bags, features) matrix in regular chunks, and the partial sums of any giant bags."""
    bags, restore = bags.in_source_order()
    row_bytes = features.n_components * np.dtype(features.dtype).itemsize
    task_rows = bags.task_rows
    per_chunk = max(
        1, min(len(bags), CHUNK_BYTES // row_bytes, round(task_rows / bags.sizes.mean()))
    )
    graph, pieces = bags.cut(np.arange(0, len(bags), per_chunk))
    shared = add_value(graph, unique_name("features"), features)
    sums, giant, name = unique_name("sums"), unique_name("giant-sums"), unique_name("embed")
    chunks, is_giant = even_chunks(len(bags), per_chunk), bags.sizes > _GIANT_TASKS * task_rows
    parts: list[list[tuple[Piece, Any]]] = [[] for _ in chunks]
    for piece, source in pieces:
        parts[piece.first_bag // per_chunk].append((piece, source))
    # Where bags are smaller than their embeddings, it is the points that are joined.
    joins_points, n_giant = bags.sizes.mean() * bags.points.row_bytes < row_bytes, 0
    for chunk, own in enumerate(parts):
        own_pieces, sources = zip(*own, strict=True)
        if (
            joins_points
            and len(own) <= 2
            and not any(is_giant[piece.first_bag] for piece in own_pieces)
        ):
            add_task(graph, (name, chunk, 0), _embed_pieces, shared, *sources, pieces=own_pieces)
            continue
        keys = []
        for i, (piece, source) in enumerate(own):
            key: Any = (sums, chunk, i)
            if piece.n_bags == 1 and is_giant[piece.first_bag]:
                key, n_giant = (giant, n_giant, 0), n_giant + 1
            keys.append(add_task(graph, key, _sum_piece, shared, source, piece=piece))
        rows = [piece.first_bag % per_chunk for piece in own_pieces]
        add_task(graph, (name, chunk, 0), _finish_chunk, shared, *keys, first_rows=rows)
    values = array_of(graph, name, (chunks, (features.n_components,)), features.dtype)
    checkpoint = (
        array_of(graph, giant, ((1,) * n_giant, (features.sum_width,)), np.float64)
        if n_giant
        else None
    )
    # Reordering the embeddings is far cheaper than reading the points out of order.
    return values if restore is None else in_row_blocks(values[restore], per_chunk), checkpoint


def _embed_pieces(
    features: FeatureMap, *chunks: dict[str, np.ndarray], pieces: Sequence[Piece]
) -> np.ndarray:
    return features.embed(joined_block(*chunks, pieces=pieces))


def _sum_piece(features: FeatureMap, chunk: dict[str, np.ndarray], piece: Any) -> np.ndarray:
    return features.sums(piece.block(chunk))


def _finish_chunk(
    features: FeatureMap, *parts: np.ndarray, first_rows: Sequence[int]
) -> np.ndarray:
    if len(parts) == 1:
        return features.finish(parts[0])
    sums = np.empty(
        (first_rows[-1] + len(parts[-1]), features.sum_width),
        np.result_type(*{p.dtype for p in parts}),
    )
    # A bag that goes on from one piece into the next is added up in float64.
    open_row, open_sum = -1, np.zeros(features.sum_width)
    for row, part in zip(first_rows, parts, strict=True):
        first = part[0].astype(np.float64) + (open_sum if row == open_row else 0)
        sums[row], sums[row + 1 : row + len(part)] = first, part[1:]
        open_row, open_sum = row + len(part) - 1, first if len(part) == 1 else part[-1]
    return features.finish(sums)
