"""Parsing and checking the rows that one task reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmedist.errors import DataError
from kmedist.read.cells import (
    BadValueError,
    as_floats,
    as_text,
    codes_of,
    concatenate_text,
    kind_of,
)
from kmedist.read.layout import Layout
from kmedist.read.placed_parts import PlacedPart
from kmedist.read.times import as_days


class NotNumbersError(Exception):
    """The named column, which is only carried along, turned out to be text."""


@dataclass
class Batch:
    """One task's rows, parsed and transformed."""

    # The columns of ``Layout.as_numbers``.
    numbers: np.ndarray
    # Those of ``Layout.as_written``: the ones that are text, and the ones that are numbers.
    text: dict[str, pa.DictionaryArray]
    carried: dict[str, np.ndarray]
    # If some rows were dropped, the positions that these had.
    rows: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.numbers)

    def __sizeof__(self) -> int:
        columns = [self.numbers, *self.text.values(), *self.carried.values()]
        return sum(column.nbytes for column in columns)

    def take(self, rows: np.ndarray) -> "Batch":
        """Some of the rows. Words that only the others had leave the dictionaries."""
        text = {name: as_text(column.take(rows)) for name, column in self.text.items()}
        carried = {name: column[rows] for name, column in self.carried.items()}
        return Batch(self.numbers[rows], text, carried, rows)


@dataclass
class Gaps:
    """The values that were missing in some rows."""

    # By column, how many.
    counts: dict[str, int] = field(default_factory=dict)
    # For a few columns, where the first is. This is only found if gaps are refused.
    places: dict[str, str] = field(default_factory=dict)
    # The ids of the bags that lost every row that they had in some batch.
    emptied: pa.Array | None = None
    # How many will be imputed.
    n_filled: int = 0


class ParsedBatch(NamedTuple):
    """A batch, the number of rows that each of its parts had, and what was missing."""

    batch: Batch
    part_sizes: list[int]
    gaps: Gaps
    # The batch's numbers before any transform.
    raw_numbers: np.ndarray


def parse(parts: Sequence[PlacedPart], layout: Layout) -> ParsedBatch:
    """Read some parts as one batch, and drop the rows with gaps if the layout says so."""
    pieces = [_parse_part(placed, layout) for placed in parts]
    sizes = [len(piece) for piece in pieces]
    batch = _concatenate(pieces)
    raw_numbers = batch.numbers
    # Transforms come this early because means are those of the transformed values, and because
    # only here can a value outside the domain be traced to its line.
    batch.numbers = _transformed(raw_numbers, layout)

    def place(row: int) -> str:
        i = int(np.searchsorted(np.cumsum(sizes), row, side="right"))
        return parts[i].part.place(row - sum(sizes[:i]))

    _check_values(batch.numbers, layout, place)
    masks = _gap_masks(batch, layout)
    gaps = Gaps(counts={name: int(mask.sum()) for name, mask in masks.items()})
    if not masks:
        return ParsedBatch(batch, sizes, gaps, raw_numbers)
    if layout.missing == "refuse":
        # Finding a line is slow, so only one is found. Columns that may yet be left out come last.
        name = min(
            masks, key=lambda name: (masks[name].all() or name in layout.text, masks[name].argmax())
        )
        gaps.places[name] = place(int(masks[name].argmax()))
        return ParsedBatch(batch, sizes, gaps, raw_numbers)

    fillable = layout.features if layout.fills_gaps else []
    unfillable_masks = [mask for name, mask in masks.items() if name not in fillable]
    if unfillable_masks:
        kept = batch.take(np.flatnonzero(~np.any(unfillable_masks, axis=0)))
        if layout.bag is not None:
            ids = batch.text[layout.bag].dictionary
            gaps.emptied = ids.filter(pc.invert(pc.is_in(ids, kept.text[layout.bag].dictionary)))
        batch = kept
        raw_numbers = raw_numbers[kept.rows] if layout.transforms else kept.numbers
    if fillable:
        rows = slice(None) if batch.rows is None else batch.rows
        gaps.n_filled = sum(int(mask[rows].sum()) for mask in masks.values())
    return ParsedBatch(batch, sizes, gaps, raw_numbers)


def _transformed(numbers: np.ndarray, layout: Layout) -> np.ndarray:
    if not layout.transforms:
        return numbers
    transformed = np.empty_like(numbers, order="F")
    for j, name in enumerate(layout.as_numbers):
        column = numbers[:, j]
        transform = layout.transforms.get(name)
        transformed[:, j] = column if transform is None else transform.apply(column)
    return transformed


def _parse_part(placed: PlacedPart, layout: Layout) -> Batch:
    cells = placed.read(layout.as_numbers, [*layout.as_written, *layout.dates])
    n_rows = len(next(iter(cells.values())))
    decimal = placed.part.decimal
    na_values = layout.na_values or []
    is_float32 = (
        bool(layout.numeric)
        and not layout.weight
        and all(kind_of(cells[name]) == "float32" for name in layout.numeric)
    )
    numbers = np.empty(
        (n_rows, len(layout.as_numbers)), np.float32 if is_float32 else np.float64, order="F"
    )
    batch = Batch(numbers, text={}, carried={})
    try:
        for j, name in enumerate(layout.as_numbers):
            if name in layout.dates:
                numbers[:, j] = as_days(cells[name], layout.dates[name], na_values)
                continue
            numbers[:, j] = as_floats(cells[name], decimal, na_values)
        for name in layout.as_written:
            if layout.per_row.get(name):
                batch.carried[name] = as_floats(cells[name], decimal, na_values).astype(np.float64)
                if (
                    name in layout.kept
                    and layout.is_flag(name)
                    and np.isnan(batch.carried[name]).any()
                ):
                    raise NotNumbersError(name)
            else:
                batch.text[name] = as_text(cells[name], layout.missing_markers(name))
    except BadValueError as error:
        if name in layout.kept and layout.per_row[name] and name not in layout.as_numbers:
            raise NotNumbersError(name) from None
        remedy = "Mend it, or list it in na_values (--na-values) if it means a missing value."
        if name in layout.aggregated:
            remedy += " Labels that are text take --label-from mode, first or last."
        elif name in layout.features:
            remedy += " For a column that is no measurement, use --exclude or --categorical."
        raise DataError(
            f"{placed.part.place(error.row)}: column {name!r} {error.problem}. {remedy}"
        ) from None
    return batch


def _concatenate(pieces: list[Batch]) -> Batch:
    first = pieces[0]
    if len(pieces) == 1:
        return first
    return Batch(
        np.concatenate([piece.numbers for piece in pieces]),
        {name: concatenate_text([piece.text[name] for piece in pieces]) for name in first.text},
        {name: np.concatenate([piece.carried[name] for piece in pieces]) for name in first.carried},
    )


def _check_values(numbers: np.ndarray, layout: Layout, place: Callable[[int], str]) -> None:
    """Refuse infinite values, and negative weights and errors. ``place`` says where a row is."""
    never_negative = {*layout.errors.values(), layout.weight}
    with np.errstate(invalid="ignore", over="ignore"):
        may_be_infinite = ~np.isfinite(numbers.sum(axis=0))
    for j, name in enumerate(layout.as_numbers):
        column = numbers[:, j]
        if may_be_infinite[j] and np.isinf(column).any():
            row = int(np.isinf(column).argmax())
            problem = "an infinite value. Replace it"
            if layout.transform_functions.get(name) == "log1p" and column[row] < 0:
                problem = "−1 or less, which has no log1p. Use arcsinh"
            raise DataError(
                f"{place(row)}: column {name!r} has {problem}, or list it in --na-values."
            )
        if name in never_negative and (column < 0).any():
            row = int((column < 0).argmax())
            raise DataError(
                f"{place(row)}: column {name!r} has the negative value {column[row]:g}, which no "
                "weight or error can have. If it marks a missing value, list it in na_values "
                "(--na-values)."
            )


def _gap_masks(batch: Batch, layout: Layout) -> dict[str, np.ndarray]:
    """A mask of the rows with a gap, for each column that must have values and lacks some."""
    with np.errstate(over="ignore"):
        with_gaps = np.flatnonzero(np.isnan(batch.numbers.sum(axis=0)))
    names = layout.as_numbers
    masks = {names[j]: np.isnan(batch.numbers[:, j]) for j in with_gaps}
    bag = [layout.bag] if layout.bag else []
    for name in (*bag, *layout.text, *layout.required):
        if name in batch.carried:
            masks[name] = np.isnan(batch.carried[name])
        elif batch.text[name].null_count:
            masks[name] = codes_of(batch.text[name]) < 0
    return {name: mask for name, mask in masks.items() if mask.any()}
