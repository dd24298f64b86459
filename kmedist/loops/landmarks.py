"""Four weighted sums over bags of functions of the distance to each landmark, in one pass.

With D a point's squared distance to a landmark, the functions are:

- closeness, (1 + D)^−8, whose heavy tail stays within float32 where an exponential would not;
- the share of the point's total closeness that the landmark has;
- a Gaussian, exp(−D / 2ℓ²), and its sixth power, which has 0.41 times the lengthscale.
"""

import numpy as np
from numpy.typing import DTypeLike

from kmedist.loops import small
from kmedist.loops.jit import inlined, loop, reduction
from kmedist.loops.simd import (
    Vector,
    broadcast,
    exp2,
    floor_exponent,
    fma,
    full,
    lanes,
    load,
    maximum,
    store,
)
from kmedist.loops.tiles import (
    TILE_ROWS,
    TILE_SEGMENTS,
    BlockArrays,
    TilePlan,
    aligned_zeros,
    fill_tile,
    loop_input,
    pack_panels,
    panel_width,
    plan_tiles,
    products,
    repeated,
    squared_distances,
)

CLOSENESS_POWER = 8
NARROW_POWER = 6
# Below this, closeness is constant. Smaller values would make subnormal sums, which are very slow.
MIN_CLOSENESS = 2.0**-88
_MIN_ROOT = MIN_CLOSENESS ** (1 / CLOSENESS_POWER)
_MIN_GAUSSIAN = 2.0**-14
# Landmarks are padded to a multiple of the widest panel, so that every processor has the same sums.
_WIDEST_PANEL = 32
_FAR_AWAY = 1e9
# Products take half the time of differences. Within this squared norm, they give D to about 1e-4.
_PRODUCT_REACH = 1000.0


def landmark_sums(
    block: BlockArrays,
    landmarks: np.ndarray,
    spacing: float,
    lengthscale: float,
    n_gaussians: int,
    dtype: DTypeLike,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Each bag's sums of closeness, of shares, and of the wide and the narrow Gaussian.

    Distances are measured in units of ``spacing``. Only the first ``n_gaussians`` landmarks get
    Gaussians. Each result has a row for each bag, in float64.
    """
    points, weights, offsets = block
    count, d = landmarks.shape
    rate = -0.5 * (spacing / lengthscale) ** 2 / np.log(2)
    if small.is_small(len(points), count, d):
        return _small_sums(block, landmarks, spacing, rate, n_gaussians, dtype)
    padded = np.full((count + -count % _WIDEST_PANEL, d), _FAR_AWAY)
    padded[:count] = landmarks / spacing
    norms = np.einsum("ij,ij->i", padded, padded)
    width = panel_width(dtype)
    gaussian_panels = -(-n_gaussians // width)
    starts = np.cumsum([0, len(padded), len(padded), gaussian_panels * width])
    n_sums = starts[-1] + gaussian_panels * width

    out = np.zeros((len(offsets) - 1, n_sums))
    scratch = (
        aligned_zeros((TILE_ROWS, d), dtype),
        aligned_zeros((len(padded) // width, TILE_ROWS, width), dtype),
        aligned_zeros((TILE_ROWS, width // 2), dtype),
        aligned_zeros((TILE_SEGMENTS, n_sums + width), dtype),
    )
    _landmark_sums(
        loop_input(points),
        loop_input(weights, dtype),
        plan_tiles(loop_input(offsets, np.int64)),
        repeated(np.full(d, 1 / spacing)),
        pack_panels(padded, dtype),
        (-norms / 2).astype(dtype),
        bool(d > 4 and norms[:count].max() <= _PRODUCT_REACH),
        rate,
        (len(padded) - count) * MIN_CLOSENESS,
        starts,
        scratch,
        out,
    )
    closeness, shares, wide, narrow = np.split(out, starts[1:], axis=1)
    return closeness[:, :count], shares[:, :count], wide[:, :n_gaussians], narrow[:, :n_gaussians]


def _small_sums(
    block: BlockArrays,
    landmarks: np.ndarray,
    spacing: float,
    rate: float,
    n_gaussians: int,
    dtype: DTypeLike,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """``landmark_sums`` in NumPy. The wide Gaussian is 2^(rate · D)."""
    points, weights, offsets = block
    squared = small.squared_distances(
        small.scaled_points(points, 0.0, 1 / spacing, dtype),
        small.scaled_points(landmarks, 0.0, 1 / spacing, dtype),
    )
    wide = np.exp2(small.floored(rate * squared[:, :n_gaussians], dtype))
    narrow = np.maximum(wide, _MIN_GAUSSIAN)
    narrow *= narrow * narrow
    narrow *= narrow
    squared += 1
    closeness = np.maximum(np.reciprocal(squared, out=squared), _MIN_ROOT, out=squared)
    for _ in range(3):
        closeness *= closeness
    return (
        small.bag_sums(closeness, block),
        small.bag_sums(closeness, (points, weights / closeness.sum(axis=1), offsets)),
        small.bag_sums(wide, block),
        small.bag_sums(narrow, block),
    )


@inlined
def _closeness(values: Vector, to_squared: Vector) -> Vector:
    one = full(values, 1.0)
    root = maximum(one / fma(values, to_squared, one), full(values, _MIN_ROOT))
    square = root * root
    fourth = square * square
    return fourth * fourth


# Each of these two loops fits the 16 registers of AVX2, which one loop for both would not.
@inlined
def _sum_closeness(
    cells: np.ndarray,
    weights: np.ndarray,
    span: tuple[int, int],
    to_squared: float,
    row_totals: np.ndarray,
    sums: np.ndarray,
    place: int,
) -> None:
    """Turn a span of a panel's rows into closeness, and add that up by column and by row."""
    n = lanes(cells)
    factor = full(cells, to_squared)
    sum0 = sum1 = full(cells, 0.0)
    for row in range(span[0], span[1]):
        at = row * 2 * n
        value0 = _closeness(load(cells, at), factor)
        value1 = _closeness(load(cells, at + n), factor)
        store(cells, at, value0)
        store(cells, at + n, value1)
        store(row_totals, row * n, load(row_totals, row * n) + (value0 + value1))
        weight = broadcast(weights, row)
        sum0 = fma(weight, value0, sum0)
        sum1 = fma(weight, value1, sum1)
    store(sums, place, sum0)
    store(sums, place + n, sum1)


@inlined
def _sum_gaussians(
    cells: np.ndarray,
    weights: np.ndarray,
    span: tuple[int, int],
    rate: float,
    sums: np.ndarray,
    places: tuple[int, int],
) -> None:
    """Add up 2^(rate · cell), and its sixth power, over a span of a panel's rows."""
    n = lanes(cells)
    factor = full(cells, rate)
    least = full(cells, _MIN_GAUSSIAN)
    for half in (0, n):
        wide = narrow = full(cells, 0.0)
        for row in range(span[0], span[1]):
            weight = broadcast(weights, row)
            value = exp2(floor_exponent(load(cells, row * 2 * n + half) * factor))
            wide = fma(weight, value, wide)
            value = maximum(value, least)
            cube = value * value * value
            narrow = fma(weight * cube, cube, narrow)
        store(sums, places[0] + half, wide)
        store(sums, places[1] + half, narrow)


@loop
def _landmark_sums(
    points: np.ndarray,
    weights: np.ndarray,
    plan: TilePlan,
    scale: np.ndarray,
    panels: np.ndarray,
    column_terms: np.ndarray,
    multiply: bool,
    rate: float,
    padding: float,
    starts: np.ndarray,
    scratch: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
    out: np.ndarray,
) -> None:
    """``starts`` has the first column of each of the four sums, in ``out`` and in the scratch.

    ``padding`` is the closeness that the landmarks which only fill the last panel add to a total.
    """
    rows, bags, tiles = plan
    tile, values, row_totals, sums = scratch
    n = lanes(tile)
    zero = full(tile, 0.0)
    origin = np.zeros_like(scale)
    row_terms = np.zeros(len(tile), tile.dtype)
    share_weights = np.zeros(len(tile), tile.dtype)
    # The products come out as −½ of the squared distances.
    to_squared = -2.0 if multiply else 1.0
    for t in range(len(tiles) - 1):
        first = tiles[t]
        last = tiles[t + 1]
        first_row = rows[first]
        n_rows = rows[last] - first_row
        fill_tile(points[first_row : rows[last]], origin, scale, tile)
        if multiply:
            _minus_half_norms(tile[:n_rows], row_terms)
        row_totals[:n_rows] = 0
        tile_weights = weights[first_row : rows[last]]

        for panel in range(len(panels)):
            cells = values[panel]
            if multiply:
                products(tile, n_rows, panels, panel, (row_terms, column_terms), cells)
            else:
                squared_distances(tile, n_rows, panels, panel, cells)
            has_gaussians = starts[2] + panel * 2 * n < starts[3]
            for segment in range(first, last):
                span = (rows[segment] - first_row, rows[segment + 1] - first_row)
                at = (segment - first) * sums.shape[1] + panel * 2 * n
                if has_gaussians:
                    places = (at + starts[2], at + starts[3])
                    _sum_gaussians(cells, tile_weights, span, rate * to_squared, sums, places)
                _sum_closeness(cells, tile_weights, span, to_squared, row_totals, sums, at)

        _divide_by_totals(tile_weights, row_totals, padding, share_weights)
        for panel in range(len(panels)):
            cells = values[panel]
            for segment in range(first, last):
                share0 = share1 = zero
                for row in range(rows[segment] - first_row, rows[segment + 1] - first_row):
                    weight = broadcast(share_weights, row)
                    share0 = fma(weight, load(cells, row * 2 * n), share0)
                    share1 = fma(weight, load(cells, row * 2 * n + n), share1)
                at = (segment - first) * sums.shape[1] + starts[1] + panel * 2 * n
                store(sums, at, share0)
                store(sums, at + n, share1)

        for segment in range(first, last):
            source = sums[segment - first]
            target = out[bags[segment]]
            for column in range(len(target)):
                target[column] += source[column]


@reduction
def _minus_half_norms(tile: np.ndarray, out: np.ndarray) -> None:
    for row in range(tile.shape[0]):
        norm = 0.0
        for k in range(tile.shape[1]):
            norm += np.float64(tile[row, k]) * tile[row, k]
        out[row] = -0.5 * norm


@reduction
def _divide_by_totals(
    weights: np.ndarray, row_totals: np.ndarray, padding: float, out: np.ndarray
) -> None:
    """Divide each row's weight by its total closeness, which is still spread over the lanes."""
    for row in range(len(weights)):
        total = row_totals.dtype.type(0)
        for lane in range(lanes(row_totals)):
            total += row_totals[row, lane]
        out[row] = weights[row] / (total - padding)
