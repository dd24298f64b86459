"""Finding the totals and remarks at the end of a text table."""

import re

from kmedist.read.formats.delimited.dialect import Dialect
from kmedist.read.formats.delimited.records import WHITESPACE, Record, records
from kmedist.read.numbers import looks_numeric

# How much of the end of a file is searched.
TAIL_BYTES = 2**13
_MOST_LINES = 12
_TOTALS = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|average|mean):?", re.IGNORECASE)
_POSITIVE = re.compile(r"\d+(\.\d+)?")


def find_footer(
    tail: bytes, dialect: Dialect, encoding: str | None, name: str
) -> tuple[int, list[str]]:
    """How many bytes at the end of ``tail`` are a footer, and a warning for each of its lines."""
    # The first line may be cut off.
    lines = tail.splitlines(keepends=True)[1:][-_MOST_LINES:]
    rows = []
    for i, line in enumerate(lines):
        row = next(records(line.decode(encoding or "utf-8", "replace"), dialect.delimiter), None)
        if row is not None and not row.is_comment(len(dialect.columns)):
            rows.append((i, row))
    footer_start = len(lines)
    doubts = []
    while rows:
        i, row = rows.pop()
        ends_a_quote = lines[i].count(b'"') % 2 == 1
        above = [other for _, other in rows]
        if ends_a_quote or not (_is_total(row, above) or _is_remark(row, dialect)):
            break
        footer_start = i
        shown = " ".join(row.cells).strip()[:60]
        doubts.append(f"The line {shown!r} at the end of {name} was skipped as a footer.")
    return sum(map(len, lines[footer_start:])), doubts


def _is_total(row: Record, above: list[Record]) -> bool:
    """Whether a row begins with a word such as "Total" that is not a value in the rows above."""
    word = next(cell for cell in row.cells if cell)
    if not _TOTALS.fullmatch(word) or any(word in other.cells for other in above):
        return False
    return word.lower().startswith(("average", "mean")) or not _falls_short(row, above)


def _falls_short(row: Record, above: list[Record]) -> bool:
    """Say whether each of a row's numbers is too small to be a sum of the positive ones above."""
    rows = [other.cells for other in above if len(other.cells) == len(row.cells)]
    verdicts = []
    for j, cell in enumerate(row.cells):
        column = [cells[j] for cells in rows]
        if len(column) >= 3 and all(map(_POSITIVE.fullmatch, [cell, *column])):
            verdicts.append(float(cell) < sum(map(float, column)) / 2)
    return bool(verdicts) and all(verdicts) and all(row.cells)


def _is_remark(row: Record, dialect: Dialect) -> bool:
    """Whether a row is words that do not fill the table's width."""
    width = len(dialect.columns)
    if dialect.delimiter == WHITESPACE:
        return len(row.cells) != width and 2 * sum(map(looks_numeric, row.cells)) < len(row.cells)
    return row.reach == 1 and len(row.cells) < width and not looks_numeric(row.cells[0])
