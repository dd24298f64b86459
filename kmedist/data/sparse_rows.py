"""Sparse matrices as the dense rows that formulas take, made one block at a time."""

from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
from scipy import sparse

from kmedist.compute.execution import compute
from kmedist.compute.graphs import Graph, Key, add_task, array_of, graph_of, row_key, unique_name
from kmedist.compute.persist import persist_keys
from kmedist.compute.planning import CHUNK_BYTES, chunk_rows
from kmedist.typing import Array

# A matrix that is no larger than this when it is dense is simply made dense.
MAX_DENSE_BYTES = 2 * CHUNK_BYTES
_MIN_COMPRESSED_COLUMNS = 1000
_MAX_COMPRESSED_DENSITY = 0.25


def is_sparse_matrix(values: Any) -> bool:
    """Say whether something is a SciPy sparse array or matrix with two axes."""
    return sparse.issparse(values) and values.ndim == 2


def is_mostly_zeros(matrix: da.Array) -> bool:
    """Say whether a matrix is wide, and so sparse in its first rows that compressing it pays."""
    if matrix.shape[1] < _MIN_COMPRESSED_COLUMNS:
        return False
    return bool(np.mean(compute(matrix.blocks[0] != 0)) < _MAX_COMPRESSED_DENSITY)


def dense_rows(matrices: Sequence[Any], order: np.ndarray | None = None) -> Array:
    """Stack 2-D sparse matrices, and give their rows in some ``order`` as an array.

    Unless it is small, that is a Dask array, whose blocks are dense only while a task uses them.
    """
    matrix = sparse.vstack([sparse.csr_array(each) for each in matrices], format="csr")
    n_rows, width = matrix.shape
    if order is None:
        order = np.arange(n_rows)
    row_bytes = width * max(matrix.dtype.itemsize, 4)
    if n_rows * row_bytes <= MAX_DENSE_BYTES:
        return matrix[order].toarray()
    step = chunk_rows(n_rows, row_bytes)
    blocks = [matrix[order[start : start + step]] for start in range(0, n_rows, step)]
    graph = Graph()
    name = unique_name("dense")
    for i, block in enumerate(blocks):
        add_task(graph, (name, i, 0), _expanded, block=block)
    return array_of(graph, name, ([block.shape[0] for block in blocks], [width]), matrix.dtype)


def persist_sparse(array: da.Array, stage: str) -> da.Array:
    """Compute a matrix that is mostly zeros, and keep its blocks as sparse ones on the workers."""
    graph = graph_of(array)
    name = unique_name("sparse")
    keys: list[Key] = [
        add_task(graph, (name, i), sparse.csr_array, row_key(array, i))
        for i in range(array.numblocks[0])
    ]
    held = dict(persist_keys(graph, keys, stage))
    name = unique_name("dense")
    for i, key in enumerate(keys):
        add_task(held, (name, i, 0), _expanded, key)
    return array_of(held, name, array.chunks, array.dtype)


def _expanded(block: sparse.csr_array) -> np.ndarray:
    return block.toarray()
