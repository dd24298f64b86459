"""Whole jobs of the automatic SMM, each beside what its users would do otherwise, on both cores.

KMEDIST_DATA names a folder with retail/. An older version of kmedist can run the last two jobs too.
"""

import os
import warnings
from functools import partial
from pathlib import Path
from unittest.mock import patch

import lightgbm
import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import kmedist as km
from benchmarks.arena import QUANTILES
from benchmarks.measuring import best_time, header, row

N_TESTED = 5000
N_SCORINGS = 100
ENTITY_ROWS = 135


def small_bags() -> tuple[np.ndarray, np.ndarray]:
    """50,000 bags of 20 × 8. Those of one class are a little wider, and two columns go together."""
    rng = np.random.default_rng(0)
    points = rng.standard_normal((50_000, 20, 8), np.float32)
    labels = np.arange(len(points)) % 2
    points[1::2, :, 0] += 0.2 * points[1::2, :, 1]
    points[1::2] *= 1.05
    return points, labels


def summaries(points: np.ndarray) -> np.ndarray:
    return np.hstack([points.mean(1), points.std(1), *np.quantile(points, QUANTILES, axis=1)])


def boosted(points: np.ndarray, labels: np.ndarray) -> lightgbm.LGBMClassifier:
    return lightgbm.LGBMClassifier(n_estimators=300, verbose=-1).fit(summaries(points), labels)


def time_fits() -> None:
    points, labels = small_bags()
    tested = points[-N_TESTED:]
    auroc = partial(roc_auc_score, labels[-N_TESTED:])
    header("bags", "automatic SMM", "summaries and 300 trees", "ratio", "their AUROCs")
    for n in (1000, 2000, 20_000):
        ours, model = best_time(partial(km.AutoSMMClassifier().fit, points[:n], labels[:n]))
        theirs, trees = best_time(partial(boosted, points[:n], labels[:n]))
        scores = (model.decision_function(tested), trees.predict_proba(summaries(tested))[:, 1])
        aurocs = ", ".join(f"{auroc(each):.3f}" for each in scores)
        row(f"{n:,}", f"{ours:.2f} s", f"{theirs:.2f} s", f"{ours / theirs:.2f}", aurocs)


def time_permutations() -> None:
    from kmedist.learn.stack.members import MEMBERS

    labels = np.arange(120) % 6
    spreads = 1 + 0.03 * labels[:, None, None]
    points = np.random.default_rng(0).normal(size=(120, 200, 4)) * spreads
    job = partial(km.evaluate, km.AutoSMMClassifier(), points, labels)
    header("999 permutations of six classes", "one evaluation", "with them", "ratio")
    for name, members in (("ridge members", {"ridge": MEMBERS["ridge"]}), ("all", dict(MEMBERS))):
        with patch.dict(MEMBERS, members, clear=True):
            plain, _ = best_time(job)
            total, _ = best_time(partial(job, n_permutations=999), 1)
        row(name, f"{plain:.2f} s", f"{total:.1f} s", f"{total / plain:.1f}")


def time_one_entity(folder: Path) -> float:
    """Time the scoring of one customer's invoice lines, from a frame."""
    lines = pd.read_parquet(folder / "lines.parquet").drop(columns="InvoiceDate")
    labels = pd.read_csv(folder / "labels.csv").drop_duplicates("CustomerID").drop(columns="as_of")
    known = lines[lines["CustomerID"].isin(labels["CustomerID"])]
    bags = km.read_bags(known, bag="CustomerID", label_table=labels, label="churn")
    model = km.AutoSMMClassifier().fit(bags)
    customer = (lines["CustomerID"].value_counts() - ENTITY_ROWS).abs().idxmin()
    own = lines[lines["CustomerID"] == customer]
    return best_time(lambda: [model.predict_proba(own) for _ in range(N_SCORINGS)])[0] / N_SCORINGS


def time_many_groups() -> tuple[float, str]:
    """Time the evaluation of a linear SMM, with its baseline, on a million bags in pairs."""
    groups = np.arange(1_000_000) // 2
    labels = groups % 2
    points = np.random.default_rng(0).standard_normal((len(groups), 2, 4), np.float32)
    points = points + 0.2 * labels[:, None, None]
    model = km.SMMClassifier(level2=None, features=km.Nystrom(32), C=1, calibrate=False)
    seconds, found = best_time(partial(km.evaluate, model, points, labels, groups=groups), 1)
    aurocs = (found.metrics["roc_auc"], found.baselines["svm_on_means"]["roc_auc"])
    return seconds, "AUROC {:.4f}, and the baseline's {:.4f}".format(*aurocs)


def time_without_rivals() -> None:
    header("job", "time", "result")
    if folder := os.environ.get("KMEDIST_DATA"):
        row("score one entity", f"{1000 * time_one_entity(Path(folder, 'retail')):.1f} ms", "")
    seconds, result = time_many_groups()
    row("evaluate a million grouped bags", f"{seconds:.0f} s", result)


def main() -> None:
    warnings.simplefilter("ignore", km.KmedistWarning)
    for job in (time_fits, time_permutations, time_without_rivals):
        job()
        print()
