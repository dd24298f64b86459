"""``load``, which opens a store of any kind."""

from typing import Any

from kmedist.read.stored import data_in
from kmedist.store.generation import Generation, open_store
from kmedist.typing import PathLike


def load(path: PathLike) -> Any:
    """Open whatever kmedist stored at a path or fsspec URL: data lazily, and the rest whole.

    An unfinished store, or one with a chunk missing, is refused at once. Each chunk's checksum
    is checked whenever it is read.

    Examples
    --------
    >>> from kmedist import Bags
    >>> Bags([[0.0], [1.0]], [0, 2]).save("memory://example.zarr")
    >>> load("memory://example.zarr")
    Bags(1 bags, 2 points, 1 columns)
    """
    return from_generation(open_store(path))


def from_generation(stored: Generation) -> Any:
    """Give what is in an opened store, as an object of the class that wrote it."""
    if stored.kind == "comparison":
        from kmedist.comparison.differences import Differences

        return Differences.from_store(stored)
    if stored.kind != "model":
        return data_in(stored)
    # Imported here because scikit-learn is slow to import.
    from kmedist.learn.model import estimator_named

    return estimator_named(stored.attributes["estimator"], stored).from_store(stored)
