"""Fitting and applying level 2: the nonlinear kernel between the bags' embeddings.

Its automatic lengthscale is the median MMD within a sample of bags. On the exact route,
``fit_level2`` takes that from their inner products. On the route of features, ``fit_level2_map``
takes it from their embeddings, and also fits a second feature map to those.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import dask.array as da
import numpy as np

from kmedist.compute.execution import run_graph
from kmedist.compute.graphs import (
    add_task,
    graph_of,
    in_row_blocks,
    map_rows,
    map_tiles,
    row_key,
    take_rows,
    unique_name,
)
from kmedist.compute.planning import Resources
from kmedist.data import Collection, Distributions
from kmedist.data.matrices import GramAxis
from kmedist.data.rows import tiles
from kmedist.data.sampling import choose_bags
from kmedist.embedding.small_bags import are_summaries, distinct_bags
from kmedist.embedding.space_fitting import (
    lengthscale_problem,
    relative_norm,
    warn_of_poor_lengthscale,
)
from kmedist.kernels import Block, Kernel
from kmedist.kernels.features import FeatureMap, Nystrom, RandomFeatures
from kmedist.kernels.lengthscale import median_distance
from kmedist.kernels.level2 import Finish

_MAX_MEDIAN_BAGS = 1000
_MAP_SAMPLE_BAGS = 4096
_PROBE_BAGS = 256
# Small bags may not be landmarks, which can leave Nyström's error above this. Then random features
# are tried too.
_MAX_NYSTROM_ERROR = 0.05


def fit_level2(
    finish: Finish,
    data: Collection,
    products_among: Callable[[np.ndarray], Sequence[tuple[np.ndarray, np.ndarray]]],
    seed: int,
    *,
    max_bags: int = _MAX_MEDIAN_BAGS,
    check_rounding: bool = False,
) -> list[Finish]:
    """Set the automatic lengthscale of ``finish``, once for each of some kernels on points.

    ``products_among`` takes the positions of a sample of ``data``. For each kernel on points, it
    gives those bags' inner products and their self-kernels. ``check_rounding`` objects if the
    sample's bags differ by little more than the rounding of those.
    """
    rng = np.random.default_rng([seed, 3])
    rows = choose_bags(data.bag_weights, len(data), min(max_bags, _MAX_MEDIAN_BAGS), rng)
    weights = np.ones(len(rows)) if data.bag_weights is None else data.bag_weights[rows]
    finishes = []
    for products, self_kernels in products_among(rows):
        fitted = finish.fitted(products, self_kernels, weights)
        if check_rounding:
            fitted.check_rounding(self_kernels, products.dtype)
        finishes.append(fitted)
    return finishes


def apply_level2(values: da.Array, finish: Finish, rows: GramAxis, columns: GramAxis) -> da.Array:
    """Apply any level 2 of ``finish`` to a lazy matrix of inner products.

    ``rows`` and ``columns`` supply the self-kernels of the matrix's two axes.
    """
    if finish.level2 is None:
        return values
    return map_tiles(values, finish.values, rows.self_kernels, columns.self_kernels, values.dtype)


def fit_level2_map(
    embeddings: da.Array,
    data: Collection,
    weights: np.ndarray,
    kernel: Kernel,
    features: FeatureMap | None,
    seed: int,
    dtype: str,
    scale: float,
) -> tuple[FeatureMap, float]:
    """Fit a feature map to the embeddings of ``data``, and measure its error.

    ``features=None`` chooses the map, and ``scale`` multiplies the fitted lengthscale. It is fitted
    on a worker, so the sampled rows never reach the client.
    """
    rng = np.random.default_rng([seed, 2])
    n_sampled = max(_MAP_SAMPLE_BAGS, 2 * (features or Nystrom()).n_components)
    sample = choose_bags(weights, len(embeddings), n_sampled, rng)
    probe = choose_bags(weights, len(embeddings), _PROBE_BAGS, rng)
    rows = np.union1d(sample, probe)
    taken = take_rows(embeddings, rows)
    graph = graph_of(taken)
    key = add_task(
        graph,
        unique_name("level2"),
        _fit_map,
        *(row_key(taken, block) for block in range(taken.numblocks[0])),
        sample=np.searchsorted(rows, sample),
        probe=np.searchsorted(rows, probe),
        weights=weights[sample],
        is_summary=are_summaries(data[sample]),
        # Equal bags get exactly equal embeddings here, so any difference between bags is real.
        # Embeddings that the user gave may differ only by rounding.
        are_different=isinstance(data, Distributions),
        kernel=kernel,
        features=features,
        seed=seed,
        dtype=dtype,
        scale=scale,
    )
    [(fitted, error, problem)] = run_graph(graph, [key], "Fitting level 2")
    warn_of_poor_lengthscale(fitted.kernel, problem)
    return fitted, error


def _fit_map(
    *parts: np.ndarray,
    sample: np.ndarray,
    probe: np.ndarray,
    weights: np.ndarray,
    is_summary: np.ndarray,
    are_different: bool,
    kernel: Kernel,
    features: FeatureMap | None,
    seed: int,
    dtype: str,
    scale: float,
) -> tuple[FeatureMap, float, str | None]:
    """Fit a level-2 map on a worker, from blocks of embeddings (``parts``).

    ``sample`` and ``probe`` index the rows to fit on and to measure on. ``weights`` and
    ``is_summary`` describe the sample. Returns the map, its relative error, and any problem with
    its lengthscale.
    """
    rows = np.concatenate(parts)
    points, weights, is_summary = distinct_bags(rows[sample], weights, is_summary)
    is_automatic = kernel.has_automatic_lengthscale
    kernel = kernel.fit_isotropic(points, weights)
    if is_automatic and are_different and lengthscale_problem(kernel, points):
        # The fit took the bags' tiny differences for rounding, but they are known to be real.
        kernel = kernel.with_params(lengthscale=median_distance(points, weights))
    if scale != 1:
        kernel = kernel.rescaled(scale)
    probed = rows[probe]
    exact = kernel.matrix(probed, probed)

    def trial(candidate: FeatureMap) -> tuple[FeatureMap, float]:
        fitted = candidate.fit_in_any_basis(kernel, points, weights, seed, dtype, is_summary)
        fitted = fitted.trimmed()
        mapped = _map_rows(fitted, probed).astype(np.float64)
        return fitted, relative_norm(mapped @ mapped.T - exact, exact)

    fitted, error = trial(features or Nystrom())
    if features is None and error > _MAX_NYSTROM_ERROR and kernel.has_spectrum:
        fitted, error = min((fitted, error), trial(RandomFeatures()), key=lambda each: each[1])
    return fitted, error, lengthscale_problem(kernel, points)


def apply_level2_map(embeddings: da.Array, features: FeatureMap) -> da.Array:
    """Map lazy (bags, D) embeddings to the level-2 features that a model is trained on."""
    blocks = _in_level2_blocks(embeddings, features)
    mapping = _map_roughly if len(embeddings) > _MAP_SAMPLE_BAGS else _map_rows
    return map_rows(blocks, mapping, features, features.n_components, features.dtype)


@dataclass(frozen=True, eq=False)
class Level2Scores:
    """Linear functions of level-2 features, computed straight from the map's sums.

    ``on_sums`` has the coefficients multiplied through the map's last linear step, which saves that
    step for each new bag.
    """

    features: FeatureMap
    on_sums: np.ndarray

    @classmethod
    def from_coef(cls, features: FeatureMap, coef: np.ndarray) -> Self:
        """Make the functions whose coefficients on the features are the rows of ``coef``."""
        return cls(features, features.on_sums(coef.astype(np.float64)))

    def of_rows(self, embeddings: np.ndarray) -> np.ndarray:
        """Score (bags, D) embeddings in memory, giving (bags, functions)."""
        parts = [
            self.features.sums(Block.from_points(embeddings[rows])) @ self.on_sums.T
            for rows in tiles(max(1, len(embeddings)), self.features.sum_width)
        ]
        return np.concatenate(parts)

    def lazily(self, embeddings: da.Array) -> da.Array:
        """Score lazy embeddings, block by block."""
        return map_rows(embeddings, Level2Scores.of_rows, self, len(self.on_sums), np.float64)


def _in_level2_blocks(embeddings: da.Array, features: FeatureMap) -> da.Array:
    """Rechunk embeddings if their blocks are too large to map, or too small to be worth a task."""
    resources = Resources.current()
    row_bytes = 8 * max(features.sum_width, embeddings.shape[1])
    max_rows = max(1, resources.block_bytes // row_bytes)
    rows_per_thread = -(-len(embeddings) // resources.threads)
    block_rows = min(max_rows, max(256, rows_per_thread))
    if not block_rows // 4 <= embeddings.chunksize[0] <= max_rows:
        embeddings = in_row_blocks(embeddings, block_rows)
    return embeddings


def _map_roughly(features: FeatureMap, rows: np.ndarray) -> np.ndarray:
    return features.embed_roughly(Block.from_points(rows))


def _map_rows(features: FeatureMap, rows: np.ndarray) -> np.ndarray:
    return features.embed(Block.from_points(rows))
