"""4 million points to 1,024 random features, in bags of different sizes; one thread, set-up
included.
"""

from functools import partial

import numpy as np

import kmedist as km
from benchmarks.measuring import best_time, header, one_thread, row

POINTS = 4_000_000


def spread_sizes() -> np.ndarray:
    """Even in their logarithm, from 1 to a million, in random order."""
    sizes = np.geomspace(1, 1_000_000, 49).round().astype(np.int64)
    return np.random.default_rng(0).permutation(
        np.r_[sizes[sizes.cumsum() < POINTS - 10**6], 10**6]
    )


def embed(bags: km.Bags) -> int:
    return len(km.embed(bags, features="random"))


def main() -> None:
    header("d", "bags of 200", "bags of 10", "from 1 to a million")
    for d in (2, 16, 128):
        points = np.random.default_rng(0).standard_normal((POINTS, d), np.float32)
        rates = []
        for sizes in (np.full(POINTS // 200, 200), np.full(POINTS // 10, 10), spread_sizes()):
            bags = km.Bags(points[: sizes.sum()], np.r_[0, sizes.cumsum()])
            with one_thread():
                rates.append(sizes.sum() / best_time(partial(embed, bags))[0])
        row(
            d,
            f"{rates[0] / 1e6:.1f} million points/s",
            *(f"{each / rates[0]:.0%}" for each in rates[1:]),
        )
