"""Writing a store so that it can be resumed, and so that a failure harms no earlier result."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from functools import partial
from types import TracebackType
from typing import Any, Self

import dask.array as da
import numpy as np

from kmedist.compute.dry_run import output_path, stop_if_long
from kmedist.compute.execution import require_visible, run_graph, run_in_waves
from kmedist.compute.graphs import (
    Effect,
    Graph,
    Key,
    add_effect,
    add_task,
    even_chunks,
    graph_of,
    needed_for,
    unique_name,
)
from kmedist.compute.planning import CHUNK_BYTES
from kmedist.compute.progress import StageLike, as_stage
from kmedist.errors import DataError, KmedistError, OptionError, StorageError, StoreError
from kmedist.hashing import fingerprint
from kmedist.store.claim import Claim, generation_name
from kmedist.store.columns import Column
from kmedist.store.disk import is_temporary_file
from kmedist.store.generation import CHECKPOINT, Generation, open_store, write_index
from kmedist.store.location import DamagedError, Location, storage_errors
from kmedist.store.output_files import refuse_overlap
from kmedist.store.stored_array import Index, StoredArray
from kmedist.typing import PathLike

log = logging.getLogger("kmedist")

# Lazy arrays by name, each with the names of its dimensions.
Blocks = Mapping[str, tuple[da.Array, Sequence[str]]]

# What a text takes while its chunk is read or written.
_TEXT_BYTES = 256
_NOTHING_TO_DO = "%s is already complete; nothing was computed."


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
        self._path = Location.from_path(path)
        self._inputs = inputs
        self.store = Location.from_path(output_path(path))
        self._kind = kind
        self._job = job
        self._base = base
        self._name = generation_name(kind, job, base)
        self._claim = Claim(self.store, self._name, base, overwrite)
        self._attributes: dict[str, Any] = {}
        self._arrays: dict[str, StoredArray] = {}
        self._n_computed = 0
        self._n_reused = 0
        # The arrays of floats that are mostly zeros, and so are compressed.
        self.sparse_arrays: set[str] = set()

    def __enter__(self) -> Self:
        """Claim the store for this job."""
        with storage_errors(self.store):
            if self._base is None and not self._is_finished():
                refuse_overlap(self._path.url, self._inputs)
            self._claim.check()
        self._claim.take()
        return self

    def _is_finished(self) -> bool:
        """Tell whether the store has this job's completion mark."""
        try:
            pointer = self.store.read_pointer()
        except DamagedError:
            return False
        return pointer is not None and self._claim.is_own(pointer.current)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not isinstance(error, KmedistError) or error.retryable:
            return
        if self._claim.is_taken_over():
            # The winner removed this job's files, so that is what went wrong, whatever was raised.
            self._claim.give_up()
            raise self._claim.taken_over() from None
        # Bad input would fail again, so nothing is kept, and the mended job may have the path.
        if isinstance(error, DataError | OptionError):
            self._claim.give_up()

    @property
    def _folder(self) -> Location:
        return self._claim.folder

    @property
    def checkpoints(self) -> Location:
        """The folder for the job's checkpoints, which lasts until the header is written."""
        return self._folder / CHECKPOINT

    def array(self, name: str) -> StoredArray:
        return self._arrays[name]

    def written_bytes(self) -> int:
        """Measure what this job has written so far, in any attempt."""
        filesystem, path = self._folder.filesystem()
        with storage_errors(self.store):
            return filesystem.du(path) if filesystem.exists(path) else 0

    def finished(self) -> Generation | None:
        """Open this same job's result, if it is there and whole. Otherwise return None."""
        if self._claim.is_redone:
            return None
        try:
            generation = open_store(self.store.url)
            if not self._claim.is_own(generation.name):
                return None
            generation.verify()
        except StorageError:
            raise
        except StoreError:
            return None
        log.info(_NOTHING_TO_DO, self.store)
        return generation

    def earlier_attempt(self) -> Generation | None:
        """Open what this same job wrote before, if that has an intact header."""
        try:
            generation = Generation.read(self.store, self._claim.generation)
        except DamagedError:
            return None
        attributes = dict(generation.written_attributes)
        return generation if attributes.pop("checksum", None) == fingerprint(attributes) else None

    def write_header(
        self,
        attributes: Mapping[str, Any],
        arrays: Mapping[str, tuple[Column, Sequence[str] | None]],
    ) -> None:
        """Write the attributes, and small arrays as {name: (values, dimension names or None)}."""
        self._arrays = {}
        self._attributes = self._stored_attributes(attributes)
        with self._claim.held():
            earlier = self.earlier_attempt()
            checksum = self._attributes["checksum"]
            if earlier is not None and earlier.attributes["checksum"] != checksum:
                # Chunks of another header, as with another feature map, must not be mixed in.
                self._claim.branch(checksum)
                earlier = self.earlier_attempt()
            if earlier is None:
                self._claim.clear(self._folder)
                self._claim.make_folder()
            for name, (values, dimensions) in arrays.items():
                self._write_small_array(name, values, dimensions)
            if earlier is None:
                self._claim.confirm()
                self._folder.write_group(self._attributes)

    def write_array(self, name: str, values: np.ndarray, dimensions: Sequence[str]) -> None:
        """Write a small array that was not known when the header was written."""
        with self._claim.held():
            self._write_small_array(name, values, dimensions)

    def _stored_attributes(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """Add the job's identity and a checksum to the attributes, as JSON will give them back."""
        identity: dict[str, Any] = {"kind": self._kind, "fingerprint": self._job}
        if self._base is not None:
            identity["fingerprint"] = self._name.removeprefix("g")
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
                self._claim.confirm()
                array.write(np.asarray(values[rows_there])[:, *others], index)

    def _declare(
        self, name: str, like: Any, chunks: Index, dimensions: Sequence[str] | None
    ) -> StoredArray:
        """Write an array's metadata. Chunks that were written under any other are removed."""
        dimensions = dimensions or [f"{name}_{axis}" for axis in range(like.ndim)]
        generation = self._claim.generation
        is_sparse = name in self.sparse_arrays
        array = StoredArray.describe(
            self.store, generation, name, like, chunks, dimensions, is_sparse
        )
        earlier_metadata = array.location.read_metadata()
        if earlier_metadata != array.metadata:
            if earlier_metadata is None or name == CHECKPOINT:
                array.location.remove()
            else:
                self._claim.clear(array.location)
            array.location.write_metadata(array.metadata)
        self._arrays[name] = array
        return array

    def write_blocks(
        self, arrays: Blocks, stage: StageLike, checkpoint: da.Array | None = None
    ) -> None:
        """Compute and write the chunks that are missing. Each block is one chunk.

        ``checkpoint`` is an intermediate array in their graph. Its blocks are stored until the
        commit, so that a chunk which takes many tasks resumes part-way too.
        """
        graph = graph_of(*(values for values, _ in arrays.values()))
        writes = self.plan_blocks(graph, arrays)
        if checkpoint is None or not writes:
            run_in_waves(graph, writes, stage)
            return
        try:
            self._write_through(checkpoint, graph, writes, stage)
        except StoreError as error:
            # If the same job finished elsewhere meanwhile, it removed the checkpoint.
            if error.retryable or self.finished() is None:
                raise

    def plan_blocks(self, graph: Graph, arrays: Blocks) -> list[Key]:
        """Add tasks that write the chunks that are absent or damaged, and return their keys."""
        require_visible((self._folder / "zarr.json").url)
        with self._claim.held():
            for name, (values, dimensions) in arrays.items():
                regular_chunks = tuple(map(even_chunks, values.shape, values.chunksize))
                assert values.chunks == regular_chunks, "irregular chunks"
                self._declare(name, values, values.chunksize, dimensions)
        writes = []
        for name, (values, _) in arrays.items():
            array = self._arrays[name]
            missing = _chunks_to_compute(array)
            self._n_reused += values.npartitions - len(missing)
            writes += _add_writes(graph, array, values, missing)
        self._n_computed += len(writes)
        return writes

    def _write_through(
        self, checkpoint: da.Array, graph: Graph, writes: list[Key], stage: StageLike
    ) -> None:
        """Store the blocks of the checkpoint that the writes need, and run the writes on those."""
        with self._claim.held():
            array = self._declare(CHECKPOINT, checkpoint, checkpoint.chunksize, None)
        # It is no part of the result.
        del self._arrays[CHECKPOINT]
        needed = needed_for(graph, writes)
        missing = _chunks_to_compute(array)
        reads: Graph = {}
        for index in array.indices():
            add_task(reads, (checkpoint.name, *index), array.read, index=index)
        absent = {(checkpoint.name, *index) for index in missing}
        graph |= {key: read for key, read in reads.items() if key not in absent}
        to_store = [index for index in missing if (checkpoint.name, *index) in needed]
        stores = _add_writes(graph, array, checkpoint, to_store)
        self._n_reused += len(reads) - len(missing)
        self._n_computed += len(stores)

        stop_if_long(graph, writes + stores, as_stage(stage))
        first_pass = needed_for(graph, stores)
        repeated = first_pass.keys() & needed_for(graph | reads, writes).keys() - reads.keys()
        if 2 * len(repeated) > len(first_pass):
            # Most of the work is shared, as in a shuffle, and two passes would do it twice.
            run_in_waves(graph, writes + stores, stage)
        else:
            # Blocks that are read back need not be computed again when a worker dies.
            run_in_waves(graph, stores, stage)
            run_in_waves(graph | reads, writes, stage)

    def commit(self) -> Generation:
        """Write the completion mark, and only then remove what this result replaces."""
        generation = Generation(
            self.store, self._claim.generation, self._attributes, self._arrays, self._base
        )
        with self._claim.held():
            self.checkpoints.remove()
            files = set(self._folder.files())
            if not files.issuperset(generation.files()):
                raise self._claim.taken_over()
            for name in filter(is_temporary_file, files):
                (self._folder / name).remove_file()
            write_index(generation)
            self._claim.publish(generation)
        self._log_reuse()
        return generation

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


def _chunks_to_compute(array: StoredArray) -> list[Index]:
    """List the chunks that have no file, or whose file fails its checksum."""
    with storage_errors(array.store):
        absent = array.absent()
    graph: Graph = {}
    name = unique_name("check")
    present = [index for index in array.indices() if index not in absent]
    keys = [add_task(graph, (name, *index), array.is_intact, index=index) for index in present]
    intact = run_graph(graph, keys, "Checking earlier work")
    damaged = {index for index, is_intact in zip(present, intact, strict=True) if not is_intact}
    return sorted(absent | damaged)


def _add_writes(
    graph: Graph, array: StoredArray, values: da.Array, indices: list[Index]
) -> list[Key]:
    """Add a task to write each of some blocks, and return their keys."""
    name = unique_name("write")
    keys = []
    for index in indices:
        effect = Effect(partial(array.write, index=index), partial(array.is_intact, index))
        keys.append(add_effect(graph, (name, *index), effect, (values.name, *index)))
    return keys
