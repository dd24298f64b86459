"""What makes points, weights and covariances unusable. Each error names the bag."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from kmedist.errors import DataError, listing
from kmedist.loops.linear import are_finite
from kmedist.store.columns import Column


def check_columns(columns: Sequence[str] | None, count: int) -> tuple[str, ...] | None:
    """The names of ``count`` columns as distinct strings, or None if there are none."""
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
    """The boundaries of the bags as int64, rising from 0 to the number of points."""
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
    """The bags' totals, from each one's sum, least and greatest weight."""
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
    """Whether weights are constant within each bag, and seem meant to tell the bags apart."""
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
