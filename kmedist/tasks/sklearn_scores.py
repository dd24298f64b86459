"""scikit-learn's named scores, of predictions that are known already."""

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.metrics import get_scorer
from sklearn.utils import Tags


class _Replay(BaseEstimator):
    """A stand-in for a fitted estimator, whose input X is its own scores."""

    def __init__(self, predictions: np.ndarray, classes: np.ndarray | None) -> None:
        self.predictions = predictions
        self.classes = classes

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.estimator_type = "regressor" if self.classes is None else "classifier"
        return tags

    @property
    def classes_(self) -> np.ndarray | None:
        return self.classes

    def decision_function(self, scores: np.ndarray) -> np.ndarray:
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, scores: np.ndarray) -> np.ndarray:
        return self.predictions


def named_score(
    scoring: str,
    labels: np.ndarray,
    weights: np.ndarray | None,
    *,
    scores: np.ndarray,
    predictions: np.ndarray,
    classes: np.ndarray | None = None,
) -> float:
    """The score that ``scoring`` names, of a classifier if there are classes, or of a regressor."""
    # Some scores take no weights at all.
    options = {} if weights is None else {"sample_weight": weights}
    return get_scorer(scoring)(_Replay(predictions, classes), scores, labels, **options)
