"""Estimators of other libraries in an evaluation: their inputs, their fits and their outputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import dask
import numpy as np
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import has_fit_parameter

from kmedist.compute.execution import compute
from kmedist.data import Bags, Collection, Distributions, Embeddings
from kmedist.data.bag_statistics import TableScaling, bag_summaries
from kmedist.data.covariates import Covariates
from kmedist.data.table import Table
from kmedist.errors import OptionError
from kmedist.learn.domain_context import DomainContext
from kmedist.learn.learner import Learner, Trained
from kmedist.learn.outcomes.calibration import Outputs
from kmedist.learn.outcomes.metrics import fold_masks
from kmedist.learn.outcomes.outcome import Outcome
from kmedist.learn.smm import SupportMeasureMachine
from kmedist.learn.splits.folds import INNER_FOLDS, assign_folds, is_splitter
from kmedist.learn.tasks import final_model
from kmedist.read.formats.frames import is_frame
from kmedist.typing import DataLike

# Their estimators take a table, and never bags.
_TABLE_LIBRARIES = ("sklearn", "lightgbm", "xgboost", "catboost", "imblearn")
# Scaled values beyond this are drawn in, in their order, or a sentinel would swamp its column.
_MAX_ORDINARY = 10.0
_MAX_SCALING_ROWS = 4096


def domain_context(estimator: BaseEstimator) -> DomainContext | None:
    """Find the first step of a pipeline that is a ``DomainContext``, if there is one."""
    steps = estimator.steps if isinstance(estimator, Pipeline) else ()
    return next((step for _, step in steps if isinstance(step, DomainContext)), None)


class Given(NamedTuple):
    """The examples as the user gave them, and a mask of those that have any weight."""

    X: DataLike
    has_weight: np.ndarray

    def inputs_for(self, estimator: BaseEstimator, bags: Collection) -> DataLike:
        """Give an estimator the examples that count: a plain table as it was, or else the bags."""
        X = self.X
        if isinstance(X, Collection) or bags.sizes.max() != 1:
            return bags
        if isinstance(X, Table) and domain_context(estimator) is None:
            X = np.asarray(X)
        elif is_frame(X) and bags.recipe and not _takes_columns(estimator):
            assert isinstance(bags, Bags)
            return compute(bags.samples)
        elif is_frame(X) and dask.is_dask_collection(X):
            X = X.compute()
        return _safe_indexing(X, np.flatnonzero(self.has_weight))


@dataclass(frozen=True, eq=False)
class TrainedEstimator(Trained):
    """A fitted estimator of another library, with all the examples in the form that it takes."""

    estimator: BaseEstimator
    inputs: DataLike

    def outputs(self, rows: np.ndarray) -> Outputs:
        outputs = outputs_of(self.estimator, _safe_indexing(self.inputs, rows))
        outputs.pop("novelty", None)
        return outputs


@dataclass(frozen=True, eq=False)
class ScikitLearn(Learner[tuple[Collection, DataLike]]):
    """Any scikit-learn estimator or pipeline, of which a clone is fitted on each training set.

    With ``summarises``, one that takes only tables gets a row of summaries for each bag, and any
    ``covariates``.
    """

    estimator: BaseEstimator
    given: Given
    summarises: bool = False
    covariates: Covariates | None = None

    def represent(self, bags: Collection) -> tuple[Collection, DataLike]:
        inputs = self.given.inputs_for(self.estimator, bags)
        if self.summarises and isinstance(inputs, Collection) and needs_table(self.estimator):
            inputs = bags_as_table(inputs, self.covariates)
        return bags, inputs

    def fit_many(
        self, features: tuple[Collection, DataLike], outcome: Outcome, trains: Sequence[np.ndarray]
    ) -> Iterator[TrainedEstimator]:
        bags, inputs = features
        for rows in trains:
            model = clone(self.estimator)
            groups = None if bags.groups is None else bags.groups[rows]
            arguments = _prepare_last_step(model, outcome, rows, groups)
            model.fit(_safe_indexing(inputs, rows), outcome.labels[rows], **arguments)
            yield TrainedEstimator(model, inputs)


def _prepare_last_step(
    model: BaseEstimator, outcome: Outcome, rows: np.ndarray, groups: np.ndarray | None
) -> dict[str, np.ndarray]:
    """Return the arguments of ``fit`` that tell the last step some rows' weights and groups.

    A step that draws its own folds, and takes no groups, is given folds that keep them whole.
    """
    last_step = model
    prefix = ""
    if isinstance(model, Pipeline):
        last_step = model[-1]
        prefix = f"{model.steps[-1][0]}__"
    arguments = {}
    if np.ptp(outcome.weights) and has_fit_parameter(last_step, "sample_weight"):
        arguments[f"{prefix}sample_weight"] = outcome.weights[rows]
    if groups is None:
        return arguments
    cv = last_step.get_params(deep=False).get("cv", ())
    if has_fit_parameter(last_step, "groups") or is_splitter(cv):
        arguments[f"{prefix}groups"] = groups
    elif cv is None or isinstance(cv, int):
        folds = assign_folds(outcome.strata[rows], groups, cv or INNER_FOLDS, 0)
        tests = [test for test in fold_masks(folds) if test.any()]
        last_step.set_params(cv=[(np.flatnonzero(~test), np.flatnonzero(test)) for test in tests])
    return arguments


def outputs_of(model: BaseEstimator, X: DataLike) -> Outputs:
    """Give all that a fitted predictor of any library says of some examples.

    An SMM's outputs come from one pass. Another's ``scores`` are the finest that it gives.
    """
    smm = final_model(model)
    if isinstance(smm, SupportMeasureMachine):
        return smm.outputs(X)
    scores = np.asarray(model.predict(X))
    outputs = {"prediction": scores}
    if is_classifier(model):
        is_predicted = scores.reshape(-1, 1) == np.asarray(model.classes_)
        is_binary = len(model.classes_) == 2
        scores = np.where(is_predicted[:, 1:] if is_binary else is_predicted, 1, -1.0)
    # scikit-learn's only way to say that an estimator has these is that looking them up succeeds.
    predict_proba, decision_function = (
        getattr(model, name, None) for name in ("predict_proba", "decision_function")
    )
    if predict_proba is not None:
        probabilities = predict_proba(X)
        outputs["probabilities"] = probabilities
        is_binary = probabilities.shape[1] == 2
        scores = probabilities[:, 1] - probabilities[:, 0] if is_binary else probabilities
    if decision_function is not None:
        scores = decision_function(X)
    outputs["scores"] = scores.reshape(len(scores), -1)
    return outputs


def _takes_columns(estimator: BaseEstimator) -> bool:
    """Say whether it picks a frame's columns for itself, and so wants them as written."""
    steps = [estimator, *estimator.get_params().values()]
    return any(isinstance(step, ColumnTransformer | DomainContext) for step in steps)


def needs_table(estimator: BaseEstimator) -> bool:
    """Say whether the step that meets the data first is known to take only tables."""
    if isinstance(estimator, Pipeline):
        steps = [step for _, step in estimator.steps if step not in (None, "passthrough")]
        return needs_table(steps[0])
    if not type(estimator).__module__.startswith(_TABLE_LIBRARIES):
        return False
    params = estimator.get_params(deep=False)
    if params.get("estimator") is not None:
        return needs_table(params["estimator"])
    parts = params.get("transformer_list") or params.get("estimators", ())
    return not isinstance(estimator, FunctionTransformer) and all(
        needs_table(part) for _, part in parts if not isinstance(part, str)
    )


def bags_as_table(bags: Collection, covariates: Covariates | None) -> np.ndarray:
    """Make a row for each bag: its embedding, point or summaries, and then any covariates."""
    if isinstance(bags, Embeddings):
        table = compute(bags.values)
    elif not isinstance(bags, Distributions):
        raise OptionError(
            "A Gram matrix has no columns for a baseline to learn from. Give the bags."
        )
    elif bags.sizes.max() == 1 and not bags.points.has("covariances"):
        points = bags.as_block().expand_words().points.astype(np.float64)
        table = _scaled(points, TableScaling.from_rows(_sample_of(points)))
    else:
        summaries = compute(bag_summaries(bags), "Summarising")
        scaling = TableScaling.from_summaries(_sample_of(summaries), bags.n_columns)
        table = _scaled(summaries, scaling)
    if covariates is None:
        return table
    return np.hstack([table, covariates.columns(covariates.values(bags))])


def _sample_of(table: np.ndarray) -> np.ndarray:
    return table[:: 1 + len(table) // _MAX_SCALING_ROWS]


def _scaled(table: np.ndarray, scaling: TableScaling) -> np.ndarray:
    """Scale a table, and draw in its far values. A column without negative values gets none."""
    scaled = np.nan_to_num(scaling(table))
    ordinary = scaled.clip(-_MAX_ORDINARY, _MAX_ORDINARY)
    scaled = ordinary + np.sign(scaled) * np.log1p(np.log1p(np.abs(scaled - ordinary)))
    # Some estimators, such as naive Bayes for counts, take no others.
    return scaled - np.where((table >= 0).all(axis=0), scaled.min(axis=0), 0)
