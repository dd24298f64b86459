"""The automatic SMM's rivals: a forest on summaries, and for events boosted trees on aggregates."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.multioutput import MultiOutputRegressor

from kmedist.compute import progress
from kmedist.compute.execution import compute
from kmedist.compute.persist import Persisted
from kmedist.data import Collection, Distributions
from kmedist.data.bag_statistics import TableScaling, bag_summaries
from kmedist.data.covariates import Covariates
from kmedist.data.space import conform
from kmedist.embedding.embed import plan_embedding
from kmedist.embedding.space_fitting import fit_space
from kmedist.kernels.features.table_views import aggregate_views
from kmedist.learn.learner import Learner, Trained
from kmedist.learn.outcomes.calibration import Objective, Outputs
from kmedist.learn.outcomes.classes import Classes
from kmedist.learn.outcomes.outcome import Outcome
from kmedist.learn.splits.folds import all_rows

_CLASSIFICATION_TREES = 150
_REGRESSION_TREES = 100
_MAX_BAGS_PER_TREE = 2000
# The most summaries that this process holds at once, unless a tree's bags alone have more.
_MAX_VALUES_FETCHED = 2**24
# Even a sum of such values stays within float32.
_MAX_VALUE = 1e30
# Shallow, slow and randomised trees suit noisy labels. Held-out bags say when to stop.
_BOOSTING = {
    "learning_rate": 0.05,
    "max_iter": 500,
    "max_leaf_nodes": 6,
    "max_bins": 63,
    "max_features": 0.3,
    "l2_regularization": 5.0,
    "validation_fraction": 0.15,
    "n_iter_no_change": 20,
}
# With fewer bags in a class, none can be spared, and boosting takes a fixed number of rounds.
_MIN_BAGS_TO_STOP_EARLY = 20
_FIXED_ROUNDS = 100


class BagRows(ABC):
    """A row of ``width`` numbers for each bag, and then any covariates, fetched some at a time."""

    width: int

    def __init__(self, bags: Distributions, covariates: Covariates | None) -> None:
        self._covariates = covariates
        self._covariate_values = None if covariates is None else covariates.values(bags)

    @property
    def max_rows(self) -> int:
        return max(_MAX_BAGS_PER_TREE, _MAX_VALUES_FETCHED // self.width)

    @abstractmethod
    def of_points(self, rows: np.ndarray) -> np.ndarray: ...

    def fetch(self, rows: np.ndarray) -> np.ndarray:
        values = self.of_points(rows)
        if self._covariates is None or self._covariate_values is None:
            return values
        return np.hstack([values, self._covariates.columns(self._covariate_values[rows])])

    def apply(self, function: Callable[[np.ndarray], np.ndarray], rows: np.ndarray) -> np.ndarray:
        """Apply a function, which gives a result for each row, to these bags' rows."""
        batches = np.split(rows, range(self.max_rows, len(rows), self.max_rows))
        return np.concatenate([function(self.fetch(batch)) for batch in batches])


class BagSummaries(BagRows):
    """The columns' means, deviations and quantiles, which stay on the workers."""

    def __init__(self, bags: Distributions, covariates: Covariates | None) -> None:
        super().__init__(bags, covariates)
        with progress.stage("Summarising"), progress.listening(None):
            self._values = Persisted(bag_summaries(bags))
        self.width = self._values.array.shape[1]
        sample = self._values.array[:: 1 + len(bags) // _MAX_BAGS_PER_TREE]
        self._scaling = TableScaling.from_summaries(compute(sample), bags.n_columns)

    def of_points(self, rows: np.ndarray) -> np.ndarray:
        # Trees work in float32, and take values within 1e-7 of each other as equal.
        scaled = self._scaling(compute(self._values.array[rows]))
        return scaled.clip(-_MAX_VALUE, _MAX_VALUE).astype(np.float32)


class EventAggregates(BagRows):
    """The counts, totals, ages and other aggregates that the views of events hold."""

    def __init__(self, bags: Distributions, covariates: Covariates | None, seed: int) -> None:
        super().__init__(bags, covariates)
        with progress.listening(None):
            self._space = fit_space(bags, "auto", "views", seed=seed).space
        views = self._space.features
        self._features = views.only(aggregate_views(views) or views.names)
        self.width = self._features.n_components
        self._bags = bags

    def of_points(self, rows: np.ndarray) -> np.ndarray:
        return compute(plan_embedding(self._bags[rows], self._features)[0])

    def for_bags(self, bags: Distributions) -> Self:
        """Give the same aggregates of other bags."""
        aggregates = copy.copy(self)
        BagRows.__init__(aggregates, bags, self._covariates)
        aggregates._bags = conform(bags, self._space)
        return aggregates


@dataclass(frozen=True, eq=False)
class TrainedTrees(Trained):
    """Some trees, the summaries of all the bags, and the outcome of the training bags."""

    trees: Any
    summaries: BagRows
    outcome: Outcome

    def for_bags(self, bags: Collection) -> Self:
        assert isinstance(self.summaries, EventAggregates)
        assert isinstance(bags, Distributions)
        return replace(self, summaries=self.summaries.for_bags(bags))

    def outputs(self, rows: np.ndarray) -> Outputs:
        if not is_classifier(self.trees):
            standard = self.summaries.apply(self.trees.predict, rows).reshape(len(rows), -1)
            scores = self.outcome.scaling.apply(standard)
            return {"prediction": self.outcome.calibrate(None).predict(scores), "scores": scores}
        probabilities = self.summaries.apply(self.trees.predict_proba, rows)
        return {
            "prediction": self.outcome.names[probabilities.argmax(axis=1)],
            "probabilities": probabilities,
            "scores": np.diff(probabilities) if probabilities.shape[1] == 2 else probabilities,
        }


@dataclass(frozen=True, eq=False)
class ForestOnSummaries(Learner[BagRows]):
    """A random forest on the bags' summaries and any covariates, with the model's class weights.

    It classifies classes. For any other outcome it regresses the least-squares targets.
    """

    objective: Objective
    covariates: Covariates | None

    def represent(self, bags: Collection) -> BagRows:
        assert isinstance(bags, Distributions)
        return BagSummaries(bags, self.covariates)

    def fit_many(
        self, features: BagRows, outcome: Outcome, trains: Sequence[np.ndarray]
    ) -> Iterator[TrainedTrees]:
        outcome = outcome.with_objective(self.objective)
        for rows in trains:
            yield self._fit(features, outcome.take(rows), rows)

    def _fit(self, summaries: BagRows, train: Outcome, rows: np.ndarray) -> TrainedTrees:
        # scikit-learn takes seeds of 32 bits.
        seed = self.objective.seed % 2**32
        sample = training_sample(train.strata, summaries.max_rows, seed)
        weights = train.training_weights[sample]
        weights = weights / weights.mean() if np.ptp(weights) else None
        if isinstance(train, Classes):
            targets = train.codes[sample]
        else:
            targets = train.targets(all_rows(len(train)))[sample]
            targets = targets[:, 0] if targets.shape[1] == 1 else targets
        trees = self._trees(targets, isinstance(train, Classes), seed)
        trees.fit(summaries.fetch(rows[sample]), targets, sample_weight=weights)
        return TrainedTrees(trees, summaries, train)

    def _trees(self, targets: np.ndarray, are_classes: bool, seed: int) -> Any:
        max_samples = _MAX_BAGS_PER_TREE if len(targets) > _MAX_BAGS_PER_TREE else None
        options = {"max_samples": max_samples, "random_state": seed}
        if are_classes:
            return RandomForestClassifier(_CLASSIFICATION_TREES, **options)
        return RandomForestRegressor(_REGRESSION_TREES, max_features=1 / 3, **options)


class BoostedTreesOnAggregates(ForestOnSummaries):
    """Gradient-boosted trees on the aggregates of events, and any covariates."""

    scores_other_bags = True

    def represent(self, bags: Collection) -> BagRows:
        assert isinstance(bags, Distributions)
        return EventAggregates(bags, self.covariates, self.objective.seed)

    def _trees(self, targets: np.ndarray, are_classes: bool, seed: int) -> Any:
        fewest = np.bincount(targets).min() if are_classes else len(targets) // 2
        options = _BOOSTING | {"early_stopping": True, "random_state": seed}
        options["min_samples_leaf"] = int(np.clip(len(targets) // 10, 1, 20))
        if fewest < _MIN_BAGS_TO_STOP_EARLY:
            options |= {"early_stopping": False, "max_iter": _FIXED_ROUNDS}
        if are_classes:
            return HistGradientBoostingClassifier(**options)
        trees = HistGradientBoostingRegressor(**options)
        return trees if targets.ndim == 1 else MultiOutputRegressor(trees)


def training_sample(strata: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Choose up to ``count`` training bags at random, and one of any stratum that is missed."""
    shuffled = np.random.default_rng(seed).permutation(len(strata))
    _, firsts = np.unique(strata[shuffled], return_index=True)
    return np.union1d(shuffled[:count], shuffled[firsts])
