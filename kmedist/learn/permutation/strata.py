"""Relating labels to values of the same units, given their covariates, groups and time.

A *unit* is a set of bags that are never parted. Labels are compared and permuted within *strata*:
a group with several labels, a series, or units whose covariates are equal or predict a like label.
What the covariates do within the strata is regressed out of both labels and values.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from scipy import linalg

from kmedist.data.timeline import Timeline
from kmedist.learn.permutation.covariate_terms import Confounders, CovariateTerms, averaging
from kmedist.learn.permutation.exchange import Exchange, joint_codes
from kmedist.learn.permutation.term_search import TermSearch, centred, orthonormal, unit_length

# Where no two units have the same covariates, so many of like expected labels exchange theirs.
_STRATUM_UNITS = 8
_N_COMPONENTS = 4
_MAX_LAG = 4
# Beyond this, a series cannot be told from a random walk, and only its changes are compared.
_MAX_STATIONARY_ROOT = 0.8
_MIN_FREEDOM = 2


@dataclass(frozen=True, eq=False)
class Level:
    """One comparison of labels with values: among units, or among the means of their groups.

    Attributes
    ----------
    rows
        Each unit's row in the arrays below. Units that share a row are averaged.
    labels
        (rows, k): marks of classes, or numbers.
    columns
        The covariates' ``terms`` that are regressed out.
    timeline, persistence
        For windows: each row's place in time, and the share of the previous row of its series that
        is subtracted from it, so that neighbours are nearly independent.
    stretches
        If values jump at known places in a series, a code for each row's stretch between those.
    """

    rows: np.ndarray
    labels: np.ndarray
    are_classes: bool
    strata: np.ndarray
    terms: CovariateTerms
    columns: np.ndarray
    timeline: Timeline | None = None
    persistence: float = 0.0
    stretches: np.ndarray | None = None

    @cached_property
    def basis(self) -> np.ndarray:
        return orthonormal(self._whitened(self.columns))

    @property
    def freedom(self) -> int:
        """The degrees of freedom that strata and covariates leave."""
        return len(self.strata) - (int(self.strata.max()) + 1) - self.basis.shape[1]

    @cached_property
    def observed(self) -> np.ndarray:
        """The labels' residuals, of length 1. They are 0 if strata and covariates tell a label."""
        return self._left_of(self._whitened(self.labels))

    @property
    def can_test(self) -> bool:
        return self.freedom >= _MIN_FREEDOM and bool(self.observed.any())

    def standardised(self, values: np.ndarray) -> np.ndarray:
        """Give (units, k) values' residuals, of length 1. Products are partial correlations."""
        return self._left_of(self._whitened(self._by_row(values)))

    def permuted(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Give ``observed`` under some permutations, as (rows, count, k)."""
        # Classes keep their two values. Other residuals take the labels' place (Freedman and Lane).
        values = self.labels if self.are_classes and self.timeline is None else self.observed
        shuffled = values[np.transpose([self._exchange.draw(rng) for _ in range(count)])]
        left = self._left_of(centred(shuffled.reshape(len(values), -1), self.strata))
        return left.reshape(shuffled.shape)

    def adjusted_for(self, values: np.ndarray) -> Self:
        """Also regress out the terms by which the covariates act on some (units, k) values."""
        if not self.terms.members:
            return self
        search = TermSearch(self.terms, self.strata, self.columns)
        search.add_terms_for(_leading_components(search.residuals(self._by_row(values))))
        return replace(self, columns=search.columns)

    def whitened_for(self, values: np.ndarray, labels: np.ndarray) -> Self:
        """Set the ``persistence`` that whitens some values or some labels: either will do."""
        if self.timeline is None:
            return self
        # Values that follow the labels seem as persistent as those are, so the labels are removed.
        rest = replace(self, columns=np.c_[self.columns, labels]).standardised(values)
        sides = (self.standardised(labels), _leading_components(rest))
        return replace(self, persistence=min(map(self._persistence_of, sides)))

    def _persistence_of(self, columns: np.ndarray) -> float:
        """Estimate the largest autoregressive root among some centred columns of length 1.

        Longer lags show a slow drift beneath noise, but count only if they are beyond chance.
        """
        n_rows = len(columns)
        root = 0.0
        earlier = np.arange(n_rows)
        padded = np.r_[columns, np.zeros((1, columns.shape[1]))]
        for lag in range(1, _MAX_LAG + 1):
            earlier = np.r_[self._previous, -1][earlier]
            correlation = (columns * padded[earlier]).sum(axis=0).max(initial=0)
            if correlation > (0 if lag == 1 else 3 / n_rows**0.5):
                root = max(root, correlation ** (1 / lag))
        # Centring hides this much in a series of the mean length (Kendall).
        root += (1 + 3 * root) * (self.strata.max() + 1) / n_rows
        return 1.0 if root > _MAX_STATIONARY_ROOT else root

    @cached_property
    def _previous(self) -> np.ndarray:
        """The row before each in its series, or −1."""
        assert self.timeline is not None
        stretches = self.timeline.series if self.stretches is None else self.stretches
        order = np.lexsort((self.timeline.steps, stretches))
        previous = np.full(len(order), -1)
        follows = np.diff(stretches[order]) == 0
        previous[order[1:][follows]] = order[:-1][follows]
        return previous

    @cached_property
    def _exchange(self) -> Exchange:
        groups = None if self.timeline is None else self.strata
        return Exchange(self.strata, groups, self.timeline)

    def _by_row(self, values: np.ndarray) -> np.ndarray:
        return values if len(self.rows) == len(self.strata) else averaging(self.rows) @ values

    def _whitened(self, values: np.ndarray) -> np.ndarray:
        """Centre values within the strata, and filter any series as Cochrane and Orcutt do."""
        values = centred(values, self.strata)
        if not self.persistence:
            return values
        filtered = values - self.persistence * values[self._previous]
        # A series' first row has none before it. In a stratum of its own, it counts for nothing.
        alone = len(values) + np.arange(len(values))
        return centred(filtered, pd.factorize(np.where(self._previous < 0, alone, self.strata))[0])

    def _left_of(self, values: np.ndarray) -> np.ndarray:
        return unit_length(values - self.basis @ (self.basis.T @ values))


def levels_of(
    labels: np.ndarray,
    are_classes: bool,
    groups: np.ndarray,
    timeline: Timeline | None,
    confounders: Confounders,
    of_bags: np.ndarray,
) -> list[Level]:
    """Lay out the comparisons that some units allow, given each one's labels, group and time.

    ``of_bags`` has each bag's unit, or −1. The first level is of the units. Where a number or a
    series varies within groups, that compares each group with itself, and a second level compares
    the groups' means.
    """
    groups = pd.factorize(groups)[0]
    is_used = of_bags >= 0
    blocks = np.zeros(len(groups), np.int64)
    blocks[of_bags[is_used]] = confounders.blocks[is_used]
    sizes = np.bincount(groups)
    is_paired = sizes[groups] > 1
    has_two_levels = is_paired.any() and (timeline is not None or not are_classes)
    strata = pd.factorize(np.where(is_paired | has_two_levels, groups, -1 - blocks))[0]
    terms = confounders.terms(of_bags)
    first = Level(
        np.arange(len(groups)), labels, are_classes, strata, terms, labels[:, :0], timeline
    )
    first = _fitted(first, is_divisible=~is_paired)
    if not has_two_levels:
        return [first]

    group_blocks = pd.factorize(blocks[np.unique(groups, return_index=True)[1]])[0]
    # The means of small groups are noisier, in labels and values alike.
    group_blocks = _divided(group_blocks, sizes, np.ones(len(sizes), bool))
    means = averaging(groups) @ labels
    terms = confounders.terms(np.where(is_used, groups[of_bags], -1))
    second = Level(groups, means, False, group_blocks, terms, means[:, :0])
    return [first, _fitted(second, is_divisible=np.ones(len(sizes), bool))]


def _fitted(level: Level, is_divisible: np.ndarray) -> Level:
    """Find the terms that predict a level's labels, and divide its strata by that prediction."""
    if not level.terms.members:
        return level
    search = TermSearch(level.terms, level.strata, level.columns)
    search.add_simple_terms()
    search.add_terms_for(level.labels)
    predicted = centred(level.labels - search.residuals(level.labels), level.strata)
    direction = linalg.svd(predicted, full_matrices=False)[2][0]
    strata = _divided(level.strata, (predicted @ direction).round(9), is_divisible)
    return replace(level, strata=strata, columns=search.columns)


def _divided(strata: np.ndarray, keys: np.ndarray, is_divisible: np.ndarray) -> np.ndarray:
    """Cut each large stratum into runs of like keys."""
    # Equal keys share a rank, so the order of the bags plays no part.
    ranks = pd.Series(keys).groupby(strata).rank().to_numpy() - 0.5
    sizes = np.bincount(strata)[strata]
    runs = ranks * (sizes // _STRATUM_UNITS) / sizes
    return joint_codes(strata, runs.astype(np.int64) * is_divisible)


def _leading_components(columns: np.ndarray) -> np.ndarray:
    """Give the first few principal components of some centred columns, each of length 1."""
    columns = unit_length(columns)
    if columns.shape[1] <= _N_COMPONENTS:
        return columns
    # A few rounds of subspace iteration from a fixed start find those that stand out.
    components = columns @ np.random.default_rng(0).normal(size=(columns.shape[1], _N_COMPONENTS))
    for _ in range(8):
        components = orthonormal(columns @ (columns.T @ components))
    return components
