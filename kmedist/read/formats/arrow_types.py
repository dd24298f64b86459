"""Bringing the many types of NumPy, pandas and Arrow down to the few that the scan reads.

Those are booleans, integers, float32, float64, strings (which may be dictionary-encoded), dates
and times, lists, and null. A gap in floats is null or NaN. Any other type that comes out, such as
a struct, marks a column that cannot be used.
"""

import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

# Registers the types in which pandas stores periods and intervals, or Arrow would give their codes.
import pandas.core.arrays.arrow.extension_types
import pyarrow as pa
import pyarrow.compute as pc

PandasColumn: TypeAlias = pd.Series | pd.Index | pd.Categorical
Column: TypeAlias = np.ndarray | PandasColumn | pa.Array | pa.ChunkedArray

# Why a column of durations is a measurement only if it is asked for.
DURATION = "a duration, which --columns takes in as seconds"
_TICKS_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_UUID_BYTES = 16


def arrow_batch(columns: Iterable[Column]) -> pa.RecordBatch:
    """Make a batch of equally long columns of any kind, by ``arrow_column``."""
    arrays = [arrow_column(column) for column in columns]
    return pa.RecordBatch.from_arrays(arrays, names=[""] * len(arrays))


def arrow_column(column: Column) -> pa.Array:
    """Convert one column to one of the types that the scan reads.

    UUIDs, periods and intervals become their usual text, decimals become numbers, and durations
    become seconds. Python objects of mixed types become text.
    """
    if isinstance(column, np.ndarray):
        column = _from_numpy(column)
    elif not isinstance(column, pa.Array | pa.ChunkedArray):
        column = _from_pandas(column)
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return _simplified(column)


def is_list_type(kind: pa.DataType) -> bool:
    """Say whether a type holds a list in each row."""
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def native_numbers(values: np.ndarray) -> np.ndarray:
    """Return an array in this machine's byte order, with floats of 32 or 64 bits."""
    if values.dtype.kind == "f" and values.dtype.itemsize not in (4, 8):
        return values.astype(np.float32 if values.dtype.itemsize < 4 else np.float64)
    if not values.dtype.isnative:
        return values.astype(values.dtype.newbyteorder("="))
    return values


def _from_numpy(values: np.ndarray) -> pa.Array | pa.ChunkedArray:
    kind = values.dtype.kind
    if values.ndim == 2 and kind in "biuf" and values.shape[1]:
        return pa.FixedSizeListArray.from_arrays(_from_numpy(values.ravel()), values.shape[1])
    if values.ndim > 1 or kind in "cV":
        return pa.nulls(len(values), pa.struct([(str(values.dtype), pa.null())]))
    if kind in "biuf":
        return pa.array(native_numbers(values))
    if kind in "SUT":
        return pa.array(values.astype(object), from_pandas=True)
    # pandas brings times in any unit to one that Arrow has.
    return _from_pandas(pd.Series(native_numbers(values), copy=False))


def _from_pandas(column: PandasColumn) -> pa.Array | pa.ChunkedArray:
    if isinstance(column.dtype, pd.SparseDtype):
        return _from_numpy(np.asarray(column))
    with suppress(pa.ArrowException, OverflowError):
        return pa.array(column, from_pandas=True)
    # A stray word among numbers is then found and named as it is in a text file.
    return pa.array([None if pd.isna(value) is True else str(value) for value in column], "string")


def _simplified(array: pa.Array) -> pa.Array:
    kind = array.type
    if kind in (pa.float64(), pa.float32(), pa.string()):
        return array
    if pa.types.is_dictionary(kind):
        values = _simplified(array.dictionary)
        if values.type != pa.string() or values.null_count:
            return values.take(array.indices)
        return pa.DictionaryArray.from_arrays(array.indices.cast(pa.int32()), values, safe=False)
    if isinstance(kind, pa.BaseExtensionType):
        return _from_extension(array)
    if pa.types.is_large_string(kind) or pa.types.is_string_view(kind):
        return array.cast(pa.string())
    if pa.types.is_float16(kind):
        return array.cast(pa.float32())
    if pa.types.is_duration(kind):
        ticks = array.cast(pa.int64()).cast(pa.float64(), safe=False)
        return pc.divide(ticks, float(_TICKS_PER_SECOND[kind.unit]))
    if pa.types.is_decimal(kind):
        return _from_decimals(array)
    if pa.types.is_fixed_size_binary(kind):
        return _spell_each_value(array, _key_as_text)
    if kind in (pa.binary(), pa.large_binary(), pa.binary_view()):
        return _from_bytes(array.cast(pa.large_binary()))
    return array


def _from_extension(array: pa.ExtensionArray) -> pa.Array:
    name = array.type.extension_name
    if name in ("pandas.period", "pandas.interval"):
        codes, distinct = pd.factorize(array.type.to_pandas_dtype().__from_arrow__(array))
        words = pa.array(map(str, distinct), pa.string())
        return words.take(pa.array(codes, mask=codes < 0))
    if name == "arrow.uuid":
        return _spell_each_value(array.storage, lambda key: str(uuid.UUID(bytes=key)))
    if name == "arrow.bool8":
        return array.storage.cast(pa.bool_())
    return _simplified(array.storage)


def _from_decimals(array: pa.Array) -> pa.Array:
    """Convert decimals to numbers. Warehouses keep ids in them, which floats would round."""
    with suppress(pa.ArrowInvalid):
        return array.cast(pa.int64())
    if array.type.scale == 0:
        return array.cast(pa.string())
    return array.cast(pa.float64(), safe=False)


def _from_bytes(array: pa.Array) -> pa.Array:
    """Convert bytes that are UTF-8 text, or UUIDs. Others, such as pictures, stay as they are."""
    lengths = pc.unique(pc.binary_length(array).drop_null()).to_pylist()
    if lengths == [_UUID_BYTES]:
        return _spell_each_value(array, _key_as_text)
    with suppress(pa.ArrowInvalid):
        return array.cast(pa.string())
    return array


def _key_as_text(key: bytes) -> str:
    """Spell a key of fixed length: as the text that it is, as a UUID, or in hexadecimal."""
    with suppress(UnicodeDecodeError):
        text = key.decode().rstrip("\0")
        if text and text.isprintable():
            return text
    return str(uuid.UUID(bytes=key)) if len(key) == _UUID_BYTES else key.hex()


def _spell_each_value(array: pa.Array, spell: Callable[[Any], str]) -> pa.Array:
    """Convert an array to text, calling ``spell`` once for each distinct value."""
    encoded = pc.dictionary_encode(array)
    words = pa.array(map(spell, encoded.dictionary.to_pylist()), pa.string())
    return words.take(encoded.indices)
