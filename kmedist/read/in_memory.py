"""Arrays and frames that are passed straight to a job: what they hold, and whether to read them."""

import itertools
from collections.abc import Sized
from typing import Any, Protocol, runtime_checkable

import dask.array as da
import numpy as np
import pandas as pd
from scipy import sparse

from kmedist.data import Bags, Collection
from kmedist.data.checks import as_matrix, frame_columns
from kmedist.data.collection import inputs_of
from kmedist.data.points import Points
from kmedist.data.recipes import FILLING, Recipe, preprocessor_of
from kmedist.data.table import Table
from kmedist.errors import DataError
from kmedist.read.formats.frames import Frame
from kmedist.read.leaks import is_name_of_an_index
from kmedist.read.subject_rules import is_name_of_a_subject

# How many of the first items of a list, and rows of a frame, are examined to see what it holds.
_SAMPLE_ITEMS = 100
_SAMPLE_ROWS = 1000


@runtime_checkable
class _SupportsArray(Protocol):
    """An object that NumPy can convert, even if it has no length."""

    def __array__(self) -> np.ndarray: ...


@runtime_checkable
class _LazyFrame(Protocol):
    """A Dask frame or series. Importing their classes would be slow."""

    def to_dask_array(self) -> da.Array: ...


@runtime_checkable
class _HasDimensions(Protocol):
    """An array, series or frame of any library."""

    @property
    def ndim(self) -> int: ...


def bags_of_arrays(data: Any) -> Bags:
    """Make bags of an (n_i, d) array for each bag, or one-point bags of an (n, d) array's rows."""
    data = _with_length(data)
    if _holds_arrays(data):
        return Bags.from_arrays(data)
    if isinstance(data, da.Array | _LazyFrame):
        # A lazy table may not know its length until it is an array.
        samples, columns = as_matrix(data, "X")
        return Bags(samples, np.arange(len(samples) + 1), columns=columns)
    if sparse.issparse(data):
        # As a table it is refused, in the words that every job uses.
        as_matrix(data, "X")
    return Bags(data, np.arange(len(data) + 1))


def _with_length(data: object) -> Any:
    """Give a container as it is, and convert an array-like object that has no length."""
    if isinstance(data, Sized):
        return data
    if isinstance(data, _SupportsArray):
        return np.atleast_1d(np.asarray(data))
    raise DataError(f"Expected Bags, a list of 2-D arrays or a table, not {data!r}.")


def table_of_array(data: Any) -> Table | None:
    """Make a table of an (n, d) array or frame of numbers. Give None if ``data`` may hold bags."""
    if not isinstance(data, Sized) or _holds_arrays(data):
        return None
    values, columns = as_matrix(data, "X")
    if not len(values):
        raise DataError("X has no rows. Give at least one.")
    return Table.from_points(Points({"samples": values}, input_paths=inputs_of(data)), columns)


def _holds_arrays(data: Any) -> bool:
    """Say whether each item is a 2-D array of points, and not a single row."""
    ndim = data.ndim if isinstance(data, _HasDimensions) else None
    if isinstance(data, list | tuple) or (ndim == 1 and data.dtype == object):
        return any(np.ndim(item) == 2 for item in itertools.islice(data, _SAMPLE_ITEMS))
    return ndim == 3


def single_points(bags: Collection) -> Table | None:
    """Make a table of bags that each have one point. Give None for any other collection."""
    if not isinstance(bags, Bags) or bags.sizes.max() > 1:
        return None
    return Table.from_points(
        Points({"samples": bags.samples}, input_paths=inputs_of(bags)),
        bags.columns,
        labels=bags.labels,
        groups=bags.groups,
        weights=bags.bag_weights,
        recipe=bags.recipe,
        is_subset=bags.is_subset,
    )


def has_text(frame: Frame) -> bool:
    """Say whether any column holds something other than numbers, whatever its type says."""
    for position, dtype in enumerate(frame.dtypes):
        if dtype.kind in "biufc":
            continue
        if dtype.kind in "Mm" or not isinstance(frame, pd.DataFrame):
            return True
        try:
            frame.iloc[:_SAMPLE_ROWS, position].to_numpy(object).astype(float)
        except (TypeError, ValueError):
            return True
    return False


def has_id_columns(frame: Frame) -> bool:
    """Say whether any column has the name of an index or of a subject."""
    names = map(str, frame.columns)
    return any(is_name_of_an_index(name) or is_name_of_a_subject(name) for name in names)


def has_only_raw_measurements(frame: Frame, recipe: Recipe) -> bool:
    """Say whether a frame has the columns that a recipe for bags transforms, but no ids of bags."""
    if not recipe.get("transform") or recipe.get("layout", "rows") == "rows":
        return False
    return set(frame_columns(frame) or ()) == set(recipe["columns"])


def needs_recipe(frame: Frame, recipe: Recipe) -> bool:
    """Say whether a frame of numbers is like the source of a recipe, and not like its result."""
    preprocessor = preprocessor_of(recipe)
    names = frame_columns(frame)
    if preprocessor is None or names is None:
        return False
    if set(names) != set(preprocessor.output_columns):
        return True
    if preprocessor.transforms:
        return set(names) == set(preprocessor.columns)
    if recipe.get("missing") not in FILLING:
        return False
    # A lazy frame would need a pass to show whether it has gaps.
    return not isinstance(frame, pd.DataFrame) or bool(frame.isna().any(axis=None))
