"""``squash_bags``: each bag to a few weighted points of its own."""

from dataclasses import replace
from itertools import pairwise
from operator import itemgetter
from typing import Any

import numpy as np

from kmedist.cluster import progress
from kmedist.cluster.execution import compute, persist_all
from kmedist.cluster.graphs import (
    Graph,
    add_task,
    add_tree,
    add_value,
    array_of,
    graph_of,
    in_row_blocks,
    row_key,
    unique_name,
)
from kmedist.cluster.persist import ArraysForCluster
from kmedist.cluster.planning import Resources
from kmedist.data import Bags, as_collection
from kmedist.data.checks import check_points
from kmedist.data.pieces import offsets_of
from kmedist.data.points import Points
from kmedist.data.provenance import inputs_of
from kmedist.data.recipes import recipe_of
from kmedist.data.rows import Rows
from kmedist.data.sampling import choose_bags
from kmedist.data.space import Space
from kmedist.embedding.space import exact_space
from kmedist.errors import DataError, check_dtype, check_integer, check_seed, warn
from kmedist.hashing import fingerprint
from kmedist.kernels import as_kernel
from kmedist.squashing.cells import MOST_POINTS
from kmedist.squashing.coreset_job import CoresetJob, squash_here
from kmedist.squashing.fidelity import Reference, compression, mean_errors
from kmedist.squashing.selection import Goal
from kmedist.squashing.sources import zeros_beside
from kmedist.store.generation import open_store

Arrays = dict[str, np.ndarray]

_SEGMENT_ROWS, _SEGMENT_VALUES = 2**17, 2**21
_MEASURED_BAGS, _MOST_EXACT_ROWS = 8, 2**14


def squash_bags(
    bags: Any,
    size: int,
    *,
    kernel: Any = "auto",
    like: Any = None,
    fidelity: bool = True,
    store: Any = None,
    overwrite: bool = False,
    random_state: Any = 0,
    dtype: Any = "float32",
) -> Bags:
    """Keep ``size`` weighted points of each bag, with nearly the same embedding. A smaller bag stays as it is.

    The points keep their source rows and kept columns, and each bag its total weight. The other arguments are as
    for ``squash_rows``. The result's ``fidelity`` has the mean errors of up to eight of the bags.

    Examples
    --------
    >>> squash_bags(np.random.default_rng(0).normal(size=(3, 2000, 2)), 20)
    Bags(3 bags, 60 points, 2 columns)
    """
    given, size, seed = as_collection(bags), check_integer("size", size), check_seed(random_state)
    if not isinstance(given, Bags):
        raise DataError(f"squash_bags takes bags of points, not {given}.")
    if like is not None:
        given = given.read_as(recipe_of(like)).with_columns(
            Space.of(like).columns, Space.of(like).n_columns
        )
    fitted = (
        exact_space(given, as_kernel(kernel), seed).kernel
        if like is None
        else as_kernel(kernel, Space.of(like).kernel)
    )
    goal = Goal(fitted, False, check_dtype(dtype))
    if given.sizes.max() <= size:
        warn(
            "nothing-to-squash",
            f"No bag has more than {size:,} points, so all of them are kept as they are.",
        )
        squashed = given.with_table(given.table)
    else:
        identity = store and fingerprint(
            given.fingerprint(), size, fitted.identity(), seed, goal.dtype
        )
        squashed = _squashed(given, goal, size, seed, identity, hold=store is None)
    if fidelity:
        with progress.listening(None):
            squashed.fidelity = _fidelity(given, squashed, goal, size, seed)
    if store is None:
        return squashed
    squashed.table = squashed.table.coming_from(inputs_of(like))
    squashed.save(store, overwrite=overwrite)
    return Bags.from_store(open_store(store))


def _squashed(
    bags: Bags, goal: Goal, size: int, seed: int, identity: str | None, hold: bool
) -> Bags:
    sizes = np.minimum(bags.sizes, size)

    def build() -> dict[str, Any]:
        return _plan(bags, goal, size, seed)

    arrays: Any = ArraysForCluster(build)
    if hold and Resources.current().can_hold(sum(each.nbytes for each in arrays.values())):
        held = dict(zip(arrays, persist_all(list(arrays.values()), "Squashing"), strict=True))
        arrays = (
            ArraysForCluster(build, held)
            if bags.points.is_lazy
            else {name: compute(each) for name, each in held.items()}
        )
    points = Points(arrays, None, bags.points.files, identity, bags.points.kept)
    made = Bags.of_parts(points, offsets_of(sizes), bags.table, bags.columns, bags.weight_totals)
    made.recipe = bags.recipe
    return made


def _plan(bags: Bags, goal: Goal, size: int, seed: int) -> dict[str, Any]:
    """A task takes whole bags, or one segment of a giant, which is cut by its own rows and then merged in a tree."""
    most, offsets = (
        max(4 * size, min(_SEGMENT_ROWS, _SEGMENT_VALUES // bags.n_columns)),
        bags.offsets,
    )
    giants = np.flatnonzero(bags.sizes > most)
    firsts = np.unique(
        np.r_[
            np.flatnonzero(np.diff(offsets[:-1] // most, prepend=-1)), giants, giants + 1, len(bags)
        ]
    )
    cuts = [
        np.arange(offsets[a], offsets[b], most if bags.sizes[a] > most else offsets[-1])
        for a, b in pairwise(firsts)
    ]
    chunks = tuple(np.diff(np.concatenate([*cuts, offsets[-1:]])).tolist())
    names = {*bags.points.arrays, "source_rows"} - {"words", "samples"}
    arrays = {"samples": bags.samples} | {name: bags.gather(name) for name in sorted(names)}
    arrays = {name: in_row_blocks(each, chunks) for name, each in arrays.items()}
    graph: Graph = graph_of(*arrays.values())
    name, shared, block, keys = (
        unique_name("squash"),
        add_value(graph, unique_name("goal"), (goal, seed)),
        0,
        [],
    )
    for (a, b), own in zip(pairwise(firsts), cuts, strict=True):
        segments = []
        for _ in own:
            about = {"names": list(arrays), "ids": bags.ids[a:b], "columns": bags.columns}
            about |= {"sizes": bags.sizes[a:b] if len(own) == 1 else np.array([chunks[block]])}
            inputs = [row_key(each, block) for each in arrays.values()]
            segments.append(
                add_task(
                    graph,
                    (name, block),
                    _segment,
                    shared,
                    *inputs,
                    size=size if len(own) == 1 else _wider(size),
                    **about,
                )
            )
            block += 1
        if len(own) > 1:
            merged = add_tree(graph, segments, _Merger(goal, _wider(size), seed), fan_in=16)
            segments = [
                add_task(graph, (f"{name}-giant", int(a)), _Merger(goal, size, seed), merged)
            ]
        keys += segments
    lengths = np.diff(offsets_of(np.minimum(bags.sizes, size))[firsts])
    forms = {field: (each.shape[1:], each.dtype) for field, each in arrays.items()} | {
        "weights": ((), np.float64)
    }
    for field, (shape, _) in forms.items():
        for i, key in enumerate(keys):
            add_task(graph, (f"{name}-{field}", i) + (0,) * len(shape), itemgetter(field), key)
    return {
        field: array_of(graph, f"{name}-{field}", (lengths, *([each] for each in shape)), kind)
        for field, (shape, kind) in forms.items()
    }


def _wider(size: int) -> int:
    return max(2 * size, min(4 * size, MOST_POINTS))


def _segment(
    shared: Any,
    *blocks: np.ndarray,
    names: list[str],
    ids: Any,
    columns: Any,
    sizes: np.ndarray,
    size: int,
) -> Arrays:
    arrays = dict(zip(names, blocks, strict=True))
    check_points(arrays["samples"], sizes, ids, columns)
    goal, seed = shared
    return _reduced(goal, seed, arrays, sizes, size)


class _Merger:
    def __init__(self, goal: Goal, size: int, seed: int) -> None:
        self._goal, self._size, self._seed = goal, size, seed

    def __call__(self, *parts: Arrays) -> Arrays:
        arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return _reduced(
            self._goal, self._seed, arrays, np.array([len(arrays["samples"])]), self._size
        )


def _reduced(goal: Goal, seed: int, arrays: Arrays, sizes: np.ndarray, size: int) -> Arrays:
    """A bag with too few distinct points is filled up with others of its own, which get no weight."""
    x, offsets = arrays["samples"], offsets_of(sizes)
    weights, kept = (
        np.array(arrays.get("weights", np.ones(len(x))), np.float64),
        np.repeat(sizes <= size, sizes),
    )
    for bag in np.flatnonzero(sizes > size):
        rows = slice(offsets[bag], offsets[bag + 1])
        if weights[rows].any():
            chosen, found = squash_here(goal, x[rows], weights[rows], size, seed)
            weights[rows] = 0
            weights[rows][chosen] = found
        kept[rows][np.argsort(weights[rows] == 0, kind="stable")[:size]] = True
    return {name: values[kept] for name, values in (arrays | {"weights": weights}).items()}


def _fidelity(bags: Bags, squashed: Bags, goal: Goal, size: int, seed: int) -> dict[str, Any]:
    reports = []
    for bag in choose_bags(
        1.0 * (bags.sizes > size), len(bags), _MEASURED_BAGS, np.random.default_rng([seed, 13])
    ):
        whole, small = bags[[bag]], squashed[[bag]].as_block().expand_words()
        rows = Rows.checked(x := whole.samples, zeros_beside(x), whole.weights, None)
        if len(rows) <= _SEGMENT_ROWS:
            rows = replace(rows.gather(np.arange(len(rows))), is_local=False)
        reference = Reference.of(
            goal.kernel, rows, CoresetJob(rows, 1, seed).drawn(size), seed, _MOST_EXACT_ROWS
        )
        reports.append(reference.report(small.points, small.weights, seed))
    row_bytes = bags.n_columns * bags.dtype.itemsize
    return {
        "mmd_kind": "exact"
        if all(each["mmd_kind"] == "exact" for each in reports)
        else "estimated",
        **mean_errors(reports),
        "random_sample": mean_errors([each["random_sample"] for each in reports]),
        **compression(bags.sizes.sum(), squashed.sizes.sum(), row_bytes, row_bytes + 8),
    }
