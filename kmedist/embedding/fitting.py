"""Fitting a kernel and a feature map from a sample, and measuring the map's error."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from kmedist.cluster import progress
from kmedist.cluster.running import one_blas_thread
from kmedist.data import Bags
from kmedist.data.sampling import distinct_points, sample_bags
from kmedist.errors import warn
from kmedist.kernels import FeatureMap, Identity, Kernel, Linear, Nystrom, RandomFeatures, Stationary

_SAMPLE_POINTS = 16384
_SAMPLE_VALUES = 2**21
_PROBE_BAGS, _PROBE_POINTS = 48, 4096
# "auto" takes the first and cheapest map that gets the differences between bags this close.
_GOOD_ENOUGH = 1e-3


def sample_points(bags: Bags, seed: int, at_least: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Distinct points and weights, from the mixture in which each bag counts as its bag weight says."""
    n_points = max(at_least, 4096, min(_SAMPLE_POINTS, _SAMPLE_VALUES // bags.n_columns))
    n_bags = n_points // int(min(8, bags.sizes.mean()))
    block, bag_weights = sample_bags(bags, n_bags, n_points, np.random.default_rng([seed, 0]))
    return distinct_points(block.points, block.weights * np.repeat(bag_weights, np.diff(block.offsets)))


@dataclass(frozen=True)
class Probe:
    """A few thinned bags and their exact Gram matrix, against which feature maps are judged."""

    block: Any
    exact: np.ndarray

    @classmethod
    def of(cls, bags: Bags, kernel: Kernel, seed: int, dtype: str) -> Self:
        block, _ = sample_bags(bags, _PROBE_BAGS, _PROBE_POINTS, np.random.default_rng([seed, 1]))
        with one_blas_thread():
            return cls(block, kernel.pair_sums(block, block, dtype))

    def errors(self, features: FeatureMap) -> tuple[float, float]:
        """The relative error of the Gram matrix; and of the centred one, which is what a learner sees."""
        with one_blas_thread():
            embedded = features.embed(self.block).astype(np.float64)
            error = embedded @ embedded.T - self.exact
        if len(error) < 3:
            return (relative_norm(error, self.exact),) * 2
        return relative_norm(error, self.exact), relative_norm(_centred(error), _centred(self.exact))


def relative_norm(error: np.ndarray, exact: np.ndarray) -> float:
    return float(np.linalg.norm(error) / (np.linalg.norm(exact) or 1.0))


def _centred(gram: np.ndarray) -> np.ndarray:
    return gram - gram.mean(axis=0) - gram.mean(axis=1)[:, None] + gram.mean()


def fit_kernel(kernel: Kernel, points: np.ndarray, weights: np.ndarray) -> Kernel:
    with one_blas_thread():
        kernel = kernel.fit(points, weights)
        if isinstance(kernel, Stationary):
            warn_of_poor_lengthscale(kernel, points, "lengthscale")
    return kernel


def warn_of_poor_lengthscale(kernel: Kernel, points: np.ndarray, name: str) -> None:
    points = points[:: len(points) // 256 + 1]
    if len(points) < 10:
        return
    between = kernel(points, points)[~np.eye(len(points), dtype=bool)]
    if np.quantile(between, 1 - 1 / len(points)) < 1e-6:
        problem = "so small that nearly every point is unlike every other: the Gram matrix is nearly diagonal"
    elif between.min() > 1 - 1e-5:
        problem = "so large that all points look alike: the Gram matrix is nearly constant"
    else:
        return
    warn("poor-lengthscale", f"The {name} of {kernel} is {problem}. Check its units, or use 'auto'.")


def fit_feature_map(
    bags: Bags, kernel: Kernel, features: FeatureMap | None, seed: int, dtype: str
) -> tuple[FeatureMap, float]:
    """The fitted map and its error. ``features=None`` chooses one."""
    at_least = 4 * features.n_components if isinstance(features, Nystrom) else 0
    points, weights = sample_points(bags, seed, at_least)
    kernel = fit_kernel(kernel, points, weights)
    probe = Probe.of(bags, kernel, seed, dtype)
    tried: list[tuple[float, float, FeatureMap]] = []
    with progress.stage("Fitting the feature map"), one_blas_thread():
        for candidate in [features] if features else _candidates(kernel):
            fitted = candidate.fit(kernel, points, weights, seed, dtype)
            fitted = fitted if features else fitted.trimmed()
            error, centred_error = probe.errors(fitted)
            tried.append((centred_error, error, fitted))
            if centred_error <= _GOOD_ENOUGH:
                break
    _, error, best = min(tried, key=lambda attempt: attempt[0])
    return best, error


def _candidates(kernel: Kernel) -> list[FeatureMap]:
    """In order of cost."""
    if isinstance(kernel, Linear):
        return [Identity()]
    return [Nystrom(256), *([RandomFeatures()] if isinstance(kernel, Stationary) else []), Nystrom()]
