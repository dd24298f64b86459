"""The metrics of censored times: Harrell's concordance, and the Brier score."""

import numpy as np

from kmedist.learn.outcomes.metrics import Estimate, MetricRange, weighted_mean
from kmedist.solvers.cox import RiskSets, step_values


def concordance(
    times: np.ndarray, events: np.ndarray, risks: np.ndarray, weights: np.ndarray
) -> Estimate | None:
    """Estimate the share of comparable pairs in which the earlier event has the higher risk.

    A pair is comparable if one bag had its event while the other was known to be free of it. Tied
    risks count half. Return None if no pair is comparable.
    """
    places = _places(times, events)
    ranks = np.unique(risks, return_inverse=True)[1]
    event_weights = weights * events
    later, lead_on_later = _compared_with_earlier(places.max() - places, ranks, weights)
    earlier, lead_on_earlier = _compared_with_earlier(places, ranks, event_weights)
    pairs = event_weights * later + weights * earlier
    if not pairs.any():
        return None
    credits = (pairs + event_weights * lead_on_later - weights * lead_on_earlier) / 2
    value = float(np.clip(credits.sum() / pairs.sum(), 0, 1))
    # Each pair has been counted for both its bags.
    influences = 2 * (credits - value * pairs) / pairs.sum()
    return Estimate(value, influences, pairs / pairs.sum(), MetricRange.UNIT)


def _places(times: np.ndarray, events: np.ndarray) -> np.ndarray:
    """Number the times in order, with the events of one time before its censorings."""
    return 2 * np.unique(times, return_inverse=True)[1] + ~events


def _compared_with_earlier(
    places: np.ndarray, ranks: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each bag, weigh those at earlier places: all, and the lower ranks less the higher."""
    before = np.r_[0, np.cumsum(np.bincount(places, weights))][places]
    lower = _earlier_and_lower(places, ranks, weights)
    return before, lower - _earlier_and_lower(places, ranks.max() - ranks, weights)


def _earlier_and_lower(places: np.ndarray, ranks: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each bag, sum the weights of those with both an earlier place and a lower rank.

    A lower rank first differs at one bit, where it has the 0. So each bit takes one running sum
    within the bags that share the higher bits, and no pairs are listed.
    """
    by_place = np.lexsort((-ranks, places))
    totals = np.zeros(len(ranks))
    for bit in range(int(ranks.max()).bit_length()):
        order = by_place[np.argsort(ranks[by_place] >> (bit + 1), kind="stable")]
        higher_bits, own_bit = np.divmod(ranks[order] >> bit, 2)
        running = np.r_[0, np.cumsum(weights[order] * (1 - own_bit))]
        totals[order] += own_bit * (
            running[1:] - running[np.searchsorted(higher_bits, higher_bits)]
        )
    return totals


def brier_score(
    times: np.ndarray,
    events: np.ndarray,
    survival: np.ndarray,
    horizons: np.ndarray,
    weights: np.ndarray,
) -> Estimate | None:
    """Estimate the squared error of (bags, horizons) chances of survival, as a mean over horizons.

    A bag whose state at a horizon is known counts by the inverse of its chance of being so, and
    thus stands for those that were censored (Graf's weights). Horizons that no bag outlasted are
    left out. Return None if all are.
    """
    is_followed = horizons < times.max()
    if not is_followed.any():
        return None
    horizons, survival = horizons[is_followed], survival[:, is_followed]
    # A bag that has its event at some time is no longer at risk of being censored then.
    places = _places(times, events)
    censoring = RiskSets(places, ~events, weights)
    uncensored = (censoring.times, censoring.kaplan_meier(), 1.0)
    last_places = 2 * np.searchsorted(np.unique(times), horizons, side="right") - 1
    is_past = times[:, None] <= horizons
    chances = step_values(*uncensored, np.where(is_past, places[:, None], last_places))
    is_known = ~is_past | events[:, None]
    errors = np.square(survival - ~is_past) / np.where(is_known, chances, np.inf)
    return weighted_mean(errors.mean(axis=1), weights, MetricRange.POSITIVE)
