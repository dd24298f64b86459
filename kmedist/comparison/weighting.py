"""Comparing units of unequal precision, by weighted least squares.

A unit's mean over a few cells of some type is noisy, and a unit with none has no mean at all.
Labels are still permuted among all the units, and each permutation is weighted anew.
"""

import numpy as np
from scipy import sparse

from kmedist.learn.permutation.covariate_terms import averaging
from kmedist.learn.permutation.strata import Level
from kmedist.learn.permutation.term_search import orthonormal, unit_length

_MIN_FREEDOM = 2


class WeightedLevel:
    """A ``level`` whose units count by their ``precisions``, or all alike if those are None.

    Attributes
    ----------
    freedom, n_rows
        The degrees of freedom, and the number of rows that count at all.
    observed : ndarray of shape (rows, contrasts)
        The true labels' residuals, of length 1.
    """

    def __init__(self, level: Level, precisions: np.ndarray | None) -> None:
        self._level = level
        self._roots: np.ndarray | None = None
        self.freedom = level.freedom
        self.n_rows = len(level.strata)
        if precisions is not None:
            self._weigh(averaging(level.rows) @ precisions)
        self.observed = self.reweighed(level.observed)

    def _weigh(self, precisions: np.ndarray) -> None:
        strata = self._level.strata
        totals = np.bincount(strata, precisions)
        shares = precisions / totals[strata].clip(1e-300)
        self._means = sparse.csr_array((shares, (strata, np.arange(len(strata)))))
        self._roots = np.sqrt(precisions / precisions.max(initial=1e-300))[:, None]
        self._basis = orthonormal(self._roots * self._centred(self._level.basis))
        self.n_rows = int(np.count_nonzero(precisions))
        self.freedom = self.n_rows - int(np.count_nonzero(totals)) - self._basis.shape[1]
        if self.freedom < _MIN_FREEDOM:
            # Every correlation would be perfect, so none is taken.
            self._roots[:] = 0
            self.freedom = _MIN_FREEDOM

    def _centred(self, values: np.ndarray) -> np.ndarray:
        return values - (self._means @ values)[self._level.strata]

    def standardised(self, features: np.ndarray) -> np.ndarray:
        """Give (units, k) features' residuals, of length 1. Products are partial correlations."""
        return self.reweighed(self._level.standardised(features))

    def reweighed(self, residuals: np.ndarray) -> np.ndarray:
        """Turn the level's own residuals, as (rows, ...), into those of the weighted regression."""
        if self._roots is None:
            return residuals
        values = self._roots * self._centred(residuals.reshape(len(residuals), -1))
        values -= self._basis @ (self._basis.T @ values)
        return unit_length(values).reshape(residuals.shape)
