"""An array that is kept in memory for as long as the cluster that computed it lasts."""

from collections.abc import Callable, Iterator, MutableMapping
from functools import partial
from typing import Any

import dask.array as da

from kmedist.compute import dask_internals
from kmedist.compute.execution import active_client, persist, persist_all, remember_source
from kmedist.compute.graphs import array_of, graph_of
from kmedist.compute.lost_blocks import is_short_lived, with_lost_blocks_rebuilt
from kmedist.compute.stage import StageLike


class Persisted:
    """An array that is computed now, and from its lazy ``recipe`` again if its cluster is lost."""

    def __init__(
        self, recipe: da.Array, stage: StageLike = None, blocks: da.Array | None = None
    ) -> None:
        self._blocks = persist(recipe, stage) if blocks is None else blocks
        self._cluster = _cluster_id()
        if self._cluster is None:
            # Blocks in this process cannot be lost, so the recipe's inputs are let go.
            self._recipe = self._blocks
        else:
            self._recipe = recipe
            remember_source(self._blocks, lambda: recipe)

    @classmethod
    def together(cls, recipes: list[da.Array], stage: StageLike = None) -> list["Persisted"]:
        """Compute several arrays in one run, so that they share their common tasks."""
        return [
            cls(recipe, blocks=blocks)
            for recipe, blocks in zip(recipes, persist_all(recipes, stage), strict=True)
        ]

    @property
    def in_memory(self) -> bool:
        return self._cluster is None or self._cluster == _cluster_id()

    @property
    def array(self) -> da.Array:
        if self.in_memory and not is_short_lived(active_client()):
            return self._blocks
        return _with_blocks_rebuilt(self._blocks if self.in_memory else self._recipe)

    def __getstate__(self) -> dict[str, Any]:
        return {"_blocks": self._recipe, "_recipe": self._recipe, "_cluster": None}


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
                remember_source(array, partial(_built_again, build, name, array.chunks))

    def __getitem__(self, name: str) -> da.Array:
        if self._cluster != _cluster_id():
            built = self._build()
            self._arrays = {array_name: built[array_name] for array_name in self}
            self._cluster = _cluster_id()
        if is_short_lived(active_client()):
            return _with_blocks_rebuilt(self._arrays[name])
        return self._arrays[name]

    def __setitem__(self, name: str, array: da.Array) -> None:
        raise TypeError("the arrays come from their recipe")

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
    """The array, with tasks in place of any blocks that a cluster has lost."""
    graph = with_lost_blocks_rebuilt(graph_of(array), active_client())
    return array_of(graph, array.name, array.chunks, array.dtype)


def _built_again(
    build: Callable[[], dict[str, da.Array]], name: str, chunks: tuple[tuple[int, ...], ...]
) -> da.Array:
    return build()[name].rechunk(chunks, method="tasks")


def _cluster_id() -> str | None:
    """Names the active cluster, until it restarts. None if there is no cluster."""
    client = active_client()
    return None if client is None else dask_internals.session_id(client)
