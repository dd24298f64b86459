"""``read_gaussians``: a table of values with error columns, to ``Gaussians``."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kmedist.data import Gaussians
from kmedist.errors import DataError, OptionError, listing
from kmedist.readers.bags import read_rows


def read_gaussians(
    source: Any, *, errors: Mapping[str, str], columns: Sequence[str] | None = None, **options: Any
) -> Gaussians:
    """Read a table with a row for each uncertain point, as Gaussians with diagonal covariances.

    Parameters
    ----------
    errors : {value column: column of standard deviations}
        A measurement that has no error column is taken as exact.
    source, columns, bag, label, label_table, group, bag_weight
        As for ``read_bags``. ``bag`` is optional, and names the column of ids.

    Examples
    --------
    >>> import pandas as pd
    >>> read_gaussians(pd.DataFrame({"u": [19.0], "sig_u": [0.5]}), errors={"u": "sig_u"}).covariances
    array([[0.25]])
    """
    wanted = None if columns is None else list(dict.fromkeys([*columns, *errors.values()]))
    rows = read_rows(source, columns=wanted, per_row=True, **options)
    names = list(rows.columns or ())
    values = [name for name in names if name not in errors.values()]
    if absent := [name for name in errors if name not in values] + [
        name for name in errors.values() if name not in names
    ]:
        raise OptionError(f"errors names {listing(absent)}, but the columns are {listing(names, 20)}.")
    if rows.sizes.max() > 1:
        raise DataError(f"The id {rows.ids[rows.sizes.argmax()]!r} has several rows, but a Gaussian takes one.")
    deviations = np.zeros((len(rows), len(values)))
    for name, error in errors.items():
        deviations[:, values.index(name)] = column = rows.samples[:, names.index(error)]
        if column.min() < 0:
            raise DataError(f"Row {str(rows.ids[column.argmin()])!r} has a negative error in column {error!r}.")
    gaussians = Gaussians(rows.samples[:, [names.index(name) for name in values]], deviations**2, columns=values)
    gaussians.recipe = (rows.recipe or {}) | {"columns": values, "errors": dict(errors)}
    return gaussians.with_table(rows.table)
