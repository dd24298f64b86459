"""k-means, with each column in its own unit."""

import warnings

import numpy as np
from threadpoolctl import threadpool_limits

_MOST_SEEDED_CAREFULLY = 400
_TILE_VALUES = 2**18


def k_means(x: np.ndarray, weights: np.ndarray, count: int, units: np.ndarray, seed: int, rounds: int) -> np.ndarray:
    """Up to ``count`` distinct centres."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    if len(x) <= count:
        return np.unique(x, axis=0)
    start, center = "k-means++" if count <= _MOST_SEEDED_CAREFULLY else "random", x.mean(axis=0)
    # Filters are shared by threads, so this one is not put back.
    warnings.filterwarnings("ignore", "Number of distinct clusters", ConvergenceWarning)
    with threadpool_limits(1, "openmp"):
        found = KMeans(count, init=start, n_init=1, max_iter=rounds, random_state=seed).fit(
            (x - center) / units, sample_weight=weights
        )
    return np.unique(found.cluster_centers_, axis=0) * units + center


def nearest(x: np.ndarray, centres: np.ndarray, units: np.ndarray) -> np.ndarray:
    center, step = centres.mean(axis=0), max(1, _TILE_VALUES // len(centres))
    x, centres = (x - center) / units, (centres - center) / units
    halves = np.einsum("ij,ij->i", centres, centres) / 2
    return np.concatenate([(x[top : top + step] @ centres.T - halves).argmax(axis=1) for top in range(0, len(x), step)])
