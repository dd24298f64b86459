"""5,000 bags of 200 points to 1,024 random features; float32, one thread a side, set-up included."""

from functools import partial

import numpy as np
from sklearn.kernel_approximation import RBFSampler
from sklearn.metrics.pairwise import rbf_kernel

import kmedist as km
from benchmarks.measuring import best_time, gaussian_bags, header, one_thread, relative_error, row

SIZE, JUDGED_BAGS, SEEDS = 200, 30, 10


def ours(bags: km.Bags, gamma: float, seed: int = 0) -> np.ndarray:
    kernel = km.RBF.from_gamma(gamma)
    return km.embed(bags, kernel=kernel, features=km.RandomFeatures(1024), random_state=seed).values.compute()


def theirs(bags: km.Bags, gamma: float, seed: int = 0, batch: int = 5) -> np.ndarray:
    """In batches, so that the points' features stay in cache."""
    points, rows = bags.samples, batch * SIZE
    sampler = RBFSampler(gamma=gamma, n_components=1024, random_state=seed).fit(points[:1])
    parts = (sampler.transform(points[start : start + rows]) for start in range(0, len(points), rows))
    return np.concatenate([part.reshape(-1, SIZE, 1024).mean(axis=1) for part in parts])


def main() -> None:
    header("d", "kmedist", "RBFSampler", "speed-up", "our Gram error", "its Gram error", "error ratio")
    for d in (2, 16, 128):
        bags = gaussian_bags(5000, SIZE, d)
        few, gamma = bags[:JUDGED_BAGS], 1 / (4 * d * float(bags.samples[:100_000].var()))
        exact = rbf_kernel(few.samples.astype(float), gamma=gamma).reshape(len(few), SIZE, len(few), SIZE).mean((1, 3))
        with one_thread():
            batch = min((1, 5, 25), key=lambda size: best_time(partial(theirs, bags[:100], gamma, 0, size))[0])
            fast, slow = best_time(partial(ours, bags, gamma))[0], best_time(partial(theirs, bags, gamma, 0, batch))[0]
            small, large = (
                np.mean(
                    [relative_error((e := way(few, gamma, seed)).astype(float) @ e.T, exact) for seed in range(SEEDS)]
                )
                for way in (ours, theirs)
            )
        row(
            d,
            f"{fast:.2f} s",
            f"{slow:.2f} s",
            f"{slow / fast:.1f}×",
            f"{small:.1e}",
            f"{large:.1e}",
            f"1/{large / small:.0f}",
        )
