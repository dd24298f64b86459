"""``gram`` and ``mmd``: the kernel, and the distance, between every pair of bags.

Both bring their two operands into one space, and then run a ``GramJob``. Throughout, the second
operand is None where a collection is compared with itself.
"""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from kmedist.compute.execution import compute, run_graph
from kmedist.compute.graphs import graph_of
from kmedist.compute.persist import Persisted
from kmedist.compute.planning import Resources, client_bytes
from kmedist.compute.progress import Stage
from kmedist.data import Bags, Collection, Distributions, Embeddings, Gram
from kmedist.data.bags import concatenate
from kmedist.data.collection import inputs_of
from kmedist.data.sampling_noise import squared_weights
from kmedist.data.space import (
    Space,
    conform,
    conform_to_each_other,
    lacks_categories,
    preprocessed_as,
)
from kmedist.embedding.costs import pair_seconds
from kmedist.embedding.embed import embed_bags
from kmedist.embedding.gram_job import GramJob
from kmedist.embedding.level2_fitting import fit_level2
from kmedist.embedding.space_fitting import fit_space, refuse_views
from kmedist.errors import DataError, OptionError, check_dtype, check_positive, check_seed
from kmedist.hashing import fingerprint
from kmedist.kernels import as_kernel
from kmedist.kernels.distances import squared_mmd
from kmedist.kernels.features import FeatureMap
from kmedist.kernels.level2 import Finish, as_level2
from kmedist.read.open import as_collection
from kmedist.store.writer import StoreWriter
from kmedist.typing import DataLike, FeaturesLike, KernelLike, PathLike, Seed

_STAGE = Stage("Gram matrix", is_long=True)
# The median MMD comes from as many bags as about a second allows, and from no fewer than this.
_MIN_MEDIAN_BAGS = 24
# MMD² may fall below zero by this share of the largest self-kernel, and be put down to rounding.
_MAX_ROUNDING = 1e-3


def gram(
    a: DataLike,
    b: "DataLike | None" = None,
    *,
    kernel: KernelLike = "auto",
    level2: "KernelLike | None" = None,
    features: "FeaturesLike | None" = None,
    like: object = None,
    normalize: bool = False,
    unbiased: bool = False,
    trace: bool = False,
    scales: Sequence[float] | None = None,
    store: PathLike | None = None,
    overwrite: bool = False,
    random_state: Seed = 0,
    dtype: DTypeLike = "float32",
) -> Any:
    """Compute the kernel between each bag of ``a`` and each of ``b``, or between those of ``a``.

    Parameters
    ----------
    a, b : Bags, Gaussians, Embeddings, list of (n_i, d) arrays, or (m, d) table
    kernel : "auto", name or Kernel
        Automatic choices are fitted on ``b``, so ``gram(a, b)`` agrees with ``gram(b)``.
    level2 : name or Kernel, optional
        A built-in kernel between the embeddings. Without it, the values are their inner products.
    features : None, "auto", "random", "nystrom", "views", RandomFeatures or Nystrom
        None is exact, unless ``like`` or the data carries a feature map. "auto" is exact where that
        is cheap. "views" gives the inner products of the bags' views, and has no ``unbiased``.
    like : Embeddings, Gram or fitted model, optional
        Reuse its kernel and feature map, and a Gram matrix's level 2 and options.
    normalize : bool
        Divide by the roots of the self-kernels (cosine normalisation), before level 2.
    unbiased : bool
        Leave each point's pair with itself out of the self-kernels. The matrix may then be
        indefinite.
    trace : bool
        For Gaussians under the linear kernel, add tr Σ to the self-kernels.
    scales : sequence of float, optional
        Multiples of the lengthscale, which share one pass over the distances. The result is then a
        list, and ``store`` must contain ``{scale}``.
    store, overwrite, random_state, dtype
        As for ``embed``.

    Returns
    -------
    Gram
        With ``values`` of shape (len(a), len(b)).

    Examples
    --------
    >>> from kmedist import RBF
    >>> bags = [np.array([[0.0], [2.0]]), np.array([[1.0]])]
    >>> gram(bags, kernel=RBF(1.0), dtype="float64").values.compute().round(3)
    array([[0.568, 0.607],
           [0.607, 1.   ]])
    """
    left, right = _as_operands(a, b, like)
    seed = check_seed(random_state)
    precision = check_dtype(dtype)
    factors = (1.0,) if scales is None else _checked_scales(scales)
    space = _shared_space(left, right, kernel, features, like, seed, precision)
    asked = Finish(as_level2(level2), bool(normalize), bool(unbiased), bool(trace))
    fixed = space.finish if like is None else Space.from_result(like).finish
    space = replace(space, finish=_merge_finishes(asked, fixed))
    if level2 is not None and asked.level2 is None and space.finish.level2 is not None:
        raise OptionError(
            f"A linear level 2 conflicts with like's {space.finish.level2}. Leave level2 out."
        )
    if scales is not None and space.features is not None:
        refuse_views(space.features, "Scaling the lengthscale", "Leave out scales.")
        raise OptionError(
            "scales share the exact distances. With features, make one call for each lengthscale."
        )
    kernels = [space.kernel.rescaled(factor) for factor in factors]
    left, right = _conformed(left, right, space, like)

    with ExitStack() as stack:
        writers = []
        if store is not None:
            right_id = None if right is None else right.fingerprint()
            features_id = None if space.features is None else space.features.identity
            common = (left.fingerprint(), right_id, space.finish.identity, seed, precision)
            inputs = inputs_of(left, right, like)
            paths = [store] if scales is None else _paths_by_scale(store, factors)
            for path, scaled in zip(paths, kernels, strict=True):
                job_id = fingerprint(common, scaled.to_json(), features_id)
                writer = StoreWriter(path, Gram.kind, job_id, overwrite, inputs=inputs)
                writers.append(stack.enter_context(writer))
        finished = [writer.finished() for writer in writers]
        if writers and all(finished):
            grams = [Gram.from_store(stored) for stored in finished if stored is not None]
        else:
            job = GramJob(left, right, space, seed, precision, factors)
            grams = _write(job, writers) if writers else _persist(job)
    return grams[0] if scales is None else grams


def gram_within(
    bags: Collection,
    *,
    kernel: KernelLike = "auto",
    level2: "KernelLike | None" = None,
    features: "FeaturesLike | None" = None,
    seed: int = 0,
    dtype: str = "float32",
) -> Gram:
    """Compute the Gram matrix within an open collection, without converting or conforming it.

    ``bags`` holds points, Gaussians or embeddings. The options are those of ``gram``, and the
    result stays in the workers' memory.
    """
    space = _shared_space(bags, None, kernel, features, None, seed, dtype)
    space = replace(space, finish=Finish(as_level2(level2)))
    return _persist(GramJob(bags, None, space, seed, dtype))[0]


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
    """Compute the maximum mean discrepancy between each bag of ``a`` and each of ``b``.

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

    Returns
    -------
    ndarray of shape (len(a), len(b))

    Examples
    --------
    >>> mmd([np.array([[0.0], [2.0]])], [np.array([[4.0]])], kernel="linear")
    array([[3.]])
    """
    left, right = _as_operands(a, b, like)
    seed = check_seed(random_state)
    precision = check_dtype(dtype)
    if unbiased and not squared:
        raise OptionError(
            "The unbiased estimate is of MMD², and can be negative. Pass squared=True with it."
        )
    left, right, space = _with_categories_of_both(
        left, right, kernel, features, like, seed, precision
    )
    space = replace(space, finish=Finish(unbiased=bool(unbiased)))
    reference = left if right is None else right
    is_linear = space.kernel.embeds_as_mean and space.features is None
    if is_linear and isinstance(reference, Distributions):
        if unbiased and (_has_uneven_weights(left) or _has_uneven_weights(right)):
            # This estimate does depend on the origin, and one taken from the data would bias it.
            precision = "float64"
        else:
            # Embeddings stay as they are, for the job to refuse.
            if isinstance(left, Distributions):
                left = centred_on_first_bag(left, reference)
            if isinstance(right, Distributions):
                right = centred_on_first_bag(right, reference)

    job = GramJob(left, right, space, seed, precision)
    remedy = "gram(..., store=...) writes the inner products and self-kernels that give them."
    job.announce(8 * len(left) * len(reference), client_bytes() / 2, "in memory", remedy)
    values = compute(job.values(squared_mmd, "float64"), "MMD")
    if not unbiased:
        largest_self_kernel = max(np.abs(side.self_kernels).max() for side in job.sides())
        if values.min() < -_MAX_ROUNDING * largest_self_kernel:
            raise OptionError(
                f"{space.kernel} gives a negative MMD², so it is not positive definite. "
                "Mend the kernel."
            )
        np.maximum(values, 0, out=values)
    return values if squared else np.sqrt(values, out=values)


def _as_operands(
    a: DataLike, b: "DataLike | None", like: object
) -> tuple[Collection, Collection | None]:
    """Convert the user's arguments to collections, and refuse a Gram matrix."""
    second = None if b is None or b is a else as_collection(b, like)
    first = as_collection(a, like)
    if isinstance(first, Gram) or isinstance(second, Gram):
        raise DataError("This is a Gram matrix already. Give bags, Gaussians or embeddings.")
    if like is None and second is not None:
        second = _without_set_aside(second, first)
    return first, second


def _without_set_aside(data: Collection, other: Collection) -> Collection:
    """Drop the columns that the reader set aside in ``other``, such as ids and row numbers.

    A file of a single bag cannot show that a column is of that kind, so ``data`` may still have it.
    Text whose rare values were pooled differently in the two is dropped too.
    """
    own = data.preprocessor
    theirs = other.preprocessor
    if own is None or theirs is None or not data.is_convertible:
        return data
    idle = own.idle_beside(theirs)
    if not idle or idle.issuperset(own.columns):
        return data
    return preprocessed_as(data, own.without(idle))


def _shared_space(
    a: Collection,
    b: Collection | None,
    kernel: KernelLike,
    features: "FeaturesLike | None",
    like: object,
    seed: int,
    dtype: str,
) -> Space:
    """Take the space that ``like`` or an embedded operand has fixed, and fit what is left open.

    The fit is on ``b``, so that ``gram(a, b)`` agrees with ``gram(b)``.
    """
    if like is None:
        like = next((data for data in (b, a) if isinstance(data, Embeddings)), None)
    fitted = fit_space(
        b or a, kernel, features, seed=seed, dtype=dtype, like=like, exact="if_cheap"
    )
    return fitted.space


def _conformed(
    a: Collection, b: Collection | None, space: Space, like: object
) -> tuple[Collection, Collection | None]:
    """Give the operands the columns, transforms and categories of ``like``, or else of ``b``."""
    preprocessor = None
    if like is not None:
        preprocessor = Space.from_result(like).preprocessor
    elif b is not None:
        preprocessor = b.preprocessor
    target = replace(space, preprocessor=preprocessor)
    return conform(a, target), None if b is None else conform(b, target)


def _with_categories_of_both(
    a: Collection,
    b: Collection | None,
    kernel: KernelLike,
    features: "FeaturesLike | None",
    like: object,
    seed: int,
    dtype: str,
) -> tuple[Collection, Collection | None, Space]:
    """Conform the operands to each other, and return them with their space.

    Unlike in ``gram``, a category that only ``a`` has gets a column, where the options allow it.
    """
    may_add_columns = like is None and not _has_fixed_columns(kernel, features)
    if may_add_columns and isinstance(a, Bags) and isinstance(b, Bags) and lacks_categories(b, a):
        b, a = conform_to_each_other(b, a)
        return a, b, _shared_space(concatenate(b, a), None, kernel, features, None, seed, dtype)
    space = _shared_space(a, b, kernel, features, like, seed, dtype)
    return *_conformed(a, b, space, like), space


def _has_fixed_columns(kernel: KernelLike, features: "FeaturesLike | None") -> bool:
    """Tell whether the kernel or the feature map was made for a set number of columns."""
    if isinstance(features, FeatureMap) and features.is_fitted:
        return True
    parameters = as_kernel(kernel).get_params(deep=False)
    return isinstance(parameters.get("lengthscale"), tuple)


def centred_on_first_bag(data: Distributions, reference: Distributions) -> Distributions:
    """Shift all the points, so that the first bag of ``reference`` has its mean at the origin.

    Under the linear kernel this changes no distance, and it keeps the inner products of far-off
    data from cancelling.
    """
    origin = embed_bags(reference[:1], kernel="linear")[0]
    return data.shifted(-origin.astype(np.float64))


def _has_uneven_weights(data: Collection | None) -> bool:
    """Tell whether the points of some bag differ in weight. Counts are draws of equal weight."""
    if not isinstance(data, Bags) or data.points.has("words") or not data.points.has("weights"):
        return False
    return bool((squared_weights(data) * data.sizes > 1 + 1e-12).any())


def _checked_scales(scales: Sequence[float]) -> tuple[float, ...]:
    """Check that the scales are positive and distinct, and return them as floats."""
    factors = tuple(check_positive("Each scale", scale) for scale in np.ravel(scales))
    # They must differ as they are spelled in a store's path.
    if not factors or len({f"{factor:g}" for factor in factors}) < len(factors):
        raise OptionError("scales must be one or more different numbers.")
    return factors


def _merge_finishes(asked: Finish, fixed: Finish) -> Finish:
    """Add the options that were ``asked`` for to those that ``like`` has ``fixed``.

    Once a level 2 is fitted, no option may change, since its lengthscale depends on them all.
    """
    level2 = asked.level2
    if fixed.level2 is not None:
        level2 = as_kernel(level2 or "auto", fixed.level2)
    merged = Finish(
        level2,
        normalize=asked.normalize or fixed.normalize,
        unbiased=asked.unbiased or fixed.unbiased,
        trace=asked.trace or fixed.trace,
    )
    if fixed.level2 is not None and merged != fixed:
        raise OptionError(
            "like= has fitted its level 2 under other options. "
            "Leave out normalize, unbiased and trace."
        )
    return merged


def _paths_by_scale(store: PathLike, scales: Sequence[float]) -> list[PathLike]:
    """Put each scale in place of ``{scale}`` in the store's path."""
    template = os.fspath(store)
    if "{scale}" not in template:
        raise OptionError(
            "With scales, put {scale} in the store's path, as in 'gram-{scale}.zarr'."
        )
    return [template.replace("{scale}", f"{scale:g}") for scale in scales]


def _persist(job: GramJob) -> list[Gram]:
    """Compute a job's matrices, and keep them in the workers' memory."""
    room = Resources.current().spare_bytes / 2
    job.announce(_result_bytes(job), room, "in memory", "Write them to a store (store=).")
    grams = _lazy_grams(job)
    persisted = Persisted.together([matrix.values for matrix in grams], _STAGE)
    return [matrix.with_computed(values) for matrix, values in zip(grams, persisted, strict=True)]


def _write(job: GramJob, writers: list[StoreWriter]) -> list[Gram]:
    """Compute the chunks of a job's matrices that their stores lack, in one pass."""
    store = writers[0].store
    room = store.free_bytes() + sum(writer.written_bytes() for writer in writers)
    remedy = "Make room, or choose another path."
    job.announce(_result_bytes(job), room, f"on the disk of {store}", remedy)
    grams = _lazy_grams(job)
    graph = graph_of(*(matrix.values for matrix in grams))
    keys = []
    for writer, matrix in zip(writers, grams, strict=True):
        writer.write_header(*matrix.header())
        keys += writer.plan_blocks(graph, {"values": (matrix.values, Gram.dimensions)})
    run_graph(graph, keys, _STAGE, writes=True)
    return [Gram.from_store(writer.commit()) for writer in writers]


def _result_bytes(job: GramJob) -> int:
    n_values = len(job.left.data) * len(job.right.data) * len(job.scales)
    return n_values * np.dtype(job.value_dtype).itemsize


def _lazy_grams(job: GramJob) -> list[Gram]:
    """Plan a matrix for each scale, after fitting any level 2 on the columns' bags."""
    finish = job.space.finish
    finishes = [finish] * len(job.scales)
    if finish.needs_fitting:
        rows = job.right.rows
        affordable_bags = (2 / pair_seconds(job.kernel, rows, rows)) ** 0.5 / rows.sizes.mean()
        max_bags = max(int(affordable_bags), _MIN_MEDIAN_BAGS)
        products_among = partial(_products_among_columns, job)
        finishes = fit_level2(finish, job.right.data, products_among, job.seed, max_bags=max_bags)
    return [job.lazy_gram(fitted, index) for index, fitted in enumerate(finishes)]


def _products_among_columns(
    job: GramJob, positions: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Compute, for each scale, the inner products and self-kernels of some of the columns' bags."""
    sample = GramJob(job.right.data[positions], None, job.space, job.seed, job.dtype, job.scales)
    products = Persisted.together(
        [sample.values(Finish().values, job.value_dtype, i) for i in range(len(job.scales))]
    )
    return [
        (compute(persisted.array), sample.sides(i)[0].self_kernels)
        for i, persisted in enumerate(products)
    ]
