"""``Detectors``: fit a detector to each view, and set the threshold on held-out bags."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from kmedist.compute.execution import compute, run_graph
from kmedist.compute.graphs import add_columns, add_task, add_value, graph_of, unique_name
from kmedist.compute.progress import Stage
from kmedist.data.bags import Bags
from kmedist.data.collection import Collection
from kmedist.data.covariates import counts_points
from kmedist.data.sampling import choose_bags, limit_sizes
from kmedist.embedding.small_bags import are_summaries
from kmedist.errors import DataError
from kmedist.learn.detection.machine import (
    DetectorMachine,
    covariate_columns,
    oddness_shares,
    ordinariness,
)
from kmedist.learn.detection.neighbourhoods import FittedDetector, Sample, fit_detector
from kmedist.learn.fit import Fit, TrainedSMM
from kmedist.learn.learner import Learner
from kmedist.learn.outcomes.anomalies import Anomalies, AnomalyCalibration
from kmedist.learn.outcomes.calibration import Objective
from kmedist.learn.outcomes.conformal import lower_threshold
from kmedist.learn.outcomes.outcome import MIN_TRAINING_BAGS, Outcome
from kmedist.learn.outcomes.size_curve import SizeCurve, panel_size
from kmedist.learn.splits.folds import INNER_FOLDS, assign_folds, inner_groups
from kmedist.learn.stack.learner import stack_inputs
from kmedist.learn.stack.members import MAX_VALIDATION_BAGS, StackInputs

_FITTING = Stage("Fitting", is_long=True)
# Bags that tie with the threshold are ordinary, whichever way their scores are rounded.
_TIE = 1e-3
# Bags stay whole up to this multiple of the size that nine in ten training bags are within.
_SIZE_MARGIN = 1.5


@dataclass(frozen=True, eq=False)
class Detectors(Learner[StackInputs]):
    """The learner of ``AutoOneClassSMM``. ``covariates`` names columns of the bags' ``meta``."""

    covariates: list[str]
    objective: Objective

    scores_other_bags = True

    def represent(self, bags: Collection) -> StackInputs:
        thinned = limit_sizes(bags, self.size_limit(bags))
        return stack_inputs(thinned, self.covariates, self.objective.seed)

    def _counts_rows(self, bags: Collection) -> bool:
        return "time" in (bags.recipe or {}) or counts_points(self.covariates, bags)

    def size_limit(self, bags: Collection) -> int | None:
        """Choose a size to thin larger samples to, which would be odd for reaching further."""
        is_sampled = isinstance(bags, Bags) and not bags.points.has("weights")
        if not is_sampled or self._counts_rows(bags) or bags.sizes.max() == 1:
            return None
        return math.ceil(_SIZE_MARGIN * np.quantile(bags.sizes, 0.9, method="lower"))

    def fit_many(
        self, features: StackInputs, outcome: Outcome, trains: Sequence[np.ndarray]
    ) -> Iterator[TrainedSMM]:
        for train in trains:
            rng = np.random.default_rng([self.objective.seed, 40])
            rows = train[choose_bags(None, len(train), MAX_VALIDATION_BAGS, rng)]
            yield TrainedSMM(self._fit(features, rows, outcome.weights[rows]), features)

    def _fit(
        self, inputs: StackInputs, rows: np.ndarray, weights: np.ndarray
    ) -> Fit[DetectorMachine]:
        share = self.objective.contamination
        assert share is not None
        bags = inputs.bags[rows]
        folds = _inner_folds(bags, inputs.seed)
        detectors = _fit_detectors(inputs, rows, weights, folds)

        # A sample's size is only noise, so the largest bags set the scale, and others are adjusted.
        counts_rows = self._counts_rows(bags)
        is_typical = bags.sizes >= (0 if counts_rows else panel_size(bags.sizes))
        noises = np.zeros(len(bags)) if counts_rows else -np.log(bags.sizes)
        *by_fold, on_all = (
            [each.fits[fold].scaled_to(each.distances, noises, is_typical) for each in detectors]
            for fold in range(folds.max() + 2)
        )
        pairs = zip(on_all, detectors, strict=True)
        standard = np.column_stack([own.standardised(each.distances) for own, each in pairs])
        scores = ordinariness(standard)
        machine_of = partial(
            DetectorMachine.from_detectors, inputs.space, covariates=inputs.covariates
        )
        curve = None
        if not counts_rows:
            machines = [machine_of(own, np.zeros(len(own))) for own in by_fold]
            # Thinning hides an anomaly, so one among the large bags would bend the curve.
            kept = ~(is_typical & (scores < _lower_fence(scores[is_typical])))
            score = partial(_by_fold, machines, folds[kept])
            curve = SizeCurve.fit(bags[kept], scores[kept], score, share)
        if curve is not None:
            scores = curve.adjust(scores, bags.sizes)
        threshold = lower_threshold(scores, weights, share) - _TIE

        is_flagged = scores <= max(threshold, scores.min())
        machine = machine_of(on_all, oddness_shares(standard[is_flagged]).mean(axis=0))
        calibration = AnomalyCalibration(Anomalies.unlabelled(weights).names, self.objective, curve)
        return Fit(machine, np.array([-threshold]), calibration)


def _lower_fence(scores: np.ndarray) -> float:
    """Give Tukey's fence, below which a score is an outlier."""
    lower, upper = np.quantile(scores, [0.25, 0.75])
    return float(lower - 1.5 * (upper - lower))


def _inner_folds(bags: Collection, seed: int) -> np.ndarray:
    """Hold out whole groups, or single bags if all are of one group."""
    if len(bags) < MIN_TRAINING_BAGS:
        raise DataError(
            f"Learning what is ordinary takes at least {MIN_TRAINING_BAGS} bags, to hold some out "
            f"(n_samples={len(bags)}). Give more bags."
        )
    groups = inner_groups(bags)
    if groups is not None and (groups == groups[0]).all():
        groups = None
    folds = assign_folds(np.zeros(len(bags), np.int64), groups, INNER_FOLDS, seed)
    return np.unique(folds, return_inverse=True)[1]


def _fit_detectors(
    inputs: StackInputs, rows: np.ndarray, weights: np.ndarray, folds: np.ndarray
) -> list[FittedDetector]:
    """Fit a detector to each view of some bags; and with covariates, to those and to each pair."""
    embedded = inputs.embedded_at(rows)
    # A bag without events has no row to give away.
    is_summary = are_summaries(embedded) | (embedded.counts == 0)
    sample = Sample(covariate_columns(inputs.covariates, embedded), weights, folds, is_summary)
    columns: dict[str | None, slice] = dict(inputs.space.features.columns)
    wanted = [(view, False) for view in columns]
    if inputs.covariates is not None:
        columns[None] = slice(0)
        wanted += [(view, True) for view in columns]
    values = inputs.view_values(rows)
    graph = graph_of(values)
    shared = add_value(graph, unique_name("sample"), sample)
    embeddings = {view: add_columns(graph, values, own) for view, own in columns.items()}
    keys = []
    for view, has_covariates in wanted:
        fit = partial(fit_detector, view=view, has_covariates=has_covariates, seed=inputs.seed)
        keys.append(add_task(graph, unique_name("detector"), fit, embeddings[view], shared))
    return list(run_graph(graph, keys, _FITTING))


def _by_fold(
    machines: list[DetectorMachine], folds: np.ndarray, bags: Bags, rows: np.ndarray
) -> np.ndarray:
    """Score each bag by the machine of the fold that held it out. ``rows`` index ``folds``."""
    values = compute(machines[0].plan_scoring(bags).rows)
    scores = np.empty(len(rows))
    for fold in np.unique(folds[rows]):
        is_own = folds[rows] == fold
        scores[is_own] = machines[fold].score_rows(values[is_own])[:, 0]
    return scores
