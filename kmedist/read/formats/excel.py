"""Excel workbooks.

A worksheet is turned into CSV text, so that titles, units and totals are handled as they are there.
"""

import csv
import io
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from kmedist.errors import DataError, listing
from kmedist.read.files import File, file_errors
from kmedist.read.formats.base import FileFormat, Probe, import_extra
from kmedist.read.formats.delimited.dialect import sniff
from kmedist.read.formats.delimited.footer import TAIL_BYTES, find_footer
from kmedist.read.formats.delimited.parts import TextPart, text_sheet
from kmedist.read.formats.delimited.records import reach_of
from kmedist.read.names import Names, folded
from kmedist.read.options import ReadOptions
from kmedist.read.sheets import Part, Sheet
from kmedist.read.streams import check_swelling, check_whole, seekable

# Objects of openpyxl, which is optional.
Workbook: TypeAlias = Any
Worksheet: TypeAlias = Any

_FILTERS_LOCK = threading.Lock()
# An empty row takes as much memory as so many cells.
_LEAST_CELLS_IN_A_ROW = 16


@dataclass
class WorksheetPart(TextPart):
    """All the rows of a worksheet, as CSV."""

    text: bytes

    def __post_init__(self) -> None:
        self.n_bytes = len(self.text)

    def content(self) -> bytes:
        return self.text

    def lines_before(self) -> int:
        return self.dialect.first_line


def _is_workbook(probe: Probe) -> bool:
    return probe.is_zip and any(member.filename.startswith("xl/") for member in probe.zip_members)


def _open(probe: Probe, options: ReadOptions) -> list[Sheet]:
    openpyxl = import_extra("openpyxl", "excel")
    file = probe.file
    size = sum(member.file_size for member in probe.zip_members)
    check_swelling(file.name, size, file.size)
    check_whole(file.name, size)
    with (
        seekable(file) as content,
        file_errors(file.name, "an Excel workbook"),
        _openpyxl_silenced(),
    ):
        book = openpyxl.load_workbook(content, read_only=True, data_only=True, keep_links=False)
        worksheet = book[_choose_worksheet(book, file.name, options)]
        lines = _as_lines(worksheet, ".", file)
        as_csv = replace(options, delimiter=",", earlier=options.earlier | {"decimal": None})
        dialect = sniff(b"".join(lines[:1000]).decode(), file.name, as_csv)
        if dialect.decimal == ",":
            # Text cells have decimal commas, so a true number's point would pass for a thousands
            # separator.
            lines = _as_lines(worksheet, ",", file)
    text = b"".join(lines[dialect.first_line :])
    footer_bytes, doubts = find_footer(text[-TAIL_BYTES:], dialect, "utf-8", file.name)
    text = text[: len(text) - footer_bytes]
    parts: list[Part] = [WorksheetPart(file.name, dialect, "utf-8", False, text)] if text else []
    return [text_sheet(file.name, dialect, parts, doubts, options)]


@contextmanager
def _openpyxl_silenced() -> Iterator[None]:
    """Hide openpyxl's warnings of styles and extensions, which do not concern the values."""
    # The filters belong to the process, so threads that overlapped would restore one another's.
    with _FILTERS_LOCK, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")
        yield


def _choose_worksheet(book: Workbook, name: str, options: ReadOptions) -> str:
    """The worksheet that is named, or the only one with data, or with the columns asked for."""
    first_cells = {worksheet.title: _first_cells(worksheet) for worksheet in book.worksheets}
    if options.entry is not None:
        title = Names(first_cells).find(options.entry)
        if title is None:
            raise DataError(
                f"{name} has no worksheet {options.entry!r}, only {listing(first_cells)}."
            )
        return title
    n_hints = {title: len(cells & options.hints) for title, cells in first_cells.items() if cells}
    if not n_hints:
        raise DataError(f"{name} is empty. Give a table.")
    best = [title for title, count in n_hints.items() if count == max(n_hints.values())]
    if len(best) > 1:
        raise DataError(
            f"{name} has the worksheets {listing(best)}. Choose one with entry= (--entry), or save "
            "it on its own."
        )
    return best[0]


def _first_cells(worksheet: Worksheet) -> set[str]:
    rows = worksheet.iter_rows(max_row=30, values_only=True)
    return {folded(str(cell)) for row in rows for cell in row if cell is not None}


def _as_lines(worksheet: Worksheet, decimal: str, file: File) -> list[bytes]:
    """A line of CSV for each row, so that a line's number is the row's."""

    def written(cell: object) -> str:
        if cell is None:
            return ""
        if isinstance(cell, float):
            return str(cell).replace(".", decimal)
        return " ".join(str(cell).splitlines())

    # The size that a file declares is often wrong.
    worksheet.reset_dimensions()
    rows = []
    n_cells = 0
    for row in worksheet.iter_rows(values_only=True):
        # One cell far to the right, or far down, costs the file nothing.
        n_cells += max(len(row), _LEAST_CELLS_IN_A_ROW)
        check_swelling(file.name, 8 * n_cells, file.size)
        rows.append([written(cell) for cell in row])
    width = max(map(reach_of, rows), default=0)
    check_swelling(file.name, width * len(rows), file.size)
    check_whole(worksheet.title, width * len(rows))
    padding = [""] * width
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows((row + padding)[:width] for row in rows)
    return text.getvalue().encode().splitlines(keepends=True)


FORMAT = FileFormat(
    name="excel",
    extensions=("xlsx", "xlsm"),
    recognises=_is_workbook,
    open=_open,
    options=("entry", "header", "names"),
)
