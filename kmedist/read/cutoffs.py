"""Cut-offs: reading them, and refusing a label table that has some which nobody named."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa

from kmedist.data.dates import DAY_FIRST, day_orders, settled_order
from kmedist.data.spelling import MISSING
from kmedist.data.timing import Timing
from kmedist.errors import DataError, OptionError, listing
from kmedist.read.label_table import LabelTable, RowMatch
from kmedist.read.names import folded, words_of
from kmedist.read.options import ReadOptions
from kmedist.read.values import BadValueError, as_days, as_floats, content_of

# Of a column of numbers, only the name shows that it holds times.
_NAME_OF_A_CUTOFF = re.compile(r"(.* )?(cut ?off|as ?of|snapshot|index (date|day|time))( .*)?")
_GLANCED_ROWS = 500


@dataclass(frozen=True, eq=False)
class Cutoffs:
    """One cut-off for all, or one for each row of a label table that has them in a ``column``."""

    times: np.ndarray
    column: str | None

    @classmethod
    def from_options(
        cls,
        options: ReadOptions,
        table: LabelTable | None,
        timing: Timing,
        form: str,
        zone: str | None,
    ) -> Self | None:
        """Read any cut-offs, as times of data whose dates have this ``form`` and ``zone``."""
        if not options.has_cutoff:
            return None
        assert options.cutoff is not None
        column = table.names.find(options.cutoff) if table else None
        if table is None or column is None:
            return cls(_one_cutoff(options.cutoff, table, timing, form, zone), None)
        cells = table.columns[column]
        form = table.date_formats(options).get(column) or _format_of(cells, form)
        try:
            times = _as_times(cells, timing, form, zone, table.decimal)
        except BadValueError as error:
            raise DataError(
                f"{table.name}, row {error.row + 1}: the cut-off {column!r} {error.problem}. "
                f"{_kind_of_times(timing)}"
            ) from None
        if not np.isfinite(times).all():
            raise DataError(
                f"{table.name}, row {np.isfinite(times).argmin() + 1}: the cut-off {column!r} is "
                "missing. Fill it in, or remove the row."
            )
        return cls(times, column)

    def latest_by_entity(self, match: RowMatch | None, n_entities: int) -> np.ndarray:
        """Give each entity its last cut-off, which is −∞ if the label table does not list it."""
        if match is None:
            return np.full(n_entities, self.times.max())
        latest = np.full(n_entities + 1, -np.inf)
        np.maximum.at(latest, match.key_of_row, self.times)
        return latest[:-1]


def _kind_of_times(timing: Timing) -> str:
    if timing.is_dated:
        return f"The times in {timing.column!r} are dates."
    return (
        f"The times in {timing.column!r} are numbers; if they stand for dates, give their format "
        f"with dates= (--dates), as in '{timing.column}=%Y%m%d' or '{timing.column}=%s'."
    )


def _one_cutoff(
    text: str, table: LabelTable | None, timing: Timing, form: str, zone: str | None
) -> np.ndarray:
    cells = np.array([text], object)
    with suppress(BadValueError):
        times = _as_times(cells, timing, _format_of(cells, form), zone, ".")
        if np.isfinite(times).all():
            return times
    example = "a date such as 2024-12-31" if timing.is_dated else "a number"
    columns = f"{table.name} has {listing(table.columns, 12)}" if table else "none is given"
    raise OptionError(
        f"cutoff is {text!r}. It takes {example}, or a column of the label table, and {columns}. "
        f"{_kind_of_times(timing)}"
    )


def _format_of(cells: np.ndarray, data_format: str) -> str:
    """Choose the format of some dates: what they show themselves, or else the data's."""
    words = [word for word in pd.unique(cells) if word]
    if all(re.match(r"\d{4}-\d\d-\d\d", word) for word in words):
        return ""
    return settled_order(day_orders(words)) or data_format


def _as_times(
    cells: np.ndarray, timing: Timing, form: str, zone: str | None, decimal: str | None
) -> np.ndarray:
    """Convert text to the units of the times. Dates that name a zone move to the data's clock."""
    if not timing.is_dated:
        return as_floats(pa.array(cells, pa.string()), decimal).astype(np.float64)
    return as_days(pa.array(cells, pa.string()), form, (), zone)


def possible_cutoffs(
    table: LabelTable, options: ReadOptions, time: str, are_dates: bool
) -> dict[str, np.ndarray | None]:
    """Read the label table's columns that could be cut-offs, as days since 1970 or as numbers.

    One gives None if only its name shows this, and it cannot be set against the column ``time``.
    Beside a cut-off for all, only those with such names count.
    """
    found: dict[str, np.ndarray | None] = {}
    formats = table.date_formats(options)
    for name, cells in table.columns.items():
        is_named = bool(_NAME_OF_A_CUTOFF.fullmatch(words_of(name))) or folded(name) == folded(time)
        filled = pa.array(cells[pd.notna(cells)][:_GLANCED_ROWS], pa.string())
        has_dates = name in formats or content_of([filled], False) == "dates"
        is_unnamed_date = are_dates and has_dates and not options.has_cutoff
        if name in (options.label or ()) or not (is_named or is_unnamed_date):
            continue
        try:
            if are_dates:
                words = [word for word in pd.unique(cells) if word and word not in MISSING]
                # Dates such as 01/04/2024 are worth a refusal on either reading.
                form = formats.get(name) or settled_order(day_orders(words)) or DAY_FIRST
                found[name] = as_days(pa.array(cells, pa.string()), form, ())
            else:
                found[name] = as_floats(pa.array(cells, pa.string()), table.decimal)
        except BadValueError:
            if is_named and has_dates:
                found[name] = None
    return found


def refuse_unnamed_cutoffs(
    table: LabelTable,
    candidates: dict[str, np.ndarray | None],
    match: RowMatch,
    time_column: str,
    firsts: np.ndarray,
    lasts: np.ndarray,
) -> None:
    """Refuse a label table with a date that falls among its bag's rows, which may then leak.

    ``firsts`` and ``lasts`` are the times of the first and last rows of each of ``match.keys``.
    """
    rows = np.flatnonzero(match.key_of_row >= 0)
    keys = match.key_of_row[rows]
    for name, times in candidates.items():
        if times is None:
            raise OptionError(
                f"Column {name!r} of {table.name} seems to hold cut-offs, which cannot be set "
                f"against the times in {time_column!r}. Give the format of either with dates= "
                f"(--dates), and time={time_column!r}, cutoff={name!r}. To pass over it and use "
                "all the rows, give cutoff='none' (--cutoff none)."
            )
        is_among = (firsts[keys] < times[rows]) & (times[rows] <= lasts[keys])
        if is_among.any() and name != match.column:
            raise OptionError(
                f"Column {name!r} of {table.name} falls among the rows of "
                f"{len(np.unique(keys[is_among])):,} bags, such as "
                f"{listing(pd.unique(match.keys[keys[is_among]]), 3)}. If it is the time of the "
                f"prediction, later rows would give the label away: give time={time_column!r}, "
                f"cutoff={name!r} (--time {time_column} --cutoff {name}). To pass over it and use "
                "all the rows, give cutoff='none' (--cutoff none)."
            )
