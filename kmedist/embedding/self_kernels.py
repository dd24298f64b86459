"""Computing each bag's kernel with itself, K(P, P), with or without bias.

The plain value is Σ w_i w_j k(x_i, x_j) over all the pairs of a bag's points. The unbiased one is
the U-statistic Σ w_i w_j k(x_i, x_j) / Σ w_i w_j over the pairs with i ≠ j.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from kmedist.compute.execution import compute, run_graph
from kmedist.compute.graphs import add_task, unique_name
from kmedist.data import Distributions
from kmedist.data.reduction import BagReduction, reduce_bags
from kmedist.embedding.costs import pair_seconds
from kmedist.embedding.panels import Panels, panel_shape
from kmedist.errors import DataError
from kmedist.kernels import Block, Kernel
from kmedist.kernels.features import FeatureMap
from kmedist.kernels.gaussians import variances_of
from kmedist.kernels.self_sums import distinct_pair_sums, self_sums

# A difference that is a smaller share of its terms than this has lost too many digits.
_MIN_REMAINDER = 1 / 8
_ROWS_AT_ONCE = 256


def self_kernels(
    panels: Panels, kernel: Kernel, scales: Sequence[float], dtype: str
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the (scales, m) self-kernels of m bags, and each bag's mean absolute projection.

    The projection, of shape (m,), is a cheap signature of a bag's points that no kernel affects.
    """
    within_panel = partial(_self_sums_and_projections, kernel=kernel, scales=scales, dtype=dtype)
    sums = _sums_within_bags(panels, within_panel, kernel, scales, dtype)
    return sums[:-1], sums[-1]


def _sums_within_bags(
    panels: Panels,
    within_panel: Callable[[Block], np.ndarray],
    kernel: Kernel,
    scales: Sequence[float],
    dtype: str,
) -> np.ndarray:
    """Apply ``within_panel`` to each panel, and add the results up into (k, bags) sums.

    The first of the k rows must be kernel sums, one for each scale. If a bag spans several panels,
    the pairs between its parts are added to those rows. That takes two panels at a time, which is
    why this is not a ``BagReduction``.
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
    """Compute a row of self-kernel sums for each scale, and last Σ w |x · v| for a fixed v."""
    direction = np.sqrt(np.arange(2, block.points.shape[1] + 2))
    projections = block.through_words(
        lambda rows: rows.reduce(np.abs(rows.points @ direction)[:, None])
    )
    return np.vstack([self_sums(kernel, block, scales, dtype), projections.T])


def _sums_between_parts(
    earlier: Block, later: Block, kernel: Kernel, scales: Sequence[float], dtype: str
) -> np.ndarray:
    """Sum the kernel between the last bag of ``earlier`` and the first of ``later``, both ways."""
    _, ending = earlier.rows(earlier.offsets[-2], len(earlier))
    _, beginning = later.rows(0, later.offsets[1])
    return 2 * kernel.pair_sums_at_scales(ending, beginning, scales, dtype)[:, 0]


def traces(data: Distributions) -> np.ndarray:
    """Compute the trace of each Gaussian's covariance, as (m,)."""
    return reduce_bags(data, BagReduction(partial=_traces, width=1)).compute()[:, 0]


def _traces(block: Block) -> np.ndarray:
    return variances_of(block).sum(axis=1, keepdims=True)


def unbiased_self_kernels(
    bags: Distributions,
    biased: np.ndarray,
    kernel: Kernel,
    features: FeatureMap | None,
    scales: Sequence[float],
) -> np.ndarray:
    """Turn the (scales, bags) self-kernels ``biased`` into unbiased ones.

    Each point's pair with itself is subtracted. Where that would cancel, as when one point has most
    of the weight or the kernel is narrow, the other pairs are summed afresh in float64: under
    ``features`` if there are any, and otherwise under the exact kernel.
    """
    kernels = [kernel.rescaled(scale) for scale in scales]
    reduction = BagReduction(partial=partial(_diagonal_terms, kernels), width=2 + len(kernels))
    terms = reduce_bags(bags, reduction).compute().T
    n_draws = terms[0]
    diagonal = terms[1:]
    has_counts = bags.points.has("words")
    if has_counts:
        if (compute(bags.gather("weights")) % 1).any():
            raise DataError(
                "An unbiased estimate needs whole counts, each one a draw. Give the raw counts."
            )
        n_draws = bags.weight_totals
        diagonal = diagonal / n_draws
    is_single = n_draws < 1.5
    if is_single.any():
        raise DataError(
            f"Bag {str(bags.ids[is_single][0])!r} has one point with any weight, so it has no "
            "unbiased self-kernel. Leave the bag out, or do without unbiased."
        )
    pair_weights = 1 - diagonal[0]
    pair_sums = biased - diagonal[1:]
    cancels = (np.abs(pair_sums) < _MIN_REMAINDER * np.abs(biased)).any(axis=0)
    rows = np.flatnonzero(cancels | (pair_weights < _MIN_REMAINDER))
    # Counts are draws of equal weight, of which none can dominate.
    if len(rows) and not has_counts:
        imprecise = bags.take(rows)
        pair_weights[rows] = _feature_pair_sums(imprecise, None)
        if features is None:
            pair_sums[:, rows] = _exact_pair_sums(imprecise, kernel, scales)
        else:
            precise = features.with_fitted_state(kernel, "float64", **features.arrays)
            pair_sums[:, rows] = _feature_pair_sums(imprecise, precise)
    return pair_sums / pair_weights


def _diagonal_terms(kernels: Sequence[Kernel], block: Block) -> np.ndarray:
    """Compute each bag's number of weighted rows, its Σ w², and Σ w² k(x, x) for each kernel.

    In a bag of words, a count of c is c draws of weight 1 / total. The caller divides by the total.
    """
    draw_weights = block.weights if block.words is None else np.ones(len(block))
    block = block.expand_words()
    columns = [draw_weights, *(kernel.diagonal(block.points) * draw_weights for kernel in kernels)]
    n_weighted = np.add.reduceat((block.weights > 0).astype(np.float64), block.offsets[:-1])
    return np.column_stack([n_weighted, block.reduce(np.stack(columns, axis=1))])


def _exact_pair_sums(bags: Distributions, kernel: Kernel, scales: Sequence[float]) -> np.ndarray:
    """Compute Σ w_i w_j k(x_i, x_j) over i ≠ j in float64, as (scales, bags)."""
    bags, restore = bags.in_source_order()
    panels = Panels.from_bags(bags, *panel_shape(bags, pair_seconds(kernel, bags, bags), len(bags)))
    within_panel = partial(distinct_pair_sums, kernel, scales=scales)
    sums = _sums_within_bags(panels, within_panel, kernel, scales, "float64")
    return sums if restore is None else sums[:, restore]


def _feature_pair_sums(bags: Distributions, features: FeatureMap | None) -> np.ndarray:
    """Compute Σ w_i w_j ⟨φ(x_i), φ(x_j)⟩ over i ≠ j, as (bags,). Without ``features``, φ is 1.

    Each point is multiplied by the sum of those before it, so nothing is subtracted.
    """
    width = 1 + (1 if features is None else features.n_components)
    reduction = BagReduction(
        partial=partial(_feature_pairs_in_block, features, width),
        combine=_combine_feature_pairs,
        width=width,
    )
    return compute(reduce_bags(bags, reduction).values[:, 0])


def _feature_pairs_in_block(features: FeatureMap | None, width: int, block: Block) -> np.ndarray:
    """Compute a row for each bag of a block: the sum over its pairs, and then its Σ w φ(x)."""
    partials = np.zeros((block.n_bags, width))
    for bag, row in enumerate(partials):
        stop = block.offsets[bag + 1]
        for start in range(block.offsets[bag], stop, _ROWS_AT_ONCE):
            strip = slice(start, min(start + _ROWS_AT_ONCE, stop))
            weighted = block.weights[strip, None]
            if features is not None:
                weighted = weighted * features.embed(Block.from_points(block.points[strip]))
            running = np.cumsum(np.vstack([row[1:], weighted]), axis=0)
            row[0] += 2 * np.vdot(running[:-1], weighted)
            row[1:] = running[-1]
    return partials


def _combine_feature_pairs(parts: np.ndarray) -> np.ndarray:
    """Merge the rows of one bag's parts, adding the pairs that lie between different parts."""
    combined = parts[0].copy()
    for part in parts[1:]:
        pairs_between = 2 * combined[1:] @ part[1:]
        combined += part
        combined[0] += pairs_between
    return combined
