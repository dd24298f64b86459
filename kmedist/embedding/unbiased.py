"""Unbiased self-kernels: Σ w_i w_j k(x_i, x_j) / Σ w_i w_j over a bag's pairs with i ≠ j."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from kmedist.compute.execution import compute
from kmedist.data import Distributions
from kmedist.data.reduction import BagReduction, reduce_bags
from kmedist.embedding.costs import pair_seconds
from kmedist.embedding.panels import Panels, panel_shape
from kmedist.embedding.self_kernels import sums_within_bags
from kmedist.errors import DataError
from kmedist.kernels import Block, Kernel
from kmedist.kernels.features import FeatureMap
from kmedist.kernels.self_sums import distinct_pair_sums

# A difference that is a smaller share of its terms than this has lost too many digits.
_LEAST_REMAINDER = 1 / 8
_ROWS_AT_ONCE = 256


def unbiased_self_kernels(
    bags: Distributions,
    biased: np.ndarray,
    kernel: Kernel,
    features: FeatureMap | None,
    scales: Sequence[float],
) -> np.ndarray:
    """The unbiased values for the self-kernels ``biased``, both as (scales, bags).

    Each point's pair with itself is subtracted. Where that would cancel, as when one point has most
    of the weight or the kernel is narrow, the other pairs are summed afresh in float64.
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
    cancels = (np.abs(pair_sums) < _LEAST_REMAINDER * np.abs(biased)).any(axis=0)
    rows = np.flatnonzero(cancels | (pair_weights < _LEAST_REMAINDER))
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
    """Each bag's number of rows with weight, its Σ w², and its Σ w² k(x, x) under each kernel.

    A word's count is so many draws, each of weight 1 / total; the caller divides by that total.
    """
    draw_weights = block.weights if block.words is None else np.ones(len(block))
    block = block.expand_words()
    columns = [draw_weights, *(kernel.diagonal(block.points) * draw_weights for kernel in kernels)]
    n_weighted = np.add.reduceat((block.weights > 0).astype(np.float64), block.offsets[:-1])
    return np.column_stack([n_weighted, block.reduce(np.stack(columns, axis=1))])


def _exact_pair_sums(bags: Distributions, kernel: Kernel, scales: Sequence[float]) -> np.ndarray:
    """Σ w_i w_j k(x_i, x_j) over i ≠ j, as (scales, bags)."""
    bags, restore = bags.in_source_order()
    panels = Panels.of(bags, *panel_shape(bags, pair_seconds(kernel, bags, bags), len(bags)))
    within_panel = partial(distinct_pair_sums, kernel, scales=scales)
    sums = sums_within_bags(panels, within_panel, kernel, scales, "float64")
    return sums if restore is None else sums[:, restore]


def _feature_pair_sums(bags: Distributions, features: FeatureMap | None) -> np.ndarray:
    """Σ w_i w_j ⟨φ(x_i), φ(x_j)⟩ over i ≠ j, as (bags,). Without a feature map, φ is 1.

    Each point meets the sum of those before it, so nothing is subtracted. A partial row holds a
    part's sum over its pairs, and then its Σ w φ(x).
    """
    width = 1 + (1 if features is None else features.n_components)
    reduction = BagReduction(
        partial=partial(_feature_pairs_in_block, features, width),
        combine=_combine_feature_pairs,
        width=width,
    )
    return compute(reduce_bags(bags, reduction).values[:, 0])


def _feature_pairs_in_block(features: FeatureMap | None, width: int, block: Block) -> np.ndarray:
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
    combined = parts[0].copy()
    for part in parts[1:]:
        pairs_between = 2 * combined[1:] @ part[1:]
        combined += part
        combined[0] += pairs_between
    return combined
