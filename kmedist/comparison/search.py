"""The whole search: a sample, one pass, the permutations, and a pass for the regions' shares."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from kmedist.comparison.adjustment import Adjustment
from kmedist.comparison.coding import Coding
from kmedist.comparison.cohort import Cohort
from kmedist.comparison.column_tests import LEVEL, ColumnTests
from kmedist.comparison.design import Design
from kmedist.comparison.matching import with_matched_sizes
from kmedist.comparison.permutations import run_tests
from kmedist.comparison.region_search import Finding, RegionTests
from kmedist.comparison.regions import Atlas
from kmedist.comparison.rules import Condition, Rule, RuleFinder
from kmedist.comparison.shares import side_shares
from kmedist.comparison.tallies import Tallies, Tally
from kmedist.comparison.units import Units
from kmedist.data import Distributions
from kmedist.data.sampling import sample_bags
from kmedist.errors import warn
from kmedist.kernels.gaussians import POINTS_PER_GAUSSIAN, as_points

# Each kind of test's prior share of the level.
_WEIGHTS = {"columns": 0.5, "regions": 0.2, "pairs": 0.1, "all columns": 0.1, "all regions": 0.05}
_SAMPLE_POINTS = 2**15
_SAMPLE_VALUES = 2**22
_MOST_UNITS = 2048
_FEWEST_UNITS = 128
# The units' tallies are held in every task, and then on the client.
_MOST_TALLIED_VALUES = 2**22


@dataclass(frozen=True, eq=False)
class Search:
    """All that a search found. ``shares`` is (bags, regions), and ``sample`` holds coded points."""

    cohort: Cohort
    design: Design
    tallies: Tallies
    atlas: Atlas
    rules: list[Rule]
    sample: RuleFinder
    pvalue: float
    columns: pd.DataFrame
    regions: pd.DataFrame
    shares: np.ndarray
    n_tested_points: int
    is_thinned: bool


def search(cohort: Cohort, n_permutations: int, seed: int) -> Search:
    adjustment = Adjustment.of(cohort)
    sample, tally = _fit_tally(cohort.parts, cohort.is_dealt, seed)
    most_units = int(np.clip(_MOST_TALLIED_VALUES // tally.width, _FEWEST_UNITS, _MOST_UNITS))
    if cohort.is_dealt:
        units = Units.of_batches(cohort.sizes, most_units, seed)
    else:
        units = adjustment.units(cohort, most_units, seed)
    # A design that cannot work is refused before the pass.
    design = Design.of(units, adjustment, cohort.side_names)
    _warn_of_too_few(design, n_permutations)
    parts = cohort.parts
    if units.of_bags is not None:
        # Whole groups are matched first, and then each group's own visits.
        strata = [level.strata[level.rows] for level in reversed(design.levels)]
        units = units.with_matched_replicates(cohort, strata, seed)
        parts = with_matched_sizes(cohort, list(map(units.at_bags, strata)), seed) or parts
    if parts is not cohort.parts:
        sample, tally = _fit_tally(parts, cohort.is_dealt, seed)
    coding = tally.coding
    tallies = tally.over(parts, units)
    if not tallies.n_points.all():
        design = Design.of(
            units.without_empty_batches(tallies.n_points), adjustment, cohort.side_names
        )

    column_tests = ColumnTests(tally, tallies, _WEIGHTS)
    region_tests = RegionTests(tally, tallies, _WEIGHTS)
    tests = [*column_tests.tests, *region_tests.tests]
    design = design.adjusted_for(np.hstack([test.features for test in tests]))
    pvalue = run_tests(tests, design, n_permutations, seed)
    findings = region_tests.findings(column_tests, design, sample)
    atlas = Atlas(coding, tally.cells, [finding.region for finding in findings])
    shares = np.vstack([atlas.shares(part) for part in cohort.parts])
    rules = _rules(atlas, sample)
    return Search(
        cohort=cohort,
        design=design,
        tallies=tallies,
        atlas=atlas,
        rules=rules,
        sample=sample,
        pvalue=pvalue,
        columns=column_tests.table(design, cohort.side_names),
        regions=_region_table(findings, rules, coding, cohort, shares, design),
        shares=shares,
        n_tested_points=int(tallies.n_points.sum()),
        is_thinned=parts is not cohort.parts,
    )


def _fit_tally(
    parts: Sequence[Distributions], is_dealt: bool, seed: int
) -> tuple[RuleFinder, Tally]:
    """Fit the bins and the cells to a sample, and give that sample too, coded."""
    points, weights = _sample(parts, is_dealt, seed)
    coding = Coding.fit(parts[0], points, weights)
    sample = RuleFinder(coding, coding.codes(points), weights)
    return sample, Tally.fit(coding, coding.coordinates(sample.codes), weights, seed)


def _sample(
    parts: Sequence[Distributions], is_dealt: bool, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Weighted points from all the parts, in proportion to their bags or rows.

    Cells that were fitted more closely to one side would make that side look different.
    """
    n_points = min(_SAMPLE_POINTS, max(1024, _SAMPLE_VALUES // parts[0].n_columns))
    counts = np.array([part.sizes.sum() if is_dealt else len(part) for part in parts])
    points = []
    weights = []
    for i, (part, share) in enumerate(zip(parts, counts / counts.sum(), strict=True)):
        n_rows = n_points * share / (POINTS_PER_GAUSSIAN if part.points.has("covariances") else 1)
        n_rows = max(1, round(n_rows))
        block, _ = sample_bags(part, n_rows, n_rows, np.random.default_rng([seed, 33, i]))
        block = as_points(block)
        points.append(block.points)
        weights.append(block.weights * share / block.n_bags)
    return np.concatenate(points), np.concatenate(weights)


def _warn_of_too_few(design: Design, n_permutations: int) -> None:
    if design.least_pvalue > LEVEL:
        warn(
            "too-few",
            f"There are too few bags or groups for any p-value to be small: with these "
            f"{len(design)}, none can be below {design.least_pvalue:.2g}, however large the "
            "difference. Four on each side, or six pairs, can reach 0.05.",
        )
    elif 1 / (n_permutations + 1) > LEVEL:
        warn(
            "too-few",
            f"With {n_permutations} permutations no p-value can be below "
            f"{1 / (n_permutations + 1):.2g}. Use more, such as 999.",
        )


def _rules(atlas: Atlas, sample: RuleFinder) -> list[Rule]:
    numbers = atlas.of_codes(sample.codes)
    rules = []
    for number, region in enumerate(atlas.regions, 1):
        if not isinstance(region, Condition):
            rules.append(sample.find(numbers == number))
            continue
        rule = sample.judged([region], numbers == number)
        # The region is its rule, but for what earlier regions took. The sample may hold none of it.
        rules.append(Rule([region], np.nan_to_num(rule.precision, nan=1.0), 1.0))
    return rules


def _region_table(
    findings: list[Finding],
    rules: list[Rule],
    coding: Coding,
    cohort: Cohort,
    shares: np.ndarray,
    design: Design,
) -> pd.DataFrame:
    names = cohort.side_names
    sides = np.array([design.contrasted[finding.contrast] for finding in findings], np.int64)
    has_more = np.array([finding.log_ratio > 0 for finding in findings], bool)
    if len(names) == 2:
        # Of two sides, the one that has more is named.
        sides = np.where(has_more, sides, 1 - sides)
        has_more[:] = True
    columns = {
        "region": np.arange(1, len(findings) + 1),
        "rule": pd.array([rule.describe(coding) for rule in rules], object),
        "side": np.array(names, object)[sides],
        "direction": np.where(has_more, "more", "less"),
        **side_shares(cohort, shares),
        "rule_precision": np.array([rule.precision for rule in rules]),
        "rule_recall": np.array([rule.recall for rule in rules]),
        "pvalue": np.array([finding.pvalue for finding in findings]),
    }
    return pd.DataFrame(columns)
