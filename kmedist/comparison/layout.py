"""Laying a cohort out for testing: its units, their design, and its bags at matched sizes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from kmedist.comparison.cohort import Cohort
from kmedist.comparison.design import Adjustment, PermutationDesign
from kmedist.comparison.multiple_testing import ALPHA
from kmedist.comparison.size_matching import with_matched_sizes
from kmedist.comparison.units import MAX_UNITS, Units
from kmedist.data import Distributions
from kmedist.errors import warn

_MIN_UNITS = 128
# The units' tallies are held in every task, and then on the client.
_MAX_TALLIED_VALUES = 2**22


@dataclass(frozen=True, eq=False)
class Layout:
    """How a cohort is tested. ``thinned`` has its parts, if they were thinned to match in size."""

    cohort: Cohort
    adjustment: Adjustment
    units: Units
    design: PermutationDesign
    thinned: list[Distributions] | None

    @classmethod
    def from_cohort(cls, cohort: Cohort, width: int, n_permutations: int, seed: int) -> Self:
        """Make units for ``width`` tallies each, and refuse a design that cannot work."""
        adjustment = Adjustment.from_cohort(cohort)
        max_units = int(np.clip(_MAX_TALLIED_VALUES // width, _MIN_UNITS, MAX_UNITS))
        units = adjustment.units(cohort, max_units, seed)
        design = PermutationDesign.from_units(units, adjustment, cohort)
        _warn_of_too_few(design, n_permutations)
        thinned = None
        if not cohort.is_batched:
            # Whole groups are matched first, and then each group's own visits.
            units = units.with_matched_replicates(design.strata, seed)
            thinned = with_matched_sizes(cohort, list(map(units.at_bags, design.strata)), seed)
        return cls(cohort, adjustment, units, design, thinned)

    @property
    def tested_parts(self) -> Sequence[Distributions]:
        return self.thinned or self.cohort.parts

    @property
    def units_of_rows(self) -> Units:
        """The units without any empty bags of events, whose one row is padding."""
        if not self.cohort.events:
            return self.units
        assert self.units.of_bags is not None
        return replace(self.units, of_bags=np.where(self.cohort.sizes > 0, self.units.of_bags, -1))

    def without_empty_batches(self, n_points: np.ndarray) -> Self:
        """Drop any batches of rows that a pass found to have no points."""
        if not self.cohort.is_batched or n_points.all():
            return self
        units = self.units.without_empty_batches(n_points)
        design = PermutationDesign.from_units(units, self.adjustment, self.cohort)
        return replace(self, units=units, design=design)


def _warn_of_too_few(design: PermutationDesign, n_permutations: int) -> None:
    """Warn if there are too few units or permutations for any finding to be significant."""
    if design.least_pvalue > ALPHA:
        warn(
            "too-few",
            f"There are too few bags or groups for any p-value to be small: with these "
            f"{len(design)}, none can be below {design.least_pvalue:.2g}, however large the "
            "difference. Four on each side, or six pairs, can reach 0.05.",
        )
    elif 1 / (n_permutations + 1) > ALPHA:
        warn(
            "too-few",
            f"With {n_permutations} permutations no p-value can be below "
            f"{1 / (n_permutations + 1):.2g}. Use more, such as 999.",
        )
