"""The optimisation problem that every solver takes, and the solution that it gives."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from kmedist.data.bag_table import scaled
from kmedist.solvers.losses import Loss, loss_named
from kmedist.solvers.queries import Curvature
from kmedist.solvers.terms import ScoreTerms


@dataclass(frozen=True, eq=False)
class Problem:
    """Minimise ½‖w‖² + Σ costs_k loss(margins_k − signs_k t_k) + bias_cost · b over w and b.

    ``terms`` maps the rows' scores Xw + b to the terms t. ``signs`` and ``costs`` are (terms,), and
    ``margins`` is that or one number. A row with no cost is left out of training, yet still gets a
    score, which is how the folds of a cross-validation share one matrix. Only the one-class machine
    has a ``bias_cost``.
    """

    signs: np.ndarray
    costs: np.ndarray
    margins: float | np.ndarray = 1.0
    loss: Loss = field(default_factory=lambda: loss_named("hinge"))
    terms: ScoreTerms = field(default_factory=ScoreTerms)
    bias_cost: float = 0.0

    @property
    def n_rows(self) -> int:
        return self.terms.count_rows(len(self.signs))

    def with_c(self, c: float) -> Self:
        """Multiply the costs by the regularisation parameter C."""
        return replace(self, costs=scaled(self.costs, c))

    def as_float64(self) -> Self:
        """Copy the signs and costs into contiguous arrays, as the compiled loops need."""
        signs = np.ascontiguousarray(self.signs, np.float64)
        return replace(self, signs=signs, costs=np.ascontiguousarray(self.costs))

    def on_rows(self, rows: np.ndarray) -> Self:
        """Restrict the problem to the rows at some positions. Needs ``terms.are_by_row``."""

        def taken(values: np.ndarray) -> np.ndarray:
            return values.reshape(-1, self.n_rows)[:, rows].ravel()

        margins = taken(self.margins) if isinstance(self.margins, np.ndarray) else self.margins
        return replace(self, signs=taken(self.signs), costs=taken(self.costs), margins=margins)

    def slacks(self, scores: np.ndarray) -> np.ndarray:
        """Compute each term's margin less its signed value, from the (rows,) scores."""
        slacks = self.signs * self.terms.from_scores(scores)
        return np.subtract(self.margins, slacks, out=slacks)

    def total_loss(self, scores: np.ndarray) -> float:
        return float(self.costs @ self.loss.value(self.slacks(scores)))

    def objective(self, squared_norm: float, scores: np.ndarray, bias: float) -> float:
        """Compute the primal objective from ‖w‖², the (rows,) scores and the bias."""
        return squared_norm / 2 + self.total_loss(scores) + self.bias_cost * bias

    def row_coefficients(self, duals: np.ndarray) -> np.ndarray:
        """Turn (terms,) dual variables into the (rows,) coefficients c of w = Xᵀc."""
        return self.terms.to_rows(duals * self.signs)

    def balanced(self, duals: np.ndarray) -> np.ndarray:
        """Shrink the dual variables of the heavier sign until Σ α · sign = ``bias_cost``.

        The dual objective is a lower bound only under that constraint.
        """
        excess = duals @ self.signs - self.bias_cost if self.terms.has_bias else 0.0
        is_heavier = self.signs * excess > 0
        mass = duals @ is_heavier
        if not mass:
            return duals
        return np.where(is_heavier, duals * (1 - abs(excess) / mass), duals)

    def gap(self, primal: float, dual: float) -> float:
        """Compute the relative duality gap, a bound on the primal's excess over the optimum."""
        if primal - dual <= 1e-15 * self.costs.max(initial=0):
            return 0.0
        if primal * dual > 0:
            return float((primal - dual) / min(abs(primal), abs(dual)))
        return float("inf")


@dataclass(frozen=True, eq=False)
class Solution:
    """A solver's result.

    Attributes
    ----------
    coef : array of shape (features,), or None
        w. A solver that sees only a Gram matrix has none.
    intercept : float
    duals : array of shape (terms,)
    scores : array of shape (rows,)
        Xw plus the intercept.
    objective, gap : float
        The primal objective, and a bound on its relative excess over the optimum.
    n_iter : int
    earlier_gaps : tuple of float
        The gap at each iteration.
    constant_hessian : tuple or None
        The costs and the curvature of a quadratic loss, which a solve at another C can reuse.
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
