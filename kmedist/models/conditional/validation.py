"""Choosing the penalty, detrending and bandwidths on held-out rows, and calibrating intervals."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from kmedist.data.rows import Rows, tiles
from kmedist.kernels import Kernel
from kmedist.kernels.lengthscale import column_spreads
from kmedist.kernels.weighted_sample import WeightedSample
from kmedist.models.conditional.basis import Basis
from kmedist.models.conditional.designs import Design, LargeDesign, SmallDesign
from kmedist.models.conditional.options import FitOptions
from kmedist.models.conditional.readout import Readout, Statistic
from kmedist.models.conditional.scores import COVERAGES, LEVELS, central_interval, pinball

# For each fold, the positions of the rows that train and of those that are held out.
RowSplits = list[tuple[np.ndarray, np.ndarray]]

_MOST_DENSITY_ROWS = 1000
# Responses are discrete if at most this share of them differ.
_DISCRETE = 0.1


@dataclass(frozen=True, eq=False)
class Hyperparameters:
    """What validation chose, and its held-out loss. Without a trend penalty, y is not detrended.

    Penalties are nε in units of the mean weight, which carries over from a sample to all the rows.
    """

    penalty: float
    trend_penalty: float | None
    loss: float = np.inf
    bandwidths: np.ndarray | None = None
    margins: np.ndarray | None = None

    def penalties(self, mean_weight: float) -> tuple[float, float | None]:
        """The penalty and the trend's, for rows with this mean weight."""
        if self.trend_penalty is None:
            return self.penalty * mean_weight, None
        return self.penalty * mean_weight, self.trend_penalty * mean_weight


class _Fold:
    """A design on some rows, which predicts the held-out ones at any penalties."""

    def __init__(self, kernel: Kernel, train: Rows, test: Rows, options: FitOptions) -> None:
        basis = Basis.fitted(
            kernel, options.features, train.x, train.weights, options.seed, options.dtype
        )
        self._design: Design
        if options.is_small:
            self._design = SmallDesign(train, basis)
        else:
            self._design = LargeDesign(train, basis, train.summary(), train)
        self.test = test
        self._mean_weight = train.weights.mean()
        self._normalize = options.normalize
        self._test_features = basis(test.x) @ self._design.projection
        self._response = cache(self._design.response)

    def trend_errors(self, penalty: float) -> np.ndarray:
        """The held-out rows' residuals from the trend."""
        design = self._design
        coef = design.solved(design.trend_moments, penalty * self._mean_weight)
        return self.test.y - design.summary.mean - self._test_features @ coef

    def apply(
        self, choice: Hyperparameters, statistic: Statistic, most_rows: int | None = None
    ) -> np.ndarray:
        """``statistic(sample, y)`` for the held-out rows, or for the first so many."""
        penalty, trend_penalty = choice.penalties(self._mean_weight)
        features = self._test_features[:most_rows]
        y = self.test.y[:most_rows]
        response = self._response(trend_penalty)
        readout = Readout.of(
            self._design, response, penalty, trend_penalty, self._normalize, features
        )
        is_unsupported = np.zeros(len(y), bool)
        return np.concatenate(
            [
                readout.apply(features[rows], is_unsupported[rows], statistic, y[rows])
                for rows in tiles(len(y), readout.coef.shape[1])
            ]
        )


def validate(
    kernel: Kernel,
    sample: Rows,
    splits: RowSplits,
    options: FitOptions,
    n_rows: int,
    penalties_only: bool = False,
) -> Hyperparameters:
    """The best choice for one kernel. ``n_rows`` is the number that the final fit will have."""
    folds = [
        _Fold(kernel, sample.take(train), sample.take(test), options) for train, test in splits
    ]
    spreads = column_spreads(sample.y, sample.weights)
    kernel_scale = float(kernel.diagonal(sample.x[:64]).mean()) or 1.0

    def best_penalty(loss: Callable[[float], float], start: float) -> tuple[float, float]:
        if options.regularization is None:
            return _descend(loss, start, kernel_scale * 1e-8, kernel_scale * 100 * n_rows)
        penalty = options.regularization * n_rows
        return loss(penalty), penalty

    def best_choice(trend_penalty: float | None, start: float) -> Hyperparameters:
        loss, penalty = best_penalty(partial(_pinball_loss, folds, spreads, trend_penalty), start)
        return Hyperparameters(penalty, trend_penalty, loss)

    choices = []
    if options.detrend is not True:
        choices.append(best_choice(None, kernel_scale / 10))
    if options.detrend is not False:
        _, trend_penalty = best_penalty(partial(_trend_loss, folds, spreads), kernel_scale / 10)
        choices.append(best_choice(trend_penalty, kernel_scale))
    best = min(choices, key=lambda choice: choice.loss)
    if penalties_only:
        return best
    return replace(
        best, bandwidths=_bandwidths(folds, best, spreads), margins=_margins(folds, best)
    )


def _pinball_loss(
    folds: list[_Fold], spreads: np.ndarray, trend_penalty: float | None, penalty: float
) -> float:
    """The held-out pinball loss, with each response in units of its spread."""

    def losses(sample: WeightedSample, y: np.ndarray) -> np.ndarray:
        return pinball(y, sample.quantile(LEVELS)) / spreads

    choice = Hyperparameters(penalty, trend_penalty)
    return _mean_loss(folds, [fold.apply(choice, losses) for fold in folds])


def _trend_loss(folds: list[_Fold], spreads: np.ndarray, penalty: float) -> float:
    """The trend's held-out squared error, with each response in units of its spread."""
    return _mean_loss(folds, [(fold.trend_errors(penalty) / spreads) ** 2 for fold in folds])


def _mean_loss(folds: list[_Fold], losses: list[np.ndarray]) -> float:
    """The weighted mean of each fold's losses, which are (held-out rows, responses)."""
    weights = np.concatenate([fold.test.weights for fold in folds])
    return float(np.average(np.concatenate(losses).mean(axis=1), weights=weights))


def _descend(
    loss: Callable[[float], float], start: float, low: float, high: float
) -> tuple[float, float]:
    """The least loss, and the penalty between ``low`` and ``high`` that gives it.

    The search goes outwards by decades until two in turn bring nothing, then by half a decade.
    """
    losses = {start: loss(start)}
    for factor in (10, 0.1):
        penalty = start * factor
        misses = 0
        while misses < 2 and low <= penalty <= high:
            least = min(losses.values())
            losses[penalty] = loss(penalty)
            misses = 0 if losses[penalty] < least * (1 - 1e-4) else misses + 1
            penalty *= factor
    best = min(losses, key=losses.__getitem__)
    for penalty in (best * 10**0.5, best / 10**0.5):
        losses[penalty] = loss(penalty)
    return min((value, penalty) for penalty, value in losses.items())


def _bandwidths(folds: list[_Fold], choice: Hyperparameters, spreads: np.ndarray) -> np.ndarray:
    """Each response's bandwidth, chosen by the log score of the held-out densities."""
    most_rows = _MOST_DENSITY_ROWS // len(folds)

    def held_out(statistic: Statistic) -> np.ndarray:
        return np.concatenate([fold.apply(choice, statistic, most_rows) for fold in folds])

    y = np.concatenate([fold.test.y[:most_rows] for fold in folds])
    weights = np.concatenate([fold.test.weights[:most_rows] for fold in folds])
    errors = held_out(lambda sample, y: y - sample.mean())
    units = np.maximum(np.abs(errors).mean(axis=0), 1e-6 * spreads)
    candidates = units * 2.0 ** np.arange(-5, 1.5, 0.5)[:, None]

    # Repeated values would reward ever narrower spikes. Gaps set a floor; where they are many and
    # fine, as beside a heap at zero, that is too low, and so each value counts once.
    gaps = [np.median(np.diff(np.unique(column))) if np.ptp(column) else 0 for column in y.T]
    candidates = np.maximum(candidates, np.minimum(np.array(gaps) / 2, units))
    _, value_of_row, counts = np.unique(y, axis=0, return_inverse=True, return_counts=True)
    if len(counts) > _DISCRETE * len(y):
        weights = weights / counts[value_of_row.ravel()]

    def densities(sample: WeightedSample, y: np.ndarray) -> np.ndarray:
        return np.stack([sample.density(y, bandwidths) for bandwidths in candidates], axis=1)

    # A floor on the density keeps one stray row from deciding.
    floor = 1e-3 ** (len(units) ** 0.5)
    log_densities = np.log(np.maximum(held_out(densities) * units.prod(), 0) + floor)
    return candidates[np.argmax(weights @ log_densities)]


def _margins(folds: list[_Fold], choice: Hyperparameters) -> np.ndarray:
    """What to add at each end of an interval for each of ``COVERAGES``, as (coverages, responses).

    This is conformalised quantile regression. A margin is infinite if the rows are too few for it.
    """

    def distances_outside(sample: WeightedSample, y: np.ndarray) -> np.ndarray:
        low, high = central_interval(sample, COVERAGES)
        return np.maximum(low - y[:, None], y[:, None] - high)

    distances = np.concatenate([fold.apply(choice, distances_outside) for fold in folds])
    weights = np.concatenate([fold.test.weights for fold in folds])
    levels = COVERAGES * (1 + weights @ weights / weights.sum() ** 2)
    margins = np.full(distances.shape[1:], np.inf)
    for i in np.flatnonzero(levels <= 1):
        margins[i] = np.quantile(
            distances[:, i], levels[i], axis=0, weights=weights, method="inverted_cdf"
        )
    return margins
