"""The SMM and its baselines.

All but the automatic SMM are one machine, with the exact kernel and one search; only what they
see differs.
"""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.spatial.distance import pdist

import kmedist as km

MEANS = "SVM on means"
AUGMENTED = "augmented SVM"
SMM = "SMM"
AUTOMATIC = "automatic SMM"
COLORS = {MEANS: "#e69f00", AUGMENTED: "#009e73", SMM: "#0072b2"}
SCALES = (0.125, 0.25, 0.5, 1, 2, 4)
FOLDS = 3


def machine(kernel: Any = "auto", level2: Any = None) -> km.SMMClassifier:
    return km.SMMClassifier(kernel=kernel, level2=level2, features=None, calibrate=False)


def median_rbf(points: np.ndarray) -> km.RBF:
    """One lengthscale for all columns: "auto" would blow up the nearly blank pixels and the rare
    words.
    """
    distances = pdist(points[:: len(points) // 300 + 1])
    return km.RBF(float(np.median(distances[distances > 0])))


def search(
    points: np.ndarray, scales: Sequence[float] = SCALES, level2_scales: Sequence[float] = ()
) -> km.SMMSearchCV:
    """Over multiples of the median distance between ``points``, and the whole path of C."""
    grid = {"kernel_scale": list(scales)} | (
        {"level2_scale": list(level2_scales)} if level2_scales else {}
    )
    return km.SMMSearchCV(
        machine(median_rbf(points), "rbf" if level2_scales else None), grid, cv=FOLDS
    )


def as_points(draws: np.ndarray, labels: np.ndarray) -> km.Bags:
    """The augmented SVM's rows, from (examples, draws, d). An example's draws stay in one fold."""
    owners = np.repeat(np.arange(len(draws)), draws.shape[1])
    return km.Bags(
        np.concatenate(draws), np.arange(len(owners) + 1), labels=labels[owners], groups=owners
    )


def as_rows(rows: np.ndarray, labels: np.ndarray) -> km.Bags:
    """On one-point bags the SMM is the ordinary SVM."""
    return km.Bags(rows, np.arange(len(rows) + 1), labels=labels)


def judge(model: km.SMMSearchCV | km.AutoSMMClassifier, train: Any, test: Any) -> dict[str, Any]:
    """Search and refit, then test.

    The clock is this thread's CPU time, since other tasks may share the process.
    """
    start = time.thread_time()
    model.fit(train)
    fitted = time.thread_time()
    accuracy = 100 * model.score(test)
    seconds = {"train_seconds": fitted - start, "test_seconds": time.thread_time() - fitted}
    chosen = {}
    if isinstance(model, km.SMMSearchCV):
        chosen = model.cv_results_["params"][model.best_index_]
    return {"accuracy": accuracy, **seconds, **chosen}


def with_gains(wide: pd.DataFrame) -> pd.DataFrame:
    """Differences within a run, whose standard errors leave out the luck of the draw that all
    learners share.
    """
    return wide.assign(
        **{"SMM − means": wide[SMM] - wide[MEANS], "SMM − augmented": wide[SMM] - wide[AUGMENTED]}
    )
