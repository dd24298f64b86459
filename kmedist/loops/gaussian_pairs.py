"""The Gaussian kernel's sums over a bag's rows, in the fewest operations that a pair allows.

Up to a factor that the rows carry, a pair's exponent is −½‖x‖² + ⟨x, z⟩ − ½‖z‖². The first term
starts the product, and the last is left to the columns' weights. The exponentials are added up
while they are still in registers.
"""

import numpy as np

from kmedist.loops.jit import inlined, loop
from kmedist.loops.simd import Vector, add_exp2, broadcast, fma, full, lanes, load, store
from kmedist.loops.tiles import ROW_BLOCK, add_products


@inlined
def _four_rows(
    tile: np.ndarray, row_terms: np.ndarray, row: int, panel: np.ndarray, sum0: Vector, sum1: Vector
) -> tuple[Vector, Vector]:
    a = broadcast(row_terms, row)
    b = broadcast(row_terms, row + 1)
    c = broadcast(row_terms, row + 2)
    e = broadcast(row_terms, row + 3)
    a0, a1, b0, b1, c0, c1, e0, e1 = add_products(tile, row, panel, 0, (a, a, b, b, c, c, e, e))
    sum0 = add_exp2(e0, add_exp2(c0, add_exp2(b0, add_exp2(a0, sum0))))
    sum1 = add_exp2(e1, add_exp2(c1, add_exp2(b1, add_exp2(a1, sum1))))
    return sum0, sum1


@inlined
def _one_row(
    tile: np.ndarray, row_terms: np.ndarray, row: int, panel: np.ndarray, sum0: Vector, sum1: Vector
) -> tuple[Vector, Vector]:
    d = tile.shape[1]
    n = lanes(tile)
    a0 = a1 = broadcast(row_terms, row)
    for k in range(d):
        x = broadcast(tile, row * d + k)
        a0 = fma(x, load(panel, k * 2 * n), a0)
        a1 = fma(x, load(panel, k * 2 * n + n), a1)
    return add_exp2(a0, sum0), add_exp2(a1, sum1)


@loop
def sum_equal_rows(
    tile: np.ndarray,
    row_terms: np.ndarray,
    span: tuple[int, int],
    weight: float,
    panels: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write weight · Σ 2^(row's term + ⟨row, column⟩), over a span of rows, for each column."""
    n = lanes(tile)
    start, stop = span
    first_left_over = stop - (stop - start) % ROW_BLOCK
    for number in range(len(panels)):
        panel = panels[number]
        sum0 = sum1 = full(tile, 0.0)
        for row in range(start, first_left_over, ROW_BLOCK):
            sum0, sum1 = _four_rows(tile, row_terms, row, panel, sum0, sum1)
        for row in range(first_left_over, stop):
            sum0, sum1 = _one_row(tile, row_terms, row, panel, sum0, sum1)
        store(out, number * 2 * n, sum0 * full(tile, weight))
        store(out, number * 2 * n + n, sum1 * full(tile, weight))
