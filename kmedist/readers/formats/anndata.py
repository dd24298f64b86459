"""AnnData, in HDF5 or Zarr: a matrix of cells, with the columns of ``obs`` beside it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from kmedist.errors import DataError, listing
from kmedist.readers.files import File
from kmedist.readers.formats.containers import open_container
from kmedist.readers.formats.frames import series_as_column
from kmedist.readers.names import column_names, numbered_names
from kmedist.readers.options import ReadOptions
from kmedist.readers.sheets import Part, Sheet, extra, row_ranges


@dataclass
class AnnDataPart(Part):
    """Its columns are the matrix's ``width``, and then ``obs``."""

    name: str
    file: File
    form: str
    matrix: str
    width: int
    obs: list[str]
    start: int
    stop: int

    def __post_init__(self) -> None:
        self.first_row, self.n_bytes = self.start, 4 * self.width * (self.stop - self.start)

    def head(self) -> Part:
        return replace(self, stop=min(self.stop, self.first_row + 200))

    def read(self, numbers: Sequence[int], others: Sequence[int]) -> dict[int, Any]:
        rows, wanted = slice(self.first_row, self.stop), (*numbers, *others)
        with open_container(self.file, self.form) as root:
            values = _matrix(root[self.matrix])[rows]
            values = values.toarray() if sparse.issparse(values) else np.asarray(values)
            return {
                j: values[:, j]
                if j < self.width
                else _column(root["obs"][self.obs[j - self.width]], rows)
                for j in wanted
            }


def _matrix(element: Any) -> Any:
    io, encoding = extra("anndata.io", "anndata"), element.attrs.get("encoding-type")
    if encoding == "dataframe":
        return io.read_elem(element).to_numpy()
    return io.sparse_dataset(element) if encoding in ("csr_matrix", "csc_matrix") else element


def _column(element: Any, rows: slice) -> Any:
    io, encoding = extra("anndata.io", "anndata"), element.attrs.get("encoding-type")
    if encoding == "categorical":
        return series_as_column(
            pd.Categorical.from_codes(element["codes"][rows], io.read_elem(element["categories"]))
        )
    return (
        element[rows]
        if encoding in ("array", "string-array")
        else series_as_column(io.read_elem(element)[rows])
    )


def open_anndata(file: File, form: str, root: Any, options: ReadOptions) -> Sheet:
    io = extra("anndata.io", "anndata")
    choices = {"X": "X"} if "X" in root else {}
    for group in ("layers", "obsm"):
        choices |= {
            name: f"{group}/{key}"
            for key in root.get(group, {})
            for name in (key, f"{group}/{key}")
        }
    if (entry := options.entry or "X") not in choices:
        raise DataError(
            f"{file.name} has no matrix {entry!r}. Choose among {listing(dict.fromkeys(choices.values()))} with "
            "entry= (--entry)."
        )
    path, obs = choices[entry], root["obs"].attrs
    n_rows, width = _matrix(root[path]).shape
    if path.startswith("obsm/"):
        names = [f"{path.removeprefix('obsm/')}_{name[1:]}" for name in numbered_names(width)]
        names = list(root[path].attrs.get("column-order", names))
    else:
        names = list(io.read_elem(root["var"][root["var"].attrs["_index"]]))
    keys = [*obs["column-order"], obs["_index"]]
    shown = [*obs["column-order"], "obs_names" if obs["_index"] == "_index" else obs["_index"]]
    shown = [
        f"obs/{name}" if name in names or name in shown[:i] else name
        for i, name in enumerate(shown)
    ]
    columns = column_names([*names, *shown])
    parts: list[Part] = [
        AnnDataPart(file.name, file, form, path, width, keys, start, stop)
        for start, stop in row_ranges(n_rows, 4 * width)
    ]
    return Sheet(file.name, columns, parts, passive=dict.fromkeys(columns[width:], "in obs"))
