"""Getting a graph's results from a cluster whose workers may die or reach a time limit.

Dask computes again whatever a dead worker held, and fails a task that was on four such workers.
So here each result is taken as soon as it is made, and then forgotten by the cluster. If the
workers go without giving any, the work is cut into smaller results and submitted again. Only
deaths that follow no progress end a job.
"""

import asyncio
import concurrent.futures
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import dask

from kmedist.compute import dask_internals
from kmedist.compute.bundles import split_bundle
from kmedist.compute.faults import wait_until_forgotten
from kmedist.compute.graphs import Graph, Key, combined_keys, needed_for
from kmedist.compute.lost_blocks import is_short_lived, let_go, with_lost_blocks_rebuilt
from kmedist.compute.storage_faults import passing_faults
from kmedist.compute.watchdog import watched
from kmedist.context import Advance
from kmedist.errors import ClusterError

if TYPE_CHECKING:
    from distributed import Client, Future

# Tasks of the caller's own Dask arrays and frames read storage too.
TASK_INPUT = "the input of a task"
# After so many turnovers of the workers within one pass, their memory is not worth filling.
_MAX_TURNOVERS_TO_HOLD = 2


class _Losses:
    """Counts the workers' deaths since the last result, and ends the job at too many."""

    def __init__(self, client: "Client") -> None:
        self._client = client
        self._n_turnovers = 0
        self._n_fruitless = 0
        self._has_progressed = False
        # Dask's own count includes the first worker to die.
        self._deaths_to_fail = dask.config.get("distributed.scheduler.allowed-failures") + 1

    def note_result(self) -> None:
        self._has_progressed = True
        self._n_fruitless = 0

    def note_turnover(self) -> bool:
        """Count the loss of all the workers. Tell whether they gave no result."""
        self._n_turnovers += 1
        if self._n_turnovers >= _MAX_TURNOVERS_TO_HOLD:
            let_go(self._client)
        is_fruitless = not self._has_progressed
        self._has_progressed = False
        if is_fruitless:
            self._count(1)
        return is_fruitless

    def note_killed_task(self, is_new: bool) -> None:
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
        """Want smaller bundles in place of bundles, and the terms of sums in place of sums."""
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
    """Compute the keys, and give their values. Those of ``writes`` are not fetched, but None."""
    from distributed import KilledWorker

    results = _Results(graph, keys, advance)
    if is_short_lived(client):
        results.split()
    losses = _Losses(client)
    while True:
        try:
            _attempt(client, results, losses, writes)
        except KilledWorker as error:
            losses.note_killed_task(is_new=not _is_held(results.graph, error.task))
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
        is_fruitless = losses.note_turnover()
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
                    losses.note_result()
                for future in set(batch).difference(done):
                    _raise_failure(future)
    finally:
        _release(futures)


def hold(
    client: "Client", graph: Graph, keys: list[Key], advance: Advance
) -> list["Future"] | None:
    """Compute the keys, and give their futures. None if the workers go too soon to keep them."""
    from distributed import KilledWorker, as_completed

    futures = _submit(client, graph, keys)
    losses = _Losses(client)
    interruption = _Interruption(futures)

    def on_turnover() -> None:
        losses.note_turnover()
        if is_short_lived(client):
            interruption.interrupt()

    try:
        with watched(client, futures, on_turnover), interruption.ending_quietly():
            unfinished = futures
            while unfinished:
                killed = []
                for future in as_completed(unfinished, loop=client.loop):
                    if not _has_failed(future):
                        losses.note_result()
                        advance()
                    elif future.status == "error" and isinstance(future.exception(), KilledWorker):
                        killed.append(future)
                    else:
                        _raise_failure(future)
                if killed:
                    losses.note_killed_task(is_new=unfinished is futures)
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
