"""Jobs report their progress here. Nothing is shown unless a listener has been set."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from kmedist import context
from kmedist.context import Advance, Listener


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
