"""Whole jobs with their defaults, on all cores.

KMEDIST_DATA names a folder with crohn/, uci/ and flights.csv.zip.
"""

import os
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import kmedist as km
from benchmarks.conditional import LEVELS, draw, loss
from benchmarks.measuring import best_time, header, row
from benchmarks.quantiles import flights, uci
from benchmarks.whole_jobs import small_bags

# Its time in seconds, and how good its result is.
Measured = tuple[float, str]
N_PREDICTIONS = 100


def fit_many_bags() -> Measured:
    points, labels = small_bags()
    km.SMMClassifier().fit(points[:3000], labels[:3000])
    seconds, model = best_time(partial(km.SMMClassifier().fit, points[5000:], labels[5000:]), 1)
    return seconds, f"accuracy {model.score(points[:5000], labels[:5000]):.4f}"


def evaluate_many_bags() -> Measured:
    seconds, result = best_time(partial(km.evaluate, km.SMMClassifier(), *small_bags()), 1)
    return seconds, f"AUROC {result.metrics['roc_auc']:.4f}"


def fit_conditional(train: np.ndarray, test: np.ndarray) -> Measured:
    km.ConditionalEmbedding().fit(train[:100, :-1], train[:100, -1])
    seconds, model = best_time(
        partial(km.ConditionalEmbedding().fit, train[:, :-1], train[:, -1]), 1
    )
    quantiles = model.predict_distribution(test[:, :-1]).quantile(LEVELS)
    return seconds, f"pinball loss {loss(test[:, -1], quantiles)}"


def squash(rows: np.ndarray) -> Measured:
    km.squash_rows(rows[:5000], 50)
    seconds, coreset = best_time(partial(km.squash_rows, rows, 1000), 1)
    return seconds, f"MMD {coreset.fidelity['mmd']:.2e}"


def predict_one_bag() -> Measured:
    points, labels = small_bags()
    model = km.SMMClassifier().fit(points[:200], labels[:200])
    bags = points[200 : 200 + N_PREDICTIONS]
    seconds, _ = best_time(lambda: [model.predict([bag]) for bag in bags], 10)
    return seconds / N_PREDICTIONS, ""


def measure() -> Iterator[tuple[str, Measured]]:
    yield "fit an SMM to 45,000 bags of 20 × 8", fit_many_bags()
    yield "evaluate it on 50,000", evaluate_many_bags()
    for n_rows in (1000, 30_000):
        measured = fit_conditional(draw(n_rows, 0), draw(20_000, 100))
        yield f"fit a conditional model to {n_rows:,} generated rows × 8", measured
    if folder := os.environ.get("KMEDIST_DATA"):
        yield "the same, to 927 of concrete × 8", fit_conditional(*uci(folder, "concrete"))
        yield "the same, to 30,000 flights × 5", fit_conditional(*flights(folder))
    normal = np.random.default_rng(0).normal(size=(10**6, 8))
    yield "squash a million normal rows × 8 to 1,000", squash(normal)
    if folder:
        cells = pd.read_parquet(Path(folder, "crohn", "cells.parquet")).select_dtypes("float")
        yield "squash the Crohn's cells to 1,000", squash(cells.to_numpy())
    yield "predict one bag of 20 × 8", predict_one_bag()


def main() -> None:
    header("job", "time", "result")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for job, (seconds, quality) in measure():
            row(job, f"{seconds:.3g} s", quality)
