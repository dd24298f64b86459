"""``squash_bags``: each bag to a few weighted points of its own.

A task takes a run of whole bags, or one segment of a giant bag. A giant's segments are each
squashed to more points than are wanted, and are then merged in a tree.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import count, pairwise
from operator import itemgetter
from typing import Any

import dask.array as da
import numpy as np
from numpy.typing import DTypeLike

from kmedist.compute import progress
from kmedist.compute.execution import compute
from kmedist.compute.graphs import (
    Graph,
    Key,
    add_task,
    add_tree,
    add_value,
    array_of,
    graph_of,
    in_row_blocks,
    row_key,
    unique_name,
)
from kmedist.compute.persist import ArraysForCluster, persist_all
from kmedist.compute.planning import Resources
from kmedist.data import Bags
from kmedist.data.checks import check_points
from kmedist.data.collection import inputs_of
from kmedist.data.points import Chunk, Points, offsets_of
from kmedist.data.rows import Rows
from kmedist.data.sampling import choose_bags
from kmedist.data.space import conform
from kmedist.embedding.space_fitting import fit_space
from kmedist.errors import DataError, check_dtype, check_integer, check_seed, warn
from kmedist.hashing import fingerprint
from kmedist.kernels import Kernel
from kmedist.read.open import as_collection
from kmedist.squashing.fidelity import FidelityMeter, FidelityReport, compression, mean_errors
from kmedist.squashing.regions import MAX_REGION_POINTS
from kmedist.squashing.selection import Selector, select_in_memory
from kmedist.squashing.source_table import SQUASHING, StratifiedRows, one_stratum, space_to_keep
from kmedist.store.generation import open_store
from kmedist.typing import DataLike, KernelLike, PathLike, Seed

_N_MEASURED_BAGS = 8
_MAX_EXACT_ROWS = 2**14

_SEGMENT_ROWS = 2**17
_SEGMENT_VALUES = 2**21


def squash_bags(
    bags: DataLike,
    size: int,
    *,
    kernel: KernelLike = "auto",
    like: object = None,
    fidelity: bool = True,
    store: PathLike | None = None,
    overwrite: bool = False,
    random_state: Seed = 0,
    dtype: DTypeLike = "float32",
) -> Bags:
    """Keep ``size`` weighted points of each bag, with nearly the same embedding.

    A smaller bag stays as it is. The points keep their source rows and kept columns, and each bag
    keeps its total weight. The other arguments are as for ``squash_rows``. The result's
    ``fidelity`` has the mean errors of up to eight of the bags.

    Examples
    --------
    >>> squash_bags(np.random.default_rng(0).normal(size=(3, 2000, 2)), 20)
    Bags(3 bags, 60 points, 2 columns)
    """
    source = as_collection(bags)
    size = check_integer("size", size)
    seed = check_seed(random_state)
    if not isinstance(source, Bags):
        raise DataError(f"squash_bags takes bags of points, not {source}.")
    if like is not None:
        source = conform(source, space_to_keep(like))
    space = fit_space(source, kernel, None, seed=seed, like=like).space
    selector = Selector(space.kernel, equal_weights=False, dtype=check_dtype(dtype))
    if source.sizes.max() <= size:
        warn(
            "nothing-to-squash",
            f"No bag has more than {size:,} points, so all of them are kept as they are.",
        )
        squashed = source.with_table(source.table)
    else:
        squashed = _squash(source, selector, size, seed, is_for_store=store is not None)
    if fidelity:
        with progress.listening(None):
            squashed.fidelity = _measure(source, squashed, space.kernel, size, seed)
    if store is None:
        return squashed
    squashed.table = squashed.table.with_input_paths(inputs_of(like))
    squashed.save(store, overwrite=overwrite)
    return Bags.from_store(open_store(store))


def _squash(bags: Bags, selector: Selector, size: int, seed: int, is_for_store: bool) -> Bags:
    """Squash the bags. The result stays lazy if it is for a store, or is too large to hold."""
    build = partial(_squashed_arrays, bags, selector, size, seed)
    arrays: Any = ArraysForCluster(build)
    identity = None
    if is_for_store:
        kernel = selector.kernel.identity()
        identity = fingerprint(bags.fingerprint(), size, kernel, seed, selector.dtype)
    elif Resources.current().can_hold(sum(array.nbytes for array in arrays.values())):
        held = dict(zip(arrays, persist_all(list(arrays.values()), SQUASHING), strict=True))
        if bags.points.is_lazy:
            arrays = ArraysForCluster(build, held)
        else:
            arrays = {name: compute(array) for name, array in held.items()}
    points = Points(arrays, None, bags.points.files, identity, bags.points.kept)
    offsets = offsets_of(np.minimum(bags.sizes, size))
    squashed = Bags.from_parts(points, offsets, bags.table, bags.columns, bags.weight_totals)
    squashed.recipe = bags.recipe
    return squashed


def _measure(bags: Bags, squashed: Bags, kernel: Kernel, size: int, seed: int) -> FidelityReport:
    """Report the mean fidelity of a few of the bags that were made smaller."""
    odds = np.where(bags.sizes > size, 1.0, 0.0)
    measured = choose_bags(odds, len(bags), _N_MEASURED_BAGS, np.random.default_rng([seed, 13]))
    reports = [_measure_bag(bags[[i]], squashed[[i]], kernel, size, seed) for i in measured]
    is_exact = all(report["mmd_kind"] == "exact" for report in reports)
    row_bytes = bags.n_columns * bags.dtype.itemsize
    return {
        "mmd_kind": "exact" if is_exact else "estimated",
        **mean_errors(reports),
        "effective_size": float(np.mean([report["effective_size"] for report in reports])),
        "random_sample": mean_errors([report["random_sample"] for report in reports]),
        **compression(bags.sizes.sum(), squashed.sizes.sum(), row_bytes),
    }


def _measure_bag(bag: Bags, squashed: Bags, kernel: Kernel, size: int, seed: int) -> FidelityReport:
    """Report the fidelity of one squashed bag, taking its points as the rows of a table."""
    summary = squashed.as_block().expand_words()
    x = bag.samples
    rows = Rows.from_arrays(x, one_stratum(x), bag.weights, None)
    if len(rows) <= _SEGMENT_ROWS:
        # The bag is read once, and the passes over it still go to the workers.
        rows = replace(rows.gather(np.arange(len(rows))), is_local=False)
    sample = StratifiedRows(rows, 1, seed).sample(size)
    meter = FidelityMeter.from_rows(kernel, rows, sample, seed, _MAX_EXACT_ROWS)
    return meter.report(summary.points, summary.weights, seed)


@dataclass(frozen=True)
class _BagSquasher:
    """The work of one task: keeping ``size`` points of each bag in a chunk of arrays."""

    selector: Selector
    size: int
    seed: int

    def squash(self, chunk: Chunk, sizes: np.ndarray) -> Chunk:
        """Squash the bags of a chunk, whose (bags,) ``sizes`` are given, and cut all its arrays.

        The result's shape is planned in advance. So a bag with too few distinct points is filled up
        with others, which get no weight.
        """
        x = chunk["samples"]
        offsets = offsets_of(sizes)
        weights = np.array(chunk.get("weights", np.ones(len(x))), np.float64)
        is_kept = np.repeat(sizes <= self.size, sizes)
        for bag in np.flatnonzero(sizes > self.size):
            rows = slice(offsets[bag], offsets[bag + 1])
            if weights[rows].any():
                chosen, chosen_weights = select_in_memory(
                    self.selector, x[rows], weights[rows], self.size, self.seed
                )
                weights[rows] = 0
                weights[rows][chosen] = chosen_weights
            weighted_first = np.argsort(weights[rows] == 0, kind="stable")
            is_kept[rows][weighted_first[: self.size]] = True
        return {name: values[is_kept] for name, values in (chunk | {"weights": weights}).items()}

    def merge(self, *segments: Chunk) -> Chunk:
        """Squash the union of some segments of one bag."""
        chunk = {name: np.concatenate([part[name] for part in segments]) for name in segments[0]}
        return self.squash(chunk, np.array([len(chunk["samples"])]))


def _squashed_arrays(bags: Bags, selector: Selector, size: int, seed: int) -> dict[str, da.Array]:
    """Plan the squashed bags' points, weights, source rows and kept columns, as lazy arrays."""
    max_rows = max(4 * size, min(_SEGMENT_ROWS, _SEGMENT_VALUES // bags.n_columns))
    run_bounds, segment_sizes = _cut_into_runs(bags, max_rows)
    chunks = tuple(n_rows for segments in segment_sizes for n_rows in segments)
    other_names = {*bags.points.arrays, "source_rows"} - {"words", "samples"}
    arrays = {"samples": bags.samples} | {
        field: bags.gather(field) for field in sorted(other_names)
    }
    arrays = {field: in_row_blocks(array, chunks) for field, array in arrays.items()}

    graph = graph_of(*arrays.values())
    name = unique_name("squash")
    final = _BagSquasher(selector, size, seed)
    interim = replace(final, size=max(2 * size, min(4 * size, MAX_REGION_POINTS)))
    final_key = add_value(graph, unique_name("squasher"), final)
    interim_key = add_value(graph, unique_name("squasher"), interim)
    block_numbers = count()

    def add_next_block(squasher: Key, ids: np.ndarray, sizes: np.ndarray) -> Key:
        block = next(block_numbers)
        inputs = [row_key(array, block) for array in arrays.values()]
        about = {"fields": list(arrays), "ids": ids, "sizes": sizes, "columns": bags.columns}
        return add_task(graph, (name, block), _squash_block, squasher, *inputs, **about)

    keys = []
    for (start, stop), segments in zip(pairwise(run_bounds), segment_sizes, strict=True):
        ids = bags.ids[start:stop]
        if len(segments) == 1:
            keys.append(add_next_block(final_key, ids, bags.sizes[start:stop]))
        else:
            parts = [add_next_block(interim_key, ids, np.array([n_rows])) for n_rows in segments]
            merged = add_tree(graph, parts, interim.merge, fan_in=16)
            keys.append(add_task(graph, (f"{name}-giant", int(start)), final.merge, merged))

    lengths = np.diff(offsets_of(np.minimum(bags.sizes, size))[run_bounds])
    forms = {field: (array.shape[1:], array.dtype) for field, array in arrays.items()}
    forms["weights"] = ((), np.dtype(np.float64))
    return _arrays_of_chunks(graph, name, keys, lengths.tolist(), forms)


def _cut_into_runs(bags: Bags, max_rows: int) -> tuple[np.ndarray, list[list[int]]]:
    """Cut the bags into runs. Return the runs' bounds, and the sizes of each run's segments.

    A bag of over ``max_rows`` points is a run by itself, and only such a run has several segments.
    """
    offsets = bags.offsets
    giants = np.flatnonzero(bags.sizes > max_rows)
    starts = np.flatnonzero(np.diff(offsets[:-1] // max_rows, prepend=-1))
    bounds = np.unique(np.r_[starts, giants, giants + 1, len(bags)])
    segment_sizes = []
    for start, stop in pairwise(bounds):
        n_rows = int(offsets[stop] - offsets[start])
        if bags.sizes[start] > max_rows:
            cuts = range(0, n_rows, max_rows)
            segment_sizes.append([min(max_rows, n_rows - cut) for cut in cuts])
        else:
            segment_sizes.append([n_rows])
    return bounds, segment_sizes


def _squash_block(
    squasher: _BagSquasher,
    *arrays: np.ndarray,
    fields: list[str],
    ids: np.ndarray,
    sizes: np.ndarray,
    columns: tuple[str, ...] | None,
) -> Chunk:
    chunk = dict(zip(fields, arrays, strict=True))
    check_points(chunk["samples"], sizes, ids, columns)
    return squasher.squash(chunk, sizes)


def _arrays_of_chunks(
    graph: Graph,
    name: str,
    keys: list[Key],
    lengths: list[int],
    forms: dict[str, tuple[tuple[int, ...], np.dtype]],
) -> dict[str, da.Array]:
    """Make a lazy array for each field of the chunks that the tasks at ``keys`` give.

    ``lengths`` has each chunk's number of rows, and ``forms`` the shape and type of one row of each
    field.
    """
    for field, (row_shape, _) in forms.items():
        for block, key in enumerate(keys):
            index = (block,) + (0,) * len(row_shape)
            add_task(graph, (f"{name}-{field}", *index), itemgetter(field), key)
    return {
        field: array_of(graph, f"{name}-{field}", (lengths, *([n] for n in row_shape)), dtype)
        for field, (row_shape, dtype) in forms.items()
    }
