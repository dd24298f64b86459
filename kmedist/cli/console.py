"""Printing a command's result, notes, warnings, errors and progress, and setting its exit status.

The streams may be narrow, closed or on a full disk. All that a command prints goes through here,
where control characters are spelled out.
"""

import faulthandler
import io
import json
import logging
import os
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import NoReturn, TextIO

from kmedist import context
from kmedist.context import Advance
from kmedist.errors import KmedistError, KmedistWarning, StorageError, printable

USER_ERROR = 2
DRIFT = 3
TRY_AGAIN = 75
INTERRUPTED = 130

# In a log, a stage gets a line of progress this often, and a last line if it took this long.
_SECONDS_BETWEEN_LINES = 10
_MIN_REPORTED_SECONDS = 1


class DataText(str):
    """A table for a program to read. Only a terminal gets its control characters escaped."""

    __slots__ = ()


def run_program(program: Callable[[], int | None]) -> NoReturn:
    """Run a command, and exit with its status.

    A KmedistError or a transient fault of storage gets one line, and no traceback.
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
    """Give the status that tells a scheduler whether to run the job again."""
    return TRY_AGAIN if failure.retryable else USER_ERROR


def as_kmedist_error(error: Exception) -> KmedistError | None:
    """Give the error to show for an exception, or None for a bug, which deserves its traceback."""
    from kmedist.compute.storage_faults import Fault, classify, storage_failure

    if isinstance(error, KmedistError):
        return error
    if classify(error) is Fault.PASSING:
        path = error.filename if isinstance(error, OSError) else None
        return storage_failure(path or "an input or output", error)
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


def print_error(code: str, message: str, as_json: bool, warned: list[dict[str, str]]) -> None:
    """Print an error to stderr; and for --json to stdout too, with the warnings so far."""
    print_note(f"Error: {message}")
    if as_json:
        print_result(json.dumps({"error": {"code": code, "message": message}, "warnings": warned}))


def is_terminal(stream: TextIO | None) -> bool:
    """Say whether a stream is a terminal. A closed stream is None."""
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


class _NotePrinter(logging.Handler):
    """A handler that prints log records to stderr, and carries on if it cannot."""

    def emit(self, record: logging.LogRecord) -> None:
        print_note(record.getMessage())


@contextmanager
def showing_notes() -> Iterator[None]:
    """Show what the library logs on stderr."""
    log = logging.getLogger("kmedist")
    printer = _NotePrinter()
    earlier_level = log.level
    log.addHandler(printer)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(printer)
        log.setLevel(earlier_level)


@contextmanager
def showing_warnings() -> Iterator[list[dict[str, str]]]:
    """Show each warning once on stderr, other libraries' too, and list them as --json does."""
    warned: list[dict[str, str]] = []

    def show(message: Warning | str, *_where: object, **_output: object) -> None:
        code = message.code if isinstance(message, KmedistWarning) else "other"
        entry = {"code": code, "message": str(message)}
        if entry not in warned:
            warned.append(entry)
            print_note(f"Warning: {message}")

    with warnings.catch_warnings():
        warnings.simplefilter("always", KmedistWarning)
        warnings.showwarning = show
        yield warned


@contextmanager
def showing_progress() -> Iterator[None]:
    """Show the stages of the jobs in a ``with`` block: as bars on a terminal, or else as lines."""
    from kmedist.compute.progress import listening

    with _showing_bars() if is_terminal(sys.stderr) else listening(_plain_lines):
        yield


@contextmanager
def _showing_bars() -> Iterator[None]:
    """Give each stage a bar, which disappears when the stage ends."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    from kmedist.compute.progress import listening

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    with Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bars:

        @contextmanager
        def bar(label: str, total: int | None) -> Iterator[Advance]:
            task = bars.add_task(printable(label), total=total)
            try:
                yield lambda: bars.advance(task)
            finally:
                bars.remove_task(task)

        with listening(bar):
            yield


@contextmanager
def _plain_lines(label: str, total: int | None) -> Iterator[Advance]:
    """Print how far a stage has come now and then, and how long it took unless it was quick."""
    began = time.monotonic()
    last_shown = began
    n_done = 0

    def advance() -> None:
        nonlocal n_done, last_shown
        n_done += 1
        now = time.monotonic()
        if now - last_shown >= _SECONDS_BETWEEN_LINES:
            last_shown = now
            steps = f"{n_done:,} of {total:,}" if total else f"step {n_done:,}"
            print_note(f"{label}: {steps}, {now - began:.0f} s")

    yield advance
    seconds = time.monotonic() - began
    if seconds >= _MIN_REPORTED_SECONDS:
        print_note(f"{label}: done in {seconds:.1f} s")
