"""Seeing runs of appended parts as one generation each.

A table and Dask arrays for every part would make a store of many parts slow to open.
"""

from dataclasses import dataclass, replace
from itertools import accumulate, groupby

import dask.array as da
import numpy as np

from kmedist.compute.graphs import Graph, add_task, array_of, unique_name
from kmedist.data.pieces import offsets_of
from kmedist.store.arrays import StoredArray
from kmedist.store.generation import Generation


@dataclass(frozen=True)
class MergedArray:
    """The arrays of one name in several parts, end to end.

    ``rows_before`` counts the source rows before each part.
    """

    name: str
    arrays: list[StoredArray]
    rows_before: list[int]

    def read(self) -> np.ndarray:
        """All the values. A vocabulary or a list of categories is the same in every part."""
        if self.name == "vocabulary" or self.name.endswith("_categories"):
            return self.arrays[0].read()
        if self.name == "offsets":
            return offsets_of(np.concatenate([np.diff(array.read()) for array in self.arrays]))
        return np.concatenate([array.read() for array in self.arrays])

    def to_dask(self) -> da.Array:
        """A lazy array with a block for each stored chunk of each part."""
        graph: Graph = {}
        name = unique_name("read")
        first = self.arrays[0]
        other_axes = (0,) * (len(first.shape) - 1)
        sizes: list[int] = []
        for array, shift in zip(self.arrays, self.rows_before, strict=True):
            for block, size in enumerate(array.chunks[0]):
                key = (name, len(sizes), *other_axes)
                sizes.append(size)
                if self.name == "source_rows":
                    unshifted = add_task(
                        graph, (f"{name}-part", *key[1:]), array.read, index=(block,)
                    )
                    add_task(graph, key, _shifted, unshifted, shift=shift)
                else:
                    add_task(graph, key, array.read, index=(block, *other_axes))
        return array_of(graph, name, (sizes, *first.chunks[1:]), first.dtype)


def _shifted(rows: np.ndarray, shift: int) -> np.ndarray:
    return rows + shift


def merged_parts(stored: Generation) -> list[Generation]:
    """The first part of a store, and then one for each run of parts that are laid out alike."""
    first, *appended = stored.lineage
    return [first, *(_merged(list(run)) for _, run in groupby(appended, _layout))]


def _layout(part: Generation) -> object:
    """What must be equal for two parts to be merged."""
    forms = {
        name: (array.metadata["data_type"], array.shape[1:]) for name, array in part.arrays.items()
    }
    categories = {
        name: array.read().tolist()
        for name, array in part.arrays.items()
        if name.endswith("_categories")
    }
    return forms, categories, part.attributes["meta"]


def _merged(parts: list[Generation]) -> Generation:
    """One generation that reads as these parts, end to end."""
    last = parts[-1]
    if len(parts) == 1:
        return last
    attributes = dict(last.attributes)
    counts = [0] * len(parts)
    if "files" in attributes:
        files = [
            part.attributes["files"] or [("", part.arrays["source_rows"].shape[0])]
            for part in parts
        ]
        counts = [sum(count for _, count in of_part) for of_part in files]
        attributes["files"] = [file for of_part in files for file in of_part]
    if "error" in attributes:
        attributes["error"] = max(part.attributes["error"] for part in parts)
    rows_before = [0, *accumulate(counts[:-1])]
    arrays = {
        name: MergedArray(name, [part.arrays[name] for part in parts], rows_before)
        for name in last.arrays
    }
    return replace(last, written_attributes=attributes, arrays=arrays)  # type: ignore[arg-type]
