"""Reading the parts of an appended store as one.

Runs of parts that are laid out alike are first seen as one generation each, since a table and Dask
arrays for every part would make a store of many parts slow to open. A bag that has grown has a run
of rows in several parts, which are brought together only when a job needs them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, groupby

import dask.array as da
import numpy as np
import pandas as pd

from kmedist.compute.graphs import (
    Graph,
    add_task,
    array_of,
    deferred_array,
    even_chunks,
    in_row_blocks,
    stack_rows,
    unique_name,
)
from kmedist.compute.planning import chunk_rows
from kmedist.data.bag_table import BagTable, with_shared_groups
from kmedist.data.points import Points, offsets_of
from kmedist.data.runs import RunPlan
from kmedist.store.generation import Generation
from kmedist.store.stored_array import StoredArray

# The array of a part that gives each of its runs of rows a bag, by its position in the whole store.
POSITIONS = "bag_positions"

# Joining the parts


def join_tables(tables: Sequence[BagTable]) -> BagTable:
    """Join the tables of a store's parts, end to end."""
    tables = [tables[0], *filter(len, tables[1:])]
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
        label_order=tables[0].label_order,
    )


def with_each_bag_once(table: BagTable, tables: Sequence[BagTable]) -> BagTable:
    """Keep each id's first row of the joined ``tables``, with its latest values of ``meta``."""
    codes, _ = pd.factorize(table.ids)
    once = table.take(np.flatnonzero(~pd.Index(codes).duplicated()))
    latest = {}
    for name, column in table.meta.items():
        latest[name] = column.groupby(codes).last().reset_index(drop=True)
        # Parts that lack a column leave gaps, for which pandas has changed its type.
        types = {part.meta[name].dtype for part in tables if len(part) and name in part.meta_names}
        if len(types) == 1 and not latest[name].hasnans:
            latest[name] = latest[name].astype(types.pop())
    return once.with_meta(latest)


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


# Bags that have grown


@dataclass(frozen=True, eq=False)
class BagRuns:
    """The runs of rows that a store's parts hold, of which each bag has one or more."""

    stored: Generation
    prefix: str

    def _by_part(self) -> Iterator[tuple[Generation, np.ndarray, np.ndarray]]:
        """Yield each part with its runs' bags and sizes. There may be far more runs than bags."""
        n_bags = 0
        for part in self.stored.lineage:
            sizes = np.diff(part.arrays[f"{self.prefix}offsets"].read())
            if POSITIONS in part.arrays:
                positions = part.arrays[POSITIONS].read()
            else:
                positions = n_bags + np.arange(len(sizes))
            n_bags = max(n_bags, int(positions.max(initial=-1)) + 1)
            yield part, positions, sizes

    def totals(
        self, max_bags: int, has_weights: bool
    ) -> tuple[np.ndarray, np.ndarray | None, bool]:
        """Give each bag's size and any sum of weights, and say whether some bag has grown."""
        if self.stored.base is None:
            # With very many bags, their positions would take much memory.
            arrays = self.stored.arrays
            totals = arrays[f"{self.prefix}weight_totals"].read() if has_weights else None
            return np.diff(arrays[f"{self.prefix}offsets"].read()), totals, False
        sizes = np.zeros(max_bags, np.int64)
        weights = np.zeros(max_bags if has_weights else 0)
        n_bags = n_runs = 0
        for part, positions, run_sizes in self._by_part():
            sizes[positions] += run_sizes
            if has_weights:
                weights[positions] += part.arrays[f"{self.prefix}weight_totals"].read()
            n_bags = max(n_bags, int(positions.max(initial=-1)) + 1)
            n_runs += len(positions)
        return sizes[:n_bags], weights[:n_bags] if has_weights else None, n_runs > n_bags

    def starts_and_sizes(self) -> tuple[np.ndarray, np.ndarray]:
        """Place the runs among the parts' rows end to end: bag after bag, and oldest first."""
        _, positions, part_sizes = zip(*self._by_part(), strict=True)
        order = np.argsort(np.concatenate(positions), kind="stable")
        sizes = np.concatenate(part_sizes)
        return offsets_of(sizes)[order], sizes[order]


@dataclass(frozen=True, eq=False)
class _Regrouping:
    """Brings each bag's runs together. The plan is made on first use, once for all the arrays."""

    runs: BagRuns
    blocks: tuple[int, ...]

    @cached_property
    def _plan(self) -> RunPlan:
        bounds = offsets_of(np.array(self.blocks))
        return RunPlan.from_runs(*self.runs.starts_and_sizes(), bounds, bounds)

    def gather(self, array: da.Array) -> da.Array:
        # Small parts are joined first, since each pair of a chunk and a block takes a task.
        return self._plan.gather(in_row_blocks(array, self.blocks))


def grouped_by_bag(points: Points, runs: BagRuns) -> Points:
    """Order the points of joined parts bag after bag. Nothing is planned until a job asks."""
    n_rows = len(points.arrays["source_rows"])
    regrouping = _Regrouping(runs, even_chunks(n_rows, chunk_rows(n_rows, points.row_bytes)))
    arrays = {
        name: deferred_array(
            partial(regrouping.gather, array), (regrouping.blocks, *array.chunks[1:]), array.dtype
        )
        for name, array in points.arrays.items()
    }
    return replace(points, arrays=arrays)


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
        # ``BagRuns`` reads these part by part.
        if name not in ("offsets", POSITIONS)
    }
    return replace(last, written_attributes=attributes, arrays=arrays)  # type: ignore[arg-type]
