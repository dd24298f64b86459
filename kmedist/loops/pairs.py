"""Weighted sums of a kernel over all pairs of points, for each pair of bags."""

import numpy as np
from numpy.typing import DTypeLike

from kmedist.loops.jit import loop, reduction
from kmedist.loops.simd import (
    Vector,
    broadcast,
    exp2,
    floor_exponent,
    fma,
    full,
    lanes,
    load,
    sqrt,
    store,
)
from kmedist.loops.tiles import (
    BlockArrays,
    LoopScratch,
    TilePlan,
    fill_tile,
    loop_input,
    pack_panels,
    plan_tiles,
    products,
    repeated,
    squared_distances,
    workspace,
)

# The Matérn profiles take the distance times √(2ν).
GAUSSIAN, MATERN_12, MATERN_32, MATERN_52, _POLYNOMIAL = range(5)


_STRIP_COLUMNS = 1024
# Products take half the time of differences, but cancel. They are used for the Gaussian profile on
# rows whose exponent of two at the centre is within this, which keeps its error near 1e-6.
_PRODUCT_REACH = 12.0
_LN2 = float(np.log(2))


# Up to ``_STRIP_COLUMNS`` points of the right side: their panels, −½ of their squared norms, their
# weights, their bags' offsets within the strip, and the number of the first of those bags.
Strip = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, int]


def nanoseconds_per_pair(n_columns: int) -> float:
    """A fixed model of one core's time in these loops for a pair of points, in float32."""
    return 0.35 + n_columns / 40


def pair_sums(
    left: BlockArrays,
    right: BlockArrays,
    center: np.ndarray,
    column_factors: np.ndarray,
    profile: int,
    scales: np.ndarray,
    dtype: DTypeLike,
) -> np.ndarray:
    """Σ a_i b_j k(r_ij / scale), with r the distance once the columns have their factors.

    Each side is (points, weights, offsets). All scales share one pass over the distances.
    Returns (scales, left bags, right bags) in float64.
    """
    rates = -0.5 / scales**2 / _LN2 if profile == GAUSSIAN else -1 / scales / _LN2
    return _sums(left, right, center, column_factors, (profile, 0), rates.astype(dtype))


def polynomial_pair_sums(
    left: BlockArrays, right: BlockArrays, *, degree: int, offset: float
) -> np.ndarray:
    """Σ a_i b_j (⟨x_i, z_j⟩ + offset)^degree, as (1, left bags, right bags), all in float64."""
    d = left[0].shape[1]
    return _sums(
        left, right, np.zeros(d), np.ones(d), (_POLYNOMIAL, degree), np.array([offset], np.float64)
    )


def _sums(
    left: BlockArrays,
    right: BlockArrays,
    center: np.ndarray,
    column_factors: np.ndarray,
    form: tuple[int, int],
    rates: np.ndarray,
) -> np.ndarray:
    """The sums for each rate, a strip of the right side at a time.

    ``form`` is a profile and a degree. ``rates`` multiply distances, or are added to products.
    """
    points, weights, offsets = left
    columns, column_weights, column_offsets = right
    dtype = rates.dtype
    out = np.zeros((len(rates), len(offsets) - 1, len(column_offsets) - 1))
    points = loop_input(points)
    weights = loop_input(weights, dtype)
    centers = repeated(center)
    factors = repeated(column_factors)
    plan = plan_tiles(loop_input(offsets, np.int64))
    scratch = workspace(points.shape[1], len(rates) * _STRIP_COLUMNS, dtype)
    for start in range(0, len(columns), _STRIP_COLUMNS):
        stop = min(start + _STRIP_COLUMNS, len(columns))
        first = np.searchsorted(column_offsets, start, side="right") - 1
        last = np.searchsorted(column_offsets, stop)
        panels = pack_panels((columns[start:stop] - center) * column_factors, dtype)
        strip = (
            panels,
            -0.5 * np.einsum("pkj,pkj->pj", panels, panels, dtype=np.float64).astype(dtype).ravel(),
            loop_input(column_weights[start:stop], np.float64),
            np.clip(column_offsets[first : last + 1], start, stop).astype(np.int64) - start,
            int(first),
        )
        _strip_sums(points, weights, plan, centers, factors, strip, form, rates, scratch, out)
    return out


@loop
def _kernel_value(profile: int, degree: int, value: Vector, rate: Vector) -> Vector:
    """The kernel at a squared distance, or for a polynomial at an inner product."""
    if profile == GAUSSIAN:
        return exp2(floor_exponent(value * rate))
    if profile == _POLYNOMIAL:
        result = base = value + rate
        for _ in range(degree - 1):
            result = result * base
        return result
    power = floor_exponent(sqrt(value) * rate)
    decay = exp2(power)
    if profile == MATERN_12:
        return decay
    r = power * full(rate, -_LN2)
    one = full(rate, 1.0)
    if profile == MATERN_32:
        return fma(r, decay, decay)
    return fma(fma(r, full(rate, 1 / 3), one), r, one) * decay


@loop
def _strip_sums(
    points: np.ndarray,
    weights: np.ndarray,
    plan: TilePlan,
    center: np.ndarray,
    column_factors: np.ndarray,
    strip: Strip,
    form: tuple[int, int],
    rates: np.ndarray,
    scratch: LoopScratch,
    out: np.ndarray,
) -> None:
    """Add the sums between all points and one strip to ``out``, a tile at a time."""
    rows, bags, tiles = plan
    profile, degree = form
    panels, column_terms, column_weights, column_offsets, first_column_bag = strip
    tile, squared, sums = scratch
    n = lanes(tile)
    row_terms = np.zeros(len(tile), tile.dtype)
    may_multiply = profile == GAUSSIAN and tile.shape[1] > 4
    for t in range(len(tiles) - 1):
        first = tiles[t]
        last = tiles[t + 1]
        first_row = rows[first]
        fill_tile(points[first_row : rows[last]], center, column_factors, tile)
        n_rows = rows[last] - first_row
        multiply = (
            may_multiply and _half_norms(tile[:n_rows], row_terms) * -rates.min() <= _PRODUCT_REACH
        )
        for panel in range(len(panels)):
            if multiply:
                products(tile, n_rows, panels, panel, (row_terms, column_terms), squared)
            elif profile == _POLYNOMIAL:
                products(tile, n_rows, panels, panel, None, squared)
            else:
                squared_distances(tile, n_rows, panels, panel, squared)
            for scale in range(len(rates)):
                # The products come out as −½ of the squared distances.
                rate = broadcast(rates, scale) * full(tile, -2.0 if multiply else 1.0)
                for segment in range(first, last):
                    sum0 = sum1 = full(tile, 0.0)
                    for row in range(rows[segment], rows[segment + 1]):
                        w = broadcast(weights, row)
                        at = (row - first_row) * 2 * n
                        sum0 = fma(w, _kernel_value(profile, degree, load(squared, at), rate), sum0)
                        sum1 = fma(
                            w, _kernel_value(profile, degree, load(squared, at + n), rate), sum1
                        )
                    at = (segment - first) * sums.shape[1] + scale * _STRIP_COLUMNS + panel * 2 * n
                    store(sums, at, sum0)
                    store(sums, at + n, sum1)
        for scale in range(len(rates)):
            for segment in range(first, last):
                part = sums[segment - first, scale * _STRIP_COLUMNS :]
                _add_by_bag(
                    part,
                    column_weights,
                    column_offsets,
                    out[scale, bags[segment], first_column_bag:],
                )


@reduction
def _half_norms(tile: np.ndarray, out: np.ndarray) -> float:
    """Write −½‖row‖² for each row, and return the largest ‖row‖²."""
    largest = 0.0
    for row in range(tile.shape[0]):
        norm = 0.0
        for k in range(tile.shape[1]):
            norm += np.float64(tile[row, k]) * tile[row, k]
        out[row] = -0.5 * norm
        largest = max(largest, norm)
    return largest


@loop
def _add_by_bag(
    values: np.ndarray, weights: np.ndarray, offsets: np.ndarray, out: np.ndarray
) -> None:
    """Add Σ weights · values over each bag to ``out``."""
    if len(offsets) - 1 == len(weights):
        for j in range(len(weights)):
            out[j] += values[j] * weights[j]
        return
    for bag in range(len(offsets) - 1):
        total = 0.0
        # Unsigned indices spare the check for negative ones.
        for at in range(np.uint64(offsets[bag]), np.uint64(offsets[bag + 1])):
            total += values[at] * weights[at]
        out[bag] += total
