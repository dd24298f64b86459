"""Packing a job's many small, independent tasks into a few, to spare the scheduler."""

import math
from typing import Any

import cloudpickle
import dask
import numpy as np
from dask.task_spec import DataNode, Task

from kmedist.cluster.graphs import PREFIX, Graph, Key, add_task, add_value, unique_name

_BUNDLES_PER_THREAD = 8
_MOST_RESULTS_PER_BUNDLE = 32
_MOST_SHARED_VALUES = 4
# A stored chunk on the edge of two bundles is read by both, which costs less than sending it.
_REPEATABLE = (f"{PREFIX}read-", f"{PREFIX}chunk-")


def bundled(graph: Graph, keys: list[Key], threads: int) -> tuple[Graph, list[Key]] | None:
    """A graph of bundles, and their keys. Each bundle gives the results of consecutive ``keys``.

    None unless each key has tasks of its own, and so few that no thread is left with a long tail.
    """
    separated = _separate(graph, keys)
    if separated is None or not keys:
        return None
    tasks_by_key, shared = separated
    task_counts = [len(tasks) for tasks in tasks_by_key]
    n_tasks = sum(task_counts)
    # Where each key is one task already, as a bundle is, there is nothing to gain.
    if n_tasks == len(keys) or max(task_counts) > n_tasks / threads:
        return None

    packed = {key: graph[key] for key in shared}
    name = unique_name("bundle")
    bundle_keys = []
    for number, span in enumerate(_spans(task_counts, threads)):
        tasks = {key: graph[key] for key_tasks in tasks_by_key[span] for key in key_tasks}
        # As bytes, so that the scheduler does not unpack them.
        content = cloudpickle.dumps((tasks, keys[span]))
        key = add_task(packed, (name, number), _run, *shared, shared_keys=shared, content=content)
        bundle_keys.append(key)
    return packed, bundle_keys


def _spans(task_counts: list[int], threads: int) -> list[slice]:
    """Cut the keys into bundles with about equal numbers of tasks."""
    fewest_per_thread = math.ceil(len(task_counts) / (_MOST_RESULTS_PER_BUNDLE * threads))
    n_bundles = threads * max(_BUNDLES_PER_THREAD, fewest_per_thread)
    cumulative = np.cumsum(task_counts)
    targets = cumulative[-1] * np.arange(1, n_bundles + 1) // n_bundles
    ends = np.unique(np.searchsorted(cumulative, targets) + 1)
    return list(map(slice, [0, *ends], ends))


def _separate(graph: Graph, keys: list[Key]) -> tuple[list[set[Key]], list[Key]] | None:
    """Each key's tasks, and the values that they share.

    None if a task is not kmedist's, or if two keys need one that is costly to repeat.
    """
    tasks_by_key = []
    shared: set[Key] = set()
    taken: set[Key] = set()
    for root in keys:
        tasks: set[Key] = set()
        waiting = [root]
        while waiting:
            key = waiting.pop()
            node: Any = graph.get(key)
            is_value = isinstance(node, DataNode) and key != root
            if is_value and len(shared | {key}) <= _MOST_SHARED_VALUES:
                shared.add(key)
            elif key not in tasks:
                name = str(key[0] if isinstance(key, tuple) else key)
                is_ours = isinstance(node, Task) and name.startswith(PREFIX)
                if not is_ours or (key in taken and not name.startswith(_REPEATABLE)):
                    return None
                tasks.add(key)
                waiting += node.dependencies
        tasks_by_key.append(tasks)
        taken |= tasks
    return tasks_by_key, list(shared)


def _run(*shared_values: object, shared_keys: list[Key], content: bytes) -> list[Any]:
    """Run one bundle's tasks, one after another."""
    graph, keys = cloudpickle.loads(content)
    for key, value in zip(shared_keys, shared_values, strict=True):
        add_value(graph, key, value)
    return list(dask.get(graph, keys))
