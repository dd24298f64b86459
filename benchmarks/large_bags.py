"""Large bags of few columns to 1,024 random features; float32, one thread a side, with set-up.

Their points are spread on a grid first, where that is quicker.
"""

from functools import partial

import numpy as np
from sklearn.kernel_approximation import RBFSampler

import kmedist as km
from benchmarks.embed import gamma_for, ours
from benchmarks.measuring import best_time, gaussian_bags, header, one_thread, relative_error, row

N_POINTS = 2_000_000
# Bags, and points of each, for which the exact Gram matrix is computed.
JUDGED = (8, 10_000)
SEEDS = 10


def theirs(bags: km.Bags, gamma: float, seed: int = 0, batch: int = 1000) -> np.ndarray:
    """Some points at a time, so that their features stay in cache."""
    sampler = RBFSampler(gamma=gamma, n_components=1024, random_state=seed).fit(bags.samples[:1])
    means = []
    for bag in bags:
        parts = (sampler.transform(bag[top : top + batch]) for top in range(0, len(bag), batch))
        means.append(sum(part.sum(axis=0) for part in parts) / len(bag))
    return np.array(means)


def gram_errors(d: int, gamma: float) -> list[float]:
    """Ours and theirs, as the mean over seeds."""
    bags = gaussian_bags(*JUDGED, d)
    exact = km.gram(bags, kernel=km.RBF.from_gamma(gamma), dtype="float64").values.compute()
    errors = []
    for way in (ours, theirs):
        embeddings = [way(bags, gamma, seed).astype(float) for seed in range(SEEDS)]
        errors.append(np.mean([relative_error(each @ each.T, exact) for each in embeddings]))
    return errors


def main() -> None:
    header("d", "bag", "kmedist", "RBFSampler", "speed-up", "our Gram error", "its Gram error")
    for d in (1, 2, 3):
        for size in (JUDGED[1], 1_000_000):
            bags = gaussian_bags(N_POINTS // size, size, d)
            gamma = gamma_for(bags)
            few = gaussian_bags(1, 20_000, d)
            with one_thread():
                batch = min(
                    (200, 1000, 5000), key=lambda n: best_time(partial(theirs, few, gamma, 0, n))[0]
                )
                fast, _ = best_time(partial(ours, bags, gamma), 7)
                slow, _ = best_time(partial(theirs, bags, gamma, 0, batch), 2)
            errors = ["", ""]
            if size == JUDGED[1]:
                errors = [f"{error:.1e}" for error in gram_errors(d, gamma)]
            row(d, f"{size:,}", f"{fast:.3f} s", f"{slow:.1f} s", f"{slow / fast:.0f}×", *errors)
