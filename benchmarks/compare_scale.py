"""Two stored tables compared on two workers of 1 GB, beside embedding their views."""

import os
import tempfile

import dask.array as da
import numpy as np
from dask import delayed

import kmedist as km
from benchmarks.measuring import header, small_cluster

N_ROWS = int(os.environ.get("KMEDIST_ROWS", 100_000_000))
BLOCK_ROWS = 500_000
PLANTED_SHARE = 0.001


def block(seed: int, is_planted: bool) -> np.ndarray:
    rows = np.random.default_rng([seed, is_planted]).standard_normal((BLOCK_ROWS, 8), np.float32)
    if is_planted:
        rows[: int(PLANTED_SHARE * BLOCK_ROWS), :2] += 3
    return rows


def stored(path: str, is_planted: bool) -> km.Bags:
    """Half the rows, as a single bag."""
    blocks = [
        da.from_delayed(delayed(block)(i, is_planted), (BLOCK_ROWS, 8), np.float32)
        for i in range(N_ROWS // 2 // BLOCK_ROWS)
    ]
    km.Bags(da.concatenate(blocks), [0, N_ROWS // 2]).save(path)
    return km.load(path)


def main() -> None:
    header("job", "time", "peak of a worker", "peak of the client")
    with tempfile.TemporaryDirectory() as folder:
        with km.connect(workers=2):
            tables = [stored(f"{folder}/{side}", bool(side)) for side in (0, 1)]
            # This compiles the loops.
            km.compare(*np.random.default_rng(0).random((2, 200, 8), np.float32))
            km.embed(np.random.default_rng(0).random((2, 200, 8), np.float32), features="views")
        with small_cluster(f"embed the views of {N_ROWS:,} rows × 8"):
            first = km.embed(tables[0], features="views")
            km.embed(tables[1], like=first)
        with small_cluster("compare them"):
            result = km.compare(*tables)
    print(f"\n{result}")
