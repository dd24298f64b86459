"""The design of a comparison: what is contrasted, what is adjusted for, and what is permuted."""

from dataclasses import dataclass, replace
from itertools import combinations
from typing import Self

import numpy as np
import pandas as pd
from scipy import special

from kmedist.comparison.cohort import Cohort
from kmedist.comparison.units import Units, first_bags
from kmedist.data import Bags
from kmedist.data.timeline import Timeline, timeline_of
from kmedist.errors import DataError, listing, warn
from kmedist.learn.permutation.covariate_terms import Confounders, averaging, one_hot
from kmedist.learn.permutation.exchange import are_mixed, groups_in_time, joint_codes, label_codes
from kmedist.learn.permutation.strata import Level, levels_of
from kmedist.learn.permutation.term_search import centred, orthonormal, unit_length

# Bags that must be pooled are first divided by their covariates, into blocks of this many pools.
_POOLS_IN_A_BLOCK = 32
# If bags of equal covariates come in smaller sets than this on average, those are matched sets.
_MAX_MATCHED_BAGS = 8
# More sides than this have too many pairs to search.
_MAX_PAIRED_SIDES = 8


@dataclass(frozen=True, eq=False)
class Adjustment:
    """What a comparison allows for: the bags' covariates, their groups, and their place in time.

    ``timeline`` is None unless the bags are windows of series within which the label changes.
    """

    confounders: Confounders
    groups: np.ndarray
    timeline: Timeline | None

    @classmethod
    def from_cohort(cls, cohort: Cohort) -> Self:
        groups, timeline = _groups_and_timeline(cohort)
        return cls(Confounders.from_table(cohort.covariates, cohort.ids, groups), groups, timeline)

    def units(self, cohort: Cohort, max_units: int, seed: int) -> Units:
        """Make up to about ``max_units`` units, each of bags that are alike in all but points."""
        if cohort.is_batched:
            return Units.from_batches(cohort.sizes, max_units, seed)
        cohort = replace(cohort, groups=self.groups)
        if self.timeline is not None:
            return Units.from_windows(cohort, self.timeline, max_units)
        # Bags with the same code here have the same covariates.
        sets = self.confounders.blocks
        labels = cohort.label_codes
        if joint_codes(self.groups, labels).max() < max_units:
            return Units.from_visits(cohort, sets, max_units, seed)
        if (sets.max() + 1) * _MAX_MATCHED_BAGS > len(cohort):
            # A matched set is pooled like one subject, unless it has one label and tells nothing.
            blocks = np.where(are_mixed(labels, sets)[sets], 0, 1 + sets)
            return Units.from_visits(replace(cohort, groups=sets), blocks, max_units, seed)
        blocks = self.confounders.neighbourhoods(max_units // _POOLS_IN_A_BLOCK)
        return Units.from_visits(cohort, blocks, max_units, seed)

    def timeline_of_units(self, of_bags: np.ndarray) -> Timeline | None:
        """Place each unit in time by its first bag, given each bag's unit."""
        if self.timeline is None:
            return None
        members = first_bags(of_bags)
        return Timeline(self.timeline.series[members], self.timeline.steps[members])


def _groups_and_timeline(cohort: Cohort) -> tuple[np.ndarray, Timeline | None]:
    """Give each bag's group, and the bags' timeline if the permutations must respect it.

    Two collections have a timeline only if they share a series.
    """
    first = cohort.parts[0]
    if len(cohort.parts) == 1:
        return groups_in_time(first, cohort.label_codes)
    if (
        any(timeline_of(part) is None for part in cohort.parts)
        or not pd.Index(cohort.ids).is_unique
    ):
        return cohort.groups, None
    # A timeline is read from ids, meta and the recipe, so these bags need no real points.
    both = Bags(
        np.zeros((len(cohort), 1)),
        np.arange(len(cohort) + 1),
        ids=cohort.ids,
        groups=None if first.groups is None else cohort.groups,
        meta=pd.concat([part.meta for part in cohort.parts], ignore_index=True),
    )
    both.recipe = first.recipe
    groups, timeline = groups_in_time(both, cohort.sides)
    return cohort.groups if timeline is None else groups, timeline


@dataclass(frozen=True, eq=False)
class PermutationDesign:
    """The units' sides, and the levels at which those are compared.

    A *contrast* is a column of labels: it marks one side against the rest or against another, or
    holds the scores of a trend. A *level* compares units within groups, or the groups' means. Every
    level has the same contrasts, and they are numbered through all the levels.

    Attributes
    ----------
    sides : ndarray of shape (units,)
    levels : list of Level
    contrasted : ndarray
        The side that each contrast stands for. A trend, or a pair, stands for its last.
    are_pairwise : ndarray
        Which of a level's contrasts set one side against another.
    n_paired : int
        The number of groups that have more than one unit.
    has_trend : bool
        Whether the sides are grades, along which a trend is one more contrast.
    """

    sides: np.ndarray
    levels: list[Level]
    contrasted: np.ndarray
    are_pairwise: np.ndarray
    n_paired: int
    has_trend: bool

    @classmethod
    def from_units(cls, units: Units, adjustment: Adjustment, cohort: Cohort) -> Self:
        """Lay out the contrasts and levels, and refuse a design in which nothing can be tested."""
        side_names = cohort.side_names
        # Two sides need only one contrast, since each mirrors the other.
        contrasted = np.array([1]) if len(side_names) == 2 else np.arange(len(side_names))
        contrasts = (units.sides[:, None] == contrasted).astype(np.float64)
        if units.scores is not None:
            contrasts = units.scores[:, None]
        confounders = adjustment.confounders
        of_bags = units.of_bags
        if of_bags is None:
            of_bags = np.arange(len(units))
            confounders = Confounders([], np.zeros_like(of_bags), [])
        timeline = adjustment.timeline_of_units(of_bags)
        are_classes = units.scores is None
        levels = levels_of(contrasts, are_classes, units.groups, timeline, confounders, of_bags)
        levels = _testable(levels, has_covariates=bool(confounders.members))

        is_free = np.any([level.observed.any(axis=0) for level in levels], axis=0)
        if not is_free.all():
            bound = [side_names[side] for side in contrasted[~is_free]]
            warn(
                "confounded",
                f"The covariates tell which bags are {listing(bound)}, so those are not compared.",
            )
        has_trend = cohort.kind == "grades"
        weights, standing, are_pairwise = _contrast_weights(is_free, has_trend)
        levels = [replace(level, labels=level.labels @ weights) for level in levels]
        contrasted = np.tile(contrasted[standing], len(levels))
        n_paired = int((np.bincount(units.groups) > 1).sum())
        return cls(units.sides, levels, contrasted, are_pairwise, n_paired, has_trend)

    def adjusted_for(self, features: np.ndarray) -> Self:
        """Also regress out what the covariates, or time, do to some (units, k) ``features``."""
        levels = [level.adjusted_for(features) for level in self.levels]
        levels = _testable(levels, has_covariates=True)
        levels = [level.whitened_for(features, level.labels) for level in levels]
        n_contrasts = len(levels) * levels[0].labels.shape[1]
        return replace(self, levels=levels, contrasted=self.contrasted[:n_contrasts])

    def along(self, labels: np.ndarray) -> Self:
        """Keep the strata and covariates, and make some (units,) labels the only contrast."""
        levels = [
            replace(level, labels=averaging(level.rows) @ labels[:, None].astype(np.float64))
            for level in self.levels
        ]
        contrasted = np.full(len(levels), self.sides.max())
        return replace(self, levels=levels, contrasted=contrasted, are_pairwise=np.zeros(1, bool))

    def __len__(self) -> int:
        return len(self.sides)

    @property
    def strata(self) -> list[np.ndarray]:
        """For each level, the last first, a code for the set in which each unit is permuted."""
        return [level.strata[level.rows] for level in reversed(self.levels)]

    @property
    def is_in_time(self) -> bool:
        return self.levels[0].timeline is not None

    @property
    def is_adjusted(self) -> bool:
        return any(level.strata.any() or level.basis.shape[1] for level in self.levels)

    @property
    def idle_share(self) -> float:
        """The share of the units that tell nothing, as each of their strata has a single label."""
        is_informative = [
            are_mixed(label_codes(level.labels), level.strata)[level.strata[level.rows]]
            for level in self.levels
        ]
        return float(1 - np.any(is_informative, axis=0).mean())

    def side_and_rest(
        self, values: np.ndarray, contrast: int, among: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Estimate the means of (units, k) ``values`` on a contrast's side, and on the others.

        These are marginal means, adjusted for the strata and covariates by regression. ``among``
        marks the units that have values. Both (k,) results are NaN if those units cannot tell.
        """
        number, column = divmod(contrast, self.levels[0].labels.shape[1])
        level = self.levels[number]
        among = np.ones(len(self), bool) if among is None else among
        is_on_side = self.sides[among] == self.contrasted[contrast]
        if len(np.unique(is_on_side)) < 2:
            return np.full(values.shape[1], np.nan), np.full(values.shape[1], np.nan)
        values = values[among]
        rows = level.rows[among]
        strata = pd.factorize(level.strata[rows])[0]
        basis = level.basis
        if level.persistence or not np.array_equal(rows, np.arange(len(basis))):
            basis = orthonormal(centred(level.columns[rows], strata))
        # If no stratum spans both halves of a numeric label, its trend has to stand in.
        both = np.c_[is_on_side, level.labels[rows, column]]
        left = centred(both, strata)
        left = unit_length(left - basis @ (basis.T @ left))
        chosen = 0 if left[:, 0].any() else 1
        labels = both[:, chosen]
        residuals = left[:, chosen]
        slopes = residuals @ values / (residuals @ labels or np.nan)
        side = labels[is_on_side].mean() - labels.mean()
        rest = labels[~is_on_side].mean() - labels.mean()
        means = values.mean(axis=0)
        return means + side * slopes, means + rest * slopes

    @property
    def least_pvalue(self) -> float:
        """The least p-value possible: the share of permutations that tie with the true labels."""
        return self.least_pvalue_among(np.ones(len(self), bool))

    def least_pvalue_among(self, is_used: np.ndarray) -> float:
        """Give the same for a comparison of only some units."""
        return min(_least_pvalue(level, np.unique(level.rows[is_used])) for level in self.levels)


def _contrast_weights(
    is_free: np.ndarray, has_trend: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Make a design's contrasts of k plain ones, of which those that are free can be tested.

    Return their (k, contrasts) weights, the plain one that each stands for, and which are pairwise.
    Two sides that differ from two others show far better in a pair than against the rest.
    """
    free = np.flatnonzero(is_free).tolist()
    plain = np.eye(len(is_free))
    contrasts = [(plain[side], side, False) for side in free]
    if has_trend:
        contrasts.append((np.linspace(0, 1, len(is_free)), free[-1], False))
    if len(is_free) <= _MAX_PAIRED_SIDES:
        contrasts += [(plain[high] - plain[low], high, True) for low, high in combinations(free, 2)]
    weights, standing, are_pairwise = map(np.array, zip(*contrasts, strict=True))
    return weights.T, standing, are_pairwise


def _least_pvalue(level: Level, rows: np.ndarray) -> float:
    """Count the distinct ways to permute some rows' labels, and give the least p-value of those."""
    if not len(rows):
        return 1.0
    counts = (one_hot(level.strata[rows]).T @ one_hot(label_codes(level.labels[rows]))).toarray()
    log_orders = special.gammaln(counts.sum(axis=1) + 1).sum() - special.gammaln(counts + 1).sum()
    mixed = counts[(counts > 0).sum(axis=1) > 1]
    # Where every stratum has as many of the one side as of the other, the two can trade places.
    n_ties = 2 if np.array_equal(mixed, mixed[:, ::-1]) else 1
    return min(1.0, n_ties * float(np.exp(-log_orders)))


def _testable(levels: list[Level], has_covariates: bool) -> list[Level]:
    """Keep the levels that have something to compare, and refuse the design if none has."""
    testable = [level for level in levels if level.can_test]
    if testable:
        return testable
    n_units = len(levels[0].rows)
    if has_covariates and n_units > 3:
        raise DataError(
            "The covariates leave nothing to compare: they tell each bag's label, as a batch with "
            "one class does, or an age above which nearly all are cases. Or they are too many for "
            "so few bags. Leave one out."
        )
    raise DataError(
        f"With {n_units} independent bags, groups or rows, no p-value could be small: they are "
        "too few. Give four or more on each side, or six pairs."
    )
