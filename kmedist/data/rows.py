"""Inputs, responses and weights, row by row. Nothing is held for each row of data that is lazy, but its group."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import dask.array as da
import numpy as np
import pandas as pd

from kmedist.cluster import progress
from kmedist.cluster.dry_run import is_dry_run
from kmedist.cluster.execution import compute, run
from kmedist.cluster.graphs import (
    add_task,
    add_tree,
    add_value,
    graph_of,
    in_row_blocks,
    row_bounds,
    row_key,
    total,
    unique_name,
)
from kmedist.cluster.planning import Resources
from kmedist.data.arrays import as_numbers, row_chunks
from kmedist.errors import DataError
from kmedist.store.checkpoints import Checkpoint, are_kept

_TILE_VALUES, _BLOCKS_PER_THREAD = 2**20, 16


def in_blocks(x: Any) -> da.Array:
    """A row costs far more here than it does to read, so even a small table is shared out."""
    rows = row_chunks(x)
    return in_row_blocks(
        x, min(rows, max(2048, -(-len(x) // 8))) if isinstance(rows, int) else rows
    )


def tiles(n_rows: int, width: int) -> Iterator[slice]:
    step = max(1, _TILE_VALUES // width)
    return (slice(start, start + step) for start in range(0, n_rows, step))


def check_finite(values: np.ndarray, name: str, top: int) -> None:
    if not np.isfinite(values).all():
        row = top + np.argwhere(~np.isfinite(values))[0, 0]
        raise DataError(
            f"Row {row:,} of {name}, counting from 0, has NaN or inf. Fill it in, or leave the row out."
        )


def check_not_negative(weights: np.ndarray, top: int) -> None:
    if (weights < 0).any():
        raise DataError(
            f"Row {top + weights.argmin():,} has a negative weight. Weights must be zero or more."
        )


@dataclass(frozen=True, eq=False)
class Rows:
    """``x`` is (n, p), ``y`` (n, k) and ``weights`` (n,). With ``is_local``, passes stay in this process."""

    x: Any
    y: Any
    weights: Any
    groups: np.ndarray | None = None
    is_local: bool = False

    @classmethod
    def checked(cls, x: Any, y: Any, weights: Any, groups: Any) -> Self:
        y = as_numbers(y, "y")
        weights = None if weights is None else as_numbers(weights, "sample_weight")
        groups = None if groups is None else np.asarray(compute(groups))
        for name, values, most in (
            ("y", y, 2),
            ("sample_weight", weights, 1),
            ("groups", groups, 1),
        ):
            if values is not None and (
                values.shape[:1] != (len(x),) or values.ndim > most or 0 in values.shape
            ):
                raise DataError(
                    f"X has {len(x):,} rows, but {name} has shape {values.shape}. Give one for each row."
                )
        if groups is not None and ((groups := pd.factorize(groups)[0]) < 0).any():
            raise DataError(
                f"Row {groups.argmin():,} has no group. Fill it in, or leave the row out."
            )
        if weights is None:
            weights = (
                da.ones(len(x), chunks=x.chunks[:1]) if isinstance(x, da.Array) else np.ones(len(x))
            )
        return cls(x, y[:, None] if y.ndim == 1 else y, weights, groups)

    def __len__(self) -> int:
        return len(self.x)

    def take(self, rows: np.ndarray) -> Self:
        groups = None if self.groups is None else self.groups[rows]
        return replace(
            self, x=self.x[rows], y=self.y[rows], weights=self.weights[rows], groups=groups
        )

    def gather(self, rows: np.ndarray) -> Self:
        """Some rows, in this order, in this process and in float64."""
        order = np.argsort(rows)
        parts = run(*self.tasks(_picked, rows[order]), "Sampling")
        arrays = [
            np.concatenate(each, dtype=np.float64)[np.argsort(order)]
            for each in zip(*parts, strict=True)
        ]
        return type(self)(
            arrays[0],
            arrays[1],
            arrays[2],
            None if self.groups is None else self.groups[rows],
            True,
        )

    def tasks(self, function: Callable[..., Any], shared: Any) -> tuple[Any, list[Any]]:
        x = in_blocks(self.x)
        arrays, name = (
            [x, *(in_row_blocks(each, x.chunks[0]) for each in (self.y, self.weights))],
            unique_name("pass"),
        )
        graph = graph_of(*arrays)
        value = add_value(graph, unique_name("shared"), shared)
        return graph, [
            add_task(
                graph,
                (name, block),
                function,
                value,
                *(row_key(each, block) for each in arrays),
                top=int(top),
            )
            for block, top in enumerate(row_bounds(x)[:-1])
        ]

    def total(
        self, function: Callable[..., Any], shared: Any, label: str, identity: Any = None
    ) -> list[Any]:
        """The sums over blocks of the arrays in ``function(shared, x, y, weights, top=first row)``.

        With an ``identity`` for ``shared``, a job that keeps checkpoints goes on from the blocks that it had summed.
        """
        if self.is_local:
            return function(shared, self.x, self.y, self.weights, top=0)
        graph, keys = self.tasks(function, shared)
        if identity is None or not are_kept() or is_dry_run():
            return run(graph, [add_tree(graph, keys, _added, fan_in=2)], label)[0]
        kept, step = (
            Checkpoint(identity, in_blocks(self.x).chunks),
            _BLOCKS_PER_THREAD * Resources.current().threads,
        )
        done, *sums = kept.read() or [np.array(0)]
        with progress.stage(label, -(-(len(keys) - int(done)) // step)) as advance:
            for start in range(int(done), len(keys), step):
                [part] = run(graph, [add_tree(graph, keys[start : start + step], _added, fan_in=2)])
                sums = _added(sums, part) if sums else part
                kept.note(start + step, *sums, now=start + step >= len(keys))
                advance()
        return sums

    def summary(self) -> "Summary":
        """Checks every value on the way."""
        if self.is_local:
            parts = [_summary(None, self.x, self.y, self.weights, 0)]
        else:
            parts = run(*self.tasks(_summary, None), "Checking")
        counts, totals, sums, lows, highs = map(np.array, zip(*parts, strict=True))
        if not totals.sum():
            raise DataError("Every row has a weight of zero. Give some a positive weight.")
        return Summary(
            int(counts.sum()),
            totals.sum(),
            sums.sum(axis=0) / totals.sum(),
            lows.min(axis=0),
            highs.max(axis=0),
        )


@dataclass(frozen=True, eq=False)
class Summary:
    """Of the rows that have any weight, and their responses."""

    count: int
    total: float
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def _summary(
    _: Any, x: np.ndarray, y: np.ndarray, weights: np.ndarray, top: int
) -> tuple[Any, ...]:
    for name, values in (("X", x), ("y", y), ("sample_weight", weights)):
        check_finite(values, name, top)
    check_not_negative(weights, top)
    weights, counted = weights.astype(np.float64), y[weights > 0].astype(np.float64)
    return (
        len(counted),
        weights.sum(),
        weights @ y,
        counted.min(0, initial=np.inf),
        counted.max(0, initial=-np.inf),
    )


def _picked(rows: np.ndarray, *arrays: np.ndarray, top: int) -> list[np.ndarray]:
    own = rows[slice(*np.searchsorted(rows, [top, top + len(arrays[0])]))] - top
    return [array[own] for array in arrays]


def _added(*parts: list[Any]) -> list[Any]:
    return [total(*each) for each in zip(*parts, strict=True)]
