"""Frames in memory: those of pandas and Dask, and any that has Arrow's stream interface."""

import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeGuard, runtime_checkable

import numpy as np
import pandas as pd
import pyarrow as pa
from dask.base import is_dask_collection

from kmedist.errors import DataError
from kmedist.read import limits
from kmedist.read.formats.anndata import is_anndata
from kmedist.read.formats.arrow_types import DURATION, arrow_batch, arrow_column, is_list_type
from kmedist.read.names import column_names
from kmedist.read.raw_table import LazyPart, Part, RawTable
from kmedist.typing import PathLike

if TYPE_CHECKING:
    import dask.dataframe as dd

Frame: TypeAlias = "pd.DataFrame | dd.DataFrame"
# What the readers take: a file, folder, glob or URL; several of those; or a frame.
TableSource: TypeAlias = "PathLike | Sequence[PathLike] | Frame"

_NAME = "the frame"
_HEAD_ROWS = 2000
# A partition's size is not known, so each counts as large, and gets a task of its own.
_PARTITION_BYTES = 2**27
# What pandas infers of the Python objects that Arrow may refuse, so that they become text.
_MIXED_KINDS = ("mixed", "mixed-integer", "integer")


@runtime_checkable
class _ArrowStream(Protocol):
    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


@runtime_checkable
class _HasSchema(Protocol):
    schema: Any


@runtime_checkable
class _HasColumns(Protocol):
    columns: Any


def is_frame(source: object) -> TypeGuard[Frame]:
    """Say whether ``as_frame`` takes a source."""
    if isinstance(source, pd.DataFrame) or _is_dask_frame(source):
        return True
    # A single column has the stream interface too.
    return (
        isinstance(source, _ArrowStream)
        and isinstance(source, _HasSchema | _HasColumns)
        and not isinstance(source, pd.Series)
    )


def is_lazy(source: Any) -> bool:
    """Say whether a frame or an AnnData holds Dask collections, whose size may be any."""
    if not is_anndata(source):
        return _is_dask_frame(source)
    raw = None if source.raw is None else source.raw.X
    matrices = [*source.layers.values(), *source.obsm.values(), raw]
    return any(map(is_dask_collection, matrices)) or (
        not source.isbacked and is_dask_collection(source.X)
    )


def _is_dask_frame(source: object) -> bool:
    # Importing Dask's frames is slow, and there can be none until somebody has.
    module = sys.modules.get("dask.dataframe")
    return module is not None and isinstance(source, module.DataFrame)


def as_frame(source: Any) -> Frame:
    """Return a pandas or Dask frame. Any other is copied through its Arrow stream, only once."""
    if isinstance(source, pd.DataFrame) or _is_dask_frame(source):
        return source
    try:
        table = pa.RecordBatchReader.from_stream(source).read_all()
    except pa.ArrowInvalid as error:
        raise DataError(
            f"Arrow cannot take the frame: {error}. Cast or drop that column."
        ) from None
    if not len(table):
        raise DataError("The frame has no rows. If it is a stream, it can be read only once.")
    frame = pd.DataFrame(dict(enumerate(map(_as_pandas, table.columns))), copy=False)
    return frame.set_axis(table.column_names, axis=1)


def _as_pandas(column: pa.ChunkedArray) -> Any:
    """Convert a column without loss: integers with gaps, for one, do not become floats."""
    kind = column.type
    is_whole = pa.types.is_integer(kind) or pa.types.is_boolean(kind)
    if pa.types.is_floating(kind) or (is_whole and not column.null_count):
        return column.to_numpy()
    # Polars has views of strings and bytes, which few of the functions of Arrow and pandas take.
    if kind in (pa.string_view(), pa.binary_view()) or pa.types.is_dictionary(kind):
        pieces = [arrow_column(chunk) for chunk in column.chunks]
        column = pa.chunked_array(
            [piece.dictionary_decode() if _is_encoded(piece) else piece for piece in pieces]
        )
    return pd.arrays.ArrowExtensionArray(column)


def _is_encoded(array: pa.Array) -> bool:
    return pa.types.is_dictionary(array.type)


@dataclass
class FramePart(Part):
    """Rows of a pandas frame. The named levels of its index follow its columns."""

    frame: pd.DataFrame
    n_bytes: int
    first_row: int = 0
    name: str = _NAME

    def head(self) -> Part:
        return replace(self, frame=self.frame.iloc[:_HEAD_ROWS])

    def read_batch(self, columns: Sequence[int], numbers: Collection[int] = ()) -> pa.RecordBatch:
        frame = self.frame
        levels = _index_levels(frame)
        width = frame.shape[1]
        return arrow_batch(
            frame.iloc[:, j] if j < width else frame.index.get_level_values(levels[j - width])
            for j in columns
        )


def open_frame(frame: Frame) -> RawTable:
    """Open a pandas or Dask frame. A named index is a column too, but no measurement."""
    if isinstance(frame, pd.DataFrame):
        known = frame
        parts = _pandas_parts(frame)
    else:
        # Dask knows the columns' types without computing anything.
        known = sys.modules["dask.dataframe"].utils.make_meta(frame)
        parts = _dask_parts(frame)
    index_names = [known.index.names[i] for i in _index_levels(known)]
    names = column_names([*known.columns, *index_names])
    table = RawTable(_NAME, names, parts)
    untyped = []
    nested = []
    for j, dtype in enumerate(known.dtypes):
        kind = dtype.kind
        if kind == "O":
            column = known.iloc[:, j]
            kind = pd.api.types.infer_dtype(column)
            if _may_hold_vectors(column):
                nested.append(names[j])
        if kind in ("m", "timedelta", "timedelta64"):
            table.ignored[names[j]] = DURATION
        elif kind in _MIXED_KINDS:
            untyped.append(names[j])
    table.ignored |= dict.fromkeys(names[known.shape[1] :], "an index")
    return replace(table, untyped=frozenset(untyped), nested=tuple(nested))


def _pandas_parts(frame: pd.DataFrame) -> list[Part]:
    row_bytes = 8 * max(1, frame.shape[1])
    return [
        FramePart(frame.iloc[start:stop], (stop - start) * row_bytes, start)
        for start, stop in limits.row_ranges(len(frame), row_bytes)
    ]


def _dask_parts(frame: "dd.DataFrame") -> list[Part]:
    parts: list[Part] = []
    for i, partition in enumerate(frame.to_delayed()):
        name = f"partition {i} of the frame"
        to_part = partial(FramePart, n_bytes=_PARTITION_BYTES, name=name)
        parts.append(LazyPart(name, _PARTITION_BYTES, partition, to_part))
    return parts


def _may_hold_vectors(column: pd.Series) -> bool:
    if isinstance(column.dtype, pd.ArrowDtype):
        return is_list_type(column.dtype.pyarrow_dtype)
    cells = np.asarray(column.array[:_HEAD_ROWS])
    return all(map(pd.api.types.is_list_like, cells[pd.notna(cells)][:1]))


def _index_levels(frame: pd.DataFrame) -> list[int]:
    """Find the levels of the index that have a name, and one that no column has."""
    return [
        i
        for i, name in enumerate(frame.index.names)
        if name is not None and name not in frame.columns
    ]
