"""Gram error against time, for 300 bags of 200 points; one thread, set-up included."""

import warnings
from functools import partial
from typing import Any

import numpy as np

import kmedist as km
from benchmarks.measuring import best_time, gaussian_bags, header, one_thread, relative_error, row

SIZES = (64, 256, 1024)


def values(bags: km.Bags, kernel: km.Kernel, features: Any) -> np.ndarray:
    return km.gram(bags, kernel=kernel, features=features).values.compute()


def main() -> None:
    warnings.simplefilter("ignore", km.KmedistWarning)
    header("d", "kernel", "exact", "features", *map(str, SIZES))
    for d in (4, 16):
        bags = gaussian_bags(300, 200, d)
        for kernel in (km.RBF(), km.Matern(), km.Laplacian(), km.Polynomial(3)):
            with one_thread():
                seconds, exact = best_time(partial(values, bags, kernel, None), 2)
                for make in (
                    (km.Nystrom,)
                    if isinstance(kernel, km.Polynomial)
                    else (km.RandomFeatures, km.Nystrom)
                ):
                    timed = [
                        best_time(partial(values, bags, kernel, make(size)), 2) for size in SIZES
                    ]
                    cells = [
                        f"{relative_error(found, exact):.0e} in {time:.2f} s"
                        for time, found in timed
                    ]
                    row(d, kernel.name, f"{seconds:.1f} s", make.name, *cells)
