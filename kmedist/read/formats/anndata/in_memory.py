"""An AnnData object, as a sheet."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from kmedist.data.kept_columns import CELL_NAMES
from kmedist.errors import DataError
from kmedist.read import limits
from kmedist.read.cells import ColumnCells, series_as_cells
from kmedist.read.formats.anndata.tables import cell_sheet, matrix_path, obsm_names
from kmedist.read.sheets import Part, Sheet, row_ranges

_NAME = "the AnnData"
_HEAD_ROWS = 200


def is_anndata(source: object) -> bool:
    return hasattr(source, "obs_names") and hasattr(source, "obsm")


@dataclass
class CellsPart(Part):
    """Some rows of a matrix, and of ``obs``, whose index is the last column."""

    matrix: Any
    obs: pd.DataFrame
    first_row: int = 0
    name: str = _NAME

    def __post_init__(self) -> None:
        self.n_bytes = 4 * self.matrix.shape[1] * len(self.obs)

    def head(self) -> Part:
        return replace(self, matrix=self.matrix[:_HEAD_ROWS], obs=self.obs.iloc[:_HEAD_ROWS])

    def read(self, numbers: Sequence[int], others: Sequence[int]) -> dict[int, ColumnCells]:
        values = self.matrix.toarray() if sparse.issparse(self.matrix) else np.asarray(self.matrix)
        width = values.shape[1]
        beside = [*(column for _, column in self.obs.items()), self.obs.index]
        return {
            j: values[:, j] if j < width else series_as_cells(beside[j - width])
            for j in (*numbers, *others)
        }


def open_anndata(adata: Any, entry: str | None) -> Sheet:
    if not isinstance(adata.obs, pd.DataFrame):
        raise DataError("This AnnData is lazy. Give its path, which is read a part at a time too.")
    others = {"layers": filter(None, adata.layers), "obsm": adata.obsm}
    path = matrix_path(adata.X is not None, others, entry or "X", _NAME)
    group, _, key = path.partition("/")
    matrix = getattr(adata, group)[key] if key else adata.X
    limits.check_columns(_NAME, matrix.shape[1])
    names = obsm_names(path, matrix.shape[1]) if group == "obsm" else list(adata.var_names)
    if isinstance(matrix, pd.DataFrame):
        names = list(matrix.columns)
        matrix = matrix.to_numpy()
    elif sparse.issparse(matrix):
        matrix = sparse.csr_array(matrix)
    parts: list[Part] = [
        CellsPart(matrix[start:stop], adata.obs.iloc[start:stop], start)
        for start, stop in row_ranges(adata.n_obs, 4 * len(names))
    ]
    return cell_sheet(_NAME, names, [*adata.obs, CELL_NAMES], parts)
