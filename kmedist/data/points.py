"""The rows behind ``Bags``, which all subsets of them share."""

from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np

from kmedist.cluster.graphs import in_row_blocks
from kmedist.data.arrays import content_fingerprint, row_chunks
from kmedist.hashing import fingerprint


@dataclass(frozen=True, eq=False)
class Points:
    """Arrays with a row for each point, each NumPy or Dask.

    ``source_rows`` counts rows through ``files`` (each a name and a number of rows); None means
    that the points are still in that order. ``identity`` is a fingerprint, where one is known
    without reading the values.
    """

    samples: Any
    weights: Any = None
    source_rows: Any = None
    files: tuple[tuple[str, int], ...] = ()
    identity: str | None = None

    @property
    def is_lazy(self) -> bool:
        return isinstance(self.samples, da.Array) or isinstance(self.weights, da.Array)

    def array(self, name: str) -> Any:
        if name == "source_rows" and self.source_rows is None:
            count = len(self.samples)
            return da.arange(count, chunks=(row_chunks(self.samples),)) if self.is_lazy else np.arange(count)
        return getattr(self, name)

    def chunked(self, name: str) -> da.Array:
        """One of the arrays, in the same blocks of rows as the others."""
        return in_row_blocks(self.array(name), row_chunks(self.samples))

    def fingerprint(self) -> str:
        return self.identity or fingerprint(content_fingerprint(self.samples), content_fingerprint(self.weights))
