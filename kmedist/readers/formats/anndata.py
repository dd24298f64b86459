"""AnnData, in HDF5 or Zarr: a matrix of cells, with the columns of ``obs`` beside it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import ModuleType

import numpy as np
import pandas as pd
from scipy import sparse

from kmedist.errors import DataError, listing
from kmedist.readers.cells import ColumnCells, series_as_cells
from kmedist.readers.files import File
from kmedist.readers.formats.base import FileFormat, Probe, import_extra
from kmedist.readers.formats.containers import (
    Container,
    Node,
    container_of,
    is_hdf5,
    open_container,
)
from kmedist.readers.names import column_names
from kmedist.readers.options import ReadOptions
from kmedist.readers.sheets import Part, Sheet, row_ranges


@dataclass
class AnnDataPart(Part):
    """Rows ``start:stop``. The columns are the matrix's ``width``, and then those of ``obs``."""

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
        return replace(self, stop=min(self.stop, self.start + 200))

    def read(self, numbers: Sequence[int], others: Sequence[int]) -> dict[int, ColumnCells]:
        rows = slice(self.start, self.stop)
        columns: dict[int, ColumnCells] = {}
        with open_container(self.file, self.container) as root:
            values = _matrix(root[self.matrix])[rows]
            values = values.toarray() if sparse.issparse(values) else np.asarray(values)
            for j in (*numbers, *others):
                if j < self.width:
                    columns[j] = values[:, j]
                else:
                    columns[j] = _obs_column(root["obs"][self.obs[j - self.width]], rows)
        return columns


def _anndata_io() -> ModuleType:
    return import_extra("anndata.io", "anndata")


def _matrix(element: Node) -> Node:
    """A stored matrix, dense or sparse, in a form that can be sliced by rows."""
    encoding = element.attrs.get("encoding-type")
    if encoding == "dataframe":
        return _anndata_io().read_elem(element).to_numpy()
    if encoding in ("csr_matrix", "csc_matrix"):
        return _anndata_io().sparse_dataset(element)
    return element


def _obs_column(element: Node, rows: slice) -> ColumnCells:
    io = _anndata_io()
    encoding = element.attrs.get("encoding-type")
    if encoding == "categorical":
        categories = io.read_elem(element["categories"])
        return series_as_cells(pd.Categorical.from_codes(element["codes"][rows], categories))
    if encoding in ("array", "string-array"):
        return element[rows]
    return series_as_cells(io.read_elem(element)[rows])


def _is_anndata(probe: Probe) -> bool:
    if not (probe.file.is_folder or is_hdf5(probe)):
        return False
    # Old files do not declare their encoding.
    if probe.file.name.lower().endswith(".h5ad"):
        return True
    with open_container(probe.file, container_of(probe)) as root:
        return bool(getattr(root, "attrs", {}).get("encoding-type") == "anndata")


def _open(probe: Probe, options: ReadOptions) -> list[Sheet]:
    file = probe.file
    container = container_of(probe)
    with open_container(file, container) as root:
        io = _anndata_io()
        path = _matrix_path(root, options.entry or "X", file.name)
        obs = root["obs"].attrs
        n_rows, width = _matrix(root[path]).shape
        if path.startswith("obsm/"):
            numbered = [f"{path.removeprefix('obsm/')}_{j + 1}" for j in range(width)]
            names = list(root[path].attrs.get("column-order", numbered))
        else:
            names = list(io.read_elem(root["var"][root["var"].attrs["_index"]]))
        obs_keys = [*obs["column-order"], obs["_index"]]
    columns = column_names([*names, *_obs_names(obs_keys, names)])
    parts: list[Part] = [
        AnnDataPart(file.name, file, container, path, width, obs_keys, start, stop)
        for start, stop in row_ranges(n_rows, 4 * width)
    ]
    return [Sheet(file.name, columns, parts, passive=dict.fromkeys(columns[width:], "in obs"))]


def cell_names(file: File) -> pd.Index | None:
    """The names of a file's cells, or None if it is no AnnData."""
    probe = Probe(file)
    if not _is_anndata(probe):
        return None
    with open_container(file, container_of(probe)) as root:
        return pd.Index(_anndata_io().read_elem(root["obs"][root["obs"].attrs["_index"]]))


def _matrix_path(root: Node, entry: str, name: str) -> str:
    """Where the matrix is that ``entry`` names: X, or a layer or an ``obsm`` entry."""
    paths = {"X": "X"} if "X" in root else {}
    for group in ("layers", "obsm"):
        for key in root.get(group, {}):
            path = f"{group}/{key}"
            paths[key] = path
            paths[path] = path
    if entry not in paths:
        raise DataError(
            f"{name} has no matrix {entry!r}. Choose among "
            f"{listing(dict.fromkeys(paths.values()))} with entry= (--entry)."
        )
    return paths[entry]


def _obs_names(keys: list[str], taken: list[str]) -> list[str]:
    """Names for the columns of ``obs``, whose index is last. One that is taken gains a prefix."""
    *columns, index = keys
    names = [*columns, "obs_names" if index == "_index" else index]
    return [
        f"obs/{name}" if name in taken or name in names[:i] else name
        for i, name in enumerate(names)
    ]


FORMAT = FileFormat(
    name="anndata", extensions=("h5ad",), recognises=_is_anndata, open=_open, options=("entry",)
)
