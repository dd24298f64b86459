"""Cutting work into tiles that stay in cache, and the products and distances within a tile.

A *panel* is two vectors' width of columns (frequencies, landmarks or points). A *segment* is up to
``TILE_ROWS`` rows of one bag, and a *tile* is a run of segments, so one tile spans many small bags.
The loops keep vectors in variables of their own, which is what lets them stay in registers.
"""

import math

import numpy as np
from numpy.typing import DTypeLike

from kmedist.loops.jit import inlined, loop
from kmedist.loops.simd import VECTOR_BYTES, Vector, broadcast, fma, full, lanes, load, store

# A tile's values against one panel fill half of the first-level cache.
TILE_ROWS = 8192 // VECTOR_BYTES
TILE_SEGMENTS = 48
ROW_BLOCK = 4
_RUN = 512
# Points, weights and offsets.
BlockArrays = tuple[np.ndarray, np.ndarray, np.ndarray]
# The segments' row offsets, each segment's bag, and the tiles' segment offsets.
TilePlan = tuple[np.ndarray, np.ndarray, np.ndarray]
# The three arrays that a loop works in: see ``workspace``.
LoopScratch = tuple[np.ndarray, np.ndarray, np.ndarray]
# Squares of values up to these stay finite when summed over any realistic number of columns.
_LARGEST_FLOAT32 = 1e15
_LARGEST_FLOAT64 = 1e150


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An empty array that starts on a cache line, so that no vector straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An array of zeros that starts on a cache line."""
    array = aligned_empty(shape, dtype)
    array.fill(0)
    return array


def panel_width(dtype: DTypeLike) -> int:
    """The number of columns in a panel."""
    return 2 * VECTOR_BYTES // np.dtype(dtype).itemsize


def clipped(values: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Values brought within the size whose squares can be summed in this precision."""
    largest = _LARGEST_FLOAT32 if np.dtype(dtype).itemsize == 4 else _LARGEST_FLOAT64
    return np.clip(values, -largest, largest)


def pack_panels(columns: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Lay (n, d) out as (panels, d, panel width), padded with zeros."""
    n, d = columns.shape
    width = panel_width(dtype)
    padded = np.zeros((-(-n // width) * width, d), dtype)
    padded[:n] = clipped(columns, dtype)
    panels = aligned_zeros((len(padded) // width, d, width), dtype)
    panels[:] = padded.reshape(-1, width, d).transpose(0, 2, 1)
    return panels


def loop_input(array: np.ndarray, dtype: DTypeLike | None = None) -> np.ndarray:
    """A contiguous read-only view: Numba compiles a loop again for each other kind of array."""
    if dtype is None:
        dtype = np.float32 if array.dtype == np.float32 else np.float64
    view = np.ascontiguousarray(array, dtype).view()
    view.flags.writeable = False
    return view


@loop
def plan_tiles(offsets: np.ndarray) -> TilePlan:
    """Cut bags into segments, and gather the segments into tiles."""
    most = len(offsets) + (offsets[-1] - offsets[0]) // TILE_ROWS + 1
    rows = np.empty(most, np.int64)
    bags = np.empty(most, np.int64)
    tiles = np.empty(most, np.int64)
    n_segments = n_tiles = 0
    for bag in range(len(offsets) - 1):
        for start in range(offsets[bag], offsets[bag + 1], TILE_ROWS):
            stop = min(start + TILE_ROWS, offsets[bag + 1])
            if (
                n_tiles == 0
                or stop - rows[tiles[n_tiles - 1]] > TILE_ROWS
                or n_segments - tiles[n_tiles - 1] == TILE_SEGMENTS
            ):
                tiles[n_tiles] = n_segments
                n_tiles += 1
            rows[n_segments] = start
            bags[n_segments] = bag
            n_segments += 1
    rows[n_segments] = offsets[-1]
    tiles[n_tiles] = n_segments
    return rows[: n_segments + 1], bags[:n_segments], tiles[: n_tiles + 1]


def repeated(of_columns: np.ndarray) -> np.ndarray:
    """A value for each column, repeated for several rows so that few columns fill vectors."""
    return loop_input(np.tile(of_columns, max(1, _RUN // len(of_columns))), np.float64)


@loop
def fill_tile(points: np.ndarray, center: np.ndarray, scale: np.ndarray, tile: np.ndarray) -> None:
    """Write (points − center) · scale into the tile. ``center`` and ``scale`` are ``repeated``.

    It works in float64 before rounding, or data far from the origin would cancel.
    """
    largest = _LARGEST_FLOAT32 if tile.itemsize == 4 else _LARGEST_FLOAT64
    for start in range(0, points.size, len(center)):
        source = points.reshape(-1)[start : start + len(center)]
        target = tile.reshape(-1)[start:]
        for k in range(len(source)):
            target[k] = min(max((source[k] - center[k]) * scale[k], -largest), largest)


@loop
def fill_tile_within(
    points: np.ndarray, center: np.ndarray, scale: np.ndarray, reach: float, tile: np.ndarray
) -> bool:
    """``fill_tile`` without clipping. It tells whether any value is beyond ``reach``."""
    n_beyond = 0
    for start in range(0, points.size, len(center)):
        source = points.reshape(-1)[start : start + len(center)]
        target = tile.reshape(-1)[start:]
        for k in range(len(source)):
            value = (source[k] - center[k]) * scale[k]
            target[k] = value
            n_beyond += abs(value) > reach
    return n_beyond > 0


@inlined
def add_products(
    tile: np.ndarray, row: int, panels: np.ndarray, panel: int, sums: tuple[Vector, ...]
) -> tuple[Vector, ...]:
    """Add ⟨row, column⟩ for four rows and one panel. Each row has two of the ``sums``."""
    d = tile.shape[1]
    n = lanes(tile)
    a0, a1, b0, b1, c0, c1, e0, e1 = sums
    for k in range(d):
        at = (panel * d + k) * 2 * n
        z0 = load(panels, at)
        z1 = load(panels, at + n)
        x = broadcast(tile, row * d + k)
        a0 = fma(x, z0, a0)
        a1 = fma(x, z1, a1)
        x = broadcast(tile, (row + 1) * d + k)
        b0 = fma(x, z0, b0)
        b1 = fma(x, z1, b1)
        x = broadcast(tile, (row + 2) * d + k)
        c0 = fma(x, z0, c0)
        c1 = fma(x, z1, c1)
        x = broadcast(tile, (row + 3) * d + k)
        e0 = fma(x, z0, e0)
        e1 = fma(x, z1, e1)
    return a0, a1, b0, b1, c0, c1, e0, e1


@loop
def products(
    tile: np.ndarray,
    n_rows: int,
    panels: np.ndarray,
    panel: int,
    terms: tuple[np.ndarray, np.ndarray] | None,
    out: np.ndarray,
) -> None:
    """out[row, column] = ⟨row, column⟩ for one panel, four rows at a time in registers.

    ``terms`` is None, or a number to add for each row and one for each column.
    """
    n = lanes(tile)
    for row in range(0, n_rows, ROW_BLOCK):
        a0 = a1 = b0 = b1 = c0 = c1 = e0 = e1 = full(tile, 0.0)
        if terms is not None:
            z0 = load(terms[1], panel * 2 * n)
            z1 = load(terms[1], panel * 2 * n + n)
            a0 = broadcast(terms[0], row) + z0
            a1 = broadcast(terms[0], row) + z1
            b0 = broadcast(terms[0], row + 1) + z0
            b1 = broadcast(terms[0], row + 1) + z1
            c0 = broadcast(terms[0], row + 2) + z0
            c1 = broadcast(terms[0], row + 2) + z1
            e0 = broadcast(terms[0], row + 3) + z0
            e1 = broadcast(terms[0], row + 3) + z1
        sums = add_products(tile, row, panels, panel, (a0, a1, b0, b1, c0, c1, e0, e1))
        for place, vector in enumerate(sums):
            store(out, (2 * row + place) * n, vector)


@loop
def _add_squares(
    x: Vector, z0: Vector, z1: Vector, sum0: Vector, sum1: Vector
) -> tuple[Vector, Vector]:
    """Add (x − z)² to the sums, for both halves of a panel."""
    gap0 = x - z0
    gap1 = x - z1
    return fma(gap0, gap0, sum0), fma(gap1, gap1, sum1)


@loop
def squared_distances(
    tile: np.ndarray, n_rows: int, panels: np.ndarray, panel: int, out: np.ndarray
) -> None:
    """Like ``products``, from differences: ‖x‖² + ‖z‖² − 2⟨x, z⟩ cancels for close points."""
    d = tile.shape[1]
    n = lanes(tile)
    for row in range(0, n_rows, ROW_BLOCK):
        a0 = a1 = b0 = b1 = c0 = c1 = e0 = e1 = full(tile, 0.0)
        for k in range(d):
            at = (panel * d + k) * 2 * n
            z0 = load(panels, at)
            z1 = load(panels, at + n)
            a0, a1 = _add_squares(broadcast(tile, row * d + k), z0, z1, a0, a1)
            b0, b1 = _add_squares(broadcast(tile, (row + 1) * d + k), z0, z1, b0, b1)
            c0, c1 = _add_squares(broadcast(tile, (row + 2) * d + k), z0, z1, c0, c1)
            e0, e1 = _add_squares(broadcast(tile, (row + 3) * d + k), z0, z1, e0, e1)
        for place, vector in enumerate((a0, a1, b0, b1, c0, c1, e0, e1)):
            store(out, (2 * row + place) * n, vector)


def workspace(d: int, n_columns: int, dtype: DTypeLike, n_rows: int = TILE_ROWS) -> LoopScratch:
    """Scratch for a tile's rows, their values against one panel, and its segments' sums."""
    width = panel_width(dtype)
    n_rows = min(n_rows + -n_rows % ROW_BLOCK, TILE_ROWS)
    # One panel of padding keeps the segments' rows out of the same cache sets.
    return (
        aligned_zeros((n_rows, d), dtype),
        aligned_zeros((n_rows, width), dtype),
        aligned_zeros((min(n_rows, TILE_SEGMENTS), n_columns + width), dtype),
    )
