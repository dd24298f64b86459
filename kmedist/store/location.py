"""Where a store is, and the small pointer at its root that says what it holds."""

import glob
import json
import os
import re
import shutil
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore

from kmedist.compute.storage_faults import classify, is_passing, storage_failure
from kmedist.errors import KmedistError, OptionError, StoreError
from kmedist.store import disk
from kmedist.store.file_search import details_of, files_below

# Every store is written in this format. All the earlier ones can be read.
FORMAT_VERSION = 3
# Ends the name of a file by which a job takes its turn at a store.
LOCK_SUFFIX = ".kmedist-lock"

_REMOVALS_AT_ONCE = 16
_GENERATION = re.compile(r"g[0-9a-f]{32}")
_CREDENTIALS = re.compile(r"://[^/@:]*:[^@]*@")
# What reading a zarr.json raises if it is absent or is not JSON.
_NO_METADATA = (
    FileNotFoundError,
    NotADirectoryError,
    IsADirectoryError,
    ValueError,
    RecursionError,
)


@dataclass(frozen=True)
class Pointer:
    """What a store's root says that it holds.

    ``current`` names the finished generation, and is the completion mark. ``checksum`` is that
    generation's, and so is ``format_version``. ``pending`` names one that is being written.
    """

    current: str | None = None
    checksum: str | None = None
    pending: str | None = None
    format_version: int = FORMAT_VERSION


def has_password(path: str | os.PathLike[str]) -> bool:
    return bool(_CREDENTIALS.search(os.fspath(path)))


@dataclass(frozen=True)
class Location:
    """An absolute path or an fsspec URL. It holds no credentials, so it can travel in a graph."""

    url: str

    @classmethod
    def from_path(cls, path: object) -> "Location":
        """Check a path or URL that a user gave, and make it absolute."""
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise OptionError(f"A store is given by its path or URL, not by {path!r}.")
        url = os.fspath(path).removeprefix("file://")
        if has_password(url):
            raise OptionError(
                "That URL holds a password, which would end up in graphs and logs. "
                "Put it in the environment."
            )
        if "://" in url:
            return cls(url.rstrip("/"))
        return cls(os.path.abspath(os.path.expanduser(url)))

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.url}/{name}")

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    def filesystem(self) -> tuple[fsspec.AbstractFileSystem, str]:
        """Give the fsspec file system, with no stale listings, and the path within it."""
        if self.is_local:
            return fsspec.filesystem("file"), self.url
        try:
            filesystem, path = fsspec.url_to_fs(self.url)
        except (ImportError, ValueError) as error:
            raise OptionError(f"Cannot use {self.url}: {error}") from error
        filesystem.invalidate_cache()
        return filesystem, path

    def zarr_store(self) -> Store:
        """Open this folder for Zarr to read."""
        if self.is_local:
            return LocalStore(self.url, read_only=True)
        return FsspecStore.from_url(self.url, read_only=True)

    def exists(self) -> bool:
        with storage_errors(self):
            return details_of(*self.filesystem()) is not None

    def is_file(self) -> bool:
        with storage_errors(self):
            details = details_of(*self.filesystem())
        return details is not None and details["type"] == "file"

    def read_bytes(self) -> bytes:
        filesystem, path = self.filesystem()
        return filesystem.cat_file(path)

    def read_buffer(self) -> np.ndarray:
        """Read the file's bytes into an array that can be changed in place."""
        if not self.is_local:
            return np.frombuffer(bytearray(self.read_bytes()), np.uint8)
        # np.fromfile would take a failed read for the end of the file.
        with open(self.url, "rb") as file:
            content = np.empty(os.fstat(file.fileno()).st_size, np.uint8)
            return content[: file.readinto(content.data)]

    def write_bytes(self, content: bytes | memoryview) -> None:
        """Write a whole file at once, so that a failure leaves the old one."""
        if self.is_local:
            disk.write_atomically(Path(self.url), content)
            return
        filesystem, path = self.filesystem()
        # Object stores have no folders, and their makedirs would create a bucket.
        if not filesystem.async_impl:
            filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
        filesystem.pipe_file(path, bytes(content))

    def children(self) -> list[str]:
        """List the names of the files and folders directly within this one, in order."""
        if not self.exists():
            return []
        with storage_errors(self), suppress(FileNotFoundError):
            filesystem, path = self.filesystem()
            return sorted(
                name.rstrip("/").rsplit("/", 1)[-1] for name in filesystem.ls(path, detail=False)
            )
        return []

    def files(self) -> list[str]:
        """List every file below here, by its relative path."""
        with storage_errors(self):
            filesystem, path = self.filesystem()
            return [name[len(path) :].lstrip("/") for name in files_below(filesystem, path)]

    def remove(self) -> None:
        """Remove a file, or a folder with all that it holds now."""
        if not self.exists():
            return
        with storage_errors(self), suppress(FileNotFoundError):
            filesystem, path = self.filesystem()
            if self.is_local:
                disk.remove(path)
            elif glob.has_magic(path):
                # fsspec's rm would take the path for a pattern, and remove whatever matches it.
                self._remove_one_by_one()
            else:
                filesystem.rm(path, recursive=True)

    def _remove_one_by_one(self) -> None:
        filesystem, path = self.filesystem()
        found = filesystem.find(path, withdirs=True, detail=True)
        files = [name for name, details in found.items() if details["type"] != "directory"]
        with ThreadPoolExecutor(_REMOVALS_AT_ONCE if filesystem.async_impl else 1) as pool:
            list(pool.map(filesystem.rm_file, files))
        if not filesystem.async_impl:
            for folder in sorted(found.keys() - files, reverse=True):
                with suppress(FileNotFoundError):
                    filesystem.rmdir(folder)

    def remove_file(self) -> None:
        """Remove one file, if it is there."""
        with storage_errors(self), suppress(FileNotFoundError):
            filesystem, path = self.filesystem()
            filesystem.rm_file(path)

    def remove_if_empty(self) -> None:
        """Remove a folder that holds nothing. An object store has no such folders."""
        filesystem, path = self.filesystem()
        if not filesystem.async_impl:
            with suppress(OSError):
                filesystem.rmdir(path)

    def free_bytes(self) -> float:
        """Give the room on the disk. An object store is taken to have no limit."""
        if not self.is_local:
            return float("inf")
        path = Path(self.url)
        nearest = next(folder for folder in (path, *path.parents) if folder.exists())
        return shutil.disk_usage(nearest).free

    def generations(self) -> list[str]:
        """List the names of the generations that have a folder here, finished or not."""
        return [name for name in self.children() if _GENERATION.fullmatch(name)]

    def is_store(self) -> bool:
        """Tell whether kmedist wrote this, whatever state it is in now."""
        with storage_errors(self):
            return bool(self.generations()) or self.read_pointer() is not None

    def is_vacant(self) -> bool:
        """Tell whether a store could be made here without harming anything."""
        if self.is_file():
            return False
        return all(
            disk.is_temporary_file(name) or name.endswith(LOCK_SUFFIX) for name in self.children()
        )

    def read_pointer(self) -> Pointer | None:
        """Read the root's pointer. Return None if this is not a kmedist store."""
        try:
            return self._read_pointer()
        except DamagedError:
            # A job may have made the store between the look for a pointer and that for generations.
            return self._read_pointer()

    def _read_pointer(self) -> Pointer | None:
        try:
            fields = dict(self.read_metadata()["attributes"]["kmedist"])
            version = fields["format_version"]
            if isinstance(version, int) and version > FORMAT_VERSION:
                raise StoreError(
                    f"{self} has format {version}, and this kmedist reads up to {FORMAT_VERSION}. "
                    "Upgrade kmedist."
                )
            pointer = Pointer(**fields)
            names = [name for name in (pointer.current, pointer.pending) if name is not None]
            is_known = version in range(1, FORMAT_VERSION + 1)
            if not is_known or not all(_GENERATION.fullmatch(name) for name in names):
                raise ValueError("its version or generation is not valid")
        except (ValueError, KeyError, TypeError) as error:
            if self.generations():
                raise DamagedError(
                    self, "its zarr.json is missing or cannot be understood"
                ) from error
            return None
        return pointer

    def write_pointer(self, pointer: Pointer) -> None:
        """Replace the pointer in one small write, which is atomic on disks and object stores."""
        self.write_group({"kmedist": asdict(pointer)})

    def write_group(self, attributes: dict[str, Any]) -> None:
        """Write a group's metadata. Unlike ``zarr.create_group``, leave its members alone."""
        self.write_metadata({"zarr_format": 3, "node_type": "group", "attributes": attributes})

    def write_metadata(self, metadata: dict[str, Any]) -> None:
        (self / "zarr.json").write_bytes(json.dumps(metadata, indent=2).encode())

    def read_metadata(self) -> Any:
        """Read and parse zarr.json. Return None if it is absent or is not JSON."""
        with storage_errors(self), suppress(*_NO_METADATA):
            return json.loads((self / "zarr.json").read_bytes())
        return None


class DamagedError(StoreError):
    """A store's content is not what was written."""

    def __init__(self, store: Location, reason: str) -> None:
        super().__init__(store, reason)

    def __str__(self) -> str:
        return (
            f"The store {self.args[0]} is damaged: {self.args[1]}. "
            "Run the job that wrote it again to repair it, or restore it from a copy."
        )


@contextmanager
def storage_errors(location: Location) -> Iterator[None]:
    """Say which store a failure of the disk or the network concerns, and whether to try again."""
    earlier = sys.exception()
    try:
        yield
    except KmedistError:
        raise
    except Exception as error:
        if is_passing(error, earlier):
            raise storage_failure(location, error) from error
        if classify(error, earlier) is None:
            raise
        if "Credential" in type(error).__name__:
            raise StoreError(
                f"Cannot use {location}: {error}. Put the credentials in the environment."
            ) from error
        raise StoreError(
            f"Cannot use {location}: {error}. Check the path and its permissions."
        ) from error
