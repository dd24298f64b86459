"""``read_table``: files or a frame to a plain table."""

from dataclasses import replace
from typing import Any

from kmedist import context
from kmedist.data.table import Table
from kmedist.errors import OptionError, listing, withholding_warnings
from kmedist.readers.frames import TableSource
from kmedist.readers.names import is_unnamed
from kmedist.readers.options import ReadOptions
from kmedist.readers.pipeline import read
from kmedist.readers.summary import report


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
    checked = replace(ReadOptions.of(**arguments), carried=())
    unfit = [name for name in ("bag", "label_table", "errors", "weight") if getattr(checked, name)]
    if "bag_weight" in options:
        unfit.append("bag_weight")
    if unfit:
        raise OptionError(
            f"A plain table has no {listing(unfit)}. Use read_bags or read_gaussians."
        )
    result = read(source, checked, by_row=True)
    roles = {
        role: [result.per_row[name] for name in names]
        for role, names in result.layout.roles.items()
    }
    table = Table(result.points, result.columns, roles, result.recipe)
    table.summary = result.summary
    report(result.summary)
    return table


def read_whole_table(source: TableSource, **options: Any) -> Table:
    """Read a table, keeping as they were written the columns that are left out or changed."""
    table = read_table(source, **options)
    summary = table.summary
    assert summary is not None
    recipe = table.recipe or {}
    changed = [*recipe.get("dates", ()), *recipe.get("indicated", ())]
    lost = [
        name
        for name in (*summary["left_out"], *summary["encoded"], *summary["transformed"], *changed)
        if not is_unnamed(name) and name not in summary["kept"]
    ]
    if not lost:
        return table
    # The first reading has settled the measurements, and has given any warnings.
    for name in ("columns", "exclude", "categorical", "dates"):
        options.pop(name, None)
    options.update(like=table, keep=list(dict.fromkeys([*summary["kept"], *lost])))
    with withholding_warnings(), context.using(reports_inputs=False):
        return read_table(source, **options)
