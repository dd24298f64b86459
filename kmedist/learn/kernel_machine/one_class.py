"""``OneClassMachine``: a kernel machine that learns what is ordinary, and where that ends."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from kmedist.data.bags import Bags
from kmedist.data.collection import Collection
from kmedist.errors import DataError
from kmedist.learn.fit import Fit, TrainedSMM
from kmedist.learn.kernel_machine.learner import KernelFeatures, KernelMachine
from kmedist.learn.kernel_machine.routes import training
from kmedist.learn.kernel_machine.training import SolvedMachine, Training
from kmedist.learn.outcomes.anomalies import Anomalies, AnomalyCalibration
from kmedist.learn.outcomes.conformal import lower_threshold
from kmedist.learn.outcomes.outcome import Outcome
from kmedist.learn.outcomes.size_curve import SizeCurve
from kmedist.learn.splits.folds import Split, inner_groups, inner_splits


@dataclass(frozen=True, eq=False)
class OneClassMachine(KernelMachine):
    """The one-class SVM, with a threshold from held-out bags that allows for their sizes.

    With ``is_svm_on_points``, one-point bags keep the solver's threshold, as ``OneClassSVM`` does.
    """

    is_svm_on_points: bool

    def _fit_fold(self, features: KernelFeatures, outcome: Outcome, rows: np.ndarray) -> TrainedSMM:
        # Allowing for size takes the points, and not only their embeddings.
        fit = self.fit(features.bags[rows], features.embedded[rows], outcome.take(rows))
        return TrainedSMM(fit, features)

    def fit(self, source: Collection, embedded: Collection, outcome: Outcome) -> Fit[SolvedMachine]:
        objective = self.objective
        if self.is_svm_on_points and source.sizes.max() == 1:
            objective = replace(objective, contamination=None)
        ordinary = Anomalies.unlabelled(outcome.weights).with_objective(objective)
        scale = ordinary.scaling.scale
        curve = None
        with training(source, embedded, self.options) as matrix:
            machine, [solution] = self.solve(
                matrix, ordinary.problems(ordinary.weights), scale, None
            )
            intercept = solution.intercept
            if objective.contamination is not None:
                threshold, curve = self._threshold(
                    matrix, source, ordinary, objective.contamination
                )
                intercept = -threshold
        machine.warn_of_shortfalls(self.options.tol)
        size_curve = None if curve is None else curve.scaled(scale[0])
        calibration = AnomalyCalibration(ordinary.names, objective, size_curve)
        return Fit(machine, scale * intercept, calibration)

    def _threshold(
        self, matrix: Training, source: Collection, ordinary: Anomalies, share: float
    ) -> tuple[float, SizeCurve | None]:
        """Find the score that ``share`` of new bags will fall below, and how size sways scores.

        Both are in standard units.
        """
        splits = _held_out_splits(source, ordinary, self.options.seed)
        problems = [ordinary.problems(ordinary.weights * train)[0] for train, _ in splits]
        # Rough solutions would not do: the scores may differ by less than their errors.
        fold_machines, solutions = self.solve(matrix, problems, np.ones(len(splits)), None)
        tests = [np.flatnonzero(test) for _, test in splits]
        rows = np.concatenate(tests)
        by_fold = zip(solutions, tests, strict=True)
        scores = np.concatenate([each.scores[test] - each.intercept for each, test in by_fold])
        folds = np.repeat(np.arange(len(tests)), list(map(len, tests)))
        fit = Fit(fold_machines, np.zeros(len(tests)), ordinary.calibrate(None))
        curve = SizeCurve.fit(source[rows], scores, partial(_by_fold, fit, folds), share)
        if curve is not None:
            scores = curve.adjust(scores, source.sizes[rows])
        threshold = lower_threshold(scores, ordinary.weights[rows], share)
        # Bags that tie with the threshold are ordinary, whichever way their scores are rounded.
        return threshold - 4 * np.finfo(self.options.dtype).eps.item() * abs(threshold), curve


def _held_out_splits(bags: Collection, ordinary: Anomalies, seed: int) -> list[Split]:
    """Hold out whole groups, or single bags if all are of one group."""
    splits = inner_splits(ordinary, inner_groups(bags), seed) or inner_splits(ordinary, None, seed)
    if not splits:
        raise DataError(
            "The threshold for anomalies is set on held-out bags, so it takes at least two "
            f"(n_samples={len(bags)}). Give more bags."
        )
    return splits


def _by_fold(fit: Fit, folds: np.ndarray, bags: Bags, rows: np.ndarray) -> np.ndarray:
    """Score each bag by the machine of the fold that held it out. ``rows`` index ``folds``."""
    return fit.point_scores(bags)[np.arange(len(rows)), folds[rows]]
