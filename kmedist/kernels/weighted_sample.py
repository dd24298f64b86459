"""Recovering distributions from embeddings Σ w_j k(y_j, ·), whose weights may be negative.

Nothing here knows where the weights came from.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from kmedist.loops.cumulative import first_crossings, make_monotone

_MOST_SHIFTED_VALUES = 2**22


@dataclass(frozen=True, eq=False)
class Atoms:
    """J points of k columns, in ``neighbourly_order``. The weight of each is spread evenly from its low to its high."""

    values: np.ndarray
    lows: np.ndarray
    highs: np.ndarray

    @classmethod
    def at(cls, values: np.ndarray) -> Self:
        return cls(values, values, values)

    @property
    def gaps(self) -> np.ndarray:
        """With these, making one column's running sums monotone keeps its mean."""
        if self.values.shape[1] > 1:
            return np.ones(len(self.values))
        return np.maximum(np.diff(self.values[:, 0]) / (np.ptp(self.values) or 1.0), 1e-15)


def neighbourly_order(values: np.ndarray) -> np.ndarray:
    """An order in which rows that are close in it are close in space: sorted, or the leaves of a k-d tree."""
    if values.shape[1] == 1:
        return np.argsort(values[:, 0], kind="stable")
    scaled = (values - values.mean(axis=0)) / np.where(
        np.ptp(values, axis=0) > 0, values.std(axis=0), 1
    )

    def ordered(rows: np.ndarray) -> np.ndarray:
        rows = rows[np.argsort(scaled[rows, scaled[rows].std(axis=0).argmax()], kind="stable")]
        return (
            rows
            if len(rows) <= 4
            else np.concatenate([ordered(half) for half in np.array_split(rows, 2)])
        )

    return ordered(np.arange(len(values)))


@dataclass(frozen=True, eq=False)
class WeightedSample:
    """q distributions: number i puts ``weights[i, j]`` at ``shifts[i]`` + atom j. Results are (q, ..., k)."""

    atoms: Atoms
    weights: np.ndarray
    shifts: np.ndarray

    def made_valid(self) -> Self:
        """Weights that sum to 1, in which each negative one has cancelled against its neighbours."""
        weights = self.weights / self.weights.sum(axis=1, keepdims=True)
        make_monotone(weights, self.atoms.gaps)
        return replace(self, weights=weights)

    def with_rest_at_zero(self) -> Self:
        """What the weights lack of 1 goes to an atom at zero, which is to say at the shift."""
        at = int((self.atoms.values[:, 0] < 0).sum())
        atoms = Atoms(*(np.insert(each, at, 0, axis=0) for each in vars(self.atoms).values()))
        return replace(
            self,
            atoms=atoms,
            weights=np.insert(self.weights, at, 1 - self.weights.sum(axis=1), axis=1),
        )

    def mean(self) -> np.ndarray:
        return self.weights @ self.atoms.values + self.shifts

    def variance(self) -> np.ndarray:
        """The diagonal of ``covariance``, as (q, k)."""
        center = self.atoms.values.mean(axis=0)
        values = self.atoms.values - center
        first = self.weights @ values
        cross = 2 * first * center + self.weights.sum(axis=1, keepdims=True) * center**2
        return self.weights @ values**2 - first**2 + self._lacking_weight()[:, None] * cross

    def covariance(self) -> np.ndarray:
        """Σ w y yᵀ − mean meanᵀ before the shifts, arranged so that a large offset does not cancel."""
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
        """What each distribution's weights lack of 1, beyond rounding."""
        lacking = 1 - self.weights.sum(axis=1)
        return np.where(np.abs(lacking) > 1e-12, lacking, 0)

    def expect(self, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """``function`` takes (n, k) and gives (n, ...)."""
        if not self.shifts.any():
            return np.tensordot(self.weights, function(self.atoms.values), 1)
        step = max(1, _MOST_SHIFTED_VALUES // self.atoms.values.size)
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
        """Of closed boxes, each (q, k)."""
        inside = np.ones(self.weights.shape)
        for j, (lows, highs) in enumerate(zip(self.atoms.lows.T, self.atoms.highs.T, strict=True)):
            start, stop, widths = (
                (low - self.shifts)[:, [j]],
                (high - self.shifts)[:, [j]],
                highs - lows,
            )
            overlap = np.minimum(stop, highs) - np.maximum(start, lows)
            inside *= np.where(
                widths > 0, np.maximum(overlap, 0) / np.where(widths > 0, widths, 1), overlap >= 0
            )
        return np.einsum("qj,qj->q", self.weights, inside)

    def quantile(self, levels: np.ndarray) -> np.ndarray:
        """Of each column, as (q, levels, k)."""
        found, rising = (
            np.empty((len(self.weights), len(levels), self.shifts.shape[1])),
            np.argsort(levels),
        )
        for j, column in enumerate(self.atoms.values.T):
            order: Any = slice(None) if found.shape[2] == 1 else np.argsort(column, kind="stable")
            arrays = (
                self.weights[:, order],
                self.atoms.lows[order, j],
                self.atoms.highs[order, j],
                levels[rising][None],
            )
            found[:, rising, j] = first_crossings(*map(np.ascontiguousarray, arrays))
        return found + self.shifts[:, None]

    def density(self, at: np.ndarray, bandwidths: np.ndarray) -> np.ndarray:
        """At one point (q, k) for each, with a Gaussian around every atom."""
        spreads, exponents = (
            np.sqrt(bandwidths**2 + (self.atoms.highs - self.atoms.lows) ** 2 / 12),
            0.0,
        )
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
        """A draw for each of (q, n) numbers in [0, 1), as (q, n, k)."""
        rising, places = (
            np.argsort(uniforms, axis=1),
            np.arange(len(self.atoms.values), dtype=np.float64),
        )
        found = np.empty(uniforms.shape)
        crossings = first_crossings(
            self.weights, places, places + 1 - 1e-9, np.take_along_axis(uniforms, rising, 1)
        )
        np.put_along_axis(found, rising, crossings, 1)
        lows, highs = (each[found.astype(np.int64)] for each in (self.atoms.lows, self.atoms.highs))
        return self.shifts[:, None] + lows + (found % 1)[..., None] * (highs - lows)
