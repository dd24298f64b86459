"""Finding the header of a table without types, among titles, comments, group names and units.

The rows well below the start show which columns hold numbers. The header is among the rows above
the first that has numbers there. It may take several rows, of which one gives the names.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice, pairwise

from kmedist.data.spelling import MISSING
from kmedist.errors import DataError, listing
from kmedist.read.formats.text_rows import Record, commented_out_warnings, reach_of, shape_of
from kmedist.read.names import column_names, folded, numbered_names
from kmedist.read.numbers import (
    are_mostly_numbers,
    decimal_mark,
    is_grouped,
    looks_numeric,
    parse_number,
)
from kmedist.read.raw_table import FormatOptions, Part, RawTable

# The layout is told from so many rows, not counting comments.
SAMPLE_ROWS = 200

_SAMPLE_FIELDS = 400
# In a narrower table, a line such as "Exported,today" could pass for the header.
_MIN_WIDTH_BEYOND_TITLES = 4
_RULE = re.compile(r"[-–—=:]*")
_SIMPLE_UNIT = (
    r"[kMGdcmµμunp]?(m|g|s|S|L|l|V|A|W|Wh|Hz|Pa|bar|mol|M|K|N|Nm|J|h|Ω|[Oo]hm|T)|min|sec|rad|px"
    r"|deg( ?[CF])?|[°º] ?[CF]?|pixels?|microns?|counts?|cells|years?|days?|U|IU"
    r"|(?i:celsius|fahrenheit|kelvin|percent|(degree|second|minute|hour|meter|metre|gram)s?)"
)
_UNIT = re.compile(
    r"|[\[(].*[\])]|[Uu]nits?:?|[-%‰#/]|% ?RH|a\.?u\.?|mag|pp[mb]|[rb]pm|psi|dB|mmHg|lux|[Vv]olts?"
    r"|(?i:(yyyy|yy|mm|dd|hh|ss)([-/.: T]+(yyyy|yy|mm|dd|hh|ss|[sf0]+))+)"
    rf"|({_SIMPLE_UNIT})(\^?[23²³])?([/*·]\w+(\^-?\d)?)*|(1|10\^\d+)?/[^\W\d]\w*"
)
# Databases and some loggers give each column's type where others give its unit.
_TYPE = re.compile(r"(?i)(u?int(eger)?|float|double|real|long|num(ber|eric)|decimal)\d*")
# What people write in place of a reading. A first row of these is data, and no row of units.
_NO_READING = re.compile(r"(?i)[<>].*|n[./]?d\.?|b[dq]l|lo[dq]|err(or)?|fail(ed)?|missing|unknown")


@dataclass
class TextLayout:
    """Where the data of a table without types begins, and what its columns are called."""

    columns: tuple[str, ...]
    # The line on which the data starts, counted from 0.
    first_line: int
    # The fields of the header's rows as they are written. The one that gives the names is first.
    header_rows: list[list[str]]
    # None if the first rows do not show it.
    decimal: str | None
    notes: list[str] = field(default_factory=list)
    warnings: list[tuple[str, str]] = field(default_factory=list)

    def to_table(self, name: str, parts: list[Part], options: FormatOptions) -> RawTable:
        """Make the table whose rows are in these parts."""
        return RawTable(
            name,
            self.columns,
            parts,
            is_typed=False,
            ignored={"row_names": "row names"} if options.row_names else {},
            has_header=bool(self.header_rows) or options.names is not None,
            notes=self.notes,
            warnings=self.warnings,
        )


def find_layout(
    rows: list[Record], name: str, options: FormatOptions, delimiter: str | None = None
) -> TextLayout:
    """Tell a table's layout from its first rows, where the options leave it open.

    ``delimiter`` is that of a text file, which is a hint of its decimal mark.
    """
    body = [row for row in rows if not row.is_comment() and row.start >= (options.header or 0)]
    if not body and not options.header:
        raise DataError(f"{name} is empty, or holds only comments. Give a table.")
    profile = _RowProfile(body)
    width = profile.width
    found = _find_header_row(rows, profile, name, options)
    notes = []
    if found is None:
        header = None
        first_line = _first_row_of_data(body, profile, options).start
        if not options.names:
            notes.append(f"There is no header, so the columns are c1 to c{width}.")
    else:
        header = _whole_header(found, rows, profile, name, options)
        first_line = header.rows[-1].stop
    if any(row.start < (header.main.start if header else first_line) for row in body):
        notes.append("Title lines above the table were skipped.")
    if header and header.main is not header.rows[-1]:
        notes.append(
            f"Line {header.main.start + 1} names the columns. The units or further names below it, "
            f"down to line {first_line}, were skipped."
        )

    names = header.names if header else None
    typical = [row for row in profile.typical if row.start >= first_line]
    columns = _column_names(names, typical, width if typical else len(names or ()), name, options)
    data = [row for row in profile.complete if row.start >= first_line]
    decimal = options.decimal
    if decimal is None:
        earlier = options.earlier.get("decimal") if delimiter else None
        decimal = _guess_decimal(data, profile.numeric, delimiter, name, earlier)
    header_rows = [row.fields for row in (header.main, *header.rows)] if header else []
    warnings = commented_out_warnings(data, name)
    return TextLayout(columns, first_line, header_rows, decimal, notes, warnings)


def usual_width(rows: list[Record]) -> int:
    """Return the commonest number of fields in the later rows, which are past any titles."""
    later = Counter(len(row.fields) for row in rows[len(rows) // 3 :])
    overall = Counter(len(row.fields) for row in rows)
    return max(later, key=lambda width: (later[width], overall[width], width), default=0)


class _RowProfile:
    """What a table's rows of data look like, against which its first rows are compared."""

    def __init__(self, rows: list[Record]) -> None:
        self.width = usual_width(rows)
        self.complete = [row for row in rows if len(row.fields) == self.width]
        # The last few complete rows, which are well below any header.
        n_typical = max(3, _SAMPLE_FIELDS // max(1, self.width))
        self.typical = self.complete[len(self.complete) // 2 :][-n_typical:]
        # In a very short table they may still be the header's, which a row of units shows.
        for i, row in enumerate(self.typical[:-1] if len(self.complete) < 10 else ()):
            if _is_all_units(row) and any(map(looks_numeric, self.typical[i + 1].fields)):
                self.typical = self.typical[i + 1 :]
                break
        # The positions of the columns that hold numbers, and of the others.
        self.numeric = [j for j in range(self.width) if self._holds_numbers(j)]
        self.textual = sorted(set(range(self.width)) - set(self.numeric))

    def _holds_numbers(self, column: int) -> bool:
        fields = (row.fields[column] for row in self.typical)
        return are_mostly_numbers([field for field in fields if field not in MISSING])

    def _numeric_fields(self, row: Record) -> list[str]:
        return [row.fields[j] for j in self.numeric if j < len(row.fields)]

    def numbers_and_words(self, row: Record) -> tuple[list[str], list[str]]:
        """Divide the fields that a row has in the numeric columns into numbers and words."""
        numbers: list[str] = []
        words: list[str] = []
        for value in self._numeric_fields(row):
            if value not in MISSING:
                (numbers if looks_numeric(value) else words).append(value)
        return numbers, words

    def is_data(self, row: Record) -> bool:
        """Say whether a row has mostly numbers where they belong, or else only missing values."""
        numbers, words = self.numbers_and_words(row)
        has_gaps = not words and not all(map(_RULE.fullmatch, self._numeric_fields(row)))
        return (
            not row.is_comment()
            and (len(numbers) > len(words) or has_gaps)
            and 2 * len(row.fields) > self.numeric[-1] + 1
        )

    def shares_text_with_data(self, row: Record, form: Callable[[str], str] = shape_of) -> bool:
        """Say whether a row has text that the data has in the same column, as an id would be.

        Fields are compared in the given ``form``. By default p1 is like p2, being of its series.
        """
        present = (j for j in self.textual if j < len(row.fields) and row.fields[j] not in MISSING)
        own = {j: form(row.fields[j]) for j in present}
        return any(
            any(form(other.fields[j]) == value for j, value in own.items()) and self.is_data(other)
            for other in self.complete
        )

    def uncommented(self, row: Record) -> Record:
        """Take the leading # off a row, unless that is the name of a column."""
        first, *rest = row.fields
        if not first.startswith("#") or (first == "#" and len(row.fields) == self.width):
            return row
        return row._replace(fields=[first.lstrip("# "), *rest] if first.strip("# ") else rest)

    def fits(self, row: Record) -> bool:
        """Say whether a row has a field for every column, and nothing beyond them."""
        return len(row.fields) >= self.width >= row.reach


# Finding one row of the header.


def _find_header_row(
    rows: list[Record], profile: _RowProfile, name: str, options: FormatOptions
) -> Record | None:
    """Find a row of the header, or return None if there is none. Refuse where there is doubt."""
    if options.header is not None:
        return _row_on_line(rows, options.header, name)
    start = _start_of_data(rows, profile)
    hinted = _hinted_row(rows[: start + 1], profile, options.hints)
    if hinted is not None:
        return hinted
    width = profile.width
    if not profile.numeric:
        return None if options.names else max(profile.complete[:10], key=lambda row: row.n_filled)

    min_filled = 1 if width < 3 else 2
    above = [row for row in rows[:start] if not row.is_comment() and row.n_filled >= min_filled]
    # A wide title pads every row of a spreadsheet, so the data may not reach the last columns.
    n_used = max(row.reach for row in profile.typical)
    fitting = [row for row in above if profile.fits(row) and 2 * row.n_filled >= n_used]
    if fitting:
        first, *later = fitting
        later = [
            row
            for row in later
            if not _is_all_units(row) and not profile.shares_text_with_data(row)
        ]
        # Titles come first and may have numbers, such as a serial one. Group names repeat.
        best = max(
            reversed([first, *later]),
            key=lambda row: (not profile.numbers_and_words(row)[0], _n_distinct(row.fields)),
        )
        numbers, _ = profile.numbers_and_words(best)
        if profile.shares_text_with_data(best, form=str) or (options.names and numbers):
            raise _header_or_data(best, name)
        return best
    commented = _commented_header(rows[:start], profile)
    if commented is not None:
        return commented
    if start < len(rows) and _has_numbers_for_names(rows[start], profile, name):
        return rows[start]
    return above[-1] if above else None


def _row_on_line(rows: list[Record], line: int, name: str) -> Record | None:
    """Find the row on a line, counted from 1. Line 0 means that there is no header."""
    if line == 0:
        return None
    for row in rows:
        if row.start == line - 1:
            return row
    raise DataError(f"{name} has nothing on line {line}. Check header (--header).")


def _start_of_data(rows: list[Record], profile: _RowProfile) -> int:
    """Find the position of the first row of data.

    Lines such as "Run,3,," are no data if the first of the fullest lines is one of names, and
    comes below them.
    """

    def first_of_data(positions: Iterable[int]) -> int | None:
        complete = (i for i in positions if len(rows[i].fields) == profile.width)
        return next((i for i in complete if profile.is_data(rows[i])), None)

    first = first_of_data(range(len(rows)))
    if first is None:
        return len(rows)
    # Telling data is slow, so the rows are tried from the fullest down.
    n_filled = [row.n_filled for row in rows]
    by_fullness = sorted(range(len(rows)), key=lambda i: -n_filled[i])
    most = n_filled[first_of_data(by_fullness) or first]
    fullest = next(i for i, row in enumerate(rows) if n_filled[i] >= most and not row.is_comment())
    _, words = profile.numbers_and_words(rows[fullest])
    if len(words) == len(profile.numeric) > 1:
        return first_of_data(range(fullest + 1, len(rows))) or first
    return first


def _first_row_of_data(body: list[Record], profile: _RowProfile, options: FormatOptions) -> Record:
    """Find where a table with no header starts. If the user said so, any full row is data."""
    for row in body:
        if profile.is_data(row) or (options.header == 0 and row.n_filled == profile.width):
            return row
    return body[0]


def _n_hints(fields: list[str], hints: frozenset[str]) -> int:
    return len(hints.intersection(map(folded, fields))) if hints else 0


def _n_distinct(fields: list[str]) -> int:
    return len(set(fields) - {""})


def _is_all_units(row: Record) -> bool:
    return all(_UNIT.fullmatch(value.strip("# ")) for value in row.fields)


def _hinted_row(rows: list[Record], profile: _RowProfile, hints: frozenset[str]) -> Record | None:
    """Find the row with the most of the column names that the options mention, if any has one."""
    candidates = []
    for row in rows:
        names = profile.uncommented(row)
        fits = profile.fits(names)
        if row.is_comment() and not fits:
            continue
        n_hints = _n_hints(names.fields, hints)
        if n_hints and names.n_filled >= min(2, profile.width - 1):
            candidates.append(((n_hints, fits, names.n_filled), row))
    if not candidates:
        return None
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _commented_header(rows: list[Record], profile: _RowProfile) -> Record | None:
    """Find the last comment with a word for every column, or the one before it if that is units."""
    comments = []
    for row in rows:
        names = profile.uncommented(row)
        is_full = names.n_filled == profile.width == names.reach
        if row.is_comment() and is_full and not profile.is_data(names):
            comments.append(row)
    if len(comments) > 1 and _is_all_units(comments[-1]):
        return comments[-2]
    return comments[-1] if comments else None


def _has_numbers_for_names(first: Record, profile: _RowProfile, name: str) -> bool:
    """Say whether a first row of numbers is a header, as pandas' 0, 1, 2 or wavelengths are."""

    def numbers_of(row: Record) -> list[float]:
        parsed = (parse_number(row.fields[j], ".") for j in profile.numeric)
        return [number for number in parsed if number is not None]

    numbers = numbers_of(first)
    others = [numbers_of(row) for row in profile.typical if row is not first]
    _, words = profile.numbers_and_words(first)
    alone_is_monotonic = _is_monotonic(numbers) and not any(map(_is_monotonic, others))
    others_have_fractions = any(number % 1 for row in others for number in row)
    alone_is_whole = others_have_fractions and all(number % 1 == 0 for number in numbers)
    counts_up = len(numbers) > 1 and numbers == list(range(len(numbers)))
    if words and (alone_is_monotonic or counts_up):
        return True
    if counts_up and (alone_is_whole or not first.fields[0]):
        return True
    is_unlikely_by_chance = len(numbers) >= 10 or (len(numbers) >= 3 and alone_is_whole)
    if words or (others and alone_is_monotonic and is_unlikely_by_chance):
        raise _header_or_data(first, name)
    return False


def _is_monotonic(numbers: list[float]) -> bool:
    """Say whether two or more numbers rise, or fall, at every step."""
    steps = list(pairwise(numbers))
    return bool(steps) and (all(a < b for a, b in steps) or all(a > b for a, b in steps))


def _header_or_data(row: Record, name: str) -> DataError:
    line = row.start + 1
    return DataError(
        f"In {name}, line {line} ({listing(row.fields, 4)}) could be a header or a row of data. "
        f"Say which, with header= (--header {line}, or --header 0 for none)."
    )


# Headers of several rows.


@dataclass
class _Header:
    """The consecutive ``rows`` of a header. ``names`` come from its ``main`` row, if they can."""

    rows: list[Record]
    main: Record
    names: list[str]


def _whole_header(
    found: Record, rows: list[Record], profile: _RowProfile, name: str, options: FormatOptions
) -> _Header:
    """Extend one row of a header to the rows above and below that belong to it."""
    position = rows.index(found)
    is_settled = options.header is not None or found.begins_with_hash
    found = profile.uncommented(found)
    block = [found]
    for row in reversed([] if is_settled else rows[:position]):
        is_full = row.n_filled > 1 and profile.fits(row) and not row.is_comment()
        if not is_full or row.stop < block[0].start or profile.numbers_and_words(row)[0]:
            break
        block.insert(0, row)
    index_row = found if _names_the_index(found, block[:-1], profile) else None
    # The last row is data, whatever it looks like.
    for row in [row for row in rows[position + 1 :] if not row.is_comment()][:-1]:
        if index_row is None and _names_the_index(row, block, profile):
            index_row = row
        elif not _continues_header(row, found, profile):
            break
        block.append(row)
    if len(block) == 1:
        return _Header(block, found, found.fields)
    levels = [row for row in block if row is not index_row]
    if found is index_row:
        found = levels[-1]
    named = [row for row in levels if row is found or not _is_all_units(row)]
    main = found if is_settled else _main_row(named, found, profile, name, options.hints)
    names = _made_distinct(_filled_in(main, named, profile, options.hints), main, levels)
    if index_row is not None:
        names[: index_row.reach] = index_row.fields[: index_row.reach]
    return _Header(block, main, names)


def _continues_header(row: Record, header: Record, profile: _RowProfile) -> bool:
    """Say whether a row below a header's is a rule, units or further names.

    A first row of data with a stray word must not pass for one, or it would be lost.
    """
    if all(map(_RULE.fullmatch, row.fields)):
        return True
    numbers, words = profile.numbers_and_words(row)
    if not words or any(map(_NO_READING.fullmatch, words)):
        return False
    if numbers:
        # 1 is the unit of a pure number.
        return all(value == "1" or _UNIT.fullmatch(value) for value in row.fields)
    if profile.shares_text_with_data(row):
        return False
    if len(set(words)) > 1 or _is_all_units(row) or _rewords(row, header):
        return True
    if _UNIT.fullmatch(words[0]) or _TYPE.fullmatch(words[0]):
        return True
    texts = [row.fields[j] for j in profile.textual if j < len(row.fields)]
    return bool(texts) and all(map(_UNIT.fullmatch, texts))


def _rewords(row: Record, other: Record) -> bool:
    """Say whether two rows have the same name for some column, as TRACK_ID and Track ID are."""

    def letters(value: str) -> str:
        return re.sub(r"[\W_]", "", value.casefold())

    pairs = zip(map(letters, row.fields), map(letters, other.fields), strict=False)
    return any(own == others != "" for own, others in pairs)


def _names_the_index(row: Record, above: list[Record], profile: _RowProfile) -> bool:
    """Say whether a row only names the first columns, as pandas writes below grouped columns."""
    has_groups = len(above) > 1 and any(
        _n_distinct(each.fields[1:]) < len(each.fields[1:]) for each in above
    )
    return (
        has_groups
        and row.n_filled == row.reach <= profile.width - 2
        and not any(map(looks_numeric, row.fields))
        and not any(map(_UNIT.fullmatch, row.fields[: row.reach]))
        and not profile.shares_text_with_data(row)
    )


def _main_row(
    rows: list[Record], found: Record, profile: _RowProfile, name: str, hints: frozenset[str]
) -> Record:
    """Choose the row of a header that tells the most columns apart; in a tie, the first."""

    def merit(row: Record) -> tuple[int, ...]:
        names = _filled_in(row, rows, profile, hints)
        own_hints = _n_hints(row.fields, hints)
        return _n_hints(names, hints), _n_distinct(names), row.reach, row.n_filled, own_hints

    main = max(rows, key=merit)
    for row in rows[rows.index(main) + 1 :]:
        is_rival = merit(row) == merit(main)
        n_units = sum(_UNIT.fullmatch(value) is not None for value in row.fields)
        is_plainly_further = (
            profile.width >= _MIN_WIDTH_BEYOND_TITLES
            or _rewords(row, main)
            or 2 * n_units >= len(row.fields)
        )
        if row.start <= found.start and not _continues_header(row, main, profile):
            if not is_rival:
                return found
            is_plainly_further = False
        if is_rival and not is_plainly_further:
            raise DataError(
                f"In {name}, the header could be line {main.start + 1} "
                f"({listing(main.fields, 3)}) or line {row.start + 1} ({listing(row.fields, 3)}). "
                "Say which, with header= (--header LINE)."
            )
    return main


def _filled_in(
    main: Record, rows: list[Record], profile: _RowProfile, hints: frozenset[str]
) -> list[str]:
    """Return a row's fields, with each blank filled from the nearest of the header's other rows."""
    names = list(main.fields)
    for row in sorted(rows, key=lambda row: abs(row.start - main.start)):
        for j, value in enumerate(row.fields[: len(names)]):
            names[j] = names[j] or value
    # A lone blank above numbers heads a frame's index, and a title above it is not its name.
    has_unnamed_index = 0 in profile.numeric and all(main.fields[1 : main.reach])
    if has_unnamed_index and folded(names[0]) not in hints:
        names[0] = main.fields[0]
    return names


def _made_distinct(names: list[str], main: Record, rows: list[Record]) -> list[str]:
    """Join the header's rows for the columns whose names repeat, as in "nose x" and "tail x"."""
    counts = Counter(names)
    repeated = [j for j, name in enumerate(names) if name and counts[name] > 1]
    if not repeated:
        return names

    def spread(row: Record) -> list[str]:
        """Repeat a group's name, which may be written only above its first column."""
        padded = (row.fields + [""] * len(names))[: len(names)]
        for j in range(1, len(padded)):
            padded[j] = padded[j] or padded[j - 1]
        return padded

    groups = spread(main)
    groups_to_join = {groups[j] for j in repeated}
    joined = [j for j, name in enumerate(names) if name and groups[j] in groups_to_join]
    levels = [
        level
        for row, level in zip(rows, map(spread, rows), strict=True)
        if row is main or len({level[j] for j in joined}) > 1
    ]
    distinct = list(names)
    for j in joined:
        distinct[j] = " ".join(dict.fromkeys(level[j] for level in levels if level[j]))
    return distinct


# The columns' names, and the decimal mark.


def _column_names(
    header: list[str] | None, rows: list[Record], width: int, name: str, options: FormatOptions
) -> tuple[str, ...]:
    """Name each of ``width`` fields: from the options, from the header, or by number."""
    n_used = sorted(row.reach for row in rows)[len(rows) // 2] if rows else 0
    if options.names is not None:
        if header and sorted(column_names(header)) == sorted(options.names):
            return column_names(header)
        if not n_used <= len(options.names) <= width:
            raise DataError(
                f"The rows of {name} have {width} fields, but {len(options.names)} names were "
                "given."
            )
        return _padded_names(list(options.names), width)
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
    rows: list[Record], numeric: list[int], delimiter: str | None, name: str, earlier: str | None
) -> str | None:
    """Return the decimal mark that the rows show, or else the one given for ``earlier`` data."""
    fields = list(islice((row.fields[j] for row in rows for j in numeric), 20 * _SAMPLE_FIELDS))
    if delimiter != ";" and not earlier and not any("," in value for value in fields):
        # Nothing suggests a decimal comma, so a few fields are enough.
        fields = fields[:8]
    mark = decimal_mark(fields)
    if mark:
        return mark
    if earlier == "," and delimiter == ",":
        _refuse_ambiguous_points(fields, name)
    if earlier or delimiter != ";":
        return earlier
    # Semicolons are the sign of a locale that has decimal commas, and may put points between
    # thousands.
    if any(is_grouped(value, ",") for value in fields):
        return ","
    for j in numeric:
        column = [row.fields[j] for row in rows]
        if any(re.fullmatch(r"-?\d{1,3}", value) for value in column):
            _refuse_ambiguous_points(column, name)
    return None


def _refuse_ambiguous_points(fields: list[str], name: str) -> None:
    for value in fields:
        if is_grouped(value, "."):
            raise DataError(
                f"In {name}, the point in {value!r} could mark decimals or thousands. Say which "
                "mark is the decimal one, with decimal= (--decimal . or --decimal ,)."
            )
