"""What is learned of a bag: an ``Outcome`` for each task, which importing it here registers."""

import numpy as np
import pandas as pd

from kmedist.data.survival import is_survival
from kmedist.learn.outcomes.anomalies import Anomalies
from kmedist.learn.outcomes.classes import Classes
from kmedist.learn.outcomes.outcome import OUTCOMES, Outcome
from kmedist.learn.outcomes.ranks import Ranks
from kmedist.learn.outcomes.responses import Responses
from kmedist.learn.outcomes.survival import Survival

__all__ = [
    "OUTCOMES",
    "Anomalies",
    "Classes",
    "Outcome",
    "Ranks",
    "Responses",
    "Survival",
    "infer_outcome",
]

_MAX_NUMBERED_CLASSES = 20


def infer_outcome(labels: np.ndarray) -> tuple[type[Outcome], str]:
    """Guess the task from the labels. Also return the reason, as a phrase after "the label"."""
    if is_survival(labels):
        return Survival, "is a time to an event"
    n_values = len(pd.unique(labels.ravel()))
    if labels.dtype.kind not in "iuf":
        return Classes, f"has {n_values:,} values that are not numbers"
    if labels.size > len(labels):
        return Responses, "has several columns"
    if (labels != np.round(labels)).any():
        return Responses, "has fractions"
    max_classes = max(2, min(_MAX_NUMBERED_CLASSES, len(labels) // 3))
    outcome_type = Classes if n_values <= max_classes else Responses
    return outcome_type, f"has {n_values:,} different whole numbers"
