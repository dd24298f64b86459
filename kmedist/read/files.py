"""Reading an input file's bytes: wherever it is stored, decompressed, and within the limits.

A failure is reported with the file's name. A passing fault of the storage is told from a corrupt
file, since only the first is worth trying again.
"""

import codecs
import functools
import io
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import IO, BinaryIO, Self, TypeAlias, TypeGuard, TypeVar, cast

import fsspec
from fsspec.implementations.zip import ZipFileSystem
from xopen import xopen

from kmedist.compute.storage_faults import Fault, classify, is_passing, reason_for, storage_failure
from kmedist.errors import DataError, KmedistError, OptionError, StorageError
from kmedist.read import limits
from kmedist.typing import PathLike

T = TypeVar("T")
BinaryFile: TypeAlias = IO[bytes] | io.BufferedIOBase

# Ends the stamp of a file whose storage does not tell its versions apart.
UNVERSIONED = "unversioned"
# A piece of a table, as Spark and Dask name it.
_PART_NAME = re.compile(r"(^|/)part[-.]\d[^/]*$")
# fsspec has no class of error for a web server that sends only whole files.
_NO_RANGES = re.compile("range requests|seek streaming")
# Enough to reach the mark of a tar archive.
_MAGIC_BYTES = 264
_STEP_BYTES = 4 * 2**20
_MAX_IDLE_STREAMS = 8


def is_path(source: object) -> TypeGuard[PathLike]:
    """Say whether a source is one path or URL."""
    return isinstance(source, str | os.PathLike)


def natural_order(name: str) -> list[str | tuple[int, str]]:
    """Return a sort key that puts part-2 before part-10."""
    pieces = re.split(r"([0-9]{1,18})", name)
    return [(int(piece), piece) if i % 2 else piece for i, piece in enumerate(pieces)]


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a package that only some formats need, and that kmedist's ``extra`` installs."""
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise OptionError(
            f"Reading this format needs {package}, here and on every worker. Install it with "
            f"`pip install {package}`, or with `pip install '.[{extra}]'` in kmedist's folder."
        ) from error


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

    @property
    def is_versioned(self) -> bool:
        """Whether its stamp would show a change that keeps its size."""
        return not self.stamp.endswith(UNVERSIONED)

    @property
    def has_name_of_a_part(self) -> bool:
        """Whether it is named as Spark and Dask name a table's pieces, which can be empty."""
        return _PART_NAME.search(self.relative) is not None

    def archive(self) -> ZipFileSystem:
        """Open the zip archive at ``url``, which all its members share."""
        return _archive(self.url, self.stamp, os.getpid())


class OpenFile:
    """A file as a format receives it. ``magic`` is its first bytes, decompressed."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.magic = b""
        if not file.is_folder:
            with Stream(file) as stream:
                self.magic = stream.read(_MAGIC_BYTES)

    @property
    def is_zip(self) -> bool:
        return self.magic.startswith(b"PK\x03\x04")

    @functools.cached_property
    def member_sizes(self) -> dict[str, int]:
        """The size of each member, if it is a zip archive inside, as a workbook is."""
        if not self.is_zip:
            return {}
        with open_content(self.file, "a zip archive") as content:
            return sizes_in_archive(ZipFileSystem(content))


def sizes_in_archive(archive: ZipFileSystem) -> dict[str, int]:
    """Return the decompressed size of each file in a zip archive, by its name."""
    return {name: info["size"] for name, info in archive.find("", detail=True).items()}


@functools.lru_cache(maxsize=2)
def _archive(url: str, stamp: str, process: int) -> ZipFileSystem:
    """Keep an archive open, or each of thousands of members would read its index again.

    The stamp and the process are keys of the cache: a changed file, or a fork, opens it anew.
    """
    archive = ZipFileSystem(_open_stored(url, url))
    # fsspec indexes the members when it is first asked, which is not safe among threads.
    sizes_in_archive(archive)
    return archive


def forget_archives() -> None:
    """Drop the archives that are kept open, whose handles a fault may have left stale."""
    _archive.cache_clear()


@contextmanager
def file_errors(name: str, parsed_as: str | None = None) -> Iterator[None]:
    """Turn a failure into an error that names the file.

    With ``parsed_as``, such as "Parquet", another library is parsing it, and may raise anything.
    """
    earlier = sys.exception()
    try:
        yield
    except StorageError:
        forget_archives()
        raise
    except KmedistError:
        raise
    except Exception as error:
        fault = classify(error, earlier)
        if fault is Fault.PASSING or (parsed_as is None and is_passing(error, earlier)):
            forget_archives()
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


class _StoredFile(io.BufferedIOBase):
    """An open file that raises a passing fault of its storage as a StorageError.

    zipfile and others take any OSError for a corrupt file. ``fault`` keeps the error, for the
    parsers that replace even a StorageError with an error of their own.
    """

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file = file
        self._name = name
        self.fault: KmedistError | None = None

    def _guarded(self, operation: Callable[..., T], *arguments: int | None) -> T:
        earlier = sys.exception()
        try:
            return operation(*arguments)
        except Exception as error:
            if isinstance(error, ValueError) and _NO_RANGES.search(str(error)):
                self.fault = DataError(
                    f"The server of {self._name} cannot send parts of a file. Download it first."
                )
                raise self.fault from error
            if not is_passing(error, earlier):
                raise
            self.fault = storage_failure(self._name, error)
            raise self.fault from error

    def raise_any_fault(self) -> None:
        """Raise the kept fault, and forget it.

        Its traceback may hold HDF5's handle on this file. Python cannot collect that cycle, and
        HDF5 would crash the process as it exits.
        """
        fault = self.fault
        self.fault = None
        if fault is not None:
            raise fault

    def read(self, size: int | None = -1) -> bytes:
        return self._guarded(self._file.read, size)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._guarded(self._file.seek, offset, whence)

    def tell(self) -> int:
        return self._guarded(self._file.tell)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        super().close()
        self._guarded(self._file.close)


def _open_stored(url: str, name: str) -> _StoredFile:
    """Open the file at ``url`` without decompressing it."""
    with file_errors(name):
        if "://" not in url:
            return _StoredFile(open(url, "rb"), name)
        filesystem, path = fsspec.url_to_fs(url)
        return _StoredFile(filesystem.open(path, "rb"), name)


class Stream:
    """Reads a file's content forwards, whatever its compression.

    With ``recode``, the content is text in that encoding, and comes out as UTF-8. ``position``
    counts the bytes that come out.
    """

    def __init__(self, file: File, recode: str | None = None) -> None:
        self.file = file
        self.recode = recode
        self.position = 0
        self._to_close = ExitStack()
        self._n_decompressed = 0
        self._decoder = codecs.getincrementaldecoder(recode)() if recode else None
        self._recoded = b""
        with file_errors(file.name, "a zip archive" if file.member else None):
            self.stored = self._to_close.enter_context(self._open())
            self._content: BinaryFile = xopen(cast(IO[bytes], self.stored), "rb", threads=0)
        if self._content is not self.stored:
            self._to_close.callback(self._content.close)
        self.is_compressed = self._content is not self.stored or bool(file.member)

    def _open(self) -> AbstractContextManager[BinaryFile]:
        if not self.file.member:
            return _open_stored(self.file.url, self.file.name)
        # An archive closes its file when it is collected, so it is held as long as its member.
        self._archive = self.file.archive()
        info = self._archive.info(self.file.member)
        limits.check_swelling(self.file.name, info["size"], info["compress_size"])
        return self._archive.open(self.file.member)

    @property
    def can_jump(self) -> bool:
        """Whether it can go to any position without reading what is before it."""
        return not self.is_compressed and self.recode is None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._to_close.close()

    def read(self, count: int) -> bytes:
        """Read the next ``count`` bytes, or fewer at the end."""
        if self._decoder is None:
            content = self._read_decompressed(count)
        else:
            while len(self._recoded) < count:
                raw = self._read_decompressed(max(count, 4))
                if not raw:
                    break
                with file_errors(self.file.name, f"{self.recode} text"):
                    self._recoded += self._decoder.decode(raw).encode()
            content = self._recoded[:count]
            self._recoded = self._recoded[count:]
        self.position += len(content)
        return content

    def _read_decompressed(self, count: int) -> bytes:
        with file_errors(self.file.name, "a compressed file" if self.is_compressed else None):
            content = self._content.read(count)
            if self._content is not self.stored:
                self._n_decompressed += len(content)
                limits.check_swelling(self.file.name, self._n_decompressed, self.stored.tell())
        return content

    def go_to(self, position: int) -> None:
        """Move to a position, which must lie ahead unless the stream ``can_jump``."""
        if self.can_jump:
            self.position = self._content.seek(position)
        while self.position < position and self.read(min(_STEP_BYTES, position - self.position)):
            pass


@contextmanager
def open_content(file: File, parsed_as: str) -> Iterator[BinaryFile]:
    """Open a file for a library that seeks in it, and report that library's errors.

    ``parsed_as`` names the format in those errors. A compressed file is taken into memory.
    """
    with Stream(file) as stream:
        if isinstance(stream.stored, _StoredFile) and stream.can_jump:
            try:
                with file_errors(file.name, parsed_as):
                    yield stream.stored
            finally:
                # The library may have hidden the fault, or gone on without the bytes.
                stream.stored.raise_any_fault()
            return
        content = io.BytesIO()
        while content.write(stream.read(_STEP_BYTES)):
            limits.check_whole(file.name, content.tell())
    content.seek(0)
    with file_errors(file.name, parsed_as):
        yield content


# Streams that cannot jump, left open where their last range ended. The oldest is first.
_idle_streams: list[Stream] = []
_idle_lock = threading.Lock()


def read_range(file: File, start: int, stop: int, recode: str | None = None) -> bytes:
    """Read bytes ``start:stop`` of a file's content, as ``Stream(file, recode)`` gives it.

    A compressed stream is left open for the next range, or each would decompress all before it.
    """
    with ExitStack() as to_close:
        stream = to_close.enter_context(_take_idle(file, recode, start) or Stream(file, recode))
        stream.go_to(start)
        content = stream.read(stop - start)
        if not stream.can_jump and stop >= limits.PART_BYTES // 2:
            to_close.pop_all()
            with _idle_lock:
                _idle_streams.append(stream)
                if len(_idle_streams) > _MAX_IDLE_STREAMS:
                    to_close.enter_context(_idle_streams.pop(0))
    if len(content) < stop - start:
        raise DataError(
            f"{file.name} is shorter than it should be. It is cut off, or changed while it was "
            "read."
        )
    return content


def _take_idle(file: File, recode: str | None, start: int) -> Stream | None:
    """Take the idle stream of this file that is nearest before ``start``, if there is one."""
    with _idle_lock:
        behind = [
            stream
            for stream in _idle_streams
            if stream.file == file and stream.recode == recode and stream.position <= start
        ]
        if not behind:
            return None
        nearest = max(behind, key=lambda stream: stream.position)
        _idle_streams.remove(nearest)
        return nearest
