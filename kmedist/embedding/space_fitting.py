"""Fitting the space in which bags are compared: its kernel, its feature map and its precision.

Everything here is fitted on a seeded sample of points. ``fit_space`` is the entrance. With
``features="auto"`` it tries feature maps from the cheapest up, measures each against the exact
kernel on a few bags, and stops at the first that is accurate.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Self

import numpy as np

from kmedist.compute import dask_internals, progress
from kmedist.compute.execution import active_client, one_blas_thread
from kmedist.data import Collection, Distributions, Gaussians
from kmedist.data.sampling import distinct_points, sample_bags
from kmedist.data.space import Space, conform, with_columns
from kmedist.embedding.costs import is_affordable
from kmedist.embedding.view_fitting import fit_table_views, has_tables_or_events
from kmedist.errors import DataError, OptionError, warn
from kmedist.kernels import RBF, Block, Kernel, as_kernel
from kmedist.kernels.features import (
    FeatureMap,
    Identity,
    Nystrom,
    RandomFeatures,
    Views,
    as_feature_map,
)
from kmedist.kernels.features.feature_map import is_exact
from kmedist.kernels.gaussians import draw_points
from kmedist.kernels.memory import FEWER_FEATURES
from kmedist.kernels.self_sums import symmetric_sums
from kmedist.typing import FeaturesLike, KernelLike

_SAMPLE_POINTS = 16384
_SAMPLE_VALUES = 2**21
# The sample is dense, so that of very wide points is smaller.
_MAX_SAMPLE_VALUES = 2**25
_PROBE_BAGS = 48
_PROBE_POINTS = 4096
# "auto" takes the cheapest map whose relative error in the centred Gram matrix is below this.
_NEGLIGIBLE_ERROR = 1e-3
# Trying one more map costs less than it saves only when there are this many points to embed.
_POINTS_TO_REPAY_A_TRIAL = 2_000_000
# A larger relative error than this gets the warning "poor-approximation".
POOR_ERROR = 0.25
# If every map's error exceeds this and the bags are few, a wider map is tried too.
_ROUGH_ERROR = 0.1
_WIDE_FEATURES = 4096
_MAX_BAGS_FOR_WIDE_FEATURES = 2048
# So many random features stand in for the exact kernel where that has no formula.
_REFERENCE_FEATURES = 2**16


class MapError(NamedTuple):
    """The relative error that a feature map makes in a Gram matrix, and in the centred one.

    The centred matrix holds the differences between bags, which are what a learner sees.
    """

    gram: float
    centred: float

    @property
    def is_negligible(self) -> bool:
        return self.centred <= _NEGLIGIBLE_ERROR


@dataclass(frozen=True, eq=False)
class FittedSpace:
    """A space, and the data and seed from which its feature map's error can be measured."""

    space: Space
    _data: Collection
    _seed: int
    _known_error: MapError | None = None

    @cached_property
    def error(self) -> MapError:
        """Measure the map against the exact kernel, unless that was done while fitting it."""
        features = self.space.features
        if self._known_error is not None:
            return self._known_error
        if features is None or not features.is_mean_embedding:
            return MapError(0.0, 0.0)
        assert isinstance(self._data, Distributions)
        probe = ErrorProbe.from_bags(self._data, self.space.kernel, self._seed, features.dtype)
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
    """Settle the kernel and the dtype that ``fit_space`` starts from, without reading a point."""
    kernel = as_kernel(kernel, None if features is None else features.kernel)
    if features is not None and features.dtype == "float64":
        return kernel, "float64"
    # Kernels on inner products see the data uncentred, where float32 could lose the signal.
    keeps_input = kernel.embeds_as_mean and data.dtype == np.float32
    if kernel.needs_float64 and not keeps_input:
        return kernel, "float64"
    return kernel, dtype


def asks_for_views(features: "FeaturesLike | None") -> bool:
    """Tell whether a ``features`` argument, or a fitted map, stands for views.

    A view is a nonlinear function of a bag's sums. So views are not a mean of the points' features,
    and they approximate no single kernel between points.
    """
    feature_map = None if is_exact(features) else as_feature_map(features)
    return feature_map is not None and not feature_map.is_mean_embedding


def refuse_views(features: "FeaturesLike | None", purpose: str, remedy: str) -> None:
    """Raise an ``OptionError`` if ``features`` stands for views.

    ``purpose`` names what needs the features of one kernel, and ``remedy`` says what to do instead.
    """
    if asks_for_views(features):
        raise OptionError(
            f"{purpose} needs the features of one kernel, and views are nonlinear summaries of "
            f"whole bags under several. {remedy}"
        )


def sample_points(
    bags: Distributions, seed: int, at_least: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Draw distinct (n, d) points and their (n,) weights from the mixture of all the bags.

    Bags count by their bag weights, and Gaussians are replaced by draws from them. The sample aims
    for some thousands of points, or ``at_least`` if that is more.
    """
    fewest = int(np.clip(_MAX_SAMPLE_VALUES // bags.n_columns, 1024, 4096))
    n_points = max(at_least, fewest, min(_SAMPLE_POINTS, _SAMPLE_VALUES // bags.n_columns))
    n_bags = n_points // int(min(8, bags.sizes.mean()))
    rng = np.random.default_rng([seed, 0])
    block, bag_weights = sample_bags(bags, n_bags, n_points, rng)
    points = block.points
    weights = block.weights * np.repeat(bag_weights, np.diff(block.offsets))
    if block.covariances is not None:
        n_draws = min(64, max(1, n_points // len(block)))
        points = draw_points(block, n_draws, rng).reshape(-1, bags.n_columns)
        weights = np.repeat(weights, n_draws)
    return distinct_points(points, weights)


def fit_kernel(kernel: Kernel, points: np.ndarray, weights: np.ndarray) -> Kernel:
    """Fit a kernel to weighted points, and warn if its lengthscale does not suit them."""
    with one_blas_thread():
        kernel = kernel.fit(points, weights)
        warn_of_poor_lengthscale(kernel, lengthscale_problem(kernel, points))
    return kernel


def lengthscale_problem(kernel: Kernel, points: np.ndarray) -> str | None:
    """Describe a lengthscale that is far too small or large for (n, d) points, or return None."""
    points = points[:: len(points) // 256 + 1]
    if len(points) < 10 or not kernel.has_lengthscale:
        return None
    between = kernel(points, points)[~np.eye(len(points), dtype=bool)]
    if np.quantile(between, 1 - 1 / len(points)) < 1e-6:
        return (
            "so small that nearly every example is unlike every other: "
            "the Gram matrix is nearly diagonal"
        )
    if between.min() > 1 - 1e-5:
        return "so large that all examples look alike: the Gram matrix is nearly constant"
    return None


def warn_of_poor_lengthscale(kernel: Kernel, problem: str | None) -> None:
    """Warn of the ``problem`` that ``lengthscale_problem`` found, if it found one."""
    if problem:
        warn(
            "poor-lengthscale",
            f"The lengthscale of {kernel} is {problem}. Check its units, or use 'auto'.",
        )


def fit_feature_map(
    bags: Distributions, kernel: Kernel, features: FeatureMap | None, seed: int, dtype: str
) -> tuple[FeatureMap, MapError]:
    """Fit the kernel and then a feature map, and measure it. ``features=None`` chooses the map."""
    at_least = 0 if features is None else features.min_sample_size
    points, weights = sample_points(bags, seed, at_least)
    if features is not None and not features.is_mean_embedding:
        # Views choose their own kernels, so there is no exact kernel to measure them against.
        with progress.stage("Fitting the feature map"), one_blas_thread():
            if features == Views() and kernel == RBF() and has_tables_or_events(bags):
                return fit_table_views(bags, points, weights, seed, dtype), MapError(0.0, 0.0)
            return features.fit(kernel, points, weights, seed, dtype), MapError(0.0, 0.0)
    kernel = fit_kernel(kernel, points, weights)
    probe = ErrorProbe.from_bags(bags, kernel, seed, dtype)
    candidates = _candidates(bags, kernel) if features is None else [features]
    trials: list[tuple[FeatureMap, MapError]] = []
    with progress.stage("Fitting the feature map"), one_blas_thread():
        for candidate in candidates:
            fitted = candidate.fit(kernel, points, weights, seed, dtype)
            if features is None:
                fitted = fitted.trimmed()
            error = probe.error(fitted)
            trials.append((fitted, error))
            if error.is_negligible:
                break
        is_rough = min(error.centred for _, error in trials) > _ROUGH_ERROR
        if features is None and is_rough and _affords_wide_features(bags, kernel):
            fitted = RandomFeatures(_WIDE_FEATURES).fit(kernel, points, weights, seed, dtype)
            trials.append((fitted, probe.error(fitted)))
    best, error = min(trials, key=lambda trial: trial[1].centred)
    _require_room_on_workers(best)
    return best, error


def _candidates(bags: Distributions, kernel: Kernel) -> list[FeatureMap]:
    """List the maps that "auto" tries, roughly in order of cost."""
    if isinstance(bags, Gaussians) and not kernel.has_gaussian_formula:
        return [RandomFeatures()]
    ladder = [Identity(), Nystrom(256), RandomFeatures()]
    if bags.sizes.sum() >= _POINTS_TO_REPAY_A_TRIAL:
        ladder.append(Nystrom(512))
    ladder.append(Nystrom())
    return [features for features in ladder if features.name in kernel.default_feature_maps]


def _affords_wide_features(bags: Distributions, kernel: Kernel) -> bool:
    """Tell whether the bags are few and small enough for several times the usual features."""
    is_small = len(bags) <= _MAX_BAGS_FOR_WIDE_FEATURES and is_affordable(kernel, bags)
    return kernel.has_spectrum and is_small


def _require_room_on_workers(features: FeatureMap) -> None:
    """Refuse a map that would kill each worker, which holds it both as sent and as unpacked."""
    client = active_client()
    if client is None:
        return
    n_bytes = 2 * sum(array.nbytes for array in features.arrays.values())
    limits = [worker.memory_limit for worker in dask_internals.workers_of(client)]
    if limits and all(limits) and n_bytes > max(limits):
        raise OptionError(
            f"{features.n_components:,} features would take about {n_bytes / 1e9:,.2f} GB of "
            f"memory on each worker, but the workers' memory limit is {max(limits) / 1e9:,.2f} GB. "
            f"{FEWER_FEATURES}"
        )


def warn_of_poor_features(features: FeatureMap | str | None, error: float) -> None:
    """Warn if a feature map's relative ``error`` is large."""
    if error > POOR_ERROR:
        warn(
            "poor-approximation",
            f"{features} is {error:.0%} off the exact kernel on this data. Use more features or a "
            "larger lengthscale; with like=, check that this data resembles the data it was "
            "fitted on.",
        )


@dataclass(frozen=True)
class ErrorProbe:
    """A few thinned bags and their exact Gram matrix, against which feature maps are measured."""

    block: Block
    exact: np.ndarray

    @classmethod
    def from_bags(cls, bags: Distributions, kernel: Kernel, seed: int, dtype: str) -> Self:
        """Sample some bags, and compute their Gram matrix under a fitted kernel."""
        block, _ = sample_bags(bags, _PROBE_BAGS, _PROBE_POINTS, np.random.default_rng([seed, 1]))
        lacks_formula = block.covariances is not None and not kernel.has_gaussian_formula
        with one_blas_thread():
            if lacks_formula and kernel.has_spectrum:
                reference = RandomFeatures(_REFERENCE_FEATURES).fit(
                    kernel, block.points, block.weights, seed + 1, "float64"
                )
                embedded = reference.embed(block)
                return cls(block, embedded @ embedded.T)
            return cls(block, symmetric_sums(kernel, block, (1.0,), dtype)[0])

    def error(self, features: FeatureMap) -> MapError:
        """Measure the error that a fitted feature map makes in this Gram matrix."""
        if isinstance(features, Identity):
            # This map is exact, and on bags of mean zero a measurement would be only rounding.
            return MapError(0.0, 0.0)
        with one_blas_thread():
            embedded = features.embed(self.block).astype(np.float64)
            residuals = embedded @ embedded.T - self.exact
        error = relative_norm(residuals, self.exact)
        if len(residuals) < 3:
            return MapError(error, error)
        return MapError(error, relative_norm(double_centred(residuals), double_centred(self.exact)))


def relative_norm(error: np.ndarray, exact: np.ndarray) -> float:
    """Divide the Frobenius norm of ``error`` by that of ``exact``, or by 1 if that is zero."""
    return float(np.linalg.norm(error) / (np.linalg.norm(exact) or 1.0))


def double_centred(products: np.ndarray) -> np.ndarray:
    """Centre a matrix of inner products by rows and by columns, in float64.

    The result holds the inner products after each set of vectors has had its mean subtracted.
    """
    products = products.astype(np.float64)
    products -= products.mean(axis=0)
    products -= products.mean(axis=1, keepdims=True)
    return products
