"""``two_sample_test``: do two samples come from one distribution?"""

from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
from scipy import sparse, stats

from kmedist.cluster.execution import compute, run
from kmedist.cluster.graphs import add_task, add_tree, add_value, times, total, unique_name
from kmedist.cluster.planning import Resources
from kmedist.data import Bags, Collection, Distributions, Gram, as_collection
from kmedist.data.column_union import lacks_categories, united
from kmedist.data.concatenate import concatenate
from kmedist.data.pieces import Piece
from kmedist.data.sampling import sample_bags
from kmedist.embedding import sampling_noise
from kmedist.embedding.embed import embed
from kmedist.embedding.gram import gram
from kmedist.embedding.space import fit_space
from kmedist.errors import (
    DataError,
    OptionError,
    check_choice,
    check_dtype,
    check_integer,
    check_seed,
    listing,
    warn,
)
from kmedist.features import FeatureMap
from kmedist.kernels import RBF, Block, DotProduct, Kernel, Linear, as_kernel
from kmedist.kernels.level2 import Finish

_EXACT_MOST = 5000
_BATCHES, _FEWEST_BATCHES, _MOST_BATCHES = 512, 16, 2048
_PERMUTATIONS_AT_ONCE = 1024
# How far bags lie from the mean bag is one direction among many in the second-order kernel, and would drown there.
# So it is also tested alone, with this share of the level.
_DISPERSION_SHARE = 0.2


@dataclass(frozen=True)
class TwoSampleResult:
    """``statistic`` is the unbiased estimate of MMD². ``method`` is "exact" or "linear"."""

    statistic: float
    pvalue: float
    method: str
    n_permutations: int
    kernel: Kernel


def two_sample_test(
    x: Any,
    y: Any,
    *,
    kernel: Any = "auto",
    features: Any = "auto",
    method: str = "auto",
    n_permutations: int = 999,
    random_state: Any = 0,
    dtype: Any = "float32",
) -> TwoSampleResult:
    """Test by permutation whether two independent samples come from the same distribution.

    Parameters
    ----------
    x, y : tables of shape (n, d) and (m, d), NumPy or Dask; or two collections of bags or Gaussians
        Two tables, or two single bags, are compared point by point. Two collections are compared under a
        level-2 RBF kernel, and whole bags are permuted, or whole groups if they have groups. Where one
        sample's bags are smaller or more unevenly weighted, the test allows for their noisier embeddings.
    kernel : "auto", name or Kernel
        Automatic choices are fitted on both samples together, which keeps the test valid.
    features : as for ``gram``
        For collections and for the linear method.
    method : {"auto", "exact", "linear"}
        "exact" permutes points, in time and memory quadratic in their number. "linear" embeds random
        batches of points, and permutes those. "auto" is exact for up to 5,000 points.
    n_permutations : int
        The least possible p-value is 1 / (n_permutations + 1).

    Returns
    -------
    A result with ``statistic``, ``pvalue``, ``method``, ``n_permutations`` and ``kernel``.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> two_sample_test(rng.normal(size=(200, 2)), 2 * rng.normal(size=(200, 2))).pvalue
    0.001
    """
    check_choice("method", method, ("auto", "exact", "linear"))
    count, seed, dtype = (
        check_integer("n_permutations", n_permutations),
        check_seed(random_state),
        check_dtype(dtype),
    )
    first, second = _checked(x, "first"), _checked(y, "second")
    categories_differ = lacks_categories(first, second) or lacks_categories(second, first)
    first, second = united(first, second)
    if categories_differ:
        # A rare category's lengthscale depends on which rows are sampled, and so on the order of the samples.
        first, second = sorted([first, second], key=_sorting_key)
    points = _as_points(first, second)
    if points is None and method == "linear":
        raise OptionError(
            "The linear method compares two tables of points. For large bags, use features='auto'."
        )
    if points is not None and method == "auto":
        method = (
            "exact"
            if features is None or (features == "auto" and sum(map(len, points)) <= _EXACT_MOST)
            else "linear"
        )
    options = {"kernel": kernel, "random_state": seed, "dtype": dtype}
    if points is None:
        return _test_collections(first, second, count, features=features, **options)
    if method == "exact":
        table = (
            da.concatenate(points)
            if any(isinstance(each, da.Array) for each in points)
            else np.concatenate(points)
        )
        pooled = _pooled_gram(
            Bags(table, np.arange(len(table) + 1)),
            features=None if features == "auto" else features,
            **options,
        )
        values, n_first = pooled.values, len(points[0])
    else:
        batches, n_first, fitted = _embedded_batches(*points, kernel, features, seed, dtype)
        batches -= batches.mean(axis=0)
        return TwoSampleResult(
            *_permute(da.from_array(batches @ batches.T), n_first, count, seed),
            method,
            count,
            fitted,
        )
    return TwoSampleResult(*_permute(values, n_first, count, seed), "exact", count, pooled.kernel)


def _sorting_key(data: Distributions) -> list[float]:
    """Some of a sample's values, which do not depend on its chunks or on the order of its columns."""
    block, _ = sample_bags(data, 64, 256, np.random.default_rng(0))
    return [len(data), *np.sort(block.points, axis=None).tolist()]


def _test_collections(
    first: Distributions, second: Distributions, count: int, **options: Any
) -> TwoSampleResult:
    """Permute bags or groups. If those of one sample are noisier, the statistic is studentised."""
    both_bags = isinstance(first, Bags) and isinstance(second, Bags)
    if both_bags and (first.sizes.max() == 1) != (second.sizes.max() == 1):
        raise DataError(
            "One sample is a table of points, and the other is bags. Give both in the same form."
        )
    averaging, n_first = _units(first, second)
    n_units = len(first) + len(second) if averaging is None else averaging.shape[0]
    _require_two_each(n_first, n_units - n_first)
    studentise = both_bags and sampling_noise.levels_differ(
        *map(sampling_noise.noise_levels, (first, second))
    )
    if studentise and isinstance(first, Bags) and isinstance(second, Bags):
        matrices, kernel = _noise_blind_grams(first, second, **options)
    else:
        pooled = _pooled_gram(concatenate(first, second), level2="rbf", **options)
        matrices = [(pooled.values, 1.0)]
        kernel = pooled.kernel
    if averaging is not None:
        group_noise = 1 / np.diff(averaging.indptr)
        studentise = studentise or sampling_noise.levels_differ(
            group_noise[:n_first], group_noise[n_first:]
        )
    statistics = []
    pvalues = []
    for values, share in matrices:
        if averaging is not None:
            values = da.from_array(averaging @ compute(times(values, averaging.T.toarray())))
        statistic, pvalue = _permute(values, n_first, count, options["random_state"], studentise)
        if studentise:
            # Units of unequal noise are not exchangeable, so Welch's test has to agree with the permutations.
            pvalue = max(pvalue, _welch_pvalue(compute(values), n_first) / share)
        statistics.append(statistic)
        pvalues.append(pvalue)
    return TwoSampleResult(statistics[0], min(*pvalues, 1.0), "exact", count, kernel)


def _noise_blind_grams(
    first: Bags, second: Bags, **options: Any
) -> tuple[list[tuple[da.Array, float]], Kernel]:
    """Level-2 Gram matrices that ignore the bags' sizes, each with its share of the level; and the kernel on points."""
    obstacle = sampling_noise.obstacle_to_halving(first) or sampling_noise.obstacle_to_halving(
        second
    )
    if obstacle:
        warn(
            "unequal-sizes",
            f"The bags' effective sizes differ between the samples, and {obstacle}. So the test compares only the "
            "samples' average distributions, and misses a difference in how their bags vary. To test that too, "
            "give bags of two or more raw points or counts.",
        )
        pooled = _pooled_gram(concatenate(first, second), **options)
        values, squared_lengthscale = sampling_noise.first_order_kernel(compute(pooled.values))
        matrices = [(values, 1.0)]
    else:
        rng = np.random.default_rng([options["random_state"], 7])
        first_halves, first_shares = sampling_noise.halved(first, rng)
        second_halves, second_shares = sampling_noise.halved(second, rng)
        pooled = _pooled_gram(concatenate(first_halves, second_halves), **options)
        shares = np.concatenate([first_shares, second_shares])
        values, dispersions, squared_lengthscale = sampling_noise.second_order_kernel(
            compute(pooled.values), shares
        )
        matrices = [
            (values, 1 - _DISPERSION_SHARE),
            (np.outer(dispersions, dispersions), _DISPERSION_SHARE),
        ]
    Finish(RBF(squared_lengthscale**0.5)).warn_of_rounding(pooled.self_kernels, pooled.values.dtype)
    return [(da.from_array(values), share) for values, share in matrices], pooled.kernel


def _welch_pvalue(values: np.ndarray, n_first: int) -> float:
    """Welch's test of equal means in a Gram matrix's feature space, with Satterthwaite's degrees of freedom."""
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


def _require_two_each(n: int, m: int) -> None:
    if min(n, m) < 2:
        raise DataError(
            f"Each sample needs at least two points, bags or groups; these have {n} and {m}."
        )


def _pooled_gram(pooled: Distributions, **options: Any) -> Gram:
    if not Resources.current().can_hold(8 * len(pooled) ** 2):
        raise OptionError(
            f"The exact test on {len(pooled):,} points or bags does not fit in memory. For tables, use "
            "method='linear'; for collections, test a random subset of the bags."
        )
    if isinstance(as_kernel(options["kernel"]), Linear):
        # The statistic ignores the origin, and inner products far from it would cancel.
        pooled = pooled.shifted(-embed(pooled[:1], kernel="linear")[0].astype(np.float64))
    return gram(pooled, **options)


def _checked(sample: Any, which: str) -> Distributions:
    if isinstance(sample, list | tuple) and sample and np.ndim(sample[0]) == 0:
        sample = np.asarray(sample)
    if (
        not isinstance(sample, Collection)
        and getattr(sample, "ndim", None) == 1
        and sample.dtype != object
    ):
        sample = sample[:, None] if isinstance(sample, da.Array) else np.asarray(sample)[:, None]
    try:
        data = as_collection(sample)
    except DataError as error:
        raise DataError(f"In the {which} sample: {error}") from None
    if not isinstance(data, Distributions):
        raise DataError(f"A two-sample test takes tables, bags or Gaussians, not {data}.")
    if data.bag_weights is not None and np.ptp(data.bag_weights) > 0:
        raise DataError(
            "Bags of unequal weight cannot be permuted fairly. Leave out the bag weights."
        )
    return data


def _as_points(first: Distributions, second: Distributions) -> tuple[Any, Any] | None:
    """The two samples as tables, if each is one bag or has one point in every bag."""
    if not isinstance(first, Bags) or not isinstance(second, Bags):
        return None
    if not all(
        len(bags) == 1 or (bags.sizes.max() == 1 and bags.groups is None)
        for bags in (first, second)
    ):
        return None
    if any(
        len(bags) == 1 and bags.weights is not None and np.ptp(compute(bags.weights))
        for bags in (first, second)
    ):
        raise DataError(
            "Points of unequal weight cannot be permuted fairly. Leave out the weights."
        )
    return first.samples, second.samples


def _units(first: Distributions, second: Distributions) -> tuple[Any, int]:
    """The matrix that averages bags into groups (None without groups), and how many units the first sample has."""
    if first.groups is None and second.groups is None:
        return None, len(first)
    if (
        first.groups is not None
        and second.groups is not None
        and (both := set(first.groups) & set(second.groups))
    ):
        raise DataError(
            f"Group {listing(sorted(both))} is in both samples, so they are not independent. "
            "Keep each group in one sample."
        )
    ours, theirs = (
        np.arange(len(each))
        if each.groups is None
        else np.unique(each.groups, return_inverse=True)[1]
        for each in (first, second)
    )
    owners = np.concatenate([ours, theirs + ours.max() + 1])
    return sparse.csr_array(
        (1 / np.bincount(owners)[owners], (owners, np.arange(len(owners))))
    ), int(ours.max()) + 1


def _permute(
    values: da.Array, n: int, count: int, seed: int, studentise: bool = False
) -> tuple[float, float]:
    """The statistic and p-value, from the Gram matrix of both samples. The first has the first n rows.

    With ``studentise``, permutations are ranked by the statistic over the summed variances of the two means.
    """
    m, rng = len(values) - n, np.random.default_rng([seed, 4])
    _require_two_each(n, m)
    diagonal, first = compute(da.diagonal(values)).astype(np.float64), np.arange(n + m) < n
    row_sums = compute(times(values, np.ones((n + m, 1))))[:, 0] - diagonal

    # Ties count against rejecting, and rounding must not break them.
    rounding = 1e-12 * np.abs(diagonal).max()

    def statistics(members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """MMD² for each column of memberships, and what to divide it by."""
        within_first = (
            np.einsum("ip,ip->p", members, compute(times(values, members))) - diagonal @ members
        )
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

    [observed], [observed_divisor] = statistics(first[:, None].astype(np.float64))
    least = (observed - rounding) / observed_divisor
    as_large = 0
    for start in range(0, count, _PERMUTATIONS_AT_ONCE):
        shuffled = rng.permuted(
            np.tile(first, (min(_PERMUTATIONS_AT_ONCE, count - start), 1)), axis=1
        )
        permuted, divisors = statistics(shuffled.T.astype(np.float64))
        as_large += int((permuted / divisors >= least).sum())
    return float(observed), (1 + as_large) / (1 + count)


def _embedded_batches(
    x: Any, y: Any, kernel: Any, features: Any, seed: int, dtype: str
) -> tuple[np.ndarray, int, Kernel]:
    """Embeddings of random batches of about equal size: first those of x, how many they are, and the kernel."""
    if features is None:
        raise OptionError("The linear method needs a feature map. Leave features at 'auto'.")
    samples = [Bags(each, [0, len(each)]) for each in (x, y)]
    pooled = Bags(
        da.concatenate([each.points.chunked("samples") for each in samples]), [0, len(x) + len(y)]
    )
    wanted = fit_space(pooled, kernel, features, seed=seed, dtype=dtype).space.features
    if isinstance(wanted.kernel, DotProduct):
        # A fitted map has its own precision, and batches' means differ little beside an uncentred origin.
        wanted = wanted.holding(wanted.kernel, "float64", **wanted.arrays)
    size, embedded = (
        max(1.0, min((len(x) + len(y)) / _BATCHES, min(len(x), len(y)) / _FEWEST_BATCHES)),
        [],
    )
    for which, bags in enumerate(samples):
        (graph, pieces), name = bags.cut(), unique_name("batches")
        shared, top, keys = add_value(graph, unique_name("features"), wanted), 0, []
        for piece, chunk in pieces:
            deal = {"top": top, "salt": 2 * seed + which, "n_batches": round(bags.sizes[0] / size)}
            keys.append(
                add_task(graph, (name, top), _batch_sums, shared, chunk, piece=piece, **deal)
            )
            top += int(piece.sizes[0])
        sums = run(graph, [add_tree(graph, keys, total)], "Embedding batches")[0]
        sums = sums[sums[:, -1] > 0]
        embedded.append(wanted.finish(sums[:, :-1] / sums[:, -1:]).astype(np.float64))
    return np.concatenate(embedded), len(embedded[0]), wanted.kernel


def _batch_sums(
    features: FeatureMap,
    chunk: dict[str, np.ndarray],
    piece: Piece,
    top: int,
    salt: int,
    n_batches: int,
) -> np.ndarray:
    """Each batch's sum of features, and last its count. Beyond so many batches, more rows add no power."""
    points = piece.checked(chunk["samples"], "samples")
    batches = (_scrambled(np.arange(top, top + len(points)), salt) % np.uint64(n_batches)).astype(
        np.int64
    )
    sums = np.zeros((min(n_batches, _MOST_BATCHES), features.sum_width + 1))
    order = np.argsort(batches, kind="stable")[: (batches < len(sums)).sum()]
    present, counts = np.unique(batches[order], return_counts=True)
    if len(order):
        sums[present, :-1] = features.sums(
            Block(points[order], np.ones(len(order)), np.r_[0, np.cumsum(counts)])
        )
        sums[present, -1] = counts
    return sums


def _scrambled(rows: np.ndarray, salt: int) -> np.ndarray:
    """SplitMix64: a row's batch is random, so sorted data is no trap, yet does not depend on the chunking."""
    state = (rows.astype(np.uint64) + np.uint64((salt + 1 << 40) % 2**64)) * np.uint64(
        0x9E3779B97F4A7C15
    )
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return state ^ (state >> np.uint64(31))
