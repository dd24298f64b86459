"""Ridge regression from sums, for every penalty at once, with the residuals of held-out groups."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import linalg


@dataclass(frozen=True, eq=False)
class RidgeSums:
    """All that ridge regression needs of some weighted rows x and targets y. They add up."""

    weight: float
    x: np.ndarray
    y: np.ndarray
    xx: np.ndarray
    xy: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Self:
        roots = np.sqrt(weights)[:, None]
        scaled = x if (weights == 1).all() else x * roots
        return cls(
            weights.sum(), weights @ x, weights @ y, scaled.T @ scaled, scaled.T @ (y * roots)
        )

    @classmethod
    def total(cls, parts: Sequence["RidgeSums"]) -> Self:
        fields = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*(sum(values[1:], values[0]) for values in fields))

    def scaled(self, factors: np.ndarray) -> Self:
        """The sums that the rows ``x * factors`` would give."""
        column = factors[:, None]
        xx = column * self.xx * factors
        return type(self)(self.weight, self.x * factors, self.y, xx, column * self.xy)

    def transformed(self, matrix: np.ndarray) -> Self:
        """The sums that the rows ``x @ matrix`` would give."""
        xx = matrix.T @ self.xx @ matrix
        return type(self)(self.weight, self.x @ matrix, self.y, xx, matrix.T @ self.xy)


class RidgePath:
    """The solutions for several penalties, by one eigendecomposition. Intercepts are free."""

    def __init__(self, sums: RidgeSums, penalties: np.ndarray) -> None:
        self._weight = sums.weight
        self._mean_x = sums.x / sums.weight
        self._mean_y = sums.y / sums.weight
        scatter = sums.xx - np.outer(sums.x, self._mean_x)
        eigenvalues, self._axes = linalg.eigh(scatter, driver="evd", check_finite=False)
        # As (penalties, axes), and then as (penalties, axes, targets).
        self._inverses = 1 / (np.maximum(eigenvalues, 0) + penalties[:, None])
        covariances = self._axes.T @ (sums.xy - np.outer(sums.x, self._mean_y))
        self._coefs = self._inverses[:, :, None] * covariances

    def solution(self, choices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Coefficients as (targets, features) and intercepts, given each target's penalty."""
        coef = self._coefs[choices, :, np.arange(len(choices))] @ self._axes.T
        return coef, self._mean_y - coef @ self._mean_x

    def residuals(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The residuals of some rows, as (penalties, rows, targets)."""
        return y - self._mean_y - self._rotated(x) @ self._coefs

    def held_out_residuals(
        self, x: np.ndarray, y: np.ndarray, weights: np.ndarray, groups: np.ndarray
    ) -> np.ndarray:
        """``residuals`` of whole groups of training rows, each from the fit without its group.

        With H the group's block of the hat matrix, they are (I − H)⁻¹ of the ordinary ones.
        """
        rotated = self._rotated(x)
        residuals = y - self._mean_y - rotated @ self._coefs
        for rows in _groups_by_size(groups):
            members = rotated[rows]
            if rows.shape[1] == 1:
                forms = (self._inverses @ np.square(members[:, 0]).T)[:, :, None, None]
            else:
                forms = np.stack([members * inverse @ members.mT for inverse in self._inverses])
            hat = (forms + 1 / self._weight) * weights[rows][:, None, :]
            residuals[:, rows] = np.linalg.solve(np.eye(rows.shape[1]) - hat, residuals[:, rows])
        return residuals

    def _rotated(self, x: np.ndarray) -> np.ndarray:
        return (x - self._mean_x) @ self._axes


def _groups_by_size(groups: np.ndarray) -> list[np.ndarray]:
    """For each size of group, the rows of all such groups, as (groups, size)."""
    order = np.argsort(groups, kind="stable")
    _, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
    return [order[starts[sizes == size, None] + np.arange(size)] for size in np.unique(sizes)]
