"""Jobs report their progress here. Nothing is shown unless a listener has been set."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

Advance = Callable[[], None]
Listener = Callable[[str, int | None], AbstractContextManager[Advance]]

_listener: ContextVar[Listener | None] = ContextVar("kmedist_progress", default=None)


@contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def stage(label: str | None, total: int | None = None) -> Iterator[Advance]:
    """A stage of ``total`` steps; call what it yields after each. A stage with no label is silent."""
    listener = _listener.get()
    if listener is None or label is None:
        yield lambda: None
    else:
        with listener(label, total) as advance:
            yield advance
