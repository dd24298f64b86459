"""``gram``: the kernel between every pair of bags."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from kmedist.cluster.execution import compute, run
from kmedist.cluster.graphs import graph_of
from kmedist.cluster.persist import Persisted
from kmedist.cluster.planning import Resources
from kmedist.data import Collection, Gram
from kmedist.data.provenance import inputs_of
from kmedist.data.sampling import choose_bags
from kmedist.data.space import Space
from kmedist.embedding.costs import pair_seconds
from kmedist.embedding.gram_job import GramJob
from kmedist.embedding.operands import as_operands, in_space, shared_space
from kmedist.errors import OptionError, check_dtype, check_positive, check_seed
from kmedist.hashing import fingerprint
from kmedist.kernels import DotProduct, as_kernel
from kmedist.kernels.level2 import Finish, as_level2
from kmedist.store.writer import StoreWriter

# The median MMD comes from as many bags as about a second allows, within these bounds.
_FEWEST_MEDIAN_BAGS, MOST_MEDIAN_BAGS = 24, 1000


def gram(
    a: Any,
    b: Any = None,
    *,
    kernel: Any = "auto",
    level2: Any = None,
    features: Any = None,
    like: Any = None,
    normalize: bool = False,
    unbiased: bool = False,
    trace: bool = False,
    scales: Sequence[float] | None = None,
    store: Any = None,
    overwrite: bool = False,
    random_state: Any = 0,
    dtype: Any = "float32",
) -> Any:
    """Compute the kernel between each bag of ``a`` and each of ``b``, or between those of ``a``.

    Parameters
    ----------
    a, b : Bags, Gaussians, Embeddings, list of (n_i, d) arrays, or (m, d) table
    kernel : "auto", name or Kernel
        Automatic choices are fitted on ``b``, so ``gram(a, b)`` agrees with ``gram(b)``.
    level2 : name or Kernel, optional
        A built-in kernel between the embeddings. Without it, the values are their inner products.
    features : None, "auto", "random", "nystrom", RandomFeatures or Nystrom
        None is exact, unless ``like`` or the data carries a feature map. "auto" is exact where that is cheap.
    like : Embeddings, Gram or fitted model, optional
        Reuse its kernel and feature map, and a Gram matrix's level 2 and options.
    normalize : bool
        Divide by the roots of the self-kernels (cosine normalisation), before level 2.
    unbiased : bool
        Leave each point's pair with itself out of the self-kernels. The matrix may then be indefinite.
    trace : bool
        For Gaussians under the linear kernel, add tr Σ to the self-kernels.
    scales : sequence of float, optional
        Multiples of the lengthscale, which share one pass over the distances. The result is then a list,
        and ``store`` must contain ``{scale}``.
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
    (a, b), seed, dtype = as_operands(a, b), check_seed(random_state), check_dtype(dtype)
    stretches = (
        (1.0,)
        if scales is None
        else tuple(check_positive("Each scale", each) for each in np.ravel(scales))
    )
    if len({f"{each:g}" for each in stretches}) != max(1, len(stretches)):
        raise OptionError("scales must be one or more different numbers.")
    space = shared_space(a, b, kernel, features, like, seed, dtype)
    asked = Finish(as_level2(level2), bool(normalize), bool(unbiased), bool(trace))
    space = replace(
        space, finish=_merged(asked, space.finish if like is None else Space.of(like).finish)
    )
    if level2 is not None and asked.level2 is None and space.finish.level2 is not None:
        raise OptionError(
            f"A linear level 2 conflicts with like's {space.finish.level2}. Leave level2 out."
        )
    if scales is not None and space.features is not None:
        raise OptionError(
            "scales share the exact distances. With features, make one call for each lengthscale."
        )
    kernels = [space.kernel.rescaled(each) for each in stretches]
    a, b = in_space(a, b, space, like)
    with ExitStack() as stack:
        writers = []
        if store is not None:
            inputs = (a.fingerprint(), b and b.fingerprint(), space.finish.identity, seed, dtype)
            features_id = space.features and space.features.identity
            for path, each in zip(_paths(store, scales, stretches), kernels, strict=True):
                job = fingerprint(inputs, each.to_json(), features_id)
                writer = StoreWriter(path, Gram.kind, job, overwrite, inputs=inputs_of(a, b, like))
                writers.append(stack.enter_context(writer))
        if writers and all(finished := [writer.finished() for writer in writers]):
            grams = [Gram.from_store(each) for each in finished if each]
        else:
            grams = _computed(GramJob(a, b, space, seed, dtype, stretches), writers, seed)
    return grams[0] if scales is None else grams


def _merged(asked: Finish, fixed: Finish) -> Finish:
    """Options may add to those of ``like``, but not differ from them."""
    level2 = as_kernel(asked.level2 or "auto", fixed.level2) if fixed.level2 else asked.level2
    flags = {
        name: getattr(asked, name) or getattr(fixed, name)
        for name in ("normalize", "unbiased", "trace")
    }
    if fixed.level2 and Finish(level2, **flags) != fixed:
        raise OptionError(
            "like= has fitted its level 2 under other options. Leave out normalize, unbiased and trace."
        )
    return Finish(level2, **flags)


def _paths(store: Any, scales: Any, stretches: Sequence[float]) -> list[Any]:
    if scales is None:
        return [store]
    if "{scale}" not in os.fspath(store):
        raise OptionError(
            "With scales, put {scale} in the store's path, as in 'gram-{scale}.zarr'."
        )
    return [os.fspath(store).replace("{scale}", f"{each:g}") for each in stretches]


def _computed(pairing: GramJob, writers: list[StoreWriter], seed: int) -> list[Gram]:
    count = len(pairing.stretches)
    n_bytes = (
        len(pairing.left.data)
        * len(pairing.right.data)
        * np.dtype(value_type(pairing)).itemsize
        * count
    )
    if writers:
        room = writers[0].store.free_bytes() + sum(writer.written_bytes() for writer in writers)
        pairing.announce(
            n_bytes,
            room,
            f"on the disk of {writers[0].store}",
            "Make room, or choose another path.",
        )
    else:
        pairing.announce(
            n_bytes,
            Resources.current().spare_bytes / 2,
            "in memory",
            "Write them to a store (store=).",
        )
    grams = [
        lazy_gram(pairing, finish, stretch)
        for stretch, finish in enumerate(_fitted_finishes(pairing, seed))
    ]
    if not writers:
        held = Persisted.together([each.values for each in grams], "Gram matrix")
        return [each.holding(values) for each, values in zip(grams, held, strict=True)]
    graph, keys = graph_of(*(each.values for each in grams)), []
    for writer, each in zip(writers, grams, strict=True):
        writer.write_header(*each.header())
        keys += writer.plan_blocks(graph, {"values": (each.values, Gram.dimensions)})
    run(graph, keys, "Gram matrix", writes=True)
    return [Gram.from_store(writer.commit()) for writer in writers]


def value_type(pairing: GramJob) -> str:
    """Inner products of uncentred data can be huge beside their differences."""
    space = pairing.space
    return (
        "float64"
        if isinstance(space.kernel, DotProduct) or isinstance(space.finish.level2, DotProduct)
        else pairing.dtype
    )


def lazy_gram(pairing: GramJob, finish: Finish, stretch: int = 0) -> Gram:
    """Only the self-kernels are computed yet."""
    space = replace(
        pairing.space,
        kernel=pairing.space.kernel.rescaled(pairing.stretches[stretch]),
        finish=finish,
    )
    values = pairing.values(finish.values, value_type(pairing), stretch)
    finish.warn_of_rounding(pairing.sides(stretch)[1].self_kernels, value_type(pairing))
    rows, columns = (
        replace(side, self_kernels=finish.self_values(side.self_kernels))
        for side in pairing.sides(stretch)
    )
    matrix = Gram(pairing.left.data, values, space, pairing.error).with_sides(rows, columns)
    return matrix.with_table(matrix.table.coming_from(pairing.right.data.input_paths))


def _fitted_finishes(pairing: GramJob, seed: int) -> list[Finish]:
    finish, rows = pairing.space.finish, pairing.right.rows
    if not finish.needs_fitting:
        return [finish] * len(pairing.stretches)
    affordable = int((2 / pair_seconds(pairing.kernel, rows, rows)) ** 0.5 / rows.sizes.mean())
    chosen, weights = median_sample(pairing.right.data, max(affordable, _FEWEST_MEDIAN_BAGS), seed)
    sample = GramJob(
        pairing.right.data[chosen], None, pairing.space, seed, pairing.dtype, pairing.stretches
    )
    products = Persisted.together(
        [
            sample.values(Finish().values, value_type(pairing), i)
            for i in range(len(pairing.stretches))
        ]
    )
    return [
        finish.fitted(compute(each.array), sample.sides(i)[0].self_kernels, weights)
        for i, each in enumerate(products)
    ]


def median_sample(data: Collection, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The positions and weights of the bags whose median MMD sets the level-2 lengthscale."""
    chosen = choose_bags(
        data.bag_weights, len(data), min(count, MOST_MEDIAN_BAGS), np.random.default_rng([seed, 3])
    )
    return chosen, np.ones(len(chosen)) if data.bag_weights is None else data.bag_weights[chosen]
