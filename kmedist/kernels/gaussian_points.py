"""Gaussians as a fixed pattern of points, for formulas that take nothing but points."""

from functools import cache

import numpy as np
from scipy import special

from kmedist.kernels.blocks import Block
from kmedist.kernels.gaussians import coloured

POINTS_PER_GAUSSIAN = 64


def as_points(block: Block) -> Block:
    """The block, with each Gaussian as the same even pattern of points."""
    if block.covariances is None:
        return block
    d = block.points.shape[1]
    points = coloured(block, _normal_pattern(d)[None]).reshape(-1, d)
    weights = np.repeat(block.weights / POINTS_PER_GAUSSIAN, POINTS_PER_GAUSSIAN)
    return Block(points, weights, block.offsets * POINTS_PER_GAUSSIAN)


@cache
def _normal_pattern(d: int) -> np.ndarray:
    """Points with a mean of zero and, if they outnumber the columns, a covariance of exactly I."""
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
