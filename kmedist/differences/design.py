"""The design of a comparison: what is contrasted, what is adjusted for, and what is permuted."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from scipy import linalg, special

from kmedist.differences.adjustment import Adjustment, one_hot
from kmedist.differences.units import Units
from kmedist.errors import DataError, listing, warn

# Where no two units have the same covariates, so many of like expected labels exchange theirs.
_STRATUM_UNITS = 8
# What varies less than this between units is rounding.
_LEAST_DEVIATION = 1e-7


@dataclass(frozen=True, eq=False)
class Design:
    """Labels are permuted within *strata*: a paired group, or units with like covariates.

    Attributes
    ----------
    contrasts
        (units, contrasts): each marks one side against the rest, or holds a label's ranks.
    contrasted
        The side that each contrast stands for.
    basis
        Orthonormal columns that span the covariates within the strata.
    """

    sides: np.ndarray
    contrasts: np.ndarray
    contrasted: np.ndarray
    strata: np.ndarray
    basis: np.ndarray
    n_paired: int

    @classmethod
    def of(cls, units: Units, adjustment: Adjustment, side_names: list[str]) -> Self:
        contrasted = np.arange(len(side_names))[len(side_names) == 2 :]
        contrasts = (units.sides[:, None] == contrasted).astype(np.float64)
        if units.ranks is not None:
            contrasts = units.ranks[:, None]
        columns, cells = _covariates_of(units, adjustment)
        if cells is None:
            cells = _cells_of_like_labels(contrasts, columns)
        is_paired = np.bincount(units.groups)[units.groups] > 1
        strata = pd.factorize(np.where(is_paired, units.groups, -1 - cells))[0]
        basis = _orthonormal(_centred(columns, strata))
        n_paired = len(np.unique(units.groups[is_paired]))
        design = cls(units.sides, contrasts, contrasted, strata, basis, n_paired)

        is_free = design.standardised(contrasts).any(axis=0)
        if design.freedom < 2 or not is_free.any():
            raise _refusal(design, has_covariates=columns.shape[1] > 0)
        if not is_free.all():
            bound = [side_names[side] for side in contrasted[~is_free]]
            warn(
                "confounded",
                f"The covariates tell which bags are {listing(bound)}, so those are not compared.",
            )
        return replace(design, contrasts=contrasts[:, is_free], contrasted=contrasted[is_free])

    def __len__(self) -> int:
        return len(self.sides)

    @property
    def freedom(self) -> int:
        """The degrees of freedom that strata and covariates leave."""
        return len(self) - (self.strata.max() + 1) - self.basis.shape[1]

    @property
    def is_adjusted(self) -> bool:
        return bool(self.strata.any() or self.basis.shape[1])

    @property
    def idle_share(self) -> float:
        """The share of the units that tell nothing, as their stratum has a single label."""
        varying = np.abs(_centred(self.contrasts, self.strata)).sum(axis=1)
        return float(np.mean(np.bincount(self.strata, varying)[self.strata] < _LEAST_DEVIATION))

    def residuals(self, values: np.ndarray) -> np.ndarray:
        centred = _centred(values, self.strata)
        return centred - self.basis @ (self.basis.T @ centred)

    def standardised(self, values: np.ndarray) -> np.ndarray:
        """Residuals of length 1, whose products are partial correlations. A constant's are 0."""
        residuals = self.residuals(values)
        lengths = np.linalg.norm(residuals, axis=0)
        return residuals / np.where(lengths > _LEAST_DEVIATION * len(self) ** 0.5, lengths, np.inf)

    @cached_property
    def observed(self) -> np.ndarray:
        return self.standardised(self.contrasts)

    def permuted(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """The standardised contrasts under some permutations, as (units, count, contrasts)."""
        by_stratum = np.argsort(self.strata, kind="stable")
        orders = np.empty((len(self), count), np.int64)
        orders[by_stratum] = np.argsort(self.strata + rng.random((count, len(self))), axis=1).T
        shuffled = self.contrasts[orders]
        return self.standardised(shuffled.reshape(len(self), -1)).reshape(shuffled.shape)

    def side_and_rest(
        self, values: np.ndarray, contrast: int, among: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The adjusted means of some (units, k) values on a contrast's side, and on the others.

        ``among`` marks the units that have values. The means are NaN if those cannot tell.
        """
        if among is not None and not among.all():
            return self._among(among).side_and_rest(values[among], contrast)
        is_on_side = self.sides == self.contrasted[contrast]
        if len(np.unique(is_on_side)) < 2:
            return np.full(values.shape[1], np.nan), np.full(values.shape[1], np.nan)
        labels = is_on_side.astype(np.float64)
        residuals = self.standardised(labels[:, None])[:, 0]
        if not residuals.any():
            # No stratum spans both halves of a numeric label, so its trend has to stand in.
            labels = self.contrasts[:, contrast]
            residuals = self.observed[:, contrast]
        slopes = residuals @ values / (residuals @ labels or np.nan)
        side, rest = (labels[mask].mean() - labels.mean() for mask in (is_on_side, ~is_on_side))
        means = values.mean(axis=0)
        return means + side * slopes, means + rest * slopes

    def _among(self, is_kept: np.ndarray) -> Self:
        strata = pd.factorize(self.strata[is_kept])[0]
        basis = self.basis[is_kept]
        if len(basis):
            basis = _orthonormal(_centred(basis, strata))
        sides = self.sides[is_kept]
        contrasts = self.contrasts[is_kept]
        return replace(self, sides=sides, contrasts=contrasts, strata=strata, basis=basis)

    @property
    def least_pvalue(self) -> float:
        """The share of all the permutations that no test could tell from the true labels."""
        labels = np.unique(self.contrasts, axis=0, return_inverse=True)[1].ravel()
        counts = (one_hot(self.strata).T @ one_hot(labels)).toarray()
        log_orders = (
            special.gammaln(counts.sum(axis=1) + 1).sum() - special.gammaln(counts + 1).sum()
        )
        mixed = counts[(counts > 0).sum(axis=1) > 1]
        # Where every stratum has as many of the one side as of the other, the two can trade places.
        n_ties = 2 if np.array_equal(mixed, mixed[:, ::-1]) else 1
        return min(1.0, n_ties * float(np.exp(-log_orders)))


def _covariates_of(units: Units, adjustment: Adjustment) -> tuple[np.ndarray, np.ndarray | None]:
    """The mean of each unit's bags' covariates, and its cell if there are cells."""
    if units.of_bags is None:
        return np.zeros((len(units), 0)), np.zeros(len(units), np.int64)
    members = one_hot(units.of_bags).T
    columns = (members @ adjustment.columns).toarray() / members.sum(axis=1)[:, None]
    if adjustment.cells is None and columns.shape[1]:
        return columns, None
    cells = np.zeros(len(units), np.int64)
    if adjustment.cells is not None:
        is_used = units.of_bags >= 0
        cells[units.of_bags[is_used]] = adjustment.cells[is_used]
    return columns, cells


def _cells_of_like_labels(contrasts: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Runs of units whose covariates predict about the same label."""
    basis = _orthonormal(columns - columns.mean(axis=0))
    n_cells = len(columns) // _STRATUM_UNITS
    if not basis.shape[1] or n_cells < 2:
        return np.zeros(len(columns), np.int64)
    directions, _, _ = linalg.svd(basis.T @ contrasts, full_matrices=False)
    # Equal predictions share a rank, so the order of the bags plays no part.
    ranks = pd.Series((basis @ directions[:, 0]).round(9)).rank().to_numpy() - 0.5
    return (ranks * n_cells / len(ranks)).astype(np.int64)


def _centred(values: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Columns less their means within each stratum."""
    if not strata.any():
        return values - values.mean(axis=0)
    means = one_hot(strata).T @ values / np.bincount(strata)[:, None]
    return values - means[strata]


def _orthonormal(columns: np.ndarray) -> np.ndarray:
    if not columns.shape[1]:
        return columns
    vectors, sizes, _ = linalg.svd(columns, full_matrices=False)
    return vectors[:, sizes > _LEAST_DEVIATION * len(columns) ** 0.5]


def _refusal(design: Design, has_covariates: bool) -> DataError:
    if has_covariates and len(design) > 3:
        return DataError(
            "The covariates leave nothing to compare: they tell each bag's label, as a batch with "
            "one class does, or they are too many for so few bags. Leave one out."
        )
    return DataError(
        f"With {len(design)} independent bags, groups or rows, no p-value could be small: they are "
        "too few. Give four or more on each side, or six pairs."
    )
