"""Packing a job's many small, independent tasks into a few, to spare the scheduler."""

import math
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain, dropwhile, pairwise
from typing import Any

import cloudpickle
import numpy as np
from dask.task_spec import DataNode, Task

from kmedist.compute.graphs import (
    PREFIX,
    Effect,
    Graph,
    Key,
    add_combination,
    add_task,
    unique_name,
)

_BUNDLES_PER_THREAD = 8
_MAX_RESULTS_PER_BUNDLE = 32
_MAX_SHARED_VALUES = 8
_PARTS_OF_A_SPLIT_BUNDLE = 8
_READ = f"{PREFIX}read-"
# A stored chunk on the edge of two bundles is read by both, which costs less than sending it.
_REPEATABLE = (_READ, f"{PREFIX}chunk-")


def bundle_tasks(graph: Graph, keys: list[Key], threads: int) -> tuple[Graph, list[Key]] | None:
    """Pack a graph into bundles, each of which gives the results of consecutive ``keys``.

    Return the new graph and the bundles' keys. Return None unless each key has tasks of its own,
    and so few that none of the cluster's ``threads`` is left working alone at the end.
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
    for number, span in enumerate(_plan_bundles(task_counts, threads)):
        tasks = {key: graph[key] for key_tasks in tasks_by_key[span] for key in key_tasks}
        bundle_keys.append(_add_bundle(packed, (name, number), tasks, keys[span], shared))
    return packed, bundle_keys


def _add_bundle(graph: Graph, key: Key, tasks: Graph, keys: list[Key], shared: list[Key]) -> Key:
    # As bytes, so that the scheduler does not unpack them.
    content = cloudpickle.dumps((tasks, keys))
    return add_task(graph, key, _run_bundle, *shared, shared_keys=shared, content=content)


def split_bundle(graph: Graph, key: Key) -> None:
    """If a task is a bundle of several results, make it the combination of smaller bundles."""
    node = graph[key]
    function = node.func if isinstance(node, Task) else None
    if not isinstance(function, partial) or function.func is not _run_bundle:
        return
    tasks, keys = cloudpickle.loads(function.keywords["content"])
    if len(keys) == 1:
        return
    name = unique_name("bundle")
    length = math.ceil(len(keys) / _PARTS_OF_A_SPLIT_BUNDLE)
    parts = []
    for start in range(0, len(keys), length):
        some_keys = keys[start : start + length]
        some_tasks = {each: tasks[each] for each in _in_running_order(tasks, some_keys)}
        shared = function.keywords["shared_keys"]
        parts.append(_add_bundle(graph, (name, start), some_tasks, some_keys, shared))
    add_combination(graph, key, _join_results, parts)


def _join_results(*parts: list[Any] | None) -> list[Any]:
    """Join the results of bundles. Those of bundles that only write are not fetched."""
    return [result for part in parts for result in part or ()]


def _plan_bundles(task_counts: list[int], threads: int) -> list[slice]:
    """Cut the keys into bundles with about equal numbers of tasks."""
    min_per_thread = math.ceil(len(task_counts) / (_MAX_RESULTS_PER_BUNDLE * threads))
    n_bundles = threads * max(_BUNDLES_PER_THREAD, min_per_thread)
    cumulative = np.cumsum(task_counts)
    targets = cumulative[-1] * np.arange(1, n_bundles + 1) // n_bundles
    ends = np.unique(np.searchsorted(cumulative, targets) + 1)
    return list(map(slice, [0, *ends], ends))


def _separate(graph: Graph, keys: list[Key]) -> tuple[list[set[Key]], list[Key]] | None:
    """Split a graph into each key's own tasks, and the values that the keys share.

    Return None if a task is not kmedist's, or if two keys need one that is costly to repeat.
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
            if is_value and len(shared | {key}) <= _MAX_SHARED_VALUES:
                shared.add(key)
            elif key not in tasks:
                name = _name_of(key)
                is_ours = isinstance(node, Task) and name.startswith(PREFIX)
                if not is_ours or (key in taken and not name.startswith(_REPEATABLE)):
                    return None
                tasks.add(key)
                waiting += node.dependencies
        tasks_by_key.append(tasks)
        taken |= tasks
    return tasks_by_key, list(shared)


def _run_bundle(*shared_values: object, shared_keys: list[Key], content: bytes) -> list[Any]:
    """Run one bundle's tasks, one after another. Meanwhile a thread reads the next stored chunk."""
    tasks, keys = cloudpickle.loads(content)
    values = dict(zip(shared_keys, shared_values, strict=True))
    # A worker that died in this bundle may have stored its first blocks.
    to_do = list(dropwhile(lambda key: _is_done(tasks[key]), keys))
    values |= dict.fromkeys(keys[: len(keys) - len(to_do)])
    order = _in_running_order(tasks, to_do)
    uses_left = Counter(chain(keys, *(tasks[key].dependencies for key in order)))
    reads = [
        key for key in order if _name_of(key).startswith(_READ) and not tasks[key].dependencies
    ]
    following = dict(pairwise(reads))
    begun: dict[Key, Future[Any]] = {}
    with ThreadPoolExecutor(1) as reader:
        for key in order:
            values[key] = begun.pop(key).result() if key in begun else tasks[key](values)
            if key in following:
                begun[following[key]] = reader.submit(tasks[following[key]])
            for used in tasks[key].dependencies:
                uses_left[used] -= 1
                if not uses_left[used]:
                    del values[used]
    return [values[key] for key in keys]


def _is_done(task: Task) -> bool:
    return isinstance(task.func, Effect) and task.func.is_done()


def _in_running_order(tasks: Graph, keys: list[Key]) -> list[Key]:
    """Sort tasks topologically, depth first, so that few results are held at a time."""
    order: dict[Key, None] = {}
    waiting = keys[::-1]
    while waiting:
        key = waiting[-1]
        needed = [each for each in tasks[key].dependencies if each in tasks and each not in order]
        if needed:
            waiting += sorted(needed, key=_place_of, reverse=True)
        else:
            order[waiting.pop()] = None
    return list(order)


def _name_of(key: Key) -> str:
    return str(key[0] if isinstance(key, tuple) else key)


def _place_of(key: Key) -> tuple[int, ...]:
    return key[1:] if isinstance(key, tuple) else ()
