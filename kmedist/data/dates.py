"""Parsing dates and times that are written as text.

Columns of the data, windows, label tables and covariates all use ``parse_dates``. It never guesses
whether 03/04/2024 is in March or in April. The caller settles that for a whole column, from the
``day_orders`` that its other dates show.
"""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kmedist.errors import OptionError

# These two stand in for a format, and recipes store them.
DAY_FIRST = "day first"
MONTH_FIRST = "month first"
# What a date such as 03/04/2024 shows of the order.
IN_DOUBT = "in doubt"

_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
# Anything that is meant as a date, even if it cannot be parsed without a format.
DATE = rf"(\d{{1,4}}([-/.])\d\d?\2|\d\d?[- ]{_MONTH}[- ]|{_MONTH} \d\d?,? )\d{{2,4}}([ T].*)?"

_YEAR_LAST = re.compile(r"(?P<first>\d\d?)(?P<mark>[-/.])(?P<second>\d\d?)(?P=mark)\d{4}")
_TIME = r"(?:T\d{1,6}| \d\d?)(?:[:.,]\d+)*(?: ?[AaPp][Mm])?"
_ZONE = rf"({_TIME}) ?(?:Z|[A-Z]{{2,3}}[TC]|(?:UTC|GMT)?[-+]\d\d(?::?\d\d)?)$"
_OFFSET = rf"{_TIME} ?(?:Z|UTC|GMT|(?:UTC|GMT)?(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?)$"
_COMPLETE_DATE = (
    r"(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d{8}|\d{4}-\d\d"
    rf"|(?:\d\d?[- ]{_MONTH}[- ]|{_MONTH} \d\d?,? )(?:\d\d)?\d\d)(?:{_TIME})?"
)
# Formats for dates that are counts: the seconds in a unit, and the count at the start of 1970.
_COUNTS = {"%s": (1, 0), "spreadsheet": (86_400, 25_569)}
_MAX_SECONDS = 9e9
_FIRST_YEAR = r"(?<![\d:T])(?<!:\d\d[.,])(\d{4})(?!\d)"
# The calendar repeats itself every 400 years.
_YEARS_IN_A_CYCLE = 400
_START_OF_A_CYCLE = 1800
_CYCLE = np.timedelta64(146_097, "D")
_TIMES = "datetime64[us]"
_FORMAT_HINT = (
    "give its format with dates= (--dates), as in 'COLUMN=%d/%m/%Y %H:%M'. The format %s is "
    "seconds since 1970, and 'spreadsheet' is a spreadsheet's count of days"
)


class BadDateError(Exception):
    """A word that is no date. Whoever catches this knows the table and the column.

    ``problem`` completes a sentence that begins with the column's name.
    """

    def __init__(self, position: int, problem: str) -> None:
        super().__init__(position, problem)
        self.position = position
        self.problem = problem


def day_orders(words: Iterable[str]) -> set[str]:
    """Collect what dates show of their order: ``DAY_FIRST``, ``MONTH_FIRST`` or ``IN_DOUBT``."""
    return set(filter(None, map(_day_order, words)))


def settled_order(orders: set[str]) -> str:
    """Return the one order that a column's ``day_orders`` show, or "" if they show none or both."""
    shown = orders - {IN_DOUBT}
    return shown.pop() if len(shown) == 1 else ""


def utc_offsets(words: pa.Array) -> np.ndarray:
    """Give in minutes the offset from UTC that each date ends in, or NaN if it has none."""
    found = pc.extract_regex(words, _OFFSET)
    hours, minutes = (
        pc.binary_join_element_wise("0", pc.struct_field(found, name), "").cast(pa.float64())
        for name in ("hours", "minutes")
    )
    signs = pc.if_else(pc.equal(pc.struct_field(found, "sign"), "-"), -1, 1)
    offsets = pc.multiply(signs, pc.add(pc.multiply(hours, 60), minutes))
    return offsets.to_numpy(zero_copy_only=False)


def zone_name(offset: float) -> str:
    """Name the zone that is so many minutes ahead of UTC, as in "+02:00"."""
    hours, minutes = divmod(abs(int(offset)), 60)
    return f"{'-' if offset < 0 else '+'}{hours:02}:{minutes:02}" if offset else "UTC"


def on_clock_of(zone: str, utc_times: np.ndarray) -> np.ndarray:
    """Convert times in UTC to what the clocks of a zone showed."""
    moments = pd.DatetimeIndex(utc_times, tz="UTC")
    return moments.tz_convert(zone).tz_localize(None).to_numpy().astype(_TIMES)


def parse_dates(
    words: Sequence[str] | pa.Array, form: str = "", zone: str | None = None
) -> np.ndarray:
    """Parse n words, none of them a gap, into an (n,) array of ``datetime64[us]``.

    Parameters
    ----------
    form
        A format for ``strptime``, "%s", "spreadsheet", ``DAY_FIRST`` or ``MONTH_FIRST``. Without
        one, only dates whose year comes first or whose month is named are accepted.
    zone
        The zone to which times with an offset from UTC are converted. Without one, offsets are
        dropped, so that each time is what its own clock showed.

    Raises
    ------
    BadDateError
        For the first word that cannot be parsed, or that could be parsed in two ways.
    """
    text = pa.array(words, pa.string())
    times = _parse_own_clocks(text, form)
    if zone is None:
        return times
    offsets = utc_offsets(text)
    in_utc = times - np.nan_to_num(offsets).astype(np.int64).astype("timedelta64[m]")
    return np.where(np.isnan(offsets), times, on_clock_of(zone, in_utc))


def _parse_own_clocks(text: pa.Array, form: str) -> np.ndarray:
    if form not in ("", DAY_FIRST, MONTH_FIRST):
        return _checked(_parse_by_format(text, form), text, f"does not fit {form!r}")
    zoneless = _without_zones(text)
    try:
        # Arrow is much faster than pandas, but takes only ISO 8601.
        return zoneless.cast(pa.timestamp("us")).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        times = _parse_mixed(_as_series(zoneless), form)
    return _checked(times, text, f"is no date that can be told; {_FORMAT_HINT}")


def _day_order(word: str) -> str | None:
    """Say what one date shows of the order, or return None if the order does not matter to it."""
    match = _YEAR_LAST.match(word)
    if match is None:
        return None
    first = int(match["first"])
    second = int(match["second"])
    if first == second:
        return None
    if second > 12:
        return MONTH_FIRST
    # No country writes month.day.year.
    if first > 12 or match["mark"] == ".":
        return DAY_FIRST
    return IN_DOUBT


def _parse_mixed(words: pd.Series, order: str) -> pd.Series:
    """Parse dates in any usual form, with NaT for other words. ``order`` is that of the column."""
    allowed = (None, order, IN_DOUBT) if order else (None,)
    for position, word in enumerate(words):
        if _day_order(word) not in allowed:
            problem = f"holds {word!r}, whose day and month cannot be told; {_FORMAT_HINT}"
            raise BadDateError(position, problem)
    # pandas would complete a mere time from today's date, and guess at a year of two digits.
    dates = words.where(words.str.fullmatch(_COMPLETE_DATE))
    # pandas 2 holds only the years 1677 to 2262, and databases write 31/12/9999 for "never".
    years = dates.fillna("").str.extract(_FIRST_YEAR, expand=False).astype(float).fillna(2000)
    n_cycles = ((years - _START_OF_A_CYCLE) // _YEARS_IN_A_CYCLE).astype(np.int64)
    for far in np.flatnonzero(n_cycles):
        near_year = int(years[far]) - _YEARS_IN_A_CYCLE * n_cycles[far]
        dates[far] = re.sub(_FIRST_YEAR, str(near_year), dates[far], count=1)
    is_day_first = words.str.match(_YEAR_LAST) & (order == DAY_FIRST)
    day_first = pd.to_datetime(dates[is_day_first], format="mixed", errors="coerce", dayfirst=True)
    others = pd.to_datetime(dates[~is_day_first], format="mixed", errors="coerce")
    times = pd.concat([day_first, others]).sort_index().to_numpy().astype(_TIMES)
    return pd.Series(times + n_cycles.to_numpy() * _CYCLE)


def _parse_by_format(text: pa.Array, form: str) -> pd.Series:
    """Parse dates of one format, with NaT for those that do not fit it."""
    if form in _COUNTS:
        unit, origin = _COUNTS[form]
        counts = pd.to_numeric(_as_series(text), errors="coerce")
        seconds = (unit * (counts - origin)).round(3)
        return pd.to_datetime(seconds.where(seconds.abs() < _MAX_SECONDS), unit="s")
    refusal = OptionError(
        f"{form!r} is no format of dates. Write it as for strptime, with any zone last; or as %s, "
        "for seconds since 1970."
    )
    zoneless_form = re.sub(" ?%[zZ]$", "", form)
    if re.search("%[zZ]", zoneless_form):
        raise refusal
    if zoneless_form != form:
        text = _without_zones(text)
    try:
        return pd.to_datetime(_as_series(text), format=zoneless_form, errors="coerce")
    except (ValueError, re.error):
        raise refusal from None


def _without_zones(text: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(text, _ZONE, r"\1")


def _as_series(text: pa.Array) -> pd.Series:
    return pd.Series(text.to_pylist(), dtype=object)


def _checked(times: pd.Series, text: pa.Array, problem: str) -> np.ndarray:
    """Return parsed times as an array, or refuse the word of the first NaT with ``problem``."""
    if times.hasnans:
        position = int(times.isna().argmax())
        raise BadDateError(position, f"holds {text[position].as_py()[:80]!r}, which {problem}")
    return times.to_numpy().astype(_TIMES)
