"""The job behind ``explain``: score each point, and shift each bag's to average to its score."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from kmedist.compute.execution import run_graph
from kmedist.compute.graphs import Graph, Key, add_task, add_value, graph_of, row_key, unique_name
from kmedist.compute.progress import Stage
from kmedist.data import Distributions
from kmedist.data.points import KeyedPiece, Piece, offsets_of
from kmedist.data.reduction import BagReduction, reduce_bags
from kmedist.kernels import Block
from kmedist.kernels.blocks import join_blocks
from kmedist.kernels.gaussians import draw_points
from kmedist.learn.explain.tangents import Tangent
from kmedist.learn.machine import Machine
from kmedist.learn.outcomes.calibration import BagLosses, ExplainedScore

_BAGS_AT_ONCE = 2048
_TILE_ROWS = 1024
_DRAWS_PER_GAUSSIAN = 64


@dataclass(frozen=True, eq=False)
class AttributionRequest:
    """What to attribute: the bags' ``scores``, by a ``tangent`` that scores their points.

    ``neutral`` is the score that says nothing. ``n_kept`` limits the points reported for each bag.
    With ``losses``, the mean loss of each bag's points is found too.
    """

    tangent: Tangent
    scores: np.ndarray
    neutral: float
    n_kept: int | None
    losses: BagLosses | None

    def strongest(self, points: pd.DataFrame) -> pd.DataFrame:
        """Keep the ``n_kept`` points of each bag that push hardest the way its score went."""
        if self.n_kept is None:
            return points
        owners = points["bag"].to_numpy()
        direction = np.where(self.scores >= self.neutral, 1, -1)[owners]
        push = direction * points["weight"].to_numpy() * (points["score"].to_numpy() - self.neutral)
        return points.iloc[np.lexsort((-push, owners))].groupby("bag").head(self.n_kept)


class _ScoredPiece(NamedTuple):
    """A piece's rows with their scores, and (rows, draws) deviations from those.

    A Gaussian's deviations are those of draws from it. A point has a single one, of zero.
    """

    points: pd.DataFrame
    deviations: np.ndarray


def attribute_in_batches(
    machine: Machine,
    data: Distributions,
    subject: ExplainedScore,
    scores: np.ndarray,
    n_kept: int | None = None,
    losses: BagLosses | None = None,
) -> tuple[pd.DataFrame, np.ndarray]:
    """Run ``attribute`` on a few bags at a time, since each has a row of coefficients."""
    offsets = data.offsets
    tables = []
    mean_losses = []
    batch_size = _BAGS_AT_ONCE
    features = machine.space.features
    if features is not None and features.max_bags_at_once is not None:
        batch_size = min(batch_size, features.max_bags_at_once)
    for start in range(0, len(data), batch_size):
        rows = slice(start, start + batch_size)
        batch = data[rows]
        coef = subject.factors[rows, None] * machine.coef[subject.machines[rows]]
        request = AttributionRequest(
            tangent=machine.tangent(batch, coef),
            scores=scores[rows],
            neutral=subject.neutral,
            n_kept=n_kept,
            losses=None if losses is None else losses.take(rows),
        )
        table, batch_losses = attribute(batch, request)
        tables.append(table.assign(bag=table["bag"] + start, place=table["place"] + offsets[start]))
        mean_losses.append(batch_losses)
    return pd.concat(tables, ignore_index=True), np.concatenate(mean_losses)


def attribute(bags: Distributions, request: AttributionRequest) -> tuple[pd.DataFrame, np.ndarray]:
    """Score the points of bags that are in source order, and find each bag's mean loss.

    The table's columns are ``bag``; ``place``, the row among all these bags'; ``weight``; and
    ``score``.
    """
    graph, pieces = bags.cut()
    shared = add_value(graph, unique_name("request"), request)
    unshifted = _add_scoring(graph, shared, pieces, request.tangent.needs_whole_bags)
    mean_scores = _add_bag_sums(graph, bags, unshifted, _sum_scores)

    name = unique_name("explain")
    shifted = []
    tables = []
    for i, (piece, key) in enumerate(unshifted):
        shifted_key = add_task(graph, (f"{name}-shifted", i), _shift, shared, mean_scores, key)
        shifted.append((piece, shifted_key))
        tables.append(add_task(graph, (name, i), _strongest, shared, shifted_key))
    mean_losses = _add_bag_sums(graph, bags, shifted, _sum_losses)
    *parts, losses = run_graph(graph, [*tables, mean_losses], Stage("Explaining", is_long=True))
    return request.strongest(pd.concat(parts, ignore_index=True)), losses[:, 0]


def _add_scoring(
    graph: Graph, shared: Key, pieces: list[KeyedPiece], needs_whole_bags: bool
) -> list[KeyedPiece]:
    """Add a task that scores each piece. It may also need the other pieces of the same bags."""
    name = unique_name("point-scores")
    blocks = [
        add_task(graph, (f"{name}-block", i), piece.block, chunk)
        for i, (piece, chunk) in enumerate(pieces)
    ]
    first_bags = np.array([piece.first_bag for piece, _ in pieces])
    last_bags = np.array([piece.last_bag for piece, _ in pieces])
    first_rows = offsets_of(np.array([piece.n_rows for piece, _ in pieces]))
    scored = []
    for i, (piece, _) in enumerate(pieces):
        neighbours = slice(0)
        if needs_whole_bags:
            start = int(np.searchsorted(last_bags, piece.first_bag))
            stop = int(np.searchsorted(first_bags, piece.last_bag, side="right"))
            neighbours = slice(start, stop)
        key = add_task(
            graph,
            (name, i),
            _score,
            shared,
            blocks[i],
            *blocks[neighbours],
            first_bag=piece.first_bag,
            first_row=first_rows[i],
            neighbours_first_bags=first_bags[neighbours].tolist(),
        )
        scored.append((piece, key))
    return scored


def _add_bag_sums(
    graph: Graph, bags: Distributions, pieces: list[KeyedPiece], partial: Callable[..., np.ndarray]
) -> Key:
    """Add the tasks that sum ``partial`` of each piece over each bag, as (bags, 1)."""
    sums = reduce_bags(bags, BagReduction(partial=partial, width=1), cut=(graph, pieces)).values
    graph.update(graph_of(sums))
    return row_key(sums, 0)


def _score(
    request: AttributionRequest,
    block: Block,
    *neighbours: Block,
    first_bag: int,
    first_row: int,
    neighbours_first_bags: list[int],
) -> _ScoredPiece:
    """Evaluate the tangent on one piece. Any ``neighbours`` hold all the rows of its bags."""
    whole_bags = join_blocks(neighbours, neighbours_first_bags) if neighbours else None
    block = block.expand_words()
    owners = first_bag + np.repeat(np.arange(block.n_bags), np.diff(block.offsets))

    def whole_bag(bag: int) -> Block:
        assert whole_bags is not None
        position = bag - neighbours_first_bags[0]
        return whole_bags.rows(whole_bags.offsets[position], whole_bags.offsets[position + 1])[1]

    def scores_of(points: Block, owners: np.ndarray) -> np.ndarray:
        tiles = points.strips(_TILE_ROWS)
        return np.concatenate(
            [request.tangent(tile, owners[rows], whole_bag) for rows, tile in tiles]
        )

    scores = scores_of(block.singly(), owners)
    deviations = np.zeros((len(block), 1))
    if block.covariances is not None and request.losses is not None:
        rng = np.random.default_rng(first_row)
        parts = []
        for rows, tile in block.strips(_TILE_ROWS):
            draws = draw_points(tile, _DRAWS_PER_GAUSSIAN, rng).reshape(-1, block.points.shape[1])
            draws_owners = np.repeat(owners[rows], _DRAWS_PER_GAUSSIAN)
            parts.append(scores_of(Block.from_points(draws), draws_owners))
        deviations = np.concatenate(parts).reshape(-1, _DRAWS_PER_GAUSSIAN)
        deviations -= deviations.mean(axis=1, keepdims=True)
    places = first_row + np.arange(len(block))
    columns = {"bag": owners, "place": places, "weight": block.weights, "score": scores}
    return _ScoredPiece(pd.DataFrame(columns), deviations)


def _shift(
    request: AttributionRequest, mean_scores: np.ndarray, scored: _ScoredPiece
) -> pd.DataFrame:
    """Shift a piece's scores to average to their bags' scores, and add each row's ``loss``."""
    owners = scored.points["bag"].to_numpy()
    shifts = request.scores[owners] - mean_scores[owners, 0]
    scores = scored.points["score"].to_numpy() + shifts
    losses = np.zeros(len(scores))
    if request.losses is not None:
        by_draw = [request.losses.at(owners, scores + change) for change in scored.deviations.T]
        losses = np.mean(by_draw, axis=0)
    return scored.points.assign(score=scores, loss=losses)


def _strongest(request: AttributionRequest, points: pd.DataFrame) -> pd.DataFrame:
    return request.strongest(points.drop(columns="loss"))


def _sum_scores(piece: Piece, scored: _ScoredPiece) -> np.ndarray:
    return _weighted_sums(piece, scored.points, "score")


def _sum_losses(piece: Piece, points: pd.DataFrame) -> np.ndarray:
    return _weighted_sums(piece, points, "loss")


def _weighted_sums(piece: Piece, points: pd.DataFrame, column: str) -> np.ndarray:
    owners = points["bag"] - piece.first_bag
    return np.bincount(owners, points["weight"] * points[column], piece.n_bags)[:, None]
