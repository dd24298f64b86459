"""Loops that turn numbers into the codes of their bins, and count codes."""

import numpy as np

from kmedist.loops.jit import loop
from kmedist.loops.tiles import loop_input

_ROWS_AT_ONCE = 256


def bin_columns(points: np.ndarray, edges: np.ndarray, gap: float) -> np.ndarray:
    """For each value, 1 + the number of its column's edges that lie below it; or 0 for a ``gap``.

    A row of ``edges`` rises, and its length is a power of two.
    """
    codes = np.empty(points.shape, np.uint16)
    _bin_columns(loop_input(points), loop_input(edges), gap, codes)
    return codes


@loop
def _bin_columns(points: np.ndarray, edges: np.ndarray, gap: float, codes: np.ndarray) -> None:
    values = np.empty(_ROWS_AT_ONCE)
    places = np.empty(_ROWS_AT_ONCE, np.uint64)
    for start in range(0, len(points), _ROWS_AT_ONCE):
        some = points[start : start + _ROWS_AT_ONCE]
        for column in range(points.shape[1]):
            own_edges = edges[column]
            for row in range(len(some)):
                values[row] = some[row, column]
                places[row] = 0
            stride = np.uint64(len(own_edges) // 2)
            while stride:
                for row in range(len(some)):
                    places[row] += stride * np.uint64(own_edges[places[row] + stride] < values[row])
                stride >>= np.uint64(1)
            for row in range(len(some)):
                n_below = places[row] + np.uint64(own_edges[places[row]] < values[row])
                codes[start + row, column] = 0 if values[row] == gap else n_below + np.uint64(1)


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
