"""Regression: labels as real responses, one or several for each bag."""

import copy
from typing import Self

import numpy as np
from sklearn.base import BaseEstimator

from kmedist.data import Collection
from kmedist.errors import DataError
from kmedist.solvers.losses import Loss
from kmedist.solvers.problem import Problem
from kmedist.solvers.terms import BothSides
from kmedist.tasks.base import Estimates, Scorer, Task
from kmedist.tasks.estimates import (
    Estimate,
    Range,
    mean_absolute,
    mean_estimate,
    r_squared,
    root_mean_square,
    weighted_mean,
)
from kmedist.tasks.outputs import Outputs
from kmedist.tasks.sklearn_scores import named_score
from kmedist.tasks.targets import (
    Label,
    Targets,
    Units,
    known_labels,
    numeric_labels,
    output_names,
    quantile_strata,
    weights_of,
    with_targets,
)

# As a share of the response's standard deviation.
_AUTO_EPSILON = 0.1


class Responses(Targets):
    """The targets of a regressor. Each output is standardised, and gets its own C.

    Attributes
    ----------
    names : the outputs' names
    labels : the responses in their own units and shape
    values : the responses in standard units, as (bags, outputs)
    epsilons : each output's ε in standard units, which is 0 if the loss has none
    """

    shares_c = False

    def __init__(self, data: Collection, loss: Loss, epsilon: str | float) -> None:
        self.labels = numeric_labels(known_labels(data), data.table.lazy_ids)
        self.names = output_names(data)
        self.loss = loss

        weights = weights_of(data)
        values = self.labels.reshape(len(data), -1)
        means = np.average(values, axis=0, weights=weights)
        spreads = np.sqrt(np.average((values - means) ** 2, axis=0, weights=weights))
        spreads = np.where(np.ptp(values, axis=0) > 0, spreads, 1.0)
        self.values = (values - means) / spreads
        self.strata = quantile_strata(values[:, 0])

        if loss.uses_epsilon:
            widths = _AUTO_EPSILON * spreads if isinstance(epsilon, str) else epsilon
            self.epsilons = widths / spreads
            # This loss grows with the spread, and the penalty with its square.
            self.units = Units(means, spreads, cost=spreads)
        else:
            self.epsilons = np.zeros(len(means))
            self.units = Units(means, spreads, cost=np.ones(len(means)))

    def problems(self, weights: np.ndarray) -> list[Problem]:
        if not self.loss.uses_epsilon:
            signs = np.ones(len(weights))
            return [Problem(signs, weights, np.array(y), self.loss) for y in self.values.T]
        signs = np.repeat([1.0, -1.0], len(weights))
        costs = np.tile(weights, 2)
        return [
            Problem(signs, costs, np.r_[y, -y] - epsilon, self.loss, BothSides())
            for y, epsilon in zip(self.values.T, self.epsilons, strict=True)
        ]

    def for_least_squares(self) -> tuple[np.ndarray, np.ndarray]:
        return self.values, np.ones(len(self.values))

    def take(self, rows: np.ndarray) -> Self:
        part = copy.copy(self)
        part.labels = self.labels[rows]
        part.values = self.values[rows]
        part.strata = self.strata[rows]
        return part

    def sklearn_score(
        self, scoring: str, scores: np.ndarray, rows: np.ndarray, weights: np.ndarray | None
    ) -> float:
        labels = self.labels[rows].reshape(scores.shape)
        return named_score(scoring, labels, weights, scores=scores, predictions=scores)


class RegressionScorer(Scorer):
    """R², the errors and the coverage of any intervals, each as a mean over the outputs."""

    trivial_name = "mean_response"

    def estimates(self, outputs: Outputs, folds: np.ndarray) -> Estimates:
        weights = self.weights
        truth = self.labels.reshape(len(folds), -1)
        errors = truth - outputs["scores"]
        by_output = list(zip(truth.T, errors.T, strict=True))
        misses = truth - outputs.get("medians", outputs["scores"])
        return {
            "r2": mean_estimate([r_squared(y, error, weights) for y, error in by_output]),
            "rmse": mean_estimate([root_mean_square(error, weights) for error in errors.T]),
            "mae": mean_estimate([mean_absolute(miss, weights) for miss in misses.T]),
            "coverage_90": self._coverage(truth, outputs.get("intervals")),
        }

    def _coverage(self, truth: np.ndarray, intervals: np.ndarray | None) -> Estimate | None:
        """The share of responses within their intervals, if there are finite ones."""
        if intervals is None or not np.isfinite(intervals).all():
            return None
        is_inside = (intervals[..., 0] <= truth) & (truth <= intervals[..., 1])
        return weighted_mean(is_inside.mean(axis=1), self.weights, Range.UNIT)

    def _label_groups(self, scorer: Self, groups: np.ndarray) -> bool:
        scorer.labels = self._group_means(self.labels.reshape(len(groups), -1), groups)
        return True

    def trivial_outputs(self) -> Outputs:
        truth = self.labels.reshape(len(self.labels), -1)
        means = np.average(truth, axis=0, weights=self.weights)
        order = np.argsort(truth, axis=0)
        middles = (np.cumsum(self.weights[order], axis=0) < self.weights.sum() / 2).sum(axis=0)
        outputs = np.arange(truth.shape[1])
        medians = truth[order[middles, outputs], outputs]
        # On a skewed response, noise would gain on the mean in absolute error.
        return {
            "scores": np.tile(means, (len(truth), 1)),
            "medians": np.tile(medians, (len(truth), 1)),
        }

    def columns(self, outputs: Outputs) -> Outputs:
        return _response_columns(outputs, output_names(self.data))


class Regression(Task):
    """The task of predicting the numbers that go with a bag."""

    name = "regression"
    title = "Regression"
    estimator_name = "SMMRegressor"
    sklearn_type = "regressor"
    scorer = RegressionScorer
    main_metric = "r2"
    tested_metric = "r2"
    plots = ("residuals",)

    def scorer_for(self, model: BaseEstimator, data: Collection, positive: Label | None) -> Scorer:
        if hasattr(model, "outputs_"):
            data = with_targets(data, responses_for(model.outputs_, data), None, None)
            data.label_names = model.outputs_.tolist()
        return self.scorer(data, positive)

    def _columns(self, model: BaseEstimator, outputs: Outputs, positive: Label | None) -> Outputs:
        return _response_columns(outputs, model.outputs_)

    def default_target(self, model: BaseEstimator, positive: Label | None) -> Label | None:
        return model.outputs_[0]


REGRESSION = Regression()


def responses_for(names: np.ndarray, data: Collection) -> np.ndarray:
    """The bags' labels, with a column for each of a model's outputs: by name, or else in order."""
    values = numeric_labels(known_labels(data), data.table.lazy_ids).reshape(len(data), -1)
    if values.shape[1] != len(names):
        raise DataError(
            f"The model has {len(names)} outputs, but y has {values.shape[1]}. Give the same."
        )
    columns = output_names(data).tolist()
    if set(columns) == set(names):
        return values[:, [columns.index(name) for name in names]]
    return values


def _response_columns(outputs: Outputs, names: np.ndarray) -> Outputs:
    """Each output's prediction, and the ends of any interval."""
    columns = {}
    for output, name in enumerate(names):
        suffix = f"_{name}" if len(names) > 1 else ""
        columns[f"prediction{suffix}"] = outputs["scores"][:, output]
        if "intervals" in outputs:
            columns[f"lower{suffix}"] = outputs["intervals"][:, output, 0]
            columns[f"upper{suffix}"] = outputs["intervals"][:, output, 1]
    return columns
