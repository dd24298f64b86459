"""Landmarks that are no rows of the data, so that a model can be handed on without its rows."""

import numpy as np

from kmedist.kernels.lengthscale import squared_distances

# Whatever a model stores of its training rows is a mean over at least so many different ones.
MIN_GROUP_ROWS = 3
# Rows count as copies within this share of a unit, or of the usual distance if that is less.
_COPY_DISTANCE = 0.01
# Means move by this share of a group's spread. On a grid, the mean of three rows is often a row.
_JITTER = 0.1
_PLACES_AT_ONCE = 64


def microaggregate(
    points: np.ndarray, places: np.ndarray, count: int, units: np.ndarray, seed: int
) -> np.ndarray:
    """Make ``count`` landmarks for the (n, d) ``points``, near the first of some (m, d) ``places``.

    Each place in turn gets the mean of the three different rows that lie nearest, in the columns'
    (d,) ``units``. The means are unweighted and share no row, so none is mostly one row, and they
    cannot be solved for the rows. Once places or rows run out, further landmarks are drawn at
    random around those means, which tells nothing more of any row.
    """
    origin = np.median(places, axis=0)
    groups = _disjoint_groups((points - origin) / units, (places[:count] - origin) / units)
    members = points[groups].astype(np.float64)
    means = members.mean(axis=1)
    spreads = _usual_spreads((members - means[:, None]) / units) * units
    noise = np.random.default_rng([seed, 25]).normal(size=(count, points.shape[1])) * spreads
    noise[: len(means)] *= _JITTER
    landmarks = means[np.arange(count) % len(means)] + noise
    # A kernel may be defined only where the data lies, as on counts that are never negative.
    return _reflected(landmarks, points.min(axis=0), points.max(axis=0))


def outermost_first(places: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Order places so that those with the fewest neighbours get theirs first."""
    distances = np.linalg.norm((places - places.mean(axis=0)) / units, axis=1)
    return places[np.argsort(-distances, kind="stable")]


def _disjoint_groups(points: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Give each place its nearest unused rows, while they last. Return (groups, rows) positions.

    Data with too few different rows for one whole group makes one smaller group.
    """
    probed = squared_distances(places[:_PLACES_AT_ONCE], points[:: len(points) // 256 + 1])
    usual = np.median(probed[probed > 0]) if probed.any() else 1.0
    tolerance = _COPY_DISTANCE**2 * min(1.0, usual)
    is_used = np.zeros(len(points), bool)
    groups: list[list[int]] = []
    for start in range(0, len(places), _PLACES_AT_ONCE):
        for squared in squared_distances(places[start : start + _PLACES_AT_ONCE], points):
            group = _take_nearest(points, squared, is_used, tolerance)
            if len(group) < MIN_GROUP_ROWS:
                return np.array(groups or [group])
            groups.append(group)
    return np.array(groups)


def _take_nearest(
    points: np.ndarray, squared: np.ndarray, is_used: np.ndarray, tolerance: float
) -> list[int]:
    """Take one group of different rows by their ``squared`` distances, and mark them as used.

    Copies of its rows that are met on the way are used up too.
    """
    squared[is_used] = np.inf
    group: list[int] = []
    while len(group) < MIN_GROUP_ROWS:
        row = int(squared.argmin())
        if is_used[row]:
            break
        is_used[row] = True
        squared[row] = np.inf
        steps = (points[row] - points[member] for member in group)
        if all(step @ step > tolerance for step in steps):
            group.append(row)
    return group


def _usual_spreads(residuals: np.ndarray) -> np.ndarray:
    """Find each column's spread within a usual group, from (groups, rows, columns) residuals.

    Every group has an equal say, so one with an outlier neither sets the spreads nor shows in them.
    """
    variances = np.square(residuals).mean(axis=1)
    totals = variances.sum(axis=1, keepdims=True)
    shares = variances / np.where(totals > 0, totals, 1)
    return np.sqrt(np.median(totals) * shares.mean(axis=0))


def _reflected(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Mirror values into each column's range. Clipping would put them on rows at its corners."""
    values = np.where(values < low, 2 * low - values, values)
    values = np.where(values > high, 2 * high - values, values)
    return np.where(values < low, (low + high) / 2, values)
