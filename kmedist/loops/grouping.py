"""Loops for putting rows in order of their bags."""

import numpy as np

from kmedist.loops.jit import loop


@loop
def hash_strings(offsets: np.ndarray, content: np.ndarray, salt: int) -> np.ndarray:
    """64 bits for each string, where string i is ``content[offsets[i]:offsets[i + 1]]``."""
    hashes = np.empty(len(offsets) - 1, np.uint64)
    for i in range(len(hashes)):
        state = np.uint64(0xCBF29CE484222325) + np.uint64(salt)
        for at in range(offsets[i], offsets[i + 1]):
            state = (state ^ np.uint64(content[at])) * np.uint64(0x9E3779B97F4A7C15)
            state ^= state >> np.uint64(32)
        hashes[i] = state
    return hashes


@loop
def next_places(owners: np.ndarray, cursors: np.ndarray) -> np.ndarray:
    """Each row's place, taken from its owner's cursor, which then moves on."""
    places = np.empty(len(owners), np.int64)
    for row, owner in enumerate(owners):
        places[row] = cursors[owner]
        cursors[owner] += 1
    return places
