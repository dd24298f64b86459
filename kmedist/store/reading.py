"""Opening a finished store."""

from dataclasses import dataclass
from typing import Any

from kmedist.cluster.graphs import Graph, add_task, unique_name
from kmedist.cluster.running import run
from kmedist.errors import StoreError
from kmedist.hashing import fingerprint
from kmedist.store.arrays import StoredArray
from kmedist.store.location import DamagedError, Location, storage_errors


@dataclass(frozen=True)
class Generation:
    """One job's output: its attributes, and its arrays by name."""

    store: Location
    name: str
    attributes: dict[str, Any]
    arrays: dict[str, StoredArray]

    @classmethod
    def read(cls, store: Location, name: str) -> "Generation":
        """Read the metadata, as it stands."""
        metadata = (store / name).read_metadata()
        if not isinstance(metadata, dict) or not isinstance(metadata.get("attributes"), dict):
            raise DamagedError(store, "its attributes are missing or cannot be understood")
        members = {member: (store / name / member).read_metadata() for member in (store / name).children()}
        arrays = {member: StoredArray(store, name, member, found) for member, found in members.items() if found}
        return cls(store, name, metadata["attributes"], arrays)

    @property
    def kind(self) -> str:
        return self.attributes["kind"]

    @property
    def checksum(self) -> str:
        """Covers all the metadata; each chunk has a checksum of its own."""
        return fingerprint(self.attributes, {name: array.metadata for name, array in self.arrays.items()})

    def verify(self) -> None:
        """Read every chunk, on the workers."""
        graph: Graph = {}
        for array in self.arrays.values():
            name = unique_name("verify")
            for index in array.indices():
                add_task(graph, (name, *index), _check_chunk, array=array, index=index)
        run(graph, list(graph), "Verifying")


def _check_chunk(array: StoredArray, index: tuple[int, ...]) -> None:
    array.read(index)


def open_store(path: Any) -> Generation:
    """The finished generation. Metadata and the presence of chunks are checked now, chunks when read."""
    store = Location.of(path)
    with storage_errors(store):
        pointer = store.read_pointer()
        if pointer is None:
            problem = "is not a kmedist store" if store.exists() else "does not exist"
            raise StoreError(f"{store} {problem}. Give a path that kmedist wrote a result or a model to.")
        if pointer.current is None:
            raise StoreError(
                f"The store {store} is unfinished: its job was stopped, or is still running. "
                "Run the same job again to resume it."
            )
        generation = Generation.read(store, pointer.current)
        if generation.checksum != pointer.checksum:
            raise DamagedError(store, "its metadata fails its checksum")
        for array in generation.arrays.values():
            if absent := array.absent():
                raise DamagedError(store, f"chunk c/{'/'.join(map(str, min(absent)))} of {array.name!r} is missing")
    return generation
