"""What is learned from squashed data.

KMEDIST_DATA names a folder with quasars.tab.gz, uci/ and crohn/.
"""

import os

import numpy as np
import pandas as pd
from sklearn.svm import SVC

import kmedist as km
from benchmarks.measuring import header, relative_error, row


def problems(folder: str) -> dict[str, tuple[np.ndarray, np.ndarray, int, float]]:
    """The rows, their labels, how many train, and scikit-learn's γ."""
    quasars = pd.read_csv(f"{folder}/quasars.tab.gz", sep=r"\s+")
    magnitudes = quasars[[f"{band}_mag" for band in "ugriz"]].to_numpy()
    seen = magnitudes.all(axis=1)
    protein = pd.concat(
        [pd.read_csv(f"{folder}/uci/protein_{part}.csv.gz") for part in ("train", "test")]
    )
    return {
        "quasars": (
            -np.diff(magnitudes[seen]),
            quasars.z.between(1, 1.6, "neither").to_numpy()[seen],
            60_000,
            2.0,
        ),
        "protein": (protein.drop(columns="y").to_numpy(), protein.y.to_numpy() > 5, 36_000, 0.5),
    }


def main() -> None:
    if not (folder := os.environ.get("KMEDIST_DATA")):
        print("Skipped, since KMEDIST_DATA is not set.")
        return
    header(
        "to 1%, five seeds",
        "SVM on all rows",
        "random 1%, C chosen on the test rows",
        "squashed",
        "gap closed",
    )
    for name, (x, y, n, gamma) in problems(folder).items():
        order = np.random.default_rng(1).permutation(len(x))
        x = ((x - x.mean(axis=0)) / x.std(axis=0))[order]
        y = y[order]
        found = []
        for seed in range(5):
            rows = np.random.default_rng(seed).choice(n, n // 100, replace=False)
            random = [
                SVC(C=c, gamma=gamma).fit(x[rows], y[rows]).score(x[n:], y[n:])
                for c in (0.3, 1, 3, 10, 30)
            ]
            options = {"kernel": km.RBF.from_gamma(gamma), "fidelity": False, "random_state": seed}
            squashed = km.squash_supervised(x[:n], y[:n], n // 100, **options)
            found.append(
                [
                    km.SMMClassifier(**squashed.model_params).fit(squashed).score(x[n:], y[n:]),
                    *random,
                ]
            )
        (ours, *random) = np.mean(found, axis=0)
        full = SVC(gamma=gamma, cache_size=2000).fit(x[:n], y[:n]).score(x[n:], y[n:])
        row(
            name,
            *(f"{each:.3f}" for each in (full, max(random), ours)),
            f"{(ours - max(random)) / (full - max(random)):.0%}",
        )
    cells = km.read_bags(
        f"{folder}/crohn/cells.parquet",
        bag="person",
        label="status",
        label_table=f"{folder}/crohn/people.csv",
    )
    small = km.squash_bags(cells, 100)
    exact = km.gram(cells)
    error = relative_error(np.asarray(km.gram(small, like=exact).values), np.asarray(exact.values))
    areas = [
        km.evaluate(km.SMMClassifier(), each, repeats=5, baselines=[]).metrics["roc_auc"]
        for each in (cells, small)
    ]
    print(
        f"\nCrohn's cells, 100 for each person: AUROC {areas[0]:.3f} becomes {areas[1]:.3f}; "
        f"Gram error {error:.1e}"
    )
