"""Which estimator learns which outcome, for the command, and for estimators of other libraries."""

import inspect
from contextlib import suppress
from typing import Any, Protocol, cast, runtime_checkable

from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, get_tags
from sklearn.utils.validation import check_is_fitted

from kmedist.errors import OptionError
from kmedist.learn.auto_smm import AutoSMM
from kmedist.learn.kernel_smm import KernelSMM
from kmedist.learn.model import ESTIMATORS
from kmedist.learn.outcomes.outcome import OUTCOMES, Outcome
from kmedist.learn.search.estimator import SMMSearchCV
from kmedist.learn.smm import Predictor, SupportMeasureMachine


def estimator_for(
    outcome_type: type[Outcome], is_automatic: bool = False
) -> type[SupportMeasureMachine[Any]] | None:
    """Find the automatic SMM for an outcome, or its SMM on one kernel, if it has one."""
    family = AutoSMM if is_automatic else KernelSMM
    for kind in ESTIMATORS.values():
        is_of_family = issubclass(kind, family) and not inspect.isabstract(kind)
        if is_of_family and cast(Any, kind).outcome_type is outcome_type:
            return cast(Any, kind)
    return None


def outcome_type_of(estimator: BaseEstimator) -> type[Outcome]:
    """Find what an SMM, a search, a pipeline or a scikit-learn predictor learns, fitted or not."""
    last_step = estimator[-1] if isinstance(estimator, Pipeline) else estimator
    if isinstance(last_step, Predictor):
        return last_step.outcome_type
    if isinstance(estimator, _HasTags) and not isinstance(estimator, type):
        estimator_type = get_tags(estimator).estimator_type
        for outcome_type in OUTCOMES.values():
            if estimator_type is not None and outcome_type.sklearn_type == estimator_type:
                return outcome_type
    raise OptionError(
        "evaluate takes a classifier such as SMMClassifier(), or another predictor, "
        f"not {estimator!r}."
    )


def is_search(estimator: BaseEstimator) -> bool:
    return isinstance(estimator, SMMSearchCV | GridSearchCV)


def final_model(model: BaseEstimator) -> BaseEstimator:
    """Return a fitted search's best estimator, or else the model itself."""
    if isinstance(model, SMMSearchCV):
        return model.best_estimator_ if model.__sklearn_is_fitted__() else model
    if isinstance(model, GridSearchCV | RandomizedSearchCV) and model.refit:
        with suppress(NotFittedError):
            check_is_fitted(model)
            return model.best_estimator_
    return model


@runtime_checkable
class _HasTags(Protocol):
    def __sklearn_tags__(self) -> Tags: ...
