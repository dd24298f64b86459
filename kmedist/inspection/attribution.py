"""The job behind ``explain``: score each piece's points, centre them on their bags' scores, and keep the top."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from kmedist.cluster.execution import run
from kmedist.cluster.graphs import add_task, add_value, unique_name
from kmedist.data import Distributions
from kmedist.data.pieces import offsets_of
from kmedist.kernels import Block
from kmedist.kernels.blocks import join_blocks
from kmedist.kernels.gaussians import draw_points
from kmedist.solvers import losses

_TILE_ROWS, _DRAWS = 1024, 64


@dataclass(frozen=True, eq=False)
class Request:
    """For each bag: its score, and the signs and margins of its loss's terms."""

    function: Any
    scores: np.ndarray
    neutral: float
    top: int | None
    loss: tuple[str, np.ndarray, np.ndarray] | None

    def loss_of(self, owners: np.ndarray, scores: np.ndarray) -> np.ndarray:
        assert self.loss is not None
        name, signs, margins = self.loss
        return losses.value(name, margins[owners] - signs[owners] * scores[:, None]).sum(axis=1)

    def best(self, points: pd.DataFrame) -> pd.DataFrame:
        if self.top is None:
            return points
        owners = points["bag"].to_numpy()
        direction = np.where(self.scores >= self.neutral, 1, -1)[owners]
        push = direction * points["weight"].to_numpy() * (points["score"].to_numpy() - self.neutral)
        return points.iloc[np.lexsort((-push, owners))].groupby("bag").head(self.top)


def attribute(bags: Distributions, request: Request) -> tuple[pd.DataFrame, np.ndarray]:
    """For bags in source order: points' ``bag``, ``place``, ``weight`` and ``score``; and each bag's mean loss."""
    (graph, pieces), name = bags.cut(), unique_name("explain")
    shared, firsts = (
        add_value(graph, unique_name("request"), request),
        np.array([p.first_bag for p, _ in pieces]),
    )
    lasts = firsts + [piece.n_bags - 1 for piece, _ in pieces]
    blocks = [
        add_task(graph, (f"{name}-block", i), piece.block, chunk)
        for i, (piece, chunk) in enumerate(pieces)
    ]
    raws, sums, tops = [], [], offsets_of(np.array([piece.sizes.sum() for piece, _ in pieces]))
    for i, block in enumerate(blocks):
        near = slice(
            np.searchsorted(lasts, firsts[i]), np.searchsorted(firsts, lasts[i], side="right")
        )
        near = near if request.function.needs_own_bag else slice(0)
        places = {"first": firsts[i], "top": tops[i], "firsts": firsts[near]}
        raws.append(
            add_task(graph, (f"{name}-raw", i), _score, shared, block, *blocks[near], **places)
        )
        sums.append(add_task(graph, (f"{name}-sum", i), _sums, raws[-1], count=len(bags)))
    shifts = add_task(graph, f"{name}-shifts", _shifts, shared, *sums)
    keys = [add_task(graph, (name, i), _finish, shared, shifts, raw) for i, raw in enumerate(raws)]
    tables, mean_losses = zip(*run(graph, keys, "Explaining"), strict=True)
    return request.best(pd.concat(tables, ignore_index=True)), np.sum(mean_losses, axis=0)


def _score(
    request: Request, block: Block, *near: Block, first: int, top: int, firsts: np.ndarray
) -> Any:
    whole, block = join_blocks(near, firsts.tolist()) if near else None, block.expand_words()
    owners = first + np.repeat(np.arange(block.n_bags), np.diff(block.offsets))

    def own_bag(bag: int) -> Block:
        assert whole is not None
        return whole.rows(*whole.offsets[bag - firsts[0] :][:2])[1]

    def scored(points: Block, owners: np.ndarray) -> np.ndarray:
        return np.concatenate(
            [
                request.function(tile, owners[rows], own_bag)
                for rows, tile in points.strips(_TILE_ROWS)
            ]
        )

    scores, spread = (
        scored(Block.of_points(block.points, block.covariances), owners),
        np.zeros((len(block), 1)),
    )
    if block.covariances is not None and request.loss is not None:
        rng, parts = np.random.default_rng(top), []
        for rows, tile in block.strips(_TILE_ROWS):
            drawn = Block.of_points(
                draw_points(tile, _DRAWS, rng).reshape(-1, block.points.shape[1])
            )
            parts.append(scored(drawn, np.repeat(owners[rows], _DRAWS)).reshape(-1, _DRAWS))
        spread = np.concatenate(parts)
        spread -= spread.mean(axis=1, keepdims=True)
    columns = {
        "bag": owners,
        "place": top + np.arange(len(block)),
        "weight": block.weights,
        "score": scores,
    }
    return pd.DataFrame(columns), spread


def _sums(raw: Any, count: int) -> np.ndarray:
    return np.bincount(raw[0]["bag"], raw[0]["weight"] * raw[0]["score"], count)


def _shifts(request: Request, *sums: np.ndarray) -> np.ndarray:
    return request.scores - np.sum(sums, axis=0)


def _finish(request: Request, shifts: np.ndarray, raw: Any) -> tuple[pd.DataFrame, np.ndarray]:
    points, spread = raw
    owners = points["bag"].to_numpy()
    scores, each = points["score"].to_numpy() + shifts[owners], np.zeros(len(owners))
    if request.loss is not None:
        each = np.mean([request.loss_of(owners, scores + offset) for offset in spread.T], axis=0)
    return request.best(points.assign(score=scores)), np.bincount(
        owners, points["weight"] * each, len(shifts)
    )
