"""Loops over the running sums of weights, a row at a time."""

import numpy as np

from kmedist.loops.jit import reduction


@reduction
def make_monotone(weights: np.ndarray, gaps: np.ndarray) -> None:
    """In place, give weights that sum to 1 the running sums in [0, 1] that rise and lie nearest to their own.

    This is isotonic regression, by pooling adjacent violators. The sum up to j counts ``gaps[j]`` times.
    """
    count = weights.shape[1] - 1
    sums, masses, ends = np.empty(count), np.empty(count), np.empty(count, np.int64)
    for row in weights:
        running, top = 0.0, -1
        for j in range(count):
            running += row[j]
            total, mass = running * gaps[j], gaps[j]
            while top >= 0 and sums[top] * mass > total * masses[top]:
                total, mass, top = total + sums[top], mass + masses[top], top - 1
            top += 1
            sums[top], masses[top], ends[top] = total, mass, j + 1
        row[:] = 0
        before, start = 0.0, 0
        for pool in range(top + 1):
            level = min(max(sums[pool] / masses[pool], before), 1.0)
            row[start], before, start = level - before, level, ends[pool]
        row[count] = 1 - before


@reduction
def first_crossings(
    weights: np.ndarray, lows: np.ndarray, highs: np.ndarray, levels: np.ndarray
) -> np.ndarray:
    """Where each row's running sum first reaches each of its rising levels. Weight j is spread from low to high."""
    out = np.empty((len(weights), levels.shape[1]))
    for i in range(len(weights)):
        row, own = weights[i], levels[i % len(levels)]
        last = len(row) - 1
        while last and row[last] <= 0:
            last -= 1
        j, before = 0, 0.0
        for k in range(len(own)):
            while j < last and (row[j] <= 0 or before + row[j] < own[k] - 1e-12):
                before, j = before + row[j], j + 1
            share = min(max((own[k] - before) / row[j], 0.0), 1.0) if row[j] > 0 else 1.0
            out[i, k] = lows[j] + share * (highs[j] - lows[j])
    return out
