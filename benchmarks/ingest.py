"""Files to a store of bags: beside pyarrow's bare read, and on two workers of 1 GB each."""

import os
import shutil
import tempfile
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

import kmedist as km
from benchmarks.measuring import best_time, header, row, small_cluster

BAG_SIZE = 50
AT_ONCE = 500_000


def write_table(path: str, n_rows: int, d: int, shuffled: bool) -> None:
    rng = np.random.default_rng(0)
    with open(path, "wb") as file:
        for top in range(0, n_rows, AT_ONCE):
            bags = (
                rng.integers(0, n_rows // BAG_SIZE, AT_ONCE)
                if shuffled
                else (top + np.arange(AT_ONCE)) // BAG_SIZE
            )
            columns = {
                "bag": pc.binary_join_element_wise("b", pa.array(bags).cast(pa.string()), ""),
                "label": bags % 2,
            }
            columns |= {f"x{j}": rng.normal(size=AT_ONCE).round(5) for j in range(d)}
            csv.write_csv(
                pa.table(columns),
                file,
                csv.WriteOptions(include_header=not top, quoting_style="none"),
            )


def write_folder(path: str, n_files: int) -> None:
    os.mkdir(path)
    rng = np.random.default_rng(0)
    for i in range(n_files):
        np.savetxt(
            f"{path}/s{i}.csv",
            rng.normal(size=(100, 4)),
            "%.5f",
            ",",
            header="a,b,c,d",
            comments="",
        )


def ingest(source: str, **options: str) -> None:
    store = f"{source}.zarr"
    shutil.rmtree(store, ignore_errors=True)
    km.read_bags(source, **options).save(store)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        table = f"{folder}/table.csv"
        roles = {"bag": "bag", "label": "label"}
        header("5 million rows × 8, on threads", "pyarrow's read", "ingest", "ratio")
        for shuffled in (False, True):
            write_table(table, 5_000_000, 8, shuffled)
            bare, ours = (
                best_time(job)[0]
                for job in (lambda: len(csv.read_csv(table)), partial(ingest, table, **roles))
            )
            row(
                "shuffled" if shuffled else "sorted by bag",
                f"{bare:.2f} s",
                f"{ours:.2f} s",
                f"{ours / bare:.1f}×",
            )
        print()
        pa.default_memory_pool().release_unused()
        header("job", "time", "peak of a worker", "peak of the client")
        for n_rows in (5_000_000, 50_000_000):
            write_table(table, n_rows, 4, shuffled=True)
            with small_cluster(f"{n_rows:,} shuffled rows × 4 in {n_rows // BAG_SIZE:,} bags"):
                ingest(table, **roles)
        for n_files in (2000, 20_000):
            write_folder(files := f"{folder}/files-{n_files}", n_files)
            with small_cluster(f"{n_files:,} files of 100 rows × 4"):
                ingest(files)
