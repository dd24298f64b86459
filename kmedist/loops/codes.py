"""Loops that turn numbers into the codes of their bins, and count codes."""

import numpy as np

from kmedist.loops.jit import loop
from kmedist.loops.tiles import loop_input


def bin_columns(points: np.ndarray, edges: np.ndarray, gap: float) -> np.ndarray:
    """For each value, 1 + the number of its column's edges below it; or 0 for a ``gap``."""
    points = loop_input(points)
    with np.errstate(over="ignore"):
        rounded = edges.astype(points.dtype)
    # Rounding the edges down leaves every comparison with a value of this type as it was.
    rounded = np.where(rounded > edges, np.nextafter(rounded, -np.inf), rounded)
    codes = np.empty(points.shape, np.uint16)
    _bin_columns(points, loop_input(rounded), gap, codes)
    return codes


@loop
def _bin_columns(points: np.ndarray, edges: np.ndarray, gap: float, codes: np.ndarray) -> None:
    """Counting all the edges fills the vectors, and so beats a binary search."""
    for row in range(len(points)):
        for column in range(points.shape[1]):
            value = points[row, column]
            n_below = np.int32(0)
            for edge in range(edges.shape[1]):
                n_below = np.int32(n_below + np.int32(edges[column, edge] < value))
            codes[row, column] = 0 if value == gap else n_below + 1


def code_sums(
    codes: np.ndarray, bounds: np.ndarray, weights: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """Each bag's weight on each code. Column j's codes have the places from ``bounds[j]`` on."""
    out = np.zeros((len(offsets) - 1, bounds[-1]))
    _code_sums(
        loop_input(codes, np.uint16),
        loop_input(bounds, np.uint64),
        loop_input(weights, np.float64),
        loop_input(offsets, np.int64),
        out,
    )
    return out


@loop
def _code_sums(
    codes: np.ndarray, bounds: np.ndarray, weights: np.ndarray, offsets: np.ndarray, out: np.ndarray
) -> None:
    for bag in range(len(offsets) - 1):
        sums = out[bag]
        for row in range(offsets[bag], offsets[bag + 1]):
            for column in range(codes.shape[1]):
                sums[bounds[column] + codes[row, column]] += weights[row]
