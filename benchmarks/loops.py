"""The inner loops' multiply-adds, as a share of a float32 matrix product's rate; one thread."""

from functools import partial

import numpy as np

import kmedist as km
from benchmarks.measuring import best_time, gaussian_bags, header, one_thread, row
from kmedist.loops.simd import VECTOR_BYTES

# Beyond the d of the projection: two polynomials of degree 5 and two sums; or one and one.
FOURIER_EXTRA = 12
GRAM_EXTRA = 6


def main() -> None:
    square = np.random.default_rng(0).standard_normal((2048, 2048), np.float32)
    with one_thread():
        rate = len(square) ** 3 / best_time(partial(np.matmul, square, square.copy()), 7)[0]
        print(
            f"The product runs at {2 * rate / 1e9:.0f} GFLOP/s. "
            f"Vectors have {8 * VECTOR_BYTES} bits.\n"
        )
        header(
            "d", "a random feature", "share of the limit", "a pair of points", "share of the limit"
        )
        for d in (2, 16, 128):
            bags = gaussian_bags(1000, 200, d)
            kernel = km.RBF((3 * d) ** 0.5)
            # Structured features skip most of the multiply-adds, so they have no such limit.
            features = km.embed(
                bags, kernel=kernel, features=km.RandomFeatures(method="orthogonal")
            ).features
            block = bags.as_block()
            few = bags[:60].as_block()
            feature = (
                best_time(partial(features.sums, block), 7)[0] / len(block) / features.n_components
            )
            pair = best_time(partial(kernel.pair_sums, few, few, "float32"), 7)[0] / len(few) ** 2
            shares = (d + FOURIER_EXTRA) / 2 / feature / rate, (d + GRAM_EXTRA) / pair / rate
            row(
                d,
                f"{1e9 * feature:.2f} ns",
                f"{shares[0]:.0%}",
                f"{1e9 * pair:.2f} ns",
                f"{shares[1]:.0%}",
            )
