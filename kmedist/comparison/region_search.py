"""Choosing a few regions among the many overlapping candidates that are significant.

The strongest candidate is a region's *core*, and gives it its p-value. The core takes in the
neighbouring cells that changed alike. Further cores must lie outside the regions so far, and must
still differ once those are set aside: a population that grows makes all the others' shares shrink.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kmedist.comparison.claims import Claims
from kmedist.comparison.column_tests import LEVEL, ColumnTests, NumberTests, stabilised
from kmedist.comparison.design import Design
from kmedist.comparison.permutations import Test, evidence_of
from kmedist.comparison.regions import Region
from kmedist.comparison.rules import Condition, RuleFinder
from kmedist.comparison.tallies import Tallies, Tally

MOST_REGIONS = 8
# One cut takes only the edge of a population, so it has to be clearly stronger than cells.
_CUT_PREFERENCE = 0.5
# A cell joins a core if it has this deviance, and this much of the core's log ratio of shares.
_JOINING_DEVIANCE = 4.0
_JOINING_RATIO = 0.5
# After the first few regions, those that no rule describes this well are passed over.
_ALWAYS_SHOWN = 3
_DESCRIBABLE = 0.6


class Finding(NamedTuple):
    """A region, and the log ratio of its share on its contrast's side to that on the rest."""

    region: Region
    contrast: int
    log_ratio: float
    pvalue: float


class _Core(NamedTuple):
    region: Region
    test: Test
    feature: int
    pvalue: float
    strength: float
    is_cut: bool = False


@dataclass(eq=False)
class RegionTests:
    """Tests of each branch of cells that holds up to half the points, and of all cells together."""

    tally: Tally
    tallies: Tallies
    weights: dict[str, float]

    def __post_init__(self) -> None:
        shares = self.tallies.cells
        branches = self.tally.cells.branches
        is_cell = np.arange(len(branches)) < shares.shape[1]
        self._branches = branches[is_cell | (branches @ shares.mean(axis=0) <= 0.5)]
        features = stabilised(shares @ self._branches.T, shares @ ~self._branches.T)
        self._each = Test(features, self.weights["regions"])
        together = Test(features[:, : shares.shape[1]], self.weights["all regions"], is_sum=True)
        self.tests = [self._each, together]

    def findings(self, columns: ColumnTests, design: Design, finder: RuleFinder) -> list[Finding]:
        """The significant regions, the strongest first, once the tests have been run."""
        cores = [*self._cores_of_cells(), *self._cores_of_conditions(columns)]
        if not cores:
            return []
        claims = Claims(self.tally.cells, finder, len(design))
        findings: list[Finding] = []
        for core in sorted(cores, key=lambda core: (core.pvalue, -core.strength)):
            region = core.region
            if not claims.leave_room_for(region):
                continue
            if findings and not self._differs_beside(claims, core, design):
                continue
            if not isinstance(region, Condition):
                region = self._grown(region, core, claims, design)
            elif core.is_cut:
                region = self._widened(region, core, claims, design)
            shares = self._shares(region)
            contrast = core.test.evidence.contrasts[core.feature]
            [log_ratio] = _log_ratios(shares[:, None], contrast, design)
            finding = Finding(region, contrast, log_ratio, core.pvalue)
            if not _joins_earlier(finding, findings, claims):
                if len(findings) >= _ALWAYS_SHOWN and claims.rule_f1(region) < _DESCRIBABLE:
                    claims.pass_over(region)
                    continue
                findings.append(finding)
            if len(findings) == MOST_REGIONS:
                break
            claims.add(region, shares)
        return findings

    def _shares(self, region: Region) -> np.ndarray:
        """Each unit's share in a region."""
        if isinstance(region, Condition):
            mask = self.tally.coding.columns[region.column].conditions[region.number]
            return self.tallies.shares[region.column] @ mask
        return self.tallies.cells @ region

    def _cores_of_cells(self) -> Iterator[_Core]:
        for feature, pvalue, strength in _significant(self._each):
            yield _Core(self._branches[feature], self._each, feature, pvalue, strength)

    def _cores_of_conditions(self, columns: ColumnTests) -> Iterator[_Core]:
        """The significant cuts, categories and gaps. Each is taken on its smaller side."""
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

    def _differs_beside(self, claims: Claims, core: _Core, design: Design) -> bool:
        """Whether a core is significant as a share of what the earlier regions leave."""
        if core.is_cut and self._echoes(claims, core, design):
            return False
        inside = np.maximum(self._shares(core.region) - claims.taken_of(core.region), 0)
        outside = claims.rest
        # Units that lie wholly in those regions, as single rows do, tell nothing.
        is_left = outside > 1e-9
        if not is_left.any():
            return False
        features = stabilised(inside, np.maximum(outside - inside, 0))
        features[~is_left] = features[is_left].mean()
        deviances = evidence_of(design, features[:, None]).deviances
        return bool(core.test.pvalues(deviances)[0] <= LEVEL)

    def _widened(self, cut: Condition, core: _Core, claims: Claims, design: Design) -> Condition:
        """A cut moved out over the bins that changed as its core did."""
        masks = self.tally.coding.columns[cut.column].conditions
        is_wider = (masks | ~masks[cut.number]).all(axis=1) & ~masks[:, 0]
        numbers = np.flatnonzero(is_wider)
        numbers = numbers[np.argsort(masks[numbers].sum(axis=1))]
        shares = self.tallies.shares[cut.column] @ masks[numbers].T
        contrast = core.test.evidence.contrasts[core.feature]
        [log_ratio] = _log_ratios(shares[:, :1], contrast, design)
        side, rest = design.side_and_rest(shares, contrast)
        gains = np.sign(log_ratio) * (side - np.exp(_JOINING_RATIO * log_ratio) * rest)
        wider = Condition(cut.column, int(numbers[gains.argmax()]))
        return wider if claims.leave_room_for(wider) else cut

    def _echoes(self, claims: Claims, core: _Core, design: Design) -> bool:
        """Whether the earlier regions could account for half of a core's excess.

        A cut crosses the whole space, so it also catches the fringes of their populations.
        """
        contrast = core.test.evidence.contrasts[core.feature]
        side, rest = design.side_and_rest(np.c_[self._shares(core.region), claims.shares], contrast)
        own, *earlier = (side - rest) * np.sign(side[0] - rest[0])
        return bool(own < 2 * np.maximum(earlier, 0).sum())

    def _grown(self, cells: np.ndarray, core: _Core, claims: Claims, design: Design) -> np.ndarray:
        """A core with ring upon ring of the branches that changed alike, while a rule fits it.

        Cells that are too small to show a change may thus join as one branch.
        """
        contrast = core.test.evidence.contrasts[core.feature]
        ratios = _log_ratios(self.tallies.cells @ self._branches.T, contrast, design)
        ratios *= np.sign(ratios[core.feature])
        is_alike = ratios >= _JOINING_RATIO * ratios[core.feature]
        is_clear = self._each.evidence.deviances >= _JOINING_DEVIANCE
        # A branch must not bring in a cell that did not change alike.
        is_unlike_cell = ~is_alike[: len(cells)] | ~claims.is_free_cell
        joiners = self._branches[is_alike & is_clear & ~(self._branches @ is_unlike_cell)]
        while True:
            ring = joiners[joiners @ claims.around(cells)].any(axis=0) & ~cells
            if not ring.any() or not claims.fit_together(cells, ring):
                return cells
            cells = cells | ring


def _log_ratios(shares: np.ndarray, contrast: int, design: Design) -> np.ndarray:
    """For (units, k) shares, the log of the ratio of a contrast's side to the rest."""
    side, rest = np.maximum(design.side_and_rest(shares, contrast), 0)
    # This bounds the ratio of a population that one side lacks.
    floor = 0.05 * (side + rest) + 1e-12
    return np.log((side + floor) / (rest + floor))


def _joins_earlier(new: Finding, findings: list[Finding], claims: Claims) -> bool:
    """Join a region to the first that touches it and changed alike, if one rule fits them both."""
    for i, earlier in enumerate(findings):
        if isinstance(new.region, Condition) or isinstance(earlier.region, Condition):
            continue
        ratios = np.array([new.log_ratio, earlier.log_ratio])
        is_alike = ratios.prod() >= _JOINING_RATIO * np.square(ratios).max()
        if (
            is_alike
            and new.contrast == earlier.contrast
            and claims.fit_together(earlier.region, new.region)
        ):
            findings[i] = earlier._replace(region=earlier.region | new.region)
            return True
    return False


def _significant(test: Test) -> Iterator[tuple[int, float, float]]:
    """Each significant feature of a test, its p-value, and its ratio of signal to noise."""
    pvalues = test.pvalues(test.evidence.deviances)
    explained = np.minimum(test.evidence.correlations**2, 1 - 1e-9)
    for feature in np.flatnonzero(pvalues <= LEVEL).tolist():
        yield feature, pvalues[feature], explained[feature] / (1 - explained[feature])
