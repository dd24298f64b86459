"""Predict single rows in unseen groups, with and without each group's embedding.

    python pipelines/domain_context.py pupils.csv --group school --label score

The model is a kernel machine on standardised rows. Each fold holds out whole groups.
"""

import argparse

import common
import numpy as np
import pandas as pd
from sklearn.model_selection import GroupKFold
from sklearn.preprocessing import scale

import kmedist as km


def compare(args: argparse.Namespace) -> None:
    table = km.read_table(args.data, **common.reading(args))
    if table.groups is None or table.labels is None:
        raise km.KmedistError("Name the columns of groups and of labels, with --group and --label.")
    groups = np.asarray(table.groups)
    y = np.asarray(table.labels)
    rows = scale(np.asarray(table))
    frame = pd.DataFrame(rows).assign(group=groups)
    kind = km.SMMClassifier if y.dtype == object else km.SMMRegressor
    scores: dict[str, list[float]] = {"rows alone": [], "with context": []}
    for train, test in GroupKFold(5, shuffle=True, random_state=args.seed).split(rows, y, groups):
        joined = (
            km.DomainContext(group="group", random_state=args.seed)
            .fit(frame.iloc[train])
            .transform(frame)
        )
        for name, values in zip(scores, (rows, joined), strict=True):
            # One lengthscale for all columns, so that the context's components keep their sizes.
            kernel = km.RBF(np.sqrt(2 * values[train].var(axis=0).sum()))
            model = kind(kernel, level2=None, random_state=args.seed).fit(
                values[train], y[train], groups=groups[train]
            )
            scores[name].append(model.score(values[test], y[test]))
    print("Accuracy" if y.dtype == object else "R²", "on unseen groups, in each of five folds")
    print(pd.DataFrame(scores).T.assign(mean=lambda folds: folds.mean(axis=1)).round(3))


if __name__ == "__main__":
    common.run(compare, common.new_parser(__doc__, None))
