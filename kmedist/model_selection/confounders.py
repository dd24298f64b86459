"""Noticing that the bags' sizes, or their replicates, give the answer away."""

import numpy as np
from scipy import stats

from kmedist.data import Collection
from kmedist.errors import warn
from kmedist.readers.replicates import label_keys, parts_replicates

# A link with size must be both strong enough to matter, and unlikely by chance.
_LEAST_AUROC = 0.65
_LEAST_CORRELATION = 0.3
_SIGNIFICANCE = 0.01
_MOST_TESTED = 2**18


def warn_of_parted_replicates(data: Collection) -> None:
    """Warn if folds could separate bags that took their label from one row of a label table."""
    keys = label_keys(data.table, data.recipe)
    if keys is not None and parts_replicates(keys, data.groups):
        warn(
            "replicates-split",
            "Some bags share a row of the label table, and no group keeps them in one fold. "
            "A model can then learn to recognise the subject, which flatters held-out scores and "
            "probabilities. Name the label table's key with group= (--group) when reading, "
            "or pass groups=.",
        )


def warn_of_telling_sizes(data: Collection, labels: np.ndarray, are_classes: bool) -> None:
    """Warn if the number of points in a bag predicts any class, or any column of numbers."""
    if not np.ptp(data.sizes):
        return
    rows = np.arange(len(data))
    if data.groups is not None:
        # One bag for each group, since replicates are not independent.
        _, rows = np.unique(data.groups, return_index=True)
    if len(rows) > _MOST_TESTED:
        rows = np.random.default_rng(0).choice(rows, _MOST_TESTED, replace=False)
    sizes = data.sizes[rows]
    labels = labels[rows].reshape(len(rows), -1)
    if len(rows) < 3 or not np.ptp(sizes):
        return
    if are_classes:
        columns = [labels[:, 0] == name for name in np.unique(labels)]
        measure = _auroc
        measure_name = "AUROC"
        least_strength = _LEAST_AUROC
    else:
        columns = list(labels.T)
        measure = _rank_correlation
        measure_name = "rank correlation"
        least_strength = _LEAST_CORRELATION
    columns = [column for column in columns if len(np.unique(column)) > 1]
    for column in columns:
        strength, pvalue = measure(sizes, column)
        if strength >= least_strength and pvalue * len(columns) < _SIGNIFICANCE:
            warn(
                "size-predicts-label",
                f"Bag size alone predicts the label ({measure_name} {strength:.2f}). "
                "Small bags have noisier embeddings, which a model can pick up. If size is an "
                "accident of sampling, check the result on bags thinned to one size: "
                "bags.thin(size), or --thin.",
            )
            return


def _auroc(sizes: np.ndarray, column: np.ndarray) -> tuple[float, float]:
    """How well size tells the bags of a mask from the rest, in either direction; and a p-value."""
    test = stats.mannwhitneyu(sizes[column], sizes[~column], method="asymptotic")
    area = test.statistic / column.sum() / (~column).sum()
    return 0.5 + abs(area - 0.5), test.pvalue


def _rank_correlation(sizes: np.ndarray, column: np.ndarray) -> tuple[float, float]:
    """The absolute rank correlation of size with a column of numbers, and its p-value."""
    test = stats.spearmanr(sizes, column)
    return abs(test.statistic), test.pvalue


def warn_of_small_anomalies(sizes: np.ndarray, scores: np.ndarray) -> None:
    """Warn if small bags get the low scores of anomalies."""
    if len(sizes) < 3 or sizes.max() < 3 * sizes.min() or not np.ptp(scores):
        return
    test = stats.spearmanr(sizes, scores)
    if test.statistic >= _LEAST_CORRELATION and test.pvalue < _SIGNIFICANCE:
        warn(
            "unequal-sizes",
            "The smaller a bag, the more unusual it scores "
            f"(rank correlation {test.statistic:.2f}), since its embedding is noisier. "
            "Leave out the smallest bags, or thin all to one size: bags.thin(size), or --thin.",
        )
