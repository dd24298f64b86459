"""AnnData, in HDF5 or Zarr: a matrix of cells, with the columns of ``obs`` beside it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pandas as pd

from kmedist.data.kept_columns import CELL_NAMES
from kmedist.errors import DataError
from kmedist.read import limits
from kmedist.read.cells import ColumnCells
from kmedist.read.files import File
from kmedist.read.formats.anndata import elements
from kmedist.read.formats.anndata.tables import cell_sheet, matrix_path, obsm_names
from kmedist.read.formats.base import FileFormat, Probe
from kmedist.read.formats.containers import (
    Container,
    Node,
    check_declared,
    container_of,
    is_hdf5,
    open_container,
)
from kmedist.read.options import ReadOptions
from kmedist.read.sheets import Part, Sheet, row_ranges
from kmedist.read.streams import check_swelling

# A sparse matrix is expanded, and may have this many cells for each that a dense one may have.
_SPARSEST = 64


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
        genes = [j for j in (*numbers, *others) if j < self.width]
        columns: dict[int, ColumnCells] = {}
        with open_container(self.file, self.container) as root:
            if genes:
                values = elements.matrix_columns(root[self.matrix], rows, genes)
                columns.update(zip(genes, values.T, strict=True))
            for j in {*numbers, *others}.difference(genes):
                columns[j] = elements.frame_column(root, "obs", self.obs[j - self.width], rows)
        return columns


def _is_anndata(probe: Probe) -> bool:
    if not (probe.file.is_folder or is_hdf5(probe)):
        return False
    if probe.file.name.lower().endswith(".h5ad"):
        return True
    with open_container(probe.file, container_of(probe)) as root:
        if getattr(root, "attrs", {}).get("encoding-type") == "anndata":
            return True
        # Before 0.8, only its frames declared themselves.
        return all(key in root and "_index" in root[key].attrs for key in ("obs", "var"))


def _open(probe: Probe, options: ReadOptions) -> list[Sheet]:
    file = probe.file
    container = container_of(probe)
    with open_container(file, container) as root:
        if "obs" not in root or "var" not in root:
            raise DataError(
                f"{file.name} has no obs and var, so it is no AnnData. To read its arrays, give it "
                "a name that ends in .h5."
            )
        path = _matrix_path(root, options.entry or "X", file.name)
        n_rows, width = elements.matrix_shape(root[path])
        limits.check_columns(file.name, width)
        check_swelling(file.name, max(n_rows, n_rows * width // _SPARSEST), file.size)
        for element in (root[path], root["obs"], root["var"]):
            _check_arrays(element, file)
        if path.startswith("obsm/"):
            names = list(root[path].attrs.get("column-order", obsm_names(path, width)))
        else:
            names = list(elements.frame_index(root, "var"))
        obs_keys = elements.frame_keys(root["obs"])
    parts: list[Part] = [
        AnnDataPart(file.name, file, container, path, width, obs_keys, start, stop)
        for start, stop in row_ranges(n_rows, 4 * width)
    ]
    obs_names = [CELL_NAMES if key == "_index" else key for key in obs_keys]
    return [cell_sheet(file.name, names, obs_names, parts)]


def _matrix_path(root: Node, entry: str, name: str) -> str:
    groups = {group: root[group] for group in ("layers", "obsm") if group in root}
    is_old = "obsm" in groups and elements.is_array(groups["obsm"])
    if is_old and entry.removeprefix("obsm/") in groups.pop("obsm").dtype.names:
        raise DataError(
            f"{name} has the layout of anndata before 0.7, whose obsm cannot be read. Open it "
            "with anndata.read_h5ad, and give that or save it again."
        )
    return matrix_path("X" in root, groups, entry, name)


def _check_arrays(element: Node, file: File, depth: int = 2) -> None:
    if elements.is_array(element):
        check_declared(element, file)
    elif depth:
        for key in element:
            _check_arrays(element[key], file, depth - 1)


def cell_names(file: File) -> pd.Index | None:
    """The names of a file's cells, or None if it is no AnnData."""
    probe = Probe(file)
    if not _is_anndata(probe):
        return None
    with open_container(file, container_of(probe)) as root:
        return elements.frame_index(root, "obs")


FORMAT = FileFormat(
    name="anndata", extensions=("h5ad",), recognises=_is_anndata, open=_open, options=("entry",)
)
