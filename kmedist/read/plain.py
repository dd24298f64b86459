"""``read_table``: files or a frame to a plain table."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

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


def read_table(source: TableSource, *, weight: str | None = None, **options: Any) -> Table:
    """Read rows that stand alone. A table too large for memory stays in its files, with nothing
    held for each row.

    Parameters
    ----------
    weight : str, optional
        The column of the rows' weights.
    source, **options
        As for ``read_bags``, without those that concern bags and label tables.

    Returns
    -------
    Table
        With ``values`` of shape (n, d), ``columns``, ``labels``, ``groups``, ``weights``,
        ``kept`` and ``summary``.

    Examples
    --------
    >>> import pandas as pd
    >>> people = pd.DataFrame({"sex": ["f", "m", "f"], "age": [30, 41, 52], "y": [0.5, 1, 2]})
    >>> table = read_table(people, label="y")
    >>> table.columns, table.labels.tolist()
    (('sex=f', 'sex=m', 'age'), [0.5, 1.0, 2.0])
    """
    # Each row is an example, so its weight is what the other readers call a bag weight.
    arguments: dict[str, Any] = {"bag_weight": weight} | options
    checked = replace(ReadOptions.from_arguments(**arguments), carried=())
    unfit = [name for name in ("bag", "label_table", "errors", "weight") if getattr(checked, name)]
    if "bag_weight" in options:
        unfit.append("bag_weight")
    if unfit:
        raise OptionError(
            f"A plain table has no {listing(unfit)}. Use read_bags or read_gaussians."
        )
    source = as_frame(source) if is_frame(source) else source
    table = table_from(source, checked)
    if _lost_columns(table, _INTENDED):
        table.read_again = partial(_read_again, source, options | {"weight": weight, "like": None})
    return table


def read_whole_table(source: TableSource, **options: Any) -> Table:
    """Read a table, keeping as they were written the columns that are left out or changed."""
    table = read_table(source, **options)
    lost = _lost_columns(table)
    return _read_again(source, options, table, lost) if lost else table


def with_written_columns(table: Table) -> Table:
    """A table from ``read_table`` with such columns too, but for those that the user left out."""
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
    return table.points.input_stamps or content_fingerprint(table.values)


def _lost_columns(table: Table, but: Collection[str] = ()) -> list[str]:
    """The columns that are left out, for any reason ``but`` these, or changed."""
    summary = table.summary
    recipe = table.recipe
    assert summary is not None
    assert recipe is not None
    names = [name for name, reason in summary["left_out"].items() if reason not in but]
    names += [*summary["encoded"], *summary["transformed"]]
    names += [*recipe.get("dates", ()), *recipe.get("indicated", ())]
    return [
        name
        for name in dict.fromkeys(names)
        if not is_unnamed(name) and name not in summary["kept"]
    ]


def _read_again(
    source: TableSource, options: dict[str, Any], table: Table, lost: list[str]
) -> Table:
    # The first reading has settled the measurements, and has given any warnings.
    settled = ("columns", "exclude", "categorical", "dates")
    options = {name: value for name, value in options.items() if name not in settled}
    if table.groups is not None:
        options["group"] = (table.recipe or {}).get("group")
    options.update(like=table, keep=[*table.points.kept, *lost])
    with withholding_warnings(), context.using(reports_inputs=False):
        again = read_table(source, **options)
    again.read_again = None
    return again
