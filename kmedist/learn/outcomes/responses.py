"""Regression: labels as real responses, one or several for each bag."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from kmedist.data.collection import Collection
from kmedist.errors import DataError, OptionError, listing, warn
from kmedist.learn.labels import Label, known_labels, numeric_labels, output_names
from kmedist.learn.outcomes.calibration import (
    BagLosses,
    Calibration,
    ExplainedScore,
    Objective,
    Outputs,
    Scored,
)
from kmedist.learn.outcomes.conformal import COVERAGE, half_widths, residual_table
from kmedist.learn.outcomes.metrics import (
    Estimate,
    Estimates,
    MetricRange,
    mean_absolute,
    mean_estimate,
    r_squared,
    root_mean_square,
    weighted_mean,
)
from kmedist.learn.outcomes.outcome import HeldOut, Outcome, TargetScaling
from kmedist.learn.outcomes.rebalancing import rebalanced_responses
from kmedist.solvers.problem import Problem
from kmedist.solvers.terms import BothSides
from kmedist.store.generation import Generation
from kmedist.summary import Facts, Metric, Plot

# As a share of the response's standard deviation.
_AUTO_EPSILON = 0.1


@dataclass(frozen=True, eq=False)
class ResponseCalibration(Calibration):
    """Predicted responses, and conformal intervals.

    Each output has its training mean in ``means``, and its ε in ``epsilons``. ``residuals`` is a
    ``residual_table``. ``is_vector`` says that y had one dimension, so predictions have one too.
    """

    means: np.ndarray
    epsilons: np.ndarray
    residuals: np.ndarray
    is_vector: bool

    @classmethod
    def from_store(cls, stored: Generation, objective: Objective) -> Self:
        arrays = stored.arrays
        return cls(
            names=arrays["outputs"].read(),
            objective=objective,
            means=arrays["means"].read(),
            epsilons=arrays["epsilons"].read(),
            residuals=arrays["residuals"].read(),
            is_vector=bool(arrays["y_ndim"].read()[0] == 1),
        )

    def arrays(self) -> dict[str, Any]:
        return {
            "outputs": (self.names, ("machine",)),
            "means": (self.means, ("machine",)),
            "epsilons": (self.epsilons, ("machine",)),
            "residuals": (self.residuals, ("width_and_coverage", "machine", "residual")),
            "y_ndim": (np.array([1 if self.is_vector else 2]), ("one",)),
        }

    @property
    def has_intervals(self) -> bool:
        return self.objective.calibrate

    def predict(self, scores: np.ndarray) -> np.ndarray:
        return scores[:, 0] if self.is_vector else scores

    def intervals(self, scored: Scored, coverage: float) -> np.ndarray:
        """Put (bags, outputs, 2) intervals around the scores, wider as trust falls."""
        widths = half_widths(self.residuals, coverage)
        if np.isinf(widths).any():
            warn(
                "few-bags",
                f"Too few bags were held out to vouch for a coverage of {coverage:g}, so the "
                "intervals are infinite. Ask for less, or fit on more bags.",
            )
        scores = scored.scores
        trust = scored.trust[:, None]
        widths = np.divide(widths, trust, out=np.full(scores.shape, np.inf), where=trust > 0)
        return np.stack([scores - widths, scores + widths], axis=-1)

    def outputs(self, scored: Scored, coverage: float = COVERAGE) -> Outputs:
        outputs = super().outputs(scored, coverage)
        if self.has_intervals:
            outputs["intervals"] = self.intervals(scored, coverage)
        return outputs

    def columns(self, outputs: Outputs, positive: Label | None) -> Outputs:
        """Give each output's prediction, and the ends of any interval."""
        columns = {}
        for output, name in enumerate(self.names):
            suffix = f"_{name}" if len(self.names) > 1 else ""
            columns[f"prediction{suffix}"] = outputs["scores"][:, output]
            if "intervals" in outputs:
                columns[f"lower{suffix}"] = outputs["intervals"][:, output, 0]
                columns[f"upper{suffix}"] = outputs["intervals"][:, output, 1]
        return columns

    def facts(self) -> Facts:
        return {"outputs": list(self.names)}

    def default_target(self, positive: Label | None) -> Label | None:
        return self.names[0]

    def explained_score(
        self, bags: Collection, scores: np.ndarray, target: Label | None
    ) -> ExplainedScore:
        output = self._output_position(target)
        labels = bags.labels
        is_labelled = labels is not None and labels.dtype != object and labels.size == scores.size
        truth = responses_for(self.names, bags) if is_labelled else scores
        loss = self.objective.loss
        losses = None
        # Any other loss is a function of residuals in standard units, and so gives no bound.
        if loss.is_lipschitz and loss.uses_epsilon:
            signs = np.tile([1.0, -1.0], (len(bags), 1))
            losses = BagLosses(loss, signs, signs * truth[:, [output]] - self.epsilons[output])
        machines = np.full(len(bags), output)
        names = self.names[machines]
        return ExplainedScore(machines, np.ones(len(bags)), names, self.means[output], losses)

    def _output_position(self, target: Label | None) -> int:
        """Find the output that ``target`` names or numbers. By default it is the first."""
        names = self.names.tolist()
        if target is None:
            return 0
        if target in names:
            return names.index(target)
        if target in range(len(names)):
            return int(target)
        raise OptionError(
            f"target names {target!r}, which is not one of the outputs, {listing(names)}."
        )


@dataclass(frozen=True, eq=False)
class Responses(Outcome, task="regression"):
    """Numbers for each bag. Each output is standardised, and has a machine of its own."""

    title = "Regression"
    metrics: ClassVar = {
        "r2": Metric("R²", 1, "the share of the variance explained"),
        "rmse": Metric("RMSE", -1, "root mean square error"),
        "mae": Metric("MAE", -1, "mean absolute error"),
        "coverage_90": Metric("coverage", 0, "of the 90% intervals, so it should be near 0.9"),
    }
    tested_metric = "r2"
    plots = (
        Plot(
            "residuals",
            "Residuals",
            "A good fit leaves an even band about zero.",
            is_per_output=True,
        ),
    )
    trivial_name = "mean_response"
    calibration_type = ResponseCalibration
    sklearn_type = "regressor"
    ranks_scores = False

    @classmethod
    def from_cohort(
        cls, bags: Collection, names: np.ndarray | None, positive: Label | None = None
    ) -> Self:
        """Put the responses in the order of a fitted model's outputs, if it names them."""
        outcome = cls.from_bags(bags, positive)
        if names is None:
            return outcome
        return replace(outcome, labels=responses_for(names, bags), names=names)

    def relabel(self, bags: Collection) -> Collection:
        relabelled = bags.with_table(replace(bags.table, labels=self.labels))
        relabelled.label_names = self.names.tolist()
        return relabelled

    @property
    def n_machines(self) -> int:
        return len(self.names)

    @property
    def n_joint_machines(self) -> int:
        return 1

    @cached_property
    def scaling(self) -> TargetScaling:
        values = self.label_matrix
        means = np.average(values, axis=0, weights=self.weights)
        spreads = np.sqrt(np.average((values - means) ** 2, axis=0, weights=self.weights))
        spreads = np.where(np.ptp(values, axis=0) > 0, spreads, 1.0)
        # A loss with an ε grows with the spread, and the penalty with its square.
        cost = spreads if self.objective.loss.uses_epsilon else np.ones(len(means))
        return TargetScaling(means, spreads, cost)

    @cached_property
    def _standardised(self) -> np.ndarray:
        return (self.label_matrix - self.scaling.offset) / self.scaling.scale

    @property
    def _epsilons(self) -> np.ndarray:
        """Each output's ε in the response's units, which is 0 if the loss has none."""
        if not self.objective.loss.uses_epsilon:
            return np.zeros(self.n_machines)
        if isinstance(self.objective.epsilon, str):
            return _AUTO_EPSILON * self.scaling.scale
        return np.full(self.n_machines, float(self.objective.epsilon))

    def targets(self, train: np.ndarray) -> np.ndarray:
        # A machine has an intercept and scales with its targets, so their units leak nothing.
        return self._standardised

    def problems(self, weights: np.ndarray) -> list[Problem]:
        loss = self.objective.loss
        if not loss.uses_epsilon:
            return super().problems(weights)
        signs = np.repeat([1.0, -1.0], len(weights))
        costs = np.tile(weights, 2)
        epsilons = self._epsilons / self.scaling.scale
        return [
            Problem(signs, costs, np.r_[y, -y] - epsilon, loss, BothSides())
            for y, epsilon in zip(self._standardised.T, epsilons, strict=True)
        ]

    @property
    def needs_held_out_scores(self) -> bool:
        return self.objective.calibrate

    def calibrate(self, held_out: HeldOut | None) -> ResponseCalibration:
        held_out = held_out or HeldOut.nothing(self.n_machines)
        residuals = self.label_matrix[held_out.rows] - held_out.scores
        return ResponseCalibration(
            names=self.names,
            objective=self.objective,
            means=self.scaling.offset,
            epsilons=self._epsilons,
            residuals=residual_table(residuals, held_out.weights),
            is_vector=self.labels.ndim == 1,
        )

    def rebalanced(
        self, trains: list[np.ndarray], groups: np.ndarray | None, rng: np.random.Generator
    ) -> list[np.ndarray]:
        return rebalanced_responses(trains, self.label_matrix, self.weights, groups, rng)

    def estimates(self, outputs: Outputs, folds: np.ndarray) -> Estimates:
        """Measure R², the errors and the intervals' coverage, each as a mean over the outputs."""
        weights = self.weights
        truth = self.label_matrix
        errors = truth - outputs["scores"]
        by_output = list(zip(truth.T, errors.T, strict=True))
        misses = truth - outputs.get("medians", outputs["scores"])
        return {
            "r2": mean_estimate([r_squared(y, error, weights) for y, error in by_output]),
            "rmse": mean_estimate([root_mean_square(error, weights) for error in errors.T]),
            "mae": mean_estimate([mean_absolute(miss, weights) for miss in misses.T]),
            "coverage_90": self._coverage(outputs.get("intervals")),
        }

    def _coverage(self, intervals: np.ndarray | None) -> Estimate | None:
        """Measure the share of responses within their intervals, if there are finite ones."""
        if intervals is None or not np.isfinite(intervals).all():
            return None
        truth = self.label_matrix
        is_inside = (intervals[..., 0] <= truth) & (truth <= intervals[..., 1])
        return weighted_mean(is_inside.mean(axis=1), self.weights, MetricRange.UNIT)

    def trivial_outputs(self) -> Outputs:
        truth = self.label_matrix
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

    def of_groups(self, groups: np.ndarray) -> Self:
        """Give each group the mean of its bags' responses."""
        means = self.group_means(self.label_matrix, groups)
        return replace(self._of_first_bags(groups), labels=means)


def responses_for(names: np.ndarray, data: Collection) -> np.ndarray:
    """Give the labels a column for each of a model's outputs: by name, or else in order."""
    values = numeric_labels(known_labels(data), data.table.lazy_ids).reshape(len(data), -1)
    if values.shape[1] != len(names):
        raise DataError(
            f"The model has {len(names)} outputs, but y has {values.shape[1]}. Give the same."
        )
    columns = output_names(data).tolist()
    if set(columns) == set(names):
        return values[:, [columns.index(name) for name in names]]
    return values
