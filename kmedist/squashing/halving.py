"""Choosing equally weighted points: a random draw, halved until it has the size that is asked for.

This is a form of kernel halving. Picking the best points one by one would favour those at the edge
of the data, and so bias every statistic that the kernel does not see. Here the MMD only decides
between the two rows of a pair, which have the same chance. So each row is kept about as often as
its weight asks.
"""

import numpy as np
from scipy.spatial import KDTree

from kmedist.data.rows import tiles
from kmedist.data.sampling import as_bytes
from kmedist.kernels import Kernel

_MAX_SWEEPS = 8


def systematic_draw(
    x: np.ndarray, weights: np.ndarray, n_draws: int, units: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Make ``n_draws`` draws from (n, d) rows by systematic sampling on their (n,) weights.

    Return the positions of the rows that were drawn, and how often each was. They are in the order
    of a k-d tree, with columns measured in ``units``, so that consecutive rows are near each other.
    """
    _, firsts, distinct_of_row = np.unique(as_bytes(x), return_index=True, return_inverse=True)
    leaves = KDTree((x[firsts] - x[0]) / units, leafsize=2).indices
    ranks = np.argsort(leaves)
    # Equal rows are shuffled, since their labels and other columns may follow the table's order.
    order = np.lexsort((rng.random(len(x)), ranks[distinct_of_row]))
    running = np.cumsum(weights[order], dtype=np.float64)
    steps = (np.arange(n_draws) + rng.random()) / n_draws
    places = np.searchsorted(running, steps * running[-1])
    places, counts = np.unique(places, return_counts=True)
    return order[places], counts


def halve_to_size(
    kernel: Kernel,
    pool: np.ndarray,
    counts: np.ndarray,
    means: np.ndarray,
    size: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Halve a ``systematic_draw`` until ``size`` positions in the pool remain. Some may repeat.

    ``pool`` has the (m, d) drawn rows, and their (m,) ``counts`` sum to ``size`` times a power of
    two. ``means`` has the embedding to approach, evaluated at each of them.
    """
    counts = counts.copy()
    while counts.sum() > size:
        # A row that was drawn an even number of times keeps half of them. The others pair up with
        # a neighbour.
        odd = np.flatnonzero(counts % 2)
        if len(odd):
            sums = _kernel_sums(kernel, pool[odd], pool[counts > 0], counts[counts > 0])
            excess = sums - counts.sum() * means[odd]
            gram = _gram_of_differences(kernel, pool[odd[::2]], pool[odd[1::2]])
            signs = _balancing_signs(gram, excess[::2] - excess[1::2], rng)
            counts[odd[::2]] += signs
            counts[odd[1::2]] -= signs
        counts //= 2
    return np.repeat(np.arange(len(pool)), counts)


def _kernel_sums(
    kernel: Kernel, points: np.ndarray, others: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """Compute Σ_j counts_j k(point, others_j) for each point, in float64."""
    return np.concatenate(
        [kernel.matrix(points[rows], others) @ counts for rows in tiles(len(points), len(others))]
    )


def _gram_of_differences(kernel: Kernel, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Compute the (pairs, pairs) Gram matrix of the differences φ(left_i) − φ(right_i)."""
    gram = kernel.matrix(left, left) + kernel.matrix(right, right)
    between = kernel.matrix(left, right)
    gram -= between
    gram -= between.T
    return gram


def _balancing_signs(gram: np.ndarray, linear: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Find signs s that make sᵀ gram s + 2 sᵀ linear small, by local search.

    They start at random, and are flipped singly or in twos while that helps.
    """
    signs = rng.choice([-1, 1], len(linear))
    diagonal = np.diagonal(gram).copy()
    gradient = gram @ signs + linear
    for _ in range(_MAX_SWEEPS):
        before = signs.copy()
        for first in rng.permutation(len(signs)):
            # A quarter of the change in the objective, on flipping each sign alone and along with
            # the first.
            alone = diagonal - signs * gradient
            together = alone + alone[first] + 2 * signs[first] * signs * gram[first]
            together[first] = alone[first]
            second = together.argmin()
            if together[second] < 0:
                for flipped in {first, second}:
                    gradient -= 2 * signs[flipped] * gram[flipped]
                    signs[flipped] *= -1
        if (signs == before).all():
            break
    return signs
