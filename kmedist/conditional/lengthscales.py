"""Fitting a lengthscale for each column, by ridge regression's leave-one-out error on a sample.

The sample is cut into a few patches of neighbouring rows, and each row is predicted from its own
patch. That keeps the rows as dense as they were, at a fraction of the cost.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize

from kmedist.data.rows import Rows
from kmedist.kernels import Kernel

_THRESHOLDS = 16
_EVALUATIONS = 20
# The search ends once two steps take less than so many percent off the loss.
_SETTLED = 0.02
_FEWEST_PATCH_ROWS = 250
_PROBE_ROWS = 256
# Powers of e, around the automatic lengthscale.
_LENGTHSCALE_RANGE = (-5.0, 6.0)
# Powers of e.
_PENALTY_RANGE = (-12.0, 5.0)
_FIRST_PENALTY = -2.0
_LEAST_SIMILARITY = 0.01


class FittedKernel(NamedTuple):
    """A kernel, what it was fitted for, and its loss. Losses for the same target compare.

    ``start`` is the kernel from which its lengthscales were fitted, if they were.
    """

    kernel: Kernel
    for_mean: bool
    loss: float
    start: Kernel | None = None


class _Patch(NamedTuple):
    x: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


def fit_lengthscales(kernel: Kernel, sample: Rows, for_mean: bool, isotropic: bool) -> FittedKernel:
    """The kernel with the lengthscales that best predict y's mean, or else its cdf (the CRPS).

    The search starts from the lengthscales that ``kernel`` has. If it is ``isotropic``, one factor
    scales them all.
    """
    unfitted = FittedKernel(kernel, for_mean, np.inf)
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
        options={"maxfun": _EVALUATIONS},
    )
    factors = np.exp(optimum.x[:-1])
    # Where x says nothing of y, the search may shrink until no row sees another. Every query would
    # then be far.
    scaled = x / factors
    probes = np.arange(min(len(x), _PROBE_ROWS))
    similarities = unit_kernel(scaled[probes], scaled)
    similarities[probes, probes] = 0
    if np.median(similarities.max(axis=1)) < _LEAST_SIMILARITY:
        return unfitted
    lengthscales = start * factors
    fitted = kernel.with_params(lengthscale=lengthscales[0] if isotropic else lengthscales)
    return FittedKernel(fitted, for_mean, optimum.fun, kernel)


def _stop_when_settled(losses: list[float], intermediate_result: optimize.OptimizeResult) -> None:
    losses.append(intermediate_result.fun)
    if len(losses) > 2 and losses[-3] - losses[-1] < _SETTLED:
        raise StopIteration


def _patch_rows(x: np.ndarray) -> list[np.ndarray]:
    """The rows of each patch, from cutting x across its principal axis again and again."""
    count = len(x) // _FEWEST_PATCH_ROWS
    if count < 2:
        return [np.arange(len(x))]
    centred = x - x.mean(axis=0)
    axis = np.linalg.svd(centred, full_matrices=False).Vh[0]
    axis *= np.sign(axis[np.abs(axis).argmax()])
    halves = np.split(np.argsort(centred @ axis, kind="stable"), [len(x) * (count // 2) // count])
    return [half[rows] for half in halves for rows in _patch_rows(x[half])]


def _standardised(y: np.ndarray) -> np.ndarray:
    return (y - y.mean(axis=0)) / np.where(np.ptp(y, axis=0) > 0, y.std(axis=0), np.inf)


def cdf_steps(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Some quantiles of each column, and a height for the step at each, as (steps, columns).

    The squared error of such steps approximates the CRPS.
    """
    levels = np.linspace(0, 1, _THRESHOLDS + 2)
    standard = np.quantile(_standardised(y), levels, axis=0)
    return np.quantile(y, levels[1:-1], axis=0), np.sqrt(standard[2:] - standard[:-2])


def as_steps(y: np.ndarray, quantiles: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """For each row, the height of every step that it lies below."""
    return np.where(y[:, None] <= quantiles, heights, 0).reshape(len(y), -1)


def _cdf_targets(y: np.ndarray) -> np.ndarray:
    steps = as_steps(y, *cdf_steps(y))
    return steps - steps.mean(axis=0)


def _objective(logs: np.ndarray, kernel: Kernel, patches: list[_Patch]) -> tuple[float, np.ndarray]:
    """The logarithm of the leave-one-out error plus a prior, and its gradient.

    ``logs`` has the logarithms of the lengthscales, and last that of the penalty.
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
    """A patch's total leave-one-out error, and its gradient."""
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
    """The inverse of a positive definite matrix."""
    # NumPy's factor and product let other threads run meanwhile.
    root, _ = linalg.lapack.dtrtri(np.linalg.cholesky(matrix).T, overwrite_c=True)
    return root @ root.T
