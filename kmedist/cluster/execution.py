"""Running graphs: on the active client if there is one, otherwise on Dask's threads."""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import dask
import dask.array as da
import dask.threaded
import numpy as np
from dask.base import get_scheduler
from dask.core import flatten
from dask.optimization import cull
from dask.system import CPU_COUNT

from kmedist.cluster import progress
from kmedist.cluster.bundles import bundled
from kmedist.cluster.dry_run import stop_if_long
from kmedist.cluster.faults import settling_cluster, settling_threads
from kmedist.cluster.graphs import Graph, add_task, add_value, array_of, graph_of, unique_name
from kmedist.cluster.lost_blocks import with_lost_blocks_rebuilt
from kmedist.cluster.preflight import check_versions, check_visible
from kmedist.cluster.stage import StageLike, as_stage
from kmedist.cluster.storage_faults import passing_faults
from kmedist.cluster.watchdog import watched
from kmedist.errors import ClusterError, ClusterUnavailableError

if TYPE_CHECKING:
    from distributed import Future

_WAVE_KEYS, _FEW_KEYS = 8192, 8
LOST = "The connection to the scheduler was lost. Run the job again once it is back."
# Tasks of the caller's own Dask arrays and frames read storage too.
_TASK_INPUT = "the input of a task"
_PREPARED: "weakref.WeakSet[Any]" = weakref.WeakSet()


def active_client() -> Any:
    """The ``distributed.Client`` that Dask would use now, or None."""
    if "distributed" not in sys.modules or current_worker():
        return None
    from distributed import Client

    owner = getattr(get_scheduler(), "__self__", None)
    return owner if isinstance(owner, Client) else None


def current_worker() -> Any:
    """Set within a worker's task. A job there stays in its thread, or it could wait for ever for a free one."""
    try:
        return sys.modules["distributed"].get_worker()
    except (KeyError, ValueError):
        return None


def local_threads() -> int:
    return dask.config.get("num_workers", None) or CPU_COUNT


@functools.cache
def _thread_pools() -> Any:
    import scipy.linalg  # noqa: F401  Loads SciPy's own BLAS, so that the controller finds it.
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def one_blas_thread() -> AbstractContextManager[Any]:
    """BLAS threads inside Dask's threads cost up to tenfold, and their number changes the rounding."""
    return _thread_pools().limit(limits=1, user_api="blas")


def run(
    graph: Graph, keys: Sequence[Any], stage: StageLike = None, *, writes: bool = False
) -> list[Any]:
    """Compute the keys and return their values. If they are ``writes``, an error waits for those under way."""
    keys = list(keys)
    if not keys:
        return []
    graph = with_lost_blocks_rebuilt(graph, active_client())
    stop_if_long(graph, keys, as_stage(stage))
    if client := active_client():
        with _cluster_errors():
            packed = _bundled(client, graph, keys)
        graph, keys = packed or (graph, keys)
        with settling_cluster(client, keys) if writes else nullcontext(), _cluster_errors():
            results = client.gather(_submit(client, graph, keys, stage))
        return [result for part in results for result in part] if packed else results
    get, wanted = dask.get if current_worker() else get_scheduler() or dask.threaded.get, set(keys)
    with (
        progress.stage(as_stage(stage).label, len(wanted)) as advance,
        one_blas_thread(),
        ExitStack() as stack,
    ):
        if writes and get is dask.threaded.get:
            get = functools.partial(
                get, pool=stack.enter_context(settling_threads(local_threads()))
            )
        callbacks = [(None, None, None, lambda key, *_: key in wanted and advance(), None)]
        with passing_faults(_TASK_INPUT):
            return list(get(cull(graph, keys)[0], keys, callbacks=callbacks))


def _bundled(client: Any, graph: Graph, keys: list[Any]) -> tuple[Graph, list[Any]] | None:
    # Asking for the threads would slow a solver's rounds.
    return (
        bundled(graph, keys, max(1, sum(client.nthreads().values())))
        if len(keys) > _FEW_KEYS
        else None
    )


def run_in_waves(graph: Graph, keys: list[Any], stage: StageLike) -> None:
    """Run tasks for their effects, a part at a time, since a scheduler stalls on hundreds of thousands.

    Keys end in a block's index. Tasks that all depend on one another, as in a shuffle, run together.
    """
    graph = with_lost_blocks_rebuilt(graph, active_client())
    stop_if_long(graph, keys, as_stage(stage))
    stage = as_stage(stage).label
    keys = sorted(keys, key=lambda key: key[1:])
    if client := active_client():
        with _cluster_errors():
            graph, keys = _bundled(client, graph, keys) or (graph, keys)
    waves = [keys[start : start + _WAVE_KEYS] for start in range(0, len(keys), _WAVE_KEYS)]
    if len(waves) < 2 or len(cull(graph, waves[0])[0]) > len(graph) * 1.2 * _WAVE_KEYS / len(keys):
        waves = [keys]
    for number, wave in enumerate(waves, 1):
        run(
            graph,
            wave,
            stage if len(waves) == 1 else f"{stage}, part {number} of {len(waves)}",
            writes=True,
        )


def run_jobs(jobs: Sequence[Callable[..., Any]], stage: StageLike, *shared: Any) -> list[Any]:
    """``job(*shared)`` for each job, as a task of its own."""
    graph, name = Graph(), unique_name("job")
    inputs = [add_value(graph, unique_name("shared"), each) for each in shared]
    return run(
        graph, [add_task(graph, (name, i), job, *inputs) for i, job in enumerate(jobs)], stage
    )


def run_each(function: Callable[..., Any], array: da.Array, stage: StageLike = None) -> list[Any]:
    """``function`` of every block of an array, in order."""
    graph, name = graph_of(array), unique_name("each")
    blocks = flatten(array.__dask_keys__())
    return run(
        graph, [add_task(graph, (name, i), function, key) for i, key in enumerate(blocks)], stage
    )


def compute(array: Any, stage: StageLike = None) -> np.ndarray:
    """A Dask or NumPy array as a NumPy array."""
    if not isinstance(array, da.Array):
        return array
    keys = list(flatten(array.__dask_keys__()))
    blocks = dict(zip(keys, run(graph_of(array), keys, stage), strict=True))

    def nested(keys: Any) -> Any:
        return [nested(each) for each in keys] if isinstance(keys, list) else blocks[keys]

    return np.block(nested(array.__dask_keys__()))


def persist(array: da.Array, stage: StageLike = None) -> da.Array:
    """Compute an array and keep its blocks where they were made: on the workers, or in this process."""
    return persist_all([array], stage)[0]


def keep(graph: Graph, keys: list[Any], stage: StageLike = None) -> Graph:
    """Compute the keys, and return a graph of their results, which stay where they were made."""
    if client := active_client():
        with _cluster_errors():
            graph = with_lost_blocks_rebuilt(graph, client)
            return dict(zip(keys, _submit(client, graph, keys, stage), strict=True))
    held: Graph = {}
    for key, result in zip(keys, run(graph, keys, stage), strict=True):
        add_value(held, key, result)
    return held


def persist_all(arrays: Sequence[da.Array], stage: StageLike = None) -> list[da.Array]:
    held = keep(
        graph_of(*arrays),
        [key for array in arrays for key in flatten(array.__dask_keys__())],
        stage,
    )
    return [
        array_of(
            {key: held[key] for key in flatten(array.__dask_keys__())},
            array.name,
            array.chunks,
            array.dtype,
        )
        for array in arrays
    ]


def prepare(client: Any) -> None:
    """Once for each client, whoever made it."""
    if client not in _PREPARED:
        from kmedist.cluster.worker_plugin import MemoryTrimPlugin

        check_versions(client)
        client.register_plugin(MemoryTrimPlugin())
        _PREPARED.add(client)


def require_visible(url: str) -> None:
    """To the workers, if there are any."""
    if client := active_client():
        with _cluster_errors():
            check_visible(client, url)


def _submit(client: Any, graph: Graph, keys: list[Any], stage: StageLike) -> list[Any]:
    """Futures for the keys, all finished. The first failure cancels the rest and is raised."""
    from distributed import as_completed

    prepare(client)
    # Data held in memory travels in the graph on purpose: scattered data is lost with its worker.
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "2GB"}):
        futures = client.get(cull(graph, keys)[0], keys, sync=False)
    try:
        with (
            progress.stage(as_stage(stage).label, len(futures)) as advance,
            watched(client, futures),
        ):
            for future in as_completed(futures, loop=client.loop):
                if future.status == "error":
                    _raise_task_error(future)
                elif future.status != "finished":
                    future.result()
                advance()
    except BaseException:
        for future in futures:
            future.release()
        raise
    return futures


def _raise_task_error(future: "Future") -> None:
    from distributed.comm import CommClosedError

    with (
        nullcontext()
        if isinstance(future.exception(), CommClosedError)
        else passing_faults(_TASK_INPUT)
    ):
        future.result()


@contextmanager
def _cluster_errors() -> Iterator[None]:
    from distributed import KilledWorker
    from distributed.client import FutureCancelledError
    from distributed.comm import CommClosedError

    try:
        yield
    except KilledWorker as error:
        raise ClusterError(
            "One task brought down several workers in turn, most likely by exhausting their memory. "
            "Give each worker more memory or fewer threads, or cut your Dask arrays into smaller chunks."
        ) from error
    except (CommClosedError, FutureCancelledError) as error:
        raise ClusterUnavailableError(LOST) from error
