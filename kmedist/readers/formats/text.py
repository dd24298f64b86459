"""Delimited text: cutting a file into parts, and reading a part."""

import codecs
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from kmedist.errors import DataError
from kmedist.readers import limits
from kmedist.readers.files import File
from kmedist.readers.formats.dialect import Dialect, sniff
from kmedist.readers.formats.records import (
    WHITESPACE,
    BrokenRecordError,
    Record,
    decoded,
    records,
    single_spaced,
)
from kmedist.readers.numbers import MISSING, looks_numeric
from kmedist.readers.options import ReadOptions
from kmedist.readers.sheets import Part, Sheet
from kmedist.readers.streams import Stream, read_range

_HEAD_BYTES, _TAIL_BYTES, _FEWEST_LINES = 2**16, 2**13, 30
_LINE_END = re.compile(rb"\r\n|\r|\n")
_TOTALS = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|average|mean):?", re.IGNORECASE)
_MISSING = sorted(MISSING)


class CutInQuotesError(Exception):
    """A part may begin or end inside a quoted field, so the file has to be cut by reading it through."""


def open_text(file: File, options: ReadOptions, scan: bool) -> Sheet:
    with Stream(file) as stream:
        recode = _wide_encoding(stream.read(200), options.encoding)
    encoding = "utf-8" if recode else options.encoding
    with Stream(file, recode) as stream:
        head, is_whole = _head(stream)
        mark = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
        lines = (head[mark:] if is_whole else head[mark : _last_line_end(head)]).splitlines(
            keepends=True
        )
        dialect = sniff_text(decoded(b"".join(lines), encoding, file.name), file.name, options)
        start = mark + sum(map(len, lines[: dialect.first_line]))
        jumps = stream.can_jump and not scan and not is_whole
        cuts, tail = (
            _cuts_by_jumping(stream, start) if jumps else _cuts_by_reading(stream, head, start)
        )
    footer, doubts = footer_of(
        tail[max(0, len(tail) - (cuts[-1] - cuts[-2])) :], dialect, encoding, file.name
    )
    cuts[-1] -= footer
    parts: list[Part] = [
        FilePart(file.name, dialect, encoding, jumps and len(cuts) > 2, file, recode, low, high)
        for low, high in pairwise(cuts)
        if high > low
    ]
    return sheet_of(file.name, dialect, parts, doubts, options)


def sheet_of(
    name: str, dialect: Dialect, parts: list[Part], doubts: list[str], options: ReadOptions
) -> Sheet:
    passive = {"row_names": "row names"} if options.row_names else {}
    has_header = dialect.header is not None or options.names is not None
    return Sheet(
        name,
        dialect.columns,
        parts,
        "",
        passive,
        notes=dialect.notes,
        doubts=doubts,
        has_header=has_header,
    )


def sniff_text(text: str, name: str, options: ReadOptions) -> Dialect:
    if len(re.findall(r"[\0-\x08\x0e-\x19]", text[:4096])) > 2 + len(text[:4096]) // 50:
        raise DataError(
            f"{name} is not text, nor of any other known format. Export it as CSV or Parquet."
        )
    if any(
        max(map(line.count, ",;\t|")) >= limits.MOST_COLUMNS for line in text.splitlines()[:100]
    ):
        raise DataError(
            f"{name} has more than the limit of {limits.MOST_COLUMNS:,} columns. Is it transposed?"
        )
    return sniff(text, name, options)


def _wide_encoding(start: bytes, given: str | None) -> str | None:
    """The encoding, if it is one whose bytes cannot be cut into lines as they are."""
    if given is not None:
        return (
            None if given in ("utf-8", "ascii") or given.startswith(("cp125", "iso8859")) else given
        )
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = start[::2].count(0), start[1::2].count(0)
    return None if 4 * abs(even - odd) <= len(start) else "utf-16-be" if even > odd else "utf-16-le"


def _head(stream: Stream) -> tuple[bytes, bool]:
    """Enough lines to judge by, and whether that is the whole file."""
    head, wanted = b"", _HEAD_BYTES
    while len(head := head + stream.read(wanted - len(head))) == wanted:
        lines = head.splitlines()
        _check_line(stream.file, max(map(len, lines)))
        count = sum(bool(line.strip()) and not line.startswith(b"#") for line in lines)
        if (
            count > _FEWEST_LINES
            or (wanted >= 2**22 and count > 4)
            or wanted > 4 * limits.LONGEST_LINE
        ):
            return head, False
        wanted *= 2
    _check_line(stream.file, max(map(len, head.splitlines()), default=0))
    return head, True


def _check_line(file: File, length: int) -> None:
    if length > limits.LONGEST_LINE:
        raise DataError(
            f"{file.name} has a line longer than the limit of {limits.LONGEST_LINE // 2**20} MB. Is it a table?"
        )


def _last_line_end(content: bytes, stop: int | None = None) -> int:
    return (content.rfind(b"\n", 0, stop) + 1) or (
        content.rfind(b"\r", 0, (stop or len(content)) - 1) + 1
    )


def _record_end(content: bytes, stop: int) -> int:
    """The last end of a line before ``stop`` that is outside quotes; with a stray quote, simply the last."""
    end = last = _last_line_end(content, stop)
    quotes = content.count(b'"', 0, end)
    for _ in range(1000):
        if quotes % 2 == 0 or end < 2:
            break
        earlier = _last_line_end(content, end - 1)
        end, quotes = earlier, quotes - content.count(b'"', earlier, end)
    return end if quotes % 2 == 0 and end else last


def _cuts_by_jumping(stream: Stream, start: int) -> tuple[list[int], bytes]:
    cuts, size = [start], stream.file.size
    while size - cuts[-1] > limits.PART_BYTES + _TAIL_BYTES:
        stream.go_to(begun := cuts[-1] + limits.PART_BYTES)
        seen = b""
        while not (found := _LINE_END.search(seen, 0, max(0, len(seen) - 1))) and (
            more := stream.read(len(seen) + 4096)
        ):
            _check_line(stream.file, len(seen))
            seen += more
        if not found:
            break
        cuts.append(begun + found.end() + (seen[found.start() : found.end() + 1] == b"\r\n"))
    stream.go_to(max(0, size - _TAIL_BYTES))
    return [*cuts, size], stream.read(_TAIL_BYTES)


def _cuts_by_reading(stream: Stream, head: bytes, start: int) -> tuple[list[int], bytes]:
    cuts, pending = [start], head[start:]
    while True:
        more = stream.read(limits.PART_BYTES)
        pending += more
        while len(pending) > limits.PART_BYTES + _TAIL_BYTES:
            end = _record_end(pending, limits.PART_BYTES) or _record_end(pending, len(pending))
            if not end:
                _check_line(stream.file, len(pending))
                break
            cuts.append(cuts[-1] + end)
            pending = pending[end:]
        if not more:
            return [*cuts, cuts[-1] + len(pending)], pending[-_TAIL_BYTES:]


def footer_of(
    tail: bytes, dialect: Dialect, encoding: str | None, name: str
) -> tuple[int, list[str]]:
    """How many bytes at the end are totals or remarks, and a warning of each."""
    lines, width = tail.splitlines(keepends=True)[1:][-12:], len(dialect.columns)
    parsed = [
        next(records(line.decode(encoding or "utf-8", "replace"), dialect.delimiter), None)
        for line in lines
    ]
    rows = [(i, row) for i, row in enumerate(parsed) if row and not row.is_comment(width)]
    first, doubts = len(lines), []
    while rows and lines[rows[-1][0]].count(b'"') % 2 == 0:
        i, row = rows.pop()
        word = next(filter(None, row.cells))
        is_total = _TOTALS.fullmatch(word) and not any(word in other.cells for _, other in rows)
        is_remark = row.reach == 1 and len(row.cells) < width and not looks_numeric(word)
        if dialect.delimiter == WHITESPACE:
            is_remark = len(row.cells) != width and 2 * sum(map(looks_numeric, row.cells)) < len(
                row.cells
            )
        if not is_total and not is_remark:
            break
        first = i
        doubts.append(
            f"The line {' '.join(row.cells).strip()[:60]!r} at the end of {name} was skipped as a footer."
        )
    return sum(map(len, lines[first:])), doubts


@dataclass
class TextPart(Part):
    """Whole records. ``is_blind`` says that it was cut without knowing where quotes open and close."""

    name: str
    dialect: Dialect
    encoding: str | None
    is_blind: bool

    def content(self) -> bytes:
        raise NotImplementedError

    def lines_before(self) -> int:
        raise NotImplementedError

    @property
    def decimal(self) -> str | None:  # type: ignore[override]
        return self.dialect.decimal

    def read(self, numbers: Sequence[int], others: Sequence[int]) -> dict[int, Any]:
        content = self.content()
        if self.is_blind and b'"' in content and content.count(b'"') % 2:
            raise CutInQuotesError
        if not content.isascii():
            content = decoded(content, self.encoding, self.name).encode()
        if (fast := self._read_fast(content, numbers, others)) is not None:
            return fast
        rows = [row.cells for row in self._records(content.decode())]
        return {j: pa.array([row[j] for row in rows], pa.string()) for j in (*numbers, *others)}

    def _read_fast(
        self, content: bytes, numbers: Sequence[int], others: Sequence[int]
    ) -> dict[int, Any] | None:
        """Through Arrow; or None if some line needs a closer look."""
        delimiter, header, has_quotes = self.dialect.delimiter, self.dialect.header, b'"' in content
        if b"#" in content and re.search(rb'(^|[\r\n])[ \t"]*#', content):
            return None
        if delimiter == WHITESPACE:
            content = single_spaced(content)
        elif has_quotes and f'{delimiter} "'.encode() in content:
            return None
        longest = max(len(content[:_HEAD_BYTES].partition(b"\n")[0]), 8 * len(self.dialect.columns))
        names = list(map(str, range(len(self.dialect.columns))))
        reading = csv.ReadOptions(
            column_names=names, use_threads=False, block_size=max(2**20, 64 * longest)
        )
        parsing = csv.ParseOptions(delimiter=delimiter, newlines_in_values=has_quotes)
        for number_type in (pa.float64(), pa.string()) if numbers else (None,):
            types = {names[j]: number_type for j in numbers} | {
                names[j]: pa.string() for j in others
            }
            point = "," if self.decimal == "," else "."
            converting = csv.ConvertOptions(
                check_utf8=False,
                column_types=types,
                null_values=_MISSING,
                decimal_point=point,
                include_columns=list(types),
            )
            try:
                table = csv.read_csv(pa.py_buffer(content), reading, parsing, converting)
                break
            except pa.ArrowInvalid:
                continue
        else:
            return None
        if has_quotes and (
            content.count(b'"') % 2 or len(table) < content.rstrip().count(b"\n") + 1
        ):
            return None
        columns = {
            int(name): column
            for name, column in zip(table.column_names, table.columns, strict=True)
        }
        return None if _may_have_other_lines(columns, header) else columns

    def _records(self, text: str) -> Iterator[Record]:
        width, header = len(self.dialect.columns), self.dialect.header
        try:
            for row in records(text, self.dialect.delimiter, strict=True):
                if row.is_comment(width) or row.cells == header:
                    continue
                if row.reach > width or any(
                    not name.startswith("Unnamed")
                    for name in self.dialect.columns[len(row.cells) :]
                ):
                    raise BrokenRecordError(
                        row.first, f"there are {len(row.cells)} fields, but other rows have {width}"
                    )
                yield row._replace(cells=[*row.cells, *[""] * (width - len(row.cells))])
        except BrokenRecordError as error:
            if self.is_blind and '"' in text:
                raise CutInQuotesError from None
            raise DataError(
                f"{self.name}, line {self.lines_before() + error.line + 1}: {error.problem}. Mend or delete the line, "
                "or check --delimiter."
            ) from None

    def place(self, row: int) -> str:
        found = next(
            islice(self._records(decoded(self.content(), self.encoding, self.name)), row, None),
            None,
        )
        return (
            self.name
            if found is None
            else f"{self.name}, line {self.lines_before() + found.first + 1}"
        )


def shared_decimal_mark(parts: Sequence[Part]) -> str | None:
    """The one mark that the files show. Those with semicolons that show none take their fellows'."""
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


def _may_have_other_lines(columns: dict[int, Any], header: list[str] | None) -> bool:
    """Whether some row is blank, or repeats the header, in all the columns that were read."""
    if any(column.type == pa.float64() and not column.null_count for column in columns.values()):
        return False
    suspect: Any = True
    for j, column in columns.items():
        if column.type == pa.string():
            known = pa.array(["", *(header or [])[j : j + 1]])
            suspect = pc.and_(suspect, pc.is_in(pc.utf8_trim_whitespace(column), known))
        else:
            suspect = pc.and_(suspect, pc.is_null(column))
    return bool(pc.any(suspect).as_py())


@dataclass
class FilePart(TextPart):
    file: File
    recode: str | None
    start: int
    stop: int

    @property
    def n_bytes(self) -> int:  # type: ignore[override]
        return self.stop - self.start

    def content(self) -> bytes:
        return read_range(self.file, self.start, self.stop, self.recode)

    def head(self) -> Part:
        most = max(4 * _HEAD_BYTES, 200 * len(self.dialect.columns))
        if self.n_bytes <= most:
            return self
        end = _record_end(read_range(self.file, self.start, self.start + most, self.recode), most)
        return replace(self, stop=self.start + end) if end else self

    def lines_before(self) -> int:
        count, last = 0, b""
        with Stream(self.file, self.recode) as stream:
            while content := stream.read(min(limits.PART_BYTES, self.start - stream.position)):
                count += (
                    content.count(b"\n") + content.count(b"\r") - (last + content).count(b"\r\n")
                )
                last = content[-1:]
        return count
