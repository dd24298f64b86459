"""Slides from HDF5 files to an automatic SMM and its predictions, on two workers of 1 GB.

KMEDIST_SLIDES sets how many slides are trained on. Each takes 20 MB of disk.
"""

import os
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import kmedist as km
from benchmarks.measuring import header, small_cluster

N_SLIDES = int(os.environ.get("KMEDIST_SLIDES", 200))
N_PATCHES = 5000
N_FEATURES = 1024
N_TISSUES = 20
N_FACTORS = 48
PATCH_PIXELS = 256
PATCHES_IN_A_ROW = 100


def write_slides(folder: Path, n_slides: int, seed: int) -> Path:
    """Write a file for each slide into ``folder``, and return the path of their label table.

    A patch's features are a rectified linear map of a few factors, which scatter about the center
    of its tissue. Each slide mixes the tissues in its own shares, and has its own stain, which
    shifts all its patches. Every other slide has 5 to 25 patches of one more tissue, the tumour.
    """
    # All cohorts share the tissues and the map.
    shared = np.random.default_rng(0)
    centers = shared.standard_normal((N_TISSUES + 1, N_FACTORS), np.float32)
    lift = shared.standard_normal((N_FACTORS, N_FEATURES), np.float32) / N_FACTORS**0.5
    coords = PATCH_PIXELS * np.column_stack(np.divmod(np.arange(N_PATCHES), PATCHES_IN_A_ROW))
    rng = np.random.default_rng([1, seed])
    names = [f"{folder.name}-{i}" for i in range(n_slides)]
    labels = np.arange(n_slides) % 2
    folder.mkdir()
    for name, has_tumour in zip(names, labels, strict=True):
        tissues = rng.choice(N_TISSUES, N_PATCHES, p=rng.dirichlet(np.full(N_TISSUES, 2)))
        tissues[rng.choice(N_PATCHES, has_tumour * rng.integers(5, 26), replace=False)] = N_TISSUES
        factors = centers[tissues] + rng.normal(0, 0.7, (N_PATCHES, N_FACTORS))
        factors += rng.normal(0, 0.1, N_FACTORS)
        features = np.maximum(factors.astype(np.float32) @ lift, 0)
        features += 0.5 * rng.random(features.shape, np.float32)
        with h5py.File(folder / f"{name}.h5", "w") as file:
            file["features"] = features
            file["coords"] = coords
    table = folder.with_suffix(".csv")
    pd.DataFrame({"slide": names, "tumour": labels}).to_csv(table, index=False)
    return table


def main() -> None:
    n_new = N_SLIDES // 4
    with tempfile.TemporaryDirectory() as folder:
        training = Path(folder, "training")
        new = Path(folder, "new")
        table = write_slides(training, N_SLIDES, seed=0)
        truth = pd.read_csv(write_slides(new, n_new, seed=1), index_col="slide")["tumour"]
        header("job", "time", "peak of a worker", "peak of the client")
        with small_cluster(f"read and fit {N_SLIDES} slides of {N_PATCHES:,} × {N_FEATURES:,}"):
            bags = km.read_bags(
                training, entry="features", keep="coords_*", label_table=table, label="tumour"
            )
            model = km.AutoSMMClassifier().fit(bags)
        with small_cluster(f"read and predict {n_new} new slides"):
            new_bags = km.read_bags(new, like=model)
            scores = model.decision_function(new_bags)
    print(f"\nThe AUROC on the new slides is {roc_auc_score(truth[new_bags.ids], scores):.3f}.")
