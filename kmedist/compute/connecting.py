"""Starting a local cluster or joining a running one, and checking that it can do the work."""

import importlib
import json
import logging
import os
import ssl
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import dask
from dask.utils import parse_bytes

from kmedist.compute import dask_internals
from kmedist.compute.execution import LOST, prepare
from kmedist.compute.preflight import check_versions
from kmedist.compute.recovery import patience
from kmedist.errors import (
    ClusterError,
    ClusterUnavailableError,
    KmedistError,
    OptionError,
    check_integer,
)
from kmedist.typing import PathLike

if TYPE_CHECKING:
    from distributed import Client, LocalCluster, Security

_CONNECT_SECONDS = 10
_ENCRYPTED = ("tls://", "wss://", "gateway://")
_MIN_MEMORY = 400 * 10**6
# With Dask's own setting glibc maps every temporary array afresh, and page faults take a third
# of the time.
_MALLOC = {
    "MALLOC_TRIM_THRESHOLD_": 2**26,
    "MALLOC_MMAP_THRESHOLD_": 2**25,
    "ARROW_DEFAULT_MEMORY_POOL": "system",
}
# Dask's own buffers would fill a small worker.
_SHUFFLE_BUFFER = "32MiB"


@contextmanager
def connect(
    address: PathLike | None = None,
    *,
    workers: int | None = None,
    memory: str | int | None = None,
    security: "Security | None" = None,
) -> Iterator["Client"]:
    """Run the jobs inside a ``with`` block on a Dask cluster. Yields a checked
    ``distributed.Client``.

    Parameters
    ----------
    address : str, optional
        A running scheduler, such as ``"tls://host:8786"``, or its scheduler file. By default,
        Dask's configured ``scheduler-address``; and without that a LocalCluster is started on
        loopback, and closed at the end.
    workers : int, optional
        How many one-thread workers to start (default: one per core). With an address: how many to
        wait for.
    memory : str or int, optional
        The memory limit of each local worker, such as ``"1GB"``.
    security : distributed.Security, optional
        For a ``tls://``, ``wss://`` or ``gateway://`` address. By default, the certificates in
        Dask's configuration.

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
            cluster = stack.enter_context(_local_cluster(workers, memory))
            client = stack.enter_context(Client(cluster))
        else:
            if _is_scheduler_file(address):
                address = _read_address(address)
            client = stack.enter_context(_join(address, security))
        try:
            if address is not None:
                check_versions(client)
                _wait_for_workers(client, workers)
            prepare(client)
            yield client
        except Exception as error:
            # Whichever call meets a lost scheduler first fails in its own way.
            if isinstance(error, KmedistError) or _scheduler_answers(client):
                raise
            raise ClusterUnavailableError(LOST) from error


def _is_scheduler_file(address: str) -> bool:
    return "://" not in address and (address.endswith(".json") or os.path.isfile(address))


def _read_address(path: str) -> str:
    """Read the address in a scheduler file, waiting for it if the scheduler is starting."""
    deadline = time.monotonic() + _CONNECT_SECONDS
    while True:
        try:
            return json.loads(Path(path).read_text())["address"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            if time.monotonic() > deadline:
                raise ClusterUnavailableError(
                    f"{path} gave no scheduler's address within {_CONNECT_SECONDS} s. "
                    "Check the path, and that `dask scheduler --scheduler-file` is running."
                ) from error
            time.sleep(0.1)


def _join(address: str, security: "Security | None") -> "Client":
    """Open a client of a running scheduler."""
    if security is not None and not address.startswith(_ENCRYPTED):
        raise OptionError(
            f"TLS settings were given, but {address} is not encrypted. Use its tls:// address."
        )
    if address.startswith("gateway://"):
        _register_gateway()
    try:
        return dask_internals.open_client(address, _CONNECT_SECONDS, security)
    except (OSError, TypeError, RuntimeError, ValueError) as error:
        raise _connection_error(address, error) from error


def _connection_error(address: str, error: Exception) -> KmedistError:
    """Say why a client failed to start, and what to do."""
    is_tls = address.startswith(_ENCRYPTED)
    causes = [cause for cause in (error, error.__cause__) if cause is not None]
    certificate_errors = (ssl.SSLError, FileNotFoundError, TypeError)
    if is_tls and any(isinstance(cause, certificate_errors) for cause in causes):
        return ClusterError(
            f"No TLS connection could be made to {address} ({causes[-1]}). Give a certificate and "
            "key that the cluster's authority signed, with --tls-ca-file, --tls-cert and --tls-key "
            "or in Dask's configuration."
        )
    if isinstance(error, OSError):
        state = "running and accepts this certificate" if is_tls else "running"
        return ClusterUnavailableError(
            f"No scheduler answered at {address} within {_CONNECT_SECONDS} s. "
            f"Check the address, and that `dask scheduler` is {state}."
        )
    return OptionError(f"Cannot use {address!r}, which should be like tls://host:8786 ({error}).")


def _register_gateway() -> None:
    """Import dask-gateway, which teaches Dask its gateway:// addresses."""
    if not dask_internals.knows_scheme("gateway"):
        try:
            importlib.import_module("dask_gateway")
        except ImportError as error:
            raise OptionError(
                "A gateway:// address needs dask-gateway. Run `pip install dask-gateway`."
            ) from error


def _scheduler_answers(client: "Client") -> bool:
    try:
        return client.status == "running" and dask_internals.ping_scheduler(
            client, _CONNECT_SECONDS
        )
    except Exception:
        return False


def _memory_limit(memory: str | int | None) -> str | int:
    """Check a local worker's memory limit, and give it as Dask takes it."""
    if memory is None:
        return "auto"
    try:
        limit = parse_bytes(memory)
    except ValueError as error:
        raise OptionError(f"memory must be a size such as '2GB', not {memory!r}.") from error
    if limit < _MIN_MEMORY:
        raise OptionError(
            f"A worker needs at least 400MB of memory, not {memory!r}. Give a size such as '2GB'."
        )
    return limit


def _local_cluster(workers: int | None, memory: str | int | None) -> "LocalCluster":
    """Start one-thread workers that listen on loopback only."""
    from distributed import LocalCluster

    limit = _memory_limit(memory)
    with dask.config.set(dask_internals.local_worker_settings(_MALLOC, _SHUFFLE_BUFFER)):
        return LocalCluster(
            n_workers=workers or dask_internals.cpu_count(),
            threads_per_worker=1,
            memory_limit=limit,
            # Left to itself, Dask serves its dashboards on every interface.
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            # Ctrl-C reaches the whole process group, but the client should close the workers.
            preload=["import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)"],
            silence_logs=logging.CRITICAL,
        )


def _wait_for_workers(client: "Client", wanted: int | None) -> None:
    """Wait until the cluster has the wanted number of workers, or else one.

    The wait is long for whoever names a number, as in a batch queue, and for an adaptive cluster.
    """
    address = dask_internals.scheduler_address(client)
    count = wanted or 1
    if len(client.nthreads()) >= count:
        return
    began = time.monotonic()
    # An adaptive cluster starts no worker until there is a task.
    demand = client.submit(abs, 0, pure=False)
    try:
        while True:
            is_adaptive = dask_internals.is_adaptive(client)
            if is_adaptive:
                # Further workers come only with the job's own tasks.
                count = 1
            if len(client.nthreads()) >= count:
                return
            expects_wait = wanted is not None or is_adaptive or address.startswith("gateway://")
            seconds = patience() if expects_wait else _CONNECT_SECONDS
            if time.monotonic() - began > seconds:
                raise ClusterUnavailableError(
                    f"Fewer than {count} worker(s) joined {address} within {seconds:g} s. "
                    f"Start them with `dask worker {address}`; "
                    "to wait longer, give their number (--workers)."
                )
            time.sleep(0.2)
    finally:
        demand.release()
