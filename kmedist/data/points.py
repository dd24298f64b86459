"""The rows behind bags and Gaussians, which all subsets of them share."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import dask.array as da
import numpy as np
from dask.typing import Key

from kmedist.compute.graphs import (
    Graph,
    add_task,
    add_value,
    graph_of,
    in_row_blocks,
    map_rows,
    row_key,
    unique_name,
)
from kmedist.data.arrays import content_fingerprint, row_chunks
from kmedist.data.preprocessing import Conversion
from kmedist.hashing import fingerprint
from kmedist.store.generation import Generation
from kmedist.typing import Array

DIMENSIONS = {
    "samples": ("point", "column"),
    "words": ("point",),
    "weights": ("point",),
    "covariances": ("point", "column", "other_column"),
    "source_rows": ("point",),
}


@dataclass(frozen=True, eq=False)
class Points:
    """The arrays that have a row for each point, and where those rows come from.

    Attributes
    ----------
    arrays
        Each is NumPy or Dask, and ``DIMENSIONS`` lists their names. There are either ``samples``,
        or ``words`` that index the ``vocabulary``.
    files
        The name and number of rows of each file. The array ``source_rows`` counts rows through
        them; without it, the points are still in that order.
    identity
        A fingerprint, where one is known without reading the values.
    kept
        The names of the columns that are only carried along, as ``kept_0``, ``kept_1`` and so on.
    input_paths
        The files or stores that the points were read from.
    input_stamps
        For files, what tells whether each has changed since.
    """

    arrays: Mapping[str, Any]
    vocabulary: np.ndarray | None = None
    files: tuple[tuple[str, int], ...] = ()
    identity: str | None = None
    kept: tuple[str, ...] = ()
    input_paths: tuple[str, ...] = ()
    input_stamps: tuple[str, ...] = ()

    @property
    def essential(self) -> list[str]:
        """The arrays that kernels need."""
        return [name for name in self.arrays if name in DIMENSIONS and name != "source_rows"]

    def has(self, name: str) -> bool:
        return name in self.arrays

    @property
    def coordinates(self) -> Any:
        """The array that has the d columns."""
        return self.arrays["samples"] if self.vocabulary is None else self.vocabulary

    @property
    def is_lazy(self) -> bool:
        return any(isinstance(array, da.Array) for array in self.arrays.values())

    @property
    def _widest(self) -> Array:
        """The largest array, which decides how all are cut into blocks."""
        return max(self.arrays.values(), key=lambda array: array.nbytes)

    @property
    def row_bytes(self) -> int:
        return self._widest.nbytes // max(1, len(self._widest))

    def array(self, name: str) -> Any:
        """One of the arrays. ``source_rows`` is made up if the points are in their files' order."""
        if name != "source_rows" or name in self.arrays:
            return self.arrays[name]
        if self.is_lazy:
            return da.arange(len(self._widest), chunks=(row_chunks(self._widest),))
        return np.arange(len(self._widest))

    def chunked(self, name: str) -> da.Array:
        """One of the arrays, in the same blocks of rows as the others."""
        return in_row_blocks(self.array(name), row_chunks(self._widest))

    def chunk_tasks(self) -> tuple[Graph, list[Key], da.Array]:
        """A graph; the key in it of each chunk, a dict of arrays; and one array, for its bounds."""
        arrays = {name: self.chunked(name) for name in self.essential}
        graph = graph_of(*arrays.values())
        task = unique_name("chunk")
        names = list(arrays)
        shared_keys = []
        if self.has("words"):
            names.append("vocabulary")
            shared_keys.append(add_value(graph, unique_name("vocabulary"), self.vocabulary))
        first_array = next(iter(arrays.values()))
        keys = []
        for chunk in range(first_array.numblocks[0]):
            inputs = [row_key(array, chunk) for array in arrays.values()]
            keys.append(add_task(graph, (task, chunk), _named, *inputs, *shared_keys, names=names))
        return graph, keys, first_array

    def identity_after(self, change: object) -> str | None:
        """The identity of these points after a change, given in plain values. None stays None."""
        return fingerprint(self.identity, change) if self.identity else None

    def with_samples(self, samples: Array, identity: str | None) -> Self:
        return replace(self, arrays={**self.arrays, "samples": samples}, identity=identity)

    def converted(self, conversion: Conversion) -> Self:
        """The points with lazy samples, each chunk of which is converted when a job reads it."""
        samples = self.chunked("samples")
        width = len(conversion.sources)
        samples = map_rows(samples, Conversion.apply, conversion, width, samples.dtype)
        return self.with_samples(samples, self.identity_after(conversion.description))

    def with_column_order(self, order: list[int]) -> Self:
        """The points with the columns at these positions, on every axis that runs over columns."""
        arrays = dict(self.arrays)
        for name in arrays.keys() & {"samples", "covariances"}:
            if arrays[name].ndim >= 2:
                arrays[name] = arrays[name][:, order]
            if arrays[name].ndim == 3:
                arrays[name] = arrays[name][:, :, order]
        vocabulary = None if self.vocabulary is None else self.vocabulary[:, order]
        identity = self.identity_after(order)
        return replace(self, arrays=arrays, vocabulary=vocabulary, identity=identity)

    def shifted(self, shift: np.ndarray) -> Self:
        """The points with a vector added to every point."""
        if self.vocabulary is None:
            return self.with_samples(self.arrays["samples"] + shift, identity=None)
        return replace(self, vocabulary=self.vocabulary + shift, identity=None)

    @classmethod
    def from_store(cls, stored: Generation, prefix: str = "") -> Self:
        """Open the stored arrays lazily. Only the vocabulary is read."""
        members = {
            name.removeprefix(prefix): array
            for name, array in stored.arrays.items()
            if name.startswith(prefix)
        }
        arrays = {
            name: array.to_dask()
            for name, array in members.items()
            if name in DIMENSIONS or name.startswith("kept_")
        }
        return cls(
            arrays,
            vocabulary=members["vocabulary"].read() if "vocabulary" in members else None,
            files=tuple((name, count) for name, count in stored.attributes[f"{prefix}files"]),
            identity=stored.attributes["fingerprint"],
            kept=tuple(stored.attributes[f"{prefix}kept"]),
        )

    def fingerprint(self) -> str:
        """The identity if there is one, or else a hash of all the values."""
        if self.identity:
            return self.identity
        contents = {name: content_fingerprint(array) for name, array in self.arrays.items()}
        return fingerprint(contents, self.vocabulary)


def _named(*arrays: np.ndarray, names: list[str]) -> dict[str, np.ndarray]:
    return dict(zip(names, arrays, strict=True))
