"""The Walsh-Hadamard transform, unnormalised, which mixes D numbers in D log D steps."""

from typing import Any

import numpy as np

from kmedist.loops.jit import inlined
from kmedist.loops.simd import hadamard_of_lanes, lanes, load, store

# Eight of the widest vectors.
LEAST_WIDTH = 128


def transformed(rows: np.ndarray) -> np.ndarray:
    """Plainly, for the last axis."""
    width, stride = rows.shape[-1], 1
    while stride < width:
        pairs = rows.reshape(*rows.shape[:-1], -1, 2, stride)
        low, high = pairs[..., 0, :], pairs[..., 1, :]
        rows, stride = np.stack([low + high, low - high], axis=-2).reshape(rows.shape), 2 * stride
    return rows


@inlined
def mix(
    source: np.ndarray, start: int, signs: np.ndarray, first_sign: int, out: np.ndarray
) -> None:
    """Write the transform of ``len(out)`` signed values of ``source``, which may be ``out``. Indices are flat."""
    n = lanes(out)
    for at in range(0, len(out), 8 * n):
        a, b, c, d = _four(source, start + at, signs, first_sign + at, n)
        e, f, g, h = _four(source, start + at + 4 * n, signs, first_sign + at + 4 * n, n)
        for place, vector in enumerate((a + e, b + f, c + g, d + h, a - e, b - f, c - g, d - h)):
            store(out, at + place * n, vector)
    stride = 8 * n
    while stride < len(out):
        for top in range(0, len(out), 2 * stride):
            for at in range(top, top + stride, n):
                low, high = load(out, at), load(out, at + stride)
                store(out, at, low + high)
                store(out, at + stride, low - high)
        stride *= 2


@inlined
def _four(
    source: np.ndarray, at: int, signs: np.ndarray, sign: int, n: int
) -> tuple[Any, Any, Any, Any]:
    a = hadamard_of_lanes(load(source, at) * load(signs, sign))
    b = hadamard_of_lanes(load(source, at + n) * load(signs, sign + n))
    c = hadamard_of_lanes(load(source, at + 2 * n) * load(signs, sign + 2 * n))
    d = hadamard_of_lanes(load(source, at + 3 * n) * load(signs, sign + 3 * n))
    a, b, c, d = a + b, a - b, c + d, c - d
    return a + c, b + d, a - c, b - d
