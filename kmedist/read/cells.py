"""A column, as any format gives it, to numbers or to text."""

import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kmedist.read.numbers import MISSING, AmbiguousNumberError, decimal_mark, parse_number

# The cells of one column, of any type.
ColumnCells: TypeAlias = np.ndarray | pa.Array | pa.ChunkedArray
CellKind: TypeAlias = Literal["float32", "number", "text", "other"]
# What a format with types says of a column that could be taken for something else.
DeclaredType: TypeAlias = Literal["text", "boolean"] | None

_MISSING = pa.array(sorted(MISSING))
_BOOLEANS = {"false": "0", "true": "1"}


class BadValueError(Exception):
    """A cell that cannot be converted. Whoever catches this knows the file and the column."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(row, problem)
        self.row = row
        self.problem = problem


def series_as_cells(series: pd.Series | pd.Index | pd.Categorical) -> pa.Array:
    """A column of pandas as an Arrow array. One of mixed types becomes text."""
    is_categorical = isinstance(series.dtype, pd.CategoricalDtype)
    dtype = series.dtype.categories.dtype if is_categorical else series.dtype
    # Arrow would give a period's ordinal, and an interval's two ends.
    if not isinstance(dtype, pd.PeriodDtype | pd.IntervalDtype):
        with suppress(pa.ArrowException, OverflowError):
            return pa.array(series, from_pandas=True)
    # A stray word among numbers is then found and named as it is in a file.
    words = [None if pd.isna(value) is True else str(value) for value in series]
    return pa.array(words, pa.string())


def as_arrow(column: ColumnCells) -> pa.Array:
    if not isinstance(column, np.ndarray):
        return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if column.dtype.kind == "f" and column.dtype.itemsize not in (4, 8):
        column = column.astype(np.float64)
    elif not column.dtype.isnative:
        column = column.astype(column.dtype.newbyteorder("="))
    if column.dtype.kind in "SUT":
        column = column.astype(object)
    return pa.array(column, from_pandas=True)


def is_list_type(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_boolean(column: ColumnCells) -> bool:
    return column.dtype == bool if isinstance(column, np.ndarray) else column.type == pa.bool_()


def kind_of(column: ColumnCells) -> CellKind:
    """What a column's type says that it holds. "float32" is any float of at most 32 bits."""
    if isinstance(column, np.ndarray):
        if column.dtype.kind == "f" and column.dtype.itemsize <= 4:
            return "float32"
        if column.dtype.kind in "biuf":
            return "number"
        return "text" if column.dtype.kind in "OSUT" else "other"
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    if kind in (pa.float16(), pa.float32()):
        return "float32"
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return "number"
    return "other" if pa.types.is_nested(kind) or pa.types.is_temporal(kind) else "text"


def as_text(column: ColumnCells, missing: Sequence[str] = ()) -> pa.DictionaryArray:
    """Trimmed text, coded in order of first appearance. Blank and ``missing`` cells are null."""
    array = as_arrow(column)
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pa.types.is_floating(array.type):
        array = _as_integers_if_whole(array)
    try:
        # Integers are encoded first, so that only the distinct ones are spelled.
        is_integer = pa.types.is_integer(array.type)
        encoded = pc.dictionary_encode(array if is_integer else array.cast(pa.string()))
        words = encoded.dictionary.cast(pa.string())
    except pa.ArrowException:
        raise BadValueError(
            0, f"holds values of type {array.type}, which cannot be read as text"
        ) from None
    tidied = _tidied(words, missing)
    if tidied.equals(words):
        return pa.DictionaryArray.from_arrays(encoded.indices, words, safe=False)
    merged = pc.dictionary_encode(tidied)
    indices = merged.indices.take(encoded.indices)
    return pa.DictionaryArray.from_arrays(indices, merged.dictionary, safe=False)


def _as_integers_if_whole(floats: pa.Array) -> pa.Array:
    """Codes that passed through floats are spelled 7, and not 7.0. NaN becomes null."""
    floats = pc.if_else(pc.is_nan(floats), None, floats)
    is_whole = pc.and_(pc.equal(pc.floor(floats), floats), pc.less(pc.abs(floats), 2.0**62))
    return floats.cast(pa.int64(), safe=False) if pc.all(is_whole).as_py() else floats


def _tidied(words: pa.Array, missing: Sequence[str]) -> pa.Array:
    words = pc.utf8_trim_whitespace(pc.utf8_rtrim(words, "\0"))
    if pc.all(pc.string_is_ascii(words)).as_py() is False:
        composed = [unicodedata.normalize("NFC", word) for word in words.to_pylist()]
        words = pa.array(composed, pa.string())
    return pc.if_else(pc.is_in(words, pa.array(["", *missing])), None, words)


def codes_of(text: pa.DictionaryArray) -> np.ndarray:
    """Each cell's position in the dictionary, or −1 where it is null."""
    return (text.indices.fill_null(-1) if text.null_count else text.indices).to_numpy()


def spelled(words: pa.Array, codes: np.ndarray, blank: str | None = None) -> np.ndarray:
    """The word for each code, as an array of objects. A code of −1 gives ``blank``."""
    return np.append(words.to_numpy(zero_copy_only=False), np.array([blank], object))[codes]


def as_objects(text: pa.DictionaryArray, blank: str | None = None) -> np.ndarray:
    """Text as a NumPy array of objects, with ``blank`` where it is null."""
    return spelled(text.dictionary, codes_of(text), blank)


def concatenate_text(columns: Sequence[pa.DictionaryArray]) -> pa.DictionaryArray:
    return pa.chunked_array(columns).unify_dictionaries().combine_chunks()


def as_floats(column: ColumnCells, decimal: str | None, missing: Sequence[str] = ()) -> np.ndarray:
    """A column's numbers, with NaN where a cell is missing."""
    kind = kind_of(column)
    if kind == "other":
        cell_type = column.dtype if isinstance(column, np.ndarray) else column.type
        raise BadValueError(0, f"holds values of type {cell_type}, not numbers")
    if kind == "text" and not is_boolean(column):
        values = _parsed(as_text(column, missing), decimal)
    elif isinstance(column, np.ndarray):
        values = column
    else:
        wanted = pa.float32() if kind == "float32" else pa.float64()
        floats = column if column.type == wanted else column.cast(wanted, safe=False)
        values = floats.to_numpy(zero_copy_only=False)
    for marker in missing:
        number = parse_number(marker, ".")
        if number is not None:
            values = np.where(values == number, np.nan, values)
    return values


def _parsed(text: pa.DictionaryArray, decimal: str | None) -> np.ndarray:
    """Parse each distinct word once: by Arrow if all are plain, and else one by one."""
    words = pc.if_else(pc.is_in(text.dictionary, _MISSING), None, text.dictionary)
    codes = codes_of(text)
    if decimal != ",":
        try:
            return np.append(words.cast(pa.float64()).to_numpy(zero_copy_only=False), np.nan)[codes]
        except pa.ArrowInvalid:
            pass
    listed = words.to_pylist()
    if all(word is None or word.lower() in _BOOLEANS for word in listed):
        listed = [word and _BOOLEANS[word.lower()] for word in listed]
    decimal = decimal or decimal_mark(word for word in listed if word)
    # The last entry is the one that a null's code picks.
    values = np.full(len(listed) + 1, np.nan)
    for code, word in enumerate(listed):
        if word is None:
            continue
        problem = "which is not a number"
        try:
            number = parse_number(word, decimal)
        except AmbiguousNumberError:
            number = None
            problem = (
                "whose comma could mark decimals or thousands; say which mark is the decimal one "
                "with --decimal"
            )
        if number is None:
            raise BadValueError(int((codes == code).argmax()), f"holds {word[:80]!r}, {problem}")
        values[code] = number
    return values[codes]
