"""Grouping rows by bag as Dask arrays, for a cluster, or for data that does not fit in memory."""

import math
from dataclasses import dataclass
from operator import itemgetter
from typing import Self

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa

from kmedist.compute.execution import run_graph
from kmedist.compute.graphs import Graph, Key, add_task, add_value, array_of, graph_of, unique_name
from kmedist.data.points import offsets_of
from kmedist.loops.grouping import next_places
from kmedist.read import limits
from kmedist.read.batches import Batch
from kmedist.read.encoder import BatchEncoder, RowForm
from kmedist.read.id_lookup import IdLookup
from kmedist.read.survey import Survey

# Where in the result a row's bag begins; or, for a row of a giant bag, where the row itself goes.
_PLACE = "place"


@dataclass(frozen=True)
class ShufflePlan:
    """Where the grouped rows go. A giant is a bag that is too large for one partition."""

    bag_column: str
    lookup: IdLookup
    # The first row of each bag, and of each partition, and then the number of rows.
    bag_offsets: np.ndarray
    partition_bounds: np.ndarray
    giants: np.ndarray

    @classmethod
    def of(cls, survey: Survey, encoder: BatchEncoder) -> Self:
        """Cut the grouped rows into partitions of bounded size."""
        assert encoder.layout.bag is not None
        sizes = survey.bags.sizes
        offsets = offsets_of(sizes)
        row_bytes = 8 + sum(8 * math.prod(form.shape) for form in encoder.forms().values())
        most_rows = max(1, limits.PART_BYTES // row_bytes)
        # A cut moves back to the start of its bag, unless that is a giant.
        cuts = np.arange(0, offsets[-1], most_rows)
        bags = np.searchsorted(offsets, cuts, side="right") - 1
        cuts = np.where(sizes[bags] > most_rows, cuts, offsets[bags])
        return cls(
            encoder.layout.bag,
            IdLookup.of(survey.bags.ids),
            offsets,
            partition_bounds=np.unique(np.r_[cuts, offsets[-1]]),
            giants=np.flatnonzero(sizes > most_rows),
        )

    def count_giants(self, batch: Batch) -> np.ndarray:
        """The number of rows that each giant has in a batch."""
        bags = self.lookup.bags_of(batch.text[self.bag_column])
        return np.bincount(bags, minlength=self.giants[-1] + 1)[self.giants]

    def places(self, batch: Batch, giant_rows_before: np.ndarray) -> np.ndarray:
        """Each row's ``_PLACE``, given how many rows each giant has in earlier batches."""
        bags = self.lookup.bags_of(batch.text[self.bag_column])
        places = self.bag_offsets[bags]
        if len(self.giants):
            rows = np.flatnonzero(np.isin(bags, self.giants))
            giants = np.searchsorted(self.giants, bags[rows])
            places[rows] += next_places(giants, giant_rows_before.copy())
        return places


class LazyGrouping:
    """Makes the Dask arrays of a survey. Rows that are out of order go through Dask's shuffle.

    It keeps no reference to the survey, whose batches may be in memory.
    """

    def __init__(self, survey: Survey, encoder: BatchEncoder) -> None:
        self._encoder = encoder
        filled = [i for i, outline in enumerate(survey.outlines) if outline.n_rows]
        first_rows = survey.first_rows
        self._keys = [survey.keys[i] for i in filled]
        self._first_rows = [first_rows[i] for i in filled]
        self._plan = None
        if survey.is_grouped:
            self._block_sizes = [survey.outlines[i].n_rows for i in filled]
        else:
            self._plan = ShufflePlan.of(survey, encoder)
            self._block_sizes = np.diff(self._plan.partition_bounds).tolist()
            counts = self._count_giants(self._plan, survey.graph)
            self._giant_rows_before = np.cumsum(counts, axis=0) - counts

    def _count_giants(self, plan: ShufflePlan, batches: Graph) -> np.ndarray:
        """The (batches, giants) numbers of rows."""
        if not len(plan.giants):
            return np.zeros((len(self._keys), 0), np.int64)
        graph = dict(batches)
        name = unique_name("giants")
        shared = add_value(graph, unique_name("plan"), plan)
        keys = [
            add_task(graph, (name, i), ShufflePlan.count_giants, shared, key)
            for i, key in enumerate(self._keys)
        ]
        return np.array(run_graph(graph, keys, "Counting"))

    def arrays(self, batches: Graph) -> dict[str, da.Array]:
        """The arrays, from either of the survey's graphs."""
        graph = dict(batches)
        name = unique_name("rows")
        encoder = add_value(graph, unique_name("encoder"), self._encoder)
        forms = self._encoder.forms()
        if self._plan is None:
            blocks = [
                add_task(
                    graph,
                    (name, i),
                    BatchEncoder.arrays,
                    encoder,
                    key,
                    first_row=self._first_rows[i],
                )
                for i, key in enumerate(self._keys)
            ]
        else:
            plan = add_value(graph, unique_name("plan"), self._plan)
            frames = [
                add_task(
                    graph,
                    (name, i),
                    _as_frame,
                    encoder,
                    plan,
                    key,
                    first_row=self._first_rows[i],
                    giant_rows_before=self._giant_rows_before[i],
                )
                for i, key in enumerate(self._keys)
            ]
            graph, blocks = _shuffled(graph, frames, forms, len(self._block_sizes))
        for field, form in forms.items():
            for i, block in enumerate(blocks):
                key = (f"{name}-{field}", i) + (0,) * len(form.shape)
                add_task(graph, key, itemgetter(field), block)
        arrays = {}
        for field, form in forms.items():
            chunks = [self._block_sizes, *([length] for length in form.shape)]
            arrays[field] = array_of(graph, f"{name}-{field}", chunks, form.dtype)
        return arrays


def _shuffled(
    graph: Graph, frames: list[Key], forms: dict[str, RowForm], n_partitions: int
) -> tuple[Graph, list[Key]]:
    """A graph that sends packed rows to their partitions, and the key of each one's arrays."""
    import dask.dataframe as dd

    no_rows = np.empty(0, np.int64)
    meta = _packed({name: form.empty(0) for name, form in forms.items()}, forms, no_rows, no_rows)
    unknown_divisions = (None,) * (len(frames) + 1)
    frame = dd.from_graph(graph, meta, unknown_divisions, frames, unique_name("frames"))
    frame = frame.set_index("partition", divisions=list(range(n_partitions + 1))).optimize()
    graph = graph_of(frame)
    name = unique_name("grouped")
    blocks = [
        add_task(graph, (name, i), _unpacked, key, forms=forms)
        for i, key in enumerate(frame.__dask_keys__())
    ]
    return graph, blocks


def _as_frame(
    encoder: BatchEncoder,
    plan: ShufflePlan,
    batch: Batch,
    first_row: int,
    giant_rows_before: np.ndarray,
) -> pd.DataFrame:
    places = plan.places(batch, giant_rows_before)
    partitions = np.searchsorted(plan.partition_bounds, places, side="right") - 1
    return _packed(encoder.arrays(batch, first_row), encoder.forms(), places, partitions)


def _record_type(forms: dict[str, RowForm]) -> np.dtype:
    """The structured type that holds a row's place and all its numbers."""
    fields = [(name, dtype, shape) for name, (shape, dtype) in forms.items() if dtype is not object]
    return np.dtype([(_PLACE, np.int64), *fields])


def _packed(
    arrays: dict[str, np.ndarray],
    forms: dict[str, RowForm],
    places: np.ndarray,
    partitions: np.ndarray,
) -> pd.DataFrame:
    """A frame in which a row's numbers travel as one item, however many columns there are."""
    records = np.empty(len(places), _record_type(forms))
    records[_PLACE] = places
    text = {}
    for name, form in forms.items():
        if form.dtype is object:
            text[name] = pd.arrays.ArrowExtensionArray(pa.array(arrays[name], pa.large_string()))
        else:
            records[name] = arrays[name]
    bounds = np.arange(len(records) + 1, dtype=np.int64) * records.itemsize
    buffers = [None, pa.py_buffer(bounds), pa.py_buffer(records.view(np.uint8))]
    items = pa.Array.from_buffers(pa.large_binary(), len(records), buffers)
    numbers = pd.arrays.ArrowExtensionArray(items)
    return pd.DataFrame({"partition": partitions.astype(np.int32), "numbers": numbers, **text})


def _unpacked(frame: pd.DataFrame, forms: dict[str, RowForm]) -> dict[str, np.ndarray]:
    """A partition's arrays, with its rows by bag, and in each bag as they were in the source."""
    items = frame["numbers"].array.__arrow_array__().combine_chunks().cast(pa.large_binary())
    _, bounds, content = items.buffers()
    start = np.frombuffer(bounds, np.int64)[items.offset]
    records = np.frombuffer(content, _record_type(forms), len(items), start)
    by_source_row = np.argsort(records["source_rows"], kind="stable")
    places = records[_PLACE][by_source_row] - records[_PLACE].min()
    order = np.empty_like(by_source_row)
    order[next_places(places, np.arange(len(places)))] = by_source_row
    arrays = {}
    for name, form in forms.items():
        column = frame[name].to_numpy(object) if form.dtype is object else records[name]
        arrays[name] = column.take(order, axis=0)
    return arrays
