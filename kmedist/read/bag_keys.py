"""Finding what says which bag a row is in: a column, several, a window of time, or its file.

Windows need their dates parsed, so the formats of all columns of dates are settled here too.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

from kmedist.compute.execution import run_graph
from kmedist.compute.graphs import Graph, add_value, unique_name
from kmedist.data.dates import day_orders, settled_order
from kmedist.errors import DataError, OptionError
from kmedist.read.derived import BagKey, Window, key_name
from kmedist.read.options import ReadOptions
from kmedist.read.source import FILE, Source, SourcePart, add_reading, group_into_tasks
from kmedist.read.values import ColumnCells, as_text, stored_type

Finder: TypeAlias = Callable[[ColumnCells], set[Any]]

WINDOW_TIMES = "its times make the windows"


def find_bag_column(
    source: Source, options: ReadOptions, date_formats: dict[str, str], holds_many_files: bool
) -> str | None:
    """Name the column or field that holds each row's bag, or return None if rows stand alone.

    One that has to be made from others is added to the source. ``holds_many_files`` says that the
    user gave a list, folder, glob or archive.
    """
    if options.bag is not None:
        names = source.names.split([options.bag]) or [options.bag]
        _require_looked_up_columns(source, options)
        columns = list(dict.fromkeys(source.require(name, "bag") for name in names))
    else:
        implied = _implied_column(source, options, holds_many_files)
        columns = [implied] if implied else []
    if options.window is None and len(columns) < 2:
        return next(iter(columns), None)
    key = BagKey(tuple(columns), (key_name(columns),), options.na_values or [])
    if options.window is not None:
        key = _with_window(key, options.window, source, date_formats)
    source.add_derived(key, named=key.outputs[1:])
    return key.outputs[0]


def _require_looked_up_columns(source: Source, options: ReadOptions) -> None:
    """Refuse new data that lacks a bag column which the earlier data took from a label table."""
    if options.is_newly_given("bag"):
        return
    for name in options.earlier.get("looked_up", ()):
        if not source.names.find(name):
            raise DataError(
                f"{source.name} has no bag column {name!r}. The earlier data took it from a label "
                "table, so give one that has it, with label_table= (--label-table)."
            )


def parts_of_id(source: Source, bag: str | None) -> list[str]:
    """List the columns that a made id consists of, which go into ``meta``."""
    key = source.derivations.get(bag or "")
    if not isinstance(key, BagKey):
        return []
    whole = key.inputs[:-1] if key.window else key.inputs
    return [name for name in (*whole, *key.outputs[1:]) if name != FILE]


def what_makes_a_bag(source: Source, bag: str | None) -> str:
    """Return "rows", "files" or "column", as a recipe's ``layout`` says it."""
    if bag is None:
        return "rows"
    key = source.derivations.get(bag)
    inputs = key.inputs if isinstance(key, BagKey) else [bag]
    return "files" if FILE in inputs else "column"


def _with_window(key: BagKey, text: str, source: Source, date_formats: dict[str, str]) -> BagKey:
    window = Window.from_text(text)
    column = source.require(window.column, "window")
    if column in key.inputs:
        raise OptionError(f"{column!r} makes the windows, so leave it out of bag= (--bag).")
    source.ignored[column] = WINDOW_TIMES if window.unit else "it makes the windows"
    start = f"{column} window" if source.names.find("window") else "window"
    return replace(
        key,
        inputs=(*key.inputs, column),
        outputs=(key_name([*key.inputs, text]), start),
        window=window,
        date_format=date_formats.get(column, ""),
    )


def _implied_column(source: Source, options: ReadOptions, holds_many_files: bool) -> str | None:
    """Find what makes the bags where the user did not say."""
    tables = source.tables
    first = tables[0]
    earlier = options.earlier.get("layout")
    several_in_one = [table for table in tables if table.bag_column and not table.is_bag]
    if several_in_one and len(tables) > 1:
        raise DataError(
            f"{several_in_one[0].name} holds many bags in one array, so read it on its own."
        )
    if first.bag_column and len(tables) == 1 and not (first.is_bag and earlier == "files"):
        return first.bag_column
    if earlier in ("files", "rows"):
        return FILE if earlier == "files" else None
    if earlier and options.earlier.get("window"):
        return None
    # Folders such as year=2024 hold the pieces of one table.
    is_partitioned = any(name not in source.ignored for name in source.fields)
    files_are_bags = holds_many_files and not is_partitioned
    return FILE if files_are_bags or first.is_bag or source.name_pattern else None


def settle_date_formats(source: Source, options: ReadOptions) -> dict[str, str]:
    """Give the format of each column of ``dates`` and of any window's, or "" if none is needed.

    Dates such as 03/04/2024 cost one pass over their column, so that all files agree on the order
    of day and month.
    """
    formats = {
        name: form
        for pattern, form in (options.dates or {}).items()
        for name in source.select([pattern], "dates")
    }
    window = Window.from_text(options.window) if options.window else None
    if window and window.unit:
        formats.setdefault(source.require(window.column, "window"), "")
    for earlier_name, form in options.earlier.get("dates", {}).items():
        name = source.names.find(earlier_name)
        if name in formats and not formats[name]:
            formats[name] = form
    unsettled = [name for name, form in formats.items() if not form]
    for name, pieces in source.head(unsettled).items():
        if any(map(_day_orders, pieces)):
            # If no date settles the order, parsing says so.
            formats[name] = settled_order(found_in_all_rows(source, name, _day_orders))
    return formats


def _day_orders(cells: ColumnCells) -> set[str]:
    if stored_type(cells) != "text":
        return set()
    return day_orders(as_text(cells).dictionary.to_pylist())


def found_in_all_rows(source: Source, name: str, find: Finder) -> set[Any]:
    """Unite what a function finds in each piece of one column."""
    graph = Graph()
    task = unique_name("dates")
    shared = add_value(graph, unique_name("column"), (name, find))
    keys = [
        add_reading(graph, (task, i), _found_in_parts, shared, parts)
        for i, parts in enumerate(group_into_tasks(source.parts([name])))
    ]
    return set().union(*run_graph(graph, keys, f"Reading {name}"))


def _found_in_parts(search: tuple[str, Finder], parts: list[SourcePart]) -> set[Any]:
    name, find = search
    return set().union(*(find(part.read((), [name])[name]) for part in parts))
