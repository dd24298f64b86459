"""``mmd``: the distance between every pair of bags' embeddings."""

from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from kmedist.compute.execution import compute
from kmedist.compute.planning import client_bytes
from kmedist.data import Bags, Collection, Distributions
from kmedist.data.concatenate import concatenate
from kmedist.data.conform import conform_to_each_other, lacks_categories
from kmedist.data.space import Space
from kmedist.embedding.embed import embed
from kmedist.embedding.gram_job import GramJob
from kmedist.embedding.operands import as_operands, in_space, shared_space
from kmedist.embedding.sampling_noise import squared_weights
from kmedist.errors import OptionError, check_dtype, check_seed
from kmedist.kernels import as_kernel
from kmedist.kernels.distances import squared_mmd
from kmedist.kernels.level2 import Finish
from kmedist.typing import DataLike, FeaturesLike, KernelLike, Seed

# MMD² may fall below zero by this share of the largest self-kernel, and be put down to rounding.
_MOST_ROUNDING = 1e-3


def mmd(
    a: DataLike,
    b: "DataLike | None" = None,
    *,
    squared: bool = False,
    unbiased: bool = False,
    kernel: KernelLike = "auto",
    features: "FeaturesLike | None" = None,
    like: object = None,
    random_state: Seed = 0,
    dtype: DTypeLike = "float32",
) -> np.ndarray:
    """The maximum mean discrepancy between each bag of ``a`` and each of ``b``, as a
    (len(a), len(b)) array.

    Parameters
    ----------
    squared : bool
        Return MMD². In float32 it is good to about 1e-7, so distances under 1e-3 call for
        ``dtype="float64"``.
    unbiased : bool
        Estimate MMD² between the distributions behind the bags. That can be negative, so it needs
        ``squared``.
    a, b, kernel, features, like, random_state, dtype
        As for ``gram``. A table's rows are one-point bags; for two samples x and y, use ``mmd([x],
        [y])``. ``like`` gives only its kernel and feature map. Without it, a category that only
        ``a`` has gets a column, and automatic choices are then fitted on both.

    Examples
    --------
    >>> mmd([np.array([[0.0], [2.0]])], [np.array([[4.0]])], kernel="linear")
    array([[3.]])
    """
    left, right = as_operands(a, b, like)
    seed = check_seed(random_state)
    precision = check_dtype(dtype)
    if unbiased and not squared:
        raise OptionError(
            "The unbiased estimate is of MMD², and can be negative. Pass squared=True with it."
        )
    left, right, space = _in_one_space(left, right, kernel, features, like, seed, precision)
    space = replace(space, finish=Finish(unbiased=bool(unbiased)))
    reference = left if right is None else right
    is_linear = space.kernel.embeds_as_mean and space.features is None
    if is_linear and isinstance(reference, Distributions):
        if unbiased and (_has_uneven_weights(left) or _has_uneven_weights(right)):
            # This estimate does depend on the origin, and one taken from the data would bias it.
            precision = "float64"
        else:
            # Distances ignore the origin, and inner products far from it would cancel.
            origin = embed(reference[:1], kernel=space.kernel)[0].astype(np.float64)
            left = _shifted(left, -origin)
            right = None if right is None else _shifted(right, -origin)

    job = GramJob(left, right, space, seed, precision)
    remedy = "gram(..., store=...) writes the inner products and self-kernels that give them."
    job.announce(8 * len(left) * len(reference), client_bytes() / 2, "in memory", remedy)
    values = compute(job.values(squared_mmd, "float64"), "MMD")
    if not unbiased:
        largest_self_kernel = max(np.abs(side.self_kernels).max() for side in job.sides())
        if values.min() < -_MOST_ROUNDING * largest_self_kernel:
            raise OptionError(
                f"{space.kernel} gives a negative MMD², so it is not positive definite. "
                "Mend the kernel."
            )
        np.maximum(values, 0, out=values)
    return values if squared else np.sqrt(values, out=values)


def _in_one_space(
    a: Collection,
    b: Collection | None,
    kernel: KernelLike,
    features: "FeaturesLike | None",
    like: object,
    seed: int,
    dtype: str,
) -> tuple[Collection, Collection | None, Space]:
    """The operands with the same columns, and their space. A category of ``a`` alone is kept."""
    may_add_columns = like is None and not _fixes_columns(kernel, features)
    if may_add_columns and isinstance(a, Bags) and isinstance(b, Bags) and lacks_categories(b, a):
        b, a = conform_to_each_other(b, a)
        return a, b, shared_space(concatenate(b, a), None, kernel, features, None, seed, dtype)
    space = shared_space(a, b, kernel, features, like, seed, dtype)
    return *in_space(a, b, space, like), space


def _shifted(data: Collection, shift: np.ndarray) -> Collection:
    """The data, moved. Embeddings stay as they are, for the job to refuse."""
    return data.shifted(shift) if isinstance(data, Distributions) else data


def _has_uneven_weights(data: Collection | None) -> bool:
    """Whether the points of some bag differ in weight. Counts are draws of equal weight."""
    if not isinstance(data, Bags) or data.points.has("words") or not data.points.has("weights"):
        return False
    return bool((squared_weights(data) * data.sizes > 1 + 1e-12).any())


def _fixes_columns(kernel: KernelLike, features: "FeaturesLike | None") -> bool:
    """Whether the kernel or the feature map was made for a set number of columns."""
    lengthscale = getattr(as_kernel(kernel), "lengthscale", None)
    return isinstance(lengthscale, tuple) or getattr(features, "is_fitted", False)
