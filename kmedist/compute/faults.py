"""Letting a failed job's other tasks end.

Dask raises at the first failure, and the others would write to a store that is being cleared away.
"""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from typing import TYPE_CHECKING, Any

from kmedist.compute import dask_internals
from kmedist.compute.graphs import Key
from kmedist.errors import ClusterError

if TYPE_CHECKING:
    from distributed import Client

_LONGEST_WAIT_SECONDS = 60.0
_PAUSE_SECONDS = 0.05
# A task may be on its way from the scheduler to a worker during one look.
_QUIET_LOOKS = 2


class _ContextPool(ThreadPoolExecutor):
    """A pool whose tasks see the caller's context, as those of Dask's own pool do."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return super().submit(copy_context().run, fn, *args, **kwargs)


@contextmanager
def settling_threads(count: int) -> Iterator[ThreadPoolExecutor]:
    """A pool for one job, which after an error waits for the tasks that are under way.

    Ctrl-C does not wait, since it leaves the store to be resumed.
    """
    pool = _ContextPool(count)
    try:
        yield pool
    except Exception:
        pool.shutdown(cancel_futures=True)
        raise
    finally:
        pool.shutdown(wait=False)


@contextmanager
def settling_cluster(client: "Client", keys: list[Key]) -> Iterator[None]:
    """After a task's error, wait until the cluster forgets the keys, which no other job may use."""
    try:
        yield
    except ClusterError:
        raise
    except Exception:
        # Trouble while waiting must not hide the job's own error.
        with suppress(Exception):
            wait_until_forgotten(client, keys, by_workers=True)
        raise


def wait_until_forgotten(client: "Client", keys: list[Key], by_workers: bool) -> None:
    """Wait for the scheduler to forget some tasks, and perhaps for the workers to end them."""
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    quiet_looks = 0
    while quiet_looks < _QUIET_LOOKS:
        seconds_left = deadline - time.monotonic()
        if seconds_left <= 0:
            return
        time.sleep(_PAUSE_SECONDS)
        if dask_internals.knows_any_task(client, keys, seconds_left, by_workers):
            quiet_looks = 0
        else:
            quiet_looks += 1
