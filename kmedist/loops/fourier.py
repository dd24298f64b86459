"""Weighted sums of Fourier features over bags, without ever holding a point's features."""

from typing import Any

import numpy as np

from kmedist.loops.jit import loop
from kmedist.loops.simd import broadcast, cosine_of_turns, fma, full, lanes, load, rint, sine_of_turns, store
from kmedist.loops.tiles import fill_tile, loop_input, pack_panels, plan_tiles, products, workspace


def fourier_sums(
    points: np.ndarray,
    weights: np.ndarray,
    offsets: np.ndarray,
    center: np.ndarray,
    scale: np.ndarray,
    frequencies: np.ndarray,
    dtype: Any,
) -> np.ndarray:
    """Σ w (cos ωᵀu, sin ωᵀu) over each bag, with u = (x − center) · scale.

    ``frequencies`` is (f, d). Returns (bags, 2f): the cosines, then the sines.
    """
    panels = pack_panels(frequencies / (2 * np.pi), dtype)
    out = np.empty((len(offsets) - 1, 2 * len(frequencies)), dtype)
    _fourier_sums(
        loop_input(points),
        loop_input(weights, dtype),
        plan_tiles(loop_input(offsets, np.int64)),
        loop_input(center, np.float64),
        loop_input(scale, np.float64),
        panels,
        workspace(points.shape[1], 2 * panels.shape[0] * panels.shape[2], dtype),
        out,
    )
    return out


@loop
def _fourier_sums(
    points: np.ndarray,
    weights: np.ndarray,
    plan: Any,
    center: np.ndarray,
    scale: np.ndarray,
    panels: np.ndarray,
    scratch: Any,
    out: np.ndarray,
) -> None:
    rows, bags, tiles = plan
    tile, turns, sums = scratch
    n, f = lanes(tile), out.shape[1] // 2
    sines = len(panels) * 2 * n
    carried = np.zeros(2 * f)
    for t in range(len(tiles) - 1):
        first, last = tiles[t], tiles[t + 1]
        top = rows[first]
        fill_tile(points[top : rows[last]], center, scale, tile)
        for panel in range(len(panels)):
            products(tile, rows[last] - top, panels, panel, None, turns)
            for segment in range(first, last):
                cos0 = cos1 = sin0 = sin1 = full(tile, 0.0)
                for row in range(rows[segment], rows[segment + 1]):
                    w = broadcast(weights, row)
                    t0, t1 = load(turns, (row - top) * 2 * n), load(turns, (row - top) * 2 * n + n)
                    t0, t1 = t0 - rint(t0), t1 - rint(t1)
                    cos0, cos1 = fma(w, cosine_of_turns(t0), cos0), fma(w, cosine_of_turns(t1), cos1)
                    sin0, sin1 = fma(w, sine_of_turns(t0), sin0), fma(w, sine_of_turns(t1), sin1)
                at = (segment - first) * sums.shape[1] + panel * 2 * n
                store(sums, at, cos0)
                store(sums, at + n, cos1)
                store(sums, at + sines, sin0)
                store(sums, at + sines + n, sin1)
        for segment in range(first, last):
            bag, part = bags[segment], sums[segment - first]
            starts = segment == 0 or bags[segment - 1] != bag
            ends = segment + 1 == len(bags) or bags[segment + 1] != bag
            _deliver(part[:f], carried[:f], out[bag, :f], starts, ends)
            _deliver(part[sines : sines + f], carried[f:], out[bag, f:], starts, ends)


@loop
def _deliver(part: np.ndarray, carried: np.ndarray, out: np.ndarray, starts: bool, ends: bool) -> None:
    """Write a bag's sum once it ends; until then, carry it in float64."""
    if starts and ends:
        for j in range(len(out)):
            out[j] = part[j]
    elif ends:
        for j in range(len(out)):
            out[j] = carried[j] + part[j]
            carried[j] = 0.0
    else:
        for j in range(len(out)):
            carried[j] += part[j]
