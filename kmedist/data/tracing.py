"""Tables with a row for each point, which say where the point came from."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from kmedist.compute.execution import compute
from kmedist.data.coreset import file_and_row
from kmedist.data.distributions import Distributions
from kmedist.data.points import Points
from kmedist.typing import Array

# Keys of a traced table's ``attrs``: the path and stamp of each file that may be AnnData, by its
# name; and the column that named the bags.
ANNDATA_SOURCES = "kmedist_sources"
BAG_COLUMN = "kmedist_bag"
# The column that has an AnnData's names of cells.
CELL_NAMES = "obs_names"
_ANNDATA_SUFFIXES = (".h5ad", ".h5", ".hdf5", ".zarr")


def trace_points(
    data: Distributions, places: np.ndarray | None, values: Mapping[str, np.ndarray]
) -> pd.DataFrame:
    """``values`` between each point's bag, position, file and row, and its kept columns.

    ``places`` are rows among all these bags' rows. None stands for all of them.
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
