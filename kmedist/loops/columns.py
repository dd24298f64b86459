"""Loops over single columns: rescaling them by rank, their histograms, and their products."""

import numpy as np

from kmedist.loops.jit import loop, reduction
from kmedist.loops.tiles import BlockArrays, loop_input

_ROWS_AT_ONCE = 256
_KNOT_RUN = 8
N_KNOTS = _KNOT_RUN**2


def interpolate_columns(points: np.ndarray, knots: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """``np.interp`` of each column, with its own row of ``knots`` and of ``scores``.

    A row has ``N_KNOTS`` knots, which rise, and then repeat the last one.
    """
    assert knots.shape[1] == N_KNOTS
    steps = np.diff(knots, append=knots[:, -1:])
    rises = np.diff(scores, append=scores[:, -1:])
    slopes = np.divide(rises, steps, out=np.zeros_like(steps), where=steps > 0)
    out = np.empty(points.shape)
    _interpolate_columns(loop_input(points), loop_input(knots), loop_input(scores), slopes, out)
    return out


@loop
def _interpolate_columns(
    points: np.ndarray, knots: np.ndarray, scores: np.ndarray, slopes: np.ndarray, out: np.ndarray
) -> None:
    for row in range(len(points)):
        for column in range(points.shape[1]):
            value = min(max(points[row, column], knots[column, 0]), knots[column, -1])
            # Counting twice beats a binary search, which needs either branches or gathers.
            coarse = fine = 0
            for step in range(1, _KNOT_RUN):
                coarse += knots[column, _KNOT_RUN * step] <= value
            # Unsigned indices spare the check for negative ones.
            place = np.uint64(_KNOT_RUN * coarse)
            for step in range(1, _KNOT_RUN):
                fine += knots[column, place + np.uint64(step)] <= value
            place += np.uint64(fine)
            rise = slopes[column, place] * (value - knots[column, place])
            out[row, column] = scores[column, place] + rise


def histograms(block: BlockArrays, reach: float, n_nodes: int) -> np.ndarray:
    """Each column's weight on even nodes from −reach to reach, as (bags, columns, nodes).

    A value is shared between its two nearest nodes, so the mean is kept.
    """
    points, weights, offsets = block
    out = np.zeros((len(offsets) - 1, points.shape[1], n_nodes))
    _histograms(
        loop_input(points, np.float64),
        loop_input(weights, np.float64),
        loop_input(offsets, np.int64),
        float(reach),
        out,
    )
    return out


@loop
def _histograms(
    points: np.ndarray, weights: np.ndarray, offsets: np.ndarray, reach: float, out: np.ndarray
) -> None:
    n_steps = out.shape[2] - 1
    per_unit = n_steps / (2 * reach)
    for bag in range(len(offsets) - 1):
        for row in range(offsets[bag], offsets[bag + 1]):
            for column in range(points.shape[1]):
                position = min(max((points[row, column] + reach) * per_unit, 0.0), n_steps - 1e-9)
                node = np.uint64(np.int64(position))
                upper = weights[row] * (position - np.int64(node))
                out[bag, column, node] += weights[row] - upper
                out[bag, column, node + np.uint64(1)] += upper


def quantile_integrals(masses: np.ndarray, nodes: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """For each row of masses on even nodes, the quantile function's integral up to each level."""
    out = np.empty((len(masses), len(levels)))
    _quantile_integrals(masses, nodes, levels, np.empty(len(nodes) - 1), out)
    return out


@reduction
def _quantile_integrals(
    masses: np.ndarray,
    nodes: np.ndarray,
    levels: np.ndarray,
    cumulative: np.ndarray,
    out: np.ndarray,
) -> None:
    step = nodes[1] - nodes[0]
    for row in range(len(masses)):
        total = 0.0
        for node in range(len(cumulative)):
            total += masses[row, node]
            cumulative[node] = total
        # The function rises by one step at each cumulative mass. Summing those needs no branch.
        for i in range(len(levels)):
            beyond = 0.0
            for node in range(len(cumulative)):
                gap = levels[i] - cumulative[node]
                beyond += gap + abs(gap)
            out[row, i] = levels[i] * nodes[0] + step * beyond / 2


def outer_sums(block: BlockArrays) -> np.ndarray:
    """Σ w x xᵀ over each bag, as (bags, d, d)."""
    points, weights, offsets = block
    out = np.zeros((len(offsets) - 1, points.shape[1], points.shape[1]))
    _outer_sums(
        loop_input(points, np.float64),
        loop_input(weights, np.float64),
        loop_input(offsets, np.int64),
        out,
    )
    return out


@reduction
def _outer_sums(
    points: np.ndarray, weights: np.ndarray, offsets: np.ndarray, out: np.ndarray
) -> None:
    d = points.shape[1]
    # With a column in each row, the sums run along contiguous memory.
    columns = np.empty((d, _ROWS_AT_ONCE))
    weighted = np.empty((d, _ROWS_AT_ONCE))
    for bag in range(len(offsets) - 1):
        for start in range(offsets[bag], offsets[bag + 1], _ROWS_AT_ONCE):
            count = min(_ROWS_AT_ONCE, offsets[bag + 1] - start)
            for row in range(count):
                for k in range(d):
                    columns[k, row] = points[start + row, k]
                    weighted[k, row] = points[start + row, k] * weights[start + row]
            for j in range(d):
                for k in range(j + 1):
                    total = 0.0
                    for row in range(count):
                        total += weighted[j, row] * columns[k, row]
                    out[bag, j, k] += total
                    out[bag, k, j] = out[bag, j, k]
