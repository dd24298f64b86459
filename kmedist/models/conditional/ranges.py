"""The values that the training rows take along each axis, to tell when a query lies beyond them.

The kernel's own distance cannot tell. A column along which y changes smoothly learns a long
lengthscale, and so stays "near" long after the data has ended.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

# As a share of an axis's range.
_LEAST_MARGIN = 0.25
# The share of training rows that must be within reach of the others.
_ORDINARY = 0.99
# A range counts as at most this many times that of its middle 98%, or one wild value would
# widen every margin.
_WIDEST_RANGE = 4
_MOST_GAPS = 4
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
        """The ranges of x's columns. A constant column takes its entry of ``units`` for one."""
        ordered = np.sort(x, axis=0)
        widths = ordered[-1] - ordered[0]
        middles = np.ptp(np.quantile(ordered, [0.01, 0.99], axis=0), axis=0)
        widths = np.where(middles > 0, np.minimum(widths, _WIDEST_RANGE * middles), widths)
        return cls(_gaps(x, ordered, np.where(widths > 0, widths, units)))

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
