"""Four weighted sums over bags of functions of the distance to each landmark, in one pass.

With D a point's squared distance to a landmark, the functions are:

- closeness, (1 + D)^−8, whose heavy tail stays within float32 where an exponential would not;
- the share of the point's total closeness that the landmark has;
- a Gaussian, exp(−D / 2ℓ²), and its sixth power, which has 0.41 times the lengthscale.
"""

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
LEAST_CLOSENESS = 2.0**-88
_LEAST_ROOT = LEAST_CLOSENESS ** (1 / CLOSENESS_POWER)
_LEAST_GAUSSIAN = 2.0**-14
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
        -0.5 * (spacing / lengthscale) ** 2 / np.log(2),
        (len(padded) - count) * LEAST_CLOSENESS,
        starts,
        scratch,
        out,
    )
    closeness, shares, wide, narrow = np.split(out, starts[1:], axis=1)
    return closeness[:, :count], shares[:, :count], wide[:, :n_gaussians], narrow[:, :n_gaussians]


@loop
def _closeness(squared: Vector) -> Vector:
    one = full(squared, 1.0)
    root = maximum(one / (one + squared), full(squared, _LEAST_ROOT))
    square = root * root
    fourth = square * square
    return fourth * fourth


@loop
def _sixth_power(gaussian: Vector) -> Vector:
    base = maximum(gaussian, full(gaussian, _LEAST_GAUSSIAN))
    cube = base * base * base
    return cube * cube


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
    to_squared = full(tile, -2.0 if multiply else 1.0)
    to_exponent = full(tile, rate)
    for t in range(len(tiles) - 1):
        first = tiles[t]
        last = tiles[t + 1]
        first_row = rows[first]
        n_rows = rows[last] - first_row
        fill_tile(points[first_row : rows[last]], origin, scale, tile)
        if multiply:
            _minus_half_norms(tile[:n_rows], row_terms)
        row_totals[:n_rows] = 0

        for panel in range(len(panels)):
            cells = values[panel]
            if multiply:
                products(tile, n_rows, panels, panel, (row_terms, column_terms), cells)
            else:
                squared_distances(tile, n_rows, panels, panel, cells)
            has_gaussians = starts[2] + panel * 2 * n < starts[3]
            for segment in range(first, last):
                close0 = close1 = wide0 = wide1 = narrow0 = narrow1 = zero
                for row in range(rows[segment] - first_row, rows[segment + 1] - first_row):
                    weight = broadcast(weights, first_row + row)
                    at = row * 2 * n
                    squared0 = load(cells, at) * to_squared
                    squared1 = load(cells, at + n) * to_squared
                    value0 = _closeness(squared0)
                    value1 = _closeness(squared1)
                    store(cells, at, value0)
                    store(cells, at + n, value1)
                    store(row_totals, row * n, load(row_totals, row * n) + (value0 + value1))
                    close0 = fma(weight, value0, close0)
                    close1 = fma(weight, value1, close1)
                    if has_gaussians:
                        value0 = exp2(floor_exponent(squared0 * to_exponent))
                        value1 = exp2(floor_exponent(squared1 * to_exponent))
                        wide0 = fma(weight, value0, wide0)
                        wide1 = fma(weight, value1, wide1)
                        narrow0 = fma(weight, _sixth_power(value0), narrow0)
                        narrow1 = fma(weight, _sixth_power(value1), narrow1)
                at = (segment - first) * sums.shape[1] + panel * 2 * n
                store(sums, at, close0)
                store(sums, at + n, close1)
                if has_gaussians:
                    store(sums, at + starts[2], wide0)
                    store(sums, at + starts[2] + n, wide1)
                    store(sums, at + starts[3], narrow0)
                    store(sums, at + starts[3] + n, narrow1)

        _divide_by_totals(weights[first_row : rows[last]], row_totals, padding, share_weights)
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
