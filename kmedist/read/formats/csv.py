"""Delimited text, such as CSV: its encoding and delimiter, and parts that can be parsed apart.

Arrow parses a part whose lines are all regular. Any other part goes through Python's csv module,
which is slower but can skip lines and name the one that is broken.
"""

import codecs
import csv
import io
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice, pairwise
from typing import NamedTuple

import charset_normalizer
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from kmedist.data.spelling import MISSING
from kmedist.errors import DataError
from kmedist.read import limits
from kmedist.read.files import File, OpenFile, Stream, read_range
from kmedist.read.formats.arrow_types import arrow_batch
from kmedist.read.formats.header import SAMPLE_ROWS, TextLayout, find_layout, usual_width
from kmedist.read.formats.text_rows import COMMENT, Record, data_rows, find_footer, footer_warnings
from kmedist.read.numbers import looks_numeric, parse_number
from kmedist.read.raw_table import FormatOptions, Part, RawTable

# The delimiter that stands for any run of spaces and tabs.
_WHITESPACE = " "
# A tie goes to the earlier: a decimal comma splits rows as evenly as their semicolons do.
_DELIMITERS = "\t;|,"
# Excel's way to declare the delimiter on a first line.
_DECLARATION = re.compile(r'"?sep=(.)"?[,;\t]*(\r\n|\r|\n)', re.IGNORECASE)
_NARROW_ENCODINGS = ["utf_8", "cp1252"]
_WIDE_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_NULL_VALUES = sorted(MISSING)
_HEAD_BYTES = 2**16
_TAIL_BYTES = 2**13
# Python's csv module takes no longer field, so twice this holds the end of any.
_MAX_FIELD_BYTES = 2**17
_MIN_SAMPLE_LINES = 30


def open_csv(opened: OpenFile, options: FormatOptions) -> list[RawTable]:
    """Tell how a file is written from its first lines, and cut the rest into parts."""
    file = opened.file
    recode = _wide_encoding(opened, options.encoding)
    with Stream(file, recode) as stream:
        reader = _ForwardReader(stream)
        head = reader.read_lines(0, _HEAD_BYTES)
        if not head.strip() and file.has_name_of_a_part:
            return [RawTable(file.name, (), [], is_typed=False)]
        sample = head.removeprefix(codecs.BOM_UTF8)
        encoding = "utf-8" if recode else options.encoding
        # If the first lines are ASCII, each part is left to show its encoding.
        if encoding is None and not sample.isascii():
            encoding = _detect_encoding(sample, _NARROW_ENCODINGS, file.name)
        text = _decode(sample, encoding, file.name)
        _require_table_text(text, file.name, options.delimiter)
        delimiter, rows = _split_first_rows(text, options)
        layout = find_layout(rows, file.name, options, delimiter)
        skipped_lines = sample.splitlines(keepends=True)[: layout.first_line]
        start = len(head) - len(sample) + sum(map(len, skipped_lines))
        cuts = _find_cuts(reader, start, delimiter, layout)
    if encoding == "cp1252" and not options.encoding:
        layout.notes.append("The text is not UTF-8, so it was read as Windows-1252.")
    dialect = Dialect(recode, encoding, delimiter, layout)
    end = _find_end_of_data(file, dialect, cuts, reader.last_bytes)
    return [layout.to_table(file.name, _parts(file, dialect, cuts, end), options)]


def share_decimal_comma(tables: Sequence[RawTable]) -> None:
    """Give files with semicolons that show no decimal mark the decimal comma of their fellows."""
    fellows = [
        part.dialect.layout
        for table in tables
        for part in table.parts
        if isinstance(part, CsvPart) and part.dialect.delimiter == ";"
    ]
    if {layout.decimal for layout in fellows} == {",", None}:
        for layout in fellows:
            layout.decimal = ","


@dataclass
class Dialect:
    """How a text file is written.

    A file in an encoding that cannot be cut at the bytes of line ends, such as UTF-16, is recoded
    from ``recode`` to UTF-8 as it is read. ``encoding`` is that of the bytes that result.
    """

    recode: str | None
    encoding: str | None
    delimiter: str
    layout: TextLayout


# Encodings.


def _detect_encoding(content: bytes, candidates: list[str], name: str) -> str:
    """Choose the encoding of some text among the candidates."""
    # A table of symbols and numbers is no prose, so none is ruled out for looking chaotic.
    matches = charset_normalizer.from_bytes(
        content, cp_isolation=candidates, threshold=np.inf, preemptive_behaviour=False
    )
    # They come best first. But text is hardly ever valid UTF-8 by chance, though °C in UTF-8 ranks
    # below its misreading as Â°C.
    best = min(matches, key=lambda match: match.encoding != "utf_8", default=None)
    if best is None:
        raise _not_text(name, "UTF-8, UTF-16 or Windows-1252")
    return best.encoding


def _wide_encoding(opened: OpenFile, declared: str | None) -> str | None:
    """Return a file's encoding, if it is one whose bytes cannot be cut into lines as they are."""
    if declared is not None:
        is_narrow = declared in ("utf-8", "ascii") or declared.startswith(("cp125", "iso8859"))
        return None if is_narrow else declared
    # In UTF-16, every digit, delimiter and line end has a zero byte.
    start = opened.magic
    has_mark = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if not has_mark and 4 * start.count(0) < max(1, len(start)):
        return None
    return _detect_encoding(start, _WIDE_ENCODINGS, opened.file.name)


def _decode(content: bytes, encoding: str | None, name: str) -> str:
    if encoding is None:
        is_ascii = content.isascii()
        encoding = "ascii" if is_ascii else _detect_encoding(content, _NARROW_ENCODINGS, name)
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        before = content[max(0, error.start - 30) : error.start].decode(encoding, "ignore")
        raise _not_text(name, f"{encoding.replace('_', '-')} after {before!r}") from None


def _not_text(name: str, encodings: str) -> DataError:
    return DataError(
        f"{name} is not text in {encodings}, nor of any other known format. If it is text, name "
        "its encoding (--encoding)."
    )


# Records and the delimiter.


class _BrokenRecordError(Exception):
    """A line, counted from 0, that is no proper row. Whoever catches this knows the file."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(line, problem)
        self.line = line
        self.problem = problem


def _lines_of(text: str, delimiter: str) -> list[str]:
    """Split text into lines as the csv module needs them."""
    lines = io.StringIO(text, newline="").readlines()
    if delimiter == _WHITESPACE:
        lines = [line.replace("\t", " ").strip(" \r\n") + "\n" for line in lines]
    # A quote in a comment must not open a field.
    return [line.replace('"', "") if COMMENT.match(line) else line for line in lines]


def _records(
    lines: list[str], delimiter: str, first: int = 0, strict: bool = False
) -> Iterator[Record]:
    """Yield the records that hold anything, from line ``first`` on.

    With ``strict``, a quote that swallows further lines by accident is an error.
    """
    reader = csv.reader(islice(lines, first, None), delimiter=delimiter, skipinitialspace=True)
    start = first
    try:
        for raw_fields in reader:
            stop = first + reader.line_num
            if strict and (stop > start + 1 or (stop == len(lines) and '"' in lines[-1])):
                # This raises unless every quote closes at the end of its field.
                own = lines[start:stop]
                list(csv.reader(own, delimiter=delimiter, skipinitialspace=True, strict=True))
            fields = [value.strip() for value in raw_fields]
            if any(fields):
                yield Record(start, stop, fields)
            start = stop
    except csv.Error as error:
        if strict:
            problem = f"a quote is never closed, or a field is too long ({error})"
            raise _BrokenRecordError(start, problem) from None


def _first_records(text: str, delimiter: str, from_line: int = 0) -> list[Record]:
    """Parse a sample of records. Comments, and the records above ``from_line``, are extra to it."""
    rows = []
    count = 0
    for row in _records(_lines_of(text, delimiter), delimiter):
        rows.append(row)
        if row.start >= from_line and not row.fields[0].startswith("#"):
            count += 1
        if count == SAMPLE_ROWS:
            break
    return rows


def _require_table_text(text: str, name: str, delimiter: str | None) -> None:
    """Refuse binary content, and lines with too many fields, before anything parses them."""
    start = text[:4096]
    if len(re.findall(r"[\0-\x08\x0e-\x19]", start)) > 2 + len(start) // 50:
        raise DataError(
            f"{name} is not text, nor of any other known format. Export it as CSV or Parquet."
        )
    for line in text.splitlines()[:100]:
        n_fields = 1 + max(map(line.count, {*_DELIMITERS, *(delimiter or "").strip()}))
        limits.check_columns(name, max(n_fields, len(line.split(maxsplit=limits.MAX_COLUMNS))))


def _split_first_rows(text: str, options: FormatOptions) -> tuple[str, list[Record]]:
    """Return the delimiter, and the first records without a line that only declares it."""
    declaration = _DECLARATION.match(text)
    if options.delimiter:
        delimiter = options.delimiter
    elif declaration and declaration[1] in _DELIMITERS:
        delimiter = declaration[1]
    else:
        delimiter = _guess_delimiter(text)
    rows = _first_records(text, delimiter, options.header or 0)
    if declaration:
        rows = [row for row in rows if row.start > 0]
    return delimiter, rows


class _Split(NamedTuple):
    """The rows that a delimiter gives, their usual width, and how many have that width."""

    rows: list[Record]
    width: int
    n_regular: int


def _split(text: str, delimiter: str) -> _Split:
    rows = [row for row in _first_records(text, delimiter) if not row.is_comment()]
    width = usual_width(rows)
    return _Split(rows, width, sum(len(row.fields) == width for row in rows))


def _guess_delimiter(text: str) -> str:
    """Find the mark that splits the most lines into the same number of fields."""
    splits = {mark: _split(text, mark) for mark in _DELIMITERS if mark in text}
    candidates = [mark for mark, split in splits.items() if split.width > 1]
    if not candidates:
        spaced = _split(text, _WHITESPACE)
        # A title or a header may show the delimiter of a table that has no rows.
        is_lone_header = bool(splits) and len(spaced.rows) == 1
        return _WHITESPACE if spaced.width > 1 and not is_lone_header else next(iter(splits), ",")
    best = max(candidates, key=lambda mark: splits[mark].n_regular)
    split = splits[best]
    if split.n_regular == len(split.rows) and (best != "\t" or " " not in text):
        return best
    spaced = _split(text, _WHITESPACE)
    if spaced.width < 2 or spaced.n_regular <= split.n_regular or best in ";|":
        return best
    # Spaces fit more lines, but they may lie within fields.
    middle = len(spaced.rows) // 2
    if best == ",":
        fields = [value for row in spaced.rows[middle:] for value in row.fields if "," in value]
        are_decimal_commas = all(parse_number(value, ",") is not None for value in fields)
        return _WHITESPACE if are_decimal_commas else best
    fields = [value for row in split.rows[middle:] for value in row.fields if " " in value]
    are_spaced_numbers = all(looks_numeric(word) for value in fields for word in value.split())
    return _WHITESPACE if are_spaced_numbers else best


def _fills_columns(row: Record, columns: tuple[str, ...]) -> bool:
    """Say whether a row has a field for each column that has a name, and nothing beyond them."""
    lacking = columns[len(row.fields) :]
    return row.reach <= len(columns) and all(name.startswith("Unnamed") for name in lacking)


# Cutting a file into parts.


class _ForwardReader:
    """Reads stretches of a stream that never begin before an earlier one, but may overlap it."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        # The bytes just before the stream's position.
        self.last_bytes = b""
        self.is_at_end = False

    def read(self, position: int, count: int) -> bytes:
        """Read ``count`` bytes from ``position``, or fewer at the end."""
        stream = self.stream
        # The last bytes are never jumped over, since a footer is looked for there.
        target = min(position, stream.file.size - _TAIL_BYTES)
        if stream.can_jump and target > stream.position:
            stream.go_to(target)
            self.last_bytes = b""
        n_lacking = position + count - stream.position
        if n_lacking > 0 and not self.is_at_end:
            n_kept = max(_TAIL_BYTES, stream.position - position)
            more = stream.read(n_lacking)
            self.last_bytes = self.last_bytes[-n_kept:] + more
            self.is_at_end = len(more) < n_lacking
        offset = position - (stream.position - len(self.last_bytes))
        return self.last_bytes[offset : offset + count]

    def read_lines(self, position: int, count: int) -> bytes:
        """Read about ``count`` bytes, or more if lines are long, up to the end of a line."""
        while True:
            content = self.read(position, count)
            lines = content.splitlines()
            limits.check_line_length(self.stream.file.name, max(map(len, lines), default=0))
            if len(content) < count:
                return content
            n_rows = sum(bool(line.strip()) and not line.startswith(b"#") for line in lines)
            has_a_few_long_rows = count >= 2**22 and n_rows > 4
            if (
                n_rows > _MIN_SAMPLE_LINES
                or has_a_few_long_rows
                or count > 4 * limits.MAX_LINE_BYTES
            ):
                return content[: _last_line_end(content)]
            count *= 2


def _last_line_end(content: bytes) -> int:
    """Find the position just after the last complete line, or 0 if there is none."""
    newline = content.rfind(b"\n")
    if newline >= 0:
        return newline + 1
    # A carriage return at the very end may be half of a CRLF.
    return content.rfind(b"\r", 0, len(content) - 1) + 1


def _find_cuts(reader: _ForwardReader, start: int, delimiter: str, layout: TextLayout) -> list[int]:
    """Return the bounds of the parts, from ``start`` to the end of the file."""
    cuts = [start]
    while True:
        position = cuts[-1] + limits.PART_BYTES
        window = reader.read_lines(position, _HEAD_BYTES)
        if len(window) <= _TAIL_BYTES and reader.is_at_end:
            return [*cuts, reader.stream.position]
        offset = _record_start(window, delimiter, layout)
        if offset is None:
            window = reader.read_lines(position, 2 * _MAX_FIELD_BYTES)
            offset = _record_start(window, delimiter, layout)
        if offset is None:
            # The rows are irregular. If this cuts a quoted field, parsing will report the quote.
            offset = len(window.splitlines(keepends=True)[0]) if window else 0
        cuts.append(position + offset)


def _record_start(window: bytes, delimiter: str, layout: TextLayout) -> int | None:
    """Find the first line of a window, after its first, on which a record begins.

    A line may begin within a quoted field, which only reading the file from its start would prove.
    But what follows it then does not parse as many rows of the right width with paired quotes.
    """
    raw_lines = window.splitlines(keepends=True)
    lines = _lines_of(window.decode("latin-1"), delimiter)
    width = len(layout.columns)

    def is_regular(row: Record) -> bool:
        n_quotes = sum(line.count('"') for line in lines[row.start : row.stop])
        is_row = _fills_columns(row, layout.columns) or row.is_comment(width)
        return is_row and n_quotes % 2 == 0

    for first, offset in enumerate(accumulate(map(len, raw_lines[:-1])), 1):
        # The window's end may cut the last record short.
        whole = (row for row in _records(lines, delimiter, first) if row.stop < len(lines))
        rows = islice(whole, _MIN_SAMPLE_LINES)
        first_row = next(rows, None)
        if first_row is not None and is_regular(first_row) and all(map(is_regular, rows)):
            return offset
    return None


def _find_end_of_data(file: File, dialect: Dialect, cuts: list[int], last_bytes: bytes) -> int:
    """Find the position of the footer, or else the file's end, and add any warnings."""
    layout = dialect.layout
    n_bytes = min(_TAIL_BYTES, cuts[-1] - cuts[0], len(last_bytes))
    raw_lines = last_bytes[len(last_bytes) - n_bytes :].splitlines(keepends=True)
    # The first line may be cut off, and one with an unpaired quote may end a longer record.
    unpaired = [i for i, line in enumerate(raw_lines) if line.count(b'"') % 2]
    raw_lines = raw_lines[max(unpaired, default=0) + 1 :]
    text = b"".join(raw_lines).decode(dialect.encoding or "utf-8", "replace")
    rows = list(_records(_lines_of(text, dialect.delimiter), dialect.delimiter))

    def position_of(row: Record) -> int:
        return cuts[-1] - sum(map(len, raw_lines[row.start :]))

    def parts_above(row: Record) -> list[Part]:
        return _parts(file, dialect, cuts, position_of(row))

    is_spaced = dialect.delimiter == _WHITESPACE
    footer = find_footer(rows, len(layout.columns), parts_above, file.name, is_spaced)
    layout.warnings += footer_warnings(footer, file.name)
    return position_of(footer[0]) if footer else cuts[-1]


def _parts(file: File, dialect: Dialect, cuts: list[int], end: int) -> list[Part]:
    bounds = [*(cut for cut in cuts if cut < end), end]
    return [CsvPart(file, dialect, start, stop) for start, stop in pairwise(bounds) if stop > start]


# Parsing a part.


@dataclass
class CsvPart(Part):
    """The whole records in bytes ``start:stop`` of a text file, counted after any recoding."""

    file: File
    dialect: Dialect
    start: int
    stop: int

    def __post_init__(self) -> None:
        self.name = self.file.name
        self.n_bytes = self.stop - self.start

    @property
    def decimal(self) -> str | None:
        return self.dialect.layout.decimal

    def head(self) -> Part:
        layout = self.dialect.layout
        wanted = max(3 * _HEAD_BYTES, 200 * len(layout.columns))
        window_bytes = max(_HEAD_BYTES, wanted // 2)
        if self.n_bytes <= wanted + window_bytes:
            return self
        content = read_range(
            self.file, self.start, self.start + wanted + window_bytes, self.dialect.recode
        )
        window = content[wanted : _last_line_end(content)]
        offset = _record_start(window, self.dialect.delimiter, layout)
        return self if offset is None else replace(self, stop=self.start + wanted + offset)

    def read_batch(self, columns: Sequence[int], numbers: Collection[int] = ()) -> pa.RecordBatch:
        content = self._read_utf8()
        types = {j: pa.float64() if j in numbers else pa.string() for j in columns}
        table = _parse_regular(content, self.dialect, types)
        if table is not None:
            return arrow_batch(table.columns)
        rows = [row.fields for row in self._parse_rows(content)]
        return arrow_batch(pa.array([row[j] for row in rows], pa.string()) for j in columns)

    def place(self, row: int) -> str:
        records = self._parse_rows(self._read_utf8())
        if row >= len(records):
            return self.name
        return f"{self.name}, line {self._count_lines_before() + records[row].start + 1}"

    def _read_utf8(self) -> bytes:
        content = read_range(self.file, self.start, self.stop, self.dialect.recode)
        if content.isascii():
            return content
        return _decode(content, self.dialect.encoding, self.name).encode()

    def _parse_rows(self, content: bytes) -> list[Record]:
        """Parse the rows of data record by record, and pad them to the full width."""
        delimiter = self.dialect.delimiter
        layout = self.dialect.layout
        width = len(layout.columns)
        try:
            records = _records(_lines_of(content.decode(), delimiter), delimiter, strict=True)
            rows = data_rows(records, width, layout.header_rows)
            for row in rows:
                if len(row.fields) != width and not _fills_columns(row, layout.columns):
                    problem = f"there are {len(row.fields)} fields, but other rows have {width}"
                    raise _BrokenRecordError(row.start, problem)
                row.fields.extend([""] * (width - len(row.fields)))
        except _BrokenRecordError as error:
            raise DataError(
                f"{self.name}, line {self._count_lines_before() + error.line + 1}: "
                f"{error.problem}. Mend or delete the line, or check --delimiter."
            ) from None
        return rows

    def _count_lines_before(self) -> int:
        count = 0
        last_byte = b""
        with Stream(self.file, self.dialect.recode) as stream:
            while stream.position < self.start:
                content = stream.read(min(limits.PART_BYTES, self.start - stream.position))
                if not content:
                    break
                count += content.count(b"\n") + content.count(b"\r")
                count -= (last_byte + content).count(b"\r\n")
                last_byte = content[-1:]
        return count


def _parse_regular(
    content: bytes, dialect: Dialect, types: dict[int, pa.DataType]
) -> pa.Table | None:
    """Parse some columns through Arrow, or return None if some line needs a closer look."""
    has_quotes = b'"' in content
    if b"#" in content and re.search(rb'(^|[\r\n])[ \t"]*#', content):
        return None
    if dialect.delimiter == _WHITESPACE:
        content = _single_spaced(content)
    elif has_quotes and f'{dialect.delimiter} "'.encode() in content:
        return None
    table = _arrow_table(content, dialect, types)
    if table is None and pa.float64() in types.values():
        table = _arrow_table(content, dialect, dict.fromkeys(types, pa.string()))
    if table is None:
        return None
    if has_quotes and (content.count(b'"') % 2 or len(table) < content.rstrip().count(b"\n") + 1):
        return None
    columns = dict(zip(types, table.columns, strict=True))
    return None if _may_have_other_lines(columns, dialect.layout.header_rows) else table


def _arrow_table(
    content: bytes, dialect: Dialect, types: dict[int, pa.DataType]
) -> pa.Table | None:
    """Parse the columns at some positions as the given types, or return None if Arrow cannot."""
    width = len(dialect.layout.columns)
    line_bytes = max(len(content[:_HEAD_BYTES].partition(b"\n")[0]), 8 * width)
    reading = pyarrow.csv.ReadOptions(
        column_names=list(map(str, range(width))),
        use_threads=False,
        block_size=max(2**20, 64 * line_bytes),
    )
    parsing = pyarrow.csv.ParseOptions(
        delimiter=dialect.delimiter, newlines_in_values=b'"' in content
    )
    converting = pyarrow.csv.ConvertOptions(
        check_utf8=False,
        column_types={str(j): arrow_type for j, arrow_type in types.items()},
        null_values=_NULL_VALUES,
        decimal_point=dialect.layout.decimal or ".",
        include_columns=list(map(str, types)),
    )
    try:
        return pyarrow.csv.read_csv(pa.py_buffer(content), reading, parsing, converting)
    except pa.ArrowInvalid:
        return None


def _may_have_other_lines(columns: dict[int, pa.ChunkedArray], header: list[list[str]]) -> bool:
    """Say whether some row is blank, or repeats the header, in all the columns that were read."""
    if any(column.type == pa.float64() and not column.null_count for column in columns.values()):
        return False
    is_suspect = pa.scalar(True)
    for j, column in columns.items():
        if column.type == pa.string():
            blank_or_name = pa.array(["", *(row[j] for row in header if j < len(row))])
            has_no_value = pc.is_in(pc.utf8_trim_whitespace(column), blank_or_name)
        else:
            has_no_value = pc.is_null(column)
        is_suspect = pc.and_(is_suspect, has_no_value)
        if not pc.any(is_suspect).as_py():
            return False
    return True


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
