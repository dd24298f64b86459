"""The automatic SMM's default baseline: a random forest on each bag's summaries."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

from kmedist.compute import progress
from kmedist.compute.execution import compute
from kmedist.compute.persist import Persisted
from kmedist.data import Collection, Distributions
from kmedist.data.bag_statistics import TableScaling, bag_summaries
from kmedist.data.covariates import Covariates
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


class BagSummaries:
    """The bags' summaries, which stay on the workers and are fetched some rows at a time.

    Any covariates follow them.
    """

    def __init__(self, bags: Distributions, covariates: Covariates | None) -> None:
        self._covariates = covariates
        self._covariate_values = None if covariates is None else covariates.values(bags)
        with progress.stage("Summarising"), progress.listening(None):
            self._values = Persisted(bag_summaries(bags))
        width = self._values.array.shape[1]
        self.max_rows = max(_MAX_BAGS_PER_TREE, _MAX_VALUES_FETCHED // width)
        sample = self._values.array[:: 1 + len(bags) // _MAX_BAGS_PER_TREE]
        self._scaling = TableScaling.from_summaries(compute(sample), bags.n_columns)

    def fetch(self, rows: np.ndarray) -> np.ndarray:
        # Trees work in float32, and take values within 1e-7 of each other as equal.
        scaled = self._scaling(compute(self._values.array[rows]))
        summaries = scaled.clip(-_MAX_VALUE, _MAX_VALUE).astype(np.float32)
        if self._covariates is None or self._covariate_values is None:
            return summaries
        return np.hstack([summaries, self._covariates.columns(self._covariate_values[rows])])

    def apply(self, function: Callable[[np.ndarray], np.ndarray], rows: np.ndarray) -> np.ndarray:
        """Apply a function, which gives a result for each row, to these rows' summaries."""
        batches = np.split(rows, range(self.max_rows, len(rows), self.max_rows))
        return np.concatenate([function(self.fetch(batch)) for batch in batches])


@dataclass(frozen=True, eq=False)
class TrainedForest(Trained):
    """A forest, the summaries of all the bags, and the outcome of those that it learned from."""

    forest: RandomForestClassifier | RandomForestRegressor
    summaries: BagSummaries
    outcome: Outcome

    def outputs(self, rows: np.ndarray) -> Outputs:
        if isinstance(self.forest, RandomForestRegressor):
            standard = self.summaries.apply(self.forest.predict, rows).reshape(len(rows), -1)
            scores = self.outcome.scaling.apply(standard)
            return {"prediction": self.outcome.calibrate(None).predict(scores), "scores": scores}
        probabilities = self.summaries.apply(self.forest.predict_proba, rows)
        return {
            "prediction": self.outcome.names[probabilities.argmax(axis=1)],
            "probabilities": probabilities,
            "scores": np.diff(probabilities) if probabilities.shape[1] == 2 else probabilities,
        }


@dataclass(frozen=True, eq=False)
class ForestOnSummaries(Learner[BagSummaries]):
    """A random forest on the bags' summaries and any covariates, with the model's class weights.

    It classifies classes. For any other outcome it regresses the least-squares targets.
    """

    objective: Objective
    covariates: Covariates | None

    def represent(self, bags: Collection) -> BagSummaries:
        assert isinstance(bags, Distributions)
        return BagSummaries(bags, self.covariates)

    def fit_many(
        self, features: BagSummaries, outcome: Outcome, trains: Sequence[np.ndarray]
    ) -> Iterator[TrainedForest]:
        outcome = outcome.with_objective(self.objective)
        for rows in trains:
            yield self._fit(features, outcome.take(rows), rows)

    def _fit(self, summaries: BagSummaries, train: Outcome, rows: np.ndarray) -> TrainedForest:
        # scikit-learn takes seeds of 32 bits.
        seed = self.objective.seed % 2**32
        sample = _training_sample(train.strata, summaries.max_rows, seed)
        weights = train.training_weights[sample]
        weights = weights / weights.mean() if np.ptp(weights) else None
        options = {
            "max_samples": _MAX_BAGS_PER_TREE if len(sample) > _MAX_BAGS_PER_TREE else None,
            "random_state": seed,
        }
        if isinstance(train, Classes):
            forest = RandomForestClassifier(_CLASSIFICATION_TREES, **options)
            targets = train.codes[sample]
        else:
            forest = RandomForestRegressor(_REGRESSION_TREES, max_features=1 / 3, **options)
            targets = train.targets(all_rows(len(train)))[sample]
            targets = targets[:, 0] if targets.shape[1] == 1 else targets
        forest.fit(summaries.fetch(rows[sample]), targets, weights)
        return TrainedForest(forest, summaries, train)


def _training_sample(strata: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Choose up to ``count`` training bags at random, and one of any stratum that is missed."""
    shuffled = np.random.default_rng(seed).permutation(len(strata))
    _, firsts = np.unique(strata[shuffled], return_index=True)
    return np.union1d(shuffled[:count], shuffled[firsts])
