"""Packing a job's many small, independent tasks into a few, so that the scheduler is not what limits it."""

from typing import Any

import cloudpickle
import dask
import numpy as np
from dask.task_spec import DataNode, Task

from kmedist.cluster.graphs import PREFIX, Graph, add_task, unique_name

_BUNDLES_PER_THREAD, _MOST_RESULTS, _MOST_SHARED_VALUES = 8, 32, 4
# A stored chunk on the edge of two bundles is read by both, which costs less than sending it.
_REPEATABLE = (f"{PREFIX}read-", f"{PREFIX}chunk-")


def bundled(graph: Graph, keys: list[Any], threads: int) -> tuple[Graph, list[Any]] | None:
    """A graph whose keys each give a list of results, for a run of ``keys``.

    None unless each key has tasks of its own, and few enough that no thread would be left with a long tail.
    """
    owned, shared = _owned_tasks(graph, keys) or ([], set())
    work = np.cumsum([len(each) for each in owned])
    # Where each key is one task already, as a bundle is, there is nothing to gain.
    if not owned or work[-1] == len(keys) or max(map(len, owned)) > work[-1] / threads:
        return None
    count = threads * max(_BUNDLES_PER_THREAD, -(-len(keys) // (_MOST_RESULTS * threads)))
    ends = np.unique(np.searchsorted(work, work[-1] * np.arange(1, count + 1) // count) + 1)
    packed, name, inputs = {key: graph[key] for key in shared}, unique_name("bundle"), list(shared)
    bundles = list[Any]()
    for start, stop in zip([0, *ends], ends, strict=False):
        # As bytes, so that the scheduler does not unpack them.
        content = cloudpickle.dumps(
            ({key: graph[key] for each in owned[start:stop] for key in each}, keys[start:stop])
        )
        bundles.append(
            add_task(packed, (name, len(bundles)), _run, *inputs, names=inputs, content=content)
        )
    return packed, bundles


def _owned_tasks(graph: Graph, keys: list[Any]) -> tuple[list[set[Any]], set[Any]] | None:
    """Each key's tasks, and the values that they share."""
    owned, shared, taken = list[set[Any]](), set[Any](), set[Any]()
    for root in keys:
        own, waiting = set[Any](), [root]
        while waiting:
            node = graph.get(key := waiting.pop())
            name = key[0] if isinstance(key, tuple) else key
            if (
                isinstance(node, DataNode)
                and key != root
                and len(shared | {key}) <= _MOST_SHARED_VALUES
            ):
                shared.add(key)
            elif key not in own:
                is_ours = isinstance(node, Task) and str(name).startswith(PREFIX)
                if not is_ours or (key in taken and not name.startswith(_REPEATABLE)):
                    return None
                own.add(key)
                waiting += node.dependencies  # type: ignore[union-attr]
        owned.append(own)
        taken |= own
    return owned, shared


def _run(*values: Any, names: list[Any], content: bytes) -> list[Any]:
    graph, keys = cloudpickle.loads(content)
    return list(
        dask.get(
            graph | {name: DataNode(name, each) for name, each in zip(names, values, strict=True)},
            keys,
        )
    )
