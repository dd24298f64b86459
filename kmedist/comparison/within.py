"""The tests of each column within each category, such as each gene within each cell type.

A unit's points of one category give it a mean, as in a pseudobulk analysis. A number has two: of
its values, and of its rank-like scores, which far values cannot sway. The means are linear in the
points, so a category that merely grows or shrinks moves none of them. It does make them more or
less noisy, and so units count by their precision, as in a random-effects meta-analysis.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from kmedist.comparison.categories import Categories
from kmedist.comparison.category_sums import CategorySums
from kmedist.comparison.coding import Coding, TextColumn
from kmedist.comparison.contrasts import Probe
from kmedist.comparison.design import PermutationDesign
from kmedist.comparison.multiple_testing import ALPHA, FeatureTest
from kmedist.comparison.tallies import filled_from_groups
from kmedist.comparison.units import Units
from kmedist.comparison.weighting import WeightedLevel

# The variance between units, over the sampling variance of a typical unit's mean, is rounded to one
# of these ratios. The measures with one ratio then share their weights, and one matrix product.
_VARIANCE_RATIOS = np.array([0.0, 1.0, 4.0, 30.0])
_RATIO_BOUNDS = np.array([0.4, 2.0, 10.0])
_TABLE = dict.fromkeys(("category", "column", "measure", "side", "direction"), object) | {
    **dict.fromkeys(("value", "rest", "effect"), float),
    "n_units": int,
    "pvalue": float,
}


class Measures(NamedTuple):
    """For each measure of ``CategorySums``: its column's position, and its name.

    It is shown as the measure at the position ``shown``, divided by that one's scale.
    """

    owners: np.ndarray
    names: np.ndarray
    shown: np.ndarray
    scales: np.ndarray

    @classmethod
    def from_coding(cls, coding: Coding) -> Self:
        n_numbers = len(coding.numbers)
        names = ["mean"] * n_numbers
        scales = [1.0] * n_numbers
        for column in coding.columns:
            if isinstance(column, TextColumn):
                names += ["share missing", *(f"share of {word!r}" for word in column.words)]
            else:
                names += ["mean", "share missing"][: column.coordinates.shape[1]]
            scales += column.coordinates.max(axis=0).tolist()
        owners = np.r_[np.arange(n_numbers), coding.coordinate_owners]
        shown = np.where(np.array(names) == "mean", owners, np.arange(len(owners)))
        return cls(owners, np.array(names, object), shown, np.array(scales))

    @property
    def are_means(self) -> np.ndarray:
        return self.names == "mean"


@dataclass(frozen=True, eq=False)
class CategoryMeans:
    """The units' means within one category.

    Attributes
    ----------
    means : ndarray of shape (units, measures)
        Each is divided by its ``magnitude``. Those of units that lack the category are filled in.
    sizes : ndarray of shape (units,)
        Each unit's effective number of points in the category.
    variances : ndarray of shape (measures,)
        Of the points about their own unit's mean, on the scale of ``means``.
    """

    means: np.ndarray
    magnitudes: np.ndarray
    sizes: np.ndarray
    variances: np.ndarray

    @classmethod
    def from_sums(
        cls,
        sums: CategorySums,
        category: int,
        units: np.ndarray,
        groups: np.ndarray,
        measures: Measures,
    ) -> Self:
        """Take one category's means. ``units`` has the key in ``sums`` of each unit."""
        totals = np.zeros((len(units), 2 + len(measures.owners)))
        known = np.zeros((len(units), len(measures.owners)))
        for row, unit in enumerate(units.tolist()):
            if unit in sums.totals:
                totals[row] = sums.totals[unit][category]
                known[row] = totals[row, 0]
            if unit in sums.gaps:
                are_means = measures.are_means
                known[row, are_means] -= sums.gaps[unit][category, measures.owners[are_means]]
        weights, squared_weights, values = totals[:, 0], totals[:, 1], totals[:, 2:]
        sizes = weights**2 / squared_weights.clip(1e-300)
        has_values = known > 1e-9 * weights[:, None]
        all_known = known.sum(axis=0).clip(1e-300)
        means = np.where(has_values, values / known.clip(1e-300), values.sum(axis=0) / all_known)

        variances = (sums.squares[category] - (known * means**2).sum(axis=0)) / all_known
        variances *= sizes.sum() / max(sizes.sum() - np.count_nonzero(sizes), 1)
        magnitudes = np.abs(means).max(axis=0).clip(1e-150)
        means = filled_from_groups(means / magnitudes, sizes > 0, groups)
        return cls(means, magnitudes, sizes, variances.clip(0) / magnitudes**2)

    def can_tell(self, design: PermutationDesign) -> bool:
        """Tell whether enough units have the category for a p-value to be small."""
        is_present = self.sizes > 0
        return bool(is_present.any()) and design.least_pvalue_among(is_present) <= ALPHA

    def by_precision(
        self, chosen: np.ndarray, design: PermutationDesign
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Divide the ``chosen`` measures that vary into sets. Yield each, and the units' weights.

        The variance between units is DerSimonian and Laird's, which uses no label.
        """
        is_present = self.sizes > 0
        chosen = chosen[np.ptp(self.means[is_present][:, chosen], axis=0) > 1e-9]
        level = WeightedLevel(design.levels[0], self.sizes)
        means = self.means[:, chosen]
        # The projection of a measure on its own residuals of length 1 is their length.
        lengths = np.einsum("i,ij,ij->j", np.sqrt(self.sizes), means, level.standardised(means))
        ratios = lengths**2 / (level.freedom * self.variances[chosen]).clip(1e-30) - 1
        bands = np.searchsorted(_RATIO_BOUNDS, ratios)
        relative_sizes = self.sizes / self.sizes[is_present].mean()
        for band in np.unique(bands):
            precisions = relative_sizes / (1 + _VARIANCE_RATIOS[band] * relative_sizes)
            yield chosen[bands == band], precisions

    def side_and_rest(
        self,
        chosen: np.ndarray,
        contrasts: np.ndarray,
        measures: Measures,
        design: PermutationDesign,
    ) -> np.ndarray:
        """Give the (2, k) values of some measures on their contrasts' sides, and on the rest."""
        shown = measures.shown[chosen]
        values = np.empty((2, len(chosen)))
        for contrast in np.unique(contrasts):
            is_own = contrasts == contrast
            means = self.means[:, shown[is_own]]
            values[:, is_own] = design.side_and_rest(means, contrast, self.sizes > 0)
        return values * self.magnitudes[shown] / measures.scales[shown]


def means_by_category(
    sums: CategorySums, n_points: np.ndarray, units: Units, coding: Coding
) -> Iterator[CategoryMeans]:
    """Yield each category's means. Batches that ``n_points`` shows to be empty are left out."""
    keys = np.arange(len(units)) if units.of_bags is not None else np.flatnonzero(n_points)
    measures = Measures.from_coding(coding)
    for category in range(len(sums.squares)):
        yield CategoryMeans.from_sums(sums, category, keys, units.groups, measures)


class _Tested(NamedTuple):
    """A category's ``means``, and its tests, each with the measures that are its features."""

    name: str
    means: CategoryMeans
    tests: list[tuple[FeatureTest, np.ndarray]]


class WithinTests:
    """The tests of all the columns in all the categories, which share a prior ``weight``.

    ``untested`` names the categories that too few units have.
    """

    def __init__(
        self,
        coding: Coding,
        categories: Categories,
        by_category: Iterable[CategoryMeans],
        design: PermutationDesign,
        weight: float,
    ) -> None:
        self._columns = np.array([column.name for column in coding.columns], object)
        self._measures = Measures.from_coding(coding)
        self._tested: list[_Tested] = []
        self.untested: list[str] = []
        everything = np.arange(len(self._measures.owners))
        for name, own in zip(categories.names, by_category, strict=True):
            if not own.can_tell(design):
                self.untested += [name] if own.sizes.any() else []
                continue
            tests = [
                (FeatureTest(own.means[:, chosen], len(chosen), precisions=precisions), chosen)
                for chosen, precisions in own.by_precision(everything, design)
            ]
            self._tested += [_Tested(name, own, tests)] if tests else []
        self.tests = [test for own in self._tested for test, _ in own.tests]
        total = sum(test.weight for test in self.tests)
        for test in self.tests:
            test.weight *= weight / total

    def findings(
        self, design: PermutationDesign, side_names: list[str]
    ) -> tuple[pd.DataFrame, list[Probe]]:
        """Make a row for each column in each category, and a probe of each significant row.

        The tests must have been run.
        """
        if not self._tested:
            return no_within_table(), []
        tables = [self._table(own, design, side_names) for own in self._tested]
        table = pd.concat(tables).sort_values(["pvalue", "deviance"], ascending=[True, False])
        probes = [
            Probe.from_feature(
                f"{row.column} in {row.category}", row.measure, row.test, row.feature
            )
            for row in table[table["pvalue"] <= ALPHA].itertuples()
        ]
        return table[list(_TABLE)].astype(_TABLE).reset_index(drop=True), probes

    def _table(
        self, tested: _Tested, design: PermutationDesign, side_names: list[str]
    ) -> pd.DataFrame:
        """Describe the strongest measure of each column within one category."""
        table = pd.concat(
            pd.DataFrame(
                {
                    "position": chosen,
                    "test": test,
                    "feature": np.arange(len(chosen)),
                    "deviance": test.evidence.deviances,
                    "contrast": test.evidence.contrasts,
                    "direction": np.where(test.evidence.correlations > 0, "higher", "lower"),
                    "pvalue": test.pvalues(test.evidence.deviances),
                }
            )
            for test, chosen in tested.tests
        )
        table["column"] = self._columns[self._measures.owners[table["position"]]]
        table = table.sort_values(["pvalue", "deviance"], ascending=[True, False])
        table = table.drop_duplicates("column")
        chosen = table["position"].to_numpy()
        contrasts = table["contrast"].to_numpy()
        value, rest = tested.means.side_and_rest(chosen, contrasts, self._measures, design)
        return table.assign(
            category=tested.name,
            measure=self._measures.names[chosen],
            side=np.array(side_names, object)[design.contrasted[contrasts]],
            value=value,
            rest=rest,
            effect=value - rest,
            n_units=np.count_nonzero(tested.means.sizes),
        )


def no_within_table() -> pd.DataFrame:
    """Make the table of a comparison that tested nothing within categories."""
    return pd.DataFrame(columns=list(_TABLE)).astype(_TABLE)
