"""L1 distances between all pairs of rows."""

import numpy as np

from kmedist.loops.jit import reduction


def minus_distances(x: np.ndarray, z: np.ndarray) -> np.ndarray:
    out = np.zeros((len(x), len(z)), x.dtype)
    _subtract(np.ascontiguousarray(x), np.ascontiguousarray(z.T), out)
    return out


@reduction
def _subtract(x: np.ndarray, columns: np.ndarray, out: np.ndarray) -> None:
    for i in range(x.shape[0]):
        row = out[i]
        for k in range(x.shape[1]):
            value, column = x[i, k], columns[k]
            for j in range(len(row)):
                row[j] -= abs(value - column[j])
