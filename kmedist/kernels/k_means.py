"""k-means, with each column in its own unit."""

import numpy as np
from scipy import sparse

MAX_KMEANS_PP_CENTRES = 400
_TILE_VALUES = 2**18
# Rounds end once the centres move less than this share of the points' variance.
_TOLERANCE = 1e-4


def k_means(
    x: np.ndarray, weights: np.ndarray, count: int, units: np.ndarray, seed: int, rounds: int
) -> np.ndarray:
    """Find up to ``count`` distinct centres of weighted (n, d) points, by Lloyd's algorithm.

    Distances are measured in the columns' (d,) ``units``. There are at most ``rounds`` iterations.

    scikit-learn's ``KMeans`` works alike. But it warns of repeated points, and changes the warning
    filters and BLAS's thread limit for a while, which is unsafe in Dask's threads.
    """
    if len(x) <= count:
        return np.unique(x, axis=0)
    center = x.mean(axis=0)
    points = (x - center) / units
    centres = _first_centres(points, weights, count, seed)
    tolerance = _TOLERANCE * points.var(axis=0).mean()
    for _ in range(rounds):
        previous = centres
        centres = _moved_centres(points, weights, previous)
        if len(centres) == len(previous) and np.square(centres - previous).sum() <= tolerance:
            break
    return np.unique(centres, axis=0) * units + center


def _first_centres(points: np.ndarray, weights: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Choose the points that Lloyd's algorithm starts from: by k-means++, or at random if many."""
    rng = np.random.RandomState(seed)
    shares = weights / weights.sum()
    if count > MAX_KMEANS_PP_CENTRES:
        return points[rng.choice(len(points), count, replace=False, p=shares)]

    norms = np.einsum("ij,ij->i", points, points)

    def squared_distances_from(rows: np.ndarray) -> np.ndarray:
        return np.maximum(-2 * (points[rows] @ points.T) + norms[rows, None] + norms, 0)

    # Greedy k-means++: each centre is the best of a few, drawn where the points are served worst.
    chosen = [rng.choice(len(points), p=shares)]
    closest = squared_distances_from(np.array(chosen))[0]
    n_candidates = 2 + int(np.log(count))
    for _ in range(count - 1):
        running = np.cumsum(weights * closest)
        candidates = np.searchsorted(running, rng.uniform(size=n_candidates) * running[-1])
        outcomes = np.minimum(closest, squared_distances_from(candidates))
        best = np.argmin(outcomes @ weights)
        closest = outcomes[best]
        chosen.append(candidates[best])
    return points[chosen]


def _moved_centres(points: np.ndarray, weights: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Take one step of Lloyd's algorithm: move each centre to the mean of its points.

    A centre that has no points takes one of those that lie farthest from their own centres.
    """
    labels = nearest(points, centres, np.ones(points.shape[1]))
    empty = np.flatnonzero(np.bincount(labels, weights, len(centres)) == 0)
    if len(empty):
        distances = np.square(points - centres[labels]).sum(axis=1)
        farthest = np.argsort(-distances, kind="stable")[: len(empty)]
        # A point already on its centre, but for rounding, would only make a second one there.
        farthest = farthest[distances[farthest] > 1e-20 * points.var(axis=0).sum()]
        labels[farthest] = empty[: len(farthest)]
    membership = sparse.csr_array(
        (weights, (labels, np.arange(len(points)))), (len(centres), len(points))
    )
    masses = membership.sum(axis=1)
    is_used = masses > 0
    return (membership @ points)[is_used] / masses[is_used, None]


def nearest(x: np.ndarray, centres: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Find the index of each row's nearest centre, with the columns in their (d,) ``units``."""
    center = centres.mean(axis=0)
    step = max(1, _TILE_VALUES // len(centres))
    x = (x - center) / units
    centres = (centres - center) / units
    halves = np.einsum("ij,ij->i", centres, centres) / 2
    return np.concatenate(
        [
            (x[start : start + step] @ centres.T - halves).argmax(axis=1)
            for start in range(0, len(x), step)
        ]
    )
