"""Fitting the preprocessor to a survey. Earlier data's steps hold, so new rows get its features."""

from collections import Counter

import numpy as np

from kmedist.data.preprocessing import GAP, Calendar, Impute, Indicate, OneHot, Preprocessor, Step
from kmedist.read.catalog import Catalog
from kmedist.read.layout import MOST_CATEGORIES_ASKED_FOR, UNPOOLED_CATEGORIES, Layout
from kmedist.read.numbers import without_zero_fraction
from kmedist.read.options import ReadOptions
from kmedist.read.survey import RowStatistics, Survey


def fit_preprocessor(
    layout: Layout, survey: Survey, catalog: Catalog, options: ReadOptions
) -> Preprocessor:
    """The steps that follow parsing. The layout's transforms were applied during that."""
    statistics = survey.statistics
    numbers = [name for name in layout.features if name not in layout.text]
    steps: list[Step] = [Calendar(name) for name in layout.dates]
    steps += map(Indicate, _indicated(layout, statistics, catalog, options))
    means = _means(survey, catalog, options)
    steps += [Impute(name, GAP if options.is_compared else means[name]) for name in numbers]
    steps += _encodings(layout, statistics, catalog, options)
    return Preprocessor(tuple(layout.features), tuple(steps))


def _indicated(
    layout: Layout, statistics: RowStatistics, catalog: Catalog, options: ReadOptions
) -> list[str]:
    """The columns of numbers whose gaps are marked. A gap in text is in no category anyway."""
    if options.earlier.get("means") is not None:
        names = catalog.names.find_all(options.earlier.get("indicated", ()))
    else:
        names = list(statistics.gaps.counts) if layout.missing == "indicate" else []
    return [name for name in layout.features if name in names and name not in layout.text]


def _means(survey: Survey, catalog: Catalog, options: ReadOptions) -> dict[str, float]:
    statistics = survey.statistics
    column_means = (statistics.sums / np.maximum(statistics.counts, 1)).tolist()
    means = dict(zip(survey.number_names, column_means, strict=True))
    for earlier_name, mean in (options.earlier.get("means") or {}).items():
        if name := catalog.names.find(earlier_name):
            means[name] = mean
    return means


def _encodings(
    layout: Layout, statistics: RowStatistics, catalog: Catalog, options: ReadOptions
) -> list[OneHot]:
    encodings = {name: _encoding(name, statistics.words[name]) for name in layout.text}
    for earlier_name, known in (options.earlier.get("categories") or {}).items():
        name = catalog.names.find(earlier_name)
        if name is None or name not in encodings:
            continue
        own = encodings[name]
        earlier = OneHot(name, tuple(known), earlier_name in options.earlier.get("pooled", ()))
        if options.is_compared and not earlier.is_pooled:
            words = sorted(set(map(earlier.respell, own.categories)))
            encodings[name] = own if own.is_pooled else OneHot(name, tuple(words))
        else:
            earlier.warn_of_unseen(map(category_of, statistics.words[name]))
            encodings[name] = earlier
    return list(encodings.values())


def _encoding(name: str, words: Counter[str]) -> OneHot:
    counts = Counter[str]()
    for word, count in words.items():
        counts[category_of(word)] += count
    if len(counts) <= MOST_CATEGORIES_ASKED_FOR:
        return OneHot(name, tuple(sorted(counts)))
    commonest = sorted(counts, key=lambda word: (-counts[word], word))[:UNPOOLED_CATEGORIES]
    return OneHot.pooling(name, sorted(commonest))


def category_of(word: str) -> str:
    """The one spelling of true, false and whole numbers, which each program writes its own way."""
    return word.lower() if word.lower() in ("true", "false") else without_zero_fraction(word)
