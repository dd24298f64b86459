"""Labels as classes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from kmedist.errors import DataError, OptionError, check_positive, listing
from kmedist.solvers.problem import Problem
from kmedist.tasks.targets import Targets, Units, single_output

_ENOUGH_OF_A_CLASS = 100


@dataclass(eq=False)
class Classes(Targets):
    """``codes`` index ``names``, which are sorted. ``emphasis`` is each bag's class weight."""

    names: np.ndarray
    codes: np.ndarray
    loss: str = "hinge"
    emphasis: Any = 1.0

    def __post_init__(self) -> None:
        self.strata, self.units = self.codes, Units.plain(len(self.scored))

    @classmethod
    def of(cls, labels: np.ndarray, ids: np.ndarray) -> Self:
        labels = single_output(labels)
        if (
            labels.dtype.kind == "f"
            and (fractional := ~np.isfinite(labels) | (labels != np.round(labels))).any()
        ):
            raise DataError(
                f"The labels look continuous: bag {str(ids[fractional][0])!r} has {labels[fractional][0]}. "
                "A classifier needs classes: give them as text, or use SMMRegressor (--task regression)."
            )
        names, codes = np.unique(labels, return_inverse=True)
        if len(names) < 2:
            raise DataError(
                f"There is only one class, {listing(names)}, among the bags that have any weight. "
                "A classifier needs at least two classes: check the label column."
            )
        return cls(names, codes)

    def weighted(self, class_weight: Any, weights: np.ndarray, loss: str) -> Self:
        factors = np.ones(len(self.names))
        if isinstance(class_weight, Mapping):
            for name, factor in class_weight.items():
                factors[class_position(self.names, name, "class_weight")] = check_positive(
                    "A class weight", factor
                )
        elif isinstance(class_weight, str) and class_weight == "balanced":
            factors = weights.sum() / len(factors) / np.bincount(self.codes, weights)
        elif class_weight is not None:
            raise OptionError(
                f"class_weight is None, 'balanced' or {{class: weight}}, not {class_weight!r}."
            )
        return replace(self, loss=loss, emphasis=factors[self.codes])

    @property
    def scored(self) -> range:
        """The classes that get a machine of their own: the second of two, or else each against the rest."""
        return range(1, 2) if len(self.names) == 2 else range(len(self.names))

    def problems(self, weights: np.ndarray) -> list[Problem]:
        costs, margin = weights * self.emphasis, float(self.loss != "logistic")
        return [
            Problem(np.where(self.codes == code, 1.0, -1.0), costs, margin, self.loss)
            for code in self.scored
        ]

    def can_split(self, train: np.ndarray, test: np.ndarray) -> bool:
        return bool(test.any()) and len(np.unique(self.codes[train])) == len(self.names)

    def rebalanced(self, weights: np.ndarray, train: np.ndarray) -> np.ndarray:
        """Each class keeps its share. Otherwise a small class's machine scores low just when its bag is held out."""
        kept = weights * train
        if len(self.names) == 2:
            return kept
        factors = np.bincount(self.codes, weights) / np.bincount(self.codes, kept)
        return kept * factors[self.codes] * kept.sum() / weights.sum()

    def indispensable(self, test: np.ndarray) -> np.ndarray:
        return ~np.isin(self.codes, self.codes[~test])

    def is_enough(self, held_out: np.ndarray) -> bool:
        counts = np.bincount(self.codes[held_out], minlength=len(self.names))
        return super().is_enough(held_out) and counts.min() >= _ENOUGH_OF_A_CLASS


def class_position(names: np.ndarray, wanted: Any, role: str) -> int:
    """A command gives every class as text."""
    for position, name in enumerate(names.tolist()):
        if name == wanted or str(name) == str(wanted):
            return position
    raise OptionError(
        f"{role} names {wanted!r}, which is not one of the classes, {listing(names)}."
    )


def positive_class(names: np.ndarray, wanted: Any) -> Any:
    """Of two classes, the one that high scores should point to. With more, None."""
    if wanted is None:
        return names.tolist()[1] if len(names) == 2 else None
    if len(names) != 2:
        raise OptionError(
            f"A positive class applies to two classes only, and there are {len(names)}. Leave it out."
        )
    return names.tolist()[class_position(names, wanted, "The positive class")]
