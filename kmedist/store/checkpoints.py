"""Small files in which a long sum or solve keeps its progress, inside the store that it is for."""

import io
import logging
import math
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any
from zipfile import BadZipFile

import numpy as np

from kmedist import context
from kmedist.cluster import progress
from kmedist.cluster.dry_run import is_dry_run
from kmedist.cluster.execution import run
from kmedist.cluster.graphs import Graph, Key, add_tree
from kmedist.cluster.planning import Resources
from kmedist.cluster.stage import StageLike, as_stage
from kmedist.hashing import fingerprint
from kmedist.store.location import Location, storage_errors

log = logging.getLogger("kmedist")

_SECONDS_BETWEEN = 30.0
# A sum can be saved only between waves of terms. Longer waves leave threads idle less often.
_BLOCKS_PER_THREAD = 16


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

    def note(self, *arrays: Any, now: bool = False) -> None:
        """Write the arrays, if the last write was long enough ago or it must be done ``now``."""
        if not now and time.monotonic() - self._last_written < _SECONDS_BETWEEN:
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
    if identity is None or not are_kept() or is_dry_run():
        return _sum_in_pairs(graph, terms, replace(stage, sample_keys=terms))

    checkpoint = Checkpoint("sum", identity)
    n_done, subtotals = _read_subtotals(checkpoint)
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
            checkpoint.note(min(wave.stop, len(terms)), n_subtotals, *arrays, now=is_last)
            advance()
    return subtotals[0]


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
    wanted = _BLOCKS_PER_THREAD * Resources.current().threads
    longest = 2 ** math.ceil(math.log2(wanted))
    waves = []
    while start < n_terms:
        # This is the largest power of two, up to the longest, that divides the start.
        length = math.gcd(start, longest)
        waves.append(range(start, start + length))
        start += length
    return waves
