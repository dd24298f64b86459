"""Choosing the penalty, detrending and bandwidths on held-out rows, and calibrating intervals."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product

import numpy as np
from scipy import stats

from kmedist.conditional.basis import Basis
from kmedist.conditional.bins import assign_to_atoms
from kmedist.conditional.designs import Design, LargeDesign, SmallDesign
from kmedist.conditional.neighbours import Metric, blended_neighbours, fit_metric, flattery
from kmedist.conditional.options import FitOptions
from kmedist.conditional.readout import Correction, Readout, Statistic
from kmedist.conditional.scores import COVERAGES, LEVELS, central_interval, pinball
from kmedist.data.rows import Rows, tiles
from kmedist.kernels import Kernel
from kmedist.kernels.lengthscale import column_spreads
from kmedist.kernels.weighted_sample import WeightedSample
from kmedist.solvers.lengthscale_search import as_steps, cdf_steps

# For each fold, the positions of the rows that train and of those that are held out.
RowSplits = list[tuple[np.ndarray, np.ndarray]]

# Steps of the penalty, in decades.
_ROUGH_STEPS = (1.0,)
_FINE_STEPS = (1.0, 0.5)
# Losses within this share of each other are alike.
_FLAT = 1e-3
_MOST_DENSITY_ROWS = 1000
# Responses are discrete if at most this share of them differ.
_DISCRETE = 0.1
_FEWEST_METRIC_ROWS = 100
# Neighbours make queries slower, so they must take this share off the loss.
_LEAST_GAIN = 0.002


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
    # That of ``Neighbours``, if they help.
    neighbour_metric: Metric | None = None

    def penalties(self, mean_weight: float) -> tuple[float, float | None]:
        """The penalty and the trend's, for rows with this mean weight."""
        if self.trend_penalty is None:
            return self.penalty * mean_weight, None
        return self.penalty * mean_weight, self.trend_penalty * mean_weight


class _Fold:
    """A design on some rows, which predicts the held-out ones at any penalties."""

    def __init__(self, kernel: Kernel, train: Rows, test: Rows, options: FitOptions) -> None:
        basis = Basis.fitted(kernel, train.x, train.weights, options)
        self._design: Design
        if options.is_small:
            self._design = SmallDesign(train, basis)
        else:
            self._design = LargeDesign(train, basis, train.summary(), train, many_penalties=True)
        self.test = test
        self.n_training_rows = len(train)
        self._train = train
        self._corrections: dict[float | None, Correction | None] = {}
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
        correction = self._correction(choice)
        parts = []
        for rows in tiles(len(y), readout.coef.shape[1]):
            rows = slice(rows.start, min(rows.stop, len(y)))
            inputs = (features[rows], is_unsupported[rows], statistic, y[rows])
            part = None if correction is None else correction.take(rows)
            parts.append(readout.apply(*inputs, correction=part))
        return np.concatenate(parts)

    def _correction(self, choice: Hyperparameters) -> Correction | None:
        """The held-out rows' correction, on the design's features. A fold has only one metric."""
        if choice.neighbour_metric is None:
            return None
        _, trend_penalty = choice.penalties(self._mean_weight)
        if trend_penalty not in self._corrections:
            y = self._response(trend_penalty).sample_values
            assert y is not None
            made = blended_neighbours(replace(self._train, y=y), choice.neighbour_metric)
            correction = None
            if made is not None:
                neighbours, _ = made
                correction = neighbours.correction(self.test.x, self._design.basis)
                correction = correction._replace(values=correction.values @ self._design.projection)
            self._corrections[trend_penalty] = correction
        return self._corrections[trend_penalty]

    def neighbour_metric(self, choice: Hyperparameters) -> Metric | None:
        """The metric under which the training rows' errors best predict the held-out rows'.

        A row's error is its own cdf, which is one step, less the fitted one, at some quantiles.
        """
        design = self._design
        train = self._train
        penalty, trend_penalty = choice.penalties(self._mean_weight)
        response = self._response(trend_penalty)
        y = response.sample_values
        assert y is not None
        test_y = self.test.y
        if choice.trend_penalty is not None:
            test_y = self.trend_errors(choice.trend_penalty)
        atom_steps = as_steps(response.atoms.values, *cdf_steps(y))

        def steps_of(values: np.ndarray) -> np.ndarray:
            return assign_to_atoms(response.atoms, values, np.ones(len(values))).T @ atom_steps

        # Centred, so that a row whose weights fall short of 1 is not taken to lie high.
        atom_steps -= steps_of(y).mean(axis=0)
        coef = design.solved(response.moments @ atom_steps, penalty)
        on_basis = design.projection @ coef
        parts = tiles(len(train), len(on_basis))
        fitted = np.concatenate([design.basis(train.x[rows]) @ on_basis for rows in parts])
        test_errors = steps_of(test_y) - self._test_features @ coef
        # From equal units, idle columns would pick the neighbours and hide the useful ones.
        units = design.basis.kernel.column_units(train.x)
        return fit_metric(replace(train, y=y), steps_of(y) - fitted, self.test, test_errors, units)


def screen(
    kernel: Kernel, sample: Rows, splits: RowSplits, options: FitOptions, n_rows: int
) -> Hyperparameters:
    """Rough penalties for one kernel, and their loss."""
    return _PenaltySearch(kernel, sample, splits, options, n_rows).best(None, _ROUGH_STEPS)


def validate(
    kernel: Kernel,
    start: Hyperparameters | None,
    sample: Rows,
    splits: RowSplits,
    options: FitOptions,
    n_rows: int,
) -> Hyperparameters:
    """The best choice for one kernel. ``n_rows`` is the number that the final fit will have.

    ``start`` is the result of any screening.
    """
    search = _PenaltySearch(kernel, sample, splits, options, n_rows)
    folds = search.folds
    best = search.best(start, _FINE_STEPS)
    if options.tries_neighbours and not options.is_small:
        best = _with_any_neighbours(folds, search.spreads, best)
    bandwidths = _bandwidths(folds, best, search.spreads)
    return replace(best, bandwidths=bandwidths, margins=_margins(folds, best))


def margins_under(
    kernels: list[Kernel],
    choice: Hyperparameters,
    sample: Rows,
    splits: RowSplits,
    options: FitOptions,
) -> np.ndarray:
    """Calibrate a choice's intervals with a kernel of its own for each split."""
    folds = [
        _Fold(kernel, sample.take(train), sample.take(test), options)
        for kernel, (train, test) in zip(kernels, splits, strict=True)
    ]
    return _margins(folds, choice)


def _with_any_neighbours(
    folds: list[_Fold], spreads: np.ndarray, choice: Hyperparameters
) -> Hyperparameters:
    """The choice with a correction by neighbours, if that clearly lowers the held-out loss."""
    fold = folds[0]
    if min(len(fold.test), *(each.n_training_rows for each in folds)) < _FEWEST_METRIC_ROWS:
        return choice
    corrected = replace(choice, neighbour_metric=fold.neighbour_metric(choice))
    if corrected.neighbour_metric is None:
        return choice
    loss = _pinball_loss(folds, spreads, corrected) * (1 + flattery(fold.test))
    return replace(corrected, loss=loss) if loss < (1 - _LEAST_GAIN) * choice.loss else choice


class _PenaltySearch:
    """The held-out losses of one kernel, as functions of its penalties."""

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
        """The penalty, and that of a trend if detrending helps. A ``start`` settles the latter."""
        detrend = self._options.detrend if start is None else start.trend_penalty is not None
        choices = []
        if detrend is not True:
            choices.append(self._choice(None, start.penalty if start else self._scale / 10, steps))
        if detrend is not False:
            trend_loss = partial(_trend_loss, self.folds, self.spreads)
            _, trend_penalty = self._descend(trend_loss, self._scale / 10, _FINE_STEPS, patience=2)
            choices.append(
                self._choice(trend_penalty, start.penalty if start else self._scale, steps)
            )
        return min(choices, key=lambda choice: choice.loss)

    def _choice(
        self, trend_penalty: float | None, start: float, steps: Sequence[float]
    ) -> Hyperparameters:
        def loss_at(penalty: float) -> float:
            return _pinball_loss(self.folds, self.spreads, Hyperparameters(penalty, trend_penalty))

        loss, penalty = self._descend(loss_at, start, steps, patience=1)
        return Hyperparameters(penalty, trend_penalty, loss)

    def _descend(
        self, loss: Callable[[float], float], start: float, steps: Sequence[float], patience: int
    ) -> tuple[float, float]:
        """The least loss and its penalty, unless that was given.

        With each size of step, in decades, the search goes outwards from the best so far. It turns
        round once the loss has risen ``patience`` times, or has been flat twice.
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
                else:
                    misses += patience / 2 if ratio < 1 + _FLAT else 1
                if ratio < 1:
                    best = power
                power += sign * step
        return loss_at(best), start * 10**best


def _pinball_loss(folds: list[_Fold], spreads: np.ndarray, choice: Hyperparameters) -> float:
    """The held-out pinball loss, with each response in units of its spread."""

    def losses(sample: WeightedSample, y: np.ndarray) -> np.ndarray:
        return pinball(y, sample.quantile(LEVELS)) / spreads

    return _mean_loss(folds, [fold.apply(choice, losses) for fold in folds])


def _trend_loss(folds: list[_Fold], spreads: np.ndarray, penalty: float) -> float:
    """The trend's held-out squared error, with each response in units of its spread."""
    return _mean_loss(folds, [(fold.trend_errors(penalty) / spreads) ** 2 for fold in folds])


def _mean_loss(folds: list[_Fold], losses: list[np.ndarray]) -> float:
    """The weighted mean of each fold's losses, which are (held-out rows, responses)."""
    weights = np.concatenate([fold.test.weights for fold in folds])
    return float(np.average(np.concatenate(losses).mean(axis=1), weights=weights))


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
