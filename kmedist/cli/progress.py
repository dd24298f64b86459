"""Progress on stderr: bars on a terminal, and plain lines for a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from kmedist.cli.console import is_terminal, print_note
from kmedist.compute.progress import listening
from kmedist.context import Advance
from kmedist.errors import printable

_SECONDS_BETWEEN_LINES = 10
_SECONDS_WORTH_A_LINE = 1


@contextmanager
def showing_progress() -> Iterator[None]:
    """Show the stages of any job that runs within a ``with`` block."""
    with _showing_bars() if is_terminal(sys.stderr) else listening(_plain_lines):
        yield


@contextmanager
def _showing_bars() -> Iterator[None]:
    """Give each stage a bar, which disappears when the stage ends."""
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
    if seconds >= _SECONDS_WORTH_A_LINE:
        print_note(f"{label}: done in {seconds:.1f} s")
