"""95% intervals of metrics and of their differences, by the infinitesimal jackknife over groups.

That is the limit of resampling whole groups, in one pass and with no random numbers.
"""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from scipy import special

from kmedist.tasks.estimates import Estimate, Range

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
    """Each bag's group as a code from 0, or None if they stand alone."""

    groups: np.ndarray | None
    is_cross_validated: bool

    def _by_group(self, values: np.ndarray) -> np.ndarray:
        return values if self.groups is None else np.bincount(self.groups, values)

    def interval(self, estimate: Estimate | None) -> Interval | None:
        """None if the metric is undefined, or rests on one group."""
        if estimate is None:
            return None
        shares = self._by_group(estimate.shares)
        if np.count_nonzero(shares) < 2:
            return None
        n_groups = max(1 / (shares @ shares), 2)
        influences = self._by_group(estimate.influences)
        variance = influences @ influences * n_groups / (n_groups - 1)
        reach = special.stdtrit(n_groups - 1, 0.975)
        luck = 0.0
        if self.is_cross_validated:
            reach *= _INFLATION**0.5
            luck = reach * _TRAINING_LUCK / n_groups
        value = estimate.value
        if estimate.range is Range.UNIT:
            prior = _PRIOR_GROUPS / n_groups
            n_trials = (value * (1 - value) + prior) / (variance + prior / n_groups)
            below, above = np.hypot(_wilson_reaches(value, reach**2 / n_trials), luck / 4)
            return float(max(value - below, 0)), float(min(value + above, 1))
        # An error's interval is symmetric in its logarithm.
        error = value if estimate.range is Range.POSITIVE else 1 - value
        factor = float(np.exp(np.hypot(reach * variance**0.5 / (error or 1), luck)))
        if estimate.range is Range.POSITIVE:
            return error / factor, error * factor
        return 1 - error * factor, 1 - error / factor

    def difference(self, first: Estimate | None, second: Estimate | None) -> Difference | None:
        """The first less the second, on the same bags. The two intervals are joined as Newcombe's
        are, by the estimates' correlation.
        """
        first_ends = self.interval(first)
        second_ends = self.interval(second)
        if first is None or second is None or first_ends is None or second_ends is None:
            return None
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


def _wilson_reaches(share: float, ratio: float) -> np.ndarray:
    """How far Wilson's interval reaches below and above a share.

    ``ratio`` is the squared quantile over the number of trials.
    """
    pull = (0.5 - share) * ratio
    half = np.sqrt(ratio * share * (1 - share) + ratio**2 / 4)
    return np.array([half - pull, half + pull]) / (1 + ratio)
