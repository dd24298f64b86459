"""Workbooks. A worksheet is turned into CSV text, so titles, units and totals are handled as they are there."""

import csv
import io
import threading
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from kmedist.errors import DataError, listing
from kmedist.readers.files import File, file_errors
from kmedist.readers.formats.text import TextPart, footer_of, sheet_of, sniff_text
from kmedist.readers.names import Names, folded
from kmedist.readers.options import ReadOptions
from kmedist.readers.sheets import Sheet, extra
from kmedist.readers.streams import check_swelling, check_whole, seekable

_FILTERS_LOCK = threading.Lock()


@dataclass
class WorksheetPart(TextPart):
    text: bytes

    @property
    def n_bytes(self) -> int:  # type: ignore[override]
        return len(self.text)

    def content(self) -> bytes:
        return self.text

    def lines_before(self) -> int:
        return self.dialect.first_line


def open_excel(file: File, options: ReadOptions, members: list[zipfile.ZipInfo]) -> Sheet:
    openpyxl, size = extra("openpyxl", "excel"), sum(each.file_size for each in members)
    check_swelling(file.name, size, file.size)
    check_whole(file.name, size)
    with (
        seekable(file) as content,
        file_errors(file.name, "an Excel workbook"),
        _openpyxl_silenced(),
    ):
        book = openpyxl.load_workbook(content, read_only=True, data_only=True, keep_links=False)
        sheet = book[_chosen(book, file.name, options)]
        lines = _as_lines(sheet, ".")
        own = replace(options, delimiter=",", earlier=options.earlier | {"decimal": None})
        dialect = sniff_text(b"".join(lines[:1000]).decode(), file.name, own)
        if dialect.decimal == ",":
            # Text cells have decimal commas, so a true number's point would pass for a thousands separator.
            lines = _as_lines(sheet, ",")
    text = b"".join(lines[dialect.first_line :])
    footer, doubts = footer_of(text[-(2**13) :], dialect, "utf-8", file.name)
    part = WorksheetPart(file.name, dialect, "utf-8", False, text[: len(text) - footer])
    return sheet_of(file.name, dialect, [part] if part.text else [], doubts, options)


@contextmanager
def _openpyxl_silenced() -> Iterator[None]:
    """It warns of styles and extensions that do not concern the values."""
    # The filters belong to the process, so threads that overlapped here would restore one another's.
    with _FILTERS_LOCK, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")
        yield


def _chosen(book: Any, name: str, options: ReadOptions) -> str:
    """The worksheet that is named, or the only one with data, or the only one with the columns asked for."""
    tops = {
        sheet.title: {
            folded(str(cell))
            for row in sheet.iter_rows(max_row=30, values_only=True)
            for cell in row
            if cell is not None
        }
        for sheet in book.worksheets
    }
    if options.entry is not None:
        if (found := Names(tops).find(options.entry)) is None:
            raise DataError(f"{name} has no worksheet {options.entry!r}, only {listing(tops)}.")
        return found
    merits = {title: len(cells & options.hints) for title, cells in tops.items() if cells}
    best = [title for title, merit in merits.items() if merit == max(merits.values())]
    if len(best) != 1:
        raise DataError(
            f"{name} has the worksheets {listing(best)}. Choose one with entry= (--entry), or save it on its own."
            if best
            else f"{name} is empty. Give a table."
        )
    return best[0]


def _as_lines(sheet: Any, point: str) -> list[bytes]:
    """A line for each row, so that a line's number is the row's."""

    def written(cell: Any) -> str:
        return (
            str(cell).replace(".", point)
            if isinstance(cell, float)
            else " ".join(str(cell).splitlines())
        )

    # The size that a file declares is often wrong.
    sheet.reset_dimensions()
    rows = [
        ["" if cell is None else written(cell) for cell in row]
        for row in sheet.iter_rows(values_only=True)
    ]
    width = max((j + 1 for row in rows for j, cell in enumerate(row) if cell), default=0)
    check_whole(sheet.title, width * len(rows))
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([*row, *[""] * width][:width] for row in rows)
    return text.getvalue().encode().splitlines(keepends=True)
