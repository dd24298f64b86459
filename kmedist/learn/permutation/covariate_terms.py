"""Covariates as a test adjusts for them: blocks of equal values, and terms to regress out."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse

from kmedist.data.covariate_coding import Covariate
from kmedist.data.covariates import row_products
from kmedist.learn.permutation.exchange import are_mixed, joint_codes

# Blocks of all the covariates at once need so many groups on average: of text alone, as matched
# pairs are, and with numbers.
_MIN_IN_TEXT_BLOCKS = 2
_MIN_IN_NUMBER_BLOCKS = 5
# Otherwise a further covariate divides the blocks only while they keep so many.
_MIN_IN_DIVIDED_BLOCKS = 8
_MAX_INTERACTING_LEVELS = 128
_MAX_SET_COLUMNS = 1024
_MAX_PRODUCT_FACTORS = 32
_N_HINGES = 7
_CURVE_WIDTHS = (4, 10, 24)


class CovariateTerm(NamedTuple):
    """One covariate's columns, with a row for each unit.

    ``plain`` has a number itself, or the one-hot levels of text. ``smooth`` adds a number's first
    curves and cycles, and ``fine`` has sets of further ones. Text has no ``ranks``.
    """

    plain: np.ndarray
    smooth: np.ndarray
    fine: list[np.ndarray]
    ranks: np.ndarray | None


@dataclass(frozen=True, eq=False)
class CovariateTerms:
    """The ways in which the covariates may act on some units, from the simplest on."""

    members: list[CovariateTerm]
    n_units: int

    @cached_property
    def _narrow(self) -> list[CovariateTerm]:
        return [term for term in self.members if term.plain.shape[1] <= _MAX_INTERACTING_LEVELS]

    def tiers(self) -> Iterator[np.ndarray]:
        """Yield the main effects, then their simplest curves, then the products of pairs."""
        yield self._joined([term.plain for term in self.members])
        yield self._joined([term.smooth for term in self.members if term.ranks is not None])
        yield self._joined(_within_limit(self._products()))

    def _products(self) -> Iterator[np.ndarray]:
        return (row_products(a.plain, b.plain) for a, b in combinations(self._narrow, 2))

    def column_sets(self) -> list[np.ndarray]:
        """List sets of columns that may matter together, though none stands out alone."""
        pairs = combinations(self._narrow, 2)
        return [
            *_within_limit(columns for term in self.members for columns in term.fine),
            *_within_limit(self._products()),
            *_within_limit(row_products(a.smooth, b.smooth) for a, b in pairs),
        ]

    @cached_property
    def factors(self) -> np.ndarray:
        """The columns by which others are multiplied to begin with."""
        products = _within_limit(self._products(), _MAX_PRODUCT_FACTORS)
        return self._joined([*(term.plain for term in self._narrow), *products])

    @cached_property
    def atoms(self) -> np.ndarray:
        """The single columns that products are built from: smooth ones, and hinges."""
        knots = np.arange(1, _N_HINGES + 1) / (_N_HINGES + 1)
        distances = [ranks[:, None] - knots for ranks in self.ranks]
        hinges = [np.maximum(sign * distance, 0) for distance in distances for sign in (1, -1)]
        return self._joined([*(term.smooth for term in self._narrow), *hinges])

    @property
    def ranks(self) -> list[np.ndarray]:
        """The numbers' ranks, at any of which there may be a threshold."""
        return [term.ranks for term in self.members if term.ranks is not None]

    def _joined(self, column_sets: list[np.ndarray]) -> np.ndarray:
        return np.hstack([np.zeros((self.n_units, 0)), *column_sets])


@dataclass(frozen=True, eq=False)
class Confounders:
    """Each covariate with its values for the bags, and the bags' *blocks*.

    Within a block, the covariates that are listed in ``in_blocks`` are equal. No group lies in two.
    """

    members: list[tuple[Covariate, np.ndarray]]
    blocks: np.ndarray
    in_blocks: list[int]

    @classmethod
    def from_table(cls, table: pd.DataFrame, ids: np.ndarray, groups: np.ndarray) -> Self:
        """Read a column for each covariate. ``groups`` has a code from 0 for each bag."""
        members = []
        for name, column in table.items():
            covariate = Covariate.fit(str(name), column, False, keeps_all_levels=True)
            members.append((covariate, covariate.values_of(column, ids)))
        return cls(members, *_blocks_of(members, groups))

    @property
    def are_exact(self) -> bool:
        """Whether the blocks alone adjust for every covariate."""
        return len(self.in_blocks) == len(self.members)

    def terms(self, units: np.ndarray) -> CovariateTerms:
        """Average the covariates' columns over each unit's bags. A bag of unit −1 is left out."""
        n_units = int(units.max()) + 1
        if self.are_exact:
            return CovariateTerms([], n_units)
        is_used = units >= 0
        means = averaging(units[is_used])
        terms = [
            _term_of(covariate, values[is_used], means)
            for i, (covariate, values) in enumerate(self.members)
            if i not in self.in_blocks or len(covariate.levels or ()) <= _MAX_INTERACTING_LEVELS
        ]
        return CovariateTerms(terms, n_units)

    def neighbourhoods(self, count: int) -> np.ndarray:
        """Divide the blocks by the other covariates' values, into about ``count`` sets in all."""
        sets = self.blocks
        others = [member for i, member in enumerate(self.members) if i not in self.in_blocks]
        for done, (covariate, values) in enumerate(others):
            n_parts = round((count / (sets.max() + 1)) ** (1 / (len(others) - done)))
            if covariate.quantiles:
                parts = (covariate.ranks_of(values) * max(n_parts, 1)).astype(np.int64)
            else:
                parts = _codes(values)
            if parts.max() < 2 * n_parts:
                sets = joint_codes(sets, parts)
        return sets


def one_hot(codes: np.ndarray) -> sparse.csr_array:
    """Give a row for each code, with a 1 in its column. A negative code has none."""
    rows = np.flatnonzero(codes >= 0)
    shape = (len(codes), codes.max() + 1)
    return sparse.csr_array((np.ones(len(rows)), (rows, codes[rows])), shape)


def averaging(codes: np.ndarray) -> sparse.csc_array:
    """Give the matrix that takes the mean of the rows of each code. A negative code has none."""
    is_used = codes >= 0
    counts = np.bincount(codes[is_used])
    entries = (1 / counts[codes[is_used]], codes[is_used], np.r_[0, np.cumsum(is_used)])
    return sparse.csc_array(entries, (len(counts), len(codes)))


def _codes(values: np.ndarray) -> np.ndarray:
    return pd.factorize(values, use_na_sentinel=False)[0]


def _blocks_of(
    members: list[tuple[Covariate, np.ndarray]], groups: np.ndarray
) -> tuple[np.ndarray, list[int]]:
    """Make blocks of all the covariates if enough groups share them, or else of a few."""
    n_groups = groups.max() + 1
    codes = [_codes(values) for _, values in members]
    usable = [i for i, own in enumerate(codes) if not are_mixed(own, groups).any()]
    usable.sort(key=lambda i: -codes[i].max())
    blocks = np.zeros(len(groups), np.int64)
    finest = blocks
    for i in usable:
        finest = joint_codes(finest, codes[i])
    is_text = [covariate.levels is not None for covariate, _ in members]
    min_groups = _MIN_IN_TEXT_BLOCKS if all(is_text) else _MIN_IN_NUMBER_BLOCKS
    if len(usable) == len(members) and (finest.max() + 1) * min_groups <= n_groups:
        return finest, usable

    chosen: list[int] = []
    for i in usable:
        finer = joint_codes(blocks, codes[i])
        are_large = (finer.max() + 1) * _MIN_IN_DIVIDED_BLOCKS <= n_groups
        # The levels of text cost as much to regress out, so the finest is a block in any case.
        is_first_name = not chosen and (is_text[i] or _are_matched_sets(codes[i], groups))
        if are_large or is_first_name or finer.max() == blocks.max():
            blocks = finer
            chosen.append(i)
    return blocks, chosen


def _are_matched_sets(codes: np.ndarray, groups: np.ndarray) -> bool:
    """Tell whether numbers name sets, as of pairs: nearly all are shared by equally many groups."""
    counts = np.bincount(codes[np.unique(groups, return_index=True)[1]])
    usual = np.median(counts)
    return bool(usual > 1 and np.mean(counts == usual) > 0.8)


def _term_of(covariate: Covariate, values: np.ndarray, means: sparse.csc_array) -> CovariateTerm:
    if not covariate.quantiles:
        levels = (means @ one_hot(_codes(values))).toarray()
        return CovariateTerm(levels, levels, [], None)
    columns = means @ covariate.columns(values)
    ranks = means @ covariate.ranks_of(values)
    cosines = np.cos(np.pi * np.outer(ranks, np.arange(1, max(_CURVE_WIDTHS) + 1)))
    fine = [cosines[:, :width] for width in _CURVE_WIDTHS]
    fine += [means @ covariate.waves(values, period, 3) for period in covariate.periods]
    if covariate.codes:
        fine.append((means @ one_hot(_codes(values))).toarray())
    # The columns end in the marks of gaps and outliers.
    n_marks = covariate.has_gaps + bool(covariate.outliers)
    plain = np.c_[columns[:, 0], columns[:, columns.shape[1] - n_marks :]]
    return CovariateTerm(plain, np.c_[columns, columns[:, 1] ** 2, cosines[:, 2]], fine, ranks)


def _within_limit(
    column_sets: Iterator[np.ndarray], room: int = _MAX_SET_COLUMNS
) -> list[np.ndarray]:
    """Keep those sets of columns that fit within a limited width, in their order."""
    kept = []
    for columns in column_sets:
        if columns.shape[1] <= room:
            kept.append(columns)
            room -= columns.shape[1]
    return kept
