"""The time that intervals and permutations add to an evaluation.

KMEDIST_DATA names a folder with crohn/.
"""

import os
import time
from functools import partial
from unittest.mock import patch

import numpy as np

import kmedist as km
from benchmarks.measuring import best_time, header, row
from kmedist.errors import withholding_warnings
from kmedist.learn.evaluation.result import Evaluation


def time_intervals(name: str, model: km.SMMClassifier, n_bags: int, size: int) -> None:
    """All of summing up is counted: the metrics and tables too, and not only the intervals."""
    rng = np.random.default_rng(0)
    labels = np.arange(n_bags) // 2 % 2
    points = rng.standard_normal((n_bags, size, 4), np.float32) + 0.2 * labels[:, None, None]
    job = partial(km.evaluate, model, points, labels, groups=np.arange(n_bags) // 2)
    spent = []

    def timed(*arguments: object, summarise=Evaluation.from_outputs, **options: object) -> object:  # noqa: ANN001
        began = time.perf_counter()
        result = summarise(*arguments, **options)
        spent.append(time.perf_counter() - began)
        return result

    with patch.object(Evaluation, "from_outputs", timed):
        total, _ = best_time(job, 3 if n_bags < 1000 else 1)
    rest = total - min(spent)
    row(f"intervals: {name}", f"{rest:.2f} s", f"{min(spent):.3f} s", f"{min(spent) / rest:.1%}")


def time_permutations(folder: str) -> None:
    bags = km.read_bags(
        f"{folder}/crohn/cells.parquet",
        bag="person",
        label_table=f"{folder}/crohn/people.csv",
        label="status",
    )
    job = partial(km.evaluate, km.AutoSMMClassifier(), bags)
    with withholding_warnings():
        plain, _ = best_time(job)
        total, _ = best_time(partial(job, n_permutations=999), 2)
    added = total - plain
    row(
        "999 permutations: the Crohn's cells",
        f"{plain:.2f} s",
        f"{added:.1f} s",
        f"{added / plain:.1f}×",
    )


def main() -> None:
    header("case", "the evaluation", "added", "ratio")
    time_intervals("40 bags", km.AutoSMMClassifier(), 40, 50)
    quickest = km.SMMClassifier(level2=None, features=km.Nystrom(32), C=1, calibrate=False)
    time_intervals("a million bags, linear", quickest, 1_000_000, 2)
    if folder := os.environ.get("KMEDIST_DATA"):
        time_permutations(folder)
