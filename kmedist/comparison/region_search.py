"""Choosing a few regions among the many overlapping candidates that are significant.

The strongest candidate is a region's *core*, and gives it its p-value. The core takes in the
neighbouring microclusters of its own population that changed alike. Further cores must lie outside
the regions so far, and must still differ once those are set aside: a population that grows makes
all the others' shares shrink. A *cut* is a condition that a number lies above or below a value.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kmedist.comparison.column_tests import ColumnTests, NumberTests
from kmedist.comparison.contrasts import Probe
from kmedist.comparison.design import PermutationDesign
from kmedist.comparison.microclusters import Microclusters
from kmedist.comparison.multiple_testing import ALPHA, FeatureTest, evidence_of
from kmedist.comparison.populations import Populations
from kmedist.comparison.regions import Condition, Region, RuleFinder
from kmedist.comparison.tallies import Tallies, TallyPlan

MAX_REGIONS = 8
# One cut takes only the edge of a population, so it must be clearly stronger than other cores.
_CUT_PREFERENCE = 0.5
# A branch joins a core if it has this deviance, and this much of the core's log ratio of shares.
_JOINING_DEVIANCE = 4.0
_JOINING_RATIO = 0.5
# After the first few regions, one whose best rule has a lower F1 score than this is passed over.
_ALWAYS_SHOWN = 3
_MIN_SHOWN_F1 = 0.6
# A core may have this much of its weight in earlier regions.
_MAX_OVERLAP = 0.15
# Joining stops before the region's rule falls below this F1 score.
_MIN_JOINED_F1 = 0.7
# A core is a mixture if over this share of it lies outside its main population.
_MIN_MIXED_SHARE = 0.15
# Events are not thinned, so a region with fewer would look empty on a side that has lost rows.
_MIN_EVENTS = 30


class Finding(NamedTuple):
    """A region, and the log ratio of its share on its contrast's side to that on the rest.

    The ``test`` is the one that found its core.
    """

    region: Region
    contrast: int
    log_ratio: float
    pvalue: float
    test: FeatureTest


class _Core(NamedTuple):
    """A significant candidate for a region, with the test and the feature that found it."""

    region: Region
    test: FeatureTest
    feature: int
    pvalue: float
    strength: float
    is_cut: bool = False


class _Coverage:
    """What the regions so far cover: of the microclusters, of the sample, and of each unit.

    ``is_free`` marks the microclusters that are still available, and ``shares`` has each unit's
    share in each region so far.
    """

    def __init__(self, microclusters: Microclusters, finder: RuleFinder, n_units: int) -> None:
        coordinates = finder.coding.coordinates(finder.codes)
        self._finder = finder
        self._sample_microclusters = microclusters.assign(coordinates)
        self.is_free = np.ones(len(microclusters), bool)
        # Each sample point's region, from 1, and each unit's share in each region.
        self._owners = np.zeros(len(coordinates), np.int64)
        self.shares = np.zeros((n_units, 0))

    def _members(self, region: Region) -> np.ndarray:
        """Mark the sample points that lie in a region."""
        if isinstance(region, Condition):
            return region.holds(self._finder.coding, self._finder.codes)
        return region[self._sample_microclusters].any(axis=1)

    def _by_owner(self, is_member: np.ndarray | slice) -> np.ndarray:
        """Sum the weights of some sample points: outside all the regions, and then in each."""
        weights = self._finder.weights[is_member]
        return np.bincount(self._owners[is_member], weights, self.shares.shape[1] + 1)

    def has_room_for(self, region: Region) -> bool:
        """Tell whether a candidate lies almost wholly outside the regions so far."""
        if not isinstance(region, Condition) and not self.is_free[region].all():
            return False
        weights = self._by_owner(self._members(region))
        return weights[1:].sum() <= _MAX_OVERLAP * weights.sum()

    def overlap_with(self, region: Region) -> np.ndarray:
        """Estimate how much of each unit's share in a region lies in the earlier regions."""
        totals = self._by_owner(slice(None))[1:]
        return self.shares @ (self._by_owner(self._members(region))[1:] / totals.clip(1e-300))

    @property
    def rest(self) -> np.ndarray:
        """Each unit's share outside the regions."""
        return np.maximum(1 - self.shares.sum(axis=1), 0)

    def rule_f1(self, region: Region) -> float:
        """Give the F1 score of the best rule for a region."""
        return 1.0 if isinstance(region, Condition) else self._finder.find(self._members(region)).f1

    def fit_together(self, region: np.ndarray, addition: np.ndarray) -> bool:
        """Tell whether one rule describes the union of two masks of microclusters.

        The rule must be good, or no worse than that of ``region`` alone.
        """
        f1 = self.rule_f1(region | addition)
        return f1 >= _MIN_JOINED_F1 or f1 >= self.rule_f1(region)

    def pass_over(self, region: Region) -> None:
        """Make a region's microclusters unavailable to later regions."""
        if not isinstance(region, Condition):
            self.is_free &= ~region

    def add(self, region: Region, shares: np.ndarray) -> None:
        """Record a chosen region, with each unit's share in it."""
        self.shares = np.c_[self.shares, shares]
        self._owners[self._members(region) & (self._owners == 0)] = self.shares.shape[1]
        self.pass_over(region)


@dataclass(eq=False)
class RegionTests:
    """The tests of regions: of each branch with up to half the points, and of all together.

    The distinct populations have a further test, in which they pay only for their small number.
    """

    plan: TallyPlan
    populations: Populations
    tallies: Tallies
    weights: dict[str, float]

    def __post_init__(self) -> None:
        shares = self.tallies.microclusters
        branches = self.plan.microclusters.branches
        is_single = np.arange(len(branches)) < shares.shape[1]
        self._branches = branches[is_single | (branches @ shares.mean(axis=0) <= 0.5)]
        features = self._features(self._branches)
        self._each = FeatureTest(features, self.weights["regions"])
        together = FeatureTest(
            features[:, : shares.shape[1]], self.weights["all regions"], is_sum=True
        )
        self._branches_by_test = {self._each: self._branches}
        distinct = self.populations.distinct
        distinct = distinct[distinct @ shares.mean(axis=0) <= 0.5]
        self._whole = FeatureTest(self._features(distinct), self.weights["populations"])
        if len(distinct):
            self._branches_by_test[self._whole] = distinct
        self.tests = [*self._branches_by_test, together]

    def _features(self, masks: np.ndarray) -> np.ndarray:
        """Give the features by which some (regions, k) masks of microclusters are tested."""
        shares = self.tallies.microclusters
        complements = self.plan.microclusters.complements(masks)
        features = self.tallies.share_features(shares @ masks.T, shares @ complements.T)
        if self.tallies.has_rows is not None:
            sizes = self.tallies.n_points[self.tallies.has_rows]
            n_effective = len(sizes) ** 2 / (1 / sizes).sum()
            features[:, features.mean(axis=0) * n_effective < _MIN_EVENTS] = 0
        return features

    def findings(
        self, columns: ColumnTests, design: PermutationDesign, finder: RuleFinder
    ) -> list[Finding]:
        """Choose the significant regions, the strongest first. The tests must have been run."""
        cores = [*self._cores_of_branches(), *self._cores_of_conditions(columns)]
        if not cores:
            return []
        coverage = _Coverage(self.plan.microclusters, finder, len(design))
        findings: list[Finding] = []
        waiting = deque(sorted(cores, key=lambda core: (core.pvalue, -core.strength)))
        # One region may seem to explain a population's change, until the next offsets that region.
        deferred: list[_Core] = []
        while waiting:
            core = waiting.popleft()
            region = core.region
            if not coverage.has_room_for(region):
                continue
            if findings and not self._differs_beside(coverage, core, design):
                if core.test is self._whole:
                    deferred.append(core)
                continue
            if not isinstance(region, Condition):
                region = self._grown(region, core, coverage, design)
            elif core.is_cut:
                region = self._widened(region, core, coverage, design)
            shares = self._shares(region)
            contrast = core.test.evidence.contrasts[core.feature]
            [log_ratio] = _log_ratios(shares[:, None], contrast, design)
            finding = Finding(region, contrast, log_ratio, core.pvalue, core.test)
            if not _joins_earlier(finding, findings, coverage, self.populations):
                if len(findings) >= _ALWAYS_SHOWN and coverage.rule_f1(region) < _MIN_SHOWN_F1:
                    coverage.pass_over(region)
                    continue
                findings.append(finding)
            if len(findings) == MAX_REGIONS:
                break
            coverage.add(region, shares)
            waiting.extendleft(reversed(deferred))
            deferred.clear()
        return sorted(findings, key=lambda finding: finding.pvalue)

    def probes(self, findings: list[Finding]) -> Iterator[Probe]:
        """Yield each region's share in the units. Its core alone may show only one of the pairs."""
        for number, finding in enumerate(findings, 1):
            shares = self._shares(finding.region)
            values = self.tallies.share_features(shares, (1 - shares).clip(0))
            yield Probe(f"region {number}", "share", finding.test, values)

    def _shares(self, region: Region) -> np.ndarray:
        """Give each unit's share in a region."""
        if isinstance(region, Condition):
            mask = self.plan.coding.columns[region.column].conditions[region.number]
            return self.tallies.shares[region.column] @ mask
        return self.tallies.microclusters @ region

    def _cores_of_branches(self) -> Iterator[_Core]:
        """Yield the significant branches, but no mixture of populations if a part will do."""
        cores = [
            (branches[feature], _Core(branches[feature], test, feature, pvalue, strength))
            for test, branches in self._branches_by_test.items()
            for feature, pvalue, strength in _significant(test)
        ]
        masks = np.array([mask for mask, _ in cores])
        sizes = self.tallies.microclusters.mean(axis=0)
        for mask, core in cores:
            least = _MIN_MIXED_SHARE * (mask @ sizes)
            if (mask & ~self.populations.main_of(mask)) @ sizes > least:
                parts = masks[~(masks @ ~mask) & (masks @ sizes > least)]
                if (parts != mask).any():
                    continue
            yield core

    def _cores_of_conditions(self, columns: ColumnTests) -> Iterator[_Core]:
        """Yield the significant cuts, categories and gaps. A cut is taken on its smaller side."""
        for i, own in enumerate(columns.by_column):
            n_opposites = len(own.column.conditions) // 2
            for test, numbers in own.simple_conditions:
                is_cut = isinstance(own, NumberTests) and test is own.edges
                for feature, pvalue, strength in _significant(test):
                    condition = Condition(i, int(numbers[feature]))
                    opposite = Condition(i, condition.number + n_opposites)
                    if is_cut and self._shares(opposite).sum() < self._shares(condition).sum():
                        condition = opposite
                    strength *= _CUT_PREFERENCE if is_cut else 1
                    yield _Core(condition, test, feature, pvalue, strength, is_cut)

    def _differs_beside(self, coverage: _Coverage, core: _Core, design: PermutationDesign) -> bool:
        """Tell whether a core is significant as a share of what the earlier regions leave."""
        if core.is_cut and self._echoes(coverage, core, design):
            return False
        inside = np.maximum(self._shares(core.region) - coverage.overlap_with(core.region), 0)
        outside = coverage.rest
        # Units that lie wholly in those regions, as single rows do, tell nothing.
        is_left = outside > 1e-9
        if not is_left.any():
            return False
        features = self.tallies.share_features(inside, np.maximum(outside - inside, 0))
        features[~is_left] = features[is_left].mean()
        deviances = evidence_of(design, features[:, None]).deviances
        if core.test in self._branches_by_test:
            # The core has passed the whole search already, so only those of its test compete.
            return bool(deviances[0] > core.test.own_threshold)
        return bool(core.test.pvalues(deviances)[0] <= ALPHA)

    def _widened(
        self, cut: Condition, core: _Core, coverage: _Coverage, design: PermutationDesign
    ) -> Condition:
        """Move a cut outwards, over the bins that changed as its core did."""
        masks = self.plan.coding.columns[cut.column].conditions
        is_wider = (masks | ~masks[cut.number]).all(axis=1) & ~masks[:, 0]
        numbers = np.flatnonzero(is_wider)
        numbers = numbers[np.argsort(masks[numbers].sum(axis=1))]
        shares = self.tallies.shares[cut.column] @ masks[numbers].T
        contrast = core.test.evidence.contrasts[core.feature]
        [log_ratio] = _log_ratios(shares[:, :1], contrast, design)
        side, rest = design.side_and_rest(shares, contrast)
        gains = np.sign(log_ratio) * (side - np.exp(_JOINING_RATIO * log_ratio) * rest)
        wider = Condition(cut.column, int(numbers[gains.argmax()]))
        return wider if coverage.has_room_for(wider) else cut

    def _echoes(self, coverage: _Coverage, core: _Core, design: PermutationDesign) -> bool:
        """Tell whether the earlier regions could account for half of a core's excess.

        A cut crosses the whole space, so it also catches the fringes of their populations.
        """
        contrast = core.test.evidence.contrasts[core.feature]
        side, rest = design.side_and_rest(
            np.c_[self._shares(core.region), coverage.shares], contrast
        )
        own, *earlier = (side - rest) * np.sign(side[0] - rest[0])
        return bool(own < 2 * np.maximum(earlier, 0).sum())

    def _grown(
        self, microclusters: np.ndarray, core: _Core, coverage: _Coverage, design: PermutationDesign
    ) -> np.ndarray:
        """Add rings of the branches that changed alike to a core, for as long as a rule fits.

        Microclusters that are too small to show a change may thus join as one branch.
        """
        contrast = core.test.evidence.contrasts[core.feature]
        ratios = _log_ratios(self.tallies.microclusters @ self._branches.T, contrast, design)
        [own] = _log_ratios(self._shares(microclusters)[:, None], contrast, design)
        is_alike = ratios * np.sign(own) >= _JOINING_RATIO * abs(own)
        is_clear = self._each.evidence.deviances >= _JOINING_DEVIANCE
        # A branch must not bring in a microcluster that changed otherwise, or another population.
        is_barred = ~is_alike[: len(microclusters)] | ~coverage.is_free
        is_barred |= ~self.populations.main_of(microclusters)
        joiners = self._branches[is_alike & is_clear & ~(self._branches @ is_barred)]
        while True:
            touch = joiners @ self.populations.around(microclusters)
            ring = joiners[touch].any(axis=0) & ~microclusters
            if not ring.any() or not coverage.fit_together(microclusters, ring):
                return microclusters
            microclusters = microclusters | ring


def _log_ratios(shares: np.ndarray, contrast: int, design: PermutationDesign) -> np.ndarray:
    """Compute, for (units, k) shares, the log ratio of a contrast's side to the rest."""
    side, rest = np.maximum(design.side_and_rest(shares, contrast), 0)
    # This bounds the ratio of a population that one side lacks.
    smoothing = 0.05 * (side + rest) + 1e-12
    return np.log((side + smoothing) / (rest + smoothing))


def _joins_earlier(
    new: Finding, findings: list[Finding], coverage: _Coverage, populations: Populations
) -> bool:
    """Join a region to the first that touches it and changed alike, if one rule fits them both."""
    for i, earlier in enumerate(findings):
        if isinstance(new.region, Condition) or isinstance(earlier.region, Condition):
            continue
        ratios = np.array([new.log_ratio, earlier.log_ratio])
        is_alike = ratios.prod() >= _JOINING_RATIO * np.square(ratios).max()
        if (
            is_alike
            and new.contrast == earlier.contrast
            and populations.adjoin(earlier.region, new.region)
            and coverage.fit_together(earlier.region, new.region)
        ):
            findings[i] = earlier._replace(region=earlier.region | new.region)
            return True
    return False


def _significant(test: FeatureTest) -> Iterator[tuple[int, float, float]]:
    """Yield each significant feature of a test, its p-value, and its ratio of signal to noise."""
    pvalues = test.pvalues(test.evidence.deviances)
    explained = np.minimum(test.evidence.correlations**2, 1 - 1e-9)
    for feature in np.flatnonzero(pvalues <= ALPHA).tolist():
        yield feature, pvalues[feature], explained[feature] / (1 - explained[feature])
