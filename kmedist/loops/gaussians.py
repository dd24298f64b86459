"""The RBF kernel between Gaussians, in float64 and in units of the lengthscale."""

import numpy as np

from kmedist.loops.jit import loop
from kmedist.loops.tiles import loop_input


def diagonal_rbf(
    x: np.ndarray, x_variances: np.ndarray, z: np.ndarray, z_variances: np.ndarray
) -> np.ndarray:
    """E k(x_i, z_j) for Gaussians with (n, d) means and (n, d) variances."""
    out = np.empty((len(x), len(z)))
    inputs = [loop_input(array, np.float64) for array in (x, x_variances, z.T, z_variances.T)]
    _diagonal_rbf(*inputs, out)
    return out


def full_rbf(
    x: np.ndarray, x_covariances: np.ndarray, z: np.ndarray, z_covariances: np.ndarray | None
) -> np.ndarray:
    """E k(x_i, z_j) for Gaussians with (n, d) means and (n, d, d) covariances.

    Against points (no ``z_covariances``), each Gaussian is factored only once.
    """
    out = np.empty((len(x), len(z)))
    if z_covariances is None:
        z_covariances = np.zeros((1, x.shape[1], x.shape[1]))
    inputs = [loop_input(array, np.float64) for array in (x, x_covariances, z, z_covariances)]
    _full_rbf(*inputs, out)
    return out


@loop
def _diagonal_rbf(
    x: np.ndarray, s: np.ndarray, z: np.ndarray, t: np.ndarray, out: np.ndarray
) -> None:
    """``s`` is the variances of x, and ``t`` those of z. Both z and t are transposed."""
    distances = np.empty(out.shape[1])
    determinants = np.empty(out.shape[1])
    for i in range(out.shape[0]):
        distances[:] = 0.0
        determinants[:] = 1.0
        for k in range(x.shape[1]):
            mean = x[i, k]
            spread = 1 + s[i, k]
            for j in range(out.shape[1]):
                distances[j] += (mean - z[k, j]) ** 2 / (spread + t[k, j])
                determinants[j] *= spread + t[k, j]
        for j in range(out.shape[1]):
            out[i, j] = np.exp(-0.5 * distances[j]) / np.sqrt(determinants[j])


@loop
def _full_rbf(x: np.ndarray, s: np.ndarray, z: np.ndarray, t: np.ndarray, out: np.ndarray) -> None:
    """``s`` is the covariances of x, and ``t`` those of z, or a single one for all of z."""
    d = x.shape[1]
    lower = np.empty((d, d))
    solved = np.empty(d)
    height = 1.0
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            if j < len(t):
                height = _factor(s[i], t[j], lower)
            distance = 0.0
            for a in range(d):
                rest = x[i, a] - z[j, a]
                for b in range(a):
                    rest -= lower[a, b] * solved[b]
                solved[a] = rest * lower[a, a]
                distance += solved[a] ** 2
            out[i, j] = height * np.exp(-0.5 * distance)


@loop
def _factor(s: np.ndarray, t: np.ndarray, lower: np.ndarray) -> float:
    """Cholesky of I + s + t, with the diagonal stored as reciprocals. Returns det^(−½)."""
    height = 1.0
    for a in range(len(s)):
        for b in range(a + 1):
            rest = s[a, b] + t[a, b]
            for c in range(b):
                rest -= lower[a, c] * lower[b, c]
            # In exact arithmetic no pivot is below 1, however singular s and t are.
            lower[a, b] = rest * lower[b, b] if b < a else 1 / np.sqrt(max(1 + rest, 1.0))
        height *= lower[a, a]
    return height
