"""Telling facts about bags, row numbers, ids, clocks and copies of the label from measurements.

Such columns say where a row stands in its file, or how large its bag is, and that often follows
the label. They are told by their values. A name counts only where the values could be either.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from kmedist.read.names import is_name_of_a_clock, words_of

ROW_NUMBER = "it numbers the rows"
NESTED_ID = "it names parts of bags"
CLOCK = "it is a clock"
LABEL_COPY = "it restates the label"
GAPS_COPY_LABEL = "its gaps restate the label"

_WORD_OF_A_CLOCK = re.compile(r"(.* )?(time ?stamp|datetime|ts|epoch|unix|elapsed|clock)( .*)?")
_NAME_OF_AN_INDEX = re.compile(
    r"(.* )?(id|idx|index|row|rowid|rownum|no|nr|counter)"
    r"|(row|line|event|cell|object|image|record|serial) (number|num)|event"
)
# Quantities that are often laid out on a grid, or sorted, so that they look like a counter.
_NAME_OF_A_QUANTITY = re.compile(
    r"[xyz]\d*|(.* )?(year|month|week|day|hour|age|dose|dosage|conc|concentration|wavelength|nm"
    r"|wavenumber|frequency|freq|hz|mass|mz|depth|height|altitude|distance|angle|temperature|temp"
    r"|size|length|weight|price)s?( .*)?"
)
# Amounts that run into billions, as seconds since 1970 do.
_NAME_OF_AN_AMOUNT = re.compile(
    r"(.* )?(revenue|sale|income|profit|cost|asset|debt|budget|gdp|amount|total|volume|population"
    r"|byte|count|usd|eur)s?( .*)?"
)

_MIN_SHARE_OF_REPEATS = 0.1
_SIGNIFICANCE_OF_A_FACT = 0.05
_MIN_ROWS = 10
_MIN_BAGS = 5
_MANY_BAGS = 15
# Whole numbers that would have so many ties by chance, and have none, were handed out.
_MIN_EXPECTED_TIES = 7
_LOG_SIGNIFICANCE = np.log(1e-4)
_MIN_RANKED_VALUES = 20
_MIN_DATE = 10_000
# Seconds since 1970, from 1995 to 2040. They also come in thousandths, and smaller parts.
_EPOCH_SECONDS = (7.9e8, 2.2e9)


class BagRanges(NamedTuple):
    """Each bag's least and greatest value, its number of rows in a sample, and its whole size."""

    least: np.ndarray
    greatest: np.ndarray
    n_sampled: np.ndarray
    sizes: np.ndarray


@dataclass(frozen=True)
class SampledColumn:
    """The values of a column in some rows, in the source's order and without gaps."""

    values: np.ndarray
    # Whether each row directly follows the one before it in the source.
    follows: np.ndarray
    # Each row's bag as a code, and that bag's whole size. Rows that stand alone are one bag.
    bags: np.ndarray
    sizes: np.ndarray

    @classmethod
    def from_rows(
        cls, values: np.ndarray, follows: np.ndarray, bags: np.ndarray, sizes: np.ndarray
    ) -> Self:
        """Make one from rows that may have gaps."""
        rows = ~np.isnan(values)
        return cls(values[rows], follows[rows], bags[rows], sizes[rows])

    @property
    def is_whole(self) -> bool:
        return bool((self.values == np.rint(self.values)).all())

    def steps_within_bags(self, order: np.ndarray) -> np.ndarray:
        """Give the differences between neighbours of one bag, with the rows in this order."""
        return np.diff(self.values[order])[np.diff(self.bags[order]) == 0]

    @cached_property
    def rises_within_bags(self) -> bool:
        """Whether the values go one way in each bag. Some files list the latest row first."""
        steps = self.steps_within_bags(self._order_by_bag)
        counts = [np.count_nonzero(steps > 0), np.count_nonzero(steps < 0)]
        return bool(max(counts) >= 5 + 9 * min(counts))

    @cached_property
    def _order_by_bag(self) -> np.ndarray:
        return np.argsort(self.bags, kind="stable")

    @cached_property
    def ranges(self) -> BagRanges:
        order = self._order_by_bag
        starts = np.flatnonzero(np.diff(self.bags[order], prepend=-1))
        values = self.values[order]
        return BagRanges(
            least=np.minimum.reduceat(values, starts),
            greatest=np.maximum.reduceat(values, starts),
            n_sampled=np.diff(starts, append=len(values)),
            sizes=self.sizes[order[starts]],
        )


def has_several_rows(sizes: np.ndarray) -> bool:
    """Say whether enough bags have several rows to tell a fact from a measurement."""
    return bool(sizes.sum() - len(sizes) >= _MIN_SHARE_OF_REPEATS * sizes.sum())


def log_chance_of_agreement(codes: np.ndarray, sizes: np.ndarray) -> float:
    """Give the log of the chance that independent rows would agree within every set of rows.

    Each set has ``sizes`` rows, which all have the value that ``codes`` numbers from 0.
    """
    shares = np.bincount(codes, sizes) / sizes.sum()
    return float((sizes - 1) @ np.log(shares[codes]))


def is_fact(values: np.ndarray, sizes: np.ndarray, n_filled: int, n_columns: int) -> bool:
    """Say whether a column's one value in each bag is more than an accident.

    ``values`` has each bag's value or NaN, and ``n_filled`` counts the rows that have one. It is an
    accident for a column that is the same throughout, or that is zero or blank but for a few rows.
    """
    n_bags_with_value = np.count_nonzero(~np.isnan(values))
    if n_filled <= n_bags_with_value < len(values) / 2:
        return False
    codes, _ = pd.factorize(values, use_na_sentinel=False)
    return log_chance_of_agreement(codes, sizes) < np.log(_SIGNIFICANCE_OF_A_FACT / n_columns)


def is_name_of_an_index(name: str) -> bool:
    # R calls its row names X.
    return name == "X" or _NAME_OF_AN_INDEX.fullmatch(words_of(name)) is not None


def is_name_of_a_quantity(name: str) -> bool:
    return not is_name_of_an_index(name) and bool(_NAME_OF_A_QUANTITY.fullmatch(words_of(name)))


def reason_to_leave_out(name: str, column: SampledColumn, n_rows: int) -> str | None:
    """Say why a column is no measurement, if it is none. The source has ``n_rows`` rows."""
    if len(column.values) < _MIN_ROWS or not np.ptp(column.values):
        return None
    if _is_named_clock(name, column):
        return CLOCK
    if is_name_of_a_quantity(name):
        return None
    if _is_timestamp(name, column):
        return CLOCK
    if column.is_whole:
        is_named = is_name_of_an_index(name)
        if _numbers_all_rows(column, n_rows, is_named) or _restarts(column, is_named):
            return ROW_NUMBER
        if is_nested(column.values, column.bags):
            return NESTED_ID
        if _runs_through_bags(column):
            return ROW_NUMBER
    if column.rises_within_bags and (_runs_through_bags(column) or _runs_with_size(column)):
        return CLOCK
    return None


def _is_named_clock(name: str, column: SampledColumn) -> bool:
    words = words_of(name)
    # Small numbers of days, unlike a spreadsheet's dates, count from some event.
    is_date = "date" in words.split() and column.values.min() > _MIN_DATE
    is_named = is_name_of_a_clock(name) or _WORD_OF_A_CLOCK.fullmatch(words) or is_date
    if not is_named or words == "times":
        return False
    # In a table, times that rows share are planned ones, as in a time course.
    is_planned = not column.bags.any() and len(np.unique(column.values)) < 0.9 * len(column.values)
    if is_planned:
        return False
    return column.rises_within_bags or _runs_through_bags(column) or _runs_with_size(column)


def _is_timestamp(name: str, column: SampledColumn) -> bool:
    """Say whether the values are times since 1970, in any order."""
    least = column.values.min()
    greatest = column.values.max()
    first, last = _EPOCH_SECONDS
    if not any(first * unit < least and greatest < last * unit for unit in (1, 1e3, 1e6, 1e9)):
        return False
    is_named = re.search(r"time|date|\b(ts|t|at|epoch)\b", words_of(name))
    if is_named:
        return True
    if _NAME_OF_AN_AMOUNT.fullmatch(words_of(name)):
        return False
    return bool(greatest < 1.1 * least) or column.rises_within_bags


def _lack_ties(gaps: np.ndarray) -> bool:
    """Say whether whole numbers with these gaps between neighbours are too close to all differ.

    A few ties are allowed, as of rows that were written twice. A grid with a wider step than 1
    lacks ties by design.
    """
    n_ties = np.count_nonzero(gaps == 0)
    steps = gaps[gaps > 0]
    if not len(steps) or steps.min() > 1:
        return False
    return bool(len(steps) / (2 * np.median(steps)) >= _MIN_EXPECTED_TIES + 20 * n_ties)


def _numbers_all_rows(column: SampledColumn, n_rows: int, is_named: bool) -> bool:
    """Say whether each row has its own number, in any order, and perhaps with some left out."""
    gaps = np.diff(np.sort(column.values))
    if _lack_ties(gaps):
        return True
    # In a small share of the rows, the gaps are wide.
    is_dense = len(gaps) >= 100 and np.ptp(column.values) <= 2 * n_rows
    return bool(gaps.all() and (is_named or is_dense))


def _restarts(column: SampledColumn, is_named: bool) -> bool:
    """Say whether a count starts again in each bag, or in each part of one.

    A count that always ends at the same number tells no size, and may be a place in a series.
    """
    values = column.values
    steps = np.diff(values)[column.follows[1:]]
    is_restart = steps < 0
    if len(steps) >= _MIN_ROWS and np.mean(steps == 1) >= 0.75:
        ends = values[:-1][column.follows[1:]][is_restart]
        starts = ends + steps[is_restart]
        if is_named:
            return True
        if len(ends) >= 3 and np.median(starts) <= 1 and np.mean(ends == np.median(ends)) < 0.5:
            return True
    if not is_named and (values.min() not in (0, 1) or not np.ptp(column.sizes)):
        return False
    gaps = column.steps_within_bags(np.lexsort((values, column.bags)))
    if len(gaps) < _MIN_ROWS or not gaps.all():
        return False
    bags = column.ranges
    if is_named or (bags.greatest <= bags.sizes).all():
        return True
    # What is left of a count after some rows were filtered out.
    return _lack_ties(gaps) and _follows_size(bags.greatest, bags.sizes)


def _follows_size(extents: np.ndarray, sizes: np.ndarray) -> bool:
    """Say whether something grows in proportion to the bags' sizes."""
    if len(sizes) < _MIN_BAGS or not np.ptp(sizes) or not np.ptp(extents):
        return False
    # The range of a sorted measurement grows with the size too, but far more slowly.
    is_proportional = (extents / sizes).std() / (extents / sizes).mean() < (
        0.75 * extents.std() / extents.mean()
    )
    are_few = len(sizes) < _MANY_BAGS or np.median(sizes) < _MIN_ROWS
    return bool(is_proportional and np.corrcoef(extents, sizes)[0, 1] > (0.95 if are_few else 0.7))


def is_nested(values: np.ndarray, bags: np.ndarray) -> bool:
    """Say whether values repeat, but never in two bags, as the numbers of a well's images do."""
    codes, distinct = pd.factorize(values, use_na_sentinel=False)
    if 2 * len(distinct) > len(values) or len(pd.unique(bags)) < _MIN_BAGS:
        return False
    owners = np.empty(len(distinct), np.int64)
    owners[codes] = bags
    if (owners[codes] != bags).any():
        return False
    return log_chance_of_agreement(owners, np.bincount(codes)) < _LOG_SIGNIFICANCE


def _runs_through_bags(column: SampledColumn) -> bool:
    """Say whether one bag's values end before the next one's begin."""
    bags = column.ranges
    if (bags.greatest > bags.least).sum() < _MIN_BAGS:
        return False
    order = np.lexsort((bags.greatest, bags.least))
    return bool((bags.least[order[1:]] >= bags.greatest[order[:-1]]).all())


def _runs_with_size(column: SampledColumn) -> bool:
    """Say whether each bag's range of values is in proportion to its size."""
    bags = column.ranges
    is_seen = bags.n_sampled > 2
    return _follows_size((bags.greatest - bags.least)[is_seen], bags.sizes[is_seen] - 1)


def restates(values: np.ndarray, labels: np.ndarray) -> bool:
    """Say whether a column is the label under other names, or on another scale."""
    rows = ~pd.isna(values) & ~pd.isna(labels)
    if rows.sum() < _MIN_ROWS:
        return False
    values = values[rows]
    labels = labels[rows]
    codes, distinct = pd.factorize(values)
    label_codes, classes = pd.factorize(labels)
    # Codes go by first appearance, so those of a copy are the label's own.
    if np.array_equal(codes, label_codes):
        sizes = np.bincount(codes)
        if log_chance_of_agreement(np.arange(len(sizes)), sizes) < _LOG_SIGNIFICANCE:
            return True
    fewer, more = sorted((len(distinct), len(classes)))
    if object in (values.dtype, labels.dtype) or fewer < max(_MIN_RANKED_VALUES, more / 4):
        return False
    return has_order_of(values, labels)


def is_fixed_by(flags: np.ndarray, labels: np.ndarray) -> bool:
    """Say whether (n,) booleans are the same throughout each class, and not by chance."""
    rows = ~pd.isna(labels)
    classes = pd.factorize(labels[rows])[0]
    sizes = np.bincount(classes)
    n_true = np.bincount(classes, flags[rows])
    if not len(sizes) or ((n_true > 0) & (n_true < sizes)).any():
        return False
    return log_chance_of_agreement((n_true > 0).astype(np.int64), sizes) < _LOG_SIGNIFICANCE


def has_order_of(values: np.ndarray, labels: np.ndarray) -> bool:
    """Say whether numbers never fall as the labels rise, or never rise."""
    values = values.astype(np.float64)
    for signed in (values, -values):
        if (np.diff(signed[np.lexsort((signed, labels))]) >= 0).all():
            return True
    return False
