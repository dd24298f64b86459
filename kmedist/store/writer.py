"""Writing a store so that it can be resumed, and so that a failure harms no earlier result."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import TracebackType
from typing import Any, Self

import dask.array as da
import numpy as np

from kmedist.cluster.dry_run import redirected
from kmedist.cluster.execution import require_visible, run, run_in_waves
from kmedist.cluster.graphs import (
    Graph,
    Key,
    add_task,
    even_chunks,
    graph_of,
    needed_for,
    unique_name,
)
from kmedist.cluster.planning import CHUNK_BYTES
from kmedist.cluster.stage import StageLike
from kmedist.errors import DataError, OptionError, StorageError, StoreError
from kmedist.hashing import fingerprint
from kmedist.store.arrays import Index, StoredArray
from kmedist.store.columns import Column
from kmedist.store.generation import Generation, open_store
from kmedist.store.index import write_index
from kmedist.store.location import DamagedError, Location, Pointer, storage_errors
from kmedist.store.overlap import refuse_overlap
from kmedist.typing import PathLike

log = logging.getLogger("kmedist")

# Lazy arrays by name, each with the names of its dimensions.
Blocks = Mapping[str, tuple[da.Array, Sequence[str]]]

_CHECKPOINT = "checkpoint"
# What a text takes while its chunk is read or written.
_TEXT_BYTES = 256
_NOTHING_TO_DO = "%s is already complete; nothing was computed."


def generation_name(kind: str, job: str, base: Generation | None) -> str:
    """The name of the generation that a job writes, on top of ``base`` if it appends."""
    if base is None:
        return f"g{fingerprint(kind, job)}"
    return f"g{fingerprint(kind, job, base.name)}"


class StoreWriter:
    """Writes one job's result: within a ``with`` block, the header, the blocks, then the commit.

    A job writes into the generation that its fingerprint names. So the same job finds its own
    chunks again, and two different jobs never touch the same file. With ``base``, it extends that
    generation. ``inputs`` are the files and stores that the job reads, which it may not replace.
    """

    def __init__(
        self,
        path: PathLike,
        kind: str,
        job: str,
        overwrite: bool,
        base: Generation | None = None,
        *,
        inputs: Sequence[str],
    ) -> None:
        self._path = Location.of(path)
        self._inputs = inputs
        self.store = Location.of(redirected(path))
        self._kind = kind
        self._job = job
        self._overwrite = overwrite
        self._base = base
        self._generation = generation_name(kind, job, base)
        self._folder = self.store / self._generation
        self._attributes: dict[str, Any] = {}
        self._arrays: dict[str, StoredArray] = {}
        self._n_computed = 0
        self._n_reused = 0

    def __enter__(self) -> Self:
        """Claim the store for this job."""
        with storage_errors(self.store):
            pointer = self._existing_pointer()
            if self._base is None and pointer.current != self._generation:
                refuse_overlap(self._path.url, self._inputs)
            if not self._overwrite:
                self._refuse_other_job(pointer)
            if pointer.current != self._generation:
                self.store.write_pointer(replace(pointer, pending=self._generation))
        return self

    def _refuse_other_job(self, pointer: Pointer) -> None:
        """Refuse a store that holds anything but this job's work, or the base that it extends."""
        held = pointer.current or pointer.pending
        is_base = self._base is not None and held == self._base.name
        if held is None or held == self._generation or is_base:
            return
        content = "the result" if pointer.current else "the unfinished work"
        raise StoreError(
            f"{self.store} holds {content} of a different job (other input or other options). "
            "Choose another path, or pass overwrite=True (--overwrite)."
        )

    def _existing_pointer(self) -> Pointer:
        """The store's pointer. It is blank if the path is vacant, or the damage may be mended."""
        try:
            pointer = self.store.read_pointer()
        except DamagedError:
            if self._overwrite or self.store.generations() == [self._generation]:
                return Pointer()
            raise
        if pointer is None and not self.store.is_vacant():
            raise StoreError(
                f"{self.store} exists and was not written by kmedist, so it is never overwritten. "
                "Choose another path."
            )
        return pointer or Pointer()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # Bad input would fail again, so nothing is kept, and the mended job may have the path.
        if not isinstance(error, DataError | OptionError):
            return
        with storage_errors(self.store):
            pointer = self.store.read_pointer()
            if pointer is not None and pointer.pending == self._generation:
                self._folder.remove()
                self.store.write_pointer(replace(pointer, pending=None))
                if self.store.children() == ["zarr.json"]:
                    self.store.remove()

    @property
    def checkpoints(self) -> Location:
        """The folder for the job's checkpoints, which lasts until the header is written."""
        return self._folder / _CHECKPOINT

    def array(self, name: str) -> StoredArray:
        return self._arrays[name]

    def written_bytes(self) -> int:
        """The size of what this job has written so far, in any attempt."""
        filesystem, path = self._folder.filesystem()
        with storage_errors(self.store):
            return filesystem.du(path) if filesystem.exists(path) else 0

    def finished(self) -> Generation | None:
        """This same job's result, if it is there and whole."""
        try:
            generation = open_store(self.store.url)
            if generation.name != self._generation:
                return None
            generation.verify()
        except StorageError:
            raise
        except StoreError:
            return None
        log.info(_NOTHING_TO_DO, self.store)
        return generation

    def earlier_attempt(self) -> Generation | None:
        """What this same job wrote before, if that has an intact header."""
        try:
            generation = Generation.read(self.store, self._generation)
        except DamagedError:
            return None
        attributes = dict(generation.attributes)
        return generation if attributes.pop("checksum", None) == fingerprint(attributes) else None

    def write_header(
        self,
        attributes: Mapping[str, Any],
        arrays: Mapping[str, tuple[Column, Sequence[str] | None]],
    ) -> None:
        """Write the attributes, and small arrays as {name: (values, dimension names or None)}."""
        self._arrays = {}
        self._attributes = self._stored_attributes(attributes)
        with storage_errors(self.store):
            earlier = self.earlier_attempt()
            is_new = earlier is None or earlier.attributes != self._attributes
            if is_new:
                # Chunks made under another header, as with another feature map, must not be kept.
                self._withdraw()
                self._folder.remove()
            for name, (values, dimensions) in arrays.items():
                self._write_small_array(name, values, dimensions)
            if is_new:
                self._folder.write_group(self._attributes)

    def _stored_attributes(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """The attributes as JSON will give them back, with the job's identity and a checksum."""
        identity: dict[str, Any] = {"kind": self._kind, "fingerprint": self._job}
        if self._base is not None:
            identity["fingerprint"] = self._generation.removeprefix("g")
            identity["base"] = {"name": self._base.name, "checksum": self._base.checksum}
        stored = json.loads(json.dumps({**identity, **attributes}))
        stored["checksum"] = fingerprint(stored)
        return stored

    def _write_small_array(
        self, name: str, values: Column, dimensions: Sequence[str] | None
    ) -> None:
        """Write an array from this process, but for any chunks that are there and intact."""
        value_bytes = _TEXT_BYTES if values.dtype == object else values.dtype.itemsize
        row_bytes = max(1, value_bytes * math.prod(values.shape[1:]))
        rows = min(len(values), CHUNK_BYTES // row_bytes)
        array = self._declare(name, values, (rows, *values.shape[1:]), dimensions)
        absent = array.absent()
        for index in array.indices():
            if index in absent or not array.is_intact(index):
                rows_there, *others = array.region(index)
                array.write(np.asarray(values[rows_there])[:, *others], index)

    def _withdraw(self) -> None:
        """Take the completion mark off this generation, before any of it is removed."""
        pointer = self._existing_pointer()
        if pointer.current != self._generation:
            return
        if self._base is None:
            withdrawn = Pointer(pending=self._generation)
        else:
            withdrawn = Pointer(self._base.name, self._base.checksum, self._generation)
        self.store.write_pointer(withdrawn)

    def _declare(
        self, name: str, like: Any, chunks: Index, dimensions: Sequence[str] | None
    ) -> StoredArray:
        """Write an array's metadata. Chunks that were written under any other are removed."""
        dimensions = dimensions or [f"{name}_{axis}" for axis in range(like.ndim)]
        array = StoredArray.describe(self.store, self._generation, name, like, chunks, dimensions)
        earlier_metadata = array.location.read_metadata()
        if earlier_metadata != array.metadata:
            if earlier_metadata is not None:
                self._withdraw()
            array.location.remove()
            array.location.write_metadata(array.metadata)
        self._arrays[name] = array
        return array

    def write_blocks(
        self, arrays: Blocks, stage: StageLike, checkpoint: da.Array | None = None
    ) -> None:
        """Compute and write the chunks that are missing. See ``plan_blocks``."""
        graph = graph_of(*(values for values, _ in arrays.values()))
        run_in_waves(graph, self.plan_blocks(graph, arrays, checkpoint), stage)

    def plan_blocks(
        self, graph: Graph, arrays: Blocks, checkpoint: da.Array | None = None
    ) -> list[Key]:
        """Add tasks that write the chunks that are absent or damaged, and return their keys.

        Each block is one chunk. ``checkpoint`` is an intermediate array in their graph. Its blocks
        are stored until the commit, so that a chunk which takes many tasks resumes part-way too.
        """
        require_visible((self._folder / "zarr.json").url)
        writes = []
        for name, (values, dimensions) in arrays.items():
            regular_chunks = tuple(map(even_chunks, values.shape, values.chunksize))
            assert values.chunks == regular_chunks, "irregular chunks"
            with storage_errors(self.store):
                array = self._declare(name, values, values.chunksize, dimensions)
            missing = _missing(array)
            self._n_reused += values.npartitions - len(missing)
            writes += _add_writes(graph, array, values, missing)
        if checkpoint is not None and writes:
            writes += self._plan_checkpoint(graph, checkpoint, writes)
        self._n_computed += len(writes)
        return writes

    def _plan_checkpoint(self, graph: Graph, checkpoint: da.Array, writes: list[Key]) -> list[Key]:
        """Have the graph read the stored blocks, and add tasks to store the rest that it needs."""
        with storage_errors(self.store):
            array = self._declare(_CHECKPOINT, checkpoint, checkpoint.chunksize, None)
        # It is no part of the result.
        del self._arrays[_CHECKPOINT]
        needed = needed_for(graph, writes)
        missing = _missing(array)
        for index in set(array.indices()).difference(missing):
            add_task(graph, (checkpoint.name, *index), array.read, index=index)
            self._n_reused += 1
        to_write = [index for index in missing if (checkpoint.name, *index) in needed]
        return _add_writes(graph, array, checkpoint, to_write)

    def commit(self) -> Generation:
        """Write the completion mark, and only then remove what this result replaces."""
        generation = Generation(
            self.store, self._generation, self._attributes, self._arrays, self._base
        )
        with storage_errors(self.store):
            pointer = self._existing_pointer()
            if self._generation not in (pointer.pending, pointer.current):
                raise StoreError(
                    f"Another job took over {self.store} while this one ran. "
                    "Give each its own path."
                )
            self.checkpoints.remove()
            write_index(generation)
            # A finished job that is merely run again leaves another's work in progress alone.
            other_job = None if pointer.pending == self._generation else pointer.pending
            finished = Pointer(self._generation, generation.checksum, other_job)
            if pointer != finished:
                self.store.write_pointer(finished)
            self._remove_leftovers(generation, other_job)
        self._log_reuse()
        return generation

    def _remove_leftovers(self, result: Generation, other_job: str | None) -> None:
        """Remove replaced generations and half-written files, but nothing of a job in progress."""
        kept = {other_job, *(part.name for part in result.lineage)}
        for name in self.store.generations():
            if name not in kept:
                (self.store / name).remove()
        self._folder.remove_temporary_files()
        if other_job is None:
            self.store.remove_temporary_files(recursive=False)

    def _log_reuse(self) -> None:
        if self._n_reused and self._n_computed:
            log.info(
                "Resumed %s: %d blocks were there, %d were computed.",
                self.store,
                self._n_reused,
                self._n_computed,
            )
        elif self._n_reused:
            log.info(_NOTHING_TO_DO, self.store)


def _missing(array: StoredArray) -> list[Index]:
    """The chunks to compute. A file that exists is not enough: it has to pass its checksum."""
    with storage_errors(array.store):
        absent = array.absent()
    graph: Graph = {}
    name = unique_name("check")
    present = [index for index in array.indices() if index not in absent]
    keys = [add_task(graph, (name, *index), array.is_intact, index=index) for index in present]
    intact = run(graph, keys, "Checking earlier work")
    damaged = {index for index, is_intact in zip(present, intact, strict=True) if not is_intact}
    return sorted(absent | damaged)


def _add_writes(
    graph: Graph, array: StoredArray, values: da.Array, indices: list[Index]
) -> list[Key]:
    """Add a task to write each of some blocks, and return their keys."""
    name = unique_name("write")
    return [
        add_task(graph, (name, *index), array.write, (values.name, *index), index=index)
        for index in indices
    ]
