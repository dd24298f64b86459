"""Ridge regression from sums over the rows, at any number of penalties.

Every ridge regression solves (XᵀWX + λI) β = XᵀWy. A ``RidgeSystem`` holds the left side, and
solves for any right side and penalty λ. ``RidgePath`` builds on one to fit an intercept too, from
``RidgeSums`` that add up over blocks of rows, and gives leave-one-group-out residuals.
"""

from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
from scipy import linalg


def shifted_cholesky(square: np.ndarray, shift: float, growth: float) -> np.ndarray:
    """Compute the lower Cholesky factor of ``square + shift · I``, for a symmetric square.

    While rounding error makes the factorisation fail, the shift is multiplied by ``growth``.
    """
    # It is symmetric, so whichever way round suits LAPACK will do.
    square = square if square.flags.f_contiguous else square.T
    while True:
        shifted = square.copy(order="F")
        shifted[np.diag_indices_from(shifted)] += shift
        try:
            return linalg.cholesky(shifted, lower=True, overwrite_a=True, check_finite=False)
        except linalg.LinAlgError:
            shift *= growth


def root_weighted(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Multiply (n, p) rows by the roots of their weights, so that ``result.T @ result`` is XᵀWX.

    BLAS computes a matrix times its own transpose in half the time of another product.
    """
    return x if (weights == 1).all() else x * np.sqrt(weights)[:, None]


class RidgeSystem(Protocol):
    """The second moments XᵀWX of p features, in a form that solves at any penalty λ."""

    def solve(self, moments: np.ndarray, penalty: float) -> np.ndarray:
        """Turn the (p, targets) moments XᵀWy into (p, targets) ridge coefficients."""

    def degrees_of_freedom(self, penalty: float) -> float:
        """Compute the trace of the hat matrix, which is the sum of the rows' leverages."""


class DiagonalSystem:
    """A ``RidgeSystem`` whose features are the eigenvectors of their own second moments.

    The eigendecomposition costs about as much as ten Cholesky factors, and then every penalty is
    nearly free.
    """

    def __init__(self, eigenvalues: np.ndarray) -> None:
        # Rounding can leave the smallest below zero.
        self.eigenvalues = np.maximum(eigenvalues, 0)

    def inverses(self, penalties: np.ndarray) -> np.ndarray:
        """Compute the diagonal of (XᵀWX + λI)⁻¹ at each penalty, as (penalties, p)."""
        return 1 / (self.eigenvalues + penalties[:, None])

    def solve(self, moments: np.ndarray, penalty: float) -> np.ndarray:
        return moments / (self.eigenvalues + penalty)[:, None]

    def degrees_of_freedom(self, penalty: float) -> float:
        return (self.eigenvalues / (self.eigenvalues + penalty)).sum()


class CholeskySystem:
    """A ``RidgeSystem`` that factors its (p, p) second moments once for each penalty."""

    def __init__(self, square: np.ndarray) -> None:
        self._square = square
        self._factors: dict[float, np.ndarray] = {}

    def _factor(self, penalty: float) -> np.ndarray:
        if penalty not in self._factors:
            self._factors[penalty] = shifted_cholesky(self._square, penalty, growth=10)
        return self._factors[penalty]

    def solve(self, moments: np.ndarray, penalty: float) -> np.ndarray:
        return linalg.cho_solve((self._factor(penalty), True), moments, check_finite=False)

    def degrees_of_freedom(self, penalty: float) -> float:
        inverse, _ = linalg.lapack.dtrtri(self._factor(penalty), lower=True)
        return max(len(inverse) - penalty * np.square(inverse).sum(), 0)


@dataclass(frozen=True, eq=False)
class RidgeSums:
    """All that ridge regression needs of some weighted rows. The sums of blocks of rows add up.

    For p features and k targets, they are Σw, Σwx as (p,), Σwy as (k,), XᵀWX as (p, p) and XᵀWy as
    (p, k).
    """

    weight: float
    x: np.ndarray
    y: np.ndarray
    xx: np.ndarray
    xy: np.ndarray

    @classmethod
    def from_rows(cls, x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Self:
        """Sum (n, p) rows with their (n, k) targets, under (n,) weights."""
        scaled = root_weighted(x, weights)
        xy = scaled.T @ (y * np.sqrt(weights)[:, None])
        return cls(weights.sum(), weights @ x, weights @ y, scaled.T @ scaled, xy)

    def __add__(self, other: "RidgeSums") -> "RidgeSums":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return RidgeSums(*(own + others for own, others in pairs))

    def scaled(self, factors: np.ndarray) -> Self:
        """Give the sums that the rows ``x * factors`` would have, for (p,) factors."""
        column = factors[:, None]
        xx = column * self.xx * factors
        return type(self)(self.weight, self.x * factors, self.y, xx, column * self.xy)

    def transformed(self, matrix: np.ndarray) -> Self:
        """Give the sums that the rows ``x @ matrix`` would have, for a (p, q) matrix."""
        xx = matrix.T @ self.xx @ matrix
        return type(self)(self.weight, self.x @ matrix, self.y, xx, matrix.T @ self.xy)


class RidgePath:
    """Ridge regression with an unpenalised intercept, at each of some (penalties,).

    One eigendecomposition of the centred second moments serves them all.
    """

    def __init__(self, sums: RidgeSums, penalties: np.ndarray) -> None:
        self._weight = sums.weight
        self._mean_x = sums.x / sums.weight
        self._mean_y = sums.y / sums.weight
        scatter = sums.xx - np.outer(sums.x, self._mean_x)
        eigenvalues, self._axes = linalg.eigh(scatter, driver="evd", check_finite=False)
        self._inverses = DiagonalSystem(eigenvalues).inverses(penalties)
        self._covariances = self._axes.T @ (sums.xy - np.outer(sums.x, self._mean_y))

    def solution(self, choices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give the (targets, features) coefficients and the (targets,) intercepts.

        ``choices`` has the position of each target's penalty.
        """
        coef = (self._inverses[choices] * self._covariances.T) @ self._axes.T
        return coef, self._mean_y - coef @ self._mean_x

    def residuals(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Compute the residuals of (n, p) rows with (n, k) targets, as (penalties, n, k)."""
        return self._residuals(self._rotated(x), y)

    def held_out_residuals(
        self, x: np.ndarray, y: np.ndarray, weights: np.ndarray, groups: np.ndarray
    ) -> np.ndarray:
        """Compute leave-one-group-out residuals, as (penalties, n, k).

        The n rows must be whole groups of training rows, with their training weights and (n,) group
        codes. With H a group's block of the hat matrix, its residuals from the fit without it are
        (I − H)⁻¹ times its ordinary ones.
        """
        rotated = self._rotated(x)
        residuals = self._residuals(rotated, y)
        for rows in _groups_by_size(groups):
            members = rotated[rows]
            if rows.shape[1] == 1:
                forms = self._inverses @ np.square(members[:, 0], out=members[:, 0]).T
                leverages = (forms + 1 / self._weight) * weights[rows[:, 0]]
                # Scaling all the rows in place is quicker than picking some out.
                factors = np.ones(residuals.shape[:2])
                factors[:, rows[:, 0]] = 1 / (1 - leverages)
                residuals *= factors[:, :, None]
                continue
            forms = np.stack([members * inverse @ members.mT for inverse in self._inverses])
            hat = (forms + 1 / self._weight) * weights[rows][:, None, :]
            residuals[:, rows] = np.linalg.solve(np.eye(rows.shape[1]) - hat, residuals[:, rows])
        return residuals

    def _residuals(self, rotated: np.ndarray, y: np.ndarray) -> np.ndarray:
        # The penalties scale the smaller factor. Permutations bring more targets than rows.
        if len(y) < y.shape[1]:
            scaled = np.vstack(self._inverses[:, None, :] * rotated)
            fitted = (scaled @ self._covariances).reshape(len(self._inverses), *y.shape)
        else:
            fitted = rotated @ (self._inverses[:, :, None] * self._covariances)
        return np.subtract(y - self._mean_y, fitted, out=fitted)

    def _rotated(self, x: np.ndarray) -> np.ndarray:
        return (x - self._mean_x) @ self._axes


def _groups_by_size(groups: np.ndarray) -> list[np.ndarray]:
    """List the rows of all the groups of each size, as an array of (groups, size) for each."""
    order = np.argsort(groups, kind="stable")
    _, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
    return [order[starts[sizes == size, None] + np.arange(size)] for size in np.unique(sizes)]
