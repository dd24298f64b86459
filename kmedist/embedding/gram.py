"""``gram``: the kernel between every pair of bags."""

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
from kmedist.compute.planning import Resources
from kmedist.compute.stage import Stage
from kmedist.data import Gram
from kmedist.data.provenance import inputs_of
from kmedist.data.space import Space
from kmedist.embedding.costs import pair_seconds
from kmedist.embedding.gram_job import GramJob
from kmedist.embedding.level2 import fit_level2
from kmedist.embedding.mean_embeddings import refuse_views
from kmedist.embedding.operands import as_operands, in_space, shared_space
from kmedist.errors import OptionError, check_dtype, check_positive, check_seed
from kmedist.hashing import fingerprint
from kmedist.kernels import as_kernel
from kmedist.kernels.level2 import Finish, as_level2
from kmedist.store.writer import StoreWriter
from kmedist.typing import DataLike, FeaturesLike, KernelLike, PathLike, Seed

_STAGE = Stage("Gram matrix", is_long=True)
# The median MMD comes from as many bags as about a second allows, and from no fewer than this.
_FEWEST_MEDIAN_BAGS = 24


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
    left, right = as_operands(a, b, like)
    seed = check_seed(random_state)
    precision = check_dtype(dtype)
    factors = (1.0,) if scales is None else _checked_scales(scales)
    space = shared_space(left, right, kernel, features, like, seed, precision)
    asked = Finish(as_level2(level2), bool(normalize), bool(unbiased), bool(trace))
    fixed = space.finish if like is None else Space.from_result(like).finish
    space = replace(space, finish=_merged(asked, fixed))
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
    left, right = in_space(left, right, space, like)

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


def _checked_scales(scales: Sequence[float]) -> tuple[float, ...]:
    factors = tuple(check_positive("Each scale", scale) for scale in np.ravel(scales))
    # They must differ as they are spelled in a store's path.
    if not factors or len({f"{factor:g}" for factor in factors}) < len(factors):
        raise OptionError("scales must be one or more different numbers.")
    return factors


def _merged(asked: Finish, fixed: Finish) -> Finish:
    """The options asked for, added to those that ``like`` has fixed. They may not differ."""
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
    """A matrix for each scale, with its level 2 fitted on the columns' bags."""
    finish = job.space.finish
    finishes = [finish] * len(job.scales)
    if finish.needs_fitting:
        rows = job.right.rows
        affordable_bags = (2 / pair_seconds(job.kernel, rows, rows)) ** 0.5 / rows.sizes.mean()
        most_bags = max(int(affordable_bags), _FEWEST_MEDIAN_BAGS)
        products_among = partial(_products_among_columns, job)
        finishes = fit_level2(finish, job.right.data, products_among, job.seed, most_bags=most_bags)
    return [job.lazy_gram(fitted, index) for index, fitted in enumerate(finishes)]


def _products_among_columns(
    job: GramJob, positions: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray]]:
    """The inner products and self-kernels of some of the columns' bags, at each scale."""
    sample = GramJob(job.right.data[positions], None, job.space, job.seed, job.dtype, job.scales)
    products = Persisted.together(
        [sample.values(Finish().values, job.value_dtype, i) for i in range(len(job.scales))]
    )
    return [
        (compute(persisted.array), sample.sides(i)[0].self_kernels)
        for i, persisted in enumerate(products)
    ]
