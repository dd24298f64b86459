"""Keeping a random subset of each bag's points, lazily, and whatever the chunks."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import dask.array as da
import numpy as np

from kmedist.compute.execution import compute, run_graph
from kmedist.compute.graphs import Graph, Key, add_task, array_of, graph_of, row_key, unique_name
from kmedist.data.collection import Collection
from kmedist.data.distributions import Distributions
from kmedist.data.pieces import Piece, offsets_of, rows_of
from kmedist.errors import DataError

Thinned = TypeVar("Thinned", bound=Distributions)
Limited = TypeVar("Limited", bound=Collection)


@dataclass(frozen=True, eq=False)
class _Draw:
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
        """The chosen positions among this piece's candidates of one of its bags."""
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
        """The chosen rows of the piece's chunk."""
        candidates = np.r_[rows_of(self.piece.starts, self.piece.sizes)]
        if weights is not None:
            candidates = candidates[weights[candidates] > 0]
        firsts = offsets_of(self.counts)[:-1]
        chosen = [first + self.chosen_in(bag) for bag, first in enumerate(firsts)]
        return candidates[np.concatenate(chosen)]


def thin(bags: Thinned, size: int | np.ndarray, seed: int) -> Thinned:
    """Up to ``size`` of each bag's points that have any weight, drawn without replacement.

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
    pieces = ordered._pieces(sources[points.essential[0]], ordered.weight_totals)
    weights = sources.get("weights")
    counts = _count_candidates(graph, pieces, weights)
    draws, totals = _plan_draws(pieces, counts, sizes, seed)

    task = unique_name("thinned-rows")
    row_keys = []
    for i, draw in enumerate(draws):
        inputs = [] if weights is None else [row_key(weights, draw.piece.chunk)]
        row_keys.append(add_task(graph, (task, i), draw.rows, *inputs))
    arrays = {name: _taken(graph, source, draws, row_keys) for name, source in sources.items()}
    if not points.is_lazy:
        arrays = {name: compute(array) for name, array in arrays.items()}

    runs = (ids, ordered._starts, ordered.sizes)
    identity = points.identity_after(["thin", size, seed, runs])
    thinned = ordered.with_rows(
        replace(points, arrays=arrays, identity=identity), offsets_of(np.minimum(totals, sizes))
    )
    thinned._is_thinned = True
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
    """For each piece, the number of each of its bags' rows that have any weight."""
    if weights is None:
        return [piece.sizes for piece in pieces]
    task = unique_name("weighty-rows")
    keys = [
        add_task(graph, (task, i), _count_weighty, row_key(weights, piece.chunk), piece=piece)
        for i, piece in enumerate(pieces)
    ]
    return run_graph(graph, keys, "Thinning")


def _count_weighty(weights: np.ndarray, piece: Piece) -> np.ndarray:
    return np.add.reduceat(piece.take(weights) > 0, offsets_of(piece.sizes)[:-1], dtype=np.int64)


def _plan_draws(
    pieces: Sequence[Piece], counts: Sequence[np.ndarray], sizes: np.ndarray, seed: int
) -> tuple[list[_Draw], np.ndarray]:
    """The draws that choose any rows, and each bag's number of candidates."""
    totals = np.zeros(pieces[-1].last_bag + 1, np.int64)
    skipped = []
    for piece, count in zip(pieces, counts, strict=True):
        skipped.append(int(totals[piece.first_bag]))
        totals[piece.first_bag : piece.last_bag + 1] += count
    draws = []
    for piece, count, before in zip(pieces, counts, skipped, strict=True):
        own = slice(piece.first_bag, piece.last_bag + 1)
        draws.append(_Draw(piece, count, totals[own], before, sizes[own], seed))
    return [draw for draw in draws if draw.n_rows], totals


def _taken(
    graph: Graph, source: da.Array, draws: Sequence[_Draw], row_keys: Sequence[Key]
) -> da.Array:
    """The chosen rows of one array, with a block for each draw."""
    task = unique_name("thinned")
    other_axes = (0,) * (source.ndim - 1)
    for i, (draw, rows) in enumerate(zip(draws, row_keys, strict=True)):
        chunk = row_key(source, draw.piece.chunk)
        add_task(graph, (task, i, *other_axes), np.take, chunk, rows, axis=0)
    chunks = ([draw.n_rows for draw in draws], *source.chunks[1:])
    return array_of(graph, task, chunks, source.dtype)
