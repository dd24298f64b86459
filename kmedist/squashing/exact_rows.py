"""Fetching a few rows' values exactly as their source has them, where floats would differ."""

from collections.abc import Sequence

import dask.array as da
import numpy as np
import pandas as pd

from kmedist.compute.execution import compute
from kmedist.data.table import Table
from kmedist.read.catalog import Catalog
from kmedist.read.formats.frames import as_frame, is_frame
from kmedist.read.open_sheets import sheet_in_memory
from kmedist.read.options import ReadOptions
from kmedist.read.written_rows import written_numbers
from kmedist.typing import DataLike


def source_values(
    given: DataLike,
    table: Table,
    names: Sequence[str],
    rows: np.ndarray,
    possible_codes: Sequence[str],
) -> pd.DataFrame:
    """Fetch the columns ``names`` at some rows of a table's source.

    ``given`` is what the user passed, and ``table`` was made of it. Integers keep all their digits,
    and gaps stay gaps. Those of ``possible_codes`` that hold booleans, or codes such as 007, are
    fetched too. Names that the source lacks are left out.
    """
    if table.written_numbers is not None:
        return table.written_numbers(names, rows, possible_codes)
    if names and isinstance(given, np.ndarray | da.Array) and given.dtype.kind in "iu":
        chosen = pd.DataFrame(compute(given[rows])).add_prefix("x")
        return chosen[chosen.columns.intersection(names)]
    if names and is_frame(given) and table.columns is not None:
        # A frame of nothing but numbers did not go through the reader.
        options = ReadOptions.from_arguments()
        catalog = Catalog([sheet_in_memory(as_frame(given), options)], options)
        return written_numbers(catalog, (), names, rows, possible_codes)
    return pd.DataFrame(index=range(len(rows)))
