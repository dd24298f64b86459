"""The source's columns of times: which one ``time=`` names, and which rows lie before a cut-off."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from kmedist.compute.execution import run_graph
from kmedist.compute.graphs import Graph, add_tree, add_value, unique_name
from kmedist.data.dates import utc_offsets, zone_name
from kmedist.data.timeline import is_name_of_a_time
from kmedist.errors import DataError, OptionError, listing
from kmedist.read.bag_keys import WINDOW_TIMES, found_in_all_rows, settle_date_formats
from kmedist.read.column_plan import DATES, ColumnPlan
from kmedist.read.cutoffs import possible_cutoffs, refuse_unnamed_cutoffs
from kmedist.read.label_table import LabelTable
from kmedist.read.labels import RolePlan, match_rows
from kmedist.read.names import Names, folded
from kmedist.read.options import ReadOptions
from kmedist.read.source import FILE, Source, SourcePart, add_reading, group_into_tasks
from kmedist.read.values import (
    BadValueError,
    ColumnCells,
    as_arrow,
    as_days,
    as_floats,
    as_text,
    codes_of,
    content_of,
    stored_type,
    words_in,
)

_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])")


def with_time_column(source: Source, options: ReadOptions) -> ReadOptions:
    """Find the column that ``time`` names, and count it among the ``dates`` if it holds any."""
    if options.time is None:
        if options.has_cutoff or options.lookback:
            raise OptionError(
                "A cutoff or a lookback needs the column of times, as time= (--time)."
            )
        return options
    if options.window and options.has_cutoff:
        raise OptionError("A window ends its own bag, so it takes no cutoff. Leave out one.")
    name = source.require(source.names.find(options.time) or options.time_names[0], "time")
    if len(options.time_names) > 1 and not (source.table_columns or "," in name):
        raise OptionError(f"One table has one column of times, not {listing(options.time_names)}.")
    options = replace(options, time=options.time if "," in options.time else name)
    patterns = source.names.split(list(options.dates or ()))
    if any(name in source.matching(each) for each in patterns) or options.earlier.get("time"):
        return options
    pieces = source.head([name]).get(name, ())
    content = content_of(pieces, source.has_type(name))
    if content in ("number", "unsure") and name not in source.fields:
        words = words_in(pieces)
        if not words or not all(map(_COMPACT_DATE.fullmatch, words)):
            return options
        return replace(options, dates={**(options.dates or {}), name: "%Y%m%d"})
    if content == "unusable":
        raise DataError(
            f"Column {name!r} of {source.name} holds neither dates nor numbers. Give another time."
        )
    return replace(options, dates={**(options.dates or {}), name: ""})


def other_time_formats(options: ReadOptions) -> dict[str, str]:
    """Pick from ``dates`` the formats of further tables' times, which go by their own names."""
    others = Names(set(options.time_names) - set(options.time_names[:1]))
    return {name: form for name, form in (options.dates or {}).items() if others.find(name)}


def with_clocks(plan: ColumnPlan, source: Source, options: ReadOptions) -> ColumnPlan:
    """Add to a plan of events the zone of its dates, and the format of each table's times."""
    if plan.time is None or plan.time not in plan.dates:
        return plan
    given = {folded(name): form for name, form in other_time_formats(options).items()}
    formats = {
        i: given[folded(table.own_time)]
        for i, table in enumerate(source.tables)
        if table.own_time and given.get(folded(table.own_time))
    }
    zone = options.earlier.get("time_zone") or _time_zone(source, plan.time)
    return replace(plan, time_zone=zone, time_formats=formats)


def _time_zone(source: Source, name: str) -> str | None:
    """Choose the zone of a column's times: the first that its type has, or else its text."""
    pieces = [as_arrow(piece) for piece in source.head([name]).get(name, ())]
    zones = [piece.type.tz for piece in pieces if pa.types.is_timestamp(piece.type)]
    if any(zones) or not any(map(_offsets_in, pieces)):
        return next(filter(None, zones), None)
    # On the clock that is furthest ahead, a cut-off with no zone lets in no row that is too late.
    return zone_name(max(found_in_all_rows(source, name, _offsets_in)))


def _offsets_in(cells: ColumnCells) -> set[float]:
    if stored_type(cells) != "text":
        return set()
    offsets = utc_offsets(as_text(cells).dictionary)
    return set(np.unique(offsets[~np.isnan(offsets)]).tolist())


def refuse_rows_after_dates(
    source: Source, plan: ColumnPlan, table: LabelTable, roles: RolePlan, options: ReadOptions
) -> None:
    """Refuse data with times, but no ``time``, whose rows run past a date of the label table."""
    dated = [name for name, why in plan.left_out.items() if why in (DATES, WINDOW_TIMES)]
    dated += plan.dates
    numeric = [name for name in plan.number_columns if is_name_of_a_time(name)]
    key = roles.in_data["key"][0] if len(roles.in_data["key"]) == 1 else plan.bag
    for name in filter(source.is_once_in_every_table, dict.fromkeys([*dated, *numeric])):
        candidates = possible_cutoffs(table, options, name, name in dated) if key else {}
        if not candidates or key is None:
            continue
        form = None
        if name in dated:
            own = replace(options, dates={name: plan.dates.get(name, "")})
            form = settle_date_formats(source, own)[name]
        ranges = _time_ranges(source, key, name, form)
        ids = ranges.index.to_numpy(object)
        match = match_rows(ids, roles, table, options, key == FILE) if len(ids) else None
        if match is not None:
            refuse_unnamed_cutoffs(table, candidates, match, name, *ranges.to_numpy().T)


def _time_ranges(source: Source, key: str, name: str, form: str | None) -> pd.DataFrame:
    """Find the first and last time of the rows with each key. Numbers have no ``form``."""
    graph = Graph()
    task = unique_name("date-ranges")
    shared = add_value(graph, unique_name("columns"), (key, name, form))
    keys = [
        add_reading(graph, (task, i), _ranges_in_parts, shared, parts)
        for i, parts in enumerate(group_into_tasks(source.parts([key, name])))
    ]
    return run_graph(graph, [add_tree(graph, keys, _joined_ranges)], "Reading dates")[0]


def _ranges_in_parts(columns: tuple[str, str, str | None], parts: list[SourcePart]) -> pd.DataFrame:
    key, name, form = columns
    ranges = []
    for part in parts:
        cells = part.read((), [key, name])
        ids = as_text(cells[key])
        try:
            days = as_floats(cells[name], None) if form is None else as_days(cells[name], form, ())
        except BadValueError:
            # Times of day, and words that only look like dates, cannot be set against a date.
            days = np.full(len(ids), np.nan)
        found = pd.Series(days).groupby(codes_of(ids)).agg(["min", "max"]).drop(-1, errors="ignore")
        ranges.append(found.set_axis(ids.dictionary.take(found.index.to_numpy()).to_pylist()))
    return _joined_ranges(*ranges)


def _joined_ranges(*parts: pd.DataFrame) -> pd.DataFrame:
    return pd.concat(parts).groupby(level=0, sort=False).agg({"min": "min", "max": "max"})
