"""How far a summary is from the data that it stands for, beside a random sample of as many rows."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from kmedist.compute.execution import one_blas_thread
from kmedist.data.rows import Rows
from kmedist.errors import warn
from kmedist.kernels import Block, Kernel
from kmedist.squashing.gauge import Gauge, GaugeSums
from kmedist.squashing.sample import StratifiedSample
from kmedist.squashing.selection import as_one_bag

# A result's ``fidelity``, as it is stored in JSON.
FidelityReport = dict[str, Any]

_MOST_EXACT_ROWS = 2**16
_RANDOM_SAMPLES = 5
_ERRORS = ("mmd", "mean_error", "covariance_error", "quantile_error")
_WEIGHT_BYTES = 8


@dataclass(frozen=True, eq=False)
class Reference:
    """The full data, as far as it is needed to measure any number of summaries.

    ``squared_norm`` is that of its embedding. It is None unless the MMD is computed exactly.
    """

    kernel: Kernel
    gauge: Gauge
    means: GaugeSums
    sample: StratifiedSample
    squared_norm: float | None

    @classmethod
    def of(
        cls,
        kernel: Kernel,
        rows: Rows,
        sample: StratifiedSample,
        seed: int,
        most_exact: int = _MOST_EXACT_ROWS,
    ) -> Self:
        """Measure the rows. The MMD is exact if the sample has them all, up to ``most_exact``."""
        is_exact = sample.is_complete and len(sample.x) <= most_exact
        x = sample.x.astype(np.float64)
        gauge = Gauge.fitted(kernel, x, sample.weights, seed, is_exact)
        sums = GaugeSums(*rows.sum_blocks(_gauge_sums, gauge, "Measuring"))
        squared_norm = None
        if is_exact:
            shared = (kernel, _as_distribution(x, sample.weights))
            [product] = rows.sum_blocks(_inner_product, shared, "Measuring the MMD")
            squared_norm = product / sums.weight
        return cls(kernel, gauge, sums.per_weight(), sample, squared_norm)

    def errors(
        self, x: np.ndarray, weights: np.ndarray, covariances: np.ndarray | None = None
    ) -> dict[str, float]:
        """A summary's MMD, and its largest errors in three kinds of statistic.

        They are the means, in standard deviations; the covariances, in their products; and the cdf
        at nine quantiles. With ``covariances``, the summary is of Gaussians.
        """
        full = self.means
        with one_blas_thread():
            summary = self.gauge.sums(x, weights, covariances).per_weight()
            if self.gauge.features is None:
                mmd = self._exact_mmd(_as_distribution(x, weights, covariances))
            else:
                difference = self.gauge.features.finish((summary.features - full.features)[None])
                mmd = float(np.linalg.norm(difference))
        variances, _ = self.gauge.central_moments(full)
        spreads = np.where(np.ptp(self.sample.x, axis=0) > 0, np.sqrt(np.abs(variances)), np.inf)
        return {
            "mmd": mmd,
            "mean_error": float(np.abs((summary.values - full.values) / spreads).max()),
            "covariance_error": self.gauge.covariance_error(summary, full, spreads),
            "quantile_error": float(np.abs(summary.below - full.below).max()),
        }

    def _exact_mmd(self, summary: Block) -> float:
        data = _as_distribution(self.sample.x, self.sample.weights)
        within = self.kernel.pair_sums(summary, summary, "float64")[0, 0]
        between = self.kernel.pair_sums(data, summary, "float64")[0, 0]
        return float(np.sqrt(max(0.0, self.squared_norm - 2 * between + within)))

    def report(
        self, x: np.ndarray, weights: np.ndarray, seed: int, covariances: np.ndarray | None = None
    ) -> FidelityReport:
        """A summary's errors, and the mean errors of a few random samples of as many rows."""
        rng = np.random.default_rng([seed, 11])
        random_errors = [
            self.errors(self._random_rows(len(x), rng), np.ones(len(x)))
            for _ in range(_RANDOM_SAMPLES)
        ]
        return {
            "mmd_kind": "estimated" if self.squared_norm is None else "exact",
            **self.errors(x, weights, covariances),
            "effective_size": float(weights.sum() ** 2 / (weights @ weights)),
            "random_sample": mean_errors(random_errors),
        }

    def _random_rows(self, count: int, rng: np.random.Generator) -> np.ndarray:
        x = self.sample.x
        weights = self.sample.weights
        if np.ptp(weights):
            return x[rng.choice(len(x), count, p=weights / weights.sum())]
        # Equal weights allow the fairer rival, which takes no row twice.
        return x[rng.choice(len(x), count, replace=count > len(x))]


def _as_distribution(
    x: np.ndarray, weights: np.ndarray, covariances: np.ndarray | None = None
) -> Block:
    return as_one_bag(x, weights / weights.sum(), covariances)


def _gauge_sums(
    gauge: Gauge, x: np.ndarray, y: np.ndarray, weights: np.ndarray, first_row: int
) -> list[np.ndarray]:
    return list(gauge.sums(x, weights))


def _inner_product(
    shared: tuple[Kernel, Block], x: np.ndarray, y: np.ndarray, weights: np.ndarray, first_row: int
) -> list[np.ndarray]:
    """The inner product of a block's weighted sum of features with the whole data's embedding."""
    kernel, data = shared
    return [kernel.pair_sums(as_one_bag(x, weights.astype(np.float64)), data, "float64")[0, 0]]


def mean_errors(reports: list[FidelityReport]) -> dict[str, float]:
    return {name: float(np.mean([report[name] for report in reports])) for name in _ERRORS}


def compression(
    n_rows: int, n_kept: int, row_bytes: int, kept_bytes: int | None = None
) -> FidelityReport:
    """How many times smaller a summary is, in rows and in the bytes of its numbers alone.

    ``kept_bytes`` is for one of the summary's rows: by default, a row of the data and a weight.
    """
    if kept_bytes is None:
        kept_bytes = row_bytes + _WEIGHT_BYTES
    return {
        "n_rows": int(n_rows),
        "n_kept": int(n_kept),
        "compression_rows": n_rows / n_kept,
        "compression_bytes": n_rows * row_bytes / (n_kept * kept_bytes),
    }


def warn_of_poor_summary(metric: str, of_summary: float, at_random: float) -> None:
    warn(
        "poor-summary",
        f"A random sample has a better {metric} than this summary: {at_random:.3g} against "
        f"{of_summary:.3g}. Raise the size, leave out columns that do not matter, or use such a "
        "sample.",
    )
