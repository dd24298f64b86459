"""AnnData, in HDF5, in Zarr or in memory: one of its matrices, with ``obs`` beside it.

A row is a cell. The columns are the matrix's, then those of ``obs``, and last the cells' names.
"""

import sys
from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from dask.array.utils import meta_from_array
from dask.base import is_dask_collection
from scipy import sparse

from kmedist.data.kept_columns import CELL_NAMES
from kmedist.errors import DataError, listing
from kmedist.read import limits
from kmedist.read.files import File, OpenFile, import_extra
from kmedist.read.formats.arrays import (
    Container,
    Node,
    StoredArray,
    check_declared_size,
    container_of,
    open_container,
    take_columns,
)
from kmedist.read.formats.arrow_types import Column, arrow_batch, arrow_column, native_numbers
from kmedist.read.names import column_names
from kmedist.read.raw_table import FormatOptions, LazyPart, Part, RawTable

# Why a column of ``obs`` is a measurement only if it is asked for.
IN_OBS = "in obs"

_NAME_IN_MEMORY = "the AnnData"
_RAW = "raw/X"
_HEAD_ROWS = 200
# A sparse matrix is expanded, and may have this many entries for each that a dense one may have.
_MAX_SPARSITY = 64


class AnnDataPart(Part):
    """Some cells. A subclass says where their matrix, of ``width`` columns, and ``obs`` are."""

    width: int

    @abstractmethod
    def read_genes(self, columns: Sequence[int]) -> np.ndarray:
        """Read some columns of the matrix, as a dense array of shape (cells, columns)."""

    @abstractmethod
    def read_obs(self, columns: Sequence[int]) -> list[Column]:
        """Read the columns at these positions in ``obs``. The one after the last is its index."""

    def read_matrix(self, columns: Sequence[int]) -> np.ndarray | None:
        if max(columns) >= self.width:
            return None
        values = self.read_genes(columns)
        return native_numbers(values) if values.dtype.kind in "biuf" else None

    def read_batch(self, columns: Sequence[int], numbers: Collection[int] = ()) -> pa.RecordBatch:
        genes = [j for j in columns if j < self.width]
        others = [j for j in columns if j >= self.width]
        found: dict[int, Column] = {}
        if genes:
            found.update(zip(genes, np.asfortranarray(self.read_genes(genes)).T, strict=True))
        if others:
            found.update(zip(others, self.read_obs([j - self.width for j in others]), strict=True))
        return arrow_batch(found[j] for j in columns)


def _matrix_path(
    entry: str | None, present: Iterable[str], groups: Mapping[str, Iterable[str]], name: str
) -> str:
    """Find where the matrix is that ``entry`` names, such as "layers/counts".

    ``present`` has those of "X" and "raw/X" that exist, and ``groups`` the keys of layers and obsm.
    """
    paths = {path: path for path in present}
    if _RAW in paths:
        paths |= dict.fromkeys(("raw", ".raw", "raw.X"), _RAW)
    for group, keys in groups.items():
        for key in keys:
            paths[key] = f"{group}/{key}"
            paths[f"{group}/{key}"] = f"{group}/{key}"
    entry = entry or "X"
    if entry not in paths:
        raise DataError(
            f"{name} has no matrix {entry!r}. Choose among "
            f"{listing(dict.fromkeys(paths.values()))} with entry= (--entry)."
        )
    return paths[entry]


def _obsm_names(path: str, width: int) -> list[str]:
    return [f"{path.removeprefix('obsm/')}_{j + 1}" for j in range(width)]


def _table(
    name: str, genes: Iterable[str], obs: Iterable[str], parts: list[Part], is_frame: bool
) -> RawTable:
    """Name the columns. One of ``obs`` whose name is taken gains the prefix "obs/".

    ``is_frame`` says that the matrix is a frame in ``obsm``, whose columns need not be numbers.
    """
    gene_names = column_names(genes)
    names = _made_unique(gene_names)
    notes = []
    repeated = [gene for gene, unique in zip(gene_names, names, strict=True) if gene != unique]
    if repeated:
        notes.append(f"The repeats of {listing(dict.fromkeys(repeated))} end in -1, -2 and so on.")
    taken = set(names)
    for key in obs:
        names.append(f"obs/{key}" if key in taken else key)
        taken.add(key)
    columns = column_names(names)
    return RawTable(
        name,
        columns,
        parts,
        ignored=dict.fromkeys(columns[len(gene_names) :], IN_OBS),
        matrix_columns=range(0 if is_frame else len(gene_names)),
        notes=notes,
    )


def _made_unique(names: Sequence[str]) -> list[str]:
    """Add -1, -2 and so on to the repeats of a name, as ``var_names_make_unique`` does."""
    taken = set(names)
    n_repeats: dict[str, int] = {}
    unique = []
    for name in names:
        candidate = name
        if name in n_repeats:
            while candidate in taken:
                n_repeats[name] += 1
                candidate = f"{name}-{n_repeats[name]}"
            taken.add(candidate)
        n_repeats.setdefault(name, 0)
        unique.append(candidate)
    return unique


# In memory.


def is_anndata(source: object) -> bool:
    """Say whether a source is an AnnData object, without importing that optional package."""
    module = sys.modules.get("anndata")
    return module is not None and isinstance(source, module.AnnData)


@dataclass
class HeldAnnDataPart(AnnDataPart):
    """Some rows of a dense or sparse matrix in memory, and the same rows of ``obs``."""

    matrix: Any
    obs: pd.DataFrame
    first_row: int = 0
    name: str = _NAME_IN_MEMORY

    def __post_init__(self) -> None:
        if sparse.issparse(self.matrix):
            self.matrix = sparse.csr_array(self.matrix)
        self.width = self.matrix.shape[1]
        self.n_bytes = 4 * self.width * len(self.obs)

    def head(self) -> Part:
        return replace(self, matrix=self.matrix[:_HEAD_ROWS], obs=self.obs.iloc[:_HEAD_ROWS])

    def read_genes(self, columns: Sequence[int]) -> np.ndarray:
        values = self.matrix.toarray() if sparse.issparse(self.matrix) else np.asarray(self.matrix)
        return take_columns(values, columns)

    def read_obs(self, columns: Sequence[int]) -> list[Column]:
        obs = self.obs
        return [obs.iloc[:, j] if j < obs.shape[1] else obs.index for j in columns]


def open_anndata_object(adata: Any, entry: str | None) -> RawTable:
    """Open an AnnData in memory. Its matrix may be dense, sparse, or a Dask array of either."""
    if not isinstance(adata.obs, pd.DataFrame):
        raise DataError("This AnnData is lazy. Give its path, which is read a part at a time too.")
    present = [path for path, held in (("X", adata.X), (_RAW, adata.raw)) if held is not None]
    groups = {"layers": filter(None, adata.layers), "obsm": adata.obsm}
    path = _matrix_path(entry, present, groups, _NAME_IN_MEMORY)
    group, _, key = path.partition("/")
    if group == "obsm":
        matrix = adata.obsm[key]
        genes = _obsm_names(path, matrix.shape[1])
    elif group == "raw":
        matrix = adata.raw.X
        genes = adata.raw.var_names
    else:
        matrix = adata.layers[key] if key else adata.X
        genes = adata.var_names
    limits.check_columns(_NAME_IN_MEMORY, matrix.shape[1])
    is_frame = isinstance(matrix, pd.DataFrame)
    if is_frame:
        genes = matrix.columns
        matrix = matrix.to_numpy()
    parts = _held_parts(matrix, adata.obs)
    table = _table(_NAME_IN_MEMORY, genes, [*adata.obs, CELL_NAMES], parts, is_frame)
    # A matrix that is lazy, or backed by a file, shows its kind only in a block of it.
    block = meta_from_array(matrix) if is_dask_collection(matrix) else matrix[:1]
    return replace(table, is_sparse=sparse.issparse(block))


def _held_parts(matrix: Any, obs: pd.DataFrame) -> list[Part]:
    row_bytes = 4 * matrix.shape[1]
    ranges = limits.row_ranges(len(obs), row_bytes)
    if not ranges or not is_dask_collection(matrix):
        if sparse.issparse(matrix):
            matrix = sparse.csr_array(matrix)
        return [HeldAnnDataPart(matrix[a:b], obs.iloc[a:b], a) for a, b in ranges]
    heights = tuple(stop - start for start, stop in ranges)
    blocks = matrix.rechunk((heights, -1)).to_delayed().ravel()
    parts: list[Part] = []
    for block, (start, stop) in zip(blocks, ranges, strict=True):
        to_part = partial(HeldAnnDataPart, obs=obs.iloc[start:stop], first_row=start)
        # A task takes one block as its input, so each must count as a full task's work.
        parts.append(LazyPart(_NAME_IN_MEMORY, limits.PART_BYTES, block, to_part))
    return parts


# In a file.


def is_anndata_file(opened: OpenFile) -> bool:
    container = container_of(opened)
    if container not in (Container.HDF5, Container.ZARR):
        return False
    if opened.file.name.lower().endswith(".h5ad"):
        return True
    with open_container(opened.file, container) as root:
        if isinstance(root, dict):
            return False
        if root.attrs.get("encoding-type") == "anndata":
            return True
        # In the layout of anndata 0.7, only the frames declare themselves.
        return all(key in root and "_index" in root[key].attrs for key in ("obs", "var"))


@dataclass
class StoredAnnDataPart(AnnDataPart):
    """Cells ``start:stop`` of a file. ``matrix`` is a path in it, and ``obs`` has the keys."""

    name: str
    file: File
    container: Container
    matrix: str
    width: int
    obs: list[str]
    start: int
    stop: int

    def __post_init__(self) -> None:
        self.first_row = self.start
        self.n_bytes = 4 * self.width * (self.stop - self.start)

    def head(self) -> Part:
        return replace(self, stop=min(self.stop, self.start + _HEAD_ROWS))

    def read_genes(self, columns: Sequence[int]) -> np.ndarray:
        with open_container(self.file, self.container) as root:
            return _read_block(root[self.matrix], slice(self.start, self.stop), columns)

    def read_obs(self, columns: Sequence[int]) -> list[Column]:
        rows = slice(self.start, self.stop)
        with open_container(self.file, self.container) as root:
            return [_frame_column(root, "obs", self.obs[j], rows) for j in columns]


def open_anndata_file(opened: OpenFile, options: FormatOptions) -> list[RawTable]:
    """Open an AnnData in HDF5 or Zarr. ``options.entry`` chooses the matrix."""
    file = opened.file
    container = container_of(opened)
    assert container is not None
    with open_container(file, container) as root:
        if "obs" not in root or "var" not in root:
            raise DataError(
                f"{file.name} has no obs and var, so it is no AnnData. To read its arrays, give it "
                "a name that ends in .h5."
            )
        path, var = _stored_paths(root, options.entry, file.name)
        matrix = root[path]
        for element in (matrix, root["obs"], root[var]):
            _check_declared_sizes(element, file)
        n_rows, width = _matrix_shape(matrix)
        limits.check_columns(file.name, width)
        limits.check_swelling(file.name, max(n_rows, n_rows * width // _MAX_SPARSITY), file.size)
        is_frame = _encoding(matrix) == "dataframe"
        is_sparse = _encoding(matrix).startswith(("csr", "csc"))
        if path.startswith("obsm/"):
            genes = list(matrix.attrs["column-order"]) if is_frame else _obsm_names(path, width)
        else:
            genes = list(_frame_index(root, var))
        obs_keys = _frame_keys(root["obs"])
    parts: list[Part] = [
        StoredAnnDataPart(file.name, file, container, path, width, obs_keys, start, stop)
        for start, stop in limits.row_ranges(n_rows, 4 * width)
    ]
    obs_names = [CELL_NAMES if key == "_index" else key for key in obs_keys]
    return [replace(_table(file.name, genes, obs_names, parts, is_frame), is_sparse=is_sparse)]


def cell_names(file: File) -> pd.Index | None:
    """Read the names of a file's cells, or return None if it is no AnnData."""
    opened = OpenFile(file)
    container = container_of(opened)
    if container is None or not is_anndata_file(opened):
        return None
    with open_container(file, container) as root:
        return _frame_index(root, "obs")


def _stored_paths(root: Node, entry: str | None, name: str) -> tuple[str, str]:
    """Find the paths of the matrix that ``entry`` names, and of the frame of its genes."""
    groups = {group: root[group] for group in ("layers", "obsm") if group in root}
    if isinstance(groups.get("obsm"), StoredArray):
        fields = groups.pop("obsm").dtype.names
        if (entry or "").removeprefix("obsm/") in fields:
            raise DataError(
                f"{name} has the layout of anndata before 0.7, whose obsm cannot be read. Open it "
                "with anndata.read_h5ad, and give that or save it again."
            )
    # Before anndata 0.7, .raw was no group.
    raw_prefix = "raw." if "raw.X" in root else "raw/"
    stored = {"X": "X", _RAW: f"{raw_prefix}X"}
    present = [path for path in stored if stored[path] in root]
    path = _matrix_path(entry, present, groups, name)
    return stored.get(path, path), f"{raw_prefix}var" if path == _RAW else "var"


def _check_declared_sizes(element: Node, file: File, depth: int = 2) -> None:
    if isinstance(element, StoredArray):
        check_declared_size(element, file)
    elif depth:
        for key in element:
            _check_declared_sizes(element[key], file, depth - 1)


def _io() -> ModuleType:
    return import_extra("anndata.io", "anndata")


def _encoding(element: Node) -> str:
    return str(element.attrs.get("encoding-type") or element.attrs.get("h5sparse_format", ""))


def _matrix_shape(element: Node) -> tuple[int, ...]:
    if isinstance(element, StoredArray):
        return element.shape
    if _encoding(element) == "dataframe":
        return _io().read_elem(element).shape
    return _io().sparse_dataset(element).shape


def _read_block(element: Node, rows: slice, columns: Sequence[int]) -> np.ndarray:
    """Read some rows and columns of a matrix, which may be dense, sparse or a frame."""
    if isinstance(element, StoredArray):
        values = element[rows]  # type: ignore[index]
    elif _encoding(element) == "dataframe":
        return _io().read_elem(element).iloc[rows, list(columns)].to_numpy()
    elif _encoding(element).startswith("csc"):
        values = _scan_csc(element, rows, columns)
    else:
        block = _io().sparse_dataset(element, should_cache_indptr=False)[rows]
        # SciPy's loops trust the indices, which a corrupt file could put out of bounds.
        block.check_format()
        values = block.toarray()
    return take_columns(values, columns)


def _scan_csc(element: Node, rows: slice, columns: Sequence[int]) -> np.ndarray:
    """Read some rows of a CSC matrix, filling in at least the given columns.

    Its entries are scanned a stretch at a time, because anndata would load them all.
    """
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
    return values


def _frame_keys(frame: Node) -> list[str]:
    """List the columns of ``obs`` or ``var``, and last its index."""
    # Before anndata 0.7, a frame was a record array.
    if isinstance(frame, StoredArray):
        index, *columns = frame.dtype.names or ()
        return [*columns, index]
    return [*frame.attrs["column-order"], frame.attrs["_index"]]


def _frame_index(root: Node, frame: str) -> pd.Index:
    names = _frame_column(root, frame, _frame_keys(root[frame])[-1], slice(None))
    return pd.Index(arrow_column(names).to_pylist())


def _frame_column(root: Node, frame: str, key: str, rows: slice) -> Column:
    """Read some rows of a column of ``obs`` or ``var``.

    anndata reads only whole frames, which every part would then repeat. Each of its layouts keeps
    a column's categories in another place.
    """
    if isinstance(root[frame], StoredArray):
        return _decoded(root[frame][rows][key], root.get(f"uns/{key}_categories"))
    element = root[frame][key]
    if _encoding(element) == "categorical":
        return _decoded(element["codes"][rows], element["categories"])
    if "categories" in element.attrs:
        return _decoded(element[rows], root[frame][f"__categories/{key}"])
    return _read_values(element, rows)


def _read_values(element: Node, rows: slice) -> Column:
    if isinstance(element, StoredArray):
        return np.atleast_1d(element[rows if element.shape else ...])  # type: ignore[index]
    return pd.Series(_io().read_elem(element)[rows])


def _decoded(codes: np.ndarray, categories: Node | None) -> Column:
    """Look codes up in their stored categories, if they have any. A code of −1 is a gap."""
    if categories is None or codes.dtype.kind not in "iu":
        return codes
    values = arrow_column(_read_values(categories, slice(None)))
    return pa.DictionaryArray.from_arrays(pa.array(native_numbers(codes), mask=codes < 0), values)
