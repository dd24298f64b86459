"""Regions of the points' space: which points they hold, the rules for them, and their shares.

A *region* is a set of microclusters, or one condition on one column. A *rule* is a few conditions
that must all hold. It describes a region in words, and need not match it exactly.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from kmedist.comparison.coding import Coding
from kmedist.comparison.cohort import Cohort
from kmedist.comparison.microclusters import Microclusters
from kmedist.compute.execution import run_graph
from kmedist.compute.graphs import add_task, add_value, unique_name
from kmedist.compute.progress import Stage
from kmedist.data import Distributions
from kmedist.data.points import Chunk, Piece, rows_of
from kmedist.data.preprocessing import TABLE
from kmedist.hashing import fingerprint
from kmedist.kernels import Block
from kmedist.loops.codes import code_sums

_MAX_CONDITIONS = 4
# A further condition must add this much to the F1 score.
_MIN_GAIN = 0.02
_SWEEPS = 2
# In wide data, a rule chooses among so many of the columns that set its points apart most.
_MAX_CANDIDATE_COLUMNS = 32
_MAX_MARKERS = 10
# A marker's contrast has at least this share of the strongest one's.
_MIN_MARKER_SHARE = 0.5


class Condition(NamedTuple):
    """A condition on a column: the ``number`` of one of the ``conditions`` of a coding's column."""

    column: int
    number: int

    def holds(self, coding: Coding, codes: np.ndarray) -> np.ndarray:
        """Mark the points that meet it, given their (n, columns) codes."""
        return coding.columns[self.column].conditions[self.number][codes[:, self.column]]


# A mask of microclusters, or one condition on one column.
Region = np.ndarray | Condition


class Rule(NamedTuple):
    """Some conditions that must all hold, and how well they describe a set of points.

    ``precision`` is the share of the points that meet the rule which lie in the set. ``recall`` is
    the share of the set that meets the rule.
    """

    conditions: list[Condition]
    precision: float
    recall: float

    @property
    def f1(self) -> float:
        return 2 * self.precision * self.recall / (self.precision + self.recall or 1)

    def describe(self, coding: Coding) -> str:
        """Put the rule in words."""
        # The conditions on one column stand together, in the order of the first of them.
        columns = [condition.column for condition in self.conditions]
        ordered = sorted(self.conditions, key=lambda c: (columns.index(c.column), c.number))
        return " and ".join(coding.columns[column].describe(number) for column, number in ordered)


@dataclass(frozen=True, eq=False)
class RuleFinder:
    """A sample of (n, columns) ``codes`` and (n,) ``weights``, on which rules are found."""

    coding: Coding
    codes: np.ndarray
    weights: np.ndarray

    def judged(self, conditions: list[Condition], is_member: np.ndarray) -> Rule:
        """Make a rule of some conditions, and measure it against the sample's members of a set."""
        meets = self._meeting(conditions)
        both = self.weights[meets & is_member].sum()
        totals = (self.weights[meets].sum(), self.weights[is_member].sum())
        return Rule(conditions, *(both / total if total else np.nan for total in totals))

    def find(self, is_member: np.ndarray) -> Rule:
        """Find a short rule for the sample points that ``is_member`` marks, by greedy search.

        Each round adds the condition that most raises the F1 score, and then chooses every
        condition again in the presence of the others.
        """
        if not self.coding.is_wide:
            return self._search(is_member)
        # Among thousands of columns, some would fit the sample by chance.
        contrasts = np.abs(self._contrasts(is_member))
        strongest = np.argsort(-contrasts, kind="stable")[:_MAX_CANDIDATE_COLUMNS]
        columns = np.unique(self.coding.coordinate_owners[strongest]).tolist()
        finder = RuleFinder(self.coding.subset(columns), self.codes[:, columns], self.weights)
        rule = finder._search(is_member)
        conditions = [Condition(columns[i], number) for i, number in rule.conditions]
        return rule._replace(conditions=conditions)

    def markers(self, is_member: np.ndarray) -> list[str]:
        """Name the columns that set some sample points apart most, such as "high CD34"."""
        contrasts = self._contrasts(is_member)
        strengths = np.abs(contrasts)
        strongest = np.argsort(-strengths, kind="stable")[:_MAX_MARKERS]
        strongest = strongest[strengths[strongest] > _MIN_MARKER_SHARE * strengths.max()]
        return [self.coding.describe_excess(i, contrasts[i] > 0) for i in strongest]

    def telling_columns(self, is_member: np.ndarray) -> list[int]:
        """Order the columns by how far they set some sample points apart, the furthest first."""
        order = np.argsort(-np.abs(self._contrasts(is_member)), kind="stable")
        return list(dict.fromkeys(self.coding.coordinate_owners[order].tolist()))

    def _contrasts(self, is_member: np.ndarray) -> np.ndarray:
        """Compute each coordinate's mean among some sample points, less that among the others."""
        bounds = self.coding.code_bounds
        ends = np.array([0, is_member.sum()])
        [inside] = code_sums(self.codes[is_member], bounds, self.weights[is_member], ends)
        weight = self.weights[is_member].sum()
        rest = self.weights[~is_member].sum()
        if not weight or not rest:
            return np.zeros(len(self.coding.coordinate_owners))
        return self.coding.mean_coordinates(inside / weight - (self._masses - inside) / rest)

    @cached_property
    def _masses(self) -> np.ndarray:
        """The sample's weight on each code of each column."""
        ends = np.array([0, len(self.codes)])
        return code_sums(self.codes, self.coding.code_bounds, self.weights, ends)[0]

    def _search(self, is_member: np.ndarray) -> Rule:
        """Do the search of ``find``, among all the columns."""
        best = self.judged([self._best_addition([], is_member)], is_member)
        conditions = best.conditions
        while len(conditions) < _MAX_CONDITIONS:
            conditions = [*conditions, self._best_addition(conditions, is_member)]
            for _ in range(_SWEEPS * len(conditions)):
                conditions = [*conditions[1:], self._best_addition(conditions[1:], is_member)]
            rule = self.judged(list(dict.fromkeys(conditions)), is_member)
            if rule.f1 < best.f1 + _MIN_GAIN:
                break
            best = rule
        return best

    def _meeting(self, conditions: list[Condition]) -> np.ndarray:
        meets = np.ones(len(self.codes), bool)
        for condition in conditions:
            meets &= condition.holds(self.coding, self.codes)
        return meets

    def _best_addition(self, conditions: list[Condition], is_member: np.ndarray) -> Condition:
        """Find the condition that gives the highest F1 score together with ``conditions``."""
        meets = self._meeting(conditions)
        members = np.flatnonzero(meets & is_member)
        rows = np.r_[members, np.flatnonzero(meets & ~is_member)]
        bounds = self.coding.code_bounds
        offsets = np.array([0, len(members), len(rows)])
        masses = code_sums(self.codes[rows], bounds, self.weights[rows], offsets)
        total = self.weights[is_member].sum()
        candidates = []
        for i, column in enumerate(self.coding.columns):
            by_code = masses[:, bounds[i] : bounds[i + 1]]
            hits, strays = by_code @ column.conditions.T
            scores = hits / (total + hits + strays)
            # Of several cuts in a gap between clusters, the middle one is the safest.
            ties = np.flatnonzero(scores >= scores.max() - 1e-12)
            # A table's rows are better told by its name than by their gaps in others' columns.
            score = scores.max() + 1e-9 * (column.name == TABLE)
            candidates.append((score, -i, Condition(i, int(ties[(len(ties) - 1) // 2]))))
        return max(candidates)[2]


@dataclass(frozen=True, eq=False)
class Atlas:
    """Regions, which are numbered from 1. A point belongs to the first that holds it, or to 0."""

    coding: Coding
    microclusters: Microclusters
    regions: list[Region]

    def assign_codes(self, codes: np.ndarray) -> np.ndarray:
        """Give the number of the region of each point, from the (n, columns) codes."""
        numbers = np.zeros(len(codes), np.int8)
        members = None
        for number, region in reversed(list(enumerate(self.regions, 1))):
            if isinstance(region, Condition):
                numbers[region.holds(self.coding, codes)] = number
                continue
            if members is None:
                members = self.microclusters.assign(self.coding.coordinates(codes))
            numbers[region[members].any(axis=1)] = number
        return numbers

    @property
    def identity(self) -> str:
        """A fingerprint of the regions, for checkpoints."""
        return fingerprint(self.coding.identity, self.microclusters.identity, self.regions)

    def rules(self, sample: RuleFinder) -> list[Rule]:
        """Find a rule for each region, on a sample of points."""
        numbers = self.assign_codes(sample.codes)
        rules = []
        for number, region in enumerate(self.regions, 1):
            if not isinstance(region, Condition):
                rules.append(sample.find(numbers == number))
                continue
            # Such a region is its own rule, less what earlier regions took. If the sample holds
            # none of it, the precision is NaN.
            precision = sample.judged([region], numbers == number).precision
            rules.append(Rule([region], np.nan_to_num(precision, nan=1.0), 1.0))
        return rules

    def markers(self, sample: RuleFinder) -> list[list[str]]:
        """Name each region's markers, on a sample of points."""
        numbers = self.assign_codes(sample.codes)
        return [sample.markers(numbers == number) for number in range(1, len(self.regions) + 1)]

    def sums(self, block: Block) -> np.ndarray:
        """Sum each bag's weight in each region within a block, giving (bags, regions)."""
        bounds = np.array([0, len(self.regions) + 1])
        sums = np.zeros((block.n_bags, bounds[1]))
        for bags, strip in self.coding.strips(block):
            numbers = self.assign_codes(self.coding.codes(strip.points))
            sums[bags] += code_sums(numbers[:, None], bounds, strip.weights, strip.offsets)
        return sums[:, 1:]

    def assign_rows(self, block: Block) -> np.ndarray:
        """Give the region of each row of a block. Covariances are dropped, to leave the means."""
        points = Block(block.points, block.weights, block.offsets, words=block.words)
        strips = self.coding.strips(points)
        return np.concatenate(
            [self.assign_codes(self.coding.codes(strip.points)) for _, strip in strips]
        )

    def assign_points(self, bags: Distributions) -> np.ndarray:
        """Give the region of each of the bags' points. A Gaussian has that of its mean."""
        ordered, restore = bags.in_source_order()
        graph, pieces = ordered.cut()
        name = unique_name("regions")
        shared = add_value(graph, unique_name("atlas"), self)
        keys = [
            add_task(graph, (name, i), _regions_in_piece, shared, chunk, piece=piece)
            for i, (piece, chunk) in enumerate(pieces)
        ]
        numbers = np.concatenate(run_graph(graph, keys, Stage("Assigning", is_long=True)))
        if restore is None:
            return numbers
        return numbers[rows_of(ordered.offsets[restore], bags.sizes)]


def _regions_in_piece(atlas: Atlas, chunk: Chunk, piece: Piece) -> np.ndarray:
    return atlas.assign_rows(piece.block(chunk))


def side_shares(cohort: Cohort, shares: np.ndarray) -> dict[str, np.ndarray]:
    """Make the columns ``share_<side>``, ``ci_low_<side>`` and ``ci_high_<side>`` of the regions.

    ``shares`` is (bags, regions). A side's share is the mean over its groups, and is not adjusted
    for covariates. Bags with no rows have no shares.
    """
    columns = {}
    for side, name in enumerate(cohort.side_names):
        is_own = (cohort.sides == side) & (cohort.sizes > 0)
        by_group = pd.DataFrame(shares[is_own]).groupby(cohort.groups[is_own]).mean().to_numpy()
        if not len(by_group):
            by_group = np.full((1, shares.shape[1]), np.nan)
        low, high = _intervals(by_group, cohort.sizes[is_own].sum(), cohort.is_batched)
        columns[f"share_{name}"] = by_group.mean(axis=0)
        columns[f"ci_low_{name}"] = low
        columns[f"ci_high_{name}"] = high
    return columns


def _intervals(shares: np.ndarray, n_points: int, is_table: bool) -> tuple[np.ndarray, np.ndarray]:
    """Compute Korn and Graubard's 95% interval for the mean of each column of (groups, k) shares.

    That is the Clopper–Pearson interval at an effective sample size: the number of independent
    points whose share would be as noisy as the groups' mean is, up to the real ``n_points``.
    """
    means = np.clip(shares.mean(axis=0), 0, 1)
    n_groups = len(shares)
    effective = np.full(len(means), float(n_points))
    if n_groups == 1 and not is_table:
        return np.zeros(len(means)), np.ones(len(means))
    if n_groups > 1:
        widening = (stats.t.ppf(0.975, n_groups - 1) / stats.norm.ppf(0.975)) ** 2
        variances = widening * shares.var(axis=0, ddof=1) / n_groups
        is_noisier = variances * n_points > means * (1 - means) + 1e-12
        np.divide(means * (1 - means), variances, out=effective, where=is_noisier)
    inside = means * effective
    outside = effective - inside
    low = np.where(inside > 0, stats.beta.ppf(0.025, inside.clip(1e-9), outside + 1), 0)
    high = np.where(outside > 0, stats.beta.ppf(0.975, inside + 1, outside.clip(1e-9)), 1)
    return low, high
