"""The statistics of the kernel two-sample test, computed from a Gram matrix among its units.

The first sample's units come first in every matrix here.

Bags of few points lie further from their distribution's embedding, and a level-2 RBF kernel sees
that noise as a difference. Its expansion to second order can be estimated without that bias: the
product of two independent halves of a bag takes the place of the bag's square.
"""

import dask.array as da
import numpy as np
from scipy import stats

from kmedist.comparison.units import Units
from kmedist.compute.execution import compute
from kmedist.compute.graphs import matmul
from kmedist.data import Bags, Distributions
from kmedist.data.points import offsets_of
from kmedist.data.sampling_noise import holds_counts, n_weighted_rows
from kmedist.embedding.space_fitting import double_centred
from kmedist.errors import DataError

_PERMUTATIONS_AT_ONCE = 1024


def require_two_each(units: Units) -> None:
    """Refuse samples that are too small for the unbiased estimate of MMD²."""
    n_first = units.n_first
    n_second = len(units) - n_first
    if min(n_first, n_second) < 2:
        raise DataError(
            "Each sample needs at least two points, bags or groups; "
            f"these have {n_first} and {n_second}."
        )


def permutation_test(
    values: da.Array,
    units: Units,
    n_permutations: int,
    seed: int,
    studentise: bool = False,
    tolerance: float = 0.0,
) -> tuple[float, float]:
    """Estimate MMD² without bias, and give its p-value under permutations of the units.

    Parameters
    ----------
    values : dask array of shape (units, units)
        The kernel between the units.
    units : Units
        The two units of a pair only trade places with each other.
    studentise : bool
        Rank the permutations by MMD² over the summed variances of the two samples' means.
    tolerance : float
        Estimates within this of each other are ties.
    """
    require_two_each(units)
    n = units.n_first
    m = len(units) - n
    pairs = units.pairs
    diagonal = compute(da.diagonal(values)).astype(np.float64)
    row_sums = compute(matmul(values, np.ones((n + m, 1))))[:, 0] - diagonal
    # Ties count against rejecting, and rounding must not break them.
    rounding = 1e-12 * np.abs(diagonal).max()

    def statistics(members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Compute MMD² and its divisor, for each column of marks of the first sample."""
        products = compute(matmul(values, members))
        within_first = np.einsum("ip,ip->p", members, products) - diagonal @ members
        across = row_sums @ members - within_first
        within_second = row_sums.sum() - within_first - 2 * across
        mean_first = within_first / (n * (n - 1))
        mean_second = within_second / (m * (m - 1))
        squared_mmd = mean_first + mean_second - 2 * across / (n * m)
        if not studentise:
            return squared_mmd, np.ones_like(squared_mmd)
        variance_first = diagonal @ members / n - mean_first
        variance_second = diagonal @ (1 - members) / m - mean_second
        return squared_mmd, np.maximum(variance_first / n + variance_second / m, rounding or 1.0)

    is_first = np.arange(n + m) < n
    [observed], [observed_divisor] = statistics(is_first[:, None].astype(np.float64))
    threshold = (observed - max(rounding, tolerance)) / observed_divisor
    rng = np.random.default_rng([seed, 4])
    n_as_large = 0
    for start in range(0, n_permutations, _PERMUTATIONS_AT_ONCE):
        count = min(_PERMUTATIONS_AT_ONCE, n_permutations - start)
        shuffled = _shuffled(is_first, pairs, count, rng)
        permuted, divisors = statistics(shuffled.T.astype(np.float64))
        n_as_large += int((permuted / divisors >= threshold).sum())
    if len(pairs):
        observed += _excess_of_pairs(compute(values), n, pairs)
    return float(observed), (1 + n_as_large) / (1 + n_permutations)


def _shuffled(
    is_first: np.ndarray, pairs: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Draw ``count`` permutations of the marks of the first sample, as (count, units)."""
    members = np.tile(is_first, (count, 1))
    if not len(pairs):
        return rng.permuted(members, axis=1)
    alone = np.setdiff1d(np.arange(len(is_first)), pairs)
    members[:, alone] = rng.permuted(members[:, alone], axis=1)
    swaps = rng.random((count, len(pairs))) < 0.5
    members[:, pairs[:, 0]] = ~swaps
    members[:, pairs[:, 1]] = swaps
    return members


def _excess_of_pairs(values: np.ndarray, n_first: int, pairs: np.ndarray) -> float:
    """Measure how much the likeness of each pair's two units lowers the estimate of MMD²."""
    across = values[:n_first, n_first:]
    of_partners = values[pairs[:, 0], pairs[:, 1]].sum()
    return 2 * float(across.mean() - (across.sum() - of_partners) / (across.size - len(pairs)))


def welch_pvalue(values: np.ndarray, n_first: int) -> float:
    """Run Welch's test of equal means in the feature space of a Gram matrix of both samples.

    The first sample has the first ``n_first`` rows. The degrees of freedom are Satterthwaite's.
    """
    samples = [slice(n_first), slice(n_first, None)]
    sizes = np.array([n_first, len(values) - n_first])
    means = np.empty((2, 2))
    # With Ω the covariance of a sample's mean, these are tr Ω_a and tr Ω_a Ω_b.
    variances = np.empty(2)
    products = np.empty((2, 2))
    divisors = sizes * (sizes - 1.0)
    for a, b in np.ndindex(2, 2):
        block = values[samples[a], samples[b]]
        means[a, b] = block.mean()
        residuals = double_centred(block)
        products[a, b] = np.vdot(residuals, residuals) / (divisors[a] * divisors[b])
        if a == b:
            variances[a] = np.trace(residuals) / divisors[a]
    if variances.sum() <= 0:
        return 0.0
    ratio = (np.trace(means) - 2 * means[0, 1]) / variances.sum()
    # Squares of sample covariances are too large on average. These are the Wishart corrections.
    squared_variances = np.outer(variances, variances)
    for a in np.flatnonzero(sizes > 2):
        n = sizes[a]
        factor = (n - 1) / ((n - 2) * (n + 1))
        squared_variances[a, a] = factor * (n * variances[a] ** 2 - 2 * products[a, a])
        products[a, a] = factor * ((n - 1) * products[a, a] - variances[a] ** 2)
    if np.trace(products) <= 0:
        return 0.0
    numerator_freedom = squared_variances.sum() / products.sum()
    denominator_freedom = squared_variances.sum() / (np.diagonal(products) / (sizes - 1)).sum()
    return float(stats.f.sf(ratio, numerator_freedom, denominator_freedom))


def obstacle_to_halving(data: Distributions) -> str | None:
    """Say why these bags cannot each be split into two independent halves, or return None."""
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

    Returns the halves, and each half's share of its bag's weight, as (bags, 2).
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


def _draws_by_row(data: Distributions) -> np.ndarray:
    """Count the independent draws in each row: its count, or else one if it has any weight."""
    if not data.points.has("weights"):
        return np.ones(data.sizes.sum(), np.int64)
    weights = compute(data.gather("weights"))
    return (weights if holds_counts(data) else weights > 0).astype(np.int64)


def _split_draws(draws: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Deal a bag's draws evenly into two halves. Return each row's number in either."""
    total = draws.sum()
    if total < 1e9:
        first = rng.multivariate_hypergeometric(draws, total // 2)
    else:
        # NumPy cannot draw from so many without replacement, and coins halve them evenly enough.
        first = rng.binomial(draws, 0.5)
    return first, draws - first


def first_order_kernel(products: np.ndarray) -> tuple[np.ndarray, float]:
    """Expand a level-2 RBF kernel to first order about the mean bag.

    ``products`` has the inner products of the bags' embeddings. Returns the kernel matrix, and the
    squared lengthscale σ² that was chosen.
    """
    linear = double_centred(products)
    squared_norms = np.diagonal(linear)
    if squared_norms.sum() <= 0:
        return np.zeros_like(linear), 1.0
    # The furthest bags set σ, since the expansion holds only within about σ of the mean.
    squared_lengthscale = float(squared_norms @ squared_norms / squared_norms.sum())
    return linear / squared_lengthscale, squared_lengthscale


def second_order_kernel(
    products: np.ndarray, shares: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Expand a level-2 RBF kernel to second order about the mean bag, without the bias of noise.

    ``products`` has the inner products of the halves from ``halved``, and ``shares`` their weights.
    Returns the (bags, bags) kernel matrix; each bag's dispersion, which is an unbiased estimate of
    its squared MMD from the mean bag; and σ².
    """
    by_half = products.reshape(len(shares), 2, len(shares), 2)
    kernel, squared_lengthscale = first_order_kernel(
        np.einsum("iajb,ia,jb->ij", by_half, shares, shares)
    )
    # First and second halves are centred apart, which keeps their noise independent.
    firsts = double_centred(by_half[:, 0, :, 0])
    seconds = double_centred(by_half[:, 1, :, 1])
    crossed = double_centred(by_half[:, 0, :, 1])
    dispersions = np.diagonal(crossed).copy()
    quadratic = firsts * seconds + crossed * crossed.T + np.outer(dispersions, dispersions)
    kernel += quadratic / (4 * squared_lengthscale**2)
    return kernel, dispersions, squared_lengthscale
