"""Turning whatever a user passes as X into a collection."""

import itertools
import os
from typing import Any

import dask.array as da
import numpy as np
from scipy import sparse

from kmedist.data.arrays import as_table
from kmedist.data.bags import Bags
from kmedist.data.collection import Collection
from kmedist.data.coreset import Coreset
from kmedist.data.table import Table
from kmedist.errors import DataError


def as_collection(data: Any) -> Collection:
    """A collection stays as it is, a list of 2-D arrays becomes bags, and a table's rows become one-point bags."""
    data = data.as_table() if isinstance(data, Coreset) else data
    if isinstance(data, Table):
        return data.as_bags()
    if isinstance(data, Collection):
        data.require_bags()
        return data
    if isinstance(data, str | os.PathLike) or not hasattr(data, "__len__"):
        if not hasattr(data, "__array__"):
            raise DataError(
                f"Expected Bags, a list of 2-D arrays or a table, not {data!r}. "
                "Open a file with kmedist.read_bags, and a store with kmedist.load."
            )
        data = np.asarray(data)
    if holds_arrays(data):
        return Bags.from_arrays(data)
    if isinstance(data, da.Array) or hasattr(data, "to_dask_array"):
        samples, columns = as_table(data, "X", None)
        return Bags(samples, np.arange(len(samples) + 1), columns=columns)
    return Bags(data, np.arange((data.shape[0] if sparse.issparse(data) else len(data)) + 1))


def holds_arrays(data: Any) -> bool:
    if isinstance(data, list | tuple) or (
        getattr(data, "ndim", None) == 1 and data.dtype == object
    ):
        return any(np.ndim(each) == 2 for each in itertools.islice(data, 100))
    return getattr(data, "ndim", None) == 3
