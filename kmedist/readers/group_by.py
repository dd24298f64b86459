"""The second pass: from batches to arrays in which each bag's rows lie together, in their original order."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import count
from operator import itemgetter
from typing import Any, Self

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa

from kmedist.cluster.execution import run
from kmedist.cluster.graphs import Graph, add_task, add_value, array_of, unique_name
from kmedist.cluster.planning import Resources
from kmedist.data.pieces import offsets_of
from kmedist.loops.grouping import hash_strings, next_places
from kmedist.readers import limits
from kmedist.readers.batches import Batch, Encoding
from kmedist.readers.cells import codes_of
from kmedist.readers.survey import Survey

Arrays = dict[str, Any]
# Where in the result a row's bag begins; or, for a row of a giant bag, where the row itself goes.
_PLACE = "place"


@dataclass(frozen=True)
class Lookup:
    """From ids to bags' positions, by hashes that are known to differ. Unlike a hash table, it can be sent."""

    salt: int
    hashes: np.ndarray
    positions: np.ndarray

    @classmethod
    def of(cls, ids: Any) -> Self:
        for salt in count():
            order = np.argsort(hashes := _hashed(ids, salt))
            if np.diff(hashes[order]).all():
                break
        return cls(salt, hashes[order], order)

    def owners(self, column: Any) -> np.ndarray:
        # Searching in order keeps to the cache.
        order = np.argsort(hashes := _hashed(column.dictionary, self.salt))
        positions = np.empty(len(order), np.int64)
        positions[order] = self.positions.take(
            np.searchsorted(self.hashes, hashes[order]), mode="clip"
        )
        return positions[codes_of(column)]


def _hashed(ids: Any, salt: int) -> np.ndarray:
    _, offsets, content = ids.buffers()
    bounds = np.frombuffer(offsets, np.int32)[ids.offset : ids.offset + len(ids) + 1]
    return hash_strings(bounds, np.frombuffer(content or b"", np.uint8), salt)


def in_this_process(surveyed: Survey, encoding: Encoding) -> Arrays:
    """NumPy arrays, by a counting sort."""
    batches, bag = run(surveyed.graph, surveyed.keys), encoding.layout.bag
    arrays = {
        name: np.empty((surveyed.n_rows, *shape), dtype)
        for name, (shape, dtype) in encoding.forms().items()
    }

    def fill(batch: Batch, top: int, places: Any) -> None:
        for name, values in encoding.arrays(batch, top).items():
            _as_items(arrays[name])[places] = _as_items(values)

    with ThreadPoolExecutor(Resources.current().threads) as pool:
        if surveyed.is_grouped:
            bounds = offsets_of(np.array([tally.n_rows for tally in surveyed.tallies]))
            places: Any = map(slice, bounds[:-1], bounds[1:])
        else:
            owners = pool.map(
                Lookup.of(surveyed.found.ids).owners, [batch.written[bag] for batch in batches]
            )
            cursors = offsets_of(surveyed.found.sizes)
            places = (next_places(each, cursors) for each in owners)
        list(pool.map(fill, batches, surveyed.tops, places))
    return arrays


def _as_items(array: np.ndarray) -> np.ndarray:
    """Each row as one item, which NumPy moves much faster."""
    return (
        array
        if array.ndim == 1
        else array.view(f"V{array.shape[1] * array.itemsize}").reshape(len(array))
    )


class LazyGrouping:
    """Dask arrays. Rows that are out of order go through Dask's shuffle, into partitions of known, bounded size."""

    def __init__(self, surveyed: Survey, encoding: Encoding) -> None:
        self._survey, self._encoding = surveyed, encoding
        self._filled = [i for i, tally in enumerate(surveyed.tallies) if tally.n_rows]
        if not surveyed.is_grouped:
            self._plan_partitions()
        # The batches in memory are not kept alive.
        self._survey = replace(surveyed, graph={})

    def _plan_partitions(self) -> None:
        surveyed, sizes = self._survey, self._survey.found.sizes
        row_bytes = sum(8 * int(np.prod(shape)) for shape, _ in self._encoding.forms().values())
        most, offsets = max(1, limits.PART_BYTES // (row_bytes + 8)), offsets_of(sizes)
        # A cut moves back to the start of its bag, unless the bag is too large for one partition.
        cuts = np.arange(0, offsets[-1], most)
        bags = np.searchsorted(offsets, cuts, side="right") - 1
        self._bounds = np.unique(
            np.r_[np.where(sizes[bags] > most, cuts, offsets[bags]), offsets[-1]]
        )
        self._lookup, self._offsets, self._giants = (
            Lookup.of(surveyed.found.ids),
            offsets,
            np.flatnonzero(sizes > most),
        )
        counts = np.zeros((len(self._filled), 0), np.int64)
        if len(self._giants):
            graph, name = dict(surveyed.graph), unique_name("giants")
            shared = add_value(
                graph,
                unique_name("lookup"),
                (self._encoding.layout.bag, self._lookup, self._giants),
            )
            keys = [
                add_task(graph, (name, i), _count_giants, shared, surveyed.keys[i])
                for i in self._filled
            ]
            counts = np.array(run(graph, keys, "Counting"))
        self._giants_before = np.cumsum(counts, axis=0) - counts

    def arrays(self, batches: Graph) -> dict[str, da.Array]:
        """``batches`` is the survey's graph or its recipe."""
        surveyed, graph, name = self._survey, dict(batches), unique_name("rows")
        shared, tops = add_value(graph, unique_name("encoding"), self._encoding), surveyed.tops
        if surveyed.is_grouped:
            keys = [
                add_task(graph, (name, i), Encoding.arrays, shared, surveyed.keys[i], top=tops[i])
                for i in self._filled
            ]
            sizes = [surveyed.tallies[i].n_rows for i in self._filled]
        else:
            plan = add_value(
                graph,
                unique_name("plan"),
                (self._lookup, self._offsets, self._giants, self._bounds),
            )
            keys = [
                add_task(
                    graph,
                    (name, i),
                    _as_frame,
                    shared,
                    plan,
                    surveyed.keys[i],
                    top=tops[i],
                    before=before,
                )
                for i, before in zip(self._filled, self._giants_before, strict=True)
            ]
            graph, keys = self._shuffled(graph, keys)
            sizes = np.diff(self._bounds).tolist()
        arrays = {}
        for field, (shape, dtype) in self._encoding.forms().items():
            for block, key in enumerate(keys):
                add_task(
                    graph, (f"{name}-{field}", block) + (0,) * len(shape), itemgetter(field), key
                )
            arrays[field] = (f"{name}-{field}", (sizes, *([each] for each in shape)), dtype)
        return {field: array_of(graph, *form) for field, form in arrays.items()}

    def _shuffled(self, graph: Graph, keys: list[Any]) -> tuple[Graph, list[Any]]:
        import dask.dataframe as dd

        forms, name, n = self._encoding.forms(), unique_name("grouped"), len(self._bounds) - 1
        nothing = {field: np.empty((0, *shape), dtype) for field, (shape, dtype) in forms.items()}
        meta = _packed(nothing, np.empty(0, np.int64), np.empty(0, np.int64))
        frame = dd.from_graph(graph, meta, (None,) * (len(keys) + 1), keys, unique_name("frames"))
        frame = frame.set_index("partition", divisions=list(range(n + 1))).optimize()
        graph = dict(frame.__dask_graph__())
        return graph, [
            add_task(graph, (name, i), _unpacked, key, forms=forms)
            for i, key in enumerate(frame.__dask_keys__())
        ]


def _count_giants(shared: tuple[str, Lookup, np.ndarray], batch: Batch) -> np.ndarray:
    bag, lookup, giants = shared
    return np.bincount(lookup.owners(batch.written[bag]), minlength=giants[-1] + 1)[giants]


def _as_frame(
    encoding: Encoding, plan: tuple[Any, ...], batch: Batch, top: int, before: np.ndarray
) -> pd.DataFrame:
    lookup, offsets, giants, bounds = plan
    owners = lookup.owners(batch.written[str(encoding.layout.bag)])
    places = offsets[owners]
    if len(giants):
        rows = np.flatnonzero(np.isin(owners, giants))
        places[rows] += next_places(np.searchsorted(giants, owners[rows]), before.copy())
    return _packed(
        encoding.arrays(batch, top), places, np.searchsorted(bounds, places, side="right") - 1
    )


def _record(forms: dict[str, Any]) -> np.dtype:
    return np.dtype(
        [
            (_PLACE, np.int64),
            *((name, kind, shape) for name, (shape, kind) in forms.items() if kind is not object),
        ]
    )


def _packed(arrays: Arrays, places: np.ndarray, partitions: np.ndarray) -> pd.DataFrame:
    """A row's numbers travel as one item, however many columns there are."""
    forms = {
        name: (each.shape[1:], object if each.dtype == object else each.dtype)
        for name, each in arrays.items()
    }
    packed = np.empty(len(places), _record(forms))
    for name in packed.dtype.names or ():
        packed[name] = places if name == _PLACE else arrays[name]
    bounds = np.arange(len(packed) + 1, dtype=np.int64) * packed.itemsize
    buffers = [None, pa.py_buffer(bounds), pa.py_buffer(packed.view(np.uint8))]
    items = pa.Array.from_buffers(pa.large_binary(), len(packed), buffers)
    columns = {"numbers": items} | {
        name: pa.array(each, pa.large_string())
        for name, each in arrays.items()
        if each.dtype == object
    }
    return pd.DataFrame(
        {"partition": partitions.astype(np.int32)}
        | {k: pd.arrays.ArrowExtensionArray(v) for k, v in columns.items()}
    )


def _unpacked(frame: pd.DataFrame, forms: dict[str, Any]) -> Arrays:
    items = frame["numbers"].array.__arrow_array__().combine_chunks().cast(pa.large_binary())
    _, bounds, content = items.buffers()
    packed = np.frombuffer(
        content, _record(forms), len(items), np.frombuffer(bounds, np.int64)[items.offset]
    )
    order = np.argsort(packed["source_rows"], kind="stable")
    places = packed[_PLACE][order] - packed[_PLACE].min()
    order[next_places(places, np.arange(len(places)))] = order.copy()
    return {
        name: frame[name].to_numpy(object)[order]
        if kind is object
        else packed[name].take(order, axis=0)
        for name, (_, kind) in forms.items()
    }
