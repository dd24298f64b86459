"""Drawing permutations: which bags may exchange labels, given their strata, groups and time."""

from functools import cached_property

import numpy as np
import pandas as pd

from kmedist.data import Collection
from kmedist.data.timeline import Timeline, timeline_of
from kmedist.learn.splits.dependence import Dependence

# Time is cut into so many runs: few, so that labels stay as persistent as they are, but enough
# that labels which repeat with a period are not simply met again.
_N_RUNS = 4


class Exchange:
    """Draws *orders*, each of which says whose label every bag gets.

    Whole ``groups`` exchange labels within their ``strata``, and shuffle their own, as paired
    samples must. A group takes as many of its donor's labels as it needs. With a ``timeline``, a
    group's labels are not shuffled one by one, but moved in a few long runs of time.
    """

    def __init__(
        self, strata: np.ndarray, groups: np.ndarray | None = None, timeline: Timeline | None = None
    ) -> None:
        self._groups = np.arange(len(strata)) if groups is None else pd.factorize(groups)[0]
        self._timeline = timeline
        self._sizes = np.bincount(self._groups)
        self._starts = np.cumsum(self._sizes) - self._sizes
        times = () if timeline is None else (timeline.steps, timeline.series)
        self._bags = np.lexsort((*times, self._groups))
        self._strata = strata[self._bags[self._starts]]
        self._by_stratum = np.argsort(self._strata, kind="stable")

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        donors = np.empty_like(self._by_stratum)
        donors[self._by_stratum] = np.lexsort((rng.random(len(donors)), self._strata))
        if len(donors) == len(self._groups):
            return donors
        shuffled = np.lexsort((*self._new_times(rng), self._groups))
        takers = self._groups[self._bags]
        places = np.arange(len(takers)) - self._starts[takers]
        donors = donors[takers]
        places = places * self._sizes[donors] // self._sizes[takers]
        order = np.empty_like(shuffled)
        order[self._bags] = shuffled[self._starts[donors] + places]
        return order

    @cached_property
    def _times(self) -> np.ndarray:
        """Each bag's time, from 0 at the start of its series to 1 at the end."""
        assert self._timeline is not None
        steps = pd.Series(self._timeline.steps).groupby(self._timeline.series)
        return ((steps.rank() - 0.5) / steps.transform("size")).to_numpy()

    def _new_times(self, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        """Draw the keys by which each group's bags are sorted anew."""
        if self._timeline is None:
            return (rng.random(len(self._groups)),)
        # Series share the cuts, since those that run side by side may share their labels' course.
        times = (self._times + rng.random()) % 1
        cuts = (np.arange(1, _N_RUNS) + rng.uniform(-0.5, 0.5, _N_RUNS - 1)) / _N_RUNS
        runs = np.searchsorted(cuts, times)
        directions = rng.choice([-1, 1], _N_RUNS)
        return 2 * rng.permutation(_N_RUNS)[runs] + directions[runs] * times, self._timeline.series


def label_codes(labels: np.ndarray) -> np.ndarray:
    """Number the distinct labels, or the distinct rows of labels with several outputs."""
    columns = pd.DataFrame(labels.reshape(len(labels), -1))
    return columns.groupby(list(columns)).ngroup().to_numpy()


def joint_codes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Number the distinct pairs of two codes, of which the second is not negative."""
    return pd.factorize(first.astype(np.int64) * (int(second.max()) + 1) + second)[0]


def are_mixed(codes: np.ndarray, sets: np.ndarray) -> np.ndarray:
    """Say for each set, numbered from 0, whether its bags have more than one code."""
    some_code = np.empty(sets.max() + 1, codes.dtype)
    some_code[sets] = codes
    return np.bincount(sets, codes != some_code[sets]) > 0


def groups_in_time(data: Collection, codes: np.ndarray) -> tuple[np.ndarray, Timeline | None]:
    """Give each bag's group as a code from 0, and the bags' timeline if the test must heed it.

    It must if the labels' ``codes`` change within a series, which then lies in one group. A series
    of one label is a subject like any other, whose windows stay together.
    """
    groups = np.arange(len(data)) if data.groups is None else pd.factorize(data.groups)[0]
    timeline = timeline_of(data)
    if timeline is None:
        return groups, None
    are_finer = are_mixed(groups, timeline.series).any()
    if are_finer and data.groups is not None:
        # Groups that cut a series are independent, unless they are short pieces of it.
        dependence = Dependence.from_bags(data)
        if dependence is None or dependence.timeline is None:
            return groups, None
        timeline = dependence.timeline
    if are_finer:
        groups = timeline.series
    return groups, timeline if are_mixed(codes, timeline.series).any() else None
