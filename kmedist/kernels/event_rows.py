"""``EventRows``: what is known of each event, given the other events of its bag.

The rows of a bag are put in order of time once, and each is given its context. Every view of
events is then a sum over rows, which merges across blocks as the other views do.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

# Each number is compared with its values so many rows earlier.
LAGS = (1, 4, 16)
_TIME_FIELDS = ("total", "age", "gap", "is_new", "is_first", "is_last", "phase")


@dataclass(frozen=True, eq=False)
class EventRows:
    """Names the columns of a matrix with a row for each event. Each name gives (fields, rows).

    A *series* is a bag's rows of one table. NaN marks what is not known.
    """

    matrix: np.ndarray
    n_numbers: int

    @staticmethod
    def width(n_numbers: int, n_texts: int) -> int:
        return len(_TIME_FIELDS) + (2 + len(LAGS)) * n_numbers + 2 * n_texts

    @classmethod
    def from_series(
        cls,
        sizes: np.ndarray,
        totals: np.ndarray,
        ages: np.ndarray,
        numbers: np.ndarray,
        codes: np.ndarray,
    ) -> Self:
        """Describe n rows that lie in series of ``sizes`` rows, each from its oldest to its newest.

        ``totals`` and ``ages`` have shape (n,), and ``numbers`` and ``codes`` (columns, n).
        """
        rows = cls(
            np.empty((len(ages), cls.width(len(numbers), len(codes))), order="F"), len(numbers)
        )
        starts = np.cumsum(sizes) - sizes
        places = np.arange(len(ages)) - np.repeat(starts, sizes)
        rows.total[:] = totals
        rows._describe_times(
            ages, np.repeat(ages[starts], sizes), np.repeat(ages[starts + sizes - 1], sizes)
        )

        rows.numbers[:] = numbers
        is_known = ~np.isnan(numbers)
        sums = np.add.reduceat(np.where(is_known, numbers, 0), starts, axis=1)
        means = sums / np.add.reduceat(is_known, starts, axis=1, dtype=np.int64).clip(min=1)
        rows.deviations[:] = numbers - np.repeat(means, sizes, axis=1)
        for lag in LAGS:
            changes = rows.changes(lag)
            changes[:, lag:] = numbers[:, lag:] - numbers[:, :-lag]
            changes[:, places < lag] = np.nan

        rows.codes[:] = codes
        series = np.repeat(np.arange(len(sizes)), sizes)
        for column, is_latest in zip(codes, rows.is_latest, strict=True):
            values, distinct = pd.factorize(column, use_na_sentinel=False)
            pairs = pd.Index(series * len(distinct) + values)
            is_latest[:] = ~pairs.duplicated(keep="last") & ~np.isnan(column)
        return rows

    def _describe_times(self, ages: np.ndarray, oldest: np.ndarray, newest: np.ndarray) -> None:
        self.age[:] = ages
        self.is_first[:] = ages == oldest
        self.is_last[:] = ages == newest
        gaps = -np.diff(ages, prepend=np.nan)
        is_later = (gaps > 0) & (ages < oldest)
        # In single precision, evenly spaced times have equal gaps.
        self.gap[:] = np.where(is_later, gaps.astype(np.float32), np.nan)
        self.is_new[:] = is_later | (self.is_first.astype(bool) & (gaps != 0))
        self.phase[:] = (ages - newest) / np.where(oldest > newest, oldest - newest, 1)

    def _field(self, name: str) -> np.ndarray:
        return self.matrix[:, _TIME_FIELDS.index(name)]

    @property
    def total(self) -> np.ndarray:
        """The weight of the row's whole bag, which turns the row's share into a count."""
        return self._field("total")

    @property
    def age(self) -> np.ndarray:
        return self._field("age")

    @property
    def gap(self) -> np.ndarray:
        """The time since the series' previous row, for the first row of each later time."""
        return self._field("gap")

    @property
    def is_new(self) -> np.ndarray:
        """1 for one row of each of the series' distinct times."""
        return self._field("is_new")

    @property
    def is_first(self) -> np.ndarray:
        return self._field("is_first")

    @property
    def is_last(self) -> np.ndarray:
        return self._field("is_last")

    @property
    def phase(self) -> np.ndarray:
        """0 at the series' last time, and 1 at its first."""
        return self._field("phase")

    def _of_numbers(self, position: int) -> np.ndarray:
        start = len(_TIME_FIELDS) + position * self.n_numbers
        return self.matrix.T[start : start + self.n_numbers]

    @property
    def numbers(self) -> np.ndarray:
        return self._of_numbers(0)

    @property
    def deviations(self) -> np.ndarray:
        """The numbers less their means in the series."""
        return self._of_numbers(1)

    def changes(self, lag: int) -> np.ndarray:
        """Give the numbers less those of the row that is one of ``LAGS`` earlier in the series."""
        return self._of_numbers(2 + LAGS.index(lag))

    @property
    def _of_texts(self) -> list[np.ndarray]:
        return np.split(self.matrix.T[self.width(self.n_numbers, 0) :], 2)

    @property
    def codes(self) -> np.ndarray:
        """The hash of each word."""
        return self._of_texts[0]

    @property
    def is_latest(self) -> np.ndarray:
        """1 for the series' last row with each word."""
        return self._of_texts[1]
