"""All the fitted steps between the columns of a file and the columns that a kernel sees."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from kmedist.data.preprocessing.steps import (
    Calendar,
    ColumnValues,
    Impute,
    Indicate,
    OneHot,
    Step,
    Transform,
)

StepType = TypeVar("StepType", bound=Step)
_ORDER = (Transform, Calendar, Indicate, Impute, OneHot)


def root_mean_square(values: np.ndarray) -> float:
    """Give the root mean square of the finite values, or 0 if there are none."""
    finite = values[np.isfinite(values)]
    return float(np.sqrt(np.mean(np.square(finite)))) if len(finite) else 0.0


@dataclass(frozen=True)
class Preprocessor:
    """Turns named input columns into a matrix. A column's steps run in the order of ``steps``.

    ``weight`` names the column that weighed the points, if one did. It is no input column, but
    data that is weighed cannot be compared with data that is not. Nor can data that
    ``is_compensated``.

    >>> from kmedist.data.preprocessing import TextColumn
    >>> fitted = Preprocessor.of(["age", "sex"], means={"age": 40}, categories={"sex": ["f", "m"]})
    >>> fitted.output_columns
    ('age', 'sex=f', 'sex=m')
    >>> inputs = {"age": np.array([30, np.nan]), "sex": TextColumn(["m"], np.array([0, -1]))}
    >>> fitted.apply(inputs, n_rows=2, dtype=float).tolist()
    [[30.0, 0.0, 1.0], [40.0, 0.0, 0.0]]
    """

    columns: tuple[str, ...]
    steps: tuple[Step, ...] = ()
    weight: str | None = None
    is_compensated: bool = False
    # The columns that were found to be no measurements, which other data loses when converted.
    set_aside: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    # The root mean square of each transformed column, by which raw arrays can be told.
    magnitudes: Mapping[str, float] = field(default_factory=dict, compare=False, repr=False)
    # The columns with one value in each bag, each with any that all the bags share.
    constant: Mapping[str, float | str | None] = field(
        default_factory=dict, compare=False, repr=False
    )

    @classmethod
    def of(
        cls,
        columns: Iterable[str],
        *,
        transforms: Mapping[str, str] | None = None,
        means: Mapping[str, float] | None = None,
        categories: Mapping[str, Sequence[str]] | None = None,
        n_filled: Mapping[str, int | None] | None = None,
        dates: Collection[str] = (),
        indicated: Collection[str] = (),
        pooled: Collection[str] = (),
        weight: str | None = None,
        is_compensated: bool = False,
    ) -> Self:
        """Make the steps from their fitted values, each by column."""
        n_filled = n_filled or {}
        steps: list[Step] = []
        for column, function in (transforms or {}).items():
            steps.append(Transform(column, function))
        steps += map(Calendar, dates)
        steps += map(Indicate, indicated)
        for column, mean in (means or {}).items():
            steps.append(Impute(column, mean, n_filled.get(column, 0)))
        for column, words in (categories or {}).items():
            steps.append(OneHot(column, tuple(words), column in pooled))
        return cls(tuple(columns), tuple(steps), weight, is_compensated)

    def steps_of(self, kind: type[StepType]) -> dict[str, StepType]:
        """The steps of one kind, by column."""
        return {step.column: step for step in self.steps if isinstance(step, kind)}

    @property
    def transforms(self) -> dict[str, str]:
        return {column: step.function for column, step in self.steps_of(Transform).items()}

    @property
    def means(self) -> dict[str, float]:
        return {column: step.mean for column, step in self.steps_of(Impute).items()}

    @property
    def categories(self) -> dict[str, list[str]]:
        return {column: list(step.categories) for column, step in self.steps_of(OneHot).items()}

    @property
    def pooled(self) -> list[str]:
        return [column for column, step in self.steps_of(OneHot).items() if step.is_pooled]

    @cached_property
    def _steps_by_column(self) -> dict[str, list[Step]]:
        steps: dict[str, list[Step]] = {}
        for step in self.steps:
            steps.setdefault(step.column, []).append(step)
        return steps

    def outputs_of(self, column: str) -> tuple[str, ...]:
        """The names of the output columns that one input column becomes."""
        names: tuple[str, ...] = (column,)
        for step in self._steps_by_column.get(column, ()):
            names = step.outputs(names)
        return names

    @cached_property
    def output_columns(self) -> tuple[str, ...]:
        return tuple(name for column in self.columns for name in self.outputs_of(column))

    def apply(
        self, inputs: Mapping[str, ColumnValues], n_rows: int, dtype: DTypeLike
    ) -> np.ndarray:
        """The (n_rows, output columns) matrix for the values of each input column."""
        matrix = np.empty((n_rows, len(self.output_columns)), dtype)
        start = 0
        for column in self.columns:
            values = inputs[column]
            for step in self._steps_by_column.get(column, ()):
                values = step.apply(values)
            assert isinstance(values, np.ndarray)
            width = len(self.outputs_of(column))
            matrix[:, start : start + width] = values.reshape(n_rows, width)
            start += width
        return matrix

    def with_steps(self, replacements: Iterable[Step]) -> Self:
        """A copy with these steps in the place of those of the same kind and column."""
        by_place = {(type(step), step.column): step for step in replacements}
        steps = tuple(by_place.get((type(step), step.column), step) for step in self.steps)
        return replace(self, steps=steps)

    def finds_raw(self, rows: np.ndarray) -> bool:
        """Say whether rows of the output columns are nearer to ``magnitudes`` once transformed."""
        transforms = self.steps_of(Transform)
        gain = 0.0
        for j, name in enumerate(self.output_columns):
            magnitude = self.magnitudes.get(name)
            if not magnitude or name not in transforms:
                continue
            values = rows[:, j].astype(np.float64)
            given = root_mean_square(values)
            transformed = root_mean_square(transforms[name].apply(values))
            if given and transformed:
                gain += abs(np.log(given / magnitude)) - abs(np.log(transformed / magnitude))
        return bool(gain > 0)

    def without(self, names: frozenset[str]) -> Self:
        """Make a copy that has set these columns aside."""
        return replace(
            self,
            columns=tuple(name for name in self.columns if name not in names),
            steps=tuple(step for step in self.steps if step.column not in names),
            set_aside=self.set_aside | names,
        )

    def with_transforms_of(self, other: "Preprocessor") -> Self:
        """A copy with the other's transforms, unless this has any of its own."""
        if self.transforms:
            return self
        return replace(self, steps=(*other.steps_of(Transform).values(), *self.steps))

    def with_indicators(self, columns: Iterable[str]) -> Self:
        """A copy that marks the gaps of these columns, and of no others."""
        steps = [step for step in self.steps if not isinstance(step, Indicate)]
        steps += map(Indicate, columns)
        return replace(self, steps=tuple(sorted(steps, key=lambda step: _ORDER.index(type(step)))))

    def lacks_categories_of(self, other: "Preprocessor") -> bool:
        """Whether a text column of both has a category in the other that it lacks here."""
        other_categories = other.categories
        return any(
            set(other_categories.get(column, ())) - set(categories)
            for column, categories in self.categories.items()
        )

    def widened(self, other: "Preprocessor") -> Self:
        """What this sample needs to be compared with another, when neither is the reference.

        It gains the other's categories and marks of gaps, and its transforms if it has none. Gaps
        are filled halfway between the two means, since two fillings would tell the samples apart.
        It loses the columns that are no measurements in the other, or in the two together.
        """
        other_means = other.means
        other_categories = other.categories
        replacements: list[Step] = []
        for column, impute in self.steps_of(Impute).items():
            halfway = (impute.mean + other_means.get(column, impute.mean)) / 2
            replacements.append(replace(impute, mean=halfway))
        for column, categories in self.categories.items():
            theirs = other_categories.get(column, categories)
            if set(theirs) != set(categories) and column not in (*self.pooled, *other.pooled):
                replacements.append(OneHot(column, tuple(sorted({*categories, *theirs}))))
        widened = self.with_steps(replacements).with_transforms_of(other)
        facts = {
            name
            for name, value in self.constant.items()
            if other.constant.get(name, value) != value
        }
        if set(self.columns) - other.set_aside - facts:
            widened = widened.without(other.set_aside | facts)
        indicated = self.steps_of(Indicate) | other.steps_of(Indicate)
        if not indicated:
            return widened
        return widened.with_indicators(name for name in widened.means if name in indicated)
