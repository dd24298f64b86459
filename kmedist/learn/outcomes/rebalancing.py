"""Thinning training sets, so that they do not lean away from the bags that are held out.

Holding out an ill person leaves more well ones to train on, and so a model that finds nothing
calls that person well: it scores below chance. Leaving out a well person too removes that bias.
This is rebalanced cross-validation.
"""

import numpy as np
import pandas as pd

# Thinning leaves a class at least this many bags, and a regression this share of its bags.
MIN_CLASS_BAGS = 3
MIN_KEPT_SHARE = 0.4


def rebalanced_classes(
    trains: list[np.ndarray],
    codes: np.ndarray,
    weights: np.ndarray,
    groups: np.ndarray | None,
    rng: np.random.Generator,
) -> list[np.ndarray]:
    """Thin each array of training rows to the classes' shares among all the bags.

    Where little is held out at a time, every training set gets the very same amount of each class.
    """
    totals = np.bincount(codes, weights)
    amounts = np.array([np.bincount(codes[rows], weights[rows], len(totals)) for rows in trains])
    targets = (amounts / totals).min(axis=1, keepdims=True) * totals
    least = amounts.min(axis=0)
    # Rounding the shares would leave some of the bias, which equal amounts cannot.
    if len(trains) > 2 * len(totals) and (least >= totals / 2).all():
        targets[:] = least
    units = _units(codes, groups)
    thinned = []
    for rows, target in zip(trains, targets, strict=True):
        shuffled = _shuffled(rows, units, rng)
        kept = []
        for code, amount in enumerate(target):
            members = shuffled[codes[shuffled] == code]
            count = np.sum(np.cumsum(weights[members]) - weights[members] / 2 <= amount)
            kept.append(members[: max(count, MIN_CLASS_BAGS)])
        thinned.append(np.sort(np.concatenate(kept)))
    return thinned


def rebalanced_responses(
    trains: list[np.ndarray],
    responses: np.ndarray,
    weights: np.ndarray,
    groups: np.ndarray | None,
    rng: np.random.Generator,
) -> list[np.ndarray]:
    """Thin each array of training rows to the mean of all the (bags, outputs) responses."""
    deviations = responses - np.average(responses, axis=0, weights=weights)
    spreads = deviations.std(axis=0)
    pulls = weights[:, None] * deviations / np.where(spreads > 0, spreads, 1)
    units = _units(responses[:, 0], groups)
    return [_without_lean(_shuffled(rows, units, rng), pulls) for rows in trains]


def _without_lean(shuffled: np.ndarray, pulls: np.ndarray) -> np.ndarray:
    """Leave out the first rows that pull the way that all do together, until that is cancelled."""
    lean = pulls[shuffled].sum(axis=0)
    along = pulls[shuffled] @ lean
    candidates = np.flatnonzero(along > 0)
    max_dropped = int((1 - MIN_KEPT_SHARE) * len(shuffled))
    dropped = candidates[np.cumsum(along[candidates]) <= lean @ lean][:max_dropped]
    # One more row, the one that fits best, takes up the rest.
    rest = lean @ lean - along[dropped].sum()
    others = candidates[len(dropped) :]
    if len(others) and len(dropped) < max_dropped:
        best = others[np.abs(along[others] - rest).argmin()]
        if along[best] < 2 * rest:
            dropped = np.append(dropped, best)
    return np.sort(np.delete(shuffled, dropped))


def _units(labels: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Code the sets of bags that are left out together: a group of one label, or else a bag."""
    positions = np.arange(len(labels))
    if groups is None:
        return positions
    bags = pd.DataFrame({"label": labels, "position": positions}).groupby(groups)
    has_one_label = bags["label"].transform("nunique") == 1
    return np.where(has_one_label, bags["position"].transform("first"), positions)


def _shuffled(rows: np.ndarray, units: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Put rows in a random order, in which each unit's stay together."""
    return rows[np.argsort(rng.permutation(len(units))[units[rows]], kind="stable")]
