"""The stages of a job, and the progress that it reports.

Nothing is shown unless a listener has been set. The command sets one, so this imports no library.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from kmedist import context
from kmedist.context import Advance, Listener


@dataclass(frozen=True)
class Stage:
    """One step of a job.

    ``label`` is only ever shown, and a stage with none is silent. A dry run stops at the first
    stage that ``is_long``, and times a few of its results. A sum has one result, which would take
    the whole stage to time, so it names its terms as ``sample_keys``.
    """

    label: str | None
    is_long: bool = False
    sample_keys: Sequence[Hashable] = ()


# A label alone stands for a short stage, and None for a silent one.
StageLike: TypeAlias = Stage | str | None


def as_stage(stage: StageLike) -> Stage:
    return stage if isinstance(stage, Stage) else Stage(stage)


def listening(listener: Listener | None) -> AbstractContextManager[None]:
    """Send the stages within a ``with`` block to a listener. None silences them."""
    return context.using(progress_listener=listener)


@contextmanager
def stage(label: str | None, total: int | None = None) -> Iterator[Advance]:
    """Show a stage of ``total`` steps, unless it has no label. Call what it yields after each."""
    listener = context.current().progress_listener
    if listener is None or label is None:
        yield lambda: None
    else:
        with listener(label, total) as advance:
            yield advance
