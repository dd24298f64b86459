"""Features for the L1 kernel that depend on each column's quantiles, and on no row.

That kernel has a kink at every coordinate of a landmark, so landmarks that are not the rows serve
it badly. But it is a product over the columns, so its eigenfunctions are products of theirs.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from kmedist.data.rows import tiles
from kmedist.kernels.microaggregation import MIN_GROUP_ROWS

_MIN_NODES = 48
_MAX_NODES = 192
# The outermost nodes lie this share of a column's range beyond it.
_OVERHANG = 0.01
_EIGENVALUE_CUT = 1e-12


@dataclass(frozen=True, eq=False)
class ProductFeatures:
    """φ_m(x) = ``scales[m]`` · Π_j e_j,a(x_j), where a is ``factors[j, m]``.

    Column j's eigenfunction e_j,a is Σ_g ``coef[j, a, g]`` exp(−|x_j − ``nodes[j, g]``| / ℓ_j).
    """

    lengthscales: np.ndarray
    nodes: np.ndarray
    coef: np.ndarray
    factors: np.ndarray
    scales: np.ndarray

    @classmethod
    def fitted(cls, x: np.ndarray, lengthscales: np.ndarray, count: int, seed: int) -> Self:
        """Choose up to ``count`` products for the (n, d) rows x."""
        rng = np.random.default_rng([seed, 27])
        nodes = _nodes(x)
        n_nodes = nodes.shape[1]
        coef = np.zeros((len(nodes), n_nodes, n_nodes))
        factors = np.zeros((0, 1), np.int64)
        variances = np.ones(1)
        for j, column in enumerate(nodes):
            gram = _similarities(column, column, lengthscales[j])
            values, vectors = np.linalg.eigh(gram / n_nodes)
            is_used = values > _EIGENVALUE_CUT
            values = values[is_used]
            coef[j, : len(values)] = (vectors[:, is_used] / values).T / np.sqrt(n_nodes)
            kept, variances = _priority_sample(np.outer(variances, values).ravel(), count, rng)
            earlier, latest = np.divmod(kept, len(values))
            factors = np.vstack([factors[:, earlier], latest])
        return cls(np.array(lengthscales, np.float64), nodes, coef, factors, np.sqrt(variances))

    def __len__(self) -> int:
        return len(self.scales)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Compute the features of (n, d) rows, as (n, features)."""
        features = np.empty((len(x), len(self)))
        # Short tiles stay in the processor's cache from one column to the next.
        for rows in tiles(len(x), 8 * len(self)):
            products = np.repeat(self.scales[:, None], len(x[rows]), axis=1)
            for j, column in enumerate(x[rows].T):
                values = self.coef[j] @ _similarities(self.nodes[j], column, self.lengthscales[j])
                products *= values[self.factors[j]]
            features[rows] = products.T
        return features


def _nodes(x: np.ndarray) -> np.ndarray:
    """Average runs of each column's sorted values, and add both ends. Return (d, nodes)."""
    ordered = np.sort(x, axis=0)
    n_runs = np.clip(len(x) // MIN_GROUP_ROWS, 1, _MAX_NODES)
    means = [run.mean(axis=0) for run in np.array_split(ordered, n_runs)]
    overhang = _OVERHANG * (ordered[-1] - ordered[0])
    nodes = np.column_stack([ordered[0] - overhang, *means, ordered[-1] + overhang])
    # Few rows give few means, so further nodes go between them.
    places = np.arange(n_runs + 2)
    finer = np.linspace(0, n_runs + 1, (n_runs + 1) * max(1, _MIN_NODES // n_runs) + 1)
    return np.array([np.interp(finer, places, column) for column in nodes])


def _similarities(nodes: np.ndarray, values: np.ndarray, lengthscale: float) -> np.ndarray:
    with np.errstate(under="ignore", over="ignore"):
        return np.exp(-np.abs(nodes[:, None] - values) / lengthscale)


def _priority_sample(
    variances: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Keep the large variances and a sample of the small, raised to stand for those left out.

    Return the positions of ``count`` of them, and their new values.
    """
    if len(variances) <= count:
        return np.arange(len(variances)), variances
    priorities = variances / (1 - rng.random(len(variances)))
    order = np.argpartition(-priorities, count)
    kept = np.sort(order[:count])
    return kept, np.maximum(variances[kept], priorities[order[count]])
