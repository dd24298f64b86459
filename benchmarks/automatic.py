"""The time of an evaluation by the automatic SMM, beside the plain command's and boosted trees'.

KMEDIST_DATA names a folder with crohn/.
"""

import os
import subprocess
import sys
from functools import partial

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import cross_val_score

import kmedist as km
from benchmarks.arena import QUANTILES
from benchmarks.measuring import best_time, header, row

MANY_BAGS = (50_000, 20, 8)


def time_commands(folder: str) -> None:
    command = [sys.executable, "-m", "kmedist", "evaluate", f"{folder}/crohn/cells.parquet"]
    command += ["--bag", "person", "--label-table", f"{folder}/crohn/people.csv"]
    command += ["--label", "status"]
    run = partial(subprocess.run, check=True, capture_output=True)
    plain, _ = best_time(partial(run, [*command, "--no-auto"]))
    automatic, _ = best_time(partial(run, command))
    times = (f"{automatic:.1f} s", f"{plain:.1f} s", f"{automatic / plain:.1f}")
    row("the Crohn's cells, against --no-auto", *times, "")


def small_bags() -> tuple[np.ndarray, np.ndarray]:
    """Bags of one class are a little wider, and two of their columns go together."""
    rng = np.random.default_rng(0)
    points = rng.standard_normal(MANY_BAGS, np.float32)
    labels = np.arange(len(points)) % 2
    points[1::2, :, 0] += 0.2 * points[1::2, :, 1]
    points[1::2] *= 1.05
    return points, labels


def boosted_auroc(points: np.ndarray, labels: np.ndarray) -> float:
    summaries = [points.mean(1), points.std(1), *np.quantile(points, QUANTILES, axis=1)]
    model = HistGradientBoostingClassifier(random_state=0)
    return cross_val_score(model, np.hstack(summaries), labels, scoring="roc_auc").mean()


def automatic_auroc(points: np.ndarray, labels: np.ndarray) -> float:
    return km.evaluate(km.AutoSMMClassifier(), points, labels, baselines=[]).metrics["roc_auc"]


def main() -> None:
    header("case", "automatic SMM", "the other", "ratio", "AUROCs")
    if folder := os.environ.get("KMEDIST_DATA"):
        time_commands(folder)
    points, labels = small_bags()
    ours, our_auroc = best_time(partial(automatic_auroc, points, labels), 2)
    theirs, their_auroc = best_time(partial(boosted_auroc, points, labels), 2)
    times = (f"{ours:.1f} s", f"{theirs:.1f} s", f"{ours / theirs:.1f}")
    aurocs = f"{our_auroc:.3f}, {their_auroc:.3f}"
    row("50,000 bags of 20 × 8, against boosted trees", *times, aurocs)
