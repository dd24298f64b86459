"""Files of named arrays (.npy, .npz, HDF5 and Zarr), as one table or as a bag for each array.

Only the rows that a part asks for are read.
"""

import io
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import numpy as np
import pyarrow as pa
import zarr

from kmedist.errors import DataError, listing
from kmedist.read import limits
from kmedist.read.files import (
    File,
    OpenFile,
    Stream,
    file_errors,
    import_extra,
    natural_order,
    open_content,
    read_range,
    sizes_in_archive,
)
from kmedist.read.formats.arrow_types import DURATION, arrow_batch, native_numbers
from kmedist.read.names import Names, column_names, numbered_names, tidy
from kmedist.read.raw_table import HEAD_ROWS, FormatOptions, Part, RawTable

# A group or an array of h5py or Zarr, or a mapping of ``NpyArray``. They share no base class.
Node: TypeAlias = Any

# A matrix beside the main one gives columns too if it is this narrow, as positions are.
_MAX_WIDTH_BESIDE = 4
_MAX_NPY_HEADER_BYTES = 2**22
_BAG_NUMBER = "bag_number"


@runtime_checkable
class StoredArray(Protocol):
    """An array in a container, as opposed to a group."""

    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: tuple[int, ...] | None


class Container(Enum):
    """A way to store named arrays. The value is what messages call it."""

    NPY = "a NumPy array"
    NPZ = "NumPy arrays"
    HDF5 = "HDF5"
    ZARR = "Zarr"


def container_of(opened: OpenFile) -> Container | None:
    """Tell from a file's content which container it is, if any."""
    if opened.file.is_folder:
        return Container.ZARR
    if opened.magic.startswith(b"\x93NUMPY"):
        return Container.NPY
    if opened.magic.startswith(b"\x89HDF"):
        return Container.HDF5
    is_own_archive = opened.is_zip and opened.file.member is None
    if is_own_archive and all(name.endswith(".npy") for name in opened.member_sizes):
        return Container.NPZ
    return None


def is_zarr(opened: OpenFile) -> bool:
    return container_of(opened) is Container.ZARR


def is_array_file(opened: OpenFile) -> bool:
    return container_of(opened) is not None


@contextmanager
def open_container(file: File, container: Container) -> Iterator[Node]:
    """Open a file as a mapping from names to arrays and groups. A lone array's name is empty."""
    with file_errors(file.name, container.value):
        if container is Container.HDF5:
            h5py = import_extra("h5py", "hdf5")
            with open_content(file, container.value) as content, h5py.File(content, "r") as root:
                yield root
        elif container is Container.ZARR:
            url = file.url if file.member is None else f"zip://{file.member}::{file.url}"
            opened = zarr.open(url, mode="r")
            yield opened if isinstance(opened, zarr.Group) else {"": opened}
        elif container is Container.NPY:
            yield {"": NpyArray(file)}
        else:
            yield _NpzArrays(file)


def check_declared_size(array: "StoredArray | _ArrayHeader", file: File) -> None:
    """Refuse an array that a small file only declares, or whose chunks are too large to decode."""
    item_bytes = max(1, array.dtype.itemsize)
    limits.check_swelling(file.name, item_bytes * math.prod(array.shape or ()), file.size)
    limits.check_whole(f"A chunk of {file.name}", item_bytes * math.prod(array.chunks or ()))


class NpyArray:
    """The array in a .npy file, which can be sliced by rows without reading the rest."""

    chunks = None

    def __init__(self, file: File) -> None:
        with Stream(file) as stream:
            self.shape, self._is_fortran_order, self.dtype = _read_npy_header(stream)
        self._file = file
        self._data_start = stream.position
        if self.dtype.hasobject:
            raise DataError(
                f"{file.name} holds Python objects, which are never unpickled because that can run "
                "code. Save an array for each bag with numpy.savez, and text as dtype str."
            )
        if stream.can_jump and self._offset(math.prod(self.shape)) > file.size:
            raise DataError(f"{file.name} is shorter than its header says. It is cut off.")

    def _offset(self, item: int) -> int:
        return self._data_start + item * self.dtype.itemsize

    def _read_items(self, start: int, stop: int) -> np.ndarray:
        content = read_range(self._file, self._offset(start), self._offset(stop))
        return np.frombuffer(content, self.dtype)

    def __getitem__(self, rows: slice) -> np.ndarray:
        n_rows = self.shape[0]
        width = math.prod(self.shape[1:])
        start, stop, _ = rows.indices(n_rows)
        shape = (stop - start, *self.shape[1:])
        if not self._is_fortran_order:
            return self._read_items(start * width, stop * width).reshape(shape)
        if stop - start == n_rows:
            runs = [(0, n_rows * width)]
        else:
            runs = [(j * n_rows + start, j * n_rows + stop) for j in range(width)]
        return np.concatenate([self._read_items(*run) for run in runs]).reshape(shape, order="F")


def _read_npy_header(stream: Stream) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Read an array's shape, whether it is in Fortran's order, and its type.

    NumPy has no public function for version 3, whose header is UTF-8. With its other letters
    escaped, any version's header is one of version 2.
    """
    version, _ = np.lib.format.read_magic(io.BytesIO(stream.read(np.lib.format.MAGIC_LEN)))
    length = int.from_bytes(stream.read(2 if version == 1 else 4), "little")
    written = stream.read(min(length, _MAX_NPY_HEADER_BYTES))
    text = written.decode("utf-8" if version > 2 else "latin-1")
    escaped = text.encode("ascii", "backslashreplace")
    header = len(escaped).to_bytes(4, "little") + escaped
    try:
        return np.lib.format.read_array_header_2_0(io.BytesIO(header), len(escaped))
    except SystemError:
        # Python 3.11's ast.parse can fail if another thread or a finalizer enters it meanwhile.
        return np.lib.format.read_array_header_2_0(io.BytesIO(header), len(escaped))


class _NpzArrays(Mapping[str, NpyArray]):
    """The arrays of a .npz file, by name."""

    def __init__(self, file: File) -> None:
        self._file = file

    def __getitem__(self, name: str) -> NpyArray:
        return NpyArray(replace(self._file, member=f"{name}.npy"))

    def __iter__(self) -> Iterator[str]:
        return (name.removesuffix(".npy") for name in sizes_in_archive(self._file.archive()))

    def __len__(self) -> int:
        return len(sizes_in_archive(self._file.archive()))


class _ArrayHeader(NamedTuple):
    """What is known of a stored array without reading it."""

    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: tuple[int, ...] | None


class _ArrayColumn(NamedTuple):
    """Where a column is stored: an array's name, and a position or a field within its rows.

    With no array, the column is the bag's number.
    """

    array: str | None
    within: int | str | None = None

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Take the column from some rows of its array."""
        if self.within is None:
            return rows
        if isinstance(self.within, str):
            return rows[self.within]
        return rows[:, self.within]


@dataclass
class ArrayPart(Part):
    """Items ``start:stop`` along the first axis; in a 3-D array, bags of ``bag_size`` rows.

    The first ``matrix_width`` columns are those of one matrix of numbers.
    """

    name: str
    file: File
    container: Container
    columns: list[_ArrayColumn]
    matrix_width: int
    start: int
    stop: int
    bag_size: int

    def __post_init__(self) -> None:
        self.first_row = self.start * self.bag_size
        self.n_bytes = 8 * len(self.columns) * self.bag_size * (self.stop - self.start)

    def head(self) -> Part:
        return replace(self, stop=min(self.stop, self.start + max(1, HEAD_ROWS // self.bag_size)))

    def read_batch(self, columns: Sequence[int], numbers: Collection[int] = ()) -> pa.RecordBatch:
        wanted = [self.columns[j] for j in columns]
        rows = self._read_arrays({column.array for column in wanted})
        return arrow_batch(column.take(rows[column.array]) for column in wanted)

    def read_matrix(self, columns: Sequence[int]) -> np.ndarray | None:
        if max(columns) >= self.matrix_width:
            return None
        key = self.columns[0].array
        return native_numbers(take_columns(self._read_arrays({key})[key], columns))

    def _read_arrays(self, keys: set[str | None]) -> dict[str | None, np.ndarray]:
        """Read some arrays with a row for each point. A value of a whole bag is repeated."""
        rows = {}
        with open_container(self.file, self.container) as root:
            for key in keys:
                if key is None:
                    items: np.ndarray = np.arange(self.start, self.stop)
                else:
                    items = root[key][self.start : self.stop]
                if items.ndim == 3:
                    items = items.reshape(-1, items.shape[2])
                elif self.bag_size > 1:
                    items = items.repeat(self.bag_size, axis=0)
                rows[key] = items
        return rows


def take_columns(matrix: np.ndarray, columns: Sequence[int]) -> np.ndarray:
    """Take some columns of a matrix, without a copy if they are all of them in order."""
    positions = np.asarray(columns)
    return matrix if np.array_equal(positions, np.arange(matrix.shape[1])) else matrix[:, positions]


def open_arrays(opened: OpenFile, options: FormatOptions) -> list[RawTable]:
    """Open a container as one table; or, if it has several matrices of one width, as a bag each."""
    file = opened.file
    container = container_of(opened)
    assert container is not None
    with open_container(file, container) as root:
        arrays = _list_arrays(root, container, file.name)
    mains = _main_arrays(arrays, file.name, options.entry)
    if len(mains) > 1:
        _require_alike(mains, arrays, file.name)
        bags = []
        for key in mains:
            table = _table(file, container, f"{file.name}/{key}", key, {key: arrays[key]})
            bags.append(replace(table, path=key, is_bag=True))
        return bags
    if not mains and len({array.shape for array in arrays.values()}) != 1:
        raise DataError(
            f"{file.name} holds no table: its arrays are {listing(arrays) or 'none'}. Choose with "
            "entry= (--entry)."
        )
    return [_table(file, container, file.name, mains[0] if mains else None, arrays)]


def _list_arrays(root: Node, container: Container, name: str) -> dict[str, _ArrayHeader]:
    """Describe each array of an open container, at any depth, in natural order. Skip scalars."""
    if container is Container.HDF5:
        arrays = _hdf5_arrays(root, name)
    elif isinstance(root, zarr.Group):
        if "kmedist" in root.attrs:
            raise DataError(f"{name} is a kmedist store. Open it with kmedist.load.")
        members = root.members(max_depth=None)
        arrays = {key: node for key, node in members if isinstance(node, zarr.Array)}
    else:
        arrays = dict(root)
    return {
        key: _ArrayHeader(arrays[key].shape, arrays[key].dtype, arrays[key].chunks)
        for key in sorted(arrays, key=natural_order)
        if arrays[key].shape
    }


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
        if isinstance(node, StoredArray) and _is_stored_here(node)
    }


def _is_stored_here(dataset: Node) -> bool:
    return not dataset.is_virtual and not dataset.external


def _main_arrays(arrays: dict[str, _ArrayHeader], name: str, entry: str | None) -> list[str]:
    """Choose the arrays of measurements: those that ``entry`` names, or all that have columns."""
    if entry is None:
        return [key for key, array in arrays.items() if len(array.shape) > 1 or array.dtype.names]
    keys = Names(arrays).matching(entry)
    if not keys:
        raise DataError(f"{name} has no array {entry!r}, only {listing(arrays)}.")
    return keys


def _require_alike(keys: list[str], arrays: dict[str, _ArrayHeader], name: str) -> None:
    """Refuse arrays that cannot be bags of one collection."""
    shapes = [arrays[key].shape for key in keys]
    shapes = [shape[1:] if len(shape) == 3 and shape[0] == 1 else shape for shape in shapes]
    fields = {arrays[key].dtype.names for key in keys}
    if len({shape[1:] for shape in shapes}) > 1 or len(fields) > 1 or len(shapes[0]) > 2:
        raise DataError(
            f"{name} has arrays of different shapes: {listing(keys)}. Choose the data with entry= "
            "(--entry), by name or by a pattern."
        )


def _table(
    file: File, container: Container, name: str, main: str | None, arrays: dict[str, _ArrayHeader]
) -> RawTable:
    """Make a table of the main array's columns, and then of each narrow array of its length.

    With no main array, all the arrays are vectors of one length, and each is a column.
    """
    shape, dtype, _ = arrays[next(iter(arrays)) if main is None else main]
    is_too_wide = len(shape) > 1 and shape[-1] > limits.MAX_COLUMNS
    if len(shape) > 3 or not all(shape[1:]) or is_too_wide:
        raise DataError(
            f"{name} has shape {shape}. Give (points, columns) or (bags, points, columns), with at "
            f"most {limits.MAX_COLUMNS:,} columns."
        )
    columns = {} if main is None else _main_columns(main, arrays[main])
    beside = _columns_beside(main, arrays, shape)
    is_matrix = len(shape) > 1 and dtype.kind in "iuf" and not columns.keys() & beside.keys()
    matrix_width = len(columns) if is_matrix else 0
    columns |= {key or "c1": column for key, column in beside.items()}
    for key in {column.array for column in columns.values()}:
        check_declared_size(arrays[key or ""], file)
    types = {tidy(key): _type_of(column, arrays) for key, column in columns.items()}
    ignored = {key: DURATION for key, kind in types.items() if kind.kind == "m"}
    if main is not None:
        ignored |= dict.fromkeys(map(tidy, beside), "not in the main array")
    bag_size = 1
    if len(shape) == 3:
        bag_size = shape[1]
        columns[_BAG_NUMBER] = _ArrayColumn(None)
        ignored[_BAG_NUMBER] = "not in the main array"
    listed = list(columns.values())
    parts: list[Part] = [
        ArrayPart(name, file, container, listed, matrix_width, start, stop, bag_size)
        for start, stop in limits.row_ranges(shape[0], 8 * len(listed) * bag_size)
    ]
    return RawTable(
        name,
        column_names(columns),
        parts,
        ignored=ignored,
        matrix_columns=range(matrix_width),
        nested=tuple(key for key, kind in types.items() if kind.ndim == 1),
        has_header=bool(dtype.names) or (main is None and list(beside) != [""]),
        bag_column=_BAG_NUMBER if len(shape) == 3 else None,
        is_bag=len(shape) == 3 and shape[0] == 1,
    )


def _type_of(column: _ArrayColumn, arrays: dict[str, _ArrayHeader]) -> np.dtype:
    dtype = arrays[column.array or ""].dtype
    return dtype[column.within] if isinstance(column.within, str) else dtype


def _main_columns(key: str, array: _ArrayHeader) -> dict[str, _ArrayColumn]:
    if array.dtype.names:
        return {field: _ArrayColumn(key, field) for field in array.dtype.names}
    if len(array.shape) == 1:
        return {"c1": _ArrayColumn(key)}
    return {name: _ArrayColumn(key, j) for j, name in enumerate(numbered_names(array.shape[-1]))}


def _columns_beside(
    main: str | None, arrays: dict[str, _ArrayHeader], main_shape: tuple[int, ...]
) -> dict[str, _ArrayColumn]:
    """Name the columns of the other arrays that are narrow and as long as the main one."""
    columns = {}
    for key, (shape, dtype, _) in arrays.items():
        if key == main or shape[0] != main_shape[0] or dtype.names:
            continue
        if len(shape) == 1:
            columns[key] = _ArrayColumn(key)
        elif shape[1:] == (1,):
            columns[key] = _ArrayColumn(key, 0)
        elif shape[:-1] in (main_shape[:1], main_shape[:-1]) and shape[-1] <= _MAX_WIDTH_BESIDE:
            columns |= {f"{key}_{j + 1}": _ArrayColumn(key, j) for j in range(shape[-1])}
    return columns
