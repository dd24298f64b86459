"""Seeded samples of bags, drawn on the workers. They do not depend on how the data is chunked."""

from dataclasses import replace
from typing import Any

import numpy as np

from kmedist.cluster.execution import run
from kmedist.cluster.graphs import add_task, unique_name
from kmedist.data.distributions import Distributions
from kmedist.data.pieces import Piece, offsets_of
from kmedist.kernels import Block


def choose_bags(
    weights: np.ndarray | None, n_bags: int, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Up to ``count`` positions, in order, from the bags that have any weight."""
    rows = np.arange(n_bags) if weights is None or not weights.any() else np.flatnonzero(weights)
    return rows if len(rows) <= count else np.sort(rng.choice(rows, count, replace=False))


def sample_bags(
    bags: Distributions, n_bags: int, n_points: int, rng: np.random.Generator
) -> tuple[Block, np.ndarray]:
    """Up to ``n_bags`` bags, thinned to ``n_points`` in all, in float64; and those bags' weights."""
    chosen, _ = bags.take(choose_bags(bags.bag_weights, len(bags), n_bags, rng)).in_source_order()
    # Rows that are at hand are drawn here. With weights, that would copy them all at once.
    is_here = not chosen.points.is_lazy and not chosen.points.has("weights")
    graph, pieces = (
        ({}, [(chosen.as_piece(chosen.weight_totals), None)]) if is_here else chosen.cut()
    )
    name, targets = unique_name("sample"), [None] * len(pieces)
    if chosen.sizes.sum() > n_points:
        # Bag b covers [b, b + 1) on a line of weight; one draw falls in each of its equal strata.
        each = max(1, n_points // len(chosen))
        draws = (np.arange(len(chosen) * each) + rng.random(len(chosen) * each)) / each
        edges = np.concatenate(
            [[0], np.cumsum(_masses(graph, pieces, chosen.points.has("weights")))]
        )
        parts = np.split(draws, np.searchsorted(draws, edges[1:-1]))
        targets = [part - edge for part, edge in zip(parts, edges, strict=False)]
    if is_here:
        drawn = [_draw(chosen.points.arrays, pieces[0][0], targets[0])]
    else:
        keys = [
            add_task(graph, (name, i), _draw, chunk, piece=piece, targets=target)
            for i, ((piece, chunk), target) in enumerate(zip(pieces, targets, strict=True))
            if target is None or len(target)
        ]
        drawn = run(graph, keys, "Sampling")
    points, weights, owners, *covariances = map(np.concatenate, zip(*drawn, strict=True))
    shares = weights / np.bincount(owners, weights)[owners]
    block = Block(points.astype(np.float64), shares, offsets_of(np.bincount(owners)), *covariances)
    bag_weights = chosen.bag_weights
    return block, bag_weights if bag_weights is not None and bag_weights.any() else np.ones(
        len(chosen)
    )


def _masses(graph: Any, pieces: list[tuple[Piece, Any]], weighted: bool) -> list[float]:
    """How many bags' worth of weight each piece holds."""
    if not weighted:
        return [(piece.sizes / piece.totals).sum() for piece, _ in pieces]
    name = unique_name("mass")
    return run(
        graph,
        [
            add_task(graph, (name, i), _mass, key, piece=piece)
            for i, (piece, key) in enumerate(pieces)
        ],
    )


def _mass(chunk: dict[str, np.ndarray], piece: Piece) -> float:
    return piece.shares(chunk["weights"]).sum()


def _draw(
    chunk: dict[str, np.ndarray], piece: Piece, targets: np.ndarray | None
) -> list[np.ndarray]:
    if targets is not None and "weights" not in chunk:
        return _draw_evenly(chunk, piece, targets)
    block = piece.block(chunk)
    rows = np.flatnonzero(block.weights)
    weights = block.weights[rows]
    if targets is not None:
        hits = np.minimum(np.searchsorted(np.cumsum(weights), targets, side="right"), len(rows) - 1)
        rows, weights = np.unique(rows[hits], return_counts=True)
    points = block.points[rows if block.words is None else block.words[rows]]
    owners = piece.first_bag + np.searchsorted(block.offsets, rows, side="right") - 1
    return [
        points,
        weights,
        owners,
        *([] if block.covariances is None else [block.covariances[rows]]),
    ]


def _draw_evenly(
    chunk: dict[str, np.ndarray], piece: Piece, targets: np.ndarray
) -> list[np.ndarray]:
    """Without weights, only the rows that are drawn need be touched."""
    edges = np.r_[0, np.cumsum(piece.sizes / piece.totals)]
    bags = np.minimum(np.searchsorted(edges, targets, side="right") - 1, piece.n_bags - 1)
    within = np.minimum(
        ((targets - edges[bags]) * piece.totals[bags]).astype(np.int64), piece.sizes[bags] - 1
    )
    rows, first, counts = np.unique(
        piece.starts[bags] + within, return_index=True, return_counts=True
    )
    drawn = replace(
        piece, starts=rows, sizes=np.ones(len(rows), np.int64), ids=piece.ids[bags[first]]
    )
    points, *covariances = (
        drawn.checked(chunk[name], name) for name in ("samples", "covariances") if name in chunk
    )
    return [points, counts, piece.first_bag + bags[first], *covariances]


def distinct_points(points: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Merge repeated points and add their weights, keeping the order in which they first appear."""
    # Sorting one number for each point is far quicker than sorting the points, and mostly settles it.
    if np.diff(
        np.sort(np.einsum("ij,j->i", points, np.sqrt(np.arange(2, points.shape[1] + 2))))
    ).all():
        return points, weights
    _, first, inverse = np.unique(as_bytes(points), return_index=True, return_inverse=True)
    order = np.argsort(first)
    return points[first[order]], np.bincount(inverse, weights)[order]


def first_of_each(points: np.ndarray) -> np.ndarray:
    """Where each distinct point first appears, in order."""
    return np.sort(np.unique(as_bytes(points), return_index=True)[1])


def as_bytes(points: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(points).view(f"V{points.shape[1] * points.itemsize}").ravel()
