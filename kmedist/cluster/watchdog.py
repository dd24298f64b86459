"""Giving up on a cluster that can make no progress. Dask itself would wait for ever."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import dask
from dask.utils import parse_timedelta

from kmedist.errors import ClusterError, ClusterUnavailableError, KmedistError

_LOOKS = 20


def patience() -> float:
    return parse_timedelta(dask.config.get("kmedist.patience", "10 minutes"))


@contextmanager
def watched(client: Any, futures: list[Any]) -> Iterator[None]:
    """Cancel the futures, with an error that says why, once no worker has been running for ``kmedist.patience``."""
    seconds = patience()
    done, errors = threading.Event(), list[KmedistError]()

    def watch() -> None:
        last_seen = time.monotonic()
        # A lost connection shows in the futures themselves.
        with suppress(Exception):
            while not done.wait(seconds / _LOOKS):
                workers = client.sync(client.scheduler.identity, n_workers=-1)["workers"].values()
                if any(worker.get("status", "running") == "running" for worker in workers):
                    last_seen = time.monotonic()
                elif time.monotonic() - last_seen > seconds:
                    errors.append(_stalled(len(workers), seconds))
                    client.cancel(futures)
                    return

    threading.Thread(target=watch, daemon=True).start()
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
