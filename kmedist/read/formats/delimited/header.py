"""Finding the header among the first lines of a text table, past titles, comments and units."""

import re
from dataclasses import dataclass
from itertools import pairwise

from kmedist.errors import DataError, listing
from kmedist.read.formats.delimited.records import Record
from kmedist.read.names import folded
from kmedist.read.numbers import MISSING, looks_numeric, parse_number
from kmedist.read.options import ReadOptions

_RULE = re.compile(r"[-–—=:]*")
_UNIT = re.compile(
    r"|[\[(].*[\])]|units?:?|[-%‰°#/]|°[CF]|a\.?u\.?|counts?|mag|deg|rad|px|ppm|min|sec|years?"
    r"|days?|[kMGcmµμunp]?(m|g|s|L|l|V|A|W|Hz|Pa|mol|M|K|N|J|h)[23²³]?(/\w+)?"
)


@dataclass(frozen=True)
class RowProfile:
    """What a table's rows of data look like, against which its first lines are compared."""

    width: int
    # Complete rows from well below the start.
    typical: list[Record]
    # The positions of the columns that hold numbers.
    numeric: list[int]

    def count_numbers_and_words(self, row: Record) -> tuple[int, int]:
        """How many of a row's cells in the numeric columns are numbers, and how many are words."""
        present = [cell for cell in self._numeric_cells(row) if cell not in MISSING]
        n_numbers = sum(map(looks_numeric, present))
        return n_numbers, len(present) - n_numbers

    def _numeric_cells(self, row: Record) -> list[str]:
        return [row.cells[j] for j in self.numeric if j < len(row.cells)]

    def is_data(self, row: Record) -> bool:
        """Whether a row has mostly numbers where they belong, or else only missing values."""
        n_numbers, n_words = self.count_numbers_and_words(row)
        has_gaps = not n_words and not all(map(_RULE.fullmatch, self._numeric_cells(row)))
        return (
            not row.is_comment()
            and (n_numbers > n_words or has_gaps)
            and 2 * len(row.cells) > self.numeric[-1] + 1
        )

    def is_units(self, row: Record) -> bool:
        """Whether a row is units or a rule. A first row with a stray word must not pass for one."""
        if all(map(_RULE.fullmatch, row.cells)):
            return True
        n_numbers, n_words = self.count_numbers_and_words(row)
        if n_numbers or not n_words:
            return False
        others = [cell for j, cell in enumerate(row.cells) if j not in self.numeric]
        has_no_ids = bool(others) and all(cell in ("", "-") for cell in others)
        return all(map(_UNIT.fullmatch, row.cells)) or (has_no_ids and n_words > 1)

    def uncommented(self, row: Record) -> Record:
        """The row without a leading #, unless that is the name of a column."""
        first, *rest = row.cells
        if not first.startswith("#") or (first == "#" and len(row.cells) == self.width):
            return row
        return row._replace(cells=[first.lstrip("# "), *rest] if first.strip("# ") else rest)

    def fits(self, row: Record) -> bool:
        """Whether a row has a cell for every column, and nothing beyond them."""
        return len(row.cells) >= self.width >= row.reach


def find_header(
    rows: list[Record], profile: RowProfile, name: str, options: ReadOptions
) -> Record | None:
    """The record that names the columns, or None. Where there is doubt, the user is asked."""
    if options.header is not None:
        return _header_on_line(rows, options.header, name)
    start = _start_of_data(rows, profile)
    hinted = _hinted_header(rows[: start + 1], profile, options.hints)
    if hinted is not None:
        return hinted
    width = profile.width
    if not profile.numeric:
        if options.names:
            return None
        complete = [row for row in rows if not row.is_comment() and len(row.cells) == width]
        return max(complete[:10], key=lambda row: row.n_filled)

    fewest_filled = 1 if width < 3 else 2
    above = [row for row in rows[:start] if not row.is_comment() and row.n_filled >= fewest_filled]
    fitting = [row for row in above if profile.fits(row) and 2 * row.n_filled >= width]
    if fitting:
        header = _best_header(fitting, name)
        n_numbers, _ = profile.count_numbers_and_words(header)
        if _recurs_in_data(header, rows[start:], profile) or (options.names and n_numbers):
            raise _header_or_data(header, name)
        return header
    commented = _commented_header(rows[:start], profile, name)
    if commented is not None:
        return commented
    if start < len(rows) and _has_numbers_for_names(rows[start], profile, name):
        return rows[start]
    return above[-1] if above else None


def _header_on_line(rows: list[Record], line: int, name: str) -> Record | None:
    """The record on a line, counted from 1. Line 0 means that there is no header."""
    if line == 0:
        return None
    for row in rows:
        if row.start == line - 1:
            return row
    raise DataError(f"{name} has nothing on line {line}. Check header (--header).")


def _start_of_data(rows: list[Record], profile: RowProfile) -> int:
    """The position of the first row of data.

    Lines such as "Run,3,," are no data if the first of the fullest lines is one of names, and
    comes below them.
    """
    data = [
        i for i, row in enumerate(rows) if profile.is_data(row) and len(row.cells) == profile.width
    ]
    if not data:
        return len(rows)
    most = max(rows[i].n_filled for i in data)
    fullest = next(i for i, row in enumerate(rows) if row.n_filled >= most and not row.is_comment())
    n_numeric = len(profile.numeric)
    if n_numeric > 1 and profile.count_numbers_and_words(rows[fullest]) == (0, n_numeric):
        return next((i for i in data if i > fullest), data[0])
    return data[0]


def _hinted_header(rows: list[Record], profile: RowProfile, hints: frozenset[str]) -> Record | None:
    """The row with the most of the column names that the options mention, if any has one."""
    candidates = []
    for row in rows:
        names = profile.uncommented(row)
        fits = profile.fits(names)
        if row.is_comment() and not fits:
            continue
        n_hints = len(hints.intersection(map(folded, names.cells)))
        if n_hints and names.n_filled >= min(2, profile.width - 1):
            candidates.append(((n_hints, fits, names.n_filled), row))
    if not candidates:
        return None
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _recurs_in_data(header: Record, rows: list[Record], profile: RowProfile) -> bool:
    """Whether a supposed name is also a value of its text column, as an id would be."""
    text_columns = set(range(profile.width)) - set(profile.numeric)
    return any(
        header.cells[j] == row.cells[j] != "" and profile.is_data(row)
        for row in rows
        if len(row.cells) == profile.width
        for j in text_columns
    )


def _commented_header(rows: list[Record], profile: RowProfile, name: str) -> Record | None:
    """The last comment with a word for every column, or the one before it if that is units."""
    comments = []
    for row in rows:
        names = profile.uncommented(row)
        is_full = names.n_filled == profile.width == names.reach
        if row.is_comment() and is_full and not profile.is_data(names):
            comments.append(row)
    if not comments:
        return None
    if profile.is_units(profile.uncommented(comments[-1])):
        return _best_header(comments[-2:], name)
    return comments[-1]


def _best_header(rows: list[Record], name: str) -> Record:
    """Choose among full lines of words. Group names repeat, and units are told by their look."""

    def looks_like_units(row: Record) -> bool:
        return all(_UNIT.fullmatch(cell.strip("# ")) for cell in row.cells)

    def n_distinct(row: Record) -> int:
        return len(set(row.cells) - {""})

    rows = [rows[0], *(row for row in rows[1:] if not looks_like_units(row))]
    most = max(map(n_distinct, rows))
    *earlier, best = [row for row in rows if n_distinct(row) == most]
    for rival in earlier:
        if rival.stop == best.start and rival.cells != best.cells:
            raise DataError(
                f"In {name}, the header could be line {rival.start + 1} "
                f"({listing(rival.cells, 3)}) or line {best.start + 1} ({listing(best.cells, 3)}). "
                "Say which, with header= (--header LINE)."
            )
    return best


def _has_numbers_for_names(first: Record, profile: RowProfile, name: str) -> bool:
    """Whether a first row of numbers is a header, such as 0, 1, 2 from pandas, or wavelengths."""

    def numbers_of(row: Record) -> list[float]:
        parsed = (parse_number(row.cells[j], ".") for j in profile.numeric)
        return [number for number in parsed if number is not None]

    numbers = numbers_of(first)
    others = [numbers_of(row) for row in profile.typical if row is not first]
    _, n_words = profile.count_numbers_and_words(first)
    alone_is_monotonic = _is_monotonic(numbers) and not any(map(_is_monotonic, others))
    others_have_fractions = any(number % 1 for row in others for number in row)
    alone_is_whole = others_have_fractions and all(number % 1 == 0 for number in numbers)
    counts_up = len(numbers) > 1 and numbers == list(range(len(numbers)))
    if n_words and (alone_is_monotonic or counts_up):
        return True
    if counts_up and (alone_is_whole or not first.cells[0]):
        return True
    is_unlikely_by_chance = len(numbers) >= 10 or (len(numbers) >= 3 and alone_is_whole)
    if n_words or (others and alone_is_monotonic and is_unlikely_by_chance):
        raise _header_or_data(first, name)
    return False


def _is_monotonic(numbers: list[float]) -> bool:
    """Whether two or more numbers rise, or fall, at every step."""
    steps = list(pairwise(numbers))
    return bool(steps) and (all(a < b for a, b in steps) or all(a > b for a, b in steps))


def _header_or_data(row: Record, name: str) -> DataError:
    line = row.start + 1
    return DataError(
        f"In {name}, line {line} ({listing(row.cells, 4)}) could be a header or a row of data. "
        f"Say which, with header= (--header {line}, or --header 0 for none)."
    )
