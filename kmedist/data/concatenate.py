"""Putting two collections together."""

from __future__ import annotations

import dask.array as da
import numpy as np

from kmedist.data.bags import Bags
from kmedist.data.distributions import Distributions
from kmedist.data.gaussians import Gaussians
from kmedist.data.pieces import offsets_of
from kmedist.errors import DataError
from kmedist.typing import Array


def concatenate(first: Distributions, second: Distributions) -> Distributions:
    """The bags of one and then the other, without their ids or labels."""
    if isinstance(first, Bags) and isinstance(second, Bags):
        return _concatenate_bags(first, second)
    if isinstance(first, Gaussians) and isinstance(second, Gaussians):
        return _concatenate_gaussians(first, second)
    raise DataError(f"{first} and {second} are of different kinds. Give both in the same form.")


def _concatenate_bags(first: Bags, second: Bags) -> Bags:
    weights = None
    if first.points.has("weights") or second.points.has("weights"):
        weights = _stacked(first.shares(), second.shares())
    samples = _stacked(first.samples, second.samples)
    offsets = offsets_of(np.concatenate([first.sizes, second.sizes]))
    return Bags(samples, offsets, weights=weights, columns=first.columns)


def _concatenate_gaussians(first: Gaussians, second: Gaussians) -> Gaussians:
    ndim = max(first.covariances.ndim, second.covariances.ndim)
    means = _stacked(first.means, second.means)
    covariances = _stacked(_covariances_as(first, ndim), _covariances_as(second, ndim))
    return Gaussians(means, covariances, columns=first.columns)


def _stacked(first: Array, second: Array) -> Array:
    if isinstance(first, da.Array) or isinstance(second, da.Array):
        return da.concatenate([first, second])
    return np.concatenate([first, second])


def _covariances_as(gaussians: Gaussians, ndim: int) -> Array:
    """The covariances with ``ndim`` axes: spherical ones as diagonal, or either as full."""
    covariances = gaussians.covariances
    if covariances.ndim == 1 and ndim > 1:
        covariances = covariances[:, None] * np.ones(gaussians.n_columns)
    if covariances.ndim < ndim:
        covariances = covariances[:, :, None] * np.eye(gaussians.n_columns)
    return covariances
