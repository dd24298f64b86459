"""``Embeddings`` and ``Gram``: matrices with a row for each bag, in a known space."""

import math
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

import dask.array as da
import numpy as np
import pandas as pd

from kmedist.compute.execution import compute
from kmedist.compute.persist import Persisted
from kmedist.compute.planning import CHUNK_BYTES
from kmedist.compute.progress import Stage
from kmedist.data.bag_table import BagTable, Header
from kmedist.data.collection import Collection
from kmedist.data.parts import join_tables, merged_parts
from kmedist.data.points import content_fingerprint
from kmedist.data.space import Space
from kmedist.errors import DataError, listing
from kmedist.hashing import fingerprint
from kmedist.kernels import Kernel
from kmedist.store.generation import Generation
from kmedist.store.location import Location
from kmedist.store.writer import StoreWriter
from kmedist.typing import PathLike

GRAM_DIMENSIONS = ("bag", "column_bag")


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
        """Replace the lazy values, in place, by the same values computed. Return this matrix."""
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

    def _narrow_to(self, rows: np.ndarray, parent: Self) -> None:
        self._rows = rows if self._rows is None else self._rows[rows]
        self._sizes = self._sizes[rows]

    def _get_bag(self, row: int) -> np.ndarray:
        return compute(self.values[row])

    def fingerprint(self) -> str:
        values: object
        if self.stored is None:
            values = content_fingerprint(self.values)
        else:
            values = (self.stored.checksum, self._rows)
        return fingerprint(values, self.space.identity, self.table.fingerprint())

    def header(self) -> Header:
        """Collect all that is stored, except the values."""
        attributes, arrays = self.table.header()
        space_attributes, space_arrays = self.space.header()
        attributes |= space_attributes | {"recipe": self.recipe, "error": self.error}
        arrays |= space_arrays | {"sizes": (self._sizes, ("bag",))}
        return attributes, arrays

    def _chunk_shape(self, itemsize: int) -> tuple[int, int]:
        """Choose the shape of a stored chunk, for values of ``itemsize`` bytes each."""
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
        matrix.table = join_tables([BagTable.from_store(part) for part in parts])
        matrix.recipe = parts[0].attributes["recipe"]
        matrix.space = Space.from_store(stored).with_recipe(matrix.recipe)
        matrix.columns = matrix.space.columns
        matrix.error = max(part.attributes["error"] for part in parts)
        matrix.stored = stored
        matrix._values = da.concatenate([part.arrays["values"].to_dask() for part in parts])
        matrix._sizes = np.concatenate([part.arrays["sizes"].read() for part in parts])
        matrix._rows = None
        return matrix


class Embeddings(BagMatrix):
    """One row of D features for each of m bags, whose inner products approximate the kernel
    between bags.

    ``kmedist.embed`` makes these, and ``kmedist.load`` opens stored ones.

    Attributes
    ----------
    values : Dask array of shape (m, D)
    kernel : Kernel
        The fitted kernel.
    features : RandomFeatures or Nystrom
        The fitted feature map.
    error : float
        ‖K̂ − K‖ / ‖K‖ (Frobenius) between the Gram matrix of these features and the exact one,
        on a sample of the bags.

    Examples
    --------
    >>> import kmedist as km
    >>> embeddings = km.embed([[[0.0], [1.0]], [[2.0]]], features=km.Nystrom(8))
    >>> embeddings.values.shape, embeddings[:1].shape
    ((2, 8), (1, 8))
    """

    kind = "embeddings"
    dimensions = ("bag", "feature")

    def __repr__(self) -> str:
        space = f"{self.kernel}, {self.features}"
        return f"Embeddings({len(self):,} bags, {space}, error={self.error:.2g})"

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.features.n_components

    def _chunk_shape(self, itemsize: int) -> tuple[int, int]:
        return max(1, CHUNK_BYTES // (self.shape[1] * itemsize)), self.shape[1]


@dataclass(frozen=True, eq=False)
class GramAxis:
    """The bags along one side of a Gram matrix.

    A signature is two numbers from a bag's content, which tell it from other bags with its id.
    """

    ids: np.ndarray
    self_kernels: np.ndarray
    signatures: np.ndarray

    def take(self, rows: np.ndarray | slice) -> Self:
        return type(self)(self.ids[rows], self.self_kernels[rows], self.signatures[rows])

    def find(self, wanted: "GramAxis", role: str) -> np.ndarray:
        """Find the positions here of some bags, by id. ``role`` is what an error calls them."""
        remedy = (
            f"The Gram matrix needs a column for each of the {role}: "
            "make it with gram(bags, training_bags)."
        )
        firsts = np.flatnonzero(~pd.Index(self.ids).duplicated())
        among_firsts = pd.Index(self.ids[firsts]).get_indexer(wanted.ids)
        is_absent = among_firsts < 0
        if is_absent.any():
            raise DataError(
                f"There is no column for bag {listing(wanted.ids[is_absent])}. {remedy}"
            )
        positions = firsts[among_firsts]
        signatures = self.signatures[positions]
        slack = 1e-4 * self.signatures.std(axis=0) + 1e-5 * np.abs(signatures)
        differs = (np.abs(signatures - wanted.signatures) > slack).any(axis=1)
        if differs.any():
            bag = str(wanted.ids[differs][0])
            raise DataError(f"The column {bag!r} is of another bag with the same id. {remedy}")
        return positions

    def arrays(self, prefix: str) -> dict[str, tuple[np.ndarray, Any]]:
        """Collect the arrays that store this side, each with the names of its dimensions."""
        dimensions = (f"{prefix}bag", "signature")
        return {
            prefix + name: (values, dimensions[: values.ndim])
            for name, values in vars(self).items()
        }

    @classmethod
    def from_store(cls, stored: Generation, prefix: str) -> Self:
        return cls(*(stored.arrays[prefix + field.name].read() for field in fields(cls)))


class Gram(BagMatrix):
    """Kernel values between m bags (the rows) and n bags (the columns).

    ``kmedist.gram`` makes these, and ``kmedist.load`` opens stored ones. Labels, groups and
    weights are the rows'. A subset is a subset of the rows; a model picks its training columns by
    id.

    Attributes
    ----------
    values : Dask array of shape (m, n)
    kernel, level2 : Kernel
        Fitted. ``level2`` is None for inner products of the embeddings.
    features : RandomFeatures, Nystrom or None
        None if the values are exact.
    error : float
        As for ``Embeddings``; 0 if the values are exact.
    ids, column_ids : arrays of shape (m,) and (n,)
    self_kernels, column_self_kernels : arrays of shape (m,) and (n,)
        Each bag's value against itself.

    Examples
    --------
    >>> import kmedist as km
    >>> matrix = km.gram([[1.0], [2.0]], [[3.0]], kernel="linear")
    >>> matrix.values.compute().tolist(), matrix.self_kernels.tolist()
    ([[3.0], [6.0]], [1.0, 4.0])
    """

    kind = "gram"
    dimensions = GRAM_DIMENSIONS
    row_side: GramAxis
    column_side: GramAxis

    def with_sides(self, rows: GramAxis, columns: GramAxis) -> Self:
        """Complete a new matrix with the bags of its rows and columns."""
        self.row_side = rows
        self.column_side = columns
        return self

    def __repr__(self) -> str:
        level2 = f", level2={self.level2}" if self.level2 else ""
        features = self.features or "exact"
        return f"Gram({len(self):,} × {self.shape[1]:,}, {self.kernel}{level2}, {features})"

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), len(self.column_ids)

    @property
    def level2(self) -> Kernel | None:
        return self.space.finish.level2

    @property
    def column_ids(self) -> np.ndarray:
        return self.column_side.ids

    @property
    def self_kernels(self) -> np.ndarray:
        return self.row_side.self_kernels

    @property
    def column_self_kernels(self) -> np.ndarray:
        return self.column_side.self_kernels

    def _narrow_to(self, rows: np.ndarray, parent: Self) -> None:
        super()._narrow_to(rows, parent)
        self.row_side = self.row_side.take(rows)

    def header(self) -> Header:
        attributes, arrays = super().header()
        return attributes, arrays | self.row_side.arrays("") | self.column_side.arrays("column_")

    def _chunk_shape(self, itemsize: int) -> tuple[int, int]:
        return chunk_side(itemsize), chunk_side(itemsize)

    @classmethod
    def from_store(cls, stored: Generation) -> Self:
        rows = GramAxis.from_store(stored, "")
        columns = GramAxis.from_store(stored, "column_")
        return super().from_store(stored).with_sides(rows, columns)


def chunk_side(itemsize: int) -> int:
    """Give the most bags along a side of one stored chunk."""
    return math.isqrt(CHUNK_BYTES // itemsize)
