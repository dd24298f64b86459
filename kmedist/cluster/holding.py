"""An array that is kept in memory for as long as the cluster that computed it lasts."""

import weakref
from collections import UserDict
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
    def together(cls, recipes: list[da.Array], label: str | None = None, quicker: Any = None) -> list["Held"]:
        """Several arrays in one run, so that they share their common tasks. ``quicker`` arrays have the same values."""
        held = persist_all(quicker or recipes, label)
        return [cls(recipe, blocks=blocks) for recipe, blocks in zip(recipes, held, strict=True)]

    @property
    def in_memory(self) -> bool:
        return self._client is None or (self._client() is not None and self._client() is active_client())

    @property
    def array(self) -> da.Array:
        return self._blocks if self.in_memory else self._recipe

    def __getstate__(self) -> dict[str, Any]:
        return {"_blocks": self._recipe, "_recipe": self._recipe, "_client": None}


class HeldArrays(UserDict[str, Any]):
    """Arrays by name, of which some are ``Held``."""

    def __getitem__(self, name: str) -> Any:
        found = self.data[name]
        return found.array if isinstance(found, Held) else found
