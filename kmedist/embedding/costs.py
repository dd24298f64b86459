"""What an exact Gram matrix costs: a fixed model for choosing routes, and a timing for telling the user."""

import time

import numpy as np

from kmedist.cluster.execution import one_blas_thread
from kmedist.data import Distributions
from kmedist.data.sampling import sample_bags
from kmedist.kernels import DotProduct, Kernel, Stationary
from kmedist.kernels.self_sums import pair_sums_by_stretch

# "auto" takes the exact kernel if the model gives it no more than this on one core.
AFFORDABLE_SECONDS = 10


def pair_seconds(kernel: Kernel, a: Distributions, b: Distributions) -> float:
    """One core's time for a pair of rows. It is never measured, so that the same call takes the same route."""
    d, forms = (
        a.n_columns,
        [
            each.points.array("covariances").ndim
            for each in (a, b)
            if each.points.has("covariances")
        ],
    )
    if forms:
        nanoseconds = 12 + (d**3 / 6 + 10 * d if max(forms) == 3 else d)
    elif isinstance(kernel, Stationary | DotProduct):
        nanoseconds = (0.35 + d / 40) * (1 if isinstance(kernel, Stationary) else 2)
    else:
        nanoseconds = 10 + d
    # With a vocabulary, a row costs a multiplication for each of the other side's bags, not a kernel for each row.
    saving = np.prod([_effective_rows(each) / each.sizes.sum() for each in (a, b)])
    return float(nanoseconds * saving * 1e-9)


def _effective_rows(data: Distributions) -> float:
    rows, vocabulary = float(data.sizes.sum()), data.points.vocabulary
    return rows if vocabulary is None else min(rows, len(vocabulary) + 2 * len(data))


def count_pairs(a: Distributions, b: Distributions) -> float:
    return float(a.sizes.sum()) * float(b.sizes.sum()) / (2 if b is a else 1)


def modelled_seconds(kernel: Kernel, a: Distributions, b: Distributions) -> float:
    own = (
        0.0 if b is a else sum(np.square(each.sizes, dtype=np.float64).sum() / 2 for each in (a, b))
    )
    return (count_pairs(a, b) + own) * pair_seconds(kernel, a, b)


def estimated_seconds(
    kernel: Kernel, a: Distributions, b: Distributions, stretches: tuple[float, ...], dtype: str
) -> float:
    """The model, corrected by timing a sample on this machine if the job is long enough to care."""
    seconds, each = modelled_seconds(kernel, a, b), pair_seconds(kernel, a, b)
    if seconds < AFFORDABLE_SECONDS or a.points.has("words") or b.points.has("words"):
        return seconds
    rows, rng = int((0.02 / each) ** 0.5) + 1, np.random.default_rng(0)
    left, right = (
        sample_bags(data, max(1, int(rows / data.sizes.mean())), rows, rng)[0] for data in (a, b)
    )
    with one_blas_thread():
        pair_sums_by_stretch(kernel, left, right, stretches, dtype)
        began = time.perf_counter()
        pair_sums_by_stretch(kernel, left, right, stretches, dtype)
    return seconds * (time.perf_counter() - began) / (len(left) * len(right) * each)


def in_words(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 1 else "under a second"
