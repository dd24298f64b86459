"""The problem that every solver solves, and what a solution reports."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from kmedist.constant_arrays import scaled
from kmedist.solvers.losses import Loss, loss_named
from kmedist.solvers.passes import Curvature
from kmedist.solvers.terms import Terms


@dataclass(frozen=True, eq=False)
class Problem:
    """Minimise ½‖w‖² + Σ costs_k loss(margins_k − signs_k t_k) + bias_cost · b.

    The terms t follow from the rows' scores Xw + b. A row with no cost is left out of training,
    yet still gets a score: that is how folds share a matrix.
    """

    signs: np.ndarray
    costs: np.ndarray
    margins: float | np.ndarray = 1.0
    loss: Loss = field(default_factory=lambda: loss_named("hinge"))
    terms: Terms = field(default_factory=Terms)
    bias_cost: float = 0.0

    @property
    def n_rows(self) -> int:
        return self.terms.count_rows(len(self.signs))

    def times(self, c: float) -> Self:
        """The same problem with its costs multiplied."""
        return replace(self, costs=scaled(self.costs, c))

    def spelled_out(self) -> Self:
        """The same problem in arrays of float64, as compiled loops take them."""
        signs = np.ascontiguousarray(self.signs, np.float64)
        return replace(self, signs=signs, costs=np.ascontiguousarray(self.costs))

    def on_rows(self, rows: np.ndarray) -> Self:
        """The same problem with only some rows. Its terms must be by row."""

        def taken(values: np.ndarray) -> np.ndarray:
            return values.reshape(-1, self.n_rows)[:, rows].ravel()

        margins = taken(self.margins) if isinstance(self.margins, np.ndarray) else self.margins
        return replace(self, signs=taken(self.signs), costs=taken(self.costs), margins=margins)

    def slacks(self, scores: np.ndarray) -> np.ndarray:
        slacks = self.signs * self.terms.from_scores(scores)
        return np.subtract(self.margins, slacks, out=slacks)

    def total_loss(self, scores: np.ndarray) -> float:
        return float(self.costs @ self.loss.value(self.slacks(scores)))

    def objective(self, squared_norm: float, scores: np.ndarray, bias: float) -> float:
        return squared_norm / 2 + self.total_loss(scores) + self.bias_cost * bias

    def row_coefficients(self, duals: np.ndarray) -> np.ndarray:
        """The coefficients with which the rows sum to w."""
        return self.terms.to_rows(duals * self.signs)

    def balanced(self, duals: np.ndarray) -> np.ndarray:
        """Shrink the heavier side's duals until Σ α y = bias_cost.

        Only there is the dual objective a bound.
        """
        excess = duals @ self.signs - self.bias_cost if self.terms.has_bias else 0.0
        is_heavier = self.signs * excess > 0
        mass = duals @ is_heavier
        if not mass:
            return duals
        return np.where(is_heavier, duals * (1 - abs(excess) / mass), duals)

    def gap(self, primal: float, dual: float) -> float:
        """A bound on the primal objective's excess over the optimum, as a share of it."""
        if primal - dual <= 1e-15 * self.costs.max(initial=0):
            return 0.0
        if primal * dual > 0:
            return float((primal - dual) / min(abs(primal), abs(dual)))
        return float("inf")


@dataclass(frozen=True, eq=False)
class Solution:
    """A solver's result. ``scores`` are the rows', and include the intercept.

    ``gap`` bounds the relative excess of ``objective`` over the optimum, and ``earlier_gaps`` has
    one for each iteration. ``constant_hessian`` holds the costs and the curvature of a loss whose
    Hessian can be used again at another C.
    """

    coef: np.ndarray | None
    intercept: float
    duals: np.ndarray
    scores: np.ndarray
    objective: float
    gap: float
    n_iter: int
    earlier_gaps: tuple[float, ...] = ()
    constant_hessian: tuple[np.ndarray, Curvature] | None = None
