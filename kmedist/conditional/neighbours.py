"""Correcting a large model by what it gets wrong at a query's nearest training rows.

Landmarks cannot follow detail that is finer than their spacing, such as one day's weather. With a
share a_j for each neighbour, a query's weights w(x) become w(x) + Σ a_j (e_j − w(x_j)), where e_j
puts all the weight on row j. They stay linear in the responses, and their sum stays near 1.

A stored model must hold no row, so its neighbours are *blends*: weighted means of a row and its
nearest others. Means of disjoint groups, as landmarks are, would lose the fine detail, so blends
overlap. Overlapping means with known shares could be solved for the rows. The shares are therefore
random, and neither they nor their seed is stored.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import optimize, sparse
from scipy.spatial import KDTree

from kmedist.conditional.basis import Basis
from kmedist.conditional.far_queries import clip_wild_values
from kmedist.conditional.readout import Correction
from kmedist.data.rows import Rows, tiles
from kmedist.kernels.distances import in_lengthscales
from kmedist.kernels.features.feature_map import DropsCaches
from kmedist.kernels.lengthscale import column_spreads
from kmedist.kernels.microaggregation import MIN_GROUP_ROWS
from kmedist.kernels.weighted_sample import neighbourly_order

# Stored models depend on these two.
N_NEIGHBOURS = 32
_EDGE_ROWS = 4
_MIN_BLENDS = 3 * N_NEIGHBOURS
# Each round finds the neighbours again, and then moves the units by a bounded step.
_MAX_ROUNDS_ON_ROWS = 8
_ROUNDS_ON_BLENDS = 2
_MAX_EVALUATIONS = 8
# The rounds on rows end once one takes less than so many percent off the loss.
_SETTLED = 0.5
# The natural logarithms of one round's factors on the units, and of the prior.
_STEP_RANGE = (-1.2, 1.2)
_PRIOR_RANGE = (-8.0, 8.0)
# In units. Squared distances up to its square are finite, and so are their squares.
_MAX_DISTANCE = 1e30
_MAX_VALUE = 1e150

# No row makes up more than half of a blend.
_OWN_SHARE = (0.4, 0.5)
# Rows that agree to this share of a unit in every column are copies.
_COPY_DISTANCE = 0.01
# A response's spread counts as this many usual steps from a row to its nearest.
_RESPONSE_STEPS = 3.5
# A partner may be this much farther than the nearest, which is far quicker in many columns.
_SLACK = 0.5
_PROBE_ROWS = 2048
_MIN_EIGENVALUE = 0.02
# At least so many blends share one spread.
_BLENDS_PER_SPREAD = 32
# Three equal masses at −1, 0 and 1 have a standard deviation of 1 over this.
_OFFSET_PER_SPREAD = 1.5**0.5
# A spread below this share of the usual one is rounding error.
_SPREAD_CUT = 1e-6


class NeighbourMetric(NamedTuple):
    """How near neighbours are, and how much they count. The fields are as in ``Neighbours``."""

    units: np.ndarray
    prior: float
    axes: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Neighbours(DropsCaches):
    """Blends of training rows, and the rule for how much each counts at a query.

    At a distance r, a blend's closeness is 1 / (1 + r²)². The closeness of a query's last neighbour
    is the *edge*. A blend counts as its weight times its closeness beyond the edge, and the
    uncorrected model counts as ``prior`` plus a few edges. So among many blends that are all about
    as close, no arbitrary few decide.

    Attributes
    ----------
    x, y, weights : arrays of shape (blends, d), (blends, k) and (blends,)
        ``y`` are responses, or residuals from a trend. The weights have a mean of 1.
    units, axes : arrays of shape (d,), and (d, d) or None
        Distances are between the rows ``x @ axes / units``.
    prior : array of shape (1,)
    offsets : array of shape (blends, k), or None
        A third of a blend's weight lies at each of ``y``, ``y + offsets`` and ``y - offsets``.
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
        """Find the distances and positions of (q, d) queries' neighbours, as (q, N_NEIGHBOURS)."""
        return self._tree.query(self._scaled(x), N_NEIGHBOURS)

    def shares(self, x: np.ndarray) -> sparse.csr_array:
        """Compute each blend's share in each query's correction, as a sparse (q, blends)."""
        distances, rows = self.nearest(x)
        shares, _ = _neighbour_shares(
            1 / (1 + distances**2) ** 2, self.weights[rows], self.prior[0]
        )
        starts = N_NEIGHBOURS * np.arange(len(x) + 1)
        return sparse.csr_array((shares.ravel(), rows.ravel(), starts), (len(x), len(self.x)))

    def correction(self, x: np.ndarray, basis: Basis) -> Correction:
        """Make the correction of (q, d) queries, for a model that is linear in ``basis``."""
        shares = self.shares(x)
        by_row = shares.tocsc()
        used = np.unique(shares.indices)
        values = np.zeros((len(x), len(basis)))
        for tile in tiles(len(used), min(len(basis), 256)):
            values += by_row[:, used[tile]].tocsr() @ basis(self.x[used[tile]])
        return Correction(shares, self.y, values, self.offsets)

    @classmethod
    def from_rows(cls, rows: Rows, metric: NeighbourMetric) -> Self:
        """Take rows, or blends of them, as neighbours."""
        weights = rows.weights / rows.weights.mean()
        return cls(rows.x, rows.y, weights, metric.units, np.array([metric.prior]), metric.axes)


def _scaled(x: np.ndarray, units: np.ndarray, axes: np.ndarray | None) -> np.ndarray:
    """Map (n, d) rows to a metric's coordinates, clipped so that distances stay finite."""
    if axes is not None:
        x = x.clip(-_MAX_VALUE, _MAX_VALUE) @ axes
    return in_lengthscales(x, 0.0, units).clip(-_MAX_DISTANCE, _MAX_DISTANCE)


def _blend_rows(rows: Rows, metric: NeighbourMetric) -> tuple[Rows, sparse.csr_array]:
    """Blend rows with their nearest others. Return the blends, and their (blends, rows) shares."""
    shares = _draw_blend_shares(_scaled(rows.x, metric.units, metric.axes), rows.y)
    return Rows(shares @ rows.x, shares @ rows.y, shares @ rows.weights), shares


def blended_neighbours(
    rows: Rows, metric: NeighbourMetric
) -> tuple[Neighbours, sparse.csr_array] | None:
    """Make the neighbours that a model keeps, and the sparse (blends, rows) shares in them.

    Return None if too few of the rows differ.
    """
    blends, shares = _blend_rows(rows, metric)
    if len(blends) < _MIN_BLENDS:
        return None
    neighbours = Neighbours.from_rows(blends, metric)
    return replace(neighbours, offsets=_response_offsets(shares, rows.y)), shares


def _neighbour_shares(
    closeness: np.ndarray, weights: np.ndarray, prior: float
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the (q, neighbours) shares, and the (q, 1) totals that they are shares of."""
    edges = closeness.min(axis=1, keepdims=True)
    counts = weights * (closeness - edges)
    totals = prior + _EDGE_ROWS * edges + counts.sum(axis=1, keepdims=True)
    return counts / totals, totals


def optimism(queries: Rows) -> float:
    """Estimate the share of some rows' loss that a metric removes just by being fitted to them."""
    return (queries.x.shape[1] + 1) / len(queries)


def fit_metric(
    known: Rows,
    known_errors: np.ndarray,
    queries: Rows,
    query_errors: np.ndarray,
    units: np.ndarray,
) -> NeighbourMetric | None:
    """Find the metric under which the errors of ``known`` rows best predict those of ``queries``.

    Each array of errors has a row for each of its rows. The search starts from a multiple of the
    (d,) ``units``, runs on the rows themselves, and ends on their blends. Return None if the rows
    do no better than chance, or if too few of them differ.
    """
    uncorrected = float(queries.weights @ np.square(query_errors).sum(axis=1))
    if not uncorrected:
        return None
    by_chance = 100 * (np.log(uncorrected) - optimism(queries))
    distances, _ = Neighbours.from_rows(known, NeighbourMetric(units, 1.0)).nearest(queries.x)
    metric = NeighbourMetric(units * (np.median(distances[:, N_NEIGHBOURS // 4]) / 2 or 1.0), 1.0)
    last_loss = np.inf
    for round_number in range(1, _MAX_ROUNDS_ON_ROWS + 1):
        metric, loss = _improve_metric(metric, known, known_errors, queries, query_errors)
        if round_number > 1 and loss > by_chance:
            return None
        if last_loss - loss < _SETTLED:
            break
        last_loss = loss

    axes = _decorrelating_axes(_scaled(clip_wild_values(known.x), metric.units, None), known.y)
    metric = NeighbourMetric(np.ones(len(units)), metric.prior, axes / metric.units[:, None])
    blends, shares = _blend_rows(known, metric)
    if len(blends) < _MIN_BLENDS:
        return None
    for _ in range(_ROUNDS_ON_BLENDS):
        metric, _ = _improve_metric(metric, blends, shares @ known_errors, queries, query_errors)
    return metric


def _improve_metric(
    metric: NeighbourMetric,
    known: Rows,
    known_errors: np.ndarray,
    queries: Rows,
    query_errors: np.ndarray,
) -> tuple[NeighbourMetric, float]:
    """Take one bounded step of L-BFGS with the neighbours held fixed. Give the new loss too."""
    neighbours = Neighbours.from_rows(known, metric)
    _, rows = neighbours.nearest(queries.x)
    scaled_known = _scaled(known.x, metric.units, metric.axes)
    gaps = scaled_known[rows] - _scaled(queries.x, metric.units, metric.axes)[:, None]
    optimum = optimize.minimize(
        _objective,
        np.r_[np.zeros(len(metric.units)), np.log(metric.prior)],
        (gaps**2, neighbours.weights[rows], known_errors[rows], query_errors, queries.weights),
        method="L-BFGS-B",
        jac=True,
        bounds=[_STEP_RANGE] * len(metric.units) + [_PRIOR_RANGE],
        options={"maxfun": _MAX_EVALUATIONS},
    )
    factors = np.exp(optimum.x)
    return NeighbourMetric(
        metric.units * factors[:-1], float(factors[-1]), metric.axes
    ), optimum.fun


def _objective(
    logs: np.ndarray,
    squared_gaps: np.ndarray,
    weights: np.ndarray,
    errors: np.ndarray,
    query_errors: np.ndarray,
    query_weights: np.ndarray,
) -> tuple[float, np.ndarray]:
    """Compute 100 times the logarithm of the squared error after correction, and its gradient.

    ``logs`` has the logarithms of d factors on the units, and last that of the prior.
    ``squared_gaps`` is (q, neighbours, d), ``weights`` (q, neighbours), ``errors`` (q, neighbours,
    e) and ``query_errors`` (q, e).
    """
    column_factors = np.exp(-2 * logs[:-1])
    prior = np.exp(logs[-1])
    falls = 1 / (1 + squared_gaps @ column_factors)
    shares, totals = _neighbour_shares(falls**2, weights, prior)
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


def _find_partners(points: np.ndarray, y: np.ndarray, max_blends: int | None = None) -> np.ndarray:
    """Choose the rows of each blend: one of the distinct (n, d) points, and its nearest others.

    The (n, k) responses count in the distance, so that a blend's response is like its rows', and
    two modes stay two. The result has positions, as (blends, MIN_GROUP_ROWS), and is empty if too
    few points differ.
    """
    _, distinct = np.unique((points / _COPY_DISTANCE).round(), axis=0, return_index=True)
    distinct.sort()
    if len(distinct) < MIN_GROUP_ROWS:
        return np.empty((0, MIN_GROUP_ROWS), np.int64)
    points = points[distinct]
    steps, _ = KDTree(points).query(points[:_PROBE_ROWS], [2], eps=_SLACK)
    spreads = column_spreads(y, np.ones(len(y))) * np.sqrt(y.shape[1])
    joint = np.c_[points, y[distinct] / spreads * _RESPONSE_STEPS * np.median(steps)]
    _, nearest = KDTree(joint).query(joint[:max_blends], MIN_GROUP_ROWS, eps=_SLACK)
    return distinct[nearest]


def _draw_blend_shares(points: np.ndarray, y: np.ndarray) -> sparse.csr_array:
    """Draw the share of each of (n, d) points in each blend, as a sparse (blends, n)."""
    members = _find_partners(points, y)
    # Only someone who has the rows can work out this seed.
    rng = np.random.default_rng(members[:_PROBE_ROWS].ravel())
    own = rng.uniform(*_OWN_SHARE, (len(members), 1))
    others = -np.sort(-rng.uniform(1, 2, (len(members), MIN_GROUP_ROWS - 1)))
    shares = np.c_[own, (1 - own) * others / others.sum(axis=1, keepdims=True)]
    offsets = MIN_GROUP_ROWS * np.arange(len(members) + 1)
    return sparse.csr_array((shares.ravel(), members.ravel(), offsets), (len(members), len(points)))


def _response_offsets(shares: sparse.csr_array, y: np.ndarray) -> np.ndarray:
    """Find how far to either side each blend's responses must reach, as (blends, k).

    A mean varies less than its rows, so blends alone would give distributions that are too narrow.
    Putting thirds of a blend at its mean, and at that plus and minus its offset, restores the
    spread. ``shares`` is (blends, n), and ``y`` has the rows' (n, k) responses.
    """
    means = shares @ y
    deviations = y[shares.indices] - means.repeat(MIN_GROUP_ROWS, axis=0)
    terms = shares.data[:, None] * deviations**2
    own = np.sqrt(terms.reshape(len(means), MIN_GROUP_ROWS, -1).sum(axis=1))
    # A blend's own spread would tell more of its rows, so it gets that of blends like it.
    usual = np.empty_like(own)
    for run in np.array_split(neighbourly_order(means), max(1, len(means) // _BLENDS_PER_SPREAD)):
        usual[run] = np.median(own[run], axis=0)
    # A value that all three rows share, such as zero, stays a point.
    offsets = np.where(own > _SPREAD_CUT * usual, _OFFSET_PER_SPREAD * usual, 0)
    # Mass beyond the responses' range would be moved back inside, which would shift the mean.
    room = np.minimum(means - means.min(axis=0), means.max(axis=0) - means)
    # With like signs, the offsets would make several responses move together.
    signs = np.random.default_rng(0).choice([-1, 1], means.shape)
    return signs * np.minimum(offsets, room)


def _decorrelating_axes(points: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Find the (d, d) map after which the steps between partners have uncorrelated columns.

    Columns that move together otherwise count the same step several times.
    """
    members = _find_partners(points, y, 4 * _PROBE_ROWS)
    steps = points[members[:, 0]] - points[members[:, 1]]
    directions = steps / np.linalg.norm(steps, axis=1, keepdims=True)
    sizes = np.linalg.norm(directions, axis=0)
    directions /= np.where(sizes > 0, sizes, 1)
    correlations = directions.T @ directions
    np.fill_diagonal(correlations, 1)
    values, vectors = np.linalg.eigh(correlations)
    return vectors / np.sqrt(np.maximum(values, _MIN_EIGENVALUE)) @ vectors.T
