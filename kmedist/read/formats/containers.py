"""Files of named arrays: .npy, .npz, HDF5 and Zarr. Only the rows that are asked for are read."""

import io
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import zarr

from kmedist.errors import DataError
from kmedist.read.files import File, file_errors
from kmedist.read.formats.base import Probe, import_extra
from kmedist.read.streams import Stream, check_swelling, check_whole, read_range, seekable

# A group or an array of h5py or Zarr, or a mapping of ``NpyArray``. They share no base class.
Node: TypeAlias = Any


class Container(Enum):
    """A way to store named arrays. The value is what messages call it."""

    NPY = "a NumPy array"
    NPZ = "NumPy arrays"
    HDF5 = "HDF5"
    ZARR = "Zarr"


class ArrayHeader(NamedTuple):
    """What is known of a stored array without reading it."""

    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: tuple[int, ...] | None

    @classmethod
    def of(cls, array: Node) -> Self:
        return cls(array.shape, array.dtype, getattr(array, "chunks", None))


def container_of(probe: Probe) -> Container:
    """The container that a file is. It must be one."""
    if probe.file.is_folder:
        return Container.ZARR
    if probe.is_zip:
        return Container.NPZ
    return Container.NPY if is_npy(probe) else Container.HDF5


def is_npy(probe: Probe) -> bool:
    return probe.magic.startswith(b"\x93NUMPY")


def is_npz(probe: Probe) -> bool:
    return (
        probe.is_zip
        and all(member.filename.endswith(".npy") for member in probe.zip_members)
        and probe.file.member is None
    )


def is_hdf5(probe: Probe) -> bool:
    return probe.magic.startswith(b"\x89HDF")


class NpyArray:
    """The array in a .npy file, which can be sliced by rows without reading the rest."""

    def __init__(self, file: File) -> None:
        with Stream(file) as stream:
            header = io.BytesIO(stream.read(2**14))
        if np.lib.format.read_magic(header) == (1, 0):
            read_header = np.lib.format.read_array_header_1_0
        else:
            read_header = np.lib.format.read_array_header_2_0
        self.shape, self._is_fortran_order, self.dtype = read_header(header)
        self._file = file
        self._data_start = header.tell()
        if self.dtype.hasobject:
            raise DataError(
                f"{file.name} holds Python objects, which are never unpickled because that can run "
                "code. Save an array for each bag with numpy.savez, and text as dtype str."
            )
        if stream.can_jump and self._offset(math.prod(self.shape)) > file.size:
            raise DataError(f"{file.name} is shorter than its header says. It is cut off.")

    def _offset(self, item: int) -> int:
        return self._data_start + item * self.dtype.itemsize

    def _items(self, start: int, stop: int) -> np.ndarray:
        content = read_range(self._file, self._offset(start), self._offset(stop))
        return np.frombuffer(content, self.dtype)

    def __getitem__(self, rows: slice) -> np.ndarray:
        n_rows = self.shape[0]
        width = math.prod(self.shape[1:])
        start, stop, _ = rows.indices(n_rows)
        shape = (stop - start, *self.shape[1:])
        if not self._is_fortran_order:
            return self._items(start * width, stop * width).reshape(shape)
        if stop - start == n_rows:
            runs = [(0, n_rows * width)]
        else:
            runs = [(j * n_rows + start, j * n_rows + stop) for j in range(width)]
        return np.concatenate([self._items(*run) for run in runs]).reshape(shape, order="F")


class _NpzArrays(Mapping[str, NpyArray]):
    """The arrays of a .npz file, by name."""

    def __init__(self, file: File) -> None:
        self._file = file

    def __getitem__(self, name: str) -> NpyArray:
        return NpyArray(replace(self._file, member=f"{name}.npy"))

    def __iter__(self) -> Iterator[str]:
        return (name.removesuffix(".npy") for name in self._file.archive().namelist())

    def __len__(self) -> int:
        return len(self._file.archive().namelist())


@contextmanager
def open_container(file: File, container: Container) -> Iterator[Node]:
    """Open a file as something that gives an array for each name. A lone array's name is empty."""
    with file_errors(file.name, container.value):
        if container is Container.HDF5:
            with seekable(file) as content, import_extra("h5py", "hdf5").File(content, "r") as root:
                yield root
        elif container is Container.ZARR:
            url = file.url if file.member is None else f"zip://{file.member}::{file.url}"
            opened = zarr.open(url, mode="r")
            yield opened if isinstance(opened, zarr.Group) else {"": opened}
        elif container is Container.NPY:
            yield {"": NpyArray(file)}
        else:
            yield _NpzArrays(file)


def arrays_in(root: Node, file: File) -> dict[str, ArrayHeader]:
    """The shape and type of each array in an open container, at any depth, but for scalars."""
    name = file.name
    if hasattr(root, "visititems"):
        arrays = _hdf5_arrays(root, name)
    elif isinstance(root, zarr.Group):
        if "kmedist" in root.attrs:
            raise DataError(f"{name} is a kmedist store. Open it with kmedist.load.")
        members = root.members(max_depth=None)
        arrays = {key: node for key, node in members if isinstance(node, zarr.Array)}
    else:
        arrays = dict(root)
    return {key: ArrayHeader.of(array) for key, array in arrays.items() if array.shape}


def check_declared(array: "Node | ArrayHeader", file: File) -> None:
    """Refuse an array that a small file only declares, or whose chunks are too large to decode."""
    item_bytes = max(1, array.dtype.itemsize)
    check_swelling(file.name, item_bytes * math.prod(array.shape or ()), file.size)
    check_whole(f"A chunk of {file.name}", item_bytes * math.prod(array.chunks or ()))


def _hdf5_arrays(root: Node, name: str) -> dict[str, Node]:
    nodes: dict[str, Node] = {}
    root.visititems(nodes.__setitem__)
    if any("pandas_type" in node.attrs for node in nodes.values()):
        raise DataError(
            f"{name} was written by pandas' to_hdf, which pickles. Save the frame with to_parquet."
        )
    # Virtual and external arrays would read other files than the one that was given.
    return {
        key: node
        for key, node in nodes.items()
        if hasattr(node, "dtype") and not node.is_virtual and not node.external
    }
