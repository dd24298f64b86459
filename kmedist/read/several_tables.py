"""Several tables for one bag, such as orders and tickets, or a patient's tubes.

Each table's rows get the field ``TABLE``, which names it, and have gaps in the others' columns.
"""

from collections.abc import Mapping, Sequence

from kmedist.data.preprocessing import TABLE
from kmedist.data.recipes import FILLING
from kmedist.errors import DataError, OptionError, listing, warn
from kmedist.read.names import Names, folded, is_unnamed
from kmedist.read.options import ReadOptions
from kmedist.read.raw_table import RawTable


def named_tables(by_name: Mapping[str, list[RawTable]], options: ReadOptions) -> list[RawTable]:
    """Mark the files or frames of each table that the user has named."""
    if not by_name or not all(isinstance(name, str) and name.strip() for name in by_name):
        raise OptionError("Several tables are given as {name: table}, with a word for each name.")
    earlier = options.earlier.get("tables", {})
    if options.earlier and set(by_name) != set(earlier):
        raise DataError(
            f"The earlier data had the tables {listing(earlier) or 'none'}, and this has "
            f"{listing(by_name)}. Give the same ones; a table may have no rows."
        )
    for name, tables in by_name.items():
        for table in tables:
            table.fields[TABLE] = name
            table.may_be_empty = True
            _require_columns(table, earlier.get(name, ()), options)
    order = list(earlier or by_name)
    times = dict(zip(order, options.time_names, strict=False))
    tables = [table for tables in by_name.values() for table in tables]
    return _checked(tables, options, times if len(order) == len(options.time_names) else None)


def found_tables(tables: list[RawTable], options: ReadOptions) -> list[RawTable]:
    """Tell by their headers which files are which table, if the options allow for several.

    A header with some of another's columns is the same table, with gaps.
    """
    earlier = options.earlier.get("tables", {})
    if earlier:
        return _as_earlier(tables, earlier, options)
    if options.missing not in FILLING or options.earlier or not options.bag:
        return tables
    headers = {
        table.columns: frozenset(map(folded, table.columns)) for table in tables if table.parts
    }
    distinct = list(dict.fromkeys(headers.values()))
    if len(distinct) < 2:
        return tables
    widest = [own for own in distinct if not any(own < other for other in distinct)]
    for table in tables:
        own = frozenset(map(folded, table.columns))
        whole = next((each for each in widest if own <= each), widest[0])
        table.fields[TABLE] = f"table {widest.index(whole) + 1}"
    return _checked(tables, options)


def _as_earlier(
    tables: list[RawTable], earlier: Mapping[str, Sequence[str]], options: ReadOptions
) -> list[RawTable]:
    """Take each file for the earlier table whose columns it comes nearest to having."""
    for table in tables:
        names = Names(table.columns)
        n_found = {name: len(names.find_all(columns)) for name, columns in earlier.items()}
        name = max(earlier, key=lambda name: (n_found[name] - len(earlier[name]), n_found[name]))
        table.fields[TABLE] = name
        if len(earlier) > 1:
            _require_columns(table, earlier[name], options)
    if absent := [name for name in earlier if all(t.fields[TABLE] != name for t in tables)]:
        columns = [column for name in absent for column in earlier[name]]
        warn(
            "lacking-table",
            f"No file has the columns {listing(columns)}, so every bag is taken to have no rows "
            f"of {listing(absent)}. If it has some, give that table too.",
        )
    return _checked(tables, options)


def _require_columns(table: RawTable, columns: Sequence[str], options: ReadOptions) -> None:
    names = Names([*table.columns, *table.fields, *options.time_names])
    lacking = [name for name in columns if not names.find(name)]
    if lacking and table.parts:
        raise DataError(
            f"{table.name} lacks the column {listing(lacking)}, which the earlier table "
            f"{table.fields[TABLE]!r} had. It has {listing(table.columns, 20)}."
        )


def _checked(
    tables: list[RawTable], options: ReadOptions, times: Mapping[str, str] | None = None
) -> list[RawTable]:
    """Refuse what several tables cannot have, and give their columns of times one name.

    ``times`` names each table's own, if the user listed one for each.
    """
    if not options.bag:
        raise OptionError(
            "Say which column the tables share, that names the bag, with bag= (--bag)."
        )
    if options.missing not in (None, *FILLING):
        raise OptionError(
            "Each table has gaps in the others' columns, so rows with gaps can be neither refused "
            "nor dropped. Leave out missing= (--missing)."
        )
    for table in tables if options.time else ():
        _rename_time(table, options.time_names, (times or {}).get(str(table.fields[TABLE])))
    weighted = [table for table in tables if Names(table.columns).find(options.weight or "")]
    for table in tables if weighted else ():
        table.fields[str(Names(weighted[0].columns).find(str(options.weight)))] = "1"
    return tables


def _rename_time(table: RawTable, time_names: list[str], listed: str | None) -> None:
    names = Names(table.columns)
    own = [name for name in dict.fromkeys(time_names) if names.find(name)]
    if not own and table.parts:
        raise DataError(
            f"{table.name} has no time column {listing(time_names)}. Name each table's own, as in "
            "time='ordered,opened' (--time). Facts with no time go in a label table."
        )
    if len(own) > 1 and listed not in own:
        raise OptionError(
            f"{table.name} has {listing(own)}, so it is not clear which holds its times. Name the "
            "tables (--table), and give one time for each, in their order."
        )
    if not own:
        return
    table.own_time = listed if listed in own else own[0]
    first = time_names[0]
    displaced = {str(names.find(first)): f"{first} of {table.fields[TABLE]}"}
    table.rename_columns(displaced | {str(names.find(table.own_time)): first})


def columns_by_table(tables: Sequence[RawTable]) -> dict[str, Names]:
    """List the columns that any file of each table has. A source of one table gives nothing."""
    headers = dict.fromkeys((table.fields.get(TABLE), table.columns) for table in tables)
    columns: dict[str, Names] = {}
    for name, header in headers:
        if name is not None:
            named = (column for column in header if not is_unnamed(column))
            columns[name] = columns.get(name, Names(())).extended(named)
    return columns
