"""Dates and times, as their own clock shows them: any time zone is dropped, not converted."""

import re
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kmedist.errors import OptionError
from kmedist.read.cells import BadValueError, ColumnCells, as_arrow, as_text, codes_of, kind_of
from kmedist.read.numbers import MISSING

_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE = rf"(\d{{1,4}}([-/.])\d\d?\2|\d\d?[- ]{_MONTH}[- ]|{_MONTH} \d\d?,? )\d{{2,4}}([ T].*)?"
# These two stand in for a format.
DAY_FIRST = "day first"
MONTH_FIRST = "month first"
IN_DOUBT = "in doubt"

_YEAR_LAST = re.compile(r"(\d\d?)([-/.])(\d\d?)\2\d{4}")
_TIME = r"(?:T\d{1,6}| \d\d?)(?:[:.,]\d+)*(?: ?[AaPp][Mm])?"
_ZONE = rf"({_TIME}) ?(?:Z|[A-Z]{{2,3}}[TC]|(?:UTC|GMT)?[-+]\d\d(?::?\d\d)?)$"
_WHOLE_DATE = (
    r"(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d{8}|\d{4}-\d\d"
    rf"|(?:\d\d?[- ]{_MONTH}[- ]|{_MONTH} \d\d?,? )(?:\d\d)?\d\d)(?:{_TIME})?"
)
# Dates that are numbers: the seconds in a unit, and the number that 1970 begins with.
_COUNTS = {"%s": (1, 0), "spreadsheet": (86_400, 25_569)}
_MOST_SECONDS = 9e9
_TIMES = "datetime64[us]"
_FORMAT_HINT = (
    "give its format with dates= (--dates), as in 'COLUMN=%d/%m/%Y %H:%M'. The format %s is "
    "seconds since 1970, and 'spreadsheet' is a spreadsheet's count of days"
)


def is_dated(column: ColumnCells) -> bool:
    """Whether a column's own type is that of dates."""
    if isinstance(column, np.ndarray):
        return column.dtype.kind == "M"
    return pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)


def as_times(column: ColumnCells, form: str, missing: list[str]) -> np.ndarray:
    """The times, with NaT for a gap. ``form`` is a format for ``strptime``, or empty."""
    array = as_arrow(column)
    if is_dated(array):
        if getattr(array.type, "tz", None):
            array = pc.local_timestamp(array)
        return array.to_numpy(zero_copy_only=False).astype(_TIMES)
    text = as_text(array, [*MISSING, "NaT", *missing])
    codes = codes_of(text)
    try:
        times = _parsed(text.dictionary, form)
    except BadValueError as error:
        raise BadValueError(int((codes == error.row).argmax()), error.problem) from None
    return np.append(times, np.array("NaT", _TIMES))[codes]


def as_days(column: ColumnCells, form: str, missing: list[str]) -> np.ndarray:
    """Days since 1970, with NaN for a gap."""
    return (as_times(column, form, missing) - np.datetime64(0, "us")) / np.timedelta64(1, "D")


def day_orders(column: ColumnCells) -> set[str]:
    """The orders that dates such as 25/03/2024 show. One such as 03/04/2024 shows ``IN_DOUBT``."""
    if kind_of(column) != "text":
        return set()
    return set(filter(None, map(_order_of, as_text(column).dictionary.to_pylist())))


def _order_of(word: str) -> str | None:
    match = _YEAR_LAST.match(word)
    if match is None or int(match[1]) == int(match[3]):
        return None
    if int(match[3]) > 12:
        return MONTH_FIRST
    return DAY_FIRST if int(match[1]) > 12 or match[2] == "." else IN_DOUBT


def _parsed(distinct: pa.Array, form: str) -> np.ndarray:
    if form not in ("", DAY_FIRST, MONTH_FIRST):
        return _checked(_by_format(distinct, form), distinct, f"does not fit {form!r}")
    zoneless = pc.replace_substring_regex(distinct, _ZONE, r"\1")
    try:
        return zoneless.cast(pa.timestamp("ns")).to_numpy(zero_copy_only=False).astype(_TIMES)
    except pa.ArrowInvalid:
        words = pd.Series(zoneless.to_pylist(), dtype=object)
    for i, order in enumerate(map(_order_of, words)):
        if order and (not form or order not in (form, IN_DOUBT)):
            problem = f"holds {words[i]!r}, whose day and month cannot be told; {_FORMAT_HINT}"
            raise BadValueError(i, problem)
    # The parser would complete a mere time from today's date, and guess at a year of two digits.
    dates = words.where(words.str.fullmatch(_WHOLE_DATE))
    is_day_first = words.str.match(_YEAR_LAST) & (form == DAY_FIRST)
    parse = partial(pd.to_datetime, format="mixed", errors="coerce")
    times = pd.concat([parse(dates[is_day_first], dayfirst=True), parse(dates[~is_day_first])])
    return _checked(times.sort_index(), distinct, f"is no date that can be told; {_FORMAT_HINT}")


def _by_format(distinct: pa.Array, form: str) -> pd.Series:
    zoneless_form = re.sub(" ?%[zZ]$", "", form)
    if zoneless_form != form:
        distinct = pc.replace_substring_regex(distinct, _ZONE, r"\1")
    words = pd.Series(distinct.to_pylist(), dtype=object)
    if form in _COUNTS:
        unit, origin = _COUNTS[form]
        seconds = (unit * (pd.to_numeric(words, errors="coerce") - origin)).round(3)
        return pd.to_datetime(seconds.where(seconds.abs() < _MOST_SECONDS), unit="s")
    try:
        if not re.search("%[zZ]", zoneless_form):
            return pd.to_datetime(words, format=zoneless_form, errors="coerce")
    except (ValueError, re.error):
        pass
    raise OptionError(
        f"{form!r} is no format of dates. Write it as for strptime, with any zone last; or as %s, "
        "for seconds since 1970."
    )


def _checked(times: pd.Series, words: pa.Array, problem: str) -> np.ndarray:
    if times.hasnans:
        row = int(times.isna().argmax())
        raise BadValueError(row, f"holds {words[row].as_py()[:80]!r}, which {problem}")
    return times.to_numpy().astype(_TIMES)
