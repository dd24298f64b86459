"""Judging a conditional model on rows that it has not seen, beside the distribution of all the responses."""

from typing import Any

import numpy as np

from kmedist.data.plain_input import Plain
from kmedist.data.rows import Rows
from kmedist.errors import DataError
from kmedist.model_selection.splits import assign_folds
from kmedist.models.conditional.distributions import ConditionalDistributions
from kmedist.models.conditional.estimator import ConditionalEmbedding, labelled
from kmedist.models.conditional.validation import LEVELS, pinball

_MOST_ROWS = 100_000
Metrics = dict[str, float | None]


def held_out(rows: Rows, seed: int) -> tuple[Rows, Rows]:
    """The rows with a fifth of them weighted zero, and that fifth. Groups stay together."""
    if rows.groups is None:
        test = np.random.default_rng([seed, 10]).choice(
            len(rows), min(len(rows) // 5, _MOST_ROWS), replace=False
        )
    else:
        test = np.flatnonzero(
            assign_folds(np.zeros(len(rows), np.int64), rows.groups, 5, seed) == 0
        )
    if not 0 < len(test) < len(rows):
        raise DataError(
            "There are too few rows or groups to hold any out. Give rows to test on, with --test."
        )
    trains = np.ones(len(rows), bool)
    trains[test] = False
    return Rows(rows.x, rows.y, rows.weights * trains, rows.groups), some_of(
        rows.take(np.sort(test)), seed
    )


def rows_to_test(model: ConditionalEmbedding, data: Any, seed: int) -> Rows:
    return some_of(labelled(data, Plain.of(data) or data, model._rows_of(data))[0], seed)


def some_of(rows: Rows, seed: int) -> Rows:
    """Enough rows to judge by, in this process."""
    rows.summary()
    return rows.gather(
        np.sort(
            np.random.default_rng(seed).choice(len(rows), min(len(rows), _MOST_ROWS), replace=False)
        )
    )


def score_distributions(
    found: ConditionalDistributions, train: Rows, test: Rows
) -> tuple[Metrics, Metrics]:
    """The model's metrics and the marginal distribution's, each the mean over the responses."""
    shape, seen = (len(test), -1, test.y.shape[1]), some_of(train, 0)
    marginal = np.quantile(seen.y, LEVELS, axis=0, weights=seen.weights, method="inverted_cdf")[
        None
    ]

    def metrics(
        quantiles: np.ndarray, low: np.ndarray, high: np.ndarray, means: np.ndarray
    ) -> Metrics:
        def mean(values: np.ndarray) -> np.ndarray:
            return np.average(np.broadcast_to(values, test.y.shape), axis=0, weights=test.weights)

        is_finite = np.isfinite(high).all()
        return {
            "pinball_loss": float(mean(pinball(test.y, quantiles)).mean()),
            "coverage_90": float(mean((low <= test.y) & (test.y <= high)).mean())
            if is_finite
            else None,
            "width_90": float(mean(high - low).mean()) if is_finite else None,
            "rmse": float(np.sqrt(mean((test.y - means) ** 2)).mean()),
        }

    low, high = np.moveaxis(found.interval(0.9).reshape(len(test), -1, 2), 2, 0)
    return (
        metrics(
            found.quantile(LEVELS).reshape(shape), low, high, found.mean().reshape(test.y.shape)
        ),
        metrics(
            marginal,
            marginal[:, 0],
            marginal[:, -1],
            np.average(seen.y, axis=0, weights=seen.weights),
        ),
    )
