"""The rows behind bags and Gaussians, which all subsets of them share."""

from dataclasses import dataclass, replace
from typing import Any, Self

import dask.array as da
import numpy as np

from kmedist.cluster.graphs import (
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
from kmedist.hashing import fingerprint
from kmedist.preprocessing import Conversion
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
    """``arrays`` have a row for each point, and are each NumPy or Dask. ``DIMENSIONS`` lists their names.

    There are either ``samples``, or ``words`` that index the ``vocabulary``. ``source_rows`` counts
    rows through ``files`` (each a name and a number of rows); without it the points are still in that
    order. ``identity`` is a fingerprint, where one is known without reading the values.
    ``kept`` names the columns that are only carried along, as the arrays ``kept_0``, ``kept_1`` and so on.
    ``input_paths`` are the files or stores that they were read from.
    """

    arrays: Any
    vocabulary: np.ndarray | None = None
    files: tuple[tuple[str, int], ...] = ()
    identity: str | None = None
    kept: tuple[str, ...] = ()
    input_paths: tuple[str, ...] = ()

    @property
    def essential(self) -> list[str]:
        """The arrays that kernels need."""
        return [name for name in self.arrays if name in DIMENSIONS and name != "source_rows"]

    def has(self, name: str) -> bool:
        return name in self.arrays

    @property
    def coordinates(self) -> Any:
        """Whichever array has the d columns."""
        return self.arrays["samples"] if self.vocabulary is None else self.vocabulary

    @property
    def is_lazy(self) -> bool:
        return any(isinstance(array, da.Array) for array in self.arrays.values())

    @property
    def _widest(self) -> Any:
        return max(self.arrays.values(), key=lambda array: array.nbytes)

    @property
    def row_bytes(self) -> int:
        return self._widest.nbytes // max(1, len(self._widest))

    def array(self, name: str) -> Any:
        if name == "source_rows" and name not in self.arrays:
            count = len(self._widest)
            return (
                da.arange(count, chunks=(row_chunks(self._widest),))
                if self.is_lazy
                else np.arange(count)
            )
        return self.arrays[name]

    def chunked(self, name: str) -> da.Array:
        """One of the arrays, in the same blocks of rows as the others."""
        return in_row_blocks(self.array(name), row_chunks(self._widest))

    def chunk_tasks(self) -> tuple[Graph, list[Any], da.Array]:
        """A graph; the key in it of each chunk, as a dict of arrays; and one array, for its bounds."""
        arrays = {name: self.chunked(name) for name in self.essential}
        graph, name, first = (
            graph_of(*arrays.values()),
            unique_name("chunk"),
            next(iter(arrays.values())),
        )
        shared = (
            add_value(graph, unique_name("vocabulary"), self.vocabulary)
            if self.has("words")
            else None
        )
        names, keys = [*arrays, "vocabulary"], []
        for chunk in range(first.numblocks[0]):
            inputs = [
                *(row_key(array, chunk) for array in arrays.values()),
                *([shared] if shared else []),
            ]
            keys.append(add_task(graph, (name, chunk), _named, *inputs, names=names))
        return graph, keys, first

    def identity_after(self, change: object) -> str | None:
        """The identity of these points after a change, given in plain values. None stays None."""
        return fingerprint(self.identity, change) if self.identity else None

    def with_samples(self, samples: Array, identity: str | None) -> Self:
        return replace(self, arrays=self.arrays | {"samples": samples}, identity=identity)

    def converted(self, conversion: Conversion) -> Self:
        """With lazy samples, each chunk of which is converted when a job reads it."""
        samples = self.chunked("samples")
        width = len(conversion.sources)
        samples = map_rows(samples, Conversion.apply, conversion, width, samples.dtype)
        return self.with_samples(samples, self.identity_after(conversion.description))

    def with_column_order(self, order: list[int]) -> Self:
        arrays = dict(self.arrays)
        for name in arrays.keys() & {"samples", "covariances"}:
            for axis in range(1, arrays[name].ndim):
                arrays[name] = arrays[name][(slice(None),) * axis + (order,)]
        vocabulary = None if self.vocabulary is None else self.vocabulary[:, order]
        return replace(
            self,
            arrays=arrays,
            vocabulary=vocabulary,
            identity=self.identity and fingerprint(self.identity, order),
        )

    @classmethod
    def from_store(cls, stored: Generation, prefix: str = "") -> Self:
        own = {
            name.removeprefix(prefix): array
            for name, array in stored.arrays.items()
            if name.startswith(prefix)
        }
        return cls(
            {
                name: own[name].to_dask()
                for name in own
                if name in DIMENSIONS or name.startswith("kept_")
            },
            own["vocabulary"].read() if "vocabulary" in own else None,
            tuple((name, count) for name, count in stored.attributes[f"{prefix}files"]),
            stored.attributes["fingerprint"],
            tuple(stored.attributes[f"{prefix}kept"]),
        )

    def fingerprint(self) -> str:
        return self.identity or fingerprint(
            {name: content_fingerprint(each) for name, each in self.arrays.items()}, self.vocabulary
        )


def _named(*arrays: np.ndarray, names: list[str]) -> dict[str, np.ndarray]:
    return dict(zip(names, arrays, strict=False))
