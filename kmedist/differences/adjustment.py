"""Covariates as columns to regress out, and as cells of bags that may exchange their labels."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.preprocessing import SplineTransformer

from kmedist.differences.cohort import Cohort
from kmedist.machines.stack.covariate_coding import Covariate

# Cells with so many groups on average are permuted within. Matched pairs are cells of text.
_FEWEST_IN_TEXT_CELLS = 2
_FEWEST_IN_NUMBER_CELLS = 5
_FEWEST_FOR_A_CURVE = 20
_MOST_KNOTS = 12


@dataclass(frozen=True, eq=False)
class Adjustment:
    """``columns`` has a row for each bag. ``cells`` codes the bags whose covariates are equal.

    ``cells`` is None if too few bags share theirs.
    """

    columns: sparse.csr_array
    cells: np.ndarray | None

    @classmethod
    def of(cls, cohort: Cohort) -> Self:
        n_groups = cohort.groups.max() + 1
        blocks = [sparse.csr_array((len(cohort), 0))]
        cells = np.zeros(len(cohort), np.int64)
        fewest = _FEWEST_IN_TEXT_CELLS
        for name, column in cohort.covariates.items():
            covariate = Covariate.fit(str(name), column, False, keeps_all_levels=True)
            values = covariate.values_of(column, cohort.ids)
            if covariate.levels is None:
                blocks.append(sparse.csr_array(_curves(values, n_groups)))
                fewest = _FEWEST_IN_NUMBER_CELLS
            else:
                blocks.append(one_hot(values.astype(np.int64)))
            codes, distinct = pd.factorize(values, use_na_sentinel=False)
            cells = pd.factorize(cells * len(distinct) + codes)[0]
        is_within_groups = len(pd.unique(cohort.groups * (cells.max() + 1) + cells)) > n_groups
        are_usable = not is_within_groups and (cells.max() + 1) * fewest <= n_groups
        return cls(sparse.hstack(blocks, format="csr"), cells if are_usable else None)


def one_hot(codes: np.ndarray) -> sparse.csr_array:
    """A row for each code, with a 1 in its column. A negative code has none."""
    rows = np.flatnonzero(codes >= 0)
    shape = (len(codes), codes.max() + 1)
    return sparse.csr_array((np.ones(len(rows)), (rows, codes[rows])), shape)


def _curves(values: np.ndarray, n_groups: int) -> np.ndarray:
    """A standardised number, a mark of its gaps, and splines of its rank if groups allow them."""
    is_gap = np.isnan(values)
    columns = np.c_[np.where(is_gap, 0, values), is_gap]
    if n_groups < _FEWEST_FOR_A_CURVE or len(np.unique(columns[:, 0])) < 3:
        return columns
    ranks = pd.Series(columns[:, 0]).rank(pct=True).to_numpy()
    n_knots = min(_MOST_KNOTS, int(n_groups ** (1 / 3)))
    return np.c_[columns, SplineTransformer(n_knots, degree=2).fit_transform(ranks[:, None])]
