"""``SupportMeasureMachine``: the one estimator behind every SMM, whichever learner it uses."""

import numbers
import warnings
from abc import ABC, abstractmethod
from typing import Any, Generic, Self, cast

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin, OutlierMixin, RegressorMixin, clone
from sklearn.exceptions import DataConversionWarning
from sklearn.metrics import r2_score
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from kmedist.data.bag_table import Header
from kmedist.data.collection import Collection
from kmedist.data.distributions import Distributions
from kmedist.data.sampling import limit_sizes
from kmedist.errors import DataError, OptionError, check_integer, check_seed
from kmedist.learn.bag_sizes import find_size_limit
from kmedist.learn.explain.explanation import Explanation, explain
from kmedist.learn.fit import Fit, MachineT, TrainedSMM
from kmedist.learn.labels import (
    Label,
    drop_zero_weights,
    known_labels,
    open_labelled,
    single_output,
    weights_of,
    without_labels,
)
from kmedist.learn.learner import Learner
from kmedist.learn.model import Model
from kmedist.learn.outcomes.anomalies import Anomalies
from kmedist.learn.outcomes.calibration import ClassWeight, Objective, Outputs, Scored
from kmedist.learn.outcomes.classes import ClassCalibration, Classes
from kmedist.learn.outcomes.conformal import COVERAGE
from kmedist.learn.outcomes.outcome import Outcome
from kmedist.learn.outcomes.ranks import Ranks, pairwise_accuracy
from kmedist.learn.outcomes.responses import ResponseCalibration, Responses, responses_for
from kmedist.learn.splits.folds import all_rows
from kmedist.read.open import as_collection
from kmedist.store.generation import Generation
from kmedist.summary import Facts
from kmedist.typing import DataLike, Seed

# The share of new ordinary bags that a detector flags, unless it is told another.
DEFAULT_CONTAMINATION = 0.1


class Predictor(Model, ABC):
    """An estimator of an outcome: an SMM, or a search for one. It is a learner and its options."""

    @property
    @abstractmethod
    def outcome_type(self) -> type[Outcome]: ...

    @property
    def task(self) -> str:
        return self.outcome_type.task

    @abstractmethod
    def learner(self) -> Learner[Any]:
        """Check the parameters, and make the learner that they describe."""

    @abstractmethod
    def fitted_copy(self, trained: TrainedSMM) -> "SupportMeasureMachine":
        """Make the estimator that holds what this one's learner trained, as in a fold."""

    @property
    def covariate_names(self) -> list[str]:
        """The covariates that it learns from beside the points."""
        return []


class SupportMeasureMachine(Predictor, Generic[MachineT]):
    """The base of the SMMs. A subclass names its ``outcome_type``, and makes its ``learner``.

    A fitted one holds one ``Fit``, from which all its public attributes are read.
    """

    random_state: Seed
    fit_: Fit[MachineT]

    @abstractmethod
    def objective(self) -> Objective:
        """Check and gather the parameters that say how errors count."""

    @abstractmethod
    def _read_machine(self, stored: Generation) -> MachineT: ...

    def fit(
        self,
        X: DataLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Fit to m bags.

        Parameters
        ----------
        X : Bags, Gaussians, Embeddings, Gram, list of (n_i, d) arrays, or (m, d) table
        y : array of m labels, default ``X.labels``
        sample_weight : array of shape (m,), optional
            Multiplies ``X.bag_weights``. A weight of 0 leaves a bag out.
        groups : array of shape (m,), default ``X.groups``
        """
        return self._fit(self.learner(), *self.label(X, y, sample_weight, groups))

    def label(
        self,
        X: DataLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> tuple[Collection, Outcome]:
        """Open the arguments of ``fit``. The outcome is of the bags that have any weight."""
        labels = self.outcome_type.as_labels(y)
        bags = open_labelled(X, labels, sample_weight, groups, covariates=self.covariate_names)
        return bags, self.outcome_type.from_bags(drop_zero_weights(bags))

    def _fit(self, learner: Learner[Any], all_bags: Collection, outcome: Outcome) -> Self:
        trained, fit, limit = fit_to_all(self, learner, all_bags, outcome)
        return self.set_fitted(fit, trained.features.bags, limit)

    def size_limit_for(self, bags: Collection, outcome: Outcome) -> int | None:
        """Choose the most points of a bag that count, if a limit keeps size from telling."""
        if not outcome.is_supervised:
            return None
        return find_size_limit(bags, outcome, self.covariate_names, check_seed(self.random_state))

    def set_fitted(self, fit: Fit[MachineT], bags: Collection, limit: int | None = None) -> Self:
        """Hold a fit to these bags, which were thinned to ``limit`` points."""
        self._hold(fit)
        self.size_limit_ = limit
        self.recipe_ = bags.recipe
        self._training_paths = bags.input_paths
        return self

    def _hold(self, fit: Fit[MachineT]) -> None:
        self.fit_ = fit
        self.training_digests_ = fit.digests
        self._adopt_space(fit.machine.space)

    def fitted_copy(self, trained: TrainedSMM) -> Self:
        return clone(self).set_fitted(trained.fit, trained.features.bags)

    @property
    def intercept_(self) -> np.ndarray:
        return self.fit_.intercepts

    @property
    def covariate_columns_(self) -> list[str]:
        """The columns that a reader is to carry along from new files."""
        machine = self.fit_.covariates
        return [] if machine is None else machine.covariates.column_names

    def _scored(self, X: DataLike) -> Scored:
        """Score new bags, and warn of a shift, unless unusual bags are what the model is for."""
        bags = self._conformed(X)
        if self.fit_.calibration.warns_of_shift:
            return self.fit_.scored(bags)
        return Scored.trusted(self.fit_.scores(bags))

    def predict(self, X: DataLike) -> np.ndarray:
        """Predict for each bag."""
        scores = self._scored(X).scores
        return self.fit_.calibration.predict(scores)

    def outputs(self, X: DataLike) -> Outputs:
        """Give all that the model says of new bags, from one pass over them."""
        bags = self._conformed(X)
        return self.fit_.outputs(bags)

    def prediction_columns(
        self, bags: Collection, positive: Label | None = None, coverage: float | None = None
    ) -> Outputs:
        """Predict for open bags, as the columns of the table that ``kmedist predict`` writes."""
        calibration = self.fit_.calibration
        if positive is not None and not self.outcome_type.predicts_classes:
            raise OptionError(
                f"A positive class applies to classification, and this model is for {self.task}."
            )
        if coverage is not None and not calibration.has_intervals:
            raise OptionError("Only a calibrated regression has intervals. Leave out the coverage.")
        outputs = self.fit_.outputs(self.conform(bags), COVERAGE if coverage is None else coverage)
        columns = calibration.columns(outputs, positive)
        if "novelty" in outputs:
            columns["novelty"] = outputs["novelty"]
        return columns

    def novelty(self, X: DataLike) -> np.ndarray:
        """Give each bag a p-value for "it is like the training bags". Labels play no part.

        It is the share of held-out training groups that were as unusual, by their embeddings or by
        any column's mean or spread. So with g groups it is at least 1 / (g + 1).
        """
        bags = self._conformed(X)
        return self.fit_.novelty_pvalues(bags)

    def explain(
        self, X: DataLike, *, top: int | None = None, target: Label | None = None
    ) -> Explanation:
        """Split each bag's score among its points.

        Parameters
        ----------
        X : Bags, Gaussians, list of (n_i, d) arrays, or (m, d) table
        top : int, optional
            Keep only this many points of each bag: those that push its score furthest in the
            direction that it took.
        target : class or output, optional
            Whose score to explain. By default the second of two classes, each bag's predicted
            class among more, or the first output.

        Returns
        -------
        Explanation
            With the tables ``points``, ``bags`` and ``columns``.
        """
        data = self._conformed(X)
        if not isinstance(data, Distributions):
            raise OptionError(
                "Embeddings and Gram matrices do not hold the points. "
                "Give explain the bags themselves."
            )
        return explain(self.fit_, data, None if top is None else check_integer("top", top), target)

    def facts(self) -> Facts:
        fit = self.fit_
        facts = super().facts() | {"task": self.task} | fit.calibration.facts()
        if fit.covariates is not None:
            facts["covariates"] = fit.covariates.covariates.names
        return facts | fit.machine.facts()

    def _fitted_header(self) -> Header:
        attributes, arrays = self.fit_.header()
        return attributes | {"recipe": self.recipe_}, arrays

    def _restore(self, stored: Generation) -> None:
        calibration = self.outcome_type.calibration_type.from_store(stored, self.objective())
        self._hold(Fit.from_store(stored, self._read_machine(stored), calibration))
        self.recipe_ = stored.attributes["recipe"]


def fit_to_all(
    model: SupportMeasureMachine[Any], learner: Learner[Any], all_bags: Collection, outcome: Outcome
) -> tuple[TrainedSMM, Fit[Any], int | None]:
    """Train a learner for ``model`` on all the bags that have any weight.

    Return what it trained; the fit, which also remembers the training bags; and the number of
    points that the bags were thinned to, if they were.
    """
    bags = drop_zero_weights(all_bags).with_own_columns()
    limit = model.size_limit_for(bags, outcome)
    features = learner.represent(limit_sizes(bags, limit))
    [trained] = learner.fit_many(features, outcome, [all_rows(len(bags))])
    assert isinstance(trained, TrainedSMM)
    return trained, trained.remembering(outcome, bags), limit


class Classifier(ClassifierMixin, SupportMeasureMachine[MachineT]):
    """The methods of an SMM that learns classes."""

    outcome_type = Classes

    class_weight: ClassWeight

    def label(
        self,
        X: DataLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> tuple[Collection, Outcome]:
        bags, outcome = super().label(X, y, sample_weight, groups)
        if known_labels(bags).ndim == 2:
            message = "A column-vector y was passed when a 1d array was expected."
            warnings.warn(message, DataConversionWarning, stacklevel=3)
        return bags, outcome

    @property
    def classes_(self) -> np.ndarray:
        return self.fit_.calibration.names

    def decision_function(self, X: DataLike) -> np.ndarray:
        """Score each bag: (m,), positive for ``classes_[1]``; or (m, n_classes) for more."""
        scores = self._scored(X).scores
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def _has_probabilities(self) -> bool:
        return True

    @available_if(lambda model: model._has_probabilities())
    def predict_proba(self, X: DataLike) -> np.ndarray:
        """Give (m, n_classes) probabilities, of which the predicted class has the largest.

        As a bag strays from the training bags they move towards the classes' shares, and a far
        one gets just those.
        """
        scored = self._scored(X)
        return cast(ClassCalibration, self.fit_.calibration).probabilities(scored)

    def score(
        self, X: DataLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """Measure the accuracy, counting each bag by its weight. ``y`` defaults to ``X.labels``."""
        bags = open_labelled(X, y, sample_weight, like=self)
        labels = single_output(known_labels(bags))
        predicted = self.predict(bags)
        if (labels.dtype == object) != (predicted.dtype == object):
            raise DataError(
                f"The classes are {self.classes_[:5].tolist()}, but these labels are like "
                f"{labels[:1].tolist()}: one is text and the other is not. Convert the labels."
            )
        return float(np.average(predicted == labels, weights=bags.bag_weights))


class Regressor(RegressorMixin, SupportMeasureMachine[MachineT]):
    """The methods of an SMM that learns responses."""

    outcome_type = Responses

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    @property
    def outputs_(self) -> np.ndarray:
        return self.fit_.calibration.names

    def _has_intervals(self) -> bool:
        return True

    @available_if(lambda model: model._has_intervals())
    def predict_interval(self, X: DataLike, coverage: float = COVERAGE) -> np.ndarray:
        """Give conformal intervals, as (m, 2) or (m, outputs, 2).

        Each is the prediction ± a quantile of held-out errors. They cover that share of new bags on
        average, not for each kind of bag. They widen, and at last are infinite, for a bag far from
        the training bags.
        """
        scored = self._scored(X)
        calibration = cast(ResponseCalibration, self.fit_.calibration)
        intervals = calibration.intervals(scored, coverage)
        return intervals[:, 0] if calibration.is_vector else intervals

    def score(
        self, X: DataLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """Measure R², as a mean over the outputs. ``y`` defaults to ``X.labels``."""
        bags = open_labelled(X, y, sample_weight, like=self)
        self._require_fitted()
        truth = responses_for(self.outputs_, bags)
        return float(r2_score(truth, self._scored(bags).scores, sample_weight=bags.bag_weights))


class Ranker(SupportMeasureMachine[MachineT]):
    """The methods of an SMM that learns an order."""

    outcome_type = Ranks

    def fit(
        self,
        X: DataLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        pairs: ArrayLike | None = None,
    ) -> Self:
        """Fit to m bags, as ``SMMClassifier`` does.

        Parameters
        ----------
        y : m numbers, or an ordered pandas Categorical; default ``X.labels``
            A larger label ranks higher.
        pairs : array of shape (p, 2), optional
            In place of labels: the higher bag and then the lower, as positions in X or as ids that
            are text.
        """
        return self._fit(self.learner(), *self.label(X, y, sample_weight, groups, pairs))

    def label(
        self,
        X: DataLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        pairs: ArrayLike | None = None,
    ) -> tuple[Collection, Outcome]:
        if pairs is None:
            return super().label(X, y, sample_weight, groups)
        if y is not None:
            raise OptionError("Give either ordered labels or pairs, not both.")
        bags = without_labels(as_collection(X), sample_weight, groups)
        return bags, Ranks.from_pairs(pairs, bags)

    def score(
        self,
        X: DataLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        pairs: ArrayLike | None = None,
    ) -> float:
        """Measure the share of pairs that are ordered rightly. ``y`` defaults to ``X.labels``."""
        bags, outcome = self.label(as_collection(X, self), y, sample_weight, None, pairs)
        ranks = cast(Ranks, outcome).with_objective(self.objective())
        scores = self.predict(drop_zero_weights(bags))
        return pairwise_accuracy(ranks.pairs, scores, ranks.weights).value


class OneClass(OutlierMixin, SupportMeasureMachine[MachineT]):
    """The methods of an SMM that learns what is ordinary."""

    outcome_type = Anomalies

    def fit(  # type: ignore[override]
        self, X: DataLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Fit to m bags, of which most are ordinary. Labels are not used."""
        return super().fit(X, None, sample_weight)

    def label(
        self,
        X: DataLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> tuple[Collection, Outcome]:
        bags = without_labels(as_collection(X), sample_weight, groups)
        return bags, Anomalies.unlabelled(weights_of(drop_zero_weights(bags)))

    @property
    def offset_(self) -> float:
        return -float(self.intercept_[0])

    def decision_function(self, X: DataLike) -> np.ndarray:
        """Give (m,) scores that are negative for anomalies, and allow for each bag's size."""
        return self._scored(X).scores[:, 0]

    def score_samples(self, X: DataLike) -> np.ndarray:
        """Give f(μ) as (m,): the lower, the more unusual. It does not allow for bags' sizes."""
        bags = self._conformed(X)
        return self.fit_.point_scores(bags)[:, 0]


def check_share(name: str, share: str | float) -> float:
    if not isinstance(share, numbers.Real) or not 0 < float(share) < 1:
        raise OptionError(f"{name} must lie between 0 and 1, not {share!r}.")
    return float(share)
