"""Scoring a conditional model on rows that it did not see, beside the marginal distribution."""

from dataclasses import dataclass, replace

import numpy as np

from kmedist.conditional.distributions import ConditionalDistributions
from kmedist.conditional.estimator import ConditionalEmbedding
from kmedist.conditional.examples import Examples
from kmedist.conditional.tuning import PINBALL_LEVELS, pinball_loss
from kmedist.data import Collection
from kmedist.data.rows import Rows
from kmedist.data.table import Table
from kmedist.errors import DataError, warn
from kmedist.learn.splits.folds import assign_folds
from kmedist.summary import Facts, Metric, Scoreboard, Summary

_MAX_ROWS = 100_000
_N_FOLDS = 5

_METRICS = {
    "pinball_loss": Metric("pinball loss", -1, "the error of 19 quantiles; lower is better"),
    "rmse": Metric("RMSE", -1, "root mean square error"),
    "coverage_90": Metric("coverage", 0, "of the 90% intervals, so it should be near 0.9"),
    "width_90": Metric("width", 0, "of the 90% intervals"),
    "unbounded_90": Metric("share unbounded", 0, "of the 90% intervals: infinite for far rows"),
}


@dataclass(frozen=True, eq=False)
class ConditionalScores:
    """A conditional model's scores on the rows ``tested``, which are in memory.

    ``distributions`` are its predictions there, ``baselines`` has the scores of the marginal
    distribution, and ``n_rows`` counts the rows that the marginal was taken from.
    """

    tested: Rows
    distributions: ConditionalDistributions
    metrics: Facts
    baselines: dict[str, Facts]
    n_rows: int

    def summary(self) -> Summary:
        """Put the model's scores beside the baseline's, in words and as a table."""
        scores = Scoreboard("model", _METRICS, self.metrics, self.baselines)
        background = [
            "The baseline, the marginal distribution, is that of all the responses, whatever the "
            "input."
        ]
        if self.tested.y.shape[1] > 1:
            background.append(
                "Each figure is the mean over the responses, so those with large units dominate "
                "all but the coverage."
            )
        n_test = len(self.tested)
        return Summary(
            "Conditional distributions",
            f"judged on {n_test:,} rows",
            verdict=scores.verdict(),
            tables=[scores.table()],
            background=background,
            fields={"n_test": n_test, "metrics": self.metrics, "baselines": self.baselines},
        )


def score_held_out(
    model: ConditionalEmbedding, data: Table | Collection, seed: int
) -> ConditionalScores:
    """Fit the model to four fifths of some labelled data, and score it on the rest."""
    training = model._prepare(data)
    train, tested = hold_out_fifth(training.rows, seed)
    model._fit_prepared(replace(training, rows=train))
    return _score(model, train, tested)


def score_on_test(
    model: ConditionalEmbedding,
    data: Table | Collection,
    seed: int,
    training: Table | Collection | None = None,
) -> ConditionalScores:
    """Score a fitted model on labelled data, leaving out any rows that it was fitted on.

    The baseline is the marginal distribution of the responses in ``training``, or else of those
    that are scored.
    """
    examples = model._open(data)
    tested = _checked_sample(examples.labelled_rows(model._rows_of(examples)), seed)
    tested = _without_training_rows(tested, model)
    if training is None:
        return _score(model, tested, tested)
    # The baseline needs only responses and weights, so the training bags are not embedded again.
    no_inputs = np.broadcast_to(0.0, (len(training), 1))
    return _score(model, Examples.from_input(training).labelled_rows(no_inputs), tested)


def _score(model: ConditionalEmbedding, train: Rows, tested: Rows) -> ConditionalScores:
    distributions = model._distributions_at(tested.x)
    metrics, marginal = score_distributions(distributions, train, tested)
    return ConditionalScores(tested, distributions, metrics, {"marginal": marginal}, len(train))


def _without_training_rows(rows: Rows, model: ConditionalEmbedding) -> Rows:
    """Leave out, with a warning, those of some rows in memory that the model was fitted on."""
    if model.training_digests_ is None:
        return rows
    is_seen = model.training_digests_.find_rows(rows)
    if not is_seen.any():
        return rows
    if is_seen[rows.weights > 0].all():
        raise DataError(
            "The model was fitted on all these rows, so its scores here would flatter it. Give new "
            "rows; `kmedist conditional --report` holds some out by itself."
        )
    warn(
        "bags-left-out",
        f"{is_seen.sum():,} of {len(rows):,} rows are left out, since they were in training.",
    )
    return rows.take(np.flatnonzero(~is_seen))


def hold_out_fifth(rows: Rows, seed: int) -> tuple[Rows, Rows]:
    """Hold out a fifth of the rows, with groups kept together.

    Return all the rows, with that fifth weighted zero so that lazy data need not be copied; and the
    fifth, in memory.
    """
    if rows.groups is None:
        rng = np.random.default_rng([seed, 10])
        test = rng.choice(len(rows), min(len(rows) // _N_FOLDS, _MAX_ROWS), replace=False)
    else:
        folds = assign_folds(np.zeros(len(rows), np.int64), rows.groups, _N_FOLDS, seed)
        test = np.flatnonzero(folds == 0)
    if not 0 < len(test) < len(rows):
        raise DataError(
            "There are too few rows or groups to hold any out. Give rows to test on, with --test."
        )
    is_training = np.ones(len(rows), bool)
    is_training[test] = False
    train = Rows(rows.x, rows.y, rows.weights * is_training, rows.groups)
    return train, _checked_sample(rows.take(np.sort(test)), seed)


def _checked_sample(rows: Rows, seed: int) -> Rows:
    """Check every row's values, and bring enough rows to score by into memory."""
    rows.summary()
    rng = np.random.default_rng(seed)
    return rows.gather(np.sort(rng.choice(len(rows), min(len(rows), _MAX_ROWS), replace=False)))


def score_distributions(
    predicted: ConditionalDistributions, train: Rows, test: Rows
) -> tuple[Facts, Facts]:
    """Score the distributions ``predicted`` at the test rows, and then the marginal of ``train``.

    Each metric is the mean over the responses.
    """
    seen = _checked_sample(train, 0)
    marginal = np.quantile(
        seen.y, PINBALL_LEVELS, axis=0, weights=seen.weights, method="inverted_cdf"
    )
    marginal_mean = np.average(seen.y, axis=0, weights=seen.weights)
    # The first and the last of the levels are 5% and 95%.
    of_marginal = _metrics(test, marginal[None], marginal[0], marginal[-1], marginal_mean)

    n_rows, n_responses = test.y.shape
    intervals = predicted.interval(0.9).reshape(n_rows, n_responses, 2)
    quantiles = predicted.quantile(PINBALL_LEVELS).reshape(n_rows, len(PINBALL_LEVELS), n_responses)
    means = predicted.mean().reshape(n_rows, n_responses)
    return _metrics(test, quantiles, intervals[..., 0], intervals[..., 1], means), of_marginal


def _metrics(
    test: Rows, quantiles: np.ndarray, low: np.ndarray, high: np.ndarray, means: np.ndarray
) -> Facts:
    """Score quantiles at ``PINBALL_LEVELS``, the ends of 90% intervals, and means.

    Each has a row for each test row, or one for all. Coverage and width are those of the finite
    intervals, and ``unbounded_90`` is the share of the others.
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
        "pinball_loss": float(mean_over_rows(pinball_loss(test.y, quantiles)).mean()),
        "coverage_90": coverage,
        "width_90": width,
        "unbounded_90": float(np.average(~is_bounded, weights=test.weights)),
        "rmse": float(np.sqrt(mean_over_rows((test.y - means) ** 2)).mean()),
    }
