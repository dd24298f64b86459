"""Replacing blocks that a cluster held and has lost, in whichever graph still refers to them."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import dask.array as da
from dask.task_spec import Alias

from kmedist.cluster.graphs import Graph, graph_of

if TYPE_CHECKING:
    from distributed import Client, Future

ArrayBuilder = Callable[[], da.Array]
_RECIPES: "weakref.WeakKeyDictionary[Future, ArrayBuilder]" = weakref.WeakKeyDictionary()


def remember_recipe(held: da.Array, recipe: ArrayBuilder) -> None:
    """Note how to rebuild an array that a cluster holds, for as long as its blocks are in use.

    ``recipe`` gives a lazy array with the same values and chunks.
    """
    from distributed import Future

    for block in graph_of(held).values():
        if isinstance(block, Future):
            _RECIPES.setdefault(block, recipe)


def with_lost_blocks_rebuilt(graph: Graph, client: "Client | None") -> Graph:
    """The graph, with tasks in place of blocks that ``client`` lacks, as after a restart."""
    if not _RECIPES:
        return graph
    from distributed import Future

    lost: dict[ArrayBuilder, list[tuple[str | int, ...]]] = {}
    for key, block in graph.items():
        has_recipe = isinstance(block, Future) and block in _RECIPES
        if has_recipe and (block.client is not client or block.cancelled()):
            lost.setdefault(_RECIPES[block], []).append(key)
    if not lost:
        return graph
    rebuilt = dict(graph)
    for recipe, keys in lost.items():
        array = recipe()
        rebuilt |= with_lost_blocks_rebuilt(graph_of(array), client)
        for key in keys:
            if key[0] != array.name:
                rebuilt[key] = Alias(key, (array.name, *key[1:]))
    return rebuilt
