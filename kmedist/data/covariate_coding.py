"""Coding one covariate, such as age, site or the date of a visit, as columns of numbers.

Words and dates are read as those of any other column are. The coding differs from that of
measurements (``preprocessing``): there is only one value for each bag, so it can afford ranks,
curves and marks of outliers, which keep a skewed value or a sentinel from spoiling a fit.
"""

import logging
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype, is_list_like
from scipy import special

from kmedist.data.collection import Collection
from kmedist.data.dates import DATE, BadDateError, day_orders, parse_dates, settled_order
from kmedist.data.preprocessing import DAYS_IN_CYCLE
from kmedist.data.spelling import MISSING_WORDS, Spellings, canonical_word
from kmedist.errors import DataError, listing, warn

log = logging.getLogger("kmedist")

# Text keeps this many of its commonest values, and more of those that several bags share.
_MAX_RARE_LEVELS = 100
_MAX_SHARED_LEVELS = 400
_MIN_SHARING_BAGS = 3
# Text with more distinct numbers or dates than this is taken for those, with a stray word.
_MAX_NUMBERED_LEVELS = 10
# A value is far if it is this many times as far from the centre as the bulk goes.
_FAR_FACTOR = 3.0
_N_QUANTILES = 32
_N_COSINES = 24
_N_HARMONICS = 3
# Values that lie apart from the rest are outliers only if they are at most this share of all.
_MAX_OUTLIER_SHARE = 0.1
# Of what looks like a date, this may as well be a code: 12-3-45.
_DASHED_CODE = r"\d{1,3}-\d\d?-\d{2,3}(?!\d)"


@dataclass(frozen=True)
class Covariate:
    """One covariate: numbers with a centre and a spread, or text with ``levels``.

    A gap among numbers counts as the centre, and is marked if training had gaps. In text, a gap is
    the level "". The centre and spread are those of the *bulk*: the numbers less any outliers that
    lie far apart from the rest, as 9999 does among ages. The later attributes are in spreads from
    the centre.

    Attributes
    ----------
    reach
        How far the bulk goes.
    quantiles, ranks
        Rising values from one end of the bulk to the other, and their ranks from 0 to 1. Without
        them, numbers are only standardised.
    outliers
        The least and greatest outlier on each side that has any.
    codes
        Values that bags share so often that they may be names, as the numbers of batches are.
    periods
        For dates, the cycles that they span, in days.
    day_order
        For dates such as 22/02/2023, the order that training showed. It settles new dates that
        show none.
    """

    name: str
    is_bag_size: bool = False
    levels: list[str] | None = None
    center: float = 0.0
    spread: float = 1.0
    has_gaps: bool = False
    reach: float = 0.0
    quantiles: list[float] = field(default_factory=list)
    ranks: list[float] = field(default_factory=list)
    outliers: list[list[float]] = field(default_factory=list)
    codes: list[float] = field(default_factory=list)
    periods: list[float] = field(default_factory=list)
    day_order: str = ""

    @classmethod
    def fit(
        cls, name: str, column: pd.Series, is_bag_size: bool, keeps_all_levels: bool = False
    ) -> Self:
        """Choose the coding of a column that has a value for each training bag.

        Text keeps only its commonest values as levels, unless it ``keeps_all_levels``.
        """
        if column.isna().all():
            raise DataError(f"The covariate {name!r} has no value in any bag. Leave it out.")
        _refuse_lists(name, column)
        column, day_order = _parse_if_dates(name, column.infer_objects())
        if column.nunique(dropna=False) == 1:
            log.info("The covariate %r is the same in every bag, so it can add nothing.", name)
        if column.dtype.kind in "iufMm":
            return replace(cls._from_numbers(name, column, is_bag_size), day_order=day_order)
        counts = _as_levels(column).value_counts().sort_index()
        if _are_measurements(name, counts):
            return cls._from_numbers(name, column, is_bag_size)
        commonest = counts.sort_values(ascending=False, kind="stable").index
        if not keeps_all_levels:
            n_shared = (counts >= _MIN_SHARING_BAGS).sum()
            commonest = commonest[: np.clip(n_shared, _MAX_RARE_LEVELS, _MAX_SHARED_LEVELS)]
        return cls(name, levels=sorted(commonest))

    @classmethod
    def _from_numbers(cls, name: str, column: pd.Series, is_bag_size: bool) -> Self:
        numbers = _as_numbers(name, column)
        known = numbers[~np.isnan(numbers)]
        has_gaps = len(known) < len(numbers)
        if not np.ptp(known):
            # Nothing can be learned from a constant, so no other value of it may count.
            return cls(name, is_bag_size, center=float(known[0]), spread=1e300, has_gaps=has_gaps)
        low, high = _bulk_range(np.unique(known))
        bulk = known[(low <= known) & (known <= high)]
        center = float(bulk.mean())
        # Dividing by the range first keeps the squares of tiny or huge numbers within float64.
        spread = float((high - low) * np.std((bulk - center) / (high - low)))
        sides = [(side - center) / spread for side in (known[known < low], known[known > high])]
        values = np.sort((bulk - center) / spread)
        quantiles = np.unique(np.quantile(values, np.linspace(0, 1, _N_QUANTILES + 1)))
        # Twice each quantile's mid-rank, so that tied values share one rank.
        places = np.searchsorted(values, quantiles) + np.searchsorted(values, quantiles, "right")
        distinct = np.unique(values)
        are_codes = 2 < len(distinct) <= min(len(values) / _MIN_SHARING_BAGS, _MAX_SHARED_LEVELS)
        return cls(
            name,
            is_bag_size,
            center=center,
            spread=spread,
            has_gaps=has_gaps,
            reach=float(np.abs(values).max()),
            quantiles=quantiles.tolist(),
            ranks=(places / (2 * len(values))).tolist(),
            outliers=[[float(side.min()), float(side.max())] for side in sides if len(side)],
            codes=distinct.tolist() if are_codes else [],
            periods=_spanned_periods(bulk) if column.dtype.kind == "M" else [],
        )

    def to_json(self) -> dict[str, Any]:
        """Return the attributes to store, from which the constructor makes it again."""
        attributes = asdict(self)
        # Left out where it is not used, so that it changes no other model's fingerprint.
        if not self.day_order:
            del attributes["day_order"]
        return attributes

    def values(self, data: Collection) -> np.ndarray:
        """Return one number for each bag, as an (n,) array that the other methods take.

        A number or a date is standardised, with NaN for a gap. Text gives its position in
        ``levels``, or −1 if it is none of them.
        """
        column = pd.Series(data.sizes) if self.is_bag_size else data.meta[self.name]
        return self.values_of(column, data.ids)

    def values_of(self, column: pd.Series, ids: np.ndarray) -> np.ndarray:
        """Return the ``values`` of a column. The bags' ``ids`` are only for warnings."""
        _refuse_lists(self.name, column)
        if self.levels is None:
            column, _ = _parse_if_dates(self.name, column, self.day_order)
            numbers = _as_numbers(self.name, column)
            if np.isnan(numbers).any() and not self.has_gaps:
                self._warn_of_unseen(f"no value for bag {listing(ids[np.isnan(numbers)], 3)}")
            values = (numbers - self.center) / self.spread
            self._warn_of_far(ids, values)
            return values
        words = _as_levels(column, self.levels)
        codes = pd.Index(self.levels).get_indexer(words)
        if (codes < 0).any() and len(self.levels) < _MAX_RARE_LEVELS:
            self._warn_of_unseen(f"the value {listing(words[codes < 0].unique(), 3)}")
        return codes.astype(np.float64)

    def are_far(self, values: np.ndarray) -> np.ndarray:
        """Mark the ``values`` of a number that are far from the bulk, and no known outliers."""
        return (np.abs(values) > self._fence) & ~self._are_outliers(values)

    @property
    def _fence(self) -> float:
        """The distance from the centre, in spreads, beyond which a value is far."""
        return _FAR_FACTOR * max(self.reach, 1)

    def _are_outliers(self, values: np.ndarray) -> np.ndarray:
        """Mark the ``values`` that lie among the outliers that training had."""
        spans = np.reshape(self.outliers, (-1, 2))
        return np.logical_or.reduce((spans[:, :1] <= values) & (values <= spans[:, 1:]))

    def _warn_of_far(self, ids: np.ndarray, values: np.ndarray) -> None:
        is_far = self.are_far(values)
        if is_far.any():
            warn(
                "shift",
                f"The covariate {self.name!r} of bag {listing(ids[is_far], 3)} lies far outside "
                "everything seen in training. Check its units, and how missing values are written.",
            )

    def _warn_of_unseen(self, what: str) -> None:
        standing = "the mean" if self.levels is None else f"none of {listing(self.levels)}"
        warn(
            "unseen-category",
            f"The covariate {self.name!r} has {what}, which training never had. It counts as "
            f"{standing}. Check how it is written.",
        )

    def columns(self, values: np.ndarray) -> np.ndarray:
        """Code (n,) ``values`` as (n, k) columns, in which two bags are about √2 apart.

        Text is one-hot encoded. A number gives itself and its normal score, which no skew can
        distort. A date also gives its place in each cycle. Last come the indicators of any gaps
        and outliers.
        """
        if self.levels is not None:
            return values[:, None] == np.arange(len(self.levels))
        is_gap = np.isnan(values)
        columns = [np.where(is_gap, 0, values)]
        if self.quantiles:
            trends = [self.bounded(values), special.ndtri(self.ranks_of(values))]
            columns = [trend / 2**0.5 for trend in trends]
            columns += [self.waves(values, period, 1) for period in self.periods]
        if self.has_gaps:
            columns.append(is_gap)
        if self.outliers:
            columns.append(self._are_outliers(values))
        return np.column_stack(columns)

    def details(self, values: np.ndarray) -> list[np.ndarray]:
        """Code a number's (n,) ``values`` finely, as an (n, k) block for each way it may matter.

        The blocks are a cosine basis of its rank, which fits curves and thresholds; the harmonics
        of each cycle of a date; and a one-hot encoding of any ``codes``.
        """
        if len(self.quantiles) < 3:
            return []
        # With these weights, the cosines are the features of a random walk along the ranks.
        frequencies = np.arange(1, _N_COSINES + 1)
        blocks = [np.cos(np.pi * np.outer(self.ranks_of(values), frequencies)) / frequencies]
        blocks += [self.waves(values, period, _N_HARMONICS) for period in self.periods]
        if self.codes:
            blocks.append(values[:, None] == np.array(self.codes))
        return blocks

    def bounded(self, values: np.ndarray) -> np.ndarray:
        """Put a number's gaps at the centre, and its outliers and far values at the bulk's ends."""
        filled = np.nan_to_num(values)
        is_apart = self._are_outliers(filled) | (np.abs(filled) > self._fence)
        return np.where(is_apart, filled.clip(self.quantiles[0], self.quantiles[-1]), filled)

    def ranks_of(self, values: np.ndarray) -> np.ndarray:
        """Place a number's ``values`` among the training bags', from 0 to 1. A gap is at a half."""
        return np.nan_to_num(np.interp(values, self.quantiles, self.ranks), nan=0.5)

    def waves(self, values: np.ndarray, period: float, n_harmonics: int) -> np.ndarray:
        """Return the (n, 2 × n_harmonics) Fourier features of dates in a cycle. A gap has zeros."""
        days = self.center + self.spread * values
        angles = 2 * np.pi * np.outer(days / period, np.arange(1, n_harmonics + 1))
        return np.nan_to_num(np.hstack([np.sin(angles), np.cos(angles)])) / n_harmonics**0.5


def _bulk_range(distinct: np.ndarray) -> tuple[float, float]:
    """Find the ends of some sorted numbers, leaving out a few that lie far apart from the rest.

    The range grows from their densest half, until the next number is several ranges away.
    """
    half = len(distinct) // 2
    first = int(np.argmin(distinct[half:] - distinct[: len(distinct) - half]))
    last = first + half
    while True:
        margin = _FAR_FACTOR * (distinct[last] - distinct[first])
        wider_first = int(np.searchsorted(distinct, distinct[first] - margin))
        wider_last = int(np.searchsorted(distinct, distinct[last] + margin, "right")) - 1
        if (wider_first, wider_last) == (first, last):
            break
        first = wider_first
        last = wider_last
    n_outliers = len(distinct) - (last - first + 1)
    if n_outliers > max(2, _MAX_OUTLIER_SHARE * len(distinct)):
        return distinct[0], distinct[-1]
    return distinct[first], distinct[last]


def _spanned_periods(days: np.ndarray) -> list[float]:
    """Choose the cycles that some dates go right round, and in which their place varies."""
    return [
        period
        for period in sorted(DAYS_IN_CYCLE.values(), reverse=True)
        if np.ptp(days) >= period and np.abs(np.exp(2j * np.pi * days / period).mean()) < 0.999
    ]


def _refuse_lists(name: str, column: pd.Series) -> None:
    """Refuse a column in which some bag has a list or a dictionary."""
    if column.dtype.kind in "OV" and infer_dtype(column) != "string":
        for value in column:
            if is_list_like(value):
                raise DataError(
                    f"The covariate {name!r} has several values for a bag, such as {value!r:.60}. "
                    "Give each item a column of its own, or join the items as text."
                )


def _as_words(column: pd.Series) -> pd.Series:
    """Convert a column of any type to text, with "" for a gap."""
    codes, distinct = pd.factorize(column)
    words = [canonical_word(str(value).strip()) for value in distinct]
    words = ["" if word in MISSING_WORDS else word for word in words]
    # The last entry is the one that a gap's code picks.
    return pd.Series(np.array([*words, ""], object)[codes])


def _as_levels(column: pd.Series, known: Sequence[str] = ()) -> pd.Series:
    """Convert a column to text with one spelling for each value: a ``known`` one, if it has one."""
    words = _as_words(column).to_numpy()
    spellings = Spellings.from_words(words[words != ""], filter(None, known))
    return pd.Series(spellings.respell_all(words))


def _parse_if_dates(name: str, column: pd.Series, usual_order: str = "") -> tuple[pd.Series, str]:
    """Parse a column if it holds dates as text, and return it with the order of day and month.

    Any other column is returned as it is. ``usual_order`` holds if no date shows the order.
    """
    if column.dtype.kind != "O":
        return column, ""
    words = _as_words(column)
    codes, distinct = pd.factorize(words.where(words != ""))
    is_date = np.array([_is_date(word) for word in distinct], bool)
    strays = distinct[~is_date]
    if len(strays) == len(distinct):
        return column, ""
    if len(strays):
        if is_date.sum() <= max(len(strays), _MAX_NUMBERED_LEVELS):
            return column, ""
        raise _stray_words(name, strays, "dates")
    order = settled_order(day_orders(distinct)) or usual_order
    try:
        times = parse_dates(list(distinct), order, "UTC")
    except BadDateError as error:
        raise DataError(
            f"The covariate {name!r} has the date {distinct[error.position]!r}, which is no day of "
            "the calendar, or could be read in two ways. Write the dates as YYYY-MM-DD, or give "
            f"the format of a label table's column, as in --dates '{name}=%d/%m/%y'."
        ) from None
    return pd.Series(np.append(times, np.array("NaT", times.dtype))[codes]), order


def _is_date(word: str) -> bool:
    return bool(re.fullmatch(DATE, word)) and not re.match(_DASHED_CODE, word)


def _are_measurements(name: str, counts: pd.Series) -> bool:
    """Tell from the counts of some words whether they are numbers that were kept as text.

    Whole numbers that are each shared by bags are names. Numbers with a stray word are refused.
    """
    words = counts.index[counts.index != ""]
    numbers = pd.to_numeric(words, errors="coerce")
    strays = words[numbers.isna()]
    if len(words) - len(strays) <= max(len(strays), _MAX_NUMBERED_LEVELS):
        return False
    if len(strays):
        raise _stray_words(name, strays)
    return bool((numbers % 1).any() or (counts[words] == 1).any())


def _as_numbers(name: str, column: pd.Series) -> np.ndarray:
    """Convert a column to float64, with NaN for gaps. Dates and durations count in days."""
    if column.dtype.kind == "M":
        column = column - pd.Timestamp(0, tz=column.dt.tz)
    if column.dtype.kind == "m":
        column = column / pd.Timedelta(days=1)
    if column.dtype.kind not in "iuf":
        words = _as_words(column)
        column = pd.to_numeric(words, errors="coerce")
        is_stray = column.isna() & (words != "")
        if is_stray.any():
            raise _stray_words(name, words[is_stray].unique())
    numbers = column.to_numpy(np.float64, na_value=np.nan)
    if np.isinf(numbers).any():
        raise _stray_words(name, ["inf"])
    return numbers


def _stray_words(name: str, words: Sequence[str], kind: str = "numbers") -> DataError:
    return DataError(
        f"The covariate {name!r} holds {kind}, but also {listing(words, 3)}. Mend that, or list "
        "it in na_values (--na-values) if it means a missing value."
    )
