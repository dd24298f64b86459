"""Long arrays with a row for each bag, which stay in their store until they are asked for."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import DTypeLike

from kmedist.hashing import LongArray
from kmedist.store.stored_array import StoredArray

# From this many rows on, an array is not read when its store is opened.
MIN_DEFERRED_ROWS = 2**17
_ROWS_AT_ONCE = 2**19


class StoredColumn(LongArray):
    """Some rows of a stored array. Taking rows reads nothing, and ``np.asarray`` reads them.

    It is small to send to a worker, which reads a chunk only to name a bag in an error.
    """

    def __init__(self, array: StoredArray, rows: range | np.ndarray | None = None) -> None:
        self._array = array
        self._rows = range(array.shape[0]) if rows is None else rows

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self._array.shape[1:]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self._array.dtype

    def __getitem__(self, key: Any) -> Any:
        """Read one value; or, for a slice, a mask or positions, give a column of those rows."""
        if isinstance(key, slice):
            return self._with_rows(self._rows[key])
        if np.ndim(key) == 0:
            return np.asarray(self[np.array([key])])[0]
        if isinstance(self._rows, np.ndarray):
            return self._with_rows(self._rows[key])
        positions = np.flatnonzero(key) if key.dtype == bool else key
        if self._rows == range(len(self)) and positions.min(initial=0) >= 0:
            return self._with_rows(positions)
        return self._with_rows(self._rows.start + self._rows.step * (positions % len(self)))

    def _with_rows(self, rows: range | np.ndarray) -> Self:
        return type(self)(self._array, rows)

    def __iter__(self) -> Iterator[Any]:
        return iter(np.asarray(self))

    def __array__(self, dtype: "DTypeLike | None" = None, copy: bool | None = None) -> np.ndarray:
        chunk_rows = self._array.chunk_shape[0]
        values = np.empty(self.shape, self.dtype)
        for start in range(0, len(self), _ROWS_AT_ONCE):
            rows = self._rows[start : start + _ROWS_AT_ONCE]
            if isinstance(rows, range):
                rows = np.arange(rows.start, rows.stop, rows.step)
            chunks, within = np.divmod(rows, chunk_rows)
            for chunk in np.flatnonzero(np.bincount(chunks)).tolist():
                places = np.flatnonzero(chunks == chunk)
                content = self._array.read((chunk,) + (0,) * (self.ndim - 1))
                values[start + places] = content[within[places]]
        return values.astype(dtype or self.dtype, copy=False)


# An array that has a row for each bag, in memory or not.
Column = np.ndarray | StoredColumn


def is_long(array: object) -> bool:
    """Tell whether this is an array of one generation, with too many rows to read at once."""
    return isinstance(array, StoredArray) and array.shape[0] >= MIN_DEFERRED_ROWS


def open_column(array: StoredArray) -> Column:
    """Read a short array, or open a long one as a ``StoredColumn``."""
    return StoredColumn(array) if is_long(array) else array.read()


def read_sharing_text(array: StoredArray) -> np.ndarray:
    """Read an array, making equal texts within a chunk one object, which saves memory."""
    if not is_long(array) or array.dtype != object:
        return array.read()
    values = np.empty(array.shape, object)
    for index in array.indices():
        chunk = array.read(index)
        codes, names = pd.factorize(chunk.ravel())
        values[array.region(index)] = names[codes].reshape(chunk.shape)
    return values
