"""Working out from its first lines how a text table was saved."""

import re
from dataclasses import dataclass, field
from itertools import islice

from kmedist.errors import DataError
from kmedist.read import limits
from kmedist.read.formats.delimited.delimiter import (
    DELIMITERS,
    first_records,
    guess_delimiter,
    usual_width,
)
from kmedist.read.formats.delimited.header import RowProfile, find_header
from kmedist.read.formats.delimited.records import Record, reach_of
from kmedist.read.names import column_names, numbered_names
from kmedist.read.numbers import MISSING, are_mostly_numbers, decimal_mark, is_grouped
from kmedist.read.options import ReadOptions

_SAMPLE_CELLS = 400
# Excel's way to declare the delimiter on a first line.
_DECLARATION = re.compile(r'"?sep=(.)"?[,;\t]*(\r\n|\r|\n)', re.IGNORECASE)


@dataclass
class Dialect:
    """How a text table is written."""

    delimiter: str
    # None if the first lines do not show it.
    decimal: str | None
    columns: tuple[str, ...]
    # The line on which the data starts, counted from 0.
    first_line: int
    # The header's cells as they are written, if there is one.
    header: list[str] | None = None
    # Sentences for the summary.
    notes: list[str] = field(default_factory=list)


def sniff(text: str, name: str, options: ReadOptions) -> Dialect:
    """Tell the dialect from whole lines at the start of a file, where the options leave it open."""
    _require_table_text(text, name, options.delimiter)
    delimiter, rows = _split_into_records(text, options)
    body = [row for row in rows if not row.is_comment() and row.start >= (options.header or 0)]
    if not body and not options.header:
        raise DataError(f"{name} is empty, or holds only comments. Give a table.")
    width = usual_width(body)
    complete = [row for row in body if len(row.cells) == width]
    profile = _profile(complete, width)
    header = find_header(rows, profile, name, options)

    notes = []
    if header is None:
        header_cells = None
        units = None
        first_line = _first_row_of_data(body, profile, options).start
        if not options.names:
            notes.append(f"There is no header, so the columns are c1 to c{width}.")
    else:
        header_cells = profile.uncommented(header).cells
        below = [row for row in body if row.start >= header.stop]
        units = below[0] if len(below) > 1 and profile.is_units(below[0]) else None
        first_line = header.stop if units is None else units.stop
    table_start = first_line if header is None else header.start
    if any(row.start < table_start for row in body):
        notes.append("Title lines above the table were skipped.")
    if units is not None:
        notes.append("A line of units was skipped.")

    typical = [row for row in profile.typical if row.start >= first_line]
    if not typical:
        width = len(header_cells or ())
    columns = _column_names(header_cells, typical, width, name, options)
    decimal = options.decimal
    if decimal is None:
        data = [row for row in complete if row.start >= first_line]
        earlier = options.earlier.get("decimal")
        decimal = _guess_decimal(data, profile.numeric, delimiter, name, earlier)
    return Dialect(delimiter, decimal, columns, first_line, header_cells, notes)


def _require_table_text(text: str, name: str, delimiter: str | None) -> None:
    """Refuse binary content, and lines with too many fields, before anything parses them."""
    start = text[:4096]
    if len(re.findall(r"[\0-\x08\x0e-\x19]", start)) > 2 + len(start) // 50:
        raise DataError(
            f"{name} is not text, nor of any other known format. Export it as CSV or Parquet."
        )
    for line in text.splitlines()[:100]:
        n_fields = 1 + max(map(line.count, {*DELIMITERS, *(delimiter or "").strip()}))
        limits.check_columns(name, max(n_fields, len(line.split(maxsplit=limits.MOST_COLUMNS))))


def _split_into_records(text: str, options: ReadOptions) -> tuple[str, list[Record]]:
    """The delimiter, and the first records, without a line that only declares the delimiter."""
    declaration = _DECLARATION.match(text)
    if options.delimiter:
        delimiter = options.delimiter
    elif declaration and declaration[1] in DELIMITERS:
        delimiter = declaration[1]
    else:
        delimiter = guess_delimiter(text)
    rows = first_records(text, delimiter, options.header or 0)
    if declaration:
        rows = [row for row in rows if row.start > 0]
    return delimiter, rows


def _profile(complete: list[Record], width: int) -> RowProfile:
    """Describe the data by the last few of its complete rows."""
    n_typical = max(3, _SAMPLE_CELLS // max(1, width))
    typical = complete[len(complete) // 2 :][-n_typical:]
    numeric = [
        j
        for j in range(width)
        if are_mostly_numbers([row.cells[j] for row in typical if row.cells[j] not in MISSING])
    ]
    return RowProfile(width, typical, numeric)


def _first_row_of_data(body: list[Record], profile: RowProfile, options: ReadOptions) -> Record:
    """Where a table with no header starts. If the user said so, any full row is data."""
    for row in body:
        if profile.is_data(row) or (options.header == 0 and row.n_filled == profile.width):
            return row
    return body[0]


def _column_names(
    header: list[str] | None, rows: list[Record], width: int, name: str, options: ReadOptions
) -> tuple[str, ...]:
    """A name for each of ``width`` fields: from the options, from the header, or by number."""
    n_used = sorted(row.reach for row in rows)[len(rows) // 2] if rows else 0
    if options.names is not None:
        if header and sorted(column_names(header)) == sorted(options.names):
            return column_names(header)
        if not n_used <= len(options.names) <= width:
            raise DataError(
                f"The rows of {name} have {width} fields, but {len(options.names)} names were "
                "given."
            )
        return _padded_names(options.names, width)
    if header is None:
        return numbered_names(width)
    n_names = reach_of(header)
    lacks_one = n_names + 1 == n_used or len(header) + 1 == width
    if options.row_names and lacks_one and n_names < width:
        header = ["row_names", *header]
        n_names += 1
    if not n_used <= n_names <= width:
        raise _header_mismatch(name, n_names, n_used, width)
    return _padded_names(header, width)


def _padded_names(names: list[str], width: int) -> tuple[str, ...]:
    return column_names((names + [""] * width)[:width])


def _header_mismatch(name: str, n_names: int, n_used: int, width: int) -> DataError:
    noun = "name" if n_names == 1 else "names"
    n_fields = width if n_names > width else n_used
    remedy = "Name"
    if n_names + 1 == n_used:
        remedy = (
            "If the first field is R's row names, pass row_names=True (--row-names); otherwise name"
        )
    return DataError(
        f"The header of {name} has {n_names} {noun}, but its rows have {n_fields} fields. "
        f"{remedy} every column with names= (--names), or check --delimiter."
    )


def _guess_decimal(
    rows: list[Record], numeric: list[int], delimiter: str, name: str, earlier: str | None
) -> str | None:
    """The decimal mark that the rows show, or else ``earlier``, the one given for earlier data."""
    cells = list(islice((row.cells[j] for row in rows for j in numeric), 20 * _SAMPLE_CELLS))
    if delimiter != ";" and not earlier and not any("," in cell for cell in cells):
        # Nothing suggests a decimal comma, so a few cells are enough.
        cells = cells[:8]
    mark = decimal_mark(cells)
    if mark:
        return mark
    if earlier == "," and delimiter == ",":
        _refuse_ambiguous_points(cells, name)
    if earlier or delimiter != ";":
        return earlier
    # Semicolons are the sign of a locale that has decimal commas, and may put points between
    # thousands.
    if any(is_grouped(cell, ",") for cell in cells):
        return ","
    for j in numeric:
        column = [row.cells[j] for row in rows]
        if any(re.fullmatch(r"-?\d{1,3}", cell) for cell in column):
            _refuse_ambiguous_points(column, name)
    return None


def _refuse_ambiguous_points(cells: list[str], name: str) -> None:
    for cell in cells:
        if is_grouped(cell, "."):
            raise DataError(
                f"In {name}, the point in {cell!r} could mark decimals or thousands. Say which "
                "mark is the decimal one, with decimal= (--decimal . or --decimal ,)."
            )
