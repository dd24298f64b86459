"""Excel workbooks, through python-calamine.

A worksheet's fields are taken as they would be typed, since one column may mix numbers, numbers
stored as text, and words. Its titles, units and totals are found as they are in a text file.
"""

import datetime
import posixpath
import re
import zipfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any
from xml.etree import ElementTree

import pyarrow as pa
import pyarrow.compute as pc
from python_calamine import CalamineSheet, CalamineWorkbook, CellError, SheetVisibleEnum

from kmedist.errors import DataError, listing
from kmedist.read import limits
from kmedist.read.files import BinaryFile, File, OpenFile, open_content
from kmedist.read.formats.arrow_types import arrow_batch
from kmedist.read.formats.header import SAMPLE_ROWS, TextLayout, find_layout
from kmedist.read.formats.text_rows import Record, data_rows, find_footer, footer_warnings
from kmedist.read.names import Names, folded
from kmedist.read.raw_table import FormatOptions, Part, RawTable

# The mark of the container that .xls files, and workbooks with a password, are kept in.
_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"
# A header is looked for in so many of a worksheet's first rows, to choose among worksheets.
_HINT_ROWS = 30
# A row takes at least as much memory as so many fields, even if it is empty.
_MIN_FIELDS_IN_A_ROW = 16
# The members of an .xlsx file that list its worksheets, and say which member holds each.
_WORKBOOK = "xl/workbook.xml"
_RELATIONSHIPS = "xl/_rels/workbook.xml.rels"
# The column and row of a field that has a value. One that only has a style closes its own tag.
_FIELD_WITH_A_VALUE = re.compile(rb' r="([A-Z]{1,3})(\d{1,9})"[^<>/]*><(?!/)')


@dataclass
class WorksheetPart(Part):
    """All the data of a worksheet, as text. ``lines`` has each row's position in the worksheet."""

    name: str
    columns: list[pa.Array]
    lines: list[int]
    decimal_mark: str | None

    def __post_init__(self) -> None:
        self.n_bytes = 8 * len(self.lines) * len(self.columns)

    @property
    def decimal(self) -> str | None:
        return self.decimal_mark

    def read_batch(self, columns: Sequence[int], numbers: Collection[int] = ()) -> pa.RecordBatch:
        return arrow_batch(self._numbers(j) if j in numbers else self.columns[j] for j in columns)

    def _numbers(self, position: int) -> pa.Array:
        """Return a column as floats if all its fields are plain numbers or blank, else as text."""
        column = self.columns[position]
        if self.decimal != ",":
            with suppress(pa.ArrowInvalid):
                return pc.if_else(pc.equal(column, ""), None, column).cast(pa.float64())
        return column

    def place(self, row: int) -> str:
        return f"{self.name}, line {self.lines[row] + 1}"


def is_workbook(opened: OpenFile) -> bool:
    if opened.magic.startswith(_COMPOUND_FILE):
        return True
    return any(member.startswith("xl/") for member in opened.member_sizes)


def open_workbook(opened: OpenFile, options: FormatOptions) -> list[RawTable]:
    """Read the worksheet that holds the data, or each that ``options.entry`` matches."""
    file = opened.file
    n_bytes = sum(opened.member_sizes.values()) or file.size
    limits.check_swelling(file.name, n_bytes, file.size)
    limits.check_whole(file.name, n_bytes)
    with open_content(file, "an Excel workbook") as content, _panics_as_errors():
        book = CalamineWorkbook.from_filelike(content)
        titles = _titles_to_load(book, file.name, options.entry)
        if _WORKBOOK in opened.member_sizes:
            # calamine would first allocate every field up to the furthest value.
            for title, (n_rows, n_columns) in _extents(content, titles).items():
                _check_extent(file, title, n_rows, n_columns)
        worksheets = _choose_worksheets(book, titles, file.name, options)
        grids = {worksheet.name: _read_grid(worksheet, file) for worksheet in worksheets}
    if len(grids) == 1:
        return [_table(grid, file.name, options) for grid in grids.values()]
    tables = []
    for title, grid in grids.items():
        table = _table(grid, f"{file.name}/{title}", options)
        table.path = title
        table.is_bag = True
        tables.append(table)
    return tables


@contextmanager
def _panics_as_errors() -> Iterator[None]:
    """Raise an ordinary error where a damaged file makes calamine, which is Rust, panic."""
    try:
        yield
    except BaseException as error:
        # The class is no Exception, and cannot be imported.
        if type(error).__name__ != "PanicException":
            raise
        raise ValueError(f"it is damaged ({error})") from None


def _titles_to_load(book: CalamineWorkbook, name: str, entry: str | None) -> list[str]:
    titles = book.sheet_names if entry is None else Names(book.sheet_names).matching(entry)
    if entry is not None and not titles:
        raise DataError(f"{name} has no worksheet {entry!r}, only {listing(book.sheet_names)}.")
    return titles


def _extents(content: BinaryFile, titles: Sequence[str]) -> dict[str, tuple[int, int]]:
    """Count the rows and columns of some worksheets of an .xlsx file, up to their last values.

    The size that a worksheet declares is of no use, since it takes in empty fields with a style.
    """
    extents = {}
    with zipfile.ZipFile(content) as archive:
        members = {posixpath.basename(member): member for member in archive.namelist()}
        links = ElementTree.fromstring(archive.read(_RELATIONSHIPS))
        targets = {link.get("Id"): posixpath.basename(link.get("Target", "")) for link in links}
        for sheet in ElementTree.fromstring(archive.read(_WORKBOOK)).iterfind(".//{*}sheet"):
            link_id = next((value for key, value in sheet.items() if key.endswith("}id")), None)
            member = members.get(targets.get(link_id, ""))
            if member and sheet.get("name") in titles:
                with archive.open(member) as stream:
                    extents[sheet.attrib["name"]] = _extent(stream)
    return extents


def _extent(stream: IO[bytes]) -> tuple[int, int]:
    n_rows = 0
    columns: set[bytes] = set()
    # A field that two blocks share is missed, and then caught once the worksheet is loaded.
    while block := stream.read(limits.PART_BYTES):
        if fields := _FIELD_WITH_A_VALUE.findall(block):
            columns.update(column for column, _ in fields)
            n_rows = max(n_rows, int(fields[-1][1]))
    n_columns = 0
    for letter in max(columns, key=lambda column: (len(column), column), default=b""):
        n_columns = 26 * n_columns + letter - ord("A") + 1
    return n_rows, n_columns


def _check_extent(file: File, title: str, n_rows: int, n_columns: int) -> None:
    """Refuse a worksheet with a value so far out that its empty fields would fill the memory."""
    n_bytes = 8 * n_rows * max(n_columns, _MIN_FIELDS_IN_A_ROW)
    if limits.is_swollen(n_bytes, file.size):
        raise DataError(
            f"The worksheet {title!r} of {file.name} has values as far as row {n_rows:,} and "
            f"column {n_columns:,}, which makes it more than the limit of "
            f"{limits.MAX_SWELLING_RATIO} times the file's size. Delete any stray values beyond "
            "the table, or choose another worksheet with entry= (--entry)."
        )
    limits.check_whole(file.name, n_bytes)


def _choose_worksheets(
    book: CalamineWorkbook, titles: Sequence[str], name: str, options: FormatOptions
) -> list[CalamineSheet]:
    """Load the worksheets that are named; or else the one with data, or the columns asked for."""
    loaded = (book.get_sheet_by_name(title, load_merged_cells=True) for title in titles)
    filled = [worksheet for worksheet in loaded if worksheet.height]
    if not filled:
        raise DataError(f"{name} is empty. Give a table.")
    if options.entry is not None:
        return filled
    visible = {
        each.name for each in book.sheets_metadata if each.visible == SheetVisibleEnum.Visible
    }

    def merit(worksheet: CalamineSheet) -> tuple[int, bool]:
        first_rows = worksheet.to_python(nrows=_HINT_ROWS)
        words = {folded(_as_typed(value, ".")) for row in first_rows for value in row}
        return len(words & options.hints), worksheet.name in visible

    merits = [(merit(worksheet), worksheet) for worksheet in filled]
    highest = max(own for own, _ in merits)
    best = [worksheet for own, worksheet in merits if own == highest]
    if len(best) > 1:
        raise DataError(
            f"{name} has the worksheets {listing(each.name for each in best)}. Choose one with "
            "entry= (--entry), or all with '*'."
        )
    return best


def _read_grid(worksheet: CalamineSheet, file: File) -> list[list[Any]]:
    """Read a worksheet's values from its first row and column on, with merged ranges filled in."""
    last_row, last_column = worksheet.end or (0, 0)
    _check_extent(file, worksheet.name, last_row + 1, last_column + 1)
    grid: list[list[Any]] = worksheet.to_python(skip_empty_area=False, preserve_errors=True)
    for (top, left), (bottom, right) in worksheet.merged_cell_ranges:
        if top > last_row or left > last_column:
            continue
        first_row = grid[top]
        # A title or a remark is merged across the table, and must not fill a row like data.
        is_alone = not any(value != "" for value in (*first_row[:left], *first_row[left + 1 :]))
        stop = left + 1 if is_alone else min(right, last_column) + 1
        for row in grid[top : bottom + 1]:
            row[left:stop] = [first_row[left]] * (stop - left)
    return grid


def _as_typed(value: Any, decimal: str) -> str:
    """Write a value as text. A float is written with all its digits, so nothing is lost."""
    if isinstance(value, float):
        is_whole = value.is_integer() and abs(value) < 1e16
        return str(int(value)) if is_whole else repr(value).replace(".", decimal)
    if isinstance(value, str):
        return " ".join(value.splitlines()).strip()
    if isinstance(value, CellError):
        return value.value
    if type(value) is datetime.date:
        # A time that falls on midnight comes as a date, and is written like the others.
        return f"{value} 00:00:00"
    return str(value)


def _records(grid: list[list[Any]], decimal: str) -> list[Record]:
    """Write out the rows that hold anything, as far to the right as any does."""
    rows = (
        Record(i, i + 1, [_as_typed(value, decimal) for value in row])
        for i, row in enumerate(grid)
        if row.count("") < len(row)
    )
    filled = [row for row in rows if any(row.fields)]
    width = max((row.reach for row in filled), default=0)
    for row in filled:
        del row.fields[width:]
    return filled


def _table(grid: list[list[Any]], name: str, options: FormatOptions) -> RawTable:
    rows = _records(grid, ".")
    layout = find_layout(rows[: SAMPLE_ROWS + (options.header or 0)], name, options)
    if layout.decimal == ",":
        # Numbers stored as text have decimal commas, so a true number's point would pass for a
        # thousands separator.
        rows = _records(grid, ",")
    width = len(layout.columns)
    rows = data_rows(
        (row for row in rows if row.start >= layout.first_line), width, layout.header_rows
    )

    def parts_above(last: Record) -> list[Part]:
        return _parts([row for row in rows if row.start < last.start], name, layout)

    footer = find_footer(rows[1:], width, parts_above, name)
    layout.warnings += footer_warnings(footer, name)
    parts = parts_above(footer[0]) if footer else _parts(rows, name, layout)
    return layout.to_table(name, parts, options)


def _parts(rows: list[Record], name: str, layout: TextLayout) -> list[Part]:
    if not rows:
        return []
    columns = [
        pa.array([row.fields[j] for row in rows], pa.string()) for j in range(len(layout.columns))
    ]
    return [WorksheetPart(name, columns, [row.start for row in rows], layout.decimal)]
