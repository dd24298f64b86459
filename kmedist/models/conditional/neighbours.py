"""Correcting a large model by what it gets wrong at a query's nearest training rows.

Landmarks cannot follow detail that is finer than their spacing, such as one day's weather. With a
share a_j for each neighbour, a query's weights w(x) become w(x) + Σ a_j (e_j − w(x_j)), where e_j
puts all the weight on row j. They stay linear in the responses, and their sum stays near 1.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import optimize, sparse
from scipy.spatial import KDTree

from kmedist.data.rows import Rows, tiles
from kmedist.kernels.caching import DropsCaches
from kmedist.kernels.origin import in_lengthscales
from kmedist.models.conditional.basis import Basis
from kmedist.models.conditional.readout import Correction

# Stored models depend on these two.
N_NEIGHBOURS = 32
_EDGE_ROWS = 4
# Each round finds the neighbours again, and then moves the units by a bounded step.
_ROUNDS = 4
_EVALUATIONS = 8
# Powers of e.
_STEP_RANGE = (-1.2, 1.2)
_PRIOR_RANGE = (-8.0, 8.0)
# In units. Squared distances up to its square are finite, and so are their squares.
_FARTHEST = 1e30


@dataclass(frozen=True, eq=False)
class Neighbours(DropsCaches):
    """Training rows, and how much each counts at a query.

    At a distance of r ``units``, a row's closeness is 1 / (1 + r²)². It counts as its weight times
    its closeness beyond the last neighbour's, the *edge*. The uncorrected model counts as
    ``prior``, an array of one number, plus a few edges. So in a heap of rows that are all about as
    close, no arbitrary few decide.

    ``y`` are the responses, or their residuals from a trend. The weights have a mean of 1.
    """

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    units: np.ndarray
    prior: np.ndarray

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self._scaled(self.x))

    def _scaled(self, x: np.ndarray) -> np.ndarray:
        return in_lengthscales(x, 0.0, self.units).clip(-_FARTHEST, _FARTHEST)

    def nearest(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The distances and positions of each query's neighbours, as (queries, N_NEIGHBOURS)."""
        return self._tree.query(self._scaled(x), N_NEIGHBOURS)

    def shares(self, x: np.ndarray) -> sparse.csr_array:
        """Each row's share in each query's correction, as (queries, rows)."""
        distances, rows = self.nearest(x)
        shares, _ = _shares(1 / (1 + distances**2) ** 2, self.weights[rows], self.prior[0])
        offsets = N_NEIGHBOURS * np.arange(len(x) + 1)
        return sparse.csr_array((shares.ravel(), rows.ravel(), offsets), (len(x), len(self.x)))

    def correction(self, x: np.ndarray, basis: Basis) -> Correction:
        shares = self.shares(x)
        by_row = shares.tocsc()
        used = np.unique(shares.indices)
        values = np.zeros((len(x), len(basis)))
        for tile in tiles(len(used), min(len(basis), 256)):
            values += by_row[:, used[tile]].tocsr() @ basis(self.x[used[tile]])
        return Correction(shares, self.y, values)

    @classmethod
    def of(cls, rows: Rows, y: np.ndarray, units: np.ndarray, prior: float) -> Self:
        return cls(rows.x, y, rows.weights / rows.weights.mean(), units, np.array([prior]))


def _shares(
    closeness: np.ndarray, weights: np.ndarray, prior: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each neighbour's share, as (queries, neighbours); and the totals that those are shares of."""
    edges = closeness.min(axis=1, keepdims=True)
    counts = weights * (closeness - edges)
    totals = prior + _EDGE_ROWS * edges + counts.sum(axis=1, keepdims=True)
    return counts / totals, totals


def flattery(queries: Rows) -> float:
    """The share of some rows' loss that a metric takes off merely by being fitted to them."""
    return (queries.x.shape[1] + 1) / len(queries)


def fit_metric(
    known: Rows,
    known_errors: np.ndarray,
    queries: Rows,
    query_errors: np.ndarray,
    units: np.ndarray,
) -> tuple[np.ndarray, float] | None:
    """The units and prior with which some rows' errors best predict those of others.

    The search starts from a multiple of ``units``. It gives None if, halfway through, they do no
    better than chance would have them.
    """
    uncorrected = float(queries.weights @ np.square(query_errors).sum(axis=1))
    if not uncorrected:
        return None
    by_chance = 100 * (np.log(uncorrected) - flattery(queries))
    distances, _ = Neighbours.of(known, known.y, units, 1.0).nearest(queries.x)
    units = units * (np.median(distances[:, N_NEIGHBOURS // 4]) / 2 or 1.0)
    log_prior = 0.0
    for round_number in range(1, _ROUNDS + 1):
        neighbours = Neighbours.of(known, known.y, units, 1.0)
        _, rows = neighbours.nearest(queries.x)
        gaps = neighbours._scaled(known.x)[rows] - neighbours._scaled(queries.x)[:, None]
        optimum = optimize.minimize(
            _objective,
            np.r_[np.zeros(len(units)), log_prior],
            (gaps**2, neighbours.weights[rows], known_errors[rows], query_errors, queries.weights),
            method="L-BFGS-B",
            jac=True,
            bounds=[_STEP_RANGE] * len(units) + [_PRIOR_RANGE],
            options={"maxfun": _EVALUATIONS},
        )
        if round_number == _ROUNDS // 2 and optimum.fun > by_chance:
            return None
        units = units * np.exp(optimum.x[:-1])
        log_prior = optimum.x[-1]
    return units, float(np.exp(log_prior))


def _objective(
    logs: np.ndarray,
    squared_gaps: np.ndarray,
    weights: np.ndarray,
    errors: np.ndarray,
    query_errors: np.ndarray,
    query_weights: np.ndarray,
) -> tuple[float, np.ndarray]:
    """The logarithm of the squared error that the correction leaves, and its gradient.

    ``logs`` has the logarithms of factors on the units, and last that of the prior. The next three
    arrays begin with the axes (queries, neighbours).
    """
    column_factors = np.exp(-2 * logs[:-1])
    prior = np.exp(logs[-1])
    falls = 1 / (1 + squared_gaps @ column_factors)
    shares, totals = _shares(falls**2, weights, prior)
    corrections = (shares[:, None] @ errors)[:, 0]
    left = corrections - query_errors
    loss = float(query_weights @ np.square(left).sum(axis=1)) or 1e-300

    by_correction = 2 * query_weights[:, None] * left
    by_total = -(by_correction * corrections).sum(axis=1, keepdims=True) / totals
    by_count = (errors @ by_correction[:, :, None])[:, :, 0] / totals + by_total
    by_closeness = by_count * weights
    by_edge = _EDGE_ROWS * by_total[:, 0] - by_closeness.sum(axis=1)
    by_closeness[np.arange(len(falls)), falls.argmin(axis=1)] += by_edge
    by_column = 4 * column_factors * np.tensordot(by_closeness * falls**3, squared_gaps, 2)
    return 100 * np.log(loss), 100 * np.r_[by_column, prior * by_total.sum()] / loss
