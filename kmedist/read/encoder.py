"""From a parsed batch to the arrays of points, by a preprocessor that is fitted to the survey."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from kmedist.data.preprocessing import Preprocessor, TextColumn
from kmedist.data.spelling import Spellings, count_words
from kmedist.read.batches import Batch
from kmedist.read.catalog import Catalog
from kmedist.read.cells import as_objects, codes_of
from kmedist.read.fitting import category_of, fit_preprocessor
from kmedist.read.labels import check_label_words
from kmedist.read.layout import Layout
from kmedist.read.options import ReadOptions
from kmedist.read.survey import Survey


class RowForm(NamedTuple):
    """An array's shape after the first axis, and its type."""

    shape: tuple[int, ...]
    dtype: type

    def empty(self, n_rows: int) -> np.ndarray:
        return np.empty((n_rows, *self.shape), self.dtype)


@dataclass(frozen=True)
class BatchEncoder:
    """Makes the arrays of ``Points`` from a batch, with what only all the rows could tell."""

    layout: Layout
    # It fills gaps and encodes text. The layout's transforms were applied as rows were parsed.
    preprocessor: Preprocessor
    dtype: type
    # Whether rows are moved or dropped, so that each has to say where it came from.
    traces_rows: bool
    # The columns of each batch's matrix, some of which may have been set aside.
    number_names: list[str]
    # By label column of rows that stand alone, the spelling of each class.
    spellings: dict[str, Spellings]

    @classmethod
    def fit(cls, layout: Layout, survey: Survey, catalog: Catalog, options: ReadOptions) -> Self:
        """The encoder for the rows of a survey."""
        is_float32 = all(outline.is_float32 for outline in survey.outlines)
        spellings = {}
        for name in layout.roles["label"]:
            if layout.bag is None and not layout.per_row[name]:
                labels = survey.sample.others[name]
                spellings[name] = check_label_words(
                    count_words(labels), name, catalog.decimal, options.earlier_classes
                )
        return cls(
            layout,
            fit_preprocessor(layout, survey, catalog, options),
            dtype=np.float32 if is_float32 else np.float64,
            traces_rows=not survey.is_grouped or survey.n_rows < survey.n_source_rows,
            number_names=survey.number_names,
            spellings=spellings,
        )

    def forms(self) -> dict[str, RowForm]:
        """The form of each array that ``arrays`` gives."""
        width = len(self.preprocessor.output_columns)
        forms = {"samples": RowForm((width,), self.dtype)}
        if self.layout.errors:
            forms["covariances"] = RowForm((width,), np.float64)
        if self.layout.weight:
            forms["weights"] = RowForm((), np.float64)
        if self.traces_rows:
            forms["source_rows"] = RowForm((), np.int64)
        for name, is_number in self.layout.per_row.items():
            dtype = np.float64 if is_number else object
            forms[self.array_name(name)] = RowForm((), bool if self.layout.is_flag(name) else dtype)
        return forms

    def array_name(self, column: str) -> str:
        """The name of the array that holds a column of ``Layout.per_row``."""
        return f"kept_{list(self.layout.per_row).index(column)}"

    def arrays(self, batch: Batch, first_row: int) -> dict[str, np.ndarray]:
        """The arrays of a batch that has ``first_row`` rows, dropped or not, before it."""
        arrays = {"samples": self._samples(batch)}
        if self.layout.errors:
            arrays["covariances"] = self._variances(batch)
        if self.layout.weight:
            arrays["weights"] = np.array(batch.numbers[:, -1])
        if self.traces_rows:
            rows = np.arange(len(batch)) if batch.rows is None else batch.rows
            arrays["source_rows"] = first_row + rows
        for name, is_number in self.layout.per_row.items():
            column = batch.carried[name] if is_number else as_objects(batch.text[name], blank="")
            if name in self.spellings:
                column = self.spellings[name].respell_all(column)
            arrays[self.array_name(name)] = column == 1 if self.layout.is_flag(name) else column
        return arrays

    @cached_property
    def _feature_positions(self) -> slice | list[int]:
        """Where a batch has the measurements. A slice, if they lie together, saves a copy."""
        features = set(self.layout.features)
        positions = [j for j, name in enumerate(self.number_names) if name in features]
        is_run = positions[-1] - positions[0] == len(positions) - 1
        return slice(positions[0], positions[-1] + 1) if is_run else positions

    def _number_columns(self, batch: Batch) -> dict[str, np.ndarray]:
        return dict(zip(self.number_names, batch.numbers.T, strict=True))

    def _samples(self, batch: Batch) -> np.ndarray:
        layout = self.layout
        is_widened = len(self.preprocessor.output_columns) > len(layout.features)
        if not (layout.text or layout.fills_gaps or is_widened):
            # No step would change a value, and one copy is much faster than one for each column.
            return np.ascontiguousarray(batch.numbers[:, self._feature_positions], self.dtype)
        text_columns = {}
        for name in layout.text:
            words = [category_of(word) for word in batch.text[name].dictionary.to_pylist()]
            text_columns[name] = TextColumn(words, codes_of(batch.text[name]))
        inputs = self._number_columns(batch) | text_columns
        return self.preprocessor.apply(inputs, len(batch), self.dtype)

    def _variances(self, batch: Batch) -> np.ndarray:
        """The squared errors. A column that has none is exact."""
        columns = self._number_columns(batch)
        variances = np.zeros((len(batch), len(self.preprocessor.output_columns)))
        position = 0
        for name in self.layout.features:
            if name in self.layout.errors:
                variances[:, position] = np.square(columns[self.layout.errors[name]], dtype=float)
            position += len(self.preprocessor.outputs_of(name))
        return variances
