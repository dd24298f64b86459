"""Fitting a lengthscale for each column, by the leave-one-out error of kernel ridge regression.

This is automatic relevance determination: a column that says little of y gets a long lengthscale.
The sample is cut into a few patches of neighbouring rows, and each row is predicted from its own
patch. That keeps the rows as dense as they were, at a fraction of the cost.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize

from kmedist.data.rows import Rows
from kmedist.kernels import Kernel

_N_THRESHOLDS = 16
_MAX_EVALUATIONS = 20
# The search ends once two steps take less than so many percent off the loss.
_SETTLED = 0.02
_MIN_PATCH_ROWS = 250
_PROBE_ROWS = 256
# The natural logarithms of factors on the starting lengthscale.
_LENGTHSCALE_RANGE = (-5.0, 6.0)
# The natural logarithms of the ridge penalty.
_PENALTY_RANGE = (-12.0, 5.0)
_FIRST_PENALTY = -2.0
_MIN_SIMILARITY = 0.01


class TunedKernel(NamedTuple):
    """A kernel with its lengthscales set, and its leave-one-out loss.

    It was tuned to predict the mean of y if ``for_mean``, and otherwise its cdf. Only losses for
    the same target can be compared. ``start`` is the kernel that the search began from, or None if
    the lengthscales were left as they came.
    """

    kernel: Kernel
    for_mean: bool
    loss: float
    start: Kernel | None = None


class _Patch(NamedTuple):
    x: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


def fit_lengthscales(kernel: Kernel, sample: Rows, for_mean: bool, isotropic: bool) -> TunedKernel:
    """Search, by L-BFGS, for the lengthscales that best predict y on a sample in memory.

    The target is the mean of y if ``for_mean``, and otherwise its cdf, scored by the CRPS. The
    search starts from the lengthscales that ``kernel`` has. If it is ``isotropic``, one factor
    scales them all.
    """
    unfitted = TunedKernel(kernel, for_mean, np.inf)
    targets = _standardised(sample.y) if for_mean else _cdf_targets(sample.y)
    start = kernel.column_units(sample.x)
    if not targets.any():
        return unfitted
    x = (sample.x - sample.x.mean(axis=0)) / start
    weights = sample.weights / sample.weights.mean()
    patches = [_Patch(x[rows], targets[rows], weights[rows]) for rows in _patch_rows(x)]
    unit_kernel = kernel.with_params(lengthscale=1.0)
    n_factors = 1 if isotropic else len(start)
    optimum = optimize.minimize(
        _objective,
        np.r_[np.zeros(n_factors), _FIRST_PENALTY],
        (unit_kernel, patches),
        method="L-BFGS-B",
        jac=True,
        bounds=[_LENGTHSCALE_RANGE] * n_factors + [_PENALTY_RANGE],
        callback=partial(_stop_when_settled, []),
        options={"maxfun": _MAX_EVALUATIONS},
    )
    factors = np.exp(optimum.x[:-1])
    # Where x says nothing of y, the search may shrink until no row sees another. Every query would
    # then be far.
    scaled = x / factors
    probes = np.arange(min(len(x), _PROBE_ROWS))
    similarities = unit_kernel(scaled[probes], scaled)
    similarities[probes, probes] = 0
    if np.median(similarities.max(axis=1)) < _MIN_SIMILARITY:
        return unfitted
    lengthscales = start * factors
    fitted = kernel.with_params(lengthscale=lengthscales[0] if isotropic else lengthscales)
    return TunedKernel(fitted, for_mean, optimum.fun, kernel)


def _stop_when_settled(losses: list[float], intermediate_result: optimize.OptimizeResult) -> None:
    losses.append(intermediate_result.fun)
    if len(losses) > 2 and losses[-3] - losses[-1] < _SETTLED:
        raise StopIteration


def _patch_rows(x: np.ndarray) -> list[np.ndarray]:
    """List each patch's rows, by cutting the (n, d) rows across their principal axis in turn."""
    count = len(x) // _MIN_PATCH_ROWS
    if count < 2:
        return [np.arange(len(x))]
    centred = x - x.mean(axis=0)
    axis = np.linalg.svd(centred, full_matrices=False).Vh[0]
    axis *= np.sign(axis[np.abs(axis).argmax()])
    halves = np.split(np.argsort(centred @ axis, kind="stable"), [len(x) * (count // 2) // count])
    return [half[rows] for half in halves for rows in _patch_rows(x[half])]


def _standardised(y: np.ndarray) -> np.ndarray:
    """Scale each column to mean 0 and variance 1. A constant column becomes zero."""
    return (y - y.mean(axis=0)) / np.where(np.ptp(y, axis=0) > 0, y.std(axis=0), np.inf)


def cdf_steps(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Choose thresholds at quantiles of (n, k) responses, and a height for the step at each.

    Both results are (thresholds, k). With these heights, the squared error of ``as_steps``
    approximates the continuous ranked probability score (CRPS).
    """
    levels = np.linspace(0, 1, _N_THRESHOLDS + 2)
    standard = np.quantile(_standardised(y), levels, axis=0)
    return np.quantile(y, levels[1:-1], axis=0), np.sqrt(standard[2:] - standard[:-2])


def as_steps(y: np.ndarray, quantiles: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """Encode (n, k) responses as their own cdfs at ``cdf_steps``, as (n, thresholds × k)."""
    return np.where(y[:, None] <= quantiles, heights, 0).reshape(len(y), -1)


def _cdf_targets(y: np.ndarray) -> np.ndarray:
    steps = as_steps(y, *cdf_steps(y))
    return steps - steps.mean(axis=0)


def _objective(logs: np.ndarray, kernel: Kernel, patches: list[_Patch]) -> tuple[float, np.ndarray]:
    """Compute the logarithm of the leave-one-out error plus a prior, and its gradient.

    ``logs`` has the logarithms of the lengthscales, and last that of the penalty. Both results are
    multiplied by 100, so that a change of the loss reads as a percentage.
    """
    n = sum(len(patch.x) for patch in patches)
    losses, gradients = zip(
        *(_left_out_loss(logs, kernel, patch) for patch in patches), strict=True
    )
    loss = sum(losses)
    # A standard normal prior holds the columns' logarithms together, as far as n rows allow.
    deviations = np.r_[logs[:-1] - logs[:-1].mean(), 0]
    value = np.log(loss / n) + deviations @ deviations / n
    return 100 * value, 100 * (sum(gradients) / loss + 2 * deviations / n)


def _left_out_loss(logs: np.ndarray, kernel: Kernel, patch: _Patch) -> tuple[float, np.ndarray]:
    """Compute one patch's total leave-one-out error, and its gradient by ``logs``."""
    x, targets, weights = patch
    penalties = np.exp(logs[-1]) / weights
    gram, chain_to_lengthscales = kernel.gram_with_gradient(x / np.exp(logs[:-1]))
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
    return losses.sum(), np.r_[by_lengthscale, by_penalty]


def _inverse(matrix: np.ndarray) -> np.ndarray:
    """Invert a positive definite matrix."""
    # NumPy's factor and product let other threads run meanwhile.
    root, _ = linalg.lapack.dtrtri(np.linalg.cholesky(matrix).T, overwrite_c=True)
    return root @ root.T
