"""What each bag is on its own: its kernel against itself, and a signature of its content."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from kmedist.cluster.execution import run
from kmedist.cluster.graphs import add_task, unique_name
from kmedist.data import Distributions
from kmedist.embedding.panels import Panels
from kmedist.kernels import Block, Kernel
from kmedist.kernels.gaussians import variances_of
from kmedist.kernels.self_sums import pair_sums_by_stretch, self_sums


def self_kernels(
    panels: Panels, kernel: Kernel, stretches: Sequence[float], dtype: str
) -> tuple[np.ndarray, np.ndarray]:
    """K(P, P) as (stretches, m), and each bag's mean absolute projection as (m,)."""
    within_panel = partial(_own, kernel=kernel, stretches=stretches, dtype=dtype)
    sums = sums_within_bags(panels, within_panel, kernel, stretches, dtype)
    return sums[:-1], sums[-1]


def sums_within_bags(
    panels: Panels,
    within_panel: Callable[[Block], np.ndarray],
    kernel: Kernel,
    stretches: Sequence[float],
    dtype: str,
) -> np.ndarray:
    """Add up the (k, bags) values of ``within_panel``, whose first rows are kernel sums for each stretch.

    The pairs between the parts of a bag that spans several panels are added to those rows.
    """
    graph, name, every = dict(panels.graph), unique_name("selves"), panels.all
    options: dict[str, Any] = {"kernel": kernel, "stretches": stretches, "dtype": dtype}
    tasks = []
    for i, panel in enumerate(every):
        tasks.append((panel.first_bag, add_task(graph, (name, i, i), within_panel, panel.key)))
        for j in range(i + 1, len(every)):
            if every[j].first_bag != panel.last_bag:
                break
            tasks.append(
                (
                    panel.last_bag,
                    add_task(graph, (name, i, j), _across, panel.key, every[j].key, **options),
                )
            )
    parts = run(graph, [key for _, key in tasks], "Self-kernels")
    sums = np.zeros((len(parts[0]), sum(panels.chunks)))
    for (first, _), part in zip(tasks, parts, strict=True):
        sums[: len(part), first : first + part.shape[1]] += part
    return sums


def _own(block: Block, kernel: Kernel, stretches: Sequence[float], dtype: str) -> np.ndarray:
    mixing = np.sqrt(np.arange(2, block.points.shape[1] + 2))
    projections = block.through_words(
        lambda rows: rows.reduce(np.abs(rows.points @ mixing)[:, None])
    )
    return np.vstack([self_sums(kernel, block, stretches, dtype), projections.T])


def _across(
    earlier: Block, later: Block, kernel: Kernel, stretches: Sequence[float], dtype: str
) -> np.ndarray:
    """The pairs between two parts of one bag, in both orders."""
    ending, beginning = (
        earlier.rows(earlier.offsets[-2], len(earlier))[1],
        later.rows(0, later.offsets[1])[1],
    )
    return 2 * pair_sums_by_stretch(kernel, ending, beginning, stretches, dtype)[:, 0]


def traces(data: Distributions) -> np.ndarray:
    return summed_by_bag(data, _traces)


def _traces(block: Block) -> np.ndarray:
    return variances_of(block).sum(axis=1, keepdims=True)


def summed_by_bag(data: Distributions, function: Callable[[Block], np.ndarray]) -> np.ndarray:
    """An additive (bags, k) function of blocks, summed over each bag's pieces, as (k, m)."""
    data, restore = data.in_source_order()
    (graph, pieces), name = data.cut(), unique_name("per-bag")
    keys = [
        add_task(graph, (name, i), _of_piece, key, piece=piece, apply=function)
        for i, (piece, key) in enumerate(pieces)
    ]
    parts = run(graph, keys)
    sums = np.zeros((len(data), parts[0].shape[1]))
    for (piece, _), part in zip(pieces, parts, strict=True):
        sums[piece.first_bag : piece.first_bag + piece.n_bags] += part
    return sums.T if restore is None else sums[restore].T


def _of_piece(
    chunk: dict[str, np.ndarray], piece: Any, apply: Callable[[Block], np.ndarray]
) -> np.ndarray:
    return apply(piece.block(chunk))
