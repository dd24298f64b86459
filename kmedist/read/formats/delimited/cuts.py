"""Cutting a text file, at the ends of lines, into parts for one task each."""

import re

from kmedist.errors import DataError
from kmedist.read import limits
from kmedist.read.files import File
from kmedist.read.formats.delimited.footer import TAIL_BYTES
from kmedist.read.streams import Stream

HEAD_BYTES = 2**16
_FEWEST_LINES = 30
_LINE_END = re.compile(rb"\r\n|\r|\n")


def read_head(stream: Stream) -> tuple[bytes, bool]:
    """Enough lines to tell the dialect by, and whether that is the whole file."""
    head = b""
    wanted = HEAD_BYTES
    while True:
        head += stream.read(wanted - len(head))
        lines = head.splitlines()
        _check_line_length(stream.file, max(map(len, lines), default=0))
        if len(head) < wanted:
            return head, True
        n_rows = sum(bool(line.strip()) and not line.startswith(b"#") for line in lines)
        has_a_few_long_rows = wanted >= 2**22 and n_rows > 4
        if n_rows > _FEWEST_LINES or has_a_few_long_rows or wanted > 4 * limits.LONGEST_LINE:
            return head, False
        wanted *= 2


def _check_line_length(file: File, length: int) -> None:
    if length > limits.LONGEST_LINE:
        raise DataError(
            f"{file.name} has a line longer than the limit of {limits.LONGEST_LINE // 2**20} MB. "
            "Is it a table?"
        )


def last_line_end(content: bytes, stop: int | None = None) -> int:
    """The position just after the last line that ends before ``stop``, or 0 if none does."""
    newline = content.rfind(b"\n", 0, stop)
    if newline >= 0:
        return newline + 1
    # A carriage return at the very end may be half of a CRLF.
    return content.rfind(b"\r", 0, (stop or len(content)) - 1) + 1


def last_record_end(content: bytes, stop: int) -> int:
    """The last end of a line before ``stop`` that is outside quotes; failing that, the last."""
    last = last_line_end(content, stop)
    end = last
    n_quotes = content.count(b'"', 0, end)
    for _ in range(1000):
        if n_quotes % 2 == 0 or end < 2:
            break
        earlier = last_line_end(content, end - 1)
        n_quotes -= content.count(b'"', earlier, end)
        end = earlier
    return end if n_quotes % 2 == 0 and end else last


def cuts_by_jumping(stream: Stream, start: int) -> tuple[list[int], bytes]:
    """The bounds of the parts, and the file's last bytes. It is fast, but blind to quotes."""
    size = stream.file.size
    cuts = [start]
    while size - cuts[-1] > limits.PART_BYTES + TAIL_BYTES:
        cut = _next_line_end(stream, cuts[-1] + limits.PART_BYTES)
        if cut is None:
            break
        cuts.append(cut)
    stream.go_to(max(0, size - TAIL_BYTES))
    return [*cuts, size], stream.read(TAIL_BYTES)


def _next_line_end(stream: Stream, position: int) -> int | None:
    """The first end of a line after a position, or None if only the file's end follows."""
    stream.go_to(position)
    seen = b""
    while more := stream.read(len(seen) + 4096):
        _check_line_length(stream.file, len(seen))
        seen += more
        # The last byte is held back, since it may be half of a CRLF.
        match = _LINE_END.search(seen, 0, len(seen) - 1)
        if match:
            is_crlf = seen.startswith(b"\r\n", match.start())
            return position + match.start() + (2 if is_crlf else 1)
    return None


def cuts_by_reading(stream: Stream, head: bytes, start: int) -> tuple[list[int], bytes]:
    """The bounds of the parts, and the file's last bytes, found by reading on from ``head``."""
    cuts = [start]
    pending = head[start:]
    while True:
        more = stream.read(limits.PART_BYTES)
        pending += more
        while len(pending) > limits.PART_BYTES + TAIL_BYTES:
            end = last_record_end(pending, limits.PART_BYTES)
            if not end:
                end = last_record_end(pending, len(pending))
            if not end:
                _check_line_length(stream.file, len(pending))
                break
            cuts.append(cuts[-1] + end)
            pending = pending[end:]
        if not more:
            return [*cuts, cuts[-1] + len(pending)], pending[-TAIL_BYTES:]
