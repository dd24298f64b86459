"""Blending each row with its nearest others, so that a model can keep blends in place of rows.

Landmarks are means of disjoint groups. Neighbours exist for detail as fine as the rows' spacing,
which such groups lose, so blends overlap. Overlapping means with known shares could be solved for
the rows. The shares are therefore random, and neither they nor their seed is stored.
"""

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from kmedist.kernels.lengthscale import column_spreads
from kmedist.kernels.microaggregation import MIN_GROUP_ROWS
from kmedist.kernels.weighted_sample import neighbourly_order

# No row makes up more than half of a blend.
_OWN_SHARE = (0.4, 0.5)
# Rows that agree to this share of a unit in every column are copies.
_COPY_DISTANCE = 0.01
# A response's spread counts as this many usual steps from a row to its nearest.
_RESPONSE_STEPS = 3.5
# A partner may be this much farther than the nearest, which is far quicker in many columns.
_SLACK = 0.5
_PROBE_ROWS = 2048
_LEAST_EIGENVALUE = 0.02
# At least so many blends share one spread.
_BLENDS_PER_SPREAD = 32
# Three equal masses at −1, 0 and 1 have a standard deviation of 1 over this.
_OFFSET_PER_SPREAD = 1.5**0.5
# A spread below this share of the usual one is rounding error.
_SPREAD_CUT = 1e-6


def partners(points: np.ndarray, y: np.ndarray, most: int | None = None) -> np.ndarray:
    """List each different one of (n, d) points, and then its nearest others, as positions.

    The (n, k) responses count in the distance, so that a blend's response is like its rows', and
    two modes stay two. The result has no rows if too few points differ, and at most ``most``.
    """
    _, distinct = np.unique((points / _COPY_DISTANCE).round(), axis=0, return_index=True)
    distinct.sort()
    if len(distinct) < MIN_GROUP_ROWS:
        return np.empty((0, MIN_GROUP_ROWS), np.int64)
    points = points[distinct]
    steps, _ = KDTree(points).query(points[:_PROBE_ROWS], [2], eps=_SLACK)
    spreads = column_spreads(y, np.ones(len(y))) * np.sqrt(y.shape[1])
    joint = np.c_[points, y[distinct] / spreads * _RESPONSE_STEPS * np.median(steps)]
    _, nearest = KDTree(joint).query(joint[:most], MIN_GROUP_ROWS, eps=_SLACK)
    return distinct[nearest]


def blend_shares(points: np.ndarray, y: np.ndarray) -> sparse.csr_array:
    """Draw each row's share in each blend, as (blends, rows). Arguments are as for ``partners``."""
    members = partners(points, y)
    # Only someone who has the rows can work out this seed.
    rng = np.random.default_rng(members[:_PROBE_ROWS].ravel())
    own = rng.uniform(*_OWN_SHARE, (len(members), 1))
    others = -np.sort(-rng.uniform(1, 2, (len(members), MIN_GROUP_ROWS - 1)))
    shares = np.c_[own, (1 - own) * others / others.sum(axis=1, keepdims=True)]
    offsets = MIN_GROUP_ROWS * np.arange(len(members) + 1)
    return sparse.csr_array((shares.ravel(), members.ravel(), offsets), (len(members), len(points)))


def response_offsets(shares: sparse.csr_array, y: np.ndarray) -> np.ndarray:
    """Find how far to either side each blend's responses must reach, as (blends, k).

    A mean varies less than its rows, so blends alone would give distributions that are too narrow.
    Thirds of a blend at its mean, and at that plus and minus its offset, put the spread back.
    ``shares`` are from ``blend_shares``, and ``y`` are the rows' (n, k) responses.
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


def decorrelating_axes(points: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Find the (d, d) map after which the steps between partners have uncorrelated columns.

    Columns that move together otherwise count the same step several times.
    """
    members = partners(points, y, 4 * _PROBE_ROWS)
    steps = points[members[:, 0]] - points[members[:, 1]]
    directions = steps / np.linalg.norm(steps, axis=1, keepdims=True)
    sizes = np.linalg.norm(directions, axis=0)
    directions /= np.where(sizes > 0, sizes, 1)
    correlations = directions.T @ directions
    np.fill_diagonal(correlations, 1)
    values, vectors = np.linalg.eigh(correlations)
    return vectors / np.sqrt(np.maximum(values, _LEAST_EIGENVALUE)) @ vectors.T
