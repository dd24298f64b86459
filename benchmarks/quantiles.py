"""Conditional quantiles of real tables, beside a quantile forest and LightGBM, on all cores.

The loss is the mean pinball loss of the quantiles 0.05 to 0.95 on the test rows. KMEDIST_DATA names
a folder with uci/ and flights.csv.zip.
"""

import os
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import kmedist as km
from benchmarks.conditional import LEVELS, forest, loss, ours
from benchmarks.measuring import best_time, header, row

SCHEDULE = ["month", "day", "sched_dep_time", "sched_arr_time", "distance"]
N_FLIGHTS = 30_000
N_TEST_FLIGHTS = 20_000

# The training rows and the test rows. The response is the last column.
Split = tuple[np.ndarray, np.ndarray]


def uci(folder: str, name: str) -> Split:
    train, test = (
        pd.read_csv(Path(folder, "uci", f"{name}_{p}.csv.gz")) for p in ("train", "test")
    )
    columns = [*train.columns.drop("y"), "y"]
    return train[columns].to_numpy(float), test[columns].to_numpy(float)


def flights(folder: str, categories: tuple[str, ...] = ()) -> Split:
    """Arrival delays from the schedule, and from any categories as indicator columns."""
    frame = pd.read_csv(Path(folder, "flights.csv.zip")).dropna(subset="arr_delay")
    frame = frame.sample(N_FLIGHTS + N_TEST_FLIGHTS, random_state=2013)
    inputs = pd.get_dummies(frame[[*SCHEDULE, *categories]])
    rows = inputs.assign(y=frame["arr_delay"]).to_numpy(float)
    return rows[:N_FLIGHTS], rows[N_FLIGHTS:]


def splits(folder: str) -> Iterator[tuple[str, Split]]:
    for name in ("concrete", "power", "protein"):
        yield name, uci(folder, name)
    yield "flights", flights(folder)
    yield "flights, with carrier and origin", flights(folder, ("carrier", "origin"))


def boosted(train: np.ndarray, test: np.ndarray, stops_early: bool = False) -> np.ndarray:
    """A model for each quantile, of 100 trees or of as many as help on a held-out fifth."""
    import lightgbm

    x, y = train[:, :-1], train[:, -1]
    quantiles = []
    for level in LEVELS:
        options = {"objective": "quantile", "alpha": level, "verbose": -1, "seed": 0}
        n_trees = 100
        if stops_early:
            is_held_out = np.random.default_rng(0).random(len(y)) < 0.2
            fitting = lightgbm.Dataset(x[~is_held_out], y[~is_held_out])
            held_out = lightgbm.Dataset(x[is_held_out], y[is_held_out])
            stop = lightgbm.early_stopping(50, verbose=False)
            n_trees = lightgbm.train(
                options, fitting, 3000, [held_out], callbacks=[stop]
            ).best_iteration
        model = lightgbm.train(options, lightgbm.Dataset(x, y), n_trees)
        quantiles.append(model.predict(test[:, :-1]))
    return np.sort(np.transpose(quantiles), axis=1)


def coverage(train: np.ndarray, test: np.ndarray) -> float:
    model = km.ConditionalEmbedding().fit(train[:, :-1], train[:, -1])
    low, high = model.predict_distribution(test[:, :-1]).interval(0.9).T
    return np.mean((low <= test[:, -1]) & (test[:, -1] <= high))


def main() -> None:
    if not (folder := os.environ.get("KMEDIST_DATA")):
        print("Skipped, since KMEDIST_DATA is not set.")
        return
    # A few test rows lie outside the training range.
    warnings.simplefilter("ignore", km.KmedistWarning)
    methods = {
        "kmedist": ours,
        "quantile forest": forest,
        "LightGBM": boosted,
        "LightGBM, stopped early": partial(boosted, stops_early=True),
    }
    header("table", "rows", "coverage of our 90% intervals", *methods)
    for name, (train, test) in splits(folder):
        cells = [f"{coverage(train, test):.3f}"]
        for method in methods.values():
            seconds, quantiles = best_time(partial(method, train, test), 1)
            cells.append(f"{loss(test[:, -1], quantiles)} in {seconds:.1f} s")
        row(name, f"{len(train):,}", *cells)
