"""An evaluation's folds: drawn at random, given by a splitter, or read from a column."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from kmedist.data.collection import Collection
from kmedist.data.kept_columns import with_bag_columns
from kmedist.errors import DataError, OptionError, listing, warn
from kmedist.learn.labels import with_groups
from kmedist.learn.outcomes.metrics import fold_masks
from kmedist.learn.outcomes.outcome import Outcome
from kmedist.learn.splits.folds import CVLike, Split, assign_folds, given_splits, refuse_leaks

PREFIT = "prefit"
UNTESTED = -1


class Labelled(NamedTuple):
    """Some bags, which carry their groups and times, and the outcome of their labels."""

    bags: Collection
    outcome: Outcome

    def with_groups(self, groups: np.ndarray | None) -> "Labelled":
        return Labelled(with_groups(self.bags, groups), self.outcome)


@dataclass(frozen=True, eq=False)
class Repeat:
    """Splits that test each bag at most once.

    ``folds`` has each bag's fold, or ``UNTESTED``; ``trains`` each fold's training rows; and
    ``names`` what tables call the folds. If folds were merged to share a model, ``unmerged`` has
    each bag's fold before that, which is the one that has a name.
    """

    folds: np.ndarray
    trains: list[np.ndarray]
    names: np.ndarray
    unmerged: np.ndarray | None = None

    @classmethod
    def from_folds(cls, folds: np.ndarray, names: np.ndarray | None = None) -> Self:
        """Make the splits in which each fold trains on all the other bags."""
        trains = [np.flatnonzero(~test) for test in fold_masks(folds)]
        return cls(folds, trains, np.arange(len(trains)) if names is None else names)

    @cached_property
    def tested(self) -> np.ndarray:
        return np.flatnonzero(self.folds != UNTESTED)

    @cached_property
    def tests(self) -> list[np.ndarray]:
        """The rows that each fold tests."""
        by_fold = self.tested[np.argsort(self.folds[self.tested], kind="stable")]
        counts = np.bincount(self.folds[self.tested], minlength=len(self.trains))
        return np.split(by_fold, np.cumsum(counts)[:-1])

    @property
    def tested_names(self) -> np.ndarray:
        """The name of each tested bag's fold."""
        folds = self.folds if self.unmerged is None else self.unmerged
        return self.names[folds[self.tested]]


def given_repeats(folds: "CVLike | str", labelled: Labelled, counted: np.ndarray) -> list[Repeat]:
    """Check the splits of a splitter, a list or a column's name.

    ``counted`` marks the labelled bags among the user's.
    """
    groups = labelled.bags.groups
    if isinstance(folds, str):
        repeats = [_repeat_of_column(labelled, folds)]
        tests = fold_masks(repeats[0].folds)
        refuse_leaks([(~test, test) for test in tests], groups, f"The column {folds!r}")
    else:
        splits = given_splits(folds, labelled.outcome.strata, groups, counted, "folds")
        refuse_leaks(splits, groups, "folds", labelled.bags)
        repeats = _packed([(train, test) for train, test in splits if test.any()])
    for repeat in repeats:
        for name, rows in zip(repeat.names.tolist(), repeat.trains, strict=True):
            labelled.outcome.check_training(rows, name)
    return repeats


def refuse_repeats(n_repeats: int) -> None:
    if n_repeats != 1:
        raise OptionError(
            "repeats draws random folds again, so it needs folds to be a number. Leave it out, or "
            "use a splitter such as RepeatedStratifiedKFold."
        )


def drawn_repeat(labelled: Labelled, n_folds: int, seed: int) -> Repeat:
    """Draw random, stratified folds. Too few bags get fewer of them, with a warning."""
    limit, reason = labelled.outcome.max_folds(labelled.bags.groups)
    if limit < n_folds:
        warn("fewer-folds", f"{reason}, so there are {limit} folds.")
    folds = assign_folds(labelled.outcome.strata, labelled.bags.groups, min(n_folds, limit), seed)
    # Large groups can leave a fold empty.
    _, folds = np.unique(folds, return_inverse=True)
    labelled.outcome.check_folds(folds)
    return Repeat.from_folds(folds)


def _repeat_of_column(labelled: Labelled, name: str) -> Repeat:
    """Make a fold of each value of a column."""
    column = with_bag_columns(labelled.bags, [name], "column of folds").meta[name]
    folds, names = pd.factorize(column, sort=True)
    if (folds < 0).any():
        raise DataError(
            f"Bag {listing(labelled.bags.ids[folds < 0], 3)} has no value in {name!r}, and so no "
            "fold. Fill it in, or leave the bag out."
        )
    if len(names) < 2:
        raise DataError(
            f"Every bag has the same {name!r}, so none can be left out. Choose another column."
        )
    return Repeat.from_folds(folds, np.asarray(names))


def _packed(splits: list[Split]) -> list[Repeat]:
    """Gather splits into repeats, in order. One that tests a bag again begins a new repeat."""
    if not splits:
        raise OptionError("folds has no split that tests any bag. Give one that does.")
    runs: list[list[Split]] = []
    is_tested = np.ones(len(splits[0][1]), bool)
    for train, test in splits:
        if (is_tested & test).any():
            runs.append([])
            is_tested = np.zeros(len(test), bool)
        runs[-1].append((train, test))
        is_tested |= test
    repeats = []
    for run in runs:
        folds = np.full(len(is_tested), UNTESTED)
        for fold, (_, test) in enumerate(run):
            folds[test] = fold
        trains = [np.flatnonzero(train) for train, _ in run]
        repeats.append(Repeat(folds, trains, np.arange(len(run))))
    return repeats
