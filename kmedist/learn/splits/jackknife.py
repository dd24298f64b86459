"""95% intervals of metrics and of their differences, by the infinitesimal jackknife over groups.

That is the limit of resampling whole groups, in one pass and with no random numbers.
"""

from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import numpy as np
from scipy import special

from kmedist.learn.outcomes.metrics import NO_TAIL, Estimate, MetricRange

Interval: TypeAlias = tuple[float, float]
# An estimate, and the ends of its interval.
Difference: TypeAlias = tuple[float, float, float]

# Each fold's bags train the other folds' models, which resampling cannot see. That multiplies the
# variance by between 1, for a stable model, and about 2, for one that fits only noise.
_INFLATION = 1.6
# The model that is fitted to all the groups has luck of its own. Over their number, this is its
# deviation in the logarithm of an error, and four times that in a share.
_TRAINING_LUCK = 2.0
# A share's variance is pulled towards the binomial one, by this much of a group's evidence. So a
# perfect score on few groups gets a wide interval.
_PRIOR_GROUPS = 0.25


@dataclass(frozen=True, eq=False)
class Jackknife:
    """Which bags are independent of one another.

    Attributes
    ----------
    groups : array of codes from 0, or None if the bags stand alone
    blocks : arrays of such codes
        Larger sets, such as batches, which count as the units if they vary more than their groups
        explain.
    replicates : float
        How many bags may be of one subject, where that is not known bag by bag.
    """

    groups: np.ndarray | None
    is_cross_validated: bool
    blocks: tuple[np.ndarray, ...] = ()
    replicates: float = 1.0

    def take(self, rows: np.ndarray) -> Self:
        """Narrow it to some of the bags."""
        groups = None if self.groups is None else self.groups[rows]
        return replace(self, groups=groups, blocks=tuple(codes[rows] for codes in self.blocks))

    def _by_group(self, values: np.ndarray) -> np.ndarray:
        return values if self.groups is None else np.bincount(self.groups, values)

    def interval(self, estimate: Estimate | None) -> Interval | None:
        """Make a metric's interval. Return None if it is undefined, or rests on one group."""
        if estimate is None:
            return None
        shares = self._by_group(estimate.shares)
        if np.count_nonzero(shares) < 2:
            return None
        n_groups = max(1 / (shares @ shares) / self.replicates, 2)
        variance, n_units = self._variance(estimate, n_groups)
        reach = special.stdtrit(n_units - 1, 0.975)
        luck = 0.0
        if self.is_cross_validated:
            reach *= _INFLATION**0.5
            luck = reach * _TRAINING_LUCK / n_groups
        value = estimate.value
        if estimate.range is MetricRange.UNIT:
            prior = _PRIOR_GROUPS / n_groups
            n_trials = (value * (1 - value) + prior) / (variance + prior / n_groups)
            below, above = np.hypot(_wilson_reaches(value, reach**2 / n_trials), luck / 4)
            return float(max(value - below, 0)), float(min(value + above, 1))
        # An error's interval is drawn about its logarithm.
        error = value if estimate.range is MetricRange.POSITIVE else 1 - value
        spread = variance**0.5 / (error or 1)
        below = above = np.exp(np.hypot(reach * spread, luck))
        tail = estimate.tail
        if not tail.of_errors:
            return _error_ends(estimate, error / below, error * above)
        # A sample seldom holds the largest losses, and then understates their variance too.
        skewness = _skewness(self._by_group(estimate.influences))
        unseen = np.sqrt(np.log1p(np.array([tail.of_errors, tail.of_truth]) / n_groups))
        if estimate.range is MetricRange.POSITIVE:
            spread = max(spread, tail.power * unseen[0]) * (1 + max(skewness, 0))
            above = np.exp(np.hypot(reach * spread, luck))
            return _error_ends(estimate, error / below, error * above)
        below = np.exp(np.hypot(reach * spread * (1 + max(skewness, 0)), luck))
        above = np.exp(np.hypot(reach * spread * (1 + max(-skewness, 0)), luck))
        of_errors, of_truth = np.exp(reach * unseen)
        # Unseen responses may be missed, which adds as much to the error as to the variance; or
        # they may be met, which adds to the variance alone.
        missed = error * of_errors / (1 + error * (of_errors - 1))
        met = error * of_errors / of_truth
        return _error_ends(estimate, min(error / below, missed, met), max(error * above, missed))

    def _variance(self, estimate: Estimate, n_groups: float) -> tuple[float, float]:
        """Give an estimate's variance, and the number of units that it rests on."""
        influences = self._by_group(estimate.influences)
        of_groups = self.replicates * (influences @ influences) * n_groups / (n_groups - 1)
        variance = of_groups
        n_units = n_groups
        for codes in self.blocks:
            shares = np.bincount(codes, estimate.shares)
            n_blocks = max(1 / float(shares @ shares), 2.0)
            influences = np.bincount(codes, estimate.influences)
            of_blocks = influences @ influences * n_blocks / (n_blocks - 1)
            if of_blocks > variance:
                variance = of_blocks
                n_units = max(n_blocks, n_groups * of_groups / of_blocks)
        return variance, n_units

    def difference(self, first: Estimate | None, second: Estimate | None) -> Difference | None:
        """Estimate the first metric less the second, on the same bags, with an interval.

        The two intervals are joined by the estimates' correlation, as in Newcombe's method.
        """
        if first is None or second is None:
            return None
        # Responses that the sample lacks would add to both errors alike.
        first_ends = self.interval(replace(first, tail=NO_TAIL))
        second_ends = self.interval(replace(second, tail=NO_TAIL))
        if first_ends is None or second_ends is None:
            return None
        if second.range is MetricRange.UP_TO_ONE and np.isclose(second.value, 0):
            # The mean response has an R² of 0 in every sample.
            second_ends = (second.value, second.value)
        a = self._by_group(first.influences)
        b = self._by_group(second.influences)
        correlation = a @ b / (np.sqrt((a @ a) * (b @ b)) or 1.0)

        def joined(first_reach: float, second_reach: float) -> float:
            square = first_reach**2 + second_reach**2 - 2 * correlation * first_reach * second_reach
            return float(max(square, 0) ** 0.5)

        gain = first.value - second.value
        below = joined(first.value - first_ends[0], second_ends[1] - second.value)
        above = joined(first_ends[1] - first.value, second.value - second_ends[0])
        return gain, gain - below, gain + above


def _error_ends(estimate: Estimate, least: float, greatest: float) -> Interval:
    """Turn the ends of an error's interval into those of its metric."""
    if estimate.range is MetricRange.POSITIVE:
        return float(least), float(greatest)
    return float(1 - greatest), float(1 - least)


def _skewness(influences: np.ndarray) -> float:
    """Give the skewness of a sum of independent terms, from −1 to 1."""
    largest = np.abs(influences).max()
    if not largest:
        return 0.0
    terms = influences / largest
    return float(np.sum(terms**3) / (terms @ terms) ** 1.5)


def _wilson_reaches(share: float, ratio: float) -> np.ndarray:
    """Say how far Wilson's interval reaches below and above a share.

    ``ratio`` is the squared quantile over the number of trials.
    """
    pull = (0.5 - share) * ratio
    half = np.sqrt(ratio * share * (1 - share) + ratio**2 / 4)
    return np.array([half - pull, half + pull]) / (1 + ratio)
