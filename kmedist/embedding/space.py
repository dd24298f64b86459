"""Fitting the space in which bags are compared: its kernel, its feature map and its precision."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from kmedist.data import Collection, Distributions
from kmedist.data.conform import conform, with_columns
from kmedist.data.space import Space
from kmedist.embedding.costs import is_affordable
from kmedist.embedding.feature_selection import (
    ErrorProbe,
    MapError,
    fit_feature_map,
    fit_kernel,
    sample_points,
)
from kmedist.errors import DataError
from kmedist.kernels import Kernel, as_kernel
from kmedist.kernels.features import FeatureMap, as_feature_map
from kmedist.kernels.features.feature_map import is_exact
from kmedist.typing import FeaturesLike, KernelLike


@dataclass(frozen=True, eq=False)
class FittedSpace:
    """A space, and the data and seed from which its feature map's error can be measured."""

    space: Space
    _data: Collection
    _seed: int
    _known_error: MapError | None = None

    @cached_property
    def error(self) -> MapError:
        """How far the map is from the exact kernel. A map that came fitted is measured now."""
        features = self.space.features
        if self._known_error is not None:
            return self._known_error
        if features is None or not features.is_mean_embedding:
            return MapError(0.0, 0.0)
        assert isinstance(self._data, Distributions)
        probe = ErrorProbe.of(self._data, self.space.kernel, self._seed, features.dtype)
        return probe.error(features)


def fit_space(
    data: Collection,
    kernel: KernelLike,
    features: "FeaturesLike | None",
    *,
    seed: int,
    dtype: str = "float32",
    like: object = None,
    exact: Literal["never", "if_asked", "if_cheap"] = "if_asked",
) -> FittedSpace:
    """Turn a job's arguments into a space, fitting on a sample of ``data`` whatever is left open.

    Parameters
    ----------
    kernel, features
        As the user gave them. ``features=None`` or "exact" asks for the exact kernel.
    dtype
        The least precision of the feature map.
    like
        A result or a fitted model, whose space is taken. If that is exact and ``features`` names a
        map, the map is fitted under its kernel.
    exact
        When the space has no feature map: "never", so that ``features=None`` is refused; only
        "if_asked"; or also "if_cheap", where ``features`` is "auto".
    """
    if is_exact(features):
        features = None
    if like is not None:
        fixed = Space.from_result(like)
        fixed.check_options(kernel, features or "auto")
        stays_exact = exact != "never" and features in (None, "auto")
        if fixed.features is not None or stays_exact:
            return FittedSpace(fixed, data, seed)
        kernel = fixed.kernel
        data = conform(data, fixed)
    if not isinstance(data, Distributions):
        raise DataError("These embeddings are not in the space of like=. Give the bags themselves.")

    has_no_map = features is None and exact != "never"
    feature_map = None if has_no_map else as_feature_map(features)
    kernel, dtype = kernel_and_precision(data, kernel, feature_map, dtype)
    if exact == "if_cheap" and not has_no_map and feature_map is None:
        has_no_map = kernel.embeds_as_mean or is_affordable(kernel, data)

    error = None
    if has_no_map:
        kernel = fit_kernel(kernel, *sample_points(data, seed))
    elif feature_map is not None and feature_map.is_fitted:
        # This refuses data with another number of columns.
        with_columns(data, None, feature_map.n_columns)
        feature_map = feature_map.with_fitted_state(kernel, dtype, **feature_map.arrays)
    else:
        feature_map, error = fit_feature_map(data, kernel, feature_map, seed, dtype)
        kernel = feature_map.kernel
    return FittedSpace(Space.for_data(data, kernel, feature_map), data, seed, error)


def kernel_and_precision(
    data: Distributions, kernel: KernelLike, features: FeatureMap | None, dtype: str
) -> tuple[Kernel, str]:
    """The kernel and the precision that ``fit_space`` starts from. No point is read."""
    kernel = as_kernel(kernel, None if features is None else features.kernel)
    if features is not None and features.dtype == "float64":
        return kernel, "float64"
    # Kernels on inner products see the data uncentred, where float32 could lose the signal.
    keeps_input = kernel.embeds_as_mean and data.dtype == np.float32
    if kernel.needs_float64 and not keeps_input:
        return kernel, "float64"
    return kernel, dtype
