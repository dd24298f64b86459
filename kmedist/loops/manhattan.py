"""L1 distances between all pairs of rows."""

import numpy as np

from kmedist.loops.jit import reduction


def minus_distances(x: np.ndarray, z: np.ndarray) -> np.ndarray:
    """The matrix of −‖x_i − z_j‖₁, in the precision of x."""
    out = np.zeros((len(x), len(z)), x.dtype)
    _subtract(np.ascontiguousarray(x), np.ascontiguousarray(z.T), out)
    return out


@reduction
def _subtract(x: np.ndarray, columns: np.ndarray, out: np.ndarray) -> None:
    for i in range(x.shape[0]):
        row = out[i]
        for k in range(x.shape[1]):
            value = x[i, k]
            column = columns[k]
            for j in range(len(row)):
                row[j] -= abs(value - column[j])


def weighted_distances(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Σ_ij weights_ij |x_ik − x_jk|, for each column k."""
    return _weighted_distances(np.ascontiguousarray(x.T), np.ascontiguousarray(weights))


@reduction
def _weighted_distances(columns: np.ndarray, weights: np.ndarray) -> np.ndarray:
    out = np.zeros(len(columns))
    for i in range(len(weights)):
        row = weights[i]
        for k in range(len(columns)):
            total = 0.0
            column = columns[k]
            for j in range(len(row)):
                total += row[j] * abs(column[i] - column[j])
            out[k] += total
    return out
