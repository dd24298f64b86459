"""Seeded random subsets of bags' points, drawn on the workers, whatever the data's chunks.

``sample_bags`` brings a small sample into memory, by stratified sampling on the points' weights,
for fitting a kernel or a feature map. ``thin`` gives the same bags with fewer points, lazily.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import dask.array as da
import numpy as np

from kmedist.compute.execution import run_graph
from kmedist.compute.graphs import (
    Graph,
    Key,
    add_task,
    array_of,
    graph_of,
    row_bounds,
    row_key,
    unique_name,
)
from kmedist.data.collection import Collection
from kmedist.data.distributions import Distributions
from kmedist.data.points import Chunk, KeyedPiece, Piece, offsets_of, rows_of
from kmedist.errors import DataError
from kmedist.kernels import Block

Thinned = TypeVar("Thinned", bound=Distributions)
Limited = TypeVar("Limited", bound=Collection)


# A sample in memory


class _Drawn(NamedTuple):
    """The rows drawn from one piece: their weights in any units, and their bags' positions."""

    points: np.ndarray
    weights: np.ndarray
    owners: np.ndarray
    covariances: np.ndarray | None


def choose_bags(
    weights: np.ndarray | None, n_bags: int, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Choose up to ``count`` positions, sorted, from the bags that have any weight."""
    if weights is None or weights.all() or not weights.any():
        return np.arange(n_bags) if n_bags <= count else np.sort(rng.choice(n_bags, count, False))
    rows = np.flatnonzero(weights)
    return rows if len(rows) <= count else np.sort(rng.choice(rows, count, replace=False))


def sample_bags(
    bags: Distributions, n_bags: int, n_points: int, rng: np.random.Generator
) -> tuple[Block, np.ndarray]:
    """Sample up to ``n_bags`` bags, with about ``n_points`` points in all.

    Return them as one block in float64, and their bag weights.
    """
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
    """Join the drawn rows into a block, with weights that sum to 1 in each bag."""
    points = np.concatenate([part.points for part in parts], dtype=np.float64)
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
    """Measure how many bags' worth of weight each piece holds."""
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
    """Draw the rows at which a piece's cumulative weight passes each of the ``targets``.

    Without targets, take all the rows that have any weight.
    """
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
    """Find the row where each distinct point first appears, in order."""
    return np.sort(np.unique(as_bytes(points), return_index=True)[1])


def as_bytes(points: np.ndarray) -> np.ndarray:
    """View each point as one opaque value, so that whole rows can be sorted and compared."""
    return np.ascontiguousarray(points).view(f"V{points.shape[1] * points.itemsize}").ravel()


# Thinning


@dataclass(frozen=True, eq=False)
class _Choice:
    """The choice among one piece's *candidates*: its rows that have any weight.

    Each bag has ``counts`` candidates here, and ``totals`` in all. The first bag has ``skipped``
    of them in earlier pieces. Each keeps up to its entry of ``sizes``.
    """

    piece: Piece
    counts: np.ndarray
    totals: np.ndarray
    skipped: int
    sizes: np.ndarray
    seed: int

    def chosen_in(self, bag: int) -> np.ndarray:
        """Choose among this piece's candidates of one of its bags, and give their positions."""
        if self.totals[bag] <= self.sizes[bag]:
            return np.arange(self.counts[bag])
        # Seeded by its id, a bag is thinned alike in any company.
        key = zlib.crc32(str(self.piece.ids[bag]).encode(errors="replace"))
        rng = np.random.default_rng([self.seed, key])
        chosen = np.sort(rng.choice(self.totals[bag], self.sizes[bag], replace=False))
        if bag == 0:
            chosen -= self.skipped
        return chosen[(chosen >= 0) & (chosen < self.counts[bag])]

    @property
    def n_rows(self) -> int:
        """How many rows are chosen. Only the first and last bag can go on outside the piece."""
        kept = np.minimum(self.counts, self.sizes)
        for bag in {0, len(kept) - 1}:
            kept[bag] = len(self.chosen_in(bag))
        return int(kept.sum())

    def rows(self, weights: np.ndarray | None = None) -> np.ndarray:
        """Give the chosen rows of the piece's chunk."""
        candidates = np.r_[rows_of(self.piece.starts, self.piece.sizes)]
        if weights is not None:
            candidates = candidates[weights[candidates] > 0]
        firsts = offsets_of(self.counts)[:-1]
        chosen = [first + self.chosen_in(bag) for bag, first in enumerate(firsts)]
        return candidates[np.concatenate(chosen)]


def thin(bags: Thinned, size: int | np.ndarray, seed: int) -> Thinned:
    """Keep up to ``size`` of each bag's points that have any weight, without replacement.

    ``size`` may be one for each bag. Then it is no part of the recipe.
    """
    ordered, restore = bags.in_source_order()
    sizes = np.empty(len(ordered), np.int64)
    sizes[slice(None) if restore is None else restore] = size
    points = ordered.points
    names = dict.fromkeys([*points.arrays, *(["source_rows"] if points.files else [])])
    sources = {name: points.chunked(name) for name in names}
    graph = graph_of(*sources.values())
    # Reading the ids here gives each piece its own, by which its bags are seeded.
    ids = ordered.ids
    pieces = ordered.pieces(sources[points.essential[0]], ordered.weight_totals)
    weights = sources.get("weights")
    counts = _count_candidates(graph, pieces, weights)
    choices, totals = _plan_choices(pieces, counts, sizes, seed)

    task = unique_name("thinned-rows")
    row_keys = []
    for i, choice in enumerate(choices):
        inputs = [] if weights is None else [row_key(weights, choice.piece.chunk)]
        row_keys.append(add_task(graph, (task, i), choice.rows, *inputs))
    arrays: dict[str, Any]
    if points.is_lazy:
        arrays = {
            name: _take_chosen(graph, each, choices, row_keys) for name, each in sources.items()
        }
    else:
        firsts = row_bounds(sources[points.essential[0]])[[each.piece.chunk for each in choices]]
        rows = np.concatenate(list(map(np.add, firsts, run_graph(graph, row_keys))))
        arrays = {name: points.array(name)[rows] for name in names}

    runs = (ids, ordered.starts, ordered.sizes)
    identity = points.identity_after(["thin", size, seed, runs])
    chosen = replace(points, arrays=arrays, identity=identity)
    thinned = ordered.with_rows(chosen, offsets_of(np.minimum(totals, sizes)), is_thinned=True)
    if bags.recipe and isinstance(size, int):
        thinned.recipe = bags.recipe | {"thin": {"size": size, "random_state": seed}}
    return thinned if restore is None else thinned.take(restore).with_table(bags.table)


def limit_sizes(data: Limited, limit: int | None) -> Limited:
    """Thin bags to the ``limit`` that a model or a study has set, and leave their recipe alone."""
    if limit is None or data.sizes.max() <= limit:
        return data
    if not isinstance(data, Distributions):
        raise DataError(
            f"This model counts at most {limit:,} points of a bag, since size would sway it, and "
            f"{data} was made of larger bags. Give it the bags, or embed them thinned: "
            f"bags.thin({limit}), or --thin {limit}."
        )
    return thin(data, np.full(len(data), limit), seed=0)


def _count_candidates(
    graph: Graph, pieces: Sequence[Piece], weights: da.Array | None
) -> list[np.ndarray]:
    """Count, for each piece, each of its bags' rows that have any weight."""
    if weights is None:
        return [piece.sizes for piece in pieces]
    task = unique_name("weighty-rows")
    keys = [
        add_task(graph, (task, i), _count_weighted, row_key(weights, piece.chunk), piece=piece)
        for i, piece in enumerate(pieces)
    ]
    return run_graph(graph, keys, "Thinning")


def _count_weighted(weights: np.ndarray, piece: Piece) -> np.ndarray:
    return np.add.reduceat(piece.take(weights) > 0, offsets_of(piece.sizes)[:-1], dtype=np.int64)


def _plan_choices(
    pieces: Sequence[Piece], counts: Sequence[np.ndarray], sizes: np.ndarray, seed: int
) -> tuple[list[_Choice], np.ndarray]:
    """Plan the choice in each piece that keeps any rows, and count each bag's candidates."""
    totals = np.zeros(pieces[-1].last_bag + 1, np.int64)
    skipped = []
    for piece, count in zip(pieces, counts, strict=True):
        skipped.append(int(totals[piece.first_bag]))
        totals[piece.first_bag : piece.last_bag + 1] += count
    choices = []
    for piece, count, before in zip(pieces, counts, skipped, strict=True):
        own = slice(piece.first_bag, piece.last_bag + 1)
        choices.append(_Choice(piece, count, totals[own], before, sizes[own], seed))
    return [choice for choice in choices if choice.n_rows], totals


def _take_chosen(
    graph: Graph, source: da.Array, choices: Sequence[_Choice], row_keys: Sequence[Key]
) -> da.Array:
    """Take the chosen rows of one array, lazily, with a block for each choice."""
    task = unique_name("thinned")
    other_axes = (0,) * (source.ndim - 1)
    for i, (choice, rows) in enumerate(zip(choices, row_keys, strict=True)):
        chunk = row_key(source, choice.piece.chunk)
        add_task(graph, (task, i, *other_axes), np.take, chunk, rows, axis=0)
    chunks = ([choice.n_rows for choice in choices], *source.chunks[1:])
    return array_of(graph, task, chunks, source.dtype)
