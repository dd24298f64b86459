"""What each bag is on its own: its kernel against itself, and a signature of its content."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from kmedist.compute.execution import run_graph
from kmedist.compute.graphs import add_task, unique_name
from kmedist.data import Distributions
from kmedist.data.reduction import BagReduction, reduce_bags
from kmedist.embedding.panels import Panels
from kmedist.kernels import Block, Kernel
from kmedist.kernels.gaussians import variances_of
from kmedist.kernels.self_sums import self_sums


def self_kernels(
    panels: Panels, kernel: Kernel, scales: Sequence[float], dtype: str
) -> tuple[np.ndarray, np.ndarray]:
    """K(P, P) as (scales, m), and each bag's mean absolute projection as (m,)."""
    within_panel = partial(_self_sums_and_projections, kernel=kernel, scales=scales, dtype=dtype)
    sums = sums_within_bags(panels, within_panel, kernel, scales, dtype)
    return sums[:-1], sums[-1]


def sums_within_bags(
    panels: Panels,
    within_panel: Callable[[Block], np.ndarray],
    kernel: Kernel,
    scales: Sequence[float],
    dtype: str,
) -> np.ndarray:
    """Add up the (k, bags) values of ``within_panel``, whose first rows are kernel sums by scale.

    The pairs between the parts of a bag that spans several panels are added to those rows. They
    need two panels at a time, which is why this is not a ``BagReduction``.
    """
    graph = dict(panels.graph)
    name = unique_name("selves")
    between_panels = partial(_sums_between_parts, kernel=kernel, scales=scales, dtype=dtype)
    in_order = panels.all
    keys = []
    first_bags = []
    for i, panel in enumerate(in_order):
        keys.append(add_task(graph, (name, i, i), within_panel, panel.key))
        first_bags.append(panel.first_bag)
        for j in range(i + 1, len(in_order)):
            later = in_order[j]
            if later.first_bag != panel.last_bag:
                break
            keys.append(add_task(graph, (name, i, j), between_panels, panel.key, later.key))
            first_bags.append(panel.last_bag)
    parts = run_graph(graph, keys, "Self-kernels")
    sums = np.zeros((len(parts[0]), sum(panels.chunks)))
    for first_bag, part in zip(first_bags, parts, strict=True):
        sums[: len(part), first_bag : first_bag + part.shape[1]] += part
    return sums


def _self_sums_and_projections(
    block: Block, kernel: Kernel, scales: Sequence[float], dtype: str
) -> np.ndarray:
    """A row of self-kernel sums for each scale, and last Σ w |x · v| for a fixed direction v."""
    direction = np.sqrt(np.arange(2, block.points.shape[1] + 2))
    projections = block.through_words(
        lambda rows: rows.reduce(np.abs(rows.points @ direction)[:, None])
    )
    return np.vstack([self_sums(kernel, block, scales, dtype), projections.T])


def _sums_between_parts(
    earlier: Block, later: Block, kernel: Kernel, scales: Sequence[float], dtype: str
) -> np.ndarray:
    """The pairs, in both orders, between the last bag of one block and the first of the next."""
    _, ending = earlier.rows(earlier.offsets[-2], len(earlier))
    _, beginning = later.rows(0, later.offsets[1])
    return 2 * kernel.pair_sums_at_scales(ending, beginning, scales, dtype)[:, 0]


def traces(data: Distributions) -> np.ndarray:
    """The trace of each Gaussian's covariance, as (m,)."""
    return reduce_bags(data, BagReduction(partial=_traces, width=1)).compute()[:, 0]


def _traces(block: Block) -> np.ndarray:
    return variances_of(block).sum(axis=1, keepdims=True)
