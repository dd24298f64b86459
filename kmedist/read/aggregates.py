"""One label for each bag, from a label that varies among its rows."""

from functools import partial
from itertools import pairwise

import dask.array as da
import numpy as np
import pandas as pd

from kmedist.compute.execution import compute
from kmedist.data.points import offsets_of
from kmedist.typing import Array

# Those that give one of the rows' own values.
CHOOSING = ("min", "max", "first", "last", "mode")
_BLOCK_ROWS = 2**21


def aggregated(values: Array, weights: "Array | None", sizes: np.ndarray, how: str) -> np.ndarray:
    """Make each bag's label from its rows' (n,) ``values``, by the aggregate named ``how``.

    The rows of a bag lie together, and ``sizes`` has their number. A bag of nothing but gaps gets
    a gap.
    """
    arrays = [values] if weights is None else [values, weights]
    if not isinstance(values, da.Array):
        return _of_whole_bags(*arrays, sizes=sizes, how=how)
    offsets = offsets_of(sizes)
    firsts = np.unique(np.searchsorted(offsets, [*range(0, offsets[-1], _BLOCK_ROWS), offsets[-1]]))
    chunks = (tuple(np.diff(offsets[firsts]).tolist()),)
    blocks = zip(*(da.asarray(array).rechunk(chunks).blocks for array in arrays), strict=True)
    labels = [
        da.map_blocks(
            partial(_of_whole_bags, sizes=sizes[first:stop], how=how),
            *block,
            chunks=(stop - first,),
            meta=np.empty(0, values.dtype),
        )
        for block, (first, stop) in zip(blocks, pairwise(firsts.tolist()), strict=True)
    ]
    return compute(da.concatenate(labels))


def _of_whole_bags(
    values: np.ndarray, weights: np.ndarray | None = None, *, sizes: np.ndarray, how: str
) -> np.ndarray:
    is_text = values.dtype == object
    rows = pd.DataFrame({"bag": np.repeat(np.arange(len(sizes)), sizes), "value": values})
    rows["weight"] = 1.0 if weights is None else weights
    rows = rows[(values != "" if is_text else ~np.isnan(values)) & (rows["weight"] > 0)]
    if how in ("mean", "sum"):
        sums = rows.assign(value=rows["value"] * rows["weight"]).groupby("bag").sum()
        labels = sums["value"] / (sums["weight"] if how == "mean" else 1)
    elif how == "mode":
        # A tie goes to the value that sorts first, so the order of the rows plays no part.
        masses = rows.groupby(["bag", "value"], as_index=False)["weight"].sum()
        labels = masses.loc[masses.groupby("bag")["weight"].idxmax()].set_index("bag")["value"]
    elif how == "median":
        labels = _weighted_medians(rows)
    else:
        labels = rows.groupby("bag")["value"].agg(how)
    result = np.full(len(sizes), None if is_text else np.nan, values.dtype)
    result[labels.index] = labels
    return result


def _weighted_medians(rows: pd.DataFrame) -> pd.Series:
    rows = rows.sort_values(["bag", "value"])
    weights = rows.groupby("bag")["weight"]
    reached = weights.cumsum() / weights.transform("sum")
    # Where exactly half the weight is reached, the median lies between two values.
    low = rows[reached > 0.5 - 1e-12].groupby("bag")["value"].first()
    high = rows[reached > 0.5 + 1e-12].groupby("bag")["value"].first()
    return (low + high) / 2
