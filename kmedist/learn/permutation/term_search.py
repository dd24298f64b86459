"""Finding the terms in the covariates that explain some values, by forward selection.

A test of the points against the labels is biased by whatever the covariates do to both, and its
adjustment misses. So terms are selected for each of the two, and all are regressed out of both
(the *double selection* of Belloni, Chernozhukov and Hansen). A term that either shows is enough.
Products and thresholds are grown as in Friedman's MARS.
"""

import numpy as np
from scipy import linalg, stats

from kmedist.learn.permutation.covariate_terms import CovariateTerms, averaging

# What varies less than this between units is rounding.
MIN_DEVIATION = 1e-7
# Simple terms are taken untested while they use at most this share of the degrees of freedom.
_UNTESTED_SHARE = 0.2
# One search may use this share, and a missed term costs more than a needless one.
_SEARCHED_SHARE = 0.35
_MAX_NEEDLESS_CHANCE = 0.3
_MIN_FREEDOM = 12
_MAX_STEPS = 32
_N_SCREENED = 48


def centred(values: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Subtract from each column its mean within each stratum."""
    if not strata.any():
        return values - values.mean(axis=0)
    return values - (averaging(strata) @ values)[strata]


def orthonormal(columns: np.ndarray) -> np.ndarray:
    """Give orthonormal columns that span these."""
    if not columns.size:
        return columns[:, :0]
    vectors, sizes, _ = linalg.svd(columns, full_matrices=False, lapack_driver="gesvd")
    return vectors[:, sizes > MIN_DEVIATION * len(columns) ** 0.5]


def unit_length(columns: np.ndarray) -> np.ndarray:
    """Scale each column to length 1. One that holds only rounding becomes 0."""
    lengths = np.linalg.norm(columns, axis=0)
    return columns / np.where(lengths > MIN_DEVIATION * len(columns) ** 0.5, lengths, np.inf)


class TermSearch:
    """A growing set of ``columns`` to regress out, beside the means of the strata."""

    def __init__(self, terms: CovariateTerms, strata: np.ndarray, columns: np.ndarray) -> None:
        self._terms = terms
        self._strata = strata
        self._means = averaging(strata)
        self.columns = columns[:, :0]
        self._basis = self.columns
        self._add(columns)

    @property
    def _freedom(self) -> int:
        return len(self._strata) - self._means.shape[0] - self._basis.shape[1]

    def residuals(self, values: np.ndarray) -> np.ndarray:
        values = values - (self._means @ values)[self._strata]
        return values - self._basis @ (self._basis.T @ values)

    def add_simple_terms(self) -> None:
        """Add the main effects, and each further tier that costs few degrees of freedom."""
        room = _UNTESTED_SHARE * self._freedom
        tiers = self._terms.tiers()
        self._add(next(tiers))
        for tier in tiers:
            if self._basis.shape[1] + orthonormal(self.residuals(tier)).shape[1] <= room:
                self._add(tier)

    def add_terms_for(self, targets: np.ndarray) -> None:
        """Add the term that best explains any of some columns, until none does beyond chance."""
        min_freedom = max(_MIN_FREEDOM, (1 - _SEARCHED_SHARE) * self._freedom)
        column_sets = self._terms.column_sets()
        rests = [orthonormal(self.residuals(columns)) for columns in column_sets]
        parents = np.c_[np.ones(len(targets)), self._terms.factors]
        for _ in range(_MAX_STEPS):
            residuals = unit_length(self.residuals(targets))
            if self._freedom <= min_freedom or not residuals.any():
                return
            single, log_chance = self._best_single(parents, residuals)
            best = single
            for columns, rest in zip(column_sets, rests, strict=True):
                if 0 < rest.shape[1] <= self._freedom - min_freedom:
                    share = np.square(rest.T @ residuals).sum(axis=0).max()
                    chance = self._log_chance(share, rest.shape[1], len(column_sets))
                    if chance < log_chance:
                        best = columns
                        log_chance = chance
            if log_chance + np.log(targets.shape[1]) > np.log(_MAX_NEEDLESS_CHANCE):
                return
            added = self._add(best)
            rests = [_without(rest, added) for rest in rests]
            if best is single:
                parents = np.c_[parents, single]

    def _add(self, columns: np.ndarray) -> np.ndarray:
        """Add some columns, and return what they add to the orthonormal basis."""
        added = orthonormal(self.residuals(columns))
        self.columns = np.c_[self.columns, columns]
        self._basis = np.c_[self._basis, added]
        return added

    def _best_single(self, parents: np.ndarray, residuals: np.ndarray) -> tuple[np.ndarray, float]:
        """Find the best product of a parent with an atom or a threshold, and its log chance."""
        atoms = self._terms.atoms
        candidates = [_screened_products(parents, atoms, residuals)]
        candidates += [_thresholds(parents, ranks, residuals) for ranks in self._terms.ranks]
        columns = np.hstack(candidates)
        shares = np.square(residuals.T @ unit_length(self.residuals(columns))).max(axis=0)
        count = parents.shape[1] * atoms.shape[1]
        return columns[:, [shares.argmax()]], self._log_chance(shares.max(), 1, count)

    def _log_chance(self, share: float, width: int, count: int) -> float:
        """Bound the log chance that one of ``count`` idle terms explains this share of a column."""
        tail = stats.beta.sf(min(share, 1.0), width / 2, (self._freedom - width) / 2)
        if tail < 1e-300:
            return (self._freedom - width) / 2 * np.log(max(1 - share, 1e-30))
        return float(np.log(tail * count))


def _without(basis: np.ndarray, added: np.ndarray) -> np.ndarray:
    """Give an orthonormal basis of what is left of one, beside some other orthonormal columns."""
    overlaps = added.T @ basis
    squares, axes = np.linalg.eigh(np.eye(basis.shape[1]) - overlaps.T @ overlaps)
    is_left = squares > 1e-6
    return (basis - added @ overlaps) @ (axes[:, is_left] / np.sqrt(squares[is_left]))


def _screened_products(parents: np.ndarray, atoms: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Give the products of a parent and an atom that go most with some residuals."""
    sums = np.max([np.square((parents.T * column) @ atoms) for column in residuals.T], axis=0)
    scores = sums / (np.square(parents).T @ np.square(atoms) + MIN_DEVIATION)
    rows, columns = np.unravel_index(np.argsort(-scores.ravel())[:_N_SCREENED], scores.shape)
    return parents[:, rows] * atoms[:, columns]


def _thresholds(parents: np.ndarray, ranks: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Cut each parent off below, and above, the rank at which its cumulative sum peaks."""
    order = np.argsort(ranks, kind="stable")
    is_end = np.r_[np.diff(ranks[order]) > 0, True]
    sums = [np.cumsum((parents.T * column).T[order], axis=0)[is_end] for column in residuals.T]
    below = np.abs(sums).max(axis=0).argmax(axis=0)
    above = np.abs([each - each[-1] for each in sums]).max(axis=0).argmax(axis=0)
    cuts = ranks[order][is_end]
    return np.c_[
        parents * (ranks[:, None] <= cuts[below]), parents * (ranks[:, None] > cuts[above])
    ]
