"""5,000 bags of 200 points to 1,024 random features; float32, one thread a side, with set-up.

If KMEDIST_OLD names the folder of an older checkout, 2,000 bags race that too, in CPU time.
"""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.kernel_approximation import RBFSampler
from sklearn.metrics.pairwise import rbf_kernel

import kmedist as km
from benchmarks.measuring import best_time, gaussian_bags, header, one_thread, relative_error, row

SIZE = 200
JUDGED_BAGS = 30
SEEDS = 10
ROUNDS = 3
# Run in a checkout's folder, it times that checkout. So it uses only what every version has.
TIMING = """
import sys, time, timeit
import dask, numpy as np, kmedist as km
from threadpoolctl import threadpool_limits

d = int(sys.argv[1])
points = np.random.default_rng(0).standard_normal((2000 * 200, d), np.float32)
bags = km.Bags(points, np.arange(2001) * 200)
options = {"kernel": km.RBF.from_gamma(1 / (4 * d)), "features": km.RandomFeatures(1024)}
job = lambda: km.embed(bags, random_state=0, **options).values.compute()
job()
with threadpool_limits(1), dask.config.set(scheduler="synchronous", num_workers=1):
    print(min(timeit.repeat(job, timer=time.process_time, number=1, repeat=10)))
"""


def ours(bags: km.Bags, gamma: float, seed: int = 0) -> np.ndarray:
    kernel = km.RBF.from_gamma(gamma)
    return km.embed(
        bags, kernel=kernel, features=km.RandomFeatures(1024), random_state=seed
    ).values.compute()


def mean_features(transformer: Any, points: np.ndarray, batch: int) -> np.ndarray:
    """A few bags at a time, so that the points' features stay in cache."""
    parts = (
        transformer.transform(points[top : top + batch * SIZE])
        for top in range(0, len(points), batch * SIZE)
    )
    return np.concatenate(
        [part.reshape(len(part) // SIZE, SIZE, -1).mean(axis=1) for part in parts]
    )


def theirs(bags: km.Bags, gamma: float, seed: int = 0, batch: int = 5) -> np.ndarray:
    sampler = RBFSampler(gamma=gamma, n_components=1024, random_state=seed).fit(bags.samples[:1])
    return mean_features(sampler, bags.samples, batch)


def gamma_for(bags: km.Bags) -> float:
    """The lengthscale is the root mean square distance between points."""
    return 1 / (4 * bags.n_columns * float(bags.samples[:100_000].var()))


def exact_gram(bags: km.Bags, gamma: float) -> np.ndarray:
    return (
        rbf_kernel(bags.samples.astype(float), gamma=gamma)
        .reshape(len(bags), SIZE, len(bags), SIZE)
        .mean((1, 3))
    )


def time_of_checkout(folder: Path, d: int) -> float:
    command = [sys.executable, "-c", TIMING, str(d)]
    return float(subprocess.check_output(command, cwd=folder))


def compare_with_checkout(old: Path) -> None:
    if not (old / "kmedist").is_dir():
        raise SystemExit(f"KMEDIST_OLD must name a checkout, but {old} has no folder kmedist.")
    header("d", "this checkout", "the older one", "ratio")
    folders = (Path(km.__file__).parents[1], old)
    for d in (2, 16):
        rounds = [[time_of_checkout(folder, d) for folder in folders] for _ in range(ROUNDS)]
        now, before = np.min(rounds, axis=0)
        row(d, f"{1000 * now:.0f} ms", f"{1000 * before:.0f} ms", f"{now / before:.2f}")
    print()


def main() -> None:
    if old := os.environ.get("KMEDIST_OLD"):
        compare_with_checkout(Path(old))
    header(
        "d", "kmedist", "RBFSampler", "speed-up", "our Gram error", "its Gram error", "error ratio"
    )
    for d in (2, 16, 128):
        bags = gaussian_bags(5000, SIZE, d)
        few = bags[:JUDGED_BAGS]
        gamma = gamma_for(bags)
        exact = exact_gram(few, gamma)
        with one_thread():
            batch = min(
                (1, 5, 25),
                key=lambda size: best_time(partial(theirs, bags[:100], gamma, 0, size))[0],
            )
            fast = best_time(partial(ours, bags, gamma), 7)[0]
            slow = best_time(partial(theirs, bags, gamma, 0, batch))[0]
            small, large = (
                np.mean(
                    [
                        relative_error((e := way(few, gamma, seed)).astype(float) @ e.T, exact)
                        for seed in range(SEEDS)
                    ]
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
