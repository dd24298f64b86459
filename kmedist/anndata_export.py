"""``to_anndata``: writing results back to the cells that they are about."""

from typing import Any, Protocol, runtime_checkable

import dask.array as da
import numpy as np
import pandas as pd

from kmedist.comparison.differences import Differences
from kmedist.comparison.sides import as_one_bag
from kmedist.compute.execution import compute
from kmedist.data import Distributions
from kmedist.data.kept_columns import ANNDATA_SOURCES, BAG_COLUMN, CELL_NAMES
from kmedist.data.space import conform
from kmedist.data.spelling import without_zero_fraction
from kmedist.data.table import Table
from kmedist.errors import DataError, OptionError, withholding_warnings
from kmedist.learn.evaluation.result import Evaluation
from kmedist.learn.explain.explanation import Explanation
from kmedist.read.collect import read_compared
from kmedist.read.formats.anndata import cell_names
from kmedist.read.listing import list_files
from kmedist.read.options import ReadOptions
from kmedist.store.location import Location

_PREFIX = "kmedist_"
_POINT_COLUMNS = ("region", "score", "contribution")


@runtime_checkable
class AnnDataLike(Protocol):
    """What is used of an AnnData, whose package is optional and so cannot be imported here."""

    obs: pd.DataFrame
    obs_names: pd.Index
    n_obs: int
    uns: dict[str, Any]


def to_anndata(result: Any, adata: Any) -> None:
    """Write a result into an AnnData: what concerns cells into ``obs``, and tables into ``uns``.

    Cells are found by the names that they were read with, so ``adata`` may be reordered, or hold
    only some of them. Stores and frames have no names: then the cells of a comparison are found by
    their values, and other results are refused. A cell without a result gets a missing value.
    Every key begins with ``kmedist_``, and replaces any earlier one.

    Parameters
    ----------
    result
        From ``compare``: ``region`` in ``obs``; and in ``uns`` its ``regions``, ``columns``, each
        bag's ``shares``, and any ``composition``, ``within`` and ``contrasts``. From its
        ``assign``: ``region``. From ``explain``: ``score`` and ``contribution``; ``bags`` in
        ``uns``. From ``evaluate``: ``predictions`` in ``uns``.
    adata : AnnData

    Examples
    --------
    >>> import anndata
    >>> from kmedist import compare, read_bags
    >>> rng = np.random.default_rng(0)
    >>> adata = anndata.AnnData(rng.normal(size=(600, 2)))
    >>> adata.obs["donor"] = np.arange(600) % 12
    >>> adata.obs["ill"] = np.arange(600) % 2
    >>> to_anndata(compare(read_bags(adata, bag="donor", label="ill")), adata)
    >>> list(adata.obs)
    ['donor', 'ill', 'kmedist_region']
    """
    if not isinstance(adata, AnnDataLike):
        raise OptionError(f"Give the result first, and then an AnnData, not {adata!r:.60}.")
    point_tables, tables = _contents(result)
    if point_tables:
        by_cell = _matched_by_name(point_tables, adata)
        if by_cell is None and isinstance(result, Differences):
            by_cell = _matched_by_value(result, point_tables, adata)
        if by_cell is None:
            raise DataError(
                "The names of these points' cells are not known, and this AnnData may have another "
                "order or other values than were read. Read the AnnData or its file with "
                "read_bags; for a store, with keep='obs_names' (--keep obs_names)."
            )
        for name in by_cell.columns.intersection(_POINT_COLUMNS):
            values = by_cell[name].reindex(range(adata.n_obs))
            adata.obs[_PREFIX + name] = (
                _as_regions(values) if name == "region" else values.to_numpy()
            )
    for name, table in tables.items():
        adata.uns[_PREFIX + name] = _storable(table)


def _contents(result: Any) -> tuple[list[pd.DataFrame], dict[str, pd.DataFrame]]:
    """Split a result into its tables with a row for each point, and its other tables by name."""
    if isinstance(result, Differences):
        cohort = result.search.cohort
        tables = {"regions": result.regions, "columns": result.columns}
        for name in ("composition", "within", "contrasts"):
            if len(getattr(result, name)):
                tables[name] = getattr(result, name)
        if not cohort.are_rows:
            shares = pd.DataFrame(result.search.shares, columns=result.regions["region"].tolist())
            shares = shares.add_prefix("region_")
            shares.insert(0, "side", np.array(cohort.side_names)[cohort.sides])
            shares.insert(0, "id", cohort.ids)
            tables["shares"] = shares
        return [result.assign(part) for part in cohort.parts], tables
    if isinstance(result, Explanation):
        return [result.points], {"bags": result.bags}
    if isinstance(result, Evaluation):
        return [], {"predictions": result.predictions}
    if isinstance(result, pd.DataFrame) and len(result.columns.intersection(_POINT_COLUMNS)):
        return [result], {}
    raise OptionError(
        f"to_anndata takes the result of compare, assign, explain or evaluate, not {result!r:.60}."
    )


def _matched_by_name(point_tables: list[pd.DataFrame], adata: AnnDataLike) -> pd.DataFrame | None:
    """Index the points by their cells' positions in ``adata``. Give None if names are unknown."""
    found = []
    for points in point_tables:
        own = _find_cells(points, adata)
        if own is None:
            return None
        found.append(own)
    cells = np.concatenate(found)
    by_cell = pd.concat(point_tables).set_index(cells)[cells >= 0]
    if by_cell.empty:
        raise DataError(
            "None of the result's cells is in this AnnData. Give the one that was read."
        )
    if by_cell.index.has_duplicates:
        raise DataError(
            "Several of the result's points have the name of one cell. Make the names unique "
            "in the files, or write each file's result into its own AnnData."
        )
    return by_cell


def _matched_by_value(
    result: Differences, point_tables: list[pd.DataFrame], adata: AnnDataLike
) -> pd.DataFrame | None:
    """Give each cell the region of the points that have its values, which alone decide a region.

    Give None unless all the cells are found, or all the points: else values may have changed.
    """
    parts = result.search.cohort.parts
    if not all(part.is_convertible and part.recipe for part in parts):
        return None
    try:
        with withholding_warnings():
            side = read_compared(adata, ReadOptions.from_arguments(parts[0]))
            cells = conform(as_one_bag(side) if isinstance(side, Table) else side, parts[0])
    except (DataError, OptionError):
        return None
    of_points = np.concatenate([_hashes(part) for part in parts])
    regions = pd.concat(point_tables)[["region"]].set_index(of_points)
    regions = regions[~regions.index.duplicated()]
    of_cells = pd.Index(_hashes(cells))
    if not of_cells.isin(regions.index).all() and not regions.index.isin(of_cells).all():
        return None
    return regions.reindex(of_cells).set_index(compute(cells.gather("source_rows"))).dropna()


def _hashes(bags: Distributions) -> np.ndarray:
    """Hash each point's values, a block at a time."""
    samples = da.asarray(bags.gather("samples")).rechunk({1: -1})
    return compute(samples.map_blocks(_hash_rows, drop_axis=1, meta=np.empty(0, np.uint64)))


def _hash_rows(rows: np.ndarray) -> np.ndarray:
    frame = pd.DataFrame(rows.astype(np.float32))
    return pd.util.hash_pandas_object(frame, index=False).to_numpy()


def _find_cells(points: pd.DataFrame, adata: AnnDataLike) -> np.ndarray | None:
    """Find each point's position in ``adata``, or −1. Give None if the names are unknown."""
    if CELL_NAMES in points and adata.obs_names.is_unique and points[CELL_NAMES].is_unique:
        return _check_bags(adata.obs_names.get_indexer(points[CELL_NAMES]), points, adata)
    if "row" not in points:
        raise DataError(
            "These points were not read from a file or a frame, so their cells are unknown. Read "
            "the AnnData with read_bags."
        )
    sources = points.attrs.get(ANNDATA_SOURCES, {})
    names_by_file = {file: _cell_names(sources.get(file)) for file in points["file"].unique()}
    cells = np.full(len(points), -1)
    for file, own in points.groupby("file").indices.items():
        names = names_by_file[file]
        rows = points["row"].to_numpy()[own] - 1
        if names is None or rows.max() >= len(names):
            return None
        if names.is_unique and adata.obs_names.is_unique:
            cells[own] = adata.obs_names.get_indexer(names[rows])
        elif names.equals(adata.obs_names):
            return _cells_in_same_order(points, names, adata)
        else:
            raise DataError(
                f"The cells' names repeat, and this AnnData is not {file} as it was saved, so its "
                "cells cannot be told. Call obs_names_make_unique(), save it, and read it again."
            )
    return _check_bags(cells, points, adata)


def _check_bags(cells: np.ndarray, points: pd.DataFrame, adata: AnnDataLike) -> np.ndarray:
    """Return the positions ``cells``, or raise if one lies in another bag than its point does."""
    bag = points.attrs.get(BAG_COLUMN)
    is_found = cells >= 0
    if bag in adata.obs and not _matches_bag_ids(adata.obs[bag], cells[is_found], points[is_found]):
        raise DataError(
            f"Cells of the same name have another {bag!r} in this AnnData than in the result, so "
            "they are other cells. Give the AnnData that was read, with its cells' names unchanged."
        )
    return cells


def _cell_names(source: list[str] | None) -> pd.Index | None:
    """Read the cells' names from a file, given its path and stamp. Give None if it has none."""
    if source is None or not Location.from_path(source[0]).exists():
        return None
    path, stamp = source
    [file], _ = list_files(path)
    if file.stamp != stamp:
        raise DataError(
            f"{file.name} has changed since it was read, so its rows may be other cells now. Read "
            "it again, and save the AnnData only after all results are in it."
        )
    return cell_names(file)


def _matches_bag_ids(column: pd.Series, cells: np.ndarray, points: pd.DataFrame) -> bool:
    """Tell whether a column of ``obs`` holds each point's bag id at that point's cell."""
    codes, values = pd.factorize(column.iloc[cells], use_na_sentinel=False)
    words = np.array(
        [without_zero_fraction(str(value).strip()).lower() for value in values], object
    )
    return bool((words[codes] == points["id"].astype(str).str.lower().to_numpy()).all())


def _cells_in_same_order(
    points: pd.DataFrame, names: pd.Index, adata: AnnDataLike
) -> np.ndarray | None:
    """Give the points' rows, if their bags tell apart the cells whose names repeat. Else None."""
    bag = points.attrs.get(BAG_COLUMN)
    if points["file"].nunique() > 1 or bag not in adata.obs:
        return None
    if pd.MultiIndex.from_arrays([names, adata.obs[bag]]).has_duplicates:
        return None
    return _check_bags(points["row"].to_numpy() - 1, points, adata)


def _storable(table: pd.DataFrame) -> pd.DataFrame:
    """Copy a table so that AnnData can write it: no slash in a key, and text of one type."""
    table = table.rename(columns=lambda name: str(name).replace("/", "_"))
    for name, column in table.items():
        if column.dtype.kind == "O":
            table[name] = pd.Categorical(column.astype(str).astype(object))
    return table


def _as_regions(numbers: pd.Series) -> pd.Categorical:
    """Turn region numbers into the categories that plots of cells want: "none", "1", "2"..."""
    names = ["none", *map(str, range(1, int(numbers.max()) + 1))]
    return pd.Categorical.from_codes(numbers.fillna(-1).astype(int), pd.Index(names, dtype=object))
