"""Ridge regression of any function of y on x, diagonalised so that one decomposition serves every penalty nε.

The coefficients for some responses are ``projection @ (their moments / (spectrum + penalty))``.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from kmedist.data.rows import Rows, Summary, tiles
from kmedist.kernels.weighted_sample import Atoms, neighbourly_order
from kmedist.models.conditional.basis import Basis
from kmedist.models.conditional.bins import atoms_for, shares

PROBES = 32


@dataclass(frozen=True, eq=False)
class Response:
    """``moments`` has a column for each atom. With ``order``, the atoms are the rows themselves, in that order.

    Otherwise ``extras`` are the moments of the responses, and of random signs that measure the weights' norm.
    """

    atoms: Atoms
    moments: np.ndarray
    order: np.ndarray | None = None
    extras: np.ndarray | None = None


class Design:
    basis: Basis
    summary: Summary
    projection: np.ndarray
    spectrum: np.ndarray
    trend_moments: np.ndarray
    # The responses themselves, whatever x is.
    marginal: tuple[Atoms, np.ndarray]

    def solved(self, moments: np.ndarray, penalty: float) -> np.ndarray:
        return moments / (self.spectrum + penalty)[:, None]

    def response(self, trend_penalty: float | None) -> Response:
        """Of y itself; or of its residuals from a trend, as large as they would be for new rows."""
        raise NotImplementedError

    def _diagonalise(self, square: np.ndarray) -> None:
        """``square`` is Σ s b bᵀ, over the rows' basis values b."""
        whiten = self.basis.whitening()
        spectrum, vectors = np.linalg.eigh(whiten.T @ square @ whiten)
        self.projection, self.spectrum = whiten @ vectors, np.maximum(spectrum, 0)


class SmallDesign(Design):
    """The rows are at hand, and each is an atom."""

    def __init__(self, rows: Rows, basis: Basis) -> None:
        self.basis, self.summary, self._y, values = basis, rows.summary(), rows.y, basis(rows.x)
        if basis.is_exact:
            roots = np.sqrt(rows.weights)[:, None]
            spectrum, vectors = np.linalg.eigh(roots * values * roots.T)
            self.projection, self.spectrum = roots * vectors, np.maximum(spectrum, 0)
            self._features, self._moments = vectors * self.spectrum / roots, self.projection.T
        else:
            self._diagonalise(values.T * rows.weights @ values)
            self._features = values @ self.projection
            self._moments = self._features.T * rows.weights
        self.trend_moments, order = (
            self._moments @ (rows.y - self.summary.mean),
            neighbourly_order(rows.y),
        )
        self.marginal = Atoms.at(rows.y[order]), rows.weights[order] / self.summary.total

    def response(self, trend_penalty: float | None) -> Response:
        values = self._y
        if trend_penalty is not None:
            leverages = np.einsum(
                "ij,ji->i", self._features, self.solved(self._moments, trend_penalty)
            )
            values = (
                values
                - self.summary.mean
                - self._features @ self.solved(self.trend_moments, trend_penalty)
            )
            values /= np.maximum(1 - leverages, 1e-12)[:, None]
        order = neighbourly_order(values)
        return Response(Atoms.at(values[order]), self._moments[:, order], order)


class LargeDesign(Design):
    """One pass over the rows, and one more for residuals. ``sample`` is some of them, in random order."""

    def __init__(self, rows: Rows, basis: Basis, summary: Summary, sample: Rows) -> None:
        self.basis, self.summary, self._rows, self._sample = basis, summary, rows, sample
        atoms = atoms_for(sample.y, summary.low, summary.high)
        square, masses, *moments = self._summed(atoms, None, "Fitting")
        self._diagonalise(square)
        self._plain, self.marginal = (
            self._response(atoms, *moments),
            (atoms, masses / summary.total),
        )
        assert self._plain.extras is not None
        self.trend_moments = self._plain.extras[:, :-PROBES]

    def _summed(self, atoms: Atoms, trend: Any, label: str) -> list[Any]:
        basis, mean = self.basis, self.summary.mean
        identity = (
            basis.kernel.identity(),
            basis.landmarks,
            basis.features and basis.features.identity,
        )
        return self._rows.total(
            _sums, (basis, atoms, mean, trend), label, (identity, vars(atoms), mean, trend)
        )

    def _response(self, atoms: Atoms, binned: np.ndarray, extras: np.ndarray) -> Response:
        return Response(atoms, (binned @ self.projection).T, None, (extras @ self.projection).T)

    def response(self, trend_penalty: float | None) -> Response:
        if trend_penalty is None:
            return self._plain
        # Each row is taken to have the mean leverage.
        inflation = 1 / max(
            1 - (self.spectrum / (self.spectrum + trend_penalty)).sum() / self.summary.count, 0.01
        )
        trend, sample = (
            (self.projection @ self.solved(self.trend_moments, trend_penalty), inflation),
            self._sample,
        )
        fitted = np.concatenate(
            [self.basis(sample.x[rows]) @ trend[0] for rows in tiles(len(sample), len(self.basis))]
        )
        width = self.summary.high - self.summary.low
        atoms = atoms_for(inflation * (sample.y - self.summary.mean - fitted), -width, width)
        _, _, *moments = self._summed(atoms, trend, "Fitting residuals")
        return self._response(atoms, *moments)


def _sums(shared: Any, x: np.ndarray, y: np.ndarray, weights: np.ndarray, top: int) -> list[Any]:
    basis, atoms, mean, trend = shared
    width, count = len(basis), len(atoms.values)
    square = np.zeros((width, width) if trend is None else ())
    masses, binned, extras = (
        np.zeros(count),
        np.zeros((count, width)),
        np.zeros((y.shape[1] + PROBES, width)),
    )
    # Tiles are tall enough to repay adding up their squares.
    for rows in tiles(len(x), min(width, 512)):
        values, own, centred = basis(x[rows]), weights[rows].astype(np.float64), y[rows] - mean
        if trend is not None:
            centred = trend[1] * (centred - values @ trend[0])
        parts = shares(atoms, y[rows] if trend is None else centred, own)
        masses += parts.sum(axis=1)
        binned += parts @ values
        extras += (np.c_[centred, _signs(top + rows.start, len(own))] * own[:, None]).T @ values
        if trend is None:
            values = values if (own == 1).all() else values * np.sqrt(own)[:, None]
            square += values.T @ values
    return [square, masses, binned, extras]


def _signs(first: int, count: int) -> np.ndarray:
    """Random ±1 that depend on the row's position alone."""
    bits = np.random.PCG64(0).advance(first).random_raw(count).view(np.uint8).reshape(count, 8)
    return 2.0 * np.unpackbits(bits[:, : PROBES // 8], axis=1) - 1
