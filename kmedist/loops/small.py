"""NumPy in place of the slowest loops to compile, for inputs too small to repay those seconds.

Size alone decides, so that a result does not depend on what has been compiled or run before.
"""

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from kmedist.loops.simd import LOWEST_POWER
from kmedist.loops.tiles import BlockArrays, clipped

# So many pairs, or values, take NumPy a few milliseconds at most.
MAX_SIZE = 2**17
# A product loses four digits of a squared distance that is this share of the squared norms.
_CANCELLING = 1e-4
_VALUES_AT_ONCE = 2**20


def is_small(n_rows: int, n_others: int, n_columns: int) -> bool:
    """Whether NumPy should take the pairs between so many points and so many others."""
    return max(n_rows * n_others, n_rows * n_columns, n_others * n_columns) <= MAX_SIZE


def scaled_points(
    points: np.ndarray, center: np.ndarray | float, scale: np.ndarray | float, dtype: DTypeLike
) -> np.ndarray:
    """(points − center) · scale in float64, clipped as in a tile of this precision."""
    with np.errstate(over="ignore"):
        return clipped((np.asarray(points, np.float64) - center) * scale, dtype)


def squared_distances(x: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Compute all ‖x_i − z_j‖² for (n, d) and (m, d) points, as (n, m).

    A matrix product gives most of them. It cancels for close pairs, so those are computed again
    from their differences.
    """
    norms = np.add.outer(np.einsum("ik,ik->i", x, x), np.einsum("jk,jk->j", z, z))
    squared = x @ z.T
    squared *= -2
    squared += norms
    norms *= _CANCELLING
    rows, columns = np.divmod(np.flatnonzero(squared < norms), len(z))
    step = max(1, _VALUES_AT_ONCE // x.shape[1])
    for start in range(0, len(rows), step):
        i = rows[start : start + step]
        j = columns[start : start + step]
        squared[i, j] = np.square(x[i] - z[j]).sum(axis=1)
    return squared


def floored(exponents: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Exponents of two, raised to the lowest that the loops of this precision use."""
    return np.maximum(exponents, LOWEST_POWER[8 * np.dtype(dtype).itemsize])


def bag_sums(values: np.ndarray, bags: BlockArrays) -> np.ndarray:
    """Σ weight · row over each bag, for ``values`` with a row for each of the bags' points."""
    _, weights, offsets = bags
    if np.array_equal(offsets, np.arange(len(values) + 1)):
        return values * weights[:, None]
    summing = (weights, np.arange(len(values)), offsets)
    return sparse.csr_array(summing, shape=(len(offsets) - 1, len(values))) @ values
