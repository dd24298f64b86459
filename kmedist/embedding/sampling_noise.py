"""A level-2 kernel that is blind to how noisy the bags' embeddings are.

A bag of few points, or of uneven weights, lies further from its distribution's embedding. A level-2
RBF kernel sees that as a difference. Its expansion to second order can be estimated without the
bias: the product of two independent halves of a bag takes the place of the bag's square.
"""

import numpy as np
import pandas as pd
from scipy import stats

from kmedist.compute.execution import compute
from kmedist.data import Bags, Distributions, Gaussians
from kmedist.data.gaussians import N_POINTS
from kmedist.data.pieces import offsets_of
from kmedist.data.reduction import BagReduction, reduce_bags
from kmedist.data.sampling import sample_bags
from kmedist.kernels import Block

# Noise levels within this ratio count as equal.
_EQUAL_RATIO = 1.01
# Mean noise levels beyond this ratio count as different, however few the bags.
_DIFFERENT_RATIO = 1.25
# Histograms are told by a sample of so many bags and points.
_SAMPLE_SHAPE = (64, 2**13)
# If bags repeated points as they share them, so many repeats would hardly ever come to none.
_MIN_EXPECTED_REPEATS = 4


def noise_levels(data: Distributions) -> np.ndarray:
    """One over each bag's effective number of points. Its embedding's variance is in proportion."""
    if holds_counts(data):
        return 1 / data.weight_totals
    if data.points.has("weights"):
        return squared_weights(data)
    sizes = fitted_sizes(data)
    return 1 / (data.sizes if sizes is None else sizes)


def squared_weights(data: Distributions) -> np.ndarray:
    """Sum the squares of each bag's normalised weights."""
    return reduce_bags(data, BagReduction(partial=_squared_weights, width=1)).compute()[:, 0]


def fitted_sizes(data: Distributions) -> np.ndarray | None:
    """Give the number of points that each Gaussian was fitted to, or None if that is unknown."""
    if not isinstance(data, Gaussians) or N_POINTS not in data.table.meta_names:
        return None
    sizes = pd.to_numeric(data.meta[N_POINTS], errors="coerce").to_numpy(np.float64)
    return sizes.astype(np.int64) if (sizes >= 1).all() else None


def are_histograms(data: Distributions) -> bool:
    """Say whether weighted bags list the same points as each other, and each of them once.

    Their weights then say how common a point is, and their rows are no sample.
    """
    if data.points.has("words"):
        return True
    if not data.points.has("weights"):
        return False
    block, _ = sample_bags(data, *_SAMPLE_SHAPE, np.random.default_rng(0))
    rows = pd.DataFrame(block.points)
    owners = np.repeat(np.arange(block.n_bags), np.diff(block.offsets))
    if rows.assign(owner=owners).duplicated().any():
        return False
    n_holders = rows.value_counts().to_numpy()
    n_shared_pairs = (n_holders * (n_holders - 1)).sum() / 2
    return bool(n_shared_pairs >= _MIN_EXPECTED_REPEATS * max(block.n_bags - 1, 1))


def holds_counts(data: Distributions) -> bool:
    """Say whether the weights count independent draws, as those of whole-number histograms do."""
    if not data.points.has("weights") or data.fidelity is not None:
        return False
    if (data.weight_totals % 1).any() or compute((data.gather("weights") % 1).any()):
        return False
    return are_histograms(data)


def n_weighted_rows(data: Distributions) -> np.ndarray:
    """Count each bag's rows that have any weight."""
    if not data.points.has("weights"):
        return data.sizes
    return reduce_bags(data, BagReduction(partial=_weighted_rows, width=1)).compute()[:, 0]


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
    if holds_counts(data):
        n_draws = data.weight_totals
    elif data.points.has("words"):
        return "counts that are not whole do not tell the number of draws"
    else:
        n_draws = n_weighted_rows(data)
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


def _squared_weights(block: Block) -> np.ndarray:
    return block.reduce(block.weights[:, None])


def _weighted_rows(block: Block) -> np.ndarray:
    """How many of each bag's rows have any weight."""
    running = np.cumsum(np.append(0.0, block.weights > 0))
    return np.diff(running[block.offsets])[:, None]


def _draws_by_row(data: Distributions) -> np.ndarray:
    """How many independent draws each row is: its count, or else one if it has any weight."""
    if not data.points.has("weights"):
        return np.ones(data.sizes.sum(), np.int64)
    weights = compute(data.gather("weights"))
    return (weights if holds_counts(data) else weights > 0).astype(np.int64)


def _split_draws(draws: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """How many of each row's draws go to either half of a bag."""
    total = draws.sum()
    if total < 1e9:
        first = rng.multivariate_hypergeometric(draws, total // 2)
    else:
        # NumPy cannot draw from so many without replacement, and coins halve them evenly enough.
        first = rng.binomial(draws, 0.5)
    return first, draws - first
