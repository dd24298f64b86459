"""The fitted steps that turn the columns of a file into the numbers that kernels take.

Each step acts on one column, though ``lognorm`` also looks at the row's total. A ``Preprocessor``
holds the steps of all the columns, and applies them to a block of rows with NumPy alone.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from kmedist.data.alignment import Alignment
from kmedist.data.spelling import Spellings, canonical_word, word_codes
from kmedist.data.timing import Timing
from kmedist.errors import OptionError, listing, warn

# Fills a gap that has to be found again. Float32 holds it exactly, and no measurement has it.
GAP = -(2.0**100)
# Text with up to so many values is plainly a set of categories. With more, it may be an id.
MAX_PLAIN_CATEGORIES = 20
# The category that takes a column's rare values.
POOLED = "(other)"
# The text column that says which of several tables a row is from.
TABLE = "<table>"

# The total that ``lognorm`` gives each row, unless another is named.
_USUAL_TOTAL = 10_000
# Whether values are normalised already is judged on the first rows, if they are so many.
_JUDGED_ROWS = 8
_AS_BOOLEANS = {"0": "false", "1": "true"}
DAYS_IN_CYCLE = {"day": 1.0, "week": 7.0, "year": 365.2425}


@dataclass(frozen=True, eq=False)
class TextColumn:
    """A column of text, in which row i holds ``words[codes[i]]``. A code of −1 is a gap."""

    words: Sequence[str]
    codes: np.ndarray


ColumnValues: TypeAlias = np.ndarray | TextColumn


@dataclass(frozen=True)
class Step(ABC):
    """Something that is done to every value of the named column."""

    column: str

    def outputs(self, inputs: tuple[str, ...]) -> tuple[str, ...]:
        """Name the columns that this step gives, from the names of those that it is given."""
        return inputs

    @abstractmethod
    def apply(self, values: ColumnValues) -> np.ndarray:
        """Compute the new values of n rows, with shape (n,) or (n, output columns)."""


@dataclass(frozen=True)
class Transform(Step):
    """log(1 + x), arcsinh(x / cofactor), or lognorm: log(1 + total · x / the row's sum).

    ``function`` is as ``check_transform`` spells it. One column does not show a row's sum, so
    ``transform_columns`` does the scaling, and ``apply`` and ``invert`` deal in scaled counts.
    """

    function: str

    def apply(self, values: ColumnValues) -> np.ndarray:
        """Transform values. One outside the domain becomes infinite, so that it is no gap."""
        assert isinstance(values, np.ndarray)
        if self.function.startswith("arcsinh"):
            return np.arcsinh(values / self._argument)
        with np.errstate(divide="ignore"):
            return np.log1p(np.maximum(values, -1))

    def invert(self, values: np.ndarray) -> np.ndarray:
        """Return transformed values to the units of their files."""
        if self.function.startswith("arcsinh"):
            return np.sinh(values) * self._argument
        return np.expm1(values)

    @property
    def total(self) -> float | None:
        """The sum to which each row is scaled first, or None if rows are not scaled."""
        return self._argument if self.function.startswith("lognorm") else None

    @property
    def _argument(self) -> float:
        return float(self.function.partition(":")[2])


def transform_columns(matrix: np.ndarray, transforms: Mapping[int, Transform]) -> np.ndarray:
    """Transform the columns at some positions of an (n, d) matrix of floats, in a copy.

    The columns that have the same ``lognorm`` make up a row's sum together.

    >>> steps = {j: Transform(name, "lognorm:100") for j, name in enumerate("ab")}
    >>> np.expm1(transform_columns(np.array([[1.0, 3.0], [0.0, 0.0]]), steps)).round().tolist()
    [[25.0, 75.0], [0.0, 0.0]]
    """
    transformed = matrix.copy(order="K")
    for transform, positions in by_function(transforms):
        columns = slice(None) if len(positions) == matrix.shape[1] else positions
        values = matrix[:, columns]
        if transform.total is not None:
            values = _scaled_to(transform.total, values)
        transformed[:, columns] = transform.apply(values)
    return transformed


def seem_normalised(matrix: np.ndarray, transforms: Mapping[int, Transform]) -> bool:
    """Say whether the columns that are to get ``lognorm`` have had it, or the like of it.

    They have if they are no whole numbers, and undoing log1p gives every row the same total.
    """
    columns = [j for j, transform in transforms.items() if transform.total is not None]
    rows = np.nan_to_num(matrix[:_JUDGED_ROWS, columns]).astype(np.float64)
    if len(rows) < _JUDGED_ROWS or (rows == rows.round()).all() or not np.ptp(rows, axis=0).any():
        return False
    with np.errstate(over="ignore", invalid="ignore"):
        totals = np.expm1(rows).sum(axis=1)
        # Small fractions with one sum, such as shares, have nearly one total too.
        return bool(rows.max() > 1 and np.ptp(totals) < 1e-3 * totals.min())


def by_function(transforms: Mapping[int, Transform]) -> list[tuple[Transform, list[int]]]:
    """Gather the positions that have each function, with the first one's transform."""
    positions: dict[str, list[int]] = {}
    for position, transform in transforms.items():
        positions.setdefault(transform.function, []).append(position)
    return [(transforms[own[0]], own) for own in positions.values()]


def _scaled_to(total: float, counts: np.ndarray) -> np.ndarray:
    """Scale each row to a total. Gaps add nothing, and a row of zeros stays as it is.

    A negative count becomes −∞, which is outside the domain of every transform.
    """
    sums = np.where((counts > 0) & (counts < np.inf), counts, 0).sum(axis=1, dtype=np.float64)
    scaled = counts / np.where(sums > 0, sums, 1).astype(counts.dtype)[:, None]
    scaled *= total
    scaled[counts < 0] = -np.inf
    return scaled


def check_transform(text: str) -> str:
    """Spell a transform that a user named with its number, as in ``arcsinh:1``, or refuse it."""
    name, _, argument = text.lower().replace(" ", "").partition(":")
    if name == "log1p" and not argument:
        return name
    name = "arcsinh" if name == "asinh" else name
    try:
        number = float(argument or (_USUAL_TOTAL if name == "lognorm" else 1))
    except ValueError:
        number = math.nan
    if name in ("arcsinh", "lognorm") and 0 < number < math.inf:
        return f"{name}:{number!r}".removesuffix(".0")
    raise OptionError(
        "A transform is log1p, lognorm (log1p of counts per 10,000 of the row's total), or arcsinh "
        f"with a positive cofactor as in arcsinh:5, not {text!r}."
    )


@dataclass(frozen=True)
class Calendar(Step):
    """Keeps days since 1970, and adds the sine and cosine of the time of day, week and year.

    A gap has 0 for all the sines and cosines.
    """

    def outputs(self, inputs: tuple[str, ...]) -> tuple[str, ...]:
        waves = [f"{cycle} {wave}" for cycle in DAYS_IN_CYCLE for wave in ("sin", "cos")]
        return (self.column, *(f"{self.column} {wave}" for wave in waves))

    def apply(self, values: ColumnValues) -> np.ndarray:
        assert isinstance(values, np.ndarray)
        angles = [2 * np.pi * (values % days) / days for days in DAYS_IN_CYCLE.values()]
        waves = [np.nan_to_num(wave(angle)) for angle in angles for wave in (np.sin, np.cos)]
        return np.column_stack([values, *waves])


@dataclass(frozen=True)
class Indicate(Step):
    """Adds a missing-value indicator: a column that is 1 where this one has a gap."""

    def outputs(self, inputs: tuple[str, ...]) -> tuple[str, ...]:
        return (*inputs, f"{self.column} is missing")

    def apply(self, values: ColumnValues) -> np.ndarray:
        assert isinstance(values, np.ndarray)
        return np.column_stack([values, np.isnan(values if values.ndim == 1 else values[:, 0])])


@dataclass(frozen=True)
class Impute(Step):
    """Fills gaps with the column's mean, which is taken after any transform.

    ``n_filled`` counts the gaps that it filled in the data that carries it, or is None if they were
    not counted.
    """

    mean: float
    n_filled: int | None = 0

    def apply(self, values: ColumnValues) -> np.ndarray:
        assert isinstance(values, np.ndarray)
        return np.where(np.isnan(values), self.mean, values)


@dataclass(frozen=True)
class OneHot(Step):
    """Gives each category a column of 0 and 1. A gap has 0 in all of them.

    So has a word that is no category, unless ``is_pooled``: then the last category takes it.
    """

    categories: tuple[str, ...]
    is_pooled: bool = False

    @classmethod
    def pooling(cls, column: str, common: Sequence[str]) -> Self:
        """Make a step that keeps the ``common`` words apart, and pools all the others."""
        return cls(column, (*(word for word in common if word != POOLED), POOLED), is_pooled=True)

    def outputs(self, inputs: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(f"{self.column}={category}" for category in self.categories)

    def apply(self, values: ColumnValues) -> np.ndarray:
        assert isinstance(values, TextColumn)
        # The last entry is the one that a gap's code picks.
        positions = np.array([*self.positions(values.words), -1])[values.codes]
        rows = np.flatnonzero(positions >= 0)
        indicators = np.zeros((len(positions), len(self.categories)), bool)
        indicators[rows, positions[rows]] = True
        return indicators

    def positions(self, words: Iterable[str]) -> list[int]:
        """Find each word's position among the categories, which is −1 if it has none."""
        known = {category: i for i, category in enumerate(self.categories)}
        otherwise = len(self.categories) - 1 if self.is_pooled else -1
        return [known.get(self.respell(word), otherwise) for word in words]

    def respell(self, word: str) -> str:
        """Spell a word as the categories do, whatever its case and spacing.

        Where the categories are true and false, so are 1 and 0.
        """
        word = canonical_word(word)
        if self._is_boolean:
            return _AS_BOOLEANS.get(word, word)
        return self._spellings.respell(word)

    @cached_property
    def _is_boolean(self) -> bool:
        return bool(self.categories) and set(self.categories) <= {"false", "true"}

    @cached_property
    def _spellings(self) -> Spellings:
        return Spellings.from_counts({}, known=self.categories)

    def warn_of_unseen(self, words: Iterable[str]) -> None:
        """Warn if new data has words that fall into no category."""
        if self.is_pooled:
            return
        unseen = set(map(self.respell, words)) - set(self.categories)
        if unseen:
            warn(
                "unseen-category",
                f"Column {self.column!r} has {listing(sorted(unseen))}, which the earlier data "
                "lacked. Such rows count as having none of its values.",
            )


@dataclass(frozen=True)
class Code(Step):
    """Replaces each word by its hash, and a gap by ``GAP``, so that a log of events loses none.

    ``words`` are the commonest, by which categories get their names back.
    """

    words: tuple[str, ...] = field(default=(), compare=False)

    def apply(self, values: ColumnValues) -> np.ndarray:
        assert isinstance(values, TextColumn)
        return np.append(word_codes(values.words), GAP)[values.codes]


def warn_of_new_gaps(columns: Sequence[str]) -> None:
    """Warn that new data has gaps in these columns, where the earlier data had none."""
    if columns:
        warn(
            "unseen-category",
            f"Column {listing(columns)} has gaps, which the earlier data lacked. A missing number "
            "counts as the earlier mean, and missing text as none of its values.",
        )


def root_mean_square(values: np.ndarray) -> float:
    """Compute the root mean square of the finite values, or 0 if there are none."""
    finite = values[np.isfinite(values)]
    return float(np.sqrt(np.mean(np.square(finite)))) if len(finite) else 0.0


StepType = TypeVar("StepType", bound=Step)
_STEP_ORDER = (Transform, Calendar, Indicate, Impute, OneHot, Code)


@dataclass(frozen=True)
class ColumnFindings:
    """What reading showed of the columns. It changes no value, but guides conversions."""

    # The columns that are no measurements, which other data loses when it is converted.
    set_aside: frozenset[str] = frozenset()
    # The root mean square of each transformed column, by which raw arrays can be recognised.
    magnitudes: Mapping[str, float] = field(default_factory=dict)
    # The measurements with one value in each bag, each with that value if all the bags share it.
    constant: Mapping[str, float | str | None] = field(default_factory=dict)
    # The measurements that hold nothing but gaps, and so could be numbers or text.
    empty: frozenset[str] = frozenset()
    # The pooled text columns that the user did not ask for by name.
    pooled_unasked: frozenset[str] = frozenset()
    # The measurements that had gaps, or None if the reading did not mark gaps.
    with_gaps: frozenset[str] | None = None
    # The earlier data's measurements that this data lacked, and that were filled in.
    lacking: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Preprocessor:
    """Turns named input columns into a matrix. A column's steps run in the order of ``steps``.

    ``weight`` names the column that weighed the points, if one did. It is no input column, but
    weighted data cannot be compared with unweighted data. The same goes for ``is_compensated``.
    Events have a ``timing``. ``tables`` has the columns of each table, if rows come from several.
    An ``alignment`` of batches comes after all the steps.

    >>> steps = (Impute("age", 40), OneHot("sex", ("f", "m")))
    >>> fitted = Preprocessor(("age", "sex"), steps)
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
    findings: ColumnFindings = field(default=ColumnFindings(), compare=False, repr=False)
    timing: Timing | None = None
    tables: Mapping[str, list[str]] = field(default_factory=dict)
    alignment: Alignment | None = None

    def steps_of(self, kind: type[StepType]) -> dict[str, StepType]:
        """Return the steps of one kind, by column."""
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
        """The text columns whose last category takes all the rare values."""
        return [column for column, step in self.steps_of(OneHot).items() if step.is_pooled]

    @cached_property
    def event_columns(self) -> tuple[list[str], list[str]]:
        """The columns of numbers and those of text, apart from the time and the table."""
        assert self.timing is not None
        names = [name for name in self.columns if name not in (self.timing.column, TABLE)]
        texts = self.steps_of(OneHot)
        return [name for name in names if name not in texts], [
            name for name in names if name in texts
        ]

    @property
    def set_aside(self) -> frozenset[str]:
        return self.findings.set_aside

    @property
    def magnitudes(self) -> Mapping[str, float]:
        return self.findings.magnitudes

    @cached_property
    def _steps_by_column(self) -> dict[str, list[Step]]:
        steps: dict[str, list[Step]] = {}
        for step in self.steps:
            steps.setdefault(step.column, []).append(step)
        return steps

    def outputs_of(self, column: str) -> tuple[str, ...]:
        """Name the output columns that one input column becomes."""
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
        """Compute the (n_rows, output columns) matrix from the values of each input column."""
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

    def finds_raw(self, rows: np.ndarray, names: Sequence[str]) -> bool:
        """Say whether some rows, whose columns have these names, seem not to be transformed.

        They do if transforming brings their root mean squares nearer to ``magnitudes``. A second
        ``lognorm`` hardly changes those, but what it gives is bounded, and no whole number.
        """
        transforms = self.steps_of(Transform)
        totals = {j: transforms[name].total for j, name in enumerate(names) if name in transforms}
        scaled = {j: total for j, total in totals.items() if total is not None}
        if scaled:
            counts = rows[:, list(scaled)]
            is_large = counts.max() > 1.001 * math.log1p(max(scaled.values()))
            return bool(is_large or (counts == counts.round()).all())
        gain = 0.0
        for j, name in enumerate(names):
            magnitude = self.magnitudes.get(name)
            if not magnitude or name not in transforms:
                continue
            values = rows[:, j].astype(np.float64)
            given = root_mean_square(values)
            transformed = root_mean_square(transforms[name].apply(values))
            if given and transformed:
                gain += abs(np.log(given / magnitude)) - abs(np.log(transformed / magnitude))
        return bool(gain > 0)

    def with_steps(self, replacements: Iterable[Step]) -> Self:
        """Make a copy with these steps in the place of those of the same kind and column."""
        by_place = {(type(step), step.column): step for step in replacements}
        steps = tuple(by_place.get((type(step), step.column), step) for step in self.steps)
        return replace(self, steps=steps)

    def without(self, names: Collection[str]) -> Self:
        """Make a copy that has set these columns aside."""
        return replace(
            self,
            columns=tuple(name for name in self.columns if name not in names),
            steps=tuple(step for step in self.steps if step.column not in names),
            findings=replace(self.findings, set_aside=self.findings.set_aside.union(names)),
        )

    def with_columns_of(self, other: "Preprocessor", names: Collection[str]) -> Self:
        """Make a copy that also has these columns of the other, which it lacked, and their steps.

        Raw data stays raw: it gains no transform.
        """
        steps = [step for step in other.steps if step.column in names]
        if not self.transforms:
            steps = [step for step in steps if not isinstance(step, Transform)]
        columns = (*self.columns, *(name for name in other.columns if name in names))
        findings = replace(self.findings, lacking=self.findings.lacking.union(names))
        widened = replace(self, columns=columns, findings=findings)
        return widened.with_ordered([*self.steps, *steps])

    def with_transforms_of(self, other: "Preprocessor") -> Self:
        """Make a copy with the other's transforms, unless this has any of its own."""
        if self.transforms:
            return self
        return replace(self, steps=(*other.steps_of(Transform).values(), *self.steps))

    def with_indicators(self, columns: Iterable[str]) -> Self:
        """Make a copy that marks the gaps of these columns, and of no others."""
        steps = [step for step in self.steps if not isinstance(step, Indicate)]
        steps += map(Indicate, columns)
        return self.with_ordered(steps)

    def with_empty_text_of(self, other: "Preprocessor") -> Self:
        """Make a copy whose empty columns are one-hot encoded, where the other's are."""
        encodings = other.steps_of(OneHot)
        names = self.findings.empty.intersection(encodings, self.means)
        if not names:
            return self
        steps = [step for step in self.steps if step.column not in names]
        return self.with_ordered([*steps, *(encodings[name] for name in sorted(names))])

    def with_ordered(self, steps: list[Step]) -> Self:
        ordered = sorted(steps, key=lambda step: _STEP_ORDER.index(type(step)))
        return replace(self, steps=tuple(ordered))

    def lacks_categories_of(self, other: "Preprocessor") -> bool:
        """Say whether a text column of both has a category in the other that it lacks here."""
        other_categories = other.categories
        return any(
            set(other_categories.get(column, ())) - set(categories)
            for column, categories in self.categories.items()
        )

    def idle_beside(self, other: "Preprocessor") -> frozenset[str]:
        """Name the columns that this must lose before the other's data can be converted to it.

        The other has set them aside, or has pooled their rare values unasked and in another way.
        """
        own = self.categories
        theirs = other.categories
        pooled = [
            name for name in other.findings.pooled_unasked if own.get(name) != theirs.get(name)
        ]
        return other.findings.set_aside.union(pooled).intersection(self.columns)

    def widened(self, other: "Preprocessor") -> Self:
        """Make what this sample needs to be compared with another, when neither is the reference.

        It gains the other's categories and marks of gaps, and its transforms if it has none. Gaps
        are filled halfway between the two means, since two fillings would tell the samples apart.
        It loses the columns that ``_incomparable`` names.
        """
        other_means = other.means
        other_categories = other.categories
        pooled = {*self.pooled, *other.pooled}
        replacements: list[Step] = []
        for column, impute in self.steps_of(Impute).items():
            halfway = (impute.mean + other_means.get(column, impute.mean)) / 2
            replacements.append(replace(impute, mean=halfway))
        for column, categories in self.categories.items():
            theirs = other_categories.get(column, categories)
            if set(theirs) != set(categories) and column not in pooled:
                replacements.append(OneHot(column, _united_categories(categories, theirs)))
        widened = self.with_steps(replacements).with_transforms_of(other).with_empty_text_of(other)
        lost = self._incomparable(other)
        if set(self.columns) - lost:
            widened = widened.without(lost)
        indicated = self.steps_of(Indicate) | other.steps_of(Indicate)
        if not indicated:
            return widened
        return widened.with_indicators(name for name in widened.means if name in indicated)

    def _incomparable(self, other: "Preprocessor") -> frozenset[str]:
        """Name the columns that would only mislead a comparison of two samples."""
        own = self.findings
        theirs = other.findings
        # One value throughout each sample, but not the same one, merely names the samples.
        sample_names = [
            name
            for name, value in own.constant.items()
            if theirs.constant.get(name, value) != value
        ]
        # The values that were picked as one sample's commonest are rarer in any other sample.
        pooled = own.pooled_unasked | theirs.pooled_unasked
        return theirs.set_aside.union(sample_names, pooled, own.empty & theirs.empty)


def _united_categories(first: Sequence[str], second: Sequence[str]) -> tuple[str, ...]:
    """Sort the categories of two samples together, with one spelling for each."""
    words = sorted({*first, *second})
    spellings = Spellings.from_counts(dict.fromkeys(words, 1))
    return tuple(sorted(set(map(spellings.respell, words))))
