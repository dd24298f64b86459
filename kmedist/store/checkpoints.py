"""Small files in which a long pass or solve keeps its progress, within or beside its output."""

import io
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any
from zipfile import BadZipFile

import dask.array as da
import numpy as np

from kmedist import context
from kmedist.compute import progress
from kmedist.compute.dry_run import is_dry_run
from kmedist.compute.execution import run, splits_into_waves
from kmedist.compute.graphs import Graph, Key, add_task, add_tree, graph_of, row_key, unique_name
from kmedist.compute.planning import Resources
from kmedist.compute.stage import StageLike, as_stage
from kmedist.hashing import fingerprint
from kmedist.store.location import Location, storage_errors

log = logging.getLogger("kmedist")

_SECONDS_BETWEEN = 30.0
# A sum can be saved only between waves of terms. Longer waves leave threads idle less often.
_BLOCKS_PER_THREAD = 16
# More tasks than this go in waves even without checkpoints, which spares the client's memory.
_MOST_AT_ONCE = 256
_MOST_WAVES = 64


def kept_in(folder: Location) -> AbstractContextManager[None]:
    """Keep checkpoints in a folder, for the length of a ``with`` block."""
    return context.using(checkpoint_folder=folder.url)


def are_kept() -> bool:
    return context.current().checkpoint_folder is not None


class Checkpoint:
    """One file of arrays, written by the client. ``identity`` tells it from the job's others."""

    def __init__(self, *identity: object) -> None:
        folder = context.current().checkpoint_folder
        assert folder is not None
        self._file = Location(folder) / f"{fingerprint(identity)}.npz"
        self._last_written = time.monotonic()

    def read(self) -> list[np.ndarray] | None:
        """The arrays that were last written, or None if the file is absent or damaged."""
        with storage_errors(self._file):
            try:
                content = self._file.read_bytes()
            except FileNotFoundError:
                return None
        try:
            with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
                return [arrays[f"arr_{i}"] for i in range(len(arrays))]
        except (OSError, ValueError, KeyError, EOFError, BadZipFile):
            return None

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._last_written >= _SECONDS_BETWEEN

    def note(self, *arrays: Any, now: bool = False) -> None:
        """Write the arrays, if the last write was long enough ago or it must be done ``now``."""
        if not (now or self.is_due):
            return
        content = io.BytesIO()
        np.savez(content, *arrays)
        with storage_errors(self._file):
            self._file.write_bytes(content.getvalue())
        self._last_written = time.monotonic()


def resumable_sum(
    graph: Graph, terms: Sequence[Key], stage: StageLike, identity: object = None
) -> list[np.ndarray]:
    """Add up tasks that each give a list of arrays, position by position.

    ``identity`` covers whatever the terms depend on, beyond the job itself. With one, a job that
    keeps checkpoints goes on from the terms that it had summed. Terms are always added in the
    same pairs, so the result depends neither on interruptions nor on the size of the cluster.
    """
    stage = as_stage(stage)
    checkpoint = Checkpoint("sum", identity) if identity is not None and are_kept() else None
    if is_dry_run() or not (checkpoint or splits_into_waves(graph, terms, _MOST_AT_ONCE)):
        return _sum_in_pairs(graph, terms, replace(stage, sample_keys=terms))

    n_done, subtotals = (0, []) if checkpoint is None else _read_subtotals(checkpoint)
    if n_done:
        log.info("Resumed a sum: %d of its %d blocks were there.", n_done, len(terms))
    waves = _waves(n_done, len(terms))
    with progress.stage(stage.label, len(waves)) as advance:
        for wave in waves:
            subtotals.append(_sum_in_pairs(graph, terms[wave.start : wave.stop], None))
            is_last = wave.stop >= len(terms)
            # As in counting in binary, there is one subtotal for each bit of the terms so far.
            n_subtotals = 1 if is_last else wave.stop.bit_count()
            while len(subtotals) > n_subtotals:
                subtotals[-2:] = [_add(*subtotals[-2:])]
            arrays = [array for subtotal in subtotals for array in subtotal]
            if checkpoint is not None:
                checkpoint.note(min(wave.stop, len(terms)), n_subtotals, *arrays, now=is_last)
            advance()
    return subtotals[0]


def resumable_rows(
    graph: Graph, keys: Sequence[Key], stage: StageLike, identify: Callable[[], object]
) -> Iterator[list[np.ndarray]]:
    """The results of tasks that each give some arrays with rows, joined into runs, in order.

    Many tasks go in waves, so that the client need not hold all their results at once. A job that
    keeps checkpoints goes on from the runs that it had. ``identify`` gives whatever the results
    depend on, beyond the job itself.
    """
    stage = as_stage(stage)
    length = _BLOCKS_PER_THREAD * Resources.current().threads
    most_at_once = length if are_kept() else max(length, _MOST_AT_ONCE)
    if is_dry_run() or not splits_into_waves(graph, keys, most_at_once):
        yield _joined(run(graph, keys, stage))
        return
    log_of_runs = _RunLog(identify()) if are_kept() else None
    n_done = 0
    for n_done, arrays in log_of_runs.read() if log_of_runs else ():  # noqa: B007
        yield arrays
    if n_done:
        log.info("Resumed: %d of %d blocks were there.", n_done, len(keys))
    with progress.stage(stage.label, len(keys) - n_done) as advance:
        while n_done < len(keys):
            wave = keys[n_done : n_done + length]
            began = time.monotonic()
            arrays = _joined(run(graph, wave))
            # Threads are idle at the end of a wave, so waves grow until that hardly matters.
            if time.monotonic() - began < _SECONDS_BETWEEN / 2 and length < len(keys) / 16:
                length *= 2
            n_done += len(wave)
            if log_of_runs:
                log_of_runs.note(n_done, arrays)
            for _ in wave:
                advance()
            yield arrays


def _joined(results: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    return [np.concatenate(arrays) for arrays in zip(*results, strict=True)]


class _RunLog:
    """Checkpoints that follow one another. Each is named by the count of tasks before it."""

    def __init__(self, identity: object) -> None:
        self._identity = fingerprint(identity)
        self._next = Checkpoint("rows", self._identity, 0)
        self._unwritten: list[list[np.ndarray]] = []

    def read(self) -> Iterator[tuple[int, list[np.ndarray]]]:
        """Each run's arrays, with the count of tasks up to its end."""
        while (saved := self._next.read()) is not None:
            n_done, *arrays = saved
            self._next = Checkpoint("rows", self._identity, int(n_done))
            yield int(n_done), arrays

    def note(self, n_done: int, arrays: list[np.ndarray]) -> None:
        self._unwritten.append(arrays)
        if self._next.is_due:
            self._next.note(n_done, *_joined(self._unwritten), now=True)
            self._next = Checkpoint("rows", self._identity, n_done)
            self._unwritten = []


def compute_resumably(
    array: da.Array, stage: StageLike, identify: Callable[[], object]
) -> np.ndarray:
    """An array that is chunked by rows alone, by way of ``resumable_rows``."""
    graph = graph_of(array)
    name = unique_name("listed")
    keys = [
        add_task(graph, (name, block), _listed, row_key(array, block))
        for block in range(array.numblocks[0])
    ]
    values = np.empty(array.shape, array.dtype)
    start = 0
    for [rows] in resumable_rows(graph, keys, stage, lambda: (identify(), array.chunks)):
        values[start : start + len(rows)] = rows
        start += len(rows)
    return values


def _listed(block: np.ndarray) -> list[np.ndarray]:
    return [block]


def _sum_in_pairs(graph: Graph, terms: Sequence[Key], stage: StageLike) -> list[np.ndarray]:
    return run(graph, [add_tree(graph, terms, _add, fan_in=2)], stage)[0]


def _add(*terms: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [sum(arrays[1:], arrays[0]) for arrays in zip(*terms, strict=True)]


def _read_subtotals(checkpoint: Checkpoint) -> tuple[int, list[list[np.ndarray]]]:
    """How many terms an earlier attempt had summed, and its subtotals."""
    saved = checkpoint.read()
    if saved is None:
        return 0, []
    n_done, n_subtotals, *arrays = saved
    width = len(arrays) // int(n_subtotals)
    return int(n_done), [arrays[start : start + width] for start in range(0, len(arrays), width)]


def _waves(start: int, n_terms: int) -> list[range]:
    """The runs of terms to sum at once. Each is a whole branch of the tree of pairs."""
    wanted = max(_BLOCKS_PER_THREAD * Resources.current().threads, n_terms / _MOST_WAVES)
    longest = 2 ** math.ceil(math.log2(wanted))
    waves = []
    while start < n_terms:
        # This is the largest power of two, up to the longest, that divides the start.
        length = math.gcd(start, longest)
        waves.append(range(start, start + length))
        start += length
    return waves
