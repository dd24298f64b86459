"""Recovering distributions from embeddings Σ w_j k(y_j, ·), whose weights may be negative.

Nothing here knows where the weights came from.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from kmedist.loops.cumulative import first_crossings, make_monotone

MAX_SHIFTED_VALUES = 2**22


@dataclass(frozen=True, eq=False)
class Atoms:
    """The J points, of k columns, that carry a sample's weights, in ``neighbourly_order``.

    The weight of each is spread evenly from its low to its high.
    """

    values: np.ndarray
    lows: np.ndarray
    highs: np.ndarray

    @classmethod
    def at(cls, values: np.ndarray) -> Self:
        """Atoms whose weight lies exactly at their values."""
        return cls(values, values, values)

    @property
    def gaps(self) -> np.ndarray:
        """Weights for ``make_monotone``, under which a single column keeps its mean."""
        if self.values.shape[1] > 1:
            return np.ones(len(self.values))
        extent = np.ptp(self.values) or 1.0
        return np.maximum(np.diff(self.values[:, 0]) / extent, 1e-15)


def neighbourly_order(values: np.ndarray) -> np.ndarray:
    """Order (n, k) rows to keep neighbours together: sorted, or as the leaves of a k-d tree."""
    if values.shape[1] == 1:
        return np.argsort(values[:, 0], kind="stable")
    spreads = np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), 1)
    scaled = (values - values.mean(axis=0)) / spreads

    def ordered(rows: np.ndarray) -> np.ndarray:
        widest = scaled[rows].std(axis=0).argmax()
        rows = rows[np.argsort(scaled[rows, widest], kind="stable")]
        if len(rows) <= 4:
            return rows
        return np.concatenate([ordered(half) for half in np.array_split(rows, 2)])

    return ordered(np.arange(len(values)))


@dataclass(frozen=True, eq=False)
class WeightedSample:
    """q distributions, of which number i puts ``weights[i, j]`` at ``shifts[i]`` + atom j.

    Results have the shape (q, ..., k).
    """

    atoms: Atoms
    weights: np.ndarray
    shifts: np.ndarray

    def made_valid(self) -> Self:
        """Make a copy whose weights sum to 1, with negative ones cancelled by their neighbours."""
        weights = self.weights / self.weights.sum(axis=1, keepdims=True)
        make_monotone(weights, self.atoms.gaps)
        return replace(self, weights=weights)

    def with_rest_at_zero(self) -> Self:
        """Make a copy whose weights sum to 1, by giving the remainder to a new atom at zero."""
        at = int((self.atoms.values[:, 0] < 0).sum())
        atoms = Atoms(*(np.insert(array, at, 0, axis=0) for array in vars(self.atoms).values()))
        return replace(
            self,
            atoms=atoms,
            weights=np.insert(self.weights, at, 1 - self.weights.sum(axis=1), axis=1),
        )

    def mean(self) -> np.ndarray:
        """Compute each distribution's mean, as (q, k)."""
        return self.weights @ self.atoms.values + self.shifts

    def variance(self) -> np.ndarray:
        """Compute the diagonal of ``covariance``, as (q, k)."""
        center = self.atoms.values.mean(axis=0)
        values = self.atoms.values - center
        first = self.weights @ values
        cross = 2 * first * center + self.weights.sum(axis=1, keepdims=True) * center**2
        return self.weights @ values**2 - first**2 + self._lacking_weight()[:, None] * cross

    def covariance(self) -> np.ndarray:
        """Compute Σ w y yᵀ − mean meanᵀ before the shifts, as (q, k, k).

        The terms are arranged so that no large offset cancels.
        """
        center = self.atoms.values.mean(axis=0)
        values = self.atoms.values - center
        first = self.weights @ values
        totals = self.weights.sum(axis=1, keepdims=True)
        lacking = self._lacking_weight()[:, None]
        covariances = np.empty((len(first), len(center), len(center)))
        # A row at a time, so that nothing but the result has k² entries.
        for j, column in enumerate(values.T):
            cross = first[:, [j]] * center + center[j] * (first + totals * center)
            covariances[:, j] = (
                self.weights @ (values * column[:, None]) - first[:, [j]] * first + lacking * cross
            )
        return covariances

    def _lacking_weight(self) -> np.ndarray:
        """Compute 1 − Σ w for each distribution, or 0 where that is only rounding."""
        lacking = 1 - self.weights.sum(axis=1)
        return np.where(np.abs(lacking) > 1e-12, lacking, 0)

    def expect(self, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Compute the expectation of a function that takes (n, k) values and gives (n, ...)."""
        if not self.shifts.any():
            return np.tensordot(self.weights, function(self.atoms.values), 1)
        step = max(1, MAX_SHIFTED_VALUES // self.atoms.values.size)
        expectations = []
        for start in range(0, len(self.weights), step):
            weights = self.weights[start : start + step]
            shifted = self.shifts[start : start + step, None] + self.atoms.values
            values = function(shifted.reshape(-1, self.shifts.shape[1]))
            expectations.append(
                np.einsum(
                    "qj,qj...->q...", weights, values.reshape(*weights.shape, *values.shape[1:])
                )
            )
        return np.concatenate(expectations)

    def probability(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Compute each distribution's probability of a closed box, whose corners are (q, k)."""
        inside = np.ones(self.weights.shape)
        for j, (lows, highs) in enumerate(zip(self.atoms.lows.T, self.atoms.highs.T, strict=True)):
            start = (low - self.shifts)[:, [j]]
            stop = (high - self.shifts)[:, [j]]
            widths = highs - lows
            overlap = np.minimum(stop, highs) - np.maximum(start, lows)
            inside *= np.where(
                widths > 0, np.maximum(overlap, 0) / np.where(widths > 0, widths, 1), overlap >= 0
            )
        return np.einsum("qj,qj->q", self.weights, inside)

    def quantile(self, levels: np.ndarray) -> np.ndarray:
        """Compute the quantiles of each column, as (q, levels, k)."""
        n_columns = self.shifts.shape[1]
        quantiles = np.empty((len(self.weights), len(levels), n_columns))
        rising = np.argsort(levels)
        for j, column in enumerate(self.atoms.values.T):
            # Atoms of one column are sorted already.
            order = slice(None) if n_columns == 1 else np.argsort(column, kind="stable")
            arrays = (
                self.weights[:, order],
                self.atoms.lows[order, j],
                self.atoms.highs[order, j],
                levels[rising][None],
            )
            quantiles[:, rising, j] = first_crossings(*map(np.ascontiguousarray, arrays))
        return quantiles + self.shifts[:, None]

    def density(self, at: np.ndarray, bandwidths: np.ndarray) -> np.ndarray:
        """Evaluate each distribution's Gaussian kernel density at its own row of ``at``, (q, k)."""
        spreads = np.sqrt(bandwidths**2 + (self.atoms.highs - self.atoms.lows) ** 2 / 12)
        exponents = 0.0
        for point, values, spread in zip(
            (at - self.shifts).T, self.atoms.values.T, spreads.T, strict=True
        ):
            exponents = (
                exponents
                - ((point[:, None] - values) / spread) ** 2 / 2
                - np.log(np.sqrt(2 * np.pi) * spread)
            )
        return np.einsum("qj,qj->q", self.weights, np.exp(exponents))

    def sample(self, uniforms: np.ndarray) -> np.ndarray:
        """Turn (q, n) numbers in [0, 1) into draws, as (q, n, k), by inverse transform sampling."""
        rising = np.argsort(uniforms, axis=1)
        # Atom j is laid over [j, j + 1), so a crossing gives an atom and a place within it.
        starts = np.arange(len(self.atoms.values), dtype=np.float64)
        crossings = first_crossings(
            self.weights, starts, starts + 1 - 1e-9, np.take_along_axis(uniforms, rising, 1)
        )
        positions = np.empty(uniforms.shape)
        np.put_along_axis(positions, rising, crossings, 1)
        drawn_atoms = positions.astype(np.int64)
        lows = self.atoms.lows[drawn_atoms]
        highs = self.atoms.highs[drawn_atoms]
        return self.shifts[:, None] + lows + (positions % 1)[..., None] * (highs - lows)
