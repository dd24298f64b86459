"""Testing a comparison's findings, unchanged, on a second cohort.

Nothing is searched for, so each finding is tested only in the direction in which it was found, and
the p-values are adjusted only for the findings' number.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from kmedist.comparison.categories import Categories
from kmedist.comparison.category_sums import sum_by_category
from kmedist.comparison.census import take_census
from kmedist.comparison.coding import Coding
from kmedist.comparison.cohort import Cohort
from kmedist.comparison.design import PermutationDesign
from kmedist.comparison.labelling import positions_among
from kmedist.comparison.layout import Layout
from kmedist.comparison.multiple_testing import ALPHA, FeatureTest, run_tests
from kmedist.comparison.regions import Atlas, side_shares
from kmedist.comparison.study import Study
from kmedist.comparison.tallies import filled_from_groups, share_features
from kmedist.comparison.within import CategoryMeans, Measures, means_by_category
from kmedist.comparison.wording import summarize_confirmation
from kmedist.compute.progress import Stage
from kmedist.errors import DataError, listing
from kmedist.summary import Summary
from kmedist.typing import PathLike

_STAGE = Stage("Confirming", is_long=True)


@dataclass(eq=False, repr=False)
class Confirmation:
    """What ``Differences.confirm`` found. The p-values are one-sided, and adjusted together.

    Attributes
    ----------
    regions : DataFrame
        The comparison's ``region``, ``rule``, ``markers``, ``side`` and ``direction``; the new
        cohort's shares with their intervals; its ``pvalue``; and whether that is ``confirmed``.
    composition : DataFrame
        What the regions are made of in the new cohort, as in ``Differences``.
    within : DataFrame
        The same for each significant row of the comparison's ``within``, with the new ``value``,
        ``rest`` and ``effect``. These and the p-value are NaN where the new cohort cannot tell.
    n_permutations : int
    """

    regions: pd.DataFrame
    composition: pd.DataFrame
    within: pd.DataFrame
    n_permutations: int
    # The rest is for the package's own summaries and plots. ``shares`` is (bags, regions).
    study: Study
    cohort: Cohort
    shares: np.ndarray

    def summarize(self) -> Summary:
        """Put the result into words."""
        return summarize_confirmation(self)

    def save_report(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write one self-contained HTML page, with the findings, their shares and the methods."""
        # Imported here because report/ is a higher layer, and matplotlib is slow to import.
        from kmedist.report import save_comparison_report

        save_comparison_report(self, path, overwrite)

    def __repr__(self) -> str:
        return self.summarize().as_text()


class Retest(NamedTuple):
    """The tables and shares of a ``Confirmation``, and the design and points that gave them."""

    regions: pd.DataFrame
    composition: pd.DataFrame
    within: pd.DataFrame
    shares: np.ndarray
    design: PermutationDesign
    n_tested_points: int
    is_thinned: bool


class _Claims(NamedTuple):
    """A test, and the row of the table of findings that each of its features is about."""

    test: FeatureTest
    rows: np.ndarray


def retest(
    cohort: Cohort,
    atlas: Atlas,
    regions: pd.DataFrame,
    within: pd.DataFrame,
    column: str | None,
    n_permutations: int,
    seed: int,
) -> Retest:
    """Test some ``regions``, and some findings ``within`` the categories of a ``column``."""
    coding = atlas.coding
    categories = None if within.empty else _categories(cohort, coding, str(column), within)
    layout = Layout.from_cohort(cohort, coding.code_bounds[-1], n_permutations, seed)
    units = layout.units_of_rows
    sums = sum_by_category(cohort.parts, units, coding, categories) if categories else None
    means, n_points = units.means(
        layout.tested_parts, atlas.sums, len(regions), _STAGE, lambda: atlas.identity
    )
    layout = layout.without_empty_batches(n_points)
    design = layout.design

    if cohort.events:
        means = filled_from_groups(means, n_points > 0, layout.units.groups)
    features = share_features(means, (1 - means).clip(0), bool(cohort.events))
    directions = _directions(regions, design, cohort.side_names)
    of_regions = [
        _Claims(FeatureTest(features[:, [i]], 1.0, directions=directions[:, [i]]), np.array([i]))
        for i in range(len(regions))
    ]
    within = within.reset_index(drop=True).assign(value=np.nan, rest=np.nan, n_units=0)
    of_within = []
    if categories and sums:
        places = positions_among(within["category"].tolist(), categories.names)
        for place, own in enumerate(means_by_category(sums, n_points, layout.units, coding)):
            rows = np.flatnonzero(places == place)
            of_within += _within_claims(within, rows, own, coding, design, cohort.side_names)

    tests = [claims.test for claims in (*of_regions, *of_within)]
    if not tests:
        raise DataError(
            f"Too few of these bags have {listing(within['category'].unique())} in {column!r} to "
            "test any finding. See that both cohorts name their categories alike."
        )
    design = design.adjusted_for(np.hstack([test.features for test in tests]))
    run_tests(tests, design, n_permutations, seed)

    census = take_census(atlas, cohort)
    described = regions[["region", "rule", "markers", "side", "direction"]]
    return Retest(
        _with_pvalues(described.assign(**side_shares(cohort, census.shares)), of_regions),
        census.composition,
        _with_pvalues(within.assign(effect=within["value"] - within["rest"]), of_within),
        census.shares,
        design,
        int(n_points.sum()),
        layout.thinned is not None,
    )


def _categories(cohort: Cohort, coding: Coding, column: str, within: pd.DataFrame) -> Categories:
    """Find the column of categories in the new cohort. Of a kept one, take only those needed."""
    categories = Categories.from_name(cohort.parts, coding, column)
    if categories.position is not None:
        return categories
    return Categories(categories.column, within["category"].unique().tolist())


def _directions(found: pd.DataFrame, design: PermutationDesign, names: list[str]) -> np.ndarray:
    """Give the sign that each finding's correlation with each contrast should have, or 0."""
    contrasted = design.contrasted[: len(design.are_pairwise), None]
    is_own = contrasted == positions_among(found["side"].tolist(), names)
    # A finding says that its side differs from the rest, which one pair cannot confirm.
    is_own[design.are_pairwise] = False
    signs = np.where(found["direction"].isin(["more", "higher"]), 1, -1)
    # Two sides have one contrast, so more on the first is less on the second.
    return signs * np.where(is_own, 1, -1 if len(names) == 2 else 0)


def _within_claims(
    within: pd.DataFrame,
    rows: np.ndarray,
    means: CategoryMeans,
    coding: Coding,
    design: PermutationDesign,
    side_names: list[str],
) -> list[_Claims]:
    """Make the tests of some rows of one category, and fill in those rows' new values."""
    within.loc[rows, "n_units"] = np.count_nonzero(means.sizes)
    if not len(rows) or not means.can_tell(design):
        return []
    measures = Measures.from_coding(coding)
    names = np.array([column.name for column in coding.columns], object)[measures.owners]
    wanted = pd.MultiIndex.from_frame(within.loc[rows, ["column", "measure"]])
    places = wanted.get_indexer(pd.MultiIndex.from_arrays([names, measures.names]))
    directions = _directions(within.loc[rows], design, side_names)
    claims = []
    for chosen, precisions in means.by_precision(np.flatnonzero(places >= 0), design):
        own = places[chosen]
        contrasts = np.abs(directions[:, own]).argmax(axis=0)
        values = means.side_and_rest(chosen, contrasts, measures, design)
        within.loc[rows[own], "value"], within.loc[rows[own], "rest"] = values
        weight = len(set(own))
        test = FeatureTest(means.means[:, chosen], weight, False, precisions, directions[:, own])
        claims.append(_Claims(test, rows[own]))
    return claims


def _with_pvalues(table: pd.DataFrame, by_test: Iterable[_Claims]) -> pd.DataFrame:
    """Give each row the least p-value of its features, or NaN if it has none."""
    pvalues = np.full(len(table), np.nan)
    for test, rows in by_test:
        np.fmin.at(pvalues, rows, test.pvalues(test.evidence.deviances))
    return table.assign(pvalue=pvalues, confirmed=pvalues <= ALPHA)
