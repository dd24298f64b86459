"""Judging a summary of labelled rows: training an SMM on it, and scoring that on raw rows."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from kmedist.compute import progress
from kmedist.data import Gaussians
from kmedist.data.rows import Rows
from kmedist.embedding.pairwise import gram
from kmedist.errors import withholding_warnings
from kmedist.kernels import Kernel
from kmedist.learn.kernel_smm import SMMClassifier, SMMRegressor
from kmedist.squashing.margin_groups import GaussianGroups
from kmedist.squashing.source_table import rows_by_code

# Each of the two held-out parts has this share of the sample, up to so many rows.
_HELD_OUT_SHARE = 0.1
_MAX_HELD_OUT = 5000
_TRAIN, _VALIDATION, _TEST = range(3)
# Multiples of the C at which a group of average weight can move its own score by about 1.
_C_MULTIPLES = 10 ** (np.arange(-3, 8) / 2)


class SummaryScore(NamedTuple):
    """The C that suits a summary best, and its scores. ``test`` is None with too few rows."""

    C: float
    validation: float
    test: float | None


@dataclass(frozen=True, eq=False)
class ValidationSplit:
    """A sample in three parts, each in random order and weighted to stand for all the rows.

    If it ``has_classes``, y holds their codes, and otherwise the responses.
    """

    has_classes: bool
    train: Rows
    validation: Rows
    test: Rows

    @classmethod
    def from_sample(cls, has_classes: bool, sample: Rows, strata: np.ndarray, seed: int) -> Self:
        """Split each of the (n,) strata alike. One that is too small to spare a row only trains."""
        rng = np.random.default_rng([seed, 14])
        share = min(_HELD_OUT_SHARE, _MAX_HELD_OUT / len(sample))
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
        return cls(has_classes, train, validation if len(validation) > 1 else train, test)

    @property
    def metric(self) -> str:
        """The name of what the estimator's ``score`` measures."""
        return "accuracy" if self.has_classes else "r2"

    def labels(self, y: np.ndarray) -> np.ndarray:
        """Convert (n, k) codes or responses to the labels that the estimator takes."""
        return y[:, 0].round().astype(np.int64) if self.has_classes else y

    def estimator(self, kernel: Kernel, **params: Any) -> Any:
        """Make an SMM for these labels that is linear in the embeddings, and not calibrated."""
        estimator_class = SMMClassifier if self.has_classes else SMMRegressor
        return estimator_class(kernel, level2=None, calibrate=False, **params)

    def score(self, kernel: Kernel, groups: GaussianGroups) -> SummaryScore:
        """Train on the groups at a range of C, choose one on the validation rows, and test it."""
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
        """Give the test score of ``count`` random training rows, at the C that suits them best."""
        rng = np.random.default_rng([seed, 15])
        rows = np.argsort(rng.exponential(size=len(self.train)) / self.train.weights)[:count]
        y = self.train.y[rows]
        if self.has_classes and not np.ptp(y):
            # Rows of one class can only predict that class.
            if not len(self.test):
                return None
            return float(np.average(self.test.y[:, 0] == y[0, 0], weights=self.test.weights))
        points = GaussianGroups(self.train.x[rows], np.zeros(len(rows)), y, np.ones(len(rows)))
        return self.score(kernel, points).test
