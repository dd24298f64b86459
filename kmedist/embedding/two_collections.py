"""The two-sample test between collections, which permutes whole bags or whole groups of them."""

import logging
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import dask.array as da
import numpy as np
from scipy import sparse

from kmedist.compute.execution import compute
from kmedist.compute.graphs import matmul
from kmedist.data import Bags, Distributions, Gram
from kmedist.data.bag_table import group_names
from kmedist.data.concatenate import concatenate
from kmedist.data.sampling import sample_bags
from kmedist.embedding import sampling_noise
from kmedist.embedding.equal_noise import matched_counts, with_fewer_draws
from kmedist.embedding.mean_embeddings import refuse_views
from kmedist.embedding.pooled_gram import GramOptions, pooled_gram
from kmedist.embedding.sampling_noise import (
    fitted_sizes,
    levels_differ,
    noise_levels,
    obstacle_to_halving,
)
from kmedist.embedding.significance import permutation_test, require_two_each, welch_pvalue
from kmedist.errors import DataError, OptionError, emit, listing, warn, withholding_warnings
from kmedist.kernels import RBF, Kernel
from kmedist.kernels.level2 import Finish

log = logging.getLogger("kmedist")

# How far bags lie from the mean bag is one direction among many in the second-order kernel, and
# would drown there. So it is also tested alone, with this share of the level.
_DISPERSION_SHARE = 0.2
_FEWEST_PAIRS = 6
# A long sum is off by up to so many times its type's precision.
_ROUNDING_STEPS = 16


class _Subtest(NamedTuple):
    """A Gram matrix to test, and its share of the significance level."""

    values: da.Array
    share: float


class Outcome(NamedTuple):
    """A statistic, its p-value, the fitted kernel on points, and the statistic's rounding error."""

    statistic: float
    pvalue: float
    kernel: Kernel
    rounding: float


def compare_collections(
    first: Distributions, second: Distributions, n_permutations: int, options: GramOptions
) -> Outcome:
    """Test two collections, again in float64 if the statistic could be rounding alone.

    Rounding error follows the order of the rows, which may differ between the samples.
    """
    with withholding_warnings() as warned:
        outcome = _compare(first, second, n_permutations, options)
    if options.dtype == "float32" and abs(outcome.statistic) < outcome.rounding:
        return _compare(first, second, n_permutations, replace(options, dtype="float64"))
    for warning in warned:
        emit(warning)
    return outcome


def _rounding(pooled: Gram, sample: Distributions) -> float:
    """Bound the error that the order of summing leaves in a pooled Gram matrix's values."""
    block, _ = sample_bags(sample, 8, 64, np.random.default_rng(0))
    scale = np.abs(pooled.kernel.matrix(block.points, block.points)).max()
    error = _ROUNDING_STEPS * float(np.finfo(pooled.values.dtype).eps)
    if pooled.kernel.embeds_as_mean:
        # The means were centred before they were multiplied.
        error **= 2
    if pooled.level2 is not None and pooled.level2.has_lengthscale:
        scale /= np.square(pooled.level2.column_units(np.zeros((1, 1)))[0])
    return float(error * scale)


def _tolerance(pooled: Gram, rounding: float) -> float:
    """Give the width of a tie. In float32 the bound on rounding would cost a real test power."""
    return rounding if pooled.values.dtype == np.float64 else 0.0


def _compare(
    first: Distributions, second: Distributions, n_permutations: int, options: GramOptions
) -> Outcome:
    """Permute the bags or the groups.

    If one sample's bags or groups are noisier than the other's, the statistic is studentised.
    Groups that lie in both samples are only swapped with themselves.
    """
    both_bags = isinstance(first, Bags) and isinstance(second, Bags)
    if both_bags and (first.sizes.max() == 1) != (second.sizes.max() == 1):
        raise DataError(
            "One sample is a table of points, and the other is bags. Give both in the same form."
        )
    first, second = _with_matched_fits(first, second, options.seed)
    averaging, n_first = _group_averaging(first, second)
    n_units = len(first) + len(second) if averaging is None else averaging.shape[0]
    require_two_each(n_first, n_units - n_first)

    pairs = _pairs(first, second, n_first)
    if pairs is not None and len(pairs) > 1 and 2 * pairs.size > n_units:
        return _compare_pairs(first, second, n_permutations, options)

    studentise = both_bags and levels_differ(noise_levels(first), noise_levels(second))
    if studentise:
        assert isinstance(first, Bags)
        assert isinstance(second, Bags)
        refuse_views(
            options.features,
            "Allowing for the two samples' different bag sizes",
            "Leave features at 'auto', or thin the bags to one size (--thin).",
        )
        subtests, kernel = _noise_blind_subtests(first, second, options)
        # Bags of unlike sizes differ by their noise, which dwarfs rounding.
        rounding = tolerance = 0.0
    else:
        pooled = _level2_gram(concatenate(first, second), options)
        subtests = [_Subtest(pooled.values, 1.0)]
        kernel = pooled.kernel
        rounding = _rounding(pooled, first)
        tolerance = _tolerance(pooled, rounding)
    if averaging is not None:
        group_noise = 1 / np.diff(averaging.indptr)
        studentise = studentise or levels_differ(group_noise[:n_first], group_noise[n_first:])

    statistics = []
    pvalues = []
    for values, share in subtests:
        if averaging is not None:
            values = _averaged(values, averaging)
        statistic, pvalue = permutation_test(
            values, n_first, n_permutations, options.seed, studentise, pairs, tolerance
        )
        if studentise:
            # Units of unequal noise are not exchangeable, so Welch's test has to agree.
            pvalue = max(pvalue, welch_pvalue(compute(values), n_first) / share)
        statistics.append(statistic)
        pvalues.append(pvalue)
    return Outcome(statistics[0], min(*pvalues, 1.0), kernel, rounding)


def _level2_gram(pooled: Distributions, options: GramOptions) -> Gram:
    """Compute the Gram matrix under a level-2 RBF kernel, or as near to it as rounding allows.

    ``gram`` refuses a level 2 between bags that hardly differ, but a test has an answer for those.
    Any other refusal comes again from the last attempt.
    """
    for dtype in dict.fromkeys([options.dtype, "float64"]):
        with suppress(OptionError):
            return pooled_gram(pooled, replace(options, dtype=dtype), level2="rbf")
    return pooled_gram(pooled, replace(options, dtype="float64"))


def _with_matched_fits(
    first: Distributions, second: Distributions, seed: int
) -> tuple[Distributions, Distributions]:
    """Make two samples of fitted Gaussians equally noisy. Any others stay as they are."""
    first_sizes = fitted_sizes(first)
    second_sizes = fitted_sizes(second)
    if first_sizes is None or second_sizes is None:
        return first, second
    if not levels_differ(1 / first_sizes, 1 / second_sizes):
        return first, second
    sides = np.repeat([0, 1], [len(first), len(second)])
    rng = np.random.default_rng([seed, 30])
    sizes = matched_counts(np.r_[first_sizes, second_sizes], sides, rng)
    return (
        with_fewer_draws(first, sizes[sides == 0], 2 * seed),
        with_fewer_draws(second, sizes[sides == 1], 2 * seed + 1),
    )


def _compare_pairs(
    first: Distributions, second: Distributions, n_permutations: int, options: GramOptions
) -> Outcome:
    """The test of the mean change within groups, where most of them lie in both samples.

    It has no level 2, under which different people's changes would hardly add up. Unequal sizes
    then bias nothing. Groups without a partner would only add the noise that pairing removes.
    """
    assert first.groups is not None
    assert second.groups is not None
    first_names = group_names(first.groups)
    second_names = group_names(second.groups)
    if len(unpaired := np.setxor1d(first_names, second_names)):
        log.info("The test is paired, so it leaves out group %s.", listing(unpaired))
        first = first[~np.isin(first_names, unpaired)]
        second = second[~np.isin(second_names, unpaired)]
    averaging, n_first = _group_averaging(first, second)
    assert averaging is not None
    if n_first < _FEWEST_PAIRS:
        warn(
            "too-few",
            f"With {n_first} pairs no p-value can be below {2.0 ** (1 - n_first):.2g}, however "
            f"large the difference. {_FEWEST_PAIRS} pairs can reach 0.05.",
        )
    pooled = pooled_gram(concatenate(first, second), options)
    values = _averaged(pooled.values, averaging)
    pairs = _pairs(first, second, n_first)
    rounding = _rounding(pooled, first)
    statistic, pvalue = permutation_test(
        values,
        n_first,
        n_permutations,
        options.seed,
        pairs=pairs,
        tolerance=_tolerance(pooled, rounding),
    )
    return Outcome(statistic, pvalue, pooled.kernel, rounding)


def _averaged(values: da.Array, averaging: sparse.csr_array) -> da.Array:
    """The Gram matrix of the groups' mean embeddings."""
    return da.from_array(averaging @ compute(matmul(values, averaging.T.toarray())))


def _noise_blind_subtests(
    first: Bags, second: Bags, options: GramOptions
) -> tuple[list[_Subtest], Kernel]:
    """Level-2 Gram matrices that ignore the bags' sizes, and the fitted kernel on points."""
    obstacle = obstacle_to_halving(first) or obstacle_to_halving(second)
    if obstacle:
        warn(
            "unequal-sizes",
            f"The bags' effective sizes differ between the samples, and {obstacle}. So the test "
            "compares only the samples' average distributions, and misses a difference in how "
            "their bags vary. To test that too, give bags of two or more raw points or counts.",
        )
        pooled = pooled_gram(concatenate(first, second), options)
        values, squared_lengthscale = sampling_noise.first_order_kernel(compute(pooled.values))
        subtests = [_Subtest(da.from_array(values), 1.0)]
    else:
        rng = np.random.default_rng([options.seed, 7])
        first_halves, first_shares = sampling_noise.halved(first, rng)
        second_halves, second_shares = sampling_noise.halved(second, rng)
        pooled = pooled_gram(concatenate(first_halves, second_halves), options)
        shares = np.concatenate([first_shares, second_shares])
        values, dispersions, squared_lengthscale = sampling_noise.second_order_kernel(
            compute(pooled.values), shares
        )
        subtests = [
            _Subtest(da.from_array(values), 1 - _DISPERSION_SHARE),
            _Subtest(da.from_array(np.outer(dispersions, dispersions)), _DISPERSION_SHARE),
        ]
    Finish(RBF(squared_lengthscale**0.5)).warn_of_rounding(pooled.self_kernels, pooled.values.dtype)
    return subtests, pooled.kernel


def _group_averaging(
    first: Distributions, second: Distributions
) -> tuple[sparse.csr_array | None, int]:
    """The matrix that averages the pooled bags into groups, and the first sample's count of those.

    A bag without a group is one by itself. If neither sample has groups, there is no matrix.
    """
    if first.groups is None and second.groups is None:
        return None, len(first)
    first_codes = _group_codes(first)
    n_first = int(first_codes.max()) + 1
    codes = np.concatenate([first_codes, _group_codes(second) + n_first])
    shares = 1 / np.bincount(codes)[codes]
    return sparse.csr_array((shares, (codes, np.arange(len(codes))))), n_first


def _pairs(first: Distributions, second: Distributions, n_first: int) -> np.ndarray | None:
    """The two positions, among both samples' groups, of each group that lies in both."""
    if first.groups is None or second.groups is None:
        return None
    shared, in_first, in_second = np.intersect1d(
        group_names(np.unique(first.groups)),
        group_names(np.unique(second.groups)),
        return_indices=True,
    )
    if not len(shared):
        return None
    return np.c_[in_first, n_first + in_second]


def _group_codes(data: Distributions) -> np.ndarray:
    if data.groups is None:
        return np.arange(len(data))
    return np.unique(data.groups, return_inverse=True)[1]
