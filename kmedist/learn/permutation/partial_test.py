"""Testing what held-out scores tell of the labels, beyond what covariates or time do.

A metric such as the AUROC would count those in. So the statistic is the scores' partial correlation
with the labels, at each of the levels that ``strata.py`` lays out.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import tee
from typing import Self, TypeAlias

import numpy as np
import pandas as pd

from kmedist.data.timeline import Timeline
from kmedist.learn.permutation.covariate_terms import Confounders, averaging, one_hot
from kmedist.learn.permutation.exchange import joint_codes, label_codes
from kmedist.learn.permutation.strata import Level, levels_of
from kmedist.learn.splits.dependence import differ_between
from kmedist.learn.splits.repeats import UNTESTED, Repeat

# Takes some splits, and arrays of targets with a row for each bag. Gives for each array the tested
# bags' scores from models that learned it.
LearnTargets: TypeAlias = Callable[[Repeat, Iterable[np.ndarray]], Iterator[np.ndarray]]

# The covariates' terms take some hundred numbers for each unit, so beyond this a sample is tested.
MAX_UNITS = 4096
# A sample takes blocks or groups whole, if they hold no more units than this on average.
_MAX_SAMPLED_TOGETHER = 64
_MIN_STRETCH = 4
_MIN_FOLD_UNITS = 5


@dataclass(frozen=True, eq=False)
class PartialTest:
    """The levels at which some bags' labels are compared, and the splits that score those bags.

    ``of_bags`` has each bag's unit, or −1 if the test leaves it out. ``means`` has, for each level,
    any standardised means of the points' columns.
    """

    levels: list[Level]
    of_bags: np.ndarray
    repeat: Repeat
    means: tuple[np.ndarray, ...] = ()

    @classmethod
    def from_bags(
        cls,
        labels: np.ndarray,
        are_classes: bool,
        groups: np.ndarray,
        timeline: Timeline | None,
        confounders: Confounders,
        repeat: Repeat,
        seed: int,
    ) -> Self:
        """Lay out the test of (bags, k) marks of classes, or numbers. Groups are codes from 0."""
        if timeline is None:
            of_bags = joint_codes(groups, label_codes(labels))
        else:
            of_bags = joint_codes(timeline.series, timeline.steps)
        if not confounders.are_exact and of_bags.max() >= MAX_UNITS:
            of_bags = _sampled(of_bags, [confounders.blocks, groups], seed)
            repeat = _among(repeat, of_bags >= 0)
        units, members = np.unique(of_bags, return_index=True)
        members = members[units >= 0]
        if timeline is not None:
            timeline = Timeline(timeline.series[members], timeline.steps[members])
        labels = averaging(of_bags) @ labels
        levels = levels_of(labels, are_classes, groups[members], timeline, confounders, of_bags)
        if timeline is not None:
            levels[0] = replace(levels[0], stretches=_stretches(timeline, repeat.folds[members]))
        return cls([level for level in levels if level.can_test], of_bags, repeat)

    def adjusted_for(self, scores: np.ndarray, tested: np.ndarray) -> Self:
        """Also remove what the covariates do to the scores of the ``tested`` rows."""
        values = self._by_unit(scores, tested)
        levels = [level.adjusted_for(values) for level in self.levels]
        return replace(self, levels=[level for level in levels if level.can_test])

    def with_means(self, means: np.ndarray) -> Self:
        """Let the (bags, columns) means of the points count too, beside the learned scores.

        From few bags, a model cannot well learn to take a strong covariate's effect out of the
        points, and would miss a plain shift that lies beneath it.
        """
        everything = np.arange(len(means))
        deviations = means.std(axis=0, dtype=np.float64)
        means = means / np.where(deviations > 0, deviations, np.inf)
        test = self.adjusted_for(means, everything)
        by_unit = self._by_unit(means, everything)
        return replace(test, means=tuple(level.standardised(by_unit) for level in test.levels))

    def beside_folds(self) -> Self:
        """Regress out the folds if they share the labels evenly, which permutations would not."""
        units, members = np.unique(self.of_bags, return_index=True)
        folds = self.repeat.folds[members[units >= 0]] - UNTESTED
        if folds.max() * _MIN_FOLD_UNITS > len(folds):
            return self
        marks = one_hot(folds).toarray()
        levels = []
        for level in self.levels:
            if not differ_between(folds, level.labels[level.rows]):
                level = replace(level, columns=np.c_[level.columns, averaging(level.rows) @ marks])
            levels.append(level)
        return replace(self, levels=[level for level in levels if level.can_test])

    def residuals(self, rng: np.random.Generator | None = None) -> np.ndarray:
        """Give each bag what the covariates leave of its label: with ``rng``, of a permuted one."""
        by_unit = []
        for level in self.levels:
            residuals = level.observed if rng is None else level.permuted(1, rng)[:, 0]
            lengths = (level.observed * level.labels).sum(axis=0)
            by_unit.append((lengths * residuals)[level.rows])
        return np.sum(by_unit, axis=0)[self.of_bags]

    def statistics(self, learn: LearnTargets, all_targets: Iterable[np.ndarray]) -> Iterator[float]:
        """Have each array of ``residuals`` learned, and give its held-out ``agreement``."""
        repeat = self.repeat
        all_targets, same_targets = tee(all_targets)
        for targets, scores in zip(all_targets, learn(repeat, same_targets), strict=True):
            # A training set's mean leans away from its fold's, by more if that is not stratified.
            means = np.array([targets[rows].mean(axis=0) for rows in repeat.trains])
            learned = self.agreement(targets, scores - means[repeat.folds[repeat.tested]])
            yield max(learned, self._largest_shift(targets))

    def _largest_shift(self, targets: np.ndarray) -> float:
        """Give the largest z of any column's mean, less what chance gives among so many."""
        if not self.means:
            return -np.inf
        targets = self._by_unit(targets, np.arange(len(targets)))
        by_level = [
            level.standardised(targets).T @ means * level.freedom**0.5
            for level, means in zip(self.levels, self.means, strict=True)
        ]
        shifts = np.abs(np.sum(by_level, axis=0))
        return float(shifts.max() - (2 * np.log(2 * shifts.size)) ** 0.5)

    def agreement(self, targets: np.ndarray, scores: np.ndarray) -> float:
        """Sum the partial correlations of the bags' targets and the tested bags' scores, as z."""
        targets = self._by_unit(targets, np.arange(len(targets)))
        scores = self._by_unit(scores, self.repeat.tested)
        total = 0.0
        for level in self.levels:
            whitened = level.whitened_for(scores, targets)
            products = whitened.standardised(targets) * whitened.standardised(scores)
            total += products.sum() * level.freedom**0.5
        return total

    def _by_unit(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Average the values of some rows of the bags over the units. Others get their mean."""
        of_all = np.tile(values.mean(axis=0, dtype=np.float64), (len(self.of_bags), 1))
        of_all[rows] = values
        return averaging(self.of_bags) @ of_all


def _stretches(timeline: Timeline, folds: np.ndarray) -> np.ndarray:
    """Cut the series where the fold changes, since scores jump from one model to the next."""
    stretches = joint_codes(timeline.series, folds - UNTESTED)
    are_long = (stretches.max() + 1) * _MIN_STRETCH <= len(stretches)
    return stretches if are_long else timeline.series


def _sampled(of_bags: np.ndarray, sets: list[np.ndarray], seed: int) -> np.ndarray:
    """Renumber a sample of the units, and give the other bags −1.

    The first kind of ``sets`` that are small, as matched pairs are, are sampled whole.
    """
    members = np.unique(of_bags, return_index=True)[1]
    small = [own for own in sets if (own.max() + 1) * _MAX_SAMPLED_TOGETHER >= len(members)]
    together = [*small, of_bags][0][members]
    keys = np.random.default_rng([seed, 26]).random(together.max() + 1)
    numbers = np.full(len(members), -1)
    numbers[np.argsort(keys[together], kind="stable")[:MAX_UNITS]] = np.arange(MAX_UNITS)
    return numbers[of_bags]


def _among(repeat: Repeat, is_kept: np.ndarray) -> Repeat:
    """Restrict some splits to the bags of a mask."""
    is_tested = is_kept & (repeat.folds != UNTESTED)
    folds = np.full(len(is_kept), UNTESTED)
    folds[is_tested], kept = pd.factorize(repeat.folds[is_tested], sort=True)
    trains = [repeat.trains[fold] for fold in kept]
    return Repeat(folds, [rows[is_kept[rows]] for rows in trains], repeat.names[kept])
