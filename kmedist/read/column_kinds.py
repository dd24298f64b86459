"""Telling from a column's first cells what it holds."""

import re
from collections.abc import Sequence

from kmedist.read.cells import (
    BadValueError,
    ColumnCells,
    DeclaredType,
    as_text,
    is_boolean,
    kind_of,
)
from kmedist.read.numbers import MISSING, are_mostly_numbers, are_plain_numbers, looks_numeric
from kmedist.read.times import DATE, is_dated

DATES = "dates or times"
WINDOW_TIMES = "its times make the windows"
_DATE_OR_TIME = re.compile(rf"{DATE}|\d\d?:\d\d(:\d\d.*)?")
UNUSABLE = "neither numbers nor text"


def words_in(arrays: Sequence[ColumnCells]) -> list[str]:
    """The cells that are not missing, as text."""
    words = (word for array in arrays for word in as_text(array).to_pylist())
    return [word for word in words if word is not None and word not in MISSING]


def feature_kind(arrays: Sequence[ColumnCells]) -> str:
    """Either "number" or "text", or else the reason why the column is no feature.

    With nothing to go by it is text, which loses nothing.
    """
    kinds = {kind_of(array) for array in arrays}
    if kinds & {"number", "float32"}:
        return "number"
    if "other" in kinds:
        return DATES if all(map(is_dated, arrays)) else UNUSABLE
    try:
        # A few cells settle most columns, which matters when there are thousands.
        words = words_in([array[:8] for array in arrays[:1]])
        if len(words) <= 4 or not all(map(looks_numeric, words)):
            words = words_in(arrays)
    except BadValueError:
        return UNUSABLE
    if words and all(map(_DATE_OR_TIME.fullmatch, words)):
        return DATES
    return "number" if are_mostly_numbers(words) else "text"


def declared_type(arrays: Sequence[ColumnCells]) -> DeclaredType:
    """What the type of a column says, in a format that has types."""
    if arrays and all(map(is_boolean, arrays)):
        return "boolean"
    return "text" if {kind_of(array) for array in arrays} == {"text"} else None


def holds_plain_numbers(arrays: Sequence[ColumnCells]) -> bool:
    """Whether a column can be carried as numbers with nothing lost."""
    if any(kind_of(array) != "text" for array in arrays):
        return all(kind_of(array) in ("number", "float32") for array in arrays)
    try:
        return are_plain_numbers(words_in(arrays))
    except BadValueError:
        return False
