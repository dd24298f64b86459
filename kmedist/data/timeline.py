"""Where bags lie in time, if they are windows of series.

Neighbouring windows are alike, so whatever holds bags out, permutes them or counts them as
independent must take them in runs of time.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from kmedist.data.collection import Collection
from kmedist.data.dates import DAY_FIRST, MONTH_FIRST, BadDateError, day_orders, parse_dates
from kmedist.data.kept_columns import spelling_among

# Bags that merely have a date in their ids are a series from this many on. Fewer are visits.
MIN_WINDOWS = 8
# The columns of a bag's key that count time, from the longest unit to the shortest.
_CLOCK_NAMES = (
    *("year", "quarter", "month", "week", "date", "day"),
    *("hour", "minute", "time", "timestamp", "window"),
)
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE_FORMS = (
    r"(?:19|20)\d\d[-/.]\d\d?(?:[-/.]\d\d?)?",
    r"(?:19|20)\d{6}",
    r"\d\d?[-/.]\d\d?[-/.](?:19|20)\d\d",
    r"\d\d?/\d\d?/\d\d",
    rf"(?:\d\d?[- ]{_MONTH}[- ]|{_MONTH} \d\d?,? )\d{{4}}",
)
_DATED_ID = re.compile(
    rf"(?P<before>.*?)(?<!\d)(?P<time>(?:{'|'.join(_DATE_FORMS)})(?:[ T]\d\d?(?::\d\d){{1,2}})?)"
    r"(?!\d)(?P<after>.*)",
    re.IGNORECASE,
)
_YEAR_AND_MONTH = re.compile(r"\d{4}[-/.]\d\d?")
_YEAR_LAST = re.compile(r"(\d\d?)[-/.](\d\d?)[-/.](\d\d)?(\d\d)(.*)")
# As strptime reads a year of two digits.
_FIRST_YEAR_OF_THE_1900S = 69


@dataclass(frozen=True, eq=False)
class Timeline:
    """Each bag's series, as a code from 0, and its step in time.

    A step is the rank of the bag's time among the distinct times. All the series share one clock,
    so bags of the same time have the same step.
    """

    series: np.ndarray
    steps: np.ndarray

    @property
    def n_series(self) -> int:
        return int(self.series.max()) + 1

    @property
    def n_steps(self) -> int:
        return int(self.steps.max()) + 1

    def runs(self, n_runs: int) -> np.ndarray:
        """Cut time into at most ``n_runs`` runs of about equally many bags, and give each bag's.

        Runs are numbered from 0 in the order of time, and cut across all the series.
        """
        counts = np.bincount(self.steps)
        middles = np.cumsum(counts) - counts / 2
        run_of_step = (middles * n_runs / len(self.steps)).astype(np.int64)
        return _ranks(run_of_step)[self.steps]


def timeline_of(data: Collection) -> Timeline | None:
    """Place the bags in time, or return None if they are not windows of series.

    Bags are windows if they were read with ``window=``, if their ids hold a date, or if the
    columns that name them count time, as ``month`` and ``day`` do. The rest of an id names the
    series. Bags with evenly spaced dates in ``meta`` are one series.

    Only ids, ``meta`` and the recipe are read, so subsets, embeddings and stores serve.
    """
    if len(data) < 2:
        return None
    if (data.recipe or {}).get("window"):
        return _from_windows(data.ids)
    if "cutoff" in (data.recipe or {}):
        return _from_cutoffs(data)
    timeline = _from_clock_columns(data) or _from_dated_ids(data) or _from_dated_meta(data)
    if timeline is None or len(data) < MIN_WINDOWS * timeline.n_series:
        return None
    return timeline


class BagTimes(NamedTuple):
    """Each bag's time: as days since 1970 or a plain number, and as it is written."""

    values: np.ndarray
    names: np.ndarray
    are_dates: bool


def bag_times(data: Collection) -> BagTimes | None:
    """Find each bag's cut-off, the start of its window, or the date in its id, if it has one."""
    recipe = data.recipe or {}
    if "cutoff" in recipe:
        written = data.meta[recipe["cutoff"]]
    elif recipe.get("window"):
        written = pd.Series(data.ids.astype(str)).str.rpartition("|")[2]
    elif (parts := _dated_ids(data)) is not None:
        written = parts["time"]
    else:
        return None
    codes, distinct = pd.factorize(written)
    if not _DATED_ID.fullmatch(str(distinct[0])):
        return BagTimes(pd.to_numeric(distinct).to_numpy(float)[codes], written.to_numpy(), False)
    times = _likeliest_times(pd.Series(distinct))
    if times is None:
        return None
    days = (times.to_numpy() - np.datetime64(0, "us")) / np.timedelta64(1, "D")
    return BagTimes(days[codes], written.to_numpy(), True)


def _from_cutoffs(data: Collection) -> Timeline | None:
    """Take each entity's bags of events for a series."""
    entity = (data.recipe or {}).get("entity")
    if entity is None:
        return None
    series, entities = pd.factorize(data.meta[entity])
    times = bag_times(data) if len(data) >= MIN_WINDOWS * len(entities) else None
    return None if times is None else Timeline(series, _ranks(times.values))


def _from_windows(ids: np.ndarray) -> Timeline:
    """Read ids such as ``JFK|2013-01-05``, which end in the start of their window."""
    parts = pd.Series(ids.astype(str)).str.rpartition("|")
    starts = pd.to_numeric(parts[2], errors="coerce")
    if starts.hasnans:
        # Dates are written as in ISO 8601, so they sort as text.
        starts = parts[2]
    return Timeline(_ranks(parts[0]), _ranks(starts))


def _from_clock_columns(data: Collection) -> Timeline | None:
    """Read a key such as ``origin,month,day``, in which numbered columns count time."""
    names = [name.strip() for name in ((data.recipe or {}).get("bag") or "").split(",")]
    clocks = list(filter(None, (spelling_among(name, names) for name in _CLOCK_NAMES)))
    if not clocks:
        return None
    if len(names) == 1:
        key = pd.DataFrame({names[0]: data.ids})
    else:
        spellings = {name: spelling_among(name, data.meta) for name in names}
        if not all(spellings.values()):
            return None
        key = pd.DataFrame({name: data.meta[spelling] for name, spelling in spellings.items()})
    times = key[clocks].apply(pd.to_numeric, errors="coerce")
    if times.isna().any(axis=None):
        return None
    return Timeline(_row_ranks(key.drop(columns=clocks)), _row_ranks(times))


def _dated_ids(data: Collection) -> pd.DataFrame | None:
    """Split each id into its ``time``, and what is ``before`` and ``after``, if all have one."""
    # One id settles it for most data, whose other ids then stay in their store.
    first_id = np.asarray(data.table.lazy_ids[np.array([0])])[0]
    if not _DATED_ID.fullmatch(str(first_id)):
        return None
    parts = pd.Series(data.ids.astype(str), dtype=object).str.extract(_DATED_ID)
    return None if parts["time"].hasnans else parts


def _from_dated_ids(data: Collection) -> Timeline | None:
    """Read ids such as ``pump_2024-03-01.csv``, each of which holds a date."""
    parts = _dated_ids(data)
    if parts is None:
        return None
    codes, texts = pd.factorize(parts["time"])
    times = _likeliest_times(pd.Series(texts))
    if times is None:
        return None
    return Timeline(_row_ranks(parts[["before", "after"]]), _ranks(times)[codes])


def is_name_of_a_time(name: str) -> bool:
    return name.lower() in _CLOCK_NAMES or name.lower().endswith(("date", "time"))


def _from_dated_meta(data: Collection) -> Timeline | None:
    """Read a column of ``meta`` in which ungrouped bags follow each other at an even pace."""
    if data.groups is not None:
        return None
    for name in filter(is_name_of_a_time, data.table.meta_names):
        steps = even_steps(data.meta[name])
        if steps is not None:
            return Timeline(np.zeros(len(data), np.int64), steps)
    return None


def even_steps(dates: pd.Series) -> np.ndarray | None:
    """Rank dates that are evenly spaced, as in one series. Return None for any others."""
    if len(dates) < MIN_WINDOWS or not _DATED_ID.fullmatch(str(dates.iloc[0])):
        return None
    if not dates.is_unique:
        return None
    times = _likeliest_times(dates.astype(str))
    if times is None:
        return None
    gaps = times.sort_values().diff().dropna()
    # Months differ in length by a tenth.
    is_usual = (gaps - gaps.median()).abs() <= 0.11 * gaps.median()
    return _ranks(times) if is_usual.mean() > 0.5 else None


def _likeliest_times(texts: pd.Series) -> pd.Series | None:
    """Parse dates that are only to be sorted, or return None if some are no dates.

    So what ``parse_dates`` refuses is guessed here: a century, a month's first day, and the order
    of day and month that puts the dates closest together.
    """
    if texts.hasnans:
        return None
    words = [_completed(text) for text in texts]
    readings = []
    for order in (DAY_FIRST, MONTH_FIRST) if day_orders(words) else ("",):
        with suppress(BadDateError):
            readings.append(pd.Series(parse_dates(words, order)))
    if texts.nunique() < 2:
        return next(iter(readings), None)
    return min(readings, key=lambda times: times.sort_values().diff().median(), default=None)


def _completed(text: str) -> str:
    """Write 2024-03 with a day, and 1.3.24 with slashes and a century."""
    if _YEAR_AND_MONTH.fullmatch(text):
        return f"{text[:4]}-{text[5:]}-01"
    match = _YEAR_LAST.fullmatch(text)
    if match is None:
        return text
    first, second, century, year, time = match.groups()
    century = century or ("19" if int(year) >= _FIRST_YEAR_OF_THE_1900S else "20")
    return f"{first}/{second}/{century}{year}{time}"


def _ranks(values: pd.Series | np.ndarray) -> np.ndarray:
    return pd.factorize(values, sort=True)[0]


def _row_ranks(frame: pd.DataFrame) -> np.ndarray:
    """Rank each row among the distinct rows. Without columns, all the rows are alike."""
    if frame.columns.empty:
        return np.zeros(len(frame), np.int64)
    return frame.groupby(list(frame), dropna=False).ngroup().to_numpy()
