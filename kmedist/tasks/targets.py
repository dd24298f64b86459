"""What an estimator learns from: labels and weights, checked, and the problems that they pose."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from kmedist.data import Collection, as_collection
from kmedist.data.bag_table import check_weights, per_bag
from kmedist.errors import DataError
from kmedist.solvers.problem import Problem

# Folds are added until this many bags have been held out.
ENOUGH_HELD_OUT = 1000
_QUANTILE_STRATA, _BAGS_PER_STRATUM = 10, 10
_MOST_NUMBERED_CLASSES = 20


def labels_of(data: Collection, y: Any) -> np.ndarray:
    """(m,), or (m, k) for several outputs."""
    if y is None and data.labels is None:
        raise DataError(
            "The bags have no labels, and this requires y to be passed, but the target y is None. "
            "Pass y, or read them with label= (--label)."
        )
    return per_bag(data.labels if y is None else y, "labels", data.ids, wide=True)


def single_output(labels: np.ndarray) -> np.ndarray:
    if labels.shape[1:] not in ((), (1,)):
        raise DataError(f"This task takes one label for each bag, but y has shape {labels.shape}.")
    return labels.ravel()


def numeric_labels(labels: np.ndarray, ids: np.ndarray) -> np.ndarray:
    if labels.dtype == object:
        raise DataError(
            f"The labels are text such as {labels.flat[0]!r}, and this task needs numbers. "
            "Convert them, or treat them as classes (SMMClassifier, or --task classification)."
        )
    if (bad := ~np.isfinite(labels)).any():
        raise DataError(
            f"Bag {str(ids[np.argwhere(bad)[0, 0]])!r} has an infinite label. Mend it or leave the bag out."
        )
    return labels.astype(np.float64)


def weights_of(data: Collection, sample_weight: Any = None) -> np.ndarray:
    weights = np.ones(len(data)) if data.bag_weights is None else data.bag_weights
    if sample_weight is not None:
        weights = weights * check_weights(sample_weight, "sample_weight", data.ids)
    if not weights.any():
        raise DataError("Every bag has a weight of zero. At least two need a positive weight.")
    return weights


def with_targets(
    X: Any, y: Any, sample_weight: Any, groups: Any, needs_labels: bool = True
) -> Collection:
    """X, with these as its labels, bag weights and groups."""
    data = as_collection(X)
    labels = labels_of(data, y) if needs_labels else None
    groups = data.groups if groups is None else per_bag(groups, "groups", data.ids)
    weights = weights_of(data, sample_weight)
    changed = data.with_table(
        replace(data.table, labels=labels, groups=groups, bag_weights=weights)
    )
    if labels is not None:
        changed.label_names = label_names(data, y, labels.size // len(labels))
    return changed


def label_names(data: Any, y: Any, count: int) -> list[str]:
    """Those of y if it is given, or else of the data's own labels; or else y0, y1 and so on."""
    if y is not None:
        names = list(
            getattr(y, "columns", [getattr(y, "name", None)] if isinstance(y, pd.Series) else [])
        )
    else:
        names = getattr(data, "label_names", None) or (data.recipe or {}).get("label") or []
        names = (
            list(names)
            if len(names) == count
            else [name.strip() for each in names for name in each.split(",")]
        )
    is_fit = len(set(names)) == count and all(isinstance(name, str) for name in names)
    return names if is_fit else [f"y{i}" for i in range(count)]


def drop_zero_weights(data: Collection) -> Collection:
    weights = weights_of(data)
    return data if weights.all() else data[weights > 0]


def quantile_strata(values: np.ndarray) -> np.ndarray:
    """Bands of a number, which folds should share evenly."""
    count = np.clip(len(values) // _BAGS_PER_STRATUM, 1, _QUANTILE_STRATA)
    return np.searchsorted(np.quantile(values, np.arange(1, count) / count), values)


@dataclass(frozen=True, eq=False)
class Units:
    """Problems are posed in standard units. For each machine, a score is ``offset + scale ×`` the problem's,
    and C is ``cost ×`` the problem's.
    """

    offset: np.ndarray
    scale: np.ndarray
    cost: np.ndarray

    @classmethod
    def plain(cls, n_machines: int) -> "Units":
        return cls(np.zeros(n_machines), np.ones(n_machines), np.ones(n_machines))


class Targets:
    """``strata`` are codes that folds share evenly. With ``shares_c``, all the machines take one C."""

    strata: np.ndarray
    units: Units
    shares_c = True

    def problems(self, weights: np.ndarray) -> list[Problem]:
        """One for each machine, at a C of 1, over the bags that have any weight."""
        raise NotImplementedError

    def can_split(self, train: np.ndarray, test: np.ndarray) -> bool:
        return bool(train.any() and test.any())

    def rebalanced(self, weights: np.ndarray, train: np.ndarray) -> np.ndarray:
        """Weights for the bags of a fold, with which its machines best stand for those of all the bags."""
        return weights * train

    def indispensable(self, test: np.ndarray) -> np.ndarray:
        """A mask of the test bags that training cannot do without."""
        return np.zeros(len(test), bool)

    def is_enough(self, held_out: np.ndarray) -> bool:
        return bool(held_out.sum() >= ENOUGH_HELD_OUT)


def inferred_task(labels: np.ndarray) -> tuple[str, str]:
    """The task, and what the label has that says so."""
    count = len(pd.unique(labels.ravel()))
    if labels.dtype.kind not in "iuf":
        return "classification", f"has {count:,} values that are not numbers"
    if labels.size > len(labels) or (labels != np.round(labels)).any():
        return "regression", "has several columns" if labels.size > len(labels) else "has fractions"
    are_few = count <= max(2, min(_MOST_NUMBERED_CLASSES, len(labels) // 3))
    return "classification" if are_few else "regression", f"has {count:,} different whole numbers"
