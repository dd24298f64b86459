"""``two_sample_test``: do two samples come from one distribution, under one kernel?

The statistic is the unbiased MMD², and ``Units`` are permuted: the rows of small tables, random
batches of the rows of large ones, or the bags or groups of two collections.
"""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import dask.array as da
import numpy as np
from numpy.typing import DTypeLike

from kmedist.comparison.cohort import (
    has_exchangeable_rows,
    require_equal_bag_weights,
    require_equal_point_weights,
    require_same_form,
    split_by_part,
)
from kmedist.comparison.mmd_statistics import (
    first_order_kernel,
    halved,
    obstacle_to_halving,
    permutation_test,
    require_two_each,
    second_order_kernel,
    welch_pvalue,
)
from kmedist.comparison.sides import as_matrix_if_flat
from kmedist.comparison.size_matching import thinned_to_match
from kmedist.comparison.units import MAX_UNITS, Units
from kmedist.compute.execution import compute
from kmedist.compute.graphs import matmul
from kmedist.compute.planning import Resources
from kmedist.data import Bags, Distributions, Gram
from kmedist.data.bag_table import group_names
from kmedist.data.bags import concatenate
from kmedist.data.batches import batch_column
from kmedist.data.sampling import sample_bags
from kmedist.data.sampling_noise import fitted_sizes, levels_differ, noise_levels
from kmedist.data.space import conform_to_each_other, lacks_categories
from kmedist.embedding.pairwise import centred_on_first_bag, gram_within
from kmedist.embedding.space_fitting import fit_space, refuse_views
from kmedist.errors import (
    DataError,
    OptionError,
    check_choice,
    check_dtype,
    check_integer,
    check_seed,
    emit,
    listing,
    warn,
    withholding_warnings,
)
from kmedist.kernels import RBF, Kernel, as_kernel
from kmedist.kernels.features.feature_map import is_exact
from kmedist.kernels.level2 import Finish
from kmedist.learn.permutation.covariate_terms import averaging
from kmedist.read.open import as_collection
from kmedist.typing import Array, DataLike, FeaturesLike, KernelLike, Seed

# "auto" permutes single rows while the two tables have at most this many in all.
_MAX_EXACT_POINTS = 5000
# The smaller of two large tables is dealt into at least this many batches.
_MIN_BATCHES = 16
log = logging.getLogger("kmedist")
# How far bags lie from the mean bag is one direction among many in the second-order kernel, and
# would drown there. So it is also tested alone, with this share of the level.
_DISPERSION_SHARE = 0.2
_MIN_PAIRS = 6
# A long sum is off by up to so many times its type's precision.
_ROUNDING_STEPS = 16


@dataclass(frozen=True)
class TwoSampleResult:
    """The result of ``two_sample_test``.

    Attributes
    ----------
    statistic : float
        The unbiased estimate of MMD².
    pvalue : float
    method : {"exact", "linear"}
    n_permutations : int
    kernel : Kernel
        The fitted kernel on points.
    """

    statistic: float
    pvalue: float
    method: str
    n_permutations: int
    kernel: Kernel


@dataclass(frozen=True)
class _GramOptions:
    """The arguments of the test that say how its Gram matrix is computed."""

    kernel: KernelLike
    features: "FeaturesLike | None"
    seed: int
    dtype: str


class _Tested(NamedTuple):
    """A statistic, its p-value, the fitted kernel on points, and a bound on its rounding error."""

    statistic: float
    pvalue: float
    kernel: Kernel
    rounding: float = 0.0


class _Subtest(NamedTuple):
    """A Gram matrix to test, and its share of the significance level."""

    values: da.Array
    share: float


def two_sample_test(
    x: DataLike,
    y: DataLike,
    *,
    kernel: KernelLike = "auto",
    features: "FeaturesLike | None" = "auto",
    method: str = "auto",
    n_permutations: int = 999,
    random_state: Seed = 0,
    dtype: DTypeLike = "float32",
) -> TwoSampleResult:
    """Test by permutation whether two samples come from the same distribution.

    Parameters
    ----------
    x, y : tables of shape (n, d) and (m, d), NumPy or Dask; or two collections of bags or Gaussians
        Two tables, or two single bags, are compared point by point. Two collections are compared
        under a level-2 RBF kernel, and whole bags are permuted, or whole groups if they have
        groups. Groups that lie in both, as before and after, are compared in pairs. Where one
        sample's bags are smaller or more unevenly weighted, the test allows for their
        noisier embeddings.
    kernel : "auto", name or Kernel
        Automatic choices are fitted on both samples together, which keeps the test valid.
    features : as for ``gram``
        For collections and for the linear method. "views" takes two collections whose bags are
        alike in size.
    method : {"auto", "exact", "linear"}
        "exact" permutes points, in time and memory quadratic in their number. "linear" embeds
        random batches of points, and permutes those. "auto" is exact for up to 5,000 points.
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
    n_permutations = check_integer("n_permutations", n_permutations)
    if is_exact(features):
        features = None
    options = _GramOptions(kernel, features, check_seed(random_state), check_dtype(dtype))
    first = _as_sample(x, "first")
    second = _as_sample(y, "second")
    categories_differ = lacks_categories(first, second) or lacks_categories(second, first)
    first, second = conform_to_each_other(first, second)
    if categories_differ:
        # A rare category's lengthscale depends on which rows are sampled. Sorting the samples keeps
        # the result the same when x and y are swapped.
        first, second = sorted([first, second], key=_sorting_key)

    tables = _as_tables(first, second)
    if tables is None:
        if method == "linear":
            raise OptionError(
                "The linear method compares two tables of points. "
                "For large bags, use features='auto'."
            )
        tested = _test_collections(first, second, n_permutations, options)
        return TwoSampleResult(
            tested.statistic, tested.pvalue, "exact", n_permutations, tested.kernel
        )

    refuse_views(features, "A test between two tables of points", "Leave features at 'auto'.")
    if method == "auto":
        is_small = features == "auto" and sum(map(len, tables)) <= _MAX_EXACT_POINTS
        method = "exact" if features is None or is_small else "linear"
    test = _test_rows if method == "exact" else _test_batches
    tested = test(*tables, n_permutations, options)
    return TwoSampleResult(tested.statistic, tested.pvalue, method, n_permutations, tested.kernel)


def _as_sample(sample: DataLike, ordinal: str) -> Distributions:
    """Open the ``ordinal`` ("first" or "second") sample as bags or Gaussians."""
    try:
        data = as_collection(as_matrix_if_flat(sample))
    except DataError as error:
        raise DataError(f"In the {ordinal} sample: {error}") from None
    if not isinstance(data, Distributions):
        raise DataError(f"A two-sample test takes tables, bags or Gaussians, not {data}.")
    if batch := batch_column(data):
        raise OptionError(
            f"This test cannot allow for the batches of {batch!r}. Use compare, which does."
        )
    require_equal_bag_weights(data)
    return data


def _sorting_key(data: Distributions) -> list[float]:
    """Sample some values in a way that depends on neither the chunks nor the columns' order."""
    block, _ = sample_bags(data, 64, 256, np.random.default_rng(0))
    return [len(data), *np.sort(block.points, axis=None).tolist()]


def _as_tables(first: Distributions, second: Distributions) -> tuple[Array, Array] | None:
    """Give the two samples' (n, d) points, or None unless their rows are what is permuted."""
    if not isinstance(first, Bags) or not isinstance(second, Bags):
        return None
    if not has_exchangeable_rows(first) or not has_exchangeable_rows(second):
        return None
    require_equal_point_weights(first)
    require_equal_point_weights(second)
    return first.samples, second.samples


def _pooled_gram(pooled: Distributions, options: _GramOptions, level2: str | None = None) -> Gram:
    """Compute the Gram matrix of both samples together, or refuse one too large for memory."""
    if not Resources.current().can_hold(8 * len(pooled) ** 2):
        raise OptionError(
            f"The exact test on {len(pooled):,} points or bags does not fit in memory. For tables, "
            "use method='linear'; for collections, test a random subset of the bags."
        )
    if as_kernel(options.kernel).embeds_as_mean:
        pooled = centred_on_first_bag(pooled, pooled)
    return gram_within(
        pooled,
        kernel=options.kernel,
        level2=level2,
        features=options.features,
        seed=options.seed,
        dtype=options.dtype,
    )


def _test_rows(x: Array, y: Array, n_permutations: int, options: _GramOptions) -> _Tested:
    """Test two tables by permuting their rows, in time and memory quadratic in their number."""
    is_lazy = isinstance(x, da.Array) or isinstance(y, da.Array)
    points = da.concatenate([x, y]) if is_lazy else np.concatenate([x, y])
    if options.features == "auto":
        options = replace(options, features=None)
    pooled = _pooled_gram(Bags(points, np.arange(len(points) + 1)), options)
    units = Units.from_rows([len(x), len(y)])
    statistic, pvalue = permutation_test(pooled.values, units, n_permutations, options.seed)
    return _Tested(statistic, pvalue, pooled.kernel)


def _test_batches(x: Array, y: Array, n_permutations: int, options: _GramOptions) -> _Tested:
    """Test two tables in linear time, by permuting the embeddings of random batches of rows."""
    if options.features is None:
        raise OptionError("The linear method needs a feature map. Leave features at 'auto'.")
    parts = [Bags(table, [0, len(table)]) for table in (x, y)]
    points = da.concatenate([part.points.chunked("samples") for part in parts])
    both = Bags(points, [0, len(points)])
    fitted = fit_space(
        both, options.kernel, options.features, seed=options.seed, dtype=options.dtype
    )
    kernel = fitted.space.kernel
    features = fitted.space.features
    if kernel.needs_float64:
        # The batches' means differ little beside an uncentred origin.
        features = features.with_fitted_state(kernel, "float64", **features.arrays)

    units = Units.from_batches(np.array([len(x), len(y)]), MAX_UNITS, options.seed, _MIN_BATCHES)
    means, n_points = units.means(parts, features.sums, features.sum_width, "Embedding batches")
    units = units.without_empty_batches(n_points)
    embeddings = features.finish(means).astype(np.float64)
    embeddings -= embeddings.mean(axis=0)
    values = da.from_array(embeddings @ embeddings.T)
    statistic, pvalue = permutation_test(values, units, n_permutations, options.seed)
    return _Tested(statistic, pvalue, kernel)


def _test_collections(
    first: Distributions, second: Distributions, n_permutations: int, options: _GramOptions
) -> _Tested:
    """Test two collections, again in float64 if the statistic could be rounding alone.

    Rounding error follows the order of the rows, which may differ between the samples.
    """
    with withholding_warnings() as warned:
        tested = _test_groups(first, second, n_permutations, options)
    if options.dtype == "float32" and abs(tested.statistic) < tested.rounding:
        return _test_groups(first, second, n_permutations, replace(options, dtype="float64"))
    for warning in warned:
        emit(warning)
    return tested


def _test_groups(
    first: Distributions, second: Distributions, n_permutations: int, options: _GramOptions
) -> _Tested:
    """Test two collections by permuting their groups, or their bags if they have none.

    If one sample's bags or groups are noisier than the other's, the statistic is studentised.
    Groups that lie in both samples are only swapped with themselves.
    """
    both_bags = isinstance(first, Bags) and isinstance(second, Bags)
    if both_bags:
        require_same_form([first, second])
    first, second = _with_matched_fits(first, second, options.seed)
    units = Units.from_two_samples(first, second)
    assert units.of_bags is not None
    require_two_each(units)
    pairs = units.pairs
    if len(pairs) > 1 and pairs.size > len(units) / 2:
        is_paired = np.isin(units.of_bags, pairs)
        return _test_pairs(*_only_paired(first, second, is_paired), n_permutations, options)

    sizes_differ = both_bags and levels_differ(noise_levels(first), noise_levels(second))
    if sizes_differ:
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
    unit_noise = 1 / np.bincount(units.of_bags)
    studentise = sizes_differ or levels_differ(*np.split(unit_noise, [units.n_first]))

    statistics = []
    pvalues = []
    for subtest in subtests:
        values = _among_units(subtest.values, units)
        statistic, pvalue = permutation_test(
            values, units, n_permutations, options.seed, studentise, tolerance
        )
        if studentise:
            # Units of unequal noise are not exchangeable, so Welch's test has to agree.
            pvalue = max(pvalue, welch_pvalue(compute(values), units.n_first) / subtest.share)
        statistics.append(statistic)
        pvalues.append(pvalue)
    return _Tested(statistics[0], min(*pvalues, 1.0), kernel, rounding)


def _only_paired(
    first: Distributions, second: Distributions, is_paired: np.ndarray
) -> tuple[Distributions, Distributions]:
    """Keep the bags that ``is_paired`` marks, which runs through both samples.

    Groups without a partner would only add the noise that pairing removes.
    """
    if is_paired.all():
        return first, second
    assert first.groups is not None
    assert second.groups is not None
    names = np.r_[group_names(first.groups), group_names(second.groups)]
    unpaired = np.unique(names[~is_paired])
    log.info("The test is paired, so it leaves out group %s.", listing(unpaired))
    in_first, in_second = split_by_part(is_paired, [first, second])
    return first[in_first], second[in_second]


def _test_pairs(
    first: Distributions, second: Distributions, n_permutations: int, options: _GramOptions
) -> _Tested:
    """Test the mean change within groups, all of which lie in both samples.

    There is no level 2, under which different people's changes would hardly add up. Unequal sizes
    then bias nothing.
    """
    units = Units.from_two_samples(first, second)
    n_pairs = units.n_first
    if n_pairs < _MIN_PAIRS:
        warn(
            "too-few",
            f"With {n_pairs} pairs no p-value can be below {2.0 ** (1 - n_pairs):.2g}, however "
            f"large the difference. {_MIN_PAIRS} pairs can reach 0.05.",
        )
    pooled = _pooled_gram(concatenate(first, second), options)
    values = _among_units(pooled.values, units)
    rounding = _rounding(pooled, first)
    statistic, pvalue = permutation_test(
        values, units, n_permutations, options.seed, tolerance=_tolerance(pooled, rounding)
    )
    return _Tested(statistic, pvalue, pooled.kernel, rounding)


def _among_units(values: da.Array, units: Units) -> da.Array:
    """Turn a Gram matrix among bags into the one among their units' mean embeddings."""
    assert units.of_bags is not None
    if np.array_equal(units.of_bags, np.arange(len(values))):
        return values
    means = averaging(units.of_bags)
    return da.from_array(means @ compute(matmul(values, means.T.toarray())))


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
    first, second = thinned_to_match([first, second], sides, [np.zeros_like(sides)], seed)
    return first, second


def _level2_gram(pooled: Distributions, options: _GramOptions) -> Gram:
    """Compute the Gram matrix under a level-2 RBF kernel, or as near to it as rounding allows.

    ``gram`` refuses a level 2 between bags that hardly differ, but a test has an answer for those.
    Any other refusal comes again from the last attempt.
    """
    for dtype in dict.fromkeys([options.dtype, "float64"]):
        with suppress(OptionError):
            return _pooled_gram(pooled, replace(options, dtype=dtype), level2="rbf")
    return _pooled_gram(pooled, replace(options, dtype="float64"))


def _noise_blind_subtests(
    first: Bags, second: Bags, options: _GramOptions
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
        pooled = _pooled_gram(concatenate(first, second), options)
        values, squared_lengthscale = first_order_kernel(compute(pooled.values))
        subtests = [_Subtest(da.from_array(values), 1.0)]
    else:
        rng = np.random.default_rng([options.seed, 7])
        first_halves, first_shares = halved(first, rng)
        second_halves, second_shares = halved(second, rng)
        pooled = _pooled_gram(concatenate(first_halves, second_halves), options)
        shares = np.concatenate([first_shares, second_shares])
        values, dispersions, squared_lengthscale = second_order_kernel(
            compute(pooled.values), shares
        )
        subtests = [
            _Subtest(da.from_array(values), 1 - _DISPERSION_SHARE),
            _Subtest(da.from_array(np.outer(dispersions, dispersions)), _DISPERSION_SHARE),
        ]
    Finish(RBF(squared_lengthscale**0.5)).warn_of_rounding(pooled.self_kernels, pooled.values.dtype)
    return subtests, pooled.kernel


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
