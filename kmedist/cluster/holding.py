"""An array that is kept in memory for as long as the cluster that computed it lasts."""

import weakref
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import dask.array as da

from kmedist.cluster.running import active_client, persist, persist_all


class Held:
    """Computes an array now. If its cluster goes away, ``array`` falls back to the recipe."""

    def __init__(self, recipe: da.Array, label: str | None = None, blocks: da.Array | None = None) -> None:
        client = active_client()
        self._blocks = persist(recipe, label) if blocks is None else blocks
        self._client = client and weakref.ref(client)
        self._recipe = recipe if client else self._blocks

    @classmethod
    def together(cls, recipes: list[da.Array], label: str | None = None) -> list["Held"]:
        """Several arrays in one run, so that they share their common tasks."""
        return [cls(recipe, blocks=blocks) for recipe, blocks in zip(recipes, persist_all(recipes, label), strict=True)]

    @property
    def in_memory(self) -> bool:
        return self._client is None or (self._client() is not None and self._client() is active_client())

    @property
    def array(self) -> da.Array:
        return self._blocks if self.in_memory else self._recipe

    def __getstate__(self) -> dict[str, Any]:
        return {"_blocks": self._recipe, "_recipe": self._recipe, "_client": None}


class ArraysForCluster(MutableMapping[str, da.Array]):
    """Arrays whose graph suits one cluster only, as a shuffle's does. ``build`` makes them anew for any other."""

    def __init__(self, build: Callable[[], dict[str, da.Array]], arrays: dict[str, da.Array] | None = None) -> None:
        self._build, self._arrays, self._cluster = build, arrays or build(), _cluster_id()

    def __getitem__(self, name: str) -> da.Array:
        if self._cluster != _cluster_id():
            built = self._build()
            self._arrays, self._cluster = {each: built[each] for each in self}, _cluster_id()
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
        return {"_build": self._build, "_arrays": dict.fromkeys(self), "_cluster": "none yet"}


def _cluster_id() -> str | None:
    client = active_client()
    return client and client.id
