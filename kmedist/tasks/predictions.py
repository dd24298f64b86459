"""Predictions as table columns, in which every score says what it points to."""

from typing import Any

import numpy as np

from kmedist.errors import OptionError
from kmedist.models.regressor import output_names
from kmedist.tasks.classification import positive_class

Outputs = dict[str, np.ndarray]
COVERAGE = 0.9


def final_model(model: Any) -> Any:
    return getattr(model, "best_estimator_", model)


def outputs_of(model: Any, data: Any, coverage: float | None = COVERAGE) -> Outputs:
    """``prediction`` and ``scores`` (bags, k); and ``probabilities`` or ``intervals``, where the model has them."""
    if not hasattr(final_model(model), "_all_scores"):
        return _foreign_outputs(model, data)
    model = final_model(model)
    scores = model._all_scores(data)
    outputs = {"prediction": model._predicted_from(scores), "scores": scores}
    if hasattr(model, "predict_proba"):
        outputs["probabilities"] = model._probabilities_from(scores)
    if hasattr(model, "predict_interval") and coverage is not None:
        outputs["intervals"] = model._intervals_from(scores, coverage).reshape(*scores.shape, 2)
    return outputs


def _foreign_outputs(model: Any, data: Any) -> Outputs:
    outputs = {"prediction": (scores := np.asarray(model.predict(data)))}
    if hasattr(model, "predict_proba"):
        outputs["probabilities"] = each = model.predict_proba(data)
        scores = each[:, 1] - each[:, 0] if each.shape[1] == 2 else each
    if hasattr(model, "decision_function"):
        scores = model.decision_function(data)
    return outputs | {"scores": scores.reshape(len(scores), -1)}


def class_columns(outputs: Outputs, classes: np.ndarray, positive: Any) -> Outputs:
    columns, is_binary = {"prediction": outputs["prediction"]}, len(classes) == 2
    shown = [classes.tolist().index(positive)] if is_binary else range(len(classes))
    for code in shown:
        columns[f"score_{classes[code]}"] = (
            outputs["scores"][:, 0] * (2 * code - 1) if is_binary else outputs["scores"][:, code]
        )
    for code in shown if "probabilities" in outputs else ():
        columns[f"probability_{classes[code]}"] = outputs["probabilities"][:, code]
    return columns


def response_columns(outputs: Outputs, names: Any) -> Outputs:
    columns = {}
    for j, name in enumerate(names):
        suffix = f"_{name}" if len(names) > 1 else ""
        columns[f"prediction{suffix}"] = outputs["scores"][:, j]
        if "intervals" in outputs:
            columns[f"lower{suffix}"], columns[f"upper{suffix}"] = outputs["intervals"][:, j].T
    return columns


def anomaly_columns(outputs: Outputs) -> Outputs:
    names = np.array(["ordinary", "anomaly"], object)
    return {
        "prediction": names[(outputs["prediction"] < 0).astype(int)],
        "score_anomaly": -outputs["scores"][:, 0],
    }


def ranking_columns(outputs: Outputs) -> Outputs:
    return {"score_higher": outputs["scores"][:, 0]}


def prediction_columns(
    model: Any, data: Any, positive: Any = None, coverage: float | None = None
) -> Outputs:
    """For any fitted SMM."""
    model = final_model(model)
    if positive is not None and model.task != "classification":
        raise OptionError(
            f"A positive class applies to classification, and this model is for {model.task}."
        )
    if coverage is not None and not hasattr(model, "predict_interval"):
        raise OptionError("Only a calibrated regression has intervals. Leave out the coverage.")
    outputs = outputs_of(model, data, COVERAGE if coverage is None else coverage)
    if model.task == "classification":
        return class_columns(outputs, model.classes_, positive_class(model.classes_, positive))
    if model.task == "regression":
        return response_columns(outputs, model.outputs_)
    return anomaly_columns(outputs) if model.task == "anomaly" else ranking_columns(outputs)


def label_columns(data: Any) -> Outputs:
    if data.labels is None:
        return {}
    columns = data.labels.reshape(len(data), -1).T
    names = [f"label_{name}" for name in output_names(data)] if len(columns) > 1 else ["label"]
    return dict(zip(names, columns, strict=True))
