"""Encoding the batches into arrays in which each bag's rows lie together, in their own order.

In this process that is a counting sort into NumPy arrays. On a cluster, or if the data does not fit
in memory, the result is Dask arrays, and rows that are out of order go through Dask's shuffle.
A large sparse matrix is held in sparse blocks, behind a Dask array.
"""

import math
from collections.abc import Iterable, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from operator import itemgetter
from typing import Any, Self

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from kmedist import context
from kmedist.compute.execution import active_client, run_graph
from kmedist.compute.graphs import Graph, Key, add_task, add_value, array_of, graph_of, unique_name
from kmedist.compute.persist import ArraysForCluster, persist_all
from kmedist.compute.planning import Resources
from kmedist.data.points import offsets_of
from kmedist.data.sparse_rows import dense_rows, persist_sparse
from kmedist.loops.grouping import next_places
from kmedist.read import limits
from kmedist.read.bag_totals import BagTotals
from kmedist.read.encode import Encoder, RowForm
from kmedist.read.id_lookup import IdLookup
from kmedist.read.parse import Batch
from kmedist.read.scan import Scan
from kmedist.store.scratch import spill_until_exit

# Where in the result a row's bag begins; or, for a row of a giant bag, where the row itself goes.
_PLACE = "place"
# One-hot encoding swells a batch, so it is cut into slices of at most so many parts' size.
_MAX_SWELLING = 4
# Dask's shuffle holds several copies of the slice that it is sending.
_MAX_SHUFFLED_SWELLING = 0.5


def group_rows(scan: Scan, encoder: Encoder, is_sparse: bool) -> MutableMapping[str, Any]:
    """Make the arrays of points: in memory if they fit, and else read from files when needed."""
    n_bytes = encoder.row_bytes * scan.counts.n_rows
    if is_sparse:
        # Each entry has an index beside its value, and sorting takes a copy.
        n_bytes = int(4 * n_bytes * np.mean(scan.counts.sample.numbers != 0))
    fits = Resources.current().can_hold(n_bytes)
    if fits and active_client() is None:
        return (_group_sparse if is_sparse else _group_in_this_process)(scan, encoder)
    grouping = _LazyGrouping(scan, encoder)
    from_files = partial(grouping.arrays, scan.batches.from_files)
    if not fits:
        # Even choosing the columns of events takes passes, and each would parse and shuffle again.
        if (
            encoder.plan.time
            and Resources.current().one_host
            and not context.current().dry_run_folder
        ):
            return spill_until_exit(from_files(), "Grouping")
        return ArraysForCluster(from_files)
    lazy = grouping.arrays(scan.batches.graph)
    held = {"samples": persist_sparse(lazy.pop("samples"), "Grouping")} if is_sparse else {}
    if lazy:
        held.update(zip(lazy, persist_all(list(lazy.values()), "Grouping"), strict=True))
    return ArraysForCluster(from_files, held)


@dataclass(frozen=True)
class _Slice:
    """Consecutive rows of one batch, which are encoded together."""

    batch: int
    start: int
    stop: int
    # The number of the source's rows before the batch.
    first_row: int

    def rows_of(self, batch: Batch) -> Batch:
        is_whole = self.stop - self.start == len(batch)
        return batch if is_whole else batch.take(slice(self.start, self.stop))


def _slices(scan: Scan, encoder: Encoder, swelling: float = _MAX_SWELLING) -> list[_Slice]:
    """Cut the batches so that no encoded slice is large. Empty batches give none."""
    max_rows = max(1, swelling * limits.PART_BYTES // encoder.row_bytes)
    slices = []
    for i, outline in enumerate(scan.counts.outlines):
        n_slices = math.ceil(outline.n_rows / max_rows)
        bounds = np.linspace(0, outline.n_rows, n_slices + 1).astype(np.int64).tolist()
        slices += [_Slice(i, start, stop, scan.first_rows[i]) for start, stop in pairwise(bounds)]
    return slices


def _group_in_this_process(scan: Scan, encoder: Encoder) -> dict[str, np.ndarray]:
    """Group the rows into NumPy arrays, by a counting sort."""
    counts = scan.counts
    batches = run_graph(scan.batches.graph, scan.batches.keys)
    slices = _slices(scan, encoder)
    arrays = {name: form.empty(counts.n_rows) for name, form in encoder.forms.items()}

    def fill(rows: _Slice, places: slice | np.ndarray) -> None:
        for name, values in _encode_slice(encoder, batches[rows.batch], rows).items():
            _as_items(arrays[name])[places] = _as_items(values)

    with ThreadPoolExecutor(Resources.current().threads) as pool:
        places: Iterable[slice | np.ndarray]
        if counts.bags is None or counts.is_grouped:
            bounds = offsets_of(np.array([rows.stop - rows.start for rows in slices]))
            places = map(slice, bounds[:-1], bounds[1:])
        else:
            lookup = IdLookup.from_ids(counts.bags.ids)
            id_columns = [batch.text[str(encoder.plan.bag)] for batch in batches]
            bags = list(pool.map(lookup.bags_of, id_columns))
            cursors = offsets_of(counts.bags.sizes)
            places = (next_places(bags[s.batch][s.start : s.stop], cursors) for s in slices)
        # One slice is not worth starting a thread for.
        list((pool.map if len(slices) > 1 else map)(fill, slices, places))
    for array in arrays.values():
        # Their fingerprint is that of the files.
        array.flags.writeable = False
    return arrays


def _group_sparse(scan: Scan, encoder: Encoder) -> dict[str, Any]:
    """Group the rows in this process, with only the batches in hand ever dense."""
    counts = scan.counts
    graph = dict(scan.batches.graph)
    name = unique_name("sparse-rows")
    lookup = None
    if counts.bags is not None and not counts.is_grouped:
        lookup = IdLookup.from_ids(counts.bags.ids)
    encode = partial(_encode_sparse, encoder, lookup)
    keys = [
        add_task(graph, (name, i), encode, scan.batches.keys[rows.batch], rows=rows)
        for i, rows in enumerate(_slices(scan, encoder))
    ]
    parts = run_graph(graph, keys, "Grouping")
    order = np.argsort(np.concatenate([part[_PLACE] for part in parts]), kind="stable")
    arrays = {"samples": dense_rows([part["samples"] for part in parts], order)}
    for field in encoder.forms:
        if field != "samples":
            arrays[field] = np.concatenate([part[field] for part in parts])[order]
    return arrays


def _encode_sparse(
    encoder: Encoder, lookup: IdLookup | None, batch: Batch, rows: _Slice
) -> dict[str, Any]:
    """Encode a slice with sparse samples, and with the keys by which its rows are to be sorted."""
    batch = rows.rows_of(batch)
    arrays = encoder.arrays(batch, rows.first_row)
    bags = np.zeros(len(batch), np.int64)
    if lookup is not None:
        bags = lookup.bags_of(batch.text[str(encoder.plan.bag)])
    return {**arrays, "samples": sparse.csr_array(arrays["samples"]), _PLACE: bags}


def _encode_slice(encoder: Encoder, batch: Batch, rows: _Slice) -> dict[str, np.ndarray]:
    return encoder.arrays(rows.rows_of(batch), rows.first_row)


def _as_items(array: np.ndarray) -> np.ndarray:
    """View each row as one item, which NumPy moves much faster."""
    if array.ndim == 1:
        return array
    return array.view(f"V{array.shape[1] * array.itemsize}").reshape(len(array))


@dataclass(frozen=True)
class _ShufflePlan:
    """Where the grouped rows go. A giant is a bag that is too large for one partition."""

    bag_column: str
    lookup: IdLookup
    # The first row of each bag, and of each partition, and then the number of rows.
    bag_offsets: np.ndarray
    partition_bounds: np.ndarray
    giants: np.ndarray

    @classmethod
    def from_totals(cls, totals: BagTotals, encoder: Encoder) -> Self:
        """Cut the grouped rows into partitions of bounded size."""
        sizes = totals.sizes
        offsets = offsets_of(sizes)
        row_bytes = 8 + sum(8 * math.prod(form.shape) for form in encoder.forms.values())
        max_rows = max(1, limits.PART_BYTES // row_bytes)
        # A cut moves back to the start of its bag, unless that is a giant.
        cuts = np.arange(0, offsets[-1], max_rows)
        bags = np.searchsorted(offsets, cuts, side="right") - 1
        cuts = np.where(sizes[bags] > max_rows, cuts, offsets[bags])
        return cls(
            str(encoder.plan.bag),
            IdLookup.from_ids(totals.ids),
            offsets,
            partition_bounds=np.unique(np.r_[cuts, offsets[-1]]),
            giants=np.flatnonzero(sizes > max_rows),
        )

    def count_giants(self, batch: Batch, rows: _Slice) -> np.ndarray:
        """Count the rows that each giant has in a slice of a batch."""
        bags = self.lookup.bags_of(batch.text[self.bag_column][rows.start : rows.stop])
        return np.bincount(bags, minlength=self.giants[-1] + 1)[self.giants]

    def places(self, batch: Batch, giant_rows_before: np.ndarray) -> np.ndarray:
        """Compute each row's ``_PLACE``, given how many rows each giant has before these."""
        bags = self.lookup.bags_of(batch.text[self.bag_column])
        places = self.bag_offsets[bags]
        if len(self.giants):
            rows = np.flatnonzero(np.isin(bags, self.giants))
            giants = np.searchsorted(self.giants, bags[rows])
            places[rows] += next_places(giants, giant_rows_before.copy())
        return places


class _LazyGrouping:
    """Makes the Dask arrays of a scan.

    It keeps no reference to the scan, whose batches may be in memory.
    """

    def __init__(self, scan: Scan, encoder: Encoder) -> None:
        counts = scan.counts
        self._encoder = encoder
        self._keys = scan.batches.keys
        self._plan = None
        if counts.bags is None or counts.is_grouped:
            self._slices = _slices(scan, encoder)
            self._block_sizes = [rows.stop - rows.start for rows in self._slices]
        else:
            self._slices = _slices(scan, encoder, _MAX_SHUFFLED_SWELLING)
            self._plan = _ShufflePlan.from_totals(counts.bags, encoder)
            self._block_sizes = np.diff(self._plan.partition_bounds).tolist()
            giant_rows = self._count_giants(self._plan, scan.batches.graph)
            self._giant_rows_before = np.cumsum(giant_rows, axis=0) - giant_rows

    def _count_giants(self, plan: _ShufflePlan, batches: Graph) -> np.ndarray:
        """Count the rows of each giant in each slice, as an array of shape (slices, giants)."""
        if not len(plan.giants):
            return np.zeros((len(self._slices), 0), np.int64)
        graph = dict(batches)
        name = unique_name("giants")
        shared = add_value(graph, unique_name("plan"), plan)
        keys = []
        for i, rows in enumerate(self._slices):
            inputs = (shared, self._keys[rows.batch])
            keys.append(add_task(graph, (name, i), _ShufflePlan.count_giants, *inputs, rows=rows))
        return np.array(run_graph(graph, keys, "Counting"))

    def arrays(self, batches: Graph) -> dict[str, da.Array]:
        """Make the arrays from a graph that gives the batches."""
        graph = dict(batches)
        name = unique_name("rows")
        encoder = add_value(graph, unique_name("encoder"), self._encoder)
        forms = self._encoder.forms
        blocks = []
        if self._plan is None:
            for i, rows in enumerate(self._slices):
                inputs = (encoder, self._keys[rows.batch])
                blocks.append(add_task(graph, (name, i), _encode_slice, *inputs, rows=rows))
        else:
            plan = add_value(graph, unique_name("plan"), self._plan)
            frames = [
                add_task(
                    graph,
                    (name, i),
                    _as_frame,
                    encoder,
                    plan,
                    self._keys[rows.batch],
                    rows=rows,
                    giant_rows_before=self._giant_rows_before[i],
                )
                for i, rows in enumerate(self._slices)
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
    """Make a graph that sends packed rows to their partitions, and list each one's key."""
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
    encoder: Encoder, plan: _ShufflePlan, batch: Batch, rows: _Slice, giant_rows_before: np.ndarray
) -> pd.DataFrame:
    batch = rows.rows_of(batch)
    places = plan.places(batch, giant_rows_before)
    partitions = np.searchsorted(plan.partition_bounds, places, side="right") - 1
    return _packed(encoder.arrays(batch, rows.first_row), encoder.forms, places, partitions)


def _record_type(forms: dict[str, RowForm]) -> np.dtype:
    """Make the structured type that holds a row's place and all its numbers."""
    fields = [(name, dtype, shape) for name, (shape, dtype) in forms.items() if dtype is not object]
    return np.dtype([(_PLACE, np.int64), *fields])


def _packed(
    arrays: dict[str, np.ndarray],
    forms: dict[str, RowForm],
    places: np.ndarray,
    partitions: np.ndarray,
) -> pd.DataFrame:
    """Make a frame in which a row's numbers travel as one item, however many columns there are."""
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
    """Unpack a partition, with its rows by bag, and in each bag in the source's order."""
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
