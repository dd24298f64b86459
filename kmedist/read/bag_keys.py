"""Finding what says which bag a row is in: a column, several, a window of time, or its file."""

from dataclasses import replace

from kmedist.errors import DataError, OptionError
from kmedist.read.catalog import FILE, Catalog
from kmedist.read.column_kinds import WINDOW_TIMES
from kmedist.read.derived import BagKey, key_name
from kmedist.read.options import ReadOptions
from kmedist.read.windows import Window


def bag_column(catalog: Catalog, options: ReadOptions, holds_many_files: bool) -> str | None:
    """The column or field that names a row's bag; or None, if nothing does.

    One that has to be made from others is added to the catalog.
    """
    if options.bag is not None:
        names = catalog.names.split([options.bag]) or [options.bag]
        columns = list(dict.fromkeys(catalog.require(name, "bag") for name in names))
    else:
        columns = list(filter(None, [_implied_column(catalog, options, holds_many_files)]))
    if options.window is None and len(columns) < 2:
        return next(iter(columns), None)
    key = BagKey(tuple(columns), (key_name(columns),), options.na_values or [])
    if options.window is not None:
        key = _with_window(key, Window.from_text(options.window), catalog, options)
    catalog.add_derived(key)
    return key.outputs[0]


def bag_fields(catalog: Catalog, bag: str | None) -> list[str]:
    """The columns that a made id consists of, which go into ``meta``."""
    key = catalog.derivations.get(bag or "")
    if not isinstance(key, BagKey):
        return []
    whole = key.inputs[:-1] if key.window else key.inputs
    return [name for name in (*whole, *key.outputs[1:]) if name != FILE]


def _with_window(key: BagKey, window: Window, catalog: Catalog, options: ReadOptions) -> BagKey:
    column = catalog.require(window.column, "window")
    if column in key.inputs:
        raise OptionError(f"{column!r} makes the windows, so leave it out of bag= (--bag).")
    catalog.passive[column] = WINDOW_TIMES if window.unit else "it makes the windows"
    start = f"{column} window" if catalog.names.find("window") else "window"
    catalog.names = catalog.names.extended([start])
    return replace(
        key,
        inputs=(*key.inputs, column),
        outputs=(key_name([*key.inputs, options.window or ""]), start),
        window=window,
        date_format=catalog.date_forms.get(column, ""),
    )


def _implied_column(catalog: Catalog, options: ReadOptions, holds_many_files: bool) -> str | None:
    first = catalog.sheets[0]
    earlier = options.earlier.get("layout")
    several_in_one = [sheet for sheet in catalog.sheets if sheet.bag_column and not sheet.is_bag]
    if several_in_one and len(catalog.sheets) > 1:
        raise DataError(
            f"{several_in_one[0].name} holds many bags in one array, so read it on its own."
        )
    if first.bag_column and len(catalog.sheets) == 1 and not (first.is_bag and earlier == "files"):
        return first.bag_column
    if earlier in ("files", "rows"):
        return FILE if earlier == "files" else None
    if earlier and options.earlier.get("window"):
        return None
    # Folders such as year=2024 hold the pieces of one table.
    is_partitioned = any(name not in catalog.passive for name in catalog.fields)
    files_are_bags = holds_many_files and not is_partitioned
    return FILE if files_are_bags or first.is_bag or options.name_pattern else None
