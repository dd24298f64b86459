"""Starting a local cluster or joining a running one, and checking that it can do the work."""

import importlib
import json
import logging
import os
import ssl
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import dask
from dask.system import CPU_COUNT
from dask.utils import parse_bytes

from kmedist.cluster.execution import LOST, prepare
from kmedist.cluster.preflight import check_versions
from kmedist.cluster.watchdog import patience
from kmedist.errors import (
    ClusterError,
    ClusterUnavailableError,
    KmedistError,
    OptionError,
    check_integer,
)

_CONNECT_SECONDS = 10
_ENCRYPTED = ("tls://", "wss://", "gateway://")
_LEAST_MEMORY = 400 * 10**6
# With Dask's own setting glibc maps every temporary array afresh, and page faults take a third of the time.
_MALLOC = {
    "MALLOC_TRIM_THRESHOLD_": 2**26,
    "MALLOC_MMAP_THRESHOLD_": 2**25,
    "ARROW_DEFAULT_MEMORY_POOL": "system",
}
# Dask's own would fill a small worker.
_SHUFFLE_BUFFERS = {
    "distributed.p2p.comm.buffer": "32MiB",
    "distributed.p2p.storage.buffer": "32MiB",
}


@contextmanager
def connect(
    address: Any = None,
    *,
    workers: int | None = None,
    memory: str | int | None = None,
    security: Any = None,
) -> Iterator[Any]:
    """Run the jobs inside a ``with`` block on a Dask cluster. Yields a checked ``distributed.Client``.

    Parameters
    ----------
    address : str, optional
        A running scheduler, such as ``"tls://host:8786"``, or its scheduler file. By default, Dask's configured
        ``scheduler-address``; and without that a LocalCluster is started on loopback, and closed at the end.
    workers : int, optional
        How many one-thread workers to start (default: one per core). With an address: how many to wait for.
    memory : str or int, optional
        The memory limit of each local worker, such as ``"1GB"``.
    security : distributed.Security, optional
        For a ``tls://``, ``wss://`` or ``gateway://`` address. By default, the certificates in Dask's configuration.

    Examples
    --------
    >>> with connect(workers=2, memory="1GB"):  # doctest: +SKIP
    ...     model.fit(bags)
    """
    from distributed import Client

    if workers is not None:
        check_integer("workers", workers)
    address = dask.config.get("scheduler-address", None) if address is None else os.fspath(address)
    if address is not None and memory is not None:
        raise OptionError(
            "memory applies to a local cluster only. Set it with `dask worker --memory-limit`."
        )
    if address is None and security is not None:
        raise OptionError(
            "TLS settings are for a running scheduler. Give its address too (--scheduler)."
        )
    with ExitStack() as stack:
        if address is None:
            client = stack.enter_context(
                Client(stack.enter_context(_local_cluster(workers, memory)))
            )
        else:
            client = stack.enter_context(
                _joined(_from_file(address) if _is_file(address) else address, security)
            )
        try:
            if address is not None:
                check_versions(client)
                _wait_for_workers(client, workers)
            prepare(client)
            yield client
        except Exception as error:
            # Whichever call meets a lost scheduler first fails in its own way.
            if isinstance(error, KmedistError) or _answers(client):
                raise
            raise ClusterUnavailableError(LOST) from error


def _is_file(address: str) -> bool:
    return "://" not in address and (address.endswith(".json") or os.path.isfile(address))


def _from_file(path: str) -> str:
    """The scheduler may be about to write it."""
    deadline = time.monotonic() + _CONNECT_SECONDS
    while True:
        try:
            return json.loads(Path(path).read_text())["address"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            if time.monotonic() > deadline:
                raise ClusterUnavailableError(
                    f"{path} gave no scheduler's address within {_CONNECT_SECONDS} s. Check the path, and that "
                    "`dask scheduler --scheduler-file` is running."
                ) from error
            time.sleep(0.1)


def _joined(address: str, security: Any) -> Any:
    from distributed import Client

    is_tls = address.startswith(_ENCRYPTED)
    if security is not None and not is_tls:
        raise OptionError(
            f"TLS settings were given, but {address} is not encrypted. Use its tls:// address."
        )
    if address.startswith("gateway://"):
        _register_gateway()
    client = Client.__new__(Client)
    try:
        client.__init__(address, timeout=_CONNECT_SECONDS, security=security)
        return client
    except (OSError, TypeError, RuntimeError, ValueError) as error:
        # A client that failed to start would otherwise stay Dask's default.
        with suppress(Exception):
            client.close()
        causes = [each for each in (error, error.__cause__) if each is not None]
        if is_tls and any(
            isinstance(each, ssl.SSLError | FileNotFoundError | TypeError) for each in causes
        ):
            raise ClusterError(
                f"No TLS connection could be made to {address} ({causes[-1]}). Give a certificate and key that the "
                "cluster's authority signed, with --tls-ca-file, --tls-cert and --tls-key or in Dask's configuration."
            ) from error
        if isinstance(error, OSError):
            raise ClusterUnavailableError(
                f"No scheduler answered at {address} within {_CONNECT_SECONDS} s. Check the address, and that "
                f"`dask scheduler` is running{' and accepts this certificate' * is_tls}."
            ) from error
        raise OptionError(
            f"Cannot use {address!r}, which should be like tls://host:8786 ({error})."
        ) from error


def _register_gateway() -> None:
    """Dask learns of gateway:// addresses only when dask-gateway is imported."""
    from distributed.comm.registry import backends

    if "gateway" not in backends:
        try:
            importlib.import_module("dask_gateway")
        except ImportError as error:
            raise OptionError(
                "A gateway:// address needs dask-gateway. Run `pip install dask-gateway`."
            ) from error


def _answers(client: Any) -> bool:
    try:
        return client.status == "running" and bool(
            client.sync(client.scheduler.identity, callback_timeout=_CONNECT_SECONDS)
        )
    except Exception:
        return False


def _local_cluster(workers: int | None, memory: str | int | None) -> Any:
    from distributed import LocalCluster

    try:
        limit = "auto" if memory is None else parse_bytes(memory)
    except ValueError as error:
        raise OptionError(f"memory must be a size such as '2GB', not {memory!r}.") from error
    if not isinstance(limit, str) and limit < _LEAST_MEMORY:
        raise OptionError(
            f"A worker needs at least 400MB of memory, not {memory!r}. Give a size such as '2GB'."
        )
    settings = {
        f"distributed.nanny.pre-spawn-environ.{name}": value for name, value in _MALLOC.items()
    }
    with dask.config.set(
        settings | _SHUFFLE_BUFFERS | {"distributed.worker.profile.enabled": False}
    ):
        return LocalCluster(
            n_workers=workers or CPU_COUNT,
            threads_per_worker=1,
            memory_limit=limit,
            # Left to itself, Dask serves its dashboards on every interface.
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            # Ctrl-C reaches the whole process group, and it is the client that should close the workers.
            preload=["import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)"],
            silence_logs=logging.CRITICAL,
        )


def _wait_for_workers(client: Any, wanted: int | None) -> None:
    """Whoever names a number expects a wait, as in a batch queue. So does the user of an adaptive cluster."""
    address = client.scheduler.address
    count = wanted or 1
    if len(client.nthreads()) >= count:
        return
    began = time.monotonic()
    # An adaptive cluster starts no worker until there is a task.
    demand = client.submit(abs, 0, pure=False)
    try:
        while True:
            is_adaptive = _is_adaptive(client)
            # Further workers come only with the job's own tasks.
            count = 1 if is_adaptive else count
            if len(client.nthreads()) >= count:
                return
            expects_wait = wanted is not None or is_adaptive or address.startswith("gateway://")
            seconds = patience() if expects_wait else _CONNECT_SECONDS
            if time.monotonic() - began > seconds:
                raise ClusterUnavailableError(
                    f"Fewer than {count} worker(s) joined {address} within {seconds:g} s. "
                    f"Start them with `dask worker {address}`; to wait longer, give their number (--workers)."
                )
            time.sleep(0.2)
    finally:
        demand.release()


def _is_adaptive(client: Any) -> bool:
    """Whether anything has asked the scheduler how many workers it wants."""

    def was_asked(dask_scheduler: Any) -> bool:
        return "adaptive_target" in dask_scheduler.counters["op"].components[0]

    return client.run_on_scheduler(was_asked)
