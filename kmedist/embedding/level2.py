"""A second feature map, on the embeddings, which gives a nonlinear kernel between bags."""

from typing import Any

import dask.array as da
import numpy as np

from kmedist.cluster.execution import run
from kmedist.cluster.graphs import (
    add_task,
    graph_of,
    in_row_blocks,
    map_rows,
    row_bounds,
    row_key,
    unique_name,
)
from kmedist.cluster.planning import Resources
from kmedist.data.sampling import choose_bags, distinct_points
from kmedist.embedding.feature_selection import (
    lengthscale_problem,
    relative_norm,
    warn_of_poor_lengthscale,
)
from kmedist.features import FeatureMap, Nystrom
from kmedist.kernels import Block, Kernel

_SAMPLE_BAGS, _PROBE_BAGS = 4096, 256


def fit_level2(
    values: da.Array,
    weights: np.ndarray,
    kernel: Kernel,
    features: FeatureMap | None,
    seed: int,
    dtype: str,
    scale: float,
) -> tuple[FeatureMap, float]:
    """The fitted map and its error. It is fitted on a worker, so the sampled rows never reach the client."""
    rng, features = np.random.default_rng([seed, 2]), features or Nystrom()
    count = max(_SAMPLE_BAGS, 2 * features.n_components)
    sample, probe = (choose_bags(weights, len(values), size, rng) for size in (count, _PROBE_BAGS))
    rows, bounds = np.union1d(sample, probe), row_bounds(values)
    graph, name = graph_of(values), unique_name("level2-sample")
    keys = [
        add_task(
            graph,
            (name, block),
            np.take,
            row_key(values, block),
            indices=own - bounds[block],
            axis=0,
        )
        for block, own in enumerate(np.split(rows, np.searchsorted(rows, bounds[1:-1])))
        if len(own)
    ]
    options = {
        "kernel": kernel,
        "features": features,
        "seed": seed,
        "dtype": dtype,
        "weights": weights[sample],
    }
    picks = {"sample": np.searchsorted(rows, sample), "probe": np.searchsorted(rows, probe)}
    key = add_task(graph, unique_name("level2"), _fit, *keys, scale=scale, **options, **picks)
    fitted, error, problem = run(graph, [key], "Fitting level 2")[0]
    warn_of_poor_lengthscale(fitted.kernel, problem)
    return fitted, error


def _fit(
    *parts: np.ndarray,
    sample: Any,
    probe: Any,
    weights: Any,
    kernel: Kernel,
    features: FeatureMap,
    seed: int,
    dtype: str,
    scale: float,
) -> tuple[FeatureMap, float, str | None]:
    rows = np.concatenate(parts)
    points, weights = distinct_points(rows[sample], weights)
    points, probed = points.astype(np.float64), rows[probe]
    kernel = kernel.fit_isotropic(points, weights)
    kernel = kernel if scale == 1 else kernel.rescaled(scale)
    fitted = features.fit_in_any_basis(kernel, points, weights, seed, dtype).trimmed()
    mapped, exact = _apply(fitted, probed).astype(np.float64), kernel.matrix(probed, probed)
    return (
        fitted,
        relative_norm(mapped @ mapped.T - exact, exact),
        lengthscale_problem(kernel, points),
    )


def apply_level2(values: da.Array, features: FeatureMap) -> da.Array:
    """The lazy level-2 features of some embeddings."""
    resources = Resources.current()
    most = max(1, resources.block_bytes // (8 * max(features.sum_width, values.shape[1])))
    rows = min(most, max(256, -(-len(values) // resources.threads)))
    if not rows // 4 <= values.chunksize[0] <= most:
        values = in_row_blocks(values, rows)
    return map_rows(values, _apply, features, features.n_components, features.dtype)


def _apply(features: FeatureMap, rows: np.ndarray) -> np.ndarray:
    return features.embed(Block.of_points(rows))
