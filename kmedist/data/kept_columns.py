"""Using the columns that are carried beside the measurements.

They describe a bag (its age or site), split it into subgroups (its cell types), or trace a point
back to its file and row.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from kmedist.compute.execution import compute
from kmedist.data.bag_table import BagTable
from kmedist.data.bags import Bags
from kmedist.data.collection import Collection
from kmedist.data.distributions import Distributions
from kmedist.data.points import Points, file_and_row, offsets_of
from kmedist.errors import DataError, OptionError, listing
from kmedist.typing import Array

# Keys of a traced table's ``attrs``: the path and stamp of each file that may be AnnData, by its
# name; and the column that named the bags.
ANNDATA_SOURCES = "kmedist_sources"
BAG_COLUMN = "kmedist_bag"
# The column that has an AnnData's names of cells.
CELL_NAMES = "obs_names"
_ANNDATA_SUFFIXES = (".h5ad", ".h5", ".hdf5", ".zarr")


# Columns with one value for each bag


def spelling_among(name: str, names: Iterable[str]) -> str | None:
    """Find a name among others, which may differ in case and outer spaces, or return None."""
    names = list(names)
    if name in names:
        return name
    return {other.strip().casefold(): other for other in names}.get(name.strip().casefold())


def bag_column(data: Collection, name: str) -> pd.Series | None:
    """Find each bag's value of a named column. Return None if the bags have no such column.

    It may be a column of ``meta``, the column that gave the groups, or a kept column that is
    constant within each bag.
    """
    spelling = spelling_among(name, data.meta)
    if spelling:
        return data.meta[spelling]
    group = (data.recipe or {}).get("group")
    if group and data.groups is not None and spelling_among(name, [group]):
        return pd.Series(data.groups)
    if not isinstance(data, Distributions):
        return None
    spelling = spelling_among(name, data.points.kept)
    return _constant_kept(data, spelling) if spelling else None


def _constant_kept(bags: Distributions, name: str) -> pd.Series | None:
    """Read each bag's value of a kept column. Return None if it varies within a bag."""
    column_values = compute(bags.kept[name])
    codes, _ = pd.factorize(column_values)
    starts = bags.offsets[:-1]
    if (np.minimum.reduceat(codes, starts) != np.maximum.reduceat(codes, starts)).any():
        return None
    return pd.Series(column_values[starts])


def with_bag_columns(data: Collection, names: Sequence[str], purpose: str) -> Collection:
    """Return the data with these columns in its ``meta``. ``purpose`` names them in an error."""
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


# Subgroups of each bag


def split_bags(bags: Bags, column: str) -> tuple[Bags, pd.DataFrame]:
    """Split each bag by the values of a kept column.

    Return a bag for each value within each bag, and a frame with each new bag's ``owner`` (the
    position of the bag that it came from), ``value``, ``n_samples`` and ``share`` of the owner's
    weight. Points of weight zero are left out.
    """
    column_values = compute(bags.kept[_kept_name(bags, column)])
    codes, values = pd.factorize(column_values, sort=True, use_na_sentinel=False)
    point_keys = np.repeat(np.arange(len(bags)), bags.sizes) * len(values) + codes
    shares = compute(bags.shares())
    counted = np.flatnonzero(shares)
    order = counted[np.argsort(point_keys[counted], kind="stable")]
    keys, starts, sizes = np.unique(point_keys[order], return_index=True, return_counts=True)
    totals = np.add.reduceat(shares[order], starts)

    points = Points({"samples": bags.samples[order], "weights": shares[order]})
    parts = Bags.from_parts(
        points, offsets_of(sizes), BagTable.from_ids(keys), bags.columns, totals
    )
    parts.recipe = bags.recipe
    owners, part_codes = np.divmod(keys, len(values))
    facts = {"owner": owners, "value": values[part_codes], "n_samples": sizes, "share": totals}
    return parts, pd.DataFrame(facts)


def _kept_name(bags: Bags, column: str) -> str:
    """Find the bags' spelling of a kept column's name, or refuse the name."""
    name = spelling_among(column, bags.points.kept)
    if name is None:
        raise OptionError(
            f"The bags carry no column {column!r}, only [{listing(bags.points.kept)}]. "
            f"Read them with --keep {column}."
        )
    return name


# Tracing points to their source


def trace_points(
    data: Distributions, places: np.ndarray | None, values: Mapping[str, np.ndarray]
) -> pd.DataFrame:
    """Make a table with a row for each point, which says where the point came from.

    Its columns are the point's bag, its position there, and its file and row; then ``values``; then
    the kept columns. ``places`` picks among all these bags' rows, and None stands for all of them.
    """

    def at_places(array: Array) -> np.ndarray:
        if places is None:
            return compute(array)
        order = np.argsort(places)
        return compute(array[places[order]])[np.argsort(order)]

    offsets = data.offsets
    rows = np.arange(offsets[-1]) if places is None else places
    owners = np.searchsorted(offsets, rows, side="right") - 1
    columns = {"id": data.ids[owners], "point": rows - offsets[owners]}
    if data.points.files:
        source_rows = at_places(data.gather("source_rows"))
        columns["file"], columns["row"] = file_and_row(data.points.files, source_rows)
    columns |= values
    kept = {
        f"kept_{name}" if name in columns else name: at_places(array)
        for name, array in data.kept.items()
    }
    table = pd.DataFrame(columns | kept)
    sources = _anndata_sources(data.points)
    if sources or CELL_NAMES in kept:
        table.attrs = {ANNDATA_SOURCES: sources, BAG_COLUMN: (data.recipe or {}).get("bag")}
    return table


def _anndata_sources(points: Points) -> dict[str, list[str]]:
    if len(points.files) != len(points.input_stamps):
        return {}
    return {
        name: [path, stamp]
        for (name, _), path, stamp in zip(
            points.files, points.input_paths, points.input_stamps, strict=True
        )
        if path.rstrip("/").lower().endswith(_ANNDATA_SUFFIXES)
    }
