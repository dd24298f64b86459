"""What one task reads: parts of sheets, with where each has the columns that are wanted."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import pyarrow as pa

from kmedist.errors import DataError
from kmedist.read import limits
from kmedist.read.cells import BadValueError, ColumnCells
from kmedist.read.derived import Derivation
from kmedist.read.raw_table import Part

T = TypeVar("T")

_MOST_IN_A_TASK = 256


@dataclass(frozen=True)
class PlacedPart:
    """A part, with what a task needs to know of its sheet."""

    part: Part
    # The sheet's position in the catalog.
    sheet: int
    # Where the sheet has each wanted column.
    positions: dict[str, int]
    # The columns that have one value throughout the sheet.
    fields: dict[str, str | None]
    # What makes the wanted columns that it does not store.
    derivations: tuple[Derivation, ...] = ()

    def read(self, numbers: Sequence[str], written: Sequence[str]) -> dict[str, ColumnCells]:
        """Cells by name, as ``Part.read`` gives them. Columns that the sheet lacks are absent."""
        written = [*written, *(name for each in self.derivations for name in each.inputs)]
        positions = self.positions
        others = {positions[name] for name in written if name in positions}
        parsed = [positions[name] for name in numbers if name in positions]
        parsed = [position for position in parsed if position not in others]
        # If only fields are used, some column has to tell the number of rows.
        columns = self.part.read(parsed, sorted(others) if parsed or others else [0])
        n_rows = len(next(iter(columns.values())))
        cells = {}
        for name in (*numbers, *written):
            if name in positions:
                cells[name] = columns[positions[name]]
            elif name in self.fields:
                cells[name] = pa.repeat(pa.scalar(self.fields[name], pa.string()), n_rows)
        for derivation in self.derivations:
            if cells.keys() >= set(derivation.inputs):
                cells.update(zip(derivation.outputs, self._derive(derivation, cells), strict=True))
        return cells

    def _derive(self, derivation: Derivation, cells: dict[str, ColumnCells]) -> list[ColumnCells]:
        try:
            return derivation.derive([cells[name] for name in derivation.inputs], self.part.decimal)
        except BadValueError as error:
            place = self.part.place(error.row)
            raise DataError(f"{place}: column {derivation.inputs[-1]!r} {error.problem}.") from None


def batched(items: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    """Group items into runs that make one task each, given the bytes of an item."""
    batch: list[T] = []
    total = 0
    for item in items:
        if batch and (total + size(item) > limits.PART_BYTES or len(batch) == _MOST_IN_A_TASK):
            yield batch
            batch = []
            total = 0
        batch.append(item)
        total += size(item)
    if batch:
        yield batch
