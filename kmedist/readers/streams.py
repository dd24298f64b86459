"""A file's bytes: decompressed, within limits, and by range."""

import bz2
import codecs
import gzip
import io
import lzma
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

from kmedist.errors import DataError
from kmedist.readers import limits
from kmedist.readers.files import File, file_errors

_STEP = 4 * 2**20
_MOST_IDLE = 8


class Stream:
    """Reads forwards. With ``recode``, the bytes are text in that encoding, and come out as UTF-8."""

    def __init__(self, file: File, recode: str | None = None) -> None:
        self.file, self.recode, self.position = file, recode, 0
        self._stack, self._swollen, self._pending = ExitStack(), 0, b""
        self._decoder = codecs.getincrementaldecoder(recode)() if recode else None
        with file_errors(file.name, file.member and "a zip archive"):
            opened: Any = file.archive().open(file.member) if file.member else file.open_stored()
            self._stored = self._stack.enter_context(opened)
            magic = self._stored.read(10)
            self._stored.seek(0)
            member = file.archive().getinfo(file.member) if file.member else None
        opener: Any = None
        if magic.startswith(b"\x1f\x8b"):
            opener = gzip.open
        elif magic.startswith(b"BZh") and magic[4:] in (b"1AY&SY", b"\x17rE8P\x90"):
            opener = bz2.open
        elif magic.startswith(b"\xfd7zXZ\0"):
            opener = lzma.open
        self._content = self._stack.enter_context(opener(self._stored)) if opener else self._stored
        self.is_compressed = bool(opener or file.member)
        if member:
            check_swelling(file.name, member.file_size, member.compress_size)

    @property
    def can_jump(self) -> bool:
        return not self.is_compressed and self.recode is None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._stack.close()

    def _read_content(self, count: int) -> bytes:
        with file_errors(self.file.name, "a compressed file" if self.is_compressed else None):
            content = self._content.read(count)
            self._swollen += len(content)
            if self.is_compressed and self._content is not self._stored:
                check_swelling(self.file.name, self._swollen, self._stored.tell())
        return content

    def read(self, count: int) -> bytes:
        """Fewer than ``count`` bytes means the end."""
        if self._decoder is None:
            content = self._read_content(count)
        else:
            while len(self._pending) < count and (raw := self._read_content(max(count, 4))):
                with file_errors(self.file.name, f"{self.recode} text"):
                    self._pending += self._decoder.decode(raw).encode()
            content, self._pending = self._pending[:count], self._pending[count:]
        self.position += len(content)
        return content

    def go_to(self, position: int) -> None:
        if self.can_jump:
            self.position = self._content.seek(position)
        while self.position < position and self.read(min(_STEP, position - self.position)):
            pass


def check_swelling(name: str, swollen: int, stored: int) -> None:
    if swollen > max(limits.FREE_SWELLING, limits.MOST_RATIO * stored):
        raise DataError(
            f"{name} decompresses to more than {limits.MOST_RATIO} times its size, which is the limit. "
            "If it is real data, decompress it yourself."
        )


def check_whole(name: str, size: int) -> None:
    if size > limits.LARGEST_WHOLE:
        raise DataError(
            f"{name} has to be read whole, and holds more than the limit of {limits.LARGEST_WHOLE // 2**30} GB. "
            "Decompress it, split it, or export it as CSV or Parquet."
        )


_idle: list[Stream] = []
_idle_lock = threading.Lock()


def read_range(file: File, start: int, stop: int, recode: str | None = None) -> bytes:
    """A compressed stream is left open for the next range, or each would decompress all that is before it."""
    with _idle_lock:
        behind = [
            each
            for each in _idle
            if (each.file, each.recode) == (file, recode) and each.position <= start
        ]
        if stream := max(behind, key=lambda each: each.position, default=None):
            _idle.remove(stream)
    with ExitStack() as stack:
        stream = stack.enter_context(stream or Stream(file, recode))
        stream.go_to(start)
        content = stream.read(stop - start)
        if not stream.can_jump and stop >= limits.PART_BYTES // 2:
            stack.pop_all()
            with _idle_lock:
                _idle.append(stream)
                if len(_idle) > _MOST_IDLE:
                    stack.enter_context(_idle.pop(0))
    if len(content) < stop - start:
        raise DataError(
            f"{file.name} is shorter than it should be. It is cut off, or changed while it was read."
        )
    return content


@contextmanager
def seekable(file: File) -> Iterator[Any]:
    """For formats that jump about. A compressed file is taken into memory."""
    with Stream(file) as stream:
        if stream.can_jump:
            try:
                yield stream._content
            finally:
                # The parser may have hidden the fault, or gone on without the bytes.
                if stream._content.fault is not None:
                    raise stream._content.fault
            return
        content = io.BytesIO()
        while content.write(stream.read(_STEP)):
            check_whole(file.name, content.tell())
    content.seek(0)
    yield content
