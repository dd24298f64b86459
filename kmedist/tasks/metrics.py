"""For each task: how its bags go into folds, its metrics, and its trivial baseline."""

from typing import Any

import numpy as np
from sklearn.metrics import average_precision_score, r2_score, roc_auc_score

from kmedist.errors import DataError, OptionError, listing, warn
from kmedist.model_selection.splits import assign_folds, independent_counts
from kmedist.models.ranker import Preferences
from kmedist.models.regressor import output_names
from kmedist.tasks import predictions
from kmedist.tasks.classification import Classes, positive_class
from kmedist.tasks.predictions import Outputs
from kmedist.tasks.targets import numeric_labels, quantile_strata, single_output

Metrics = dict[str, float | None]


class Scorer:
    """Each fold has its own machine, so scores are ranked within a fold and never across folds."""

    classes: list[Any] | None = None
    positive: Any = None
    strata: np.ndarray
    trivial_name: str

    def __init__(self, data: Any, positive: Any) -> None:
        self.data, self.weights, self.labels = data, data.bag_weights, data.labels
        self._read_labels(positive)

    def _read_labels(self, positive: Any) -> None:
        if positive is not None:
            raise OptionError(
                "A positive class applies to classes only, and these labels are numbers. Leave it out."
            )
        self.labels = numeric_labels(self.labels, self.data.ids)
        self.strata = quantile_strata(self.labels.reshape(len(self.labels), -1)[:, 0])

    def _most_folds(self, unit: str) -> tuple[int, str]:
        count = len(self.data) if self.data.groups is None else len(np.unique(self.data.groups))
        if count < 4:
            raise DataError(
                f"There are only {count} {unit}s, which is too few to learn from some and test on others."
            )
        return min(count, len(self.data) // 2), f"There are only {count} {unit}s"

    def folds(self, wanted: int, seed: int) -> np.ndarray:
        most, reason = self._most_folds("bag" if self.data.groups is None else "group")
        if most < wanted:
            warn("fewer-folds", f"{reason}, so there are {most} folds.")
        return np.unique(
            assign_folds(self.strata, self.data.groups, min(wanted, most), seed),
            return_inverse=True,
        )[1]

    def metrics(self, outputs: Outputs, folds: np.ndarray) -> Metrics:
        raise NotImplementedError

    def trivial(self, folds: np.ndarray) -> Outputs:
        return {"prediction": np.ones(len(folds)), "scores": np.zeros((len(folds), 1))}

    def columns(self, outputs: Outputs) -> Outputs:
        raise NotImplementedError

    def _over_folds(
        self, metric: Any, truths: np.ndarray, scores: np.ndarray, folds: np.ndarray
    ) -> float | None:
        values = [
            metric(truth[rows], column[rows], sample_weight=self.weights[rows])
            for rows in (folds == fold for fold in range(folds.max() + 1))
            for truth, column in zip(truths, scores.T, strict=True)
            if 0 < truth[rows].sum() < rows.sum()
        ]
        return float(np.mean(values)) if values else None


class ClassificationScorer(Scorer):
    trivial_name = "majority_class"

    def _read_labels(self, positive: Any) -> None:
        self.labels = single_output(self.labels)
        self._classes = Classes.of(self.labels, self.data.ids)
        self.strata, self.classes = self._classes.codes, self._classes.names.tolist()
        self.positive = positive_class(self._classes.names, positive)

    def _most_folds(self, unit: str) -> tuple[int, str]:
        counts, names = independent_counts(self.strata, self.data.groups), self._classes.names
        if counts.min() < 2:
            raise DataError(
                f"Only one {unit} has the class {listing(names[counts < 2])}, so it cannot be both learned "
                f"and tested. Each class needs at least two {unit}s: merge such classes, or leave them out."
            )
        return (
            counts.min(),
            f"Class {listing([names[counts.argmin()]])} has only {counts.min()} {unit}s",
        )

    def folds(self, wanted: int, seed: int) -> np.ndarray:
        folds = super().folds(wanted, seed)
        if (alone := independent_counts(self.strata, folds) < 2).any():
            raise DataError(
                f"The groups put all of class {listing(self._classes.names[alone])} in one fold. "
                "Use more folds or finer groups."
            )
        return folds

    def metrics(self, outputs: Outputs, folds: np.ndarray) -> Metrics:
        correct, truths = (
            outputs["prediction"] == self.labels,
            self.strata == np.array(self._classes.scored)[:, None],
        )
        recalls = np.bincount(self.strata, self.weights * correct) / np.bincount(
            self.strata, self.weights
        )
        return {
            "accuracy": float(np.average(correct, weights=self.weights)),
            "balanced_accuracy": float(recalls.mean()),
            "roc_auc": self._over_folds(roc_auc_score, truths, outputs["scores"], folds),
        }

    def trivial(self, folds: np.ndarray) -> Outputs:
        winners = [
            np.bincount(self.strata, self.weights * (folds != fold)).argmax()
            for fold in range(folds.max() + 1)
        ]
        scores = np.zeros((len(folds), len(self._classes.scored)))
        return {"prediction": self._classes.names[winners][folds], "scores": scores}

    def columns(self, outputs: Outputs) -> Outputs:
        return predictions.class_columns(outputs, self._classes.names, self.positive)


class RegressionScorer(Scorer):
    trivial_name = "mean_response"

    def metrics(self, outputs: Outputs, folds: np.ndarray) -> Metrics:
        truth = self.labels.reshape(len(folds), -1)
        errors, covered = truth - outputs["scores"], None
        if "intervals" in outputs and np.isfinite(outputs["intervals"]).all():
            inside = (outputs["intervals"][..., 0] <= truth) & (
                truth <= outputs["intervals"][..., 1]
            )
            covered = float(np.average(inside.mean(axis=1), weights=self.weights))
        return {
            "r2": float(r2_score(truth, outputs["scores"], sample_weight=self.weights)),
            "rmse": float(np.sqrt(np.average(errors**2, axis=0, weights=self.weights)).mean()),
            "mae": float(np.average(np.abs(errors), axis=0, weights=self.weights).mean()),
            "coverage_90": covered,
        }

    def trivial(self, folds: np.ndarray) -> Outputs:
        truth = self.labels.reshape(len(folds), -1)
        means = [
            np.average(truth, axis=0, weights=self.weights * (folds != fold))
            for fold in range(folds.max() + 1)
        ]
        return {"scores": np.array(means)[folds]}

    def columns(self, outputs: Outputs) -> Outputs:
        return predictions.response_columns(outputs, output_names(self.data))


class RankingScorer(Scorer):
    trivial_name = "chance"

    def metrics(self, outputs: Outputs, folds: np.ndarray) -> Metrics:
        levels, scores = single_output(self.labels), outputs["scores"][:, 0]
        shares = [
            Preferences.of_levels(levels[rows], 0).accuracy(scores[rows], self.weights[rows])
            for rows in (folds == fold for fold in range(folds.max() + 1))
            if np.ptp(levels[rows])
        ]
        return {"pairwise_accuracy": float(np.mean(shares)) if shares else None}

    def columns(self, outputs: Outputs) -> Outputs:
        return predictions.ranking_columns(outputs)


class AnomalyScorer(Scorer):
    """The labels only judge: the machine never sees them."""

    trivial_name = "chance"

    def _read_labels(self, positive: Any) -> None:
        self.labels = single_output(self.labels)
        names, self.strata, counts = np.unique(self.labels, return_inverse=True, return_counts=True)
        if len(names) != 2:
            raise DataError(f"To judge anomalies the label needs two values, not {listing(names)}.")
        self.classes, self.positive = (
            names.tolist(),
            positive_class(names, names[counts.argmin()] if positive is None else positive),
        )

    def metrics(self, outputs: Outputs, folds: np.ndarray) -> Metrics:
        judged = (self.labels == self.positive)[None], -outputs["scores"], folds
        return {
            "roc_auc": self._over_folds(roc_auc_score, *judged),
            "average_precision": self._over_folds(average_precision_score, *judged),
        }

    def columns(self, outputs: Outputs) -> Outputs:
        return predictions.anomaly_columns(outputs)


SCORERS = {
    "classification": ClassificationScorer,
    "regression": RegressionScorer,
    "ranking": RankingScorer,
    "anomaly": AnomalyScorer,
}
