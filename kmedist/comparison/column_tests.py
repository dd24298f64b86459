"""The tests of single columns and of pairs, and the table that says how each column differs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol, Self

import numpy as np
import pandas as pd
from scipy import special

from kmedist.comparison.coding import Coding, NumberColumn, TextColumn
from kmedist.comparison.contrasts import Probe
from kmedist.comparison.design import PermutationDesign
from kmedist.comparison.multiple_testing import ALPHA, FeatureTest, evidence_of
from kmedist.comparison.tallies import Tallies, TallyPlan

# Units of at least this many points have a spread and correlations about their own means.
_MANY_POINTS = 20
# A plainer measure is named in place of the strongest, if it has this much of that one's deviance.
_PLAIN_ENOUGH = 0.5
# A deviance below this, which is two standard errors, is no evidence.
_FAINT_DEVIANCE = 4.0
# A measure in the column's units is named only if it moved by this share of the values' shift.
_MIN_VISIBLE = 0.3
_ROUNDING = 1e-12


class Change(NamedTuple):
    """A ``measure`` of a column: its ``value`` on the side of a contrast, and on the ``rest``."""

    measure: str
    contrast: int
    value: float
    rest: float


class OtherTest(Protocol):
    """A test of something that is no column, which gets a row in the table of columns."""

    name: str
    test: FeatureTest

    def change(self, design: PermutationDesign) -> Change: ...

    def probe(self) -> Probe: ...


class _OwnShares(NamedTuple):
    """A column's (units, codes) ``shares`` among the rows of the tables that have it.

    ``has_rows`` marks the units with such rows, and ``is_observed`` those that were not filled in.
    ``totals`` is their (units, 1) share of all rows.
    """

    shares: np.ndarray
    totals: np.ndarray
    has_rows: np.ndarray
    is_observed: np.ndarray
    is_in_all_tables: bool

    @classmethod
    def from_tallies(cls, tallies: Tallies, coding: Coding, column: int) -> Self:
        shares = tallies.shares[column]
        totals = np.ones((len(shares), 1))
        has_rows = np.ones(len(shares), bool)
        foreign = coding.foreign_shares(coding.columns[column].name, tallies.shares)
        if foreign is not None:
            gaps = shares[:, 0] - foreign
            shares = np.c_[np.where(gaps > _ROUNDING, gaps, 0), shares[:, 1:]]
            has_rows = shares.any(axis=1)
            totals[has_rows] = shares[has_rows].sum(axis=1, keepdims=True)
            shares /= totals
        is_observed = has_rows if tallies.has_rows is None else has_rows & tallies.has_rows
        return cls(shares, totals, has_rows, is_observed, foreign is None)


class NumberTests:
    """The tests of a column of numbers: its location, spread, share above each edge, and gaps.

    If the units ``are_large``, spread is measured about each unit's own mean.
    """

    def __init__(self, coding: Coding, tallies: Tallies, position: int, are_large: bool) -> None:
        self.column: NumberColumn = coding.numbers[position]
        self._own = _OwnShares.from_tallies(tallies, coding, position)
        shares = self._own.shares
        self._are_large = are_large
        self._filled = tallies.filled
        self._gaps = shares[:, :1]
        present = shares[:, 1:].sum(axis=1, keepdims=True)
        has_values = present[:, 0] > 0
        divisors = np.where(present > 0, present, 1)
        self._has_values = has_values & self._own.is_observed
        self._bins = shares[:, 1:] / divisors
        self._means = tallies.values[:, [position]] / self._own.totals / divisors

        pooled = self._bins.sum(axis=0) / max(1, has_values.sum())
        self._levels = np.cumsum(pooled)
        ranks = self._levels - pooled / 2
        scores = special.ndtri(np.clip(ranks, 1e-9, 1 - 1e-9))
        variances = self._bins @ scores**2
        if are_large:
            variances -= (self._bins @ scores) ** 2
        below = np.cumsum(self._bins, axis=1)[:, :-1]
        above = np.cumsum(self._bins[:, ::-1], axis=1)[:, -2::-1]

        self.location = FeatureTest(tallies.filled(self._bins @ ranks[:, None], has_values), 0.45)
        spreads = variances[:, None]
        if not tallies.are_of_events:
            spreads = np.sqrt(np.maximum(spreads, 0) + 1e-3)
        self.spread = FeatureTest(tallies.filled(spreads, has_values), 0.15)
        edges = tallies.share_features(above, below)
        self.edges = FeatureTest(tallies.filled(edges, has_values), 0.4)
        gaps = tallies.share_features(self._gaps, present)
        self.gaps = FeatureTest(tallies.filled(gaps, self._own.has_rows), 0.5)
        self.tests = [self.location, self.spread, self.edges, self.gaps]

    @property
    def shift_features(self) -> np.ndarray:
        """The features that this column adds to the test of all the columns together."""
        return self.location.features

    @property
    def simple_conditions(self) -> list[tuple[FeatureTest, np.ndarray]]:
        """Each test whose features are the shares of conditions, with those conditions."""
        if not self._own.is_in_all_tables:
            return []
        return [(self.gaps, np.array([0])), (self.edges, 1 + np.arange(len(self.column.edges)))]

    def change(self, design: PermutationDesign) -> Change:
        """Choose the plainest measure that shows the column's strongest change, and give it."""
        best = max(self.tests, key=lambda test: test.score)
        if best is self.gaps and np.isfinite(best.score):
            return _change_of_means("share missing", self._own, best, 0, design)
        strongest = best.evidence.deviances.max()
        plain = [self.location, self.spread, self.edges]
        test = next(t for t in plain if t.evidence.deviances.max() >= _PLAIN_ENOUGH * strongest)
        feature = int(test.evidence.deviances.argmax())
        contrast = test.evidence.contrasts[feature]
        sign = np.sign(test.evidence.correlations[feature])
        by_share = self._change_of_share(design)
        candidates = []
        # Between strata that lie apart, the quantile of all their points would leap.
        if not self.column.is_lumpy and (self._are_large or not design.is_adjusted):
            candidates.append(self._change_of_quantiles(test, feature, design))
        if test is self.location:
            candidates += self._change_of_mean(contrast, design)
        # A test of ranks can find a change that leaves the median or the mean where it was.
        min_change = _MIN_VISIBLE * self._mean_distance(contrast, design)
        return next((c for c in candidates if sign * (c.value - c.rest) > min_change), by_share)

    def probe(self) -> Probe:
        """Give the feature of the plainest test that is significant. One of them must be."""
        test = next(test for test in self.tests if test.pvalue <= ALPHA)
        feature = int(test.evidence.deviances.argmax())
        above = f"share above {self.column.cuts[feature]:z.15g}"
        measure = ["level", "spread", above, "share missing"][self.tests.index(test)]
        return Probe.from_feature(self.column.name, measure, test, feature)

    def _mean_distance(self, contrast: int, design: PermutationDesign) -> float:
        """Measure how far the sides' values lie apart, in the column's units (Wasserstein's W₁)."""
        side, rest = design.side_and_rest(self._bins, contrast, self._has_values)
        centres = np.median(self.column.examples, axis=1)
        return float(np.abs(np.cumsum(side - rest)[:-1]) @ np.abs(np.diff(centres)))

    def _change_of_mean(self, contrast: int, design: PermutationDesign) -> list[Change]:
        """Give the change in the mean, unless it is lost in the noise that far values bring."""
        means = self._filled(self._means, self._has_values)
        # Only the shape counts, so that very small units are not taken for rounding.
        evidence = evidence_of(design, means / (np.abs(means).max() or 1))
        if evidence.deviances[0] < min(_FAINT_DEVIANCE, self.location.evidence.deviances[0] / 2):
            return []
        sides = design.side_and_rest(self._means, contrast, self._has_values)
        return [Change("mean", contrast, *np.concatenate(sides))]

    def _change_of_quantiles(
        self, test: FeatureTest, feature: int, design: PermutationDesign
    ) -> Change:
        """Give the change in the median, range or quantile that a test's feature is about."""
        contrast = test.evidence.contrasts[feature]
        measure, of_bins = self._measure(test, feature)
        if design.is_adjusted:
            sides = design.side_and_rest(of_bins(self._bins)[:, None], contrast, self._has_values)
            return Change(measure, contrast, *np.concatenate(sides))
        sides = design.side_and_rest(self._bins, contrast, self._has_values)
        return Change(measure, contrast, *of_bins(np.nan_to_num(sides)))

    def _change_of_share(self, design: PermutationDesign) -> Change:
        """Give the change in the share above the edge where the evidence is strongest."""
        edge = int(self.edges.evidence.deviances.argmax())
        contrast = self.edges.evidence.contrasts[edge]
        above = self._bins[:, edge + 1 :].sum(axis=1, keepdims=True)
        sides = design.side_and_rest(above, contrast, self._has_values)
        measure = f"share above {self.column.cuts[edge]:z.15g}"
        return Change(measure, contrast, *np.concatenate(sides).clip(0, 1))

    def _measure(
        self, test: FeatureTest, feature: int
    ) -> tuple[str, Callable[[np.ndarray], np.ndarray]]:
        """Name the measure that a test is about, and give its formula on the bins' shares."""
        quantile = self.column.quantiles
        if test is self.location:
            return "median", partial(quantile, level=0.5)
        if test is self.spread:
            return "10% to 90% range", lambda bins: quantile(bins, 0.9) - quantile(bins, 0.1)
        tail = max(min(self._levels[feature], 1 - self._levels[feature]), 1e-4)
        tail = float(f"{tail:.1g}")
        level = tail if self._levels[feature] < 0.5 else 1 - tail
        return f"{100 * level:g}% quantile", partial(quantile, level=level)


class TextTests:
    """Tests of each category's share, and of all of them together."""

    def __init__(self, coding: Coding, tallies: Tallies, position: int) -> None:
        self.column: TextColumn = coding.texts[position]
        self._own = _OwnShares.from_tallies(tallies, coding, len(coding.numbers) + position)
        shares = self._own.shares
        others = np.maximum(shares.sum(axis=1, keepdims=True) - shares, 0)
        features = tallies.share_features(shares, others)
        self.shift_features = tallies.filled(features, self._own.has_rows)
        self.each = FeatureTest(self.shift_features, 1.0)
        self.tests = [self.each, FeatureTest(self.shift_features, 0.5, is_sum=True)]

    @property
    def simple_conditions(self) -> list[tuple[FeatureTest, np.ndarray]]:
        return [(self.each, np.arange(self.column.n_codes))] if self._own.is_in_all_tables else []

    def change(self, design: PermutationDesign) -> Change:
        """Give the change in the share of the category with the strongest evidence."""
        code, measure = self._strongest()
        return _change_of_means(measure, self._own, self.each, code, design)

    def probe(self) -> Probe:
        code, measure = self._strongest()
        return Probe.from_feature(self.column.name, measure, self.each, code)

    def _strongest(self) -> tuple[int, str]:
        # Of two categories that mirror each other, the one that grew is named.
        evidence = self.each.evidence
        code = int(np.argmax(evidence.deviances * (1 + 1e-6 * np.sign(evidence.correlations))))
        return code, f"share of {self.column.words[code - 1]!r}" if code else "share missing"


def _change_of_means(
    measure: str, own: _OwnShares, test: FeatureTest, feature: int, design: PermutationDesign
) -> Change:
    """Give the change in the share of one code, under a test's best contrast for it."""
    contrast = test.evidence.contrasts[feature]
    sides = design.side_and_rest(own.shares[:, [feature]], contrast, own.is_observed)
    return Change(measure, contrast, *np.clip(sides, 0, 1)[:, 0].round(12))


class PairTests:
    """A test of the correlation of each pair of coordinates that belong to different columns."""

    def __init__(self, plan: TallyPlan, tallies: Tallies, are_large: bool) -> None:
        self._names = [plan.coding.coordinate_names[i] for i in plan.paired]
        owners = plan.coding.coordinate_owners[plan.paired]
        self._pairs = np.argwhere(owners[:, None] < owners)
        self.owners = owners[self._pairs]

        self._has_rows = tallies.has_rows
        means = tallies.coordinates
        offsets = np.zeros_like(means) if are_large else means - means.mean(axis=0)
        covariances = tallies.products - _outer(means) + _outer(offsets)
        pooled = covariances.mean(axis=0)
        scales = _outer(np.sqrt(np.maximum(np.diagonal(pooled), 1e-6)))
        self._covariances = covariances / scales
        left, right = self._pairs.T
        variances = self._covariances[:, left, left] + self._covariances[:, right, right]
        # This is each unit's influence on the correlation, which a change of spread leaves alone.
        influences = (
            self._covariances[:, left, right] - (pooled / scales)[left, right] * variances / 2
        )
        self.test = FeatureTest(influences, 1.0)

    def change(self, pair: int, owner: int, design: PermutationDesign) -> Change:
        """Give the change in a pair's correlation, worded as a row about the column ``owner``."""
        own, other = self._pairs[pair]
        if self.owners[pair, 0] != owner:
            own, other = other, own
        contrast = self.test.evidence.contrasts[pair]
        moments = self._covariances[:, [own, own, other], [other, own, other]]
        correlations = [
            np.clip(product / np.sqrt(max(first * second, 1e-12)), -1, 1)
            for product, first, second in design.side_and_rest(moments, contrast, self._has_rows)
        ]
        return Change(
            f"correlation of {self._names[own]} with {self._names[other]}", contrast, *correlations
        )

    def probe(self, pair: int, name: str) -> Probe:
        first, second = (self._names[i] for i in self._pairs[pair])
        return Probe.from_feature(name, f"correlation of {first} with {second}", self.test, pair)


def _outer(values: np.ndarray) -> np.ndarray:
    return values[..., :, None] * values[..., None, :]


@dataclass(frozen=True)
class _Row:
    """A row of the table of columns, whose ``change`` is worked out only once it is final."""

    name: str
    pvalue: float
    # Among equal p-values: whether the column changed by itself, and how strongly.
    strength: tuple[bool, float]
    change: Callable[[], Change]
    probe: Callable[[], Probe]


class ColumnTests:
    """The tests of all the columns. ``weights`` shares the significance level among the kinds."""

    def __init__(self, plan: TallyPlan, tallies: Tallies, weights: dict[str, float]) -> None:
        coding = plan.coding
        are_large = not tallies.are_of_events and bool(np.median(tallies.n_points) >= _MANY_POINTS)
        self.by_column: list[NumberTests | TextTests] = [
            NumberTests(coding, tallies, i, are_large) for i in range(len(coding.numbers))
        ]
        self.by_column += [TextTests(coding, tallies, i) for i in range(len(coding.texts))]
        self.tests = [test for own in self.by_column for test in own.tests]
        n_varying = sum((shares.max(axis=0) > 0).sum() > 1 for shares in tallies.shares)
        for test in self.tests:
            test.weight *= weights["columns"] / max(1, n_varying)

        shifts = np.hstack([own.shift_features for own in self.by_column])
        self.tests.append(FeatureTest(shifts, weights["all columns"], is_sum=True))
        self._pairs = PairTests(plan, tallies, are_large)
        if len(self._pairs.owners):
            self._pairs.test.weight = weights["pairs"]
            self.tests.append(self._pairs.test)

    def findings(
        self, design: PermutationDesign, side_names: list[str], others: Sequence[OtherTest]
    ) -> tuple[pd.DataFrame, list[Probe]]:
        """Make a row for each column and each of the ``others``, about its strongest change.

        Also give a probe of each significant row. The tests must have been run.
        """
        rows = []
        for own in self.by_column:
            best = max(own.tests, key=lambda test: test.score)
            change = partial(own.change, design)
            rows.append(_Row(own.column.name, best.pvalue, (True, best.score), change, own.probe))
        self._credit_pairs(rows, design)
        rows += [
            _Row(
                other.name,
                other.test.pvalue,
                (True, other.test.score),
                partial(other.change, design),
                other.probe,
            )
            for other in others
        ]
        rows.sort(key=lambda row: (-row.pvalue, row.strength), reverse=True)
        changes = [row.change() for row in rows]
        table = pd.DataFrame(
            {
                "column": [row.name for row in rows],
                "measure": [change.measure for change in changes],
                "side": [side_names[design.contrasted[change.contrast]] for change in changes],
                "value": [change.value for change in changes],
                "rest": [change.rest for change in changes],
                "effect": [change.value - change.rest for change in changes],
                "pvalue": [row.pvalue for row in rows],
            }
        )
        return table, [row.probe() for row in rows if row.pvalue <= ALPHA]

    def _credit_pairs(self, rows: list[_Row], design: PermutationDesign) -> None:
        """Give columns the significant changes of their pairs, unless either changed by itself."""
        pairs = self._pairs
        if not len(pairs.owners):
            return
        deviances = pairs.test.evidence.deviances
        pvalues = pairs.test.pvalues(deviances)
        changed_alone = np.array([row.pvalue <= ALPHA for row in rows])
        found = np.flatnonzero((pvalues <= ALPHA) & ~changed_alone[pairs.owners].any(axis=1))
        # A column that broke with several others, if only faintly, comes before each of those.
        excess = np.maximum(deviances - _FAINT_DEVIANCE, 0)
        totals = np.bincount(pairs.owners.ravel(), excess.repeat(2), len(rows))
        for pair in found[np.argsort(deviances[found])]:
            for owner in pairs.owners[pair]:
                change = partial(pairs.change, pair, owner, design)
                name = rows[owner].name
                probe = partial(pairs.probe, pair, name)
                rows[owner] = _Row(name, pvalues[pair], (False, totals[owner]), change, probe)
