"""Training a machine on a summary, and judging it on raw rows."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from kmedist.cluster import progress
from kmedist.data import Gaussians
from kmedist.data.rows import Rows
from kmedist.embedding.gram import gram
from kmedist.errors import withholding_warnings
from kmedist.kernels import Kernel
from kmedist.models.parameters import estimator_for
from kmedist.squashing.cells import members

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 5000
# Of the C at which a group of average weight can move its own score by about 1.
_MULTIPLES = 10 ** (np.arange(-3, 8) / 2)


@dataclass(frozen=True, eq=False)
class ValidationSplit:
    """A sample in three parts, each weighted to stand for the whole. With classes, ``y`` holds their codes."""

    task: str
    train: Rows
    validation: Rows
    test: Rows

    @classmethod
    def of(cls, task: str, sample: Rows, strata: np.ndarray, seed: int) -> Self:
        """A stratum that is too small to spare a row only trains."""
        rng, share = (
            np.random.default_rng([seed, 14]),
            min(_HELD_OUT_SHARE, _MOST_HELD_OUT / len(sample)),
        )
        parts, weights = np.zeros(len(sample), np.int64), sample.weights.copy()
        for rows in members(strata, strata.max() + 1):
            rows, count = rng.permutation(rows), int(share * len(rows))
            parts[rows[:count]], parts[rows[count : 2 * count]] = 1, 2
            weights[rows] *= (
                weights[rows].sum() / np.bincount(parts[rows], weights[rows])[parts[rows]]
            )
        sample, order = Rows(sample.x, sample.y, weights, None, True), rng.permutation(len(sample))
        train, validation, test = (sample.take(order[parts[order] == part]) for part in range(3))
        return cls(task, train, validation if len(validation) > 1 else train, test)

    def labels(self, y: np.ndarray) -> np.ndarray:
        return y[:, 0].round().astype(np.int64) if self.task == "classification" else y

    def machine(self, kernel: Any, **options: Any) -> Any:
        return estimator_for(self.task)(kernel, level2=None, calibrate=False, **options)

    def best(
        self, kernel: Kernel, groups: tuple[np.ndarray, ...]
    ) -> tuple[float, float, float | None]:
        """The best score on the validation rows, the C that gives it, and the score on the test rows at that C."""
        means, variances, y, weights = groups
        summary, labels = Gaussians(means, variances, bag_weights=weights), self.labels(y)
        with progress.listening(None), withholding_warnings():
            within, against = (
                gram(summary, kernel=kernel),
                gram(self.validation.x, summary, kernel=kernel),
            )
            shares = weights / weights.sum()
            spread = shares @ within.self_kernels - float(
                shares @ (within.values @ shares).compute()
            )
            costs, models, scores = _MULTIPLES / weights.mean() / max(spread, 1e-12), [], []
            for c in costs:
                models.append(self.machine(kernel, C=c, tol=1e-3).fit(within, labels))
                scores.append(
                    models[-1].score(
                        against, self.labels(self.validation.y), self.validation.weights
                    )
                )
            # Neighbours on the path steady a noisy score.
            chosen = int(np.convolve(np.pad(scores, 1, "edge"), [1, 2, 1], "valid").argmax())
            tested = None
            if len(self.test) > 1:
                tested = models[chosen].score(
                    gram(self.test.x, summary, kernel=kernel),
                    self.labels(self.test.y),
                    self.test.weights,
                )
        return scores[chosen], float(costs[chosen]), tested

    def of_random_rows(self, kernel: Kernel, count: int, seed: int) -> float | None:
        """The test score of as many random rows, with their own best C."""
        rng, train = np.random.default_rng([seed, 15]), self.train
        rows = np.argsort(rng.exponential(size=len(train)) / train.weights)[:count]
        if self.task == "classification" and not np.ptp(train.y[rows]):
            return (
                float(
                    np.average(self.test.y[:, 0] == train.y[rows[0], 0], weights=self.test.weights)
                )
                if len(self.test)
                else None
            )
        return self.best(
            kernel, (train.x[rows], np.zeros(len(rows)), train.y[rows], np.ones(len(rows)))
        )[2]
