"""A low-rank factor of a Gram matrix, computed block by block from a few of its columns."""

from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np

from kmedist.cluster.execution import compute, run
from kmedist.cluster.graphs import (
    add_task,
    graph_of,
    in_row_blocks,
    map_rows,
    map_tiles,
    row_key,
    unique_name,
)
from kmedist.cluster.planning import Resources
from kmedist.data import Collection, Gram
from kmedist.data.gram import GramAxis
from kmedist.data.sampling import choose_bags
from kmedist.data.space import Space
from kmedist.embedding.feature_selection import relative_norm
from kmedist.embedding.gram import MOST_MEDIAN_BAGS, lazy_gram, median_sample
from kmedist.embedding.gram_job import GramJob
from kmedist.features.nystrom import EIGENVALUE_CUT, choose_landmarks, whitening
from kmedist.kernels import Kernel
from kmedist.kernels.level2 import Finish

_CANDIDATES_PER_LANDMARK = 3
_PROBE_BAGS = 256


def finished(values: da.Array, finish: Finish, rows: GramAxis, columns: GramAxis) -> da.Array:
    """Put a level 2 on inner products."""
    if finish.level2 is None:
        return values
    return map_tiles(values, finish.values, rows.self_kernels, columns.self_kernels, values.dtype)


class KernelSource:
    """Any block of the kernel among some bags: read from their Gram matrix, or computed from their points."""

    def __init__(self, data: Collection, space: Space, seed: int, dtype: str) -> None:
        self.data, self.space, self.seed, self._dtype, self.finish = (
            data,
            space,
            seed,
            dtype,
            Finish(),
        )
        if isinstance(data, Gram):
            self._columns = data.column_side.find(data.row_side, "bags in its rows")

    def _products(self, rows: Any, columns: Any) -> tuple[da.Array, GramAxis, GramAxis]:
        if isinstance(self.data, Gram):
            some, wanted = self.data[rows], self._columns[columns]
            return some.values[:, wanted], some.row_side, self.data.column_side.take(wanted)
        other = None if columns is rows else self.data[columns]
        made = lazy_gram(
            GramJob(self.data[rows], other, self.space, self.seed, self._dtype), Finish()
        )
        return made.values, made.row_side, made.column_side

    def side(self, rows: np.ndarray) -> GramAxis:
        return self._products(rows, rows)[1]

    def block(self, rows: Any, columns: Any) -> da.Array:
        values, row_side, column_side = self._products(rows, columns)
        return finished(values, self.finish, row_side, column_side)

    def fit_level2(self, level2: Kernel | None, scale: float) -> None:
        self.finish = Finish(level2)
        if self.finish.needs_fitting:
            chosen, weights = median_sample(self.data, MOST_MEDIAN_BAGS, self.seed)
            values, side, _ = self._products(chosen, chosen)
            self.finish = self.finish.fitted(compute(values), side.self_kernels, weights)
            self.finish.warn_of_rounding(side.self_kernels, values.dtype)
        if self.finish.level2 is not None and scale != 1:
            self.finish = Finish(self.finish.level2.rescaled(scale))


@dataclass(frozen=True, eq=False)
class Factor:
    """``values`` is K[:, landmarks] @ whitening, whose rows' inner products approximate K."""

    source: KernelSource
    landmarks: np.ndarray
    whitening: np.ndarray
    values: da.Array

    def error(self, values: da.Array) -> float:
        """The relative error on a sample of bags, from a copy of ``values`` that is cheap to read."""
        rows = choose_bags(
            None, len(values), _PROBE_BAGS, np.random.default_rng([self.source.seed, 6])
        )
        factor, exact = (
            compute(values[rows]).astype(np.float64),
            compute(self.source.block(rows, rows)),
        )
        return relative_norm(factor @ factor.T - exact, exact)


def low_rank_factor(source: KernelSource, rank: int) -> Factor:
    rng, weights = np.random.default_rng([source.seed, 5]), source.data.bag_weights
    candidates = choose_bags(weights, len(source.data), _CANDIDATES_PER_LANDMARK * rank, rng)
    square = source.block(candidates, candidates).rechunk(-1, method="tasks")
    graph, odds = (
        graph_of(square),
        np.ones(len(candidates)) if weights is None else weights[candidates],
    )
    key = add_task(
        graph,
        unique_name("landmarks"),
        _choose,
        row_key(square, 0),
        weights=odds,
        rank=rank,
        rng=rng,
    )
    chosen, whiten = run(graph, [key], "Choosing landmarks")[0]
    columns = source.block(slice(None), candidates[chosen])
    rows = max(1, min(columns.chunksize[0], Resources.current().block_bytes // (8 * len(chosen))))
    values = map_rows(
        in_row_blocks(columns, rows), _whitened, whiten, whiten.shape[1], columns.dtype
    )
    return Factor(source, candidates[chosen], whiten, values)


def _choose(
    gram: np.ndarray, weights: np.ndarray, rank: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    cut, chosen = EIGENVALUE_CUT[gram.dtype.name], np.arange(len(gram))
    if len(gram) > rank:
        chosen = choose_landmarks(
            lambda some: gram[some].T, np.diagonal(gram), weights, rank, cut, rng
        )
    return chosen, whitening(gram[np.ix_(chosen, chosen)].astype(np.float64), cut)


def _whitened(whiten: np.ndarray, block: np.ndarray) -> np.ndarray:
    return (block @ whiten).astype(block.dtype)
