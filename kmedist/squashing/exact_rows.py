"""Giving a coreset's rows the very numbers that their source has.

Points are floats, with any gaps filled. The chosen rows' gaps, booleans, codes such as 007, and
integers that are too large for a float are fetched from the source.
"""

from collections.abc import Callable, Sequence
from functools import partial

import dask.array as da
import numpy as np
import pandas as pd

from kmedist.compute.execution import compute
from kmedist.data.coreset import Coreset
from kmedist.data.table import Table
from kmedist.errors import DataError, listing
from kmedist.read.catalog import Catalog
from kmedist.read.frames import Frame, as_frame, is_frame
from kmedist.read.open_sheets import sheet_in_memory
from kmedist.read.options import ReadOptions
from kmedist.read.written_rows import written_numbers
from kmedist.typing import Array, DataLike

# Floats hold every integer below this.
_MAX_EXACT_INTEGER = 2**53
# What the reader makes of a column of booleans.
_FLAG_WORDS = ("true", "false", "")

# Gives some columns at some rows of the source, as ``written_numbers`` does.
_Fetcher = Callable[..., pd.DataFrame]


def exact_columns(coreset: Coreset, source: Table, given: DataLike) -> pd.DataFrame:
    """Fetch the columns in which a coreset's rows may differ from the source's.

    ``given`` is what the user passed, and ``source`` is the table that was made of it.
    """
    frame = coreset.to_frame()
    floats = frame.select_dtypes("float")
    fetch = _fetcher(source, given)
    if fetch is None:
        return pd.DataFrame(index=frame.index)
    filled = (source.summary or {}).get("missing", {})
    inexact = [
        name
        for name, column in floats.items()
        if column.abs().max() >= _MAX_EXACT_INTEGER or (name in filled and name not in coreset.kept)
    ]
    possible_codes = [name for name in floats if (floats[name] % 1 == 0).all()]
    possible_codes += [name for name in coreset.kept if frame[name].isin(_FLAG_WORDS).all()]
    exact = fetch(inexact, coreset.indices, possible_codes)

    numbers = exact.select_dtypes("number")
    is_equal = np.isclose(numbers.astype(float), floats[numbers.columns], rtol=1e-6, atol=0)
    has_changed = ~(is_equal | numbers.isna()).all()
    if has_changed.any():
        raise DataError(
            f"The table's source has changed in {listing(numbers.columns[has_changed])} since it "
            "was read. Read it again."
        )
    return exact


def _fetcher(source: Table, given: DataLike) -> _Fetcher | None:
    if source.written_numbers is not None:
        return source.written_numbers
    if isinstance(given, np.ndarray | da.Array) and given.dtype.kind in "iu":
        return partial(_rows_of_array, given)
    if is_frame(given) and source.columns is not None:
        return partial(_rows_of_frame, as_frame(given))
    return None


def _rows_of_array(
    array: Array, names: Sequence[str], rows: np.ndarray, _possible_codes: Sequence[str]
) -> pd.DataFrame:
    if not names:
        return pd.DataFrame(index=range(len(rows)))
    chosen = pd.DataFrame(compute(array[rows])).add_prefix("x")
    return chosen[chosen.columns.intersection(names)]


def _rows_of_frame(
    frame: Frame, names: Sequence[str], rows: np.ndarray, possible_codes: Sequence[str]
) -> pd.DataFrame:
    """Fetch from a frame of numbers alone, which did not go through the reader."""
    if not names:
        return pd.DataFrame(index=range(len(rows)))
    options = ReadOptions.of()
    catalog = Catalog([sheet_in_memory(frame, options)], options)
    return written_numbers(catalog, (), names, rows, possible_codes)
