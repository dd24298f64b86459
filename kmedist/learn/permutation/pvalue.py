"""The permutation test of an evaluation: could labels that mean nothing score as well?

An *order* is an array that says whose label each bag gets.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, tee
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from kmedist.compute import progress
from kmedist.compute.execution import compute
from kmedist.data.bag_statistics import means_and_deviations
from kmedist.data.batches import with_batch
from kmedist.data.collection import Collection
from kmedist.data.covariates import covariate_table
from kmedist.data.distributions import Distributions
from kmedist.errors import withholding_warnings
from kmedist.learn.learner import Learner, TargetBatch, cross_predict
from kmedist.learn.outcomes.calibration import Outputs
from kmedist.learn.outcomes.outcome import Outcome
from kmedist.learn.permutation.covariate_terms import Confounders
from kmedist.learn.permutation.exchange import (
    Exchange,
    are_mixed,
    groups_in_time,
    joint_codes,
    label_codes,
)
from kmedist.learn.permutation.partial_test import PartialTest
from kmedist.learn.splits.folds import all_rows
from kmedist.learn.splits.repeats import Labelled, Repeat
from kmedist.learn.stack.members import MAX_VALIDATION_BAGS
from kmedist.store.checkpoints import Checkpoint, checkpointing_in

T = TypeVar("T")

_TIE = 1e-9
_MAX_REDRAWS = 100
_MAX_MEANS = 2**22
# Covariates are never regressed out exactly, and what is left favours the true labels a little. So
# those must win by this many standard errors.
_COVARIATE_MARGIN = 0.2
# Bounds on the targets of one fit, times the bags that are held out within it, and times all bags.
_MAX_RESIDUALS = 2**18
_MAX_TARGET_VALUES = 2**24
# Members that use labels have a basis for each model, so their coefficients grow as its square.
_MAX_MODELS = 64


class Refitting(NamedTuple):
    """A learner, and the bags as it represented them, to be fitted under other labels."""

    learner: Learner[Any]
    features: Any

    def outputs_of_orders(
        self, outcome: Outcome, repeat: Repeat, orders: Iterable[np.ndarray]
    ) -> Iterator[tuple[np.ndarray, Outputs]]:
        """Cross-validate under each order, and yield it with the tested bags' outputs."""
        if not self.learner.can_batch(outcome):
            for order in orders:
                yield order, cross_predict(*self, outcome.permuted(order), [repeat]).outputs[0]
            return
        # Calibration would not change the order of the scores, and is left out.
        targets = outcome.targets(all_rows(len(outcome)))
        orders, same_orders = tee(orders)
        all_scores = self.scores_of_targets(
            outcome, repeat, (targets[each] for each in same_orders)
        )
        for order, scores in zip(orders, all_scores, strict=True):
            yield order, {"scores": outcome.scaling.apply(scores)}

    def scores_of_targets(
        self, outcome: Outcome, repeat: Repeat, all_targets: Iterable[np.ndarray]
    ) -> Iterator[np.ndarray]:
        """Cross-validate a stack on each (bags, machines) array of targets, many in one fit."""
        n_bags = len(outcome)
        max_targets = min(
            _MAX_MODELS * outcome.n_joint_machines,
            _MAX_RESIDUALS // min(n_bags, MAX_VALIDATION_BAGS),
            _MAX_TARGET_VALUES // n_bags,
        )
        all_targets = iter(all_targets)
        while batch := list(islice(all_targets, max(1, max_targets // outcome.n_machines))):
            # The weights of classes follow the true labels, and are left out.
            targets = TargetBatch(
                np.hstack(batch), outcome.weights, outcome.names, outcome.n_joint_machines
            )
            [outputs] = cross_predict(*self, targets, [repeat]).outputs
            yield from np.hsplit(outputs["scores"], len(batch))


@dataclass(frozen=True, eq=False)
class PermutationTest:
    """The test of whether the points tell anything of the labels, beyond some ``covariates``.

    Any batches count among those.
    ``refitting`` is None for a model that learned nothing from these labels: one that was fitted
    beforehand, or without labels.
    """

    labelled: Labelled
    repeat: Repeat
    covariates: list[str]
    refitting: Refitting | None

    def pvalue(self, outputs: Outputs, n_permutations: int, seed: int) -> float | None:
        """Run the test that suits the design, given the model's held-out ``outputs``."""
        bags, outcome = self.labelled
        groups, timeline = groups_in_time(bags, label_codes(outcome.labels))
        run = partial(permutation_pvalue, n_permutations=n_permutations, seed=seed)
        identity = np.arange(len(bags))
        are_classes = outcome.classes is not None
        allowed_for = with_batch(self.covariates, bags)
        if not allowed_for and timeline is None:
            exchange = exchange_within_folds(outcome.labels, groups, self.repeat, are_classes)
            return run(partial(self._metrics, outputs), identity, exchange.draw)

        labels = outcome.expected_scores()
        if not np.ptp(labels, axis=0).any():
            return None
        table = covariate_table(bags, allowed_for)
        confounders = Confounders.from_table(table, bags.ids, groups)
        test = PartialTest.from_bags(
            labels, are_classes, groups, timeline, confounders, self.repeat, seed
        )
        test = test.adjusted_for(outputs["scores"], self.repeat.tested)
        if self.refitting is not None and timeline is None:
            test = _with_any_means(test.beside_folds(), bags)
        if not test.levels:
            # The covariates tell every label, and leave the points nothing to add.
            return 1.0
        if self.refitting is None:
            scores = outputs["scores"][np.isin(self.repeat.tested, test.repeat.tested)]
            fixed = partial(map, partial(test.agreement, scores=scores))
            return run(fixed, test.residuals(), test.residuals)
        if allowed_for and (self.covariates or self.refitting.learner.can_batch(outcome)):
            learned = partial(test.statistics, partial(self.refitting.scores_of_targets, outcome))
            return run(learned, test.residuals(), test.residuals, margin=_COVARIATE_MARGIN)

        def agreements(orders: Iterable[np.ndarray]) -> Iterator[float]:
            for order, own in self._outputs_of_orders(outputs, orders):
                yield test.agreement(labels[order], own["scores"])

        exchange = Exchange(confounders.blocks, groups, timeline)
        return run(agreements, identity, partial(self._order_with_every_class, exchange))

    def _outputs_of_orders(
        self, outputs: Outputs, orders: Iterable[np.ndarray]
    ) -> Iterator[tuple[np.ndarray, Outputs]]:
        if self.refitting is None:
            return ((order, outputs) for order in orders)
        return self.refitting.outputs_of_orders(self.labelled.outcome, self.repeat, orders)

    def _metrics(self, outputs: Outputs, orders: Iterable[np.ndarray]) -> Iterator[float | None]:
        """Give the held-out metric under each order, or None where it is not defined."""
        outcome = self.labelled.outcome
        rows = self.repeat.tested
        for order, own in self._outputs_of_orders(outputs, orders):
            yield outcome.permuted(order).take(rows).tested_value(own, self.repeat.folds[rows])

    def _order_with_every_class(self, exchange: Exchange, rng: np.random.Generator) -> np.ndarray:
        """Draw an order that leaves every training set all the classes, as the true order does."""
        outcome = self.labelled.outcome
        for _ in range(_MAX_REDRAWS):
            order = exchange.draw(rng)
            counts = [len(np.unique(outcome.strata[order[rows]])) for rows in self.repeat.trains]
            if outcome.classes is None or min(counts) == len(outcome.classes):
                return order
        return np.arange(len(order))


def _with_any_means(test: PartialTest, bags: Collection) -> PartialTest:
    """Give a test the bags' means, if the bags have points and the client can hold their means."""
    if not isinstance(bags, Distributions) or len(bags) * bags.n_columns > _MAX_MEANS:
        return test
    return test.with_means(compute(means_and_deviations(bags))[:, : bags.n_columns])


def exchange_within_folds(
    labels: np.ndarray, groups: np.ndarray, repeat: Repeat, are_classes: bool
) -> Exchange:
    """Let whole groups, which are codes from 0, exchange labels within their *block*.

    A block is the bags that every split treats alike. So stratified folds stay so, and a site
    that is left out keeps its own labels. A block of one label or of one group has nothing to
    exchange within, so such blocks exchange their labels whole, with one another.
    """
    codes = label_codes(labels)
    blocks = _blocks(repeat)
    if are_mixed(blocks, groups).any():
        # The folds were not drawn for these groups, which are series of one label.
        blocks = np.zeros_like(blocks)
    is_whole = ~(are_mixed(codes, blocks) & are_mixed(groups, blocks))[blocks]
    units = pd.factorize(np.where(is_whole, -1 - blocks, groups))[0]
    strata = np.where(is_whole, -1, blocks)
    if are_classes:
        # A unit of several classes exchanges only with those of its size, so that no class is lost.
        strata = joint_codes(strata, (are_mixed(codes, units) * np.bincount(units))[units])
    return Exchange(strata, units)


def _blocks(repeat: Repeat) -> np.ndarray:
    blocks = repeat.folds + 1
    for rows in repeat.trains:
        blocks = 2 * blocks
        blocks[rows] += 1
        blocks = pd.factorize(blocks)[0]
    return blocks


def permutation_pvalue(
    statistics: Callable[[Iterable[T]], Iterator[float | None]],
    observed: T,
    draw: Callable[[np.random.Generator], T],
    n_permutations: int,
    seed: int,
    margin: float = _TIE,
) -> float | None:
    """Give the share of labellings, counting the true one, whose statistic is as high as its own.

    A statistic that falls short of the true one's by less than ``margin`` counts as being as high.
    There is no p-value if the true labels have no statistic, as a cohort of one class has no AUROC.
    """
    rng = np.random.default_rng([seed, 25])
    drawn = (draw(rng) for _ in range(n_permutations))
    checkpoint = Checkpoint("permutations")
    values: list[float] = list(checkpoint.load().get("values", ()))
    labellings = islice(chain([observed], drawn), len(values), None)
    with (
        # Each fit is one of very many, and not worth a checkpoint of its own.
        checkpointing_in(None),
        progress.stage("Permuting", n_permutations + 1 - len(values)) as advance,
        progress.listening(None),
        withholding_warnings(),
    ):
        for value in statistics(labellings):
            if value is None and not values:
                return None
            values.append(np.inf if value is None else value)
            checkpoint.save_if_due(values=np.array(values))
            advance()
    return float(np.mean(np.array(values) >= values[0] - margin))
