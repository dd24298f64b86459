"""A matrix of kernel values between two collections of bags."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from kmedist.cluster.planning import CHUNK_BYTES
from kmedist.data.bag_matrix import BagMatrix
from kmedist.data.bag_table import Header
from kmedist.errors import DataError, listing
from kmedist.kernels import Kernel
from kmedist.store.generation import Generation

DIMENSIONS = ("bag", "column_bag")


@dataclass(frozen=True, eq=False)
class GramAxis:
    """The bags along one side. A signature is two numbers from a bag's content, to tell it from others of its id."""

    ids: np.ndarray
    self_kernels: np.ndarray
    signatures: np.ndarray

    def take(self, rows: Any) -> Self:
        return type(self)(self.ids[rows], self.self_kernels[rows], self.signatures[rows])

    def find(self, wanted: "GramAxis", role: str) -> np.ndarray:
        """The positions here of some bags, by id."""
        first = np.flatnonzero(~pd.Index(self.ids).duplicated())
        found = pd.Index(self.ids[first]).get_indexer(wanted.ids)
        remedy = f"The Gram matrix needs a column for each of the {role}: make it with gram(bags, training_bags)."
        if (found < 0).any():
            raise DataError(
                f"There is no column for bag {listing(wanted.ids[found < 0])}. {remedy}"
            )
        here = self.signatures[first[found]]
        slack = 1e-4 * self.signatures.std(axis=0) + 1e-5 * np.abs(here)
        if (differs := (np.abs(here - wanted.signatures) > slack).any(axis=1)).any():
            raise DataError(
                f"The column {str(wanted.ids[differs][0])!r} is of another bag with the same id. {remedy}"
            )
        return first[found]

    def arrays(self, prefix: str) -> dict[str, tuple[np.ndarray, Any]]:
        return {
            prefix + name: (each, (f"{prefix}bag", "signature")[: each.ndim])
            for name, each in vars(self).items()
        }

    @classmethod
    def from_store(cls, stored: Generation, prefix: str) -> Self:
        return cls(
            *(stored.arrays[prefix + name].read() for name in ("ids", "self_kernels", "signatures"))
        )


class Gram(BagMatrix):
    """Kernel values between m bags (the rows) and n bags (the columns).

    ``kmedist.gram`` makes these, and ``kmedist.load`` opens stored ones. Labels, groups and weights are the
    rows'. A subset is a subset of the rows; a model picks its training columns by id.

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
        self.row_side, self.column_side = rows, columns
        return self

    def __repr__(self) -> str:
        level2 = f", level2={self.level2}" if self.level2 else ""
        return f"Gram({len(self):,} × {self.shape[1]:,}, {self.kernel}{level2}, {self.features or 'exact'})"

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

    def _keep(self, rows: np.ndarray, whole: Self) -> None:
        super()._keep(rows, whole)
        self.row_side = self.row_side.take(rows)

    def header(self) -> Header:
        attributes, arrays = super().header()
        return attributes, arrays | self.row_side.arrays("") | self.column_side.arrays("column_")

    def _chunk_shape(self, itemsize: int) -> tuple[int, int]:
        return chunk_side(itemsize), chunk_side(itemsize)

    @classmethod
    def from_store(cls, stored: Generation) -> Self:
        return (
            super()
            .from_store(stored)
            .with_sides(GramAxis.from_store(stored, ""), GramAxis.from_store(stored, "column_"))
        )


def chunk_side(itemsize: int) -> int:
    """The most bags along a side of one chunk."""
    return math.isqrt(CHUNK_BYTES // itemsize)
