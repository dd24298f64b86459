"""Passes over the numbers that a job fits to: inputs, responses and weights, row by row.

Nothing is held in memory for each row of lazy data, except its group.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import dask.array as da
import numpy as np
import pandas as pd
from dask.typing import Key
from numpy.typing import ArrayLike

from kmedist.compute.execution import compute, run_graph
from kmedist.compute.graphs import (
    Graph,
    add_task,
    add_value,
    graph_of,
    in_row_blocks,
    row_bounds,
    row_key,
    sum_parts,
    unique_name,
)
from kmedist.compute.progress import StageLike
from kmedist.data.checks import as_numbers, check_finite, check_not_negative
from kmedist.data.points import row_chunks
from kmedist.errors import DataError
from kmedist.store.checkpoints import sum_blocks
from kmedist.typing import Array

_TILE_VALUES = 2**20

# Called as function(shared, x, y, weights, first_row), all by position, on each block of rows.
BlockFunction = Callable[[Any, np.ndarray, np.ndarray, np.ndarray, int], Any]


def in_blocks(x: Array) -> da.Array:
    """Chunk an array into the blocks of a pass.

    A row costs far more here than it does to read, so even a small table is shared out.
    """
    rows = row_chunks(x)
    if isinstance(rows, int):
        rows = min(rows, max(2048, math.ceil(len(x) / 8)))
    return in_row_blocks(x, rows)


def tiles(n_rows: int, width: int) -> Iterator[slice]:
    """Cut rows into slices so short that ``width`` values for each row take little memory."""
    step = max(1, _TILE_VALUES // width)
    return (slice(start, start + step) for start in range(0, n_rows, step))


def by_slices(function: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
    """Compute ``function(*arrays)`` a slice of rows at a time, to keep its temporaries small.

    The function must treat each row alone.
    """
    first, *later = list(tiles(max(1, len(arrays[0])), 16))
    part = function(*(array[first] for array in arrays))
    if not later:
        return part
    result = np.empty((len(arrays[0]), *part.shape[1:]), part.dtype)
    result[first] = part
    for rows in later:
        result[rows] = function(*(array[rows] for array in arrays))
    return result


@dataclass(frozen=True, eq=False)
class ResponseSummary:
    """The count and total weight of the rows that have any, and their responses' mean and range."""

    count: int
    total: float
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True, eq=False)
class Rows:
    """The arrays that a pass reads: ``x`` is (n, p), ``y`` (n, k) and ``weights`` (n,).

    A user's input is a ``Table``, from which a job makes this: ``x`` may be the embeddings of bags,
    and ``y`` the codes of strata. ``is_local`` marks a sample that ``gather`` has brought into this
    process, on which a pass is one plain call.
    """

    x: Any
    y: Any
    weights: Any
    groups: np.ndarray | None = None
    is_local: bool = False

    @classmethod
    def from_arrays(
        cls, x: Array, y: ArrayLike, weights: ArrayLike | None, groups: ArrayLike | None
    ) -> Self:
        """Check the shapes of what a user gave beside ``x``, and code the groups as integers."""
        responses = as_numbers(y, "y")
        row_weights = _ones_beside(x) if weights is None else as_numbers(weights, "sample_weight")
        codes = None if groups is None else np.asarray(compute(groups))
        _check_shape(responses, "y", len(x), max_axes=2)
        if weights is not None:
            _check_shape(row_weights, "sample_weight", len(x), max_axes=1)
        if codes is not None:
            _check_shape(codes, "groups", len(x), max_axes=1)
            codes = _encode_groups(codes)
        if responses.ndim == 1:
            responses = responses[:, None]
        return cls(x, responses, row_weights, codes)

    def __len__(self) -> int:
        return len(self.x)

    def take(self, rows: np.ndarray) -> Self:
        """Take some rows, which stay lazy if these are."""
        groups = None if self.groups is None else self.groups[rows]
        return replace(
            self, x=self.x[rows], y=self.y[rows], weights=self.weights[rows], groups=groups
        )

    def gather(self, rows: np.ndarray) -> Self:
        """Bring some rows into this process, in the given order and in float64."""
        order = np.argsort(rows)
        restore = np.argsort(order)
        blocks = self.map_blocks(_pick_rows, rows[order], "Sampling")
        x, y, weights = (
            np.concatenate(parts, dtype=np.float64)[restore] for parts in zip(*blocks, strict=True)
        )
        groups = None if self.groups is None else self.groups[rows]
        return type(self)(x, y, weights, groups, is_local=True)

    def tasks(self, function: BlockFunction, shared: object) -> tuple[Graph, list[Key]]:
        """Build a graph that calls the function on every block. Return it and the tasks' keys."""
        x = in_blocks(self.x)
        arrays = [x, in_row_blocks(self.y, x.chunks[0]), in_row_blocks(self.weights, x.chunks[0])]
        graph = graph_of(*arrays)
        shared_key = add_value(graph, unique_name("shared"), shared)
        name = unique_name("pass")
        keys = []
        for block, first_row in enumerate(row_bounds(x)[:-1]):
            inputs = [shared_key, *(row_key(array, block) for array in arrays)]
            call = _AtRow(function, int(first_row))
            keys.append(add_task(graph, (name, block), call, *inputs))
        return graph, keys

    def map_blocks(self, function: BlockFunction, shared: object, stage: StageLike) -> list[Any]:
        """Call the function on every block of rows, and return its results in order."""
        if self.is_local:
            return [function(shared, self.x, self.y, self.weights, 0)]
        return run_graph(*self.tasks(function, shared), stage)

    def sum_blocks(
        self,
        function: BlockFunction,
        shared: object,
        stage: StageLike,
        identity: object = None,
        *,
        classes: Sequence[type] = (),
    ) -> Any:
        """Call the function on every block of rows, and add its results.

        ``identity`` stands for ``shared``. With it, a job that keeps checkpoints goes on from the
        blocks that it had summed. ``classes`` are any dataclasses among the results.
        """
        if self.is_local:
            return sum_parts(*self.map_blocks(function, shared, stage))

        def identify() -> object:
            return identity, in_blocks(self.x).chunks

        graph, keys = self.tasks(function, shared)
        resumes = identity is not None
        return sum_blocks(graph, keys, stage, identify if resumes else None, classes=classes)

    def summary(self) -> ResponseSummary:
        """Summarise the weights and responses in one pass, which checks every value on the way."""
        blocks = self.map_blocks(_summarize_block, None, "Checking")
        counts, totals, sums, lows, highs = map(np.array, zip(*blocks, strict=True))
        if not totals.sum():
            raise DataError("Every row has a weight of zero. Give some a positive weight.")
        return ResponseSummary(
            count=int(counts.sum()),
            total=totals.sum(),
            mean=sums.sum(axis=0) / totals.sum(),
            low=lows.min(axis=0),
            high=highs.max(axis=0),
        )


@dataclass(frozen=True)
class _AtRow:
    """A block's function, with the place of the block's first row filled in."""

    function: BlockFunction
    first_row: int

    def __call__(self, shared: object, x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Any:
        return self.function(shared, x, y, weights, self.first_row)


def _ones_beside(x: Array) -> Array:
    if isinstance(x, da.Array):
        return da.ones(len(x), chunks=x.chunks[:1])
    return np.ones(len(x))


def _check_shape(values: Array, name: str, n_rows: int, max_axes: int) -> None:
    if values.shape[:1] != (n_rows,) or values.ndim > max_axes or 0 in values.shape:
        raise DataError(
            f"X has {n_rows:,} rows, but {name} has shape {values.shape}. Give one for each row."
        )


def _encode_groups(groups: np.ndarray) -> np.ndarray:
    codes, _ = pd.factorize(groups)
    if (codes < 0).any():
        raise DataError(f"Row {codes.argmin():,} has no group. Fill it in, or leave the row out.")
    return codes


def _summarize_block(
    _: None, x: np.ndarray, y: np.ndarray, weights: np.ndarray, first_row: int
) -> tuple[int, float, np.ndarray, np.ndarray, np.ndarray]:
    """Check a block, and give its count, weight, and the responses' sum, least and greatest."""
    check_finite(x, "X", first_row)
    check_finite(y, "y", first_row)
    check_finite(weights, "sample_weight", first_row)
    check_not_negative(weights, first_row)
    weights = weights.astype(np.float64)
    counted = y[weights > 0].astype(np.float64)
    low = counted.min(axis=0, initial=np.inf)
    high = counted.max(axis=0, initial=-np.inf)
    return len(counted), weights.sum(), weights @ y, low, high


def _pick_rows(
    rows: np.ndarray, x: np.ndarray, y: np.ndarray, weights: np.ndarray, first_row: int
) -> list[np.ndarray]:
    """Take those of the sorted ``rows`` that lie in this block."""
    start, stop = np.searchsorted(rows, [first_row, first_row + len(x)])
    within = rows[start:stop] - first_row
    return [x[within], y[within], weights[within]]
