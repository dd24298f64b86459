"""``Timing``: how the times of events are counted, and which of them a bag looks back over."""

import re
from dataclasses import dataclass
from datetime import timedelta
from numbers import Real

import numpy as np
import pandas as pd

from kmedist.errors import OptionError

_DAYS_IN_UNIT = {"s": 1 / 86_400, "min": 1 / 1440, "h": 1 / 24, "d": 1, "w": 7}
_DAYS_IN_UNIT |= {"M": 365.2425 / 12, "y": 365.2425}
_SPAN = re.compile(r"(?P<number>\d*\.?\d+(?:e[-+]?\d+)?) ?(?P<unit>s|min|[hHdDwWMyY])?")
# Days since 1970 are exact to about a microsecond, so ages are rounded to ten.
_STEPS_IN_A_DAY = 8.64e9
_MICROSECONDS_IN_A_DAY = 8.64e10


@dataclass(frozen=True)
class Timing:
    """The column of times, which holds days since 1970 if it is among the ``dates``.

    Attributes
    ----------
    dates
        The columns of dates, all of which enter as ages.
    lookback
        The greatest age that counts, or None for no limit.
    origin
        The time that ages count back from, in a bag with no cut-off. With None, each such bag
        counts from its own last row.
    """

    column: str
    dates: tuple[str, ...] = ()
    lookback: float | None = None
    origin: float | None = None

    @property
    def is_dated(self) -> bool:
        return self.column in self.dates

    def spell(self, times: np.ndarray) -> np.ndarray:
        """Write (n,) times as text, with dates in ISO 8601."""
        codes, distinct = pd.factorize(times)
        if not self.is_dated:
            return np.array([repr(time).removesuffix(".0") for time in distinct.tolist()], object)[
                codes
            ]
        ticks = np.rint(rounded_days(distinct) * _MICROSECONDS_IN_A_DAY).astype("datetime64[us]")
        words = np.datetime_as_string(ticks, unit="auto").astype(object)
        return np.array([word.replace("T", " ") for word in words], object)[codes]


def rounded_days(days: np.ndarray) -> np.ndarray:
    """Remove the rounding error of days since 1970, or of a difference between them."""
    return np.rint(days * _STEPS_IN_A_DAY) / _STEPS_IN_A_DAY


def spelled_span(option: str, span: object) -> str:
    """Check a length of time, such as "180D", 30 or a timedelta, and give it as text."""
    if isinstance(span, np.timedelta64):
        span = timedelta(seconds=span / np.timedelta64(1, "s"))
    if isinstance(span, timedelta):
        return f"{span / timedelta(days=1)!r}D"
    text = repr(float(span)) if isinstance(span, Real) else str(span).strip()
    if not _SPAN.fullmatch(text):
        raise OptionError(
            f"{option} takes a length of time, as in '180D', with the units s, min, h, D, W, M or "
            f"Y; or a bare number where the times are numbers. {span!r} is neither."
        )
    return text


def parse_span(option: str, span: object, is_dated: bool) -> float:
    """Convert a length of time to days, or to the units of times that are numbers."""
    match = _SPAN.fullmatch(spelled_span(option, span))
    assert match is not None
    number = float(match["number"])
    unit = match["unit"]
    if is_dated and number and not unit:
        raise OptionError(f"The times are dates, so {option} needs a unit, as in '{number:g}D'.")
    if unit and not is_dated:
        raise OptionError(
            f"The times are numbers, so give {option} as a number in their units, not {span!r}."
        )
    return number * _DAYS_IN_UNIT[unit if unit == "M" else unit.lower()] if unit else number
