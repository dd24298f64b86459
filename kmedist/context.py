"""The run context: what the caller of a job has asked of everything that the job does.

It is the package's only ambient state. Each thread has its own, and tasks on Dask's threads see
that of the job that started them. Tasks on a cluster see the default.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from kmedist.errors import KmedistWarning

# Called after each step of a stage.
Advance: TypeAlias = Callable[[], None]
# Shows a stage while it lasts, given its label and its number of steps, if that is known.
Listener: TypeAlias = Callable[[str, int | None], AbstractContextManager[Advance]]


@dataclass(frozen=True)
class RunContext:
    """Where a job reports, and where it keeps things. The defaults are those of a library call."""

    # Each of these lists collects every distinct warning. The outermost comes first.
    warning_records: "tuple[list[KmedistWarning], ...]" = ()
    shows_warnings: bool = True
    progress_listener: Listener | None = None
    # Collects the summary of each input that is read.
    input_summaries: list[dict[str, Any]] | None = None
    # If false, inputs are neither logged nor collected.
    reports_inputs: bool = True
    # In a dry run, the temporary folder that takes the job's output.
    dry_run_folder: str | None = None
    # The path or URL of the folder in which long sums and solves keep their progress.
    checkpoint_folder: str | None = None
    # Collects the files that a command may create but not replace, even if they appear meanwhile.
    vacant_outputs: set[str] | None = None
    # The command that started the job, as it would be typed.
    command_line: str = ""


_DEFAULT = RunContext()
_current: ContextVar[RunContext] = ContextVar("kmedist_run", default=_DEFAULT)


def current() -> RunContext:
    """Give the context of the job that is running in this thread."""
    return _current.get()


@contextmanager
def using(**changes: Any) -> Iterator[None]:
    """Change some fields of the context, for the length of a ``with`` block."""
    token = _current.set(replace(current(), **changes))
    try:
        yield
    finally:
        _current.reset(token)
