"""Appending bags to a store, and reading its parts as one.

An appended generation, or *part*, holds only the new bags. The parts are joined on reading. Runs of
parts that are laid out alike are first seen as one generation each, since a table and Dask arrays
for every part would make a store of many parts slow to open.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby

import dask.array as da
import numpy as np
import pandas as pd

from kmedist.compute.graphs import Graph, add_task, array_of, stack_rows, unique_name
from kmedist.data.bag_table import BagTable, are_positions, with_shared_groups
from kmedist.data.points import Points, offsets_of
from kmedist.errors import DataError, StoreError, listing
from kmedist.store.claim import generation_name, is_same_job
from kmedist.store.generation import Generation, open_for_appending
from kmedist.store.location import Location
from kmedist.store.stored_array import StoredArray
from kmedist.typing import PathLike

# Appending


def open_append_target(path: PathLike, kind: str) -> Generation | None:
    """Open the store to append to. Return None if the path holds no finished result.

    No chunk is checked, since the job may be about to mend the last part.
    """
    pointer = Location.from_path(path).read_pointer()
    if pointer is None or pointer.current is None:
        return None
    stored = open_for_appending(path)
    if stored.kind != kind:
        raise StoreError(
            f"{stored.store} holds {stored.kind}, so {kind} cannot be appended. "
            "Choose another path."
        )
    return stored


def base_for(stored: Generation | None, job: str) -> tuple[Generation | None, bool]:
    """Find the generation that a job extends, and whether the job has nothing left to do.

    A job that is run again finds its own part, and extends that part's base again. If later parts
    lie on top of its own, it has nothing to do.
    """
    if stored is None:
        return None, False
    for part in stored.lineage:
        if is_same_job(part.name, generation_name(part.kind, job, part.base)):
            return part.base, part is not stored
    return stored, False


def continue_table(table: BagTable, earlier: BagTable, store: Location) -> BagTable:
    """Check that the new bags' table can follow the earlier one, and return it.

    Ids that merely number the bags go on counting from the earlier ones.
    """
    table, earlier = with_shared_groups([table, earlier])
    if are_positions(table.ids) and are_positions(earlier.ids):
        table = table.with_ids(table.ids + len(earlier))
    # Bag weights need not be alike: where there are none, they are 1.
    for name in ("ids", "labels", "groups"):
        earlier_form = _describe_field(getattr(earlier, name))
        new_form = _describe_field(getattr(table, name))
        if earlier_form != new_form:
            raise DataError(
                f"The bags in {store} have {earlier_form} {name}, and the new ones {new_form} "
                f"{name}. Give both alike."
            )
    is_taken = pd.Index(table.ids).isin(earlier.ids)
    if is_taken.any():
        raise DataError(
            f"{store} already has the bag {listing(table.ids[is_taken])}. Append only new bags."
        )
    return table


def _describe_field(values: np.ndarray | None) -> str:
    """Give the words that go before "labels" or the like: "no", "text", "numeric 2-column"."""
    if values is None:
        return "no"
    kind = "text" if values.dtype == object else "numeric"
    return kind if values.ndim == 1 else f"{kind} {values.shape[1]}-column"


def require_same_arrays(new: Points, earlier: Points, store: Location) -> None:
    """Refuse new points whose arrays cannot be stacked beneath the earlier ones."""
    new_form = _describe_arrays(new)
    earlier_form = _describe_arrays(earlier)
    same_words = np.array_equal(np.asarray(new.vocabulary), np.asarray(earlier.vocabulary))
    if new_form != earlier_form or not same_words:
        raise DataError(
            f"The points in {store} have {listing(earlier_form)}, and the new ones "
            f"{listing(new_form)}. Give them the same weights, kept columns and vocabulary."
        )


def _describe_arrays(points: Points) -> list[str]:
    """List each array's name with the shape of a row, and each kept column's with its type."""
    descriptions = []
    for name in sorted(points.essential):
        row_shape = points.arrays[name].shape[1:]
        descriptions.append(f"{name} {row_shape}" if row_shape else name)
    for i, name in enumerate(points.kept):
        kind = "text" if points.arrays[f"kept_{i}"].dtype.kind in "OT" else "numbers"
        descriptions.append(f"{name} ({kind})")
    return descriptions


# Joining the parts


def join_tables(tables: Sequence[BagTable]) -> BagTable:
    """Join the tables of a store's parts, end to end."""
    if len(tables) == 1:
        return tables[0]
    tables = with_shared_groups(tables)
    ids = np.concatenate([table.ids for table in tables])
    if any(len(table.meta.columns) for table in tables):
        meta = pd.concat([table.meta for table in tables], ignore_index=True)
    else:
        meta = pd.DataFrame(index=pd.RangeIndex(len(ids)))
    return BagTable(
        ids,
        _join_field(tables, "labels"),
        _join_field(tables, "groups"),
        _join_field(tables, "bag_weights"),
        meta,
        tables[0].input_paths,
    )


def _join_field(tables: Sequence[BagTable], name: str) -> np.ndarray | None:
    """Join one field of all the tables. Only bag weights can be lacking in some, and are 1."""
    if all(getattr(table, name) is None for table in tables):
        return None
    parts = []
    for table in tables:
        values = getattr(table, name)
        parts.append(np.ones(len(table.ids)) if values is None else values)
    return np.concatenate(parts)


def join_points(parts: Sequence[Points]) -> Points:
    """Join the points of a store's parts. The last part's identity covers the others."""
    if len(parts) == 1:
        return parts[0]
    files: list[tuple[str, int]] = []
    counts = []
    for part in parts:
        n_rows = sum(count for _, count in part.files) or len(part.arrays["source_rows"])
        counts.append(n_rows)
        files += part.files or [("", n_rows)]
    rows_before = [0, *accumulate(counts[:-1])]
    arrays = {}
    for name in parts[0].arrays:
        shifts = rows_before if name == "source_rows" else None
        arrays[name] = stack_rows([part.arrays[name] for part in parts], shifts)
    return replace(parts[-1], arrays=arrays, files=tuple(files))


# Merging runs of parts


@dataclass(frozen=True)
class MergedArray:
    """The arrays of one name in several parts, end to end.

    ``rows_before`` counts the source rows before each part.
    """

    name: str
    arrays: list[StoredArray]
    rows_before: list[int]

    def read(self) -> np.ndarray:
        """Read all the values. A vocabulary or a list of categories is the same in every part."""
        if self.name == "vocabulary" or self.name.endswith("_categories"):
            return self.arrays[0].read()
        if self.name == "offsets":
            return offsets_of(np.concatenate([np.diff(array.read()) for array in self.arrays]))
        return np.concatenate([array.read() for array in self.arrays])

    def to_dask(self) -> da.Array:
        """Open the values lazily, with a block for each stored chunk of each part."""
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
                    add_task(graph, key, _shift_rows, unshifted, shift=shift)
                else:
                    add_task(graph, key, array.read, index=(block, *other_axes))
        return array_of(graph, name, (sizes, *first.chunks[1:]), first.dtype)


def _shift_rows(rows: np.ndarray, shift: int) -> np.ndarray:
    return rows + shift


def merged_parts(stored: Generation) -> list[Generation]:
    """List a store's first part, and then one for each run of parts that are laid out alike."""
    first, *appended = stored.lineage
    return [first, *(_merge(list(run)) for _, run in groupby(appended, _layout))]


def _layout(part: Generation) -> object:
    """Collect what must be equal for two parts to be merged."""
    forms = {
        name: (array.metadata["data_type"], array.shape[1:]) for name, array in part.arrays.items()
    }
    categories = {
        name: array.read().tolist()
        for name, array in part.arrays.items()
        if name.endswith("_categories")
    }
    return forms, categories, part.attributes["meta"]


def _merge(parts: list[Generation]) -> Generation:
    """Make one generation that reads as these parts, end to end."""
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
        counts = [sum(count for _, count in part_files) for part_files in files]
        attributes["files"] = [file for part_files in files for file in part_files]
    if "error" in attributes:
        attributes["error"] = max(part.attributes["error"] for part in parts)
    rows_before = [0, *accumulate(counts[:-1])]
    arrays = {
        name: MergedArray(name, [part.arrays[name] for part in parts], rows_before)
        for name in last.arrays
    }
    return replace(last, written_attributes=attributes, arrays=arrays)  # type: ignore[arg-type]
