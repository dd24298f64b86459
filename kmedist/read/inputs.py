"""Turning whatever a user passes as X into a collection, or into a table."""

import itertools
import os
from typing import Any

import dask.array as da
import numpy as np
from scipy import sparse

from kmedist.data.bags import Bags
from kmedist.data.checks import as_matrix
from kmedist.data.collection import Collection, inputs_of
from kmedist.data.coreset import Coreset
from kmedist.data.points import Points
from kmedist.data.table import Table
from kmedist.errors import DataError
from kmedist.read.raw_frames import read_if_raw
from kmedist.typing import DataLike


def as_collection(data: DataLike, like: object = None) -> Collection:
    """The examples as a collection.

    A collection stays as it is, a list of 2-D arrays becomes bags, and a table's rows become
    one-point bags. A frame is read if it has to be, as the data of ``like`` was.
    """
    data = read_if_raw(data, like)
    if isinstance(data, Coreset):
        data = data.as_table()
    if isinstance(data, Table):
        return data.as_bags()
    if isinstance(data, Collection):
        data.require_bags()
        return data
    return _bags_of_arrays(data)


def as_table(data: DataLike, like: object = None) -> Table | None:
    """The examples as a table, or None if they are not single points.

    Unlike a collection, a lazy table holds nothing in memory for each row. Its values are checked
    when a job reads them.
    """
    data = read_if_raw(data, like)
    if isinstance(data, Coreset):
        return data.as_table()
    if isinstance(data, Table):
        return data
    if isinstance(data, Collection | str) or not hasattr(data, "__len__") or _holds_arrays(data):
        return _table_of_single_points(as_collection(data))
    values, columns = as_matrix(data, "X")
    if not len(values):
        raise DataError("X has no rows. Give at least one.")
    return Table.from_points(Points({"samples": values}, input_paths=inputs_of(data)), columns)


def _table_of_single_points(bags: Collection) -> Table | None:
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


def _bags_of_arrays(data: Any) -> Bags:
    """Bags from another library's containers: an array for each bag, or a row for each."""
    if isinstance(data, str | os.PathLike) or not hasattr(data, "__len__"):
        if not hasattr(data, "__array__"):
            raise DataError(
                f"Expected Bags, a list of 2-D arrays or a table, not {data!r}. "
                "Open a file with kmedist.read_bags, and a store with kmedist.load."
            )
        data = np.asarray(data)
    if _holds_arrays(data):
        return Bags.from_arrays(data)
    if isinstance(data, da.Array) or hasattr(data, "to_dask_array"):
        # A lazy table may not know its length until it is an array.
        samples, columns = as_matrix(data, "X")
        return Bags(samples, np.arange(len(samples) + 1), columns=columns)
    n_rows = data.shape[0] if sparse.issparse(data) else len(data)
    return Bags(data, np.arange(n_rows + 1))


def _holds_arrays(data: Any) -> bool:
    """Whether each item is a 2-D array of points, and not a single row."""
    ndim = getattr(data, "ndim", None)
    if isinstance(data, list | tuple) or (ndim == 1 and data.dtype == object):
        return any(np.ndim(item) == 2 for item in itertools.islice(data, 100))
    return ndim == 3
