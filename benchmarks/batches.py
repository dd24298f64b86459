"""Aligned batches beside raw ones and z-scores within batches; and tests where only batches differ.

KMEDIST_RUNS sets the number of null studies.
"""

import os
import warnings

import numpy as np
import pandas as pd

import kmedist as km
from benchmarks.measuring import header, row

N_NULL_STUDIES = int(os.environ.get("KMEDIST_RUNS", 100))
N_STUDIES = 5
MARKERS = [f"m{j}" for j in range(6)]
READING = {"bag": "person", "label": "ill"}


def cells(seed: int, ill_shares: list[float], effect: float, n_cells: int = 300) -> pd.DataFrame:
    """Runs of ten people, each run with its gains and offsets, and one bend that is neither.

    Cells are of five types, and the ill have ``effect`` more log odds of the rarest.
    """
    rng = np.random.default_rng(seed)
    centres = rng.normal(0, 1.5, (5, len(MARKERS)))
    people = []
    for run, share in enumerate(ill_shares):
        gains, offsets, bends = rng.normal(0, [[0.3], [0.7], [0.3]], (3, len(MARKERS)))
        for i in range(10):
            ill = int(i < 10 * share)
            odds = np.array([8, 6, 4, 3, 1]) * rng.lognormal([0, 0, 0, 0, effect * ill], 0.3)
            values = rng.normal(centres[rng.choice(5, n_cells, p=odds / odds.sum())], 0.8)
            values = np.exp(gains) * (values + bends * np.tanh(values)) + offsets
            facts = {"person": len(people), "run": f"run {run}", "ill": ill}
            people.append(pd.DataFrame(values, columns=MARKERS).assign(**facts))
    return pd.concat(people, ignore_index=True)


def left_out_aurocs(seed: int) -> list[float]:
    raw = cells(seed, [0.5] * 6, effect=1)
    by_run = raw.groupby("run")[MARKERS]
    standard = raw.assign(**(raw[MARKERS] - by_run.transform("mean")) / by_run.transform("std"))
    ways = [km.read_bags(each, **READING) for each in (raw, standard)]
    ways.append(km.read_bags(raw, batch="run", **READING))
    return [
        km.evaluate(km.AutoSMMClassifier(), bags, folds="run", baselines=[]).metrics["roc_auc"]
        for bags in ways
    ]


def null_study(seed: int) -> list[float]:
    bags = km.read_bags(cells(seed, [0.2, 0.8] * 2, effect=0, n_cells=50), batch="run", **READING)
    found = km.evaluate(km.AutoSMMClassifier(), bags, baselines=[], n_permutations=19)
    compared = km.compare(bags, n_permutations=99)
    return [found.metrics["roc_auc"], found.pvalue <= 0.05, compared.pvalue <= 0.05]


def main() -> None:
    warnings.simplefilter("ignore", km.KmedistWarning)
    header("AUROC with each run left out: raw", "z-scores within runs", "batch=")
    row(*(f"{each:.3f}" for each in np.mean(list(map(left_out_aurocs, range(N_STUDIES))), axis=0)))
    print()
    header("no effect, but uneven runs: AUROC", "evaluate's p ≤ 0.05", "compare's")
    auroc, *shares = np.mean(list(map(null_study, range(N_NULL_STUDIES))), axis=0)
    row(f"{auroc:.3f}", *(f"{each:.0%}" for each in shares))
