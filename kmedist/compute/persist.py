"""Keeping computed blocks in memory, on the workers or here, and rebuilding those that are lost."""

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from functools import partial
from typing import Any

import dask.array as da

from kmedist.compute import dask_internals, progress
from kmedist.compute.execution import active_client, cluster_errors, prepare, run_graph
from kmedist.compute.graphs import Graph, Key, add_value, array_of, graph_of
from kmedist.compute.progress import StageLike, as_stage
from kmedist.compute.recovery import (
    array_builder,
    hold,
    is_short_lived,
    remember_graph,
    with_lost_blocks_rebuilt,
)

# What the client keeps travels to the workers with every graph that needs it.
_MAX_BYTES_ON_CLIENT = 128 * 2**20


def persist_keys(graph: Graph, keys: list[Key], stage: StageLike = None) -> Graph:
    """Compute the keys, and return a graph of their results, which stay where they were made.

    If the workers are too short-lived to hold them, return a graph that computes them.
    """
    held = _hold(graph, keys, stage)
    if held is None:
        return graph
    if active_client() is not None:
        remember_graph(held, lambda: graph)
    return held


def _hold(graph: Graph, keys: list[Key], stage: StageLike) -> Graph | None:
    """Compute the keys, and give a graph of their results. None if the workers do not last."""
    client = active_client()
    if client is None:
        return _hold_here(graph, keys, stage)
    if is_short_lived(client):
        return None
    with cluster_errors(), progress.stage(as_stage(stage).label, len(keys)) as advance:
        prepare(client)
        futures = hold(client, with_lost_blocks_rebuilt(graph, client), keys, advance)
    return None if futures is None else dict(zip(keys, futures, strict=True))


def _hold_here(graph: Graph, keys: list[Key], stage: StageLike) -> Graph:
    held: Graph = {}
    for key, result in zip(keys, run_graph(graph, keys, stage), strict=True):
        add_value(held, key, result)
    return held


def persist(array: da.Array, stage: StageLike = None) -> da.Array:
    """Compute an array, and keep its blocks where they were made: on the workers, or here."""
    return persist_all([array], stage)[0]


def persist_all(arrays: Sequence[da.Array], stage: StageLike = None) -> list[da.Array]:
    """Persist several arrays in one run, so that they share their common tasks.

    If the workers do not last, small arrays are kept here, and others are given back as they are.
    """
    keys = [key for array in arrays for key in dask_internals.block_keys(array)]
    graph = graph_of(*arrays)
    held = _hold(graph, keys, stage)
    if held is None:
        if sum(array.nbytes for array in arrays) > _MAX_BYTES_ON_CLIENT:
            return list(arrays)
        held = _hold_here(graph, keys, stage)
    persisted = []
    for array in arrays:
        blocks = {key: held[key] for key in dask_internals.block_keys(array)}
        persisted.append(array_of(blocks, array.name, array.chunks, array.dtype))
    return persisted


def remember_source(held: da.Array, source: Callable[[], da.Array]) -> None:
    """Note how to rebuild an array that a cluster holds, for as long as its blocks are in use.

    ``source`` gives a lazy array with the same values and chunks.
    """
    kept_here: list[da.Array] = []

    def rebuilt() -> da.Array:
        if not kept_here and is_short_lived(active_client()):
            kept_here.append(persist(source()))
        return kept_here[0] if kept_here else source()

    remember_graph(graph_of(held), array_builder(held, rebuilt))


class Persisted:
    """An array that is computed now, and from its lazy ``source`` again if its cluster is lost."""

    def __init__(
        self, source: da.Array, stage: StageLike = None, blocks: da.Array | None = None
    ) -> None:
        self._blocks = persist(source, stage) if blocks is None else blocks
        self._cluster = _cluster_id()
        if self._cluster is None:
            # Blocks in this process cannot be lost, so the source's inputs are let go.
            self._source = self._blocks
        else:
            self._source = source
            remember_source(self._blocks, lambda: source)

    @classmethod
    def together(cls, sources: list[da.Array], stage: StageLike = None) -> list["Persisted"]:
        """Compute several arrays in one run, so that they share their common tasks."""
        return [
            cls(source, blocks=blocks)
            for source, blocks in zip(sources, persist_all(sources, stage), strict=True)
        ]

    @property
    def in_memory(self) -> bool:
        return self._cluster is None or self._cluster == _cluster_id()

    @property
    def array(self) -> da.Array:
        if self.in_memory and not is_short_lived(active_client()):
            return self._blocks
        return _with_blocks_rebuilt(self._blocks if self.in_memory else self._source)

    def __getstate__(self) -> dict[str, Any]:
        return {"_blocks": self._source, "_source": self._source, "_cluster": None}


class ArraysForCluster(MutableMapping[str, da.Array]):
    """Arrays whose graph suits one cluster only, as a shuffle's does.

    ``build`` makes them anew for any other. ``arrays`` are the same ones, already computed.
    """

    def __init__(
        self, build: Callable[[], dict[str, da.Array]], arrays: dict[str, da.Array] | None = None
    ) -> None:
        self._build = build
        self._arrays = arrays or build()
        self._cluster = _cluster_id()
        if arrays and self._cluster:
            for name, array in arrays.items():
                remember_source(array, partial(_build_again, build, name, array.chunks))

    def __getitem__(self, name: str) -> da.Array:
        if self._cluster != _cluster_id():
            built = self._build()
            self._arrays = {array_name: built[array_name] for array_name in self}
            self._cluster = _cluster_id()
        if is_short_lived(active_client()):
            return _with_blocks_rebuilt(self._arrays[name])
        return self._arrays[name]

    def __setitem__(self, name: str, array: da.Array) -> None:
        raise TypeError("the arrays can only be built")

    def __delitem__(self, name: str) -> None:
        del self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __getstate__(self) -> dict[str, Any]:
        # No cluster has this id, so the arrays are built when they are first asked for.
        return {"_build": self._build, "_arrays": dict.fromkeys(self), "_cluster": "none yet"}


def _with_blocks_rebuilt(array: da.Array) -> da.Array:
    """Put tasks in place of any of an array's blocks that a cluster has lost."""
    graph = with_lost_blocks_rebuilt(graph_of(array), active_client())
    return array_of(graph, array.name, array.chunks, array.dtype)


def _build_again(
    build: Callable[[], dict[str, da.Array]], name: str, chunks: tuple[tuple[int, ...], ...]
) -> da.Array:
    return build()[name].rechunk(chunks, method="tasks")


def _cluster_id() -> str | None:
    """Name the active cluster, until it restarts. Return None if there is no cluster."""
    client = active_client()
    return None if client is None else dask_internals.session_id(client)
