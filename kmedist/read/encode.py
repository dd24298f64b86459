"""Encoding a parsed batch as the arrays of ``Points``, by the final plan and its preprocessor."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from kmedist.data.preprocessing import Preprocessor, TextColumn, Transform
from kmedist.data.spelling import Spellings, count_words
from kmedist.read.column_plan import ColumnPlan
from kmedist.read.counts import Counts
from kmedist.read.labels import check_label_words
from kmedist.read.parse import Batch
from kmedist.read.values import as_objects, codes_of


class RowForm(NamedTuple):
    """An array's shape after the first axis, and its type."""

    shape: tuple[int, ...]
    dtype: type

    def empty(self, n_rows: int) -> np.ndarray:
        return np.empty((n_rows, *self.shape), self.dtype)


@dataclass(frozen=True)
class Encoder:
    """Makes the arrays of ``Points`` from a batch, with what only all the rows could tell."""

    plan: ColumnPlan
    # The steps that remain, since transforms are applied as rows are parsed.
    preprocessor: Preprocessor
    dtype: type
    # The columns of each batch's matrix, some of which may have been left out.
    number_names: list[str]
    # Whether any measurement has a gap.
    has_gaps: bool
    # Whether rows are moved or dropped, so that each has to say where it came from.
    traces_rows: bool
    # By label column of rows that stand alone, the spelling of each class.
    spellings: dict[str, Spellings]

    @classmethod
    def from_counts(
        cls,
        plan: ColumnPlan,
        preprocessor: Preprocessor,
        counts: Counts,
        decimal: str | None,
        earlier_classes: tuple[str, ...],
    ) -> Self:
        """Make the encoder for the rows that ``counts`` describes."""
        spellings = {}
        for name in plan.roles.label:
            if plan.bag is None and not plan.per_row[name]:
                words = count_words(counts.sample.others[name])
                spellings[name] = check_label_words(words, name, decimal, earlier_classes)
        steps = tuple(step for step in preprocessor.steps if not isinstance(step, Transform))
        return cls(
            plan,
            replace(preprocessor, steps=steps),
            dtype=np.float32 if counts.is_float32 and not plan.time else np.float64,
            number_names=counts.number_names,
            has_gaps=bool(counts.gaps(plan)),
            traces_rows=not counts.is_grouped or counts.n_rows < sum(counts.part_sizes),
            spellings=spellings,
        )

    @cached_property
    def forms(self) -> dict[str, RowForm]:
        """The form of each array that ``arrays`` gives."""
        width = len(self.preprocessor.output_columns)
        forms = {"samples": RowForm((width,), self.dtype)}
        if self.plan.errors:
            forms["covariances"] = RowForm((width,), np.float64)
        if self.plan.weight:
            forms["weights"] = RowForm((), np.float64)
        if self.traces_rows:
            forms["source_rows"] = RowForm((), np.int64)
        for name, is_number in self.plan.per_row.items():
            dtype = np.float64 if is_number else object
            forms[self.array_name(name)] = RowForm((), bool if self.plan.is_flag(name) else dtype)
        return forms

    @property
    def row_bytes(self) -> int:
        """The memory that one row takes in all the arrays."""
        forms = self.forms.values()
        return sum(math.prod(form.shape) * np.dtype(form.dtype).itemsize for form in forms)

    def array_name(self, column: str) -> str:
        """Name the array that holds a column of the plan's ``per_row``."""
        return f"kept_{list(self.plan.per_row).index(column)}"

    def arrays(self, batch: Batch, first_row: int) -> dict[str, np.ndarray]:
        """Encode a batch whose task read on from ``first_row`` of the source."""
        arrays = {"samples": self._samples(batch)}
        if self.plan.errors:
            arrays["covariances"] = self._variances(batch)
        if self.plan.weight:
            arrays["weights"] = np.array(batch.numbers[:, -1])
        if self.traces_rows:
            arrays["source_rows"] = first_row + batch.positions
        for name, is_number in self.plan.per_row.items():
            column = batch.carried[name] if is_number else as_objects(batch.text[name], blank="")
            if name in self.spellings:
                column = self.spellings[name].respell_all(column)
            arrays[self.array_name(name)] = column == 1 if self.plan.is_flag(name) else column
        return arrays

    @cached_property
    def _feature_positions(self) -> slice | list[int]:
        """Where a batch has the measurements. A slice, if they lie together, saves a copy."""
        positions = [j for j, name in enumerate(self.number_names) if name in self.plan.features]
        is_run = positions[-1] - positions[0] == len(positions) - 1
        return slice(positions[0], positions[-1] + 1) if is_run else positions

    def _number_columns(self, batch: Batch) -> dict[str, np.ndarray]:
        return dict(zip(self.number_names, batch.numbers.T, strict=True))

    def _samples(self, batch: Batch) -> np.ndarray:
        plan = self.plan
        is_widened = len(self.preprocessor.output_columns) > len(plan.features)
        if not (plan.text_features or self.has_gaps or is_widened):
            # No step would change a value, and one copy is much faster than one for each column.
            return np.ascontiguousarray(batch.numbers[:, self._feature_positions], self.dtype)
        columns: dict[str, np.ndarray | TextColumn] = dict(self._number_columns(batch))
        for name in plan.text_features:
            text = batch.text[name]
            columns[name] = TextColumn(text.dictionary.to_pylist(), codes_of(text))
        inputs = {plan.stored_name(name): columns[name] for name in plan.features}
        return self.preprocessor.apply(inputs, len(batch), self.dtype)

    def _variances(self, batch: Batch) -> np.ndarray:
        """Square the errors. A column that has none is exact."""
        columns = self._number_columns(batch)
        variances = np.zeros((len(batch), len(self.preprocessor.output_columns)))
        position = 0
        for name in self.plan.features:
            if name in self.plan.errors:
                variances[:, position] = np.square(columns[self.plan.errors[name]], dtype=float)
            position += len(self.preprocessor.outputs_of(self.plan.stored_name(name)))
        return variances
