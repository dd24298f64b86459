"""What a comparison allows for: its bags' covariates and time, and the units that suit those."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from kmedist.comparison.cohort import Cohort
from kmedist.comparison.units import Units
from kmedist.data import Bags
from kmedist.data.pooling import Pools, PoolsOfBags
from kmedist.data.timeline import Timeline, timeline_of
from kmedist.model_selection.covariate_terms import Confounders, averaging
from kmedist.model_selection.exchange import are_mixed, groups_in_time, joint_codes, label_codes

# Bags that must be pooled are first divided by their covariates, into sets of so many pools.
_POOLS_IN_A_SET = 32
# Cells of fewer bags than this on average are matched sets, which are pooled whole.
_MAX_MATCHED_BAGS = 8


@dataclass(frozen=True, eq=False)
class Adjustment:
    """The bags' covariates and groups, and their ``timeline`` if labels change within a series."""

    confounders: Confounders
    groups: np.ndarray
    timeline: Timeline | None

    @classmethod
    def of(cls, cohort: Cohort) -> Self:
        groups, timeline = _groups_and_timeline(cohort)
        return cls(Confounders.from_table(cohort.covariates, cohort.ids, groups), groups, timeline)

    @property
    def cells(self) -> np.ndarray:
        return self.confounders.cells

    def units(self, cohort: Cohort, most: int, seed: int) -> Units:
        """Make about ``most`` units at the most, each of bags that are alike in all but points."""
        if self.timeline is not None:
            return _runs_of_windows(cohort, self.groups, self.timeline, most)
        groups = self.groups
        sets = self.cells
        if joint_codes(groups, _label_codes(cohort)).max() >= most:
            sets = self.confounders.neighbourhoods(most // _POOLS_IN_A_SET)
            if (self.cells.max() + 1) * _MAX_MATCHED_BAGS > len(cohort):
                # A matched set is like one subject, unless it has one label and tells nothing.
                groups = self.cells
                sets = np.where(are_mixed(_label_codes(cohort), groups)[groups], 0, 1 + groups)
        return Units.of_visits(replace(cohort, groups=groups), sets, most, seed)

    def timeline_of(self, of_bags: np.ndarray) -> Timeline | None:
        """Place in time the units that these bags make."""
        if self.timeline is None:
            return None
        members = np.unique(of_bags, return_index=True)[1]
        return Timeline(self.timeline.series[members], self.timeline.steps[members])


def _label_codes(cohort: Cohort) -> np.ndarray:
    return cohort.sides if cohort.ranks is None else label_codes(cohort.ranks)


def _groups_and_timeline(cohort: Cohort) -> tuple[np.ndarray, Timeline | None]:
    """Place the bags in time. Two collections have a timeline only if they share a series."""
    first = cohort.parts[0]
    if len(cohort.parts) == 1:
        return groups_in_time(first, _label_codes(cohort))
    if (
        any(timeline_of(part) is None for part in cohort.parts)
        or not pd.Index(cohort.ids).is_unique
    ):
        return cohort.groups, None
    # A timeline is read from ids, meta and the recipe, so these bags need no real points.
    both = Bags(
        np.zeros((len(cohort), 1)),
        np.arange(len(cohort) + 1),
        ids=cohort.ids,
        groups=None if first.groups is None else cohort.groups,
        meta=pd.concat([part.meta for part in cohort.parts], ignore_index=True),
    )
    both.recipe = first.recipe
    groups, timeline = groups_in_time(both, cohort.sides)
    return cohort.groups if timeline is None else groups, timeline


def _runs_of_windows(cohort: Cohort, groups: np.ndarray, timeline: Timeline, most: int) -> Units:
    """Make each window a unit. If they are too many, join those of one side in each run of time."""
    places = pd.Series(timeline.steps).groupby(timeline.series).rank(method="dense")
    # Numbers are averaged over a run. Runs that took them by halves would have no order in time.
    sides = cohort.sides * (cohort.ranks is None)
    of_bags = joint_codes(joint_codes(timeline.series, timeline.steps), sides)
    length = -(-(of_bags.max() + 1) // most)
    while of_bags.max() >= most and length < 2 * len(cohort):
        runs = joint_codes(timeline.series, (places.to_numpy(np.int64) - 1) // length)
        of_bags = joint_codes(runs, sides)
        length *= 2
    members = np.unique(of_bags, return_index=True)[1]
    ranks = None if cohort.ranks is None else averaging(of_bags) @ cohort.ranks
    sides = cohort.sides[members] if ranks is None else (ranks > 0.5).astype(np.int64)
    pools: list[Pools] = [PoolsOfBags(len(members), own) for own in cohort.by_part(of_bags)]
    return Units(sides, ranks, groups[members], of_bags, pools)
