"""The first pass over every row. It finds the bags, their sizes and labels, and what is missing."""

import copy
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kmedist.compute.execution import run_graph
from kmedist.compute.graphs import Graph, Key, add_task, add_tree, add_value, graph_of, unique_name
from kmedist.compute.persist import persist_keys
from kmedist.read.bag_facts import possibly_constant
from kmedist.read.bag_totals import BagTotals
from kmedist.read.batches import Batch, Gaps, ParsedBatch, parse
from kmedist.read.catalog import Catalog
from kmedist.read.cells import codes_of
from kmedist.read.formats.frames import FramePart
from kmedist.read.layout import MOST_CATEGORIES_ASKED_FOR, Layout
from kmedist.read.open_sheets import PartitionPart
from kmedist.read.placed_parts import PlacedPart, batched
from kmedist.read.row_sample import RowSample, quotas

# It takes a value that all tasks share, and the parts.
PartsReader: TypeAlias = Callable[[Any, list[PlacedPart]], Any]

# One more than is allowed, which is enough to tell that there are too many.
_MOST_WORDS = MOST_CATEGORIES_ASKED_FOR + 1
# Of a column whose rare words may be pooled, each step keeps the counts of this many.
_MOST_COUNTED_WORDS = 2**16


@dataclass
class BatchOutline:
    """The size of one batch, and how its bags lie in it."""

    # The number of rows in each of its parts, before any were dropped.
    part_sizes: list[int]
    n_rows: int
    is_float32: bool
    sample: RowSample
    # The number of runs of consecutive rows of one bag.
    n_runs: int = 0
    first_bag: str = ""
    last_bag: str = ""


@dataclass
class RowStatistics:
    """What any number of batches hold. Those of consecutive batches can be merged."""

    gaps: Gaps
    # By text feature, its distinct values, each with its number of rows.
    words: dict[str, Counter[str]]
    # The sum and the number of the values in each column of ``Layout.as_numbers``.
    sums: np.ndarray
    counts: np.ndarray
    # None where each row stands alone.
    bags: BagTotals | None

    def __sizeof__(self) -> int:
        return sys.getsizeof(self.bags)


@dataclass
class Survey:
    """The result of the first pass, and the tasks that give its batches again."""

    # The batches' keys, and a graph that parses them from the files.
    keys: list[Key]
    parsing_graph: Graph
    # A graph that holds them ready, if they fitted in memory; or else the same one.
    graph: Graph
    outlines: list[BatchOutline]
    statistics: RowStatistics
    # The number of rows in each sheet, before any were dropped.
    sheet_sizes: list[int]
    # The layout that the batches were parsed by. Columns may have been set aside since.
    parsed_as: Layout

    @property
    def number_names(self) -> list[str]:
        """The columns of each batch's matrix."""
        return self.parsed_as.as_numbers

    @cached_property
    def sample(self) -> RowSample:
        return RowSample.joined([outline.sample for outline in self.outlines])

    @property
    def n_rows(self) -> int:
        return sum(outline.n_rows for outline in self.outlines)

    @property
    def n_source_rows(self) -> int:
        return sum(self.sheet_sizes)

    @property
    def first_rows(self) -> list[int]:
        """The number of source rows before each batch."""
        sizes = [sum(outline.part_sizes) for outline in self.outlines]
        return np.cumsum([0, *sizes])[:-1].tolist()

    @property
    def bags(self) -> BagTotals:
        """The totals of the bags, for a layout that has bags."""
        assert self.statistics.bags is not None
        return self.statistics.bags

    @property
    def emptied_bags(self) -> list[str]:
        """The ids of the bags whose rows were all dropped."""
        emptied = self.statistics.gaps.emptied
        if emptied is None:
            return []
        # A bag that lost all its rows in one batch may have others in another.
        return emptied.filter(pc.invert(pc.is_in(emptied, self.bags.ids))).to_pylist()

    @property
    def is_grouped(self) -> bool:
        """Whether each bag's rows already lie together."""
        if self.statistics.bags is None:
            return True
        filled = [outline for outline in self.outlines if outline.n_rows]
        n_continued = sum(a.last_bag == b.first_bag for a, b in pairwise(filled))
        return sum(outline.n_runs for outline in filled) - n_continued == len(self.bags.ids)


def survey_rows(catalog: Catalog, layout: Layout, hold: bool) -> Survey:
    """Parse every row. With ``hold`` the batches stay in memory, and are not parsed again."""
    parts = catalog.parts([*layout.as_numbers, *layout.as_written])
    layout = copy.deepcopy(layout)
    graph = Graph()
    name = unique_name("parse")
    shared = add_value(graph, unique_name("layout"), layout)
    batch_keys = []
    outline_keys = []
    statistics_keys = []
    batches = list(batched(parts, lambda placed: placed.part.n_bytes))
    n_sampled = quotas(len(batches), len(layout.as_numbers))
    for i, batch_parts in enumerate(batches):
        parsed = add_reading(graph, (name, i), _parse_parts, shared, batch_parts)
        described = add_task(
            graph, (f"{name}-look", i), _describe, shared, parsed, n_sampled=n_sampled[i]
        )
        batch_keys.append(add_task(graph, (f"{name}-batch", i), itemgetter(0), parsed))
        outline_keys.append(add_task(graph, (f"{name}-outline", i), itemgetter(0), described))
        statistics_keys.append(add_task(graph, (f"{name}-statistics", i), itemgetter(1), described))
    wanted = [*outline_keys, add_tree(graph, statistics_keys, _merge)]
    if hold:
        held = persist_keys(graph, [*wanted, *batch_keys], "Reading")
        *outlines, statistics = run_graph(held, wanted)
        ready = {key: held[key] for key in batch_keys}
    else:
        *outlines, statistics = run_graph(graph, wanted, "Reading")
        ready = graph
    part_sizes = [size for outline in outlines for size in outline.part_sizes]
    sheet_sizes = np.bincount([placed.sheet for placed in parts], part_sizes).astype(np.int64)
    return Survey(batch_keys, graph, ready, outlines, statistics, sheet_sizes.tolist(), layout)


def add_reading(
    graph: Graph, key: Key, read: PartsReader, shared: Key, parts: list[PlacedPart]
) -> Key:
    """Add the task that reads some parts. A Dask frame's partition comes alone, as an input."""
    part = parts[0].part
    if not isinstance(part, PartitionPart):
        return add_task(graph, key, read, shared, parts=parts)
    if part.partition.key not in graph:
        graph.update(graph_of(part.partition))
    # The task must not carry the frame's whole graph with it.
    unfilled = replace(parts[0], part=FramePart(None, part.n_bytes, name=part.name))
    return add_task(
        graph, key, _read_partition, shared, part.partition.key, read=read, placed=unfilled
    )


def _parse_parts(layout: Layout, parts: list[PlacedPart]) -> ParsedBatch:
    return parse(parts, layout)


def _read_partition(shared: Any, frame: pd.DataFrame, read: PartsReader, placed: PlacedPart) -> Any:
    part = FramePart(frame, placed.part.n_bytes, name=placed.part.name)
    return read(shared, [replace(placed, part=part)])


def _describe(
    layout: Layout, parsed: ParsedBatch, n_sampled: int
) -> tuple[BatchOutline, RowStatistics]:
    batch, part_sizes, gaps, raw_numbers = parsed
    sample = RowSample.of(batch, raw_numbers, n_sampled)
    outline = BatchOutline(part_sizes, len(batch), batch.numbers.dtype == np.float32, sample)
    words = {
        name: _word_counts(batch.text[name], name in layout.categorical) for name in layout.text
    }
    sums, counts = _column_sums(batch)
    if layout.bag is None:
        return outline, RowStatistics(gaps, words, sums, counts, None)

    column = batch.text[layout.bag]
    # A single row's weight is its own sum, least and greatest.
    weights = [batch.numbers[:, -1]] * 3 if layout.weight else None
    unsure = [name for name in (*layout.watched, *layout.text) if name not in layout.per_bag]
    values = {name: batch.text[name] for name in (*layout.per_bag, *unsure)}
    numbers = possibly_constant(raw_numbers, layout.as_numbers, codes_of(column))
    numbers.pop(layout.weight or "", None)
    totals = BagTotals.of(column, None, weights, values, [*layout.optional, *unsure], numbers)
    bags = codes_of(column.drop_null() if column.null_count else column)
    if len(bags):
        outline.n_runs = 1 + int(np.count_nonzero(bags[1:] != bags[:-1]))
        outline.first_bag = column.dictionary[bags[0]].as_py()
        outline.last_bag = column.dictionary[bags[-1]].as_py()
    return outline, RowStatistics(gaps, words, sums, counts, totals)


def _word_counts(text: pa.DictionaryArray, may_be_pooled: bool) -> Counter[str]:
    counts = np.bincount(codes_of(text) + 1, minlength=len(text.dictionary) + 1)[1:]
    most = _MOST_COUNTED_WORDS if may_be_pooled else _MOST_WORDS
    commonest = np.argsort(-counts, kind="stable")[:most]
    words = text.dictionary.take(commonest).to_pylist()
    return Counter(dict(zip(words, counts[commonest].tolist(), strict=True)))


def _column_sums(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """The sum and the number of the values in each column, leaving out the gaps."""
    numbers = batch.numbers
    sums = numbers.sum(axis=0, dtype=np.float64)
    counts = np.full(numbers.shape[1], len(numbers))
    for j in np.flatnonzero(np.isnan(sums)):
        sums[j] = np.nansum(numbers[:, j], dtype=np.float64)
        counts[j] = np.count_nonzero(~np.isnan(numbers[:, j]))
    return sums, counts


def _merge(*parts: RowStatistics) -> RowStatistics:
    words = {}
    for name in parts[0].words:
        counts = Counter[str]()
        for part in parts:
            counts.update(part.words[name])
        words[name] = Counter(dict(counts.most_common(_MOST_COUNTED_WORDS)))
    bags = [part.bags for part in parts if part.bags is not None]
    return RowStatistics(
        _merge_gaps([part.gaps for part in parts]),
        words,
        sums=np.sum([part.sums for part in parts], axis=0),
        counts=np.sum([part.counts for part in parts], axis=0),
        bags=BagTotals.merged(bags) if bags else None,
    )


def _merge_gaps(parts: list[Gaps]) -> Gaps:
    merged = Gaps(n_filled=sum(gaps.n_filled for gaps in parts))
    for gaps in parts:
        for name, count in gaps.counts.items():
            merged.counts[name] = merged.counts.get(name, 0) + count
        for name, place in gaps.places.items():
            merged.places.setdefault(name, place)
    emptied = [gaps.emptied for gaps in parts if gaps.emptied is not None]
    if emptied:
        merged.emptied = pc.unique(pa.concat_arrays(emptied))
    return merged
