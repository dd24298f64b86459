"""Getting a graph's results from a cluster whose workers may die or reach a time limit.

Dask computes again whatever a dead worker held, and fails a task that was on four such workers.
So here each result is taken as soon as it is made, and then forgotten by the cluster. If the
workers go without giving any, the work is cut into smaller results and submitted again. Only
deaths that follow no progress end a job.

A *turnover* is the loss of all the workers that were there, at once or one after another. A
watchdog thread notices those, and a cluster that is stuck, where Dask would wait for ever. Blocks
that a cluster held and has lost are replaced by the tasks that made them.
"""

import asyncio
import concurrent.futures
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import dask
import dask.array as da
from dask.task_spec import Alias
from dask.utils import parse_timedelta

from kmedist.compute import dask_internals
from kmedist.compute.bundles import split_bundle
from kmedist.compute.graphs import Graph, Key, combined_keys, graph_of, needed_for
from kmedist.compute.storage_faults import passing_faults
from kmedist.context import Advance
from kmedist.errors import ClusterError, ClusterUnavailableError, KmedistError

if TYPE_CHECKING:
    from distributed import Client, Future

# Tasks of the caller's own Dask arrays and frames read storage too.
TASK_INPUT = "the input of a task"
# After so many turnovers of the workers within one pass, their memory is not worth filling.
_MAX_TURNOVERS_TO_HOLD = 2

_MAX_WAIT_SECONDS = 60.0
_PAUSE_SECONDS = 0.05
# A task may be on its way from the scheduler to a worker during one look.
_QUIET_LOOKS = 2

# How many times the workers' statuses are looked at within the patience.
_LOOKS = 20
_SECONDS_BETWEEN_ROLL_CALLS = 0.5

# Gives a graph that computes some held blocks again, under their own keys.
GraphBuilder = Callable[[], Graph]
_BUILDERS: "weakref.WeakKeyDictionary[Future, GraphBuilder]" = weakref.WeakKeyDictionary()
_SHORT_LIVED: "weakref.WeakSet[Client]" = weakref.WeakSet()


# Submitting a graph until it is done


class _Losses:
    """Counts the workers' deaths since the last result, and ends the job at too many."""

    def __init__(self, client: "Client") -> None:
        self._client = client
        self._n_turnovers = 0
        self._n_fruitless = 0
        self._has_progressed = False
        # Dask's own count includes the first worker to die.
        self._deaths_to_fail = dask.config.get("distributed.scheduler.allowed-failures") + 1

    def count_result(self) -> None:
        self._has_progressed = True
        self._n_fruitless = 0

    def count_turnover(self) -> bool:
        """Count the loss of all the workers. Tell whether they gave no result."""
        self._n_turnovers += 1
        if self._n_turnovers >= _MAX_TURNOVERS_TO_HOLD:
            stop_holding_blocks(self._client)
        is_fruitless = not self._has_progressed
        self._has_progressed = False
        if is_fruitless:
            self._count(1)
        return is_fruitless

    def count_killed_task(self, is_new: bool) -> None:
        """Count Dask's giving up on a task. One that is not new has deaths from earlier passes."""
        self._count(self._deaths_to_fail if is_new else 1)

    def _count(self, n_deaths: int) -> None:
        self._n_fruitless += n_deaths
        if self._n_fruitless >= 2 * self._deaths_to_fail:
            raise ClusterError(
                "One task brought down several workers in turn, or outlasted them. Most likely it "
                "exhausts their memory or their time limit. Give each worker more memory, fewer "
                "threads or more time, or cut your Dask arrays into smaller chunks."
            )


class _Results:
    """The results of a graph's keys, some of which may have to be joined here from parts."""

    def __init__(self, graph: Graph, keys: list[Key], advance: Advance) -> None:
        self.graph = graph
        self.values: dict[Key, Any] = {}
        # The keys that the cluster has yet to give, in order.
        self.wanted = dict.fromkeys(keys)
        self._whole_of: dict[Key, Key] = {}
        self._advance = advance

    def add(self, key: Key, value: object) -> None:
        """Take a result, and join it with the other parts of its whole if they are all here."""
        self.wanted.pop(key, None)
        self.values[key] = value
        if key not in self._whole_of:
            self._advance()
            return
        whole = self._whole_of[key]
        join = self.graph[whole]
        if self.values.keys() >= join.dependencies:
            self.add(whole, join({part: self.values.pop(part) for part in join.dependencies}))

    def split(self) -> None:
        """Ask for smaller results: split each bundle, and take a sum's terms one by one."""
        self.graph = dict(self.graph)
        taken = {*self.wanted, *self.values, *self._whole_of}
        waiting = list(self.wanted)[::-1]
        for key in waiting:
            split_bundle(self.graph, key)
        self.wanted = {}
        while waiting:
            key = waiting.pop()
            parts = combined_keys(self.graph[key])
            if parts and taken.isdisjoint(parts):
                taken.update(parts)
                self._whole_of |= dict.fromkeys(parts, key)
                waiting += parts[::-1]
            else:
                self.wanted[key] = None


def gather(
    client: "Client", graph: Graph, keys: list[Key], advance: Advance, writes: bool
) -> list[Any]:
    """Compute the keys on a cluster, and return their values, however often workers die.

    ``advance`` is called after each result. If the tasks are ``writes``, their values are not
    fetched, and are returned as None.
    """
    from distributed import KilledWorker

    results = _Results(graph, keys, advance)
    if is_short_lived(client):
        results.split()
    losses = _Losses(client)
    while True:
        try:
            _attempt(client, results, losses, writes)
        except KilledWorker as error:
            losses.count_killed_task(is_new=not _is_held(results.graph, error.task))
        if not results.wanted:
            return [results.values[key] for key in keys]
        # Otherwise news of the last attempt could be taken for that of the next.
        own_keys = [key for key in results.wanted if not _is_future(results.graph[key])]
        wait_until_forgotten(client, own_keys, by_workers=False)
        results.graph = with_lost_blocks_rebuilt(results.graph, client)
        results.split()


def _attempt(client: "Client", results: _Results, losses: _Losses, writes: bool) -> None:
    """Submit what is wanted, and take its results until it is done or worth submitting anew."""
    from distributed import as_completed

    futures = _submit(client, results.graph, list(results.wanted))
    # A sum's terms go with the workers, even if other results have arrived.
    has_sums = any(combined_keys(results.graph[key]) for key in results.wanted)
    was_short_lived = is_short_lived(client)
    interruption = _Interruption(futures)

    def on_turnover() -> None:
        is_fruitless = losses.count_turnover()
        if is_fruitless or has_sums or is_short_lived(client) != was_short_lived:
            interruption.interrupt()

    try:
        with watched(client, futures, on_turnover), interruption.ending_quietly():
            for batch in as_completed(futures, loop=client.loop).batches():
                done = [future for future in batch if not _has_failed(future)]
                values = [None] * len(done) if writes else client.gather(done)
                for future, value in zip(done, values, strict=True):
                    future.release()
                    results.add(future.key, value)
                    losses.count_result()
                for future in set(batch).difference(done):
                    _raise_failure(future)
    finally:
        _release(futures)


def hold(
    client: "Client", graph: Graph, keys: list[Key], advance: Advance
) -> list["Future"] | None:
    """Compute the keys, and return their futures, or None if the workers prove short-lived."""
    from distributed import KilledWorker, as_completed

    futures = _submit(client, graph, keys)
    losses = _Losses(client)
    interruption = _Interruption(futures)

    def on_turnover() -> None:
        losses.count_turnover()
        if is_short_lived(client):
            interruption.interrupt()

    try:
        with watched(client, futures, on_turnover), interruption.ending_quietly():
            unfinished = futures
            while unfinished:
                killed = []
                for future in as_completed(unfinished, loop=client.loop):
                    if not _has_failed(future):
                        losses.count_result()
                        advance()
                    elif future.status == "error" and isinstance(future.exception(), KilledWorker):
                        killed.append(future)
                    else:
                        _raise_failure(future)
                if killed:
                    losses.count_killed_task(is_new=unfinished is futures)
                    client.retry(killed)
                unfinished = killed
    except BaseException:
        _release(futures)
        raise
    return None if interruption.has_happened else futures


class _Interruption:
    """Lets the watchdog's thread end the wait for some futures, by releasing them."""

    def __init__(self, futures: list["Future"]) -> None:
        self._futures = futures
        self.has_happened = False

    def interrupt(self) -> None:
        self.has_happened = True
        _release(self._futures)

    @contextmanager
    def ending_quietly(self) -> Iterator[None]:
        try:
            yield
        except (concurrent.futures.CancelledError, asyncio.CancelledError):
            if not self.has_happened:
                raise


def _submit(client: "Client", graph: Graph, keys: list[Key]) -> list["Future"]:
    graph = needed_for(graph, keys)
    # Blocks that the cluster held fail if enough workers die while it computes them again.
    failed = [block for block in graph.values() if _is_future(block) and block.status == "error"]
    if failed:
        client.retry(failed)
    # Data in memory travels in the graph on purpose: scattered data is lost with its worker.
    with dask_internals.allowing_large_graphs():
        return client.get(graph, keys, sync=False)


def _is_future(node: object) -> bool:
    from distributed import Future

    return isinstance(node, Future)


def _is_held(graph: Graph, key: Key) -> bool:
    """Tell whether a task is a block that the cluster held, or one from which those were made."""
    return key not in graph or _is_future(graph[key])


def _has_failed(future: "Future") -> bool:
    """Tell whether a future that has ended gave no result. One that is lost did give one."""
    return future.status in ("error", "cancelled")


def _raise_failure(future: "Future") -> None:
    """Raise what ended a future. Only a task's own error can be a fault of storage."""
    if future.status == "error" and not dask_internals.is_closed_connection(future.exception()):
        with passing_faults(TASK_INPUT):
            future.result()
    else:
        future.result()


def _release(futures: list["Future"]) -> None:
    for future in futures:
        future.release()


def wait_until_forgotten(client: "Client", keys: list[Key], by_workers: bool) -> None:
    """Wait for the scheduler to forget some tasks, and perhaps for the workers to end them."""
    deadline = time.monotonic() + _MAX_WAIT_SECONDS
    quiet_looks = 0
    while quiet_looks < _QUIET_LOOKS:
        seconds_left = deadline - time.monotonic()
        if seconds_left <= 0:
            return
        time.sleep(_PAUSE_SECONDS)
        if dask_internals.knows_any_task(client, keys, seconds_left, by_workers):
            quiet_looks = 0
        else:
            quiet_looks += 1


# The watchdog


def patience() -> float:
    """Give the seconds to wait for a running worker: Dask's setting ``kmedist.patience``."""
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
                    raise _stall_error(len(statuses), seconds)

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


def _stall_error(n_workers: int, seconds: float) -> KmedistError:
    if n_workers:
        return ClusterError(
            f"Every worker has been paused for {seconds:g} s, since its memory is full. "
            "Give each more memory or fewer threads, and run the job again."
        )
    return ClusterUnavailableError(
        f"The cluster has had no worker for {seconds:g} s. Start some, and run the job again."
    )


# Lost blocks


def remember_graph(held: Graph, build: GraphBuilder) -> None:
    """Note how to rebuild blocks that a cluster holds, for as long as they are in use."""
    from distributed import Future

    for block in held.values():
        if isinstance(block, Future):
            _BUILDERS.setdefault(block, build)


def array_builder(held: da.Array, make_array: Callable[[], da.Array]) -> GraphBuilder:
    """Make the function that rebuilds a held array's blocks under their own keys.

    ``make_array`` gives a lazy array with the same values and chunks.
    """
    return partial(_graph_under_keys, make_array, dask_internals.block_keys(held))


def _graph_under_keys(make_array: Callable[[], da.Array], keys: list[Key]) -> Graph:
    array = make_array()
    graph = graph_of(array)
    for key in keys:
        if key[0] != array.name:
            graph[key] = Alias(key, (array.name, *key[1:]))
    return graph


def stop_holding_blocks(client: "Client") -> None:
    """Stop holding blocks on workers that do not last. Each new one would compute them first."""
    _SHORT_LIVED.add(client)
    for block in list(_BUILDERS):
        if block.client is client:
            block.release()


def is_short_lived(client: "Client | None") -> bool:
    """Tell whether a client's workers have proved to go too soon for their memory to be of use."""
    return client is not None and client in _SHORT_LIVED


def with_lost_blocks_rebuilt(graph: Graph, client: "Client | None") -> Graph:
    """Put tasks in place of the blocks that ``client`` lacks, as it does after a restart."""
    if not _BUILDERS:
        return graph
    from distributed import Future

    holds_nothing = is_short_lived(client)
    builders: dict[GraphBuilder, None] = {}
    for block in graph.values():
        has_builder = isinstance(block, Future) and block in _BUILDERS
        if has_builder and (holds_nothing or block.client is not client or block.cancelled()):
            builders[_BUILDERS[block]] = None
    if not builders:
        return graph
    rebuilt = dict(graph)
    for build in builders:
        rebuilt |= with_lost_blocks_rebuilt(build(), client)
    return rebuilt
