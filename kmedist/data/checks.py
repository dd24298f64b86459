"""What makes points, weights and covariances unusable. Each error names the bag."""

from typing import Any

import numpy as np
import pandas as pd

from kmedist.errors import DataError, listing
from kmedist.loops.linear import are_finite


def check_columns(columns: Any, count: int) -> tuple[str, ...] | None:
    if columns is None:
        return None
    names = tuple(map(str, [columns] if isinstance(columns, str) else columns))
    if len(names) != count:
        raise DataError(
            f"The data has {count} columns, but {len(names)} names were given: {listing(names)}."
        )
    if (repeated := pd.Index(names).duplicated()).any():
        raise DataError(
            f"Two columns are named {names[int(repeated.argmax())]!r}. Give each its own name."
        )
    return names


def check_offsets(offsets: Any, n_points: int) -> np.ndarray:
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
    points: np.ndarray, sizes: np.ndarray, ids: np.ndarray, columns: Any, unit: str = "Bag"
) -> None:
    if are_finite(points):
        return
    row, column = np.unravel_index(np.isfinite(points).argmin(), points.shape)
    bag = ids[np.searchsorted(np.cumsum(sizes), row, side="right")]
    problem = "a missing value (NaN)" if np.isnan(points[row, column]) else "an infinite value"
    raise DataError(
        f"{unit} {str(bag)!r} has {problem} in column {columns[column] if columns else int(column)!r}. "
        "Remove the point or replace the value."
    )


def check_point_weights(weights: np.ndarray, offsets: np.ndarray, ids: np.ndarray) -> None:
    if (bad := ~np.isfinite(weights) | (weights < 0)).any():
        bag = ids[np.searchsorted(offsets, bad.argmax(), side="right") - 1]
        problem = "negative weight" if weights[bad][0] < 0 else "weight"
        raise DataError(
            f"Bag {str(bag)!r} has a point with the {problem} {weights[bad][0]}. "
            "Weights must be finite and not negative."
        )


def check_weight_summary(summary: np.ndarray, ids: np.ndarray, are_counts: bool) -> np.ndarray:
    """The bags' totals, from each one's sum, least and greatest weight."""
    totals, least, greatest = summary.T
    if (bad := (totals == 0) | np.isinf(totals)).any():
        raise DataError(
            f"The weights of bag {str(ids[bad][0])!r} add up to {totals[bad][0]:g}, so it is in effect empty or "
            "cannot be normalised. Leave it out, or mend its weights."
        )
    # Equal weights throughout, or weights of 1/size, are harmless ways to say "no weights".
    if (
        not are_counts
        and (least == greatest).all()
        and np.ptp(least) > 0
        and np.ptp(totals) > 1e-6 * totals.max()
    ):
        raise DataError(
            f"The point weights are constant within every bag (bag {str(ids[0])!r} has only {least[0]:g}), so they "
            "would have no effect. To weigh whole bags, give them as bag weights (bag_weights, or --bag-weight)."
        )
    return np.ascontiguousarray(totals)


def check_covariances(covariances: np.ndarray, ids: np.ndarray) -> None:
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
        # Judged as correlations, so that a fault in a column with small units is not lost as rounding.
        spreads = np.sqrt(variances, dtype=np.float64)
        units = np.where(spreads > 0, spreads, 1e-8 * spreads.max(axis=1, keepdims=True) + 1e-150)
        correlations = covariances / units[:, :, None] / units[:, None, :]
        slack = 1e-6 * covariances.shape[1]
        refuse(np.abs(correlations - correlations.transpose(0, 2, 1)) > slack, "is not symmetric")
        refuse(np.linalg.eigvalsh(correlations)[:, 0] < -slack, "has a negative eigenvalue")
