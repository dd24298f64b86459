"""Letting a failed job's other tasks end. Dask raises at once, and they would write to a store that is cleared away."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from typing import Any

from kmedist.errors import ClusterError

_LONGEST_WAIT, _PAUSE = 60.0, 0.05
# A task may be on its way from the scheduler to a worker during one look.
_QUIET_LOOKS = 2


class _Threads(ThreadPoolExecutor):
    """As in Dask's own pool, tasks see the caller's context."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return super().submit(copy_context().run, fn, *args, **kwargs)


@contextmanager
def settling_threads(count: int) -> Iterator[ThreadPoolExecutor]:
    """A pool for one job. Ctrl-C does not wait, since it leaves the store to be resumed."""
    pool = _Threads(count)
    try:
        yield pool
    except Exception:
        pool.shutdown(cancel_futures=True)
        raise
    finally:
        pool.shutdown(wait=False)


@contextmanager
def settling_cluster(client: Any, keys: list[Any]) -> Iterator[None]:
    """After a task's error, wait until the cluster has forgotten the keys, which must be this job's alone."""
    try:
        yield
    except ClusterError:
        raise
    except Exception:
        # Trouble while waiting must not hide the job's own error.
        with suppress(Exception):
            _wait_until_forgotten(client, keys)
        raise


def _wait_until_forgotten(client: Any, keys: list[Any]) -> None:
    def on_scheduler(dask_scheduler: Any) -> bool:
        return any(key in dask_scheduler.tasks for key in keys)

    def on_worker(dask_worker: Any) -> bool:
        return any(key in dask_worker.state.tasks for key in keys)

    deadline, quiet = time.monotonic() + _LONGEST_WAIT, 0
    while quiet < _QUIET_LOOKS and (left := deadline - time.monotonic()) > 0:
        time.sleep(_PAUSE)
        is_known = client.sync(client.run_on_scheduler, on_scheduler, callback_timeout=left) or any(
            client.sync(client.run, on_worker, on_error="ignore", callback_timeout=left).values()
        )
        quiet = 0 if is_known else quiet + 1
