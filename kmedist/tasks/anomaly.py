"""Anomaly detection: learning what is ordinary, without labels."""

import logging

import numpy as np
from sklearn.base import BaseEstimator

from kmedist.data import Collection
from kmedist.errors import DataError, listing
from kmedist.solvers.problem import Problem
from kmedist.tasks.base import Estimates, Scorer, Task, ranking_sets
from kmedist.tasks.classification import positive_class
from kmedist.tasks.estimates import Range, auroc, average_precision, weighted_mean
from kmedist.tasks.outputs import Outputs
from kmedist.tasks.targets import Label, Targets, Units, known_labels, single_output

log = logging.getLogger("kmedist")

# Folds are added until this many held-out bags lie below the threshold.
_ENOUGH_FLAGGED = 100
_SCORE_COLUMN = "score_anomaly"


class OrdinaryBags(Targets):
    """The targets of a one-class machine.

    The duals sum to 1 in standard units, so that scores are on the scale of the kernel.

    Attributes
    ----------
    flagged_share : the share of new bags to call anomalies, or None to keep the solver's threshold
    """

    def __init__(self, weights: np.ndarray, nu: float, flagged_share: float | None) -> None:
        self.flagged_share = flagged_share
        self.strata = np.zeros(len(weights), np.int64)
        self.units = Units(np.zeros(1), np.array([nu * weights.sum()]), np.ones(1))
        self._nu = nu

    def problems(self, weights: np.ndarray) -> list[Problem]:
        costs = weights / (self._nu * weights.sum())
        return [Problem(np.ones(len(weights)), costs, 0.0, bias_cost=1.0)]

    def is_enough(self, held_out: np.ndarray) -> bool:
        n_flagged = held_out.sum() * (self.flagged_share or 1.0)
        return super().is_enough(held_out) and n_flagged >= _ENOUGH_FLAGGED


class AnomalyScorer(Scorer):
    """How well low scores pick out the bags of the positive label, which the machine never saw."""

    def _read_labels(self, positive: Label | None) -> None:
        self.labels = single_output(self.labels)
        names, self.strata, counts = np.unique(self.labels, return_inverse=True, return_counts=True)
        if len(names) != 2:
            raise DataError(f"To judge anomalies the label needs two values, not {listing(names)}.")
        rarer = names[counts.argmin()]
        self.classes = names.tolist()
        self.positive = positive_class(names, rarer if positive is None else positive)

    def estimates(self, outputs: Outputs, folds: np.ndarray) -> Estimates:
        is_anomaly = self.labels == self.positive
        scores = -outputs["scores"][:, 0]
        sets = ranking_sets(is_anomaly, folds)
        return {
            "roc_auc": self._two_class_mean(auroc, is_anomaly, scores, sets),
            "average_precision": self._two_class_mean(average_precision, is_anomaly, scores, sets),
        }

    def columns(self, outputs: Outputs) -> Outputs:
        return _anomaly_columns(outputs)


class OneLabelScorer(AnomalyScorer):
    """The share of a cohort that is called anomalies, where all have one label."""

    def _read_labels(self, positive: Label | None) -> None:
        self.labels = single_output(self.labels)
        self.strata = np.zeros(len(self.labels), np.int64)
        self.classes = self.labels[:1].tolist()
        self.positive = positive

    def estimates(self, outputs: Outputs, folds: np.ndarray) -> Estimates:
        flagged = weighted_mean(outputs["scores"][:, 0] < 0, self.weights, Range.UNIT)
        return {"roc_auc": None, "average_precision": None, "flagged": flagged}


class Anomaly(Task):
    """The task of finding unusual bags. Tables negate its score, so that high is unusual."""

    name = "anomaly"
    title = "Anomaly detection"
    estimator_name = "OneClassSMM"
    sklearn_type = "outlier_detector"
    scorer = AnomalyScorer
    main_metric = "roc_auc"
    tested_metric = "roc_auc"
    plots = ("roc",)
    is_supervised = False
    score_sign = -1
    score_target = "anomaly"

    def scorer_for(self, model: BaseEstimator, data: Collection, positive: Label | None) -> Scorer:
        if len(np.unique(known_labels(data))) == 1:
            return OneLabelScorer(data, positive)
        scorer = self.scorer(data, positive)
        if positive is None:
            log.info(
                "Anomalies are taken to be the bags of the rarer label, %r. "
                "positive= (--positive) names another.",
                scorer.positive,
            )
        return scorer

    def _columns(self, model: BaseEstimator, outputs: Outputs, positive: Label | None) -> Outputs:
        return _anomaly_columns(outputs)

    def score_column(self, label: Label) -> str:
        return _SCORE_COLUMN


ANOMALY = Anomaly()


def _anomaly_columns(outputs: Outputs) -> Outputs:
    verdicts = np.where(outputs["prediction"] < 0, "anomaly", "ordinary")
    return {"prediction": verdicts.astype(object), _SCORE_COLUMN: -outputs["scores"][:, 0]}
