"""Ridge regression of any function of y on x, at any penalty nε.

The coefficients for some responses are ``projection @ solved(their moments, penalty)``.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from kmedist.compute.progress import Stage
from kmedist.conditional.basis import Basis
from kmedist.conditional.bins import assign_to_atoms, atoms_for
from kmedist.data.rows import ResponseSummary, Rows, tiles
from kmedist.kernels.weighted_sample import Atoms, neighbourly_order
from kmedist.solvers.ridge import shifted_cholesky

# The columns of random signs whose regressions estimate the norm of a query's weights.
PROBES = 32
# Directions below this share of the largest are rounding error.
_SPECTRUM_CUT = 1e-14


@dataclass(frozen=True, eq=False)
class Response:
    """What is regressed on x: the weight at each atom. ``moments`` has a column for each.

    With ``order``, the atoms are the training rows themselves, in that order. Otherwise ``extras``
    are the moments of the responses, and then of the ``PROBES`` random signs, and
    any ``sample_values`` are what the sample's rows gave to the atoms.
    """

    atoms: Atoms
    moments: np.ndarray
    order: np.ndarray | None = None
    extras: np.ndarray | None = None
    sample_values: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class _Diagonal:
    """Second moments in their own eigenvectors."""

    spectrum: np.ndarray

    def solved(self, moments: np.ndarray, penalty: float) -> np.ndarray:
        return moments / (self.spectrum + penalty)[:, None]

    def degrees_of_freedom(self, penalty: float) -> float:
        return (self.spectrum / (self.spectrum + penalty)).sum()


class _Dense:
    """Second moments that are factored once for each penalty."""

    def __init__(self, square: np.ndarray) -> None:
        self._square = square
        self._factors: dict[float, np.ndarray] = {}

    def _factor(self, penalty: float) -> np.ndarray:
        """The lower Cholesky factor. Where rounding swamps the penalty, that is raised."""
        if penalty not in self._factors:
            self._factors[penalty] = shifted_cholesky(self._square, penalty, growth=10)
        return self._factors[penalty]

    def solved(self, moments: np.ndarray, penalty: float) -> np.ndarray:
        return linalg.cho_solve((self._factor(penalty), True), moments, check_finite=False)

    def degrees_of_freedom(self, penalty: float) -> float:
        inverse, _ = linalg.lapack.dtrtri(self._factor(penalty), lower=True)
        return max(len(inverse) - penalty * np.square(inverse).sum(), 0)


class Design(ABC):
    """The training rows in whitened features, and those features' second moments."""

    basis: Basis
    summary: ResponseSummary
    # From basis values to the features.
    projection: np.ndarray
    second_moments: "_Diagonal | _Dense"
    # The moments of the centred responses.
    trend_moments: np.ndarray
    # The distribution of the responses whatever x is: atoms, and their probabilities.
    marginal: tuple[Atoms, np.ndarray]

    def solved(self, moments: np.ndarray, penalty: float) -> np.ndarray:
        """The ridge coefficients, on the features, of responses with these moments."""
        return self.second_moments.solved(moments, penalty)

    @abstractmethod
    def response(self, trend_penalty: float | None) -> Response:
        """The response for y itself or, given a penalty, for its residuals from a ridge trend.

        Residuals are made as large as they would be for new rows.
        """

    def _whiten(self, square: np.ndarray, diagonalise: bool) -> None:
        """Set the projection and second moments from Σ s b bᵀ, over weights s and basis values b.

        To ``diagonalise`` costs as much as about ten penalties, and makes every one free.
        """
        used, whitening = self.basis.whitening()
        half = linalg.blas.dtrmm(1.0, whitening, square[np.ix_(used, used)], side=True)
        whitened = linalg.blas.dtrmm(1.0, whitening, half, trans_a=True)
        if diagonalise:
            spectrum, vectors = np.linalg.eigh(whitened)
            self.second_moments = _Diagonal(np.maximum(spectrum, 0))
            whitening = linalg.blas.dtrmm(1.0, whitening, vectors)
        else:
            self.second_moments = _Dense(whitened)
        self.projection = np.zeros((len(square), len(used)))
        self.projection[used] = whitening


class SmallDesign(Design):
    """A design whose rows are all in memory. On the exact kernel, each of them is an atom."""

    def __init__(self, rows: Rows, basis: Basis) -> None:
        self.basis = basis
        self.summary = rows.summary()
        self._y = rows.y
        values = basis(rows.x)
        if basis.is_exact:
            roots = np.sqrt(rows.weights)[:, None]
            spectrum, vectors = np.linalg.eigh(roots * values * roots.T)
            self.projection = roots * vectors
            self.second_moments = _Diagonal(np.maximum(spectrum, 0))
            self._features = vectors * self.second_moments.spectrum / roots
            self._moments = self.projection.T
        else:
            self._features = self._whitened(values, rows.weights)
            self._moments = self._features.T * rows.weights
        self.trend_moments = self._moments @ (rows.y - self.summary.mean)
        shares = rows.weights / self.summary.total
        if basis.is_exact:
            order = neighbourly_order(rows.y)
            self.marginal = (Atoms.at(rows.y[order]), shares[order])
        else:
            atoms, assignments = _binned(rows.y)
            self.marginal = (atoms, assignments @ shares)

    def response(self, trend_penalty: float | None) -> Response:
        values = self._y if trend_penalty is None else self._left_out_residuals(trend_penalty)
        if self.basis.is_exact:
            order = neighbourly_order(values)
            return Response(Atoms.at(values[order]), self._moments[:, order], order)
        atoms, assignments = _binned(values)
        centred = values - self.summary.mean if trend_penalty is None else values
        extras = self._moments @ np.c_[centred, _signs(0, len(values))]
        return Response(atoms, self._moments @ assignments.T, None, extras)

    def _whitened(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Set the projection and second moments from the rows' basis values. Return their features.

        A basis may be wider than the rows are many. Only the directions that the rows span matter
        then, and their Gram matrix gives those sooner.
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
        self.second_moments = _Diagonal(np.maximum(spectrum, 0))
        self.projection = np.zeros((len(self.basis), len(spectrum)))
        self.projection[used] = directions
        return features

    def _left_out_residuals(self, penalty: float) -> np.ndarray:
        """Each row's residual from the trend of all the other rows."""
        leverages = np.einsum("ij,ji->i", self._features, self.solved(self._moments, penalty))
        trend = self._features @ self.solved(self.trend_moments, penalty)
        residuals = self._y - self.summary.mean - trend
        return residuals / np.maximum(1 - leverages, 1e-12)[:, None]


def _binned(values: np.ndarray) -> tuple[Atoms, sparse.csr_array]:
    """Make atoms for all of a table's responses, and assign each row to them."""
    atoms = atoms_for(values, values.min(axis=0), values.max(axis=0))
    return atoms, assign_to_atoms(atoms, values, np.ones(len(values)))


class _Trend(NamedTuple):
    """A trend's coefficients on the basis values, and the factor that enlarges its residuals."""

    coef: np.ndarray
    inflation: float


class LargeDesign(Design):
    """A design that takes one pass over the rows, and one more for residuals.

    Its atoms are chosen on ``sample``, which is some of the rows in random order.
    """

    def __init__(
        self, rows: Rows, basis: Basis, summary: ResponseSummary, sample: Rows, many_penalties: bool
    ) -> None:
        self.basis = basis
        self.summary = summary
        self._rows = rows
        self._sample = sample
        atoms = atoms_for(sample.y, summary.low, summary.high)
        square, masses, binned, extras = self._sum_rows(atoms, None, Stage("Fitting", is_long=True))
        self._whiten(square, diagonalise=many_penalties)
        self.marginal = (atoms, masses / summary.total)
        self._response_of_y = replace(
            self._projected(atoms, binned, extras), sample_values=sample.y
        )
        assert self._response_of_y.extras is not None
        self.trend_moments = self._response_of_y.extras[:, :-PROBES]

    def response(self, trend_penalty: float | None) -> Response:
        if trend_penalty is None:
            return self._response_of_y
        # Each row is taken to have the mean leverage.
        leverage = self.second_moments.degrees_of_freedom(trend_penalty) / self.summary.count
        trend = _Trend(
            coef=self.projection @ self.solved(self.trend_moments, trend_penalty),
            inflation=1 / max(1 - leverage, 0.01),
        )
        sample = self._sample
        parts = tiles(len(sample), len(self.basis))
        fitted = np.concatenate([self.basis(sample.x[rows]) @ trend.coef for rows in parts])
        residuals = trend.inflation * (sample.y - self.summary.mean - fitted)
        width = self.summary.high - self.summary.low
        atoms = atoms_for(residuals, -width, width)
        _, _, binned, extras = self._sum_rows(atoms, trend, Stage("Fitting residuals"))
        return replace(self._projected(atoms, binned, extras), sample_values=residuals)

    def _sum_rows(self, atoms: Atoms, trend: _Trend | None, stage: Stage) -> list[np.ndarray]:
        """The total of ``_sums`` over all the rows."""
        basis = self.basis
        mean = self.summary.mean
        features_identity = None if basis.features is None else basis.features.identity
        basis_identity = (basis.kernel.identity(), basis.landmarks, features_identity)
        identity = (basis_identity, vars(atoms), mean, trend)
        return self._rows.sum_blocks(_sums, (basis, atoms, mean, trend), stage, identity)

    def _projected(self, atoms: Atoms, binned: np.ndarray, extras: np.ndarray) -> Response:
        """The response whose moments with the basis values are ``binned`` and ``extras``."""
        return Response(atoms, (binned @ self.projection).T, None, (extras @ self.projection).T)


def _sums(
    shared: tuple[Basis, Atoms, np.ndarray, _Trend | None],
    x: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    first_row: int,
) -> list[np.ndarray]:
    """One block's weighted sums, which add up to all that a large design needs.

    They are the basis values' outer products (only without a trend), each atom's mass, and the
    basis values' moments with the atoms and with ``Response.extras``.
    """
    basis, atoms, mean, trend = shared
    width = len(basis)
    n_atoms = len(atoms.values)
    square = np.zeros((width, width) if trend is None else ())
    masses = np.zeros(n_atoms)
    binned = np.zeros((n_atoms, width))
    extras = np.zeros((y.shape[1] + PROBES, width))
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
        signs = _signs(first_row + rows.start, len(row_weights))
        extras += (np.c_[centred, signs] * row_weights[:, None]).T @ values
        if trend is None:
            if (row_weights != 1).any():
                values = values * np.sqrt(row_weights)[:, None]
            square += values.T @ values
    return [square, masses, binned, extras]


def _signs(first_row: int, count: int) -> np.ndarray:
    """Random ±1, as (count, PROBES), that depend on the row's position alone."""
    words = np.random.PCG64(0).advance(first_row).random_raw(count)
    octets = words.view(np.uint8).reshape(count, 8)
    return 2.0 * np.unpackbits(octets[:, : PROBES // 8], axis=1) - 1
