"""The units whose labels are permuted, in ``compare`` and ``two_sample_test`` alike.

A *unit* is a set of points that is never parted. Usually it is a *visit*: the bags of one group
that have one label. Where visits are too many, those of like groups are pooled. The units of two
tables are their rows or, if those are too many, random batches of rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from kmedist.comparison.cohort import Cohort, group_codes, split_by_part
from kmedist.comparison.size_matching import Strata, bands_of, matched_replicates
from kmedist.compute.progress import StageLike
from kmedist.data import Distributions
from kmedist.data.reduction import Pools, PoolsOfBags, RandomBatches, pooled_means
from kmedist.data.timeline import Timeline
from kmedist.kernels import Block
from kmedist.learn.permutation.covariate_terms import averaging
from kmedist.learn.permutation.exchange import joint_codes
from kmedist.store.checkpoints import Identify

# More units than this add no power, and cost every task a row each.
MAX_UNITS = 2048
# No side is pooled into fewer units than this.
_MIN_ON_A_SIDE = 32
# Two large tables of like size are dealt into about this many batches in all.
_BATCHES = 512
# When visits are too many, a group's numeric labels are rounded to at most this many levels.
_MAX_VISITS_OF_A_POOL = 8
# Pools are made smaller until no more than this share of the groups is left over.
_MAX_LOST_BY_POOLING = 0.1


@dataclass(frozen=True, eq=False)
class Units:
    """The units of a test, and the way in which the parts' points are divided among them.

    Attributes
    ----------
    sides, groups : ndarray of shape (units,)
        Each unit's side, and a code for its group. Units of one group are paired.
    scores : ndarray of shape (units,), or None
        For a numeric label or times to an event, each unit's score in the test of trend.
    of_bags : ndarray of shape (bags,), or None
        Each bag's unit, or −1 if the test leaves the bag out. It is None for batches.
    batches : list of RandomBatches
        For two large tables, how each one's rows are dealt.
    """

    sides: np.ndarray
    scores: np.ndarray | None
    groups: np.ndarray
    of_bags: np.ndarray | None
    batches: Sequence[RandomBatches] = ()

    @classmethod
    def from_rows(cls, n_rows: Sequence[int]) -> Self:
        """Make a unit of each row of two tables, which have ``n_rows`` rows."""
        rows = np.arange(sum(n_rows))
        return cls(np.repeat([0, 1], n_rows), None, rows, rows)

    @classmethod
    def from_batches(
        cls, n_rows: np.ndarray, max_units: int, seed: int, min_on_a_side: int = _MIN_ON_A_SIDE
    ) -> Self:
        """Deal the ``n_rows`` rows of each of two tables into random batches of about one size.

        Each table gets at least ``min_on_a_side`` batches, if it has that many rows. A table that
        would get more than ``max_units`` has only some of its rows used.
        """
        size = min(n_rows.sum() / min(max_units, _BATCHES), n_rows.min() / min_on_a_side)
        n_dealt = np.round(n_rows / max(1.0, size)).astype(int).tolist()
        counts = [min(count, max_units) for count in n_dealt]
        batches = [RandomBatches(counts[i], n_dealt[i], 2 * seed + i) for i in (0, 1)]
        return cls(np.repeat([0, 1], counts), None, np.arange(sum(counts)), None, batches)

    @classmethod
    def from_two_samples(cls, first: Distributions, second: Distributions) -> Self:
        """Make a unit of each group's bags in each of two collections, without pooling any.

        The first sample's units come first. Within a sample they are sorted by group, so that the
        permutations do not depend on the order of the bags.
        """
        sides = np.repeat([0, 1], [len(first), len(second)])
        groups = group_codes([first, second], sort=True)
        order = np.r_[_order_by_group(first), len(first) + _order_by_group(second)]
        of_bags = np.empty_like(order)
        of_bags[order] = joint_codes(groups[order], sides[order])
        members = first_bags(of_bags)
        return cls(sides[members], None, groups[members], of_bags)

    @classmethod
    def from_visits(cls, cohort: Cohort, blocks: np.ndarray, max_units: int, seed: int) -> Self:
        """Make a unit of each visit, and pool them if there are more than about ``max_units``.

        ``blocks`` has a code for each bag, and only bags of one block are pooled together.
        """
        rng = np.random.default_rng([seed, 31])
        is_numeric = cohort.scores is not None
        bags = pd.DataFrame({"group": cohort.groups, "side": cohort.sides, "block": blocks})
        bags["label"] = cohort.scores if is_numeric else cohort.sides
        bags["visit"] = bags.groupby(["group", "label"]).ngroup()
        if bags["visit"].max() >= max_units and is_numeric:
            level = bags.groupby("group")["label"].rank(method="dense", pct=True)
            bags["band"] = np.ceil(level * _MAX_VISITS_OF_A_POOL)
            bags["visit"] = bags.groupby(["group", "band"]).ngroup()
        bags["unit"] = bags["visit"]
        if bags["visit"].max() >= max_units:
            bags = _with_matched_visits(bags, is_numeric, rng)
            bags = _pooled(bags, is_numeric, max_units, rng)

        units = bags.groupby("unit").agg({"side": "first", "label": "mean", "group": "first"})
        of_bags = np.full(len(cohort), -1)
        of_bags[bags.index] = bags["unit"]
        scores = units["label"].to_numpy() if is_numeric else None
        return cls(units["side"].to_numpy(), scores, units["group"].to_numpy(), of_bags)

    @classmethod
    def from_windows(cls, cohort: Cohort, timeline: Timeline, max_units: int) -> Self:
        """Make a unit of each window of some series.

        If there are more than ``max_units``, join the windows of one side within each run of time.
        """
        places = pd.Series(timeline.steps).groupby(timeline.series).rank(method="dense")
        # A numeric label is averaged over a run. Parting its halves would lose the order in time.
        parted_by = cohort.sides if cohort.scores is None else np.zeros_like(cohort.sides)
        of_bags = joint_codes(joint_codes(timeline.series, timeline.steps), parted_by)
        length = -(-(of_bags.max() + 1) // max_units)
        while of_bags.max() >= max_units and length < 2 * len(cohort):
            runs = joint_codes(timeline.series, (places.to_numpy(np.int64) - 1) // length)
            of_bags = joint_codes(runs, parted_by)
            length *= 2
        members = first_bags(of_bags)
        if cohort.scores is None:
            return cls(cohort.sides[members], None, cohort.groups[members], of_bags)
        scores = averaging(of_bags) @ cohort.scores
        return cls((scores > 0.5).astype(np.int64), scores, cohort.groups[members], of_bags)

    def __len__(self) -> int:
        return len(self.sides)

    @property
    def n_first(self) -> int:
        """The number of units on the first side."""
        return int((self.sides == 0).sum())

    @property
    def pairs(self) -> np.ndarray:
        """For two sides, the (pairs, 2) positions of the two units of each group that has two."""
        first = np.flatnonzero(self.sides == 0)
        second = np.flatnonzero(self.sides == 1)
        _, in_first, in_second = np.intersect1d(
            self.groups[first], self.groups[second], return_indices=True
        )
        return np.c_[first[in_first], second[in_second]]

    def at_bags(self, codes: np.ndarray) -> np.ndarray:
        """Turn a code for each unit into one for each bag. A bag that is in no unit gets −1."""
        assert self.of_bags is not None
        return np.where(self.of_bags >= 0, codes[self.of_bags], -1)

    def pools(self, parts: Sequence[Distributions]) -> Sequence[Pools]:
        """Say, for each part, which unit each of its rows goes into."""
        if self.of_bags is None:
            return self.batches
        return [PoolsOfBags(len(self), own) for own in split_by_part(self.of_bags, parts)]

    def means(
        self,
        parts: Sequence[Distributions],
        sums: Callable[[Block], np.ndarray],
        width: int,
        stage: StageLike,
        identify: Identify | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Average ``width`` features over each unit's points, in one pass over each of the parts.

        ``sums`` gives the weighted sum of the features over each bag of a block. Returns the means,
        as (units, width), and each unit's number of points. A batch can get no point by chance:
        its row is then left out of the means, as ``without_empty_batches`` leaves out the unit.
        With ``identify``, which tells ``sums`` from others, the passes can resume.
        """
        passes = [
            pooled_means(part, sums, width, own, stage, identify)
            for part, own in zip(parts, self.pools(parts), strict=True)
        ]
        means, n_points = zip(*passes, strict=True)
        if self.of_bags is not None:
            # Each unit lies in one part, and has zeros in the other's results.
            return np.sum(means, axis=0), np.sum(n_points, axis=0)
        counts = np.concatenate(n_points)
        return np.concatenate(means)[counts > 0], counts

    def without_empty_batches(self, n_points: np.ndarray) -> Self:
        """Drop the batches that ``means`` found to have no points."""
        if self.of_bags is not None:
            return self
        return replace(self, sides=self.sides[n_points > 0], groups=self.groups[n_points > 0])

    def with_matched_replicates(self, strata: Strata, seed: int) -> Self:
        """Leave out bags at random, until the units of every side have like numbers of them."""
        assert self.of_bags is not None
        used = np.flatnonzero(self.of_bags >= 0)
        bands = bands_of(self.sides, self.scores)
        rng = np.random.default_rng([seed, 37])
        is_kept = matched_replicates(self.of_bags[used], bands, strata, rng)
        of_bags = self.of_bags.copy()
        of_bags[used[~is_kept]] = -1
        return replace(self, of_bags=of_bags)


def first_bags(of_bags: np.ndarray) -> np.ndarray:
    """Find the position of each unit's first bag, given each bag's unit."""
    return np.unique(of_bags, return_index=True)[1]


def _order_by_group(part: Distributions) -> np.ndarray:
    if part.groups is None:
        return np.arange(len(part))
    return np.argsort(part.groups, kind="stable")


def _with_matched_visits(
    bags: pd.DataFrame, is_numeric: bool, rng: np.random.Generator
) -> pd.DataFrame:
    """Drop rows of ``bags`` until every side's visits have like numbers of them.

    This has to come before pooling, which would hide the numbers.
    """
    visits = bags.groupby("visit").agg(
        {"side": "first", "label": "mean", "block": "first", "group": "first"}
    )
    is_paired = visits["group"].duplicated(keep=False)
    strata = np.where(is_paired, visits["group"], -1 - visits["block"])
    scores = visits["label"].to_numpy() if is_numeric else None
    bands = bands_of(visits["side"].to_numpy(), scores)
    return bags[matched_replicates(bags["visit"].to_numpy(), bands, [strata], rng)]


def _pooled(
    bags: pd.DataFrame, is_numeric: bool, max_units: int, rng: np.random.Generator
) -> pd.DataFrame:
    """Pool like groups, and renumber the ``group`` and ``unit`` of each row of ``bags``.

    Groups are alike if they lie in one block and have the same classes, or as many visits and a
    similar number. Pooling looks at no point, so pools of one size are as exchangeable as groups
    are. The bags of groups that are left over are dropped.
    """
    visits = bags.groupby("visit").agg(
        {"group": "first", "side": "first", "label": "mean", "block": "first"}
    )
    visits["place"] = visits.groupby("group").cumcount()
    # Summed over a group's visits, this is its number of visits, or a bit mask of its classes.
    visits["pattern"] = 1 if is_numeric else np.left_shift(1, visits["side"])
    groups = visits.groupby("group").agg({"pattern": "sum", "label": "mean", "block": "first"})
    groups = groups.iloc[rng.permutation(len(groups))].sort_values("label", kind="stable")
    by_family = groups.groupby(["pattern", "block"])
    family_sizes = by_family["label"].transform("size")

    size = -(-len(visits) // max_units)
    size = max(1, min(size, visits.groupby("side")["group"].nunique().min() // _MIN_ON_A_SIDE))
    while size > 1 and (family_sizes % size / family_sizes).mean() > _MAX_LOST_BY_POOLING:
        size //= 2
    groups["run"] = by_family.cumcount() // size
    groups = groups[groups["run"] < family_sizes // size]
    groups = groups.assign(pool=groups.groupby(["pattern", "block", "run"]).ngroup())

    visits = visits.join(groups[["pool"]], on="group", how="inner")
    visits = visits[visits["pool"].isin(_chosen_pools(visits, groups, max_units, rng))]
    visits = visits.assign(unit=visits.groupby(["pool", "place"]).ngroup())
    pooled = bags.drop(columns=["unit", "group"]).join(visits[["unit", "pool"]], "visit", "inner")
    return pooled.rename(columns={"pool": "group"})


def _chosen_pools(
    visits: pd.DataFrame, groups: pd.DataFrame, max_units: int, rng: np.random.Generator
) -> pd.Index:
    """Choose pools that have at most ``max_units`` units in all.

    They are taken from each pattern in turn, so it is the commonest patterns that lose some.
    """
    pools = groups.groupby("pool")[["pattern"]].first()
    pools["n_units"] = visits.groupby("pool")["place"].max() + 1
    pools = pools.iloc[rng.permutation(len(pools))]
    in_turn = pools.iloc[np.argsort(pools.groupby("pattern").cumcount().to_numpy(), kind="stable")]
    return in_turn.index[in_turn["n_units"].cumsum() <= max_units]
