"""One checksummed Zarr array. Tasks read and write whole chunks, and a missing one is an error.

A chunk of floats is *raw*: its little-endian values, and then their CRC32C. Those are encoded
here, since Zarr's own pipeline takes several times as long. Zarr encodes all other types, and
floats that are mostly zeros.
"""

import inspect
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

import dask.array as da
import google_crc32c
import numpy as np
import zarr
from zarr.codecs import Crc32cCodec, ZstdCodec
from zarr.storage import MemoryStore

from kmedist.compute.dask_internals import task_functions
from kmedist.compute.graphs import Graph, add_task, array_of, even_chunks, unique_name
from kmedist.errors import StoreError
from kmedist.store import zarr_internals
from kmedist.store.location import DamagedError, Location, storage_errors
from kmedist.typing import Array

Index = tuple[int, ...]
# An array's NumPy type, and its values in a flat list.
SmallValues = tuple[str, list[str | float]]

_RAW_CODECS = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
_RAW_TYPES = {"float32": "<f4", "float64": "<f8"}
_CHECKSUM_BYTES = 4


def chunk_key(index: Index) -> str:
    """Name a chunk's file, within its array's folder."""
    return "/".join(map(str, ("c", *index)))


@dataclass(frozen=True)
class StoredArray:
    """An array in a store. It carries its metadata, so that a task reads nothing but its chunk.

    ``small_values`` is a copy of the whole array, where an index had one.
    """

    store: Location
    generation: str
    name: str
    metadata: dict[str, Any]
    small_values: SmallValues | None = field(default=None, repr=False, compare=False)

    @classmethod
    def describe(
        cls,
        store: Location,
        generation: str,
        name: str,
        like: Array,
        chunks: Index,
        dimensions: Sequence[str],
        is_sparse: bool = False,
    ) -> "StoredArray":
        """Describe an array with the shape and type of ``like``. Nothing is written yet."""
        is_float = like.dtype.kind == "f"
        is_raw = is_float and not is_sparse
        template = zarr.create_array(
            {},
            shape=like.shape,
            chunks=tuple(max(1, size) for size in chunks),
            dtype=str if like.dtype.kind in "OUT" else like.dtype,
            fill_value=np.nan if is_float else None,
            # Compressing measurements halves the speed, and saves little unless most are zero.
            compressors=[Crc32cCodec()] if is_raw else [ZstdCodec(level=1), Crc32cCodec()],
            dimension_names=dimensions,
        )
        return cls(store, generation, name, zarr_internals.metadata_of(template))

    @property
    def location(self) -> Location:
        return self.store / self.generation / self.name

    @property
    def shape(self) -> Index:
        return tuple(self.metadata["shape"])

    @property
    def dtype(self) -> np.dtype:
        """The type of the values that are read, which for text is ``object``."""
        name = self.metadata["data_type"]
        return np.dtype(object if name == "string" else name)

    @property
    def chunk_shape(self) -> Index:
        return tuple(self.metadata["chunk_grid"]["configuration"]["chunk_shape"])

    @property
    def chunks(self) -> tuple[Index, ...]:
        return tuple(map(even_chunks, self.shape, self.chunk_shape))

    def indices(self) -> Iterator[Index]:
        """Yield the index of every chunk. An empty array has none."""
        axes = zip(self.shape, self.chunk_shape, strict=True)
        return product(*(range(math.ceil(length / size)) for length, size in axes))

    def absent(self) -> set[Index]:
        """Find the chunks that have no file. The others may still be damaged."""
        files = set(self.location.files())
        return {index for index in self.indices() if chunk_key(index) not in files}

    def region(self, index: Index) -> tuple[slice, ...]:
        """Give the slices of the array that a chunk holds."""
        return tuple(
            slice(i * size, (i + 1) * size) for i, size in zip(index, self.chunk_shape, strict=True)
        )

    def read(self, index: Index | None = None) -> np.ndarray:
        """Read one chunk, or the whole array. Text comes back as Python strings."""
        if index is None and self.small_values is not None:
            dtype, flat = self.small_values
            return np.array(flat, dtype).reshape(self.shape)
        try:
            with storage_errors(self.store):
                values = self._read(index)
        except zarr_internals.MissingChunkError as error:
            if not (self.store / self.generation).exists():
                raise StoreError(
                    f"{self.store} was overwritten or removed after it was opened, or this machine "
                    "cannot see it. Load it again, from a path that every worker shares."
                ) from None
            raise DamagedError(self.store, f"chunk {error} of {self.name!r} is missing") from None
        except (ValueError, RuntimeError) as error:
            chunk = "a chunk" if index is None else f"chunk {chunk_key(index)}"
            raise DamagedError(
                self.store, f"{chunk} of {self.name!r} fails its checksum"
            ) from error
        return values.astype(object) if values.dtype.kind == "T" else values

    def _read(self, index: Index | None) -> np.ndarray:
        raw_type = _raw_type(self.metadata)
        if index is None or 0 in self.shape or raw_type is None:
            store = zarr_internals.StrictStore(self.location.zarr_store())
            array = zarr_internals.open_array(store, self.metadata)
            return array[... if index is None else self.region(index)]  # type: ignore[return-value]
        try:
            content = (self.location / chunk_key(index)).read_buffer()
        except FileNotFoundError:
            raise zarr_internals.MissingChunkError(chunk_key(index)) from None
        padded = _decode_raw(content, self.chunk_shape, raw_type)
        return padded[tuple(map(slice, self._shape_at(index)))]

    def _shape_at(self, index: Index) -> Index:
        """Give a chunk's shape, which is smaller at the array's edge."""
        return tuple(
            min(part.stop, end) - part.start
            for part, end in zip(self.region(index), self.shape, strict=True)
        )

    def is_intact(self, index: Index) -> bool:
        """Tell whether a chunk is there and passes its checksum."""
        try:
            self.read(index)
        except DamagedError:
            return False
        return True

    def write(self, values: np.ndarray, index: Index) -> None:
        """Write one whole chunk."""
        with storage_errors(self.store):
            if not (self.location / "zarr.json").exists():
                raise StoreError(
                    f"A worker cannot see {self.store}, or another job has replaced it. "
                    "Use a path on a file system that every worker shares, "
                    "or an object store's URL."
                )
            (self.location / chunk_key(index)).write_bytes(self._encode(values, index))

    def _encode(self, values: np.ndarray, index: Index) -> bytes | memoryview:
        raw_type = _raw_type(self.metadata)
        if raw_type is not None and values.shape == self._shape_at(index):
            return _encode_raw(values, self.chunk_shape, raw_type).data
        files: dict[str, Any] = {}
        zarr_internals.open_array(MemoryStore(files), self.metadata)[self.region(index)] = values
        return files[chunk_key(index)].to_bytes()

    def to_dask(self) -> da.Array:
        """Open the array lazily, with one task to read each chunk."""
        graph: Graph = {}
        name = unique_name("read")
        for index in product(*(range(len(axis)) for axis in self.chunks)):
            add_task(graph, (name, *index), self.read, index=index)
        return array_of(graph, name, self.chunks, self.dtype)


def stores_read_by(array: da.Array) -> set[str]:
    """Find the URLs of the stores whose chunks a Dask array's tasks read."""
    stores = set()
    for function in task_functions(array):
        if isinstance(function, partial) and inspect.ismethod(function.func):
            owner = function.func.__self__
            if isinstance(owner, StoredArray):
                stores.add(owner.store.url)
    return stores


# Raw chunks


def _raw_type(metadata: dict[str, Any]) -> str | None:
    """Give the NumPy type of an array's raw chunks, or None if it is stored in another way."""
    if metadata["codecs"] != _RAW_CODECS:
        return None
    return _RAW_TYPES.get(str(metadata["data_type"]))


def _encode_raw(values: np.ndarray, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Encode a chunk as bytes. One at the array's edge is padded to the full ``shape``."""
    content = np.empty(np.prod(shape) * np.dtype(dtype).itemsize + _CHECKSUM_BYTES, np.uint8)
    body = content[:-_CHECKSUM_BYTES]
    chunk = body.view(dtype).reshape(shape)
    if values.shape != shape:
        chunk[:] = np.nan
    chunk[tuple(map(slice, values.shape))] = values
    content[-_CHECKSUM_BYTES:].view("<u4")[0] = google_crc32c.value(body)
    return content


def _decode_raw(content: np.ndarray, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Decode a chunk's bytes. Raise ValueError if their size or checksum is wrong."""
    body = content[:-_CHECKSUM_BYTES]
    checksum = int.from_bytes(content[-_CHECKSUM_BYTES:].tobytes(), "little")
    if google_crc32c.value(body) != checksum:
        raise ValueError("the checksum differs")
    return body.view(dtype).reshape(shape)
