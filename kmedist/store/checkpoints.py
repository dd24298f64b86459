"""Resuming long passes and solves from small files of progress.

A store resumes by chunk (see ``writer.py``). Everything else resumes from a ``Checkpoint``, which
is kept within or beside the job's output. ``sum_blocks`` and ``resumable_rows`` are the two passes
that use one: the first adds its blocks' results, and the second joins them.
"""

import io
import json
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import fields, replace
from typing import Any
from zipfile import BadZipFile

import dask.array as da
import numpy as np

from kmedist import context
from kmedist.compute import progress
from kmedist.compute.dry_run import is_dry_run
from kmedist.compute.execution import run_graph, splits_into_waves
from kmedist.compute.graphs import (
    Graph,
    Key,
    add_task,
    add_tree,
    graph_of,
    row_key,
    sum_parts,
    unique_name,
)
from kmedist.compute.planning import Resources
from kmedist.compute.progress import StageLike, as_stage
from kmedist.hashing import fingerprint
from kmedist.store.location import Location, storage_errors

log = logging.getLogger("kmedist")

_SECONDS_BETWEEN = 30.0
# A sum can be saved only between waves of terms. Longer waves leave threads idle less often.
_BLOCKS_PER_THREAD = 16
# More tasks than this go in waves even without checkpoints, which spares the client's memory.
_MAX_TASKS_AT_ONCE = 256
_MAX_WAVES = 64
# The member of a checkpoint's file that says, in JSON, how its arrays are nested.
_LAYOUT = "layout"

# Gives whatever a pass's results depend on, beyond the job itself. It may be costly, and is
# called only if checkpoints are kept.
Identify = Callable[[], object]


def checkpointing_in(folder: Location | None) -> AbstractContextManager[None]:
    """Keep checkpoints in a folder for the length of a ``with`` block. With None, keep none."""
    return context.using(checkpoint_folder=None if folder is None else folder.url)


def keeps_checkpoints() -> bool:
    return context.current().checkpoint_folder is not None


class Checkpoint:
    """One file of named values, which the client writes. It does nothing if the job keeps none.

    A value is an array, a number, a string or None; or a dict, list or tuple of values; or an
    instance of one of the dataclasses in ``classes``. Nothing is pickled, so an array of objects
    comes back as an array of text.

    Parameters
    ----------
    *identity
        Values that tell this checkpoint from the job's others.
    classes : sequence of dataclasses
        The classes whose instances it may hold.
    """

    def __init__(self, *identity: object, classes: Sequence[type] = ()) -> None:
        folder = context.current().checkpoint_folder
        self._file = None if folder is None else Location(folder) / f"{fingerprint(identity)}.npz"
        self._classes = {kind.__qualname__: kind for kind in classes}
        self._last_saved = time.monotonic()
        self._exists = False

    def load(self) -> dict[str, Any]:
        """Return the values that were last saved. The dict is empty if no intact file is there."""
        if self._file is None:
            return {}
        with storage_errors(self._file):
            try:
                content = self._file.read_bytes()
            except FileNotFoundError:
                return {}
        try:
            with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
                values = self._unpack(json.loads(arrays[_LAYOUT].tobytes()), arrays)
        except (OSError, ValueError, KeyError, TypeError, EOFError, BadZipFile):
            return {}
        self._exists = True
        return values

    @property
    def is_due(self) -> bool:
        """Whether checkpoints are kept, and this one was last saved long enough ago."""
        return self._file is not None and time.monotonic() - self._last_saved >= _SECONDS_BETWEEN

    def save(self, **values: object) -> None:
        """Replace the saved values with these."""
        if self._file is not None:
            self._write(self._file, values)

    def save_if_due(self, **values: object) -> None:
        """Save the values if the last save was long enough ago."""
        if self.is_due:
            self.save(**values)

    def save_final(self, **values: object) -> None:
        """Save a finished step's values, unless it was so quick that nothing was ever due."""
        if self._exists or self.is_due:
            self.save(**values)

    def _write(self, file: Location, values: Mapping[str, object]) -> None:
        arrays: dict[str, Any] = {}
        layout = json.dumps(self._pack(values, arrays))
        arrays[_LAYOUT] = np.frombuffer(layout.encode(), np.uint8)
        content = io.BytesIO()
        np.savez(content, **arrays)
        with storage_errors(file):
            file.write_bytes(content.getvalue())
        self._last_saved = time.monotonic()
        self._exists = True

    def _pack(self, value: Any, arrays: dict[str, Any]) -> object:
        """Describe a value in JSON, as [kind, content], and move its arrays into ``arrays``."""
        if isinstance(value, np.ndarray | np.generic):
            name = str(len(arrays))
            arrays[name] = value.astype(str) if value.dtype == object else value
            return ["array" if isinstance(value, np.ndarray) else "scalar", name]
        if value is None or isinstance(value, str | int | float):
            return ["json", value]
        if isinstance(value, Mapping):
            return ["dict", [self._pack(item, arrays) for item in value.items()]]
        if isinstance(value, list | tuple):
            kind = "list" if isinstance(value, list) else "tuple"
            return [kind, [self._pack(member, arrays) for member in value]]
        kind = type(value).__qualname__
        if kind not in self._classes:
            raise TypeError(f"a checkpoint can hold a {kind} only if it is among its classes")
        return [kind, [self._pack(getattr(value, field.name), arrays) for field in fields(value)]]

    def _unpack(self, described: Any, arrays: Mapping[str, np.ndarray]) -> Any:
        kind, content = described
        if kind == "json":
            return content
        if kind == "array":
            return arrays[content]
        if kind == "scalar":
            return arrays[content][()]
        members = [self._unpack(member, arrays) for member in content]
        containers = {"dict": dict, "list": list, "tuple": tuple}
        if kind in containers:
            return containers[kind](members)
        return self._classes[kind](*members)


# Sums


def sum_blocks(
    graph: Graph,
    terms: Sequence[Key],
    stage: StageLike,
    identify: Identify | None = None,
    *,
    classes: Sequence[type] = (),
) -> Any:
    """Add up the results of some tasks, one for each block of the data.

    Terms are always added in the same pairs, so the result depends neither on interruptions nor
    on the size of the cluster.

    Parameters
    ----------
    graph, terms
        The graph, and the keys of the tasks to add. Their results are anything that
        ``sum_parts`` adds: values that have ``+``, or lists or dicts of those.
    stage
        The step of the job, for the progress display and a dry run.
    identify : function, optional
        With it, a job that keeps checkpoints goes on from the terms that it had summed.
    classes : sequence of dataclasses
        Any classes among the results, which a ``Checkpoint`` has to know.
    """
    stage = as_stage(stage)
    is_resumable = identify is not None and keeps_checkpoints()
    if is_dry_run() or not (is_resumable or splits_into_waves(graph, terms, _MAX_TASKS_AT_ONCE)):
        return _sum_in_pairs(graph, terms, replace(stage, sample_keys=terms))

    if identify is not None and is_resumable:
        checkpoint = Checkpoint("sum", identify(), classes=classes)
    else:
        with checkpointing_in(None):
            checkpoint = Checkpoint()
    saved = checkpoint.load()
    n_done = saved.get("n_done", 0)
    subtotals = saved.get("subtotals", [])
    if n_done:
        log.info("Resumed a sum: %d of its %d blocks were there.", n_done, len(terms))
    waves = _plan_waves(n_done, len(terms))
    with progress.stage(stage.label, len(waves)) as advance:
        for wave in waves:
            subtotals.append(_sum_in_pairs(graph, terms[wave.start : wave.stop], None))
            is_last = wave.stop >= len(terms)
            # As in counting in binary, there is one subtotal for each bit of the terms so far.
            n_subtotals = 1 if is_last else wave.stop.bit_count()
            while len(subtotals) > n_subtotals:
                subtotals[-2:] = [sum_parts(*subtotals[-2:])]
            if is_last:
                checkpoint.save(n_done=len(terms), subtotals=subtotals)
            else:
                checkpoint.save_if_due(n_done=wave.stop, subtotals=subtotals)
            advance()
    return subtotals[0]


def _sum_in_pairs(graph: Graph, terms: Sequence[Key], stage: StageLike) -> Any:
    return run_graph(graph, [add_tree(graph, terms, sum_parts, fan_in=2)], stage)[0]


def _plan_waves(start: int, n_terms: int) -> list[range]:
    """Cut the remaining terms into runs to sum at once. Each is a branch of the tree of pairs."""
    wanted = max(_BLOCKS_PER_THREAD * Resources.current().threads, n_terms / _MAX_WAVES)
    longest = 2 ** math.ceil(math.log2(wanted))
    waves = []
    while start < n_terms:
        # This is the largest power of two, up to the longest, that divides the start.
        length = math.gcd(start, longest)
        waves.append(range(start, start + length))
        start += length
    return waves


# Rows


def resumable_rows(
    graph: Graph, keys: Sequence[Key], stage: StageLike, identify: Identify
) -> Iterator[list[np.ndarray]]:
    """Run tasks that each give a list of arrays, and yield those joined by rows, wave by wave.

    Many tasks go in waves, so that the client need not hold all their results at once. A job that
    keeps checkpoints first yields the rows that an earlier attempt had saved.
    """
    stage = as_stage(stage)
    length = _BLOCKS_PER_THREAD * Resources.current().threads
    max_at_once = length if keeps_checkpoints() else max(length, _MAX_TASKS_AT_ONCE)
    if is_dry_run() or not splits_into_waves(graph, keys, max_at_once):
        yield _join_rows(run_graph(graph, keys, stage))
        return
    row_log = _RowLog(identify)
    yield from row_log.load()
    n_done = row_log.n_tasks
    if n_done:
        log.info("Resumed: %d of %d blocks were there.", n_done, len(keys))
    with progress.stage(stage.label, len(keys) - n_done) as advance:
        while n_done < len(keys):
            wave = keys[n_done : n_done + length]
            began = time.monotonic()
            arrays = _join_rows(run_graph(graph, wave))
            # Threads are idle at the end of a wave, so waves grow until that hardly matters.
            if time.monotonic() - began < _SECONDS_BETWEEN / 2 and length < len(keys) / 16:
                length *= 2
            n_done += len(wave)
            row_log.append(n_done, arrays)
            for _ in wave:
                advance()
            yield arrays


def _join_rows(results: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    return [np.concatenate(arrays) for arrays in zip(*results, strict=True)]


class _RowLog:
    """A chain of checkpoints, so that no row is written twice.

    Each is named by the number of tasks before it. ``n_tasks`` counts those that are saved.
    """

    def __init__(self, identify: Identify) -> None:
        self._identity = fingerprint(identify()) if keeps_checkpoints() else None
        self._unsaved: list[list[np.ndarray]] = []
        self._continue_from(0)

    def _continue_from(self, n_tasks: int) -> None:
        self.n_tasks = n_tasks
        self._next = Checkpoint("rows", self._identity, n_tasks)

    def load(self) -> Iterator[list[np.ndarray]]:
        """Yield the arrays of each checkpoint in the chain."""
        while True:
            saved = self._next.load()
            if not saved:
                return
            self._continue_from(saved["n_tasks"])
            yield saved["arrays"]

    def append(self, n_tasks: int, arrays: list[np.ndarray]) -> None:
        """Add a wave's arrays, which end after ``n_tasks`` tasks, and save them when it is due."""
        if self._identity is None:
            return
        self._unsaved.append(arrays)
        if self._next.is_due:
            self._next.save(n_tasks=n_tasks, arrays=_join_rows(self._unsaved))
            self._unsaved = []
            self._continue_from(n_tasks)


def compute_resumably(array: da.Array, stage: StageLike, identify: Identify) -> np.ndarray:
    """Compute an array that is chunked by rows alone, by way of ``resumable_rows``."""
    graph = graph_of(array)
    name = unique_name("listed")
    keys = [
        add_task(graph, (name, block), _as_list, row_key(array, block))
        for block in range(array.numblocks[0])
    ]
    values = np.empty(array.shape, array.dtype)
    start = 0
    for [rows] in resumable_rows(graph, keys, stage, lambda: (identify(), array.chunks)):
        values[start : start + len(rows)] = rows
        start += len(rows)
    return values


def _as_list(block: np.ndarray) -> list[np.ndarray]:
    return [block]
