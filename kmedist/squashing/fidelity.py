"""How far a summary is from the data that it stands for, beside a random sample of as many rows."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import special

from kmedist.cluster.execution import one_blas_thread
from kmedist.data.rows import Rows, tiles
from kmedist.errors import warn
from kmedist.features import FeatureMap, Nystrom, RandomFeatures
from kmedist.kernels import Block, Kernel, Stationary
from kmedist.kernels.gaussians import variances_of
from kmedist.squashing.sample import StratifiedSample

MOST_EXACT_ROWS = 2**16
_FEATURES, _RANDOM_SAMPLES = 2048, 5
_MOST_PAIRED_COLUMNS = 1024
_LEVELS = np.array([0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99])
ERRORS = ("mmd", "mean_error", "covariance_error", "quantile_error")


def as_bag(x: np.ndarray, weights: np.ndarray, covariances: Any = None) -> Block:
    return Block(x, weights / weights.sum(), np.array([0, len(x)]), covariances)


@dataclass(frozen=True, eq=False)
class Gauge:
    """The statistics that are compared, each a weighted sum over rows. Without ``features``, the MMD is exact.

    Every column's variance is compared, but covariances only among the ``paired`` columns, as they cost their square.
    """

    paired: np.ndarray
    center: np.ndarray
    thresholds: np.ndarray
    features: FeatureMap | None

    def sums(self, x: np.ndarray, weights: np.ndarray, covariances: Any = None) -> list[np.ndarray]:
        """The total weight; the sums of the rows, their squares and their products; the cdf's; the features'."""
        weights = weights.astype(np.float64)
        first = np.zeros(x.shape[1])
        squares = np.zeros(x.shape[1])
        products = np.zeros((len(self.paired), len(self.paired)))
        below = np.zeros(self.thresholds.shape)
        for rows in tiles(len(x), 8 * x.shape[1]):
            centred = x[rows] - self.center
            first += weights[rows] @ centred
            squares += weights[rows] @ centred**2
            if covariances is None:
                below += [weights[rows] @ (x[rows] <= threshold) for threshold in self.thresholds]
        for rows in tiles(len(x), len(self.paired)):
            centred = x[rows, self.paired] - self.center[self.paired]
            products += centred.T * weights[rows] @ centred
        if covariances is None:
            embedded = (
                self.features.sums(Block(x, weights, np.array([0, len(x)])))[0]
                if self.features
                else 0.0
            )
            return [
                weights.sum(),
                first,
                squares,
                products,
                below,
                np.asarray(embedded, np.float64),
            ]
        gaussians = Block.of_points(x, covariances)
        variances = variances_of(gaussians)
        squares += weights @ variances
        if covariances.ndim == 3:
            products += np.tensordot(weights, covariances, 1)[np.ix_(self.paired, self.paired)]
        else:
            products += np.diag(weights @ variances[:, self.paired])
        below += [
            weights @ special.ndtr((each - x + 1e-290) / np.sqrt(variances).clip(1e-300))
            for each in self.thresholds
        ]
        embedded = weights @ self.features.sums(gaussians) if self.features else np.zeros(())
        return [weights.sum(), first, squares, products, below, embedded]

    def covariance_error(
        self, sums: list[np.ndarray], full_sums: list[np.ndarray], spreads: np.ndarray
    ) -> float:
        """The largest difference between the covariances behind two ``sums``, in products of ``spreads``."""
        variances, covariances = self.central_moments(sums)
        full_variances, full_covariances = self.central_moments(full_sums)
        of_variances = (variances - full_variances) / spreads**2
        of_covariances = (covariances - full_covariances) / np.outer(
            spreads[self.paired], spreads[self.paired]
        )
        return float(max(np.abs(of_variances).max(), np.abs(of_covariances).max()))

    def central_moments(self, sums: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Every column's variance, and the covariance matrix of the paired ones."""
        mean, squares, products = (part / sums[0] for part in sums[1:4])
        return squares - mean**2, products - np.outer(mean[self.paired], mean[self.paired])


def _paired_columns(x: np.ndarray, seed: int) -> np.ndarray:
    """All the columns, or of a wide table a random choice, in which those that vary come first."""
    shuffled = np.random.default_rng([seed, 17]).permutation(x.shape[1])
    is_constant = np.ptp(x, axis=0)[shuffled] == 0
    return np.sort(shuffled[np.argsort(is_constant, kind="stable")[:_MOST_PAIRED_COLUMNS]])


def _of_block(
    gauge: Gauge, x: np.ndarray, y: np.ndarray, weights: np.ndarray, top: int
) -> list[np.ndarray]:
    return gauge.sums(x, weights)


def _against(
    shared: tuple[Kernel, Block], x: np.ndarray, y: np.ndarray, weights: np.ndarray, top: int
) -> list[Any]:
    kernel, whole = shared
    return [
        kernel.pair_sums(
            Block(x, weights.astype(np.float64), np.array([0, len(x)])), whole, "float64"
        )[0, 0]
    ]


@dataclass(frozen=True, eq=False)
class Reference:
    """The full data, as far as it is needed to judge any number of summaries."""

    kernel: Kernel
    gauge: Gauge
    sums: list[np.ndarray]
    drawn: StratifiedSample
    squared_norm: float | None

    @classmethod
    def of(
        cls,
        kernel: Kernel,
        rows: Rows,
        drawn: StratifiedSample,
        seed: int,
        most_exact: int = MOST_EXACT_ROWS,
    ) -> Self:
        is_exact, x, features = (
            drawn.is_whole and len(drawn.x) <= most_exact,
            drawn.x.astype(np.float64),
            None,
        )
        if not is_exact:
            kind = (
                RandomFeatures(_FEATURES, method="orthogonal")
                if isinstance(kernel, Stationary)
                else Nystrom()
            )
            features = kind.fit(kernel, x, drawn.weights, seed + 1, "float32")
        thresholds = np.quantile(x, _LEVELS, axis=0, weights=drawn.weights, method="inverted_cdf")
        gauge = Gauge(
            _paired_columns(x, seed),
            np.average(x, axis=0, weights=drawn.weights),
            thresholds,
            features,
        )
        sums = rows.total(_of_block, gauge, "Measuring")
        norm = (
            rows.total(_against, (kernel, as_bag(x, drawn.weights)), "Measuring the MMD")[0]
            / sums[0]
            if is_exact
            else None
        )
        return cls(kernel, gauge, sums, drawn, norm)

    def errors(
        self, x: np.ndarray, weights: np.ndarray, covariances: Any = None
    ) -> dict[str, float]:
        """Of the means, in standard deviations; of the covariances, in their products; of the cdf at nine quantiles."""
        with one_blas_thread():
            own = self.gauge.sums(x, weights, covariances)
            (mean, _, _, below, embedded), (full_mean, _, _, full_below, full_embedded) = (
                [each / sums[0] for each in sums[1:]] for sums in (own, self.sums)
            )
            if self.gauge.features is not None:
                mmd = np.linalg.norm(self.gauge.features.finish((embedded - full_embedded)[None]))
            else:
                summary, whole = (
                    as_bag(x, weights, covariances),
                    as_bag(self.drawn.x, self.drawn.weights),
                )
                within, between = (
                    self.kernel.pair_sums(each, summary, "float64")[0, 0]
                    for each in (summary, whole)
                )
                mmd = np.sqrt(max(0.0, self.squared_norm - 2 * between + within))
        variances, _ = self.gauge.central_moments(self.sums)
        spreads = np.where(np.ptp(self.drawn.x, axis=0) > 0, np.sqrt(np.abs(variances)), np.inf)
        found = (
            mmd,
            np.abs((mean - full_mean) / spreads).max(),
            self.gauge.covariance_error(own, self.sums, spreads),
            np.abs(below - full_below).max(),
        )
        return dict(zip(ERRORS, map(float, found), strict=True))

    def report(
        self, x: np.ndarray, weights: np.ndarray, seed: int, covariances: Any = None
    ) -> dict[str, Any]:
        rng, drawn = np.random.default_rng([seed, 11]), self.drawn
        # Equal weights allow the fairer rival, which takes no row twice.
        options = (
            {"p": drawn.weights / drawn.weights.sum()}
            if np.ptp(drawn.weights)
            else {"replace": len(x) > len(drawn.x)}
        )
        samples = (
            drawn.x[rng.choice(len(drawn.x), len(x), **options)] for _ in range(_RANDOM_SAMPLES)
        )
        return {
            "mmd_kind": "estimated" if self.squared_norm is None else "exact",
            **self.errors(x, weights, covariances),
            "random_sample": mean_errors([self.errors(each, np.ones(len(x))) for each in samples]),
        }


def mean_errors(reports: list[dict[str, Any]]) -> dict[str, float]:
    return {name: float(np.mean([each[name] for each in reports])) for name in ERRORS}


def compression(n_rows: int, n_kept: int, row_bytes: int, kept_bytes: int) -> dict[str, Any]:
    """In bytes, of the numbers alone. ``kept_bytes`` is for one kept row, with its weight."""
    ratios = {
        "compression_rows": n_rows / n_kept,
        "compression_bytes": n_rows * row_bytes / (n_kept * kept_bytes),
    }
    return {"n_rows": int(n_rows), "n_kept": int(n_kept), **ratios}


def warn_of_poor_summary(name: str, own: float, at_random: float) -> None:
    warn(
        "poor-summary",
        f"A random sample has a better {name} than this summary: {at_random:.3g} against {own:.3g}. "
        "Raise the size, leave out columns that do not matter, or use such a sample.",
    )
