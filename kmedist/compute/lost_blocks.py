"""Replacing blocks that a cluster held and has lost, in whichever graph still refers to them."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import dask.array as da
from dask.task_spec import Alias

from kmedist.compute import dask_internals
from kmedist.compute.graphs import Graph, Key, graph_of

if TYPE_CHECKING:
    from distributed import Client, Future

# Gives a graph that computes some held blocks again, under their own keys.
GraphBuilder = Callable[[], Graph]
_RECIPES: "weakref.WeakKeyDictionary[Future, GraphBuilder]" = weakref.WeakKeyDictionary()
_SHORT_LIVED: "weakref.WeakSet[Client]" = weakref.WeakSet()


def remember_graph(held: Graph, build: GraphBuilder) -> None:
    """Note how to rebuild blocks that a cluster holds, for as long as they are in use."""
    from distributed import Future

    for block in held.values():
        if isinstance(block, Future):
            _RECIPES.setdefault(block, build)


def array_builder(held: da.Array, recipe: Callable[[], da.Array]) -> GraphBuilder:
    """Make the builder of a held array, from that of a lazy one with the same values and chunks."""
    return partial(_graph_under_keys, recipe, dask_internals.block_keys(held))


def _graph_under_keys(recipe: Callable[[], da.Array], keys: list[Key]) -> Graph:
    array = recipe()
    graph = graph_of(array)
    for key in keys:
        if key[0] != array.name:
            graph[key] = Alias(key, (array.name, *key[1:]))
    return graph


def let_go(client: "Client") -> None:
    """Stop holding blocks on workers that do not last. Each new one would compute them first."""
    _SHORT_LIVED.add(client)
    for block in list(_RECIPES):
        if block.client is client:
            block.release()


def is_short_lived(client: "Client | None") -> bool:
    """Tell whether a client's workers have proved to go too soon for their memory to be of use."""
    return client is not None and client in _SHORT_LIVED


def with_lost_blocks_rebuilt(graph: Graph, client: "Client | None") -> Graph:
    """The graph, with tasks in place of blocks that ``client`` lacks, as after a restart."""
    if not _RECIPES:
        return graph
    from distributed import Future

    holds_nothing = is_short_lived(client)
    builders: dict[GraphBuilder, None] = {}
    for block in graph.values():
        has_recipe = isinstance(block, Future) and block in _RECIPES
        if has_recipe and (holds_nothing or block.client is not client or block.cancelled()):
            builders[_RECIPES[block]] = None
    if not builders:
        return graph
    rebuilt = dict(graph)
    for build in builders:
        rebuilt |= with_lost_blocks_rebuilt(build(), client)
    return rebuilt
