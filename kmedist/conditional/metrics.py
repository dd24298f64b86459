"""Scoring a conditional model on unseen rows, beside the distribution of all the responses."""

import numpy as np

from kmedist.conditional.distributions import ConditionalDistributions
from kmedist.conditional.estimator import ConditionalEmbedding
from kmedist.conditional.examples import as_examples, labelled_rows
from kmedist.conditional.scores import LEVELS, pinball
from kmedist.data.rows import Rows
from kmedist.errors import DataError
from kmedist.model_selection.splits import assign_folds
from kmedist.read.raw_frames import read_if_raw
from kmedist.tasks.base import Metrics
from kmedist.typing import DataLike

_MOST_ROWS = 100_000
_FOLDS = 5


def held_out(rows: Rows, seed: int) -> tuple[Rows, Rows]:
    """The rows with a fifth of them weighted zero, and that fifth. Groups stay together."""
    if rows.groups is None:
        rng = np.random.default_rng([seed, 10])
        test = rng.choice(len(rows), min(len(rows) // _FOLDS, _MOST_ROWS), replace=False)
    else:
        folds = assign_folds(np.zeros(len(rows), np.int64), rows.groups, _FOLDS, seed)
        test = np.flatnonzero(folds == 0)
    if not 0 < len(test) < len(rows):
        raise DataError(
            "There are too few rows or groups to hold any out. Give rows to test on, with --test."
        )
    is_training = np.ones(len(rows), bool)
    is_training[test] = False
    train = Rows(rows.x, rows.y, rows.weights * is_training, rows.groups)
    return train, _checked_sample(rows.take(np.sort(test)), seed)


def rows_to_test(model: ConditionalEmbedding, data: DataLike, seed: int) -> Rows:
    """Labelled data, or a sample of it, as the rows on which a fitted model is scored."""
    data = read_if_raw(data, model)
    rows, _ = labelled_rows(data, as_examples(data), model._rows_of(data))
    return _checked_sample(rows, seed)


def _checked_sample(rows: Rows, seed: int) -> Rows:
    """Enough rows to score by, in this process. All the rows are checked first."""
    rows.summary()
    rng = np.random.default_rng(seed)
    return rows.gather(np.sort(rng.choice(len(rows), min(len(rows), _MOST_ROWS), replace=False)))


def score_distributions(
    predicted: ConditionalDistributions, train: Rows, test: Rows
) -> tuple[Metrics, Metrics]:
    """The model's metrics and the marginal distribution's, each the mean over the responses."""
    seen = _checked_sample(train, 0)
    marginal = np.quantile(seen.y, LEVELS, axis=0, weights=seen.weights, method="inverted_cdf")
    marginal_mean = np.average(seen.y, axis=0, weights=seen.weights)
    # The first and the last of the levels are 5% and 95%.
    of_marginal = _metrics(test, marginal[None], marginal[0], marginal[-1], marginal_mean)

    n_rows, n_responses = test.y.shape
    intervals = predicted.interval(0.9).reshape(n_rows, n_responses, 2)
    quantiles = predicted.quantile(LEVELS).reshape(n_rows, len(LEVELS), n_responses)
    means = predicted.mean().reshape(n_rows, n_responses)
    return _metrics(test, quantiles, intervals[..., 0], intervals[..., 1], means), of_marginal


def _metrics(
    test: Rows, quantiles: np.ndarray, low: np.ndarray, high: np.ndarray, means: np.ndarray
) -> Metrics:
    """The scores of quantiles at ``LEVELS``, 90% intervals and means, for each row or for all.

    Coverage and width are those of the finite intervals, and ``unbounded_90`` is the others' share.
    """

    def mean_over_rows(values: np.ndarray) -> np.ndarray:
        return np.average(np.broadcast_to(values, test.y.shape), axis=0, weights=test.weights)

    low, high, _ = np.broadcast_arrays(low, high, test.y)
    # An infinite interval always covers, so counting it would flatter the model.
    is_bounded = np.isfinite(high).all(axis=1)
    weights = test.weights[is_bounded]
    coverage = None
    width = None
    if weights.any():
        is_covered = (low <= test.y) & (test.y <= high)
        coverage = float(np.average(is_covered[is_bounded].mean(axis=1), weights=weights))
        width = float(np.average((high - low)[is_bounded].mean(axis=1), weights=weights))
    return {
        "pinball_loss": float(mean_over_rows(pinball(test.y, quantiles)).mean()),
        "coverage_90": coverage,
        "width_90": width,
        "unbounded_90": float(np.average(~is_bounded, weights=test.weights)),
        "rmse": float(np.sqrt(mean_over_rows((test.y - means) ** 2)).mean()),
    }
