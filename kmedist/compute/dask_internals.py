"""Every use of Dask's and distributed's internals, which an upgrade may change without notice.

tests/compute/test_dask_compat.py tries each on the installed version. ``distributed`` is slow to
import, so it is imported where it is used. Functions that run on the cluster are nested, so that
they are sent by value.
"""

import functools
import importlib.util
import inspect
import runpy
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import dask
import dask.array as da
import dask.base
import dask.core
import dask.system
import dask.threaded
from dask.task_spec import Task

if TYPE_CHECKING:
    from distributed import Client, Security, Worker


class WorkerInfo(NamedTuple):
    """What the scheduler knows of a worker. ``memory_limit`` is 0 if it has none."""

    threads: int
    memory_limit: int


# This machine


def cpu_count() -> int:
    """Count the cores that this process may use, within any container's quota."""
    return dask.system.CPU_COUNT


@functools.cache
def memory_limit() -> int:
    """Give the bytes that this process may use, within any container's quota."""
    # The file stands alone, so a job without a cluster need not import its package.
    package = importlib.util.find_spec("distributed")
    assert package is not None
    assert package.origin is not None
    return runpy.run_path(str(Path(package.origin).with_name("system.py")))["MEMORY_LIMIT"]


# Graphs and local schedulers


def block_keys(array: da.Array) -> list[Any]:
    """List the keys of an array's blocks, row by row."""
    return list(dask.core.flatten(array.__dask_keys__()))


def task_functions(array: da.Array) -> Iterator[Callable[..., Any]]:
    """Yield the functions of an array's explicit tasks. Dask's lazy layers are not expanded."""
    for layer in array.dask.layers.values():
        if layer.is_materialized():
            yield from (task.func for task in layer.values() if isinstance(task, Task))


def local_scheduler() -> Callable[..., Any]:
    """Give the ``get`` function that Dask is set to use: by default, that of its threads."""
    # Dask would import ``distributed`` to look for a client, though there can be none yet.
    if "distributed" not in sys.modules and not dask.config.get("scheduler", None):
        return dask.threaded.get
    return dask.base.get_scheduler() or dask.threaded.get


def after_each_task(callback: Callable[[Hashable], None]) -> list[tuple[Any, ...]]:
    """Make the ``callbacks`` by which a local scheduler reports each finished task's key."""

    def posttask(key: Hashable, *_: object) -> None:
        callback(key)

    return [(None, None, None, posttask, None)]


# The client


def default_client() -> "Client | None":
    """Give the client that Dask is set to use, if there is one."""
    if "distributed" not in sys.modules:
        return None
    from distributed import Client

    get = dask.base.get_scheduler()
    owner = get.__self__ if inspect.ismethod(get) else None
    return owner if isinstance(owner, Client) else None


def open_client(address: str, timeout: float, security: "Security | None") -> "Client":
    """Open a client. One that fails to start is closed, or it would stay Dask's default."""
    from distributed import Client

    client = Client.__new__(Client)
    try:
        client.__init__(address, timeout=timeout, security=security)
    except Exception:
        with suppress(Exception):
            client.close()
        raise
    return client


def session_id(client: "Client") -> str:
    """Name a client's hold on data. A restart keeps the client's id, but none of the data."""
    return f"{client.id}-{client.generation}"


def knows_scheme(scheme: str) -> bool:
    """Tell whether Dask can connect to addresses that begin with ``scheme://``."""
    from distributed.comm.registry import backends

    return scheme in backends


def is_closed_connection(error: BaseException | None) -> bool:
    from distributed.comm import CommClosedError

    return isinstance(error, CommClosedError)


def is_cancellation(error: BaseException) -> bool:
    """Tell whether a future was cancelled, as they all are when the scheduler is lost."""
    from distributed.client import FutureCancelledError

    return isinstance(error, FutureCancelledError)


def allowing_large_graphs() -> AbstractContextManager[object]:
    """Silence the warning about graphs that hold much data."""
    return dask.config.set({"distributed.admin.large-graph-warning-threshold": "2GB"})


def local_worker_settings(environment: Mapping[str, object], buffer: str) -> dict[str, object]:
    """Make Dask's settings for new workers: their environment, shuffle buffers and no profiler."""
    settings = {
        f"distributed.nanny.pre-spawn-environ.{name}": value for name, value in environment.items()
    }
    return settings | {
        "distributed.p2p.comm.buffer": buffer,
        "distributed.p2p.storage.buffer": buffer,
        "distributed.worker.profile.enabled": False,
    }


# The scheduler


def scheduler_address(client: "Client") -> str:
    return client.scheduler.address


def ping_scheduler(client: "Client", timeout: float) -> bool:
    """Tell whether the scheduler answers. A lost connection may also raise."""
    return bool(client.sync(client.scheduler.identity, callback_timeout=timeout))


def workers_of(client: "Client") -> list[WorkerInfo]:
    workers = client.scheduler_info(n_workers=-1)["workers"].values()
    return [WorkerInfo(worker["nthreads"], worker["memory_limit"] or 0) for worker in workers]


def holders_of(client: "Client", keys: Sequence[Hashable]) -> dict[Hashable, list[str]]:
    """Find the addresses of the workers that hold each key's result."""
    return client.sync(client.scheduler.who_has, keys=keys)


def worker_statuses(client: "Client") -> list[str]:
    """Ask the scheduler for each worker's status, such as "running" or "paused"."""
    workers = client.sync(client.scheduler.identity, n_workers=-1)["workers"].values()
    return [worker.get("status", "running") for worker in workers]


def is_adaptive(client: "Client") -> bool:
    """Tell whether the cluster scales itself: something has asked how many workers it wants."""

    def was_asked(dask_scheduler: Any) -> bool:
        return "adaptive_target" in dask_scheduler.counters["op"].components[0]

    return client.run_on_scheduler(was_asked)


def knows_any_task(
    client: "Client", keys: Sequence[Hashable], timeout: float, on_workers: bool = True
) -> bool:
    """Tell whether the scheduler, or with ``on_workers`` a worker, has any of the tasks."""

    def on_scheduler(dask_scheduler: Any) -> bool:
        return any(key in dask_scheduler.tasks for key in keys)

    def on_worker(dask_worker: "Worker") -> bool:
        return any(key in dask_worker.state.tasks for key in keys)

    if client.sync(client.run_on_scheduler, on_scheduler, callback_timeout=timeout):
        return True
    if not on_workers:
        return False
    answers = client.sync(client.run, on_worker, on_error="ignore", callback_timeout=timeout)
    return any(answers.values())


# Within a worker


def worker_info(worker: "Worker") -> WorkerInfo:
    return WorkerInfo(worker.state.nthreads, worker.memory_manager.memory_limit or 0)


def worker_memory_in_use(worker: "Worker") -> int:
    return worker.monitor.get_process_memory()
