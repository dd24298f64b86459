"""What is learned from labels: a file for each task, with its targets, metrics and output columns.

A new task is a file here, an estimator in ``kmedist.models``, and an entry in ``TASKS``.
"""

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils import get_tags

from kmedist.errors import OptionError
from kmedist.tasks.anomaly import ANOMALY
from kmedist.tasks.base import Task
from kmedist.tasks.classification import CLASSIFICATION
from kmedist.tasks.ranking import RANKING
from kmedist.tasks.regression import REGRESSION

__all__ = [
    "ANOMALY",
    "CLASSIFICATION",
    "RANKING",
    "REGRESSION",
    "TASKS",
    "Task",
    "infer_task",
    "task_of",
]

TASKS: dict[str, Task] = {
    task.name: task for task in (CLASSIFICATION, REGRESSION, RANKING, ANOMALY)
}

_MOST_NUMBERED_CLASSES = 20


def task_of(estimator: BaseEstimator) -> Task:
    """The task of an SMM, a search, a pipeline or a scikit-learn predictor, fitted or not."""
    if hasattr(estimator, "__sklearn_tags__") and not isinstance(estimator, type):
        last_step = getattr(estimator, "_final_estimator", estimator)
        name = getattr(last_step, "task", None)
        if isinstance(name, str) and name in TASKS:
            return TASKS[name]
        estimator_type = get_tags(estimator).estimator_type
        for task in TASKS.values():
            if estimator_type is not None and task.sklearn_type == estimator_type:
                return task
    raise OptionError(
        "evaluate takes a classifier such as SMMClassifier(), or another predictor, "
        f"not {estimator!r}."
    )


def infer_task(labels: np.ndarray) -> tuple[Task, str]:
    """The task that labels suggest, and the reason, as a phrase to follow "the label"."""
    n_values = len(pd.unique(labels.ravel()))
    if labels.dtype.kind not in "iuf":
        return CLASSIFICATION, f"has {n_values:,} values that are not numbers"
    if labels.size > len(labels):
        return REGRESSION, "has several columns"
    if (labels != np.round(labels)).any():
        return REGRESSION, "has fractions"
    most_classes = max(2, min(_MOST_NUMBERED_CLASSES, len(labels) // 3))
    task = CLASSIFICATION if n_values <= most_classes else REGRESSION
    return task, f"has {n_values:,} different whole numbers"
