"""A matrix of kernel values between two collections of bags."""

import math
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import pandas as pd

from kmedist.compute.planning import CHUNK_BYTES
from kmedist.data.bag_matrix import BagMatrix
from kmedist.data.bag_table import Header
from kmedist.errors import DataError, listing
from kmedist.kernels import Kernel
from kmedist.store.generation import Generation

DIMENSIONS = ("bag", "column_bag")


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
        """The positions here of some bags, by id. ``role`` is what an error calls them."""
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
        """The arrays that store this side, each with the names of its dimensions."""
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
    dimensions = DIMENSIONS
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

    def _keep(self, rows: np.ndarray, parent: Self) -> None:
        super()._keep(rows, parent)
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
    """The most bags along a side of one chunk."""
    return math.isqrt(CHUNK_BYTES // itemsize)
