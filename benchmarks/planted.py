"""Whether ``explain`` ranks planted points first, in held-out bags of the arena's planted sets.

KMEDIST_DATA names a folder with arena/.
"""

import os
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import kmedist as km
from benchmarks.arena import read_set
from benchmarks.measuring import header, row

# How many of a bag's first rows are planted varies, and is not recorded. So only rows whose origin
# is sure are judged: the first, and those from here on.
FIRST_SURELY_ORDINARY = 50


def main() -> None:
    if not (folder := os.environ.get("KMEDIST_DATA")):
        print("Skipped, since KMEDIST_DATA is not set.")
        return
    header("set", "AUROC of the points' scores")
    for path in sorted(Path(folder, "arena").glob("planted_*")):
        bags, folds = read_set(path)
        tables = []
        for number in np.unique(folds["fold_0"]):
            is_tested = (folds["fold_0"] == number).to_numpy()
            model = km.AutoSMMClassifier().fit(bags[~is_tested])
            tables.append(model.explain(bags[is_tested & (bags.labels == 1)]).points)
        points = pd.concat(tables).query(f"point == 0 or point >= {FIRST_SURELY_ORDINARY}")
        row(path.name, f"{roc_auc_score(points['point'] == 0, points['score']):.3f}")
