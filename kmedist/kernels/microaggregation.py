"""Microaggregation: landmarks that are means of a few rows, so that a model holds no row."""

import numpy as np

from kmedist.kernels.distances import in_lengthscales, squared_distances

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
    random around those means, which tells nothing more of any row. Points that are all the same
    give one landmark.
    """
    origin = np.median(places, axis=0).astype(np.float64)
    scaled = in_lengthscales(points, origin, units)
    groups = _disjoint_groups(scaled, in_lengthscales(places[:count], origin, units))
    means = points[groups].mean(axis=1, dtype=np.float64)
    spreads = _usual_spreads(scaled[groups].var(axis=1)) * units
    varies = spreads > 0
    if not varies.any():
        return means
    noise = np.zeros((count, points.shape[1]))
    rng = np.random.default_rng([seed, 25])
    noise[:, varies] = rng.normal(size=(count, varies.sum())) * spreads[varies]
    noise[: len(means)] *= _JITTER
    landmarks = means[np.arange(count) % len(means)] + noise
    # A kernel may be defined only where the data lies, as on counts that are never negative.
    return _reflected(landmarks, points.min(axis=0), points.max(axis=0))


def safe_landmarks(
    points: np.ndarray,
    is_summary: np.ndarray,
    chosen: np.ndarray,
    count: int,
    units: np.ndarray,
    seed: int,
) -> np.ndarray:
    """Make up to ``count`` landmarks in place of the points at the ``chosen`` positions.

    A point that ``is_summary`` stands for many rows already, and is kept. The others are
    microaggregated among themselves, since a kept point could be subtracted from a mean.
    """
    kept = points[chosen[is_summary[chosen]]]
    places = points[chosen[~is_summary[chosen]]]
    rows = points[~is_summary]
    if not len(places) or (len(kept) and len(rows) < MIN_GROUP_ROWS):
        return kept
    made = microaggregate(rows, outermost_first(places, units), count - len(kept), units, seed)
    if len(kept):
        # The few rows among summaries may all be copies of one, which no mean can hide.
        made = made[squared_distances(made / units, rows / units).min(axis=1) > _COPY_DISTANCE**2]
    return np.vstack([kept, made])


def without_rows(points: np.ndarray, is_summary: np.ndarray) -> np.ndarray:
    """Keep the points that are summaries, and put a mean in place of every few of the others."""
    if is_summary.all():
        return points
    count = int(is_summary.sum()) + max(1, int((~is_summary).sum()) // MIN_GROUP_ROWS)
    units = np.full(points.shape[1], np.sqrt(points.var(axis=0).sum()) or 1.0)
    return safe_landmarks(points, is_summary, np.arange(len(points)), count, units, 0)


def middle_means(points: np.ndarray) -> np.ndarray:
    """Average each column's middle few values. Medians would be a row if the columns agree."""
    first = max(0, (len(points) - MIN_GROUP_ROWS) // 2)
    middle = np.sort(points, axis=0)[first : len(points) - first]
    # Rounding must not move the mean of equal values off that value.
    return middle.mean(axis=0).clip(middle[0], middle[-1])


def outermost_first(places: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Order places so that those with the fewest neighbours get theirs first."""
    distances = np.linalg.norm(in_lengthscales(places, np.median(places, axis=0), units), axis=1)
    return places[np.argsort(-distances, kind="stable")]


def _disjoint_groups(points: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Give each place its nearest unused rows, while they last. Return (groups, rows) positions.

    Data with too few different rows for one whole group makes one smaller group.
    """
    probed = squared_distances(places[:_PLACES_AT_ONCE], points[:: len(points) // 256 + 1])
    usual = np.median(probed[probed > 0]) if probed.any() else 1.0
    tolerance = _COPY_DISTANCE**2 * min(1.0, usual)
    # Half of each row's squared norm. It is set to infinity when the row is used.
    half_norms = np.einsum("ij,ij->i", points, points) / 2
    groups: list[list[int]] = []
    for start in range(0, len(places), _PLACES_AT_ONCE):
        for products in places[start : start + _PLACES_AT_ONCE] @ points.T:
            group = _take_nearest(points, products, half_norms, tolerance)
            if len(group) < MIN_GROUP_ROWS:
                return np.array(groups or [group])
            groups.append(group)
    return np.array(groups)


def _take_nearest(
    points: np.ndarray, products: np.ndarray, half_norms: np.ndarray, tolerance: float
) -> list[int]:
    """Take the different rows nearest to a place, given their inner products with it.

    They are marked as used in ``half_norms``, and so are any copies of them that are met on the
    way.
    """
    remoteness = half_norms - products
    group: list[int] = []
    while len(group) < MIN_GROUP_ROWS:
        row = int(remoteness.argmin())
        if half_norms[row] == np.inf:
            break
        half_norms[row] = np.inf
        remoteness[row] = np.inf
        steps = (points[row] - points[member] for member in group)
        if all(step @ step > tolerance for step in steps):
            group.append(row)
    return group


def _usual_spreads(variances: np.ndarray) -> np.ndarray:
    """Find each column's spread within a usual group, from their (groups, columns) variances.

    Every group has an equal say, so one with an outlier neither sets the spreads nor shows in them.
    """
    totals = variances.sum(axis=1, keepdims=True)
    shares = variances / np.where(totals > 0, totals, 1)
    return np.sqrt(np.median(totals) * shares.mean(axis=0))


def _reflected(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Mirror values into each column's range. Clipping would put them on rows at its corners."""
    values = np.where(values < low, 2 * low - values, values)
    values = np.where(values > high, 2 * high - values, values)
    return np.where(values < low, (low + high) / 2, values)
