"""The automatic SMM against two random forests, on real sets of bags and their given folds.

KMEDIST_DATA names a folder with arena/, which is laid out as docs/validation.md says.
"""

import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import kmedist as km
from benchmarks.measuring import header, row

QUANTILES = (0, 0.1, 0.25, 0.5, 0.75, 0.9, 1)
N_CLUSTERS = 100
MAX_CLUSTERED_POINTS = 10_000
# Added to both losses of a ratio, so that sets on which all is near perfect do not decide the mean.
LOSS_FLOOR = 0.01
# Sets whose bags are whole objects, not samples, so that their sizes are measurements.
SIZE_IS_SIGNAL = ("qm7_pairs", "japanese_vowels", "forest_age")

# From the training bags, the test bags and whether it is a regression, to (test bags, scores).
Method = Callable[[km.Bags, km.Bags, bool], np.ndarray]


def read_set(folder: Path) -> tuple[km.Bags, pd.DataFrame]:
    """The bags, and a column of fold numbers for each repeat."""
    points = pd.read_parquet(folder / "points.parquet")
    table = pd.read_csv(folder / "bags.csv")
    positions = pd.Index(table["bag"].astype(str)).get_indexer(points.pop("bag").astype(str))
    values = pd.get_dummies(points).to_numpy(np.float64)[np.argsort(positions, kind="stable")]
    offsets = np.r_[0, np.cumsum(np.bincount(positions))]
    bags = km.Bags(values, offsets, labels=table["label"].to_numpy(), groups=table.get("group"))
    return bags, table.filter(like="fold_")


def scores_of(model: Any, inputs: km.Bags | np.ndarray, is_regression: bool) -> np.ndarray:
    return model.predict(inputs) if is_regression else model.predict_proba(inputs)


def automatic(
    train: km.Bags, test: km.Bags, is_regression: bool, covariates: str | None = None
) -> np.ndarray:
    kind = km.AutoSMMRegressor if is_regression else km.AutoSMMClassifier
    return scores_of(kind(covariates=covariates).fit(train), test, is_regression)


def forest(describe: Callable, train: km.Bags, test: km.Bags, is_regression: bool) -> np.ndarray:
    if is_regression:
        model = RandomForestRegressor(100, max_features=1 / 3, random_state=0)
    else:
        model = RandomForestClassifier(150, random_state=0)
    model.fit(describe(train), train.labels)
    return scores_of(model, describe(test), is_regression)


def summary_forest(train: km.Bags, test: km.Bags, is_regression: bool) -> np.ndarray:
    def summarise(bags: km.Bags) -> np.ndarray:
        parts = np.split(np.asarray(bags.samples), bags.offsets[1:-1])
        summaries = [[x.mean(0), x.std(0), *np.quantile(x, QUANTILES, axis=0)] for x in parts]
        return np.reshape(summaries, (len(bags), -1))

    return forest(summarise, train, test, is_regression)


def cluster_forest(train: km.Bags, test: km.Bags, is_regression: bool) -> np.ndarray:
    sample = np.random.default_rng(0).permutation(np.asarray(train.samples))[:MAX_CLUSTERED_POINTS]
    clusters = make_pipeline(StandardScaler(), KMeans(N_CLUSTERS, random_state=0)).fit(sample)

    def shares(bags: km.Bags) -> np.ndarray:
        parts = np.split(clusters.predict(np.asarray(bags.samples)), bags.offsets[1:-1])
        return np.array([np.bincount(part, minlength=N_CLUSTERS) / len(part) for part in parts])

    return forest(shares, train, test, is_regression)


def auroc_loss(labels: np.ndarray, classes: np.ndarray, probabilities: np.ndarray) -> float:
    """1 − AUROC, averaged over the classes that can be judged."""
    aurocs = [
        roc_auc_score(labels == label, column)
        for label, column in zip(classes, probabilities.T, strict=True)
        if 0 < np.sum(labels == label) < len(labels)
    ]
    return 1 - np.mean(aurocs)


def fold_losses(
    method: Method, bags: km.Bags, folds: pd.DataFrame, is_regression: bool
) -> Iterator[float]:
    for _, numbers in folds.items():
        for number in numbers.unique():
            is_tested = (numbers == number).to_numpy()
            train = bags[~is_tested]
            test = bags[is_tested]
            scores = method(train, test, is_regression)
            if is_regression:
                # The mean over folds is then the pooled squared error over the variance.
                error = np.sum((scores - test.labels) ** 2) * numbers.nunique() / len(bags)
                yield error / bags.labels.var()
            else:
                yield auroc_loss(test.labels, np.unique(train.labels), scores)


def main() -> None:
    if not (folder := os.environ.get("KMEDIST_DATA")):
        print("Skipped, since KMEDIST_DATA is not set.")
        return
    arena = Path(folder, "arena")
    methods = (automatic, summary_forest, cluster_forest)
    seconds = np.zeros(len(methods))
    real_ratios = []
    with_size = {}
    header("set", "bags", "columns", "automatic SMM", "summary forest", "cluster forest", "ratio")
    for entry in pd.read_csv(arena / "reference.csv").itertuples():
        bags, folds = read_set(arena / entry.name)
        is_regression = entry.task == "regression"
        losses = []
        for position, method in enumerate(methods):
            began = time.process_time()
            losses.append(np.mean(list(fold_losses(method, bags, folds, is_regression))))
            seconds[position] += time.process_time() - began
        ratio = (losses[0] + LOSS_FLOOR) / (min(losses[1:]) + LOSS_FLOOR)
        if entry.role == "real":
            real_ratios.append(ratio)
        if entry.name in SIZE_IS_SIGNAL:
            method = partial(automatic, covariates="size")
            with_size[entry.name] = np.mean(list(fold_losses(method, bags, folds, is_regression)))
        shown = [f"{loss:.4f}" for loss in losses]
        row(entry.name, len(bags), f"{entry.columns:,}", *shown, f"{ratio:.2f}")
    print(
        f"\nOver the {len(real_ratios)} real sets, the geometric mean of the ratios is "
        f"{np.exp(np.log(real_ratios).mean()):.3f}, with {np.sum(np.less(real_ratios, 1))} wins. "
        f"CPU seconds of the three methods: {', '.join(f'{total:.0f}' for total in seconds)}."
    )
    for name, loss in with_size.items():
        print(f"With covariates='size', the loss on {name} is {loss:.4f}.")
