"""Columns that no file has, and that are made from others as the rows are read.

They are the items of a column of vectors, the columns that a label table gives each row, and ids
of bags that consist of several columns or of a window of time.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kmedist.errors import OptionError
from kmedist.read.formats.arrow_types import is_list_type
from kmedist.read.values import (
    BadValueError,
    ColumnCells,
    as_arrow,
    as_floats,
    as_text,
    as_times,
    codes_of,
    stored_type,
)

_SEPARATOR = "|"
# Formats differ in whether a time shows its midnight, and its fraction of a second.
_IDLE_ZEROS = r"^(\d{4}-\d\d-\d\d)(?: 00:00:00|( \d\d:\d\d:\d\d))(?:\.0+)?$"

# NumPy's name for each unit of a window. A lone m could mean minutes or months.
_UNITS = {"s": "s", "min": "m", "h": "h", "H": "h", "D": "D", "d": "D", "W": "W", "w": "W"}
_UNITS |= {"M": "M", "MS": "M", "Y": "Y", "YS": "Y"}
_WIDTH = re.compile(rf"(?P<number>\d*\.?\d+)|(?P<count>\d{{0,9}}) ?(?P<unit>{'|'.join(_UNITS)})")
# In days since the start of 1970.
_FIRST_MONDAY = 4
_MAX_WINDOWS = 1e13


@dataclass(frozen=True)
class Derivation(ABC):
    """A rule that makes the columns ``outputs`` from the columns ``inputs``."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    @abstractmethod
    def derive(self, inputs: list[ColumnCells], decimal: str | None) -> list[ColumnCells]:
        """Make the outputs for some rows. A ``BadValueError`` is about the last input."""


class VectorItems(Derivation):
    """A column for each item of a column of vectors. A missing vector is a gap in all."""

    def derive(self, inputs: list[ColumnCells], decimal: str | None) -> list[ColumnCells]:
        vectors = as_arrow(inputs[0])
        length = len(self.outputs)
        if vectors.null_count == len(vectors):
            return list(np.full((length, len(vectors)), np.nan))
        if not is_list_type(vectors.type):
            raise BadValueError(0, "holds something else than vectors of numbers")
        is_uneven = pc.not_equal(pc.list_value_length(vectors), length).fill_null(False)
        if is_uneven.true_count:
            row = pc.index(is_uneven, True).as_py()
            raise BadValueError(row, f"has {len(vectors[row])} numbers, and earlier rows {length}")
        items = as_floats(pc.list_flatten(vectors), None).reshape(-1, length)
        matrix = np.full((length, len(vectors)), np.nan, items.dtype)
        matrix[:, vectors.is_valid().to_numpy(zero_copy_only=False)] = items.T
        return list(matrix)


def vector_length(pieces: Sequence[ColumnCells]) -> int:
    """Find the one length of a column's vectors of numbers, or 0 if it holds anything else."""
    lengths = set()
    for vectors in map(as_arrow, pieces):
        if vectors.null_count == len(vectors):
            continue
        if not is_list_type(vectors.type):
            return 0
        if stored_type(pc.list_flatten(vectors)) not in ("number", "float32"):
            return 0
        lengths.update(pc.unique(pc.list_value_length(vectors).drop_null()).to_pylist())
    return lengths.pop() if len(lengths) == 1 else 0


@dataclass(frozen=True)
class LookedUp(Derivation):
    """Columns of a label table, in which each row is looked up by its one input."""

    # It takes (n,) distinct keys, and returns each output's (n,) words, with None for a gap.
    look_up: Callable[[np.ndarray], dict[str, np.ndarray]]

    def derive(self, inputs: list[ColumnCells], decimal: str | None) -> list[ColumnCells]:
        keys = as_text(inputs[0])
        found = self.look_up(keys.dictionary.to_numpy(zero_copy_only=False))
        return [pa.array(found[name], pa.string()).take(keys.indices) for name in self.outputs]


@dataclass(frozen=True)
class Window:
    """Windows of ``count`` units each, end to end. Without a unit, the column holds numbers."""

    column: str
    count: float
    unit: str | None

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse the option ``window``, such as "time:1D"."""
        column, _, width = text.rpartition(":")
        match = _WIDTH.fullmatch(width.strip())
        count = float(match["number"] or match["count"] or 1) if match else 0
        if not (column and match and count):
            raise OptionError(
                "window takes a column and a width, as in 'time:1D', with the units s, min, h, D, "
                f"W, M or Y; or a bare number for a column of numbers. {text!r} is neither."
            )
        return cls(column, count, _UNITS.get(match["unit"]))

    def names(
        self, cells: ColumnCells, form: str, decimal: str | None, missing: Sequence[str]
    ) -> pa.DictionaryArray:
        """Name each row's window by its start. ``form`` is the format of the column's dates."""
        if self.unit is None:
            codes, places = pd.factorize(self._places(as_floats(cells, decimal, missing)))
            names = [f"{place * self.count:z.15g}" for place in places]
        else:
            codes, starts = pd.factorize(self._starts(as_times(cells, form, missing)))
            shown = {"h": "m", "W": "D"}.get(self.unit, self.unit)
            names = starts.astype(f"datetime64[{shown}]").astype(str).tolist()
        indices = pa.array(codes, mask=codes < 0)
        return pa.DictionaryArray.from_arrays(indices, pa.array(names, pa.string()))

    def _places(self, values: np.ndarray) -> np.ndarray:
        """Count the whole widths that lie below each number."""
        ratios = values.astype(np.float64) / self.count
        precision = np.finfo(values.dtype if values.dtype.kind == "f" else float).eps
        is_too_large = np.abs(ratios) > min(_MAX_WINDOWS, 0.1 / precision)
        if is_too_large.any():
            problem = "has a number too large to divide so finely. Give wider windows"
            raise BadValueError(int(is_too_large.argmax()), problem)
        # 0.3 / 0.1 is a little less than 3.
        return np.floor(ratios + precision * np.abs(ratios))

    def _starts(self, times: np.ndarray) -> np.ndarray:
        """Find each time's window. They count from 1970, and weeks from its first Monday."""
        are_weeks = self.unit == "W"
        unit = "D" if are_weeks else self.unit
        count = int(self.count) * (7 if are_weeks else 1)
        origin = _FIRST_MONDAY if are_weeks else 0
        times = times.astype(f"datetime64[{unit}]")
        excess = (times.astype(np.int64) - origin) % count
        return (times - excess.astype(f"timedelta64[{unit}]")).astype("datetime64[s]")


@dataclass(frozen=True)
class BagKey(Derivation):
    """A bag's id from several columns. Any window is of the last input, and is a second output."""

    na_values: list[str]
    window: Window | None = None
    date_format: str = ""

    def derive(self, inputs: list[ColumnCells], decimal: str | None) -> list[ColumnCells]:
        if self.window is None:
            return [joined([as_text(cells, self.na_values) for cells in inputs])]
        windows = self.window.names(inputs[-1], self.date_format, decimal, self.na_values)
        texts = [as_text(cells, self.na_values) for cells in inputs[:-1]]
        return [joined([*texts, windows]), windows]


def joined(columns: Sequence[pa.DictionaryArray]) -> pa.DictionaryArray:
    """Join each row's words into one, such as ``JFK|3``. It is null if any of them is."""
    codes = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        codes, distinct = pd.factorize(codes * (len(column.dictionary) + 1) + codes_of(column) + 1)
    examples = np.empty(len(distinct), np.int64)
    examples[codes] = np.arange(len(codes))
    words = [column.take(examples).dictionary_decode() for column in columns]
    words = [pc.replace_substring_regex(each, _IDLE_ZEROS, r"\1\2") for each in words]
    # Escaping keeps ("a|b", "c") apart from ("a", "b|c").
    words = [pc.replace_substring_regex(each, r"[|\\]", r"\\\0") for each in words]
    names = pc.dictionary_encode(pc.binary_join_element_wise(*words, _SEPARATOR))
    return pa.DictionaryArray.from_arrays(names.indices.take(codes), names.dictionary)


def key_name(columns: Sequence[str]) -> str:
    """Name the column of ids that ``joined`` makes of these columns."""
    return _SEPARATOR.join(columns)
