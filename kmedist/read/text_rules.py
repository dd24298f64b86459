"""Telling a column of categories from ids, free text, and text that would leak the label.

Text with few values is taken for categories. The rules here are for text with more, which has to
show that its values recur, and that they are shared among bags as measurements are.
"""

import re
from collections import Counter
from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from kmedist.data.spelling import Spellings, canonical_word

RARELY_REPEATS = "text that rarely repeats, as ids and free text do"
FREE_TEXT = "free text"
ID = "it is an id"
NAMES_SETS_OF_BAGS = "its values are peculiar to sets of bags"
PECULIAR_TO_LABELS = "its values are peculiar to the labels"

# Of a column with more values, so many of the commonest get a category each.
MAX_COMMON_VALUES = 50
# A word that fewer rows have is rare.
MIN_ROWS_OF_A_CATEGORY = 3
_MIN_SHARE_NOT_RARE = 0.25
_MIN_SHARE_OF_THE_COMMONEST = 0.002
_MAX_WORDS_IN_A_CATEGORY = 8
_PERIOD = re.compile(r"(19|20)\d\d([-/]\d\d?|-?[QW]\d\d?)")
_NUMBERED = re.compile(r"(\D*)(\d{1,15})(\D*)")
_MIN_PAIRS = 10
_MIN_PURE_SHARE = 0.9
_MAX_PURE_SHARE_BY_CHANCE = 0.7


def count_categories(words: Mapping[str, int]) -> Counter[str]:
    """Add up the rows of words that differ only in spelling, under their commonest spelling."""
    canonical = Counter[str]()
    for word in sorted(words):
        canonical[canonical_word(word)] += words[word]
    spellings = Spellings.from_counts(canonical)
    categories = Counter[str]()
    for word, count in canonical.items():
        categories[spellings.respell(word)] += count
    return categories


def commonest(counts: Mapping[str, int], n_words: int) -> list[str]:
    """List the ``n_words`` commonest words. A tie goes to the word that sorts first."""
    return sorted(counts, key=lambda word: (-counts[word], word))[:n_words]


def reason_against_categories(words: Counter[str], n_filled: int) -> str | None:
    """Say why many-valued text is no set of categories, by its words' counts alone.

    ``n_filled`` rows have a word. ``words`` may lack the rarest.
    """
    recurring = {word: count for word, count in words.items() if count >= MIN_ROWS_OF_A_CATEGORY}
    common = commonest(recurring, MAX_COMMON_VALUES)
    is_rare = (
        len(common) < 2
        or sum(recurring.values()) < _MIN_SHARE_NOT_RARE * n_filled
        or sum(words[word] for word in common) < _MIN_SHARE_OF_THE_COMMONEST * n_filled
    )
    if is_rare:
        return RARELY_REPEATS
    if np.median([len(word.split()) for word in common]) > _MAX_WORDS_IN_A_CATEGORY:
        return FREE_TEXT
    return None


def are_periods(words: Mapping[str, int]) -> bool:
    """Say whether all words are months, quarters or weeks, such as 2024-03 or 2024Q1."""
    return all(map(_PERIOD.fullmatch, words))


def numbers_within(values: np.ndarray) -> np.ndarray | None:
    """Extract the numbers of (n,) words that differ in nothing else, such as cell_1 and cell_2.

    A gap becomes NaN. Return None for any other text.
    """
    codes, distinct = pd.factorize(values)
    matches = [_NUMBERED.fullmatch(word) for word in distinct]
    numbered = [match for match in matches if match]
    if len(numbered) < len(matches) or len({match.group(1, 3) for match in numbered}) != 1:
        return None
    return np.array([*(float(match[2]) for match in numbered), np.nan])[codes]


def lie_in_runs(values: np.ndarray) -> bool:
    """Say whether the rows with each of some (n,) words lie together, as one subject's rows do."""
    codes, distinct = pd.factorize(values[pd.notna(values)])
    return bool(np.count_nonzero(np.diff(codes)) < 1.1 * len(distinct))


def divides_bags(values: np.ndarray, bags: np.ndarray) -> bool:
    """Say whether the bags fall into sets that share no word, far more than chance would have it.

    Such words name a site, a batch, a subject or a class, just as a fact about the bags would.
    ``values`` and ``bags`` have each sampled row's word and its bag's code. The commonest word has
    no say, since a placeholder such as "unknown" would join all the sets.
    """
    codes = _without_commonest(pd.factorize(values)[0])
    bags = bags[codes >= 0]
    codes = codes[codes >= 0]
    if len(codes) < _MIN_PAIRS:
        return False
    apart = _share_outside_largest_set(codes, bags)
    by_chance = _share_outside_largest_set(np.random.default_rng(0).permutation(codes), bags)
    return apart > by_chance + min(0.25, 0.05 + 3 * by_chance)


def _without_commonest(codes: np.ndarray) -> np.ndarray:
    """Make a gap, which has the code −1, of the commonest code."""
    return np.where(codes == np.bincount(codes[codes >= 0], minlength=1).argmax(), -1, codes)


def _share_outside_largest_set(codes: np.ndarray, bags: np.ndarray) -> float:
    """Join each row's word and bag in a graph, and measure the rows outside its largest part."""
    bag_nodes = codes.max() + 1 + pd.factorize(bags)[0]
    n_nodes = bag_nodes.max() + 1
    graph = sparse.coo_array((np.ones(len(codes)), (codes, bag_nodes)), shape=(n_nodes, n_nodes))
    _, components = connected_components(graph, directed=False)
    return float(1 - np.bincount(components[codes]).max() / len(codes))


def gives_labels_away(
    values: np.ndarray, common: list[str], units: np.ndarray, labels: np.ndarray
) -> bool:
    """Say whether nearly every word occurs with one label only, as ``tumour_17.png`` would.

    The (n,) arrays have each sampled row's word, the code of its bag or of itself, and its label.
    The words are judged as they are written, and as a model would see them: the ``common`` ones
    apart, all the others as one, and a gap as one more.
    """
    is_labelled = pd.notna(labels)
    values = values[is_labelled]
    units = pd.factorize(units[is_labelled])[0]
    classes = pd.factorize(labels[is_labelled])[0]
    written = _without_commonest(pd.factorize(values)[0])
    encoded = np.where(pd.isna(values), 0, 2 + pd.Index(common).get_indexer(values))
    class_of_unit = np.zeros(len(units), np.int64)
    class_of_unit[units] = classes
    shuffled = np.random.default_rng(0).permutation(class_of_unit[: units.max(initial=0) + 1])
    return any(
        _pure_share(codes, units, classes) >= _MIN_PURE_SHARE
        and _pure_share(codes, units, shuffled[units]) <= _MAX_PURE_SHARE_BY_CHANCE
        for codes in (written, encoded)
    )


def _pure_share(codes: np.ndarray, units: np.ndarray, classes: np.ndarray) -> float:
    """Measure how often a unit's word, if other units have it too, occurs in one class only.

    The commonest class is left out, since most words occur only with it if it is large enough.
    """
    pairs = pd.DataFrame({"word": codes, "unit": units, "class": classes})
    pairs = pairs[codes >= 0].drop_duplicates(["word", "unit"])
    by_word = pairs.groupby("word")["class"]
    is_judged = by_word.transform("size") > 1
    is_judged &= pairs["class"] != np.bincount(classes, minlength=1).argmax()
    if is_judged.sum() < _MIN_PAIRS:
        return 0.0
    return float((by_word.transform("nunique") == 1)[is_judged].mean())
