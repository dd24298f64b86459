"""Choosing weighted points whose embedding is close to a target, by orthogonal matching pursuit.

Each greedy step adds a row to a pivoted Cholesky factor of the candidates' Gram matrix.
Non-negative least squares then gives the chosen points their weights.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import linalg, optimize

# Two shares of the kernel's diagonal. Adding the constant to the kernel holds the weights' sum at
# 1, and the ridge keeps points worth adding after rounding has hidden the gain.
_CONSTANT = 100.0
_RIDGE = 1e-6
N_REFILLS = 4
# The least weight of a point, as a share of the mean weight.
_MIN_SHARE = 0.01
# A step reads the whole factor. Once that is too large for the cache, a run of steps looks only at
# the leading candidates, and one matrix product then brings the others up to date.
_CACHED_VALUES = 2**20
_N_LEADERS = 256
_RUN_LENGTH = 16

# Below this size, or with more than this share held at zero, SciPy's cold start is as fast.
_MIN_WEIGHTS = 128
_MAX_HELD_SHARE = 0.7


@dataclass
class _Factor:
    """A partial Cholesky factor, with a row for each chosen point and a column for each candidate.

    ``gram_column(j)`` gives the kernel between candidate j and all of them. A candidate's pivot is
    what the factor leaves unexplained of its kernel with itself, and its residual is what it leaves
    of the target embedding there.
    """

    gram_column: Callable[[int], np.ndarray]
    ridge: float
    rows: np.ndarray
    pivots: np.ndarray
    residuals: np.ndarray
    chosen: list[int]
    # Whether each candidate was chosen once, and got no weight.
    is_dropped: np.ndarray

    def gains(self) -> np.ndarray:
        """Score each candidate by how much choosing it would lower the MMD."""
        # A candidate with a negative residual would get a negative weight.
        gains = self.residuals / np.sqrt(np.maximum(self.pivots, self.ridge))
        gains[self.is_dropped] = -1e300
        gains[self.chosen] = -np.inf
        return gains

    def fill(self) -> None:
        """Choose points until every row of the factor has one."""
        while len(self.chosen) < len(self.rows):
            step = len(self.chosen)
            count = min(_RUN_LENGTH, len(self.rows) - step)
            if self.rows[:step].size < _CACHED_VALUES or len(self.pivots) - step < 2 * _N_LEADERS:
                self._add([int(self.gains().argmax())])
                continue
            leaders = np.argpartition(-self.gains(), _N_LEADERS)[:_N_LEADERS]
            among_leaders = self._restricted_to(leaders, count)
            among_leaders.fill()
            self._add(leaders[among_leaders.chosen].tolist())

    def triangle_and_coordinates(self, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give the chosen points' own triangular factor, and the target's coordinates in it."""
        upper = np.triu(self.rows[: len(self.chosen)].take(self.chosen, axis=1))
        values = target[self.chosen]
        return upper, linalg.solve_triangular(upper, values, trans="T", check_finite=False)

    def refactor(self, columns: np.ndarray) -> np.ndarray:
        """Recompute the first rows after points were dropped, and return those rows.

        ``columns`` are the remaining points' columns of the earlier triangular factor.
        """
        upper = linalg.cholesky(columns.T @ columns, overwrite_a=True, check_finite=False)
        rows = self.rows[: len(self.chosen)]
        for row, point in zip(rows, self.chosen, strict=True):
            row[:] = self.gram_column(point)
            row[point] += self.ridge
        rows[:] = linalg.blas.dtrsm(1.0, upper, rows.T, side=1, overwrite_b=True).T
        return rows

    def _restricted_to(self, candidates: np.ndarray, count: int) -> Self:
        """Pose what is left of the problem for some candidates, with room for ``count`` points."""
        earlier = self.rows[: len(self.chosen)].take(candidates, axis=1)

        def gram_column(j: int) -> np.ndarray:
            return self.gram_column(int(candidates[j]))[candidates] - earlier[:, j] @ earlier

        return type(self)(
            gram_column,
            self.ridge,
            np.empty((count, len(candidates))),
            self.pivots[candidates],
            self.residuals[candidates],
            [],
            self.is_dropped[candidates],
        )

    def _add(self, points: list[int]) -> None:
        """Add a row for each of some candidates, and update all the pivots and residuals."""
        first = len(self.chosen)
        explained = self.rows[:first, points].T @ self.rows[:first]
        for step, (point, known) in enumerate(zip(points, explained, strict=True), first):
            row = self.gram_column(point) - known
            if step > first:
                row -= self.rows[first:step, point] @ self.rows[first:step]
            row[point] += self.ridge
            row /= np.sqrt(max(row[point], self.ridge))
            self.rows[step] = row
            self.residuals -= row * (self.residuals[point] / row[point])
            self.pivots -= row * row
        self.chosen += points


def choose_greedily(
    gram_column: Callable[[int], np.ndarray],
    diagonal: np.ndarray,
    means: np.ndarray,
    size: int,
    n_refills: int = N_REFILLS,
) -> tuple[np.ndarray, np.ndarray]:
    """Choose ``size`` candidates and their weights, which sum to 1, to approach an embedding.

    ``means`` has that embedding's value at each candidate, and ``diagonal`` each one's kernel with
    itself. ``gram_column(j)`` gives candidate j's kernel with all of them. Points that get no
    weight are replaced, up to ``n_refills`` times over. Return the points' positions and their
    weights.
    """
    scale = float(diagonal.mean()) or 1.0
    constant = _CONSTANT * scale
    ridge = _RIDGE * scale
    target = means + constant
    first_pivots = diagonal + constant + ridge
    factor = _Factor(
        lambda j: gram_column(j) + constant,
        ridge,
        rows=np.empty((size, len(means))),
        pivots=first_pivots.copy(),
        residuals=target.copy(),
        chosen=[],
        is_dropped=np.zeros(len(means), bool),
    )
    for refill in range(n_refills + 1):
        factor.fill()
        chosen = np.array(factor.chosen)
        upper, coordinates = factor.triangle_and_coordinates(target)
        weights = solve_non_negative(upper, coordinates)
        if weights.all() or refill == n_refills or size == len(means):
            break

        factor.is_dropped[chosen[weights == 0]] = True
        factor.chosen = chosen[weights > 0].tolist()
        kept = factor.refactor(upper[:, weights > 0])
        factor.pivots = first_pivots - np.einsum("ij,ij->j", kept, kept)
        factor.residuals = target - factor.triangle_and_coordinates(target)[1] @ kept
    if not weights.all():
        floor = min(_MIN_SHARE / size, weights[weights > 0].min())
        weights = floor + solve_non_negative(upper, coordinates - floor * upper.sum(axis=1))
    return chosen, weights / weights.sum()


def solve_non_negative(upper: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Solve non-negative least squares: find the w ≥ 0 with ``upper @ w`` nearest the target.

    ``upper`` is a square upper triangle. Few weights usually end at zero, so this solves the dual,
    which has a multiplier only for each weight that is held there. Weights that come out negative
    are added to the held ones until none does.
    """
    n = len(target)
    weights = linalg.solve_triangular(upper, target, check_finite=False)
    if (weights > 0).all():
        return weights
    is_held = np.zeros(n, bool)
    held = np.zeros(0, np.int64)
    directions = np.zeros((n, 0))
    while True:
        new = np.flatnonzero((weights < 0) & ~is_held)
        if not len(new):
            return np.maximum(weights, 0)
        is_held[new] = True
        held = np.r_[held, new]
        if n < _MIN_WEIGHTS or len(held) > _MAX_HELD_SHARE * n:
            return optimize.nnls(upper, target, maxiter=50 * n)[0]
        units = np.zeros((n, len(new)), order="F")
        units[new, np.arange(len(new))] = 1
        added = linalg.solve_triangular(upper, units, trans="T", check_finite=False)
        directions = np.c_[directions, added]
        multipliers = _multipliers(directions, target)
        pushed = target + directions @ multipliers
        weights = linalg.solve_triangular(upper, pushed, check_finite=False)
        weights[held[multipliers > 0]] = 0


def _multipliers(directions: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Find the m ≥ 0 that makes ``target + directions @ m`` shortest, by the same method."""
    count = directions.shape[1]
    [triangle] = linalg.qr(np.c_[directions, -target], mode="r", check_finite=False)
    return solve_non_negative(triangle[:count, :count], triangle[:count, count])
