"""Every use of Zarr's and fsspec's internals, which an upgrade may change without notice.

tests/store/test_zarr_compat.py tries each on the installed versions.
"""

import json
from typing import Any

import zarr
from fsspec import AbstractFileSystem
from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, Store
from zarr.buffer import default_buffer_prototype
from zarr.storage import StorePath, WrapperStore


class MissingChunkError(Exception):
    """A chunk has no file. The argument is the chunk's key."""


class StrictStore(WrapperStore):
    """A store that raises for a missing chunk, which Zarr would read as the fill value."""

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer:
        try:
            content = await super().get(key, prototype, byte_range)
        except FileNotFoundError:
            content = None
        if content is None:
            raise MissingChunkError(key)
        return content


def metadata_of(array: zarr.Array) -> dict[str, Any]:
    """Give an array's metadata, exactly as its zarr.json would hold it."""
    buffers = array.metadata.to_buffer_dict(default_buffer_prototype())
    return json.loads(buffers["zarr.json"].to_bytes())


def open_array(store: Store, metadata: dict[str, Any]) -> zarr.Array:
    """Open an array without reading its zarr.json. Even chunks of the fill value are written."""
    config = {"write_empty_chunks": True}
    return zarr.Array(zarr.AsyncArray(metadata, StorePath(store), config))  # type: ignore[call-overload]


def path_within(filesystem: AbstractFileSystem | type[AbstractFileSystem], url: str) -> str:
    """Give a URL's path as its file system spells it, without connecting."""
    return filesystem._strip_protocol(url)


def options_in(
    filesystem: AbstractFileSystem | type[AbstractFileSystem], url: str
) -> dict[str, Any]:
    """Give what a URL tells its file system beside the path, such as a host, port or account."""
    return filesystem._get_kwargs_from_urls(url)


def host_of(filesystem: type[AbstractFileSystem], url: str) -> str | None:
    """Give the host that a URL names, if its file system has hosts, without connecting."""
    return options_in(filesystem, url).get("host")


class FileSystemView(AbstractFileSystem):
    """A base for file systems that stand for another, and spell paths as it does."""

    cachable = False

    def __init__(self, filesystem: AbstractFileSystem) -> None:
        super().__init__()
        self.filesystem = filesystem
        self._strip_protocol = filesystem._strip_protocol
