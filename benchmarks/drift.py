"""How often a change in 500 flights is found against 500 others, at the 5% level.

The peers are a Kolmogorov-Smirnov or chi-squared test of each column, with Bonferroni's correction,
and ``two_sample_test``. KMEDIST_DATA names a folder with flights.csv.zip.
"""

import os
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import kmedist as km
from benchmarks.measuring import header, row

N_RUNS = int(os.environ.get("KMEDIST_RUNS", 100))
N_ROWS = 500
NUMBERS = ["month", "day", "sched_dep_time", "dep_delay", "arr_delay", "air_time", "distance"]
TEXTS = ["carrier", "origin"]

Change = Callable[[pd.DataFrame], pd.DataFrame]


def first_rows(frame: pd.DataFrame, share: float) -> pd.Index:
    """The rows are in random order, so these are a random subset."""
    return frame.index[: round(share * len(frame))]


def shifted(column: str, amount: float, share: float = 1.0) -> Change:
    def change(frame: pd.DataFrame) -> pd.DataFrame:
        frame.loc[first_rows(frame, share), column] += amount
        return frame

    return change


def replaced(column: str, value: object, share: float) -> Change:
    def change(frame: pd.DataFrame) -> pd.DataFrame:
        frame.loc[first_rows(frame, share), column] = value
        return frame

    return change


def shuffled(column: str, share: float) -> Change:
    def change(frame: pd.DataFrame) -> pd.DataFrame:
        rows = first_rows(frame, share)
        frame.loc[rows, column] = np.roll(frame.loc[rows, column], 1)
        return frame

    return change


# Each kind of change has a plain case, and a faint one that not every test finds.
CHANGES: list[tuple[str, str | None, Change]] = [
    ("none", None, lambda frame: frame),
    ("dep_delay + 5 minutes", "dep_delay", shifted("dep_delay", 5)),
    ("dep_delay + 1 minute", "dep_delay", shifted("dep_delay", 1)),
    ("air_time + 15 minutes", "air_time", shifted("air_time", 15)),
    ("arr_delay shuffled", "arr_delay", shuffled("arr_delay", 1)),
    ("air_time shuffled in 10%", "air_time", shuffled("air_time", 0.1)),
    ("2% get air_time + 600", "air_time", shifted("air_time", 600, 0.02)),
    ("2% get dep_delay + 180", "dep_delay", shifted("dep_delay", 180, 0.02)),
    ("a new carrier in 5%", "carrier", replaced("carrier", "ZZ", 0.05)),
    ("a new origin in 3%", "origin", replaced("origin", "SWF", 0.03)),
    ("30% of air_time missing", "air_time", replaced("air_time", np.nan, 0.3)),
    ("5% of air_time missing", "air_time", replaced("air_time", np.nan, 0.05)),
]


def per_column_pvalue(first: pd.DataFrame, second: pd.DataFrame) -> float:
    """Numbers are tested without their gaps, and the count of gaps by a test of its own."""

    def of_counts(left: pd.Series, right: pd.Series) -> float:
        counts = pd.concat([left.value_counts(), right.value_counts()], axis=1).fillna(0)
        return stats.chi2_contingency(counts).pvalue

    pvalues = [stats.ks_2samp(first[c].dropna(), second[c].dropna()).pvalue for c in NUMBERS]
    pvalues += [of_counts(first[c], second[c]) for c in TEXTS]
    gappy = [c for c in NUMBERS if first[c].isna().any() or second[c].isna().any()]
    pvalues += [of_counts(first[c].isna(), second[c].isna()) for c in gappy]
    return min(pvalues) * len(pvalues)


def kernel_pvalue(first: pd.DataFrame, second: pd.DataFrame) -> float:
    tables = [km.read_table(frame, missing="impute") for frame in (first, second)]
    return km.two_sample_test(*tables).pvalue


def main() -> None:
    if not (folder := os.environ.get("KMEDIST_DATA")):
        print("Skipped, since KMEDIST_DATA is not set.")
        return
    flights = pd.read_csv(Path(folder, "flights.csv.zip"))[NUMBERS + TEXTS]
    warnings.simplefilter("ignore")
    header("change", "`compare`", "per column", "`two_sample_test`", "its column named first")
    powers = []
    for name, column, change in CHANGES:
        outcomes = []
        for seed in range(N_RUNS):
            rows = flights.sample(2 * N_ROWS, random_state=seed)
            first = rows[:N_ROWS]
            second = change(rows[N_ROWS:].copy())
            result = km.compare(first, second, random_state=seed)
            pvalues = [
                result.pvalue,
                per_column_pvalue(first, second),
                kernel_pvalue(first, second),
            ]
            outcomes.append([*(np.array(pvalues) <= 0.05), result.columns["column"][0] == column])
        outcomes = np.array(outcomes)
        power = outcomes[:, :3].mean(axis=0)
        named = outcomes[outcomes[:, 0], 3]
        shown = f"{named.sum()} of {len(named)}" if column else ""
        row(name, *(f"{share:.0%}" for share in power), shown)
        if column:
            powers.append(power)
    row("mean of the changes", *(f"{share:.0%}" for share in np.mean(powers, axis=0)), "")
