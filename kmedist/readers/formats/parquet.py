"""Parquet files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from kmedist.readers import limits
from kmedist.readers.files import File, file_errors
from kmedist.readers.names import column_names, tidy
from kmedist.readers.sheets import Part, Sheet, row_ranges
from kmedist.readers.streams import seekable

_BATCH_VALUES = 2**19


@dataclass
class ParquetPart(Part):
    """Rows ``start:stop`` of some row groups, which begin at row ``top`` of the file."""

    file: File
    groups: list[int]
    top: int
    start: int
    stop: int
    row_bytes: int

    def __post_init__(self) -> None:
        self.name, self.first_row = self.file.name, self.top + self.start
        self.n_bytes = (self.stop - self.start) * self.row_bytes

    def head(self) -> Part:
        return replace(self, stop=min(self.stop, self.start + max(50, 2**18 // self.row_bytes)))

    def read(self, numbers: Sequence[int], others: Sequence[int]) -> dict[int, Any]:
        with seekable(self.file) as content, file_errors(self.name, "Parquet"):
            table = parquet.ParquetFile(content, buffer_size=2**20)
            names = {j: table.schema_arrow.field(j).name for j in (*numbers, *others)}
            size, batches, top = min(self.stop, max(1024, _BATCH_VALUES // len(names))), [], 0
            for batch in table.iter_batches(
                size, self.groups, list(names.values()), use_threads=False
            ):
                if top + len(batch) > self.start:
                    batches.append(batch[max(0, self.start - top) : self.stop - top])
                if (top := top + len(batch)) >= self.stop:
                    break
            found = pa.Table.from_batches(batches)
            return {j: found[name] for j, name in names.items()}


def open_parquet(file: File) -> Sheet:
    with seekable(file) as content, file_errors(file.name, "Parquet"):
        table = parquet.ParquetFile(content)
        schema, sizes = (
            table.schema_arrow,
            [table.metadata.row_group(i).num_rows for i in range(table.num_row_groups)],
        )
        indices = [
            name
            for name in (schema.pandas_metadata or {}).get("index_columns", [])
            if isinstance(name, str)
        ]
    row_bytes, parts, groups, top, rows = 8 * max(1, len(schema)), list[Part](), list[int](), 0, 0
    for group, size in enumerate(sizes):
        groups, rows = [*groups, group], rows + size
        if 2 * rows * row_bytes >= limits.PART_BYTES or group == len(sizes) - 1:
            # A part of a row group decodes all that is before it, so only very large ones are split.
            ranges = row_ranges(rows, max(1, row_bytes // 3))
            parts += [
                ParquetPart(file, groups, top, start, stop, row_bytes) for start, stop in ranges
            ]
            groups, top, rows = [], top + rows, 0
    return Sheet(
        file.name,
        column_names(schema.names),
        parts,
        passive={tidy(name): "an index" for name in indices},
    )
