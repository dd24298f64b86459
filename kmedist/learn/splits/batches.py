"""How the labels of aligned bags go with their batches, and the folds that this calls for."""

import numpy as np
import pandas as pd

from kmedist.data.batches import batch_column
from kmedist.data.collection import Collection
from kmedist.data.survival import is_survival, log_rank_scores
from kmedist.errors import warn
from kmedist.learn.splits.dependence import differ_between, explains

# Batches that explain this share of the labels' variance all but fix them.
_FIXING_SHARE = 0.75


def _batches_and_labels(bags: Collection, column: str) -> tuple[np.ndarray, np.ndarray]:
    assert bags.labels is not None
    labels = log_rank_scores(bags.labels) if is_survival(bags.labels) else bags.labels
    return pd.factorize(bags.meta[column])[0], labels


def warn_if_confounded(bags: Collection) -> None:
    """Warn if the batches of labelled bags all but fix their labels."""
    column = batch_column(bags)
    if column and explains(*_batches_and_labels(bags, column), _FIXING_SHARE):
        warn(
            "confounded",
            f"The batch {column!r} all but fixes the label, so their effects cannot be told apart, "
            "and aligning the batches removes both. Only batches with a mix of labels can tell.",
        )


def labels_follow_batches(bags: Collection) -> bool:
    column = batch_column(bags)
    return column is not None and differ_between(*_batches_and_labels(bags, column))


def telling_batch(bags: Collection) -> str | None:
    """Name the column of batches if those tell of the labels, and can be left out one by one.

    Alignment leaves traces, by which a model in random folds would learn each batch's labels.
    """
    column = batch_column(bags)
    if column is None or not labels_follow_batches(bags):
        return None
    batches, labels = _batches_and_labels(bags, column)
    if bags.groups is not None and pd.Series(batches).groupby(bags.groups).nunique().max() > 1:
        return None
    is_class = labels.ndim == 1 and labels.dtype.kind != "f"
    if is_class and pd.Series(batches).groupby(labels).nunique().min() < 2:
        return None
    return column
