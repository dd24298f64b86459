"""The table that is to be squashed: its weighted rows, their strata, and its kernel."""

from dataclasses import replace

import dask.array as da
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from kmedist.compute.execution import run_each
from kmedist.data import Collection
from kmedist.data.points import content_fingerprint
from kmedist.data.rows import Rows, in_blocks
from kmedist.data.space import Space, conform
from kmedist.data.table import Table
from kmedist.embedding.space_fitting import fit_kernel, refuse_views
from kmedist.errors import DataError, listing
from kmedist.hashing import as_stored_labels
from kmedist.kernels import Kernel
from kmedist.read.inputs import as_table
from kmedist.read.raw_frames import read_if_raw
from kmedist.squashing.sample import StratifiedSample
from kmedist.typing import Array, DataLike

_KERNEL_ROWS = 16384


def as_source(data: DataLike, like: object = None) -> Table:
    """The data as a table, conformed to ``like``. A frame with text goes through the reader."""
    data = read_if_raw(data, like, keeps_all=True)
    table = as_table(data)
    if table is None:
        what = data if isinstance(data, Collection) else "a list of arrays"
        raise DataError(
            f"This takes a table of single rows, not {what}. For bags, use squash_bags."
        )
    return table if like is None else conform(table, space_to_keep(like), "like=")


def space_to_keep(like: object) -> Space:
    """The space of ``like``, whose embedding a summary is to preserve."""
    space = Space.from_result(like)
    refuse_views(
        space.features, "Squashing", "Leave out like= (--like), or give one without views."
    )
    return space


def weighted_rows(source: Table, y: Array, weights: ArrayLike | None) -> Rows:
    """The table's rows beside y. Their weights are the table's times ``weights``."""
    rows = Rows.from_arrays(source.values, y, weights, None)
    if source.weights is None:
        return rows
    return replace(rows, weights=rows.weights * source.weights)


def source_identity(source: Table, names: np.ndarray | None, rows: Rows) -> object:
    """What a job's fingerprint takes from its data. ``names`` are those of the codes in y."""
    contents = [content_fingerprint(rows.y), content_fingerprint(rows.weights)]
    return source.fingerprint(), as_stored_labels(names), contents


def fit_kernel_on_sample(kernel: Kernel, sample: StratifiedSample, seed: int) -> Kernel:
    rows = np.random.default_rng([seed, 12]).permutation(len(sample.x))[:_KERNEL_ROWS]
    return fit_kernel(kernel, sample.x[rows].astype(np.float64), sample.weights[rows])


def as_array(values: ArrayLike) -> Array:
    """Numbers or text as an array, which is lazy if they are."""
    if hasattr(values, "to_dask_array"):
        return values.to_dask_array(lengths=True)
    return values if isinstance(values, da.Array) else np.asarray(values)


def factorize(values: ArrayLike, n_rows: int, name: str) -> tuple[np.ndarray, Array]:
    """The distinct values in order, and each row's code: its place among them.

    The codes are lazy if the values are. ``name`` is that of the argument, for errors.
    """
    column = as_array(values)
    if column.shape not in ((n_rows,), (n_rows, 1)):
        raise DataError(
            f"The table has {n_rows:,} rows, but {name} has shape {column.shape}. "
            "Give one for each row."
        )
    column = column.reshape(n_rows)
    distinct = pd.unique(np.concatenate(run_each(pd.unique, in_blocks(column))))
    if pd.isna(distinct).any():
        raise DataError(f"Some rows have no value in {name}. Fill them in, or leave them out.")
    try:
        names = np.sort(distinct.astype(object) if distinct.dtype.kind == "U" else distinct)
    except TypeError:
        raise DataError(
            f"{name} mixes text and numbers, as in {listing(distinct, 4)}. Convert them to text."
        ) from None
    encode = pd.Index(names).get_indexer
    if isinstance(column, da.Array):
        return names, column.map_blocks(encode, dtype=np.int64, meta=np.empty(0, np.int64))
    return names, encode(column)


def one_stratum(x: Array) -> Array:
    """The codes that put all the rows of x in one stratum."""
    if isinstance(x, da.Array):
        return da.zeros(len(x), chunks=x.chunks[:1])
    return np.zeros(len(x), np.float32)
