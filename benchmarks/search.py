"""4 lengthscales × 5 values of C × 5 folds, on 300 bags of 1,000 points × 8; both on all cores."""

from functools import partial

import numpy as np
from sklearn.model_selection import GridSearchCV, StratifiedKFold

import kmedist as km
from benchmarks.measuring import best_time, gaussian_bags, header, row


def main() -> None:
    bags = gaussian_bags(300, 1000, 8)
    spreads = bags.samples.reshape(300, 1000, 8).std(axis=1).mean(axis=1)
    y = spreads + 0.1 * np.random.default_rng(0).normal(size=300) > 1
    grid = {"kernel__lengthscale": [2.0, 3.0, 5.0, 8.0], "C": [0.1, 1.0, 10.0, 100.0, 1000.0]}
    header("features", "SMMSearchCV", "GridSearchCV", "speed-up", "best accuracies")
    for features in ("random", "auto"):
        model = km.SMMClassifier(features=features, calibrate=False)
        options = {"cv": StratifiedKFold(5), "scoring": "accuracy"}
        (ours, found), (theirs, expected) = (
            best_time(partial(kind(model, grid, **options).fit, bags, y), repeats)
            for kind, repeats in ((km.SMMSearchCV, 2), (GridSearchCV, 1))
        )
        scores = f"{found.best_score_:.3f} and {expected.best_score_:.3f}"
        row(features, f"{ours:.1f} s", f"{theirs:.1f} s", f"{theirs / ours:.0f}×", scores)
