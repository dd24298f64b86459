"""The search behind ``compare``, from the bags to the tables of columns and regions.

It fits bins and microclusters to a sample, tallies each unit's points in one pass, permutes the
tallies' labels, and chooses regions. A second pass counts each bag's share in those. Tests within
categories take one more.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from kmedist.comparison.activity import activity_tests
from kmedist.comparison.categories import Categories
from kmedist.comparison.category_sums import sum_by_category
from kmedist.comparison.census import Census, take_census
from kmedist.comparison.coding import Coding
from kmedist.comparison.cohort import Cohort
from kmedist.comparison.column_tests import ColumnTests
from kmedist.comparison.contrasts import Probe, contrast_table
from kmedist.comparison.design import PermutationDesign
from kmedist.comparison.layout import Layout
from kmedist.comparison.microclusters import Microclusters, Partition
from kmedist.comparison.multiple_testing import FeatureTest, run_tests
from kmedist.comparison.populations import Populations
from kmedist.comparison.region_search import Finding, RegionTests
from kmedist.comparison.regions import Atlas, Rule, RuleFinder, side_shares
from kmedist.comparison.tallies import Tallies, TallyPlan
from kmedist.comparison.within import WithinTests, means_by_category, no_within_table
from kmedist.data import Distributions
from kmedist.data.sampling import sample_bags
from kmedist.errors import DataError
from kmedist.kernels.gaussians import POINTS_PER_GAUSSIAN, as_points

# Each kind of test's prior share of the level.
_WEIGHTS = {
    "columns": 0.5,
    "regions": 0.2,
    "populations": 0.1,
    "pairs": 0.1,
    "all columns": 0.1,
    "all regions": 0.05,
}
# For events, that of the numbers of rows and the pauses between them comes on top.
_ACTIVITY_WEIGHT = 0.5
# So does that of the tests within categories. Whoever asks for those wants them most.
_WITHIN_WEIGHT = 4.0
# Of their features, about so many help to show how the covariates act.
_ADJUSTING_FEATURES = 4096
_SAMPLE_POINTS = 2**15
_SAMPLE_VALUES = 2**22
_MIN_SAMPLE_POINTS = 1024
# The principal components of wide data need more points, which are drawn so many values at a time.
_PROJECTED_POINTS = 2**13
_VALUES_IN_A_DRAW = 2**24


class Findings(NamedTuple):
    """A search's overall p-value and its tables, which ``Differences`` describes."""

    pvalue: float
    columns: pd.DataFrame
    regions: pd.DataFrame
    composition: pd.DataFrame
    within: pd.DataFrame
    contrasts: pd.DataFrame


@dataclass(frozen=True, eq=False)
class SearchRecord:
    """All that a search found, from which its summary and its pictures are made.

    Attributes
    ----------
    atlas, rules
        The regions, and a rule for each.
    sample : RuleFinder
        The coded points to which the bins, microclusters and rules were fitted.
    shares : ndarray of shape (bags, regions)
        Each bag's share in each region, among all its points. It is NaN if it has none.
    is_thinned : bool
        Whether bags were thinned to match the sides' sizes.
    categories, untested_categories
        Those within which the columns were to be tested, and the names of those that are too rare.
    """

    cohort: Cohort
    design: PermutationDesign
    tallies: Tallies
    atlas: Atlas
    rules: list[Rule]
    sample: RuleFinder
    findings: Findings
    shares: np.ndarray
    is_thinned: bool
    categories: Categories | None
    untested_categories: list[str]


def search(cohort: Cohort, within: str | None, n_permutations: int, seed: int) -> SearchRecord:
    """Test every column, pair of columns and candidate region of a cohort together.

    With the name of a column of categories, also test every column ``within`` each of those.
    """
    sample, plan = _fit_plan(_with_rows(cohort), cohort.is_batched, seed)
    categories = None if within is None else Categories.from_name(cohort.parts, plan.coding, within)
    layout = Layout.from_cohort(cohort, plan.width, n_permutations, seed)
    if layout.thinned is not None:
        sample, plan = _fit_plan(layout.thinned, cohort.is_batched, seed)
    coding = plan.coding
    units = layout.units_of_rows
    sums = sum_by_category(cohort.parts, units, coding, categories) if categories else None
    tallies = plan.compute(layout.tested_parts, units, bool(cohort.events))
    layout = layout.without_empty_batches(tallies.n_points)

    column_tests = ColumnTests(plan, tallies, _WEIGHTS)
    populations = Populations.from_sample(plan.microclusters, sample)
    region_tests = RegionTests(plan, populations, tallies, _WEIGHTS)
    activity = []
    if cohort.events and "size" not in cohort.covariates:
        activity = activity_tests(cohort.events, layout.units, _ACTIVITY_WEIGHT)
    tests = [*column_tests.tests, *region_tests.tests, *(each.test for each in activity)]
    within_tests = None
    if categories and sums:
        means = means_by_category(sums, tallies.n_points, layout.units, coding)
        within_tests = WithinTests(coding, categories, means, layout.design, _WITHIN_WEIGHT)
        tests += within_tests.tests
    design = layout.design.adjusted_for(_adjusting_features(tests))
    pvalue = run_tests(tests, design, n_permutations, seed)

    names = cohort.side_names
    found = region_tests.findings(column_tests, design, sample)
    atlas = Atlas(coding, plan.microclusters, [finding.region for finding in found])
    census = take_census(atlas, cohort)
    rules = atlas.rules(sample)
    regions = _region_table(found, rules, coding, cohort, census, design)
    markers = zip(atlas.markers(sample), census.markers, strict=True)
    regions.insert(2, "markers", pd.array([", ".join(own + kept) for own, kept in markers], object))
    columns, column_probes = column_tests.findings(design, names, activity)
    within_probes: list[Probe] = []
    within_table = no_within_table()
    if within_tests:
        within_table, within_probes = within_tests.findings(design, names)
    probes = [*region_tests.probes(found), *within_probes, *column_probes]
    contrasts = contrast_table(probes, design, names)
    return SearchRecord(
        cohort=cohort,
        design=design,
        tallies=tallies,
        atlas=atlas,
        rules=rules,
        sample=sample,
        findings=Findings(pvalue, columns, regions, census.composition, within_table, contrasts),
        shares=census.shares,
        is_thinned=layout.thinned is not None,
        categories=categories,
        untested_categories=within_tests.untested if within_tests else [],
    )


def _adjusting_features(tests: Sequence[FeatureTest]) -> np.ndarray:
    """Join the tests' features. Of those within categories, which may be millions, take some."""
    weighted = [test.features for test in tests if test.precisions is not None]
    step = 1 + sum(features.shape[1] for features in weighted) // _ADJUSTING_FEATURES
    plain = [test.features for test in tests if test.precisions is None]
    return np.hstack([*plain, *(features[:, ::step] for features in weighted)])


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


def _region_table(
    findings: list[Finding],
    rules: list[Rule],
    coding: Coding,
    cohort: Cohort,
    census: Census,
    design: PermutationDesign,
) -> pd.DataFrame:
    """Make the table of regions, from their findings, rules and census."""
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
        **side_shares(cohort, census.shares),
        "rule_precision": np.array([rule.precision for rule in rules]),
        "rule_recall": np.array([rule.recall for rule in rules]),
        "pvalue": np.array([finding.pvalue for finding in findings]),
    }
    return pd.DataFrame(columns)
