"""A column, as any format gives it, to numbers or to text."""

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmedist.readers.numbers import MISSING, AmbiguousNumberError, decimal_mark, parse_number

_MISSING = pa.array(sorted(MISSING))


class BadCellError(Exception):
    """Whoever catches it knows the file and the column."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(row, problem)
        self.row, self.problem = row, problem


def as_arrow(column: Any) -> Any:
    if isinstance(column, np.ndarray):
        if column.dtype.kind == "f" and column.dtype.itemsize not in (4, 8):
            column = column.astype(np.float64)
        elif not column.dtype.isnative:
            column = column.astype(column.dtype.newbyteorder("="))
        return pa.array(
            column.astype(object) if column.dtype.kind in "SUT" else column, from_pandas=True
        )
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def kind_of(column: Any) -> str:
    """One of "float32", "number", "text" and "other"."""
    if isinstance(column, np.ndarray):
        if column.dtype.kind == "f" and column.dtype.itemsize <= 4:
            return "float32"
        return (
            "number"
            if column.dtype.kind in "biuf"
            else "text"
            if column.dtype.kind in "OSUT"
            else "other"
        )
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    if kind in (pa.float16(), pa.float32()):
        return "float32"
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return "number"
    return "other" if pa.types.is_nested(kind) or pa.types.is_temporal(kind) else "text"


def as_text(column: Any, missing: Sequence[str] = ()) -> Any:
    """A dictionary array of trimmed text, in order of first appearance. Blank and ``missing`` cells are null."""
    column = as_arrow(column)
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
        if pc.all(
            pc.and_(pc.equal(pc.floor(column), column), pc.less(pc.abs(column), 2.0**62))
        ).as_py():
            column = column.cast(pa.int64(), safe=False)
    try:
        encoded = pc.dictionary_encode(
            column if pa.types.is_integer(column.type) else column.cast(pa.string())
        )
        words = encoded.dictionary.cast(pa.string())
    except pa.ArrowException:
        raise BadCellError(
            0, f"holds values of type {column.type}, which cannot be read as text"
        ) from None
    tidied = pc.utf8_trim_whitespace(pc.utf8_rtrim(words, "\0"))
    if pc.all(pc.string_is_ascii(tidied)).as_py() is False:
        tidied = pa.array(
            [unicodedata.normalize("NFC", word) for word in tidied.to_pylist()], pa.string()
        )
    tidied = pc.if_else(pc.is_in(tidied, pa.array(["", *missing])), None, tidied)
    if tidied.equals(words):
        return pa.DictionaryArray.from_arrays(encoded.indices, words, safe=False)
    merged = pc.dictionary_encode(tidied)
    return pa.DictionaryArray.from_arrays(
        merged.indices.take(encoded.indices), merged.dictionary, safe=False
    )


def codes_of(text: Any) -> np.ndarray:
    """−1 where a cell is null."""
    return (text.indices.fill_null(-1) if text.null_count else text.indices).to_numpy()


def as_floats(column: Any, decimal: str | None, missing: Sequence[str] = ()) -> np.ndarray:
    """NaN where a cell is missing."""
    kind = kind_of(column)
    if kind == "other":
        raise BadCellError(
            0, f"holds values of type {getattr(column, 'type', None) or column.dtype}, not numbers"
        )
    if kind == "text":
        values = _parsed(as_text(column, missing), decimal)
    elif isinstance(column, np.ndarray):
        values = column
    else:
        wanted = pa.float32() if kind == "float32" else pa.float64()
        values = (column if column.type == wanted else column.cast(wanted, safe=False)).to_numpy(
            zero_copy_only=False
        )
    for marker in missing:
        if (number := parse_number(marker, ".")) is not None:
            values = np.where(values == number, np.nan, values)
    return values


def _parsed(text: Any, decimal: str | None) -> np.ndarray:
    words, codes = (
        pc.if_else(pc.is_in(text.dictionary, _MISSING), None, text.dictionary),
        codes_of(text),
    )
    if decimal != ",":
        try:
            return np.append(words.cast(pa.float64()).to_numpy(zero_copy_only=False), np.nan)[codes]
        except pa.ArrowInvalid:
            pass
    listed, values = words.to_pylist(), np.full(len(words) + 1, np.nan)
    decimal = decimal or decimal_mark(filter(None, listed))
    for code, word in enumerate(listed):
        try:
            number = np.nan if word is None else parse_number(word, decimal)
            problem = "which is not a number" if number is None else None
        except AmbiguousNumberError:
            problem = "whose comma could mark decimals or thousands; say which mark is the decimal one with --decimal"
        if problem:
            raise BadCellError(int((codes == code).argmax()), f"holds {word[:80]!r}, {problem}")
        values[code] = number
    return values[codes]
