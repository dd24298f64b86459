"""Telling from a column's first cells what it holds."""

import re
from collections.abc import Sequence

import numpy as np

from kmedist.readers.cells import BadCellError, ColumnCells, as_floats, as_text, kind_of
from kmedist.readers.numbers import MISSING, are_mostly_numbers, are_plain_numbers, looks_numeric

_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE_OR_TIME = re.compile(
    rf"(\d{{1,4}}([-/.])\d\d?\2|\d\d?[- ]{_MONTH}[- ]|{_MONTH} \d\d?,? )\d{{2,4}}([ T].*)?"
    r"|\d\d?:\d\d(:\d\d.*)?"
)
_NAME_OF_AN_INDEX = re.compile(r"(.*[_. ])?(id|idx|index|row|no|nr)\.?|x", re.IGNORECASE)
_UNUSABLE = "neither numbers nor text"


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
        return _UNUSABLE
    try:
        # A few cells settle most columns, which matters when there are thousands.
        words = words_in([array[:8] for array in arrays[:1]])
        if len(words) <= 4 or not all(map(looks_numeric, words)):
            words = words_in(arrays)
    except BadCellError:
        return _UNUSABLE
    if words and all(map(_DATE_OR_TIME.fullmatch, words)):
        return "dates or times"
    return "number" if are_mostly_numbers(words) else "text"


def holds_plain_numbers(arrays: Sequence[ColumnCells]) -> bool:
    """Whether a column can be carried as numbers with nothing lost."""
    if any(kind_of(array) != "text" for array in arrays):
        return all(kind_of(array) in ("number", "float32") for array in arrays)
    try:
        return are_plain_numbers(words_in(arrays))
    except BadCellError:
        return False


def looks_like_row_numbers(name: str, arrays: Sequence[ColumnCells]) -> bool:
    """Whether a column counts up, or has distinct whole numbers and the name of an index."""
    if not arrays:
        return False
    try:
        values = np.concatenate([as_floats(array, ".") for array in arrays])
    except BadCellError:
        return False
    if len(values) < 6 or not np.isfinite(values).all() or (values % 1 != 0).any():
        return False
    values = values.astype(np.float64)
    if np.mean(np.diff(values) == 1) >= 0.75:
        return True
    all_differ = len(np.unique(values)) == len(values)
    return all_differ and len(values) >= 50 and bool(_NAME_OF_AN_INDEX.fullmatch(name))
