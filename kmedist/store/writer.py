"""Writing a store so that it can be resumed, and so that a failure never harms an earlier result."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import TracebackType
from typing import Any, Self

import dask.array as da
import numpy as np
from dask.optimization import cull

from kmedist.cluster.dry_run import redirected
from kmedist.cluster.execution import require_visible, run, run_in_waves
from kmedist.cluster.graphs import Graph, add_task, even_chunks, graph_of, unique_name
from kmedist.cluster.planning import CHUNK_BYTES
from kmedist.cluster.stage import StageLike
from kmedist.errors import DataError, OptionError, StorageError, StoreError
from kmedist.hashing import fingerprint
from kmedist.store.arrays import Index, StoredArray
from kmedist.store.generation import Generation, open_store
from kmedist.store.index import write_index
from kmedist.store.location import DamagedError, Location, Pointer, storage_errors
from kmedist.store.overlap import refuse_overlap

log = logging.getLogger("kmedist")

Blocks = Mapping[str, tuple[da.Array, Sequence[str]]]

_CHECKPOINT = "checkpoint"
_NOTHING_TO_DO = "%s is already complete; nothing was computed."


def generation_name(kind: str, job: str, base: Generation | None) -> str:
    return f"g{fingerprint(kind, job, *([base.name] if base else []))}"


class StoreWriter:
    """Use as ``with StoreWriter(...) as writer:`` write the header, then the blocks, then commit.

    A job writes into the generation that its fingerprint names. So the same job finds its own
    chunks again, and two different jobs never touch the same file. With ``base``, it extends that generation.
    ``inputs`` are the files and stores that the job reads, which it may not replace.
    """

    def __init__(
        self,
        path: Any,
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
        self._kind, self._job, self._overwrite = kind, job, overwrite
        self._generation, self._base = generation_name(kind, job, base), base
        self._attributes: dict[str, Any] = {}
        self._arrays: dict[str, StoredArray] = {}
        self._computed = self._reused = 0

    def __enter__(self) -> Self:
        with storage_errors(self.store):
            pointer = self._existing_pointer()
            if self._base is None and pointer.current != self._generation:
                refuse_overlap(self._path.url, self._inputs)
            held = pointer.current or pointer.pending or self._generation
            if (
                held not in (self._generation, self._base and self._base.name)
                and not self._overwrite
            ):
                raise StoreError(
                    f"{self.store} holds {'the result' if pointer.current else 'the unfinished work'} of a different "
                    "job (other input or other options). Choose another path, or pass overwrite=True (--overwrite)."
                )
            if pointer.current != self._generation:
                self.store.write_pointer(replace(pointer, pending=self._generation))
        return self

    def _existing_pointer(self) -> Pointer:
        try:
            pointer = self.store.read_pointer()
        except DamagedError:
            if self._overwrite or self.store.generations() == [self._generation]:
                return Pointer()
            raise
        if pointer is None and not self.store.is_vacant():
            raise StoreError(
                f"{self.store} exists and was not written by kmedist, so it is never overwritten. Choose another path."
            )
        return pointer or Pointer()

    def __exit__(
        self, kind: Any, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        # Bad input would fail again, so there is nothing to resume, and the mended job may have the path.
        if not isinstance(error, DataError | OptionError):
            return
        with storage_errors(self.store):
            pointer = self.store.read_pointer()
            if pointer is not None and pointer.pending == self._generation:
                (self.store / self._generation).remove()
                self.store.write_pointer(replace(pointer, pending=None))
                if self.store.children() == ["zarr.json"]:
                    self.store.remove()

    @property
    def checkpoints(self) -> Location:
        """A folder that lasts until the header is written."""
        return self.store / self._generation / _CHECKPOINT

    def array(self, name: str) -> StoredArray:
        return self._arrays[name]

    def written_bytes(self) -> int:
        filesystem, path = (self.store / self._generation).filesystem()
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
        """What this same job wrote before, if it got as far as its header and that is intact."""
        try:
            generation = Generation.read(self.store, self._generation)
        except DamagedError:
            return None
        attributes = dict(generation.attributes)
        return generation if attributes.pop("checksum", None) == fingerprint(attributes) else None

    def write_header(
        self, attributes: Mapping[str, Any], arrays: Mapping[str, tuple[np.ndarray, Any]]
    ) -> None:
        """Write the attributes, and the small arrays as {name: (values, dimension names or None)}."""
        self._arrays = {}
        own: dict[str, Any] = {"kind": self._kind, "fingerprint": self._job}
        if base := self._base:
            own |= {
                "fingerprint": self._generation[1:],
                "base": {"name": base.name, "checksum": base.checksum},
            }
        self._attributes = json.loads(json.dumps({**own, **attributes}))
        self._attributes["checksum"] = fingerprint(self._attributes)
        with storage_errors(self.store):
            earlier = self.earlier_attempt()
            if earlier is None or earlier.attributes != self._attributes:
                # Chunks made under another header, such as another feature map, must not be mixed in.
                self._withdraw()
                (self.store / self._generation).remove()
            for name, (values, dimensions) in arrays.items():
                rows = min(len(values), CHUNK_BYTES // max(1, values[:1].nbytes))
                array = self._declare(name, values, (rows, *values.shape[1:]), dimensions)
                absent = array.absent()
                for index in array.indices():
                    if index in absent or not array.is_intact(index):
                        array.write(values[array.region(index)], index)
            if earlier is None or earlier.attributes != self._attributes:
                (self.store / self._generation).write_group(self._attributes)

    def _withdraw(self) -> None:
        """Take the completion mark off this generation, before any of it is removed."""
        pointer = self._existing_pointer()
        if pointer.current == self._generation:
            base = self._base
            self.store.write_pointer(
                Pointer(base and base.name, base and base.checksum, self._generation)
            )  # type: ignore[arg-type]

    def _declare(
        self, name: str, like: Any, chunks: Index, dimensions: Sequence[str] | None
    ) -> StoredArray:
        dimensions = dimensions or [f"{name}_{axis}" for axis in range(like.ndim)]
        array = StoredArray.describe(self.store, self._generation, name, like, chunks, dimensions)
        found = array.location.read_metadata()
        if found != array.metadata:
            if found is not None:
                self._withdraw()
            array.location.remove()
            array.location.write_metadata(array.metadata)
        self._arrays[name] = array
        return array

    def write_blocks(
        self, arrays: Blocks, stage: StageLike, checkpoint: da.Array | None = None
    ) -> None:
        graph = graph_of(*(values for values, _ in arrays.values()))
        run_in_waves(graph, self.plan_blocks(graph, arrays, checkpoint), stage)

    def plan_blocks(
        self, graph: Graph, arrays: Blocks, checkpoint: da.Array | None = None
    ) -> list[Any]:
        """Add tasks that write the chunks that are not there and intact, and return their keys. A block is a chunk.

        ``checkpoint`` is an intermediate array in their graph. Its blocks are kept until the commit,
        so that a chunk which takes many tasks resumes part-way too.
        """
        require_visible((self.store / self._generation / "zarr.json").url)
        writes = []
        for name, (values, dimensions) in arrays.items():
            assert values.chunks == tuple(map(even_chunks, values.shape, values.chunksize)), (
                "irregular chunks"
            )
            with storage_errors(self.store):
                array = self._declare(name, values, values.chunksize, dimensions)
            missing = _missing(array)
            self._reused += values.npartitions - len(missing)
            writes += _add_writes(graph, array, values, missing)
        if checkpoint is not None and writes:
            with storage_errors(self.store):
                array = self._declare(_CHECKPOINT, checkpoint, checkpoint.chunksize, None)
            needed, missing = cull(graph, writes)[0], _missing(self._arrays.pop(_CHECKPOINT))
            for index in set(array.indices()).difference(missing):
                add_task(graph, (checkpoint.name, *index), array.read, index=index)
                self._reused += 1
            writes += _add_writes(
                graph, array, checkpoint, [i for i in missing if (checkpoint.name, *i) in needed]
            )
        self._computed += len(writes)
        return writes

    def commit(self) -> Generation:
        """Write the completion mark, and only then remove what this result replaces."""
        generation = Generation(
            self.store, self._generation, self._attributes, self._arrays, self._base
        )
        with storage_errors(self.store):
            pointer = self._existing_pointer()
            if self._generation not in (pointer.pending, pointer.current):
                raise StoreError(
                    f"Another job took over {self.store} while this one ran. Give each its own path."
                )
            (self.store / self._generation / _CHECKPOINT).remove()
            write_index(generation)
            # A finished job that is merely run again leaves another's work in progress alone.
            other = None if pointer.pending == self._generation else pointer.pending
            finished = Pointer(self._generation, generation.checksum, other)
            if pointer != finished:
                self.store.write_pointer(finished)
            kept = {other, *(part.name for part in generation.lineage)}
            for name in self.store.generations():
                if name not in kept:
                    (self.store / name).remove()
            (self.store / self._generation).remove_temporary_files()
            if other is None:
                self.store.remove_temporary_files(recursive=False)
        if self._reused and self._computed:
            log.info(
                "Resumed %s: %d blocks were there, %d were computed.",
                self.store,
                self._reused,
                self._computed,
            )
        elif self._reused:
            log.info(_NOTHING_TO_DO, self.store)
        return generation


def _missing(array: StoredArray) -> list[Index]:
    """The chunks to compute. A file that exists is not enough: it has to pass its checksum."""
    with storage_errors(array.store):
        absent = array.absent()
    graph: Graph = {}
    name, present = (
        unique_name("check"),
        [index for index in array.indices() if index not in absent],
    )
    keys = [add_task(graph, (name, *index), array.is_intact, index=index) for index in present]
    intact = run(graph, keys, "Checking earlier work")
    return sorted(absent | {index for index, good in zip(present, intact, strict=True) if not good})


def _add_writes(
    graph: Graph, array: StoredArray, values: da.Array, indices: list[Index]
) -> list[Any]:
    name = unique_name("write")
    return [
        add_task(graph, (name, *index), array.write, (values.name, *index), index=index)
        for index in indices
    ]
