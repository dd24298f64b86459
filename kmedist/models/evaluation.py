"""Cross-validation by bag, beside baselines."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone, is_classifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.utils import _safe_indexing

from kmedist.cluster import progress
from kmedist.data import Bags, Collection, Distributions, as_collection
from kmedist.embedding.embed import embed
from kmedist.errors import DataError, OptionError, check_integer, check_seed, listing, warn
from kmedist.models.classifier import SMMClassifier, classes_from_scores
from kmedist.models.predictions import positive_class, prediction_table
from kmedist.models.splits import assign_folds, independent_counts
from kmedist.models.targets import Classes, labels_of, weights_of


@dataclass(frozen=True, eq=False)
class Evaluation:
    """What ``evaluate`` found.

    Attributes
    ----------
    metrics : dict
        ``accuracy`` and ``balanced_accuracy`` over all the held-out predictions, and ``roc_auc``
        as the mean over folds (and over classes, each against the rest).
    baselines : dict
        The same metrics on the same folds, for ``svm_on_means`` and ``majority_class``.
    predictions : DataFrame
        For each bag: ``id``, ``label``, ``fold``, ``prediction`` and ``score_<class>``.
    """

    task: str
    n_bags: int
    n_samples: int
    n_folds: int
    classes: list[Any]
    positive: Any
    metrics: dict[str, float | None]
    baselines: dict[str, dict[str, float | None]]
    predictions: pd.DataFrame

    def __repr__(self) -> str:
        table = pd.DataFrame({"model": self.metrics, **self.baselines}, dtype=float).T
        return f"{self.n_folds}-fold cross-validation on {self.n_bags:,} bags\n{table.round(3)}"


def evaluate(
    estimator: Any, data: Any, y: Any = None, *, folds: int = 5, positive: Any = None, random_state: Any = 0
) -> Evaluation:
    """Cross-validate a classifier by bag, beside an SVM on the bag means and the majority class.

    An ``SMMClassifier``'s embeddings or Gram matrix are computed once, which uses no labels. Level 2, C
    and the machine are fitted within each fold. Groups stay in one fold, and bag weights count in the metrics.

    Parameters
    ----------
    estimator : classifier
    data : Bags, Gaussians, Embeddings, Gram, list of (n_i, d) arrays, or (m, d) table
        Embeddings and Gram matrices do not hold the bag means, so they get only the majority baseline.
    y : array of shape (m,), default ``data.labels``
    folds : int
        Lowered, with a warning, to the number of bags or groups in the smallest class.
    positive : class, optional
        With two classes, the one that high scores point to. By default, the one that sorts last.
    random_state : int
        Seeds the folds.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> y = np.arange(40) % 2
    >>> X = [rng.normal(scale=1 + label, size=(100, 2)) for label in y]
    >>> evaluate(SMMClassifier(), X, y).metrics["roc_auc"]
    1.0
    """
    if not hasattr(estimator, "__sklearn_tags__") or isinstance(estimator, type) or not is_classifier(estimator):
        raise OptionError(f"evaluate takes a classifier such as SMMClassifier(), not {estimator!r}.")
    given, data, seed = data, as_collection(data), check_seed(random_state)
    labels, counted = labels_of(data, y), weights_of(data, None) > 0
    data, labels = (data, labels) if counted.all() else (data[counted], labels[counted])
    classes, weights = Classes.of(labels, data.ids), weights_of(data, None)
    positive = positive_class(classes.names, positive)
    assigned = _folds(classes, data.groups, check_integer("folds", folds, 2), seed)

    def judged(predicted: np.ndarray, scores: np.ndarray) -> dict[str, float | None]:
        return _metrics(classes, predicted == labels, scores, weights, assigned)

    # Any other classifier gets a plain table as it was given.
    is_table = not isinstance(given, Collection) and not isinstance(estimator, SMMClassifier) and data.sizes.max() == 1
    predicted, scores = _cross_predict(estimator, given if is_table else data, labels, assigned, "Cross-validating")
    baselines = {}
    if isinstance(data, Distributions):
        svm = SMMClassifier(level2=None, random_state=seed)
        baselines["svm_on_means"] = judged(*_cross_predict(svm, bag_means(data), labels, assigned, "Baseline"))
    baselines["majority_class"] = judged(_majority(classes, weights, assigned), np.zeros_like(scores))
    table = prediction_table(data.ids, classes.names, predicted, scores, positive)
    table.insert(1, "label", labels)
    table.insert(2, "fold", assigned)
    return Evaluation(
        "classification",
        len(data),
        int(data.sizes.sum()),
        int(assigned.max()) + 1,
        classes.names.tolist(),
        positive,
        judged(predicted, scores),
        baselines,
        table,
    )


def _folds(classes: Classes, groups: np.ndarray | None, wanted: int, seed: int) -> np.ndarray:
    counts, unit = independent_counts(classes.codes, groups), "bag" if groups is None else "group"
    if counts.min() < 2:
        raise DataError(
            f"Only one {unit} has the class {listing(classes.names[counts < 2])}, so it cannot be both learned "
            f"and tested. Each class needs at least two {unit}s: merge such classes, or leave them out."
        )
    if counts.min() < wanted:
        smallest = listing([classes.names[counts.argmin()]])
        warn("fewer-folds", f"Class {smallest} has only {counts.min()} {unit}s, so there are {counts.min()} folds.")
    _, folds = np.unique(assign_folds(classes.codes, groups, min(wanted, counts.min()), seed), return_inverse=True)
    if (alone := independent_counts(classes.codes, folds) < 2).any():
        raise DataError(
            f"The groups put all of class {listing(classes.names[alone])} in one fold. Use more folds or finer groups."
        )
    return folds


def bag_means(bags: Distributions) -> Bags:
    """Each bag as the one point at its mean."""
    means = Bags(embed(bags, kernel="linear").values, np.arange(len(bags) + 1))
    return means.with_table(bags.table)


def _cross_predict(
    estimator: Any, data: Any, labels: np.ndarray, folds: np.ndarray, label: str
) -> tuple[np.ndarray, np.ndarray]:
    """Each bag's class and scores, from the model that did not see it."""
    is_smm = isinstance(estimator, SMMClassifier)
    estimator, data = estimator.represent(data) if is_smm else (estimator, data)
    predicted, parts = np.empty_like(labels), []
    with progress.stage(label, int(folds.max()) + 1) as advance, progress.listening(None):
        for fold in range(folds.max() + 1):
            train, test = (_safe_indexing(data, np.flatnonzero(rows)) for rows in (folds != fold, folds == fold))
            model = _fitted(clone(estimator), train, labels[folds != fold])
            parts.append(_scores(model, test))
            predicted[folds == fold] = classes_from_scores(model.classes_, parts[-1]) if is_smm else model.predict(test)
            advance()
    scores = np.concatenate(parts)
    scores[np.argsort(folds, kind="stable")] = scores.copy()
    return predicted, scores


def _fitted(model: Any, data: Any, labels: np.ndarray) -> Any:
    """scikit-learn's searches are told the groups, and their default splitter is swapped for one that keeps them."""
    if not isinstance(data, Collection) or data.groups is None or not hasattr(model, "cv"):
        return model.fit(data, labels)
    if model.cv is None or isinstance(model.cv, int):
        model.set_params(cv=StratifiedGroupKFold(model.cv or 5))
    return model.fit(data, labels, groups=data.groups)


def _scores(model: Any, data: Collection) -> np.ndarray:
    if hasattr(model, "decision_function"):
        return model.decision_function(data)
    probabilities = model.predict_proba(data)
    return probabilities[:, 1] - probabilities[:, 0] if probabilities.shape[1] == 2 else probabilities


def _majority(classes: Classes, weights: np.ndarray, folds: np.ndarray) -> np.ndarray:
    winners = [np.bincount(classes.codes, weights * (folds != fold)).argmax() for fold in range(folds.max() + 1)]
    return classes.names[winners][folds]


def _metrics(
    classes: Classes, correct: np.ndarray, scores: np.ndarray, weights: np.ndarray, folds: np.ndarray
) -> dict[str, float | None]:
    # Each fold has its own machine, so scores are ranked within a fold and never across folds.
    areas, scores = [], scores.reshape(len(scores), -1)
    for fold in range(folds.max() + 1):
        rows = folds == fold
        for column, code in enumerate(classes.scored):
            if 0 < (truth := classes.codes[rows] == code).sum() < rows.sum():
                areas.append(roc_auc_score(truth, scores[rows, column], sample_weight=weights[rows]))
    recalls = np.bincount(classes.codes, weights * correct) / np.bincount(classes.codes, weights)
    return {
        "accuracy": float(np.average(correct, weights=weights)),
        "balanced_accuracy": float(recalls.mean()),
        "roc_auc": float(np.mean(areas)) if areas else None,
    }
