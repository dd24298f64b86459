"""Bringing sides of events to one footing: the same entities, length of time and columns."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from kmedist.data.bag_table import BagTable
from kmedist.data.event_columns import bare_preprocessor, is_measured
from kmedist.data.event_log import time_ranges
from kmedist.data.events import Events
from kmedist.data.preprocessing import GAP, TABLE, Impute, OneHot, Preprocessor, Step, Transform
from kmedist.data.recipes import NO_GROUP
from kmedist.data.spelling import word_codes
from kmedist.data.stored_events import entity_ids
from kmedist.data.timing import Timing
from kmedist.errors import DataError, OptionError, listing
from kmedist.read.decide import EMPTY

# Two sides follow one population if so many of the smaller one's entities are in both.
_MIN_SHARED_ENTITIES = 0.1
# Periods this close in length, as any two months are, are meant to be alike.
_MIN_LENGTH_RATIO = 7 / 8
_UNREMARKABLE_RATIO = 0.99
# Keeps the oldest rows of a period within its own length, despite rounding.
_SLACK = 1e-9
_MAX_CATEGORIES = 100
_READ_ALIKE = "Read the second with like= (the first)."


class EventSides(NamedTuple):
    """Sides that can be compared, the reason for each column left out, and notes for the result."""

    sides: list[Events]
    left_out: dict[str, str]
    notes: list[str]


class _Period(NamedTuple):
    """The first and last time in a side's log, and the ``end`` from which its ages count.

    There is no end if the bags have several.
    """

    first: float
    last: float
    end: float | None


def aligned_events(sides: Sequence[Events]) -> EventSides:
    """Prepare one labelled side or two. Neither side has more say than the other in anything."""
    notes: list[str] = []
    if len(sides) == 2:
        _require_same_times(*map(_timing, sides))
        sides = _cut_alike(sides, notes)
    preprocessor, left_out = _common_columns(sides)
    return EventSides([side.with_columns_of(preprocessor) for side in sides], left_out, notes)


def needed_columns(compared: Sequence[Events]) -> list[str]:
    """Name the compared columns that new events must have: those that every side's log had."""
    columns = compared[0].preprocessor.columns
    return [name for name in columns if all(name in _logged(side) for side in compared)]


def events_like(events: Events, wanted: Preprocessor, needed: list[str]) -> Events:
    """Give new events the ``wanted`` columns of those that were compared."""
    assert wanted.timing is not None
    _require_same_times(wanted.timing, _timing(events))
    lacking = [name for name in needed if not _has_column(events, name)]
    if lacking:
        raise DataError(f"These events lack the column {listing(lacking)}, which was compared.")
    _require_same_transforms([wanted, events.log.preprocessor or wanted], needed)
    return events.with_columns_of(wanted)


def _timing(events: Events) -> Timing:
    assert events.preprocessor.timing is not None
    return events.preprocessor.timing


def _logged(events: Events) -> tuple[str, ...]:
    assert events.log.columns is not None
    return events.log.columns


def _has_column(events: Events, name: str) -> bool:
    """Say whether the source had a column, even if the reader dropped it for being empty."""
    left_out = (events.log.summary or events.summary or {}).get("left_out", {})
    return name in _logged(events) or left_out.get(name) == EMPTY


def _require_same_times(first: Timing, second: Timing) -> None:
    forms = {(timing.column, timing.is_dated) for timing in (first, second)}
    if len(forms) > 1:
        raise DataError(
            "The samples' times are in different columns, or are dates in only one. "
            f"Give the column one name and one form. {_READ_ALIKE}"
        )


def _require_same_transforms(preprocessors: Sequence[Preprocessor], names: list[str]) -> None:
    changed = [
        name
        for name in names
        if len({own.transforms.get(name) for own in preprocessors if name in own.columns}) > 1
    ]
    if changed:
        raise DataError(f"The samples differ in the transform of {listing(changed)}. {_READ_ALIKE}")


# Entities and periods


def _cut_alike(sides: Sequence[Events], notes: list[str]) -> list[Events]:
    """Cut both sides again, each as of its own end. Sentences on that are added to ``notes``."""
    periods = _periods(sides)
    lookback = _common_lookback(sides, periods, notes)
    tables = _paired_tables(sides, notes)
    cut = []
    for side, period, table in zip(sides, periods, tables, strict=True):
        n_added = len(table) - len(side)
        entities = np.r_[side.entities, np.full(n_added, -1)]
        cutoffs = side.cutoffs
        if cutoffs is not None:
            cutoffs = np.r_[cutoffs, np.full(n_added, cutoffs.max())]
        assert side.recipe is not None
        recipe = side.recipe | {"lookback": lookback}
        bare = bare_preprocessor(side.log, recipe)
        timing = replace(_timing(side), origin=period.end, lookback=lookback)
        like = replace(bare, timing=timing)
        events = Events.from_log(side.log, table, entities, cutoffs, recipe, like)
        events.summary = side.summary
        cut.append(events)
    return cut


def _periods(sides: Sequence[Events]) -> list[_Period]:
    """Find where each side ends: at its cut-off, or else at its own last row."""
    has_origin = any(side.cutoffs is not None or _timing(side).origin is not None for side in sides)
    # A cut-off lies a little after the last row, such as a day. A side without one must end alike.
    cut = [side for side in sides if side.cutoffs is not None]
    margin = _least_age(cut[0]) if len(cut) == 1 else 0.0
    periods = []
    for side in sides:
        firsts, lasts = time_ranges(side.log, _timing(side).column)
        end = float(lasts.max()) + margin if has_origin else None
        if side.cutoffs is not None:
            end = None if np.ptp(side.cutoffs) else float(side.cutoffs[0])
        periods.append(_Period(float(firsts.min()), float(lasts.max()), end))
    earlier, later = sorted(periods, key=lambda period: period.first)
    is_shared = len(cut) == 2 and earlier.end is not None and earlier.end == later.end
    if is_shared and earlier.last < later.first:
        raise OptionError(
            "One sample ends before the other begins, so one cut-off would make their ages differ. "
            "Give each its own, as in --cutoff 2024-04-01,2024-05-01, or leave it out."
        )
    return periods


def _least_age(events: Events) -> float:
    ages = events.sampled_columns()[1][_timing(events).column]
    return float(ages.min()) if len(ages) else 0.0


def _common_lookback(
    sides: Sequence[Events], periods: Sequence[_Period], notes: list[str]
) -> float | None:
    """Take the shorter lookback, or the shorter period if the two are nearly of one length."""
    lookback = min(filter(None, (_timing(side).lookback for side in sides)), default=None)
    lengths = [
        min(period.end - period.first, lookback or np.inf)
        for period in periods
        if period.end is not None
    ]
    if len(lengths) < 2 or min(lengths) <= 0 or lengths[0] == lengths[1]:
        return lookback
    unit = " days" if _timing(sides[0]).is_dated else ""
    spans = f"The sides reach back {lengths[0]:.4g} and {lengths[1]:.4g}{unit} from their ends"
    ratio = min(lengths) / max(lengths)
    if ratio < _MIN_LENGTH_RATIO:
        notes.append(f"{spans}, which counts as a difference. --lookback takes as much of each.")
        return lookback
    if ratio < _UNREMARKABLE_RATIO:
        notes.append(f"{spans}, so only the last {min(lengths):.4g}{unit} of each were compared.")
    return min(lengths) * (1 + _SLACK) + _SLACK


def _paired_tables(sides: Sequence[Events], notes: list[str]) -> list[BagTable]:
    """Group each entity's bags across the sides, and add an empty bag where a side lacks it."""
    names = [pd.Index(entity_ids(side).astype(str)) for side in sides]
    n_shared = len(names[0].intersection(names[1]))
    tables = [replace(side.table, labels=None) for side in sides]
    if not n_shared:
        return tables
    is_ungrouped = any((side.recipe or {}).get("subject") == NO_GROUP for side in sides)
    if not is_ungrouped and any(table.groups is None for table in tables):
        tables = [
            replace(table, groups=own.to_numpy(object))
            for table, own in zip(tables, names, strict=True)
        ]
    is_one_population = n_shared >= _MIN_SHARED_ENTITIES * min(map(len, names))
    if not is_one_population or not all(map(_has_every_entity, sides)):
        return tables
    added = [np.flatnonzero(~names[1 - i].isin(names[i])) for i in (0, 1)]
    if any(map(len, added)):
        notes.append(
            f"{len(added[1]):,} ids are only in the first, and {len(added[0]):,} only in the "
            "second. Each counts as a bag with no rows on the other side."
        )
    return [_extended(tables[i], tables[1 - i], added[i]) for i in (0, 1)]


def _has_every_entity(events: Events) -> bool:
    """Say whether the bags are whichever entities had rows, and not ones that the user chose."""
    return np.array_equal(events.entities, np.arange(len(events.log)))


def _extended(table: BagTable, other: BagTable, rows: np.ndarray) -> BagTable:
    """Add some rows of another table."""
    if not len(rows):
        return table

    def joined(name: str, dtype: type) -> np.ndarray | None:
        own, theirs = getattr(table, name), getattr(other, name)
        if own is None or theirs is None:
            return None
        return np.concatenate([own.astype(dtype), theirs[rows].astype(dtype)])

    meta = pd.concat([table.meta, other.meta.iloc[rows]], ignore_index=True)[list(table.meta)]
    ids = joined("ids", str)
    assert ids is not None
    extended = BagTable.from_arrays(
        len(ids), ids, None, joined("groups", str), joined("bag_weights", float), meta
    )
    return extended.with_input_paths(table.input_paths)


# Columns


def _common_columns(sides: Sequence[Events]) -> tuple[Preprocessor, dict[str, str]]:
    """Choose columns and categories from all the sides' rows together, with ``GAP`` in the gaps.

    Also give the reason for each column that is left out.
    """
    bares, samples, owners = zip(*(side.sampled_columns() for side in sides), strict=True)
    names = list(dict.fromkeys(name for bare in bares for name in bare.columns))
    _require_same_transforms(bares, names)
    if len({bare.weight is None for bare in bares}) > 1:
        raise DataError(f"Only one sample's rows have weights. {_READ_ALIKE}")
    dates = {name for side in sides for name in _timing(side).dates}
    time = _timing(sides[0]).column
    tables: dict[str, list[str]] = {}
    for bare in bares:
        for table, own in bare.tables.items():
            tables[table] = list(dict.fromkeys([*tables.get(table, ()), *own]))

    steps: list[Step] = []
    left_out = {}
    for name in names:
        values = [
            sample.get(name, np.full(len(own), np.nan))
            for sample, own in zip(samples, owners, strict=True)
        ]
        may_be_fact = name in dates or len(sides) == 1
        if not all(_has_column(side, name) for side in sides):
            left_out[name] = "read in only one sample"
        elif name == TABLE:
            steps.append(OneHot(TABLE, tuple(tables)))
        elif name == time:
            steps.append(Impute(name, GAP))
        elif may_be_fact and not any(map(is_measured, values, owners)):
            left_out[name] = "it does not vary within bags"
        elif _names_the_sides(values):
            left_out[name] = "one value in each sample"
        else:
            steps.append(_step_of(name, sides, values))
    used = tuple(step.column for step in steps)
    transforms = {
        name: step
        for bare in bares
        for name, step in bare.steps_of(Transform).items()
        if name in used
    }
    tables = {table: [name for name in own if name in used] for table, own in tables.items()}
    common = replace(bares[0], columns=used, tables=tables if TABLE in used else {})
    return common.with_ordered([*transforms.values(), *steps]), left_out


def _names_the_sides(values: Sequence[np.ndarray]) -> bool:
    """Say whether a column has one value throughout each of two sides, and not the same one."""
    are_constant = all(len(own) and np.ptp(own) == 0 for own in values)
    return are_constant and values[0][0] != values[-1][0]


def _step_of(name: str, sides: Sequence[Events], values: Sequence[np.ndarray]) -> Step:
    """Make the step for a column, given its sampled values on each side."""
    vocabularies = [(side.log.recipe or {}).get("coded", {}).get(name) for side in sides]
    kinds = {
        (words is None, name in _timing(side).dates)
        for side, words, own in zip(sides, vocabularies, values, strict=True)
        if not np.isnan(own).all()
    }
    if len(kinds) > 1:
        raise DataError(
            f"Column {name!r} holds another kind of value in each sample, among numbers, text and "
            f"dates. {_READ_ALIKE}"
        )
    if not any(not is_number for is_number, _ in kinds):
        return Impute(name, GAP)
    words = sorted({word for own in vocabularies for word in own or ()})
    spellings = dict(zip(word_codes(words), words, strict=True))
    counts = pd.Series(np.concatenate(values)).value_counts().sort_index()
    common = counts[counts.index.isin(spellings)].nlargest(_MAX_CATEGORIES).index
    return OneHot.pooling(name, sorted(spellings[code] for code in common))
