"""Frames as sheets: those of pandas and Dask, and any that has Arrow's stream interface."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

import pandas as pd
import pyarrow as pa
from dask.delayed import Delayed

from kmedist.errors import DataError
from kmedist.read.cells import ColumnCells, is_list_type, series_as_cells
from kmedist.read.names import column_names, tidy
from kmedist.read.sheets import Part, Sheet, row_ranges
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


def is_frame(source: object) -> TypeGuard[Frame]:
    """Whether ``as_frame`` takes it. This does not import Dask's frames, which is slow."""
    return _is_native(source) or _is_arrow_table(source)


def _is_native(source: object) -> bool:
    is_lazy = hasattr(source, "to_delayed") and hasattr(source, "columns")
    return is_lazy or isinstance(source, pd.DataFrame)


def _is_arrow_table(source: object) -> bool:
    """A single column has the stream interface too."""
    has_columns = hasattr(source, "schema") or hasattr(source, "columns")
    return (
        hasattr(source, "__arrow_c_stream__") and has_columns and not isinstance(source, pd.Series)
    )


def as_frame(source: Any) -> Frame:
    """A pandas or Dask frame. Any other is taken through its Arrow stream, which that uses up."""
    if _is_native(source):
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
    kind = column.type
    is_whole = pa.types.is_integer(kind) or pa.types.is_boolean(kind)
    if pa.types.is_floating(kind) or (is_whole and not column.null_count):
        return column.to_numpy()
    # Polars has views of strings, which few of Arrow's functions take.
    if pa.types.is_dictionary(kind) and pa.types.is_string_view(kind.value_type):
        column = column.cast(pa.dictionary(pa.int32(), pa.large_string()))
    if pa.types.is_string_view(kind) or pa.types.is_dictionary(kind):
        column = column.cast(getattr(column.type, "value_type", pa.large_string()))
    return pd.arrays.ArrowExtensionArray(column)


def _may_hold_vectors(column: pd.Series) -> bool:
    if isinstance(column.dtype, pd.ArrowDtype):
        return is_list_type(column.dtype.pyarrow_dtype)
    first = column.iloc[:_HEAD_ROWS].dropna().iloc[:1]
    return all(map(pd.api.types.is_list_like, first))


def _index_levels(frame: pd.DataFrame) -> list[int]:
    """The levels of the index that have a name, and one that no column has."""
    return [
        i
        for i, name in enumerate(frame.index.names)
        if name is not None and name not in frame.columns
    ]


@dataclass
class FramePart(Part):
    """Rows of a pandas frame. Its named index levels follow its columns."""

    frame: pd.DataFrame
    n_bytes: int
    first_row: int = 0
    name: str = _NAME

    def head(self) -> Part:
        return replace(self, frame=self.frame.iloc[:_HEAD_ROWS])

    def read(self, numbers: Sequence[int], others: Sequence[int]) -> dict[int, ColumnCells]:
        levels = _index_levels(self.frame)
        width = self.frame.shape[1]
        columns = {}
        for j in (*numbers, *others):
            if j < width:
                columns[j] = series_as_cells(self.frame.iloc[:, j])
            else:
                columns[j] = series_as_cells(self.frame.index.get_level_values(levels[j - width]))
        return columns


@dataclass
class PartitionPart(Part):
    """A partition of a Dask frame. Once computed, it is read as a ``FramePart``."""

    partition: Delayed
    name: str
    n_bytes: int = _PARTITION_BYTES

    def head(self) -> Part:
        return FramePart(self.partition.head(_HEAD_ROWS).compute(), self.n_bytes, name=self.name)


def open_frame(frame: Frame) -> Sheet:
    """A frame as a sheet. A named index is a column too, but no feature."""
    parts: list[Part]
    if isinstance(frame, pd.DataFrame):
        meta = frame
        row_bytes = 8 * max(1, frame.shape[1])
        parts = [
            FramePart(frame.iloc[start:stop], (stop - start) * row_bytes, start)
            for start, stop in row_ranges(len(frame), row_bytes)
        ]
    else:
        meta = frame._meta
        parts = [
            PartitionPart(partition, f"partition {i} of the frame")
            for i, partition in enumerate(frame.to_delayed())
        ]
    indices = [tidy(meta.index.names[i]) for i in _index_levels(meta)]
    columns = column_names([*meta.columns, *indices])
    nested = tuple(
        columns[j]
        for j, dtype in enumerate(meta.dtypes)
        if dtype.kind == "O" and _may_hold_vectors(meta.iloc[:, j])
    )
    return Sheet(_NAME, columns, parts, passive=dict.fromkeys(indices, "an index"), nested=nested)
