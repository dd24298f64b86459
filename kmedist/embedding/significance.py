"""P-values for a difference between two samples, from the Gram matrix of both together.

The first sample has the first ``n_first`` rows.
"""

import dask.array as da
import numpy as np
from scipy import stats

from kmedist.compute.execution import compute
from kmedist.compute.graphs import matmul
from kmedist.embedding import sampling_noise
from kmedist.errors import DataError

_PERMUTATIONS_AT_ONCE = 1024


def require_two_each(n_first: int, n_second: int) -> None:
    if min(n_first, n_second) < 2:
        raise DataError(
            "Each sample needs at least two points, bags or groups; "
            f"these have {n_first} and {n_second}."
        )


def permutation_test(
    values: da.Array,
    n_first: int,
    n_permutations: int,
    seed: int,
    studentise: bool = False,
    pairs: np.ndarray | None = None,
    tolerance: float = 0.0,
) -> tuple[float, float]:
    """The unbiased estimate of MMD², and its p-value.

    With ``studentise``, permutations are ranked by MMD² over the summed variances of the two means.
    Each row of ``pairs`` has a unit of each sample, and those only trade places with each other.
    Estimates within ``tolerance`` of each other are ties.
    """
    n = n_first
    m = len(values) - n_first
    require_two_each(n, m)
    diagonal = compute(da.diagonal(values)).astype(np.float64)
    row_sums = compute(matmul(values, np.ones((n + m, 1))))[:, 0] - diagonal
    # Ties count against rejecting, and rounding must not break them.
    rounding = 1e-12 * np.abs(diagonal).max()

    def statistics(members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """MMD² for each column of memberships of the first sample, and what to divide it by."""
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
    if pairs is not None:
        observed += _excess_of_pairs(compute(values), n, pairs)
    return float(observed), (1 + n_as_large) / (1 + n_permutations)


def _shuffled(
    is_first: np.ndarray, pairs: np.ndarray | None, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Rows of permuted memberships of the first sample."""
    members = np.tile(is_first, (count, 1))
    if pairs is None:
        return rng.permuted(members, axis=1)
    alone = np.setdiff1d(np.arange(len(is_first)), pairs)
    members[:, alone] = rng.permuted(members[:, alone], axis=1)
    swaps = rng.random((count, len(pairs))) < 0.5
    members[:, pairs[:, 0]] = ~swaps
    members[:, pairs[:, 1]] = swaps
    return members


def _excess_of_pairs(values: np.ndarray, n_first: int, pairs: np.ndarray) -> float:
    """How much the likeness of partners lowers the estimate of MMD²."""
    across = values[:n_first, n_first:]
    of_partners = values[pairs[:, 0], pairs[:, 1]].sum()
    return 2 * float(across.mean() - (across.sum() - of_partners) / (across.size - len(pairs)))


def welch_pvalue(values: np.ndarray, n_first: int) -> float:
    """Welch's test of equal means in the feature space of a Gram matrix of both samples.

    The degrees of freedom are Satterthwaite's.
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
        residuals = sampling_noise.centred(block)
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
