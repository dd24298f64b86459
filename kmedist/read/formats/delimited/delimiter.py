"""Telling the delimiter of a text table from its first lines."""

from collections import Counter
from typing import NamedTuple

from kmedist.read.formats.delimited.records import WHITESPACE, Record, records
from kmedist.read.numbers import looks_numeric, parse_number

# A tie goes to the earlier: a decimal comma splits rows as evenly as their semicolons do.
DELIMITERS = "\t;|,"
_SAMPLE_RECORDS = 200


def first_records(text: str, delimiter: str, from_line: int = 0) -> list[Record]:
    """The first records. Comments, and those above ``from_line``, are extra to the sample."""
    rows = []
    count = 0
    for row in records(text, delimiter):
        rows.append(row)
        if row.start >= from_line and not row.cells[0].startswith("#"):
            count += 1
        if count == _SAMPLE_RECORDS:
            break
    return rows


def usual_width(rows: list[Record]) -> int:
    """The commonest number of fields in the later rows, which are past any titles."""
    later = Counter(len(row.cells) for row in rows[len(rows) // 3 :])
    overall = Counter(len(row.cells) for row in rows)
    return max(later, key=lambda width: (later[width], overall[width], width), default=0)


class _Split(NamedTuple):
    """The rows that a delimiter gives, their usual width, and how many have that width."""

    rows: list[Record]
    width: int
    n_regular: int


def _split(text: str, delimiter: str) -> _Split:
    rows = [row for row in first_records(text, delimiter) if not row.is_comment()]
    width = usual_width(rows)
    return _Split(rows, width, sum(len(row.cells) == width for row in rows))


def guess_delimiter(text: str) -> str:
    """The mark that splits the most lines into the same number of fields."""
    splits = {mark: _split(text, mark) for mark in DELIMITERS if mark in text}
    candidates = [mark for mark, split in splits.items() if split.width > 1]
    if not candidates:
        spaced = _split(text, WHITESPACE)
        # A title or a header may show the delimiter of a table that has no rows.
        is_lone_header = bool(splits) and len(spaced.rows) == 1
        return WHITESPACE if spaced.width > 1 and not is_lone_header else next(iter(splits), ",")
    best = max(candidates, key=lambda mark: splits[mark].n_regular)
    split = splits[best]
    if split.n_regular == len(split.rows) and (best != "\t" or " " not in text):
        return best
    spaced = _split(text, WHITESPACE)
    if spaced.width < 2 or spaced.n_regular <= split.n_regular or best in ";|":
        return best
    # Spaces fit more lines, but they may lie within cells.
    middle = len(spaced.rows) // 2
    if best == ",":
        cells = [cell for row in spaced.rows[middle:] for cell in row.cells if "," in cell]
        are_decimal_commas = all(parse_number(cell, ",") is not None for cell in cells)
        return WHITESPACE if are_decimal_commas else best
    cells = [cell for row in split.rows[middle:] for cell in row.cells if " " in cell]
    are_spaced_numbers = all(looks_numeric(word) for cell in cells for word in cell.split())
    return WHITESPACE if are_spaced_numbers else best
