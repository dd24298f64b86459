"""Dividing bags into folds that keep groups together and spread each class evenly."""

from collections.abc import Iterable, Sized
from typing import Any, Protocol, TypeAlias, TypeGuard, runtime_checkable

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.model_selection import BaseCrossValidator

from kmedist.data import Collection
from kmedist.data.timeline import bag_times
from kmedist.errors import DataError, OptionError, check_integer, listing
from kmedist.learn.outcomes.metrics import fold_masks
from kmedist.learn.outcomes.outcome import Outcome
from kmedist.learn.splits.dependence import Dependence

# Masks of the bags to train on and to test on.
Split = tuple[np.ndarray, np.ndarray]
# A search's ``cv``: a number of folds, a splitter, or the rows of each split.
CVLike: TypeAlias = int | BaseCrossValidator | Iterable[tuple[ArrayLike, ArrayLike]]

INNER_FOLDS = 5
_NEGLIGIBLE_SHARE = 5e-4
# Time is cut into this many runs for the inner folds.
INNER_RUNS = 8


@runtime_checkable
class Splitter(Protocol):
    """One of scikit-learn's cross-validators, or anything that splits as they do."""

    def split(self, X: Any, y: Any, groups: Any, /) -> Iterable[tuple[ArrayLike, ArrayLike]]: ...


@runtime_checkable
class _RoutesMetadata(Protocol):
    def get_metadata_routing(self) -> Any: ...


def is_splitter(cv: object) -> TypeGuard[Splitter]:
    # A string has a method of that name too.
    return isinstance(cv, Splitter) and not isinstance(cv, str)


def all_rows(count: int) -> np.ndarray:
    """Number all the bags, as the one training set of a fit. It takes the least memory."""
    return np.arange(count, dtype=np.int32 if count < 2**31 else np.int64)


def assign_folds(
    codes: np.ndarray, groups: np.ndarray | None, n_folds: int, seed: int
) -> np.ndarray:
    """Give each bag a fold, so that the folds share the bags of each code evenly."""
    rng = np.random.default_rng(seed)
    if groups is not None:
        return _assign_groups(codes, groups, n_folds, rng)
    shuffled = rng.permutation(len(codes))
    by_code = shuffled[np.argsort(codes[shuffled], kind="stable")]
    folds = np.empty(len(codes), np.int64)
    folds[by_code] = np.arange(len(codes)) % n_folds
    return folds


def _assign_groups(
    codes: np.ndarray, groups: np.ndarray, n_folds: int, rng: np.random.Generator
) -> np.ndarray:
    """Deal the groups out, largest first, each to the fold that is emptiest of its codes."""
    _, group_of_bag = np.unique(groups, return_inverse=True)
    counts = np.zeros((group_of_bag.max() + 1, codes.max() + 1))
    np.add.at(counts, (group_of_bag, codes), 1)
    shares = counts / np.maximum(counts.sum(axis=0), 1)
    shuffled = rng.permutation(len(counts))
    filled = np.zeros((n_folds, counts.shape[1]))
    group_folds = np.empty(len(counts), np.int64)
    if shares.max() < _NEGLIGIBLE_SHARE:
        # No group can tip a fold, so like ones are simply dealt out in turn.
        order = shuffled[
            np.lexsort((counts.sum(axis=1)[shuffled], shares.argmax(axis=1)[shuffled]))
        ]
        group_folds[order] = np.arange(len(order)) % n_folds
        return group_folds[group_of_bag]
    for group in shuffled[np.argsort(-shares[shuffled].max(axis=1), kind="stable")]:
        tie_break = 1e-9 * shares[group].max() * filled.sum(axis=1)
        fold = np.argmin(filled @ shares[group] + tie_break)
        group_folds[group] = fold
        filled[fold] += shares[group]
    return group_folds[group_of_bag]


def inner_groups(data: Collection) -> np.ndarray | None:
    """Give what a fit's inner folds must keep whole: the groups, or for windows runs of time."""
    dependence = Dependence.from_bags(data)
    return data.groups if dependence is None else dependence.inner_groups(INNER_RUNS)


def inner_splits(outcome: Outcome, groups: np.ndarray | None, seed: int) -> list[Split]:
    """Make the splits on which a fit chooses C and calibrates: five, or as few as are enough."""
    folds = assign_folds(outcome.strata, groups, INNER_FOLDS, seed)
    held_out = np.zeros(len(folds), bool)
    splits = []
    for fold in range(INNER_FOLDS):
        # A class with one bag or group stays in training, so that the others can still be tested.
        kept = outcome.indispensable(folds == fold)
        if groups is not None:
            kept = np.isin(groups, groups[kept])
        test = (folds == fold) & ~kept
        if outcome.can_split(~test, test):
            splits.append((~test, test))
            held_out |= test
            if outcome.is_enough(held_out):
                break
    return splits


def search_splits(
    cv: CVLike, data: Collection, outcome: Outcome, seed: int, counted: np.ndarray | None = None
) -> list[Split]:
    """Make the splits of a search's ``cv``, without those that cannot be learned or tested.

    Splits that are spelled out index all the user's bags. ``counted`` marks those in ``data``.
    """
    if is_given(cv):
        if counted is None or is_splitter(cv):
            counted = np.ones(len(data), bool)
        splits = given_splits(cv, outcome.strata, data.groups, counted, "cv")
    else:
        groups = inner_groups(data)
        n_folds = min(check_integer("cv", cv, 2), max(2, outcome.max_search_folds(groups)))
        folds = assign_folds(outcome.strata, groups, n_folds, seed)
        splits = [(~test, test) for test in fold_masks(folds)]
    refuse_leaks(splits, data.groups, "cv", data)
    splits = [split for split in splits if outcome.can_split(*split)]
    if not splits:
        raise DataError(
            f"There are too few bags or groups to hold any out (n_samples={len(data)}). "
            "Fit without a search."
        )
    return splits


def is_given(cv: object) -> bool:
    """Say whether an argument is a splitter or a list of splits, and not a number or a name."""
    return not isinstance(cv, str) and (isinstance(cv, Splitter | Iterable))


def given_splits(
    cv: CVLike, strata: np.ndarray, groups: np.ndarray | None, counted: np.ndarray, argument: str
) -> list[Split]:
    """Turn a splitter's or a list's splits of all the user's bags into masks of some.

    ``counted`` marks those bags, and ``strata`` and ``groups`` are theirs. ``argument`` is the
    name to use in an error.
    """

    def as_mask(rows: ArrayLike) -> np.ndarray:
        mask = np.zeros(len(counted), bool)
        try:
            mask[np.asarray(rows)] = True
        except IndexError as error:
            raise OptionError(
                f"A split in {argument} does not fit the {len(counted):,} bags: {error}"
            ) from error
        return mask[counted]

    splits: Any = cv
    if is_splitter(cv):
        # A bag that does not count takes the stratum and group of the one before it.
        rows = np.maximum(np.cumsum(counted) - 1, 0)
        splits = _run_splitter(cv, strata[rows], None if groups is None else groups[rows])
    splits = list(splits)
    if not all(isinstance(split, Sized) and len(split) == 2 for split in splits):
        raise OptionError(
            f"A list in {argument} holds pairs of training and test rows. To give each bag's fold, "
            "use PredefinedSplit."
        )
    return [(as_mask(train), as_mask(test)) for train, test in splits]


def _run_splitter(
    splitter: Splitter, strata: np.ndarray, groups: np.ndarray | None
) -> list[tuple[ArrayLike, ArrayLike]]:
    """List a scikit-learn splitter's splits. It is told the groups only if it uses them."""
    uses_groups = True
    if isinstance(splitter, _RoutesMetadata):
        uses_groups = "groups" in splitter.get_metadata_routing().split.requests
    try:
        return list(splitter.split(np.zeros(len(strata)), strata, groups if uses_groups else None))
    except ValueError as error:
        raise OptionError(f"{splitter} cannot split these bags: {error}") from error


def _is_tested_later(bags: Collection | None, train: np.ndarray, test: np.ndarray) -> bool:
    times = None if bags is None else bag_times(bags)
    return times is not None and times.values[train].max() < times.values[test].min()


def refuse_leaks(
    splits: list[Split], groups: np.ndarray | None, source: str, bags: Collection | None = None
) -> None:
    """Refuse splits that have a bag, or a group, on both sides. ``source`` says what gave them.

    If the ``bags`` have times, a group may be trained on and then tested later.
    """
    if any((train & test).any() for train, test in splits):
        raise OptionError(f"A split in {source} tests on bags that it trains on. Keep them apart.")
    if groups is None:
        return
    codes, names = pd.factorize(groups)
    for train, test in splits:
        divided = np.intersect1d(codes[train], codes[test])
        if len(divided) and not _is_tested_later(bags, train, test):
            raise OptionError(
                f"{source} puts group {listing(names[divided], 3)} on both sides of a split, which "
                "would flatter the scores. Give a number of folds, or a splitter such as "
                "GroupKFold."
            )
