"""``load``, which opens a store of any kind."""

from typing import Any

from kmedist.data import Bags, Embeddings, Gaussians, Gram
from kmedist.data.coreset import Coreset
from kmedist.errors import StoreError
from kmedist.read.subjects import with_stored_subjects
from kmedist.store.generation import Generation, open_store
from kmedist.typing import PathLike

DATA_CLASSES: dict[str, type[Bags | Gaussians | Embeddings | Gram | Coreset]] = {
    Bags.kind: Bags,
    Gaussians.kind: Gaussians,
    Embeddings.kind: Embeddings,
    Gram.kind: Gram,
    Coreset.kind: Coreset,
}


def load(path: PathLike) -> Any:
    """Open whatever kmedist stored at a path or fsspec URL: data lazily, a model whole.

    An unfinished store, or one with a chunk missing, is refused at once. Each chunk's checksum
    is checked whenever it is read.

    Examples
    --------
    >>> Bags([[0.0], [1.0]], [0, 2]).save("memory://example.zarr")
    >>> load("memory://example.zarr")
    Bags(1 bags, 2 points, 1 columns)
    """
    return from_generation(open_store(path))


def from_generation(stored: Generation) -> Any:
    """The data or model in an opened store, as an object of the class that wrote it."""
    if stored.kind in DATA_CLASSES:
        data = DATA_CLASSES[stored.kind].from_store(stored)
        if isinstance(data, Coreset):
            return data
        return with_stored_subjects(data, is_appended=stored.base is not None)
    if stored.kind == "model":
        # Imported here because scikit-learn is slow to import.
        from kmedist.models.parameters import estimator_named

        return estimator_named(stored.attributes["estimator"], stored).from_store(stored)
    raise StoreError(
        f"{stored.store} holds a {stored.kind!r}, which this version of kmedist cannot open. "
        "Upgrade kmedist."
    )
