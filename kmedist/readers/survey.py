"""The first pass over every row. It finds the bags, their sizes and labels, and what is missing."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dask.delayed import Delayed

from kmedist.cluster.execution import keep, run
from kmedist.cluster.graphs import Graph, add_task, add_tree, add_value, unique_name
from kmedist.errors import DataError, listing
from kmedist.readers.batches import Batch, Gaps, parse
from kmedist.readers.catalog import Catalog, Source, batched
from kmedist.readers.cells import codes_of
from kmedist.readers.layout import MOST_CATEGORIES_ASKED_FOR, Layout


@dataclass
class Tally:
    """Of one batch. ``runs`` counts stretches of rows of one bag, and ``ends`` are the first and last row's bags."""

    source_sizes: list[int]
    n_rows: int
    is_single: bool
    runs: int = 0
    ends: tuple[str, str] = ("", "")


@dataclass
class BagStatistics:
    """Of any number of batches. ``ids`` are in order of first appearance; ``weights`` is sum, least and greatest."""

    gaps: Gaps
    words: dict[str, list[str]]
    sums: np.ndarray
    counts: np.ndarray
    ids: Any = None
    sizes: Any = None
    weights: Any = None
    values: dict[str, Any] = field(default_factory=dict)

    def __sizeof__(self) -> int:
        return sum(
            getattr(each, "nbytes", 0)
            for each in (self.ids, self.sizes, self.weights, *self.values.values())
        )


@dataclass
class Survey:
    """``keys`` are the batches, which ``recipe`` parses; ``graph`` may hold them ready."""

    graph: Graph
    recipe: Graph
    keys: list[Any]
    tallies: list[Tally]
    found: BagStatistics
    sheet_sizes: list[int]

    @property
    def n_rows(self) -> int:
        return sum(tally.n_rows for tally in self.tallies)

    @property
    def tops(self) -> list[int]:
        """The number of source rows before each batch."""
        return np.cumsum([0, *(sum(tally.source_sizes) for tally in self.tallies)])[:-1].tolist()

    @property
    def is_grouped(self) -> bool:
        """Whether each bag's rows already lie together."""
        filled = [tally for tally in self.tallies if tally.n_rows]
        joins = sum(a.ends[1] == b.ends[0] for a, b in pairwise(filled))
        return self.found.ids is None or sum(tally.runs for tally in filled) - joins == len(
            self.found.ids
        )


def survey(catalog: Catalog, layout: Layout, hold: bool) -> Survey:
    """With ``hold``, the batches stay in memory, so that the files are parsed only once."""
    sources, graph, name = (
        catalog.sources([*layout.as_numbers, *layout.as_written]),
        Graph(),
        unique_name("parse"),
    )
    shared, parsed = add_value(graph, unique_name("layout"), layout), []
    for i, own in enumerate(batched(sources, lambda source: source.part.n_bytes)):
        inputs = [shared]
        if isinstance(frame := getattr(own[0].part, "frame", None), Delayed):
            graph |= dict(frame.dask) if frame.key not in graph else {}
            inputs, own = (
                [shared, frame.key],
                [replace(own[0], part=replace(own[0].part, frame=None))],
            )
        parsed.append(add_task(graph, (name, i), _parse, *inputs, sources=own))
    keys = [
        add_task(graph, (f"{name}-batch", i), itemgetter(0), key) for i, key in enumerate(parsed)
    ]
    looks = [
        add_task(graph, (f"{name}-look", i), _look, shared, key) for i, key in enumerate(parsed)
    ]
    tallies = [
        add_task(graph, (f"{name}-tally", i), itemgetter(0), key) for i, key in enumerate(looks)
    ]
    parts = [
        add_task(graph, (f"{name}-found", i), itemgetter(1), key) for i, key in enumerate(looks)
    ]
    wanted = [*tallies, add_tree(graph, parts, merge)]
    held = keep(graph, [*wanted, *keys], "Reading") if hold else None
    *counted, found = run(held or graph, wanted, None if hold else "Reading")
    sizes = [size for tally in counted for size in tally.source_sizes]
    sheet_sizes = np.bincount([source.sheet for source in sources], sizes).astype(np.int64).tolist()
    return Survey(
        {key: held[key] for key in keys} if held else graph,
        graph,
        keys,
        counted,
        found,
        sheet_sizes,
    )


def _parse(layout: Layout, *frames: Any, sources: list[Source]) -> tuple[Batch, list[int], Gaps]:
    if frames:
        sources = [replace(sources[0], part=replace(sources[0].part, frame=frames[0]))]
    return parse(sources, layout)


def _look(layout: Layout, parsed: tuple[Batch, list[int], Gaps]) -> tuple[Tally, BagStatistics]:
    batch, sizes, gaps = parsed
    numbers, tally = (
        batch.numbers,
        Tally(sizes, len(batch.numbers), batch.numbers.dtype == np.float32),
    )
    sums, counts = numbers.sum(axis=0, dtype=np.float64), np.full(numbers.shape[1], len(numbers))
    for j in np.flatnonzero(np.isnan(sums)):
        sums[j], counts[j] = (
            np.nansum(numbers[:, j], dtype=np.float64),
            (~np.isnan(numbers[:, j])).sum(),
        )
    words = {
        name: batch.written[name].dictionary[: MOST_CATEGORIES_ASKED_FOR + 1].to_pylist()
        for name in layout.text
    }
    found = BagStatistics(gaps, words, sums, counts)
    if layout.bag is not None:
        column = batch.written[layout.bag]
        # Rows with no bag are only here if they are about to be refused.
        rows = np.flatnonzero(codes_of(column) >= 0) if column.null_count else slice(None)
        owners, weights = (
            codes_of(column)[rows],
            (numbers[rows, -1],) * 3 if layout.weight else None,
        )
        values = {
            name: (codes_of(each := batch.written[name])[rows], each.dictionary)
            for name in layout.per_bag
        }
        _by_bag(found, owners, column.dictionary, None, weights, values)
        if len(owners):
            tally.runs = 1 + int(np.count_nonzero(owners[1:] != owners[:-1]))
            tally.ends = (
                column.dictionary[owners[0]].as_py(),
                column.dictionary[owners[-1]].as_py(),
            )
    return tally, found


def _by_bag(
    found: BagStatistics,
    owners: np.ndarray,
    ids: Any,
    sizes: Any,
    weights: Any,
    values: dict[str, Any],
) -> None:
    """Add up rows, or earlier sums, by bag."""
    found.ids, found.sizes = ids, np.bincount(owners, sizes, len(ids)).astype(np.int64)
    if weights is not None:
        found.weights = np.tile([[0.0], [np.inf], [0.0]], len(ids))
        for ufunc, total, each in zip(
            (np.add, np.fmin, np.fmax), found.weights, weights, strict=True
        ):
            ufunc.at(total, owners, each)
    for name, (codes, words) in values.items():
        chosen = one_for_each(owners, codes, ids, words, f"column {name!r}")
        found.values[name] = pa.DictionaryArray.from_arrays(
            pa.array(chosen, mask=chosen < 0), words, safe=False
        )


def one_for_each(
    owners: np.ndarray, codes: np.ndarray, ids: Any, words: Any, where: str
) -> np.ndarray:
    """The one code that each owner's rows have, or −1. Rows whose code is −1 have no say."""
    if len(codes) and codes.min() < 0:
        owners, codes = owners[codes >= 0], codes[codes >= 0]
    chosen = np.full(len(ids), -1, np.int32)
    chosen[owners] = codes
    if (differs := chosen[owners] != codes).any():
        bag = owners[differs.argmax()]
        raise DataError(
            f"Bag {str(ids[bag])!r} has more than one value in {where}: "
            f"{listing(words.take(np.unique(codes[owners == bag])))}. Each bag must have exactly one label, group "
            "and bag weight."
        )
    return chosen


def merge(*parts: BagStatistics) -> BagStatistics:
    gaps, first = Gaps(n_filled=sum(part.gaps.n_filled for part in parts)), parts[0]
    for part in parts:
        gaps.counts |= {
            name: gaps.counts.get(name, 0) + count for name, count in part.gaps.counts.items()
        }
        gaps.places |= {
            name: place for name, place in part.gaps.places.items() if name not in gaps.places
        }
    if emptied := [part.gaps.emptied for part in parts if part.gaps.emptied is not None]:
        gaps.emptied = pc.unique(pa.concat_arrays(emptied))
    words = {name: _distinct([part.words[name] for part in parts]) for name in first.words}
    merged = BagStatistics(
        gaps,
        words,
        *(np.sum([getattr(part, name) for part in parts], 0) for name in ("sums", "counts")),
    )
    if first.ids is not None:
        encoded = pc.dictionary_encode(pa.concat_arrays([part.ids for part in parts]))
        weights = None if first.weights is None else np.hstack([part.weights for part in parts])
        values = {}
        for name in first.values:
            joined = (
                pa.chunked_array([part.values[name] for part in parts])
                .unify_dictionaries()
                .combine_chunks()
            )
            values[name] = (codes_of(joined), joined.dictionary)
        sizes = np.concatenate([part.sizes for part in parts])
        _by_bag(merged, codes_of(encoded), encoded.dictionary, sizes, weights, values)
    return merged


def _distinct(lists: Sequence[list[str]]) -> list[str]:
    return list(dict.fromkeys(word for words in lists for word in words))[
        : MOST_CATEGORIES_ASKED_FOR + 1
    ]
