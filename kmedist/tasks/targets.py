"""What an estimator learns from: labels and weights, checked, and the problems that they pose."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from kmedist.data import Collection
from kmedist.data.bag_table import check_weights, constant, per_bag
from kmedist.data.table import Table
from kmedist.errors import DataError
from kmedist.read.open import as_collection, read_beside_labels
from kmedist.read.subjects import with_found_subjects
from kmedist.solvers.problem import Problem
from kmedist.store.columns import Column
from kmedist.typing import DataLike

# One value of a label: a class, or the name of an output.
Label = str | int | float | bool

# Folds are added until this many bags have been held out.
ENOUGH_HELD_OUT = 1000
_MANY_BAGS = 2**17
_MOST_STRATA = 10
_BAGS_PER_STRATUM = 10


@dataclass(frozen=True, eq=False)
class Units:
    """The conversion, for each machine, from the standard units in which problems are posed.

    A score is ``offset + scale ×`` the problem's, and C is ``cost ×`` the problem's.
    """

    offset: np.ndarray
    scale: np.ndarray
    cost: np.ndarray

    @classmethod
    def plain(cls, n_machines: int) -> Self:
        """The units of problems that need no conversion."""
        return cls(np.zeros(n_machines), np.ones(n_machines), np.ones(n_machines))


class Targets:
    """What is to be learned of some bags: a problem for each machine, and rules for folds."""

    # Whether all the machines take one C.
    shares_c: ClassVar[bool] = True

    # Codes that the folds share evenly.
    strata: np.ndarray
    units: Units

    def problems(self, weights: np.ndarray) -> list[Problem]:
        """A problem for each machine, at a C of 1, over the bags that have any weight."""
        raise NotImplementedError

    def for_least_squares(self) -> tuple[np.ndarray, np.ndarray]:
        """What each machine should score, as (bags, machines); and factors on bag weights."""
        raise NotImplementedError

    def take(self, rows: np.ndarray) -> Self | None:
        """The targets of some bags, in the same units; or None if the bags cannot be parted."""
        return None

    def most_folds(self, groups: np.ndarray | None) -> int:
        """The most folds that a search should divide the bags into."""
        return len(self.strata)

    def can_split(self, train: np.ndarray, test: np.ndarray) -> bool:
        """Whether the bags of one mask can be learned from, and those of the other tested."""
        return bool(train.any() and test.any())

    def rebalanced(self, weights: np.ndarray, train: np.ndarray) -> np.ndarray:
        """Weights with which a fold's machines best stand for those of all the bags."""
        return weights * train

    def indispensable(self, test: np.ndarray) -> np.ndarray:
        """A mask of the test bags that training cannot do without."""
        return np.zeros(len(test), bool)

    def is_enough(self, held_out: np.ndarray) -> bool:
        """Whether so many bags have been held out that no more folds are needed."""
        return bool(held_out.sum() >= ENOUGH_HELD_OUT)

    def sklearn_score(
        self, scoring: str, scores: np.ndarray, rows: np.ndarray, weights: np.ndarray | None
    ) -> float:
        """A scikit-learn score, by name, of the machines' scores for a mask of the bags.

        Only a task that has a ``sklearn_type`` is asked.
        """
        raise NotImplementedError


def with_targets(
    X: DataLike,
    y: ArrayLike | None,
    sample_weight: ArrayLike | None,
    groups: ArrayLike | None,
    needs_labels: bool = True,
) -> Collection:
    """X as a collection with these labels, bag weights and groups. None keeps its own.

    Labelled bags that have no groups are grouped by any subject that they show.
    """
    data = as_collection(read_beside_labels(X, y) if needs_labels and groups is None else X)
    labels = _checked_labels(data, y) if needs_labels else None
    table = replace(
        data.table,
        labels=labels,
        groups=data.groups if groups is None else per_bag(groups, "groups", data.table.lazy_ids),
        bag_weights=weights_of(data, sample_weight),
    )
    labelled = data.with_table(table)
    if labels is not None:
        labelled.label_names = label_names(data, y, labels.size // len(labels))
    return with_found_subjects(labelled)


def _checked_labels(data: Collection, y: ArrayLike | None) -> np.ndarray:
    """The labels y, or else the data's own, as (m,), or as (m, k) for several outputs."""
    labels = data.labels if y is None else y
    if labels is None:
        raise DataError(
            "The bags have no labels, and this requires y to be passed, but the target y is None. "
            "Pass y, or read them with label= (--label)."
        )
    return per_bag(labels, "labels", data.table.lazy_ids, wide=True)


def known_labels(data: Collection | Table) -> np.ndarray:
    """The labels of a collection that is known to have them, as ``with_targets`` ensures."""
    assert data.labels is not None
    return data.labels


def single_output(labels: np.ndarray) -> np.ndarray:
    """The labels as a vector. Several columns are refused."""
    if labels.shape[1:] not in ((), (1,)):
        raise DataError(f"This task takes one label for each bag, but y has shape {labels.shape}.")
    return labels.ravel()


def numeric_labels(labels: np.ndarray, ids: Column) -> np.ndarray:
    """The labels as float64. Text and infinities are refused."""
    if labels.dtype == object:
        raise DataError(
            f"The labels are text such as {labels.flat[0]!r}, and this task needs numbers. "
            "Convert them, or treat them as classes (SMMClassifier, or --task classification)."
        )
    is_infinite = ~np.isfinite(labels)
    if is_infinite.any():
        bag = str(ids[np.argwhere(is_infinite)[0, 0]])
        raise DataError(f"Bag {bag!r} has an infinite label. Mend it or leave the bag out.")
    return labels.astype(np.float64)


def label_names(data: Collection | Table, y: ArrayLike | None, count: int) -> list[str]:
    """The names of ``count`` label columns: y's if y is passed, or else the data's own.

    Without a distinct name for each column, they are y0, y1 and so on.
    """
    if isinstance(y, pd.Series):
        names = [y.name]
    elif y is not None:
        names = list(getattr(y, "columns", []))
    else:
        names = list(getattr(data, "label_names", None) or (data.recipe or {}).get("label") or [])
        if len(names) != count:
            names = [name.strip() for listed in names for name in listed.split(",")]
    if len(set(names)) == count and all(isinstance(name, str) for name in names):
        return names
    return [f"y{i}" for i in range(count)]


def output_names(data: Collection | Table) -> np.ndarray:
    """The names of a labelled collection's label columns."""
    count = known_labels(data).size // len(data)
    return np.array(label_names(data, None, count), dtype=object)


def weights_of(data: Collection, sample_weight: ArrayLike | None = None) -> np.ndarray:
    """Each bag's own weight, or 1, times any ``sample_weight``."""
    weights = data.bag_weights
    if weights is None:
        weights = constant(1, len(data)) if len(data) >= _MANY_BAGS else np.ones(len(data))
    if sample_weight is not None:
        weights = weights * check_weights(sample_weight, "sample_weight", data.table.lazy_ids)
    if not weights.any():
        raise DataError("Every bag has a weight of zero. At least two need a positive weight.")
    return weights


def drop_zero_weights(data: Collection) -> Collection:
    """The bags that have any weight."""
    weights = weights_of(data)
    return data if weights.all() else data[weights > 0]


def quantile_strata(values: np.ndarray) -> np.ndarray:
    """The code of each number's band, in bands of equal counts, for folds to share evenly."""
    count = np.clip(len(values) // _BAGS_PER_STRATUM, 1, _MOST_STRATA)
    return np.searchsorted(np.quantile(values, np.arange(1, count) / count), values)
