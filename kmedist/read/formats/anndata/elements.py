"""The stored matrices and frames of an AnnData, in every layout, a few rows at a time."""

from collections.abc import Sequence
from types import ModuleType

import numpy as np
import pandas as pd
from scipy import sparse

from kmedist.read import limits
from kmedist.read.cells import ColumnCells, as_objects, as_text, series_as_cells
from kmedist.read.formats.base import import_extra
from kmedist.read.formats.containers import Node


def _io() -> ModuleType:
    return import_extra("anndata.io", "anndata")


def is_array(element: Node) -> bool:
    return hasattr(element, "dtype")


def frame_keys(frame: Node) -> list[str]:
    """The columns of ``obs`` or ``var``, and last its index. Before 0.7 they were record arrays."""
    if is_array(frame):
        index, *columns = frame.dtype.names
        return [*columns, index]
    return [*frame.attrs["column-order"], frame.attrs["_index"]]


def frame_column(root: Node, frame: str, key: str, rows: slice) -> ColumnCells:
    """Some rows of a column. Each layout keeps the categories of its codes in another place."""
    if is_array(root[frame]):
        return _decoded(root[frame][rows][key], root.get(f"uns/{key}_categories"))
    element = root[frame][key]
    if is_array(element):
        is_coded = "categories" in element.attrs
        return _decoded(element[rows], root[frame][f"__categories/{key}"] if is_coded else None)
    if element.attrs.get("encoding-type") == "categorical":
        categories = _io().read_elem(element["categories"])
        return series_as_cells(pd.Categorical.from_codes(element["codes"][rows], categories))
    return series_as_cells(_io().read_elem(element)[rows])


def _decoded(codes: np.ndarray, categories: Node | None) -> ColumnCells:
    if categories is None or codes.dtype.kind not in "iu":
        return codes
    names = np.atleast_1d(categories[...])
    if names.dtype.kind not in "biuf":
        names = as_objects(as_text(names), blank="")
    return series_as_cells(pd.Series(names).reindex(codes))


def frame_index(root: Node, frame: str) -> pd.Index:
    cells = frame_column(root, frame, frame_keys(root[frame])[-1], slice(None))
    return pd.Index([name.decode() if isinstance(name, bytes) else name for name in cells.tolist()])


def _encoding(element: Node) -> str:
    attributes = element.attrs
    return str(attributes.get("encoding-type") or attributes.get("h5sparse_format", ""))


def matrix_shape(element: Node) -> tuple[int, ...]:
    if is_array(element):
        return element.shape
    if _encoding(element) == "dataframe":
        return _io().read_elem(element).shape
    return tuple(map(int, element.attrs.get("shape", element.attrs.get("h5sparse_shape"))))


def matrix_columns(element: Node, rows: slice, columns: Sequence[int]) -> np.ndarray:
    """Some rows of some columns of a matrix, which may be dense, sparse or a frame."""
    if is_array(element):
        return element[rows][:, columns]
    if _encoding(element) == "dataframe":
        return _io().read_elem(element).iloc[rows, list(columns)].to_numpy()
    if _encoding(element).startswith("csc"):
        return _csc_columns(element, rows, columns)
    bounds = element["indptr"][rows.start : rows.stop + 1]
    stored = slice(int(bounds[0]), int(bounds[-1]))
    arrays = (element["data"][stored], element["indices"][stored], bounds - bounds[0])
    matrix = sparse.csr_array(arrays, (len(bounds) - 1, matrix_shape(element)[1]))
    # SciPy's loops trust the indices.
    matrix.check_format()
    return matrix.toarray()[:, columns]


def _csc_columns(element: Node, rows: slice, columns: Sequence[int]) -> np.ndarray:
    """Scan the columns' entries a stretch at a time. anndata would load the whole matrix."""
    bounds = element["indptr"][:]
    is_wanted = np.zeros(len(bounds) - 1, bool)
    is_wanted[columns] = True
    values = np.zeros((rows.stop - rows.start, len(is_wanted)), element["data"].dtype)
    step = limits.PART_BYTES // 8
    for start in range(0, int(bounds[-1]), step):
        first, last = np.searchsorted(bounds, [start, start + step], side="right") - 1
        if not is_wanted[first : last + 1].any():
            continue
        indices = element["indices"][start : start + step]
        hits = np.flatnonzero((indices >= rows.start) & (indices < rows.stop))
        if len(hits):
            owners = np.searchsorted(bounds, start + hits, side="right") - 1
            entries = element["data"][start : start + step][hits]
            np.add.at(values, (indices[hits] - rows.start, owners), entries)
    return values[:, columns]
