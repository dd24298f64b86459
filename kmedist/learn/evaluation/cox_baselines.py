"""The rivals of a survival model: ridge Cox regression on summaries, and on the covariates."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from kmedist.data import Collection, Distributions
from kmedist.data.covariates import Covariates
from kmedist.data.events import Events
from kmedist.learn.evaluation.tree_baselines import (
    BagRows,
    BagSummaries,
    EventAggregates,
    training_sample,
)
from kmedist.learn.learner import Learner, Trained
from kmedist.learn.outcomes.calibration import Calibration, Objective, Outputs, Scored
from kmedist.learn.outcomes.outcome import HeldOut, Outcome
from kmedist.learn.outcomes.survival import Survival
from kmedist.learn.splits.folds import INNER_FOLDS, assign_folds, inner_groups

_MAX_BAGS = 8192
_MAX_COMPONENTS = 256
# Standard scores are clipped here, so that one wild value cannot decide a hazard.
_REACH = 4.0
# These are multiplied by the root of the number of columns.
_PENALTIES = np.geomspace(1000, 0.3, 8)


class _CovariatesOnly(BagRows):
    """No summaries of the points, which leaves the covariates' columns."""

    width = 1

    def of_points(self, rows: np.ndarray) -> np.ndarray:
        return np.empty((len(rows), 0))

    def for_bags(self, bags: Distributions) -> Self:
        return type(self)(bags, self._covariates)


@dataclass(frozen=True, eq=False)
class _Standardiser:
    center: np.ndarray
    spreads: np.ndarray

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return ((values - self.center) / self.spreads).clip(-_REACH, _REACH)


@dataclass(frozen=True, eq=False)
class TrainedCox(Trained):
    summaries: BagRows
    standardise: _Standardiser
    coef: np.ndarray
    curves: Calibration

    def for_bags(self, bags: Collection) -> Self:
        assert isinstance(self.summaries, EventAggregates | _CovariatesOnly)
        assert isinstance(bags, Distributions)
        return replace(self, summaries=self.summaries.for_bags(bags))

    def outputs(self, rows: np.ndarray) -> Outputs:
        risks = self.summaries.apply(lambda values: self.standardise(values) @ self.coef, rows)
        return self.curves.outputs(Scored.trusted(risks[:, None]))


@dataclass(frozen=True, eq=False)
class CoxOnSummaries(Learner[tuple[BagRows, np.ndarray | None]]):
    """Cox regression on the bags' summaries, or the aggregates of events, and any covariates.

    Inner folds choose its ridge penalty.
    """

    objective: Objective
    covariates: Covariates | None

    # Only events are ever represented anew for each fold.
    scores_other_bags = True

    def represent(self, bags: Collection) -> tuple[BagRows, np.ndarray | None]:
        assert isinstance(bags, Distributions)
        return self._summaries(bags), inner_groups(bags)

    def _summaries(self, bags: Distributions) -> BagRows:
        if isinstance(bags, Events):
            return EventAggregates(bags, self.covariates, self.objective.seed)
        return BagSummaries(bags, self.covariates)

    def fit_many(
        self,
        features: tuple[BagRows, np.ndarray | None],
        outcome: Outcome,
        trains: Sequence[np.ndarray],
    ) -> Iterator[TrainedCox]:
        assert isinstance(outcome, Survival)
        summaries, groups = features
        seed = self.objective.seed
        for train in trains:
            count = min(summaries.max_rows, _MAX_BAGS)
            rows = train[training_sample(outcome.take(train).strata, count, seed)]
            known = outcome.take(rows)
            known = replace(known, weights=known.weights / known.weights.mean())
            values = summaries.fetch(rows).astype(np.float64)
            spreads = values.std(axis=0)
            standardise = _Standardiser(values.mean(axis=0), np.where(spreads > 0, spreads, np.inf))
            x = standardise(values)
            own_groups = None if groups is None else groups[rows]
            coef = _ridge_cox(x, known, assign_folds(known.strata, own_groups, INNER_FOLDS, seed))
            fitted = HeldOut(np.arange(len(rows)), known.weights, (x @ coef)[:, None])
            yield TrainedCox(summaries, standardise, coef, known.calibrate(fitted))


class CoxOnCovariates(CoxOnSummaries):
    """Cox regression on the covariates alone, as a clinical paper would have it."""

    def _summaries(self, bags: Distributions) -> BagRows:
        return _CovariatesOnly(bags, self.covariates)


def _ridge_cox(x: np.ndarray, outcome: Survival, folds: np.ndarray) -> np.ndarray:
    """Fit (bags, d) features at the penalty with the best cross-validated partial likelihood."""
    axes = np.linalg.svd(x, full_matrices=False)[2][:_MAX_COMPONENTS]
    components = x @ axes.T
    penalties = _PENALTIES * x.shape[1] ** 0.5
    losses = np.zeros(len(penalties))
    for fold in np.unique(folds):
        train = np.flatnonzero(folds != fold)
        if not len(train):
            continue
        sets = outcome.take(train).risk_sets
        coef = None
        for position, penalty in enumerate(penalties):
            coef = sets.fit(components[train], penalty, start=coef)
            risks = components @ coef
            # What the held-out bags add to the loss, as Verweij and van Houwelingen have it.
            losses[position] += outcome.risk_sets.loss(risks)[0] - sets.loss(risks[train])[0]
    return outcome.risk_sets.fit(components, penalties[losses.argmin()]) @ axes
