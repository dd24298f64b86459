"""Choosing points and weights whose embedding is close to a target's, from a pool of candidates in memory."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from scipy import linalg, optimize

from kmedist.data.sampling import first_of_each
from kmedist.kernels import Block, Kernel

_PILOT_POINTS = 256
_MOST_WHOLE_GRAM = 1024
# As shares of the kernel's diagonal: a constant that holds the weights' sum at 1, and a ridge that keeps points
# worth adding after rounding has hidden the gain.
_CONSTANT, _RIDGE = 100.0, 1e-6
_REFILLS = 4
_LEAST_SHARE = 0.01


@dataclass(frozen=True)
class Goal:
    kernel: Kernel
    equal_weights: bool
    dtype: str

    def means(self, points: np.ndarray, data: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Σ_j weights_j k(point, data_j), for each point."""
        whole = Block(data, np.asarray(weights, np.float64), np.array([0, len(data)]))
        return self.kernel.pair_sums(whole, Block.of_points(points), self.dtype)[0]

    def pool(
        self, x: np.ndarray, weights: np.ndarray, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """The positions of distinct candidates: half drawn by weight, and half from where the data is thin."""
        rows = np.flatnonzero(weights)
        if len(rows) > count:
            pilot = x[rng.choice(len(x), _PILOT_POINTS, p=weights / weights.sum())]
            one = Block(
                pilot, np.full(_PILOT_POINTS, 1 / _PILOT_POINTS), np.array([0, _PILOT_POINTS])
            )
            density = np.abs(self.kernel.pair_sums(Block.of_points(x[rows]), one, self.dtype)[:, 0])
            thin = weights[rows] / (density + 0.02 * density.mean() + 1e-300)
            odds = weights[rows] / weights.sum() + thin / thin.sum()
            rows = rows[np.argsort(rng.exponential(size=len(rows)) / odds)]
        distinct = rows[first_of_each(x[rows[: 2 * count]])]
        return (distinct if len(distinct) >= count else rows[first_of_each(x[rows])])[:count]

    def choose(
        self, pool: np.ndarray, means: np.ndarray, size: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """``size`` positions in the pool, or all if it is smaller, and their weights, which sum to 1."""
        pool = pool.astype(np.float64)
        size = min(size, len(pool))
        diagonal = self.kernel.diagonal(pool)
        if len(pool) <= _MOST_WHOLE_GRAM:
            column: Any = self.kernel.matrix(pool, pool).__getitem__
        else:
            column = cache(self.kernel.columns_of(pool))
        return _weighted(column, diagonal, means, size)

    def squash(
        self, x: np.ndarray, weights: np.ndarray, size: int, pool: int, rng: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """The positions of up to ``size`` rows, and weights with the same sum as those given."""
        rows = self.pool(x, weights, pool, rng)
        chosen, shares = self.choose(x[rows], self.means(x[rows], x, weights / weights.sum()), size)
        return rows[chosen], shares * weights.sum()


def _weighted(
    column: Any, diagonal: np.ndarray, means: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Greedy steps of a pivoted Cholesky factor, then non-negative least squares. Weightless points are replaced."""
    scale = float(diagonal.mean()) or 1.0
    constant, ridge = _CONSTANT * scale, _RIDGE * scale
    target, factor, chosen = means + constant, np.empty((size, len(means))), list[int]()
    pivots, residuals, dropped = diagonal + constant + ridge, target.copy(), list[int]()
    for refill in range(_REFILLS + 1):
        for step in range(len(chosen), size):
            # A candidate with a negative residual would get a negative weight.
            gains = residuals / np.sqrt(np.maximum(pivots, ridge))
            gains[dropped], gains[chosen] = -1e300, -np.inf
            chosen.append(best := int(gains.argmax()))
            row = column(best) + constant - factor[:step, best] @ factor[:step]
            row[best] += ridge
            factor[step] = row = row / np.sqrt(max(row[best], ridge))
            residuals -= row * (residuals[best] / row[best])
            pivots -= row * row
        upper = np.triu(factor[:, chosen])
        wanted = linalg.solve_triangular(upper, target[chosen], trans="T", check_finite=False)
        weights = _non_negative(upper, wanted)
        if weights.all() or refill == _REFILLS or size == len(means):
            break
        dropped += [each for each, weight in zip(chosen, weights, strict=True) if not weight]
        # Rotating the factor makes it that of the points that stay.
        rotation, _ = linalg.qr(upper[:, weights > 0], mode="economic", check_finite=False)
        chosen = [each for each, weight in zip(chosen, weights, strict=True) if weight]
        factor[: len(chosen)] = kept = rotation.T @ factor
        pivots = diagonal + constant + ridge - np.einsum("ij,ij->j", kept, kept)
        residuals = target - (rotation.T @ wanted) @ kept
    if not weights.all():
        floor = min(_LEAST_SHARE / size, weights[weights > 0].min())
        weights = floor + _non_negative(upper, wanted - floor * upper.sum(axis=1))
    return np.array(chosen), weights / weights.sum()


def _non_negative(upper: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    free = linalg.solve_triangular(upper, wanted, check_finite=False)
    return free if (free > 0).all() else optimize.nnls(upper, wanted, maxiter=50 * len(wanted))[0]
