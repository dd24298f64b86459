"""Classification: labels as classes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from scipy import special

from kmedist.data.bag_table import constant, scaled
from kmedist.data.collection import Collection
from kmedist.data.rows import by_slices
from kmedist.data.spelling import Spellings
from kmedist.errors import DataError, OptionError, check_positive, listing, warn
from kmedist.learn.labels import Label, known_labels, single_output, weights_of
from kmedist.learn.outcomes.calibration import (
    BagLosses,
    Calibration,
    ExplainedScore,
    Objective,
    Outputs,
    Scored,
)
from kmedist.learn.outcomes.conformal import COVERAGE
from kmedist.learn.outcomes.metrics import (
    Estimates,
    MetricRange,
    auroc,
    mean_auroc,
    mean_estimate,
    ranking_sets,
    two_class_mean,
    weighted_mean,
)
from kmedist.learn.outcomes.outcome import HeldOut, Outcome, TargetScaling, unit_name
from kmedist.learn.outcomes.platt_scaling import (
    fit_platt,
    is_platt_fitted,
    log_odds_scaling,
    platt_probabilities,
    towards_shares,
)
from kmedist.learn.outcomes.rebalancing import rebalanced_classes
from kmedist.solvers.problem import Problem
from kmedist.store.columns import Column
from kmedist.store.generation import Generation
from kmedist.summary import Facts, Metric, Plot

# Inner folds are added until this many bags of each class have been held out.
_ENOUGH_OF_A_CLASS = 100

AUROC = Metric("AUROC", 1, "1 is perfect, and 0.5 is chance")
ROC = Plot(
    "roc",
    "ROC curves",
    "Hits against false alarms as the threshold moves. Nearer the top left is better. Of three or "
    "more classes, each is set against the rest.",
    needs_metric="roc_auc",
)


@dataclass(frozen=True, eq=False)
class ClassCalibration(Calibration):
    """Predicted classes, and probabilities by Platt scaling. ``platt`` is from ``fit_platt``."""

    platt: np.ndarray

    @classmethod
    def from_store(cls, stored: Generation, objective: Objective) -> Self:
        return cls(stored.arrays["classes"].read(), objective, stored.arrays["calibration"].read())

    def arrays(self) -> dict[str, Any]:
        return {"classes": (self.names, ("class",)), "calibration": (self.platt, ("coefficient",))}

    def predict(self, scores: np.ndarray) -> np.ndarray:
        return self.names[winning_codes(scores)]

    def probabilities(self, scored: Scored) -> np.ndarray:
        """Compute (bags, classes) probabilities, which move to the classes' shares with doubt."""
        values = self._trusting_probabilities(scored.scores)
        rows = np.flatnonzero(scored.trust < 1)
        if len(rows):
            assert scored.class_shares is not None
            values[rows] = towards_shares(values[rows], scored.class_shares, scored.trust[rows])
        return values

    def _trusting_probabilities(self, scores: np.ndarray) -> np.ndarray:
        if is_platt_fitted(self.platt):
            return by_slices(partial(platt_probabilities, platt=self.platt), scores)
        if not self.objective.loss.gives_log_odds:
            warn(
                "few-bags",
                "No training bag was held out, so the probabilities are not calibrated: only their "
                "order counts. Fit with calibrate=True, on at least two bags or groups of each "
                "class.",
            )
        elif scores.shape[1] > 1:
            return special.softmax(special.log_expit(scores), axis=1)
        return platt_probabilities(scores, self.platt)

    def outputs(self, scored: Scored, coverage: float = COVERAGE) -> Outputs:
        outputs = super().outputs(scored, coverage)
        if self.objective.calibrate or self.objective.loss.gives_log_odds:
            outputs["probabilities"] = self.probabilities(scored)
        return outputs

    def columns(self, outputs: Outputs, positive: Label | None) -> Outputs:
        """Give the prediction; and the score and probability of each class, or of the positive."""
        names = self.names
        positive = positive_class(names, positive)
        if len(names) == 2:
            code = names.tolist().index(positive)
            # The one machine scores the second class.
            sign = 1 if code == 1 else -1
            scores_by_code = {code: sign * outputs["scores"][:, 0]}
        else:
            scores_by_code = dict(enumerate(outputs["scores"].T))
        columns = {"prediction": outputs["prediction"]}
        for code, scores in scores_by_code.items():
            columns[self.score_column(names[code])] = scores
        if "probabilities" in outputs:
            for code in scores_by_code:
                columns[f"probability_{names[code]}"] = outputs["probabilities"][:, code]
        return columns

    def facts(self) -> Facts:
        return {"classes": self.names.tolist()}

    def column_facts(self, positive: Label | None) -> Facts:
        return self.facts() | {"positive": positive_class(self.names, positive)}

    def default_target(self, positive: Label | None) -> Label | None:
        return positive

    def explained_score(
        self, bags: Collection, scores: np.ndarray, target: Label | None
    ) -> ExplainedScore:
        predicted = winning_codes(scores)
        is_binary = len(self.names) == 2
        if target is not None:
            codes = np.full(len(bags), class_position(self.names, target, "target"))
        elif is_binary:
            codes = np.ones_like(predicted)
        else:
            codes = predicted
        if is_binary:
            # The one machine scores the second class.
            machines = np.zeros_like(codes)
            factors = np.where(codes == 1, 1.0, -1.0)
        else:
            machines = codes
            factors = np.ones(len(bags))
        loss = self.objective.loss
        losses = None
        if loss.is_lipschitz:
            signs = np.where(self._true_codes(bags, predicted) == codes, 1.0, -1.0)
            losses = BagLosses(loss, signs[:, None], np.full((len(bags), 1), loss.margin))
        return ExplainedScore(machines, factors, self.names[codes], losses=losses)

    def _true_codes(self, bags: Collection, predicted: np.ndarray) -> np.ndarray:
        """Code each bag's label. Where that is no known class, take the predicted code."""
        if bags.labels is None or bags.labels.size != len(bags):
            return predicted
        code_of = {name: code for code, name in enumerate(self.names.tolist())}
        labels = bags.labels.ravel().tolist()
        return np.array(
            [code_of.get(label, code) for label, code in zip(labels, predicted, strict=True)]
        )


@dataclass(frozen=True, eq=False)
class Classes(Outcome, task="classification"):
    """One class for each bag. ``codes`` are their positions among the sorted ``names``."""

    codes: np.ndarray
    positive_label: Label | None

    title = "Classification"
    metrics: ClassVar = {
        "roc_auc": AUROC,
        "accuracy": Metric("accuracy", 1, "the share of predictions that are right"),
        "balanced_accuracy": Metric("balanced accuracy", 1, "with each class counted equally"),
    }
    tested_metric = "roc_auc"
    plots = (ROC, Plot("confusion", "Confusion", "Bags on the diagonal were predicted rightly."))
    trivial_name = "majority_class"
    calibration_type = ClassCalibration
    sklearn_type = "classifier"
    predicts_classes = True
    label_fields = ("labels", "codes")

    @classmethod
    def from_bags(cls, bags: Collection, positive: Label | None = None) -> Self:
        labels = single_output(known_labels(bags))
        names, codes = _encode(labels, bags.table.lazy_ids)
        return cls(labels, weights_of(bags), names, codes, positive_class(names, positive))

    @classmethod
    def from_cohort(
        cls, bags: Collection, names: np.ndarray | None, positive: Label | None = None
    ) -> Self:
        """Code the labels by a fitted model's classes, of which the bags need not have all."""
        assert names is not None
        codes = _codes_among(names, single_output(known_labels(bags)))
        return cls(names[codes], weights_of(bags), names, codes, positive_class(names, positive))

    def relabel(self, bags: Collection) -> Collection:
        return bags.with_table(replace(bags.table, labels=self.labels))

    @property
    def classes(self) -> list[Label]:
        return self.names.tolist()

    @property
    def positive(self) -> Label | None:
        return self.positive_label

    @property
    def n_machines(self) -> int:
        return len(_machine_codes(self.names))

    @cached_property
    def _class_weights(self) -> np.ndarray:
        """The weight of each bag's class."""
        class_weight = self.objective.class_weight
        factors = np.ones(len(self.names))
        if isinstance(class_weight, Mapping):
            for name, factor in class_weight.items():
                checked = check_positive("A class weight", factor)
                factors[class_position(self.names, name, "class_weight")] = checked
        elif isinstance(class_weight, str) and class_weight == "balanced":
            factors = self.weights.sum() / len(factors) / np.bincount(self.codes, self.weights)
        elif class_weight is not None:
            raise OptionError(
                f"class_weight is None, 'balanced' or {{class: weight}}, not {class_weight!r}."
            )
        return factors[self.codes] if np.ptp(factors) else constant(factors[0], len(self))

    @property
    def training_weights(self) -> np.ndarray:
        return scaled(self.weights, self._class_weights)

    def _is_of_machine(self) -> np.ndarray:
        return self.codes[:, None] == np.array(_machine_codes(self.names))

    def targets(self, train: np.ndarray) -> np.ndarray:
        return np.where(self._is_of_machine(), np.int8(1), np.int8(-1))

    def problems(self, weights: np.ndarray) -> list[Problem]:
        costs = scaled(weights, self._class_weights)
        loss = self.objective.loss
        return [
            Problem(np.where(self.codes == code, 1.0, -1.0), costs, loss.margin, loss)
            for code in _machine_codes(self.names)
        ]

    @property
    def needs_held_out_scores(self) -> bool:
        # The log odds of each class against the rest do not add up to one model of the classes.
        is_calibrated_already = self.objective.loss.gives_log_odds and len(self.names) == 2
        return self.objective.calibrate and not is_calibrated_already

    def least_squares_scaling(self, held_out: HeldOut) -> TargetScaling:
        """Make the scores log odds."""
        codes = self.codes[held_out.rows]
        factors, intercepts = log_odds_scaling(held_out.scores, codes, held_out.weights)
        return replace(self.scaling, offset=intercepts, scale=factors)

    def calibrate(self, held_out: HeldOut | None) -> ClassCalibration:
        if held_out is None or not self.needs_held_out_scores:
            held_out = HeldOut.nothing(self.n_machines)
        platt = fit_platt(held_out.scores, self.codes[held_out.rows], held_out.weights)
        return ClassCalibration(self.names, self.objective, platt)

    def novelty_classes(self) -> tuple[np.ndarray, np.ndarray]:
        totals = np.bincount(self.codes, self.training_weights)
        return self.codes, totals / totals.sum()

    @cached_property
    def strata(self) -> np.ndarray:
        return self.codes

    def max_search_folds(self, groups: np.ndarray | None) -> int:
        return _independent_counts(self.codes, groups).min()

    def can_split(self, train: np.ndarray, test: np.ndarray) -> bool:
        return bool(test.any()) and len(np.unique(self.codes[train])) == len(self.names)

    def fold_weights(self, train: np.ndarray) -> np.ndarray:
        """Keep each class's share, or a small one's machine would score low when it is tested."""
        weights = self.weights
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

    def max_folds(self, groups: np.ndarray | None) -> tuple[int, str]:
        counts = _independent_counts(self.codes, groups)
        unit = unit_name(groups)
        if counts.min() < 2:
            raise DataError(
                f"Only one {unit} has the class {listing(self.names[counts < 2])}, so it "
                f"cannot be both learned and tested. Each class needs at least two {unit}s: "
                "merge such classes, or leave them out."
            )
        rarest = listing([self.names[counts.argmin()]])
        return counts.min(), f"Class {rarest} has only {counts.min()} {unit}s"

    def check_folds(self, folds: np.ndarray) -> None:
        is_in_one_fold = _independent_counts(self.codes, folds) < 2
        if is_in_one_fold.any():
            raise DataError(
                f"The groups put all of class {listing(self.names[is_in_one_fold])} in one fold. "
                "Use more folds or finer groups."
            )

    def can_learn_from(self, rows: np.ndarray) -> bool:
        has_every_class = len(np.unique(self.codes[rows])) == len(self.names)
        return has_every_class and super().can_learn_from(rows)

    def check_training(self, rows: np.ndarray, fold: Label) -> None:
        is_lacking = np.bincount(self.codes[rows], minlength=len(self.names)) == 0
        if is_lacking.any():
            raise DataError(
                f"Fold {fold!r} leaves no bag of class {listing(self.names[is_lacking])} to train "
                "on. Choose other folds, or leave that class out."
            )

    def rebalanced(
        self, trains: list[np.ndarray], groups: np.ndarray | None, rng: np.random.Generator
    ) -> list[np.ndarray]:
        return rebalanced_classes(trains, self.codes, self.weights, groups, rng)

    def estimates(self, outputs: Outputs, folds: np.ndarray) -> Estimates:
        codes = self.codes
        weights = self.weights
        if "prediction" in outputs:
            is_correct = outputs["prediction"] == self.names[codes]
        else:
            is_correct = winning_codes(outputs.get("probabilities", outputs["scores"])) == codes
        recalls = [
            weighted_mean(is_correct, weights * (codes == code), MetricRange.UNIT)
            for code in np.flatnonzero(np.bincount(codes, weights))
        ]
        sets = ranking_sets(codes, folds)
        areas = [
            two_class_mean(auroc, codes == code, scores, weights, sets)
            for code, scores in zip(_machine_codes(self.names), outputs["scores"].T, strict=True)
        ]
        return {
            "accuracy": weighted_mean(is_correct, weights, MetricRange.UNIT),
            "balanced_accuracy": mean_estimate(recalls) if len(recalls) > 1 else None,
            "roc_auc": mean_estimate(areas),
        }

    def tested_value(self, outputs: Outputs, folds: np.ndarray) -> float | None:
        are_members = self.codes[:, None] == _machine_codes(self.names)
        sets = ranking_sets(self.codes, folds)
        return mean_auroc(are_members, outputs["scores"], self.weights, sets)

    def trivial_outputs(self) -> Outputs:
        majority = np.bincount(self.codes, self.weights).argmax()
        return {
            "prediction": self.names[np.full(len(self), majority)],
            "scores": np.zeros((len(self), self.n_machines)),
        }

    def expected_scores(self) -> np.ndarray:
        return self._is_of_machine().astype(np.float64)


def _encode(labels: np.ndarray, ids: Column) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted classes, and the position among them of each bag's."""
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
    """Return the position of each label among a fitted model's classes."""
    present, codes = np.unique(labels, return_inverse=True)
    if present.dtype == names.dtype == object:
        present = Spellings.from_words(present, known=names.tolist()).respell_all(present)
    try:
        return np.array([class_position(names, label, "") for label in present.tolist()])[codes]
    except OptionError:
        raise DataError(
            f"The model has the classes {listing(names)}, and these bags have {listing(present)}. "
            "To be scored, each needs one of the model's: rename the labels, or leave bags out."
        ) from None


def _machine_codes(names: np.ndarray) -> range:
    """List the classes that get a machine: the second of two, or each against the rest."""
    return range(1, 2) if len(names) == 2 else range(len(names))


def winning_codes(scores: np.ndarray) -> np.ndarray:
    """Return the code of each bag's predicted class, given (bags, machines) scores."""
    if scores.shape[1] == 1:
        return (scores[:, 0] > 0).astype(np.int64)
    return scores.argmax(axis=1)


def _independent_counts(codes: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Count the groups, or without groups the bags, that have each class."""
    if groups is None:
        return np.bincount(codes)
    _, group_codes = np.unique(groups, return_inverse=True)
    distinct_pairs = np.unique(np.stack([codes, group_codes]), axis=1)
    return np.bincount(distinct_pairs[0])


def class_position(names: np.ndarray, wanted: Label, role: str) -> int:
    """Find a class, which may be spelled as text, as a command gives it.

    ``role`` is the argument that named it, for the error.
    """
    for position, name in enumerate(names.tolist()):
        spellings = (str(name), str(name).lower()) if isinstance(name, bool) else (str(name),)
        if name == wanted or str(wanted) in spellings:
            return position
    raise OptionError(
        f"{role} names {wanted!r}, which is not one of the classes, {listing(names)}."
    )


def positive_class(names: np.ndarray, wanted: Label | None) -> Label | None:
    """Choose the one of two classes that high scores point to. Of more, there is none."""
    if wanted is None:
        return names.tolist()[1] if len(names) == 2 else None
    if len(names) != 2:
        raise OptionError(
            f"A positive class applies to two classes only, and there are {len(names)}. "
            "Leave it out."
        )
    return names.tolist()[class_position(names, wanted, "The positive class")]
