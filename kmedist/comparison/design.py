"""The design of a comparison: what is contrasted, what is adjusted for, and what is permuted."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy import special

from kmedist.comparison.adjustment import Adjustment
from kmedist.comparison.units import Units
from kmedist.errors import DataError, listing, warn
from kmedist.model_selection.covariate_terms import Confounders, one_hot
from kmedist.model_selection.exchange import are_mixed, label_codes
from kmedist.model_selection.strata import Level, levels_of
from kmedist.model_selection.term_search import centred, orthonormal, unit_length


@dataclass(frozen=True, eq=False)
class Design:
    """The units' sides, and the levels at which those are compared.

    A *contrast* marks one side against the rest, or holds a label's ranks. Each level has the same
    contrasts as its labels, and they are numbered through all the levels.

    Attributes
    ----------
    contrasted
        The side that each contrast stands for.
    """

    sides: np.ndarray
    levels: list[Level]
    contrasted: np.ndarray
    n_paired: int

    @classmethod
    def of(cls, units: Units, adjustment: Adjustment, side_names: list[str]) -> Self:
        contrasted = np.arange(len(side_names))[len(side_names) == 2 :]
        contrasts = (units.sides[:, None] == contrasted).astype(np.float64)
        if units.ranks is not None:
            contrasts = units.ranks[:, None]
        confounders = adjustment.confounders
        of_bags = units.of_bags
        if of_bags is None:
            of_bags = np.arange(len(units))
            confounders = Confounders([], np.zeros_like(of_bags), [])
        timeline = adjustment.timeline_of(of_bags)
        are_classes = units.ranks is None
        levels = levels_of(contrasts, are_classes, units.groups, timeline, confounders, of_bags)
        levels = _testable(levels, has_covariates=bool(confounders.members))

        is_free = np.any([level.observed.any(axis=0) for level in levels], axis=0)
        if not is_free.all():
            bound = [side_names[side] for side in contrasted[~is_free]]
            warn(
                "confounded",
                f"The covariates tell which bags are {listing(bound)}, so those are not compared.",
            )
        levels = [replace(level, labels=level.labels[:, is_free]) for level in levels]
        n_paired = int((np.bincount(units.groups) > 1).sum())
        return cls(units.sides, levels, np.tile(contrasted[is_free], len(levels)), n_paired)

    def adjusted_for(self, features: np.ndarray) -> Self:
        """Also remove what the covariates, or time, do to some (units, k) features."""
        levels = [level.adjusted_for(features) for level in self.levels]
        levels = _testable(levels, has_covariates=True)
        levels = [level.whitened_for(features, level.labels) for level in levels]
        n_contrasts = len(levels) * levels[0].labels.shape[1]
        return replace(self, levels=levels, contrasted=self.contrasted[:n_contrasts])

    def __len__(self) -> int:
        return len(self.sides)

    @property
    def strata(self) -> np.ndarray:
        """For each unit, the set within which its label is permuted at the first level."""
        return self.levels[0].strata[self.levels[0].rows]

    @property
    def is_in_time(self) -> bool:
        return self.levels[0].timeline is not None

    @property
    def is_adjusted(self) -> bool:
        return any(level.strata.any() or level.basis.shape[1] for level in self.levels)

    @property
    def idle_share(self) -> float:
        """The share of the units that tell nothing, as each of their strata has a single label."""
        tell = [
            are_mixed(label_codes(level.labels), level.strata)[level.strata[level.rows]]
            for level in self.levels
        ]
        return float(1 - np.any(tell, axis=0).mean())

    def side_and_rest(
        self, values: np.ndarray, contrast: int, among: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The adjusted means of some (units, k) values on a contrast's side, and on the others.

        ``among`` marks the units that have values. The means are NaN if those cannot tell.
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
        side, rest = (labels[mask].mean() - labels.mean() for mask in (is_on_side, ~is_on_side))
        means = values.mean(axis=0)
        return means + side * slopes, means + rest * slopes

    @property
    def least_pvalue(self) -> float:
        """The share of all the permutations that no test could tell from the true labels."""
        return min(map(_least_pvalue, self.levels))


def _least_pvalue(level: Level) -> float:
    counts = (one_hot(level.strata).T @ one_hot(label_codes(level.labels))).toarray()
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
            "one class does, or they are too many for so few bags. Leave one out."
        )
    raise DataError(
        f"With {n_units} independent bags, groups or rows, no p-value could be small: they are "
        "too few. Give four or more on each side, or six pairs."
    )
