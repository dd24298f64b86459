"""Opening a finished store, as a chain of generations.

A generation is one job's output. One that was appended names its *base*, and also keeps an *index*:
a copy of its latest bases' metadata, so that the next append opens few files. With k bases it
indexes as many as the largest power of two that divides k, as in a Fenwick tree. So a chain of n is
covered by log n files, none of which is ever rewritten. An index only saves time: one that is
absent or damaged is passed over, and ``load`` reads the generations themselves.
"""

import gzip
import json
import math
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from kmedist.compute.execution import run_graph
from kmedist.compute.graphs import Graph, add_task, unique_name
from kmedist.errors import StoreError
from kmedist.hashing import fingerprint
from kmedist.store.location import DamagedError, Location, storage_errors
from kmedist.store.stored_array import SmallValues, StoredArray, chunk_key
from kmedist.store.upgrade import upgrade_attributes
from kmedist.typing import PathLike

# The member of a generation in which a job keeps its progress. It is no part of the result.
CHECKPOINT = "checkpoint"

_PER_BAG_ARRAYS = re.compile(
    r"ids|labels|groups|bag_weights|offsets|weight_totals|sizes|vocabulary|meta_.*"
    r"|bag_positions|file_digests"
)
# A larger array repays the cost of opening it.
_MAX_INDEXED_VALUES = 1024


@dataclass(frozen=True)
class Generation:
    """One job's output: attributes, and arrays by name. One that was appended has a ``base``."""

    store: Location
    name: str
    written_attributes: dict[str, Any]
    arrays: dict[str, StoredArray]
    base: "Generation | None" = field(default=None, repr=False, compare=False)

    @cached_property
    def attributes(self) -> dict[str, Any]:
        """The attributes as the newest format has them. The checksum covers the written ones."""
        return upgrade_attributes(self.written_attributes)

    @property
    def lineage(self) -> list["Generation"]:
        """The generation's bases and then itself, oldest first."""
        parts = [self]
        while parts[-1].base is not None:
            parts.append(parts[-1].base)
        return parts[::-1]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the chain as a list, since a year of daily parts is too deep to recurse."""
        parts = [
            (each.store, each.name, each.written_attributes, each.arrays) for each in self.lineage
        ]
        return _chained, (parts,)

    @classmethod
    def read(cls, store: Location, name: str) -> "Generation":
        """Read a generation's metadata as it stands, with no check against a checksum."""
        folder = store / name
        metadata = folder.read_metadata()
        if not isinstance(metadata, dict) or not isinstance(metadata.get("attributes"), dict):
            raise DamagedError(store, "its attributes are missing or cannot be understood")
        arrays = {}
        for member in folder.children():
            array_metadata = (folder / member).read_metadata()
            if array_metadata and member != CHECKPOINT:
                arrays[member] = StoredArray(store, name, member, array_metadata)
        return cls(store, name, metadata["attributes"], arrays)

    @property
    def kind(self) -> str:
        return self.attributes["kind"]

    @property
    def checksum(self) -> str:
        """The fingerprint of all the metadata. Each chunk has a checksum of its own."""
        return fingerprint(
            self.written_attributes, {name: array.metadata for name, array in self.arrays.items()}
        )

    def files(self) -> Iterator[str]:
        """Name the files that a whole generation has, within its folder."""
        yield "zarr.json"
        for name, array in self.arrays.items():
            yield f"{name}/zarr.json"
            yield from (f"{name}/{chunk_key(index)}" for index in array.indices())

    def verify(self) -> None:
        """Raise if any chunk, here or in a base, is damaged. The workers read them."""
        graph: Graph = {}
        arrays = [array for part in self.lineage for array in part.arrays.values()]
        for array in arrays:
            name = unique_name("verify")
            for index in array.indices():
                add_task(graph, (name, *index), _check_chunk, array=array, index=index)
        run_graph(graph, list(graph), "Verifying")


def _chained(parts: list[tuple[Any, ...]]) -> Generation | None:
    generation = None
    for fields in parts:
        generation = replace(Generation(*fields), base=generation)
    return generation


def _check_chunk(array: StoredArray, index: tuple[int, ...]) -> None:
    # The values are dropped, so that they do not travel to the client.
    array.read(index)


def open_store(
    path: PathLike,
    check_chunks: bool = True,
    indexed_bases: Callable[[Generation], list[Generation]] | None = None,
) -> Generation:
    """Open the finished generation of a store, with its bases.

    Its metadata and the presence of its chunks are checked now, and each chunk when it is read.
    ``indexed_bases`` gives some of a generation's bases, newest first, which are then not opened.
    """
    store = Location.from_path(path)
    with storage_errors(store):
        link = _link_to_current(store)
        while True:
            try:
                return _open_linked(store, link, check_chunks, indexed_bases)
            except DamagedError:
                # A job may have finished meanwhile, and removed the generation that it replaced.
                opened = link
                link = _link_to_current(store)
                if link == opened:
                    raise


def _open_linked(
    store: Location,
    link: dict[str, Any] | None,
    check_chunks: bool,
    indexed_bases: Callable[[Generation], list[Generation]] | None,
) -> Generation:
    """Open the generation that a link names by its name and checksum, and then its bases."""
    newest_first: list[Generation] = []
    while link is not None:
        part = Generation.read(store, str(link["name"]))
        if part.checksum != link["checksum"]:
            raise DamagedError(store, "its metadata fails its checksum")
        if check_chunks:
            _check_chunks_exist(part)
        newest_first.append(part)
        while indexed_bases is not None and "base" in newest_first[-1].attributes:
            bases = indexed_bases(newest_first[-1])
            if not bases:
                break
            newest_first += bases
        link = newest_first[-1].attributes.get("base")
    generation = newest_first.pop()
    for part in reversed(newest_first):
        generation = replace(part, base=generation)
    return generation


def _link_to_current(store: Location) -> dict[str, Any]:
    """Give the finished generation's name and checksum, as a generation names its base."""
    pointer = store.read_pointer()
    if pointer is None:
        problem = "is not a kmedist store" if store.exists() else "does not exist"
        raise StoreError(
            f"{store} {problem}. Give a path that kmedist wrote a result or a model to."
        )
    if pointer.current is None:
        raise StoreError(
            f"The store {store} is unfinished: its job was stopped, or is still running. "
            "Run the same job again to resume it."
        )
    return {"name": pointer.current, "checksum": pointer.checksum}


def _check_chunks_exist(generation: Generation) -> None:
    for array in generation.arrays.values():
        absent = array.absent()
        if absent:
            chunk = "/".join(map(str, min(absent)))
            raise DamagedError(generation.store, f"chunk c/{chunk} of {array.name!r} is missing")


# The index


def _index_file(generation: Generation) -> Location:
    # In a group's folder, Zarr would warn of a file that it does not know.
    return generation.store / generation.name / "ids" / "bases.json.gz"


def write_index(generation: Generation) -> None:
    """Write a generation's index, unless it has no base or has an intact index already."""
    bases = generation.lineage[:-1]
    if not bases or _read_index(generation):
        return
    # This is the largest power of two that divides the number of bases.
    count = len(bases) & -len(bases)
    index = {
        "base": generation.attributes["base"],
        "parts": [
            {
                "name": part.name,
                "attributes": part.written_attributes,
                "arrays": {
                    name: [array.metadata, _small_values(array)]
                    for name, array in part.arrays.items()
                },
            }
            for part in reversed(bases[-count:])
        ],
    }
    _index_file(generation).write_bytes(
        gzip.compress(json.dumps(index).encode(), compresslevel=1, mtime=0)
    )


def _small_values(array: StoredArray) -> SmallValues | None:
    """Copy an array's values for the index, if it is small and an append will need it."""
    if array.small_values is not None:
        return array.small_values
    if not _PER_BAG_ARRAYS.fullmatch(array.name) or math.prod(array.shape) > _MAX_INDEXED_VALUES:
        return None
    with suppress(DamagedError):
        values = array.read()
        return values.dtype.str, values.ravel().tolist()
    return None


def _read_index(generation: Generation) -> list[Generation]:
    """Read the bases that a generation indexes, newest first. A damaged index gives none."""
    store = generation.store
    with storage_errors(store):
        try:
            content = _index_file(generation).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return []
    try:
        index = json.loads(gzip.decompress(content))
    except (gzip.BadGzipFile, zlib.error, EOFError, ValueError):
        return []
    if index["base"] != generation.attributes["base"]:
        return []
    bases = []
    for part in index["parts"]:
        arrays = {
            name: StoredArray(store, part["name"], name, metadata, small_values)
            for name, (metadata, small_values) in part["arrays"].items()
        }
        bases.append(Generation(store, part["name"], part["attributes"], arrays))
    return bases


def open_for_appending(path: PathLike) -> Generation:
    """Open the finished generation, taking its bases from the indexes. Check no chunk."""
    return open_store(path, check_chunks=False, indexed_bases=_read_index)
