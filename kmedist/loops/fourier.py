"""Weighted sums of Fourier features over bags, without ever holding a point's features."""

from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from kmedist.loops import binning
from kmedist.loops.far import phase_reach, sums_at_any_distance
from kmedist.loops.hadamard import mix, transformed
from kmedist.loops.jit import loop
from kmedist.loops.simd import add_waves, broadcast, full, lanes, load, store
from kmedist.loops.tiles import (
    TILE_ROWS,
    BlockArrays,
    LoopScratch,
    TilePlan,
    aligned_empty,
    aligned_zeros,
    fill_tile_within,
    loop_input,
    pack_panels,
    plan_tiles,
    products,
    repeated,
    workspace,
)


def fourier_sums(
    bags: BlockArrays,
    center: np.ndarray,
    scale: np.ndarray,
    frequencies: np.ndarray,
    dtype: DTypeLike,
) -> np.ndarray:
    """Σ w (cos ωᵀu, sin ωᵀu) over each bag, with u = (x − center) · scale.

    ``frequencies`` is (f, d). Returns (bags, 2f): the cosines, then the sines.
    """
    direct = partial(sums_at_any_distance, partial(_dense_pass, frequencies), dtype=dtype)
    if np.dtype(dtype) == np.float32 and len(center) <= binning.MAX_COLUMNS:
        return binning.binned_fourier_sums(direct, bags, center, scale, frequencies)
    return direct(bags, center, scale)


def _dense_pass(
    frequencies: np.ndarray,
    bags: BlockArrays,
    center: np.ndarray,
    scale: np.ndarray,
    dtype: DTypeLike,
) -> tuple[np.ndarray, bool]:
    """A ``FourierPass`` that multiplies the points by the frequencies."""
    panels = pack_panels(frequencies / (2 * np.pi), dtype)
    out = aligned_empty((len(bags[2]) - 1, 2 * len(frequencies)), dtype)
    scratch = workspace(len(center), 2 * panels.shape[0] * panels.shape[2], dtype)
    has_far_points = _fourier_sums(*_inputs(bags, center, scale, dtype), panels, scratch, out)
    return out, has_far_points


def structured_fourier_sums(
    bags: BlockArrays,
    center: np.ndarray,
    scale: np.ndarray,
    signs: np.ndarray,
    radii: np.ndarray,
    dtype: DTypeLike,
) -> np.ndarray:
    """``fourier_sums`` for the frequencies that ``structured_frequencies`` spells out."""
    return sums_at_any_distance(partial(_structured_pass, signs, radii), bags, center, scale, dtype)


def _structured_pass(
    signs: np.ndarray,
    radii: np.ndarray,
    bags: BlockArrays,
    center: np.ndarray,
    scale: np.ndarray,
    dtype: DTypeLike,
) -> tuple[np.ndarray, bool]:
    """A ``FourierPass`` that takes Hadamard transforms of the points."""
    blocks, rounds, width = signs.shape
    d = len(center)
    factors = aligned_zeros(signs.shape, dtype)
    turns = aligned_zeros((blocks * width,), dtype)
    factors[:] = signs
    turns[: len(radii)] = radii / (2 * np.pi) / width ** (rounds / 2)
    # A row is read on into the next, and these zeros pad it.
    factors[:, 0, d:] = 0
    out = np.empty((len(bags[2]) - 1, 2 * len(radii)), dtype)
    tile = aligned_zeros((TILE_ROWS + width // d, d), dtype)
    mixed = aligned_zeros((width,), dtype)
    scratch = tile, mixed, workspace(1, 2 * len(turns), dtype)[2]
    has_far_points = _structured_sums(
        *_inputs(bags, center, scale, dtype), factors, turns, scratch, out
    )
    return out, has_far_points


def structured_frequencies(signs: np.ndarray, radii: np.ndarray, d: int) -> np.ndarray:
    """The (f, d) frequencies that (blocks, rounds, D) signs and (f,) radii stand for.

    Each round of a block flips signs, and then transforms.
    """
    width = signs.shape[2]
    blocks, places = np.divmod(np.arange(len(radii)), width)
    rows = (places[:, None] == np.arange(width)).astype(np.float64)
    for round_signs in signs.transpose(1, 0, 2)[::-1]:
        rows = transformed(rows) * round_signs[blocks] / width**0.5
    return rows[:, :d] * radii[:, None]


def _inputs(
    bags: BlockArrays, center: np.ndarray, scale: np.ndarray, dtype: DTypeLike
) -> tuple[np.ndarray, np.ndarray, TilePlan, np.ndarray, np.ndarray, float]:
    """The first six arguments of both compiled loops."""
    points, weights, offsets = bags
    plan = plan_tiles(loop_input(offsets, np.int64))
    return (
        loop_input(points),
        loop_input(weights, dtype),
        plan,
        repeated(center),
        repeated(scale),
        phase_reach(dtype),
    )


@loop
def _fourier_sums(
    points: np.ndarray,
    weights: np.ndarray,
    plan: TilePlan,
    center: np.ndarray,
    scale: np.ndarray,
    reach: float,
    panels: np.ndarray,
    scratch: LoopScratch,
    out: np.ndarray,
) -> bool:
    """Fill ``out``, and tell whether any point lay beyond ``reach``."""
    has_far_points = False
    rows, bags, tiles = plan
    tile, turns, sums = scratch
    n = lanes(tile)
    f = out.shape[1] // 2
    sines = len(panels) * 2 * n
    carried = np.zeros(2 * f)
    for t in range(len(tiles) - 1):
        first = tiles[t]
        last = tiles[t + 1]
        first_row = rows[first]
        has_far_points |= fill_tile_within(
            points[first_row : rows[last]], center, scale, reach, tile
        )
        # Whole bags go straight to the result, so its cache misses overlap with the arithmetic.
        is_direct = f == sines and _starts_bag(bags, first) and _starts_bag(bags, last)
        is_direct = is_direct and bags[last - 1] - bags[first] == last - 1 - first
        target = out[bags[first] :] if is_direct else sums
        for panel in range(len(panels)):
            products(tile, rows[last] - first_row, panels, panel, None, turns)
            for segment in range(first, last):
                cos0 = cos1 = sin0 = sin1 = full(tile, 0.0)
                for row in range(rows[segment], rows[segment + 1]):
                    w = broadcast(weights, row)
                    t0 = load(turns, (row - first_row) * 2 * n)
                    t1 = load(turns, (row - first_row) * 2 * n + n)
                    cos0, cos1, sin0, sin1 = add_waves(w, (t0, t1), (cos0, cos1, sin0, sin1))
                at = (segment - first) * target.shape[1] + panel * 2 * n
                store(target, at, cos0)
                store(target, at + n, cos1)
                store(target, at + sines, sin0)
                store(target, at + sines + n, sin1)
        if not is_direct:
            _deliver_tile(sums, sines, bags, first, last, carried, out)
    return has_far_points


@loop
def _structured_sums(
    points: np.ndarray,
    weights: np.ndarray,
    plan: TilePlan,
    center: np.ndarray,
    scale: np.ndarray,
    reach: float,
    signs: np.ndarray,
    turns: np.ndarray,
    scratch: LoopScratch,
    out: np.ndarray,
) -> bool:
    """Fill ``out``, and tell whether any point lay beyond ``reach``."""
    has_far_points = False
    rows, bags, tiles = plan
    tile, mixed, sums = scratch
    blocks, rounds, width = signs.shape
    f = out.shape[1] // 2
    carried = np.zeros(out.shape[1])
    for t in range(len(tiles) - 1):
        first = tiles[t]
        last = tiles[t + 1]
        has_far_points |= fill_tile_within(
            points[rows[first] : rows[last]], center, scale, reach, tile
        )
        sums[: last - first] = 0
        for segment in range(first, last):
            for row in range(rows[segment], rows[segment + 1]):
                w = broadcast(weights, row)
                for block in range(blocks):
                    mix(
                        tile,
                        (row - rows[first]) * tile.shape[1],
                        signs,
                        block * rounds * width,
                        mixed,
                    )
                    for step in range(1, rounds):
                        mix(mixed, 0, signs, (block * rounds + step) * width, mixed)
                    for j in range(block * width, min(f, (block + 1) * width), lanes(tile)):
                        angle = load(mixed, j - block * width) * load(turns, j)
                        at = (segment - first) * sums.shape[1] + j
                        cos, sin = add_waves(
                            w, (angle,), (load(sums, at), load(sums, at + len(turns)))
                        )
                        store(sums, at, cos)
                        store(sums, at + len(turns), sin)
        _deliver_tile(sums, len(turns), bags, first, last, carried, out)
    return has_far_points


@loop
def _deliver_tile(
    sums: np.ndarray,
    sines: int,
    bags: np.ndarray,
    first: int,
    last: int,
    carried: np.ndarray,
    out: np.ndarray,
) -> None:
    """Pass the sums of a tile's segments to their bags. In a row, the sines begin at ``sines``."""
    f = out.shape[1] // 2
    for segment in range(first, last):
        bag = bags[segment]
        part = sums[segment - first]
        starts = _starts_bag(bags, segment)
        ends = _starts_bag(bags, segment + 1)
        _deliver(part[:f], carried[:f], out[bag, :f], starts, ends)
        _deliver(part[sines : sines + f], carried[f:], out[bag, f:], starts, ends)


@loop
def _starts_bag(bags: np.ndarray, segment: int) -> bool:
    return segment == 0 or segment == len(bags) or bags[segment - 1] != bags[segment]


@loop
def _deliver(
    part: np.ndarray, carried: np.ndarray, out: np.ndarray, starts: bool, ends: bool
) -> None:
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
