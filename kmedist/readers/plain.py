"""``read_table``: files or a frame to a plain table."""

from typing import Any

from kmedist.data.table import Table
from kmedist.errors import OptionError, listing, withholding_warnings
from kmedist.readers.names import is_unnamed
from kmedist.readers.options import ReadOptions
from kmedist.readers.pipeline import read
from kmedist.readers.summary import quietly, report


def read_table(source: Any, *, weight: str | None = None, **options: Any) -> Table:
    """Read rows that stand alone. A table too large for memory stays in its files, with nothing held for each row.

    Parameters
    ----------
    weight : str, optional
        The column of the rows' weights.
    source, **options
        As for ``read_bags``, without those that concern bags and label tables.

    Returns
    -------
    Table
        With ``values`` of shape (n, d), ``columns``, ``labels``, ``groups``, ``weights``, ``kept`` and ``summary``.

    Examples
    --------
    >>> import pandas as pd
    >>> table = read_table(pd.DataFrame({"sex": ["f", "m", "f"], "age": [30, 41, 52], "y": [0.5, 1, 2]}), label="y")
    >>> table.columns, table.labels.tolist()
    (('sex=f', 'sex=m', 'age'), [0.5, 1.0, 2.0])
    """
    checked = ReadOptions.of(**options | {"bag_weight": options.get("bag_weight", weight)})
    if unfit := [
        name for name in ("bag", "label_table", "errors", "weight") if getattr(checked, name)
    ] + [*options.keys() & {"bag_weight"}]:
        raise OptionError(
            f"A plain table has no {listing(unfit)}. Use read_bags or read_gaussians."
        )
    reading = read(source, checked, by_row=True)
    roles = {
        role: [reading.per_row[name] for name in names]
        for role, names in reading.layout.roles.items()
    }
    table = Table(reading.points, reading.columns, roles, reading.recipe)
    table.summary = reading.summary
    report(reading.summary)
    return table


def read_whole_table(source: Any, **options: Any) -> Table:
    """``read_table``, which also keeps, as they were written, the columns that it leaves out or changes."""
    table = read_table(source, **options)
    summary: Any = table.summary
    others = [
        name
        for role in ("left_out", "encoded", "transformed")
        for name in summary[role]
        if not is_unnamed(name)
    ]
    if not (others := [name for name in others if name not in summary["kept"]]):
        return table
    options = {
        name: value
        for name, value in options.items()
        if name not in ("columns", "exclude", "categorical")
    }
    with withholding_warnings(), quietly():
        options.update(like=table, keep=[*summary["kept"], *others])
        return read_table(source, **options)
