"""Choosing points and weights whose embedding is close to a target's, among rows in memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from kmedist.data.sampling import first_of_each
from kmedist.kernels import Block, Kernel
from kmedist.squashing.greedy import REFILLS, choose_greedily

# The positions of the rows that were chosen, and a weight for each.
Selection = tuple[np.ndarray, np.ndarray]

_PILOT_POINTS = 256
_MOST_WHOLE_GRAM = 1024


def as_one_bag(x: np.ndarray, weights: np.ndarray, covariances: np.ndarray | None = None) -> Block:
    """A block in which all the rows are one bag, with these weights as they are."""
    return Block(x, weights, np.array([0, len(x)]), covariances)


@dataclass(frozen=True)
class Selector:
    """Chooses points with a small MMD under ``kernel``, whose sums it computes in ``dtype``."""

    kernel: Kernel
    equal_weights: bool
    dtype: str

    def kernel_sums(self, points: np.ndarray, data: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Σ_j weights_j k(point, data_j), for each point."""
        bag = as_one_bag(data, np.asarray(weights, np.float64))
        return self.kernel.pair_sums(bag, Block.from_points(points), self.dtype)[0]

    def squash(
        self,
        x: np.ndarray,
        weights: np.ndarray,
        size: int,
        pool_size: int,
        rng: np.random.Generator,
        n_refills: int = REFILLS,
    ) -> Selection:
        """Up to ``size`` rows of x, with new weights that have the same sum as the old."""
        pool = self._draw_pool(x, weights, pool_size, rng)
        means = self.kernel_sums(x[pool], x, weights / weights.sum())
        chosen, shares = self.choose(x[pool], means, size, n_refills)
        return pool[chosen], shares * weights.sum()

    def choose(
        self, pool: np.ndarray, means: np.ndarray, size: int, n_refills: int = REFILLS
    ) -> Selection:
        """``size`` rows of the pool, or all if it is smaller, with weights that sum to 1.

        ``means`` has the embedding to approach, at each row of the pool.
        """
        pool = pool.astype(np.float64)
        diagonal = self.kernel.diagonal(pool)
        gram_column: Callable[[int], np.ndarray]
        if len(pool) <= _MOST_WHOLE_GRAM:
            gram_column = self.kernel.matrix(pool, pool).__getitem__
        else:
            gram_column = cache(self.kernel.columns_of(pool))
        return choose_greedily(gram_column, diagonal, means, min(size, len(pool)), n_refills)

    def _draw_pool(
        self, x: np.ndarray, weights: np.ndarray, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """The positions of distinct candidates: half by weight, and half where the data is thin."""
        rows = np.flatnonzero(weights)
        if len(rows) > count:
            pilot_points = x[rng.choice(len(x), _PILOT_POINTS, p=weights / weights.sum())]
            pilot = as_one_bag(pilot_points, np.full(_PILOT_POINTS, 1 / _PILOT_POINTS))
            sums = self.kernel.pair_sums(Block.from_points(x[rows]), pilot, self.dtype)
            density = np.abs(sums[:, 0])
            rarity = weights[rows] / (density + 0.02 * density.mean() + 1e-300)
            odds = weights[rows] / weights.sum() + rarity / rarity.sum()
            rows = rows[np.argsort(rng.exponential(size=len(rows)) / odds)]
        distinct = rows[first_of_each(x[rows[: 2 * count]])]
        if len(distinct) < count:
            distinct = rows[first_of_each(x[rows])]
        return distinct[:count]
