"""A low-rank (Nyström) factor of a Gram matrix, computed block by block from a few columns."""

from dataclasses import dataclass

import dask.array as da
import numpy as np

from kmedist.compute.execution import compute, run_graph
from kmedist.compute.graphs import add_task, graph_of, in_row_blocks, map_rows, row_key, unique_name
from kmedist.compute.planning import Resources
from kmedist.data import Collection, Gram
from kmedist.data.matrices import GramAxis
from kmedist.data.sampling import choose_bags
from kmedist.data.space import Space
from kmedist.embedding.gram_job import GramJob
from kmedist.embedding.level2_fitting import apply_level2, fit_level2
from kmedist.embedding.space_fitting import relative_norm
from kmedist.kernels import Kernel
from kmedist.kernels.features.nystrom import EIGENVALUE_CUT, choose_landmarks, whitening
from kmedist.kernels.level2 import Finish

_CANDIDATES_PER_LANDMARK = 3
_PROBE_BAGS = 256


class KernelSource:
    """Any block of the kernel among some bags, read from their Gram matrix or computed afresh.

    ``level2`` is fitted here and put on every block; ``scale`` multiplies its lengthscale.
    """

    def __init__(
        self,
        data: Collection,
        space: Space,
        level2: Kernel | None,
        scale: float,
        seed: int,
        dtype: str,
    ) -> None:
        self.data = data
        self.space = space
        self.seed = seed
        self._dtype = dtype
        if isinstance(data, Gram):
            self._columns = data.column_side.find(data.row_side, "bags in its rows")
        self.finish = Finish(level2)
        if self.finish.needs_fitting:
            [self.finish] = fit_level2(
                self.finish, data, self._products_among, seed, check_rounding=True
            )
        if self.finish.level2 is not None and scale != 1:
            self.finish = Finish(self.finish.level2.rescaled(scale))

    def block(self, rows: np.ndarray | slice, columns: np.ndarray | slice) -> da.Array:
        """Plan the kernel between the bags at two sets of positions, as a lazy matrix."""
        values, row_side, column_side = self._products(rows, columns)
        return apply_level2(values, self.finish, row_side, column_side)

    def side(self, rows: np.ndarray) -> GramAxis:
        """Give the ids, self-kernels and signatures of the bags at some positions."""
        return self._products(rows, rows)[1]

    def _products(
        self, rows: np.ndarray | slice, columns: np.ndarray | slice
    ) -> tuple[da.Array, GramAxis, GramAxis]:
        """Plan a block before this source's level 2. Return it with its two axes."""
        if isinstance(self.data, Gram):
            matrix = self.data[rows]
            positions = self._columns[columns]
            return matrix.values[:, positions], matrix.row_side, matrix.column_side.take(positions)
        other = None if columns is rows else self.data[columns]
        matrix = GramJob(self.data[rows], other, self.space, self.seed, self._dtype).lazy_gram()
        return matrix.values, matrix.row_side, matrix.column_side

    def _products_among(self, rows: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        values, side, _ = self._products(rows, rows)
        return [(compute(values), side.self_kernels)]


@dataclass(frozen=True, eq=False)
class Factor:
    """A factor whose ``values``, K[:, landmarks] @ whitening, have inner products close to K."""

    source: KernelSource
    landmarks: np.ndarray
    whitening: np.ndarray
    values: da.Array

    def error(self, values: da.Array) -> float:
        """Measure the factor's relative error on a sample of bags.

        ``values`` is a copy of the factor's own that is cheap to read, such as a persisted one.
        """
        rng = np.random.default_rng([self.source.seed, 6])
        rows = choose_bags(None, len(values), _PROBE_BAGS, rng)
        factor = compute(values[rows]).astype(np.float64)
        exact = compute(self.source.block(rows, rows))
        return relative_norm(factor @ factor.T - exact, exact)


def low_rank_factor(source: KernelSource, rank: int) -> Factor:
    """Plan a Nyström factor, on at most ``rank`` landmarks chosen among a sample of the bags."""
    rng = np.random.default_rng([source.seed, 5])
    weights = source.data.bag_weights
    candidates = choose_bags(weights, len(source.data), _CANDIDATES_PER_LANDMARK * rank, rng)
    square = source.block(candidates, candidates).rechunk(-1, method="tasks")
    graph = graph_of(square)
    key = add_task(
        graph,
        unique_name("landmarks"),
        _landmarks_and_whitening,
        row_key(square, 0),
        weights=np.ones(len(candidates)) if weights is None else weights[candidates],
        rank=rank,
        rng=rng,
    )
    [(chosen, whitener)] = run_graph(graph, [key], "Choosing landmarks")
    landmarks = candidates[chosen]
    columns = source.block(slice(None), landmarks)
    max_rows = Resources.current().block_bytes // (8 * len(landmarks))
    columns = in_row_blocks(columns, max(1, min(columns.chunksize[0], max_rows)))
    values = map_rows(columns, _whitened, whitener, whitener.shape[1], columns.dtype)
    return Factor(source, landmarks, whitener, values)


def _landmarks_and_whitening(
    gram: np.ndarray, weights: np.ndarray, rank: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Choose up to ``rank`` landmarks from the candidates' Gram matrix.

    Returns their positions, and the inverse square root of the Gram matrix among them.
    """
    cut = EIGENVALUE_CUT[gram.dtype.name]
    chosen = np.arange(len(gram))
    if len(gram) > rank:
        diagonal = np.diagonal(gram)
        chosen = choose_landmarks(lambda rows: gram[rows].T, diagonal, weights, rank, cut, rng)
    return chosen, whitening(gram[np.ix_(chosen, chosen)].astype(np.float64), cut)


def _whitened(whitener: np.ndarray, block: np.ndarray) -> np.ndarray:
    return (block @ whitener).astype(block.dtype)
