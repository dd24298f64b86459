"""The Walsh-Hadamard transform, unnormalised, which mixes D numbers in D log D steps."""

import numpy as np

from kmedist.loops.jit import inlined
from kmedist.loops.simd import Vector, hadamard_of_lanes, lanes, load, store

# Eight of the widest vectors.
MIN_WIDTH = 128


def transformed(rows: np.ndarray) -> np.ndarray:
    """The transform along the last axis, in plain NumPy."""
    width = rows.shape[-1]
    stride = 1
    while stride < width:
        pairs = rows.reshape(*rows.shape[:-1], -1, 2, stride)
        low = pairs[..., 0, :]
        high = pairs[..., 1, :]
        rows = np.stack([low + high, low - high], axis=-2).reshape(rows.shape)
        stride *= 2
    return rows


@inlined
def mix(
    source: np.ndarray, start: int, signs: np.ndarray, first_sign: int, out: np.ndarray
) -> None:
    """Write the transform of ``len(out)`` values of ``source``, each multiplied by its sign.

    ``source`` may be ``out``. The indices ``start`` and ``first_sign`` are flat.
    """
    n = lanes(out)
    for at in range(0, len(out), 8 * n):
        a, b, c, d = _mix_four(source, start + at, signs, first_sign + at, n)
        e, f, g, h = _mix_four(source, start + at + 4 * n, signs, first_sign + at + 4 * n, n)
        for place, vector in enumerate((a + e, b + f, c + g, d + h, a - e, b - f, c - g, d - h)):
            store(out, at + place * n, vector)
    stride = 8 * n
    while stride < len(out):
        for group in range(0, len(out), 2 * stride):
            for at in range(group, group + stride, n):
                low = load(out, at)
                high = load(out, at + stride)
                store(out, at, low + high)
                store(out, at + stride, low - high)
        stride *= 2


@inlined
def _mix_four(
    source: np.ndarray, at: int, signs: np.ndarray, sign: int, n: int
) -> tuple[Vector, Vector, Vector, Vector]:
    """The transform of four consecutive vectors of signed values."""
    a = hadamard_of_lanes(load(source, at) * load(signs, sign))
    b = hadamard_of_lanes(load(source, at + n) * load(signs, sign + n))
    c = hadamard_of_lanes(load(source, at + 2 * n) * load(signs, sign + 2 * n))
    d = hadamard_of_lanes(load(source, at + 3 * n) * load(signs, sign + 3 * n))
    first_sum = a + b
    first_gap = a - b
    second_sum = c + d
    second_gap = c - d
    return (
        first_sum + second_sum,
        first_gap + second_gap,
        first_sum - second_sum,
        first_gap - second_gap,
    )
