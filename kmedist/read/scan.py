"""The scan: one pass over every row, as Dask tasks, which parses the rows and counts them.

If the batches fit in memory they are held, so that no file is parsed twice.
"""

from dataclasses import dataclass, replace
from operator import itemgetter

import numpy as np

from kmedist.compute.execution import run_graph
from kmedist.compute.graphs import Graph, Key, add_task, add_tree, add_value, unique_name
from kmedist.compute.persist import persist_keys
from kmedist.read.column_plan import ColumnPlan
from kmedist.read.counts import Counts, sample_sizes
from kmedist.read.id_lookup import IdLookup
from kmedist.read.parse import Batch, Parsed, parse_parts, place_of_row
from kmedist.read.source import Source, SourcePart, add_reading, group_into_tasks
from kmedist.read.values import codes_of


@dataclass(frozen=True)
class Batches:
    """The tasks that give a source's batches."""

    # The plan that they are parsed by. It may have columns that have been left out since.
    plan: ColumnPlan
    keys: list[Key]
    # A graph that parses them from the files, and one that has them in memory, if they are held.
    from_files: Graph
    held: Graph | None = None

    @property
    def graph(self) -> Graph:
        """The graph that gives the batches soonest."""
        return self.from_files if self.held is None else self.held


@dataclass(frozen=True)
class Scan:
    """A source's batches and their counts."""

    batches: Batches
    counts: Counts
    parts: list[SourcePart]
    # The number of the source's rows before each batch, dropped or not.
    first_rows: list[int]

    def place(self, row: int) -> str:
        """Say where one of the source's rows is, for a message."""
        return place_of_row(self.parts, self.counts.part_sizes, row)

    @property
    def table_sizes(self) -> list[int]:
        """The number of rows in each table, dropped or not."""
        tables = [part.table for part in self.parts]
        return np.bincount(tables, self.counts.part_sizes).astype(np.int64).tolist()


def scan_rows(source: Source, plan: ColumnPlan, hold: bool) -> Scan:
    """Parse and count every row. With ``hold`` the batches stay in memory."""
    parts = source.parts(_columns_to_read(plan))
    graph, shared, parsed = _add_parsing(plan, parts)
    name = unique_name("count")
    sizes = sample_sizes(len(parsed), len(plan.number_columns))
    count_keys = [
        add_task(graph, (name, i), Counts.from_batch, shared, key, n_sampled=sizes[i])
        for i, key in enumerate(parsed)
    ]
    keys = _add_batches(graph, parsed)
    counts, held = _run_counting(graph, count_keys, keys, hold)
    first_rows = np.cumsum([0, *(outline.n_rows for outline in counts.outlines[:-1])]).tolist()
    return Scan(Batches(plan, keys, graph, held), counts, parts, first_rows)


def with_carried_columns(scan: Scan, source: Source, plan: ColumnPlan) -> Scan:
    """Make the batches carry along each column in the form that the final ``plan`` wants.

    They nearly always do. But a kept column of numbers may have proved to be text, or a numeric
    measurement to name subjects. Then the batches are parsed afresh when they are encoded.
    """
    parsed_as = scan.batches.plan
    as_text = {name for name, is_number in plan.per_row.items() if not is_number}
    if as_text <= set(parsed_as.text_columns):
        return scan
    parsed_as = replace(parsed_as, per_row=plan.per_row)
    graph, _, parsed = _add_parsing(parsed_as, source.parts(_columns_to_read(parsed_as)))
    return replace(scan, batches=Batches(parsed_as, _add_batches(graph, parsed), graph))


def scan_without_gaps(scan: Scan, plan: ColumnPlan, columns: list[str], hold: bool) -> Scan:
    """Drop the rows that have a gap in any of ``columns``, and count the others again.

    It parses no file again if the batches are held.
    """
    batches = scan.batches
    as_numbers = [name for name in columns if name in plan.numeric]
    name = unique_name("complete")
    tasks = Graph()
    shared = add_value(tasks, unique_name("plan"), batches.plan)
    dropping = {"as_numbers": as_numbers, "as_text": sorted(set(columns) - set(as_numbers))}
    keys = [
        add_task(tasks, (name, i), _without_gaps, shared, key, **dropping)
        for i, key in enumerate(batches.keys)
    ]
    from_files = batches.from_files | tasks
    graph = batches.graph | tasks
    count_keys = [
        add_task(graph, (f"{name}-count", i), _count_again, shared, key)
        for i, key in enumerate(keys)
    ]
    counts, held = _run_counting(graph, count_keys, keys, hold)
    # Only the first scan saw the numbers before their transforms, and the sizes of the parts.
    first = scan.counts
    counts = replace(counts, part_sizes=first.part_sizes, sample=first.sample)
    if counts.bags is not None and first.bags is not None:
        counts = replace(counts, bags=counts.bags.with_numbers_of(first.bags))
    return replace(scan, batches=Batches(batches.plan, keys, from_files, held), counts=counts)


def count_rows_before(scan: Scan, limits: np.ndarray) -> Counts:
    """Count again, with only the rows that lie before their bag's entry of ``limits``."""
    batches = scan.batches
    assert scan.counts.bags is not None
    graph = dict(batches.graph)
    name = unique_name("count-before")
    plan = add_value(graph, unique_name("plan"), batches.plan)
    ends = add_value(
        graph, unique_name("limits"), (IdLookup.from_ids(scan.counts.bags.ids), limits)
    )
    sizes = sample_sizes(len(batches.keys), len(batches.plan.number_columns))
    keys = [
        add_task(graph, (name, i), _count_before, plan, ends, key, n_sampled=sizes[i])
        for i, key in enumerate(batches.keys)
    ]
    return replace(_run_counting(graph, keys, [], hold=False)[0], strays=scan.counts.strays)


def _count_before(
    plan: ColumnPlan, ends: tuple[IdLookup, np.ndarray], batch: Batch, n_sampled: int
) -> Counts:
    lookup, limits = ends
    ids = batch.text[str(plan.bag)]
    is_before = codes_of(ids) >= 0
    if is_before.any():
        times = batch.numbers[:, plan.number_columns.index(str(plan.time))]
        is_before &= times < limits[lookup.bags_of(ids)]
    before = batch.take(np.flatnonzero(is_before))
    return Counts.from_batch(plan, Parsed(before, before.numbers, [len(before)], {}), n_sampled)


def _columns_to_read(plan: ColumnPlan) -> list[str]:
    return [*plan.number_columns, *plan.text_columns, *plan.carried_numbers]


def _add_parsing(plan: ColumnPlan, parts: list[SourcePart]) -> tuple[Graph, Key, list[Key]]:
    """Make a graph that parses the parts. Return it, the plan's key, and each ``Parsed`` one's."""
    graph = Graph()
    name = unique_name("parse")
    shared = add_value(graph, unique_name("plan"), plan)
    keys = [
        add_reading(graph, (name, i), parse_parts, shared, task_parts)
        for i, task_parts in enumerate(group_into_tasks(parts))
    ]
    return graph, shared, keys


def _add_batches(graph: Graph, parsed: list[Key]) -> list[Key]:
    name = unique_name("batch")
    return [add_task(graph, (name, i), itemgetter(0), key) for i, key in enumerate(parsed)]


def _run_counting(
    graph: Graph, count_keys: list[Key], batch_keys: list[Key], hold: bool
) -> tuple[Counts, Graph | None]:
    """Compute the merged counts, and with ``hold`` a graph that has the batches in memory."""
    total = add_tree(graph, count_keys, Counts.merged)
    if not hold:
        return run_graph(graph, [total], "Reading")[0], None
    held = persist_keys(graph, [total, *batch_keys], "Reading")
    return run_graph(held, [total])[0], {key: held[key] for key in batch_keys}


def _without_gaps(
    plan: ColumnPlan, batch: Batch, as_text: list[str], as_numbers: list[str]
) -> Batch:
    numbers = dict(zip(plan.number_columns, batch.numbers.T, strict=True)) | batch.carried
    has_gap = np.zeros(len(batch), bool)
    for name in as_numbers:
        has_gap |= np.isnan(numbers[name])
    for name in as_text:
        has_gap |= codes_of(batch.text[name]) < 0
    return batch.take(np.flatnonzero(~has_gap)) if has_gap.any() else batch


def _count_again(plan: ColumnPlan, batch: Batch) -> Counts:
    return Counts.from_batch(plan, Parsed(batch, batch.numbers, [len(batch)], {}), n_sampled=0)
