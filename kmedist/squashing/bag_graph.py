"""The Dask graph that squashes every bag.

A task takes a run of whole bags, or one segment of a giant bag. A giant's segments are cut by its
own rows, are squashed to more points than are wanted, and are then merged in a tree.
"""

from dataclasses import dataclass, replace
from itertools import count, pairwise
from operator import itemgetter

import dask.array as da
import numpy as np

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
from kmedist.data import Bags
from kmedist.data.checks import check_points
from kmedist.data.points import Chunk, offsets_of
from kmedist.squashing.cells import MOST_POINTS
from kmedist.squashing.coreset_job import select_in_memory
from kmedist.squashing.selection import Selector

SEGMENT_ROWS = 2**17
_SEGMENT_VALUES = 2**21


@dataclass(frozen=True)
class _BagSquasher:
    """Keeps ``size`` points of each bag in a chunk, with their entries in all of its arrays."""

    selector: Selector
    size: int
    seed: int

    def squash(self, chunk: Chunk, sizes: np.ndarray) -> Chunk:
        """A bag with too few distinct points is filled up with others, which get no weight."""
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


def squashed_arrays(bags: Bags, selector: Selector, size: int, seed: int) -> dict[str, da.Array]:
    """The squashed bags' points, weights, source rows and kept columns, as lazy arrays."""
    most_rows = max(4 * size, min(SEGMENT_ROWS, _SEGMENT_VALUES // bags.n_columns))
    run_bounds, segment_sizes = _cut_into_runs(bags, most_rows)
    chunks = tuple(n_rows for segments in segment_sizes for n_rows in segments)
    other_names = {*bags.points.arrays, "source_rows"} - {"words", "samples"}
    arrays = {"samples": bags.samples} | {
        field: bags.gather(field) for field in sorted(other_names)
    }
    arrays = {field: in_row_blocks(array, chunks) for field, array in arrays.items()}

    graph = graph_of(*arrays.values())
    name = unique_name("squash")
    final = _BagSquasher(selector, size, seed)
    interim = replace(final, size=max(2 * size, min(4 * size, MOST_POINTS)))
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


def _cut_into_runs(bags: Bags, most_rows: int) -> tuple[np.ndarray, list[list[int]]]:
    """The bounds of runs of bags, and the rows in each run's segments.

    A bag of over ``most_rows`` is a run by itself, and only such a run has several segments.
    """
    offsets = bags.offsets
    giants = np.flatnonzero(bags.sizes > most_rows)
    starts = np.flatnonzero(np.diff(offsets[:-1] // most_rows, prepend=-1))
    bounds = np.unique(np.r_[starts, giants, giants + 1, len(bags)])
    segment_sizes = []
    for start, stop in pairwise(bounds):
        n_rows = int(offsets[stop] - offsets[start])
        if bags.sizes[start] > most_rows:
            cuts = range(0, n_rows, most_rows)
            segment_sizes.append([min(most_rows, n_rows - cut) for cut in cuts])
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
    """An array for each field of the chunks at ``keys``. ``forms`` has a row's shape and type."""
    for field, (row_shape, _) in forms.items():
        for block, key in enumerate(keys):
            index = (block,) + (0,) * len(row_shape)
            add_task(graph, (f"{name}-{field}", *index), itemgetter(field), key)
    return {
        field: array_of(graph, f"{name}-{field}", (lengths, *([n] for n in row_shape)), dtype)
        for field, (row_shape, dtype) in forms.items()
    }
