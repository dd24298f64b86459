"""Loops over the running sums of weights, a row at a time."""

import numpy as np

from kmedist.loops.jit import reduction


@reduction
def make_monotone(weights: np.ndarray, gaps: np.ndarray) -> None:
    """Change rows of weights that sum to 1, in place, so that their running sums rise in [0, 1].

    The new running sums are the nearest to the old: isotonic regression, by pooling adjacent
    violators. The sum up to j counts ``gaps[j]`` times.
    """
    count = weights.shape[1] - 1
    sums = np.empty(count)
    masses = np.empty(count)
    ends = np.empty(count, np.int64)
    for row in weights:
        running = 0.0
        last_pool = -1
        for j in range(count):
            running += row[j]
            total = running * gaps[j]
            mass = gaps[j]
            while last_pool >= 0 and sums[last_pool] * mass > total * masses[last_pool]:
                total += sums[last_pool]
                mass += masses[last_pool]
                last_pool -= 1
            last_pool += 1
            sums[last_pool] = total
            masses[last_pool] = mass
            ends[last_pool] = j + 1
        row[:] = 0
        before = 0.0
        start = 0
        for pool in range(last_pool + 1):
            level = min(max(sums[pool] / masses[pool], before), 1.0)
            row[start] = level - before
            before = level
            start = ends[pool]
        row[count] = 1 - before


@reduction
def first_crossings(
    weights: np.ndarray, lows: np.ndarray, highs: np.ndarray, levels: np.ndarray
) -> np.ndarray:
    """Where each row's running sum first reaches each of its rising levels.

    Weight j is spread evenly from ``lows[j]`` to ``highs[j]``. One row of levels may serve all.
    """
    out = np.empty((len(weights), levels.shape[1]))
    for i in range(len(weights)):
        row = weights[i]
        row_levels = levels[i % len(levels)]
        last = len(row) - 1
        while last and row[last] <= 0:
            last -= 1
        j = 0
        before = 0.0
        for k in range(len(row_levels)):
            while j < last and (row[j] <= 0 or before + row[j] < row_levels[k] - 1e-12):
                before += row[j]
                j += 1
            share = min(max((row_levels[k] - before) / row[j], 0.0), 1.0) if row[j] > 0 else 1.0
            out[i, k] = lows[j] + share * (highs[j] - lows[j])
    return out
