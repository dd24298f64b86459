"""Giving up on a cluster that can make no progress. Dask itself would wait for ever."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import dask
from dask.utils import parse_timedelta

from kmedist.cluster import _compat
from kmedist.errors import ClusterError, ClusterUnavailableError, KmedistError

if TYPE_CHECKING:
    from distributed import Client, Future

# How many times the workers are looked at within the patience.
_LOOKS = 20


def patience() -> float:
    """The seconds to wait for a cluster with no running worker: Dask's ``kmedist.patience``."""
    return parse_timedelta(dask.config.get("kmedist.patience", "10 minutes"))


@contextmanager
def watched(client: "Client", futures: list["Future"]) -> Iterator[None]:
    """Cancel the futures, with an error that says why, once no worker has run for too long."""
    seconds = patience()
    done = threading.Event()
    errors: list[KmedistError] = []

    def watch() -> None:
        last_seen = time.monotonic()
        # A lost connection shows in the futures themselves.
        with suppress(Exception):
            while not done.wait(seconds / _LOOKS):
                statuses = _compat.worker_statuses(client)
                if "running" in statuses:
                    last_seen = time.monotonic()
                elif time.monotonic() - last_seen > seconds:
                    errors.append(_stalled(len(statuses), seconds))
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
