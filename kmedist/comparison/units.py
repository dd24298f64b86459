"""The units whose labels are permuted, each of which is a pool of points.

A unit is a *visit*: one group's bags that have one label. Where visits are too many, like groups
are pooled. Large tables have random batches of rows instead.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from kmedist.comparison.cohort import Cohort
from kmedist.comparison.matching import Strata, bands_of, matched_replicates
from kmedist.data.pooling import Pools, PoolsOfBags, RandomBatches

# No side is pooled into fewer units than this.
_FEWEST_ON_A_SIDE = 32
# Batches of large tables cost every task a row each, and more than these add no power.
_BATCHES = 512
_MOST_VISITS_OF_A_POOL = 8
_MOST_LOST_BY_POOLING = 0.1


@dataclass(frozen=True, eq=False)
class Units:
    """Each unit's side, any rank of its label, and its group; and how the parts' rows get there.

    ``of_bags`` has each bag's unit, or −1 if the tests leave it out. It is None for batches.
    """

    sides: np.ndarray
    ranks: np.ndarray | None
    groups: np.ndarray
    of_bags: np.ndarray | None
    pools: list[Pools]

    @classmethod
    def of_batches(cls, n_rows: np.ndarray, most: int, seed: int) -> Self:
        """Batches of about one size from two tables. A far larger table uses only some rows."""
        size = max(1.0, min(n_rows.sum() / min(most, _BATCHES), n_rows.min() / _FEWEST_ON_A_SIDE))
        n_dealt = np.round(n_rows / size).astype(int).tolist()
        counts = [min(count, most) for count in n_dealt]
        pools: list[Pools] = [RandomBatches(counts[i], n_dealt[i], 2 * seed + i) for i in (0, 1)]
        return cls(np.repeat([0, 1], counts), None, np.arange(sum(counts)), None, pools)

    @classmethod
    def of_visits(cls, cohort: Cohort, cells: np.ndarray, most: int, seed: int) -> Self:
        """About ``most`` units at the most. Only bags of one of the ``cells`` are pooled."""
        rng = np.random.default_rng([seed, 31])
        bags = pd.DataFrame({"group": cohort.groups, "side": cohort.sides, "cell": cells})
        bags["label"] = cohort.sides if cohort.ranks is None else cohort.ranks
        bags["visit"] = bags.groupby(["group", "label"]).ngroup()
        if bags["visit"].max() >= most and cohort.ranks is not None:
            level = bags.groupby("group")["label"].rank(method="dense", pct=True)
            bags["band"] = np.ceil(level * _MOST_VISITS_OF_A_POOL)
            bags["visit"] = bags.groupby(["group", "band"]).ngroup()
        bags["unit"] = bags["visit"]
        if bags["visit"].max() >= most:
            bags = _with_matched_visits(bags, cohort.ranks is not None, rng)
            bags = _pooled(bags, cohort.ranks is not None, most, rng)

        units = bags.groupby("unit").agg({"side": "first", "label": "mean", "group": "first"})
        of_bags = np.full(len(cohort), -1)
        of_bags[bags.index] = bags["unit"]
        ranks = None if cohort.ranks is None else units["label"].to_numpy()
        pools: list[Pools] = [PoolsOfBags(len(units), own) for own in cohort.by_part(of_bags)]
        return cls(units["side"].to_numpy(), ranks, units["group"].to_numpy(), of_bags, pools)

    def __len__(self) -> int:
        return len(self.sides)

    def at_bags(self, codes: np.ndarray) -> np.ndarray:
        """Give each bag the code of its unit, or −1 if it has none."""
        assert self.of_bags is not None
        return np.where(self.of_bags >= 0, codes[self.of_bags], -1)

    def with_matched_replicates(self, cohort: Cohort, strata: Strata, seed: int) -> Self:
        """Leave out bags until the units of every side have like numbers of them."""
        assert self.of_bags is not None
        used = np.flatnonzero(self.of_bags >= 0)
        bands = _bands(self.sides, self.ranks)
        rng = np.random.default_rng([seed, 37])
        is_kept = matched_replicates(self.of_bags[used], bands, strata, rng)
        of_bags = self.of_bags.copy()
        of_bags[used[~is_kept]] = -1
        pools: list[Pools] = [PoolsOfBags(len(self), own) for own in cohort.by_part(of_bags)]
        return replace(self, of_bags=of_bags, pools=pools)

    def without_empty_batches(self, n_points: np.ndarray) -> Self:
        if self.of_bags is not None:
            return self
        return replace(self, sides=self.sides[n_points > 0], groups=self.groups[n_points > 0])


def _with_matched_visits(
    bags: pd.DataFrame, is_numeric: bool, rng: np.random.Generator
) -> pd.DataFrame:
    """Keep like numbers of bags in every side's visits, before pooling hides those."""
    visits = bags.groupby("visit").agg(
        {"side": "first", "label": "mean", "cell": "first", "group": "first"}
    )
    is_paired = visits["group"].duplicated(keep=False)
    strata = np.where(is_paired, visits["group"], -1 - visits["cell"])
    bands = _bands(visits["side"].to_numpy(), visits["label"].to_numpy() if is_numeric else None)
    return bags[matched_replicates(bags["visit"].to_numpy(), bands, [strata], rng)]


def _bands(sides: np.ndarray, numbers: np.ndarray | None) -> np.ndarray:
    if numbers is None:
        return sides
    return bands_of(sides, (pd.Series(numbers).rank().to_numpy() - 0.5) / len(numbers))


def _pooled(
    bags: pd.DataFrame, is_numeric: bool, most: int, rng: np.random.Generator
) -> pd.DataFrame:
    """The bags that are used, with each ``group`` and ``unit`` standing for several like ones.

    Groups are alike if they have the same classes, or as many visits and a similar number. Pooling
    looks at no point, so pools of one size are as exchangeable as groups are.
    """
    visits = bags.groupby("visit").agg(
        {"group": "first", "side": "first", "label": "mean", "cell": "first"}
    )
    visits["place"] = visits.groupby("group").cumcount()
    visits["pattern"] = 1 if is_numeric else np.left_shift(1, visits["side"])
    groups = visits.groupby("group").agg({"pattern": "sum", "label": "mean", "cell": "first"})
    groups = groups.iloc[rng.permutation(len(groups))].sort_values("label", kind="stable")
    by_family = groups.groupby(["pattern", "cell"])
    family_sizes = by_family["label"].transform("size")

    size = -(-len(visits) // most)
    size = max(1, min(size, visits.groupby("side")["group"].nunique().min() // _FEWEST_ON_A_SIDE))
    while size > 1 and (family_sizes % size / family_sizes).mean() > _MOST_LOST_BY_POOLING:
        size //= 2
    groups["run"] = by_family.cumcount() // size
    groups = groups[groups["run"] < family_sizes // size]
    groups = groups.assign(pool=groups.groupby(["pattern", "cell", "run"]).ngroup())

    visits = visits.join(groups[["pool"]], on="group", how="inner")
    visits = visits[visits["pool"].isin(_chosen_pools(visits, groups, most, rng))]
    visits = visits.assign(unit=visits.groupby(["pool", "place"]).ngroup())
    pooled = bags.drop(columns=["unit", "group"]).join(visits[["unit", "pool"]], "visit", "inner")
    return pooled.rename(columns={"pool": "group"})


def _chosen_pools(
    visits: pd.DataFrame, groups: pd.DataFrame, most: int, rng: np.random.Generator
) -> pd.Index:
    """All the pools, or a sample in which the commonest patterns give way, if they are too many."""
    pools = groups.groupby("pool")[["pattern"]].first()
    pools["n_units"] = visits.groupby("pool")["place"].max() + 1
    pools = pools.iloc[rng.permutation(len(pools))]
    in_turn = pools.iloc[np.argsort(pools.groupby("pattern").cumcount().to_numpy(), kind="stable")]
    return in_turn.index[in_turn["n_units"].cumsum() <= most]
