"""Fitting a kernel and a feature map from a sample, and measuring the map's error."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from kmedist.cluster import progress
from kmedist.cluster.execution import active_client, one_blas_thread
from kmedist.data import Distributions, Gaussians
from kmedist.data.sampling import distinct_points, sample_bags
from kmedist.errors import OptionError, warn
from kmedist.features import FeatureMap, Identity, Nystrom, RandomFeatures
from kmedist.kernels import DotProduct, Kernel, Linear, Scaled, Stationary
from kmedist.kernels.gaussians import draw_points
from kmedist.kernels.memory import FEWER_FEATURES
from kmedist.kernels.self_sums import symmetric_sums

_SAMPLE_POINTS = 16384
_SAMPLE_VALUES = 2**21
_PROBE_BAGS, _PROBE_POINTS = 48, 4096
# "auto" takes the first and cheapest map that gets the differences between bags this close.
GOOD_ENOUGH = 1e-3
_POINTS_TO_REPAY_A_TRIAL = 2_000_000
_POOR_ERROR = 0.25
# Stands in for the exact kernel where that has no formula.
_REFERENCE_FEATURES = 2**16


def sample_points(
    bags: Distributions, seed: int, at_least: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Distinct points and weights, from the mixture in which each bag counts as its bag weight says."""
    n_points = max(at_least, 4096, min(_SAMPLE_POINTS, _SAMPLE_VALUES // bags.n_columns))
    n_bags = n_points // int(min(8, bags.sizes.mean()))
    rng = np.random.default_rng([seed, 0])
    block, bag_weights = sample_bags(bags, n_bags, n_points, rng)
    points, weights = block.points, block.weights * np.repeat(bag_weights, np.diff(block.offsets))
    if block.covariances is not None:
        each = min(64, max(1, n_points // len(block)))
        points, weights = (
            draw_points(block, each, rng).reshape(-1, bags.n_columns),
            np.repeat(weights, each),
        )
    return distinct_points(points, weights)


def precision_for(bags: Distributions, kernel: Kernel, dtype: str) -> str:
    """Kernels on inner products see the data uncentred, where float32 could lose the signal."""
    keeps_input = isinstance(kernel, Linear) and bags.dtype == np.float32
    return "float64" if isinstance(kernel, DotProduct) and not keeps_input else dtype


@dataclass(frozen=True)
class ErrorProbe:
    """A few thinned bags and their exact Gram matrix, against which feature maps are judged."""

    block: Any
    exact: np.ndarray

    @classmethod
    def of(cls, bags: Distributions, kernel: Kernel, seed: int, dtype: str) -> Self:
        block, _ = sample_bags(bags, _PROBE_BAGS, _PROBE_POINTS, np.random.default_rng([seed, 1]))
        with one_blas_thread():
            if (
                block.covariances is not None
                and isinstance(kernel, Stationary)
                and not kernel.has_gaussian_formula
            ):
                many = RandomFeatures(_REFERENCE_FEATURES).fit(
                    kernel, block.points, block.weights, seed + 1, "float64"
                )
                return cls(block, (embedded := many.embed(block)) @ embedded.T)
            return cls(block, symmetric_sums(kernel, block, (1.0,), dtype)[0])

    def errors(self, features: FeatureMap) -> tuple[float, float]:
        """The relative error of the Gram matrix; and of the centred one, which is what a learner sees."""
        with one_blas_thread():
            embedded = features.embed(self.block).astype(np.float64)
            error = embedded @ embedded.T - self.exact
        if len(error) < 3:
            return (relative_norm(error, self.exact),) * 2
        return relative_norm(error, self.exact), relative_norm(
            _centred(error), _centred(self.exact)
        )


def relative_norm(error: np.ndarray, exact: np.ndarray) -> float:
    return float(np.linalg.norm(error) / (np.linalg.norm(exact) or 1.0))


def _centred(gram: np.ndarray) -> np.ndarray:
    return gram - gram.mean(axis=0) - gram.mean(axis=1)[:, None] + gram.mean()


def fit_kernel(kernel: Kernel, points: np.ndarray, weights: np.ndarray) -> Kernel:
    with one_blas_thread():
        kernel = kernel.fit(points, weights)
        warn_of_poor_lengthscale(kernel, lengthscale_problem(kernel, points))
    return kernel


def lengthscale_problem(kernel: Kernel, points: np.ndarray) -> str | None:
    points = points[:: len(points) // 256 + 1]
    if len(points) < 10 or not isinstance(kernel, Scaled):
        return None
    between = kernel(points, points)[~np.eye(len(points), dtype=bool)]
    if np.quantile(between, 1 - 1 / len(points)) < 1e-6:
        return "so small that nearly every example is unlike every other: the Gram matrix is nearly diagonal"
    if between.min() > 1 - 1e-5:
        return "so large that all examples look alike: the Gram matrix is nearly constant"
    return None


def warn_of_poor_lengthscale(kernel: Kernel, problem: str | None) -> None:
    if problem:
        warn(
            "poor-lengthscale",
            f"The lengthscale of {kernel} is {problem}. Check its units, or use 'auto'.",
        )


def warn_of_poor_features(features: Any, error: float) -> None:
    if error > _POOR_ERROR:
        warn(
            "poor-approximation",
            f"{features} is {error:.0%} off the exact kernel on this data. Use more features or a larger "
            "lengthscale; with like=, check that this data resembles the data it was fitted on.",
        )


def fit_feature_map(
    bags: Distributions, kernel: Kernel, features: FeatureMap | None, seed: int, dtype: str
) -> tuple[FeatureMap, float, float]:
    """The fitted map and its two errors. ``features=None`` chooses one."""
    at_least = 4 * features.n_components if isinstance(features, Nystrom) else 0
    points, weights = sample_points(bags, seed, at_least)
    kernel = fit_kernel(kernel, points, weights)
    probe = ErrorProbe.of(bags, kernel, seed, dtype)
    tried: list[tuple[float, float, FeatureMap]] = []
    with progress.stage("Fitting the feature map"), one_blas_thread():
        for candidate in [features] if features else _candidates(bags, kernel):
            fitted = candidate.fit(kernel, points, weights, seed, dtype)
            fitted = fitted if features else fitted.trimmed()
            error, centred_error = probe.errors(fitted)
            tried.append((centred_error, error, fitted))
            if centred_error <= GOOD_ENOUGH:
                break
    centred_error, error, best = min(tried, key=lambda attempt: attempt[0])
    _require_room_on_workers(best)
    return best, error, centred_error


def _require_room_on_workers(features: FeatureMap) -> None:
    """Refuse a map that would kill each worker that it is sent to, where it is held as sent and as unpacked."""
    n_bytes = 2 * sum(array.nbytes for array in features.arrays.values())
    client = active_client()
    if client is None:
        return
    limits = [
        worker["memory_limit"] for worker in client.scheduler_info(n_workers=-1)["workers"].values()
    ]
    if limits and all(limits) and n_bytes > max(limits):
        raise OptionError(
            f"{features.n_components:,} features would take about {n_bytes / 1e9:,.2f} GB of memory on each worker, "
            f"but the workers' memory limit is {max(limits) / 1e9:,.2f} GB. {FEWER_FEATURES}"
        )


def _candidates(bags: Distributions, kernel: Kernel) -> list[FeatureMap]:
    """Roughly in order of cost."""
    if isinstance(kernel, Linear):
        return [Identity()]
    if isinstance(bags, Gaussians) and not kernel.has_gaussian_formula:
        return [RandomFeatures()]
    random = [RandomFeatures()] if isinstance(kernel, Stationary) else []
    between = [Nystrom(512)] if bags.sizes.sum() >= _POINTS_TO_REPAY_A_TRIAL else []
    return [Nystrom(256), *random, *between, Nystrom()]
