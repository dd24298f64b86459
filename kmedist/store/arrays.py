"""One checksummed Zarr array. Tasks read and write whole chunks, and a missing one is an error."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

import dask.array as da
import numpy as np
import zarr
from zarr.buffer import default_buffer_prototype
from zarr.codecs import Crc32cCodec, ZstdCodec
from zarr.storage import StorePath, WrapperStore

from kmedist.cluster.graphs import Graph, add_task, array_of, even_chunks, unique_name
from kmedist.errors import StoreError
from kmedist.store import raw_chunks
from kmedist.store.location import DamagedError, Location, storage_errors

Index = tuple[int, ...]
# An array's NumPy type, and its values in a flat list.
SmallValues = tuple[str, list[str | float]]


def _key(index: Index) -> str:
    return "/".join(map(str, ("c", *index)))


class _MissingChunkError(Exception):
    pass


class _StrictStore(WrapperStore):
    """Zarr would read a missing chunk as the fill value."""

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        try:
            content = await super().get(key, prototype, byte_range)
        except FileNotFoundError:
            content = None
        if content is None:
            raise _MissingChunkError(key)
        return content


@dataclass(frozen=True)
class StoredArray:
    """It carries the array's metadata, so that a task reads nothing but its chunk.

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
        like: Any,
        chunks: Index,
        dimensions: Sequence[str],
    ) -> "StoredArray":
        """The array with the shape and type of ``like``. Nothing is written yet."""
        is_float = like.dtype.kind == "f"
        template = zarr.create_array(
            {},
            shape=like.shape,
            chunks=tuple(max(1, size) for size in chunks),
            dtype=str if like.dtype.kind in "OUT" else like.dtype,
            fill_value=np.nan if is_float else None,
            # Compressing measurements saves little and halves the speed.
            compressors=[Crc32cCodec()] if is_float else [ZstdCodec(level=1), Crc32cCodec()],
            dimension_names=dimensions,
        )
        buffers = template.metadata.to_buffer_dict(default_buffer_prototype())
        return cls(store, generation, name, json.loads(buffers["zarr.json"].to_bytes()))

    @property
    def location(self) -> Location:
        return self.store / self.generation / self.name

    @property
    def shape(self) -> Index:
        return tuple(self.metadata["shape"])

    @property
    def dtype(self) -> np.dtype:
        """As it is read, so text is ``object``."""
        name = self.metadata["data_type"]
        return np.dtype(object if name == "string" else name)

    @property
    def chunk_shape(self) -> Index:
        return tuple(self.metadata["chunk_grid"]["configuration"]["chunk_shape"])

    @property
    def chunks(self) -> tuple[Index, ...]:
        return tuple(map(even_chunks, self.shape, self.chunk_shape))

    def indices(self) -> Iterator[Index]:
        return product(
            *(
                range(-(-length // size))
                for length, size in zip(self.shape, self.chunk_shape, strict=True)
            )
        )

    def absent(self) -> set[Index]:
        """The chunks that have no file. The others may still be damaged."""
        files = set(self.location.files())
        return {index for index in self.indices() if _key(index) not in files}

    def region(self, index: Index) -> tuple[slice, ...]:
        return tuple(
            slice(i * size, (i + 1) * size) for i, size in zip(index, self.chunk_shape, strict=True)
        )

    def _open(self, store: Any) -> Any:
        config = {"write_empty_chunks": True}
        return zarr.Array(zarr.AsyncArray(self.metadata, StorePath(store), config))  # type: ignore[call-overload]

    def read(self, index: Index | None = None) -> np.ndarray:
        """One chunk, or the whole array. Text comes back as Python strings."""
        if index is None and self.small_values is not None:
            dtype, flat = self.small_values
            return np.array(flat, dtype).reshape(self.shape)
        try:
            with storage_errors(self.store):
                values = self._read(index)
        except _MissingChunkError as error:
            if not (self.store / self.generation).exists():
                raise StoreError(
                    f"{self.store} was overwritten or removed after it was opened, or this machine cannot see it. "
                    "Load it again, from a path that every worker shares."
                ) from None
            raise DamagedError(self.store, f"chunk {error} of {self.name!r} is missing") from None
        except (ValueError, RuntimeError) as error:
            chunk = "a chunk" if index is None else f"chunk {_key(index)}"
            raise DamagedError(
                self.store, f"{chunk} of {self.name!r} fails its checksum"
            ) from error
        return values.astype(object) if values.dtype.kind == "T" else values

    def _read(self, index: Index | None) -> np.ndarray:
        if (
            index is None
            or 0 in self.shape
            or (dtype := raw_chunks.raw_type(self.metadata)) is None
        ):
            array = self._open(_StrictStore(self.location.zarr_store(read_only=True)))
            return array[... if index is None else self.region(index)]
        try:
            content = (self.location / _key(index)).read_buffer()
        except FileNotFoundError:
            raise _MissingChunkError(_key(index)) from None
        return raw_chunks.decoded(content, self.chunk_shape, dtype)[
            tuple(map(slice, self._shape_at(index)))
        ]

    def _shape_at(self, index: Index) -> Index:
        return tuple(
            min(part.stop, end) - part.start
            for part, end in zip(self.region(index), self.shape, strict=True)
        )

    def is_intact(self, index: Index) -> bool:
        try:
            self.read(index)
        except DamagedError:
            return False
        return True

    def write(self, values: np.ndarray, index: Index) -> None:
        with storage_errors(self.store):
            if not (self.location / "zarr.json").exists():
                raise StoreError(
                    f"A worker cannot see {self.store}, or another job has replaced it. "
                    "Use a path on a file system that every worker shares, or an object store's URL."
                )
            if (dtype := raw_chunks.raw_type(self.metadata)) and values.shape == self._shape_at(
                index
            ):
                (self.location / _key(index)).write_bytes(
                    raw_chunks.encoded(values, self.chunk_shape, dtype).data
                )
            else:
                self._open(self.location.zarr_store())[self.region(index)] = values

    def to_dask(self) -> da.Array:
        graph: Graph = {}
        name = unique_name("read")
        for index in product(*(range(len(axis)) for axis in self.chunks)):
            add_task(graph, (name, *index), self.read, index=index)
        return array_of(graph, name, self.chunks, self.dtype)


def stores_read_by(array: da.Array) -> set[str]:
    """The stores whose chunks a Dask array's tasks read."""
    layers = [layer for layer in array.dask.layers.values() if layer.is_materialized()]
    functions = (getattr(task, "func", None) for layer in layers for task in layer.values())
    owners = (
        getattr(function.func, "__self__", None)
        for function in functions
        if isinstance(function, partial)
    )
    return {owner.store.url for owner in owners if isinstance(owner, StoredArray)}
