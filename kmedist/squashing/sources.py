"""Whatever a user passes as a table to squash, and the kernel to squash it under."""

from typing import Any

import dask.array as da
import numpy as np
import pandas as pd

from kmedist.cluster.execution import run_each
from kmedist.data import Collection
from kmedist.data.coreset import Coreset
from kmedist.data.plain_input import Plain
from kmedist.data.points import Points
from kmedist.data.provenance import inputs_of
from kmedist.data.recipes import recipe_of
from kmedist.data.rows import in_blocks
from kmedist.data.space import Space
from kmedist.data.table import Table
from kmedist.embedding.feature_selection import fit_kernel
from kmedist.errors import DataError, listing
from kmedist.kernels import Kernel, as_kernel
from kmedist.readers.plain import read_whole_table
from kmedist.squashing.sample import StratifiedSample

_KERNEL_ROWS = 16384


def as_source(data: Any, like: Any = None) -> Table:
    """With the columns of ``like``, in its order."""
    if isinstance(data, Coreset):
        data = data.as_table()
    elif (
        isinstance(data, pd.DataFrame)
        and len(data.select_dtypes(["number", "bool"]).columns) < data.shape[1]
    ):
        data = read_whole_table(data, like=like if recipe_of(like) else None)
    if not isinstance(data, Table):
        if (plain := Plain.of(data)) is None:
            what = data if isinstance(data, Collection) else "a list of arrays"
            raise DataError(
                f"This takes a table of single rows, not {what}. For bags, use squash_bags."
            )
        roles = {"bag_weight": plain.bag_weights, "group": plain.groups}
        roles = {role: [values] for role, values in roles.items() if values is not None}
        labels = [] if plain.labels is None else list(plain.labels.reshape(len(plain.labels), -1).T)
        data = Table(
            Points({"samples": plain.values}, input_paths=inputs_of(data)),
            plain.columns,
            roles | {"label": labels},
            plain.recipe,
        )
    if like is None:
        return data
    space = Space.of(like)
    values = Plain(data.values, data.columns, recipe=data.recipe).conformed(
        space.columns, space.n_columns, recipe_of(like), "like="
    )
    return data if values is data.values else data.with_values(values, space.columns)


def fitted_kernel(kernel: Any, like: Any, drawn: StratifiedSample, seed: int) -> Kernel:
    if like is not None:
        return as_kernel(kernel, Space.of(like).kernel)
    rows = np.random.default_rng([seed, 12]).permutation(len(drawn.x))[:_KERNEL_ROWS]
    return fit_kernel(as_kernel(kernel), drawn.x[rows].astype(np.float64), drawn.weights[rows])


def coded(values: Any, n_rows: int, name: str) -> tuple[np.ndarray, Any]:
    """The distinct values in order, and each row's place among them, lazily if the values are lazy."""
    values = values.to_dask_array(lengths=True) if hasattr(values, "to_dask_array") else values
    values = values if isinstance(values, da.Array) else np.asarray(values)
    if values.shape not in ((n_rows,), (n_rows, 1)):
        raise DataError(
            f"The table has {n_rows:,} rows, but {name} has shape {values.shape}. Give one for each row."
        )
    values = values.reshape(n_rows)
    found = pd.unique(np.concatenate(run_each(pd.unique, in_blocks(values))))
    if pd.isna(found).any():
        raise DataError(f"Some rows have no value in {name}. Fill them in, or leave them out.")
    try:
        names = np.sort(found.astype(object) if found.dtype.kind == "U" else found)
    except TypeError:
        raise DataError(
            f"{name} mixes text and numbers, as in {listing(found, 4)}. Convert them to text."
        ) from None
    code = pd.Index(names).get_indexer
    return names, values.map_blocks(code, dtype=np.int64, meta=np.empty(0, np.int64)) if isinstance(
        values, da.Array
    ) else code(values)


def zeros_beside(x: Any) -> Any:
    return (
        da.zeros(len(x), chunks=x.chunks[:1])
        if isinstance(x, da.Array)
        else np.zeros(len(x), np.float32)
    )
