"""Noticing that the bags' sizes, or their replicates, give the answer away."""

import numpy as np
from scipy import stats

from kmedist.data import Collection
from kmedist.errors import warn
from kmedist.readers.replicates import label_keys, parts_replicates

# Both large enough to matter, and unlikely by chance.
_LEAST_AUROC, _LEAST_CORRELATION, _SIGNIFICANCE = 0.65, 0.3, 0.01


def warn_of_parted_replicates(data: Collection) -> None:
    keys = label_keys(data.table, data.recipe)
    if keys is not None and parts_replicates(keys, data.groups):
        warn(
            "replicates-split",
            "Some bags share a row of the label table, and no group keeps them in one fold. A model can then learn "
            "to recognise the subject, which flatters held-out scores and probabilities. Name the label table's key "
            "with group= (--group) when reading, or pass groups=.",
        )


def warn_of_telling_sizes(data: Collection, labels: np.ndarray, are_classes: bool) -> None:
    # One bag for each group, since replicates are not independent.
    rows = (
        np.arange(len(data))
        if data.groups is None
        else np.unique(data.groups, return_index=True)[1]
    )
    sizes, labels = data.sizes[rows], labels[rows].reshape(len(rows), -1)
    if len(rows) < 3 or not np.ptp(sizes):
        return
    columns = (
        [labels[:, 0] == name for name in np.unique(labels)] if are_classes else list(labels.T)
    )
    columns = [column for column in columns if len(np.unique(column)) > 1]
    for column in columns:
        if are_classes:
            test = stats.mannwhitneyu(sizes[column], sizes[~column], method="asymptotic")
            strength = 0.5 + abs(test.statistic / column.sum() / (~column).sum() - 0.5)
        else:
            strength = abs((test := stats.spearmanr(sizes, column)).statistic)
        if (
            strength >= (_LEAST_AUROC if are_classes else _LEAST_CORRELATION)
            and test.pvalue * len(columns) < _SIGNIFICANCE
        ):
            warn(
                "size-predicts-label",
                f"Bag size alone predicts the label ({'AUROC' if are_classes else 'rank correlation'} {strength:.2f}). "
                "Small bags have noisier embeddings, which a model can pick up. If size is an accident of sampling, "
                "check the result on bags thinned to one size.",
            )
            return


def warn_of_small_anomalies(sizes: np.ndarray, scores: np.ndarray) -> None:
    if len(sizes) < 3 or sizes.max() < 3 * sizes.min() or not np.ptp(scores):
        return
    test = stats.spearmanr(sizes, scores)
    if test.statistic >= _LEAST_CORRELATION and test.pvalue < _SIGNIFICANCE:
        warn(
            "unequal-sizes",
            f"The smaller a bag, the more unusual it scores (rank correlation {test.statistic:.2f}), since its "
            "embedding is noisier. Leave out the smallest bags, or thin all to one size.",
        )
