"""The search behind ``compare``, from the bags to the tables of columns and regions.

It fits bins and microclusters to a sample, tallies each unit's points in one pass, permutes the
tallies' labels, and chooses regions. A second pass counts each bag's share in those.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from kmedist.comparison.activity import activity_tests
from kmedist.comparison.coding import Coding
from kmedist.comparison.cohort import Cohort
from kmedist.comparison.column_tests import ColumnTests
from kmedist.comparison.design import Adjustment, PermutationDesign
from kmedist.comparison.microclusters import Microclusters, Partition
from kmedist.comparison.multiple_testing import ALPHA, run_tests
from kmedist.comparison.region_search import Finding, RegionTests
from kmedist.comparison.regions import Atlas, Rule, RuleFinder, side_shares
from kmedist.comparison.size_matching import with_matched_sizes
from kmedist.comparison.tallies import Tallies, TallyPlan
from kmedist.comparison.units import MAX_UNITS
from kmedist.data import Distributions
from kmedist.data.sampling import sample_bags
from kmedist.errors import DataError, warn
from kmedist.kernels.gaussians import POINTS_PER_GAUSSIAN, as_points

# Each kind of test's prior share of the level.
_WEIGHTS = {"columns": 0.5, "regions": 0.2, "pairs": 0.1, "all columns": 0.1, "all regions": 0.05}
# For events, that of the numbers of rows and the pauses between them comes on top.
_ACTIVITY_WEIGHT = 0.5
_SAMPLE_POINTS = 2**15
_SAMPLE_VALUES = 2**22
_MIN_SAMPLE_POINTS = 1024
# The principal components of wide data need more points, which are drawn so many values at a time.
_PROJECTED_POINTS = 2**13
_VALUES_IN_A_DRAW = 2**24
_MIN_UNITS = 128
# The units' tallies are held in every task, and then on the client.
_MAX_TALLIED_VALUES = 2**22


@dataclass(frozen=True, eq=False)
class SearchRecord:
    """All that a search found, from which its summary and its pictures are made.

    Attributes
    ----------
    atlas, rules
        The regions, and a rule for each.
    sample : RuleFinder
        The coded points to which the bins, microclusters and rules were fitted.
    pvalue, columns, regions
        As in ``Differences``.
    shares : ndarray of shape (bags, regions)
        Each bag's share in each region, among all its points. It is NaN if it has none.
    n_tested_points, is_thinned
        How many points the tests saw, and whether bags were thinned to match the sides' sizes.
    """

    cohort: Cohort
    design: PermutationDesign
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


def search(cohort: Cohort, n_permutations: int, seed: int) -> SearchRecord:
    """Test every column, pair of columns and candidate region of a cohort together."""
    adjustment = Adjustment.from_cohort(cohort)
    sample, plan = _fit_plan(_with_rows(cohort), cohort.is_batched, seed)
    max_units = int(np.clip(_MAX_TALLIED_VALUES // plan.width, _MIN_UNITS, MAX_UNITS))
    units = adjustment.units(cohort, max_units, seed)
    # A design that cannot work is refused before the pass.
    design = PermutationDesign.from_units(units, adjustment, cohort.side_names)
    _warn_of_too_few(design, n_permutations)

    thinned = None
    if not cohort.is_batched:
        # Whole groups are matched first, and then each group's own visits.
        units = units.with_matched_replicates(design.strata, seed)
        thinned = with_matched_sizes(cohort, list(map(units.at_bags, design.strata)), seed)
    if thinned is not None:
        sample, plan = _fit_plan(thinned, cohort.is_batched, seed)
    tallies = plan.compute(thinned or cohort.parts, units, cohort.sizes if cohort.events else None)
    if cohort.is_batched and not tallies.n_points.all():
        units = units.without_empty_batches(tallies.n_points)
        design = PermutationDesign.from_units(units, adjustment, cohort.side_names)

    column_tests = ColumnTests(plan, tallies, _WEIGHTS)
    region_tests = RegionTests(plan, tallies, _WEIGHTS)
    activity = []
    if cohort.events and "size" not in cohort.covariates:
        activity = activity_tests(cohort.events, units, _ACTIVITY_WEIGHT)
    tests = [*column_tests.tests, *region_tests.tests, *(each.test for each in activity)]
    design = design.adjusted_for(np.hstack([test.features for test in tests]))
    pvalue = run_tests(tests, design, n_permutations, seed)

    findings = region_tests.findings(column_tests, design, sample)
    atlas = Atlas(plan.coding, plan.microclusters, [finding.region for finding in findings])
    shares = np.vstack([atlas.shares(part) for part in cohort.parts])
    shares[cohort.sizes == 0] = np.nan
    rules = atlas.rules(sample)
    regions = _region_table(findings, rules, plan.coding, cohort, shares, design)
    if plan.coding.is_wide:
        regions.insert(2, "markers", pd.array(atlas.markers(sample), object))
    return SearchRecord(
        cohort=cohort,
        design=design,
        tallies=tallies,
        atlas=atlas,
        rules=rules,
        sample=sample,
        pvalue=pvalue,
        columns=column_tests.table(design, cohort.side_names, activity),
        regions=regions,
        shares=shares,
        n_tested_points=int(tallies.n_points.sum()),
        is_thinned=thinned is not None,
    )


def _with_rows(cohort: Cohort) -> Sequence[Distributions]:
    """Give the parts without any bags of events that are empty."""
    if not cohort.sizes.any():
        raise DataError("No bag has any rows to compare. Check the cutoff and the lookback.")
    parts = [part for part in cohort.events if part.counts.any()]
    parts = [
        part if part.counts.all() else part.take(np.flatnonzero(part.counts)) for part in parts
    ]
    return parts or cohort.parts


def _fit_plan(
    parts: Sequence[Distributions], is_batched: bool, seed: int
) -> tuple[RuleFinder, TallyPlan]:
    """Fit the bins and the microclusters to a sample. Return the coded sample, and the plan."""
    n_points = min(_SAMPLE_POINTS, max(_MIN_SAMPLE_POINTS, _SAMPLE_VALUES // parts[0].n_columns))
    points, weights = _sample(parts, is_batched, n_points, [seed, 33])
    coding = Coding.fit(parts[0], points, weights)
    sample = RuleFinder(coding, coding.codes(points), weights)
    coordinates = coding.coordinates(sample.codes)
    partitions = [Partition.fit(coordinates, weights, seed)]
    if coding.is_wide:
        draws = list(_larger_sample(parts, is_batched, coding, seed))
        # A rare population has enough points for a rule only in a larger sample.
        sample = max(sample, draws[0], key=lambda finder: len(finder.codes))
        codes = np.concatenate([draw.codes for draw in draws])
        weights = np.concatenate([draw.weights for draw in draws])
        projected = Partition.fit_projected(coding, codes, weights, coordinates, seed)
        if projected is not None:
            partitions.append(projected)
    return sample, TallyPlan.fit(coding, Microclusters(partitions), coordinates)


def _larger_sample(
    parts: Sequence[Distributions], is_batched: bool, coding: Coding, seed: int
) -> Iterator[RuleFinder]:
    """Draw the points for the principal components, in draws that are coded one by one."""
    affordable = _VALUES_IN_A_DRAW // parts[0].n_columns
    n_points = int(np.clip(affordable, _MIN_SAMPLE_POINTS, _PROJECTED_POINTS))
    wanted = min(_PROJECTED_POINTS, sum(part.sizes.sum() for part in parts))
    for draw in range(math.ceil(wanted / n_points)):
        points, weights = _sample(parts, is_batched, n_points, [seed, 34, draw])
        yield RuleFinder(coding, coding.codes(points), weights)


def _sample(
    parts: Sequence[Distributions], is_batched: bool, n_points: int, seeds: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Draw weighted points from all the parts, in proportion to their bags or rows.

    Microclusters that were fitted more closely to one side would make that side look different.
    """
    counts = np.array([part.sizes.sum() if is_batched else len(part) for part in parts])
    points = []
    weights = []
    for i, (part, share) in enumerate(zip(parts, counts / counts.sum(), strict=True)):
        n_rows = n_points * share / (POINTS_PER_GAUSSIAN if part.points.has("covariances") else 1)
        n_rows = max(1, round(n_rows))
        block, _ = sample_bags(part, n_rows, n_rows, np.random.default_rng([*seeds, i]))
        block = as_points(block)
        points.append(block.points)
        weights.append(block.weights * share / block.n_bags)
    return np.concatenate(points), np.concatenate(weights)


def _warn_of_too_few(design: PermutationDesign, n_permutations: int) -> None:
    """Warn if there are too few units or permutations for any finding to be significant."""
    if design.least_pvalue > ALPHA:
        warn(
            "too-few",
            f"There are too few bags or groups for any p-value to be small: with these "
            f"{len(design)}, none can be below {design.least_pvalue:.2g}, however large the "
            "difference. Four on each side, or six pairs, can reach 0.05.",
        )
    elif 1 / (n_permutations + 1) > ALPHA:
        warn(
            "too-few",
            f"With {n_permutations} permutations no p-value can be below "
            f"{1 / (n_permutations + 1):.2g}. Use more, such as 999.",
        )


def _region_table(
    findings: list[Finding],
    rules: list[Rule],
    coding: Coding,
    cohort: Cohort,
    shares: np.ndarray,
    design: PermutationDesign,
) -> pd.DataFrame:
    """Make the table of regions, from their findings, rules and (bags, regions) shares."""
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
