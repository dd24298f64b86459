"""Non-negative least squares with a square triangular matrix, where few weights end at zero."""

import numpy as np
from scipy import linalg, optimize

# Below this size, or with more than this share held at zero, SciPy's cold start is as fast.
_FEWEST_WEIGHTS = 128
_MOST_HELD = 0.7


def solve_non_negative(upper: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The w ≥ 0 that brings ``upper @ w`` nearest to the target.

    It solves the dual, which has a multiplier only for each weight that is held at zero. Those that
    come out negative are added to the held ones until none does.
    """
    n = len(target)
    weights = linalg.solve_triangular(upper, target, check_finite=False)
    if (weights > 0).all():
        return weights
    is_held = np.zeros(n, bool)
    held = np.zeros(0, np.int64)
    directions = np.zeros((n, 0))
    while len(new := np.flatnonzero((weights < 0) & ~is_held)):
        is_held[new] = True
        held = np.r_[held, new]
        if n < _FEWEST_WEIGHTS or len(held) > _MOST_HELD * n:
            return optimize.nnls(upper, target, maxiter=50 * n)[0]
        units = np.zeros((n, len(new)), order="F")
        units[new, np.arange(len(new))] = 1
        added = linalg.solve_triangular(upper, units, trans="T", check_finite=False)
        directions = np.c_[directions, added]
        multipliers = _multipliers(directions, target)
        pushed = target + directions @ multipliers
        weights = linalg.solve_triangular(upper, pushed, check_finite=False)
        weights[held[multipliers > 0]] = 0
    return np.maximum(weights, 0)


def _multipliers(directions: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The m ≥ 0 that makes ``target + directions @ m`` shortest: a smaller problem of this kind."""
    count = directions.shape[1]
    [triangle] = linalg.qr(np.c_[directions, -target], mode="r", check_finite=False)
    return solve_non_negative(triangle[:count, :count], triangle[:count, count])
