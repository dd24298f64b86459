"""The problem that every solver solves, and what a solution reports."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from kmedist.solvers import losses
from kmedist.solvers.terms import Terms


@dataclass(frozen=True, eq=False)
class Problem:
    """Minimise ½‖w‖² + Σ costs_k loss(margins_k − signs_k t_k) + bias_cost · b, with t the terms of Xw + b.

    A row with no cost is left out of training, yet still gets a score: that is how folds share a matrix.
    """

    signs: np.ndarray
    costs: np.ndarray
    margins: Any = 1.0
    loss: str = "hinge"
    terms: Terms = field(default_factory=Terms)
    bias_cost: float = 0.0

    def times(self, c: float) -> Self:
        return replace(self, costs=c * self.costs)

    def slacks(self, scores: np.ndarray) -> np.ndarray:
        return self.margins - self.signs * self.terms.of(scores)

    def total_loss(self, scores: np.ndarray) -> float:
        return float(self.costs @ losses.value(self.loss, self.slacks(scores)))

    def objective(self, squared_norm: float, scores: np.ndarray, bias: float) -> float:
        return squared_norm / 2 + self.total_loss(scores) + self.bias_cost * bias

    def row_coefficients(self, duals: np.ndarray) -> np.ndarray:
        """w is the rows' sum with these."""
        return self.terms.to_rows(duals * self.signs)

    def balanced(self, duals: np.ndarray) -> np.ndarray:
        """Shrink the heavier side's duals until Σ α y = bias_cost. Only there is the dual objective a bound."""
        excess = duals @ self.signs - self.bias_cost if self.terms.has_bias else 0.0
        heavier = self.signs * excess > 0
        mass = duals @ heavier
        return np.where(heavier, duals * (1 - abs(excess) / mass), duals) if mass else duals

    def gap(self, primal: float, dual: float) -> float:
        """A bound on the primal objective's excess over the optimum, as a share of it."""
        if primal - dual <= 1e-15 * self.costs.max(initial=0):
            return 0.0
        return (
            float((primal - dual) / min(abs(primal), abs(dual)))
            if primal * dual > 0
            else float("inf")
        )


@dataclass(frozen=True, eq=False)
class Solution:
    """``scores`` include the intercept. ``gap`` bounds the relative excess of ``objective`` over the optimum.

    ``memo`` is whatever the solver can use again at another C. ``earlier_gaps`` has one for each iteration.
    """

    coef: np.ndarray | None
    intercept: float
    duals: np.ndarray
    scores: np.ndarray
    objective: float
    gap: float
    n_iter: int
    memo: Any = None
    earlier_gaps: tuple[float, ...] = ()
