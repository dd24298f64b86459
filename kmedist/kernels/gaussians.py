"""Formulas for rows that are Gaussians: expectations of kernels, and points that stand for them.

A plain point counts as a Gaussian with no covariance.
"""

from functools import cache

import numpy as np
from scipy import special

from kmedist.kernels.blocks import Block
from kmedist.kernels.distances import in_lengthscales, safe_origin
from kmedist.loops import gaussians

POINTS_PER_GAUSSIAN = 64


def variances_of(block: Block) -> np.ndarray:
    """Give the diagonals of a block's covariances, as (n, d)."""
    covariances = np.zeros(len(block)) if block.covariances is None else block.covariances
    if covariances.ndim == 3:
        return np.einsum("nii->ni", covariances).astype(np.float64)
    return np.broadcast_to(covariances.reshape(len(block), -1), block.points.shape).astype(
        np.float64
    )


def _is_full(block: Block) -> bool:
    return block.covariances is not None and block.covariances.ndim == 3


def full_covariances(block: Block) -> np.ndarray:
    """Give a block's covariances as (n, d, d), whatever form they are kept in."""
    if block.covariances is not None and _is_full(block):
        return block.covariances.astype(np.float64)
    return variances_of(block)[:, :, None] * np.eye(block.points.shape[1])


def rbf_of_gaussians(left: Block, right: Block, lengthscales: np.ndarray) -> np.ndarray:
    """Compute the RBF kernel's expectation for each pair of rows: det(S)^(−½) exp(−½ δᵀS⁻¹δ).

    Here S = I + Σ_i + Σ_j and δ = m_i − m_j, all in lengthscales.
    """
    if left.covariances is None:
        return rbf_of_gaussians(right, left, lengthscales).T
    origin = safe_origin(left.points[0].astype(np.float64), left.points, lengthscales)
    x = in_lengthscales(left.points, origin, lengthscales)
    z = in_lengthscales(right.points, origin, lengthscales)
    if not (_is_full(left) or _is_full(right)):
        return gaussians.diagonal_rbf(
            x, variances_of(left) / lengthscales**2, z, variances_of(right) / lengthscales**2
        )
    areas = np.outer(lengthscales, lengthscales)
    return gaussians.full_rbf(
        x,
        full_covariances(left) / areas,
        z,
        None if right.covariances is None else full_covariances(right) / areas,
    )


def polynomial_of_gaussians(left: Block, right: Block, degree: int, offset: float) -> np.ndarray:
    """Compute a polynomial kernel's expectation for each pair of rows, up to degree 3.

    By degree it is a, a² + v, or a³ + 3av + 6 m_iᵀΣ_jΣ_i m_j,
    where a = m_iᵀm_j + offset and v = tr Σ_iΣ_j + m_iᵀΣ_j m_i + m_jᵀΣ_i m_j.
    """
    x = left.points.astype(np.float64)
    z = right.points.astype(np.float64)
    a = x @ z.T + offset
    if degree == 1:
        return a
    if _is_full(left) or _is_full(right):
        s = full_covariances(left)
        t = full_covariances(right)
        # t_x[i, j] is Σ_j m_i, and s_z[i, j] is Σ_i m_j.
        t_x = np.tensordot(x, t, (1, 2))
        s_z = np.tensordot(z, s, (1, 2)).transpose(1, 0, 2)
        v = (
            np.tensordot(s, t, ((1, 2), (1, 2)))
            + np.einsum("ijk,ik->ij", t_x, x)
            + np.einsum("ijk,jk->ij", s_z, z)
        )
        # Σ_j comes first: the other order is right only if the two commute.
        cross = np.einsum("ijk,ijk->ij", t_x, s_z)
    else:
        s = variances_of(left)
        t = variances_of(right)
        v = (s + x**2) @ t.T + s @ (z**2).T
        cross = (x * s) @ (z * t).T
    return a**2 + v if degree == 2 else a**3 + 3 * a * v + 6 * cross


def fourier_damping(block: Block, frequencies: np.ndarray, dtype: str) -> np.ndarray:
    """Compute exp(−½ ωᵀΣω) for n Gaussians and (f, d) frequencies, as (n, f).

    A Gaussian's Fourier features are those of its mean, times this factor.
    """
    if not _is_full(block):
        exponents = variances_of(block) @ (frequencies**2).T
    else:
        covariances = full_covariances(block)
        exponents = sum(
            covariances[:, k] @ (frequencies * frequencies[:, k, None]).T
            for k in range(frequencies.shape[1])
        )
    # Larger exponents would give subnormal numbers, which are slow.
    largest = 120 if dtype == "float32" else 1200
    return np.exp(np.clip(exponents, 0, largest).astype(dtype) / -2)


def draw_points(block: Block, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw ``count`` points from every Gaussian, as (n, count, d)."""
    return _from_standard_normal(
        block, rng.standard_normal((len(block), count, block.points.shape[1]))
    )


def _from_standard_normal(block: Block, noise: np.ndarray) -> np.ndarray:
    """Turn standard normal ``noise`` of shape (n or 1, count, d) into points of each Gaussian."""
    spreads = np.sqrt(variances_of(block))
    if _is_full(block):
        # The symmetric root of the correlations does not depend on the columns' units.
        units = np.where(spreads > 0, spreads, 1)
        values, vectors = np.linalg.eigh(
            full_covariances(block) / units[:, :, None] / units[:, None, :]
        )
        noise = (
            noise
            @ (vectors * np.sqrt(np.maximum(values, 0))[:, None, :])
            @ vectors.transpose(0, 2, 1)
        )
    return block.points[:, None] + noise * spreads[:, None]


def as_points(block: Block) -> Block:
    """Replace each Gaussian by a fixed, even pattern of points, for formulas that need points."""
    if block.covariances is None:
        return block
    d = block.points.shape[1]
    points = _from_standard_normal(block, _normal_pattern(d)[None]).reshape(-1, d)
    weights = np.repeat(block.weights / POINTS_PER_GAUSSIAN, POINTS_PER_GAUSSIAN)
    return Block(points, weights, block.offsets * POINTS_PER_GAUSSIAN)


@cache
def _normal_pattern(d: int) -> np.ndarray:
    """Make points with a mean of zero and, if the columns are few, a covariance of exactly I.

    They are a Latin hypercube sample of the standard normal, and its mirror image.
    """
    half = POINTS_PER_GAUSSIAN // 2
    # Stored models depend on these points, and only RandomState's stream never changes.
    rng = np.random.RandomState(0)
    strata = np.argsort(rng.random_sample((half, d)), axis=0)
    pattern = special.ndtri((strata + 0.5) / half)
    pattern = np.concatenate([pattern, -pattern])
    if 2 * d > half:
        return pattern / pattern.std(axis=0)
    left, _, right = np.linalg.svd(pattern, full_matrices=False)
    return left @ right * len(pattern) ** 0.5
