"""Taking in users' arrays and frames as NumPy or Dask arrays of numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
from scipy import sparse

from kmedist.compute.execution import run_each
from kmedist.compute.graphs import in_row_blocks
from kmedist.compute.planning import chunk_rows
from kmedist.data.checks import check_columns
from kmedist.errors import DataError, DataTypeError
from kmedist.hashing import fingerprint
from kmedist.typing import Array

# A Dask array with no more blocks than this keeps them, however small they are.
_FEW_BLOCKS = 64


def as_numbers(values: Any, name: str) -> Any:
    """A NumPy or Dask array of float32 or float64, copied only if it has to be."""
    if sparse.issparse(values):
        raise DataError(f"{name} is a sparse matrix. Make it dense with .toarray().")
    if hasattr(values, "to_dask_array"):
        values = values.to_dask_array(lengths=True)
    if isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(np.float64), np.nan)
    problem = f"{name} must be an array of real numbers, with a row for each point"
    try:
        if not isinstance(values, da.Array):
            values = np.asarray(values)
        elif np.isnan(values.shape).any():
            values = values.compute_chunk_sizes()
        return _as_floats(values)
    except TypeError as error:
        raise DataTypeError(f"{problem}: {error}") from error
    except ValueError as error:
        raise DataError(f"{problem}: {error}") from error


def _as_floats(values: Array) -> Array:
    """NumPy would cast complex numbers and times without complaint, so those are refused here."""
    if values.dtype.kind == "c":
        raise ValueError(f"its type is {values.dtype}. Complex data not supported")
    if values.dtype.kind in "Mm":
        raise ValueError(f"its type is {values.dtype}")
    return values if values.dtype in (np.float32, np.float64) else values.astype(np.float64)


def as_matrix(
    values: Any, name: str, columns: Sequence[str] | None = None
) -> tuple[Any, tuple[str, ...] | None]:
    """An (n, d) array, and the names of its columns: those given, or else a frame's.

    Names that a frame has pick its columns. Any other names rename them.
    """
    in_frame = frame_columns(values)
    if columns is None:
        columns = in_frame
    elif in_frame and set(columns) <= set(in_frame):
        values = values[list(columns)]
    values = as_numbers(values, name)
    if values.shape[1:] == (0,):
        raise DataError(
            f"{name} has 0 feature(s) (shape={values.shape}) while a minimum of 1 is required."
        )
    if values.ndim != 2:
        raise DataError(
            f"{name} must have shape (rows, columns), not {values.shape}. "
            "Reshape your data: for one column, use .reshape(-1, 1)."
        )
    return values, check_columns(columns, values.shape[1])


def frame_columns(values: object) -> tuple[str, ...] | None:
    """The names of a frame's columns; None for an array, or unless all the names are text."""
    names = tuple(getattr(values, "columns", ()))
    if names and all(isinstance(name, str) for name in names):
        return names
    return None


def row_chunks(array: Array) -> tuple[int, ...] | int:
    """Rows per block. A Dask array keeps its blocks, unless they are too small to repay a task."""
    row_bytes = array.dtype.itemsize * math.prod(array.shape[1:])
    wanted = chunk_rows(len(array), row_bytes)
    if not isinstance(array, da.Array):
        return wanted
    if array.numblocks[0] <= _FEW_BLOCKS or 16 * max(array.chunks[0]) >= wanted:
        return array.chunks[0]
    return wanted


def content_fingerprint(array: Array) -> str:
    """A fingerprint of the values. A Dask array's name can stay the same when a file changes."""
    if not isinstance(array, da.Array):
        return fingerprint(array)
    blocks = in_row_blocks(array, row_chunks(array))
    return fingerprint(run_each(fingerprint, blocks, "Fingerprinting"))
