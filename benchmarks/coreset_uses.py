"""What is lost by fitting to 1,000 weighted flights in place of 250,000, beside two samples.

Each figure is an error against the same fit to all the rows, as the mean of five seeds.
KMEDIST_DATA names a folder with flights.csv.zip.
"""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression

import kmedist as km
from benchmarks.measuring import header, row

SIZE = 1000
N_TRAINING = 250_000
N_SEEDS = 5
INPUTS = ["month", "sched_dep_time", "dep_delay", "air_time", "distance"]
NUMBERS = [*INPUTS, "arr_delay"]
LEVELS = [0.01, 0.1, 0.5, 0.9, 0.99]

# The positions of some rows, and their weights.
Summary = tuple[np.ndarray, np.ndarray]


def coreset(rows: pd.DataFrame, seed: int, by_carrier: bool = False) -> Summary:
    strata = rows["carrier"] if by_carrier else None
    squashed = km.squash_rows(rows[NUMBERS], SIZE, strata=strata, random_state=seed)
    return squashed.indices, squashed.weights


def uniform(rows: pd.DataFrame, seed: int) -> Summary:
    return np.random.default_rng(seed).choice(len(rows), SIZE, replace=False), np.ones(SIZE)


def stratified(rows: pd.DataFrame, seed: int) -> Summary:
    """Each carrier in proportion, and at least once."""
    rng = np.random.default_rng(seed)
    positions = []
    weights = []
    for members in rows.groupby("carrier").indices.values():
        count = max(1, round(SIZE * len(members) / len(rows)))
        positions.append(rng.choice(members, count, replace=False))
        weights.append(np.full(count, len(members) / count))
    return np.concatenate(positions), np.concatenate(weights)


SUMMARIES: dict[str, Callable[[pd.DataFrame, int], Summary]] = {
    "coreset": coreset,
    "coreset by carrier": lambda rows, seed: coreset(rows, seed, by_carrier=True),
    "uniform sample": uniform,
    "sample by carrier": stratified,
}


def fitted(rows: pd.DataFrame, weights: np.ndarray, test: pd.DataFrame) -> list:
    """Three models' squared errors on the test rows, some quantiles, and the carriers' means."""
    weights = weights / weights.mean()
    errors = []
    for model in (LinearRegression(), HistGradientBoostingRegressor(random_state=0)):
        model.fit(rows[INPUTS], rows["arr_delay"], sample_weight=weights)
        errors.append(np.mean((model.predict(test[INPUTS]) - test["arr_delay"]) ** 2))
    clusters = KMeans(20, n_init=3, random_state=0).fit(rows[NUMBERS], sample_weight=weights)
    errors.append(-clusters.score(test[NUMBERS]))
    quantiles = np.quantile(rows[NUMBERS], LEVELS, axis=0, weights=weights, method="inverted_cdf")
    sums = pd.DataFrame({"delay": rows["arr_delay"] * weights, "weight": weights})
    sums = sums.groupby(rows["carrier"]).sum()
    return [np.array(errors), quantiles, sums["delay"] / sums["weight"]]


def main() -> None:
    if not (folder := os.environ.get("KMEDIST_DATA")):
        print("Skipped, since KMEDIST_DATA is not set.")
        return
    flights = pd.read_csv(Path(folder, "flights.csv.zip"))[[*NUMBERS, "carrier"]].dropna()
    flights = flights.sample(frac=1, random_state=0)
    flights[NUMBERS] = (flights[NUMBERS] - flights[NUMBERS].mean()) / flights[NUMBERS].std()
    train, test = flights[:N_TRAINING], flights[N_TRAINING:]
    best_errors, true_quantiles, true_means = fitted(train, np.ones(N_TRAINING), test)
    common = train["carrier"].value_counts().index[:10]
    header("", "effective size", "linear", "boosting", "k-means", "quantiles", "carriers' means")
    for name, summarise in SUMMARIES.items():
        runs = []
        for seed in range(N_SEEDS):
            positions, weights = summarise(train, seed)
            errors, quantiles, means = fitted(train.iloc[positions], weights, test)
            quantile_error = np.abs(quantiles - true_quantiles).mean()
            mean_error = (means - true_means)[common].abs().mean()
            effective_size = weights.sum() ** 2 / (weights @ weights)
            runs.append([effective_size, *(errors / best_errors - 1), quantile_error, mean_error])
        size, *excesses, quantile_error, mean_error = np.mean(runs, axis=0)
        shares = (f"{excess:+z.1%}" for excess in excesses)
        row(name, f"{size:.0f}", *shares, f"{quantile_error:.3f}", f"{mean_error:.3f}")
