"""Building Dask graphs and arrays from explicit tasks."""

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, TypeAlias

import dask.array as da
import numpy as np
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.optimization import cull
from dask.task_spec import DataNode, Task, TaskRef
from dask.typing import DaskCollection
from numpy.typing import DTypeLike

from kmedist.typing import Array

# A task's name, or a tuple of its name and a block's index.
Key: TypeAlias = Any
Graph = dict[Key, Any]
PREFIX = "kmedist-"


def unique_name(prefix: str) -> str:
    """Make a name for a new set of tasks.

    Names that followed from a path would let Dask serve stale results after a store is rewritten.
    """
    return f"{PREFIX}{prefix}-{uuid.uuid4().hex}"


def add_task(
    graph: Graph, key: Key, function: Callable[..., Any], *inputs: Key, **constants: object
) -> Key:
    """Add ``function(*results of the inputs, **constants)``. Dask never looks into constants."""
    graph[key] = Task(key, partial(function, **constants), *map(TaskRef, inputs))
    return key


@dataclass(frozen=True)
class Effect:
    """A task's function that only writes. ``is_done`` tells whether that has happened already."""

    write: Callable[[Any], None]
    is_done: Callable[[], bool]

    def __call__(self, value: object) -> None:
        self.write(value)


def add_effect(graph: Graph, key: Key, effect: Effect, source: Key) -> Key:
    """Add a task that writes the result of another."""
    graph[key] = Task(key, effect, TaskRef(source))
    return key


def add_value(graph: Graph, key: Key, value: object) -> Key:
    """Add a value that many tasks share, so that it travels to each worker once."""
    graph[key] = DataNode(key, value)
    return key


class _Combine(partial[Any]):
    """A task's function that is cheap, and takes results that are small enough for the client."""


def add_combination(
    graph: Graph, key: Key, combine: Callable[..., Any], parts: Sequence[Key]
) -> Key:
    """Add ``combine(*results of the parts)``, which the client may do itself if workers die."""
    graph[key] = Task(key, _Combine(combine), *map(TaskRef, parts))
    return key


def combined_keys(node: object) -> list[Key]:
    """List the parts of a task that ``add_combination`` made. Any other has none."""
    if isinstance(node, Task) and isinstance(node.func, _Combine):
        return [part.key for part in node.args]
    return []


def add_tree(
    graph: Graph, keys: Sequence[Key], combine: Callable[..., Any], fan_in: int = 4
) -> Key:
    """Combine results a few at a time, so that no one process receives them all."""
    name = unique_name("combine")
    level = list(keys)
    while len(level) > 1:
        level = [
            add_combination(
                graph, (name, len(level), start), combine, level[start : start + fan_in]
            )
            for start in range(0, len(level), fan_in)
        ]
    return level[0]


def sum_parts(*parts: Any) -> Any:
    """Add values that have ``+``, in order. This is a ``combine`` for ``add_tree``.

    Lists and tuples are added position by position. Dicts are added key by key, and a key that
    some of them lack counts as zero there.
    """
    first = parts[0]
    if isinstance(first, list | tuple):
        return [sum_parts(*members) for members in zip(*parts, strict=True)]
    if isinstance(first, dict):
        keys = dict.fromkeys(key for part in parts for key in part)
        return {key: sum_parts(*(part[key] for part in parts if key in part)) for key in keys}
    return sum(parts[1:], first)


def graph_of(*collections: DaskCollection) -> Graph:
    """Copy all the tasks of some Dask arrays, frames or delayed values into a new graph."""
    graph: Graph = {}
    for collection in collections:
        graph.update(collection.__dask_graph__())
    return graph


def needed_for(graph: Graph, keys: Sequence[Key]) -> Graph:
    """Cull a graph to the tasks that compute the keys."""
    return cull(graph, list(keys))[0]


def row_key(array: da.Array, block: int) -> tuple[Any, ...]:
    """Give the key of a block of an array that is chunked by rows alone."""
    return _row_key(array.name, int(block), array.ndim)


def _row_key(name: str, block: int, ndim: int) -> tuple[Any, ...]:
    return (name, block) + (0,) * (ndim - 1)


def row_bounds(array: da.Array) -> np.ndarray:
    """Give the first row of each block, and then the number of rows."""
    return np.concatenate([[0], np.cumsum(array.chunks[0], dtype=np.int64)])


def array_of(
    graph: Graph, name: str, chunks: Sequence[Sequence[int]], dtype: DTypeLike
) -> da.Array:
    """Make the Dask array whose blocks are the graph's tasks ``(name, *index)``."""
    sizes = tuple(tuple(int(size) for size in axis) for axis in chunks)
    return da.Array(graph, name, sizes, meta=np.empty((0,) * len(sizes), dtype))


class _DeferredGraph(Mapping[Key, Any]):
    """The tasks of the array that ``build`` makes, with its blocks under another name."""

    def __init__(self, name: str, build: Callable[[], da.Array]) -> None:
        self._name = name
        self._build = build

    @cached_property
    def _tasks(self) -> Graph:
        array = self._build()
        graph = graph_of(array)
        for index in np.ndindex(*array.numblocks):
            add_task(graph, (self._name, *index), np.asarray, (array.name, *index))
        return graph

    def __getitem__(self, key: Key) -> Any:
        return self._tasks[key]

    def __iter__(self) -> Iterator[Key]:
        return iter(self._tasks)

    def __len__(self) -> int:
        return len(self._tasks)


def deferred_array(
    build: Callable[[], da.Array], chunks: tuple[tuple[int, ...], ...], dtype: DTypeLike
) -> da.Array:
    """Stand for the array that ``build`` makes, which is called once its tasks are needed."""
    name = unique_name("deferred")
    graph = HighLevelGraph({name: _DeferredGraph(name, build)}, {name: set()})
    return da.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), dtype))


def even_chunks(length: int, size: int) -> tuple[int, ...]:
    """Cut an axis into chunks of ``size``, and a smaller last one. An empty axis has one."""
    n_full, rest = divmod(length, size)
    chunks = (size,) * n_full
    if rest > 0 or n_full == 0:
        chunks += (rest,)
    return chunks


def in_row_blocks(array: Array, rows: int | tuple[int, ...]) -> da.Array:
    """Chunk a NumPy or Dask array by rows alone. Unlike ``da.from_array``, copy nothing.

    ``rows`` is the number of rows in a block, or a tuple with that of each block.
    """
    sizes = even_chunks(len(array), rows) if isinstance(rows, int) else rows
    chunks = (sizes, *((length,) for length in array.shape[1:]))
    if isinstance(array, da.Array):
        return array if array.chunks == chunks else array.rechunk(chunks, method="tasks")
    graph: Graph = {}
    name = unique_name("rows")
    for block, (start, stop) in enumerate(pairwise(np.cumsum([0, *sizes]))):
        add_value(graph, _row_key(name, block, array.ndim), array[start:stop])
    return array_of(graph, name, chunks, array.dtype)


def take_rows(array: da.Array, rows: np.ndarray) -> da.Array:
    """Take sorted rows of an array that is chunked by rows alone, leaving no block empty."""
    graph = graph_of(array)
    name = unique_name("take")
    bounds = row_bounds(array)
    sizes: list[int] = []
    for block, block_rows in enumerate(np.split(rows, np.searchsorted(rows, bounds[1:-1]))):
        if len(block_rows):
            key = _row_key(name, len(sizes), array.ndim)
            indices = (block_rows - bounds[block]).astype(np.min_scalar_type(array.chunksize[0]))
            add_task(graph, key, np.take, row_key(array, block), indices=indices, axis=0)
            sizes.append(len(indices))
    return array_of(graph, name, (sizes, *array.chunks[1:]), array.dtype)


def stack_rows(arrays: Sequence[da.Array], shifts: Sequence[int] | None = None) -> da.Array:
    """Concatenate arrays that are chunked by rows alone, adding its shift to each one's values.

    Unlike ``da.concatenate``, this is quick for very many arrays.
    """
    graph = graph_of(*arrays)
    name = unique_name("stack")
    dtype = np.result_type(*{array.dtype for array in arrays})
    sizes: list[int] = []
    for position, array in enumerate(arrays):
        shift = shifts[position] if shifts else 0
        for block, size in enumerate(array.chunks[0]):
            key = _row_key(name, len(sizes), array.ndim)
            add_task(graph, key, _cast_and_shift, row_key(array, block), shift=shift, dtype=dtype)
            sizes.append(size)
    return array_of(graph, name, (sizes, *arrays[0].chunks[1:]), dtype)


def _cast_and_shift(block: np.ndarray, shift: int, dtype: np.dtype) -> np.ndarray:
    block = block.astype(dtype, copy=False)
    return block + shift if shift else block


def map_rows(
    arrays: da.Array | Sequence[da.Array],
    function: Callable[..., Any],
    shared: object,
    width: int,
    dtype: DTypeLike,
) -> da.Array:
    """Apply ``function(shared, *blocks)`` to each block of rows of one or more matrices.

    This is Dask's ``map_blocks``, with a name that lets its tasks be bundled, and with ``shared``
    sent to each worker once. The result has ``width`` columns, in the blocks of the first matrix.
    """
    first, *others = [arrays] if isinstance(arrays, da.Array) else arrays
    # ``dask.delayed`` would look inside a list, and make a task of it.
    graph: Graph = {}
    shared_key = add_value(graph, unique_name("shared"), shared)
    return da.map_blocks(
        function,
        Delayed(shared_key, graph),
        first,
        *(in_row_blocks(other, first.chunks[0]) for other in others),
        name=unique_name("map"),
        chunks=(first.chunks[0], (width,)),
        meta=np.empty((0, 0), dtype),
    )


def map_tiles(
    array: da.Array,
    function: Callable[..., Any],
    rows: np.ndarray,
    columns: np.ndarray,
    dtype: DTypeLike,
) -> da.Array:
    """Apply ``function(block, its part of rows, its part of columns)`` to a matrix's blocks.

    For a matrix of shape (m, n), ``rows`` has m values and ``columns`` has n.
    """
    graph = graph_of(array)
    name = unique_name("tiles")
    row_parts = _split(rows, array.chunks[0])
    column_parts = _split(columns, array.chunks[1])
    for i, j in np.ndindex(*array.numblocks):
        block = (array.name, i, j)
        parts = (row_parts[i], column_parts[j])
        add_task(
            graph, (name, i, j), _apply_to_tile, block, apply=function, parts=parts, dtype=dtype
        )
    return array_of(graph, name, array.chunks, dtype)


def _apply_to_tile(
    block: np.ndarray, apply: Callable[..., Any], parts: tuple[np.ndarray, ...], dtype: DTypeLike
) -> np.ndarray:
    return apply(block, *parts).astype(dtype, copy=False)


def matmul(array: da.Array, matrix: np.ndarray) -> da.Array:
    """Multiply a lazy (m, n) array by a thin (n, k) matrix, in float64.

    Each block is multiplied where it lies, and the products are added in a tree. Dask's own ``@``
    may gather a whole row of blocks in one task.
    """
    graph = graph_of(array)
    name = unique_name("times")
    product_name = unique_name("product")
    factors = [
        add_value(graph, unique_name("factor"), part)
        for part in _split(matrix.astype(np.float64), array.chunks[1])
    ]
    for i in range(array.numblocks[0]):
        products = [
            add_task(graph, (product_name, i, j), np.dot, (array.name, i, j), factor)
            for j, factor in enumerate(factors)
        ]
        add_task(graph, (name, i, 0), sum_parts, add_tree(graph, products, sum_parts))
    return array_of(graph, name, (array.chunks[0], matrix.shape[1:]), np.float64)


def _split(values: np.ndarray, sizes: Sequence[int]) -> list[np.ndarray]:
    return np.split(values, np.cumsum(sizes)[:-1])


def add_columns(graph: Graph, values: da.Array, columns: slice | np.ndarray) -> Key:
    """Add the tasks that gather some columns of all the rows."""
    name = unique_name("columns")
    keys = [
        add_task(graph, (name, block), _copy_columns, row_key(values, block), columns=columns)
        for block in range(values.numblocks[0])
    ]
    return add_task(graph, unique_name("rows"), _stack_rows, *keys)


def _copy_columns(block: np.ndarray, columns: slice | np.ndarray) -> np.ndarray:
    # A view would keep the whole block in memory.
    return block[:, columns].copy()


def _stack_rows(*blocks: np.ndarray) -> np.ndarray:
    return np.concatenate(blocks)
