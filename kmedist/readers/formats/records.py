"""Delimited text, record by record. It is slow and thorough; ``text.py`` has the fast way."""

import csv
import io
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kmedist.errors import DataError

WHITESPACE = " "
_COMMENT = re.compile(r"#(\s|#|$)")


class Record(NamedTuple):
    """It takes the lines ``first:last``, counted from 0. Its cells are trimmed."""

    first: int
    last: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def reach(self) -> int:
        """How many cells it has, but for empty ones at its end."""
        return next((i for i in range(len(self.cells), 0, -1) if self.cells[i - 1]), 0)

    def is_comment(self, width: int | None = None) -> bool:
        """A row that is complete may have an id such as #12."""
        start = self.cells[0]
        if not start.startswith("#") or start.startswith(
            ("#N/A", "#DIV/", "#VALUE!", "#NUM!", "#REF!")
        ):
            return False
        return (
            bool(_COMMENT.match(start))
            or self.filled == 1
            or (width is not None and len(self.cells) != width)
        )


class BrokenRecordError(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(line, problem)
        self.line, self.problem = line, problem


def records(text: str, delimiter: str, strict: bool = False) -> Iterator[Record]:
    """Those that hold anything. With ``strict``, a quote that swallows further lines by accident is an error."""
    lines = io.StringIO(text, newline="").readlines()
    if delimiter == WHITESPACE:
        lines = [line.replace("\t", " ").strip(" \r\n") + "\n" for line in lines]
    # An apostrophe or a quote in a comment must not open a field.
    lines = [line.replace('"', "") if _COMMENT.match(line) else line for line in lines]
    reader, first = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
    try:
        for cells in reader:
            if strict and (
                reader.line_num > first + 1 or (reader.line_num == len(lines) and '"' in lines[-1])
            ):
                list(
                    csv.reader(
                        lines[first : reader.line_num],
                        delimiter=delimiter,
                        skipinitialspace=True,
                        strict=True,
                    )
                )
            if any(cells := [cell.strip() for cell in cells]):
                yield Record(first, reader.line_num, cells)
            first = reader.line_num
    except csv.Error as error:
        if strict:
            raise BrokenRecordError(
                first, f"a quote is never closed, or a field is too long ({error})"
            ) from None


def single_spaced(content: bytes) -> bytes:
    """With one space between fields, and none around them. Quoted text is left alone."""
    raw = np.frombuffer(content, np.uint8)
    blank, ending = (raw == 32) | (raw == 9), (raw == 10) | (raw == 13)
    if b'"' in content:
        blank &= ~np.logical_xor.accumulate(raw == 34)
    kept = ~(blank & np.r_[True, (blank | ending)[:-1]])
    raw, blank, ending = np.where(blank, np.uint8(32), raw)[kept], blank[kept], ending[kept]
    return raw[~(blank & np.r_[ending[1:], True])].tobytes()


def decoded(content: bytes, encoding: str | None, name: str) -> str:
    """Without an encoding, text that is not UTF-8 is taken for Windows-1252."""
    for candidate in [encoding] if encoding else ["utf-8", "cp1252"]:
        try:
            return content.decode(candidate)
        except UnicodeError:
            continue
    raise DataError(
        f"{name} is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}, nor of any other known format. "
        "If it is text, name its encoding (--encoding)."
    )
