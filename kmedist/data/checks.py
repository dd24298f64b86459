"""Taking in a user's arrays and frames as numbers, and refusing values that cannot be used.

Arrays in memory are checked at once, and lazy ones block by block as a job reads them. Each error
names the bag or the row at fault.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import dask.array as da
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from kmedist.errors import DataError, DataTypeError, listing
from kmedist.loops.linear import are_finite
from kmedist.store.columns import Column
from kmedist.typing import Array


@runtime_checkable
class _Frame(Protocol):
    """A frame of pandas, Polars or Dask."""

    columns: Any


@runtime_checkable
class _DaskFrame(Protocol):
    """A Dask frame or series, known without the slow import of ``dask.dataframe``."""

    def to_dask_array(self, lengths: bool) -> da.Array: ...


# Converting


def as_numbers(values: Any, name: str) -> Any:
    """Convert values to a NumPy or Dask array of float32 or float64, copying only if need be.

    ``name`` is what an error calls them.
    """
    if sparse.issparse(values):
        raise DataError(
            f"{name} is a sparse matrix. If it holds bags' points, give Bags(matrix, offsets) or a "
            "list with a matrix for each bag. Otherwise make it dense with .toarray()."
        )
    # A protocol is slow to test, and there may be an array for each of very many bags.
    if not isinstance(values, np.ndarray | list) and isinstance(values, _DaskFrame):
        values = values.to_dask_array(lengths=True)
    if isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(np.float64), np.nan)
    problem = f"{name} must be an array of real numbers, with a row for each point"
    try:
        if not isinstance(values, da.Array):
            values = np.asarray(values)
        elif np.isnan(values.shape).any():
            values = values.compute_chunk_sizes()
        return _as_floats(values)
    except TypeError as error:
        raise DataTypeError(f"{problem}: {error}") from error
    except ValueError as error:
        raise DataError(f"{problem}: {error}") from error


def _as_floats(values: Array) -> Array:
    """Cast to floats, but refuse complex numbers and times, which NumPy would cast too."""
    if values.dtype.kind == "c":
        raise ValueError(f"its type is {values.dtype}. Complex data not supported")
    if values.dtype.kind in "Mm":
        raise ValueError(f"its type is {values.dtype}")
    return values if values.dtype in (np.float32, np.float64) else values.astype(np.float64)


def as_matrix(
    values: Any, name: str, columns: Sequence[str] | None = None
) -> tuple[Any, tuple[str, ...] | None]:
    """Convert values to an (n, d) array, and give its columns' names, or None.

    The names are ``columns``, or else a frame's own. If a frame has all of ``columns``, they pick
    its columns. Otherwise they rename them.
    """
    in_frame = frame_columns(values)
    if columns is None:
        columns = in_frame
    elif in_frame and set(columns) <= set(in_frame):
        values = values[list(columns)]
    values = as_numbers(values, name)
    if values.shape[1:] == (0,):
        raise DataError(
            f"{name} has 0 feature(s) (shape={values.shape}) while a minimum of 1 is required."
        )
    if values.ndim != 2:
        raise DataError(
            f"{name} must have shape (rows, columns), not {values.shape}. "
            "Reshape your data: for one column, use .reshape(-1, 1)."
        )
    return values, check_columns(columns, values.shape[1])


def frame_columns(values: object) -> tuple[str, ...] | None:
    """Give the names of a frame's columns. Return None for an array, or unless all are text."""
    names = tuple(values.columns) if isinstance(values, _Frame) else ()
    if names and all(isinstance(name, str) for name in names):
        return names
    return None


# Checking


def check_columns(columns: Sequence[str] | None, count: int) -> tuple[str, ...] | None:
    """Return the names of ``count`` columns as distinct strings, or None if there are none."""
    if columns is None:
        return None
    names = tuple(map(str, [columns] if isinstance(columns, str) else columns))
    if len(names) != count:
        raise DataError(
            f"The data has {count} columns, but {len(names)} names were given: {listing(names)}."
        )
    is_repeated = pd.Index(names).duplicated()
    if is_repeated.any():
        raise DataError(
            f"Two columns are named {names[int(is_repeated.argmax())]!r}. Give each its own name."
        )
    return names


def check_offsets(offsets: ArrayLike, n_points: int) -> np.ndarray:
    """Return the bags' boundaries as int64. They must rise from 0 to the number of points."""
    offsets = np.asarray(offsets)
    if offsets.ndim != 1 or offsets.dtype.kind not in "iu" or len(offsets) < 2:
        raise DataError(
            "offsets must be whole numbers, one more than there are bags, and there must be a bag."
        )
    offsets = offsets.astype(np.int64)
    if offsets[0] != 0 or offsets[-1] != n_points or (np.diff(offsets) < 0).any():
        raise DataError(
            f"offsets must rise from 0 to the number of points, {n_points:,}; "
            f"these go from {offsets[0]:,} to {offsets[-1]:,}, or fall on the way."
        )
    return offsets


def check_points(
    points: np.ndarray,
    sizes: np.ndarray,
    ids: Column,
    columns: Sequence[str] | None,
    unit: str = "Bag",
) -> None:
    """Refuse NaN and inf in the points of consecutive bags, which have these sizes and ids."""
    if are_finite(points):
        return
    row, column = np.unravel_index(np.isfinite(points).argmin(), points.shape)
    bag = ids[np.searchsorted(np.cumsum(sizes), row, side="right")]
    problem = "a missing value (NaN)" if np.isnan(points[row, column]) else "an infinite value"
    name = columns[column] if columns else int(column)
    raise DataError(
        f"{unit} {str(bag)!r} has {problem} in column {name!r}. "
        "Remove the point or replace the value."
    )


def check_point_weights(weights: np.ndarray, offsets: np.ndarray, ids: Column) -> None:
    """Refuse weights that are negative or not finite, in consecutive bags with these offsets."""
    is_bad = ~np.isfinite(weights) | (weights < 0)
    if not is_bad.any():
        return
    row = is_bad.argmax()
    bag = ids[np.searchsorted(offsets, row, side="right") - 1]
    problem = "negative weight" if weights[row] < 0 else "weight"
    raise DataError(
        f"Bag {str(bag)!r} has a point with the {problem} {weights[row]}. "
        "Weights must be finite and not negative."
    )


def check_weight_summary(summary: np.ndarray, ids: Column, may_be_constant: bool) -> np.ndarray:
    """Refuse point weights that cannot be meant, and return each bag's total.

    ``summary`` is (bags, 3): each bag's sum, least and greatest weight. Unless ``may_be_constant``,
    weights that vary only between bags are refused, since normalising would undo them.
    """
    totals, least, greatest = summary.T
    is_bad = (totals == 0) | np.isinf(totals)
    if is_bad.any():
        raise DataError(
            f"The weights of bag {str(ids[is_bad][0])!r} add up to {totals[is_bad][0]:g}, so it is "
            "in effect empty or cannot be normalised. Leave it out, or mend its weights."
        )
    if not may_be_constant and _look_like_bag_weights(totals, least, greatest):
        raise DataError(
            f"The point weights are constant within every bag (bag {str(ids[0])!r} has only "
            f"{least[0]:g}), so they would have no effect. To weigh whole bags, give them as bag "
            "weights (bag_weights, or --bag-weight)."
        )
    return np.ascontiguousarray(totals)


def _look_like_bag_weights(totals: np.ndarray, least: np.ndarray, greatest: np.ndarray) -> bool:
    """Tell whether weights are constant within each bag, and seem meant to weigh the bags."""
    if not (least == greatest).all():
        return False
    # Equal weights throughout, or weights of 1/size, are harmless ways to say "no weights".
    return bool(np.ptp(least) > 0 and np.ptp(totals) > 1e-6 * totals.max())


def check_covariances(covariances: np.ndarray, ids: Column) -> None:
    """Refuse covariances of any form that are not finite, symmetric and positive semi-definite."""

    def refuse(bad: np.ndarray, problem: str) -> None:
        if bad.any():
            raise DataError(
                f"The covariance of Gaussian {str(ids[np.argwhere(bad)[0, 0]])!r} {problem}. "
                "Each must be finite, symmetric and positive semi-definite."
            )

    refuse(~np.isfinite(covariances), "has NaN or an infinite value")
    variances = covariances if covariances.ndim < 3 else np.einsum("nii->ni", covariances)
    refuse(variances < 0, "has a negative variance")
    if covariances.ndim == 3:
        # As correlations, a fault in a column with small units is not lost as rounding.
        spreads = np.sqrt(variances, dtype=np.float64)
        units = np.where(spreads > 0, spreads, 1e-8 * spreads.max(axis=1, keepdims=True) + 1e-150)
        correlations = covariances / units[:, :, None] / units[:, None, :]
        slack = 1e-6 * covariances.shape[1]
        refuse(np.abs(correlations - correlations.transpose(0, 2, 1)) > slack, "is not symmetric")
        refuse(np.linalg.eigvalsh(correlations)[:, 0] < -slack, "has a negative eigenvalue")


def check_finite(values: np.ndarray, name: str, first_row: int) -> None:
    """Refuse a block with NaN or inf, naming the row by its place in the whole table."""
    if not np.isfinite(values).all():
        row = first_row + np.argwhere(~np.isfinite(values))[0, 0]
        raise DataError(
            f"Row {row:,} of {name}, counting from 0, has NaN or inf. "
            "Fill it in, or leave the row out."
        )


def check_not_negative(weights: np.ndarray, first_row: int) -> None:
    """Refuse a block with a negative weight, naming the row by its place in the whole table."""
    if (weights < 0).any():
        row = first_row + weights.argmin()
        raise DataError(f"Row {row:,} has a negative weight. Weights must be zero or more.")
