"""The rows of a table without types, such as a CSV file or a worksheet, and which of them are data.

People leave comments among the rows, comment rows out, and put totals and remarks below them.
``header.py`` deals with what they put above.
"""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmedist.errors import DataError
from kmedist.read.numbers import AmbiguousNumberError, decimal_mark, looks_numeric, parse_number
from kmedist.read.raw_table import Part

COMMENT = re.compile(r"#(\s|#|$)")
# A footer is looked for among so many of the last rows.
MAX_FOOTER_ROWS = 12

_SPREADSHEET_ERRORS = ("#N/A", "#DIV/", "#VALUE!", "#NUM!", "#REF!", "#NAME?", "#NULL!")
_DIGITS = re.compile(r"\d+")
_LETTERS = re.compile(r"[^\W\d_]+")
_COLOUR = re.compile(r"(?i)#([\da-f]{6}|[\da-f]{8}|([\da-f])\2\2)")
# Where more rows than this have a # before a new word, they are tags or the names of channels.
_MAX_SHARE_COMMENTED_OUT = 0.25
_TOTAL = re.compile(r"(?i)(grand |sub)?(totals?|totale|totaal|sum|summe|somme|suma|gesamt)\b:?")
_MEAN = re.compile(r"(?i)(overall |grand )?(average|avg|mean|mittelwert|moyenne):?")
# What may follow a total or a mean, as in the summaries of ImageJ and FlowJo.
_OTHER_STATISTIC = re.compile(r"(?i)(sd|std|stdev|sem?|cv|median|min(imum)?|max(imum)?|count|n):?")
# A total that was computed before its terms were rounded differs from theirs.
_TOTAL_TOLERANCE = 0.005
# A row that is not named as a total must outweigh so many above it, in its last so many columns.
_MIN_TERMS_OF_A_TOTAL = 5
_GLANCED_COLUMNS = 8


class Record(NamedTuple):
    """A row of trimmed fields, which takes the lines ``start:stop``, counted from 0."""

    start: int
    stop: int
    fields: list[str]

    @property
    def n_filled(self) -> int:
        """The number of fields that are not blank."""
        return sum(map(bool, self.fields))

    @property
    def reach(self) -> int:
        """The number of fields, not counting blank ones at the end."""
        return reach_of(self.fields)

    @property
    def begins_with_hash(self) -> bool:
        first = self.fields[0]
        return first.startswith("#") and not first.startswith(_SPREADSHEET_ERRORS)

    def is_comment(self, width: int | None = None) -> bool:
        """Say whether a leading # marks a comment. A row of full ``width`` may begin with #12."""
        return self.begins_with_hash and (
            COMMENT.match(self.fields[0]) is not None
            or self.n_filled == 1
            or (width is not None and len(self.fields) != width)
        )


def reach_of(fields: Sequence[str]) -> int:
    """Count the fields, leaving out blank ones at the end."""
    return next((i for i in range(len(fields), 0, -1) if fields[i - 1]), 0)


def shape_of(field: str) -> str:
    """Return the form that a field shares with others of its series, as p7 and p12 do."""
    return _DIGITS.sub("0", field)


def data_rows(rows: Iterable[Record], width: int, header: Sequence[list[str]]) -> list[Record]:
    """Leave out comments, rows that were commented out, and repeats of the ``header``'s rows."""
    kept = [row for row in rows if not row.is_comment(width) and row.fields not in header]
    skipped = {row.start for row in commented_out(kept)}
    return [row for row in kept if row.start not in skipped] if skipped else kept


def commented_out(rows: Sequence[Record]) -> list[Record]:
    """Find the rows whose leading # was put before a value such as the other rows begin with.

    So is a remark that happens to have as many commas as a row. Any other # is part of the value,
    as in a colour, or where most ids are written as #12.
    """
    marked = [row for row in rows if row.begins_with_hash]
    if not marked or 2 * len(marked) > len(rows):
        return []
    plain = {row.fields[0] for row in rows if not row.begins_with_hash}
    shapes = {shape_of(value) for value in plain}
    has_numbers = 2 * sum(map(looks_numeric, shapes)) > len(shapes)
    are_few = len(marked) <= _MAX_SHARE_COMMENTED_OUT * len(rows)
    outlines = {_LETTERS.sub("a", shape) for shape in shapes} if are_few else set()
    ordinary = next(row for row in rows if not row.begins_with_hash)

    def is_like_the_others(row: Record) -> bool:
        value = row.fields[0][1:].strip('" ')
        if shape_of(value) in shapes or (has_numbers and looks_numeric(value)):
            return True
        return _LETTERS.sub("a", shape_of(value)) in outlines and not _COLOUR.fullmatch(f"#{value}")

    def is_prose(row: Record) -> bool:
        has_no_number = not any(map(looks_numeric, row.fields))
        is_phrase = " " in row.fields[0] and all(row.fields)
        return is_phrase and has_no_number and any(map(looks_numeric, ordinary.fields))

    return [row for row in marked if is_like_the_others(row) or is_prose(row)]


def commented_out_warnings(rows: Sequence[Record], name: str) -> list[tuple[str, str]]:
    """Make a warning if some of a table's first rows are commented out."""
    skipped = commented_out(rows)
    if not skipped:
        return []
    first = skipped[0]
    message = (
        f"In {name}, rows that begin with #, such as {first.fields[0][:40]!r} on line "
        f"{first.start + 1}, were skipped as commented out."
    )
    return [("lines-skipped", message)]


def find_footer(
    last_rows: list[Record],
    width: int,
    parts_above: Callable[[Record], list[Part]],
    name: str,
    is_spaced: bool = False,
) -> list[Record]:
    """Find the totals and remarks among a table's last rows.

    A row that is labelled as a total or a mean counts as one only if its numbers are that. A last
    row with another label, or none, is a total if all its numbers are sums.

    Parameters
    ----------
    parts_above
        Gives the parts that hold all the data above a row. They are read only to check a total.
    is_spaced
        Whether spaces separate the fields, so that a remark is split into words.
    """
    rows = [row for row in last_rows if not row.is_comment(width)][-MAX_FOOTER_ROWS:]
    is_remark = [_is_remark(row, rows[:i], width, is_spaced) for i, row in enumerate(rows)]
    labels = [_label_of(row) for row in rows]
    earliest = len(rows)
    while earliest and (is_remark[earliest - 1] or _is_statistic(labels[earliest - 1], labels)):
        earliest -= 1
    # The footer begins with the first true total or mean, or with the remarks just above that.
    start = len(rows)
    for i in range(earliest, len(rows)):
        # A remark among the parts would be a broken row.
        data_end = next((rows[k] for k in range(earliest, i) if is_remark[k]), rows[i])
        is_checkable = not is_remark[i] and (_TOTAL.match(labels[i]) or _MEAN.fullmatch(labels[i]))
        if is_checkable and _sums_up(rows[i], labels[i], parts_above(data_end), width, name):
            start = i
            break
    has_named_total = start < len(rows)
    while start and is_remark[start - 1]:
        start -= 1
    if start and not has_named_total:
        last = rows[start - 1]
        if _outweighs(last, rows[: start - 1]) and _is_all_sums(last, parts_above(last), width):
            start -= 1
    return rows[start:]


def footer_warnings(footer: Sequence[Record], name: str) -> list[tuple[str, str]]:
    """Make a warning for each row of a footer."""
    shown = (" ".join(row.fields).strip()[:60] for row in footer)
    return [
        ("lines-skipped", f"The line {line!r} at the end of {name} was skipped as a footer.")
        for line in shown
    ]


def _label_of(row: Record) -> str:
    return next((field for field in row.fields if field and not looks_numeric(field)), "")


def _is_statistic(label: str, labels: list[str]) -> bool:
    """Say whether a label names a statistic. One that several rows have is a value of the data."""
    is_named = _TOTAL.match(label) or _MEAN.fullmatch(label) or _OTHER_STATISTIC.fullmatch(label)
    return bool(is_named) and labels.count(label) == 1


def _is_remark(row: Record, above: list[Record], width: int, is_spaced: bool) -> bool:
    """Say whether a row is words that do not fill the table's width."""
    n_numbers = sum(map(looks_numeric, row.fields))
    if is_spaced:
        return len(row.fields) != width and 2 * n_numbers < len(row.fields)
    if n_numbers or row.reach > 1 or width == 1:
        return False
    if len(row.fields) < width:
        return True
    # A spreadsheet pads a remark, which then looks like a row with an id and no values. It is told
    # by being a sentence where ids are not, or by coming after the only blank line.
    full = [other for other in above if other.reach > 1]
    if not full or shape_of(row.fields[0]) in {shape_of(other.fields[0]) for other in full}:
        return False
    is_sentence = len(row.fields[0].split()) > 1 + max(len(r.fields[0].split()) for r in full)
    is_unbroken = len(full) < 2 or full[0].stop == full[1].start
    below_data = [other for other in (*above, row) if other.start >= full[-1].start]
    is_set_apart = any(second.start > first.stop for first, second in pairwise(below_data))
    return is_sentence or (is_unbroken and is_set_apart)


def _outweighs(row: Record, above: list[Record]) -> bool:
    """Say whether a row is large enough to be a total, and is of no series with the rows above.

    This spares nearly every table the reading that would check its last row.
    """
    label = shape_of(_label_of(row))
    if label and any(shape_of(_label_of(other)) == label for other in above):
        return False
    is_larger = False
    for j in range(row.reach)[-_GLANCED_COLUMNS:]:
        if not looks_numeric(row.fields[j]):
            continue
        fields = [other.fields[j] for other in (*above, row) if j < len(other.fields)]
        decimal = decimal_mark(fields)
        *terms, value = (_number(field, decimal) for field in fields)
        positive = [term for term in terms if term > 0]
        if len(positive) >= _MIN_TERMS_OF_A_TOTAL and not any(term < 0 for term in terms):
            if value < (1 - _TOTAL_TOLERANCE) * sum(positive):
                return False
            is_larger = True
    return is_larger


class _WrittenNumbers(NamedTuple):
    """A row's numbers, the count and the sum of those above each, and the error allowed."""

    columns: list[int]
    values: np.ndarray
    counts: np.ndarray
    sums: np.ndarray
    tolerance: np.ndarray

    @classmethod
    def from_row(cls, row: Record, parts: list[Part], width: int) -> Self:
        """Parse a row's numbers, and add up their columns in the ``parts`` above it."""
        decimal = parts[0].decimal
        parsed = {j: _number(field, decimal) for j, field in enumerate(row.fields[:width])}
        columns = [j for j, number in parsed.items() if math.isfinite(number)]
        values = np.array([parsed[j] for j in columns])
        rounding = np.array([_rounding_of(row.fields[j], decimal) for j in columns])
        counts, sums = _column_totals(parts if columns else [], columns)
        return cls(columns, values, counts, sums, rounding + _TOTAL_TOLERANCE * np.abs(values))

    def are_near(self, targets: np.ndarray) -> np.ndarray:
        return np.abs(self.values - targets) <= self.tolerance


def _is_all_sums(row: Record, parts: list[Part], width: int) -> bool:
    if not parts:
        return False
    written = _WrittenNumbers.from_row(row, parts, width)
    return bool(written.columns and written.are_near(written.sums).all())


def _sums_up(row: Record, label: str, parts: list[Part], width: int, name: str) -> bool:
    """Say whether a labelled row holds the totals, or the means, of the ``parts`` above it.

    Refuse a total that does not, but is too large to be a row of data.
    """
    if not parts:
        return False
    written = _WrittenNumbers.from_row(row, parts, width)
    columns, values, counts, sums, tolerance = written
    if not columns:
        # Formulas that were never calculated leave a total blank.
        return width > 1 and row.n_filled == 1
    is_mean = written.are_near(sums / np.maximum(counts, 1))
    if _MEAN.fullmatch(label):
        # The first column may go on numbering the rows.
        measured = is_mean[1:] if 0 in columns and len(values) > 1 else is_mean
        return bool(2 * measured.sum() > len(measured))
    is_sum = written.are_near(sums)
    # One sum is enough, as a row of totals often has the mean of a price or a rate. But sums of
    # zero, and those of one or two rows, are easily met by chance.
    if is_sum.all() or (is_sum & (np.abs(sums) > tolerance) & (counts > 2)).any():
        return True
    # Below subtotals, a grand total is half the sum of all the rows.
    is_too_large = (counts >= 8) & (values + tolerance >= sums / 2) & (sums > 0) & ~is_mean
    if _TOTAL.fullmatch(label) and is_too_large.all():
        raise DataError(
            f"The last rows of {name} have one named {label!r}, whose numbers are too large for a "
            "row of data, and are not the totals of the rows above. Delete or rename it, and "
            "delete any subtotals."
        )
    return False


def _number(field: str, decimal: str | None) -> float:
    """Parse a field, or return NaN."""
    try:
        number = parse_number(field, decimal)
    except AmbiguousNumberError:
        number = parse_number(field, ".")
    return math.nan if number is None else number


def _rounding_of(field: str, decimal: str | None) -> float:
    """Return half a unit of a number's last digit."""
    fraction = re.match(r"\d*", field.partition(decimal or ".")[2])
    n_decimals = len(fraction[0]) if fraction else 0
    return 0.5 * 10.0 ** -(n_decimals + 2 * field.endswith("%"))


def _column_totals(parts: list[Part], columns: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Count and add up the numbers in some columns, a part at a time."""
    counts = np.zeros(len(columns))
    sums = np.zeros(len(columns))
    for part in parts:
        for i, column in enumerate(part.read_batch(columns, columns).columns):
            if column.type == pa.string():
                encoded = pc.dictionary_encode(column)
                distinct = [_number(word, part.decimal) for word in encoded.dictionary.to_pylist()]
                values = np.array(distinct)[encoded.indices.to_numpy()]
            else:
                values = column.to_numpy(zero_copy_only=False)
            finite = values[np.isfinite(values)]
            counts[i] += len(finite)
            with np.errstate(over="ignore", invalid="ignore"):
                sums[i] += finite.sum()
    return counts, sums
