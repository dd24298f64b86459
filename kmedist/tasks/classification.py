"""Classification: labels as classes."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from kmedist.data import Collection
from kmedist.data.bag_table import constant, scaled
from kmedist.errors import DataError, OptionError, check_positive, listing
from kmedist.solvers.losses import Loss
from kmedist.solvers.problem import Problem
from kmedist.store.columns import Column
from kmedist.tasks.base import Estimates, Scorer, Task, ranking_sets
from kmedist.tasks.estimates import Range, auroc, mean_estimate, weighted_mean
from kmedist.tasks.outputs import Outputs
from kmedist.tasks.sklearn_scores import named_score
from kmedist.tasks.targets import Label, Targets, Units, single_output

# None, "balanced", or a weight for any of the classes.
ClassWeight = str | Mapping[Label, float] | None

# Folds are added until this many bags of each class have been held out.
_ENOUGH_OF_A_CLASS = 100


class Classes(Targets):
    """The targets of a classifier.

    Attributes
    ----------
    names : the classes, sorted
    codes : the position in ``names`` of each bag's class
    class_weights : the weight of each bag's class
    """

    def __init__(
        self,
        labels: np.ndarray,
        ids: Column,
        weights: np.ndarray,
        class_weight: ClassWeight,
        loss: Loss,
    ) -> None:
        self.names, self.codes = _encode(labels, ids)
        factors = self._weights_by_class(class_weight, weights)
        self.class_weights = (
            factors[self.codes] if np.ptp(factors) else constant(factors[0], len(weights))
        )
        self.loss = loss
        self.strata = self.codes
        self.units = Units.plain(len(_machine_codes(self.names)))

    def _weights_by_class(self, class_weight: ClassWeight, weights: np.ndarray) -> np.ndarray:
        factors = np.ones(len(self.names))
        if isinstance(class_weight, Mapping):
            for name, factor in class_weight.items():
                checked = check_positive("A class weight", factor)
                factors[class_position(self.names, name, "class_weight")] = checked
        elif isinstance(class_weight, str) and class_weight == "balanced":
            factors = weights.sum() / len(factors) / np.bincount(self.codes, weights)
        elif class_weight is not None:
            raise OptionError(
                f"class_weight is None, 'balanced' or {{class: weight}}, not {class_weight!r}."
            )
        return factors

    def problems(self, weights: np.ndarray) -> list[Problem]:
        costs = scaled(weights, self.class_weights)
        return [
            Problem(np.where(self.codes == code, 1.0, -1.0), costs, self.loss.margin, self.loss)
            for code in _machine_codes(self.names)
        ]

    def for_least_squares(self) -> tuple[np.ndarray, np.ndarray]:
        is_of_class = self.codes[:, None] == np.array(_machine_codes(self.names))
        return np.where(is_of_class, np.int8(1), np.int8(-1)), self.class_weights

    def take(self, rows: np.ndarray) -> Self:
        part = copy.copy(self)
        part.codes = part.strata = self.codes[rows]
        part.class_weights = self.class_weights[rows]
        return part

    def most_folds(self, groups: np.ndarray | None) -> int:
        return _independent_counts(self.codes, groups).min()

    def can_split(self, train: np.ndarray, test: np.ndarray) -> bool:
        return bool(test.any()) and len(np.unique(self.codes[train])) == len(self.names)

    def rebalanced(self, weights: np.ndarray, train: np.ndarray) -> np.ndarray:
        """Weights with which each class keeps its share in a fold.

        Otherwise a small class's machine would score low just when its bag is held out.
        """
        kept = weights * train
        if len(self.names) == 2:
            return kept
        factors = np.bincount(self.codes, weights) / np.bincount(self.codes, kept)
        return kept * factors[self.codes] * kept.sum() / weights.sum()

    def indispensable(self, test: np.ndarray) -> np.ndarray:
        return ~np.isin(self.codes, self.codes[~test])

    def is_enough(self, held_out: np.ndarray) -> bool:
        counts = np.bincount(self.codes[held_out], minlength=len(self.names))
        return super().is_enough(held_out) and counts.min() >= _ENOUGH_OF_A_CLASS

    def sklearn_score(
        self, scoring: str, scores: np.ndarray, rows: np.ndarray, weights: np.ndarray | None
    ) -> float:
        return named_score(
            scoring,
            self.names[self.codes[rows]],
            weights,
            scores=scores,
            predictions=self.names[winning_codes(scores)],
            classes=self.names,
        )


class ClassificationScorer(Scorer):
    """Accuracy, balanced accuracy and the area under the ROC curve. ``strata`` are the classes."""

    trivial_name = "majority_class"

    def __init__(
        self, data: Collection, positive: Label | None, names: np.ndarray | None = None
    ) -> None:
        """``names`` are a fitted model's classes, of which the bags need not have all."""
        self._fitted_names = names
        super().__init__(data, positive)

    def _read_labels(self, positive: Label | None) -> None:
        self.labels = single_output(self.labels)
        if self._fitted_names is None:
            self._names, self.strata = _encode(self.labels, self.data.table.lazy_ids)
        else:
            self._names = self._fitted_names
            self.strata = _codes_among(self._names, self.labels)
            self.labels = self._names[self.strata]
            self.data = self.data.with_table(replace(self.data.table, labels=self.labels))
        self.classes = self._names.tolist()
        self.positive = positive_class(self._names, positive)

    def most_folds(self) -> tuple[int, str]:
        counts = _independent_counts(self.strata, self.data.groups)
        if counts.min() < 2:
            raise DataError(
                f"Only one {self._unit} has the class {listing(self._names[counts < 2])}, so it "
                f"cannot be both learned and tested. Each class needs at least two {self._unit}s: "
                "merge such classes, or leave them out."
            )
        rarest = listing([self._names[counts.argmin()]])
        return counts.min(), f"Class {rarest} has only {counts.min()} {self._unit}s"

    def check_folds(self, folds: np.ndarray) -> None:
        is_in_one_fold = _independent_counts(self.strata, folds) < 2
        if is_in_one_fold.any():
            raise DataError(
                f"The groups put all of class {listing(self._names[is_in_one_fold])} in one fold. "
                "Use more folds or finer groups."
            )

    def can_learn_from(self, rows: np.ndarray) -> bool:
        has_every_class = len(np.unique(self.strata[rows])) == len(self._names)
        return has_every_class and super().can_learn_from(rows)

    def check_training(self, rows: np.ndarray, fold: Label) -> None:
        is_lacking = np.bincount(self.strata[rows], minlength=len(self._names)) == 0
        if is_lacking.any():
            raise DataError(
                f"Fold {fold!r} leaves no bag of class {listing(self._names[is_lacking])} to train "
                "on. Choose other folds, or leave that class out."
            )

    def estimates(self, outputs: Outputs, folds: np.ndarray) -> Estimates:
        if "prediction" in outputs:
            is_correct = outputs["prediction"] == self._names[self.strata]
        else:
            scores = outputs.get("probabilities", outputs["scores"])
            is_correct = winning_codes(scores) == self.strata
        class_totals = np.bincount(self.strata, self.weights)
        recalls = [
            weighted_mean(is_correct, self.weights * (self.strata == code), Range.UNIT)
            for code in np.flatnonzero(class_totals)
        ]
        sets = ranking_sets(self.strata, folds)
        areas = [
            self._two_class_mean(auroc, self.strata == code, scores, sets)
            for code, scores in zip(_machine_codes(self._names), outputs["scores"].T, strict=True)
        ]
        return {
            "accuracy": weighted_mean(is_correct, self.weights, Range.UNIT),
            "balanced_accuracy": mean_estimate(recalls) if len(recalls) > 1 else None,
            "roc_auc": mean_estimate(areas),
        }

    def trivial_outputs(self) -> Outputs:
        majority = np.bincount(self.strata, self.weights).argmax()
        n_bags = len(self.strata)
        return {
            "prediction": self._names[np.full(n_bags, majority)],
            "scores": np.zeros((n_bags, len(_machine_codes(self._names)))),
        }

    def columns(self, outputs: Outputs) -> Outputs:
        return _class_columns(outputs, self._names, self.positive)


class Classification(Task):
    """The task of telling which of several classes a bag belongs to."""

    name = "classification"
    title = "Classification"
    estimator_name = "SMMClassifier"
    sklearn_type = "classifier"
    scorer = ClassificationScorer
    main_metric = "accuracy"
    tested_metric = "roc_auc"
    plots = ("roc", "confusion")
    predicts_classes = True

    def scorer_for(self, model: BaseEstimator, data: Collection, positive: Label | None) -> Scorer:
        return ClassificationScorer(data, positive, np.asarray(model.classes_))

    def _columns(self, model: BaseEstimator, outputs: Outputs, positive: Label | None) -> Outputs:
        return _class_columns(outputs, model.classes_, positive_class(model.classes_, positive))

    def prediction_facts(
        self, model: BaseEstimator, positive: Label | None
    ) -> dict[str, list[Label] | Label | None]:
        return {
            "classes": model.classes_.tolist(),
            "positive": positive_class(model.classes_, positive),
        }

    def default_target(self, model: BaseEstimator, positive: Label | None) -> Label | None:
        return positive


CLASSIFICATION = Classification()


def _encode(labels: np.ndarray, ids: Column) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes, and the position among them of each bag's."""
    labels = single_output(labels)
    if labels.dtype.kind == "f":
        is_fractional = ~np.isfinite(labels) | (labels != np.round(labels))
        if is_fractional.any():
            first = is_fractional.argmax()
            raise DataError(
                f"The labels look continuous: bag {str(ids[first])!r} has {labels[first]}. "
                "A classifier needs classes: give them as text, "
                "or use SMMRegressor (--task regression)."
            )
    codes, names = pd.factorize(labels, sort=True)
    if len(names) < 2:
        raise DataError(
            f"There is only one class, {listing(names)}, among the bags that have any weight. "
            "A classifier needs at least two classes: check the label column."
        )
    return names, codes


def _codes_among(names: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The position of each label among a fitted model's classes."""
    present, codes = np.unique(labels, return_inverse=True)
    try:
        return np.array([class_position(names, label, "") for label in present.tolist()])[codes]
    except OptionError:
        raise DataError(
            f"The model has the classes {listing(names)}, and these bags have {listing(present)}. "
            "To be scored, each needs one of the model's: rename the labels, or leave bags out."
        ) from None


def _machine_codes(names: np.ndarray) -> range:
    """The classes that get a machine: the second of two, or else each against the rest."""
    return range(1, 2) if len(names) == 2 else range(len(names))


def winning_codes(scores: np.ndarray) -> np.ndarray:
    """The code of each bag's predicted class, given the scores of the machines."""
    if scores.shape[1] == 1:
        return (scores[:, 0] > 0).astype(np.int64)
    return scores.argmax(axis=1)


def _independent_counts(codes: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """The number of groups, or without groups of bags, that have each class."""
    if groups is None:
        return np.bincount(codes)
    _, group_codes = np.unique(groups, return_inverse=True)
    distinct_pairs = np.unique(np.stack([codes, group_codes]), axis=1)
    return np.bincount(distinct_pairs[0])


def class_position(names: np.ndarray, wanted: Label, role: str) -> int:
    """The position of a class, which may be spelled as text, since a command gives it so."""
    for position, name in enumerate(names.tolist()):
        spellings = (str(name), str(name).lower()) if isinstance(name, bool) else (str(name),)
        if name == wanted or str(wanted) in spellings:
            return position
    raise OptionError(
        f"{role} names {wanted!r}, which is not one of the classes, {listing(names)}."
    )


def positive_class(names: np.ndarray, wanted: Label | None) -> Label | None:
    """The one of two classes that high scores point to, by default the last. None if more."""
    if wanted is None:
        return names.tolist()[1] if len(names) == 2 else None
    if len(names) != 2:
        raise OptionError(
            f"A positive class applies to two classes only, and there are {len(names)}. "
            "Leave it out."
        )
    return names.tolist()[class_position(names, wanted, "The positive class")]


def _class_columns(outputs: Outputs, names: np.ndarray, positive: Label | None) -> Outputs:
    """The prediction; and the score and any probability of each class, or of the positive one."""
    if len(names) == 2:
        code = names.tolist().index(positive)
        # The one machine scores the second class.
        sign = 1 if code == 1 else -1
        scores_by_code = {code: sign * outputs["scores"][:, 0]}
    else:
        scores_by_code = dict(enumerate(outputs["scores"].T))
    columns = {"prediction": outputs["prediction"]}
    for code, scores in scores_by_code.items():
        columns[CLASSIFICATION.score_column(names[code])] = scores
    if "probabilities" in outputs:
        for code in scores_by_code:
            columns[f"probability_{names[code]}"] = outputs["probabilities"][:, code]
    return columns
