"""Collecting runs of rows from anywhere in chunked arrays, into new blocks."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import dask.array as da
import numpy as np

from kmedist.compute.graphs import add_task, array_of, graph_of, row_key, unique_name
from kmedist.data.points import offsets_of, rows_of


class _Visit(NamedTuple):
    """The runs that one block takes from one chunk, and where in the block each begins."""

    chunk: int
    starts: np.ndarray
    sizes: np.ndarray
    places: np.ndarray


@dataclass(frozen=True, eq=False)
class RunPlan:
    """How to lay some runs of a source's rows end to end. Runs may overlap, and be empty.

    A task takes rows from one chunk only, so a block that draws on many needs little memory.
    """

    visits: list[list[_Visit]]
    block_sizes: np.ndarray

    @classmethod
    def from_runs(
        cls,
        starts: np.ndarray,
        sizes: np.ndarray,
        chunk_bounds: np.ndarray,
        block_bounds: np.ndarray,
    ) -> Self:
        """Plan for a source with these ``chunk_bounds``, and a result with ``block_bounds``."""
        offsets = offsets_of(sizes)
        first_chunks = np.searchsorted(chunk_bounds, starts, side="right")
        last_chunks = np.searchsorted(chunk_bounds, starts + sizes)
        crossings = [
            chunk_bounds[first_chunks[run] : last_chunks[run]] - starts[run] + offsets[run]
            for run in np.flatnonzero(first_chunks < last_chunks)
        ]
        # Between two cuts, the rows lie in one run, one chunk and one block.
        cuts = np.sort(np.concatenate([offsets, block_bounds, *crossings]))
        cuts = cuts[np.diff(cuts, prepend=-1) > 0]
        runs = np.searchsorted(offsets, cuts[:-1], side="right") - 1
        sources = starts[runs] + cuts[:-1] - offsets[runs]
        chunks = np.searchsorted(chunk_bounds, sources, side="right") - 1
        within = (sources - chunk_bounds[chunks]).astype(np.int32)
        lengths = np.diff(cuts).astype(np.int32)

        visits = []
        for first, last in pairwise(np.searchsorted(cuts, block_bounds)):
            order = first + np.argsort(chunks[first:last], kind="stable")
            by_chunk = np.split(order, np.flatnonzero(np.diff(chunks[order])) + 1)
            visits.append(
                [
                    _Visit(int(chunks[own[0]]), within[own], lengths[own], cuts[own] - cuts[first])
                    for own in by_chunk
                    if len(own)
                ]
            )
        return cls(visits, np.diff(block_bounds))

    def gather(self, source: da.Array) -> da.Array:
        """Collect the runs of an array that has the planned chunks of rows."""
        graph = graph_of(source)
        name = unique_name("runs")
        other_axes = (0,) * (source.ndim - 1)
        for block, visits in enumerate(self.visits):
            key = (name, block, *other_axes)
            parts = [
                add_task(
                    graph,
                    key if len(visits) == 1 else (f"{name}-part", block, visit.chunk),
                    _take,
                    row_key(source, visit.chunk),
                    starts=visit.starts,
                    sizes=visit.sizes,
                )
                for visit in visits
            ]
            if len(visits) != 1:
                shape = (self.block_sizes[block], *source.shape[1:])
                runs = [(visit.places, visit.sizes) for visit in visits]
                add_task(graph, key, _place, *parts, runs=runs, shape=shape, dtype=source.dtype)
        return array_of(graph, name, (self.block_sizes.tolist(), *source.chunks[1:]), source.dtype)


def _take(chunk: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    # A view would keep the whole chunk in memory.
    return np.array(chunk[rows_of(starts, sizes)])


def _place(
    *parts: np.ndarray,
    runs: list[tuple[np.ndarray, np.ndarray]],
    shape: tuple[int, ...],
    dtype: np.dtype,
) -> np.ndarray:
    block = np.empty(shape, dtype)
    for part, (places, sizes) in zip(parts, runs, strict=True):
        block[rows_of(places, sizes)] = part
    return block
