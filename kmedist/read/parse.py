"""Parsing the rows that one task reads into a batch of numbers and text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from kmedist.data.preprocessing import seem_normalised, transform_columns
from kmedist.errors import DataError
from kmedist.read.column_plan import ColumnPlan
from kmedist.read.source import SourcePart
from kmedist.read.values import (
    BadValueError,
    ColumnCells,
    as_days,
    as_floats,
    as_text,
    concatenate_text,
    stored_type,
)

# A narrower matrix is summed faster if each column lies together.
_MIN_WIDE_COLUMNS = 32


@dataclass(frozen=True)
class Batch:
    """One task's rows, parsed by a ``ColumnPlan``."""

    # Of shape (rows, number_columns), after any transforms, and with NaN in the gaps.
    numbers: np.ndarray
    # The plan's ``text_columns``, and its ``carried_numbers``.
    text: dict[str, pa.DictionaryArray]
    carried: dict[str, np.ndarray]
    # If these are only some of the rows that the task read, their positions among those.
    rows: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.numbers)

    def __sizeof__(self) -> int:
        columns = [self.numbers, *self.text.values(), *self.carried.values()]
        return sum(column.nbytes for column in columns)

    @property
    def positions(self) -> np.ndarray:
        """Each row's position among the rows that the task read."""
        return np.arange(len(self)) if self.rows is None else self.rows

    def take(self, rows: np.ndarray | slice) -> "Batch":
        """Keep some of the rows. Words that only the others had leave the dictionaries."""
        text = {
            name: as_text(column[rows] if isinstance(rows, slice) else column.take(rows))
            for name, column in self.text.items()
        }
        carried = {name: column[rows] for name, column in self.carried.items()}
        return Batch(self.numbers[rows], text, carried, self.positions[rows])


class Stray(NamedTuple):
    """The first word that is no number, in a column that may yet prove to be text."""

    row: int
    # It completes a sentence that begins with the column's name.
    problem: str


class Parsed(NamedTuple):
    """A batch, and what only the scan needs to know of its parsing."""

    batch: Batch
    # The batch's numbers before any transform.
    raw_numbers: np.ndarray
    # The number of rows in each of its parts.
    part_sizes: list[int]
    strays: dict[str, Stray]


def parse_parts(plan: ColumnPlan, parts: Sequence[SourcePart]) -> Parsed:
    """Read some parts as one batch, and refuse the values that no column can have."""
    batches = []
    strays: dict[str, Stray] = {}
    n_rows = 0
    for part in parts:
        batch, own_strays = _parse_part(plan, part)
        for name, stray in own_strays.items():
            strays.setdefault(name, Stray(n_rows + stray.row, stray.problem))
        batches.append(batch)
        n_rows += len(batch)
    sizes = [len(batch) for batch in batches]
    raw = _concatenate(batches)
    if plan.infinite_is_gap:
        raw.numbers[np.isinf(raw.numbers)] = np.nan
    # Transforms come this early because means are those of the transformed values, and because
    # only here can a value outside the domain be traced to its line.
    numbers = _transformed(raw.numbers, plan, parts[0].part.name)
    _refuse_impossible_values(numbers, plan, parts, sizes)
    return Parsed(Batch(numbers, raw.text, raw.carried), raw.numbers, sizes, strays)


def place_of_row(parts: Sequence[SourcePart], sizes: Sequence[int], row: int) -> str:
    """Say where a row is, for a message. It counts through parts that have ``sizes`` rows."""
    i = int(np.searchsorted(np.cumsum(sizes), row, side="right"))
    return parts[i].part.place(row - sum(sizes[:i]))


def refusal_of_word(place: str, name: str, problem: str, plan: ColumnPlan) -> DataError:
    """Make the error for a cell that cannot be converted."""
    remedy = "Mend it, or list it in na_values (--na-values) if it means a missing value."
    if name in plan.aggregated:
        remedy += " Labels that are text take --label-from mode, first or last."
    elif name in plan.features:
        remedy += " For a column that is no measurement, use --exclude or --categorical."
    return DataError(f"{place}: column {name!r} {problem}. {remedy}")


def _parse_part(plan: ColumnPlan, part: SourcePart) -> tuple[Batch, dict[str, Stray]]:
    written = [*plan.text_columns, *plan.carried_numbers, *plan.dates]
    # A wide matrix is copied whole, unless its values have to be converted column by column.
    is_plain = not plan.na_values and not plan.dates
    in_matrix, matrix = part.read_matrix(plan.number_columns if is_plain else ())
    singly = dict(enumerate(plan.number_columns))
    for j in in_matrix:
        del singly[j]
    cells = part.read(list(singly.values()), written) if singly or written else {}
    n_rows = len(next(iter(cells.values()), matrix))
    sources = [cells[name] for name in singly.values() if not _is_blank(name, cells, plan)]
    if in_matrix:
        sources.append(matrix)
    is_float32 = not plan.weight and set(map(stored_type, sources)) == {"float32"}
    dtype = np.float32 if is_float32 else np.float64
    shape = (n_rows, len(plan.number_columns))
    if len(in_matrix) >= _MIN_WIDE_COLUMNS and not singly and not plan.transforms:
        # It keeps its layout, since transposing a wide matrix takes longer than reading it.
        numbers = matrix.astype(dtype)
    else:
        numbers = np.empty(shape, dtype, order="F")
        if in_matrix:
            numbers[:, in_matrix] = matrix
    na_values = plan.na_values or []
    strays: dict[str, Stray] = {}

    def floats(name: str, may_be_text: bool) -> np.ndarray:
        try:
            return as_floats(cells[name], part.part.decimal, na_values)
        except BadValueError as error:
            if not may_be_text:
                raise
            strays[name] = Stray(error.row, error.problem)
            return np.full(n_rows, np.nan)

    carried = {}
    text = {}
    try:
        for j, name in singly.items():
            if name in plan.dates:
                own_formats = plan.time_formats if name == plan.time else {}
                form = own_formats.get(part.table, plan.dates[name])
                numbers[:, j] = as_days(cells[name], form, na_values, plan.time_zone)
            else:
                numbers[:, j] = floats(name, plan.features.get(name) == "unsure")
        for name in plan.carried_numbers:
            carried[name] = floats(name, name in plan.kept).astype(np.float64)
            if name in plan.kept and plan.is_flag(name) and np.isnan(carried[name]).any():
                strays[name] = Stray(0, "has a gap, which no boolean can hold")
        for name in plan.text_columns:
            text[name] = as_text(cells[name], plan.missing_markers(name))
    except BadValueError as error:
        raise refusal_of_word(part.part.place(error.row), name, error.problem, plan) from None
    return Batch(numbers, text, carried), strays


def _is_blank(name: str, cells: dict[str, ColumnCells], plan: ColumnPlan) -> bool:
    """Say whether an unsure column has no value in a part, and so no say in its precision."""
    column = cells[name]
    is_unsure = plan.features.get(name) == "unsure"
    return is_unsure and isinstance(column, pa.Array) and column.null_count == len(column)


def _concatenate(batches: list[Batch]) -> Batch:
    first = batches[0]
    if len(batches) == 1:
        return first
    return Batch(
        np.concatenate([batch.numbers for batch in batches]),
        {name: concatenate_text([batch.text[name] for batch in batches]) for name in first.text},
        {name: np.concatenate([each.carried[name] for each in batches]) for name in first.carried},
    )


def _transformed(numbers: np.ndarray, plan: ColumnPlan, place: str) -> np.ndarray:
    if not plan.transforms:
        return numbers
    if seem_normalised(numbers, plan.transforms_by_position):
        raise DataError(
            f"lognorm takes counts, and {place} holds logarithms of normalised counts already. "
            "Name the raw counts with entry= (--entry), or fit without the transform."
        )
    return transform_columns(numbers, plan.transforms_by_position)


def _refuse_impossible_values(
    numbers: np.ndarray, plan: ColumnPlan, parts: Sequence[SourcePart], sizes: list[int]
) -> None:
    """Refuse infinite values, and negative weights and errors."""
    never_negative = {*plan.errors.values(), plan.weight}
    with np.errstate(invalid="ignore", over="ignore"):
        may_be_infinite = ~np.isfinite(numbers.sum(axis=0))
    for j, name in enumerate(plan.number_columns):
        column = numbers[:, j]
        if may_be_infinite[j] and np.isinf(column).any():
            row = int(np.isinf(column).argmax())
            problem = "an infinite value. Replace it"
            transform = plan.transforms.get(name)
            if transform and transform.function == "log1p" and column[row] < 0:
                problem = "−1 or less, which has no log1p. Use arcsinh"
            elif transform and transform.total and column[row] < 0:
                problem = "a negative value, and lognorm takes counts. Give the raw counts"
            raise DataError(
                f"{place_of_row(parts, sizes, row)}: column {name!r} has {problem}, or list it in "
                "--na-values."
            )
        if name in never_negative and (column < 0).any():
            row = int((column < 0).argmax())
            raise DataError(
                f"{place_of_row(parts, sizes, row)}: column {name!r} has the negative value "
                f"{column[row]:g}, which no weight or error can have. If it marks a missing value, "
                "list it in na_values (--na-values)."
            )
