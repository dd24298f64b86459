"""Metrics, each with every bag's influence on it, from which the jackknife makes an interval."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import reduce
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

# A sample cannot tell a heavier tail than that of a lognormal with this σ.
MAX_LOGNORMAL_SIGMA = 1.3
_MAX_SKEW_SAMPLE = 2**16
# Folds are pooled if those of several labels hold less than this share of the bags.
MIN_MIXED_SHARE = 0.1
# Scores that differ by less than this differ by rounding alone.
ROUNDING = 1e-6


class MetricRange(Enum):
    """The values that a metric can take, which shapes its interval."""

    UNIT = "from 0 to 1"
    POSITIVE = "from 0 upwards"
    UP_TO_ONE = "from 1 downwards"


class LossTail(NamedTuple):
    """The squared coefficient of variation of one bag's loss, if its tail is lognormal.

    ``of_errors`` is the model's, and ``of_truth`` that of a constant guess. The metric is the
    mean loss raised to ``power``.
    """

    of_errors: float = 0.0
    of_truth: float = 0.0
    power: float = 1.0


NO_TAIL = LossTail()


@dataclass(frozen=True, eq=False)
class Estimate:
    """A metric's value on some bags.

    ``influences`` are its derivatives by the logarithm of each bag's weight. ``shares`` say how
    much each bag counts in it, and sum to 1.
    """

    value: float
    influences: np.ndarray
    shares: np.ndarray
    range: MetricRange
    tail: LossTail = NO_TAIL

    def among(self, rows: np.ndarray, n_bags: int) -> Self:
        """Pad the estimate with zeros to ``n_bags`` bags, of which its own are at ``rows``."""
        if len(rows) == n_bags:
            return self
        influences, shares = np.zeros((2, n_bags))
        influences[rows] = self.influences
        shares[rows] = self.shares
        return replace(self, influences=influences, shares=shares)


# Metrics by name. None marks one that these bags leave undefined, as one class leaves the AUROC.
Estimates = dict[str, Estimate | None]
Metrics = dict[str, float | None]


def mean_estimate(estimates: Sequence[Estimate | None]) -> Estimate | None:
    """Average the estimates that are defined. All of them must be of the same bags."""
    defined = [estimate for estimate in estimates if estimate is not None]
    if len(defined) < 2:
        return defined[0] if defined else None
    return Estimate(
        float(np.mean([estimate.value for estimate in defined])),
        reduce(np.add, (estimate.influences for estimate in defined)) / len(defined),
        reduce(np.add, (estimate.shares for estimate in defined)) / len(defined),
        defined[0].range,
        LossTail(*np.mean([estimate.tail for estimate in defined], axis=0).tolist()),
    )


def weighted_mean(values: np.ndarray, weights: np.ndarray, value_range: MetricRange) -> Estimate:
    total = weights.sum()
    mean = (values * weights).sum() / total
    shares = weights / total
    return Estimate(float(mean), shares * (values - mean), shares, value_range)


def root_mean_square(errors: np.ndarray, weights: np.ndarray) -> Estimate:
    square = weighted_mean(errors**2, weights, MetricRange.POSITIVE)
    root = square.value**0.5
    tail = LossTail(_variation_of_squares(errors), power=0.5)
    return replace(square, value=root, influences=square.influences / (2 * root or 1), tail=tail)


def mean_absolute(errors: np.ndarray, weights: np.ndarray) -> Estimate:
    tail = LossTail(float(np.expm1(_lognormal_sigma(errors) ** 2)))
    return replace(weighted_mean(np.abs(errors), weights, MetricRange.POSITIVE), tail=tail)


def _variation_of_squares(values: np.ndarray) -> float:
    """Give the kurtosis, less 1, of the shifted lognormal that is as skewed as these values."""
    w = np.exp(_lognormal_sigma(values) ** 2)
    return float(w**4 + 2 * w**3 + 3 * w**2 - 4)


def _lognormal_sigma(values: np.ndarray) -> float:
    """Fit the σ of a shifted lognormal by L-skewness, which does not need to see the far tail."""
    ordered = np.sort(values[:: 1 + len(values) // _MAX_SKEW_SAMPLE])
    n = len(ordered)
    if n < 3 or ordered[0] == ordered[-1]:
        return 0.0
    ordered = ordered - ordered.mean()
    ranks = np.arange(n)
    b1 = np.mean(ranks / (n - 1) * ordered)
    b2 = np.mean(ranks * (ranks - 1.0) / (n - 1) / (n - 2) * ordered)
    skewness = abs(3 * (b2 - b1) / b1)
    # This cubic approximates the inverse of a lognormal's L-skewness.
    return float(min(2.05 * skewness + 0.95 * skewness**3, MAX_LOGNORMAL_SIGMA))


def r_squared(truth: np.ndarray, errors: np.ndarray, weights: np.ndarray) -> Estimate:
    """Estimate R². As in scikit-learn, a constant truth gives 1 if it is met, and else 0."""
    error = weighted_mean(errors**2, weights, MetricRange.UP_TO_ONE)
    if not np.ptp(truth):
        return replace(error, value=float(error.value == 0), influences=np.zeros(len(truth)))
    variance = weighted_mean((truth - error.shares @ truth) ** 2, weights, MetricRange.POSITIVE)
    ratio = error.value / variance.value
    influences = (ratio * variance.influences - error.influences) / variance.value
    tail = LossTail(_variation_of_squares(errors), _variation_of_squares(truth))
    return replace(error, value=1 - ratio, influences=influences, tail=tail)


def auroc(is_member: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> Estimate:
    """Estimate the chance that a member scores above another bag. A tie counts half."""
    ranks, members, others = _weights_by_rank(is_member, scores, weights)
    others_below = np.cumsum(others) - others / 2
    members_above = members.sum() - np.cumsum(members) + members / 2
    area = min(members @ others_below / (members.sum() * others.sum()), 1.0)
    placements = np.where(
        is_member, others_below[ranks] / others.sum(), members_above[ranks] / members.sum()
    )
    class_shares = weights / np.where(is_member, members.sum(), others.sum())
    return Estimate(
        float(area), class_shares * (placements - area), class_shares / 2, MetricRange.UNIT
    )


def mean_auroc(
    are_members: np.ndarray, scores: np.ndarray, weights: np.ndarray, folds: np.ndarray
) -> float | None:
    """Average the AUROC of (bags, classes) scores over the folds, and then over the classes.

    It ranks all of those at once, and gives no influences, which permutations do not need.
    """
    n_classes = scores.shape[1]
    cells = (folds[:, None] * n_classes + np.arange(n_classes)).ravel()
    ranks = np.unique(with_ties(scores.ravel()), return_inverse=True)[1]
    places = cells * scores.size + ranks
    _, members, others = _weights_by_rank(are_members.ravel(), places, weights.repeat(n_classes))
    cells = np.unique(places) // scores.size
    n_others = np.bincount(cells, others)
    others_below = np.cumsum(others) - others / 2 - (np.cumsum(n_others) - n_others)[cells]
    wins = np.bincount(cells, members * others_below).reshape(-1, n_classes)
    pairs = (np.bincount(cells, members) * n_others).reshape(-1, n_classes)
    areas = np.divide(wins, pairs, out=np.zeros_like(wins), where=pairs > 0).sum(axis=0)
    n_folds = np.count_nonzero(pairs, axis=0)
    is_defined = n_folds > 0
    return float(np.mean(areas[is_defined] / n_folds[is_defined])) if is_defined.any() else None


def average_precision(is_member: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> Estimate:
    """Estimate the mean, over the members, of the precision at each one's score."""
    ranks, members, others = _weights_by_rank(is_member, -scores, weights)
    flagged = np.cumsum(members + others)
    precisions = np.cumsum(members) / flagged
    recalls = members / members.sum()
    average = min(members @ precisions / members.sum(), 1.0)
    # A bag enters the precision of every member that scores no higher.
    gains = np.cumsum((recalls / flagged)[::-1])[::-1]
    dilutions = np.cumsum((recalls * precisions / flagged)[::-1])[::-1]
    shares = is_member * weights / members.sum()
    influences = shares * (precisions[ranks] - average)
    influences += weights * (is_member * gains[ranks] - dilutions[ranks])
    return Estimate(float(average), influences, shares, MetricRange.UNIT)


def _weights_by_rank(
    is_member: np.ndarray, scores: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rank the distinct scores, and sum the members' and the others' weights at each rank."""
    _, ranks = np.unique(scores, return_inverse=True)
    return ranks, np.bincount(ranks, weights * is_member), np.bincount(ranks, weights * ~is_member)


def mean_over_folds(
    metric: Callable[[np.ndarray], Estimate | None], folds: np.ndarray
) -> Estimate | None:
    """Average a ranking metric, which takes a fold's rows, over the folds where it is defined."""
    order = np.argsort(folds, kind="stable")
    parts = [(rows, metric(rows)) for rows in np.split(order, np.cumsum(np.bincount(folds))[:-1])]
    defined = [(rows, estimate) for rows, estimate in parts if estimate is not None]
    if not defined:
        return None
    mean = float(np.mean([estimate.value for _, estimate in defined]))
    influences, shares = np.zeros((2, len(folds)))
    for rows, estimate in defined:
        # A pair has two bags. Measured from the mean, a fold with one member shows its luck too.
        luck = 2 * estimate.shares * (estimate.value - mean)
        influences[rows] = (estimate.influences + luck) / len(defined)
        shares[rows] = estimate.shares / len(defined)
    return Estimate(mean, influences, shares, MetricRange.UNIT)


def with_ties(scores: np.ndarray) -> np.ndarray:
    """Merge scores that differ by rounding alone, since that can follow the order of rows.

    Scores in a dense stretch, whose steps add up to more than rounding, stay apart.
    """
    order = np.argsort(scores)
    ordered = scores[order]
    starts = np.flatnonzero(np.r_[True, ordered[1:] > ordered[:-1] + ROUNDING])
    lengths = np.diff(starts, append=len(scores))
    is_tie = ordered[starts + lengths - 1] <= ordered[starts] + ROUNDING
    merged = np.empty(len(scores))
    merged[order] = np.where(is_tie.repeat(lengths), ordered[starts].repeat(lengths), ordered)
    return merged


def are_pooled(labels: np.ndarray, folds: np.ndarray) -> bool:
    """Whether scores must be ranked across folds, since hardly any fold has two labels.

    So it is when one bag or one person is left out at a time. Otherwise bags are compared only
    within their fold, where a difference between batches cannot pass for one between labels.
    """
    codes, _ = pd.factorize(labels.reshape(len(folds), -1)[:, 0])
    some_code = np.zeros(folds.max() + 1, np.int64)
    some_code[folds] = codes
    is_mixed = (np.bincount(folds, codes != some_code[folds]) > 0)[folds]
    counts = np.bincount(codes)
    if len(counts) > 2:
        return bool(is_mixed.mean() < MIN_MIXED_SHARE)
    # A rare label is mixed in with the other wherever it falls, though few folds have it.
    return bool((np.bincount(codes, is_mixed) < MIN_MIXED_SHARE * counts).all())


def ranking_sets(labels: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Give each bag the set within which its score is ranked: its fold, or all the bags."""
    return np.zeros_like(folds) if are_pooled(labels, folds) else folds


def fold_masks(folds: np.ndarray) -> list[np.ndarray]:
    """Make a mask of the bags in each fold, given each bag's fold."""
    return [folds == fold for fold in range(folds.max() + 1)]


def two_class_mean(
    metric: Callable[[np.ndarray, np.ndarray, np.ndarray], Estimate],
    is_member: np.ndarray,
    scores: np.ndarray,
    weights: np.ndarray,
    folds: np.ndarray,
) -> Estimate | None:
    """Average a metric such as ``auroc`` over the folds that hold both members and others."""

    def within_fold(rows: np.ndarray) -> Estimate | None:
        if 0 < is_member[rows].sum() < len(rows):
            return metric(is_member[rows], with_ties(scores[rows]), weights[rows])
        return None

    return mean_over_folds(within_fold, folds)
