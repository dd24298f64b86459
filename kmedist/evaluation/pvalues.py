"""An evaluation's p-value: which test suits its model, and how the model is refitted for it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from sklearn.base import BaseEstimator

from kmedist.data import Collection
from kmedist.model_selection.cross_validation import CrossFit, Memo, cross_predict
from kmedist.model_selection.folds import Repeat
from kmedist.model_selection.permutation import Refitter, permutation_pvalue
from kmedist.models.auto import AutoSMM
from kmedist.tasks import task_of
from kmedist.tasks.base import Scorer
from kmedist.tasks.outputs import Outputs
from kmedist.tasks.targets import known_labels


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
    refit: Refitter = partial(_unchanged, outputs)
    if refitting is not None and task.is_supervised:
        cross_fit, memo = refitting
        refit = partial(_refit_in_turn, cross_fit, scorer.data, repeat)
        if isinstance(estimator, AutoSMM) and estimator._refits_together:
            refit = partial(estimator._refit_together, scorer.data, repeat, memo)
    return permutation_pvalue(refit, scorer, task.tested_metric, repeat, n_permutations, seed)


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
