"""One input file: where it is, how it opens, and how a failure to read it is reported."""

import functools
import os
import re
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeGuard

import fsspec

from kmedist.compute.storage_faults import Fault, classify, is_passing, reason_for, storage_failure
from kmedist.errors import DataError, KmedistError, StorageError
from kmedist.read.stored_file import StoredFile
from kmedist.typing import PathLike

# A piece of a table, as Spark and Dask name it. Those can be empty.
PART_NAME = re.compile(r"(^|/)part[-.]\d[^/]*$")
# Ends the stamp of a file whose storage does not tell its versions apart.
UNVERSIONED = "unversioned"


@dataclass(frozen=True)
class File:
    """A file to read, a member of a zip archive, or a Zarr folder."""

    url: str
    # What messages call it.
    name: str
    # Its path below the folder that all the files of a source share.
    relative: str
    size: int
    # Changes whenever the file does.
    stamp: str
    # The name of a file, or of a Zarr folder, within the zip archive at ``url``.
    member: str | None = None
    is_folder: bool = False
    # Its path below the folder, glob or archive that it was found in.
    below_source: str = ""

    def open_stored(self) -> StoredFile:
        """Open the file at ``url``, without decompressing it."""
        place = self.name or self.url
        with file_errors(place):
            if "://" not in self.url:
                return StoredFile(open(self.url, "rb"), place)
            filesystem, path = fsspec.url_to_fs(self.url)
            return StoredFile(filesystem.open(path, "rb"), place)

    def archive(self) -> zipfile.ZipFile:
        """The zip archive at ``url``, which all its members share."""
        return _archive(File(self.url, "", "", 0, self.stamp), os.getpid())


@functools.lru_cache(maxsize=2)
def _archive(file: File, process: int) -> zipfile.ZipFile:
    """Keep an archive open, or each of thousands of members would read its index again."""
    return zipfile.ZipFile(file.open_stored())


@contextmanager
def file_errors(name: str, parsed_as: str | None = None) -> Iterator[None]:
    """Turn a failure into an error that names the file.

    With ``parsed_as``, such as "Parquet", another library is parsing it, and may raise anything.
    """
    earlier = sys.exception()
    try:
        yield
    except StorageError:
        # A handle that has gone stale must not outlast the fault.
        _archive.cache_clear()
        raise
    except KmedistError:
        raise
    except Exception as error:
        fault = classify(error, earlier)
        if fault is Fault.PASSING or (parsed_as is None and is_passing(error, earlier)):
            _archive.cache_clear()
            raise storage_failure(name, error) from error
        if fault is Fault.MISSING:
            raise DataError(
                f"There is no file {name}, or a worker cannot see it. Check the path; on a "
                "cluster, use one that every worker shares."
            ) from error
        if parsed_as is None and fault is None:
            raise
        if parsed_as is None or isinstance(error, PermissionError):
            raise DataError(
                f"Cannot read {name}: {reason_for(error)}. Check the path and its permissions."
            ) from error
        raise DataError(
            f"Cannot read {name} as {parsed_as}: {error}. Copy or export it again; if that does "
            "not help, export it as plain CSV or Parquet."
        ) from error


def is_path(source: object) -> TypeGuard[PathLike]:
    return isinstance(source, str | os.PathLike)


def natural_order(name: str) -> list[str | tuple[int, str]]:
    """A sort key that puts part-2 before part-10."""
    pieces = re.split(r"([0-9]{1,18})", name)
    return [(int(piece), piece) if i % 2 else piece for i, piece in enumerate(pieces)]
