"""The automatic detector and ranker, against the SMMs on one kernel and simple rivals.

Each detector is fitted on bags that include the anomalies, and scores those same bags. With
KMEDIST_DATA, a folder with retail/ and tables/, real events are used too.
"""

import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score

import kmedist as km
from benchmarks.measuring import header, row

N_BAGS = 200
N_ODD = 10
N_CUSTOMERS = 1500
N_ODD_CUSTOMERS = 15
SEEDS = (0, 1, 2)

# Draws a bag of so many points, which is an anomaly or not.
Draw = Callable[[np.random.Generator, int, bool], np.ndarray]


def mixture(rng: np.random.Generator, size: int, is_odd: bool) -> np.ndarray:
    share = 0.7 if is_odd else rng.normal(0.5, 0.04)
    return rng.normal(size=(size, 2)) + 4 * (rng.random((size, 1)) < share)


def correlation(rng: np.random.Generator, size: int, is_odd: bool) -> np.ndarray:
    points = rng.normal(size=(size, 5))
    if is_odd:
        points[:, 1] = 0.6 * points[:, 0] + 0.8 * points[:, 1]
    return points + rng.normal(0, 0.1, 5)


def two_humps(rng: np.random.Generator, size: int, is_odd: bool) -> np.ndarray:
    points = rng.normal(size=(size, 3))
    if is_odd:
        points[:, 0] = 0.9 * rng.choice([-1, 1], size) + 0.436 * points[:, 0]
    return points


def rare_population(rng: np.random.Generator, size: int, is_odd: bool) -> np.ndarray:
    points = rng.normal(size=(size, 8)) + rng.normal(0, 0.15, 8)
    if is_odd:
        points[: size // 50] = rng.normal(2.5, 0.3, (size // 50, 8))
    return points


def between_kinds(rng: np.random.Generator, size: int, is_odd: bool) -> np.ndarray:
    return rng.normal(0 if is_odd else rng.choice([-0.5, 0.5]), 1, (size, 3))


def unequal_sizes(rng: np.random.Generator, size: int, is_odd: bool) -> np.ndarray:
    size = size if is_odd else int(10 * 100 ** rng.random())
    return rng.normal(0, 1.25 if is_odd else 1, (size, 3))


def one_of_many_columns(rng: np.random.Generator, size: int, is_odd: bool) -> np.ndarray:
    points = rng.normal(size=(size // 2, 40))
    points[:, rng.integers(40)] += 0.8 * is_odd
    return points


def single_rows(rng: np.random.Generator, size: int, is_odd: bool) -> np.ndarray:
    point = rng.normal(size=(1, 4))
    return 4 * point / np.linalg.norm(point) if is_odd else point


DRAWS: dict[str, Draw] = {
    "another mix of two clusters": mixture,
    "a correlation": correlation,
    "two humps of the same variance": two_humps,
    "2% of the points elsewhere": rare_population,
    "between two ordinary kinds": between_kinds,
    "a wider spread, among bags of 10 to 1,000": unequal_sizes,
    "a shift in one column of 40": one_of_many_columns,
    "far single rows": single_rows,
}

# Some bags, the same as a frame with the column "bag", and which of them are anomalies.
Case = tuple[km.Bags, pd.DataFrame, np.ndarray]


def sampled_case(draw: Draw, seed: int) -> Case:
    rng = np.random.default_rng(seed)
    is_odd = np.arange(N_BAGS) < N_ODD
    bags = km.Bags.from_arrays([draw(rng, 200, each) for each in is_odd])
    rows = pd.DataFrame(bags.samples).assign(bag=np.repeat(bags.ids, bags.sizes))
    return bags, rows, is_odd


def retail_case(lines: pd.DataFrame, kind: str, seed: int) -> Case:
    """Give a few customers one refund of 5,000 items, or 60 times their lines at other times."""
    rng = np.random.default_rng(seed)
    customers = rng.choice(lines["bag"].unique(), N_CUSTOMERS, replace=False)
    lines = lines[lines["bag"].isin(customers)]
    odd = customers[:N_ODD_CUSTOMERS]
    own = lines[lines["bag"].isin(odd)]
    if kind == "refund":
        added = own.groupby("bag").tail(1).assign(Quantity=-5000)
    else:
        added = pd.concat([own] * 59)
        added["InvoiceDate"] = rng.choice(lines["InvoiceDate"], len(added))
    rows = pd.concat([lines, added], ignore_index=True)
    bags = km.read_bags(rows, bag="bag", time="InvoiceDate")
    rows = rows[["Quantity", "UnitPrice"]].assign(bag=pd.Index(bags.ids).get_indexer(rows["bag"]))
    return bags, rows, np.isin(bags.ids, odd)


def cases(folder: str | None) -> Iterator[tuple[str, Iterator[Case]]]:
    for name, draw in DRAWS.items():
        yield name, (sampled_case(draw, seed) for seed in SEEDS)
    if folder:
        lines = pd.read_parquet(Path(folder, "retail", "lines.parquet"))
        lines = lines.dropna(subset="CustomerID").rename(columns={"CustomerID": "bag"})
        lines["bag"] = lines["bag"].astype(str)
        for kind in ("refund", "bot"):
            yield f"retail: a {kind}", (retail_case(lines, kind, seed) for seed in SEEDS)


def isolation_scores(rows: pd.DataFrame) -> np.ndarray:
    by_bag = rows.groupby("bag")
    x = np.c_[by_bag.size(), by_bag.agg(["sum", "mean", "std", "min", "max"]).fillna(0)]
    return IsolationForest(n_estimators=200, random_state=0).fit(x).score_samples(x)


def compare_detectors(folder: str | None) -> None:
    header("anomaly, by AUROC", "automatic SMM", "one kernel", "isolation forest")
    for name, own_cases in cases(folder):
        aurocs = []
        for bags, rows, is_odd in own_cases:
            models = (km.AutoOneClassSMM(), km.OneClassSMM())
            scores = [model.fit(bags).decision_function(bags) for model in models]
            aurocs.append(
                [roc_auc_score(is_odd, -own) for own in (*scores, isolation_scores(rows))]
            )
        row(name, *(f"{each:.3f}" for each in np.mean(aurocs, axis=0)))


def compare_rankers(folder: Path) -> None:
    points = pd.read_parquet(folder / "points.parquet")
    table = pd.read_csv(folder / "bags.csv")
    options = {"bag": "bag", "time": "transaction_timestamp", "label": "label"}
    bags = km.read_bags(points, label_table=table, **options)
    folds = bags.meta["fold_0"].to_numpy()
    sums = points.groupby(points["bag"].astype(str))["sales_value"].sum()[bags.ids].to_numpy()
    correlations = []
    for test in (folds == fold for fold in np.unique(folds)):
        models = (km.AutoSMMRanker(), km.SMMRanker())
        scores = [model.fit(bags[~test]).predict(bags[test]) for model in models]
        correlations.append(
            [stats.spearmanr(own, bags.labels[test]).statistic for own in (*scores, sums[test])]
        )
    print()
    header("ranking, by Spearman's correlation", "automatic SMM", "one kernel", "a plain sum")
    row(folder.name, *(f"{each:.3f}" for each in np.mean(correlations, axis=0)))


def main() -> None:
    warnings.simplefilter("ignore", km.KmedistWarning)
    folder = os.environ.get("KMEDIST_DATA")
    compare_detectors(folder)
    if folder:
        compare_rankers(Path(folder, "tables", "grocery_spend"))
