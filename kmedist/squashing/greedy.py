"""Choosing points by greedy steps of a pivoted Cholesky factor, and weighing them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import linalg

from kmedist.squashing.non_negative import solve_non_negative

# Two shares of the kernel's diagonal. Adding the constant to the kernel holds the weights' sum at
# 1, and the ridge keeps points worth adding after rounding has hidden the gain.
_CONSTANT = 100.0
_RIDGE = 1e-6
REFILLS = 4
# The least weight of a point, as a share of the mean weight.
_LEAST_SHARE = 0.01
# A step reads the whole factor. Once that is too large for the cache, a run of steps looks only at
# the leading candidates, and one matrix product then brings the others up to date.
_CACHED_VALUES = 2**20
_LEADERS = 256
_RUN = 16


@dataclass
class _Factor:
    """A row for each chosen point, and a column for each candidate.

    A candidate's pivot is what the rows leave of its kernel with itself, and its residual what they
    leave of the target there.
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
        # A candidate with a negative residual would get a negative weight.
        gains = self.residuals / np.sqrt(np.maximum(self.pivots, self.ridge))
        gains[self.is_dropped] = -1e300
        gains[self.chosen] = -np.inf
        return gains

    def fill(self) -> None:
        """Choose points until every row has one."""
        while (step := len(self.chosen)) < len(self.rows):
            count = min(_RUN, len(self.rows) - step)
            if self.rows[:step].size < _CACHED_VALUES or len(self.pivots) - step < 2 * _LEADERS:
                self._add([int(self.gains().argmax())])
                continue
            leaders = np.argpartition(-self.gains(), _LEADERS)[:_LEADERS]
            among_leaders = self._of_candidates(leaders, count)
            among_leaders.fill()
            self._add(leaders[among_leaders.chosen].tolist())

    def triangle_and_coordinates(self, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The chosen points' own factor, and the target's projection in the basis of the rows."""
        upper = np.triu(self.rows[: len(self.chosen)].take(self.chosen, axis=1))
        values = target[self.chosen]
        return upper, linalg.solve_triangular(upper, values, trans="T", check_finite=False)

    def refactored(self, columns: np.ndarray) -> np.ndarray:
        """Make the first rows anew, for chosen points that had these columns of a larger factor."""
        upper = linalg.cholesky(columns.T @ columns, overwrite_a=True, check_finite=False)
        rows = self.rows[: len(self.chosen)]
        for row, point in zip(rows, self.chosen, strict=True):
            row[:] = self.gram_column(point)
            row[point] += self.ridge
        rows[:] = linalg.blas.dtrsm(1.0, upper, rows.T, side=1, overwrite_b=True).T
        return rows

    def _of_candidates(self, candidates: np.ndarray, count: int) -> Self:
        """What is left of the problem for some candidates, with room for ``count`` points."""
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
    n_refills: int = REFILLS,
) -> tuple[np.ndarray, np.ndarray]:
    """The positions of ``size`` candidates whose embedding nears ``means``, and their weights.

    The weights come from non-negative least squares. Points that get none are replaced, up to
    ``n_refills`` times over.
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
        kept = factor.refactored(upper[:, weights > 0])
        factor.pivots = first_pivots - np.einsum("ij,ij->j", kept, kept)
        factor.residuals = target - factor.triangle_and_coordinates(target)[1] @ kept
    if not weights.all():
        floor = min(_LEAST_SHARE / size, weights[weights > 0].min())
        weights = floor + solve_non_negative(upper, coordinates - floor * upper.sum(axis=1))
    return chosen, weights / weights.sum()
