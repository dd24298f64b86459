"""The exact RBF Gram matrix between two sets of 200-point bags; float32, one thread a side."""

import os
from functools import partial

import numpy as np
from sklearn.metrics.pairwise import rbf_kernel

import kmedist as km
from benchmarks.measuring import best_time, gaussian_bags, header, one_thread, relative_error, row

SIZE = 200
BAGS = 150


def ours(a: km.Bags, b: km.Bags | None, gamma: float) -> np.ndarray:
    return km.gram(a, b, kernel=km.RBF.from_gamma(gamma)).values.compute()


def scikit_learn(a: km.Bags, b: km.Bags, gamma: float, batch: int) -> np.ndarray:
    def block(i: int, j: int) -> np.ndarray:
        values = rbf_kernel(x[i : i + rows], z[j : j + rows], gamma=gamma)
        return values.reshape(batch, SIZE, batch, SIZE).mean(axis=(1, 3))

    x = a.samples
    z = b.samples
    rows = batch * SIZE
    return np.block([[block(i, j) for j in range(0, len(z), rows)] for i in range(0, len(x), rows)])


def keops(a: km.Bags, b: km.Bags, gamma: float) -> np.ndarray:
    """One fused reduction for each column bag."""
    from pykeops.numpy import LazyTensor

    x = LazyTensor(a.samples[:, None] * np.float32(gamma**0.5))
    columns = []
    for bag in b:
        sums = (
            (-((x - LazyTensor(bag[None] * np.float32(gamma**0.5))) ** 2).sum(-1)).exp().sum(axis=1)
        )
        columns.append(sums.reshape(-1, SIZE).mean(axis=1) / SIZE)
    return np.stack(columns, axis=1)


def main() -> None:
    os.environ["PYKEOPS_VERBOSE"] = "0"
    header("d", "kmedist", "per pair", "within one", "rbf_kernel", "speed-up", "KeOps", "speed-up")
    for d in (2, 16, 128):
        a = gaussian_bags(BAGS, SIZE, d)
        b = gaussian_bags(BAGS, SIZE, d, seed=1)
        gamma = 1 / (6 * d)
        # Run once first, so that its OpenMP library is loaded by the time that threads are limited.
        with_keops = d == 16 and keops(a[:1], b[:1], gamma).size
        with one_thread():
            batch = min(
                (2, 5, 10),
                key=lambda n: best_time(partial(scikit_learn, a[:20], b[:20], gamma, n))[0],
            )
            (fast, found) = best_time(partial(ours, a, b, gamma))
            within = best_time(partial(ours, a, None, gamma))[0]
            cells = [
                d,
                f"{fast:.2f} s",
                f"{1e9 * fast / (BAGS * SIZE) ** 2:.2f} ns",
                f"{within / fast:.0%}",
            ]
            for peer in (partial(scikit_learn, batch=batch), *([keops] if with_keops else [])):
                slow, expected = best_time(partial(peer, a, b, gamma), 1)
                if relative_error(found, expected) > 1e-4:
                    raise RuntimeError("The peer computed something else.")
                cells += [f"{slow:.1f} s", f"{slow / fast:.1f}×"]
        row(*cells, *["-"] * (8 - len(cells)))
