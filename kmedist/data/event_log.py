"""Passes over a *log*: bags that hold each entity's rows as they were read, in any order.

A log's samples are lossless: a gap is ``GAP``, a date is days since 1970, and a word is its hash.
A task takes whole entities, since it has to put each one's rows in order of time.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from kmedist.compute.execution import compute, run_graph
from kmedist.compute.graphs import (
    Graph,
    Key,
    add_task,
    add_value,
    array_of,
    graph_of,
    row_bounds,
    row_key,
    unique_name,
)
from kmedist.compute.planning import CHUNK_BYTES, Resources
from kmedist.data.bags import Bags
from kmedist.data.event_points import PointMaker, Spans, TimeIndex
from kmedist.data.points import Points, offsets_of, rows_of
from kmedist.data.preprocessing import GAP
from kmedist.data.runs import RunPlan

# A task's function takes the log's arrays by name, its entities' sizes, and spans of those.
LogTask = Callable[[dict[str, np.ndarray], np.ndarray, Spans], Any]

# Points up to this size are made at once, if the log is in memory.
_MAX_EAGER_BYTES = 2**28
_MAX_SMALL_BYTES = 2**25


class _Batch(NamedTuple):
    """Consecutive spans, which number their entities by their positions in ``entities``."""

    spans: Spans
    entities: np.ndarray

    @classmethod
    def from_spans(cls, spans: Spans) -> "_Batch":
        known = np.where(spans.entities < 0, np.nan, spans.entities)
        positions, entities = pd.factorize(known)
        return cls(spans._replace(entities=positions), entities.astype(np.int64))


def in_memory_if_small(log: Bags) -> Bags:
    """Read a small log once, so that it gives just what a frame of the same rows would."""
    points = log.points
    if not points.is_lazy or log.is_subset or points.coordinates.nbytes > _MAX_SMALL_BYTES:
        return log
    arrays = {name: compute(array) for name, array in points.arrays.items()}
    return log.with_rows(replace(points, arrays=arrays), log.offsets).with_weight_totals(
        log.weight_totals
    )


def time_ranges(log: Bags, column: str) -> tuple[np.ndarray, np.ndarray]:
    """Find each entity's first time and its last."""
    spans = Spans(np.arange(len(log)), *np.zeros((3, len(log))))
    ranges = _run(log, spans, _OnTimes(_ranges, _position(log, column)), "Reading times")
    return ranges[:, 0], ranges[:, 1]


def count_rows(log: Bags, column: str, spans: Spans) -> np.ndarray:
    """Count the rows in each span."""
    return _run(log, spans, _OnTimes(_counts, _position(log, column)), "Cutting")


def last_known(
    log: Bags, time: str, columns: list[str], entities: np.ndarray, stops: np.ndarray
) -> np.ndarray:
    """Find each column's last value in each entity's rows before its stop, or else NaN."""
    spans = Spans(entities, np.full(len(stops), -np.inf), stops, stops)
    task = partial(_last_known, _position(log, time), [_position(log, name) for name in columns])
    return _run(log, spans, task, "Reading facts")


def _last_known(
    time: int, columns: list[int], log: dict[str, np.ndarray], sizes: np.ndarray, spans: Spans
) -> np.ndarray:
    index = TimeIndex(log["samples"][:, time], sizes)
    starts, counts = index.runs(spans)
    found = np.full((len(starts), len(columns)), np.nan)
    for j, column in enumerate(columns):
        values = log["samples"][index.order, column]
        known = np.append(-1, np.flatnonzero(values != GAP))
        lasts = known[np.searchsorted(known, starts + counts) - 1]
        found[lasts >= starts, j] = values[lasts[lasts >= starts]]
    return found


def _position(log: Bags, column: str) -> int:
    assert log.columns is not None
    return log.columns.index(column)


@dataclass(frozen=True)
class _OnTimes:
    """A ``LogTask`` that reads only the column of times."""

    function: Callable[[np.ndarray, np.ndarray, Spans], np.ndarray]
    column: int

    def __call__(self, log: dict[str, np.ndarray], sizes: np.ndarray, spans: Spans) -> np.ndarray:
        return self.function(log["samples"][:, self.column], sizes, spans)


def _ranges(times: np.ndarray, sizes: np.ndarray, spans: Spans) -> np.ndarray:
    starts = offsets_of(sizes)[:-1]
    return np.column_stack([ufunc.reduceat(times, starts) for ufunc in (np.minimum, np.maximum)])


def _counts(times: np.ndarray, sizes: np.ndarray, spans: Spans) -> np.ndarray:
    return TimeIndex(times, sizes).runs(spans)[1]


def _run(log: Bags, spans: Spans, task: LogTask, stage: str) -> np.ndarray:
    """Run a task that gives a row for each span."""
    if not log.points.is_lazy:
        return call_in_memory(log, spans, task, ["samples"])
    order = np.argsort(spans.entities, kind="stable")
    ordered = spans.take(order)
    bounds = _batch_bounds(log, ordered, np.zeros(len(order)))
    graph, keys = _add_tasks(log, ordered, bounds, task, ["samples"])
    return np.concatenate(run_graph(graph, keys, stage))[np.argsort(order)]


def call_in_memory(log: Bags, spans: Spans, task: LogTask, names: list[str]) -> Any:
    """Call a task here, on all the spans at once. It gets the named arrays of their entities."""
    batch = _Batch.from_spans(spans)
    sizes = log.sizes[batch.entities]
    rows = rows_of(log.starts[batch.entities], sizes)
    return task({name: log.points.array(name)[rows] for name in names}, sizes, batch.spans)


def _batch_bounds(log: Bags, spans: Spans, output_bytes: np.ndarray) -> np.ndarray:
    """Cut the spans into batches that neither read nor make much more than a chunk."""
    entities = spans.entities
    is_read = (entities >= 0) & (np.diff(entities, prepend=-1) != 0)
    input_bytes = np.where(is_read, log.sizes[entities], 0) * log.points.row_bytes
    loads = np.cumsum(np.maximum(input_bytes, output_bytes)) // CHUNK_BYTES
    return np.flatnonzero(np.diff(loads, prepend=-1, append=np.inf))


def _add_tasks(
    log: Bags, spans: Spans, bounds: np.ndarray, task: LogTask, names: list[str]
) -> tuple[Graph, list[Key]]:
    """Make a graph that calls a task on each batch of spans, and list the calls' keys."""
    batches = [_Batch.from_spans(spans.take(rows)) for rows in map(slice, bounds[:-1], bounds[1:])]
    entities = np.concatenate([batch.entities for batch in batches])
    sizes = [log.sizes[batch.entities] for batch in batches]
    sources = [log.points.chunked(name) for name in names]
    plan = RunPlan.from_runs(
        log.starts[entities],
        log.sizes[entities],
        row_bounds(sources[0]),
        offsets_of(np.array([own.sum() for own in sizes])),
    )
    gathered = [plan.gather(source) for source in sources]
    graph = graph_of(*gathered)
    shared = add_value(graph, unique_name("task"), task)
    name = unique_name("events")
    keys = [
        add_task(
            graph,
            (name, i),
            _call,
            shared,
            *(row_key(array, i) for array in gathered),
            names=names,
            sizes=sizes[i],
            spans=batch.spans,
        )
        for i, batch in enumerate(batches)
    ]
    return graph, keys


def _call(
    task: LogTask, *arrays: np.ndarray, names: list[str], sizes: np.ndarray, spans: Spans
) -> Any:
    return task(dict(zip(names, arrays, strict=True)), sizes, spans)


def cut_points(log: Bags, spans: Spans, sizes: np.ndarray, maker: PointMaker) -> Points:
    """Make the points of some spans that give ``sizes`` rows: in memory if few, and else lazily."""
    source = log.points
    names = list(dict.fromkeys([*source.arrays, "source_rows"]))
    widths = {"samples": len(maker.preprocessor.output_columns), "events": maker.event_width}
    row_bytes = 8 * sum(widths.values())
    n_bytes = row_bytes * int(sizes.sum())
    if not source.is_lazy and n_bytes <= _MAX_EAGER_BYTES and Resources.current().can_hold(n_bytes):
        arrays = call_in_memory(log, spans, maker, names)
    else:
        bounds = _batch_bounds(log, spans, sizes * row_bytes)
        graph, keys = _add_tasks(log, spans, bounds, maker, names)
        block_sizes = np.diff(offsets_of(sizes)[bounds])
        arrays = {}
        for field in [*names, "events"]:
            name = unique_name(field)
            shape = [[widths[field]]] if field in widths else []
            for block, key in enumerate(keys):
                add_task(graph, (name, block) + (0,) * len(shape), itemgetter(field), key)
            dtype = np.float64 if shape else source.array(field).dtype
            arrays[field] = (name, [block_sizes, *shape], dtype)
        arrays = {field: array_of(graph, *form) for field, form in arrays.items()}
    return Points(arrays, files=source.files, kept=source.kept, input_paths=source.input_paths)
