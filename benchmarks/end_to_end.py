"""A file of 10 million rows × 8 in 1,000 bags, to five-fold cross-validated scores; both sides on
all cores.
"""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
from dask.system import CPU_COUNT
from pyarrow import csv, parquet
from scipy.spatial.distance import pdist
from sklearn.kernel_approximation import RBFSampler
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits

import kmedist as km
from benchmarks.measuring import best_time, gaussian_bags, header, row

BAGS = 1000
SIZE = 10_000
BATCH = 500


def table() -> pa.Table:
    points = gaussian_bags(BAGS, SIZE, 8).samples.round(4)
    spreads = points.reshape(BAGS, SIZE, 8)[:, :500].std(axis=1).mean(axis=1)
    labels = 1 * (spreads + np.random.default_rng(0).normal(scale=0.15, size=BAGS) > 1)
    own = {"bag": np.repeat(np.arange(BAGS), SIZE), "label": np.repeat(labels, SIZE)}
    return pa.table(own | {f"x{j}": column for j, column in enumerate(points.T)})


def ours(path: str, features: str) -> float:
    bags = km.read_bags(path, bag="bag", label="label")
    return km.evaluate(km.SMMClassifier(features=features), bags, baselines=[]).metrics["roc_auc"]


def theirs(path: str) -> float:
    """Float32, batches that stay in cache, a thread a core, and C chosen within each fold."""
    frame = (
        pd.read_parquet(path) if path.endswith("parquet") else pd.read_csv(path, engine="pyarrow")
    )
    points = np.ascontiguousarray(frame.filter(like="x").to_numpy(np.float32))
    sample = points[:: len(points) // 1000]
    members = list(frame.groupby("bag").indices.values())
    mean = sample.mean(axis=0)
    spread = sample.std(axis=0)
    gamma = 1 / (2 * np.median(pdist(sample / spread, "sqeuclidean")))
    sampler = RBFSampler(gamma=gamma, n_components=1024, random_state=0).fit(sample)

    def embed(rows: np.ndarray) -> np.ndarray:
        own = (points[rows] - mean) / spread
        return sum(
            sampler.transform(own[top : top + BATCH]).sum(axis=0)
            for top in range(0, len(own), BATCH)
        ) / len(own)

    with threadpool_limits(1), ThreadPoolExecutor(CPU_COUNT) as pool:
        means = np.array(list(pool.map(embed, members)), np.float64)
    products = means @ means.T
    squared = np.add.outer(np.diag(products), np.diag(products)) - 2 * products
    search = GridSearchCV(SVC(kernel="precomputed"), {"C": 10.0 ** np.arange(-1, 4)})
    labels = frame["label"].to_numpy()[[rows[0] for rows in members]]
    return cross_val_score(
        search, np.exp(-squared / (2 * np.median(squared))), labels, scoring="roc_auc"
    ).mean()


def main() -> None:
    header(
        "file",
        "our features",
        "kmedist",
        "AUROC",
        "pandas, RBFSampler and SVC",
        "AUROC",
        "speed-up",
    )
    with tempfile.TemporaryDirectory() as folder:
        rows = table()
        for name, write in (("parquet", parquet.write_table), ("csv", csv.write_csv)):
            write(rows, path := f"{folder}/rows.{name}")
            slow, expected = best_time(partial(theirs, path), 2)
            for features in ("random", "auto"):
                fast, found = best_time(partial(ours, path, features))
                scores = f"{fast:.1f} s", f"{found:.3f}", f"{slow:.1f} s", f"{expected:.3f}"
                row(name, features, *scores, f"{slow / fast:.1f}×")
