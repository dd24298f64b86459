"""Anomaly detection: learning what is ordinary, without labels."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from kmedist.data.collection import Collection
from kmedist.errors import DataError, listing
from kmedist.learn.labels import Label, known_labels, single_output, weights_of
from kmedist.learn.outcomes.calibration import (
    BagLosses,
    Calibration,
    ExplainedScore,
    Objective,
    Outputs,
)
from kmedist.learn.outcomes.classes import AUROC, ROC, positive_class
from kmedist.learn.outcomes.metrics import (
    Estimates,
    MetricRange,
    auroc,
    average_precision,
    ranking_sets,
    two_class_mean,
    weighted_mean,
)
from kmedist.learn.outcomes.outcome import Outcome, TargetScaling
from kmedist.learn.outcomes.size_curve import SizeCurve
from kmedist.solvers.problem import Problem
from kmedist.store.generation import Generation
from kmedist.summary import Metric

log = logging.getLogger("kmedist")

# Inner folds are added until this many held-out bags lie below the threshold.
_ENOUGH_FLAGGED = 100


@dataclass(frozen=True, eq=False)
class AnomalyCalibration(Calibration):
    """Verdicts from scores that are negative for anomalies. Tables show the score negated."""

    size_curve: SizeCurve | None = None

    score_target = "ordinary"
    shown_sign = -1
    shown_target = "anomaly"
    warns_of_shift = False

    @classmethod
    def from_store(cls, stored: Generation, objective: Objective) -> Self:
        calibration = super().from_store(stored, objective)
        if "size_curve" not in stored.arrays:
            return calibration
        return replace(calibration, size_curve=SizeCurve(*stored.arrays["size_curve"].read()))

    def arrays(self) -> dict[str, Any]:
        return {} if self.size_curve is None else {"size_curve": (np.array(self.size_curve), None)}

    def for_sizes(self, scores: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        if self.size_curve is None:
            return scores
        return self.size_curve.adjust(scores[:, 0], sizes)[:, None]

    def predict(self, scores: np.ndarray) -> np.ndarray:
        return np.where(scores[:, 0] < 0, -1, 1)

    def columns(self, outputs: Outputs, positive: Label | None) -> Outputs:
        verdicts = np.where(outputs["prediction"] < 0, "anomaly", "ordinary")
        return {"prediction": verdicts.astype(object), **super().columns(outputs, positive)}

    def explained_score(
        self, bags: Collection, scores: np.ndarray, target: Label | None
    ) -> ExplainedScore:
        losses = BagLosses(self.objective.loss, np.ones((len(bags), 1)), np.zeros((len(bags), 1)))
        return replace(super().explained_score(bags, scores, target), losses=losses)


@dataclass(frozen=True, eq=False)
class Anomalies(Outcome, task="anomaly"):
    """Bags of which most are ordinary. A label may mark the anomalies, but only to judge a model.

    ``codes`` are the labels' positions among the sorted ``names``.
    """

    codes: np.ndarray
    anomalous_label: Label | None

    title = "Anomaly detection"
    metrics: ClassVar = {
        "roc_auc": AUROC,
        "average_precision": Metric("average precision", 1, "higher is better"),
        "flagged": Metric("share flagged", 0, "of these bags, as anomalies"),
    }
    tested_metric = "roc_auc"
    plots = (ROC,)
    calibration_type = AnomalyCalibration
    sklearn_type = "outlier_detector"
    is_supervised = False
    label_fields = ("labels", "codes")

    @classmethod
    def unlabelled(cls, weights: np.ndarray) -> Self:
        """Make the outcome that a model is trained on, in which all bags are alike."""
        zeros = np.zeros(len(weights), np.int64)
        return cls(zeros, weights, np.zeros(1, np.int64), zeros, None)

    @classmethod
    def from_bags(cls, bags: Collection, positive: Label | None = None) -> Self:
        """Take the bags of the ``positive`` label, or else of the rarer one, as the anomalies."""
        labels = single_output(known_labels(bags))
        names, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
        if len(names) != 2:
            raise DataError(f"To judge anomalies the label needs two values, not {listing(names)}.")
        wanted = names[counts.argmin()] if positive is None else positive
        return cls(labels, weights_of(bags), names, codes, positive_class(names, wanted))

    @classmethod
    def from_cohort(
        cls, bags: Collection, names: np.ndarray | None, positive: Label | None = None
    ) -> Self:
        """Also accept bags that all have one label, of which only the share flagged is measured."""
        labels = single_output(known_labels(bags))
        if (labels == labels[0]).all():
            codes = np.zeros(len(labels), np.int64)
            return cls(labels, weights_of(bags), labels[:1], codes, positive)
        outcome = cls.from_bags(bags, positive)
        if positive is None:
            log.info(
                "Anomalies are taken to be the bags of the rarer label, %r. "
                "positive= (--positive) names another.",
                outcome.positive,
            )
        return outcome

    @property
    def classes(self) -> list[Label]:
        return self.names.tolist()

    @property
    def positive(self) -> Label | None:
        return self.anomalous_label

    @cached_property
    def strata(self) -> np.ndarray:
        return self.codes

    @cached_property
    def scaling(self) -> TargetScaling:
        # The duals sum to 1 in standard units, so that scores are on the scale of the kernel.
        total = self.objective.nu * self.weights.sum()
        return TargetScaling(np.zeros(1), np.array([total]), np.ones(1))

    def problems(self, weights: np.ndarray) -> list[Problem]:
        costs = weights / (self.objective.nu * weights.sum())
        return [Problem(np.ones(len(weights)), costs, 0.0, bias_cost=1.0)]

    def is_enough(self, held_out: np.ndarray) -> bool:
        n_flagged = held_out.sum() * (self.objective.contamination or 1.0)
        return super().is_enough(held_out) and n_flagged >= _ENOUGH_FLAGGED

    def estimates(self, outputs: Outputs, folds: np.ndarray) -> Estimates:
        """Measure how well low scores pick out the anomalies."""
        scores = -outputs["scores"][:, 0]
        if len(self.names) == 1:
            flagged = weighted_mean(scores > 0, self.weights, MetricRange.UNIT)
            return {"roc_auc": None, "average_precision": None, "flagged": flagged}
        is_anomaly = self.labels == self.positive
        arguments = (is_anomaly, scores, self.weights, ranking_sets(is_anomaly, folds))
        return {
            "roc_auc": two_class_mean(auroc, *arguments),
            "average_precision": two_class_mean(average_precision, *arguments),
        }

    def expected_scores(self) -> np.ndarray:
        return -(self.labels == self.positive)[:, None].astype(np.float64)
