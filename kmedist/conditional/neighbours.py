"""Correcting a large model by what it gets wrong at a query's nearest training rows.

Landmarks cannot follow detail that is finer than their spacing, such as one day's weather. With a
share a_j for each neighbour, a query's weights w(x) become w(x) + Σ a_j (e_j − w(x_j)), where e_j
puts all the weight on row j. They stay linear in the responses, and their sum stays near 1.

The neighbours that a model keeps are blends of rows, and stand in for the rows above.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import optimize, sparse
from scipy.spatial import KDTree

from kmedist.conditional.basis import Basis
from kmedist.conditional.blends import blend_shares, decorrelating_axes, response_offsets
from kmedist.conditional.ranges import drawn_in
from kmedist.conditional.readout import Correction
from kmedist.data.rows import Rows, tiles
from kmedist.kernels.distances import in_lengthscales
from kmedist.kernels.features.feature_map import DropsCaches

# Stored models depend on these two.
N_NEIGHBOURS = 32
_EDGE_ROWS = 4
MIN_BLENDS = 3 * N_NEIGHBOURS
# Each round finds the neighbours again, and then moves the units by a bounded step.
_MAX_ROUNDS_ON_ROWS = 8
_ROUNDS_ON_BLENDS = 2
_EVALUATIONS = 8
# The rounds on rows end once one takes less than so many percent off the loss.
_SETTLED = 0.5
# Powers of e.
_STEP_RANGE = (-1.2, 1.2)
_PRIOR_RANGE = (-8.0, 8.0)
# In units. Squared distances up to its square are finite, and so are their squares.
_FARTHEST = 1e30
_LARGEST_VALUE = 1e150


class Metric(NamedTuple):
    """How near neighbours are, and how much they count. The fields are as in ``Neighbours``."""

    units: np.ndarray
    prior: float
    axes: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Neighbours(DropsCaches):
    """Blends of training rows, and how much each counts at a query.

    At a distance of r ``units``, a row's closeness is 1 / (1 + r²)². It counts as its weight times
    its closeness beyond the last neighbour's, the *edge*. The uncorrected model counts as
    ``prior``, an array of one number, plus a few edges. So in a heap of rows that are all about as
    close, no arbitrary few decide.

    ``y`` are the responses, or their residuals from a trend. The weights have a mean of 1.
    Distances are along the columns of ``axes``, if there are any. With ``offsets``, a third of a
    blend's weight lies at each of ``y``, ``y + offsets`` and ``y - offsets``.
    """

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    units: np.ndarray
    prior: np.ndarray
    axes: np.ndarray | None = None
    offsets: np.ndarray | None = None

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self._scaled(self.x))

    def _scaled(self, x: np.ndarray) -> np.ndarray:
        return _scaled(x, self.units, self.axes)

    def nearest(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The distances and positions of each query's neighbours, as (queries, N_NEIGHBOURS)."""
        return self._tree.query(self._scaled(x), N_NEIGHBOURS)

    def shares(self, x: np.ndarray) -> sparse.csr_array:
        """Each row's share in each query's correction, as (queries, rows)."""
        distances, rows = self.nearest(x)
        shares, _ = _shares(1 / (1 + distances**2) ** 2, self.weights[rows], self.prior[0])
        starts = N_NEIGHBOURS * np.arange(len(x) + 1)
        return sparse.csr_array((shares.ravel(), rows.ravel(), starts), (len(x), len(self.x)))

    def correction(self, x: np.ndarray, basis: Basis) -> Correction:
        shares = self.shares(x)
        by_row = shares.tocsc()
        used = np.unique(shares.indices)
        values = np.zeros((len(x), len(basis)))
        for tile in tiles(len(used), min(len(basis), 256)):
            values += by_row[:, used[tile]].tocsr() @ basis(self.x[used[tile]])
        return Correction(shares, self.y, values, self.offsets)

    @classmethod
    def from_rows(cls, rows: Rows, metric: Metric) -> Self:
        """Take rows, or blends of them, as neighbours."""
        weights = rows.weights / rows.weights.mean()
        return cls(rows.x, rows.y, weights, metric.units, np.array([metric.prior]), metric.axes)


def _scaled(x: np.ndarray, units: np.ndarray, axes: np.ndarray | None) -> np.ndarray:
    if axes is not None:
        x = x.clip(-_LARGEST_VALUE, _LARGEST_VALUE) @ axes
    return in_lengthscales(x, 0.0, units).clip(-_FARTHEST, _FARTHEST)


def blended(rows: Rows, metric: Metric) -> tuple[Rows, sparse.csr_array]:
    """Blend rows with their nearest others. Return the blends, and their (blends, rows) shares."""
    shares = blend_shares(_scaled(rows.x, metric.units, metric.axes), rows.y)
    return Rows(shares @ rows.x, shares @ rows.y, shares @ rows.weights), shares


def blended_neighbours(rows: Rows, metric: Metric) -> tuple[Neighbours, sparse.csr_array] | None:
    """Make the neighbours that a model keeps, and give the rows' shares in them too.

    The result is None if too few of the rows differ.
    """
    blends, shares = blended(rows, metric)
    if len(blends) < MIN_BLENDS:
        return None
    neighbours = Neighbours.from_rows(blends, metric)
    return replace(neighbours, offsets=response_offsets(shares, rows.y)), shares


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
) -> Metric | None:
    """Find the metric with which blends of some rows' errors best predict those of other rows.

    The search starts from a multiple of ``units``. It gives None if the rows themselves do no
    better than chance would have them, or if too few of them differ.
    """
    uncorrected = float(queries.weights @ np.square(query_errors).sum(axis=1))
    if not uncorrected:
        return None
    by_chance = 100 * (np.log(uncorrected) - flattery(queries))
    distances, _ = Neighbours.from_rows(known, Metric(units, 1.0)).nearest(queries.x)
    metric = Metric(units * (np.median(distances[:, N_NEIGHBOURS // 4]) / 2 or 1.0), 1.0)
    last_loss = np.inf
    for round_number in range(1, _MAX_ROUNDS_ON_ROWS + 1):
        metric, loss = _improved(metric, known, known_errors, queries, query_errors)
        if round_number > 1 and loss > by_chance:
            return None
        if last_loss - loss < _SETTLED:
            break
        last_loss = loss

    axes = decorrelating_axes(_scaled(drawn_in(known.x), metric.units, None), known.y)
    metric = Metric(np.ones(len(units)), metric.prior, axes / metric.units[:, None])
    blends, shares = blended(known, metric)
    if len(blends) < MIN_BLENDS:
        return None
    for _ in range(_ROUNDS_ON_BLENDS):
        metric, _ = _improved(metric, blends, shares @ known_errors, queries, query_errors)
    return metric


def _improved(
    metric: Metric, known: Rows, known_errors: np.ndarray, queries: Rows, query_errors: np.ndarray
) -> tuple[Metric, float]:
    """Move a metric by one bounded step, with the neighbours that it has. Give its loss too."""
    neighbours = Neighbours.from_rows(known, metric)
    _, rows = neighbours.nearest(queries.x)
    gaps = neighbours._scaled(known.x)[rows] - neighbours._scaled(queries.x)[:, None]
    optimum = optimize.minimize(
        _objective,
        np.r_[np.zeros(len(metric.units)), np.log(metric.prior)],
        (gaps**2, neighbours.weights[rows], known_errors[rows], query_errors, queries.weights),
        method="L-BFGS-B",
        jac=True,
        bounds=[_STEP_RANGE] * len(metric.units) + [_PRIOR_RANGE],
        options={"maxfun": _EVALUATIONS},
    )
    factors = np.exp(optimum.x)
    return Metric(metric.units * factors[:-1], float(factors[-1]), metric.axes), optimum.fun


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
