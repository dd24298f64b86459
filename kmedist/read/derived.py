"""Columns that no file has, and that are made from others as the rows are read."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kmedist.read.cells import (
    BadValueError,
    ColumnCells,
    as_arrow,
    as_floats,
    as_text,
    codes_of,
    is_list_type,
    kind_of,
)
from kmedist.read.windows import Window

_SEPARATOR = "|"
# Formats differ in whether a time shows its midnight, and its fraction of a second.
_IDLE_ZEROS = r"^(\d{4}-\d\d-\d\d)(?: 00:00:00|( \d\d:\d\d:\d\d))(?:\.0+)?$"


@dataclass(frozen=True)
class Derivation(ABC):
    """Makes ``outputs`` from ``inputs``. A ``BadValueError`` is about the last input."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    @abstractmethod
    def derive(self, inputs: list[ColumnCells], decimal: str | None) -> list[ColumnCells]: ...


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


def vector_length(sample: Sequence[ColumnCells]) -> int:
    """The one length of a column's vectors of numbers, or 0 if it holds anything else."""
    lengths = set()
    for vectors in map(as_arrow, sample):
        if vectors.null_count == len(vectors):
            continue
        if not is_list_type(vectors.type):
            return 0
        if kind_of(pc.list_flatten(vectors)) not in ("number", "float32"):
            return 0
        lengths.update(pc.unique(pc.list_value_length(vectors).drop_null()).to_pylist())
    return lengths.pop() if len(lengths) == 1 else 0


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
    """Each row's words as one, such as ``JFK|3``. It is null if any of them is."""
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
    return _SEPARATOR.join(columns)
