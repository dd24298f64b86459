"""What windows of series share: a time, their series, or both; and for how long."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy import stats

from kmedist.data import Collection
from kmedist.data.survival import plain_labels
from kmedist.data.timeline import MIN_WINDOWS, Timeline, timeline_of

# From so many on, groups or series are enough to be held out by themselves.
MIN_GROUPS = 4
# Groups that cut a series into more pieces than this are neighbours in time, as windows are.
MAX_PIECES = 20
# A label follows the series, or the time, if that explains this share of it, and not by chance.
MIN_EXPLAINED_SHARE = 0.05
_CHANCE_LEVEL = 0.01
# A label has forgotten its past once its autocorrelation falls below this.
MAX_CORRELATION = 0.2
MAX_CLASSES = 20


@dataclass(frozen=True, eq=False)
class Dependence:
    """Which windows must not be divided between training and testing.

    Attributes
    ----------
    series : array of codes, or None
        Each bag's series, if whole series are to be held out.
    timeline : Timeline or None
        The bags' times, if runs of time are to be held out.
    """

    series: np.ndarray | None
    timeline: Timeline | None

    @classmethod
    def from_bags(cls, data: Collection) -> Self | None:
        """Work out what to hold out. Return None if the bags are no windows, or groups suffice.

        A model can recognise a series, or a time, by its measurements. So series are held out
        where the label differs between them, and runs of time too unless many series each go their
        own way.
        """
        timeline = timeline_of(data)
        if timeline is None:
            return None
        if data.groups is not None:
            return cls._from_groups(pd.factorize(data.groups)[0], timeline)
        if timeline.n_series == 1:
            return cls(None, timeline)
        are_many = timeline.n_series >= MIN_GROUPS
        if are_many and timeline.n_steps < MIN_WINDOWS:
            return cls(timeline.series, None)
        if data.labels is None or not explains(timeline.series, data.labels):
            return cls(None, timeline)
        if are_many and not explains(timeline.steps, data.labels):
            return cls(timeline.series, None)
        return cls(timeline.series, timeline)

    @classmethod
    def _from_groups(cls, groups: np.ndarray, timeline: Timeline) -> Self | None:
        n_groups = groups.max() + 1
        steps = pd.Series(timeline.steps).groupby(groups)
        starts = steps.min().to_numpy()
        longest = (steps.max().to_numpy() - starts).max()
        if n_groups > timeline.n_series and longest * MAX_PIECES < timeline.n_steps:
            # Each group lies where it starts, so that no run divides it.
            places = pd.factorize(starts, sort=True)[0]
            return cls(None, Timeline(timeline.series, places[groups]))
        if n_groups >= MIN_GROUPS:
            return None
        return cls(groups if n_groups > 1 else None, timeline)

    def inner_groups(self, n_runs: int) -> np.ndarray:
        """Give what one set of folds can keep whole: the series if they are enough, or runs."""
        if self.series is not None and self.series.max() + 1 >= MIN_GROUPS:
            return self.series
        assert self.timeline is not None
        return self.timeline.runs(n_runs)


def label_memory(timeline: Timeline, labels: np.ndarray) -> int:
    """Count the steps over which the label stays correlated with itself."""
    from scipy import signal  # Slow to import, and only labels in time need it.

    values = pd.DataFrame(_as_numbers(labels))
    values -= values.groupby(timeline.series).transform("mean")
    # The series lie end to end, so few of the pairs at any lag come from two of them.
    ordered = values.to_numpy()[np.lexsort((timeline.steps, timeline.series))]
    width = 0
    for column in ordered.T:
        products = signal.correlate(column, column)[len(column) - 1 :][: timeline.n_steps]
        is_remembered = products[1:] > MAX_CORRELATION * products[0]
        width = max(width, int(np.cumprod(is_remembered).sum()))
    return width


def differ_between(sets: np.ndarray, labels: np.ndarray) -> bool:
    """Test whether the labels differ between some sets of bags by more than chance."""
    return explains(sets, labels, min_share=0.0)


def explains(sets: np.ndarray, labels: np.ndarray, min_share: float = MIN_EXPLAINED_SHARE) -> bool:
    """Analyse the variance: do the sets explain a share of any output or class, beyond chance?"""
    n_bags = len(sets)
    n_sets = len(np.unique(sets))
    if not 1 < n_sets < n_bags:
        return False
    values = pd.DataFrame(_as_numbers(labels))
    totals = np.square(values - values.mean()).sum().to_numpy()
    within = np.square(values - values.groupby(sets).transform("mean")).sum().to_numpy()
    unexplained = within[totals > 0] / totals[totals > 0]
    pvalues = stats.beta.cdf(unexplained, (n_bags - n_sets) / 2, (n_sets - 1) / 2)
    adjusted_shares = 1 - unexplained * (n_bags - 1) / (n_bags - n_sets)
    return bool(((adjusted_shares > min_share) & (pvalues * len(pvalues) < _CHANCE_LEVEL)).any())


def _as_numbers(labels: np.ndarray) -> np.ndarray:
    """Give the labels as (bags, k) numbers. Text has a column for each of its commonest values."""
    if labels.dtype != object:
        return plain_labels(labels).reshape(len(labels), -1).astype(np.float64)
    first = pd.Series(labels.reshape(len(labels), -1)[:, 0])
    common = first.value_counts().index[:MAX_CLASSES].to_numpy()
    return (first.to_numpy()[:, None] == common).astype(np.float64)
