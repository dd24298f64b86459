"""What any fitted predictor says of some bags, in one form that every task can read."""

import numpy as np
from sklearn.base import BaseEstimator

from kmedist.data import Collection
from kmedist.data.table import Table
from kmedist.tasks.targets import output_names
from kmedist.typing import DataLike

# Arrays by name, each with a row for each bag.
Outputs = dict[str, np.ndarray]
# The share of bags that intervals cover, unless another is asked for.
COVERAGE = 0.9


def final_model(model: BaseEstimator) -> BaseEstimator:
    """A fitted search's best estimator, or else the model itself."""
    return getattr(model, "best_estimator_", model)


def outputs_of(model: BaseEstimator, data: DataLike, coverage: float | None = COVERAGE) -> Outputs:
    """A model's ``prediction`` and ``scores``, and any ``probabilities``, ``intervals`` or
    ``novelty``.

    The scores have a column for each machine. An SMM computes them once, for all the outputs.
    """
    if not hasattr(final_model(model), "_all_scores"):
        return _foreign_outputs(model, data)
    model = final_model(model)
    scores, novelty, trust = model._scored(data)
    outputs = {"prediction": model._predicted_from(scores), "scores": scores}
    if novelty is not None:
        outputs["novelty"] = novelty
    if hasattr(model, "predict_proba"):
        outputs["probabilities"] = model._probabilities_from(scores, trust)
    if hasattr(model, "predict_interval") and coverage is not None:
        intervals = model._intervals_from(scores, trust, coverage)
        outputs["intervals"] = intervals.reshape(*scores.shape, 2)
    return outputs


def _foreign_outputs(model: BaseEstimator, data: DataLike) -> Outputs:
    """The outputs of a predictor that is no SMM, with the finest that it gives as scores."""
    scores = np.asarray(model.predict(data))
    outputs = {"prediction": scores}
    if hasattr(model, "classes_"):
        is_predicted = scores.reshape(-1, 1) == np.asarray(model.classes_)
        scores = np.where(
            is_predicted[:, 1:] if len(model.classes_) == 2 else is_predicted, 1, -1.0
        )
    if hasattr(model, "predict_proba"):
        probabilities = model.predict_proba(data)
        outputs["probabilities"] = probabilities
        is_binary = probabilities.shape[1] == 2
        scores = probabilities[:, 1] - probabilities[:, 0] if is_binary else probabilities
    if hasattr(model, "decision_function"):
        scores = model.decision_function(data)
    outputs["scores"] = scores.reshape(len(scores), -1)
    return outputs


def label_columns(data: Collection | Table) -> Outputs:
    """Any labels as columns of a table: ``label``, or ``label_<name>`` for each of several."""
    if data.labels is None:
        return {}
    columns = data.labels.reshape(len(data), -1).T
    if len(columns) == 1:
        return {"label": columns[0]}
    return {
        f"label_{name}": column for name, column in zip(output_names(data), columns, strict=True)
    }
