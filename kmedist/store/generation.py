"""Opening a finished store."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

from kmedist.cluster.execution import run
from kmedist.cluster.graphs import Graph, add_task, unique_name
from kmedist.errors import StoreError
from kmedist.hashing import fingerprint
from kmedist.store.arrays import StoredArray
from kmedist.store.location import DamagedError, Location, storage_errors


@dataclass(frozen=True)
class Generation:
    """One job's output: its attributes, and its arrays by name. One that was appended has a ``base``."""

    store: Location
    name: str
    attributes: dict[str, Any]
    arrays: dict[str, StoredArray]
    base: "Generation | None" = field(default=None, repr=False, compare=False)

    @property
    def lineage(self) -> list["Generation"]:
        """Its bases and then itself, oldest first."""
        parts = [self]
        while base := parts[-1].base:
            parts.append(base)
        return parts[::-1]

    @classmethod
    def read(cls, store: Location, name: str) -> "Generation":
        """Read the metadata, as it stands."""
        metadata = (store / name).read_metadata()
        if not isinstance(metadata, dict) or not isinstance(metadata.get("attributes"), dict):
            raise DamagedError(store, "its attributes are missing or cannot be understood")
        members = {
            member: (store / name / member).read_metadata() for member in (store / name).children()
        }
        arrays = {
            member: StoredArray(store, name, member, found)
            for member, found in members.items()
            if found
        }
        return cls(store, name, metadata["attributes"], arrays)

    @property
    def kind(self) -> str:
        return self.attributes["kind"]

    @property
    def checksum(self) -> str:
        """Covers all the metadata; each chunk has a checksum of its own."""
        return fingerprint(
            self.attributes, {name: array.metadata for name, array in self.arrays.items()}
        )

    def verify(self) -> None:
        """Read every chunk, on the workers."""
        graph: Graph = {}
        for array in (array for part in self.lineage for array in part.arrays.values()):
            name = unique_name("verify")
            for index in array.indices():
                add_task(graph, (name, *index), _check_chunk, array=array, index=index)
        run(graph, list(graph), "Verifying")


def _check_chunk(array: StoredArray, index: tuple[int, ...]) -> None:
    array.read(index)


def open_store(
    path: Any,
    check_chunks: bool = True,
    indexed_bases: Callable[[Generation], list[Generation]] | None = None,
) -> Generation:
    """The finished generation. Metadata and the presence of chunks are checked now, chunks when read.

    ``indexed_bases`` gives some of a generation's bases, newest first, which are then not opened.
    """
    store = Location.of(path)
    with storage_errors(store):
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
        parts, link = list[Generation](), {"name": pointer.current, "checksum": pointer.checksum}
        while link is not None:
            parts.append(part := Generation.read(store, str(link["name"])))
            if part.checksum != link["checksum"]:
                raise DamagedError(store, "its metadata fails its checksum")
            for array in part.arrays.values() if check_chunks else ():
                if absent := array.absent():
                    chunk = "/".join(map(str, min(absent)))
                    raise DamagedError(store, f"chunk c/{chunk} of {array.name!r} is missing")
            while (
                indexed_bases
                and "base" in parts[-1].attributes
                and (bases := indexed_bases(parts[-1]))
            ):
                parts += bases
            link = parts[-1].attributes.get("base")  # type: ignore[assignment]
    return reduce(lambda base, part: replace(part, base=base), reversed(parts))
