"""One task's rows: parsed, checked, and at last turned into arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmedist.data.recipes import transformed
from kmedist.errors import DataError
from kmedist.readers.catalog import Source
from kmedist.readers.cells import BadCellError, as_floats, as_text, codes_of, kind_of
from kmedist.readers.layout import Layout
from kmedist.readers.numbers import without_zero_fraction


class NotNumbersError(Exception):
    """A column that is only carried along turned out to be text."""


@dataclass
class Batch:
    """``numbers`` has the columns of ``Layout.as_numbers``. ``rows`` are the positions of those not dropped."""

    numbers: np.ndarray
    written: dict[str, Any]
    rows: np.ndarray | None = None

    def __sizeof__(self) -> int:
        return self.numbers.nbytes + sum(column.nbytes for column in self.written.values())


@dataclass
class Gaps:
    """What was missing: the count and the first place for each column, and the bags that lost every row here."""

    counts: dict[str, int] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)
    emptied: Any = None
    n_filled: int = 0


def parse(sources: Sequence[Source], layout: Layout) -> tuple[Batch, list[int], Gaps]:
    """The rows, how many each source had, and what was missing."""
    parts = [_parse_part(source, layout) for source in sources]
    sizes = [len(part.numbers) for part in parts]
    batch = parts[0]
    if len(parts) > 1:
        written = {name: _joined([part.written[name] for part in parts]) for name in batch.written}
        batch = Batch(np.concatenate([part.numbers for part in parts]), written)

    def place(row: int) -> str:
        which = int(np.searchsorted(np.cumsum(sizes), row, side="right"))
        return sources[which].part.place(row - sum(sizes[:which]))

    _check_values(batch.numbers, layout, place)
    absent, gaps = _absent(batch, layout), Gaps()
    gaps.counts = {name: int(mask.sum()) for name, mask in absent.items()}
    if absent and layout.missing == "refuse":
        # Finding a line is slow, and a few are enough unless their columns are then left out.
        firsts = sorted(
            absent,
            key=lambda name: (absent[name].all() or name in layout.text, absent[name].argmax()),
        )
        gaps.places = {name: place(int(absent[name].argmax())) for name in firsts[:1]}
    fillable = layout.features if layout.missing == "impute" else ()
    if layout.missing != "refuse" and (
        lost := [mask for name, mask in absent.items() if name not in fillable]
    ):
        batch, gaps.emptied = _without(batch, np.any(lost, axis=0), layout)
    left = slice(None) if batch.rows is None else batch.rows
    gaps.n_filled = sum(int(mask[left].sum()) for mask in absent.values()) if fillable else 0
    return batch, sizes, gaps


def _parse_part(source: Source, layout: Layout) -> Batch:
    part, positions, numeric = source.part, source.positions, layout.as_numbers
    written = {positions[name] for name in layout.as_written if name in positions}
    numbers = [
        positions[name] for name in numeric if name in positions and positions[name] not in written
    ]
    columns = part.read(numbers, sorted(written) if numbers or written else [0])
    count, name = len(next(iter(columns.values()))), ""

    def cells(name: str) -> Any:
        return (
            columns[positions[name]]
            if name in positions
            else pa.repeat(pa.scalar(source.fields[name], pa.string()), count)
        )

    single = bool(layout.numeric) and all(
        kind_of(cells(name)) == "float32" for name in layout.numeric
    )
    batch = Batch(
        np.empty(
            (count, len(numeric)), np.float32 if single and not layout.weight else np.float64, "F"
        ),
        {},
    )
    try:
        for j, name in enumerate(numeric):
            values = as_floats(cells(name), part.decimal, layout.na_values or ())
            batch.numbers[:, j] = values
            if name in layout.transform:
                batch.numbers[:, j] = transformed(batch.numbers[:, j], layout.transform[name])
        for name in layout.as_written:
            if not layout.per_row.get(name):
                batch.written[name] = as_text(cells(name), layout.markers(name))
            else:
                batch.written[name] = as_floats(
                    cells(name), part.decimal, layout.na_values or ()
                ).astype(np.float64)
    except BadCellError as error:
        if name in layout.kept and layout.per_row[name] and name not in numeric:
            raise NotNumbersError(name) from None
        remedy = "Mend it, or list it in na_values (--na-values) if it means a missing value."
        if name in layout.features:
            remedy += " For a column that is no measurement, use --exclude or --categorical."
        raise DataError(
            f"{part.place(error.row)}: column {name!r} {error.problem}. {remedy}"
        ) from None
    return batch


def _joined(columns: list[Any]) -> Any:
    if isinstance(columns[0], np.ndarray):
        return np.concatenate(columns)
    return pa.chunked_array(columns).unify_dictionaries().combine_chunks()


def _check_values(numbers: np.ndarray, layout: Layout, place: Any) -> None:
    names, positive = layout.as_numbers, {*layout.errors.values(), layout.weight}
    with np.errstate(invalid="ignore", over="ignore"):
        doubtful = ~np.isfinite(numbers.sum(axis=0))
    for j, name in enumerate(names):
        if doubtful[j] and (infinite := np.isinf(numbers[:, j])).any():
            is_log = layout.transform.get(name) == "log1p" and numbers[infinite.argmax(), j] < 0
            problem = (
                "−1 or less, which has no log1p. Use arcsinh"
                if is_log
                else "an infinite value. Replace it"
            )
            raise DataError(
                f"{place(int(infinite.argmax()))}: column {name!r} has {problem}, or list it in --na-values."
            )
        if name in positive and (negative := numbers[:, j] < 0).any():
            raise DataError(
                f"{place(int(negative.argmax()))}: column {name!r} has the negative value {numbers[negative, j][0]:g}, "
                "which no weight or error can have. If it marks a missing value, list it in na_values (--na-values)."
            )


def _absent(batch: Batch, layout: Layout) -> dict[str, np.ndarray]:
    """A mask for each column that lacks a value somewhere."""
    with np.errstate(over="ignore"):
        gappy = np.flatnonzero(np.isnan(batch.numbers.sum(axis=0)))
    names = layout.as_numbers
    masks = {names[j]: np.isnan(batch.numbers[:, j]) for j in gappy}
    for name in (*filter(None, [layout.bag]), *layout.text, *layout.required):
        column = batch.written[name]
        if isinstance(column, np.ndarray) or column.null_count:
            masks[name] = (
                np.isnan(column) if isinstance(column, np.ndarray) else codes_of(column) < 0
            )
    return {name: mask for name, mask in masks.items() if mask.any()}


def _without(batch: Batch, lost: np.ndarray, layout: Layout) -> tuple[Batch, Any]:
    rows = np.flatnonzero(~lost)
    written: dict[str, Any] = {
        name: column[rows] if isinstance(column, np.ndarray) else as_text(column.take(rows))
        for name, column in batch.written.items()
    }
    emptied = None
    if layout.bag is not None:
        before = batch.written[layout.bag].dictionary
        emptied = before.filter(pc.invert(pc.is_in(before, written[layout.bag].dictionary)))
    return replace(batch, numbers=batch.numbers[rows], written=written, rows=rows), emptied


@dataclass(frozen=True)
class Encoding:
    """What only all the rows together can tell: each text column's values, each numeric one's mean, and the type."""

    layout: Layout
    categories: dict[str, list[str]]
    means: dict[str, float]
    dtype: Any
    traces_rows: bool

    @property
    def width(self) -> int:
        return sum(len(self.categories.get(name, [0])) for name in self.layout.features)

    def forms(self) -> dict[str, tuple[tuple[int, ...], Any]]:
        """Each array's shape after the first axis, and its type."""
        layout = self.layout
        forms: dict[str, Any] = {"samples": ((self.width,), self.dtype)}
        forms |= {"covariances": ((self.width,), np.float64)} if layout.errors else {}
        forms |= {"weights": ((), np.float64)} if layout.weight else {}
        forms |= {"source_rows": ((), np.int64)} if self.traces_rows else {}
        return forms | {
            self.array_of(name): ((), np.float64 if kind else object)
            for name, kind in layout.per_row.items()
        }

    def array_of(self, name: str) -> str:
        return f"kept_{list(self.layout.per_row).index(name)}"

    def arrays(self, batch: Batch, top: int) -> dict[str, np.ndarray]:
        """``top`` is the number of rows, dropped or not, before the batch."""
        layout, count = self.layout, len(batch.numbers)
        positions = {name: j for j, name in enumerate(layout.as_numbers)}
        arrays = {"samples": self._samples(batch, positions)}
        if layout.errors:
            arrays["covariances"], at = np.zeros((count, self.width)), 0
            for name in layout.features:
                if name in layout.errors:
                    arrays["covariances"][:, at] = np.square(
                        batch.numbers[:, positions[layout.errors[name]]], dtype=float
                    )
                at += len(self.categories.get(name, [0]))
        if layout.weight:
            arrays["weights"] = np.array(batch.numbers[:, -1])
        if self.traces_rows:
            arrays["source_rows"] = top + (np.arange(count) if batch.rows is None else batch.rows)
        for name, is_number in layout.per_row.items():
            column = batch.written[name]
            words = (
                None
                if is_number
                else np.append(column.dictionary.to_numpy(zero_copy_only=False), "")
            )
            arrays[self.array_of(name)] = column if words is None else words[codes_of(column)]
        return arrays

    def _samples(self, batch: Batch, positions: dict[str, int]) -> np.ndarray:
        layout, numbers = self.layout, batch.numbers
        if not layout.text and layout.missing != "impute":
            return np.ascontiguousarray(numbers[:, : len(layout.features)], self.dtype)
        samples, at = np.zeros((len(numbers), self.width), self.dtype), 0
        for name in layout.features:
            if name in self.categories:
                column, values = batch.written[name], self.categories[name]
                known = {value: i for i, value in enumerate(values)}
                codes = np.array(
                    [*(known.get(category(w), -1) for w in column.dictionary.to_pylist()), -1]
                )[codes_of(column)]
                samples[codes >= 0, at + codes[codes >= 0]] = 1
                at += len(values)
            else:
                samples[:, at] = np.nan_to_num(numbers[:, positions[name]], nan=self.means[name])
                at += 1
        return samples


def category(word: str) -> str:
    """Each program has its own way to write true, false and whole numbers."""
    return word.lower() if word.lower() in ("true", "false") else without_zero_fraction(word)
