"""Running graphs: on the active client if there is one, otherwise on Dask's threads."""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import copy_context
from typing import TYPE_CHECKING, Any

import dask
import dask.array as da
import dask.threaded
import numpy as np
from dask.task_spec import DataNode, Task

from kmedist.compute import dask_internals, progress
from kmedist.compute.bundles import bundle_tasks
from kmedist.compute.dry_run import stop_if_long
from kmedist.compute.graphs import (
    Graph,
    Key,
    add_task,
    add_value,
    graph_of,
    needed_for,
    unique_name,
)
from kmedist.compute.preflight import check_versions, check_visible
from kmedist.compute.progress import StageLike, as_stage
from kmedist.compute.recovery import (
    TASK_INPUT,
    gather,
    wait_until_forgotten,
    with_lost_blocks_rebuilt,
)
from kmedist.compute.storage_faults import passing_faults
from kmedist.errors import ClusterError, ClusterUnavailableError

if TYPE_CHECKING:
    from distributed import Client, Worker
    from threadpoolctl import ThreadpoolController

LOST = "The connection to the scheduler was lost. Run the job again once it is back."
_WAVE_KEYS = 8192
# How much more than its share of a graph a wave may need.
_WAVE_OVERLAP = 1.2
# So few are not bundled, since asking for the cluster's threads would slow a solver's rounds.
_FEW_KEYS = 8
# A graph of more tasks and values than this always goes to a scheduler.
_MAX_CHAIN_NODES = 32
_PREPARED: "weakref.WeakSet[Client]" = weakref.WeakSet()


def active_client() -> "Client | None":
    """Give the ``distributed.Client`` that a job would use now, or None.

    A job within a worker's task stays in its thread, or it could wait for ever for a free one.
    """
    return dask_internals.default_client() if current_worker() is None else None


def current_worker() -> "Worker | None":
    """Give the worker whose task this code is running in, or None."""
    try:
        return sys.modules["distributed"].get_worker()
    except (KeyError, ValueError):
        return None


def local_threads() -> int:
    """Count the threads that run a graph when there is no cluster."""
    return dask.config.get("num_workers", None) or dask_internals.cpu_count()


@functools.cache
def _thread_pools() -> "ThreadpoolController":
    import scipy.linalg  # noqa: F401  Loads SciPy's own BLAS, so that the controller finds it.
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def one_blas_thread() -> AbstractContextManager[object]:
    """Keep BLAS to one thread, for the length of a ``with`` block.

    BLAS threads inside Dask's threads cost up to tenfold, and their number changes the rounding.
    """
    return _thread_pools().limit(limits=1, user_api="blas")


def run_graph(
    graph: Graph, keys: Sequence[Key], stage: StageLike = None, *, writes: bool = False
) -> list[Any]:
    """Compute the keys and return their values.

    If the tasks are ``writes``, their values are None, and an error is raised only once those
    under way have ended.
    """
    keys = list(keys)
    if not keys:
        return []
    stage = as_stage(stage)
    client = active_client()
    graph = with_lost_blocks_rebuilt(graph, client)
    stop_if_long(graph, keys, stage)
    if client is None:
        return _run_here(graph, keys, stage.label, writes)
    bundles = _bundle_for(client, graph, keys)
    if bundles is None:
        return _run_on_cluster(client, graph, keys, stage.label, writes)
    bundle_results = _run_on_cluster(client, *bundles, stage.label, writes)
    if writes:
        return [None] * len(keys)
    return [result for results in bundle_results for result in results]


def run_in_waves(graph: Graph, keys: list[Key], stage: StageLike) -> None:
    """Run tasks for their effects, in parts, since a scheduler stalls on hundreds of thousands.

    Keys end in a block's index. Tasks that depend on one another, as in a shuffle, run together.
    """
    stage = as_stage(stage)
    client = active_client()
    graph = with_lost_blocks_rebuilt(graph, client)
    stop_if_long(graph, keys, stage)
    keys = sorted(keys, key=lambda key: key[1:])
    if client is not None:
        graph, keys = _bundle_for(client, graph, keys) or (graph, keys)
    if not splits_into_waves(graph, keys, _WAVE_KEYS):
        run_graph(graph, keys, stage, writes=True)
        return
    starts = range(0, len(keys), _WAVE_KEYS)
    for number, start in enumerate(starts, 1):
        label = f"{stage.label}, part {number} of {len(starts)}"
        run_graph(graph, keys[start : start + _WAVE_KEYS], label, writes=True)


def run_jobs(jobs: Sequence[Callable[..., Any]], stage: StageLike, *shared: object) -> list[Any]:
    """Return ``job(*shared)`` for each job, computed as a task of its own."""
    graph: Graph = {}
    inputs = [add_value(graph, unique_name("shared"), value) for value in shared]
    name = unique_name("job")
    keys = [add_task(graph, (name, i), job, *inputs) for i, job in enumerate(jobs)]
    return run_graph(graph, keys, stage)


def run_each(function: Callable[..., Any], array: da.Array, stage: StageLike = None) -> list[Any]:
    """Return ``function(block)`` for every block of an array, in order."""
    graph = graph_of(array)
    name = unique_name("each")
    blocks = dask_internals.block_keys(array)
    keys = [add_task(graph, (name, i), function, block) for i, block in enumerate(blocks)]
    return run_graph(graph, keys, stage)


def compute(array: np.ndarray | da.Array | None, stage: StageLike = None) -> np.ndarray:
    """Compute a Dask array as a NumPy array. Return anything else as it is."""
    if not isinstance(array, da.Array):
        return array  # type: ignore[return-value]
    keys = dask_internals.block_keys(array)
    blocks = dict(zip(keys, run_graph(graph_of(array), keys, stage), strict=True))

    def arrange(layout: list[Any] | Key) -> list[Any] | np.ndarray:
        if isinstance(layout, list):
            return [arrange(part) for part in layout]
        return blocks[layout]

    return np.block(arrange(array.__dask_keys__()))


def prepare(client: "Client") -> None:
    """Check a cluster's versions and set up its workers, once for each client, whoever made it."""
    if client not in _PREPARED:
        from kmedist.compute.worker_plugin import MemoryTrimPlugin

        check_versions(client)
        # A worker may die meanwhile. The scheduler still gives the plugin to those that come.
        with suppress(OSError):
            client.register_plugin(MemoryTrimPlugin())
        _PREPARED.add(client)


def require_visible(url: str) -> None:
    """Refuse a path or URL that some worker cannot see. Without a cluster, do nothing."""
    client = active_client()
    if client is not None:
        with cluster_errors():
            check_visible(client, url)


def _run_here(graph: Graph, keys: list[Key], label: str | None, writes: bool) -> list[Any]:
    """Compute the keys in this process."""
    graph = needed_for(graph, keys)
    get = dask_internals.local_scheduler() if current_worker() is None else dask.get
    wanted = set(keys)
    with progress.stage(label, len(wanted)) as advance, one_blas_thread(), ExitStack() as stack:

        def count_result(key: Key) -> None:
            if key in wanted:
                advance()

        if get is dask.threaded.get and len(keys) == 1 and _is_short_chain(graph):
            with passing_faults(TASK_INPUT):
                result = _evaluate(graph, keys[0])
            advance()
            return [result]
        if writes and get is dask.threaded.get:
            pool = stack.enter_context(_settling_threads(local_threads()))
            get = functools.partial(get, pool=pool)
        callbacks = dask_internals.after_each_task(count_result)
        with passing_faults(TASK_INPUT):
            return list(get(graph, keys, callbacks=callbacks))


def _is_short_chain(graph: Graph) -> bool:
    """Tell whether a graph is a few tasks in a row, which threads could only slow down."""
    if len(graph) > _MAX_CHAIN_NODES:
        return False
    tasks = {key: node for key, node in graph.items() if not isinstance(node, DataNode)}
    return all(
        isinstance(task, Task) and len(task.dependencies & tasks.keys()) <= 1
        for task in tasks.values()
    )


def _evaluate(graph: Graph, key: Key) -> Any:
    node = graph[key]
    return node({needed: _evaluate(graph, needed) for needed in node.dependencies})


def _run_on_cluster(
    client: "Client", graph: Graph, keys: list[Key], label: str | None, writes: bool
) -> list[Any]:
    settling = _settling_cluster(client, keys) if writes else nullcontext()
    with settling, cluster_errors(), progress.stage(label, len(set(keys))) as advance:
        prepare(client)
        return gather(client, graph, keys, advance, writes)


def _bundle_for(client: "Client", graph: Graph, keys: list[Key]) -> tuple[Graph, list[Key]] | None:
    """Pack the work into fewer tasks for a cluster. Return None if that is not worth it."""
    if len(keys) <= _FEW_KEYS:
        return None
    with cluster_errors():
        threads = sum(client.nthreads().values())
    return bundle_tasks(graph, keys, max(1, threads))


def splits_into_waves(graph: Graph, keys: Sequence[Key], length: int) -> bool:
    """Tell whether the keys can be computed in separate runs, or *waves*, of ``length``.

    They must be more than one wave, and a wave must need only its share of the graph, which it does
    not in a shuffle.
    """
    if len(keys) <= length:
        return False
    share = len(graph) * length / len(keys)
    return len(needed_for(graph, keys[:length])) <= _WAVE_OVERLAP * share


@contextmanager
def cluster_errors() -> Iterator[None]:
    """Raise the loss of the scheduler as an error that names the remedy."""
    try:
        yield
    except Exception as error:
        if dask_internals.is_closed_connection(error) or dask_internals.is_cancellation(error):
            raise ClusterUnavailableError(LOST) from error
        raise


# Dask raises at the first failure, while other tasks would go on writing to a store that is being
# cleared away. So a job that writes lets them end first.


class _ContextPool(ThreadPoolExecutor):
    """A pool whose tasks see the caller's context, as those of Dask's own pool do."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return super().submit(copy_context().run, fn, *args, **kwargs)


@contextmanager
def _settling_threads(count: int) -> Iterator[ThreadPoolExecutor]:
    """Open a pool for one job, which after an error waits for the tasks that are under way.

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
def _settling_cluster(client: "Client", keys: list[Key]) -> Iterator[None]:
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
