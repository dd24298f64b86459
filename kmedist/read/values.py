"""Converting a column, as any format gives it, to numbers, text or times; and telling which it is.

Text is held as Arrow dictionary arrays, so each distinct word is tidied or parsed only once.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Literal, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmedist.data.dates import DATE, BadDateError, on_clock_of, parse_dates
from kmedist.data.spelling import MISSING
from kmedist.read.formats.arrow_types import arrow_column
from kmedist.read.numbers import (
    AmbiguousNumberError,
    are_plain_numbers,
    decimal_mark,
    looks_numeric,
    parse_number,
)

# The cells of one column. Wide matrices come as NumPy arrays, and all else as Arrow arrays.
ColumnCells: TypeAlias = np.ndarray | pa.Array
# What a column's type says that it holds. "float32" is any float of at most 32 bits.
StoredType: TypeAlias = Literal["float32", "number", "text", "other"]
# What a format with types says of a column that could be taken for something else.
DeclaredType: TypeAlias = Literal["text", "boolean"] | None
# What a column's first cells show. It is "unsure" if only all the rows can tell numbers from text.
Content: TypeAlias = Literal["number", "text", "unsure", "dates", "unusable"]

_MISSING = pa.array(sorted(MISSING))
_NO_WORD = pa.scalar(None, pa.string())
_BOOLEANS = {"false": "0", "true": "1"}
_TIMES = "datetime64[us]"
_DATE_OR_TIME = re.compile(rf"{DATE}|\d\d?:\d\d(:\d\d.*)?")
_FRACTION = re.compile(r"\d[.,]\d|\d[eE][-+]\d")
_DIGITS_OF_A_CODE = re.compile(r"\d{3,}")
_CODE_WITH_LETTERS = re.compile(r"[A-Z]+-?\d{3,}[A-Za-z]*|\d{3,}[A-Z]{1,2}")
# Fewer codes with letters than this, among numbers, are more likely slips of typing.
_MIN_LETTERED_CODES = 3
# Text with fractions and more values than this holds measurements, whatever its type says.
_MAX_FRACTIONAL_CODES = 100
_MAX_WIDTH_OF_A_SHORT_CODE = 4
_MAX_SHORT_CODES = 12
_GLANCED_CELLS = 8


class BadValueError(Exception):
    """A cell that cannot be converted. Whoever catches this knows the file and the column.

    ``problem`` completes a sentence that begins with the column's name.
    """

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(row, problem)
        self.row = row
        self.problem = problem


def as_arrow(column: ColumnCells) -> pa.Array:
    return column if isinstance(column, pa.Array) else arrow_column(column)


def is_boolean(column: ColumnCells) -> bool:
    return column.dtype == bool if isinstance(column, np.ndarray) else column.type == pa.bool_()


def stored_type(column: ColumnCells) -> StoredType:
    """Classify a column by its type alone. Arrow's booleans count as text."""
    if isinstance(column, np.ndarray):
        if column.dtype.kind == "f" and column.dtype.itemsize <= 4:
            return "float32"
        if column.dtype.kind in "biuf":
            return "number"
        return "text" if column.dtype.kind in "OSUT" else "other"
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    if kind == pa.float32():
        return "float32"
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return "number"
    return "other" if pa.types.is_nested(kind) or pa.types.is_temporal(kind) else "text"


def as_text(column: ColumnCells, missing: Sequence[str] = ()) -> pa.DictionaryArray:
    """Convert to trimmed text, coded in order of first appearance.

    Cells that are blank or among ``missing`` become null.
    """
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
        problem = f"holds values of type {array.type}, which cannot be read as text"
        raise BadValueError(0, problem) from None
    tidied = _tidied(words, missing)
    if tidied.equals(words):
        return pa.DictionaryArray.from_arrays(encoded.indices, words, safe=False)
    merged = pc.dictionary_encode(tidied)
    indices = merged.indices.take(encoded.indices)
    return pa.DictionaryArray.from_arrays(indices, merged.dictionary, safe=False)


def _as_integers_if_whole(floats: pa.Array) -> pa.Array:
    """Make codes that passed through floats read 7, and not 7.0. NaN becomes null."""
    floats = pc.if_else(pc.is_nan(floats), None, floats)
    is_whole = pc.and_(pc.equal(pc.floor(floats), floats), pc.less(pc.abs(floats), 2.0**62))
    return floats.cast(pa.int64(), safe=False) if pc.all(is_whole).as_py() else floats


def _tidied(words: pa.Array, missing: Sequence[str]) -> pa.Array:
    words = pc.utf8_trim_whitespace(pc.utf8_rtrim(words, "\0"))
    if pc.all(pc.string_is_ascii(words)).as_py() is False:
        composed = [unicodedata.normalize("NFC", word) for word in words.to_pylist()]
        words = pa.array(composed, pa.string())
    is_missing = pc.is_in(words, _missing_words(tuple(missing)))
    return pc.if_else(is_missing, _NO_WORD, words) if is_missing.true_count else words


@lru_cache
def _missing_words(missing: tuple[str, ...]) -> pa.Array:
    return pa.array(["", *missing])


def codes_of(text: pa.DictionaryArray) -> np.ndarray:
    """Return each cell's position in the dictionary, or −1 where it is null."""
    return (text.indices.fill_null(-1) if text.null_count else text.indices).to_numpy()


def spelled(words: pa.Array, codes: np.ndarray, blank: str | None = None) -> np.ndarray:
    """Look up the word for each code, as an array of objects. A code of −1 gives ``blank``."""
    return np.append(words.to_numpy(zero_copy_only=False), np.array([blank], object))[codes]


def as_objects(text: pa.DictionaryArray, blank: str | None = None) -> np.ndarray:
    """Convert text to a NumPy array of objects, with ``blank`` where it is null."""
    return spelled(text.dictionary, codes_of(text), blank)


def concatenate_text(columns: Sequence[pa.DictionaryArray]) -> pa.DictionaryArray:
    if len(columns) == 1:
        return columns[0]
    return pa.chunked_array(columns).unify_dictionaries().combine_chunks()


def as_floats(column: ColumnCells, decimal: str | None, missing: Sequence[str] = ()) -> np.ndarray:
    """Convert to numbers, with NaN where a cell is blank, a usual missing word or in ``missing``.

    ``decimal`` is the decimal mark of numbers that are held as text, or None if it is not known.
    """
    kind = stored_type(column)
    if kind == "other":
        cell_type = column.dtype if isinstance(column, np.ndarray) else column.type
        raise BadValueError(0, f"holds values of type {cell_type}, not numbers")
    if kind == "text" and not is_boolean(column):
        values = _parse_numbers(as_text(column, missing), decimal)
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


def _parse_numbers(text: pa.DictionaryArray, decimal: str | None) -> np.ndarray:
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


def is_dated(column: ColumnCells) -> bool:
    """Say whether a column's own type is that of dates."""
    if isinstance(column, np.ndarray):
        return column.dtype.kind == "M"
    return pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)


def as_times(
    column: ColumnCells, form: str, missing: Sequence[str], zone: str | None = None
) -> np.ndarray:
    """Convert to ``datetime64[us]``, with NaT for a gap. See ``parse_dates`` for the arguments."""
    array = as_arrow(column)
    if is_dated(array):
        if pa.types.is_timestamp(array.type) and array.type.tz:
            if zone:
                return on_clock_of(zone, array.to_numpy(zero_copy_only=False))
            array = pc.local_timestamp(array)
        return array.to_numpy(zero_copy_only=False).astype(_TIMES)
    text = as_text(array, [*MISSING, "NaT", *missing])
    codes = codes_of(text)
    try:
        times = parse_dates(text.dictionary, form, zone)
    except BadDateError as error:
        raise BadValueError(int((codes == error.position).argmax()), error.problem) from None
    return np.append(times, np.array("NaT", _TIMES))[codes]


def as_days(
    column: ColumnCells, form: str, missing: Sequence[str], zone: str | None = None
) -> np.ndarray:
    """Convert to days since 1970, with NaN for a gap."""
    times = as_times(column, form, missing, zone)
    return (times - np.datetime64(0, "us")) / np.timedelta64(1, "D")


def words_in(arrays: Sequence[ColumnCells], missing: Sequence[str] = ()) -> list[str]:
    """List as text the cells of some pieces of a column, but for those that mean a gap."""
    words = (word for array in arrays for word in as_text(array, missing).to_pylist())
    return [word for word in words if word is not None and word not in MISSING]


def content_of(
    arrays: Sequence[ColumnCells], is_typed: bool, missing: Sequence[str] = ()
) -> Content:
    """Tell what a column holds from its first cells in a few tables.

    ``is_typed`` says that its format tells text from numbers.
    """
    kinds = {stored_type(array) for array in arrays}
    if kinds & {"number", "float32"}:
        return "number"
    if "other" in kinds:
        others = [array for array in arrays if not is_dated(array)]
        are_text = len(others) < len(arrays) and all(stored_type(each) == "text" for each in others)
        return "dates" if are_text else "unusable"
    try:
        # A glance settles most columns, which matters when there are thousands.
        first = words_in([array[:_GLANCED_CELLS] for array in arrays[:1]], missing)
        if not is_typed and 2 * len(first) > _GLANCED_CELLS and _are_measurements(first):
            return "number"
        words = words_in(arrays, missing)
    except BadValueError:
        return "unusable"
    if not words:
        return "unsure"
    if all(map(_DATE_OR_TIME.fullmatch, words)):
        return "dates"
    counts = Counter(words)
    if is_typed:
        return "number" if are_meant_as_numbers(counts, is_typed) else "text"
    n_numeric = sum(count for word, count in counts.items() if looks_numeric(word))
    if not n_numeric or _are_codes(counts):
        return "text"
    may_be_codes = any(map(_CODE_WITH_LETTERS.fullmatch, counts)) or _are_padded(list(counts))
    return "number" if 2 * n_numeric >= len(words) and not may_be_codes else "unsure"


def _are_measurements(words: list[str]) -> bool:
    """Say whether a few words are all numbers, and could not be the first of a column of codes."""
    return all(map(looks_numeric, words)) and not all(map(_DIGITS_OF_A_CODE.fullmatch, words))


def are_meant_as_numbers(counts: Mapping[str, int], is_typed: bool) -> bool:
    """Say whether a column with these words, each in so many rows, is one of numbers.

    A few stray words do not make it text: they are refused. Text in a typed format is believed to
    be text, unless it holds fractions that are too varied to be codes.
    """
    words = [word for word in counts if word not in MISSING]
    numeric = [word for word in words if looks_numeric(word)]
    if not numeric or 2 * len(numeric) < len(words):
        return False
    if not is_typed:
        return not _are_codes(counts)
    n_rows = sum(counts[word] for word in words)
    are_varied = 2 * len(words) > n_rows or len(words) > _MAX_FRACTIONAL_CODES
    has_fractions = any(map(_FRACTION.search, numeric))
    return are_varied and has_fractions and not any(map(_is_zero_padded, numeric))


def _is_zero_padded(word: str) -> bool:
    return word.startswith("0") and word[1:2].isdecimal()


def _are_padded(words: Sequence[str]) -> bool:
    """Say whether words are three or more digits of one width, and some have leading zeros."""
    has_one_width = len(set(map(len, words))) == 1
    are_digits = all(map(_DIGITS_OF_A_CODE.fullmatch, words))
    return has_one_width and are_digits and any(map(_is_zero_padded, words))


def are_padded_codes(counts: Mapping[str, int]) -> bool:
    """Say whether words, each in so many rows, are codes that are all digits, such as 01234.

    Instruments pad quantities too, such as the bearing 045 and the time 0830. So codes must recur,
    and short ones must be few.
    """
    words = [word for word in counts if word not in MISSING]
    if not _are_padded(words) or 2 * len(words) > sum(counts[word] for word in words):
        return False
    return len(words[0]) > _MAX_WIDTH_OF_A_SHORT_CODE or len(words) <= _MAX_SHORT_CODES


def _are_codes(words: Mapping[str, int]) -> bool:
    """Say whether words are codes such as 21864 and 90178A, of which some have letters."""
    lettered = [word for word in words if _CODE_WITH_LETTERS.fullmatch(word)]
    if len(lettered) < _MIN_LETTERED_CODES:
        return False
    return all(_DIGITS_OF_A_CODE.fullmatch(word) for word in words if looks_numeric(word))


def declared_type(arrays: Sequence[ColumnCells]) -> DeclaredType:
    """Say what the type of some pieces of a column declares, in a format that has types."""
    if arrays and all(map(is_boolean, arrays)):
        return "boolean"
    return "text" if {stored_type(array) for array in arrays} == {"text"} else None


def holds_plain_numbers(arrays: Sequence[ColumnCells]) -> bool:
    """Say whether some pieces of a column can be held as numbers with nothing lost."""
    if any(stored_type(array) != "text" for array in arrays):
        return all(stored_type(array) in ("number", "float32") for array in arrays)
    try:
        return are_plain_numbers(words_in(arrays))
    except BadValueError:
        return False
