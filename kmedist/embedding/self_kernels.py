"""What each bag is on its own: its kernel against itself, and a signature of its content."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from kmedist.cluster.graphs import add_task, unique_name
from kmedist.cluster.running import compute, run
from kmedist.data import Distributions
from kmedist.embedding.panels import Panels
from kmedist.errors import DataError
from kmedist.kernels import Block, Kernel
from kmedist.kernels.gaussians import variances_of
from kmedist.kernels.within import self_sums


def self_kernels(
    panels: Panels, kernel: Kernel, stretches: Sequence[float], dtype: str
) -> tuple[np.ndarray, np.ndarray]:
    """K(P, P) as (stretches, m), and each bag's mean absolute projection as (m,)."""
    graph, name, every = dict(panels.graph), unique_name("selves"), panels.all
    options: dict[str, Any] = {"kernel": kernel, "stretches": stretches, "dtype": dtype}
    tasks = []
    for i, panel in enumerate(every):
        tasks.append((panel.first_bag, add_task(graph, (name, i, i), _own, panel.key, **options)))
        for j in range(i + 1, len(every)):
            if every[j].first_bag != panel.last_bag:
                break
            tasks.append((panel.last_bag, add_task(graph, (name, i, j), _across, panel.key, every[j].key, **options)))
    sums = np.zeros((len(stretches) + 1, sum(panels.chunks)))
    for (first, _), part in zip(tasks, run(graph, [key for _, key in tasks], "Self-kernels"), strict=True):
        sums[: len(part), first : first + part.shape[1]] += part
    return sums[:-1], sums[-1]


def _own(block: Block, kernel: Kernel, stretches: Sequence[float], dtype: str) -> np.ndarray:
    mixing = np.sqrt(np.arange(2, block.points.shape[1] + 2))
    projections = block.through_words(lambda rows: rows.reduce(np.abs(rows.points @ mixing)[:, None]))
    return np.vstack([self_sums(kernel, block, stretches, dtype), projections.T])


def _across(earlier: Block, later: Block, kernel: Kernel, stretches: Sequence[float], dtype: str) -> np.ndarray:
    """The pairs between two parts of one bag, in both orders."""
    ending, beginning = earlier.rows(earlier.offsets[-2], len(earlier))[1], later.rows(0, later.offsets[1])[1]
    return 2 * kernel.stretched_pair_sums(ending, beginning, stretches, dtype)[:, 0]


def self_pairs(data: Distributions, kernel: Kernel) -> np.ndarray:
    """Σ w² k(x, x) and Σ w², as (2, m): what an unbiased estimate leaves out."""
    terms = _summed(data, partial(_self_pairs, kernel))
    if data.points.has("words"):
        if (compute(data.gathered("weights")) % 1).any():
            raise DataError("An unbiased estimate needs whole counts, each one a draw. Give the raw counts.")
        terms /= data.weight_totals
    if (single := terms[1] > 1 - 1e-12).any():
        raise DataError(
            f"Bag {str(data.ids[single][0])!r} has one point with any weight, so it has no unbiased self-kernel. "
            "Leave the bag out, or do without unbiased."
        )
    return terms


def traces(data: Distributions) -> np.ndarray:
    return _summed(data, _traces)


def _self_pairs(kernel: Kernel, block: Block) -> np.ndarray:
    """A word's count is so many draws, each of weight 1 / total; the caller divides by that."""
    own, block = block.weights if block.words is None else np.ones(len(block)), block.spelled_out()
    return block.reduce(np.stack([kernel.diagonal(block.points) * own, own], axis=1))


def _traces(block: Block) -> np.ndarray:
    return variances_of(block).sum(axis=1, keepdims=True)


def _summed(data: Distributions, function: Callable[[Block], np.ndarray]) -> np.ndarray:
    """An additive (bags, k) function of blocks, over bags in source order, as (k, m)."""
    (graph, pieces), name = data.cut(), unique_name("per-bag")
    keys = [
        add_task(graph, (name, i), _of_piece, key, piece=piece, apply=function) for i, (piece, key) in enumerate(pieces)
    ]
    parts = run(graph, keys)
    sums = np.zeros((len(data), parts[0].shape[1]))
    for (piece, _), part in zip(pieces, parts, strict=True):
        sums[piece.first_bag : piece.first_bag + piece.n_bags] += part
    return sums.T


def _of_piece(chunk: dict[str, np.ndarray], piece: Any, apply: Callable[[Block], np.ndarray]) -> np.ndarray:
    return apply(piece.block(chunk))
