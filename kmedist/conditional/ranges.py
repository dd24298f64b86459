"""The values that the training rows take along each axis, to tell when a query lies beyond them.

The kernel's own distance cannot tell. A column along which y changes smoothly learns a long
lengthscale, and so stays "near" long after the data has ended.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from kmedist.kernels.microaggregation import MIN_GROUP_ROWS

# As a share of an axis's range.
_LEAST_MARGIN = 0.25
# The share of training rows that must be within reach of the others.
_ORDINARY = 0.99
# A range counts as at most this many times that of its middle 98%, or one wild value would
# widen every margin.
_WIDEST_RANGE = 4
_MOST_GAPS = 4
# Wild values lie this many times as far from the median as any other, in at most this share of
# the rows.
_WILD_RATIO = 5
_MOST_WILD = 0.1
_FARTHEST_ISLAND = 1e5
_PRINCIPAL_AXES = 8
_MOST_EMBEDDINGS = 512


@dataclass(frozen=True, eq=False)
class Ranges:
    """The open intervals, along each axis, that are far from every training row.

    ``gaps`` has their ends, as (gaps, 2, axes). The axes are the data's columns, or else the
    columns of ``axes``.
    """

    gaps: np.ndarray
    axes: np.ndarray | None = None

    @classmethod
    def of_columns(cls, x: np.ndarray, units: np.ndarray) -> Self:
        """Find the ranges of x's columns. A constant column takes its entry of ``units`` for one.

        Wild values are no part of a range. Only one that several rows share is itself near.
        """
        is_wild = np.abs(x - np.median(x, axis=0)) > _wild_distances(x)
        tame = np.where(is_wild, np.median(x, axis=0), x)
        ordered = np.sort(tame, axis=0)
        widths = ordered[-1] - ordered[0]
        middles = np.ptp(np.quantile(ordered, [0.01, 0.99], axis=0), axis=0)
        widths = np.where(middles > 0, np.minimum(widths, _WIDEST_RANGE * middles), widths)
        widths = np.where(widths > 0, widths, units)
        gaps = _gaps(tame, ordered, widths)
        for j in np.flatnonzero(is_wild.any(axis=0)).tolist():
            gaps = _with_islands(gaps, j, _islands(x[is_wild[:, j], j], widths[j]))
        return cls(gaps)

    @classmethod
    def of_embeddings(cls, x: np.ndarray) -> Self:
        """The ranges along the principal axes of embeddings, since one feature means nothing.

        Every axis takes its margins from the widest range.
        """
        embeddings = x[:_MOST_EMBEDDINGS]
        centred = embeddings - embeddings.mean(axis=0)
        axes = np.linalg.svd(centred, full_matrices=False).Vh[:_PRINCIPAL_AXES].T
        scores = x @ axes
        widths = np.full(axes.shape[1], np.ptp(scores, axis=0).max() or 1.0)
        return cls(_gaps(scores, np.sort(scores, axis=0), widths), np.ascontiguousarray(axes))

    def excludes(self, x: np.ndarray) -> np.ndarray:
        """Whether each row of x lies in a gap along any axis."""
        values = x if self.axes is None else x @ self.axes
        is_far = np.zeros(len(x), bool)
        for starts, stops in self.gaps:
            is_far |= ((starts < values) & (values < stops)).any(axis=1)
        return is_far


def drawn_in(x: np.ndarray) -> np.ndarray:
    """Move each column's wild values, such as −9999, to just beyond the reach of the others.

    Those that several rows share may be a kind of row. They stay, unless they are so large that
    they would take the others' digits.
    """
    medians = np.median(x, axis=0)
    distances = _wild_distances(x)
    drawn = np.clip(x, medians - distances, medians + distances)
    for j in np.flatnonzero(np.isfinite(distances)):
        column = x[:, j]
        is_computable = np.abs(column - medians[j]) < _FARTHEST_ISLAND * distances[j]
        for low, high in _islands(column[column != drawn[:, j]], distances[j] / _WILD_RATIO):
            stays = is_computable & (low <= column) & (column <= high)
            drawn[stays, j] = column[stays]
    return drawn


def _wild_distances(x: np.ndarray) -> np.ndarray:
    """Find for each column the distance from its median beyond which values are wild, or infinity.

    They are a few values that all lie several times as far out as any other.
    """
    sizes = np.sort(np.abs(x - np.median(x, axis=0)), axis=0)
    n_beyond = np.arange(len(x) - 1, 0, -1)[:, None]
    # In a column that is mostly one value, the others are not wild for that.
    most = np.minimum(max(1, _MOST_WILD * len(x)), (sizes > 0).sum(axis=0) / 2)
    limits = _WILD_RATIO * sizes[:-1]
    is_leap = (n_beyond <= most) & (sizes[1:] > limits)
    return np.where(is_leap, limits, np.inf).min(axis=0, initial=np.inf)


def _islands(wild: np.ndarray, width: float) -> list[tuple[float, float]]:
    """Find the stretches that hold several of a column's wild values each, with their margins."""
    ordered = np.sort(wild)
    # Values far out may be as far apart, and are not all one code.
    is_break = np.diff(ordered) > np.maximum(width, np.abs(ordered[1:]) / 2)
    runs = np.split(ordered, np.flatnonzero(is_break) + 1)
    longest = sorted(runs, key=len)[-_MOST_GAPS:]
    return [(run[0] - width, run[-1] + width) for run in longest if len(run) >= MIN_GROUP_ROWS]


def _with_islands(gaps: np.ndarray, axis: int, islands: list[tuple[float, float]]) -> np.ndarray:
    """Cut some stretches out of one axis's gaps. A gap that starts after it stops is empty."""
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
    """The gaps beyond both ends of each column, and between any wild values and the rest.

    ``ordered`` has each column of x sorted.
    """
    margin = _margin(x, ordered, widths)
    infinite = np.full(len(widths), np.inf)
    gaps = [(-infinite, ordered[0] - margin * widths), (ordered[-1] + margin * widths, infinite)]
    # Answering between two levels of a column is interpolation, so an inner gap must dwarf the
    # usual range.
    inner_margins = max(margin, 1) * widths
    columns = np.arange(len(widths))
    for below in np.argsort(np.diff(ordered, axis=0), axis=0)[-_MOST_GAPS:]:
        starts = ordered[below, columns] + inner_margins
        stops = ordered[below + 1, columns] - inner_margins
        if (starts < stops).any():
            gaps.append((starts, stops))
    return np.array(gaps)


def _margin(x: np.ndarray, ordered: np.ndarray, widths: np.ndarray) -> float:
    """How far beyond its range a value may lie, in widths.

    With few rows or many columns, ordinary rows often set a record, so it grows to let them.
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
    rank = min(int(_ORDINARY * len(x)), len(x) - 2)
    return max(_LEAST_MARGIN, float(np.sort(excesses)[rank]))
