"""Unbiased self-kernels: Σ w_i w_j k(x_i, x_j) / Σ w_i w_j, over the pairs of different points in a bag."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from kmedist.cluster.execution import compute, run
from kmedist.cluster.graphs import add_task, unique_name
from kmedist.data import Distributions
from kmedist.data.pieces import Piece
from kmedist.embedding.costs import pair_seconds
from kmedist.embedding.panels import Panels, panel_shape
from kmedist.embedding.self_kernels import summed_by_bag, sums_within_bags
from kmedist.errors import DataError
from kmedist.features import FeatureMap
from kmedist.kernels import Block, Kernel
from kmedist.kernels.self_sums import distinct_pair_sums

# A difference that is a smaller share of its terms than this has lost too many digits.
_LEAST_REMAINDER = 1 / 8
_ROWS_AT_ONCE = 256

PointFeatures = Callable[[np.ndarray], np.ndarray]


def unbiased_self_kernels(
    bags: Distributions,
    biased: np.ndarray,
    kernel: Kernel,
    features: FeatureMap | None,
    stretches: Sequence[float],
) -> np.ndarray:
    """The unbiased values for the self-kernels ``biased``, both as (stretches, bags).

    Each point's pair with itself is subtracted. Where that would cancel, as when one point has most of the
    weight or the kernel is narrow, the other pairs are summed afresh in float64.
    """
    kernels = [kernel.rescaled(stretch) for stretch in stretches]
    terms = summed_by_bag(bags, partial(_diagonal_terms, kernels))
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
    if (single := n_draws < 1.5).any():
        raise DataError(
            f"Bag {str(bags.ids[single][0])!r} has one point with any weight, so it has no unbiased self-kernel. "
            "Leave the bag out, or do without unbiased."
        )
    pair_weights = 1 - diagonal[0]
    pair_sums = biased - diagonal[1:]
    cancels = (np.abs(pair_sums) < _LEAST_REMAINDER * np.abs(biased)).any(axis=0)
    rows = np.flatnonzero(cancels | (pair_weights < _LEAST_REMAINDER))
    # Counts are draws of equal weight, of which none can dominate.
    if len(rows) and not has_counts:
        ordered, restore = bags.take(rows).in_source_order()
        order = slice(None) if restore is None else restore
        pair_weights[rows] = _feature_pair_sums(ordered, _constant_feature)[order]
        if features is None:
            pair_sums[:, rows] = _exact_pair_sums(ordered, kernel, stretches)[:, order]
        else:
            precise = features.holding(kernel, "float64", **features.arrays)
            pair_sums[:, rows] = _feature_pair_sums(ordered, partial(_point_features, precise))[
                order
            ]
    return pair_sums / pair_weights


def _diagonal_terms(kernels: Sequence[Kernel], block: Block) -> np.ndarray:
    """For each bag: how many rows have weight, Σ w², and Σ w² k(x, x) under each kernel.

    A word's count is so many draws, each of weight 1 / total; the caller divides by that total.
    """
    draw_weights = block.weights if block.words is None else np.ones(len(block))
    block = block.expand_words()
    columns = [draw_weights, *(kernel.diagonal(block.points) * draw_weights for kernel in kernels)]
    n_weighted = np.add.reduceat((block.weights > 0).astype(np.float64), block.offsets[:-1])
    return np.column_stack([n_weighted, block.reduce(np.stack(columns, axis=1))])


def _exact_pair_sums(bags: Distributions, kernel: Kernel, stretches: Sequence[float]) -> np.ndarray:
    """Σ w_i w_j k(x_i, x_j) over i ≠ j, as (stretches, bags), for bags in source order."""
    panels = Panels.of(bags, *panel_shape(bags, pair_seconds(kernel, bags, bags), len(bags)))
    within_panel = partial(distinct_pair_sums, kernel, stretches=stretches)
    return sums_within_bags(panels, within_panel, kernel, stretches, "float64")


def _feature_pair_sums(bags: Distributions, features_of: PointFeatures) -> np.ndarray:
    """Σ w_i w_j ⟨φ(x_i), φ(x_j)⟩ over i ≠ j, for bags in source order. Each point meets the sum of those before it."""
    graph, pieces = bags.cut()
    name = unique_name("distinct-pairs")
    keys = [
        add_task(graph, (name, i), _pairs_in_piece, chunk, piece=piece, features_of=features_of)
        for i, (piece, chunk) in enumerate(pieces)
    ]
    sums = np.zeros(len(bags))
    open_bag = -1
    open_total = np.zeros(0)
    for (piece, _), (within, first_total, last_total) in zip(pieces, run(graph, keys), strict=True):
        sums[piece.first_bag : piece.first_bag + piece.n_bags] += within
        if piece.first_bag == open_bag:
            sums[open_bag] += 2 * open_total @ first_total
            if piece.n_bags == 1:
                last_total = last_total + open_total
        open_bag = piece.first_bag + piece.n_bags - 1
        open_total = last_total
    return sums


def _pairs_in_piece(
    chunk: dict[str, np.ndarray], piece: Piece, features_of: PointFeatures
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each bag's sum over its pairs in one piece, and Σ w φ(x) of the first and last bag, which may go on outside."""
    block = piece.block(chunk)
    sums = np.zeros(block.n_bags)
    zero = np.zeros(features_of(block.points[:1]).shape[1])
    first_total = total = zero
    for bag in range(block.n_bags):
        total = zero
        for start in range(block.offsets[bag], block.offsets[bag + 1], _ROWS_AT_ONCE):
            rows = slice(start, min(start + _ROWS_AT_ONCE, block.offsets[bag + 1]))
            weighted = block.weights[rows, None] * features_of(block.points[rows])
            running = np.cumsum(np.vstack([total, weighted]), axis=0)
            sums[bag] += 2 * np.vdot(running[:-1], weighted)
            total = running[-1].copy()
        if bag == 0:
            first_total = total
    return sums, first_total, total


def _point_features(features: FeatureMap, points: np.ndarray) -> np.ndarray:
    return features.embed(Block.of_points(points))


def _constant_feature(points: np.ndarray) -> np.ndarray:
    return np.ones((len(points), 1))
