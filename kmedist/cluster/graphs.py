"""Building Dask graphs and arrays from explicit tasks."""

import uuid
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import DataNode, Task, TaskRef

Graph = dict[Any, Any]


def unique_name(prefix: str) -> str:
    """Names that follow from a path would let Dask serve stale results after a store is rewritten."""
    return f"kmedist-{prefix}-{uuid.uuid4().hex}"


def add_task(graph: Graph, key: Any, function: Callable[..., Any], *inputs: Any, **constants: Any) -> Any:
    """Add ``function(*results of the keys in inputs, **constants)``. Dask never looks into the constants."""
    graph[key] = Task(key, partial(function, **constants), *(TaskRef(each) for each in inputs))
    return key


def add_value(graph: Graph, key: Any, value: Any) -> Any:
    """Add a value that many tasks share, so that it travels to each worker once."""
    graph[key] = DataNode(key, value)
    return key


def graph_of(*arrays: da.Array) -> Graph:
    return {key: task for array in arrays for key, task in dict(array.__dask_graph__()).items()}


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


def map_rows(array: da.Array, function: Callable[..., Any], shared: Any, width: int, dtype: Any) -> da.Array:
    """Apply ``function(shared, block)`` to each block of rows, giving ``width`` columns."""
    graph, name = graph_of(array), unique_name("map")
    shared_key = add_value(graph, unique_name("shared"), shared)
    for block in range(array.numblocks[0]):
        add_task(graph, (name, block, 0), function, shared_key, row_key(array, block))
    return array_of(graph, name, (array.chunks[0], (width,)), dtype)


def add_tree(graph: Graph, keys: Sequence[Any], combine: Callable[..., Any], fan_in: int = 4) -> Any:
    """Combine results a few at a time, so that no one process receives them all."""
    keys, name = list(keys), unique_name("combine")
    while len(keys) > 1:
        keys = [
            add_task(graph, (name, len(keys), start), combine, *keys[start : start + fan_in])
            for start in range(0, len(keys), fan_in)
        ]
    return keys[0]
