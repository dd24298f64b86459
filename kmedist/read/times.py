"""The source's columns of times: which one ``time=`` names, and which rows lie before a cut-off."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from kmedist.compute.execution import run_graph
from kmedist.compute.graphs import Graph, add_tree, add_value, unique_name
from kmedist.data.dates import zone_of
from kmedist.errors import DataError, OptionError
from kmedist.read.bag_keys import WINDOW_TIMES, settle_date_formats
from kmedist.read.column_plan import DATES, ColumnPlan
from kmedist.read.cutoffs import possible_cutoffs, refuse_unnamed_cutoffs
from kmedist.read.label_table import LabelTable
from kmedist.read.labels import RolePlan, match_rows
from kmedist.read.options import ReadOptions
from kmedist.read.source import FILE, Source, SourcePart, add_reading, group_into_tasks
from kmedist.read.values import (
    BadValueError,
    as_arrow,
    as_days,
    as_text,
    codes_of,
    content_of,
    stored_type,
    words_in,
)


def with_time_column(source: Source, options: ReadOptions) -> ReadOptions:
    """Find the column that ``time`` names, and count it among the ``dates`` if it holds any."""
    if options.time is None:
        if options.has_cutoff or options.lookback:
            raise OptionError(
                "A cutoff or a lookback needs the column of times, as time= (--time)."
            )
        return options
    name = source.require(source.names.find(options.time) or options.time_names[0], "time")
    options = replace(options, time=options.time if "," in options.time else name)
    if name in source.select(list(options.dates or ()), "dates") or options.earlier.get("time"):
        return options
    content = content_of(source.head([name]).get(name, ()), source.has_type(name))
    if content in ("number", "unsure") and name not in source.fields:
        return options
    if content == "unusable":
        raise DataError(
            f"Column {name!r} of {source.name} holds neither dates nor numbers. Give another time."
        )
    return replace(options, dates={**(options.dates or {}), name: ""})


def time_zone(source: Source, name: str) -> str | None:
    """Name the zone of a column's times, if its type has one or its first rows all show the same."""
    pieces = [as_arrow(piece) for piece in source.head([name]).get(name, ())]
    zones = {piece.type.tz for piece in pieces if pa.types.is_timestamp(piece.type)}
    zones.update(map(zone_of, words_in([each for each in pieces if stored_type(each) == "text"])))
    return zones.pop() if len(zones) == 1 else None


def refuse_rows_after_dates(
    source: Source, plan: ColumnPlan, table: LabelTable, roles: RolePlan, options: ReadOptions
) -> None:
    """Refuse data with dates, but no ``time``, whose rows run past a date of the label table."""
    dated = [name for name, why in plan.left_out.items() if why in (DATES, WINDOW_TIMES)]
    dated = [name for name in (*plan.dates, *dated) if source.is_once_in_every_table(name)]
    key = roles.in_data["key"][0] if len(roles.in_data["key"]) == 1 else plan.bag
    candidates = possible_cutoffs(table, options, are_dates=True) if dated and key else {}
    if not candidates or key is None:
        return
    for name in dated:
        formats = settle_date_formats(
            source, replace(options, dates={name: plan.dates.get(name, "")})
        )
        ranges = _date_ranges(source, key, name, formats[name])
        ids = ranges.index.to_numpy(object)
        match = match_rows(ids, roles, table, options, key == FILE) if len(ids) else None
        if match is not None:
            refuse_unnamed_cutoffs(table, candidates, match, name, *ranges.to_numpy().T)


def _date_ranges(source: Source, key: str, name: str, form: str) -> pd.DataFrame:
    """Find the first and the last date of the rows with each value of a key."""
    graph = Graph()
    task = unique_name("date-ranges")
    shared = add_value(graph, unique_name("columns"), (key, name, form))
    keys = [
        add_reading(graph, (task, i), _ranges_in_parts, shared, parts)
        for i, parts in enumerate(group_into_tasks(source.parts([key, name])))
    ]
    return run_graph(graph, [add_tree(graph, keys, _joined_ranges)], "Reading dates")[0]


def _ranges_in_parts(columns: tuple[str, str, str], parts: list[SourcePart]) -> pd.DataFrame:
    key, name, form = columns
    ranges = []
    for part in parts:
        cells = part.read((), [key, name])
        ids = as_text(cells[key])
        try:
            days = as_days(cells[name], form, ())
        except BadValueError:
            # Times of day, and words that only look like dates, cannot be set against a date.
            days = np.full(len(ids), np.nan)
        found = pd.Series(days).groupby(codes_of(ids)).agg(["min", "max"]).drop(-1, errors="ignore")
        ranges.append(found.set_axis(ids.dictionary.take(found.index.to_numpy()).to_pylist()))
    return _joined_ranges(*ranges)


def _joined_ranges(*parts: pd.DataFrame) -> pd.DataFrame:
    return pd.concat(parts).groupby(level=0, sort=False).agg({"min": "min", "max": "max"})
