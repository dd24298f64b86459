"""5,000 bags of 200 points, at the fewest features that give a Gram error of 1%; one thread, set-up
included.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn.kernel_approximation import Nystroem, RBFSampler

import kmedist as km
from benchmarks.embed import SIZE, exact_gram, gamma_for, mean_features
from benchmarks.measuring import best_time, gaussian_bags, header, one_thread, relative_error, row

SEEDS = 5
JUDGED_BAGS = 30
SIZES = [2 * round(2 ** (power / 2)) for power in range(4, 29)]
Way = Callable[[km.Bags, float, int, int], Any]


def ours(kind: Any, bags: km.Bags, gamma: float, size: int, seed: int) -> Any:
    return km.embed(
        bags, kernel=km.RBF.from_gamma(gamma), features=kind(size), random_state=seed
    ).values


def theirs(kind: Any, bags: km.Bags, gamma: float, size: int, seed: int) -> np.ndarray:
    """In batches of about a million values."""
    fitted = kind(gamma=gamma, n_components=size, random_state=seed).fit(bags.samples[::50])
    return mean_features(fitted, bags.samples, max(1, 2**20 // (size * SIZE)))


def fewest(way: Way, bags: km.Bags, gamma: float) -> tuple[int, float]:
    """The size, and its mean error. The map is fitted on 300 bags."""
    exact = exact_gram(bags[:JUDGED_BAGS], gamma)
    for size in SIZES:
        few = bags[: 300 if size <= 1024 else JUDGED_BAGS]
        rows = [
            np.asarray(way(few, gamma, size, seed), float)[:JUDGED_BAGS] for seed in range(SEEDS)
        ]
        if (
            error := float(np.mean([relative_error(each @ each.T, exact) for each in rows]))
        ) <= 0.01:
            return size, error
    raise RuntimeError("No size reaches 1%.")


def main() -> None:
    ways = {
        "kmedist, Nyström": partial(ours, km.Nystrom),
        "kmedist, random": partial(ours, km.RandomFeatures),
        "RBFSampler": partial(theirs, RBFSampler),
        "Nystroem": partial(theirs, Nystroem),
    }
    header("d", "way", "features", "error", "time", "as a multiple of our best")
    for d in (4, 16):
        bags = gaussian_bags(5000, SIZE, d)
        found = {}
        gamma = gamma_for(bags)
        with one_thread(), km.errors.withholding_warnings():
            for name, way in ways.items():
                size, error = fewest(way, bags, gamma)
                found[name] = (
                    size,
                    error,
                    best_time(partial(way, bags, gamma, size, 0), 1 if size > 1024 else 7)[0],
                )
        best = min(seconds for name, (*_, seconds) in found.items() if name.startswith("kmedist"))
        for name, (size, error, seconds) in found.items():
            row(d, name, size, f"{error:.2%}", f"{seconds:.3f} s", f"{seconds / best:.1f}×")
