"""A level-2 kernel that is blind to how noisy the bags' embeddings are.

A bag of few points, or of uneven weights, lies further from its distribution's embedding. A level-2
RBF kernel sees that as a difference. Its expansion to second order can be estimated without the
bias: the product of two independent halves of a bag takes the place of the bag's square.
"""

import numpy as np
from scipy import stats

from kmedist.cluster.execution import compute
from kmedist.data import Bags, Distributions
from kmedist.data.pieces import offsets_of
from kmedist.data.reduction import BagReduction, reduce_bags
from kmedist.kernels import Block

# Noise levels within this ratio count as equal.
_EQUAL_RATIO = 1.01
# Mean noise levels beyond this ratio count as different, however few the bags.
_DIFFERENT_RATIO = 1.25


def noise_levels(data: Distributions) -> np.ndarray:
    """One over each bag's effective number of points. Its embedding's variance is in proportion."""
    if _has_whole_counts(data):
        return 1 / data.weight_totals
    if data.points.has("weights"):
        return reduce_bags(data, BagReduction(partial=_squared_weights, width=1)).compute()[:, 0]
    return 1 / data.sizes


def levels_differ(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two samples' noise levels are too unlike to exchange their bags or groups."""
    pooled = np.concatenate([first, second])
    if pooled.max() <= _EQUAL_RATIO * pooled.min():
        return False
    low, high = sorted([first.mean(), second.mean()])
    if high > _DIFFERENT_RATIO * low:
        return True
    standard_error = np.sqrt(first.var() / len(first) + second.var() / len(second))
    return bool(
        high - low > 2 * standard_error
        or stats.ks_2samp(first, second, method="asymp").pvalue < 0.05
    )


def obstacle_to_halving(data: Distributions) -> str | None:
    """Why these bags cannot each be split into two independent halves, or None if they can."""
    if data.fidelity is not None:
        return "squashed bags are not independent draws"
    if _has_whole_counts(data):
        n_draws = data.weight_totals
    elif data.points.has("words"):
        return "counts that are not whole do not tell the number of draws"
    elif data.points.has("weights"):
        n_draws = reduce_bags(data, BagReduction(partial=_weighted_rows, width=1)).compute()[:, 0]
    else:
        n_draws = data.sizes
    is_single = n_draws < 2
    if is_single.any():
        return f"bag {str(data.ids[is_single][0])!r} has only one point"
    return None


def halved(bags: Bags, rng: np.random.Generator) -> tuple[Bags, np.ndarray]:
    """Split bag i at random into bags 2i and 2i + 1.

    Also returns each half's share of its bag's weight, as (bags, 2).
    """
    draws = _draws_by_row(bags)
    weights = None if bags.weights is None else compute(bags.weights)
    half_rows = []
    half_weights = []
    for start, stop in zip(bags.offsets[:-1], bags.offsets[1:], strict=True):
        for half in _split_draws(draws[start:stop], rng):
            rows = start + np.flatnonzero(half)
            half_rows.append(rows)
            if weights is not None:
                half_weights.append(weights[rows] * half[rows - start] / draws[rows])
    sizes = np.array([len(rows) for rows in half_rows])
    halves = Bags(
        bags.samples[np.concatenate(half_rows)],
        offsets_of(sizes),
        weights=None if weights is None else np.concatenate(half_weights),
        columns=bags.columns,
    )
    totals = halves.weight_totals.reshape(-1, 2)
    return halves, totals / totals.sum(axis=1, keepdims=True)


def first_order_kernel(products: np.ndarray) -> tuple[np.ndarray, float]:
    """The linear term of a level-2 RBF kernel about the mean bag, and σ², from inner products."""
    linear = centred(products)
    squared_norms = np.diagonal(linear)
    if squared_norms.sum() <= 0:
        return np.zeros_like(linear), 1.0
    # The furthest bags set σ, since the expansion holds only within about σ of the mean.
    squared_lengthscale = float(squared_norms @ squared_norms / squared_norms.sum())
    return linear / squared_lengthscale, squared_lengthscale


def second_order_kernel(
    products: np.ndarray, shares: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """A level-2 RBF kernel to second order about the mean bag, from the products of ``halved``.

    Also returns each bag's dispersion, which estimates its squared MMD from the mean bag without
    bias, and σ².
    """
    by_half = products.reshape(len(shares), 2, len(shares), 2)
    kernel, squared_lengthscale = first_order_kernel(
        np.einsum("iajb,ia,jb->ij", by_half, shares, shares)
    )
    # First and second halves are centred apart, which keeps their noise independent.
    firsts = centred(by_half[:, 0, :, 0])
    seconds = centred(by_half[:, 1, :, 1])
    crossed = centred(by_half[:, 0, :, 1])
    dispersions = np.diagonal(crossed).copy()
    quadratic = firsts * seconds + crossed * crossed.T + np.outer(dispersions, dispersions)
    kernel += quadratic / (4 * squared_lengthscale**2)
    return kernel, dispersions, squared_lengthscale


def centred(products: np.ndarray) -> np.ndarray:
    """Inner products after the rows' vectors, and the columns', have had their mean taken away."""
    products = products.astype(np.float64)
    products -= products.mean(axis=0)
    products -= products.mean(axis=1, keepdims=True)
    return products


def _has_whole_counts(data: Distributions) -> bool:
    return data.points.has("words") and not (compute(data.gather("weights")) % 1).any()


def _squared_weights(block: Block) -> np.ndarray:
    return block.reduce(block.weights[:, None])


def _weighted_rows(block: Block) -> np.ndarray:
    """How many of each bag's rows have any weight."""
    running = np.cumsum(np.append(0.0, block.weights > 0))
    return np.diff(running[block.offsets])[:, None]


def _draws_by_row(data: Distributions) -> np.ndarray:
    """How many independent draws each row is: a word its count, any other row with weight one."""
    if not data.points.has("weights"):
        return np.ones(data.sizes.sum(), np.int64)
    weights = compute(data.gather("weights"))
    return (weights if data.points.has("words") else weights > 0).astype(np.int64)


def _split_draws(draws: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """How many of each row's draws go to either half of a bag."""
    total = draws.sum()
    if total < 1e9:
        first = rng.multivariate_hypergeometric(draws, total // 2)
    else:
        # NumPy cannot draw from so many without replacement, and coins halve them evenly enough.
        first = rng.binomial(draws, 0.5)
    return first, draws - first
