"""The ways in which views rescale the points, and the landmarks that each scale has."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import special

from kmedist.kernels import Block
from kmedist.kernels.distances import squared_distances
from kmedist.kernels.features.projection import Projection
from kmedist.kernels.lengthscale import median_distance, standard_deviations, without_sentinels
from kmedist.kernels.microaggregation import MIN_GROUP_ROWS, microaggregate, middle_means
from kmedist.loops.columns import N_KNOTS, interpolate_columns
from kmedist.loops.landmarks import landmark_sums
from kmedist.loops.tiles import BlockArrays

STANDARD = "standard"
NORMAL = "normal"
# Only wide data has this scale: the first few of its principal components.
COMPONENTS = "components"
_N_VIEWED_COMPONENTS = 20
# No normal score lies beyond this.
NORMAL_REACH = 4.0
# Standard scores are clipped here, so that their squares stay finite in float32.
_STANDARD_REACH = 1e6

# So many columns of the sample stay in the cache.
_COLUMNS_AT_ONCE = 16

_N_LANDMARKS = 256
# Landmarks that are none of a few distinct points must be more than those, to tell them apart.
MIN_LANDMARKS = 64
_LANDMARKS_AT_ONCE = 16
# Gaussian kernels are smooth, and the landmarks that were chosen first are enough for them.
_N_GAUSSIAN_LANDMARKS = 128

FittedArrays = dict[str, np.ndarray]


def fit_scalings(
    points: np.ndarray, weights: np.ndarray, seed: int, wanted: Collection[str]
) -> FittedArrays:
    """Fit the wanted scalings and their landmarks to distinct (n, d) points with (n,) weights."""
    columns = np.ascontiguousarray(points.T)
    knots, scores = zip(*(safe_knots(column, weights) for column in columns), strict=True)
    # Outliers count in full in the spreads, which keeps them from taking all the landmarks. A
    # column that they hide is still seen on the normal scale. Sentinels are no measurements.
    spreads = np.empty(len(columns))
    center = np.empty(len(columns))
    for start in range(0, len(columns), _COLUMNS_AT_ONCE):
        strip = slice(start, start + _COLUMNS_AT_ONCE)
        measured = np.array([without_sentinels(column, weights) for column in columns[strip]])
        spreads[strip] = standard_deviations(measured.T, weights)
        center[strip] = middle_means(columns[strip].T)
    del columns
    arrays = {
        "center": center,
        "spreads": spreads,
        "knots": np.array(knots),
        "scores": np.array(scores),
    }
    scalings = [scaling for scaling in (STANDARD, NORMAL) if scaling in wanted]
    projection = None
    if COMPONENTS in wanted:
        projection = Projection.fit(points, weights, arrays["center"], arrays["spreads"], seed)
    if projection is not None:
        arrays |= projection.arrays()
        scalings.append(COMPONENTS)
    for scaling in scalings:
        scaled = _rescale(points, scaling, arrays)
        places = _spread_landmarks(scaled, weights, np.random.default_rng([seed, 20]))
        count = max(len(places), MIN_LANDMARKS)
        landmarks = microaggregate(scaled, places, count, np.ones(scaled.shape[1]), seed)
        arrays[f"{scaling}_landmarks"] = landmarks
        lengths = [_median_spacing(landmarks), median_distance(scaled, weights)]
        arrays[f"{scaling}_lengths"] = np.array(lengths)
    return arrays


def _rescale(points: np.ndarray, scaling: str, arrays: FittedArrays) -> np.ndarray:
    """Turn (n, d) points into standard scores, normal scores or principal components.

    A normal score is Φ⁻¹ of a value's mid-rank, so it has no skew and no outliers.
    """
    if scaling == COMPONENTS:
        projection = Projection.from_arrays(arrays)
        assert projection is not None
        return projection(points, _N_VIEWED_COMPONENTS).astype(np.float64)
    if scaling == NORMAL:
        return interpolate_columns(points, arrays["knots"], arrays["scores"])
    scaled = points - arrays["center"]
    scaled /= arrays["spreads"]
    return np.clip(scaled, -_STANDARD_REACH, _STANDARD_REACH, out=scaled)


def rank_knots(column: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Choose a few of a column's values, evenly spread in normal score. Return both."""
    return _thinned(*_normal_scores(column, weights))


def safe_knots(column: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Make ``rank_knots`` that are means of runs of the sorted values, and so no single row's."""
    values, scores = _normal_scores(column, weights)
    if len(values) == 1:
        return _thinned(values, scores)
    n_runs = max(1, len(column) // MIN_GROUP_ROWS)
    starts = np.arange(n_runs) * len(column) // n_runs
    ends = np.append(starts[1:], len(column))
    ordered = np.sort(column)
    means = np.add.reduceat(ordered, starts) / (ends - starts)
    # Rounding must not move the mean of equal values off that value.
    means = means.clip(ordered[starts], ordered[ends - 1])
    knots = means[np.append(True, means[1:] > means[:-1])]
    knot_scores = np.interp(knots, values, scores)
    # One more step at either end keeps the outermost values in their order.
    steps = np.diff(knots) if len(knots) > 1 else [column.std()]
    if knots[0] > values[0]:
        knots = np.append(knots[0] - steps[0], knots)
        knot_scores = np.append(scores[0], knot_scores)
    if knots[-1] < values[-1]:
        knots = np.append(knots, knots[-1] + steps[-1])
        knot_scores = np.append(knot_scores, scores[-1])
    return _thinned(knots, knot_scores)


def _normal_scores(column: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find a column's distinct values, in order, and Φ⁻¹ of their mid-ranks."""
    if np.ptp(weights):
        values, codes = np.unique(column, return_inverse=True)
        masses = np.bincount(codes, weights)
    else:
        # Sorting the values alone is several times as quick as finding their order.
        values, masses = np.unique(column, return_counts=True)
    mid_ranks = (np.cumsum(masses) - masses / 2) / masses.sum()
    return values, np.clip(special.ndtri(mid_ranks), -NORMAL_REACH, NORMAL_REACH)


def _thinned(values: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Keep ``N_KNOTS`` values that are about evenly spread in score, repeating the last if few."""
    kept = np.arange(len(values))
    if len(values) > N_KNOTS:
        wanted = np.linspace(scores[0], scores[-1], N_KNOTS)
        kept = np.unique(np.interp(wanted, scores, kept).round().astype(np.int64))
    kept = kept.take(np.arange(N_KNOTS), mode="clip")
    return values[kept], scores[kept]


def _spread_landmarks(
    points: np.ndarray, weights: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Choose landmarks among (n, d) points by k-means++ seeding, which reaches thin regions too.

    Any first few of them are well spread. Candidates are drawn in batches, so that one product
    updates all the distances. Rejection sampling against the batch's earlier candidates makes the
    draws exact.
    """
    norms = np.einsum("ij,ij->i", points, points)

    def squared_between(rows: np.ndarray, others: np.ndarray | slice) -> np.ndarray:
        sizes = norms[rows, None] + norms[others]
        squared = -2 * points[rows] @ points[others].T
        squared += sizes
        # Points that differ only by rounding count as one.
        sizes *= 1e-12
        squared[squared < sizes] = 0
        return squared

    chosen = rng.choice(len(points), 1, p=weights / weights.sum())
    nearest = squared_between(chosen, slice(None))[0]
    while len(chosen) < _N_LANDMARKS:
        chances = nearest * weights
        if not chances.any():
            break
        drawn = rng.choice(len(points), _LANDMARKS_AT_ONCE, p=chances / chances.sum())
        limits = rng.random(len(drawn)) * nearest[drawn]
        is_too_near = squared_between(drawn, drawn) <= limits[:, None]
        kept = [0]
        for candidate in range(1, len(drawn)):
            if not is_too_near[candidate, kept].any():
                kept.append(candidate)
        chosen = np.append(chosen, drawn[kept])
        nearest = np.minimum(nearest, squared_between(drawn[kept], slice(None)).min(axis=0))
    return points[chosen[:_N_LANDMARKS]]


def _median_spacing(landmarks: np.ndarray) -> float:
    """Find the median distance from a landmark to the nearest other one."""
    if len(landmarks) < 2:
        return 1.0
    squared = squared_distances(landmarks, landmarks)
    np.fill_diagonal(squared, np.inf)
    return float(np.sqrt(np.median(squared.min(axis=1))))


@dataclass(frozen=True, eq=False)
class Landmarks:
    """The landmarks of one scaling, their spacing, and the median distance between points."""

    points: np.ndarray
    spacing: float
    median_distance: float

    @classmethod
    def from_arrays(cls, scaling: str, arrays: FittedArrays) -> Self:
        return cls(arrays[f"{scaling}_landmarks"], *arrays[f"{scaling}_lengths"])

    @property
    def with_gaussians(self) -> np.ndarray:
        """The first landmarks, at which the views of shape evaluate their Gaussian kernels."""
        return self.points[:_N_GAUSSIAN_LANDMARKS]


class ScaledBlock:
    """A block of points on one scale. What several views need of it is computed once."""

    def __init__(self, block: Block, scaling: str, arrays: FittedArrays, dtype: str) -> None:
        self._block = block
        self._scaling = scaling
        self._arrays = arrays
        self._dtype = dtype

    @cached_property
    def points(self) -> np.ndarray:
        return _rescale(self._block.points, self._scaling, self._arrays)

    @property
    def loop_arrays(self) -> BlockArrays:
        return self.points, self._block.weights, self._block.offsets

    def reduce(self, values: np.ndarray) -> np.ndarray:
        """Compute Σ w · value over each bag, from (n, k) values, as (bags, k)."""
        return self._block.reduce(values)

    @cached_property
    def landmark_sums(self) -> dict[str, np.ndarray]:
        """The four sums that share one tile of distances to the landmarks."""
        landmarks = Landmarks.from_arrays(self._scaling, self._arrays)
        sums = landmark_sums(
            self.loop_arrays,
            landmarks.points,
            landmarks.spacing,
            landmarks.median_distance,
            len(landmarks.with_gaussians),
            self._dtype,
        )
        return dict(zip(("closeness", "shares", "wide", "narrow"), sums, strict=True))
