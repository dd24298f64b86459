"""Finding, by name, a column that has one value for each bag, such as an age or a site."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from kmedist.compute.execution import compute
from kmedist.data.collection import Collection
from kmedist.data.distributions import Distributions
from kmedist.errors import DataError, listing


def spelling_among(name: str, names: Iterable[str]) -> str | None:
    """A name as it is spelled among others, which may differ in case and outer spaces."""
    names = list(names)
    if name in names:
        return name
    return {other.strip().casefold(): other for other in names}.get(name.strip().casefold())


def bag_column(data: Collection, name: str) -> pd.Series | None:
    """A column of ``meta``, the column that gave the groups, or a kept one. None if absent."""
    if spelling := spelling_among(name, data.meta):
        return data.meta[spelling]
    group = (data.recipe or {}).get("group")
    if group and data.groups is not None and spelling_among(name, [group]):
        return pd.Series(data.groups)
    if isinstance(data, Distributions) and (spelling := spelling_among(name, data.points.kept)):
        return _constant_kept(data, spelling)
    return None


def _constant_kept(bags: Distributions, name: str) -> pd.Series | None:
    """Each bag's value of a kept column, or None if it varies within a bag."""
    cells = compute(bags.kept[name])
    codes, _ = pd.factorize(cells)
    starts = bags.offsets[:-1]
    if (np.minimum.reduceat(codes, starts) != np.maximum.reduceat(codes, starts)).any():
        return None
    return pd.Series(cells[starts])


def with_bag_columns(data: Collection, names: Sequence[str], purpose: str) -> Collection:
    """The data with these columns in its ``meta``. ``purpose`` names them in an error."""
    columns = {name: bag_column(data, name) for name in names if name not in data.meta}
    lacking = [name for name, column in columns.items() if column is None]
    if lacking:
        present = f": they have only {listing(data.meta)}" if len(data.meta.columns) else ""
        raise DataError(
            f"The bags lack the {purpose} {listing(lacking)}{present}. It cannot be the label. It "
            "must have one value for each bag, in a label table (label_table=, --label-table), in "
            "meta=, or in a column of the data (which read_bags carries along with keep= or "
            "like=model)."
        )
    if not columns:
        return data
    return data.with_table(data.table.with_meta(columns))
