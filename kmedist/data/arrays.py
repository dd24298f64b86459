"""Taking in users' NumPy and Dask arrays."""

from typing import Any

import dask.array as da
import numpy as np
from scipy import sparse

from kmedist.cluster.execution import run_each
from kmedist.cluster.graphs import in_row_blocks
from kmedist.cluster.planning import chunk_rows
from kmedist.data.checks import check_columns
from kmedist.errors import DataError, DataTypeError
from kmedist.hashing import fingerprint


def as_numbers(values: Any, name: str) -> Any:
    """A NumPy or Dask array of float32 or float64, copied only if it has to be."""
    if sparse.issparse(values):
        raise DataError(f"{name} is a sparse matrix. Make it dense with .toarray().")
    if hasattr(values, "to_dask_array"):
        values = values.to_dask_array(lengths=True)
    if isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(np.float64), np.nan)
    try:
        if not isinstance(values, da.Array):
            values = np.asarray(values)
        elif np.isnan(values.shape).any():
            values = values.compute_chunk_sizes()
        if values.dtype.kind in "cMm":
            raise ValueError(
                f"its type is {values.dtype}"
                + ". Complex data not supported" * (values.dtype.kind == "c")
            )
        return values if values.dtype in (np.float32, np.float64) else values.astype(np.float64)
    except (TypeError, ValueError) as error:
        kind = DataTypeError if isinstance(error, TypeError) else DataError
        raise kind(
            f"{name} must be an array of real numbers, with a row for each point: {error}"
        ) from error


def row_chunks(array: Any) -> tuple[int, ...] | int:
    """Rows per block. A Dask array keeps its own blocks, unless they are too small to repay a task."""
    wanted = chunk_rows(len(array), array.dtype.itemsize * int(np.prod(array.shape[1:])))
    if isinstance(array, da.Array) and (
        array.numblocks[0] <= 64 or 16 * max(array.chunks[0]) >= wanted
    ):
        return array.chunks[0]
    return wanted


def content_fingerprint(array: Any) -> str:
    """Of the values. A Dask array's name would not do: it can stay the same when a file changes."""
    if isinstance(array, da.Array):
        return fingerprint(
            run_each(fingerprint, in_row_blocks(array, row_chunks(array)), "Fingerprinting")
        )
    return fingerprint(array)


def frame_columns(values: Any) -> tuple[str, ...] | None:
    names = tuple(getattr(values, "columns", ()))
    return names if names and all(isinstance(name, str) for name in names) else None


def as_matrix(values: Any, name: str, columns: Any = None) -> tuple[Any, tuple[str, ...] | None]:
    """An (n, d) array, and the names of its columns: those given, or else a frame's own."""
    own = frame_columns(values)
    if own and columns is not None and set(columns) <= set(own):
        values = values[list(columns)]
    columns, values = own if columns is None else columns, as_numbers(values, name)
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


as_table = as_matrix  # SHIM
