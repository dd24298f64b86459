"""Labels and weights, checked for classification."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from kmedist.data import Collection
from kmedist.data.table import check_weights, per_bag
from kmedist.errors import DataError, listing
from kmedist.solvers.problem import HingeProblem


def labels_of(data: Collection, y: Any) -> np.ndarray:
    if y is None and data.labels is None:
        raise DataError("The bags have no labels. Pass y, or read them with label= (--label).")
    labels = per_bag(data.labels if y is None else y, "labels", data.ids, wide=True)
    if labels.shape[1:] not in ((), (1,)):
        raise DataError(f"A classifier takes one label for each bag, but y has shape {labels.shape}.")
    return labels.ravel()


def weights_of(data: Collection, sample_weight: Any) -> np.ndarray:
    weights = np.ones(len(data)) if data.bag_weights is None else data.bag_weights
    if sample_weight is not None:
        weights = weights * check_weights(sample_weight, "sample_weight", data.ids)
    if not weights.any():
        raise DataError("Every bag has a weight of zero. At least two need a positive weight.")
    return weights


@dataclass(frozen=True, eq=False)
class Classes:
    """``codes`` index ``names``, which are sorted."""

    names: np.ndarray
    codes: np.ndarray

    @classmethod
    def of(cls, labels: np.ndarray, ids: np.ndarray) -> Self:
        if labels.dtype.kind == "f" and (fractional := ~np.isfinite(labels) | (labels != np.round(labels))).any():
            raise DataError(
                f"The labels look continuous: bag {str(ids[fractional][0])!r} has {labels[fractional][0]}. "
                "A classifier needs classes; if these are classes, give them as text."
            )
        names, codes = np.unique(labels, return_inverse=True)
        if len(names) < 2:
            raise DataError(
                f"There is only one class, {listing(names)}, among the bags that have any weight. "
                "A classifier needs at least two classes: check the label column."
            )
        return cls(names, codes)

    @property
    def scored(self) -> range:
        """The classes that get a machine of their own: the second of two, or else each against the rest."""
        return range(1, 2) if len(self.names) == 2 else range(len(self.names))

    def problems(self, costs: np.ndarray) -> list[HingeProblem]:
        return [HingeProblem(np.where(self.codes == code, 1.0, -1.0), costs) for code in self.scored]
