"""The automatic SMM against LightGBM and a forest on hand-made aggregates, on tables of events.

KMEDIST_DATA names a folder with tables/ and retail/, laid out as docs/validation.md says.
"""

import os
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold

import kmedist as km
from benchmarks.aggregates import aggregates
from benchmarks.arena import LOSS_FLOOR, auroc_loss
from benchmarks.measuring import header, row
from kmedist.learn.evaluation.result import Evaluation

# From the training rows, their labels and groups, the test rows and whether it is a regression.
Rival = Callable[[pd.DataFrame, np.ndarray, np.ndarray, pd.DataFrame, bool], np.ndarray]


def boosted(
    train: pd.DataFrame, y: np.ndarray, groups: np.ndarray, test: pd.DataFrame, is_regression: bool
) -> np.ndarray:
    """LightGBM, which chooses its rounds, and 4 or 16 leaves, on inner folds."""
    params = {"learning_rate": 0.05, "feature_fraction": 0.3, "bagging_fraction": 0.8}
    params |= {"bagging_freq": 1, "min_data_in_leaf": 10, "max_bin": 63, "verbose": -1, "seed": 0}
    classes, codes = np.unique(y, return_inverse=True)
    if not is_regression:
        many = {"objective": "multiclass", "num_class": len(classes)}
        params |= many if len(classes) > 2 else {"objective": "binary"}
    data = lightgbm.Dataset(
        train.to_numpy(), y if is_regression else codes, params=params, free_raw_data=False
    )
    folds = list(GroupKFold(3, shuffle=True, random_state=0).split(train, groups=groups))
    trials = []
    for leaves in (4, 16):
        stop = [lightgbm.early_stopping(30, verbose=False)]
        curves = lightgbm.cv(params | {"num_leaves": leaves}, data, 1000, folds, callbacks=stop)
        losses = next(iter(curves.values()))
        trials.append((losses[-1], leaves, len(losses)))
    _, leaves, rounds = min(trials)
    scores = lightgbm.train(params | {"num_leaves": leaves}, data, rounds).predict(test.to_numpy())
    return np.c_[1 - scores, scores] if len(classes) == 2 else scores


def forest(
    train: pd.DataFrame, y: np.ndarray, groups: np.ndarray, test: pd.DataFrame, is_regression: bool
) -> np.ndarray:
    if is_regression:
        model = RandomForestRegressor(150, max_features=0.2, min_samples_leaf=3, random_state=0)
        return model.fit(train, y).predict(test)
    model = RandomForestClassifier(300, min_samples_leaf=2, random_state=0)
    return model.fit(train, y).predict_proba(test)


def loss(labels: np.ndarray, folds: np.ndarray, scores: np.ndarray, is_regression: bool) -> float:
    """The squared error over the variance, or 1 − AUROC as a mean over the folds."""
    if is_regression:
        return np.mean((scores - labels) ** 2) / labels.var()
    classes = np.unique(labels)
    return np.mean(
        [auroc_loss(labels[folds == k], classes, scores[folds == k]) for k in set(folds)]
    )


def rival_loss(rival: Rival, x: pd.DataFrame, table: pd.DataFrame, is_regression: bool) -> float:
    labels = table["label"].to_numpy()
    folds = table["fold_0"].to_numpy()
    groups = table.get("group", table["bag"]).to_numpy()
    scores = np.empty(len(labels) if is_regression else (len(labels), len(set(labels))))
    for fold in set(folds):
        test = folds == fold
        scores[test] = rival(x[~test], labels[~test], groups[~test], x[test], is_regression)
    return loss(labels, folds, scores, is_regression)


def evaluate_table(
    points: pd.DataFrame,
    table: pd.DataFrame,
    time_column: str | None,
    is_regression: bool,
    counts_rows: bool = False,
) -> Evaluation:
    """Name only the bag, the time, and as covariates the columns with one value in each bag."""
    is_constant = points.groupby("bag").nunique().max() <= 1
    covariates = is_constant.index[is_constant].tolist()
    if time_column is None and counts_rows:
        covariates.append("size")
    bags = km.read_bags(
        points,
        bag="bag",
        time=time_column,
        label_table=table,
        label="label",
        group="group" if "group" in table else None,
    )
    folds = bags.meta["fold_0"].to_numpy()
    splits = [(np.flatnonzero(folds != k), np.flatnonzero(folds == k)) for k in np.unique(folds)]
    kind = km.AutoSMMRegressor if is_regression else km.AutoSMMClassifier
    return km.evaluate(kind(covariates=covariates or None), bags, folds=splits, baselines=[])


def labelled_tables(
    folder: Path,
) -> Iterator[tuple[str, pd.DataFrame, pd.DataFrame, str | None, bool]]:
    for entry in pd.read_csv(folder / "reference.csv").query("task != 'survival'").itertuples():
        points = pd.read_parquet(folder / entry.name / "points.parquet")
        table = pd.read_csv(folder / entry.name / "bags.csv")
        time_column = None if pd.isna(entry.time) else entry.time
        yield entry.name, points, table, time_column, entry.task == "regression"


def compare_on_tables(folder: Path) -> None:
    header("table", "automatic SMM", "LightGBM", "forest", "ratio", "SMM, s", "LightGBM, s")
    ratios = []
    with_size = {}
    seconds = np.zeros(2)
    for name, points, table, time_column, is_regression in labelled_tables(folder):
        began = time.process_time()
        metrics = evaluate_table(points, table, time_column, is_regression).metrics
        ours = 1 - metrics["r2" if is_regression else "roc_auc"]
        between = time.process_time()
        x = aggregates(points, "bag", time_column).loc[table["bag"]]
        theirs = [rival_loss(boosted, x, table, is_regression)]
        own_seconds = np.diff([began, between, time.process_time()])
        theirs.append(rival_loss(forest, x, table, is_regression))
        ratios.append((ours + LOSS_FLOOR) / (min(theirs) + LOSS_FLOOR))
        seconds += own_seconds
        losses = [f"{each:.4f}" for each in (ours, *theirs)]
        if time_column is None:
            metrics = evaluate_table(points, table, None, is_regression, counts_rows=True).metrics
            with_size[name] = 1 - metrics["r2" if is_regression else "roc_auc"]
        row(name, *losses, f"{ratios[-1]:.2f}", *(f"{each:.0f}" for each in own_seconds))
    print(
        f"\nThe geometric mean of the ratios is {np.exp(np.log(ratios).mean()):.3f}, with "
        f"{np.sum(np.less(ratios, 1))} wins. The SMM takes {seconds[0] / seconds[1]:.2f} times the "
        "CPU time of the aggregates and LightGBM."
    )
    for name, own_loss in with_size.items():
        print(f"With covariates='size', the loss on {name} is {own_loss:.4f}.")


def compare_forward(folder: Path) -> None:
    lines = pd.read_parquet(folder / "lines.parquet")
    labels = pd.read_csv(folder / "labels.csv", parse_dates=["as_of"])
    options = {"bag": "CustomerID", "time": "InvoiceDate", "cutoff": "as_of", "label": "churn"}
    bags = km.read_bags(lines, label_table=labels, **options)
    found = km.evaluate(km.AutoSMMClassifier(), bags, gap="60D")
    x = pd.concat(
        aggregates(lines[lines["InvoiceDate"] < cutoff], "CustomerID", "InvoiceDate", cutoff)
        .loc[own["CustomerID"]]
        .set_axis(own.index)
        for cutoff, own in labels.groupby("as_of")
    ).sort_index()
    print()
    header("cut-off", "automatic SMM", "LightGBM")
    aurocs = []
    for cutoff, own in found.predictions.groupby("as_of"):
        train = labels["as_of"] < cutoff
        test = labels["as_of"] == cutoff
        past = labels[train].to_numpy().T
        scores = boosted(x[train], labels["churn"][train].to_numpy(), past[0], x[test], False)
        ours = roc_auc_score(own["label"], own["score_1"])
        aurocs.append([ours, roc_auc_score(labels["churn"][test], scores[:, 1])])
        row(cutoff, *(f"{each:.3f}" for each in aurocs[-1]))
    row("mean", *(f"{each:.3f}" for each in np.mean(aurocs, axis=0)))
    print(f"\nevaluate gives {found.metrics['roc_auc']:.3f}, and for its own baselines:")
    print({name: round(metrics["roc_auc"], 3) for name, metrics in found.baselines.items()})


def main() -> None:
    if not (folder := os.environ.get("KMEDIST_DATA")):
        print("Skipped, since KMEDIST_DATA is not set.")
        return
    warnings.simplefilter("ignore", km.KmedistWarning)
    compare_on_tables(Path(folder, "tables"))
    compare_forward(Path(folder, "retail"))
