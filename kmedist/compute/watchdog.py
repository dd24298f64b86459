"""Noticing that a cluster has lost its workers or is stuck, where Dask would wait for ever."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import dask
from dask.utils import parse_timedelta

from kmedist.compute import dask_internals
from kmedist.errors import ClusterError, ClusterUnavailableError, KmedistError

if TYPE_CHECKING:
    from distributed import Client, Future

# How many times the workers' statuses are looked at within the patience.
_LOOKS = 20
_SECONDS_BETWEEN_ROLL_CALLS = 0.5


def patience() -> float:
    """The seconds to wait for a cluster with no running worker: Dask's ``kmedist.patience``."""
    return parse_timedelta(dask.config.get("kmedist.patience", "10 minutes"))


@contextmanager
def watched(
    client: "Client", futures: list["Future"], on_turnover: Callable[[], None]
) -> Iterator[None]:
    """Cancel the futures, with an error that says why, once no worker has run for too long.

    Another thread calls ``on_turnover`` each time that all the workers have gone, at once or one
    after another. If that raises a KmedistError, the futures are cancelled with it too.
    """
    seconds = patience()
    done = threading.Event()
    errors: list[KmedistError] = []

    def watch() -> None:
        last_running = last_look = time.monotonic()
        veterans: set[str] = set()
        while not done.wait(min(_SECONDS_BETWEEN_ROLL_CALLS, seconds / _LOOKS)):
            present = set(client.nthreads())
            if veterans and not veterans & present and not done.is_set():
                on_turnover()
            veterans = veterans & present or present
            if time.monotonic() - last_look >= seconds / _LOOKS:
                last_look = time.monotonic()
                statuses = dask_internals.worker_statuses(client)
                if "running" in statuses:
                    last_running = last_look
                elif last_look - last_running > seconds:
                    raise _stalled(len(statuses), seconds)

    def watch_or_cancel() -> None:
        # A lost connection shows in the futures themselves.
        with suppress(Exception):
            try:
                watch()
            except KmedistError as error:
                errors.append(error)
                client.cancel(futures)

    threading.Thread(target=watch_or_cancel, daemon=True).start()
    try:
        yield
    except BaseException as error:
        if errors:
            raise errors[0] from error
        raise
    finally:
        done.set()


def _stalled(n_workers: int, seconds: float) -> KmedistError:
    if n_workers:
        return ClusterError(
            f"Every worker has been paused for {seconds:g} s, since its memory is full. "
            "Give each more memory or fewer threads, and run the job again."
        )
    return ClusterUnavailableError(
        f"The cluster has had no worker for {seconds:g} s. Start some, and run the job again."
    )
