"""The problem that every solver solves, and what a solution reports."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class HingeProblem:
    """Minimise ½‖w‖² + Σ costs_i max(0, 1 − signs_i (⟨w, x_i⟩ + b)) over w and b.

    A row with no cost is left out of training, yet still gets a score: that is how folds share a matrix.
    """

    signs: np.ndarray
    costs: np.ndarray

    def objective(self, squared_norm: float, scores: np.ndarray) -> float:
        return float(squared_norm / 2 + self.costs @ np.maximum(0, 1 - self.signs * scores))

    def balanced(self, duals: np.ndarray) -> np.ndarray:
        """Shrink the heavier class's duals until Σ α y = 0. Only there is the dual objective a bound."""
        excess = duals @ self.signs
        heavier = self.signs * excess > 0
        return np.where(heavier, duals * (1 - abs(excess) / duals[heavier].sum()), duals) if excess else duals


@dataclass(frozen=True, eq=False)
class Solution:
    """``scores`` include the intercept. ``gap`` bounds the relative excess of ``objective`` over the optimum."""

    coef: np.ndarray | None
    intercept: float
    duals: np.ndarray
    scores: np.ndarray
    objective: float
    gap: float
    n_iter: int


def relative_gap(primal: float, dual: float) -> float:
    return max(0.0, float((primal - dual) / dual)) if dual > 0 else float("inf")
