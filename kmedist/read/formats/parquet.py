"""Parquet files, in parts that follow their row groups."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from kmedist.read import limits
from kmedist.read.files import BinaryFile, File, OpenFile, open_content
from kmedist.read.formats.arrow_types import DURATION, arrow_batch, is_list_type
from kmedist.read.names import Names, column_names, tidy
from kmedist.read.raw_table import FormatOptions, Part, RawTable

_BATCH_BYTES = 2**22
_HEAD_BYTES = 2**18


def is_parquet_file(opened: OpenFile) -> bool:
    return opened.magic.startswith(b"PAR1")


def _reader(content: BinaryFile) -> parquet.ParquetFile:
    # Spark's INT96 times hold any year, and would wrap round if they were read as nanoseconds.
    return parquet.ParquetFile(
        content,
        buffer_size=2**20,
        coerce_int96_timestamp_unit="us",
        page_checksum_verification=True,
    )


@dataclass
class ParquetPart(Part):
    """Rows ``start:stop`` of some row groups, which have ``rows_before`` them in the file.

    ``index`` holds the values of a pandas RangeIndex, which is the column after the stored ones.
    """

    file: File
    groups: list[int]
    rows_before: int
    start: int
    stop: int
    row_bytes: int
    index: range | None

    def __post_init__(self) -> None:
        self.name = self.file.name
        self.first_row = self.rows_before + self.start
        self.n_bytes = (self.stop - self.start) * self.row_bytes

    def head(self) -> Part:
        n_rows = max(50, _HEAD_BYTES // self.row_bytes)
        return replace(self, stop=min(self.stop, self.start + n_rows))

    def read_batch(self, columns: Sequence[int], numbers: Collection[int] = ()) -> pa.RecordBatch:
        with open_content(self.file, "Parquet") as content:
            reader = _reader(content)
            names = reader.schema_arrow.names
            stored = [names[j] for j in columns if j < len(names)]
            table = self._read_rows(reader, stored) if stored else pa.table({})
            return arrow_batch(
                table[names[j]] if j < len(names) else self._index_values() for j in columns
            )

    def _read_rows(self, reader: parquet.ParquetFile, names: list[str]) -> pa.Table:
        batch_size = min(self.stop, max(64, _BATCH_BYTES // self.row_bytes))
        batches = []
        position = 0
        for batch in reader.iter_batches(batch_size, self.groups, names, use_threads=False):
            if position + len(batch) > self.start:
                batches.append(batch[max(0, self.start - position) : self.stop - position])
            position += len(batch)
            if position >= self.stop:
                break
        return pa.Table.from_batches(batches)

    def _index_values(self) -> np.ndarray:
        assert self.index is not None
        own = self.index[self.first_row : self.rows_before + self.stop]
        return np.arange(own.start, own.stop, own.step)


def open_parquet(opened: OpenFile, options: FormatOptions) -> list[RawTable]:
    """Open a Parquet file from its metadata. An index that pandas stored is a column too."""
    file = opened.file
    with open_content(file, "Parquet") as content:
        reader = _reader(content)
        schema = reader.schema_arrow
        limits.check_columns(file.name, len(schema))
        groups = [reader.metadata.row_group(i) for i in range(reader.num_row_groups)]
        sizes = [group.num_rows for group in groups]
        n_rows = sum(sizes)
        index_names, index = _pandas_index(schema, n_rows)
        names = column_names([*schema.names, *(index_names if index else ())])
        types = dict(zip(names, schema.types, strict=False))
        nested = tuple(name for name, kind in types.items() if is_list_type(kind))
        # A list has a value for each item, and any other column one for each row.
        n_values = sum(
            group.column(j).num_values if nested else group.num_rows
            for group in groups
            for j in range(group.num_columns)
        )
    n_bytes = sum(group.total_byte_size for group in groups)
    limits.check_swelling(file.name, max(n_bytes, n_values, n_rows), file.size)
    row_bytes = 8 * max(1, n_values // max(1, n_rows))
    ignored = {name: DURATION for name, kind in types.items() if pa.types.is_duration(kind)}
    ignored |= dict.fromkeys(index_names, "an index")
    table = RawTable(
        file.name,
        names,
        _parts(file, sizes, row_bytes, index),
        ignored=ignored,
        nested=nested,
        may_be_empty=bool(Names(names).find_all(options.hints)),
    )
    return [table]


def _pandas_index(schema: pa.Schema, n_rows: int) -> tuple[list[str], range | None]:
    """Return the names of the index's levels, and its values if it is a named RangeIndex.

    pandas keeps such an index only in the metadata, which is stale if rows were taken out since.
    """
    levels = (schema.pandas_metadata or {}).get("index_columns", [])
    for level in levels:
        if isinstance(level, dict) and level.get("name") not in (None, *schema.names):
            values = range(level["start"], level["stop"], level["step"])
            if len(values) == n_rows > 0:
                return [tidy(level["name"])], values
    return [tidy(level) for level in levels if isinstance(level, str)], None


def _parts(file: File, group_sizes: list[int], row_bytes: int, index: range | None) -> list[Part]:
    """Join small row groups, and split very large ones."""
    parts: list[Part] = []
    groups: list[int] = []
    rows_before = 0
    n_rows = 0
    for group, size in enumerate(group_sizes):
        groups.append(group)
        n_rows += size
        if 2 * n_rows * row_bytes >= limits.PART_BYTES or group == len(group_sizes) - 1:
            # A part of a row group decodes all that is before it, so the pieces are made large.
            for start, stop in limits.row_ranges(n_rows, max(1, row_bytes // 3)):
                parts.append(ParquetPart(file, groups, rows_before, start, stop, row_bytes, index))
            groups = []
            rows_before += n_rows
            n_rows = 0
    return parts
