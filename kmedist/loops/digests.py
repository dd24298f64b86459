"""Hashes of bags that do not depend on the order of their rows. Stored models depend on them."""

import numpy as np

from kmedist.loops.jit import inlined, loop

# Rows' hashes are added in three parts of this many bits, whose sums are exact in float64.
PART_BITS = 21
# A value that is not zero counts as so many bits; as more if it has decimals; and as more again if
# it has over three.
_BITS_OF_A_NUMBER = 2
_BITS_OF_FEW_DECIMALS = 5
_BITS_OF_MANY_DECIMALS = 16


def summed_hashes(rows: np.ndarray, weights: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Hash each row with its weight, as float32, and sum over each bag.

    The result has four columns: the three parts of the hashes, and roughly how many bits it would
    take to guess the values.
    """
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(rows, np.float32)
    shares = weights.astype(np.float32).view(np.uint32)
    out = np.zeros((len(offsets) - 1, 4))
    factors = np.empty(values.shape[1], np.uint64)
    _add_hashes(values, values.view(np.uint32), shares, offsets.astype(np.int64), factors, out)
    return out


@loop
def _add_hashes(
    values: np.ndarray,
    words: np.ndarray,
    shares: np.ndarray,
    offsets: np.ndarray,
    factors: np.ndarray,
    out: np.ndarray,
) -> None:
    for k in range(len(factors)):
        factors[k] = _mixed(np.uint64(k + 1)) | np.uint64(1)
    mask = np.uint64(2**PART_BITS - 1)
    for bag in range(len(offsets) - 1):
        for row in range(offsets[bag], offsets[bag + 1]):
            total = np.uint64(shares[row])
            bits = 0
            for k in range(len(factors)):
                value = values[row, k]
                # Zero has two forms, and neither counts.
                total += factors[k] * np.uint64(words[row, k]) * np.uint64(value != 0)
                bits += _BITS_OF_A_NUMBER * (value != 0)
                bits += _BITS_OF_FEW_DECIMALS * (value != np.floor(value))
                rounded = np.float32(np.rint(1000.0 * value) * 0.001)
                bits += _BITS_OF_MANY_DECIMALS * (value != rounded)
            hashed = _mixed(total)
            for part in range(3):
                out[bag, part] += (hashed >> np.uint64(PART_BITS * part)) & mask
            out[bag, 3] += bits


@inlined
def _mixed(number: np.uint64) -> np.uint64:
    """Apply SplitMix64's finaliser."""
    number = (number ^ (number >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    number = (number ^ (number >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return number ^ (number >> np.uint64(31))
