"""An evaluation's p-value: which test suits its model, and how the model is refitted for it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from kmedist.compute.execution import compute
from kmedist.data import Collection, Distributions
from kmedist.data.bag_statistics import means_and_deviations
from kmedist.data.covariates import covariate_names, covariate_table
from kmedist.model_selection.covariate_terms import Confounders
from kmedist.model_selection.cross_validation import CrossFit, Memo, cross_predict
from kmedist.model_selection.exchange import Exchange, groups_in_time, label_codes
from kmedist.model_selection.folds import Repeat
from kmedist.model_selection.partial_test import PartialTest
from kmedist.model_selection.permutation import (
    Refitter,
    exchange_within_folds,
    metric_of_orders,
    permutation_pvalue,
)
from kmedist.models.auto import AutoSMM
from kmedist.tasks import Task, task_of
from kmedist.tasks.base import Scorer
from kmedist.tasks.outputs import Outputs
from kmedist.tasks.targets import known_labels

_MAX_REDRAWS = 100
_MAX_MEANS = 2**22
# Covariates are never regressed out exactly, and what is left favours the true labels a little. So
# those must win by this many standard errors.
_COVARIATE_MARGIN = 0.2


def evaluation_pvalue(
    estimator: BaseEstimator,
    scorer: Scorer,
    repeat: Repeat,
    outputs: Outputs,
    refitting: tuple[CrossFit, Memo] | None,
    n_permutations: int,
    seed: int,
) -> float | None:
    """Test whether the points tell anything of the labels, beyond the model's covariates.

    ``outputs`` are the held-out ones of ``repeat``. ``refitting`` is None for a fitted model.
    """
    task = task_of(estimator)
    bags = scorer.data
    identity = np.arange(len(bags))
    are_classes = scorer.classes is not None
    groups, timeline = groups_in_time(bags, label_codes(scorer.labels))
    names = covariate_names(estimator.covariates) if isinstance(estimator, AutoSMM) else []
    if not task.is_supervised:
        refitting = None
    refit = _refitter(estimator, bags, repeat, outputs, refitting)
    if not names and timeline is None:
        exchange = exchange_within_folds(scorer.labels, groups, repeat, are_classes)
        metrics = partial(metric_of_orders, refit, scorer, task.tested_metric, repeat)
        return permutation_pvalue(metrics, identity, exchange.draw, n_permutations, seed)

    labels = _scored_labels(scorer, task)
    if not np.ptp(labels, axis=0).any():
        return None
    confounders = Confounders.from_table(covariate_table(bags, names), bags.ids, groups)
    test = PartialTest.from_bags(labels, are_classes, groups, timeline, confounders, repeat, seed)
    test = test.adjusted_for(outputs["scores"], repeat.tested)
    if refitting is not None and timeline is None:
        test = _with_any_means(test.beside_folds(), bags)
    if not test.levels:
        # The covariates tell every label, and leave the points nothing to add.
        return 1.0
    if refitting is None:
        scores = outputs["scores"][np.isin(repeat.tested, test.repeat.tested)]
        fixed = partial(map, partial(test.agreement, scores=scores))
        return permutation_pvalue(fixed, test.residuals(), test.residuals, n_permutations, seed)
    if isinstance(estimator, AutoSMM) and names:
        memo = refitting[1]
        learned = partial(
            test.statistics,
            lambda splits, targets: estimator._scores_for_targets(bags, splits, memo, targets),
        )
        return permutation_pvalue(
            learned, test.residuals(), test.residuals, n_permutations, seed, _COVARIATE_MARGIN
        )

    def agreements(orders: Iterable[np.ndarray]) -> Iterator[float]:
        return (test.agreement(labels[order], own["scores"]) for order, own in refit(orders))

    draw = partial(_order_in_time, Exchange(0 * groups, groups, timeline), scorer, repeat)
    return permutation_pvalue(agreements, identity, draw, n_permutations, seed)


def _with_any_means(test: PartialTest, bags: Collection) -> PartialTest:
    """Give a test the bags' means, if the bags have points and the client can hold their means."""
    if not isinstance(bags, Distributions) or len(bags) * bags.n_columns > _MAX_MEANS:
        return test
    return test.with_means(compute(means_and_deviations(bags))[:, : bags.n_columns])


def _scored_labels(scorer: Scorer, task: Task) -> np.ndarray:
    """Give a column for each of a model's scores, which is high where that score should be."""
    if scorer.classes is None:
        responses = pd.DataFrame(scorer.labels.reshape(len(scorer.labels), -1))
        return responses.rank(pct=True).to_numpy()
    if not task.is_supervised:
        return task.score_sign * (scorer.labels == scorer.positive)[:, None].astype(np.float64)
    marks = scorer.strata[:, None] == np.arange(len(scorer.classes))
    return marks[:, len(scorer.classes) == 2 :].astype(np.float64)


def _order_in_time(
    exchange: Exchange, scorer: Scorer, repeat: Repeat, rng: np.random.Generator
) -> np.ndarray:
    """Draw an order that leaves every training set all the classes, as the true order does."""
    for _ in range(_MAX_REDRAWS):
        order = exchange.draw(rng)
        counts = [len(np.unique(scorer.strata[order[rows]])) for rows in repeat.trains]
        if scorer.classes is None or min(counts) == len(scorer.classes):
            return order
    return np.arange(len(order))


def _refitter(
    estimator: BaseEstimator,
    bags: Collection,
    repeat: Repeat,
    outputs: Outputs,
    refitting: tuple[CrossFit, Memo] | None,
) -> Refitter:
    if refitting is None:
        return partial(_unchanged, outputs)
    cross_fit, memo = refitting
    if isinstance(estimator, AutoSMM) and estimator._refits_together:
        return partial(estimator._refit_together, bags, repeat, memo)
    return partial(_refit_in_turn, cross_fit, bags, repeat)


def _unchanged(
    outputs: Outputs, orders: Iterable[np.ndarray]
) -> Iterator[tuple[np.ndarray, Outputs]]:
    """The ``Refitter`` of a model that learned nothing from these labels."""
    return ((order, outputs) for order in orders)


def _refit_in_turn(
    cross_fit: CrossFit, bags: Collection, repeat: Repeat, orders: Iterable[np.ndarray]
) -> Iterator[tuple[np.ndarray, Outputs]]:
    """The ``Refitter`` that cross-validates once for each order."""
    for order in orders:
        relabelled = bags.with_table(replace(bags.table, labels=known_labels(bags)[order]))
        yield order, cross_predict(cross_fit, relabelled, [repeat], "Permuting").outputs[0]
