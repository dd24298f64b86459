"""Kernel mean embeddings of bags, with the kernel and feature map that made them."""

from typing import Any, Self

import dask.array as da
import numpy as np

from kmedist.cluster.graphs import in_row_blocks
from kmedist.cluster.holding import Held
from kmedist.cluster.planning import CHUNK_BYTES
from kmedist.cluster.running import compute
from kmedist.data.arrays import content_fingerprint
from kmedist.data.collection import Collection
from kmedist.data.stored_maps import map_header, read_map
from kmedist.data.table import BagTable, Header
from kmedist.hashing import fingerprint
from kmedist.kernels import FeatureMap, Kernel
from kmedist.store.reading import Generation
from kmedist.store.writing import StoreWriter

DIMENSIONS = ("bag", "feature")


class Embeddings(Collection):
    """One row of D features for each of m bags, whose inner products approximate the kernel between bags.

    ``kmedist.embed`` makes these, and ``kmedist.load`` opens stored ones.

    Attributes
    ----------
    values : Dask array of shape (m, D)
    kernel : Kernel
        The fitted kernel.
    features : RandomFeatures or Nystrom
        The fitted feature map.
    error : float
        ‖K̂ − K‖ / ‖K‖ (Frobenius) between the Gram matrix of these features and the exact one, on a
        sample of the bags.
    """

    kind = "embeddings"

    def __init__(self, source: Collection, values: da.Array | Held, features: FeatureMap, error: float) -> None:
        self.table, self.columns, self.recipe = source.table, source.columns, source.recipe
        self.features, self.error = features, error
        self.stored: Generation | None = None
        self._values, self._sizes, self._n_columns = values, source.sizes, source.n_columns
        self._rows: np.ndarray | None = None

    def __repr__(self) -> str:
        return f"Embeddings({len(self):,} bags, {self.kernel}, {self.features}, error={self.error:.2g})"

    @property
    def kernel(self) -> Kernel:
        return self.features.kernel

    @property
    def values(self) -> da.Array:
        values = self._values.array if isinstance(self._values, Held) else self._values
        return values if self._rows is None else values[self._rows]

    @property
    def is_cheap_to_read(self) -> bool:
        """False if each pass over ``values`` would embed the bags again."""
        return self.stored is not None or (isinstance(self._values, Held) and self._values.in_memory)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.features.n_components

    @property
    def sizes(self) -> np.ndarray:
        return self._sizes

    @property
    def n_columns(self) -> int:
        return self._n_columns

    def _keep(self, rows: np.ndarray) -> None:
        self._rows, self._sizes = rows if self._rows is None else self._rows[rows], self._sizes[rows]

    def _one(self, row: int) -> np.ndarray:
        return compute(self.values[row])

    def fingerprint(self) -> str:
        values = (self.stored.checksum, self._rows) if self.stored else content_fingerprint(self.values)
        return fingerprint(values, self.features.identity, self.table.fingerprint())

    def header(self) -> Header:
        (attributes, arrays), (described, fitted) = self.table.header(), map_header(self.features, "features")
        own: dict[str, Any] = {
            "columns": self.columns,
            "n_columns": self._n_columns,
            "recipe": self.recipe,
            "error": self.error,
        }
        # The identity ties the stored rows to the very arrays of the map that made them.
        own["space"] = self.features.identity
        return attributes | described | own, arrays | fitted | {"sizes": (self._sizes, ("bag",))}

    def save(self, path: Any, *, overwrite: bool = False) -> None:
        """Write a Zarr store, which ``kmedist.load`` opens lazily. Saving again resumes."""
        self.require_bags()
        values = self.values
        rows = max(1, min(len(self), CHUNK_BYTES // (self.shape[1] * values.dtype.itemsize)))
        with StoreWriter(path, self.kind, self.fingerprint(), overwrite) as writer:
            writer.write_header(*self.header())
            writer.write_blocks({"values": (in_row_blocks(values, rows), DIMENSIONS)}, "Writing embeddings")
            writer.commit()

    @classmethod
    def from_store(cls, stored: Generation) -> Self:
        attributes, loaded = stored.attributes, cls.__new__(cls)
        features = read_map(stored, "features")
        assert features is not None
        loaded.table, loaded.recipe = BagTable.from_store(stored), attributes["recipe"]
        loaded.columns = attributes["columns"] and tuple(attributes["columns"])
        loaded.features, loaded.error, loaded.stored = features, attributes["error"], stored
        loaded._values, loaded._rows = stored.arrays["values"].to_dask(), None
        loaded._sizes, loaded._n_columns = stored.arrays["sizes"].read(), attributes["n_columns"]
        return loaded
