"""Dividing bags into folds that keep groups together and spread each class evenly."""

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from sklearn.model_selection import BaseCrossValidator

from kmedist.data import Collection
from kmedist.errors import DataError, OptionError, check_integer, listing, warn
from kmedist.tasks.base import Scorer, fold_masks
from kmedist.tasks.targets import Targets

# Masks of the bags to train on and to test on.
Split = tuple[np.ndarray, np.ndarray]
# A search's ``cv``: a number of folds, a splitter, or the rows of each split.
CVLike: TypeAlias = int | BaseCrossValidator | Iterable[tuple[ArrayLike, ArrayLike]]

INNER_FOLDS = 5


def assign_folds(
    codes: np.ndarray, groups: np.ndarray | None, n_folds: int, seed: int
) -> np.ndarray:
    """Each bag's fold, such that the folds share the bags of each code evenly."""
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
    """Each bag's fold. Groups are dealt out, largest first, to the fold emptiest of their codes."""
    _, group_of_bag = np.unique(groups, return_inverse=True)
    counts = np.zeros((group_of_bag.max() + 1, codes.max() + 1))
    np.add.at(counts, (group_of_bag, codes), 1)
    shares = counts / np.maximum(counts.sum(axis=0), 1)
    shuffled = rng.permutation(len(counts))
    filled = np.zeros((n_folds, counts.shape[1]))
    group_folds = np.empty(len(counts), np.int64)
    for group in shuffled[np.argsort(-shares[shuffled].max(axis=1), kind="stable")]:
        tie_break = 1e-9 * shares[group].max() * filled.sum(axis=1)
        fold = np.argmin(filled @ shares[group] + tie_break)
        group_folds[group] = fold
        filled[fold] += shares[group]
    return group_folds[group_of_bag]


def evaluation_folds(scorer: Scorer, n_folds: int, seed: int) -> np.ndarray:
    """Each bag's fold for ``evaluate``. Too few bags get fewer folds, with a warning."""
    most, reason = scorer.most_folds()
    if most < n_folds:
        warn("fewer-folds", f"{reason}, so there are {most} folds.")
    folds = assign_folds(scorer.strata, scorer.data.groups, min(n_folds, most), seed)
    # Large groups can leave a fold empty.
    _, folds = np.unique(folds, return_inverse=True)
    scorer.check_folds(folds)
    return folds


def inner_splits(targets: Targets, groups: np.ndarray | None, seed: int) -> list[Split]:
    """The splits on which a fit chooses C and calibrates: up to five, and as few as are enough."""
    folds = assign_folds(targets.strata, groups, INNER_FOLDS, seed)
    held_out = np.zeros(len(folds), bool)
    splits = []
    for fold in range(INNER_FOLDS):
        # A class with one bag or group stays in training, so that the others can still be tested.
        kept = targets.indispensable(folds == fold)
        if groups is not None:
            kept = np.isin(groups, groups[kept])
        test = (folds == fold) & ~kept
        if targets.can_split(~test, test):
            splits.append((~test, test))
            held_out |= test
            if targets.is_enough(held_out):
                break
    return splits


def search_splits(
    cv: CVLike, data: Collection, targets: Targets, seed: int, counted: np.ndarray | None = None
) -> list[Split]:
    """The splits that a search's ``cv`` asks for, without those that cannot be learned or tested.

    Splits that are spelled out index all the user's bags. ``counted`` marks those in ``data``.
    """
    if hasattr(cv, "split") and not isinstance(cv, str):
        splits = _as_masks(_run_splitter(cv, data, targets), np.ones(len(data), bool))
    elif isinstance(cv, Iterable) and not isinstance(cv, str):
        splits = _as_masks(cv, np.ones(len(data), bool) if counted is None else counted)
    else:
        n_folds = min(check_integer("cv", cv, 2), max(2, targets.most_folds(data.groups)))
        folds = assign_folds(targets.strata, data.groups, n_folds, seed)
        splits = [(~test, test) for test in fold_masks(folds)]
    _refuse_leaks(splits, data.groups)
    splits = [split for split in splits if targets.can_split(*split)]
    if not splits:
        raise DataError(
            f"There are too few bags or groups to hold any out (n_samples={len(data)}). "
            "Fit without a search."
        )
    return splits


def _run_splitter(
    splitter: BaseCrossValidator, data: Collection, targets: Targets
) -> list[tuple[ArrayLike, ArrayLike]]:
    """The rows of a scikit-learn splitter's splits. It is told the groups only if it uses them."""
    uses_groups = True
    if hasattr(splitter, "get_metadata_routing"):
        uses_groups = "groups" in splitter.get_metadata_routing().split.requests
    groups = data.groups if uses_groups else None
    try:
        return list(splitter.split(np.zeros(len(data)), targets.strata, groups))
    except ValueError as error:
        raise OptionError(f"{splitter} cannot split these bags: {error}") from error


def _as_masks(splits: Iterable[tuple[ArrayLike, ArrayLike]], counted: np.ndarray) -> list[Split]:
    """Splits of all the bags, by position or by mask, as masks of the counted bags."""

    def as_mask(rows: ArrayLike) -> np.ndarray:
        mask = np.zeros(len(counted), bool)
        try:
            mask[np.asarray(rows)] = True
        except IndexError as error:
            raise OptionError(
                f"A split in cv does not fit the {len(counted):,} bags: {error}"
            ) from error
        return mask[counted]

    return [(as_mask(train), as_mask(test)) for train, test in splits]


def _refuse_leaks(splits: list[Split], groups: np.ndarray | None) -> None:
    """Refuse splits that have a bag, or a group, on both sides."""
    if any((train & test).any() for train, test in splits):
        raise OptionError("A split in cv tests on bags that it trains on. Keep the two apart.")
    if groups is None:
        return
    for train, test in splits:
        divided = np.intersect1d(groups[train], groups[test])
        if len(divided):
            raise OptionError(
                f"cv puts group {listing(divided, 3)} on both sides of a split, which would "
                "flatter the scores. Give a number of folds, or a splitter such as GroupKFold."
            )
