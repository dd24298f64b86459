"""Files of named arrays: .npy, .npz, HDF5 and Zarr. Only the rows that are asked for are read."""

import io
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import zarr

from kmedist.errors import DataError
from kmedist.readers.files import File, file_errors
from kmedist.readers.sheets import extra
from kmedist.readers.streams import Stream, read_range, seekable

_FORMS = {"npy": "a NumPy array", "npz": "NumPy arrays", "hdf5": "HDF5", "zarr": "Zarr"}


class NpyArray:
    def __init__(self, file: File) -> None:
        with Stream(file) as stream:
            header = io.BytesIO(stream.read(2**14))
        old = np.lib.format.read_magic(header) == (1, 0)
        read_header = (
            np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        )
        self.shape, self._by_column, self.dtype = read_header(header)
        self._file, self._start, self.ndim = file, header.tell(), len(self.shape)
        if self.dtype.hasobject:
            raise DataError(
                f"{file.name} holds Python objects, which are never unpickled because that can run code. "
                "Save an array for each bag with numpy.savez, and text as dtype str."
            )
        if (
            stream.can_jump
            and self._start + math.prod(self.shape) * self.dtype.itemsize > file.size
        ):
            raise DataError(f"{file.name} is shorter than its header says. It is cut off.")

    def _items(self, start: int, stop: int) -> np.ndarray:
        low, high = (self._start + each * self.dtype.itemsize for each in (start, stop))
        return np.frombuffer(read_range(self._file, low, high), self.dtype)

    def __getitem__(self, rows: slice) -> np.ndarray:
        (start, stop, _), n, width = (
            rows.indices(self.shape[0]),
            self.shape[0],
            math.prod(self.shape[1:]),
        )
        shape = (stop - start, *self.shape[1:])
        if not self._by_column:
            return self._items(start * width, stop * width).reshape(shape)
        runs = (
            [(0, n * width)]
            if stop - start == n
            else [(j * n + start, j * n + stop) for j in range(width)]
        )
        return np.concatenate([self._items(*run) for run in runs]).reshape(shape, order="F")


class _NpzArrays(Mapping[str, NpyArray]):
    def __init__(self, file: File) -> None:
        self._file = file

    def __getitem__(self, name: str) -> NpyArray:
        return NpyArray(replace(self._file, member=f"{name}.npy"))

    def __iter__(self) -> Iterator[str]:
        return (name.removesuffix(".npy") for name in self._file.archive().namelist())

    def __len__(self) -> int:
        return len(self._file.archive().namelist())


@contextmanager
def open_container(file: File, form: str) -> Iterator[Any]:
    """Something that gives an array for each name. A lone array's name is empty."""
    with file_errors(file.name, _FORMS[form]):
        if form == "hdf5":
            with seekable(file) as content, extra("h5py", "hdf5").File(content, "r") as root:
                yield root
        elif form == "zarr":
            opened = zarr.open(file.url, mode="r")
            yield opened if isinstance(opened, zarr.Group) else {"": opened}
        else:
            yield {"": NpyArray(file)} if form == "npy" else _NpzArrays(file)


def arrays_in(root: Any, name: str) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
    """The shape and type of each array."""
    found: dict[str, Any] = {}
    if hasattr(root, "visititems"):
        root.visititems(lambda key, item: found.update({key: item}))
        if any("pandas_type" in item.attrs for item in found.values()):
            raise DataError(
                f"{name} was written by pandas' to_hdf, which pickles. Save the frame with to_parquet."
            )
        # These would read other files than the one that was given.
        found = {
            k: v
            for k, v in found.items()
            if hasattr(v, "dtype") and not v.is_virtual and not v.external
        }
    elif isinstance(root, zarr.Group):
        if "kmedist" in root.attrs:
            raise DataError(f"{name} is a kmedist store. Open it with kmedist.load.")
        found = {
            key: item for key, item in root.members(max_depth=None) if isinstance(item, zarr.Array)
        }
    else:
        found = dict(root)
    return {key: (array.shape, array.dtype) for key, array in found.items() if array.shape}
