"""Telling when a query lies far from the training data, by two tests.

``Support`` uses the kernel's own distance. That alone is not enough: a column along which y changes
smoothly learns a long lengthscale, and so stays "near" long after the data has ended. ``Ranges``
therefore checks each column against the values that it took in training.

Both set aside wild values, such as a code of −9999, which would otherwise stretch what counts as
near.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from kmedist.data.rows import tiles
from kmedist.kernels import Kernel
from kmedist.kernels.distances import squared_distances
from kmedist.kernels.lengthscale import median_distance
from kmedist.kernels.microaggregation import MIN_GROUP_ROWS, microaggregate

# Each test must pass this share of the training rows, had they been held out.
_ORDINARY_SHARE = 0.99
# The embeddings from which principal axes and usual distances are found.
_MAX_EMBEDDINGS = 512

# Ranges. The margin is a share of an axis's range.
_MIN_MARGIN = 0.25
# A range counts as at most this many times that of its middle 98%, or one wild value would
# widen every margin.
_MAX_RANGE_RATIO = 4
_MAX_GAPS = 4
_PRINCIPAL_AXES = 8

# Wild values lie this many times as far from the median as any other, in at most this share of
# the rows.
_WILD_RATIO = 5
_MAX_WILD_SHARE = 0.1
# Beyond this many times the wild distance, even a shared value would take the others' digits.
_MAX_ISLAND_DISTANCE = 1e5

# Support.
_MAX_ANCHORS = 256
_MAX_REACH_IN_LENGTHSCALES = 4
_NEIGHBOUR_MARGIN = 1.5
# As a share of the embeddings' diameter.
_MIN_REACH = 0.25
# A stray lies this many times as far from its neighbours as nine in ten embeddings do.
_STRAY_RATIO = 2.5


@dataclass(frozen=True, eq=False)
class Ranges:
    """The open intervals, along each axis, that are far from every training row.

    ``gaps`` has their starts and stops, as (gaps, 2, axes). The axes are the data's own columns if
    ``axes`` is None, and otherwise the columns of that (d, axes) matrix.
    """

    gaps: np.ndarray
    axes: np.ndarray | None = None

    @classmethod
    def from_columns(cls, x: np.ndarray, units: np.ndarray) -> Self:
        """Find the ranges of (n, d) rows. A constant column's width is its entry of ``units``.

        Wild values are no part of a range. But one that several rows share is itself not far.
        """
        is_wild = np.abs(x - np.median(x, axis=0)) > _wild_distances(x)
        tame = np.where(is_wild, np.median(x, axis=0), x)
        ordered = np.sort(tame, axis=0)
        widths = ordered[-1] - ordered[0]
        middles = np.ptp(np.quantile(ordered, [0.01, 0.99], axis=0), axis=0)
        widths = np.where(middles > 0, np.minimum(widths, _MAX_RANGE_RATIO * middles), widths)
        widths = np.where(widths > 0, widths, units)
        gaps = _gaps(tame, ordered, widths)
        for j in np.flatnonzero(is_wild.any(axis=0)).tolist():
            gaps = _with_islands(gaps, j, _islands(x[is_wild[:, j], j], widths[j]))
        return cls(gaps)

    @classmethod
    def from_embeddings(cls, x: np.ndarray) -> Self:
        """Find the ranges of (n, d) embeddings along their first principal axes.

        A single feature of an embedding means nothing, so its range would not either. Every axis
        takes its margins from the widest range.
        """
        embeddings = x[:_MAX_EMBEDDINGS]
        centred = embeddings - embeddings.mean(axis=0)
        axes = np.linalg.svd(centred, full_matrices=False).Vh[:_PRINCIPAL_AXES].T
        scores = x @ axes
        widths = np.full(axes.shape[1], np.ptp(scores, axis=0).max() or 1.0)
        return cls(_gaps(scores, np.sort(scores, axis=0), widths), np.ascontiguousarray(axes))

    def excludes(self, x: np.ndarray) -> np.ndarray:
        """Mark the rows of x, which is (q, d), that lie in a gap along any axis."""
        values = x if self.axes is None else x @ self.axes
        is_far = np.zeros(len(x), bool)
        for starts, stops in self.gaps:
            is_far |= ((starts < values) & (values < stops)).any(axis=1)
        return is_far


def clip_wild_values(x: np.ndarray) -> np.ndarray:
    """Move the wild values of (n, d) rows, such as −9999, to just beyond the other values.

    A wild value that several rows share may mark a kind of row. It stays, unless it is so large
    that it would take the others' digits.
    """
    medians = np.median(x, axis=0)
    distances = _wild_distances(x)
    drawn = np.clip(x, medians - distances, medians + distances)
    for j in np.flatnonzero(np.isfinite(distances)):
        column = x[:, j]
        is_computable = np.abs(column - medians[j]) < _MAX_ISLAND_DISTANCE * distances[j]
        for low, high in _islands(column[column != drawn[:, j]], distances[j] / _WILD_RATIO):
            stays = is_computable & (low <= column) & (column <= high)
            drawn[stays, j] = column[stays]
    return drawn


def _wild_distances(x: np.ndarray) -> np.ndarray:
    """Find each column's distance from its median beyond which values are wild, or infinity.

    Wild values are a few that all lie several times as far out as any other.
    """
    sizes = np.sort(np.abs(x - np.median(x, axis=0)), axis=0)
    n_beyond = np.arange(len(x) - 1, 0, -1)[:, None]
    # In a column that is mostly one value, the others are not wild for that.
    max_wild = np.minimum(max(1, _MAX_WILD_SHARE * len(x)), (sizes > 0).sum(axis=0) / 2)
    limits = _WILD_RATIO * sizes[:-1]
    is_leap = (n_beyond <= max_wild) & (sizes[1:] > limits)
    return np.where(is_leap, limits, np.inf).min(axis=0, initial=np.inf)


def _islands(wild: np.ndarray, width: float) -> list[tuple[float, float]]:
    """Find the intervals in which several of a column's wild values lie, widened by ``width``."""
    ordered = np.sort(wild)
    # Values far out may be as far apart, and are not all one code.
    is_break = np.diff(ordered) > np.maximum(width, np.abs(ordered[1:]) / 2)
    runs = np.split(ordered, np.flatnonzero(is_break) + 1)
    longest = sorted(runs, key=len)[-_MAX_GAPS:]
    return [(run[0] - width, run[-1] + width) for run in longest if len(run) >= MIN_GROUP_ROWS]


def _with_islands(gaps: np.ndarray, axis: int, islands: list[tuple[float, float]]) -> np.ndarray:
    """Cut some intervals out of one axis's gaps. Unused gaps run from 0 to 0, so are empty."""
    pieces = [(start, stop) for start, stop in gaps[:, :, axis] if start < stop]
    for low, high in islands:
        below = [(start, min(stop, low)) for start, stop in pieces if start < low]
        above = [(max(start, high), stop) for start, stop in pieces if stop > high]
        pieces = below + above
    gaps = np.pad(gaps, [(0, max(0, len(pieces) - len(gaps))), (0, 0), (0, 0)])
    gaps[:, :, axis] = 0
    gaps[: len(pieces), :, axis] = pieces
    return gaps


def _gaps(x: np.ndarray, ordered: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Find the gaps beyond both ends of each column, and the widest within it, as (gaps, 2, d).

    x is (n, d), ``ordered`` has each of its columns sorted, and ``widths`` are their (d,) ranges.
    """
    margin = _margin(x, ordered, widths)
    infinite = np.full(len(widths), np.inf)
    gaps = [(-infinite, ordered[0] - margin * widths), (ordered[-1] + margin * widths, infinite)]
    # Answering between two levels of a column is interpolation, so an inner gap must dwarf the
    # usual range.
    inner_margins = max(margin, 1) * widths
    columns = np.arange(len(widths))
    for below in np.argsort(np.diff(ordered, axis=0), axis=0)[-_MAX_GAPS:]:
        starts = ordered[below, columns] + inner_margins
        stops = ordered[below + 1, columns] - inner_margins
        if (starts < stops).any():
            gaps.append((starts, stops))
    return np.array(gaps)


def _margin(x: np.ndarray, ordered: np.ndarray, widths: np.ndarray) -> float:
    """Choose how far beyond its range a value may lie, as a share of the range's width.

    With few rows or many columns, an ordinary new row often sets a record in some column. The
    margin grows to allow for that.
    """
    if len(x) < 3:
        return 1.0
    excesses = np.zeros(len(x))
    spans = ordered[-1] - ordered[0]
    for rows, leads in (
        (x.argmin(axis=0), ordered[1] - ordered[0]),
        (x.argmax(axis=0), ordered[-1] - ordered[-2]),
    ):
        # How far each record would lie outside the range, had its row been held out.
        widths_without = np.minimum(widths, spans - leads)
        np.maximum.at(excesses, rows, leads / np.where(widths_without > 0, widths_without, widths))
    # The very largest is passed over, since it may be a wild value.
    rank = min(int(_ORDINARY_SHARE * len(x)), len(x) - 2)
    return max(_MIN_MARGIN, float(np.sort(excesses)[rank]))


@dataclass(frozen=True, eq=False)
class Support:
    """The region that the training rows fill, as balls of radius ``reach`` around some anchors.

    Rows are centred on ``center`` and divided by ``units``, both (d,), before they are compared
    with the (a, d) ``anchors``. Each anchor is a mean of several rows. A row also lies outside if
    its inner product with the centre is below ``floor``. That and ``reach`` are arrays of one
    number, as they are stored.

    A query's weights cannot do this job: with random features, they may sum to anything far from
    the data.
    """

    center: np.ndarray
    units: np.ndarray
    anchors: np.ndarray
    reach: np.ndarray
    floor: np.ndarray

    @classmethod
    def from_rows(
        cls, kernel: Kernel, x: np.ndarray, are_bounded: bool, groups: np.ndarray | None, seed: int
    ) -> Self:
        """Find the support of (n, d) training rows, which may have (n,) group codes.

        Rows that ``are_bounded``, as embeddings are, never lie far apart. A far one instead has a
        small inner product with their centre.
        """
        tame = clip_wild_values(x)
        center = tame.mean(axis=0)
        units = kernel.column_units(x)
        scaled = (tame - center) / units
        spread_out = _farthest_first(scaled)
        count = max(1, min(len(spread_out), len(x) // MIN_GROUP_ROWS))
        anchors = microaggregate(scaled, scaled[spread_out], count, np.ones(len(units)), seed)
        distances = np.sqrt(_squared_to_nearest(scaled, anchors).clip(0))
        covering_radius = np.quantile(distances, _ORDINARY_SHARE, method="lower")

        usual_reach = 3 * median_distance(scaled, np.ones(len(x)))
        if kernel.has_lengthscale:
            usual_reach = min(usual_reach, _MAX_REACH_IN_LENGTHSCALES)
        floor = -np.inf
        if are_bounded:
            usual_reach = min(usual_reach, _neighbour_reach(scaled, spread_out, groups))
            min_overlap = (x @ center).min()
            if min_overlap > 0:
                floor = min_overlap / 3
        reach = max(usual_reach, 2 * covering_radius)
        return cls(center, units, anchors, np.array([reach]), np.array([floor]))

    def excludes(self, x: np.ndarray) -> np.ndarray:
        """Mark the rows of x, which is (q, d), that lie outside the support."""
        scaled = np.clip((x - self.center) / self.units, -1e100, 1e100)
        is_beyond_reach = _squared_to_nearest(scaled, self.anchors) > self.reach[0] ** 2
        return is_beyond_reach | (x @ self.center < self.floor[0])


def find_strays(embeddings: np.ndarray) -> np.ndarray:
    """Mark the (n, d) embeddings that lie nearly alone, as that of a bag of sentinels does.

    Far bags all look alike to a kernel, so one stray in training would make them all seem near.
    """
    others = embeddings[:_MAX_EMBEDDINGS]
    rank = min(MIN_GROUP_ROWS, len(others)) - 1
    parts = (squared_distances(embeddings[rows], others) for rows in tiles(len(embeddings), 1024))
    squared = np.concatenate([np.partition(part, rank)[:, rank] for part in parts])
    usual = np.quantile(squared, 0.9, method="lower")
    return (squared > _STRAY_RATIO**2 * usual) & (usual > 0)


def _squared_to_nearest(x: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """Find each row's squared distance from the nearest anchor."""
    half_norms = np.einsum("ij,ij->i", anchors, anchors) / 2
    closeness = [(x[rows] @ anchors.T - half_norms).max(axis=1) for rows in tiles(len(x), 1024)]
    return np.einsum("ij,ij->i", x, x) - 2 * np.concatenate(closeness)


def _farthest_first(x: np.ndarray) -> np.ndarray:
    """Choose the positions of rows that cover x, by farthest-first traversal.

    Each is the row farthest from those before it, so rare kinds of row get an anchor too.
    """
    norms = np.einsum("ij,ij->i", x, x)
    squared_to_nearest = np.full(len(x), np.inf)
    chosen = [0]
    for _ in range(min(_MAX_ANCHORS, len(x) - 1)):
        latest = chosen[-1]
        squared_to_latest = norms - 2 * x @ x[latest] + norms[latest]
        np.minimum(squared_to_nearest, squared_to_latest, out=squared_to_nearest)
        chosen.append(int(squared_to_nearest.argmax()))
    return np.array(list(dict.fromkeys(chosen)))


def _neighbour_reach(x: np.ndarray, anchors: np.ndarray, groups: np.ndarray | None) -> float:
    """Estimate a distance from the nearest anchor that a new embedding rarely exceeds.

    ``anchors`` are positions among the (n, d) embeddings x.
    """
    embeddings = x[:_MAX_EMBEDDINGS]
    distances = np.sqrt(squared_distances(embeddings, x[anchors]))
    diameter = distances.max()
    # A new bag has no copy of itself among the anchors, and none of its group.
    distances[distances <= 1e-6 * diameter] = np.inf
    if groups is not None:
        distances[groups[: len(embeddings), None] == groups[anchors]] = np.inf
    nearest = np.quantile(distances.min(axis=1), _ORDINARY_SHARE, method="higher")
    return float(max(_NEIGHBOUR_MARGIN * nearest, _MIN_REACH * diameter))
