"""Parquet files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
from pyarrow import parquet

from kmedist.read import limits
from kmedist.read.cells import ColumnCells, is_list_type
from kmedist.read.files import File, file_errors
from kmedist.read.formats.base import FileFormat, Probe
from kmedist.read.names import column_names, tidy
from kmedist.read.options import ReadOptions
from kmedist.read.sheets import Part, Sheet, row_ranges
from kmedist.read.streams import check_swelling, seekable

_BATCH_VALUES = 2**19


@dataclass
class ParquetPart(Part):
    """Rows ``start:stop`` of some row groups, which have ``rows_before`` them in the file."""

    file: File
    groups: list[int]
    rows_before: int
    start: int
    stop: int
    row_bytes: int

    def __post_init__(self) -> None:
        self.name = self.file.name
        self.first_row = self.rows_before + self.start
        self.n_bytes = (self.stop - self.start) * self.row_bytes

    def head(self) -> Part:
        return replace(self, stop=min(self.stop, self.start + max(50, 2**18 // self.row_bytes)))

    def read(self, numbers: Sequence[int], others: Sequence[int]) -> dict[int, ColumnCells]:
        with seekable(self.file) as content, file_errors(self.name, "Parquet"):
            reader = parquet.ParquetFile(content, buffer_size=2**20)
            # The schema is converted anew each time that it is asked for.
            all_names = reader.schema_arrow.names
            names = {j: all_names[j] for j in (*numbers, *others)}
            batch_size = min(self.stop, max(64, 8 * _BATCH_VALUES // self.row_bytes))
            batches = []
            position = 0
            for batch in reader.iter_batches(
                batch_size, self.groups, list(names.values()), use_threads=False
            ):
                if position + len(batch) > self.start:
                    batches.append(batch[max(0, self.start - position) : self.stop - position])
                position += len(batch)
                if position >= self.stop:
                    break
            table = pa.Table.from_batches(batches)
            return {j: table[name] for j, name in names.items()}


def _open(probe: Probe, options: ReadOptions) -> list[Sheet]:
    file = probe.file
    with seekable(file) as content, file_errors(file.name, "Parquet"):
        reader = parquet.ParquetFile(content)
        schema = reader.schema_arrow
        groups = [reader.metadata.row_group(i) for i in range(reader.num_row_groups)]
        indices = (schema.pandas_metadata or {}).get("index_columns", [])
        passive = {tidy(name): "an index" for name in indices if isinstance(name, str)}
        names = column_names(schema.names)
        nested = {j: names[j] for j, field in enumerate(schema) if is_list_type(field.type)}
        limits.check_columns(file.name, len(names))
        # A list has a value for each item, and any other column one for each row.
        n_values = sum(
            group.column(j).num_values if nested else group.num_rows
            for group in groups
            for j in range(group.num_columns)
        )
    sizes = [group.num_rows for group in groups]
    n_bytes = sum(group.total_byte_size for group in groups)
    check_swelling(file.name, max(n_bytes, n_values, sum(sizes)), file.size)
    parts = _parts(file, sizes, row_bytes=8 * max(1, n_values // max(1, sum(sizes))))
    return [Sheet(file.name, names, parts, passive=passive, nested=tuple(nested.values()))]


def _parts(file: File, group_sizes: list[int], row_bytes: int) -> list[Part]:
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
            for start, stop in row_ranges(n_rows, max(1, row_bytes // 3)):
                parts.append(ParquetPart(file, groups, rows_before, start, stop, row_bytes))
            groups = []
            rows_before += n_rows
            n_rows = 0
    return parts


FORMAT = FileFormat(
    name="parquet",
    extensions=("parquet", "pq", "parq"),
    recognises=lambda probe: probe.magic.startswith(b"PAR1"),
    open=_open,
)
