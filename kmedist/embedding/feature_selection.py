"""Fitting a kernel and a feature map from a sample, and measuring the map's error."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from kmedist.compute import dask_internals, progress
from kmedist.compute.execution import active_client, one_blas_thread
from kmedist.data import Distributions, Gaussians
from kmedist.data.sampling import distinct_points, sample_bags
from kmedist.embedding.costs import is_affordable
from kmedist.errors import OptionError, warn
from kmedist.kernels import Block, Kernel
from kmedist.kernels.features import FeatureMap, Identity, Nystrom, RandomFeatures
from kmedist.kernels.gaussians import draw_points
from kmedist.kernels.memory import FEWER_FEATURES
from kmedist.kernels.self_sums import symmetric_sums

_SAMPLE_POINTS = 16384
_SAMPLE_VALUES = 2**21
_PROBE_BAGS = 48
_PROBE_POINTS = 4096
# "auto" takes the first and cheapest map that gets the differences between bags this close.
_GOOD_ENOUGH = 1e-3
_POINTS_TO_REPAY_A_TRIAL = 2_000_000
POOR_ERROR = 0.25
# Where every map misses the differences between bags by this much, a few bags afford a wider one.
_ROUGH_ERROR = 0.1
_WIDE_FEATURES = 4096
_MAX_BAGS_FOR_WIDE_FEATURES = 2048
# So many random features stand in for the exact kernel where that has no formula.
_REFERENCE_FEATURES = 2**16


def sample_points(
    bags: Distributions, seed: int, at_least: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Distinct points and their weights, drawn from the bags' mixture under their bag weights."""
    n_points = max(at_least, 4096, min(_SAMPLE_POINTS, _SAMPLE_VALUES // bags.n_columns))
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


class MapError(NamedTuple):
    """The relative error that a feature map makes in a Gram matrix, and in the centred one.

    The centred matrix holds the differences between bags, which are what a learner sees.
    """

    gram: float
    centred: float

    @property
    def is_negligible(self) -> bool:
        return self.centred <= _GOOD_ENOUGH


@dataclass(frozen=True)
class ErrorProbe:
    """A few thinned bags and their exact Gram matrix, against which feature maps are measured."""

    block: Block
    exact: np.ndarray

    @classmethod
    def of(cls, bags: Distributions, kernel: Kernel, seed: int, dtype: str) -> Self:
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
        if isinstance(features, Identity):
            # It is exact. Of bags whose means are all zero, only rounding would be compared.
            return MapError(0.0, 0.0)
        with one_blas_thread():
            embedded = features.embed(self.block).astype(np.float64)
            residuals = embedded @ embedded.T - self.exact
        error = relative_norm(residuals, self.exact)
        if len(residuals) < 3:
            return MapError(error, error)
        return MapError(error, relative_norm(_centred(residuals), _centred(self.exact)))


def relative_norm(error: np.ndarray, exact: np.ndarray) -> float:
    """The Frobenius norm of an error, as a share of the exact matrix's unless that is zero."""
    return float(np.linalg.norm(error) / (np.linalg.norm(exact) or 1.0))


def _centred(gram: np.ndarray) -> np.ndarray:
    return gram - gram.mean(axis=0) - gram.mean(axis=1)[:, None] + gram.mean()


def fit_kernel(kernel: Kernel, points: np.ndarray, weights: np.ndarray) -> Kernel:
    """Fit a kernel to weighted points, and warn if its lengthscale does not suit them."""
    with one_blas_thread():
        kernel = kernel.fit(points, weights)
        warn_of_poor_lengthscale(kernel, lengthscale_problem(kernel, points))
    return kernel


def lengthscale_problem(kernel: Kernel, points: np.ndarray) -> str | None:
    """Words for a warning if the lengthscale is far too small or large for these points."""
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
    if problem:
        warn(
            "poor-lengthscale",
            f"The lengthscale of {kernel} is {problem}. Check its units, or use 'auto'.",
        )


def warn_of_poor_features(features: FeatureMap | str | None, error: float) -> None:
    if error > POOR_ERROR:
        warn(
            "poor-approximation",
            f"{features} is {error:.0%} off the exact kernel on this data. Use more features or a "
            "larger lengthscale; with like=, check that this data resembles the data it was "
            "fitted on.",
        )


def fit_feature_map(
    bags: Distributions, kernel: Kernel, features: FeatureMap | None, seed: int, dtype: str
) -> tuple[FeatureMap, MapError]:
    """Fit the kernel and then a feature map, and measure it. ``features=None`` chooses the map."""
    at_least = 0 if features is None else features.min_sample_size
    points, weights = sample_points(bags, seed, at_least)
    if features is not None and not features.is_mean_embedding:
        with progress.stage("Fitting the feature map"), one_blas_thread():
            return features.fit(kernel, points, weights, seed, dtype), MapError(0.0, 0.0)
    kernel = fit_kernel(kernel, points, weights)
    probe = ErrorProbe.of(bags, kernel, seed, dtype)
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


def _candidates(bags: Distributions, kernel: Kernel) -> list[FeatureMap]:
    """The maps that "auto" tries, roughly in order of cost."""
    if isinstance(bags, Gaussians) and not kernel.has_gaussian_formula:
        return [RandomFeatures()]
    ladder = [Identity(), Nystrom(256), RandomFeatures()]
    if bags.sizes.sum() >= _POINTS_TO_REPAY_A_TRIAL:
        ladder.append(Nystrom(512))
    ladder.append(Nystrom())
    return [features for features in ladder if features.name in kernel.default_feature_maps]
