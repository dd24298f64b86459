"""Measuring how far a summary is from its data, beside a random sample of as many rows.

Every statistic is a weighted sum over rows, so one pass measures the data for any number of
summaries. The report is a result's ``fidelity``.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special

from kmedist.compute.execution import one_blas_thread
from kmedist.data.rows import Rows, tiles
from kmedist.errors import warn
from kmedist.kernels import Block, Kernel
from kmedist.kernels.features import FeatureMap, Nystrom, RandomFeatures
from kmedist.kernels.gaussians import variances_of
from kmedist.squashing.selection import as_one_bag
from kmedist.squashing.source_table import StratifiedSample

_N_FEATURES = 2048
_MAX_PAIRED_COLUMNS = 1024
_LEVELS = np.array([0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99])

# A result's ``fidelity``, as it is stored in JSON.
FidelityReport = dict[str, Any]

_MAX_EXACT_ROWS = 2**16
_N_RANDOM_SAMPLES = 5
_ERRORS = ("mmd", "mean_error", "covariance_error", "quantile_error")
_WEIGHT_BYTES = 8


class StatisticSums(NamedTuple):
    """Weighted sums over rows, whose values are measured from ``Statistics.center``."""

    weight: np.ndarray
    values: np.ndarray
    squares: np.ndarray
    # Between the paired columns.
    products: np.ndarray
    # The weight at or below each threshold.
    below: np.ndarray
    # Zero, if the MMD is computed exactly.
    features: np.ndarray

    def per_weight(self) -> "StatisticSums":
        """Divide the sums by the total weight, to give means."""
        return StatisticSums(*(part / self.weight for part in self))


@dataclass(frozen=True, eq=False)
class Statistics:
    """What is measured: moments, the cdf at ``thresholds``, and the embedding in ``features``.

    ``center`` is (d,) and ``thresholds`` is (levels, d). Every column's variance is measured, but
    covariances only among the ``paired`` columns, since their cost is quadratic. Without
    ``features``, the MMD is computed exactly.
    """

    paired: np.ndarray
    center: np.ndarray
    thresholds: np.ndarray
    features: FeatureMap | None

    @classmethod
    def fitted(
        cls, kernel: Kernel, x: np.ndarray, weights: np.ndarray, seed: int, is_exact: bool
    ) -> Self:
        """Choose the statistics for data of which the (n, d) rows x are a weighted sample."""
        features: FeatureMap | None = None
        if not is_exact:
            if kernel.has_spectrum:
                features = RandomFeatures(_N_FEATURES, method="orthogonal")
            else:
                features = Nystrom()
            features = features.fit(kernel, x, weights, seed + 1, "float32")
        return cls(
            paired=_paired_columns(x, seed),
            center=np.average(x, axis=0, weights=weights),
            thresholds=np.quantile(x, _LEVELS, axis=0, weights=weights, method="inverted_cdf"),
            features=features,
        )

    def sums(
        self, x: np.ndarray, weights: np.ndarray, covariances: np.ndarray | None = None
    ) -> StatisticSums:
        """Sum the statistics over (n, d) points or, with ``covariances``, over Gaussians there."""
        weights = weights.astype(np.float64)
        values = np.zeros(x.shape[1])
        squares = np.zeros(x.shape[1])
        products = np.zeros((len(self.paired), len(self.paired)))
        below = np.zeros(self.thresholds.shape)
        embedded = np.zeros(())
        for rows in tiles(len(x), 8 * x.shape[1]):
            centred = x[rows] - self.center
            values += weights[rows] @ centred
            squares += weights[rows] @ centred**2
            if covariances is None:
                below += [weights[rows] @ (x[rows] <= threshold) for threshold in self.thresholds]
        for rows in tiles(len(x), len(self.paired)):
            centred = x[rows, self.paired] - self.center[self.paired]
            products += centred.T * weights[rows] @ centred
        if covariances is None:
            if self.features is not None:
                embedded = np.asarray(self.features.sums(as_one_bag(x, weights))[0], np.float64)
            return StatisticSums(weights.sum(), values, squares, products, below, embedded)

        gaussians = Block.from_points(x, covariances)
        variances = variances_of(gaussians)
        squares += weights @ variances
        if covariances.ndim == 3:
            products += np.tensordot(weights, covariances, 1)[np.ix_(self.paired, self.paired)]
        else:
            products += np.diag(weights @ variances[:, self.paired])
        # The two tiny numbers count a Gaussian of no width at a threshold as below it.
        deviations = np.sqrt(variances).clip(1e-300)
        for i, threshold in enumerate(self.thresholds):
            below[i] = weights @ special.ndtr((threshold - x + 1e-290) / deviations)
        if self.features is not None:
            embedded = weights @ self.features.sums(gaussians)
        return StatisticSums(weights.sum(), values, squares, products, below, embedded)

    def central_moments(self, means: StatisticSums) -> tuple[np.ndarray, np.ndarray]:
        """Compute all the variances, and the paired columns' covariances, from some means."""
        paired_means = means.values[self.paired]
        variances = means.squares - means.values**2
        return variances, means.products - np.outer(paired_means, paired_means)

    def covariance_error(
        self, means: StatisticSums, others: StatisticSums, spreads: np.ndarray
    ) -> float:
        """Find the largest difference of two sets of covariances, in products of ``spreads``."""
        variances, covariances = self.central_moments(means)
        other_variances, other_covariances = self.central_moments(others)
        paired_spreads = spreads[self.paired]
        of_variances = (variances - other_variances) / spreads**2
        of_pairs = (covariances - other_covariances) / np.outer(paired_spreads, paired_spreads)
        return float(max(np.abs(of_variances).max(), np.abs(of_pairs).max()))


def _paired_columns(x: np.ndarray, seed: int) -> np.ndarray:
    """Choose all the columns or, of a wide table, a random set that favours those that vary."""
    shuffled = np.random.default_rng([seed, 17]).permutation(x.shape[1])
    is_constant = np.ptp(x, axis=0)[shuffled] == 0
    return np.sort(shuffled[np.argsort(is_constant, kind="stable")[:_MAX_PAIRED_COLUMNS]])


@dataclass(frozen=True, eq=False)
class FidelityMeter:
    """The statistics of the full data, against which any number of summaries are measured.

    ``squared_norm`` is that of the data's embedding. It is None unless the MMD is computed exactly.
    """

    kernel: Kernel
    statistics: Statistics
    means: StatisticSums
    sample: StratifiedSample
    squared_norm: float | None

    @classmethod
    def from_rows(
        cls,
        kernel: Kernel,
        rows: Rows,
        sample: StratifiedSample,
        seed: int,
        max_exact_rows: int = _MAX_EXACT_ROWS,
    ) -> Self:
        """Measure all the rows.

        The MMD is exact if the sample has every row, and there are at most ``max_exact_rows``.
        Otherwise it is estimated from random features.
        """
        is_exact = sample.is_complete and len(sample.x) <= max_exact_rows
        x = sample.x.astype(np.float64)
        statistics = Statistics.fitted(kernel, x, sample.weights, seed, is_exact)
        sums = StatisticSums(*rows.sum_blocks(_sum_statistics, statistics, "Measuring"))
        squared_norm = None
        if is_exact:
            shared = (kernel, _as_distribution(x, sample.weights))
            [product] = rows.sum_blocks(_inner_product, shared, "Measuring the MMD")
            squared_norm = product / sums.weight
        return cls(kernel, statistics, sums.per_weight(), sample, squared_norm)

    def errors(
        self, x: np.ndarray, weights: np.ndarray, covariances: np.ndarray | None = None
    ) -> dict[str, float]:
        """Compute the MMD of a summary's (m, d) weighted points, and its largest other errors.

        Those are in the means, in standard deviations; in the covariances, in products of those;
        and in the cdf, at nine quantiles. With ``covariances``, the summary is of Gaussians.
        """
        full = self.means
        with one_blas_thread():
            summary = self.statistics.sums(x, weights, covariances).per_weight()
            if self.statistics.features is None:
                mmd = self._exact_mmd(_as_distribution(x, weights, covariances))
            else:
                difference = self.statistics.features.finish(
                    (summary.features - full.features)[None]
                )
                mmd = float(np.linalg.norm(difference))
        variances, _ = self.statistics.central_moments(full)
        spreads = np.where(np.ptp(self.sample.x, axis=0) > 0, np.sqrt(np.abs(variances)), np.inf)
        return {
            "mmd": mmd,
            "mean_error": float(np.abs((summary.values - full.values) / spreads).max()),
            "covariance_error": self.statistics.covariance_error(summary, full, spreads),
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
        """Report a summary's errors, and the mean errors of random samples of as many rows."""
        rng = np.random.default_rng([seed, 11])
        random_errors = [
            self.errors(self._random_rows(len(x), rng), np.ones(len(x)))
            for _ in range(_N_RANDOM_SAMPLES)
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
        # Equal weights allow the fairer baseline, which takes no row twice.
        return x[rng.choice(len(x), count, replace=count > len(x))]


def _as_distribution(
    x: np.ndarray, weights: np.ndarray, covariances: np.ndarray | None = None
) -> Block:
    return as_one_bag(x, weights / weights.sum(), covariances)


def _sum_statistics(
    statistics: Statistics, x: np.ndarray, y: np.ndarray, weights: np.ndarray, first_row: int
) -> list[np.ndarray]:
    return list(statistics.sums(x, weights))


def _inner_product(
    shared: tuple[Kernel, Block], x: np.ndarray, y: np.ndarray, weights: np.ndarray, first_row: int
) -> list[np.ndarray]:
    """Compute the inner product of a block's weighted features with the data's embedding."""
    kernel, data = shared
    return [kernel.pair_sums(as_one_bag(x, weights.astype(np.float64)), data, "float64")[0, 0]]


def mean_errors(reports: list[FidelityReport]) -> dict[str, float]:
    """Average each kind of error over several reports."""
    return {name: float(np.mean([report[name] for report in reports])) for name in _ERRORS}


def compression(
    n_rows: int, n_kept: int, row_bytes: int, kept_bytes: int | None = None
) -> FidelityReport:
    """Report how many times smaller a summary is, in rows and in the bytes of its numbers alone.

    ``row_bytes`` is the size of one row of the data, and ``kept_bytes`` of one row of the summary.
    That defaults to a row of the data and a weight.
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
    """Warn that a random sample scores ``at_random``, which beats the summary's score."""
    warn(
        "poor-summary",
        f"A random sample has a better {metric} than this summary: {at_random:.3g} against "
        f"{of_summary:.3g}. Raise the size, leave out columns that do not matter, or use such a "
        "sample.",
    )
