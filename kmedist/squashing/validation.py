"""Training a machine on a summary of labelled rows, and scoring it on raw rows."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from kmedist.compute import progress
from kmedist.data import Gaussians
from kmedist.data.rows import Rows
from kmedist.embedding.pairwise import gram
from kmedist.errors import withholding_warnings
from kmedist.kernels import Kernel
from kmedist.models.parameters import estimator_for
from kmedist.squashing.cells import rows_by_code
from kmedist.squashing.margin_groups import Groups
from kmedist.tasks import Task

# Each of the two held-out parts has this share of the sample, up to so many rows.
_HELD_OUT_SHARE = 0.1
_MOST_HELD_OUT = 5000
_TRAIN, _VALIDATION, _TEST = range(3)
# Multiples of the C at which a group of average weight can move its own score by about 1.
_C_MULTIPLES = 10 ** (np.arange(-3, 8) / 2)


class SummaryScore(NamedTuple):
    """The C that suits a summary best, and its scores. There may be too few rows to test on."""

    C: float
    validation: float
    test: float | None


@dataclass(frozen=True, eq=False)
class ValidationSplit:
    """A sample in three parts, each weighted to stand for all the rows, and in random order.

    With classes, ``y`` holds their codes.
    """

    task: Task
    train: Rows
    validation: Rows
    test: Rows

    @classmethod
    def of(cls, task: Task, sample: Rows, strata: np.ndarray, seed: int) -> Self:
        """Split each stratum alike. One that is too small to spare a row only trains."""
        rng = np.random.default_rng([seed, 14])
        share = min(_HELD_OUT_SHARE, _MOST_HELD_OUT / len(sample))
        parts = np.full(len(sample), _TRAIN)
        weights = sample.weights.copy()
        for stratum in rows_by_code(strata, strata.max() + 1):
            rows = rng.permutation(stratum)
            count = int(share * len(rows))
            parts[rows[:count]] = _VALIDATION
            parts[rows[count : 2 * count]] = _TEST
            weight_of_part = np.bincount(parts[rows], weights[rows])
            weights[rows] *= weights[rows].sum() / weight_of_part[parts[rows]]
        reweighted = Rows(sample.x, sample.y, weights, is_local=True)
        order = rng.permutation(len(sample))
        train, validation, test = (
            reweighted.take(order[parts[order] == part]) for part in (_TRAIN, _VALIDATION, _TEST)
        )
        return cls(task, train, validation if len(validation) > 1 else train, test)

    def labels(self, y: np.ndarray) -> np.ndarray:
        """A column of codes or responses, as the task's estimator takes them."""
        return y[:, 0].round().astype(np.int64) if self.task.predicts_classes else y

    def estimator(self, kernel: Kernel, **params: Any) -> Any:
        """The task's SMM, linear in the embeddings and not calibrated."""
        return estimator_for(self.task)(kernel, level2=None, calibrate=False, **params)

    def score(self, kernel: Kernel, groups: Groups) -> SummaryScore:
        """Train on the groups at a range of C, and score the best on the held-out rows."""
        summary = Gaussians(groups.means, groups.variances, bag_weights=groups.weights)
        labels = self.labels(groups.y)
        validation_labels = self.labels(self.validation.y)
        with progress.listening(None), withholding_warnings():
            within = gram(summary, kernel=kernel)
            against = gram(self.validation.x, summary, kernel=kernel)
            shares = groups.weights / groups.weights.sum()
            squared_mean = float(shares @ (within.values @ shares).compute())
            variance = shares @ within.self_kernels - squared_mean
            costs = _C_MULTIPLES / groups.weights.mean() / max(variance, 1e-12)
            models = [self.estimator(kernel, C=C, tol=1e-3).fit(within, labels) for C in costs]
            scores = [
                model.score(against, validation_labels, self.validation.weights) for model in models
            ]
            # Neighbours on the path steady a noisy score.
            best = int(np.convolve(np.pad(scores, 1, "edge"), [1, 2, 1], "valid").argmax())
            test_score = None
            if len(self.test) > 1:
                against = gram(self.test.x, summary, kernel=kernel)
                test_score = models[best].score(
                    against, self.labels(self.test.y), self.test.weights
                )
        return SummaryScore(float(costs[best]), scores[best], test_score)

    def score_random_rows(self, kernel: Kernel, count: int, seed: int) -> float | None:
        """The test score of so many random rows, at the C that suits them best."""
        rng = np.random.default_rng([seed, 15])
        rows = np.argsort(rng.exponential(size=len(self.train)) / self.train.weights)[:count]
        y = self.train.y[rows]
        if self.task.predicts_classes and not np.ptp(y):
            # Rows of one class can only predict that class.
            if not len(self.test):
                return None
            return float(np.average(self.test.y[:, 0] == y[0, 0], weights=self.test.weights))
        points = Groups(self.train.x[rows], np.zeros(len(rows)), y, np.ones(len(rows)))
        return self.score(kernel, points).test
