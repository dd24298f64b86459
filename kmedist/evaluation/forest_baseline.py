"""The hand-made rival of the automatic SMM: a random forest on each bag's summaries."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

from kmedist.compute import progress
from kmedist.compute.execution import compute
from kmedist.compute.persist import Persisted
from kmedist.data import Collection, Distributions
from kmedist.data.bag_statistics import TableScaling, bag_summaries
from kmedist.data.covariates import Covariates
from kmedist.model_selection.cross_validation import BaselineSetting, SplitFit
from kmedist.tasks.classification import Classes
from kmedist.tasks.regression import Responses
from kmedist.tasks.targets import Units, weights_of

_CLASSIFICATION_TREES = 150
_REGRESSION_TREES = 100
_MOST_BAGS_PER_TREE = 2000
# The most summaries that this process holds at once, unless a tree's bags alone have more.
_MOST_VALUES = 2**24
# Even a sum of such values stays within float32.
_MAX_VALUE = 1e30


class _Summaries:
    """The bags' summaries, which stay on the workers and are fetched some rows at a time.

    Any covariates follow them.
    """

    def __init__(self, bags: Distributions, covariates: Covariates | None) -> None:
        self._covariates = covariates
        self._covariate_values = None if covariates is None else covariates.values(bags)
        with progress.stage("Summarising"), progress.listening(None):
            self._values = Persisted(bag_summaries(bags))
        width = self._values.array.shape[1]
        self.most_rows = max(_MOST_BAGS_PER_TREE, _MOST_VALUES // width)
        sample = self._values.array[:: 1 + len(bags) // _MOST_BAGS_PER_TREE]
        self._scaling = TableScaling.from_summaries(compute(sample), bags.n_columns)

    def fetch(self, rows: np.ndarray) -> np.ndarray:
        # Trees work in float32, and take values within 1e-7 of each other as equal.
        scaled = self._scaling(compute(self._values.array[rows]))
        summaries = scaled.clip(-_MAX_VALUE, _MAX_VALUE).astype(np.float32)
        if self._covariates is None or self._covariate_values is None:
            return summaries
        return np.hstack([summaries, self._covariates.columns(self._covariate_values[rows])])

    def apply(self, function: Callable[[np.ndarray], np.ndarray], rows: np.ndarray) -> np.ndarray:
        """A function of these rows' summaries, which gives a result for each."""
        batches = np.split(rows, range(self.most_rows, len(rows), self.most_rows))
        return np.concatenate([function(self.fetch(batch)) for batch in batches])


@dataclass(frozen=True)
class _ClassForest:
    """A fitted forest that classifies bags, given their rows among the summaries."""

    forest: RandomForestClassifier
    summaries: _Summaries
    classes: np.ndarray

    def predict(self, rows: np.ndarray) -> np.ndarray:
        return self.classes[self.summaries.apply(self.forest.predict, rows)]

    def predict_proba(self, rows: np.ndarray) -> np.ndarray:
        return self.summaries.apply(self.forest.predict_proba, rows)


@dataclass(frozen=True)
class _ResponseForest:
    """A forest that was fitted to standardised responses, and predicts in their own units."""

    forest: RandomForestRegressor
    summaries: _Summaries
    units: Units

    def predict(self, rows: np.ndarray) -> np.ndarray:
        standard = self.summaries.apply(self.forest.predict, rows).reshape(len(rows), -1)
        return self.units.offset + self.units.scale * standard


class ForestOnSummaries:
    """A random forest on the bags' summaries and any covariates, with the model's class weights."""

    def __init__(self, setting: BaselineSetting) -> None:
        self._summaries = _Summaries(setting.bags, setting.covariates)
        machine = setting.machine
        self._smm: BaseEstimator = getattr(machine, "estimator", machine)
        # scikit-learn takes seeds of 32 bits.
        self._seed = setting.seed % 2**32

    def _cross_fit(
        self, data: Collection, trains: Sequence[np.ndarray], advance: Callable[[], None]
    ) -> Iterator[SplitFit]:
        for split, rows in enumerate(trains):
            yield split, self._fit(data, rows), np.arange(len(data))
            advance()

    def _fit(self, data: Collection, rows: np.ndarray) -> BaseEstimator:
        targets: Classes | Responses
        train, targets = self._smm._validate_data(data[rows])
        _, class_weights = targets.for_least_squares()
        sample = self._training_sample(targets.strata)
        values = self._summaries.fetch(rows[sample])
        weights = (weights_of(train) * class_weights)[sample]
        weights = weights / weights.mean() if np.ptp(weights) else None
        options = {
            "max_samples": _MOST_BAGS_PER_TREE if len(sample) > _MOST_BAGS_PER_TREE else None,
            "random_state": self._seed,
        }
        if isinstance(targets, Classes):
            forest = RandomForestClassifier(_CLASSIFICATION_TREES, **options)
            forest.fit(values, targets.codes[sample], weights)
            return _ClassForest(forest, self._summaries, targets.names)
        responses = targets.values[sample]
        forest = RandomForestRegressor(_REGRESSION_TREES, max_features=1 / 3, **options)
        forest.fit(values, responses[:, 0] if responses.shape[1] == 1 else responses, weights)
        return _ResponseForest(forest, self._summaries, targets.units)

    def _training_sample(self, strata: np.ndarray) -> np.ndarray:
        """The positions of as many training bags as may be fetched, with one of every stratum."""
        shuffled = np.random.default_rng(self._seed).permutation(len(strata))
        _, firsts = np.unique(strata[shuffled], return_index=True)
        return np.union1d(shuffled[: self._summaries.most_rows], shuffled[firsts])
