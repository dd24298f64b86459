"""Working out from its first lines how a text table was saved."""

import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import islice, pairwise

from kmedist.errors import DataError, listing
from kmedist.readers.formats.records import WHITESPACE, Record, records
from kmedist.readers.names import column_names, folded, numbered_names
from kmedist.readers.numbers import MISSING, decimal_mark, is_grouped, looks_numeric, parse_number
from kmedist.readers.options import ReadOptions

# A tie goes to the earlier: a decimal comma splits rows as evenly as their semicolons do.
_DELIMITERS = "\t;|,"
_SAMPLE_RECORDS, _SAMPLE_CELLS = 200, 400
_DECLARED = re.compile(r'"?sep=(.)"?[,;\t]*(\r\n|\r|\n)', re.IGNORECASE)
_RULE = re.compile(r"[-–—=:]*")
_UNIT = re.compile(
    r"|[\[(].*[\])]|units?:?|[-%‰°#/]|°[CF]|a\.?u\.?|counts?|mag|deg|rad|px|ppm|min|sec|years?|days?"
    r"|[kMGcmµμunp]?(m|g|s|L|l|V|A|W|Hz|Pa|mol|M|K|N|J|h)[23²³]?(/\w+)?"
)


@dataclass
class Dialect:
    """Data starts on line ``first_line``, counted from 0. ``header`` is the header's cells, if there is one."""

    delimiter: str
    decimal: str | None
    columns: tuple[str, ...]
    first_line: int
    header: list[str] | None = None
    notes: list[str] = field(default_factory=list)


def sniff(text: str, name: str, options: ReadOptions) -> Dialect:
    """``text`` is whole lines from the start of a file."""
    declared = _DECLARED.match(text)
    delimiter = options.delimiter or (
        declared[1] if declared and declared[1] in _DELIMITERS else _delimiter(text)
    )
    rows = [
        row
        for row in _sample(text, delimiter, options.header or 0)
        if not (declared and row.first == 0)
    ]
    body = [row for row in rows if not row.is_comment() and row.first >= (options.header or 0)]
    if not body and not options.header:
        raise DataError(f"{name} is empty, or holds only comments. Give a table.")
    width = _usual_width(body)[0]
    complete = [row for row in body if len(row.cells) == width]
    typical = complete[len(complete) // 2 :][-max(3, _SAMPLE_CELLS // max(1, width)) :]
    numeric = [j for j in range(width) if _is_numeric([row.cells[j] for row in typical])]
    header = _find_header(rows, typical, numeric, name, options)
    if header is not None:
        later = [row for row in body if row.first >= header.last]
        units = later[0] if len(later) > 1 and _is_units(later[0], numeric, width) else None
        first_line = (units or header).last
    else:
        is_told = options.header == 0
        first = next(
            (row for row in body if _is_data(row, numeric) or (is_told and row.filled == width)),
            body[0],
        )
        units, first_line = None, first.first
    typical = [row for row in typical if row.first >= first_line]
    cells = header and _uncommented(header, width)
    columns = _names(cells, typical, width if typical else len(cells or ()), name, options)
    notes = (
        []
        if header or options.names
        else [f"There is no header, so the columns are c1 to c{width}."]
    )
    above = [row for row in body if row.first < (header.first if header else first_line)]
    notes += ["Title lines above the table were skipped."] * bool(above)
    notes += ["A line of units was skipped."] * bool(units)
    decimal = options.decimal or _decimal(
        [row for row in complete if row.first >= first_line],
        numeric,
        delimiter,
        name,
        options.earlier.get("decimal"),
    )
    return Dialect(delimiter, decimal, columns, first_line, cells, notes)


def _sample(text: str, delimiter: str, skipping: int = 0) -> list[Record]:
    rows, count = [], 0
    for row in records(text, delimiter):
        rows.append(row)
        if (
            count := count + (row.first >= skipping and not row.cells[0].startswith("#"))
        ) == _SAMPLE_RECORDS:
            break
    return rows


def _usual_width(rows: list[Record]) -> tuple[int, int]:
    """The commonest number of fields in the later rows, and how many rows have it in all."""
    later = Counter(len(row.cells) for row in rows[len(rows) // 3 :])
    every = Counter(len(row.cells) for row in rows)
    width = max(later, key=lambda each: (later[each], every[each], each), default=0)
    return width, every[width]


def _delimiter(text: str) -> str:
    def usual(mark: str) -> tuple[int, int, list[Record]]:
        rows = [row for row in _sample(text, mark) if not row.is_comment()]
        return *_usual_width(rows), rows

    found = {mark: usual(mark) for mark in _DELIMITERS if mark in text}
    best = max(
        (mark for mark in found if found[mark][0] > 1),
        key=lambda mark: found[mark][1],
        default=None,
    )
    if (
        best is not None
        and found[best][1] == len(found[best][2])
        and (best != "\t" or " " not in text)
    ):
        return best
    width, count, rows = usual(WHITESPACE)
    if best is None:
        # A title or a header may show the delimiter of a table that has no rows.
        return (
            WHITESPACE if width > 1 and not (found and len(rows) == 1) else next(iter(found), ",")
        )
    if width < 2 or count <= found[best][1] or best in ";|":
        return best
    # Spaces fit more lines. But they may lie within cells, unless every comma is within a number.
    tokens = [cell for row in rows[len(rows) // 2 :] for cell in row.cells]
    if best == ",":
        return (
            WHITESPACE
            if all(parse_number(each, ",") is not None for each in tokens if "," in each)
            else best
        )
    tabbed = [cell for row in found[best][2][len(rows) // 2 :] for cell in row.cells]
    return (
        best
        if any(" " in cell and not all(map(looks_numeric, cell.split())) for cell in tabbed)
        else WHITESPACE
    )


def _is_numeric(cells: list[str]) -> bool:
    present = [cell for cell in cells if cell not in MISSING]
    return 2 * sum(map(looks_numeric, present)) >= len(present) > 0


def _numbers_and_words(row: Record, numeric: list[int]) -> tuple[int, int]:
    present = [row.cells[j] for j in numeric if j < len(row.cells) and row.cells[j] not in MISSING]
    numbers = sum(map(looks_numeric, present))
    return numbers, len(present) - numbers


def _is_data(row: Record, numeric: list[int]) -> bool:
    numbers, words = _numbers_and_words(row, numeric)
    gaps = not words and any(
        not _RULE.fullmatch(row.cells[j]) for j in numeric if j < len(row.cells)
    )
    return (
        not row.is_comment() and (numbers > words or gaps) and 2 * len(row.cells) > numeric[-1] + 1
    )


def _is_units(row: Record, numeric: list[int], width: int) -> bool:
    """Strictly judged, since a first row with a stray word must not pass for one."""
    if all(map(_RULE.fullmatch, row.cells)):
        return True
    if not (words := _numbers_and_words(row, numeric)[1]) or _numbers_and_words(row, numeric)[0]:
        return False
    others = [cell for j, cell in enumerate(row.cells) if j not in numeric]
    no_ids = bool(others) and all(cell in ("", "-") for cell in others)
    return all(_UNIT.fullmatch(cell) for cell in row.cells) or (no_ids and words > 1)


def _uncommented(row: Record, width: int) -> list[str]:
    first, *rest = row.cells
    if not first.startswith("#") or (first == "#" and len(row.cells) == width):
        return row.cells
    return [first.lstrip("# "), *rest] if first.strip("# ") else rest


def _start_of_data(rows: list[Record], numeric: list[int], width: int) -> int:
    """Lines such as "Run,3,," are no data if the first of the fullest lines is one of names, and comes below them."""
    data = [i for i, row in enumerate(rows) if _is_data(row, numeric) and len(row.cells) == width]
    if not data:
        return len(rows)
    most = max(rows[i].filled for i in data)
    top = next(i for i, row in enumerate(rows) if row.filled >= most and not row.is_comment())
    is_names = _numbers_and_words(rows[top], numeric) == (0, len(numeric)) and len(numeric) > 1
    return next((i for i in data if i > top), data[0]) if is_names else data[0]


def _find_header(
    rows: list[Record], typical: list[Record], numeric: list[int], name: str, options: ReadOptions
) -> Record | None:
    if options.header is not None:
        found = next((row for row in rows if row.first == options.header - 1), None)
        if found is None and options.header:
            raise DataError(
                f"{name} has nothing on line {options.header}. Check header (--header)."
            )
        return found
    width, hints = len(typical[0].cells), options.hints
    start = _start_of_data(rows, numeric, width)

    def as_names(row: Record) -> Record:
        return row._replace(cells=_uncommented(row, width))

    def merit(row: Record) -> tuple[int, bool, int]:
        names = as_names(row)
        fits = len(names.cells) >= width >= names.reach
        return (
            len(hints.intersection(map(folded, names.cells))) * (fits or not row.is_comment()),
            fits,
            names.filled,
        )

    if hinted := [
        row
        for row in rows[: start + 1]
        if merit(row)[0] and as_names(row).filled >= min(2, width - 1)
    ]:
        return max(hinted, key=merit)
    if not numeric:
        full = [row for row in rows if not row.is_comment() and len(row.cells) == width]
        return None if options.names else max(full[:10], key=lambda row: row.filled)
    above = [
        row
        for row in rows[:start]
        if not row.is_comment() and 2 * row.filled >= min(width, 4) - (width < 3)
    ]
    fitting = [
        row for row in above if len(row.cells) >= width >= row.reach and 2 * row.filled >= width
    ]
    if fitting:
        best = _best_header(fitting, numeric, name)
        later = [row for row in rows[start:] if len(row.cells) == width and _is_data(row, numeric)]
        recurs = any(
            best.cells[j] == row.cells[j] != ""
            for j in set(range(width)) - set(numeric)
            for row in later
        )
        if recurs or (options.names and _numbers_and_words(best, numeric)[0]):
            raise _header_or_data(best, name)
        return best
    comments = [
        row
        for row in rows[:start]
        if row.is_comment() and as_names(row).filled == width == as_names(row).reach
    ]
    if comments := [row for row in comments if not _is_data(as_names(row), numeric)]:
        return _best_header(
            comments[-2:] if _is_units(as_names(comments[-1]), numeric, width) else comments[-1:],
            [],
            name,
        )
    if start < len(rows) and _has_numbers_for_names(rows[start], typical, numeric, name):
        return rows[start]
    return above[-1] if above else None


def _best_header(rows: list[Record], numeric: list[int], name: str) -> Record:
    """Among full lines of words. Group names repeat, and units are told by their look."""
    rows = [
        rows[0],
        *(
            row
            for row in rows[1:]
            if not all(_UNIT.fullmatch(cell.strip("# ")) for cell in row.cells)
        ),
    ]
    most = max(len(set(row.cells) - {""}) for row in rows)
    best = [row for row in rows if len(set(row.cells) - {""}) == most]
    rivals = [
        row for row in best[:-1] if row.last == best[-1].first and row.cells != best[-1].cells
    ]
    if rivals:
        raise DataError(
            f"In {name}, the header could be line {rivals[0].first + 1} ({listing(rivals[0].cells, 3)}) or line "
            f"{best[-1].first + 1} ({listing(best[-1].cells, 3)}). Say which, with header= (--header LINE)."
        )
    return best[-1]


def _has_numbers_for_names(
    first: Record, typical: list[Record], numeric: list[int], name: str
) -> bool:
    """Such as 0, 1, 2 from pandas, or wavelengths. Where that cannot be told from data, the user is asked."""

    def values(row: Record) -> list[float]:
        parsed = (parse_number(row.cells[j], ".") for j in numeric)
        return [each for each in parsed if each is not None]

    def is_monotonic(numbers: list[float]) -> bool:
        return len({(b > a) - (b < a) for a, b in pairwise(numbers)} | {0}) == 2 and len(
            set(numbers)
        ) == len(numbers)

    own, others = values(first), [values(row) for row in typical if row is not first]
    has_words, stands_out = (
        _numbers_and_words(first, numeric)[1],
        is_monotonic(own) and not any(map(is_monotonic, others)),
    )
    only_whole = all(each % 1 == 0 for each in own) and any(
        each % 1 for row in others for each in row
    )
    counts_up = len(own) > 1 and own == list(range(len(own)))
    if (has_words and (stands_out or counts_up)) or (
        counts_up and (only_whole or not first.cells[0])
    ):
        return True
    if has_words or (others and stands_out and (len(own) >= 10 or (len(own) >= 3 and only_whole))):
        raise _header_or_data(first, name)
    return False


def _header_or_data(row: Record, name: str) -> DataError:
    return DataError(
        f"In {name}, line {row.first + 1} ({listing(row.cells, 4)}) could be a header or a row of data. "
        f"Say which, with header= (--header {row.first + 1}, or --header 0 for none)."
    )


def _names(
    header: list[str] | None, rows: list[Record], width: int, name: str, options: ReadOptions
) -> tuple[str, ...]:
    used = sorted(row.reach for row in rows)[len(rows) // 2] if rows else 0
    if options.names is not None:
        if header and sorted(column_names(header)) == sorted(options.names):
            return column_names(header)
        if not used <= len(options.names) <= width:
            raise DataError(
                f"The rows of {name} have {width} fields, but {len(options.names)} names were given."
            )
        return column_names([*options.names, *[""] * (width - len(options.names))])
    if header is None:
        return numbered_names(width)
    count = Record(0, 0, header).reach
    if options.row_names and (count + 1 == used or len(header) + 1 == width) and count < width:
        header, count = ["row_names", *header], count + 1
    if count < used or count > width:
        remedy = (
            "If the first field is R's row names, pass row_names=True (--row-names); otherwise name"
        )
        fields = width if count > width else used
        raise DataError(
            f"The header of {name} has {count} name{'s' * (count != 1)}, but its rows have {fields} fields. "
            f"{remedy if count + 1 == used else 'Name'} every column with names= (--names), or check --delimiter."
        )
    return column_names([*header, *[""] * width][:width])


def _decimal(
    rows: list[Record], numeric: list[int], delimiter: str, name: str, earlier: str | None
) -> str | None:
    """``earlier`` is the mark that was given for earlier data."""
    cells = list(islice((row.cells[j] for row in rows for j in numeric), 20 * _SAMPLE_CELLS))
    if not any("," in cell for cell in cells):
        cells = cells if delimiter == ";" or earlier else cells[:8]
    if mark := decimal_mark(cells):
        return mark
    if earlier == "," == delimiter and (
        dotted := [cell for cell in cells if is_grouped(cell, ".")]
    ):
        raise _decimals_or_thousands(dotted[0], name)
    if earlier or delimiter != ";":
        return earlier
    # Semicolons are the sign of a locale that has decimal commas, and may put points between thousands.
    if any(is_grouped(cell, ",") for cell in cells):
        return ","
    for column in zip(*([row.cells[j] for j in numeric] for row in rows), strict=True):
        dotted = [cell for cell in column if is_grouped(cell, ".")]
        if dotted and any(re.fullmatch(r"-?\d{1,3}", cell) for cell in column):
            raise _decimals_or_thousands(dotted[0], name)
    return None


def _decimals_or_thousands(cell: str, name: str) -> DataError:
    return DataError(
        f"In {name}, the point in {cell!r} could mark decimals or thousands. Say which mark is the "
        "decimal one, with decimal= (--decimal . or --decimal ,)."
    )
