"""Least-squares boosting of oblivious trees, in which all the nodes of a level share one split."""

import numpy as np

from kmedist.loops.jit import loop

N_BINS = 32


@loop
def grow_trees(
    bins: np.ndarray,
    residuals: np.ndarray,
    weights: np.ndarray,
    candidates: np.ndarray,
    penalty: float,
    rate: float,
    splits: np.ndarray,
    leaves: np.ndarray,
) -> None:
    """Grow a tree for each row of ``weights``, and take its leaves from the ``residuals``.

    ``bins`` is (features, bags), and ``residuals`` (bags, targets). Each tree weighs the bags anew,
    and tries its own (depth, count) ``candidates`` among the features. It fills in (depth, 2)
    ``splits``, each a feature and the last bin on its low side, and (2^depth, targets) ``leaves``.
    """
    n_bags, n_targets = residuals.shape
    depth = splits.shape[1]
    sums = np.empty((1 << depth, N_BINS, n_targets + 1))
    terms = np.empty((n_bags, n_targets + 1))
    gains = np.empty(N_BINS)
    for tree in range(len(weights)):
        counted = np.flatnonzero(weights[tree])
        for i, bag in enumerate(counted):
            terms[i, n_targets] = weights[tree, bag]
            for target in range(n_targets):
                terms[i, target] = weights[tree, bag] * residuals[bag, target]
        nodes = np.zeros(n_bags, np.uint8)
        for level in range(depth):
            best = -1.0
            for feature in candidates[tree, level]:
                sums[: 1 << level] = 0
                for i, bag in enumerate(counted):
                    for j in range(n_targets + 1):
                        sums[nodes[bag], bins[feature, bag], j] += terms[i, j]
                _split_gains(sums[: 1 << level], penalty, gains)
                for last in range(N_BINS - 1):
                    if gains[last] > best:
                        best = gains[last]
                        splits[tree, level, 0] = feature
                        splits[tree, level, 1] = last
            for row in range(n_bags):
                if bins[splits[tree, level, 0], row] > splits[tree, level, 1]:
                    nodes[row] += 1 << level

        sums[:, 0] = 0
        for i, bag in enumerate(counted):
            for j in range(n_targets + 1):
                sums[nodes[bag], 0, j] += terms[i, j]
        for target in range(n_targets):
            for node in range(1 << depth):
                leaves[tree, node, target] = (
                    rate * sums[node, 0, target] / (sums[node, 0, n_targets] + penalty)
                )
            for row in range(n_bags):
                residuals[row, target] -= leaves[tree, nodes[row], target]


@loop
def _split_gains(sums: np.ndarray, penalty: float, gains: np.ndarray) -> None:
    """Score a split after each bin, from (nodes, bins, targets + 1) sums that end in the weight."""
    n_targets = sums.shape[2] - 1
    gains[:] = 0
    for node in range(len(sums)):
        for last in range(1, N_BINS):
            for j in range(n_targets + 1):
                sums[node, last, j] += sums[node, last - 1, j]
        for last in range(N_BINS - 1):
            low = high = 0.0
            for j in range(n_targets):
                low += sums[node, last, j] ** 2
                high += (sums[node, N_BINS - 1, j] - sums[node, last, j]) ** 2
            low_weight = sums[node, last, n_targets]
            high_weight = sums[node, N_BINS - 1, n_targets] - low_weight
            gains[last] += low / (low_weight + penalty) + high / (high_weight + penalty)


@loop
def sum_leaves(bins: np.ndarray, splits: np.ndarray, leaves: np.ndarray) -> np.ndarray:
    """Add up the leaves that (features, bags) ``bins`` lead to, as (targets, bags)."""
    n_bags = bins.shape[1]
    out = np.zeros((leaves.shape[2], n_bags))
    nodes = np.empty(n_bags, np.uint8)
    for tree in range(len(splits)):
        nodes[:] = 0
        for level in range(splits.shape[1]):
            column = bins[splits[tree, level, 0]]
            last = np.uint8(splits[tree, level, 1])
            bit = np.uint8(1 << level)
            for bag in range(n_bags):
                nodes[bag] += bit * (column[bag] > last)
        for target in range(leaves.shape[2]):
            for bag in range(n_bags):
                out[target, bag] += leaves[tree, nodes[bag], target]
    return out
