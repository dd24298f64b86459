"""``two_sample_test``: do two samples come from one distribution?"""

from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np
from numpy.typing import DTypeLike

from kmedist.compute.execution import compute
from kmedist.data import Bags, Collection, Distributions
from kmedist.data.conform import conform_to_each_other, lacks_categories
from kmedist.data.sampling import sample_bags
from kmedist.embedding.mean_embeddings import refuse_views
from kmedist.embedding.point_batches import embed_batches
from kmedist.embedding.pooled_gram import GramOptions, pooled_gram
from kmedist.embedding.significance import permutation_test
from kmedist.embedding.two_collections import compare_collections
from kmedist.errors import (
    DataError,
    OptionError,
    check_choice,
    check_dtype,
    check_integer,
    check_seed,
)
from kmedist.kernels import Kernel
from kmedist.kernels.features.feature_map import is_exact
from kmedist.read.inputs import as_collection
from kmedist.typing import Array, DataLike, FeaturesLike, KernelLike, Seed

_MOST_EXACT_POINTS = 5000


@dataclass(frozen=True)
class TwoSampleResult:
    """``statistic`` is the unbiased estimate of MMD². ``method`` is "exact" or "linear"."""

    statistic: float
    pvalue: float
    method: str
    n_permutations: int
    kernel: Kernel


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
    options = GramOptions(kernel, features, check_seed(random_state), check_dtype(dtype))
    first = _as_sample(x, "first")
    second = _as_sample(y, "second")
    categories_differ = lacks_categories(first, second) or lacks_categories(second, first)
    first, second = conform_to_each_other(first, second)
    if categories_differ:
        # A rare category's lengthscale depends on which rows are sampled, and so on the order of
        # the samples.
        first, second = sorted([first, second], key=_sorting_key)

    tables = _as_tables(first, second)
    if tables is None:
        if method == "linear":
            raise OptionError(
                "The linear method compares two tables of points. "
                "For large bags, use features='auto'."
            )
        statistic, pvalue, fitted, _ = compare_collections(first, second, n_permutations, options)
        return TwoSampleResult(statistic, pvalue, "exact", n_permutations, fitted)

    refuse_views(features, "A test between two tables of points", "Leave features at 'auto'.")
    if method == "auto":
        is_small = features == "auto" and sum(map(len, tables)) <= _MOST_EXACT_POINTS
        method = "exact" if features is None or is_small else "linear"
    gram_of_units = _gram_of_points if method == "exact" else _gram_of_batches
    values, n_first, fitted = gram_of_units(*tables, options)
    statistic, pvalue = permutation_test(values, n_first, n_permutations, options.seed)
    return TwoSampleResult(statistic, pvalue, method, n_permutations, fitted)


def _gram_of_points(x: Array, y: Array, options: GramOptions) -> tuple[da.Array, int, Kernel]:
    """The Gram matrix of both tables' points, how many are x's, and the fitted kernel."""
    is_lazy = isinstance(x, da.Array) or isinstance(y, da.Array)
    points = da.concatenate([x, y]) if is_lazy else np.concatenate([x, y])
    if options.features == "auto":
        options = replace(options, features=None)
    pooled = pooled_gram(Bags(points, np.arange(len(points) + 1)), options)
    return pooled.values, len(x), pooled.kernel


def _gram_of_batches(x: Array, y: Array, options: GramOptions) -> tuple[da.Array, int, Kernel]:
    """The Gram matrix of both tables' batches, how many are x's, and the fitted kernel."""
    if options.features is None:
        raise OptionError("The linear method needs a feature map. Leave features at 'auto'.")
    x_batches, y_batches, kernel = embed_batches(
        x, y, options.kernel, options.features, options.seed, options.dtype
    )
    batches = np.concatenate([x_batches, y_batches])
    batches -= batches.mean(axis=0)
    return da.from_array(batches @ batches.T), len(x_batches), kernel


def _sorting_key(data: Distributions) -> list[float]:
    """Some of a sample's values, which depend on neither its chunks nor its columns' order."""
    block, _ = sample_bags(data, 64, 256, np.random.default_rng(0))
    return [len(data), *np.sort(block.points, axis=None).tolist()]


def _as_sample(sample: Any, ordinal: str) -> Distributions:
    """One of the two arguments as a collection. A flat run of numbers is a table of one column."""
    if isinstance(sample, list | tuple) and sample and np.ndim(sample[0]) == 0:
        sample = np.asarray(sample)
    is_flat = not isinstance(sample, Collection) and getattr(sample, "ndim", None) == 1
    if is_flat and sample.dtype != object:
        sample = sample[:, None] if isinstance(sample, da.Array) else np.asarray(sample)[:, None]
    try:
        data = as_collection(sample)
    except DataError as error:
        raise DataError(f"In the {ordinal} sample: {error}") from None
    if not isinstance(data, Distributions):
        raise DataError(f"A two-sample test takes tables, bags or Gaussians, not {data}.")
    if data.bag_weights is not None and np.ptp(data.bag_weights) > 0:
        raise DataError(
            "Bags of unequal weight cannot be permuted fairly. Leave out the bag weights."
        )
    return data


def _as_tables(first: Distributions, second: Distributions) -> tuple[Array, Array] | None:
    """The two samples' points, if those are what is permuted."""
    if not isinstance(first, Bags) or not isinstance(second, Bags):
        return None
    if not _is_table(first) or not _is_table(second):
        return None
    for bags in (first, second):
        if len(bags) == 1 and bags.weights is not None and np.ptp(compute(bags.weights)) > 0:
            raise DataError(
                "Points of unequal weight cannot be permuted fairly. Leave out the weights."
            )
    return first.samples, second.samples


def _is_table(bags: Bags) -> bool:
    """Whether these are a single bag, or ungrouped bags of one point each."""
    return len(bags) == 1 or (bags.sizes.max() == 1 and bags.groups is None)
