"""Held-out scores under many orders of the labels, which share every sum and eigendecomposition."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, tee

import numpy as np

from kmedist.compute.execution import compute
from kmedist.machines.stack.design import MOST_VALIDATION_BAGS, Examples
from kmedist.machines.stack.training import StackTrainer

# Bounds on the targets of one fit, times the bags that are held out within it, and times all bags.
_MOST_RESIDUALS = 2**18
_MOST_TARGET_VALUES = 2**24


def permuted_scores(
    trainer: StackTrainer,
    examples: Examples,
    trains: Sequence[np.ndarray],
    folds: np.ndarray,
    orders: Iterable[np.ndarray],
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each order of the targets, with the scores of the bags that have a fold from 0.

    Each fold is scored by the stack that learned that order on its ``trains``.
    """
    orders, same_orders = tee(orders)
    targets = (examples.targets[order] for order in same_orders)
    return zip(orders, held_out_scores(trainer, examples, trains, folds, targets), strict=True)


def held_out_scores(
    trainer: StackTrainer,
    examples: Examples,
    trains: Sequence[np.ndarray],
    folds: np.ndarray,
    all_targets: Iterable[np.ndarray],
) -> Iterator[np.ndarray]:
    """Cross-validate on each array of targets, shaped like the examples' own, many at a time."""
    n_bags, n_targets = examples.targets.shape
    most_targets = min(
        _MOST_RESIDUALS // min(n_bags, MOST_VALIDATION_BAGS), _MOST_TARGET_VALUES // n_bags
    )
    # Strata follow the true labels, which no order may be favoured by.
    unstratified = replace(examples, strata=np.zeros(n_bags, np.int64))
    all_targets = iter(all_targets)
    while batch := list(islice(all_targets, max(1, most_targets // n_targets))):
        targets = np.hstack(batch)
        scores = np.empty(targets.shape)
        for fold, fit in enumerate(trainer.fits(replace(unstratified, targets=targets), trains)):
            tested = trainer.data[folds == fold]
            machine = fit.machine
            fold_scores = fit.intercepts + compute(machine.lazy_scores(tested)[0])
            if machine.covariates is not None:
                fold_scores += machine.covariates.scores(tested, machine.covariate_coef)
            scores[folds == fold] = fold_scores
        yield from np.hsplit(scores[folds >= 0], len(batch))
