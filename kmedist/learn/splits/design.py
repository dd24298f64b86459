"""An evaluation's design: its splits, and which bags count as independent of one another."""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse

from kmedist.data.batches import batch_column
from kmedist.data.distributions import Distributions
from kmedist.data.timing import spelled_span
from kmedist.errors import OptionError, check_integer
from kmedist.learn.outcomes.metrics import are_pooled
from kmedist.learn.splits.batches import labels_follow_batches, telling_batch
from kmedist.learn.splits.dependence import Dependence, differ_between
from kmedist.learn.splits.folds import INNER_RUNS, CVLike, assign_folds, is_given
from kmedist.learn.splits.forward import FORWARD, forward_repeat, goes_forward, has_several_cutoffs
from kmedist.learn.splits.jackknife import Jackknife
from kmedist.learn.splits.repeats import (
    UNTESTED,
    Labelled,
    Repeat,
    drawn_repeat,
    given_repeats,
    refuse_repeats,
)
from kmedist.learn.splits.time_folds import repeat_in_time

DEFAULT_FOLDS = 5
# Intervals take runs of time as their units, and longer runs too if those vary more.
SHORT_RUNS = 20
LONG_RUNS = 5
# With fewer groups than this in a fold, drawing cannot be relied on to even out the labels.
FEW_GROUPS = 3
# More sets would add under 5% to the training bags, and leave fewer pairs to compare.
MAX_PAIRED_SETS = 20


@dataclass(frozen=True, eq=False)
class StudyDesign:
    """The splits of an evaluation, before any rebalancing.

    Attributes
    ----------
    groups : array or None
        The user's groups, joined wherever bags are copies of one another.
    dependence : Dependence or None
        Set if the bags are windows of series.
    is_blocked : bool
        Whether the folds are batches, people or runs of time, and not random draws.
    is_given : bool
        Whether the user chose the folds, and not just their number.
    is_forward : bool
        Whether every split tests later bags than it trains on.
    gap : str or None
        The least time between those, if it was asked for.
    column : str or None
        The column whose values are left out in turn.
    """

    repeats: list[Repeat]
    groups: np.ndarray | None
    dependence: Dependence | None
    is_blocked: bool
    is_given: bool
    is_forward: bool
    gap: str | None
    column: str | None

    @classmethod
    def from_folds(
        cls,
        folds: "CVLike | str | None",
        gap: object,
        n_repeats: int,
        labelled: Labelled,
        counted: np.ndarray,
        copies: np.ndarray | None,
        seed: int,
    ) -> Self:
        """Make the splits that ``evaluate``'s ``folds`` asks for.

        ``counted`` marks the labelled bags among the user's, and ``copies`` are their
        ``copy_codes``.
        """
        data = labelled.bags
        groups = joined_groups(data.groups, copies)
        dependence = Dependence.from_bags(data)
        batch = telling_batch(data) if folds is None and n_repeats == 1 else None
        if folds is None:
            is_timed = gap is not None or has_several_cutoffs(data)
            folds = FORWARD if is_timed else batch or DEFAULT_FOLDS
        are_given = isinstance(folds, str) or is_given(folds)
        if isinstance(folds, str) and folds == FORWARD:
            if n_repeats != 1:
                raise OptionError(
                    "Bags at several cut-offs get forward folds, which are not random. Leave out "
                    "repeats, or give a number of folds, which mix the times."
                )
            repeats = [forward_repeat(labelled, gap)]
            is_blocked = False
        elif gap is not None:
            raise OptionError(
                "A gap lies between the times of forward folds. Give folds='forward' (--folds "
                "forward), or no gap."
            )
        elif are_given:
            refuse_repeats(n_repeats)
            repeats = given_repeats(folds, labelled, counted)
            is_blocked = isinstance(folds, str) or _are_blocks(repeats, labelled)
        else:
            n_folds = check_integer("folds, unless it is a splitter or a column's name,", folds, 2)
            if dependence is None:
                grouped = labelled.with_groups(groups)
                repeats = [drawn_repeat(grouped, n_folds, seed + i) for i in range(n_repeats)]
                are_few = groups is not None and len(pd.unique(groups)) < FEW_GROUPS * n_folds
                is_blocked = are_few and _are_blocks(repeats, labelled)
            else:
                repeats = [
                    repeat_in_time(labelled, dependence, n_folds, i / n_repeats, seed + i)
                    for i in range(n_repeats)
                ]
                is_blocked = True
        if copies is not None:
            repeats = [_without_copies(repeat, copies, labelled) for repeat in repeats]
        is_forward = are_given and goes_forward(data, repeats)
        spelled_gap = None if gap is None else spelled_span("gap", gap)
        column = folds if isinstance(folds, str) and not is_forward else None
        return cls(
            repeats, groups, dependence, is_blocked, are_given, is_forward, spelled_gap, column
        )

    def inner_groups(self) -> np.ndarray | None:
        """Give what the models' inner folds keep whole. Each training set has several."""
        if self.dependence is None:
            return self.groups
        trains = [rows for repeat in self.repeats for rows in repeat.trains]
        groups = self.dependence.inner_groups(INNER_RUNS)
        if all(np.ptp(groups[rows]) for rows in trains):
            return groups
        return self.dependence.inner_groups(SHORT_RUNS - 1)

    def rebalanced_repeats(self, labelled: Labelled, seed: int) -> list[Repeat]:
        """Make the splits of blocked folds fair to a model that finds nothing.

        A user's splits that leave some bags untested, as those that train on the past do, stay as
        they are.
        """
        outcome = labelled.outcome
        if not self.is_blocked or not outcome.is_supervised:
            return self.repeats
        rng = np.random.default_rng([seed, 26])
        repeats = []
        for repeat in self.repeats:
            if self.is_given and len(repeat.tested) < len(labelled.bags):
                repeats.append(repeat)
                continue
            if self.is_given and outcome.ranks_scores:
                repeat = _paired(repeat, labelled, seed)
            trains = outcome.rebalanced(repeat.trains, self.groups, rng)
            repeats.append(replace(repeat, trains=trains))
        return repeats

    def notes(self, repeats: list[Repeat], labelled: Labelled) -> list[str]:
        """Say in plain words what is special about the splits, given the rebalanced ones."""
        notes = []
        if self.is_forward and self.gap:
            notes.append(f"Each fold was trained on cut-offs at least {self.gap} before its own.")
        elif self.is_forward:
            notes.append(
                "Each fold was trained on all the earlier cut-offs. If a label takes longer to be "
                "known than the time between those, give that as the gap (--gap)."
            )
        if self.is_forward and not isinstance(labelled.bags, Distributions):
            notes.append(
                "The kernel's scales and landmarks were chosen from the bags of all the cut-offs. "
                "Evaluate the bags themselves, so that no later row shapes a score."
            )
        batch = batch_column(labelled.bags)
        if batch and batch != self.column and labels_follow_batches(labelled.bags):
            notes.append(
                f"The labels differ between the batches of {batch!r}, and these folds mix batches. "
                "So the scores may owe something to the batches, though the p-value does not."
            )
        if self.dependence is not None and not self.is_given:
            notes.append("The bags are windows of time, so neighbours were held out together.")
            if len(self.repeats[0].tested) < len(labelled.bags):
                notes.append("Runs were not tested if neither side of them had every class.")
        if self.groups is not labelled.bags.groups:
            notes.append("Some bags are copies of others. No bag's copy was in its training set.")
        if repeats[0].unmerged is not None:
            notes.append(
                "Each fold has one label, so it was left out together with others, in "
                f"{len(repeats[0].trains):,} mixed sets within which the scores are ranked."
            )
        sizes = [
            np.mean([len(rows) for rows in each[0].trains]) for each in (repeats, self.repeats)
        ]
        if sizes[0] < sizes[1]:
            notes.append(
                f"Training sets lost {1 - sizes[0] / sizes[1]:.0%} of their bags, so that their "
                "labels do not lean away from those held out."
            )
        return notes

    def jackknife(self, labelled: Labelled) -> Jackknife:
        """Say which bags the intervals count as independent."""
        jackknife = sample_jackknife(self.groups, self.dependence, is_cross_validated=True)
        repeat = self.repeats[0]
        if not self.is_blocked or len(repeat.trains) < 2 or len(self.repeats) > 1:
            return jackknife
        # Untested bags count for nothing, and so may share a code.
        codes = repeat.folds - UNTESTED
        if are_pooled(labelled.outcome.labels[repeat.tested], repeat.folds[repeat.tested]):
            # Whatever sets a fold apart can then pass for its label.
            return replace(jackknife, groups=codes)
        return replace(jackknife, blocks=(*jackknife.blocks, codes))


def sample_jackknife(
    groups: np.ndarray | None, dependence: Dependence | None, is_cross_validated: bool
) -> Jackknife:
    """Take the groups as the units of intervals, or for windows the series or runs of time."""
    if dependence is None:
        return Jackknife(None if groups is None else pd.factorize(groups)[0], is_cross_validated)
    if dependence.timeline is None:
        return Jackknife(dependence.series, is_cross_validated)
    blocks = [dependence.timeline.runs(LONG_RUNS)]
    if dependence.series is not None:
        blocks.append(dependence.series)
    return Jackknife(dependence.timeline.runs(SHORT_RUNS), is_cross_validated, tuple(blocks))


def joined_groups(groups: np.ndarray | None, copies: np.ndarray | None) -> np.ndarray | None:
    """Join the groups that hold copies of one bag, unless most bags would be in one group."""
    if groups is None or copies is None:
        return copies if groups is None else groups
    codes, names = pd.factorize(groups)
    links = sparse.coo_array((np.ones(len(codes)), (codes, codes[copies])), (len(names),) * 2)
    joined = sparse.csgraph.connected_components(links, directed=False)[1][codes]
    return groups if 2 * np.bincount(joined).max() > len(joined) else joined


def _are_blocks(repeats: list[Repeat], labelled: Labelled) -> bool:
    """Whether folds are unlike random ones: single groups, or differing in their labels."""
    rows = repeats[0].tested
    folds = repeats[0].folds[rows]
    groups = labelled.bags.groups
    if groups is not None and len(pd.unique(groups[rows])) == folds.max() + 1:
        return True
    return are_pooled(labelled.outcome.labels[rows], folds) or differ_between(
        folds, labelled.outcome.labels[rows]
    )


def _paired(repeat: Repeat, labelled: Labelled, seed: int) -> Repeat:
    """Merge folds of one label into the smallest sets that have every class, as in leave-pair-out.

    Ranking scores across folds is biased even after rebalancing, since each of two bags trained the
    other's model. Ranking those of one model, which saw neither, is not.
    """
    if not are_pooled(labelled.outcome.labels, repeat.folds):
        return repeat
    n_sets = min(MAX_PAIRED_SETS, len(repeat.trains) // 2)
    if labelled.outcome.classes is not None:
        n_sets = min(
            n_sets, pd.Series(repeat.folds).groupby(labelled.outcome.strata).nunique().min()
        )
    if n_sets < 2:
        return repeat
    # Folds are dealt out class by class, and not by their sizes, so that no set lacks a class.
    _, firsts = np.unique(repeat.folds, return_index=True)
    sets = assign_folds(labelled.outcome.strata[firsts], None, n_sets, seed)
    trains = [
        reduce(np.intersect1d, [repeat.trains[fold] for fold in np.flatnonzero(sets == number)])
        for number in range(n_sets)
    ]
    if not all(map(labelled.outcome.can_learn_from, trains)):
        return repeat
    return Repeat(sets[repeat.folds], trains, repeat.names, repeat.folds)


def _without_copies(repeat: Repeat, copies: np.ndarray, labelled: Labelled) -> Repeat:
    """Take the copies of each fold's bags out of its training rows."""
    trains = []
    for fold, rows in enumerate(repeat.trains):
        kept = rows[~np.isin(copies[rows], copies[repeat.folds == fold])]
        if len(kept) < len(rows):
            labelled.outcome.check_training(kept, repeat.names.tolist()[fold])
        trains.append(kept)
    return replace(repeat, trains=trains)
