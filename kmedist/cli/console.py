"""Printing to streams that may be narrow, closed or on a full disk, and the exit status.

All that a command prints goes through here, where control characters are spelled out.
"""

import faulthandler
import io
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType
from typing import NoReturn, TextIO

from kmedist import context
from kmedist.errors import KmedistError, StorageError, printable

USER_ERROR = 2
TRY_AGAIN = 75
INTERRUPTED = 130


class DataText(str):
    """A table for another program to read. Only on a terminal is any of it spelled out."""

    __slots__ = ()


def run_program(program: Callable[[], int | None]) -> NoReturn:
    """Run a command or a pipeline, and exit with its status.

    A KmedistError or a passing fault gets one line, and no traceback.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    sys.excepthook = _print_traceback
    # A crash in compiled code would otherwise end the process in silence.
    if not faulthandler.is_enabled():
        with suppress(OSError, ValueError, RuntimeError, AttributeError):
            faulthandler.enable()
    with context.using(vacant_outputs=set()):
        status = _status_of(program)
    # Left to the interpreter, a failure of the last flush would give status 120.
    status = _status_of(lambda: print_result("", end="")) or status
    if status == INTERRUPTED:
        print_note("Interrupted.")
    print_note("", end="")
    sys.exit(status)


def _print_traceback(
    kind: type[BaseException], error: BaseException, frames: TracebackType | None
) -> None:
    print_note("".join(traceback.format_exception(kind, error, frames)), end="")


def _status_of(program: Callable[[], int | None]) -> int | str:
    """Run a program and give its status, after printing any error that is not a bug."""
    try:
        return program() or 0
    except SystemExit as ending:
        return ending.code or 0
    except Exception as error:
        failure = as_kmedist_error(error)
        if failure is None:
            raise
        print_note(f"Error: {failure}")
        return exit_status(failure)


def exit_status(failure: KmedistError) -> int:
    return TRY_AGAIN if failure.retryable else USER_ERROR


def as_kmedist_error(error: Exception) -> KmedistError | None:
    """The error to show for an exception, or None for a bug, which deserves its traceback."""
    from kmedist.compute.storage_faults import Fault, classify, storage_failure

    if isinstance(error, KmedistError):
        return error
    if classify(error) is Fault.PASSING:
        return storage_failure(getattr(error, "filename", None) or "an input or output", error)
    return None


def print_result(text: str, end: str = "\n") -> None:
    """Print to stdout. A StorageError says that the text did not arrive."""
    if not isinstance(text, DataText) or is_terminal(sys.stdout):
        text = printable(text)
    try:
        _write(sys.stdout, text + end)
    except BrokenPipeError:
        # The reader, such as `head`, has all that it wants.
        _discard(sys.stdout)
    except OSError as error:
        _discard(sys.stdout)
        raise StorageError(
            f"Cannot write to stdout: {error}. Once that is mended, run the same job again."
        ) from error


def print_note(text: str, end: str = "\n") -> None:
    """Print to stderr. A note that cannot be shown is no reason to stop a job."""
    try:
        _write(sys.stderr, printable(text) + end)
    except OSError:
        _discard(sys.stderr)


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty()


def _write(stream: TextIO | None, text: str) -> None:
    """Write and flush, so that any failure is raised here. A closed stream is None."""
    if stream is None:
        return
    # An unbuffered stream drops the rest of a short write in silence. Only the next write fails.
    for piece in filter(None, (text[:-1], text[-1:])):
        stream.write(piece)
    stream.flush()


def _discard(stream: TextIO) -> None:
    """Drop what a failed stream still holds, or Python would complain of it again at exit."""
    with suppress(OSError, ValueError), open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
