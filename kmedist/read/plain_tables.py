"""Reading rows that stand alone as a table, with or without the columns that reading changes.

A squashed table should show its rows as they were written. Reading leaves out some columns and
encodes others, so those are read a second time, as kept columns.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from kmedist import context
from kmedist.data.points import content_fingerprint
from kmedist.data.table import Table
from kmedist.errors import DataError, OptionError, listing, warn, withholding_warnings
from kmedist.read.collect import table_from
from kmedist.read.formats.frames import TableSource, as_frame, is_frame
from kmedist.read.names import is_unnamed
from kmedist.read.options import ReadOptions

# Reasons for leaving a column out that are the user's own, or that tell of no data.
_INTENDED = ("excluded", "not chosen", "an index", "in obs")


def read_rows(
    source: TableSource, options: ReadOptions, like: object, every_column: bool = False
) -> Table:
    """Read a table, with the ``options`` as the user gave them.

    With ``every_column``, the columns that are left out or changed are also kept as written.
    """
    # A stream can be read only once, and the source may be needed again.
    source = as_frame(source) if is_frame(source) else source
    table = table_from(source, _options_for_rows(options, like))
    if every_column and _lost_columns(table):
        return _read_again(source, options, table, _lost_columns(table))
    if _lost_columns(table, _INTENDED):
        table.read_again = partial(_read_again, source, options)
    return table


def _options_for_rows(options: ReadOptions, like: object) -> ReadOptions:
    """Complete the options from ``like``, and refuse those that only bags or Gaussians have."""
    if options.bag_weight:
        raise OptionError(
            "A plain table has no 'bag_weight'. Its rows stand alone, so give their weights as "
            "weight (--weight)."
        )
    # Each row is an example, so its weight is what the other readers call a bag weight.
    complete = replace(options, weight=None, bag_weight=options.weight).following(like)
    unfit = [
        name
        for name in ("bag", "event", "label_table", "errors", "weight")
        if name in complete.given()
    ]
    if unfit:
        raise OptionError(
            f"A plain table has no {listing(unfit)}. Use read_bags or read_gaussians."
        )
    return replace(complete, carried=())


def with_written_columns(table: Table) -> Table:
    """Add the changed and left-out columns to a table, but for those that the user left out."""
    if table.read_again is None:
        return table
    lost = _lost_columns(table, _INTENDED)
    try:
        again = table.read_again(table, lost)
    except DataError:
        again = None
    if again is None or _version(again) != _version(table):
        warn(
            "columns-left-out",
            f"The table's source has changed since it was read, so {listing(lost)} cannot be kept "
            "as written. Read it again, or with keep=.",
        )
        return table
    again.points = replace(again.points, identity=table.points.identity)
    again.recipe = table.recipe
    return again


def _version(table: Table) -> object:
    """Give a value that changes whenever the table's source does."""
    return table.points.input_stamps or content_fingerprint(table.values)


def _lost_columns(table: Table, exempt: Collection[str] = ()) -> list[str]:
    """List the columns that are changed, or left out for a reason not among ``exempt``."""
    summary = table.summary
    recipe = table.recipe
    assert summary is not None
    assert recipe is not None
    names = [name for name, reason in summary["left_out"].items() if reason not in exempt]
    names += [*summary["encoded"], *summary["transformed"]]
    names += [*recipe.get("dates", ()), *recipe.get("indicated", ())]
    return [
        name
        for name in dict.fromkeys(names)
        if not is_unnamed(name) and name not in summary["kept"]
    ]


def _read_again(source: TableSource, options: ReadOptions, table: Table, lost: list[str]) -> Table:
    """Read a table's source as before, and keep the ``lost`` columns too."""
    # The first reading has settled the measurements, and has given any warnings.
    options = replace(options, columns=None, exclude=None, categorical=None, dates=None)
    options = replace(options, keep=[*table.points.kept, *lost])
    if table.groups is not None:
        options = replace(options, group=(table.recipe or {}).get("group"))
    with withholding_warnings(), context.using(reports_inputs=False):
        return table_from(source, _options_for_rows(options, table))
