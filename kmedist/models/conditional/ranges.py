"""The values that the training rows take along each axis, to tell when a query lies well beyond them.

The kernel's own distance cannot tell. A column along which y changes smoothly learns a long lengthscale, and so stays
"near" long after the data has ended.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from kmedist.kernels.lengthscale import squared_distances

# As a share of an axis's range.
_LEAST_MARGIN = 0.25
# The share of training rows that must be within reach of the others.
_ORDINARY = 0.99
# A range counts as at most this many times that of its middle 98%, or one wild value would widen every margin.
_WIDEST_RANGE = 4
_MOST_GAPS = 4
_PRINCIPAL_AXES = 8
_MOST_EMBEDDINGS = 512
_NEIGHBOUR_MARGIN = 1.5


@dataclass(frozen=True, eq=False)
class Ranges:
    """``gaps`` is (gaps, 2, axes): the ends of the open intervals, along each axis, that are far from every row.

    The axes are the columns, or else the columns of ``axes``.
    """

    gaps: np.ndarray
    axes: np.ndarray | None = None

    @classmethod
    def of_columns(cls, x: np.ndarray, units: np.ndarray) -> Self:
        """A constant column has no range, and takes its entry of ``units`` for one."""
        ordered = np.sort(x, axis=0)
        widths = ordered[-1] - ordered[0]
        middles = np.ptp(np.quantile(ordered, [0.01, 0.99], axis=0), axis=0)
        widths = np.where(middles > 0, np.minimum(widths, _WIDEST_RANGE * middles), widths)
        return cls(_gaps(x, ordered, np.where(widths > 0, widths, units)))

    @classmethod
    def of_embeddings(cls, x: np.ndarray) -> Self:
        """Along their principal axes, since a single feature means nothing. All take the widest range for theirs."""
        some = x[:_MOST_EMBEDDINGS]
        axes = np.linalg.svd(some - some.mean(axis=0), full_matrices=False).Vh[:_PRINCIPAL_AXES].T
        scores = x @ axes
        widths = np.full(axes.shape[1], np.ptp(scores, axis=0).max() or 1.0)
        return cls(_gaps(scores, np.sort(scores, axis=0), widths), np.ascontiguousarray(axes))

    def excludes(self, x: np.ndarray) -> np.ndarray:
        values = x if self.axes is None else x @ self.axes
        is_far = np.zeros(len(x), bool)
        for starts, stops in self.gaps:
            is_far |= ((starts < values) & (values < stops)).any(axis=1)
        return is_far


def _gaps(x: np.ndarray, ordered: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Beyond both ends, and between the rest and any wild values. ``ordered`` has each column of x sorted."""
    margin = _margin(x, ordered, widths)
    infinite = np.full(len(widths), np.inf)
    gaps = [(-infinite, ordered[0] - margin * widths), (ordered[-1] + margin * widths, infinite)]
    # Answering between two levels of a column is interpolation, so an inner gap must dwarf the usual range.
    inner_margins = max(margin, 1) * widths
    columns = np.arange(len(widths))
    for below in np.argsort(np.diff(ordered, axis=0), axis=0)[-_MOST_GAPS:]:
        starts = ordered[below, columns] + inner_margins
        stops = ordered[below + 1, columns] - inner_margins
        if (starts < stops).any():
            gaps.append((starts, stops))
    return np.array(gaps)


def _margin(x: np.ndarray, ordered: np.ndarray, widths: np.ndarray) -> float:
    """In widths. With few rows or many columns, ordinary rows often set a record, so it grows to let them."""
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


def neighbour_reach(x: np.ndarray, anchors: np.ndarray, groups: np.ndarray | None) -> float:
    """A distance from the nearest anchor that a new embedding rarely exceeds. ``anchors`` are positions in x."""
    some = x[:_MOST_EMBEDDINGS]
    distances = np.sqrt(squared_distances(some, x[anchors]))
    diameter = distances.max()
    # A new bag has no copy of itself among the anchors, and none of its group.
    distances[distances <= 1e-6 * diameter] = np.inf
    if groups is not None:
        distances[groups[: len(some), None] == groups[anchors]] = np.inf
    nearest = np.quantile(distances.min(axis=1), _ORDINARY, method="higher")
    return float(max(_NEIGHBOUR_MARGIN * nearest, _LEAST_MARGIN * diameter))
