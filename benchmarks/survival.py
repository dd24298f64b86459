"""The survival model against Cox regressions and a survival forest, and its curves' calibration.

With KMEDIST_DATA, a folder with tables/ and arena/, real data is used too.
"""

import os
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import optimize
from sklearn.cluster import MiniBatchKMeans

import kmedist as km
from benchmarks.arena import LOSS_FLOOR
from benchmarks.measuring import header, row
from kmedist.data.survival import survival_labels
from kmedist.learn.outcomes.survival_metrics import concordance
from kmedist.solvers.cox import RiskSets

N_CLUSTERS = 60
N_FOLDS = 5


def splits_of(folds: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    return [(np.flatnonzero(folds != k), np.flatnonzero(folds == k)) for k in np.unique(folds)]


def censored(lifetimes: np.ndarray, follow_up: np.ndarray) -> np.ndarray:
    return survival_labels(lifetimes < follow_up, np.minimum(lifetimes, follow_up))


def risk_sets(y: np.ndarray) -> RiskSets:
    return RiskSets(y["time"], y["event"], np.ones(len(y)))


def concordance_of(y: np.ndarray, risks: np.ndarray) -> float:
    return concordance(y["time"], y["event"], risks, np.ones(len(y))).value


def lasso(x: np.ndarray, y: np.ndarray, penalty: float) -> np.ndarray:
    sets = risk_sets(y)
    signed = np.c_[x, -x]

    def objective(coef: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = sets.loss(signed @ coef)
        return value + penalty * coef.sum(), gradient @ signed + penalty

    start = np.zeros(signed.shape[1])
    coef = optimize.minimize(objective, start, jac=True, bounds=[(0, None)] * len(start)).x
    return np.subtract(*np.split(coef, 2))


def tuned_lasso(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Fit lasso Cox at the penalty with the best cross-validated partial likelihood."""
    largest = np.abs(risk_sets(y).loss(np.zeros(len(y)))[1] @ x).max()
    penalties = largest * np.geomspace(0.9, 0.1, 8)
    losses = np.zeros(len(penalties))
    for train, _ in splits_of(np.arange(len(y)) % N_FOLDS):
        for i, penalty in enumerate(penalties):
            risks = x @ lasso(x[train], y[train], penalty * len(train) / len(y))
            losses[i] += risk_sets(y).loss(risks)[0] - risk_sets(y[train]).loss(risks[train])[0]
    return lasso(x, y, penalties[losses.argmin()])


def planted(cells: list[np.ndarray], seed: int) -> tuple[km.Bags, np.ndarray]:
    """Plant a population of 0 to 5% in real marrow cells, whose share raises the hazard."""
    rng = np.random.default_rng(seed)
    bags = [each.copy() for each in cells]
    centre = rng.uniform(0.15, 0.85, 10)
    shares = rng.uniform(0, 0.05, len(bags))
    for bag, share in zip(bags, shares, strict=True):
        count = rng.binomial(len(bag), share)
        bag[:count] = rng.normal(centre, 0.06, (count, 10))
    lifetimes = rng.exponential(60 * np.exp(-62 * (shares - 0.025)))
    y = censored(lifetimes, rng.uniform(5, 60, len(bags)))
    return km.Bags.from_arrays(bags, labels=y), shares


def compare_on_planted(folder: Path) -> None:
    points = pd.read_parquet(folder / "ball_relapse" / "points.parquet")
    cells = [own.drop(columns="bag").to_numpy("f4")[:300] for _, own in points.groupby("bag")][:180]
    header("seed", "automatic SMM", "lasso Cox on cluster shares", "Cox on summaries", "the truth")
    table = []
    for seed in range(8):
        bags, shares = planted(cells, seed)
        y = bags.labels
        splits = splits_of(np.random.default_rng(seed).permutation(len(y)) % N_FOLDS)
        found = km.evaluate(km.AutoSMMSurvival(), bags, folds=splits)
        clusters = MiniBatchKMeans(N_CLUSTERS, random_state=0).fit_predict(bags.samples)
        x = pd.crosstab(np.repeat(bags.ids, bags.sizes), clusters, normalize="index").to_numpy()
        x = (x - x.mean(axis=0)) / x.std(axis=0)
        of_lasso = [concordance_of(y[b], x[b] @ tuned_lasso(x[a], y[a])) for a, b in splits]
        of_truth = [concordance_of(y[test], shares[test]) for _, test in splits]
        of_cox = found.baselines["cox_on_summaries"]["concordance"]
        table.append([found.metrics["concordance"], np.mean(of_lasso), of_cox, np.mean(of_truth)])
        row(seed, *(f"{each:.3f}" for each in table[-1]))
    row("mean", *(f"{each:.3f}" for each in np.mean(table, axis=0)))


def compare_on_tables(folder: Path) -> None:
    """Give 1 − concordance. The last two rivals' losses, on these folds, come with the data."""
    header("table", "automatic SMM", "cox_on_summaries", "ridge Cox", "survival forest", "ratio")
    ratios = []
    for entry in pd.read_csv(folder / "reference.csv").query("task == 'survival'").itertuples():
        points = pd.read_parquet(folder / entry.name / "points.parquet")
        is_constant = points.groupby("bag").nunique().max() <= 1
        bags = km.read_bags(
            points,
            bag="bag",
            time=None if pd.isna(entry.time) else entry.time,
            label_table=folder / entry.name / "bags.csv",
            label="time",
            event="event",
        )
        model = km.AutoSMMSurvival(covariates=is_constant.index[is_constant].tolist() or None)
        found = km.evaluate(model, bags, folds=splits_of(bags.meta["fold_0"].to_numpy()))
        measured = (found.metrics, found.baselines["cox_on_summaries"])
        losses = [
            *(1 - each["concordance"] for each in measured),
            entry.lightgbm_or_cox,
            entry.forest,
        ]
        ratios.append((losses[0] + LOSS_FLOOR) / (min(losses[2:]) + LOSS_FLOOR))
        row(entry.name, *(f"{each:.3f}" for each in losses), f"{ratios[-1]:.2f}")
    print(f"\nThe geometric mean of the ratios is {np.exp(np.log(ratios).mean()):.3f}.\n")


def simulated(rng: np.random.Generator, n_bags: int, effect: float) -> tuple[km.Bags, np.ndarray]:
    """Let a bag's spread and its age each raise the hazard. Also give its true chance at 24."""
    spread, age = rng.normal(size=(2, n_bags))
    points = rng.normal(size=(n_bags, 100, 3)) * np.exp(0.3 * spread)[:, None, None]
    scales = 40 * np.exp(-effect * (spread + age / 2))
    y = censored(scales * rng.weibull(1.3, n_bags), rng.uniform(6, 72, n_bags))
    bags = km.Bags.from_arrays(points, labels=y, meta=pd.DataFrame({"age": age}))
    return bags, np.exp(-((24 / scales) ** 1.3))


def check_calibration() -> None:
    """Give the predicted and the true chance of surviving to 24, in fifths of new bags by risk."""
    header("training bags", "effect", *(f"fifth {i}" for i in range(1, 6)))
    for n_bags, effect in ((100, 0.0), (100, 0.7), (400, 0.7)):
        means = []
        for seed in range(10):
            rng = np.random.default_rng(seed)
            model = km.AutoSMMSurvival(covariates="age").fit(simulated(rng, n_bags, effect)[0])
            new, truth = simulated(rng, 500, effect)
            chances = model.predict_survival(new, 24)[:, 0]
            means.append(np.c_[chances, truth][np.argsort(-chances)].reshape(5, -1, 2).mean(axis=1))
        row(n_bags, effect, *(f"{a:.2f}, {b:.2f}" for a, b in np.mean(means, axis=0)))


def main() -> None:
    warnings.simplefilter("ignore", km.KmedistWarning)
    if folder := os.environ.get("KMEDIST_DATA"):
        compare_on_tables(Path(folder, "tables"))
        compare_on_planted(Path(folder, "arena"))
        print()
    check_calibration()
