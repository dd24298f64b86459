"""Fitting a lengthscale for each column, by ridge regression's leave-one-out error on a sample."""

import numpy as np
from scipy import linalg, optimize

from kmedist.data.rows import Rows
from kmedist.kernels import Kernel

_THRESHOLDS = 16
_EVALUATIONS = 20
# Powers of e, around the automatic lengthscale.
_LENGTHSCALE_RANGE = (-5.0, 6.0)
# Powers of e.
_PENALTY_RANGE = (-12.0, 5.0)
_FIRST_PENALTY = -2.0
_LEAST_SIMILARITY = 0.01


def fit_lengthscales(kernel: Kernel, sample: Rows, for_mean: bool, isotropic: bool) -> Kernel:
    """The kernel with the lengthscales that best predict y's mean, or else its cdf (the CRPS).

    The search starts from the lengthscales that ``kernel`` has. If it is ``isotropic``, one factor
    scales them all.
    """
    targets = _targets(sample.y, for_mean)
    start = kernel.column_units(sample.x)
    if not targets.any():
        return kernel
    x = (sample.x - sample.x.mean(axis=0)) / start
    unit_kernel = kernel.with_params(lengthscale=1.0)
    n_factors = 1 if isotropic else len(start)
    optimum = optimize.minimize(
        _objective,
        np.r_[np.zeros(n_factors), _FIRST_PENALTY],
        (unit_kernel, x, targets, sample.weights / sample.weights.mean()),
        method="L-BFGS-B",
        jac=True,
        bounds=[_LENGTHSCALE_RANGE] * n_factors + [_PENALTY_RANGE],
        options={"maxfun": _EVALUATIONS, "ftol": 1e-4},
    )
    factors = np.exp(optimum.x[:-1])
    # Where x says nothing of y, the search may shrink until no row sees another. Every query would
    # then be far.
    scaled = x / factors
    similarities = unit_kernel(scaled, scaled)
    np.fill_diagonal(similarities, 0)
    if np.median(similarities.max(axis=1)) < _LEAST_SIMILARITY:
        return kernel
    lengthscales = start * factors
    return kernel.with_params(lengthscale=lengthscales[0] if isotropic else lengthscales)


def _targets(y: np.ndarray, for_mean: bool) -> np.ndarray:
    """Centred columns to regress: y standardised, or whether it lies below each of some quantiles.

    The latter are weighted so that their squared error approximates the CRPS.
    """
    y = (y - y.mean(axis=0)) / np.where(np.ptp(y, axis=0) > 0, y.std(axis=0), np.inf)
    if not for_mean:
        quantiles = np.quantile(y, np.linspace(0, 1, _THRESHOLDS + 2), axis=0)
        spacings = quantiles[2:] - quantiles[:-2]
        is_below = y[:, None] <= quantiles[1:-1]
        y = np.where(is_below, np.sqrt(spacings), 0).reshape(len(y), -1)
    return y - y.mean(axis=0)


def _objective(
    logs: np.ndarray, kernel: Kernel, x: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray]:
    """The logarithm of the leave-one-out error plus a prior, and its gradient.

    ``logs`` has the logarithms of the lengthscales, and last that of the penalty.
    """
    n = len(x)
    scaled = x / np.exp(logs[:-1])
    penalties = np.exp(logs[-1]) / weights
    gram, chain_to_lengthscales = kernel.gram_with_gradient(scaled)
    inverse = _inverse(gram + np.diag(penalties))
    duals = inverse @ targets
    diagonal = np.diagonal(inverse)
    errors = duals / diagonal[:, None]
    losses = weights * np.einsum("ij,ij->i", errors, errors)

    # The derivatives of the total loss: by each entry of the Gram matrix, and then by ``logs``.
    half = inverse * np.sqrt(2 * losses / diagonal)
    by_gram = half @ half.T - inverse @ (errors * (2 * weights / diagonal)[:, None]) @ duals.T
    by_penalty = np.diagonal(by_gram) @ penalties
    by_column = chain_to_lengthscales(by_gram)
    by_lengthscale = by_column if len(logs) > 2 else by_column.sum()
    gradient = np.r_[by_lengthscale, by_penalty] / losses.sum()

    # A standard normal prior holds the columns' logarithms together, as far as n rows allow.
    deviations = np.r_[logs[:-1] - logs[:-1].mean(), 0]
    value = np.log(losses.sum() / n) + deviations @ deviations / n
    return 100 * value, 100 * (gradient + 2 * deviations / n)


def _inverse(matrix: np.ndarray) -> np.ndarray:
    """The inverse of a positive definite matrix."""
    # NumPy's factor lets other threads run meanwhile.
    upper, _ = linalg.lapack.dpotri(np.linalg.cholesky(matrix).T, overwrite_c=True)
    return (upper + np.triu(upper, 1).T).T
