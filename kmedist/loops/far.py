"""Fourier sums over points so far from the centre that their phases would be rounded away.

A phase too large to keep a fraction counts as zero, which is the centre's own phase.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from kmedist.loops.tiles import BlockArrays

# In lengthscales. It is no round number, so that round coordinates do not fold onto one another.
_FOLD = 2.0**35 * (1 + 5**0.5)
_FLOAT32_REACH = 1024.0

# Takes bags, a centre, a scale and a precision. Gives the sums, and whether any point was beyond
# ``phase_reach``.
FourierPass = Callable[[BlockArrays, np.ndarray, np.ndarray, DTypeLike], tuple[np.ndarray, bool]]


def phase_reach(dtype: DTypeLike) -> float:
    """How many lengthscales from the centre a phase is good to about 1e-4 in this precision."""
    return _FLOAT32_REACH if np.dtype(dtype) == np.float32 else 2 * _FOLD


def sums_at_any_distance(
    fourier_pass: FourierPass,
    bags: BlockArrays,
    center: np.ndarray,
    scale: np.ndarray,
    dtype: DTypeLike,
) -> np.ndarray:
    """The sums of ``fourier_pass``, with any points beyond its reach done again in float64."""
    sums, has_far_points = fourier_pass(bags, center, scale, dtype)
    if not has_far_points:
        return sums
    points, weights, offsets = bags
    with np.errstate(over="ignore"):
        scaled = np.nan_to_num((points.astype(np.float64) - center) * scale)
    is_far = (np.abs(scaled) > phase_reach(dtype)).any(axis=1)
    # A weight of zero would not cancel a phase that has overflowed.
    near_points = points.copy()
    near_points[is_far] = center
    sums, _ = fourier_pass(
        (near_points, np.where(is_far, 0, weights), offsets), center, scale, dtype
    )

    far_offsets = np.searchsorted(np.flatnonzero(is_far), offsets)
    far_bags = (_folded(scaled[is_far]), weights[is_far], np.unique(far_offsets))
    far_sums, _ = fourier_pass(far_bags, np.zeros(len(center)), np.ones(len(center)), np.float64)
    sums[np.diff(far_offsets) > 0] += far_sums
    return sums


def _folded(scaled: np.ndarray) -> np.ndarray:
    """Coordinates brought within float64's reach.

    Neighbours stay neighbours, and nothing comes near the centre.
    """
    sizes = np.abs(scaled)
    return np.where(sizes > _FOLD, np.copysign(_FOLD + np.fmod(sizes, _FOLD), scaled), scaled)
