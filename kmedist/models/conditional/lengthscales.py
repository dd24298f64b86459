"""Fitting a lengthscale for each column, by the leave-one-out error of ridge regression on a small sample."""

from typing import Any

import numpy as np
from scipy import linalg, optimize

from kmedist.data.rows import Rows
from kmedist.kernels import RBF, Kernel, Scaled, Stationary
from kmedist.kernels.lengthscale import squared_distances
from kmedist.loops.manhattan import weighted_distances

_THRESHOLDS, _EVALUATIONS = 16, 20
# Powers of e, around the automatic lengthscale; and of the penalty.
_LENGTHSCALE_RANGE, _PENALTY_RANGE = (-5.0, 6.0), (-12.0, 5.0)
_LEAST_SIMILARITY = 0.01


def fit_lengthscales(kernel: Any, sample: Rows, for_mean: bool, isotropic: bool) -> Kernel:
    """``kernel`` has its automatic lengthscale. The error is that of the mean, or else of the cdf (the CRPS)."""
    targets, start = _targets(sample.y, for_mean), kernel.lengthscales(sample.x.shape[1])
    if not targets.any():
        return kernel
    x, count = (sample.x - sample.x.mean(axis=0)) / start, 1 if isotropic else len(start)
    found = optimize.minimize(
        _objective,
        np.r_[np.zeros(count), -2.0],
        (kernel.with_params(lengthscale=1.0), x, targets, sample.weights / sample.weights.mean()),
        method="L-BFGS-B",
        jac=True,
        bounds=[_LENGTHSCALE_RANGE] * count + [_PENALTY_RANGE],
        options={"maxfun": _EVALUATIONS, "ftol": 1e-4},
    )
    # Where x says nothing of y, the search may shrink until no row sees another. Every query would then be far.
    scaled = x / np.exp(found.x[:-1])
    similarities = kernel.with_params(lengthscale=1.0)(scaled, scaled)
    np.fill_diagonal(similarities, 0)
    if np.median(similarities.max(axis=1)) < _LEAST_SIMILARITY:
        return kernel
    lengthscales = start * np.exp(found.x[:-1])
    return kernel.with_params(lengthscale=lengthscales[0] if isotropic else lengthscales)


def _targets(y: np.ndarray, for_mean: bool) -> np.ndarray:
    y = (y - y.mean(axis=0)) / np.where(np.ptp(y, axis=0) > 0, y.std(axis=0), np.inf)
    if not for_mean:
        levels = np.quantile(y, np.linspace(0, 1, _THRESHOLDS + 2), axis=0)
        y = ((y[:, None] <= levels[1:-1]) * np.sqrt(levels[2:] - levels[:-2])).reshape(len(y), -1)
    return y - y.mean(axis=0)


def _objective(
    logs: np.ndarray, kernel: Scaled, x: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray]:
    scaled, penalties, n = x / np.exp(logs[:-1]), np.exp(logs[-1]) / weights, len(x)
    gram, slopes = _gram_and_slopes(kernel, scaled)
    # NumPy's factor lets other threads run meanwhile.
    inverse, _ = linalg.lapack.dpotri(
        np.linalg.cholesky(gram + np.diag(penalties)).T, overwrite_c=True
    )
    inverse = (inverse + np.triu(inverse, 1).T).T
    duals, diagonal = inverse @ targets, np.diagonal(inverse)
    errors = duals / diagonal[:, None]
    losses = weights * np.einsum("ij,ij->i", errors, errors)
    # The derivative of the total loss by each entry of the Gram matrix.
    half = inverse * np.sqrt(2 * losses / diagonal)
    by_gram = half @ half.T - inverse @ (errors * (2 * weights / diagonal)[:, None]) @ duals.T
    by_penalty, by_gram = np.diagonal(by_gram) @ penalties, by_gram * slopes
    if isinstance(kernel, Stationary):
        by_column = (by_gram.sum(axis=0) + by_gram.sum(axis=1)) @ scaled**2 - 2 * (
            (by_gram @ scaled) * scaled
        ).sum(axis=0)
    else:
        by_column = weighted_distances(scaled, by_gram)
    gradient = np.r_[by_column if len(logs) > 2 else by_column.sum(), by_penalty] / losses.sum()
    # A standard normal prior holds the columns' logarithms together, as far as n rows allow.
    apart = np.r_[logs[:-1] - logs[:-1].mean(), 0]
    return 100 * (np.log(losses.sum() / n) + apart @ apart / n), 100 * (gradient + 2 * apart / n)


def _gram_and_slopes(kernel: Scaled, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A slope times a column's squared difference (L1: its absolute one) is the derivative by its log lengthscale."""
    if not isinstance(kernel, Stationary):
        return (gram := kernel(x, x)), gram
    squared = squared_distances(x, x)
    if isinstance(kernel, RBF):
        return (gram := kernel.of_squared_distance(squared)), gram
    gram = kernel.of_squared_distance(squared)
    return gram, (gram - kernel.of_squared_distance(squared * (1 + 1e-5))) / (
        5e-6 * np.maximum(squared, 1e-12)
    )
