"""Progress on stderr: bars on a terminal, and plain lines for a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from kmedist.cli.console import print_note
from kmedist.cluster.progress import Advance, listening

_SECONDS_BETWEEN_LINES = 10
_SECONDS_WORTH_A_LINE = 1


@contextmanager
def showing_progress() -> Iterator[None]:
    if sys.stderr is None or not sys.stderr.isatty():
        with listening(_plain_lines):
            yield
        return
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
            task = bars.add_task(label, total=total)
            try:
                yield lambda: bars.advance(task)
            finally:
                bars.remove_task(task)

        with listening(bar):
            yield


@contextmanager
def _plain_lines(label: str, total: int | None) -> Iterator[Advance]:
    began = shown = time.monotonic()
    done = 0

    def advance() -> None:
        nonlocal done, shown
        done += 1
        if (now := time.monotonic()) - shown >= _SECONDS_BETWEEN_LINES:
            shown, steps = now, f"{done:,} of {total:,}" if total else f"step {done:,}"
            print_note(f"{label}: {steps}, {now - began:.0f} s")

    yield advance
    if (seconds := time.monotonic() - began) >= _SECONDS_WORTH_A_LINE:
        print_note(f"{label}: done in {seconds:.1f} s")
