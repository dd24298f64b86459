"""Kernel ridge regression of the atoms' weights on x, at any penalty nε.

A conditional embedding regresses each atom's indicator on x, with no intercept. A ``Regression``
holds the sums over the training rows that this takes, and ``solvers.ridge`` solves them. The rows
are either all in memory, or summed block by block.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from kmedist.compute.progress import Stage
from kmedist.conditional.atoms import assign_to_atoms, make_atoms
from kmedist.conditional.basis import Basis
from kmedist.data.rows import ResponseSummary, Rows, tiles
from kmedist.kernels.weighted_sample import Atoms, neighbourly_order
from kmedist.solvers.ridge import CholeskySystem, DiagonalSystem, RidgeSystem, root_weighted

# Probes are columns of random signs, one sign for each row. Their regressions on x are random
# projections of a query's weights, whose norm can so be estimated without the rows.
N_PROBES = 32
# Directions below this share of the largest are rounding error.
_SPECTRUM_CUT = 1e-14


@dataclass(frozen=True, eq=False)
class AtomTargets:
    """What is regressed on x, as moments XᵀWy with the r whitened features.

    Attributes
    ----------
    atoms : Atoms
    moments : array of shape (r, atoms)
        For the weight that each row gives to each atom.
    order : array of shape (n,), or None
        On the exact kernel the atoms are the training rows, and this has the row of each.
    extras : array of shape (r, k + N_PROBES), or None
        Otherwise, the moments of the centred responses (or residuals), and then of the probes.
    sample_values : array of shape (sample rows, k), or None
        In a streamed regression, the responses (or residuals) of its sample's rows.
    """

    atoms: Atoms
    moments: np.ndarray
    order: np.ndarray | None = None
    extras: np.ndarray | None = None
    sample_values: np.ndarray | None = None


class Regression(ABC):
    """The training rows' sums in r whitened features, made from a basis of m functions.

    The coefficients on the basis values are ``projection @ system.solve(moments, penalty)``.
    """

    basis: Basis
    summary: ResponseSummary
    # The (m, r) map from basis values to whitened features.
    projection: np.ndarray
    system: RidgeSystem
    # XᵀWy for the centred responses, as (r, k).
    trend_moments: np.ndarray
    # The distribution of the responses whatever x is: atoms, and their probabilities.
    marginal: tuple[Atoms, np.ndarray]

    @abstractmethod
    def targets(self, trend_penalty: float | None) -> AtomTargets:
        """Make the targets for y itself or, given a penalty, for its residuals from a ridge trend.

        Residuals are enlarged to the size that they would have for new rows.
        """


class InMemoryRegression(Regression):
    """A regression on rows that are all in memory. On the exact kernel, each is an atom."""

    def __init__(self, rows: Rows, basis: Basis) -> None:
        self.basis = basis
        self.summary = rows.summary()
        self._y = rows.y
        values = basis(rows.x)
        if basis.is_exact:
            roots = np.sqrt(rows.weights)[:, None]
            spectrum, vectors = np.linalg.eigh(roots * values * roots.T)
            self.projection = roots * vectors
            system = DiagonalSystem(spectrum)
            self.system = system
            self._features = vectors * system.eigenvalues / roots
            self._moments = self.projection.T
        else:
            self._features = self._whiten(values, rows.weights)
            self._moments = self._features.T * rows.weights
        self.trend_moments = self._moments @ (rows.y - self.summary.mean)
        shares = rows.weights / self.summary.total
        if basis.is_exact:
            order = neighbourly_order(rows.y)
            self.marginal = (Atoms.at(rows.y[order]), shares[order])
        else:
            atoms, assignments = _bin_responses(rows.y)
            self.marginal = (atoms, assignments @ shares)

    def targets(self, trend_penalty: float | None) -> AtomTargets:
        values = self._y if trend_penalty is None else self._left_out_residuals(trend_penalty)
        if self.basis.is_exact:
            order = neighbourly_order(values)
            return AtomTargets(Atoms.at(values[order]), self._moments[:, order], order)
        atoms, assignments = _bin_responses(values)
        centred = values - self.summary.mean if trend_penalty is None else values
        extras = self._moments @ np.c_[centred, _probe_signs(0, len(values))]
        return AtomTargets(atoms, self._moments @ assignments.T, extras=extras)

    def _whiten(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Set the projection and the system from (n, m) basis values. Return the (n, r) features.

        A basis may have more functions than there are rows. Only the directions that the rows span
        matter then, and their (n, n) Gram matrix gives those sooner.
        """
        used = np.arange(len(self.basis))
        whitening = None
        if self.basis.landmarks is not None:
            used, whitening = self.basis.whitening()
            values = linalg.blas.dtrmm(1.0, whitening, values[:, used], side=True)
        roots = np.sqrt(weights)[:, None]
        weighted = roots * values
        if len(used) <= len(values):
            spectrum, directions = np.linalg.eigh(weighted.T @ weighted)
            features = values @ directions
        else:
            spectrum, vectors = np.linalg.eigh(weighted @ weighted.T)
            is_spanned = spectrum >= _SPECTRUM_CUT * spectrum[-1]
            spectrum = np.maximum(spectrum[is_spanned], 1e-300)
            directions = weighted.T @ (vectors[:, is_spanned] / np.sqrt(spectrum))
            features = vectors[:, is_spanned] * np.sqrt(spectrum) / roots
        if whitening is not None:
            directions = linalg.blas.dtrmm(1.0, whitening, directions)
        self.system = DiagonalSystem(spectrum)
        self.projection = np.zeros((len(self.basis), len(spectrum)))
        self.projection[used] = directions
        return features

    def _left_out_residuals(self, penalty: float) -> np.ndarray:
        """Compute the trend's leave-one-out residuals, as (n, k), from the rows' leverages."""
        leverages = np.einsum("ij,ji->i", self._features, self.system.solve(self._moments, penalty))
        trend = self._features @ self.system.solve(self.trend_moments, penalty)
        residuals = self._y - self.summary.mean - trend
        return residuals / np.maximum(1 - leverages, 1e-12)[:, None]


def _bin_responses(values: np.ndarray) -> tuple[Atoms, sparse.csr_array]:
    """Make atoms for all of a table's responses, and assign each row to them."""
    atoms = make_atoms(values, values.min(axis=0), values.max(axis=0))
    return atoms, assign_to_atoms(atoms, values, np.ones(len(values)))


class _Trend(NamedTuple):
    """A trend's (m, k) coefficients on the basis values, and the factor on its residuals."""

    coef: np.ndarray
    inflation: float


class StreamedRegression(Regression):
    """A regression that takes one pass over the rows, and one more for residuals.

    Its atoms are chosen on ``sample``, which holds some of the rows, in memory and in random order.
    Pass ``many_penalties`` if it will be solved at about ten penalties or more.
    """

    def __init__(
        self, rows: Rows, basis: Basis, summary: ResponseSummary, sample: Rows, many_penalties: bool
    ) -> None:
        self.basis = basis
        self.summary = summary
        self._rows = rows
        self._sample = sample
        atoms = make_atoms(sample.y, summary.low, summary.high)
        square, masses, binned, extras = self._sum_rows(atoms, None, Stage("Fitting", is_long=True))
        self.projection, self.system = _whitened_system(basis, square, many_penalties)
        self.marginal = (atoms, masses / summary.total)
        self._targets_of_y = self._project(atoms, binned, extras, sample.y)
        assert self._targets_of_y.extras is not None
        self.trend_moments = self._targets_of_y.extras[:, :-N_PROBES]

    def targets(self, trend_penalty: float | None) -> AtomTargets:
        if trend_penalty is None:
            return self._targets_of_y
        # Each row is taken to have the mean leverage.
        leverage = self.system.degrees_of_freedom(trend_penalty) / self.summary.count
        trend = _Trend(
            coef=self.projection @ self.system.solve(self.trend_moments, trend_penalty),
            inflation=1 / max(1 - leverage, 0.01),
        )
        sample = self._sample
        parts = tiles(len(sample), len(self.basis))
        fitted = np.concatenate([self.basis(sample.x[rows]) @ trend.coef for rows in parts])
        residuals = trend.inflation * (sample.y - self.summary.mean - fitted)
        width = self.summary.high - self.summary.low
        atoms = make_atoms(residuals, -width, width)
        _, _, binned, extras = self._sum_rows(atoms, trend, Stage("Fitting residuals"))
        return self._project(atoms, binned, extras, residuals)

    def _sum_rows(self, atoms: Atoms, trend: _Trend | None, stage: Stage) -> list[np.ndarray]:
        """Add up ``_sum_block`` over all the rows, resuming from any checkpoint."""
        basis = self.basis
        mean = self.summary.mean
        features_identity = None if basis.features is None else basis.features.identity
        basis_identity = (basis.kernel.identity(), basis.landmarks, features_identity)
        identity = (basis_identity, vars(atoms), mean, trend)
        return self._rows.sum_blocks(_sum_block, (basis, atoms, mean, trend), stage, identity)

    def _project(
        self, atoms: Atoms, binned: np.ndarray, extras: np.ndarray, sample_values: np.ndarray
    ) -> AtomTargets:
        """Take moments with the basis values, from ``_sum_block``, to moments with the features."""
        return AtomTargets(
            atoms,
            moments=(binned @ self.projection).T,
            extras=(extras @ self.projection).T,
            sample_values=sample_values,
        )


def _whitened_system(
    basis: Basis, square: np.ndarray, many_penalties: bool
) -> tuple[np.ndarray, RidgeSystem]:
    """Whiten the (m, m) second moments of a basis's values. Give the (m, r) projection too."""
    used, whitening = basis.whitening()
    half = linalg.blas.dtrmm(1.0, whitening, square[np.ix_(used, used)], side=True)
    whitened = linalg.blas.dtrmm(1.0, whitening, half, trans_a=True)
    system: RidgeSystem
    if many_penalties:
        eigenvalues, vectors = np.linalg.eigh(whitened)
        system = DiagonalSystem(eigenvalues)
        whitening = linalg.blas.dtrmm(1.0, whitening, vectors)
    else:
        system = CholeskySystem(whitened)
    projection = np.zeros((len(square), len(used)))
    projection[used] = whitening
    return projection, system


def _sum_block(
    shared: tuple[Basis, Atoms, np.ndarray, _Trend | None],
    x: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    first_row: int,
) -> list[np.ndarray]:
    """Compute the four weighted sums that a streamed regression needs of one block of rows.

    They are the basis values' (m, m) second moments, which a pass with a trend skips; the (atoms,)
    masses; the (atoms, m) moments with the atoms; and the (k + N_PROBES, m) moments for
    ``AtomTargets.extras``.
    """
    basis, atoms, mean, trend = shared
    width = len(basis)
    n_atoms = len(atoms.values)
    square = np.zeros((width, width) if trend is None else ())
    masses = np.zeros(n_atoms)
    binned = np.zeros((n_atoms, width))
    extras = np.zeros((y.shape[1] + N_PROBES, width))
    # Tiles are tall enough to repay adding up their squares.
    for rows in tiles(len(x), min(width, 512)):
        values = basis(x[rows])
        row_weights = weights[rows].astype(np.float64)
        centred = y[rows] - mean
        if trend is None:
            assignments = assign_to_atoms(atoms, y[rows], row_weights)
        else:
            centred = trend.inflation * (centred - values @ trend.coef)
            assignments = assign_to_atoms(atoms, centred, row_weights)
        masses += assignments.sum(axis=1)
        binned += assignments @ values
        signs = _probe_signs(first_row + rows.start, len(row_weights))
        extras += (np.c_[centred, signs] * row_weights[:, None]).T @ values
        if trend is None:
            scaled = root_weighted(values, row_weights)
            square += scaled.T @ scaled
    return [square, masses, binned, extras]


def _probe_signs(first_row: int, count: int) -> np.ndarray:
    """Draw random ±1, as (count, N_PROBES), that depend only on each row's position."""
    words = np.random.PCG64(0).advance(first_row).random_raw(count)
    octets = words.view(np.uint8).reshape(count, 8)
    return 2.0 * np.unpackbits(octets[:, : N_PROBES // 8], axis=1) - 1
