"""The different ways in which people and programs write one word.

Labels, categories and covariates all go by these rules, so ``Ill``, ``ill`` and ``ILL `` are one
value wherever they are read.
"""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

# The words that mean "missing" in a column of text.
MISSING_WORDS = ("NA", "N/A", "n/a", "NaN", "nan", "NULL", "<NA>", "#N/A")
# Among numbers these do too, since there they can be no category.
_MISSING_AMONG_NUMBERS = ("Null", "None", "-nan", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!")
# All that means "missing" in a column of numbers.
MISSING = frozenset(
    spelling
    for word in (*MISSING_WORDS, *_MISSING_AMONG_NUMBERS)
    for spelling in (word, word.lower(), word.upper())
) | {"", "-", "–", "—", "?", ".", "n.a.", "#NAME?", "#NULL!", "\\N"}

_WHOLE_FLOAT = re.compile(r"-?(0|[1-9]\d{0,14})\.0+|-?\d\.\d+e\+0\d")
# Characters of no width, and a terminal's colour codes, come along when text is pasted.
_INVISIBLE = re.compile(r"[\u00ad\u200b\u2060\ufeff]|\x1b\[[\d;]*m")
# A space between two digits keeps two numbers apart.
_IDLE_SPACE = re.compile(r"(?<!\d) | (?!\d)")
# Pairs of alleles, such as Aa, a/a or AaBb.
_GENOTYPE = re.compile(r"(?:([a-z])/?\1 ?)+", re.IGNORECASE)
_HETEROZYGOUS = re.compile(r"[A-Z]/?[a-z]")
_MAX_CODE_LENGTH = 2
# If more short codes than this come in both cases, they are an alphabet and not slips of typing.
_MAX_MISTYPED_CODES = 3


def without_zero_fraction(word: str) -> str:
    """Turn 7.0 into 7, as a code was written before it passed through a column of floats."""
    if _WHOLE_FLOAT.fullmatch(word) and float(word).is_integer():
        return str(int(float(word)))
    return word


def canonical_word(word: str) -> str:
    """Give true, false and whole numbers one spelling, since each program writes its own."""
    if word.lower() in ("true", "false"):
        return word.lower()
    return without_zero_fraction(word)


def fold_spelling(word: str) -> str:
    """Return the form that words share if they differ only in case, spacing or a full stop."""
    visible = _INVISIBLE.sub("", unicodedata.normalize("NFKC", word))
    spaced = " ".join(visible.casefold().split())
    return _IDLE_SPACE.sub("", spaced.rstrip(". ") or spaced)


def word_codes(words: Iterable[str]) -> np.ndarray:
    """Hash words to whole floats, which all spellings of a word share. Stores depend on these.

    Very short words keep their case, since it may be all that tells codes such as Aa and aa apart.
    """
    codes = []
    for word in map(canonical_word, words):
        folded = word if len(word) <= _MAX_CODE_LENGTH else fold_spelling(word)
        digest = hashlib.blake2b(folded.encode(errors="replace"), digest_size=6).digest()
        codes.append(int.from_bytes(digest))
    return np.array(codes, np.float64)


@dataclass(frozen=True)
class Spellings:
    """One spelling for each value of a column of text.

    Attributes
    ----------
    chosen
        The spelling for each folded form. It is empty where case tells the values apart.
    known
        The values of earlier data or of a model, which are never respelled.
    """

    chosen: dict[str, str]
    known: frozenset[str] = frozenset()

    @classmethod
    def from_counts(cls, counts: Mapping[str, int], known: Iterable[str] = ()) -> Self:
        """Choose the ``known`` spelling of each value, or else the commonest in ``counts``.

        A tie goes to the word that ``counts`` has first.
        """
        known = list(known)
        commonest_first = sorted(counts, key=lambda word: -counts[word])
        words = list(dict.fromkeys([*known, *commonest_first]))
        chosen: dict[str, str] = {}
        if not _is_case_meaningful(words):
            for word in words:
                chosen.setdefault(fold_spelling(word), word)
        return cls(chosen, frozenset(known))

    @classmethod
    def from_words(cls, words: np.ndarray, known: Iterable[str] = ()) -> Self:
        """Choose spellings for an (n,) array of text, in which None is a gap."""
        return cls.from_counts(count_words(words), known)

    def respell(self, word: str) -> str:
        """Return a word's chosen spelling, or the word itself if it has none."""
        if word in self.known:
            return word
        return self.chosen.get(fold_spelling(word), word)

    def respell_all(self, words: np.ndarray) -> np.ndarray:
        """Respell an (n,) array of text. Gaps stay None."""
        codes, distinct = pd.factorize(words)
        # The last entry is the one that a gap's code picks.
        return np.array([*map(self.respell, distinct), None], object)[codes]


def count_words(words: np.ndarray) -> dict[str, int]:
    """Count each word of an (n,) array of text, in order of first appearance. None is skipped."""
    codes, distinct = pd.factorize(words)
    return dict(zip(distinct, np.bincount(codes[codes >= 0]).tolist(), strict=True))


def _is_case_meaningful(words: list[str]) -> bool:
    """Say whether distinct words are genotypes (AA, Aa, aa) or the letters of an alphabet."""
    genotypes = [word for word in words if _GENOTYPE.fullmatch(word)]
    if 2 * len(genotypes) > len(words) and any(map(_HETEROZYGOUS.search, genotypes)):
        return True
    if any(len(word) > _MAX_CODE_LENGTH for word in words):
        return False
    n_spellings = Counter(map(fold_spelling, words))
    n_in_both_cases = sum(count > 1 for count in n_spellings.values())
    # Where a and A are all there is, nothing but case can be meant.
    is_one_letter = len(n_spellings) == 1 and len(words) > 1
    return is_one_letter or n_in_both_cases > _MAX_MISTYPED_CODES
