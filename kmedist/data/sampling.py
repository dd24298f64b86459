"""Seeded samples of bags, drawn on the workers. They do not depend on how the data is chunked."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kmedist.compute.execution import run_graph
from kmedist.compute.graphs import Graph, add_task, unique_name
from kmedist.data.distributions import Distributions
from kmedist.data.pieces import Chunk, KeyedPiece, Piece, offsets_of
from kmedist.kernels import Block


class _Drawn(NamedTuple):
    """The rows drawn from one piece: their weights in any units, and their bags' positions."""

    points: np.ndarray
    weights: np.ndarray
    owners: np.ndarray
    covariances: np.ndarray | None


def choose_bags(
    weights: np.ndarray | None, n_bags: int, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Up to ``count`` positions, in order, from the bags that have any weight."""
    if weights is None or weights.all() or not weights.any():
        return np.arange(n_bags) if n_bags <= count else np.sort(rng.choice(n_bags, count, False))
    rows = np.flatnonzero(weights)
    return rows if len(rows) <= count else np.sort(rng.choice(rows, count, replace=False))


def sample_bags(
    bags: Distributions, n_bags: int, n_points: int, rng: np.random.Generator
) -> tuple[Block, np.ndarray]:
    """Up to ``n_bags`` bags, thinned to ``n_points`` in all, in float64; and their bag weights."""
    chosen, _ = bags.take(choose_bags(bags.bag_weights, len(bags), n_bags, rng)).in_source_order()
    targets = None
    if chosen.sizes.sum() > n_points:
        # Bag b covers [b, b + 1) on a line of weight; one target falls in each of its equal strata.
        per_bag = max(1, n_points // len(chosen))
        n_targets = len(chosen) * per_bag
        targets = (np.arange(n_targets) + rng.random(n_targets)) / per_bag
    if chosen.points.is_lazy or chosen.points.has("weights"):
        # Drawing here from weighted rows would copy them all at once.
        parts = _draw_in_tasks(chosen, targets)
    else:
        chunk = dict(chosen.points.arrays)
        parts = [_draw(chunk, chosen.as_piece(chosen.weight_totals), targets)]
    bag_weights = chosen.bag_weights
    if bag_weights is None or not bag_weights.any():
        bag_weights = np.ones(len(chosen))
    return _as_block(parts), bag_weights


def _as_block(parts: Sequence[_Drawn]) -> Block:
    """The drawn rows together, with weights that sum to 1 in each bag."""
    points = np.concatenate([part.points for part in parts]).astype(np.float64)
    weights = np.concatenate([part.weights for part in parts])
    owners = np.concatenate([part.owners for part in parts])
    covariances = [part.covariances for part in parts if part.covariances is not None]
    return Block(
        points,
        weights / np.bincount(owners, weights)[owners],
        offsets_of(np.bincount(owners)),
        np.concatenate(covariances) if covariances else None,
    )


def _draw_in_tasks(bags: Distributions, targets: np.ndarray | None) -> list[_Drawn]:
    """Draw with a task for each piece that holds a target."""
    graph, pieces = bags.cut()
    piece_targets: list[np.ndarray | None] = [None] * len(pieces)
    if targets is not None:
        edges = np.r_[0, np.cumsum(_masses(graph, pieces, bags.points.has("weights")))]
        parts = np.split(targets, np.searchsorted(targets, edges[1:-1]))
        piece_targets = [part - edge for part, edge in zip(parts, edges[:-1], strict=True)]
    name = unique_name("sample")
    keys = [
        add_task(graph, (name, i), _draw, chunk, piece=piece, targets=within)
        for i, ((piece, chunk), within) in enumerate(zip(pieces, piece_targets, strict=True))
        if within is None or len(within)
    ]
    return run_graph(graph, keys, "Sampling")


def _masses(graph: Graph, pieces: list[KeyedPiece], is_weighted: bool) -> list[float]:
    """How many bags' worth of weight each piece holds."""
    if not is_weighted:
        return [(piece.sizes / piece.totals).sum() for piece, _ in pieces]
    name = unique_name("mass")
    keys = [
        add_task(graph, (name, i), _mass, chunk, piece=piece)
        for i, (piece, chunk) in enumerate(pieces)
    ]
    return run_graph(graph, keys)


def _mass(chunk: Chunk, piece: Piece) -> float:
    return piece.shares(chunk["weights"]).sum()


def _draw(chunk: Chunk, piece: Piece, targets: np.ndarray | None) -> _Drawn:
    """A piece's rows at these places on its line of weight, or else all that have any weight."""
    if targets is not None and "weights" not in chunk:
        return _draw_unweighted(chunk, piece, targets)
    block = piece.block(chunk)
    rows = np.flatnonzero(block.weights)
    weights = block.weights[rows]
    if targets is not None:
        hits = np.minimum(np.searchsorted(np.cumsum(weights), targets, side="right"), len(rows) - 1)
        rows, weights = np.unique(rows[hits], return_counts=True)
    points = block.points[rows if block.words is None else block.words[rows]]
    owners = piece.first_bag + np.searchsorted(block.offsets, rows, side="right") - 1
    covariances = None if block.covariances is None else block.covariances[rows]
    return _Drawn(points, weights, owners, covariances)


def _draw_unweighted(chunk: Chunk, piece: Piece, targets: np.ndarray) -> _Drawn:
    """Draw rows of equal weight, touching only those that are drawn."""
    edges = np.r_[0, np.cumsum(piece.sizes / piece.totals)]
    bags = np.minimum(np.searchsorted(edges, targets, side="right") - 1, piece.n_bags - 1)
    within = ((targets - edges[bags]) * piece.totals[bags]).astype(np.int64)
    within = np.minimum(within, piece.sizes[bags] - 1)
    rows, first, counts = np.unique(
        piece.starts[bags] + within, return_index=True, return_counts=True
    )
    bags = bags[first]
    drawn = replace(piece, starts=rows, sizes=np.ones(len(rows), np.int64), ids=piece.ids[bags])
    points = drawn.checked(chunk["samples"], "samples")
    covariances = None
    if "covariances" in chunk:
        covariances = drawn.checked(chunk["covariances"], "covariances")
    return _Drawn(points, counts, piece.first_bag + bags, covariances)


def distinct_points(points: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Merge repeated points and add their weights, keeping the order in which they first appear."""
    # Sorting one number for each point is far quicker than sorting them, and mostly settles it.
    projections = np.einsum("ij,j->i", points, np.sqrt(np.arange(2, points.shape[1] + 2)))
    if np.diff(np.sort(projections)).all():
        return points, weights
    _, first, inverse = np.unique(as_bytes(points), return_index=True, return_inverse=True)
    order = np.argsort(first)
    return points[first[order]], np.bincount(inverse, weights)[order]


def first_of_each(points: np.ndarray) -> np.ndarray:
    """The row where each distinct point first appears, in order."""
    return np.sort(np.unique(as_bytes(points), return_index=True)[1])


def as_bytes(points: np.ndarray) -> np.ndarray:
    """Each point as one opaque value, so that whole rows can be sorted and compared."""
    return np.ascontiguousarray(points).view(f"V{points.shape[1] * points.itemsize}").ravel()
