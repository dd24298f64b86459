"""Finding the bag of each of a batch's rows, on any worker."""

from dataclasses import dataclass
from itertools import count
from typing import Self

import numpy as np
import pyarrow as pa

from kmedist.loops.grouping import hash_strings
from kmedist.read.values import codes_of


@dataclass(frozen=True)
class IdLookup:
    """Finds bags by the sorted hashes of their ids. Unlike a hash table, it can be sent."""

    salt: int
    hashes: np.ndarray
    positions: np.ndarray

    @classmethod
    def from_ids(cls, ids: pa.Array) -> Self:
        """Try one salt after another, until no two ids have the same hash."""
        for salt in count():
            hashes = _hashed(ids, salt)
            order = np.argsort(hashes)
            if np.diff(hashes[order]).all():
                break
        return cls(salt, hashes[order], order)

    def bags_of(self, column: pa.DictionaryArray) -> np.ndarray:
        """Find the position of each row's bag, given a column of ids."""
        hashes = _hashed(column.dictionary, self.salt)
        # Searching in order keeps to the cache.
        order = np.argsort(hashes)
        ranks = np.searchsorted(self.hashes, hashes[order])
        positions = np.empty(len(order), np.int64)
        positions[order] = self.positions.take(ranks, mode="clip")
        return positions[codes_of(column)]


def _hashed(ids: pa.Array, salt: int) -> np.ndarray:
    _, offsets, content = ids.buffers()
    bounds = np.frombuffer(offsets, np.int32)[ids.offset : ids.offset + len(ids) + 1]
    return hash_strings(bounds, np.frombuffer(content or b"", np.uint8), salt)
