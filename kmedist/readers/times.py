"""Dates and times, as their own clock shows them: any time zone is dropped, not converted."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kmedist.readers.cells import BadCellError, ColumnCells, as_arrow, as_text, codes_of
from kmedist.readers.numbers import MISSING

_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE = rf"(\d{{1,4}}([-/.])\d\d?\2|\d\d?[- ]{_MONTH}[- ]|{_MONTH} \d\d?,? )\d{{2,4}}([ T].*)?"
_YEAR_LAST = re.compile(r"(\d\d?)([-/.])(\d\d?)\2")
_ZONE = r"(:\d\d(?:\.\d+)?) ?(?:Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)$"
_TIMES = "datetime64[us]"
_FORMAT_HINT = "give its format with dates= (--dates), as in 'COLUMN=%d/%m/%Y %H:%M'"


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
    except BadCellError as error:
        raise BadCellError(int((codes == error.row).argmax()), error.problem) from None
    return np.append(times, np.array("NaT", _TIMES))[codes]


def as_days(column: ColumnCells, form: str, missing: list[str]) -> np.ndarray:
    """Days since 1970, with NaN for a gap."""
    return (as_times(column, form, missing) - np.datetime64(0, "us")) / np.timedelta64(1, "D")


def _parsed(distinct: pa.Array, form: str) -> np.ndarray:
    zoneless = pc.replace_substring_regex(distinct, _ZONE, r"\1")
    if not form:
        try:
            return zoneless.cast(pa.timestamp("ns")).to_numpy(zero_copy_only=False).astype(_TIMES)
        except pa.ArrowInvalid:
            pass
    words = pd.Series(zoneless.to_pylist(), dtype=object)
    if form:
        form = re.sub(" ?%[zZ]$", "", form)
        times = pd.to_datetime(words, format=form, errors="coerce", utc=True)
    else:
        # The parser would complete a mere time, or a number, from today's date.
        dates = words.where(words.str.fullmatch(rf"{DATE}|\d{{8}}"))
        day_first = _is_day_first(words)
        times = pd.to_datetime(dates, format="mixed", dayfirst=day_first, errors="coerce", utc=True)
    if times.hasnans:
        row = int(times.isna().argmax())
        problem = f"does not fit {form!r}" if form else f"is no date; if it is one, {_FORMAT_HINT}"
        raise BadCellError(row, f"holds {distinct[row].as_py()[:80]!r}, which {problem}")
    return times.dt.tz_localize(None).to_numpy().astype(_TIMES)


def _is_day_first(words: pd.Series) -> bool:
    """Whether dates such as 03/04/2024 begin with the day, which others among them must show."""
    matches = {i: match for i, word in words.items() if (match := _YEAR_LAST.match(word))}
    day_first = any(int(match[1]) > 12 or match[2] == "." for match in matches.values())
    month_first = any(int(match[3]) > 12 for match in matches.values())
    is_mixed = day_first and len(matches) < len(words)
    for i, match in matches.items():
        if is_mixed or (day_first == month_first and int(match[1]) != int(match[3])):
            problem = f"holds {words[i]!r}, whose day and month cannot be told; {_FORMAT_HINT}"
            raise BadCellError(i, problem)
    return day_first
