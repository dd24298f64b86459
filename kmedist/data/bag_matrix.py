"""What embeddings and Gram matrices share: a Dask matrix with a row for each bag, in a known space."""

from typing import Any, ClassVar, Self

import dask.array as da
import numpy as np

from kmedist.cluster.execution import compute
from kmedist.cluster.persist import Persisted
from kmedist.data.append import joined_tables
from kmedist.data.arrays import content_fingerprint
from kmedist.data.bag_table import BagTable, Header
from kmedist.data.collection import Collection
from kmedist.data.merged_parts import merged_parts
from kmedist.data.space import Space
from kmedist.hashing import fingerprint
from kmedist.kernels import Kernel
from kmedist.store.generation import Generation
from kmedist.store.location import Location
from kmedist.store.writer import StoreWriter


class BagMatrix(Collection):
    dimensions: ClassVar[tuple[str, str]]

    def __init__(
        self, source: Collection, values: da.Array | Persisted, space: Space, error: float
    ) -> None:
        self.table, self.columns, self.recipe = source.table, space.columns, source.recipe
        self.space, self.error = space.with_recipe(source.recipe), error
        self.stored: Generation | None = None
        self._values, self._sizes = values, source.sizes
        self._rows: np.ndarray | None = None

    @property
    def kernel(self) -> Kernel:
        return self.space.kernel

    @property
    def features(self) -> Any:
        return self.space.features

    @property
    def values(self) -> da.Array:
        values = self._values.array if isinstance(self._values, Persisted) else self._values
        return values if self._rows is None else values[self._rows]

    def holding(self, values: Persisted) -> Self:
        self._values = values
        return self

    @property
    def is_cheap_to_read(self) -> bool:
        """False if each pass over ``values`` would compute them again."""
        return self.stored is not None or (
            isinstance(self._values, Persisted) and self._values.in_memory
        )

    @property
    def location(self) -> Location | None:
        return self.stored.store if self.stored else None

    @property
    def sizes(self) -> np.ndarray:
        return self._sizes

    @property
    def n_columns(self) -> int:
        return self.space.n_columns

    def _keep(self, rows: np.ndarray, whole: Self) -> None:
        self._rows, self._sizes = (
            rows if self._rows is None else self._rows[rows],
            self._sizes[rows],
        )

    def _one(self, row: int) -> np.ndarray:
        return compute(self.values[row])

    def fingerprint(self) -> str:
        values = (
            (self.stored.checksum, self._rows) if self.stored else content_fingerprint(self.values)
        )
        return fingerprint(values, self.space.identity, self.table.fingerprint())

    def header(self) -> Header:
        (attributes, arrays), (described, fitted) = self.table.header(), self.space.header()
        own = {"recipe": self.recipe, "error": self.error}
        return attributes | described | own, arrays | fitted | {"sizes": (self._sizes, ("bag",))}

    def _chunk_shape(self, itemsize: int) -> tuple[int, int]:
        raise NotImplementedError

    def save(self, path: Any, *, overwrite: bool = False) -> None:
        """Write a Zarr store, which ``kmedist.load`` opens lazily. Saving again resumes."""
        self.require_bags()
        values = self.values.rechunk(self._chunk_shape(self.values.dtype.itemsize), method="tasks")
        with StoreWriter(
            path, self.kind, self.fingerprint(), overwrite, inputs=self.input_paths
        ) as writer:
            writer.write_header(*self.header())
            writer.write_blocks({"values": (values, self.dimensions)}, f"Writing {self.kind}")
            writer.commit()

    @classmethod
    def from_store(cls, stored: Generation) -> Self:
        loaded, parts = cls.__new__(cls), merged_parts(stored)
        loaded.table = joined_tables([BagTable.from_store(part) for part in parts])
        loaded.space, loaded.stored, loaded._rows = Space.from_store(stored), stored, None
        loaded.columns, loaded.recipe = loaded.space.columns, parts[0].attributes["recipe"]
        loaded.space = loaded.space.with_recipe(loaded.recipe)
        loaded.error = max(part.attributes["error"] for part in parts)
        loaded._values = da.concatenate([part.arrays["values"].to_dask() for part in parts])
        loaded._sizes = np.concatenate([part.arrays["sizes"].read() for part in parts])
        return loaded
