"""Starting a local cluster or joining a running one, and checking that it can do the work."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import dask
from dask.system import CPU_COUNT
from dask.utils import parse_bytes

from kmedist.errors import ClusterError, ClusterUnavailableError, OptionError, check_integer

_CONNECT_SECONDS = 10
_WORKER_WAIT_SECONDS = 60
_LEAST_MEMORY = 400 * 10**6
# With Dask's own setting glibc maps every temporary array afresh, and page faults take a third of the time.
_MALLOC = {"MALLOC_TRIM_THRESHOLD_": 2**26, "MALLOC_MMAP_THRESHOLD_": 2**25, "ARROW_DEFAULT_MEMORY_POOL": "system"}
# Dask's own would fill a small worker.
_SHUFFLE_BUFFERS = {"distributed.p2p.comm.buffer": "32MiB", "distributed.p2p.storage.buffer": "32MiB"}


@contextmanager
def connect(
    address: str | None = None, *, workers: int | None = None, memory: str | int | None = None
) -> Iterator[Any]:
    """Run the jobs inside a ``with`` block on a Dask cluster. Yields a checked ``distributed.Client``.

    Parameters
    ----------
    address : str, optional
        A running scheduler, such as ``"tcp://127.0.0.1:8786"``. Without it, a LocalCluster is
        started on loopback, and closed at the end.
    workers : int, optional
        How many one-thread workers to start (default: one per core). With an address: how many to wait for.
    memory : str or int, optional
        The memory limit of each local worker, such as ``"1GB"``.

    Examples
    --------
    >>> with connect(workers=2, memory="1GB"):  # doctest: +SKIP
    ...     model.fit(bags)
    """
    from distributed import Client

    if workers is not None:
        check_integer("workers", workers)
    if address is not None and memory is not None:
        raise OptionError("memory applies to a local cluster only. Set it with `dask worker --memory-limit`.")
    with ExitStack() as stack:
        if address is None:
            client = stack.enter_context(Client(stack.enter_context(_local_cluster(workers, memory))))
        else:
            try:
                client = stack.enter_context(Client(address, timeout=_CONNECT_SECONDS))
            except ValueError as error:
                raise OptionError(f"{address!r} is not an address such as tcp://host:8786 ({error}).") from error
            except OSError as error:
                raise ClusterUnavailableError(
                    f"No scheduler answered at {address} within {_CONNECT_SECONDS} s. "
                    "Check the address, and that `dask scheduler` is running."
                ) from error
            _check_cluster(client, workers or 1)
        yield client


def _local_cluster(workers: int | None, memory: str | int | None) -> Any:
    from distributed import LocalCluster

    try:
        limit = "auto" if memory is None else parse_bytes(memory)
    except ValueError as error:
        raise OptionError(f"memory must be a size such as '2GB', not {memory!r}.") from error
    if not isinstance(limit, str) and limit < _LEAST_MEMORY:
        raise OptionError(f"A worker needs at least 400MB of memory, not {memory!r}. Give a size such as '2GB'.")
    settings = {f"distributed.nanny.pre-spawn-environ.{name}": value for name, value in _MALLOC.items()}
    with dask.config.set(settings | _SHUFFLE_BUFFERS):
        return LocalCluster(
            n_workers=workers or CPU_COUNT,
            threads_per_worker=1,
            memory_limit=limit,
            # Left to itself, Dask serves its dashboards on every interface.
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            silence_logs=logging.CRITICAL,
        )


def _check_cluster(client: Any, workers: int) -> None:
    try:
        client.wait_for_workers(workers, timeout=_WORKER_WAIT_SECONDS)
    except TimeoutError as error:
        raise ClusterUnavailableError(
            f"Fewer than {workers} worker(s) joined {client.scheduler.address} within {_WORKER_WAIT_SECONDS} s. "
            f"Start them with `dask worker {client.scheduler.address}`."
        ) from error

    # A nested function is sent by value, so it also runs where kmedist is missing.
    def installed() -> str | None:
        try:
            return version("kmedist")
        except PackageNotFoundError:
            return None

    here = installed()
    for place, there in {"the scheduler": client.run_on_scheduler(installed), **client.run(installed)}.items():
        if there != here:
            raise ClusterError(
                f"kmedist is {f'version {there}' if there else 'not installed'} on {place}, but version {here} "
                "here. Install the same version on the scheduler and on every worker."
            )
