"""Building Dask graphs and arrays from explicit tasks."""

import uuid
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import dask.array as da
import numpy as np
from dask.optimization import cull
from dask.task_spec import DataNode, Task, TaskRef

# A task's name, or a tuple of its name and a block's index.
Key = Any
Graph = dict[Key, Any]
PREFIX = "kmedist-"


def unique_name(prefix: str) -> str:
    """Names that follow from a path would let Dask serve stale results after a store is rewritten."""
    return f"{PREFIX}{prefix}-{uuid.uuid4().hex}"


def add_task(
    graph: Graph, key: Any, function: Callable[..., Any], *inputs: Any, **constants: Any
) -> Any:
    """Add ``function(*results of the keys in inputs, **constants)``. Dask never looks into the constants."""
    graph[key] = Task(key, partial(function, **constants), *(TaskRef(each) for each in inputs))
    return key


def add_value(graph: Graph, key: Any, value: Any) -> Any:
    """Add a value that many tasks share, so that it travels to each worker once."""
    graph[key] = DataNode(key, value)
    return key


def graph_of(*arrays: da.Array) -> Graph:
    return {key: task for array in arrays for key, task in dict(array.__dask_graph__()).items()}


def needed_for(graph: Graph, keys: Sequence[Key]) -> Graph:
    """The part of a graph that computes the keys."""
    return cull(graph, list(keys))[0]


def row_key(array: da.Array, block: int) -> tuple[Any, ...]:
    """The key of a block of an array that is chunked by rows alone."""
    return (array.name, int(block)) + (0,) * (array.ndim - 1)


def row_bounds(array: da.Array) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(array.chunks[0], dtype=np.int64)])


def array_of(graph: Graph, name: str, chunks: Sequence[Sequence[int]], dtype: Any) -> da.Array:
    sizes = tuple(tuple(int(size) for size in axis) for axis in chunks)
    return da.Array(graph, name, sizes, meta=np.empty((0,) * len(sizes), dtype))


def even_chunks(length: int, size: int) -> tuple[int, ...]:
    whole, rest = divmod(length, size)
    return (size,) * whole + ((rest,) if rest or not whole else ())


def in_row_blocks(array: Any, rows: int | tuple[int, ...]) -> da.Array:
    """A NumPy or Dask array, chunked by rows alone. Unlike ``da.from_array``, this copies nothing."""
    sizes = even_chunks(len(array), rows) if isinstance(rows, int) else rows
    chunks = (sizes, *((length,) for length in array.shape[1:]))
    if isinstance(array, da.Array):
        return array if array.chunks == chunks else array.rechunk(chunks, method="tasks")
    graph: Graph = {}
    name = unique_name("rows")
    for block, (start, stop) in enumerate(pairwise(np.cumsum([0, *sizes]))):
        add_value(graph, (name, block) + (0,) * (array.ndim - 1), array[start:stop])
    return array_of(graph, name, chunks, array.dtype)


def stack_rows(arrays: Sequence[da.Array], shifts: Sequence[int] | None = None) -> da.Array:
    """Concatenate arrays that are chunked by rows alone, adding its shift to each. Quick for very many arrays."""
    graph = graph_of(*arrays)
    name = unique_name("stack")
    dtype = np.result_type(*{array.dtype for array in arrays})
    sizes: list[int] = []
    for position, array in enumerate(arrays):
        shift = shifts[position] if shifts else 0
        for block, size in enumerate(array.chunks[0]):
            key = (name, len(sizes)) + (0,) * (array.ndim - 1)
            add_task(graph, key, _shifted, row_key(array, block), shift=shift, dtype=dtype)
            sizes.append(size)
    return array_of(graph, name, (sizes, *arrays[0].chunks[1:]), dtype)


def _shifted(block: np.ndarray, shift: int, dtype: np.dtype) -> np.ndarray:
    block = block.astype(dtype, copy=False)
    return block + shift if shift else block


def map_rows(
    array: da.Array, function: Callable[..., Any], shared: Any, width: int, dtype: Any
) -> da.Array:
    """Apply ``function(shared, block)`` to each block of rows, giving ``width`` columns."""
    graph, name = graph_of(array), unique_name("map")
    shared_key = add_value(graph, unique_name("shared"), shared)
    for block in range(array.numblocks[0]):
        add_task(graph, (name, block, 0), function, shared_key, row_key(array, block))
    return array_of(graph, name, (array.chunks[0], (width,)), dtype)


def add_tree(
    graph: Graph, keys: Sequence[Any], combine: Callable[..., Any], fan_in: int = 4
) -> Any:
    """Combine results a few at a time, so that no one process receives them all."""
    keys, name = list(keys), unique_name("combine")
    while len(keys) > 1:
        keys = [
            add_task(graph, (name, len(keys), start), combine, *keys[start : start + fan_in])
            for start in range(0, len(keys), fan_in)
        ]
    return keys[0]


def map_tiles(
    array: da.Array, function: Callable[..., Any], rows: np.ndarray, columns: np.ndarray, dtype: Any
) -> da.Array:
    """Apply ``function(block, its part of rows, its part of columns)`` to each block of a matrix."""
    graph, name = graph_of(array), unique_name("tiles")
    row_parts, column_parts = (
        np.split(values, np.cumsum(sizes)[:-1])
        for values, sizes in zip((rows, columns), array.chunks, strict=True)
    )
    for i, j in np.ndindex(*array.numblocks):
        add_task(
            graph,
            (name, i, j),
            _on_tile,
            (array.name, i, j),
            apply=function,
            parts=(row_parts[i], column_parts[j]),
            dtype=dtype,
        )
    return array_of(graph, name, array.chunks, dtype)


def _on_tile(
    block: np.ndarray, apply: Callable[..., Any], parts: tuple[np.ndarray, ...], dtype: Any
) -> np.ndarray:
    return apply(block, *parts).astype(dtype, copy=False)


def times(array: da.Array, matrix: np.ndarray) -> da.Array:
    """``array @ matrix`` for a thin matrix, in float64. Each block is multiplied where it lies."""
    graph, name, partial_name = graph_of(array), unique_name("times"), unique_name("product")
    parts = np.split(matrix.astype(np.float64), np.cumsum(array.chunks[1])[:-1])
    shared = [add_value(graph, unique_name("factor"), part) for part in parts]
    for i in range(array.numblocks[0]):
        keys = [
            add_task(graph, (partial_name, i, j), np.dot, (array.name, i, j), key)
            for j, key in enumerate(shared)
        ]
        add_task(graph, (name, i, 0), total, add_tree(graph, keys, total))
    return array_of(graph, name, (array.chunks[0], matrix.shape[1:]), np.float64)


def total(*parts: Any) -> Any:
    return sum(parts[1:], parts[0])
