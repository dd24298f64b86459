"""Choosing the penalty, detrending and the bandwidth by proper scores on held-out rows, and calibrating intervals."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from kmedist.data.rows import Rows, tiles
from kmedist.features import FeatureMap
from kmedist.kernels import Kernel
from kmedist.kernels.lengthscale import column_spreads
from kmedist.kernels.weighted_sample import WeightedSample
from kmedist.models.conditional.basis import Basis
from kmedist.models.conditional.designs import Design, LargeDesign, SmallDesign
from kmedist.models.conditional.machine import Readout

LEVELS = np.arange(1, 20) / 20
COVERAGES = np.r_[np.arange(1, 100) / 100, 0.995, 0.999]
_MOST_DENSITY_ROWS, _DISCRETE = 1000, 0.1


@dataclass(frozen=True)
class Options:
    """``None`` means automatic. ``regularization`` is ε, and ``features`` None is exact."""

    features: FeatureMap | None
    is_small: bool
    regularization: float | None
    detrend: bool | None
    normalize: bool
    seed: int
    dtype: str
    are_bounded: bool


@dataclass(frozen=True, eq=False)
class Hyperparameters:
    """Penalties are nε in units of the mean weight, which carries over from a sample to all the rows."""

    penalty: float
    trend_penalty: float | None
    loss: float = np.inf
    bandwidths: np.ndarray | None = None
    margins: np.ndarray | None = None


def pinball(y: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """(rows, outputs), as the mean over ``LEVELS``. It is about half the CRPS."""
    errors = y[:, None] - quantiles
    return np.maximum(LEVELS[:, None] * errors, (LEVELS[:, None] - 1) * errors).mean(axis=1)


class Fold:
    def __init__(self, kernel: Kernel, train: Rows, test: Rows, options: Options) -> None:
        basis = Basis.fitted(
            kernel, options.features, train.x, train.weights, options.seed, options.dtype
        )
        self.design: Design = (
            SmallDesign(train, basis)
            if options.is_small
            else LargeDesign(train, basis, train.summary(), train)
        )
        self.test, self._unit, self._normalize = test, train.weights.mean(), options.normalize
        self._features, self._response = (
            basis(test.x) @ self.design.projection,
            cache(self.design.response),
        )

    def trend_errors(self, penalty: float) -> np.ndarray:
        trend = self._features @ self.design.solved(self.design.trend_moments, penalty * self._unit)
        return self.test.y - self.design.summary.mean - trend

    def apply(
        self, choice: Hyperparameters, method: Callable[..., np.ndarray], most: int | None = None
    ) -> np.ndarray:
        """``method(sample, y)`` for the held-out rows."""
        trend = choice.trend_penalty and choice.trend_penalty * self._unit
        features, y = self._features[:most], self.test.y[:most]
        readout = Readout.of(
            self.design,
            self._response(trend),
            choice.penalty * self._unit,
            trend,
            self._normalize,
            features,
        )
        parts = tiles(len(y), readout.coef.shape[1])
        return np.concatenate(
            [
                readout.apply(features[rows], np.zeros(len(y[rows]), bool), method, y[rows])
                for rows in parts
            ]
        )


def validate(
    kernel: Kernel,
    sample: Rows,
    splits: list[Any],
    options: Options,
    n_rows: int,
    complete: bool = True,
) -> Hyperparameters:
    """The best choice for one kernel. ``n_rows`` is the number that the final fit will have."""
    folds = [Fold(kernel, sample.take(train), sample.take(test), options) for train, test in splits]
    weights, spreads = (
        np.concatenate([fold.test.weights for fold in folds]),
        column_spreads(sample.y, sample.weights),
    )

    def mean(of_fold: Callable[[Fold], np.ndarray]) -> float:
        return float(
            np.average(
                np.concatenate([of_fold(fold) for fold in folds]).mean(axis=1), weights=weights
            )
        )

    def loss(trend: float | None, penalty: float) -> float:
        return mean(
            lambda fold: (
                fold.apply(
                    Hyperparameters(penalty, trend),
                    lambda each, y: pinball(y, each.quantile(LEVELS)),
                )
                / spreads
            )
        )

    def best(function: Callable[[float], float], start: float) -> tuple[float, float]:
        if options.regularization is not None:
            return function(options.regularization * n_rows), options.regularization * n_rows
        return _descend(function, start, scale * 1e-8, scale * 100 * n_rows)

    scale, found = float(kernel.diagonal(sample.x[:64]).mean()) or 1.0, []
    if not options.detrend:
        found.append((*best(partial(loss, None), scale / 10), None))
    if options.detrend is not False:
        _, trend = best(
            lambda penalty: mean(lambda fold: (fold.trend_errors(penalty) / spreads) ** 2),
            scale / 10,
        )
        found.append((*best(partial(loss, trend), scale), trend))  # type: ignore[arg-type]
    least, penalty, chosen = min(found, key=lambda each: each[0])
    choice = Hyperparameters(penalty, chosen, least)
    if not complete:
        return choice
    return replace(
        choice,
        bandwidths=_bandwidths(folds, choice, spreads),
        margins=_margins(folds, choice, weights),
    )


def _descend(
    function: Callable[[float], float], start: float, low: float, high: float
) -> tuple[float, float]:
    """The least value and its place: outwards by decades until two in turn bring nothing, then by half a decade."""
    seen = {start: function(start)}
    for factor in (10, 0.1):
        place, misses = start, 0
        while misses < 2 and low <= (place := place * factor) <= high:
            least, seen[place] = min(seen.values()), function(place)
            misses = 0 if seen[place] < least * (1 - 1e-4) else misses + 1
    best = min(seen, key=seen.__getitem__)
    seen |= {place: function(place) for place in (best * 10**0.5, best / 10**0.5)}
    return min((value, place) for place, value in seen.items())


def _bandwidths(folds: list[Fold], choice: Hyperparameters, spreads: np.ndarray) -> np.ndarray:
    """By the log score. A floor on the density keeps one stray row from deciding."""
    most = _MOST_DENSITY_ROWS // len(folds)
    errors = np.concatenate(
        [fold.apply(choice, lambda each, y: y - each.mean(), most) for fold in folds]
    )
    weights = np.concatenate([fold.test.weights[:most] for fold in folds])
    units = np.maximum(np.abs(errors).mean(axis=0), 1e-6 * spreads)
    tried = units * 2.0 ** np.arange(-5, 1.5, 0.5)[:, None]
    # Repeated values would reward ever narrower spikes. Gaps set a floor; where they are many and fine, as beside a
    # heap at zero, that is too low, and so each value counts once.
    y = np.concatenate([fold.test.y[:most] for fold in folds])
    _, which, counts = np.unique(y, axis=0, return_inverse=True, return_counts=True)
    weights = weights if len(counts) <= _DISCRETE * len(y) else weights / counts[which.ravel()]
    gaps = [np.median(np.diff(np.unique(column))) if np.ptp(column) else 0 for column in y.T]
    tried = np.maximum(tried, np.minimum(np.array(gaps) / 2, units))

    def densities(sample: WeightedSample, y: np.ndarray) -> np.ndarray:
        return np.stack([sample.density(y, each) for each in tried], axis=1)

    found = np.concatenate([fold.apply(choice, densities, most) for fold in folds]) * units.prod()
    return tried[np.argmax(weights @ np.log(np.maximum(found, 0) + 1e-3 ** len(units) ** 0.5))]


def central_interval(sample: WeightedSample, coverages: np.ndarray) -> list[np.ndarray]:
    return np.split(sample.quantile(np.r_[(1 - coverages) / 2, (1 + coverages) / 2]), 2, axis=1)


def _margins(folds: list[Fold], choice: Hyperparameters, weights: np.ndarray) -> np.ndarray:
    """Conformalised quantile regression: what to add at each end for each of ``COVERAGES``, as (coverages, outputs)."""

    def misses(sample: WeightedSample, y: np.ndarray) -> Any:
        low, high = central_interval(sample, COVERAGES)
        return np.maximum(low - y[:, None], y[:, None] - high)

    found, levels = (
        np.concatenate([fold.apply(choice, misses) for fold in folds]),
        COVERAGES * (1 + weights @ weights / weights.sum() ** 2),
    )
    return np.array(
        [
            np.quantile(found[:, i], level, axis=0, weights=weights, method="inverted_cdf")
            if level <= 1
            else np.full(found.shape[2], np.inf)
            for i, level in enumerate(levels)
        ]
    )
