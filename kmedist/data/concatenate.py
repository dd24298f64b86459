"""Putting two collections together."""

from typing import Any

import dask.array as da
import numpy as np

from kmedist.data.bags import Bags
from kmedist.data.distributions import Distributions
from kmedist.data.gaussians import Gaussians
from kmedist.data.pieces import offsets_of
from kmedist.errors import DataError


def concatenate(first: Distributions, second: Distributions) -> Distributions:
    """The bags of one and then the other, without their ids or labels."""

    def joined(parts: list[Any]) -> Any:
        return (da if any(isinstance(part, da.Array) for part in parts) else np).concatenate(parts)

    if isinstance(first, Bags) and isinstance(second, Bags):
        both, weights = (first, second), None
        if first.points.has("weights") or second.points.has("weights"):
            weights = joined(
                [np.repeat(1 / b.sizes, b.sizes) if b.weights is None else b.weights for b in both]
            )
        offsets = offsets_of(np.concatenate([bags.sizes for bags in both]))
        return Bags(
            joined([bags.samples for bags in both]), offsets, weights=weights, columns=first.columns
        )
    if isinstance(first, Gaussians) and isinstance(second, Gaussians):
        ndim = max(first.covariances.ndim, second.covariances.ndim)
        means, covariances = (
            joined([first.means, second.means]),
            joined([_widened(g, ndim) for g in (first, second)]),
        )
        return Gaussians(means, covariances, columns=first.columns)
    raise DataError(f"{first} and {second} are of different kinds. Give both in the same form.")


def _widened(gaussians: Gaussians, ndim: int) -> Any:
    """Spherical covariances as diagonal ones, or either as full ones."""
    covariances, d = gaussians.covariances, gaussians.n_columns
    if covariances.ndim == 1 < ndim:
        covariances = covariances[:, None] * np.ones(d)
    return covariances[:, :, None] * np.eye(d) if covariances.ndim < ndim else covariances
