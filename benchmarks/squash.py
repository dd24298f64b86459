"""65,536 rows to 256 beside goodpoints' Compress++ (g = 4), on one thread; and 100 million rows on
small workers.

KMEDIST_DATA names a folder with flights.csv.zip and crohn/cells.parquet. Without it the tables are
synthetic.
"""

import os
import tempfile
from functools import partial

import dask.array as da
import numpy as np
import pandas as pd
from dask import delayed
from scipy.spatial.distance import pdist

import kmedist as km
from benchmarks.measuring import best_time, header, one_thread, row, small_cluster

FLIGHTS = [
    "month",
    "day",
    "sched_dep_time",
    "dep_delay",
    "air_time",
    "distance",
    "sched_arr_time",
    "arr_delay",
]


def tables() -> dict[str, np.ndarray]:
    if folder := os.environ.get("KMEDIST_DATA"):
        cells = pd.read_parquet(f"{folder}/crohn/cells.parquet").select_dtypes("number")
        return {
            "flights": pd.read_csv(f"{folder}/flights.csv.zip")[FLIGHTS].dropna().to_numpy(),
            "cells": np.arcsinh(cells.to_numpy()),
        }
    rng = np.random.default_rng(0)
    return {
        f"skewed, d = {d}": rng.gamma(2, size=(65_536, d)) @ rng.normal(size=(d, d)) for d in (8, 4)
    }


def mmd(x: np.ndarray, rows: np.ndarray, weights: np.ndarray, kernel: km.Kernel) -> float:
    both = km.Bags.from_arrays([x, x[rows]], weights=[np.linspace(1, 1 + 1e-12, len(x)), weights])
    return float(np.asarray(km.mmd(both, kernel=kernel, features=None, dtype="float64"))[0, 1])


def beside_compress() -> None:
    from goodpoints.compress import compresspp_kt

    header(
        "table",
        "lengthscale",
        "random",
        "Compress++",
        "ours, equal weights",
        "ours",
        "MMD ratio",
        "time",
        "speed-up",
    )
    for name, table in tables().items():
        rng = np.random.default_rng(0)
        x = table[rng.choice(len(table), 65_536, replace=False)].astype(np.float64)
        x = (x - x.mean(axis=0)) / x.std(axis=0)
        for share in (1, 0.35):
            kernel = km.RBF(length := share * np.median(pdist(x[:2000])))
            with one_thread():
                fast, ours = best_time(
                    partial(km.squash_rows, x, 256, kernel=kernel, fidelity=False)
                )
                rival = partial(
                    compresspp_kt, x, b"gaussian", k_params=np.array([2 * length**2]), g=4, seed=0
                )
                slow, theirs = best_time(rival, 2)
            equal = km.squash_rows(x, 256, kernel=kernel, equal_weights=True, fidelity=False)
            found = [
                mmd(x, rows, np.ones(256), kernel)
                for rows in (np.arange(256), theirs, equal.indices)
            ]
            found.append(mmd(x, ours.indices, ours.weights, kernel))
            times = f"{fast:.2f} s against {slow:.1f} s", f"{slow / fast:.1f}×"
            row(
                name,
                f"{share} × median",
                *(f"{each:.4f}" for each in found),
                f"{found[1] / found[3]:.1f}×",
                *times,
            )


def sorted_block(i: int, n_blocks: int) -> np.ndarray:
    """The first column rises through the table, and the last 0.1% of the rows lie far away."""
    x = np.random.default_rng(i).standard_normal((500_000, 8), np.float32)
    x[:, 0] = np.linspace(i, i + 1, len(x)) * 4 / n_blocks
    if i == n_blocks - 1:
        x[-500 * n_blocks :, 1:] += 30
    return x


def on_small_workers() -> None:
    header("job", "time", "peak of a worker", "peak of the client")
    for n_blocks in (20, 200):
        with tempfile.TemporaryDirectory() as folder:
            blocks = (delayed(sorted_block)(i, n_blocks) for i in range(n_blocks))
            da.concatenate(
                [da.from_delayed(each, (500_000, 8), np.float32) for each in blocks]
            ).to_zarr(f"{folder}/rows")
            with small_cluster(
                f"{n_blocks // 2} million sorted rows × 8 to 1,000, with the fidelity report"
            ):
                found = km.squash_rows(da.from_zarr(f"{folder}/rows"), 1000)
        far = found.weights[found.points[:, 1] > 15].sum() / (500 * n_blocks)
        row(
            f"MMD {found.fidelity['mmd']:.1e}, random {found.fidelity['random_sample']['mmd']:.1e}",
            f"far cluster × {far:.3f}",
            "",
            "",
        )


def main() -> None:
    beside_compress()
    print()
    on_small_workers()
