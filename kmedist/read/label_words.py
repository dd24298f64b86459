"""Labels that are text: one spelling for each class, and no stray word among responses."""

import unicodedata
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
import pyarrow as pa

from kmedist.errors import DataError
from kmedist.read.cells import BadCellError, as_floats
from kmedist.read.numbers import are_plain_numbers

_MAX_EXAMINED = 10_000
_MAX_CODE_LENGTH = 2
# Whole numbers may name so many classes, as chromosomes do beside X and Y.
_MAX_NUMBERED_CLASSES = 25


def _simplified(label: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", label).casefold().rstrip(".").split())


def class_spellings(labels: np.ndarray, known: Iterable[str] = ()) -> dict[str, str]:
    """Choose one spelling for labels that differ only in case or spacing, by their plain form.

    It is the ``known`` one, or else the commonest. Where case is what tells short codes apart, as
    among letters or the genotypes AA, Aa and aa, none is chosen.
    """
    words = [*known, *pd.Series(labels).value_counts().index]
    spellings: dict[str, str] = {}
    for word in words:
        spellings.setdefault(_simplified(word), word)
    are_codes = all(len(word) <= _MAX_CODE_LENGTH for word in words)
    has_genotypes = any(len(word) == 2 and word != word.lower() == 2 * word[1] for word in words)
    if are_codes and (has_genotypes or len(spellings) not in (2, 3)):
        return {}
    return spellings


def respelled(labels: np.ndarray, spellings: Mapping[str, str]) -> np.ndarray:
    """Give each label the spelling that ``class_spellings`` chose. Gaps stay."""
    codes, words = pd.factorize(labels)
    chosen = [spellings.get(_simplified(word), word) for word in words]
    return np.array([*chosen, None], object)[codes]


def refuse_stray_words(labels: np.ndarray, name: str, decimal: str | None) -> None:
    """Refuse a word among numbers that would be responses, and not the names of classes."""
    words = [word for word in pd.unique(labels)[:_MAX_EXAMINED] if word]
    numbers = [word for word in words if are_plain_numbers([word])]
    if 2 * len(numbers) <= len(words):
        return
    are_whole = all(word.lstrip("+-").isdecimal() for word in numbers)
    if are_whole and len(numbers) <= min(_MAX_NUMBERED_CLASSES, max(4, len(labels) // 3)):
        return
    try:
        as_floats(pa.array(words, pa.string()), decimal)
    except BadCellError as error:
        raise DataError(
            f"The labels are numbers, but column {name!r} {error.problem}. Mend it, or list it in "
            "na_values (--na-values) and drop such examples (--missing drop)."
        ) from None
