"""Parsing a part of a text table: through Arrow where it is regular, and else record by record."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from kmedist.errors import DataError
from kmedist.read.cells import ColumnCells
from kmedist.read.formats.delimited.cuts import HEAD_BYTES
from kmedist.read.formats.delimited.dialect import Dialect
from kmedist.read.formats.delimited.encodings import decoded
from kmedist.read.formats.delimited.records import WHITESPACE, BrokenRecordError, Record, records
from kmedist.read.numbers import MISSING
from kmedist.read.options import ReadOptions
from kmedist.read.sheets import Part, Sheet

_NULL_VALUES = sorted(MISSING)


class CutInQuotesError(Exception):
    """A part may begin or end inside a quoted field, so the file must be cut by reading it."""


@dataclass
class TextPart(Part):
    """Whole records of delimited text. A subclass says where they are."""

    name: str
    dialect: Dialect
    encoding: str | None
    # Whether it was cut without knowing where quotes open and close.
    is_blind: bool

    is_typed = False

    def content(self) -> bytes:
        raise NotImplementedError

    def lines_before(self) -> int:
        raise NotImplementedError

    @property
    def decimal(self) -> str | None:
        return self.dialect.decimal

    def read(self, numbers: Sequence[int], others: Sequence[int]) -> dict[int, ColumnCells]:
        content = self.content()
        if self.is_blind and b'"' in content and content.count(b'"') % 2:
            raise CutInQuotesError
        if not content.isascii():
            content = decoded(content, self.encoding, self.name).encode()
        columns = _read_regular(content, self.dialect, numbers, others)
        if columns is not None:
            return columns
        rows = [row.cells for row in self._records(content.decode())]
        return {j: pa.array([row[j] for row in rows], pa.string()) for j in (*numbers, *others)}

    def place(self, row: int) -> str:
        text = decoded(self.content(), self.encoding, self.name)
        record = next(islice(self._records(text), row, None), None)
        if record is None:
            return self.name
        return f"{self.name}, line {self.lines_before() + record.start + 1}"

    def _records(self, text: str) -> Iterator[Record]:
        """The rows of data, padded to the full width. Comments and repeated headers are skipped."""
        columns = self.dialect.columns
        width = len(columns)
        try:
            for row in records(text, self.dialect.delimiter, strict=True):
                if row.is_comment(width) or row.cells == self.dialect.header:
                    continue
                lacking = columns[len(row.cells) :]
                if row.reach > width or any(not name.startswith("Unnamed") for name in lacking):
                    raise BrokenRecordError(
                        row.start, f"there are {len(row.cells)} fields, but other rows have {width}"
                    )
                yield row._replace(cells=row.cells + [""] * len(lacking))
        except BrokenRecordError as error:
            if self.is_blind and '"' in text:
                raise CutInQuotesError from None
            raise DataError(
                f"{self.name}, line {self.lines_before() + error.line + 1}: {error.problem}. "
                "Mend or delete the line, or check --delimiter."
            ) from None


def text_sheet(
    name: str, dialect: Dialect, parts: list[Part], doubts: list[str], options: ReadOptions
) -> Sheet:
    """The sheet that these parts of one text table make."""
    return Sheet(
        name,
        dialect.columns,
        parts,
        passive={"row_names": "row names"} if options.row_names else {},
        notes=dialect.notes,
        doubts=doubts,
        has_header=dialect.header is not None or options.names is not None,
    )


def share_decimal_mark(parts: Sequence[Part]) -> str | None:
    """The one decimal mark that the files show, or None.

    Files with semicolons that show none are given the decimal comma of their fellows.
    """
    fellows = [
        part.dialect
        for part in parts
        if isinstance(part, TextPart) and part.dialect.delimiter == ";"
    ]
    if {dialect.decimal for dialect in fellows} == {",", None}:
        for dialect in fellows:
            dialect.decimal = ","
    marks = {part.decimal for part in parts}
    return marks.pop() if len(marks) == 1 else None


def _read_regular(
    content: bytes, dialect: Dialect, numbers: Sequence[int], others: Sequence[int]
) -> dict[int, ColumnCells] | None:
    """Parse through Arrow; or give None if some line needs a closer look."""
    has_quotes = b'"' in content
    if b"#" in content and re.search(rb'(^|[\r\n])[ \t"]*#', content):
        return None
    if dialect.delimiter == WHITESPACE:
        content = _single_spaced(content)
    elif has_quotes and f'{dialect.delimiter} "'.encode() in content:
        return None
    as_text = dict.fromkeys(others, pa.string())
    table = _arrow_table(content, dialect, dict.fromkeys(numbers, pa.float64()) | as_text)
    if table is None and numbers:
        table = _arrow_table(content, dialect, dict.fromkeys(numbers, pa.string()) | as_text)
    if table is None:
        return None
    if has_quotes and (content.count(b'"') % 2 or len(table) < content.rstrip().count(b"\n") + 1):
        return None
    columns = dict(zip(map(int, table.column_names), table.columns, strict=True))
    return None if _may_have_other_lines(columns, dialect.header) else columns


def _arrow_table(
    content: bytes, dialect: Dialect, types: dict[int, pa.DataType]
) -> pa.Table | None:
    """The columns at some positions, named by those; or None if Arrow cannot parse them."""
    width = len(dialect.columns)
    line_bytes = max(len(content[:HEAD_BYTES].partition(b"\n")[0]), 8 * width)
    reading = csv.ReadOptions(
        column_names=list(map(str, range(width))),
        use_threads=False,
        block_size=max(2**20, 64 * line_bytes),
    )
    parsing = csv.ParseOptions(delimiter=dialect.delimiter, newlines_in_values=b'"' in content)
    converting = csv.ConvertOptions(
        check_utf8=False,
        column_types={str(j): arrow_type for j, arrow_type in types.items()},
        null_values=_NULL_VALUES,
        decimal_point=dialect.decimal or ".",
        include_columns=list(map(str, types)),
    )
    try:
        return csv.read_csv(pa.py_buffer(content), reading, parsing, converting)
    except pa.ArrowInvalid:
        return None


def _may_have_other_lines(columns: dict[int, pa.ChunkedArray], header: list[str] | None) -> bool:
    """Whether some row is blank, or repeats the header, in all the columns that were read."""
    if any(column.type == pa.float64() and not column.null_count for column in columns.values()):
        return False
    is_suspect = pa.scalar(True)
    for j, column in columns.items():
        if column.type == pa.string():
            blank_or_name = pa.array(["", *(header or [])[j : j + 1]])
            has_no_value = pc.is_in(pc.utf8_trim_whitespace(column), blank_or_name)
        else:
            has_no_value = pc.is_null(column)
        is_suspect = pc.and_(is_suspect, has_no_value)
    return bool(pc.any(is_suspect).as_py())


def _single_spaced(content: bytes) -> bytes:
    """Leave one space between fields, and none around them. Quoted text is left alone."""
    raw = np.frombuffer(content, np.uint8)
    is_blank = (raw == ord(" ")) | (raw == ord("\t"))
    is_line_end = (raw == ord("\n")) | (raw == ord("\r"))
    if b'"' in content:
        is_blank &= ~np.logical_xor.accumulate(raw == ord('"'))
    follows_a_gap = np.r_[True, (is_blank | is_line_end)[:-1]]
    kept = ~(is_blank & follows_a_gap)
    raw = np.where(is_blank, np.uint8(ord(" ")), raw)[kept]
    is_trailing = is_blank[kept] & np.r_[is_line_end[kept][1:], True]
    return raw[~is_trailing].tobytes()
