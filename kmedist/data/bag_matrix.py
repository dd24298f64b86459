"""What embeddings and Gram matrices share."""

from typing import Any, ClassVar, Self

import dask.array as da
import numpy as np

from kmedist.compute.execution import compute
from kmedist.compute.persist import Persisted
from kmedist.compute.stage import Stage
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
from kmedist.typing import PathLike


class BagMatrix(Collection):
    """A Dask matrix with a row for each bag, in a known space.

    ``error`` is that of the feature map, as for ``Embeddings``.
    """

    dimensions: ClassVar[tuple[str, str]]

    def __init__(
        self, source: Collection, values: da.Array | Persisted, space: Space, error: float
    ) -> None:
        self.table = source.table
        self.columns = space.columns
        self.recipe = source.recipe
        self.space = space.with_recipe(source.recipe)
        self.error = error
        self.stored: Generation | None = None
        self._values = values
        self._sizes = source.sizes
        # Set on a subset: its rows of ``_values``.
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

    def with_computed(self, values: Persisted) -> Self:
        """Take on the same values, computed, in the place of the lazy ones."""
        self._values = values
        return self

    @property
    def is_cheap_to_read(self) -> bool:
        """False if each pass over ``values`` would compute them again."""
        if self.stored is not None:
            return True
        return isinstance(self._values, Persisted) and self._values.in_memory

    @property
    def location(self) -> Location | None:
        return self.stored.store if self.stored else None

    @property
    def sizes(self) -> np.ndarray:
        return self._sizes

    @property
    def n_columns(self) -> int:
        return self.space.n_columns

    def _keep(self, rows: np.ndarray, parent: Self) -> None:
        self._rows = rows if self._rows is None else self._rows[rows]
        self._sizes = self._sizes[rows]

    def _one(self, row: int) -> np.ndarray:
        return compute(self.values[row])

    def fingerprint(self) -> str:
        values = (
            (self.stored.checksum, self._rows) if self.stored else content_fingerprint(self.values)
        )
        return fingerprint(values, self.space.identity, self.table.fingerprint())

    def header(self) -> Header:
        """All that is stored, except the values."""
        attributes, arrays = self.table.header()
        space_attributes, space_arrays = self.space.header()
        attributes |= space_attributes | {"recipe": self.recipe, "error": self.error}
        arrays |= space_arrays | {"sizes": (self._sizes, ("bag",))}
        return attributes, arrays

    def _chunk_shape(self, itemsize: int) -> tuple[int, int]:
        """The shape of a stored chunk, for values of so many bytes each."""
        raise NotImplementedError

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a Zarr store, which ``kmedist.load`` opens lazily. Saving again resumes."""
        self.require_bags()
        values = self.values.rechunk(self._chunk_shape(self.values.dtype.itemsize), method="tasks")
        job = self.fingerprint()
        with StoreWriter(path, self.kind, job, overwrite, inputs=self.input_paths) as writer:
            writer.write_header(*self.header())
            stage = Stage(f"Writing {self.kind}", is_long=True)
            writer.write_blocks({"values": (values, self.dimensions)}, stage)
            writer.commit()

    @classmethod
    def from_store(cls, stored: Generation) -> Self:
        """Open all the parts of a store as one lazy matrix."""
        parts = merged_parts(stored)
        matrix = cls.__new__(cls)
        matrix.table = joined_tables([BagTable.from_store(part) for part in parts])
        matrix.recipe = parts[0].attributes["recipe"]
        matrix.space = Space.from_store(stored).with_recipe(matrix.recipe)
        matrix.columns = matrix.space.columns
        matrix.error = max(part.attributes["error"] for part in parts)
        matrix.stored = stored
        matrix._values = da.concatenate([part.arrays["values"].to_dask() for part in parts])
        matrix._sizes = np.concatenate([part.arrays["sizes"].read() for part in parts])
        matrix._rows = None
        return matrix
