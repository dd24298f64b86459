"""The nearest of a few hundred centres to each point, in float32."""

import numpy as np

from kmedist.loops.jit import loop
from kmedist.loops.simd import broadcast, fma, full, lanes, load, maximum, store
from kmedist.loops.tiles import ROW_BLOCK, aligned_zeros, pack_panels, panel_width, products

# Times this, any shortfall from the best score outweighs every centre's number.
_SHORTFALL_FACTOR = 1e25


def nearest_centres(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """The position of each point's nearest centre. Both should lie within a few units of 0."""
    count = len(centres)
    tile = aligned_zeros((count + -count % ROW_BLOCK, centres.shape[1]), np.float32)
    tile[:count] = centres
    halves = -np.square(tile).sum(axis=1) / 2
    panels = pack_panels(points, np.float32)
    width = panel_width(np.float32)
    scores = aligned_zeros((len(tile), width), np.float32)
    nearest = aligned_zeros((len(panels) * width,), np.float32)
    _nearest_centres(tile, halves, np.arange(count, dtype=np.float32), panels, scores, nearest)
    return nearest[: len(points)].astype(np.uint16)


@loop
def _nearest_centres(
    tile: np.ndarray,
    halves: np.ndarray,
    numbers: np.ndarray,
    panels: np.ndarray,
    scores: np.ndarray,
    out: np.ndarray,
) -> None:
    """The points are the panels' columns, so each lane keeps the best of its own point."""
    n = lanes(tile)
    zeros = np.zeros_like(out)
    factor = full(tile, _SHORTFALL_FACTOR)
    for panel in range(len(panels)):
        products(tile, len(numbers), panels, panel, (halves, zeros), scores)
        best0 = load(scores, 0)
        best1 = load(scores, n)
        for centre in range(1, len(numbers)):
            best0 = maximum(best0, load(scores, centre * 2 * n))
            best1 = maximum(best1, load(scores, centre * 2 * n + n))
        found0 = found1 = full(tile, 0.0)
        for centre in range(len(numbers)):
            number = broadcast(numbers, centre)
            found0 = maximum(found0, fma(load(scores, centre * 2 * n) - best0, factor, number))
            found1 = maximum(found1, fma(load(scores, centre * 2 * n + n) - best1, factor, number))
        store(out, panel * 2 * n, found0)
        store(out, panel * 2 * n + n, found1)
