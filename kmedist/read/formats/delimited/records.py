"""Delimited text, record by record. It is slow and thorough; ``parts.py`` has the fast way."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

# The delimiter that stands for any run of spaces and tabs.
WHITESPACE = " "
_COMMENT = re.compile(r"#(\s|#|$)")
_SPREADSHEET_ERRORS = ("#N/A", "#DIV/", "#VALUE!", "#NUM!", "#REF!")


class Record(NamedTuple):
    """A row of trimmed cells, which takes the lines ``start:stop``, counted from 0."""

    start: int
    stop: int
    cells: list[str]

    @property
    def n_filled(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def reach(self) -> int:
        return reach_of(self.cells)

    def is_comment(self, width: int | None = None) -> bool:
        """Whether a leading # marks a comment. A complete row may have an id such as #12."""
        first = self.cells[0]
        if not first.startswith("#") or first.startswith(_SPREADSHEET_ERRORS):
            return False
        return (
            bool(_COMMENT.match(first))
            or self.n_filled == 1
            or (width is not None and len(self.cells) != width)
        )


def reach_of(cells: Sequence[str]) -> int:
    """The number of cells, not counting empty ones at the end."""
    return next((i for i in range(len(cells), 0, -1) if cells[i - 1]), 0)


class BrokenRecordError(Exception):
    """A line that is no proper row. Whoever catches this knows the file."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(line, problem)
        self.line = line
        self.problem = problem


def records(text: str, delimiter: str, strict: bool = False) -> Iterator[Record]:
    """The records that hold anything.

    With ``strict``, a quote that swallows further lines by accident is an error.
    """
    lines = io.StringIO(text, newline="").readlines()
    if delimiter == WHITESPACE:
        lines = [line.replace("\t", " ").strip(" \r\n") + "\n" for line in lines]
    # An apostrophe or a quote in a comment must not open a field.
    lines = [line.replace('"', "") if _COMMENT.match(line) else line for line in lines]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    start = 0
    try:
        for raw_cells in reader:
            stop = reader.line_num
            if strict and (stop > start + 1 or (stop == len(lines) and '"' in lines[-1])):
                _check_quotes(lines[start:stop], delimiter)
            cells = [cell.strip() for cell in raw_cells]
            if any(cells):
                yield Record(start, stop, cells)
            start = stop
    except csv.Error as error:
        if strict:
            raise BrokenRecordError(
                start, f"a quote is never closed, or a field is too long ({error})"
            ) from None


def _check_quotes(lines: list[str], delimiter: str) -> None:
    """Raise ``csv.Error`` unless every quote closes at the end of its field."""
    list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
