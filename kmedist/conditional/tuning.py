"""Choosing hyperparameters on held-out rows, and calibrating intervals on the same rows.

The hyperparameters are the penalties, whether to detrend, the neighbours' metric and the
bandwidths.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product

import numpy as np
from scipy import stats

from kmedist.conditional.atoms import assign_to_atoms
from kmedist.conditional.basis import Basis
from kmedist.conditional.fit_options import FitOptions
from kmedist.conditional.machine import COVERAGES
from kmedist.conditional.neighbours import NeighbourMetric, blended_neighbours, fit_metric, optimism
from kmedist.conditional.readout import Correction, Readout, Statistic, central_interval
from kmedist.conditional.regression import InMemoryRegression, Regression, StreamedRegression
from kmedist.data.rows import Rows, tiles
from kmedist.kernels import Kernel
from kmedist.kernels.lengthscale import column_spreads
from kmedist.kernels.weighted_sample import WeightedSample
from kmedist.solvers.lengthscale_search import as_steps, cdf_steps

# For each fold, the positions of the rows that train and of those that are held out.
RowSplits = list[tuple[np.ndarray, np.ndarray]]

# The levels of the quantiles that the pinball loss scores.
PINBALL_LEVELS = np.arange(1, 20) / 20

# Steps of the penalty, in decades.
_ROUGH_STEPS = (1.0,)
_FINE_STEPS = (1.0, 0.5)
# Losses within this share of each other are alike.
_FLAT = 1e-3
_MAX_DENSITY_ROWS = 1000
# Responses are discrete if at most this share of them differ.
_DISCRETE_SHARE = 0.1
_MIN_METRIC_ROWS = 100
# Neighbours make queries slower, so they must take this share off the loss.
_MIN_GAIN = 0.002


@dataclass(frozen=True, eq=False)
class Hyperparameters:
    """What validation chose, and its held-out loss.

    Penalties are nε in units of the mean weight, which carries over from a sample to all the rows.
    Without a ``trend_penalty``, y is not detrended. ``bandwidths`` is (k,), and ``margins`` is
    (coverages, k).
    """

    penalty: float
    trend_penalty: float | None
    loss: float = np.inf
    bandwidths: np.ndarray | None = None
    margins: np.ndarray | None = None
    # That of ``Neighbours``, if they help.
    neighbour_metric: NeighbourMetric | None = None

    def penalties(self, mean_weight: float) -> tuple[float, float | None]:
        """Give the penalty and the trend's penalty for rows with this mean weight."""
        if self.trend_penalty is None:
            return self.penalty * mean_weight, None
        return self.penalty * mean_weight, self.trend_penalty * mean_weight


class _Fold:
    """A regression on one fold's training rows, which predicts its test rows at any penalties."""

    def __init__(self, kernel: Kernel, train: Rows, test: Rows, options: FitOptions) -> None:
        basis = Basis.fitted(kernel, train.x, train.weights, options)
        self._regression: Regression
        if options.is_in_memory:
            self._regression = InMemoryRegression(train, basis)
        else:
            self._regression = StreamedRegression(
                train, basis, train.summary(), train, many_penalties=True
            )
        self.test = test
        self.n_training_rows = len(train)
        self._train = train
        self._corrections: dict[float | None, Correction | None] = {}
        self._mean_weight = train.weights.mean()
        self._normalize = options.normalize
        self._test_features = basis(test.x) @ self._regression.projection
        self._targets = cache(self._regression.targets)

    def trend_errors(self, penalty: float) -> np.ndarray:
        """Compute the held-out rows' residuals from the trend, as (rows, k)."""
        regression = self._regression
        coef = regression.system.solve(regression.trend_moments, penalty * self._mean_weight)
        return self.test.y - regression.summary.mean - self._test_features @ coef

    def apply(
        self, choice: Hyperparameters, statistic: Statistic, max_rows: int | None = None
    ) -> np.ndarray:
        """Compute ``statistic(sample, y)`` for the held-out rows, or for the first ``max_rows``."""
        penalty, trend_penalty = choice.penalties(self._mean_weight)
        features = self._test_features[:max_rows]
        y = self.test.y[:max_rows]
        targets = self._targets(trend_penalty)
        readout = Readout.from_regression(
            self._regression, targets, penalty, trend_penalty, self._normalize, features
        )
        is_unsupported = np.zeros(len(y), bool)
        correction = self._correction(choice)
        parts = []
        for rows in tiles(len(y), readout.coef.shape[1]):
            rows = slice(rows.start, min(rows.stop, len(y)))
            inputs = (features[rows], is_unsupported[rows], statistic, y[rows])
            part = None if correction is None else correction.take(rows)
            parts.append(readout.apply(*inputs, correction=part))
        return np.concatenate(parts)

    def _correction(self, choice: Hyperparameters) -> Correction | None:
        """Make the held-out rows' correction by neighbours, on the whitened features.

        It is cached by the trend's penalty alone, since a fold is only ever given one metric.
        """
        if choice.neighbour_metric is None:
            return None
        _, trend_penalty = choice.penalties(self._mean_weight)
        if trend_penalty not in self._corrections:
            y = self._targets(trend_penalty).sample_values
            assert y is not None
            made = blended_neighbours(replace(self._train, y=y), choice.neighbour_metric)
            correction = None
            if made is not None:
                neighbours, _ = made
                correction = neighbours.correction(self.test.x, self._regression.basis)
                correction = correction._replace(
                    values=correction.values @ self._regression.projection
                )
            self._corrections[trend_penalty] = correction
        return self._corrections[trend_penalty]

    def neighbour_metric(self, choice: Hyperparameters) -> NeighbourMetric | None:
        """Fit the metric under which the training rows' errors best predict the held-out rows'.

        A row's error is its own cdf, which is one step, less the fitted cdf, at some thresholds.
        """
        regression = self._regression
        train = self._train
        penalty, trend_penalty = choice.penalties(self._mean_weight)
        targets = self._targets(trend_penalty)
        y = targets.sample_values
        assert y is not None
        test_y = self.test.y
        if choice.trend_penalty is not None:
            test_y = self.trend_errors(choice.trend_penalty)
        atom_steps = as_steps(targets.atoms.values, *cdf_steps(y))

        def steps_of(values: np.ndarray) -> np.ndarray:
            return assign_to_atoms(targets.atoms, values, np.ones(len(values))).T @ atom_steps

        # Centred, so that a row whose weights fall short of 1 is not taken to lie high.
        atom_steps -= steps_of(y).mean(axis=0)
        coef = regression.system.solve(targets.moments @ atom_steps, penalty)
        on_basis = regression.projection @ coef
        parts = tiles(len(train), len(on_basis))
        fitted = np.concatenate([regression.basis(train.x[rows]) @ on_basis for rows in parts])
        test_errors = steps_of(test_y) - self._test_features @ coef
        # From equal units, idle columns would pick the neighbours and hide the useful ones.
        units = regression.basis.kernel.column_units(train.x)
        return fit_metric(replace(train, y=y), steps_of(y) - fitted, self.test, test_errors, units)


def screen_kernel(
    kernel: Kernel, sample: Rows, splits: RowSplits, options: FitOptions, n_rows: int
) -> Hyperparameters:
    """Choose rough penalties for one kernel. The arguments are as for ``validate_kernel``."""
    return _PenaltySearch(kernel, sample, splits, options, n_rows).best(None, _ROUGH_STEPS)


def validate_kernel(
    kernel: Kernel,
    start: Hyperparameters | None,
    sample: Rows,
    splits: RowSplits,
    options: FitOptions,
    n_rows: int,
) -> Hyperparameters:
    """Choose all the hyperparameters for one kernel, on the ``splits`` of a sample.

    ``start`` is the result of any screening, and ``n_rows`` is the number of rows in the final fit.
    """
    search = _PenaltySearch(kernel, sample, splits, options, n_rows)
    folds = search.folds
    best = search.best(start, _FINE_STEPS)
    if options.tries_neighbours and not options.is_in_memory:
        best = _try_neighbours(folds, search.spreads, best)
    bandwidths = _choose_bandwidths(folds, best, search.spreads)
    return replace(best, bandwidths=bandwidths, margins=_conformal_margins(folds, best))


def recalibrate_margins(
    kernels: list[Kernel],
    choice: Hyperparameters,
    sample: Rows,
    splits: RowSplits,
    options: FitOptions,
) -> np.ndarray:
    """Compute a choice's conformal margins again, with a kernel of its own for each split."""
    folds = [
        _Fold(kernel, sample.take(train), sample.take(test), options)
        for kernel, (train, test) in zip(kernels, splits, strict=True)
    ]
    return _conformal_margins(folds, choice)


def _try_neighbours(
    folds: list[_Fold], spreads: np.ndarray, choice: Hyperparameters
) -> Hyperparameters:
    """Add a correction by neighbours to a choice, if that clearly lowers the held-out loss."""
    fold = folds[0]
    if min(len(fold.test), *(each.n_training_rows for each in folds)) < _MIN_METRIC_ROWS:
        return choice
    corrected = replace(choice, neighbour_metric=fold.neighbour_metric(choice))
    if corrected.neighbour_metric is None:
        return choice
    loss = _held_out_loss(folds, spreads, corrected) * (1 + optimism(fold.test))
    return replace(corrected, loss=loss) if loss < (1 - _MIN_GAIN) * choice.loss else choice


class _PenaltySearch:
    """The search for one kernel's penalties, by their held-out losses."""

    def __init__(
        self, kernel: Kernel, sample: Rows, splits: RowSplits, options: FitOptions, n_rows: int
    ) -> None:
        self.folds = [
            _Fold(kernel, sample.take(train), sample.take(test), options) for train, test in splits
        ]
        self.spreads = column_spreads(sample.y, sample.weights)
        self._scale = float(kernel.diagonal(sample.x[:64]).mean()) or 1.0
        self._options = options
        self._n_rows = n_rows

    def best(self, start: Hyperparameters | None, steps: Sequence[float]) -> Hyperparameters:
        """Choose the penalty, and whether to detrend. A ``start`` settles the latter."""
        detrend = self._options.detrend if start is None else start.trend_penalty is not None
        choices = []
        if detrend is not True:
            first = self._scale / 10 if start is None else start.penalty
            choices.append(self._choice(None, first, steps))
        if detrend is not False:
            trend_loss = partial(_trend_loss, self.folds, self.spreads)
            _, trend_penalty = self._descend(trend_loss, self._scale / 10, _FINE_STEPS, patience=2)
            first = self._scale if start is None else start.penalty
            choices.append(self._choice(trend_penalty, first, steps))
        return min(choices, key=lambda choice: choice.loss)

    def _choice(
        self, trend_penalty: float | None, start: float, steps: Sequence[float]
    ) -> Hyperparameters:
        """Search for the atoms' penalty from ``start``, with the trend's penalty held fixed."""

        def loss_at(penalty: float) -> float:
            return _held_out_loss(self.folds, self.spreads, Hyperparameters(penalty, trend_penalty))

        loss, penalty = self._descend(loss_at, start, steps, patience=1)
        return Hyperparameters(penalty, trend_penalty, loss)

    def _descend(
        self, loss: Callable[[float], float], start: float, steps: Sequence[float], patience: int
    ) -> tuple[float, float]:
        """Minimise a loss over the penalty, unless the user gave that. Return (loss, penalty).

        With each size of step, in decades, the search goes outwards from the best penalty so far.
        It turns round once the loss has risen ``patience`` times, or has been flat twice.
        """
        if self._options.regularization is not None:
            penalty = self._options.regularization * self._n_rows
            return loss(penalty), penalty
        lowest = np.log10(self._scale * 1e-8 / start)
        highest = np.log10(self._scale * 100 * self._n_rows / start)
        loss_at = cache(lambda power: loss(start * 10**power))
        best = 0.0
        for step, sign in product(steps, (1, -1)):
            power = best + sign * step
            misses = 0.0
            while misses < patience and lowest <= power <= highest:
                ratio = loss_at(power) / loss_at(best) if loss_at(best) else np.inf
                if ratio < 1 - _FLAT:
                    misses = 0
                elif ratio < 1 + _FLAT:
                    misses += patience / 2
                else:
                    misses += 1
                if ratio < 1:
                    best = power
                power += sign * step
        return loss_at(best), start * 10**best


def _held_out_loss(folds: list[_Fold], spreads: np.ndarray, choice: Hyperparameters) -> float:
    """Compute the held-out pinball loss, with each response in units of its spread."""

    def losses(sample: WeightedSample, y: np.ndarray) -> np.ndarray:
        return pinball_loss(y, sample.quantile(PINBALL_LEVELS)) / spreads

    return _mean_loss(folds, [fold.apply(choice, losses) for fold in folds])


def _trend_loss(folds: list[_Fold], spreads: np.ndarray, penalty: float) -> float:
    """Compute the trend's held-out squared error, with each response in units of its spread."""
    return _mean_loss(folds, [(fold.trend_errors(penalty) / spreads) ** 2 for fold in folds])


def _mean_loss(folds: list[_Fold], losses: list[np.ndarray]) -> float:
    """Average each fold's (held-out rows, k) losses, by the rows' weights."""
    weights = np.concatenate([fold.test.weights for fold in folds])
    return float(np.average(np.concatenate(losses).mean(axis=1), weights=weights))


def _choose_bandwidths(
    folds: list[_Fold], choice: Hyperparameters, spreads: np.ndarray
) -> np.ndarray:
    """Choose the (k,) bandwidths by the log score of the held-out densities."""
    max_rows = _MAX_DENSITY_ROWS // len(folds)

    def held_out(statistic: Statistic) -> np.ndarray:
        return np.concatenate([fold.apply(choice, statistic, max_rows) for fold in folds])

    y = np.concatenate([fold.test.y[:max_rows] for fold in folds])
    weights = np.concatenate([fold.test.weights[:max_rows] for fold in folds])
    errors = held_out(lambda sample, y: y - sample.mean())
    units = np.maximum(np.abs(errors).mean(axis=0), 1e-6 * spreads)
    candidates = units * 2.0 ** np.arange(-5, 1.5, 0.5)[:, None]

    # Repeated values would reward ever narrower spikes. Gaps set a floor; where they are many and
    # fine, as beside a heap at zero, that is too low, and so each value counts once.
    gaps = [np.median(np.diff(np.unique(column))) if np.ptp(column) else 0 for column in y.T]
    candidates = np.maximum(candidates, np.minimum(np.array(gaps) / 2, units))
    _, value_of_row, counts = np.unique(y, axis=0, return_inverse=True, return_counts=True)
    if len(counts) > _DISCRETE_SHARE * len(y):
        weights = weights / counts[value_of_row.ravel()]

    def densities(sample: WeightedSample, y: np.ndarray) -> np.ndarray:
        return np.stack([sample.density(y, bandwidths) for bandwidths in candidates], axis=1)

    # A floor on the density keeps one stray row from deciding.
    floor = 1e-3 ** (len(units) ** 0.5)
    log_densities = np.log(np.maximum(held_out(densities) * units.prod(), 0) + floor)
    return candidates[np.argmax(weights @ log_densities)]


def _conformal_margins(folds: list[_Fold], choice: Hyperparameters) -> np.ndarray:
    """Find what to add at each end of an interval for each of ``COVERAGES``, as (coverages, k).

    This is conformalised quantile regression: a row's nonconformity score is its distance outside
    its interval. A margin is infinite if the held-out rows are too few for its coverage.
    """

    def distances_outside(sample: WeightedSample, y: np.ndarray) -> np.ndarray:
        low, high = central_interval(sample, COVERAGES)
        return np.maximum(low - y[:, None], y[:, None] - high)

    distances = np.concatenate([fold.apply(choice, distances_outside) for fold in folds])
    weights = np.concatenate([fold.test.weights for fold in folds])
    levels = COVERAGES * (1 + 1 / _effective_size(folds, choice))
    margins = np.full(distances.shape[1:], np.inf)
    for i in np.flatnonzero(levels <= 1):
        margins[i] = np.quantile(
            distances[:, i], levels[i], axis=0, weights=weights, method="inverted_cdf"
        )
    return margins


def _effective_size(folds: list[_Fold], choice: Hyperparameters) -> float:
    """Count the independent rows that the held-out ones are worth.

    A group's rows count as one row in so far as their errors are alike.
    """
    shares = np.concatenate([fold.test.weights for fold in folds])
    shares = shares / shares.sum()
    if folds[0].test.groups is None:
        return 1 / (shares @ shares)

    def errors(sample: WeightedSample, y: np.ndarray) -> np.ndarray:
        return y - sample.quantile(np.array([0.5]))[:, 0]

    _, groups = np.unique(np.concatenate([fold.test.groups for fold in folds]), return_inverse=True)
    group_shares = np.bincount(groups, shares)
    ranks = stats.rankdata(np.concatenate([fold.apply(choice, errors) for fold in folds]), axis=0)
    # The share of the ranks' variance that lies between groups, for the response with the most.
    likeness = 0.0
    for column in (ranks - shares @ ranks).T:
        between = np.square(np.bincount(groups, shares * column)) @ (1 / group_shares)
        likeness = max(likeness, float(between / (shares @ column**2 or 1.0)))
    return 1 / (likeness * group_shares @ group_shares + (1 - likeness) * shares @ shares)


def pinball_loss(y: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """Average the pinball loss over ``PINBALL_LEVELS``, which gives about half the CRPS.

    ``y`` is (n, k), ``quantiles`` is (n, levels, k), and the result is (n, k).
    """
    errors = y[:, None] - quantiles
    return np.maximum(
        PINBALL_LEVELS[:, None] * errors, (PINBALL_LEVELS[:, None] - 1) * errors
    ).mean(axis=1)
