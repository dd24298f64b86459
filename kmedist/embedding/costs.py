"""Predicting how long an exact Gram matrix takes.

Routes and task sizes are chosen by a fixed model, so that a call gives the same result on every
machine. Only the estimate that is shown to the user is corrected by a timing.
"""

import time

import numpy as np

from kmedist.compute.execution import one_blas_thread
from kmedist.data import Distributions, Gaussians
from kmedist.data.sampling import sample_bags
from kmedist.kernels import Block, Kernel

# "auto" takes the exact kernel if the model gives it no more than this on one core.
AFFORDABLE_SECONDS = 10
_TIMED_SECONDS = 0.02


def pair_seconds(kernel: Kernel, a: Distributions, b: Distributions) -> float:
    """Model one core's time for the kernel between one row of ``a`` and one of ``b``."""
    d = a.n_columns
    covariance_ndims = [
        data.points.array("covariances").ndim for data in (a, b) if data.points.has("covariances")
    ]
    if not covariance_ndims:
        nanoseconds = kernel.nanoseconds_per_pair(d)
    elif max(covariance_ndims) == 3:
        # Each pair of full covariances needs a Cholesky factorisation.
        nanoseconds = 12.0 + (d**3 / 6 + 10 * d)
    else:
        nanoseconds = 12.0 + d
    return float(nanoseconds * (_share_of_rows(a) * _share_of_rows(b)) * 1e-9)


def _share_of_rows(data: Distributions) -> float:
    """Estimate the share of the rows for which the kernel has to be evaluated.

    That is all of them, except in bags of words: there the kernel is evaluated on the vocabulary,
    and a row costs only a multiplication for each bag of the other side.
    """
    vocabulary = data.points.vocabulary
    if vocabulary is None:
        return 1.0
    return min(1.0, (len(vocabulary) + 2 * len(data)) / float(data.sizes.sum()))


def count_pairs(a: Distributions, b: Distributions) -> float:
    """Count the pairs of rows between two collections. If ``b`` is ``a``, each counts once."""
    n_pairs = float(a.sizes.sum()) * float(b.sizes.sum())
    return n_pairs / 2 if b is a else n_pairs


def modelled_seconds(kernel: Kernel, a: Distributions, b: Distributions) -> float:
    """Model one core's time for the Gram matrix and both collections' self-kernels."""
    n_pairs = count_pairs(a, b)
    if b is not a:
        n_pairs += sum(np.square(data.sizes, dtype=np.float64).sum() / 2 for data in (a, b))
    return n_pairs * pair_seconds(kernel, a, b)


def is_affordable(kernel: Kernel, data: Distributions) -> bool:
    """Tell whether the exact Gram matrix within a collection has a formula, and is cheap."""
    has_formula = kernel.has_gaussian_formula or not isinstance(data, Gaussians)
    return has_formula and modelled_seconds(kernel, data, data) <= AFFORDABLE_SECONDS


def estimated_seconds(
    kernel: Kernel, a: Distributions, b: Distributions, scales: tuple[float, ...], dtype: str
) -> float:
    """Estimate one core's time for a job. For a long one, correct the model by timing a sample."""
    seconds = modelled_seconds(kernel, a, b)
    if seconds < AFFORDABLE_SECONDS or a.points.has("words") or b.points.has("words"):
        return seconds
    per_pair = pair_seconds(kernel, a, b)
    n_rows = int((_TIMED_SECONDS / per_pair) ** 0.5) + 1
    rng = np.random.default_rng(0)
    left = _sample_rows(a, n_rows, rng)
    right = _sample_rows(b, n_rows, rng)
    with one_blas_thread():
        # The first call also loads the compiled loops.
        kernel.pair_sums_at_scales(left, right, scales, dtype)
        began = time.perf_counter()
        kernel.pair_sums_at_scales(left, right, scales, dtype)
    return seconds * (time.perf_counter() - began) / (len(left) * len(right) * per_pair)


def _sample_rows(data: Distributions, n_rows: int, rng: np.random.Generator) -> Block:
    n_bags = max(1, int(n_rows / data.sizes.mean()))
    return sample_bags(data, n_bags, n_rows, rng)[0]


def format_duration(seconds: float) -> str:
    """Round a duration to its natural unit, for a message."""
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 1 else "under a second"
