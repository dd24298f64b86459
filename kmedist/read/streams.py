"""A file's bytes: decompressed, within limits, and by range."""

import codecs
import io
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Self, TypeAlias, cast

from xopen import xopen

from kmedist.errors import DataError
from kmedist.read import limits
from kmedist.read.files import File, file_errors
from kmedist.read.stored_file import StoredFile

BinaryFile: TypeAlias = IO[bytes] | io.BufferedIOBase

_STEP = 4 * 2**20
_MOST_IDLE = 8


class Stream:
    """Reads a file's content forwards, whatever its compression.

    With ``recode``, the bytes are text in that encoding, and come out as UTF-8.
    """

    def __init__(self, file: File, recode: str | None = None) -> None:
        self.file = file
        self.recode = recode
        self.position = 0
        self._stack = ExitStack()
        self._n_decompressed = 0
        self._decoder = codecs.getincrementaldecoder(recode)() if recode else None
        self._recoded = b""
        with file_errors(file.name, "a zip archive" if file.member else None):
            stored = file.archive().open(file.member) if file.member else file.open_stored()
            self._stack.enter_context(stored)
            self._content: BinaryFile = xopen(cast(IO[bytes], stored), "rb", threads=0)
            member = file.archive().getinfo(file.member) if file.member else None
        self.stored: BinaryFile = stored
        if self._content is not stored:
            self._stack.callback(self._content.close)
        self.is_compressed = self._content is not stored or member is not None
        if member:
            check_swelling(file.name, member.file_size, member.compress_size)

    @property
    def can_jump(self) -> bool:
        """Whether it can go to any position without reading what is before it."""
        return not self.is_compressed and self.recode is None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _read_content(self, count: int) -> bytes:
        with file_errors(self.file.name, "a compressed file" if self.is_compressed else None):
            content = self._content.read(count)
            if self._content is not self.stored:
                self._n_decompressed += len(content)
                check_swelling(self.file.name, self._n_decompressed, self.stored.tell())
        return content

    def read(self, count: int) -> bytes:
        """The next ``count`` bytes. Fewer means the end."""
        if self._decoder is None:
            content = self._read_content(count)
        else:
            while len(self._recoded) < count and (raw := self._read_content(max(count, 4))):
                with file_errors(self.file.name, f"{self.recode} text"):
                    self._recoded += self._decoder.decode(raw).encode()
            content = self._recoded[:count]
            self._recoded = self._recoded[count:]
        self.position += len(content)
        return content

    def go_to(self, position: int) -> None:
        """Move to a position, which must lie ahead unless it ``can_jump``."""
        if self.can_jump:
            self.position = self._content.seek(position)
        while self.position < position and self.read(min(_STEP, position - self.position)):
            pass


def check_swelling(name: str, swollen: int, stored: int) -> None:
    """Refuse a file that decompresses to far more than real data would."""
    if swollen > max(limits.FREE_SWELLING, limits.MOST_RATIO * stored):
        raise DataError(
            f"{name} decompresses to more than {limits.MOST_RATIO} times its size, which is the "
            "limit. If it is real data, decompress it yourself, or save it without compression."
        )


def check_whole(name: str, size: int) -> None:
    """Refuse a file that is too large to be read into memory at once."""
    if size > limits.LARGEST_WHOLE:
        raise DataError(
            f"{name} has to be read whole, and holds more than the limit of "
            f"{limits.LARGEST_WHOLE // 2**30} GB. Decompress it, split it, or export it as CSV or "
            "Parquet."
        )


# Streams that cannot jump, left open where their last range ended. The oldest is first.
_idle: list[Stream] = []
_idle_lock = threading.Lock()


def read_range(file: File, start: int, stop: int, recode: str | None = None) -> bytes:
    """Bytes ``start:stop`` of a file's content.

    A compressed stream is left open for the next range, or each would decompress all before it.
    """
    with ExitStack() as to_close:
        stream = to_close.enter_context(_take_idle(file, recode, start) or Stream(file, recode))
        stream.go_to(start)
        content = stream.read(stop - start)
        if not stream.can_jump and stop >= limits.PART_BYTES // 2:
            to_close.pop_all()
            with _idle_lock:
                _idle.append(stream)
                if len(_idle) > _MOST_IDLE:
                    to_close.enter_context(_idle.pop(0))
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
            for stream in _idle
            if stream.file == file and stream.recode == recode and stream.position <= start
        ]
        if not behind:
            return None
        nearest = max(behind, key=lambda stream: stream.position)
        _idle.remove(nearest)
        return nearest


@contextmanager
def seekable(file: File) -> Iterator[BinaryFile]:
    """Open a file for a library that jumps about in it. A compressed one is taken into memory."""
    with Stream(file) as stream:
        if stream.can_jump:
            assert isinstance(stream.stored, StoredFile)
            try:
                yield stream.stored
            finally:
                # The parser may have hidden the fault, or gone on without the bytes.
                if stream.stored.fault is not None:
                    raise stream.stored.fault
            return
        content = io.BytesIO()
        while content.write(stream.read(_STEP)):
            check_whole(file.name, content.tell())
    content.seek(0)
    yield content
