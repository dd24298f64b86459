"""Reading one covariate's values as numbers, dates or text, and coding them as columns."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from kmedist.data import Collection
from kmedist.errors import DataError, listing, warn
from kmedist.readers.numbers import MISSING_WORDS, without_zero_fraction

log = logging.getLogger("kmedist")

# Rarer values of a text column count as none of these.
_MOST_LEVELS = 100
# Text with more distinct numbers than this is taken for numbers with a stray word.
_MOST_NUMBERED_LEVELS = 10
_FAR_FACTOR = 3.0


@dataclass(frozen=True)
class Covariate:
    """One covariate: numbers with a centre and a spread, or text with ``levels``.

    A gap among numbers counts as the centre, and is marked if training had gaps. In text, a gap is
    the level "".
    """

    name: str
    is_bag_size: bool = False
    levels: list[str] | None = None
    center: float = 0.0
    spread: float = 1.0
    has_gaps: bool = False
    # The largest distance from the centre in training, in spreads.
    reach: float = 0.0

    @classmethod
    def fit(
        cls, name: str, column: pd.Series, is_bag_size: bool, most_levels: int = _MOST_LEVELS
    ) -> Self:
        if column.isna().all():
            raise DataError(f"The covariate {name!r} has no value in any bag. Leave it out.")
        column = _with_dates(name, column.infer_objects())
        if column.nunique(dropna=False) == 1:
            log.info("The covariate %r is the same in every bag, so it can add nothing.", name)
        if column.dtype.kind not in "iufMm":
            counts = _as_words(column).value_counts().sort_index()
            _refuse_stray_words(name, counts.index)
            commonest = counts.sort_values(ascending=False, kind="stable").index[:most_levels]
            return cls(name, levels=sorted(commonest))
        numbers = _as_numbers(name, column)
        known = numbers[~np.isnan(numbers)]
        # Nothing can be learned from a constant, so no other value of it may count.
        spread = float(known.std()) if np.ptp(known) else 1e300
        has_gaps = len(known) < len(numbers)
        center = float(known.mean())
        reach = float(np.abs(known - center).max() / spread)
        return cls(name, is_bag_size, None, center, spread, has_gaps, reach)

    def values(self, data: Collection) -> np.ndarray:
        """Standardised numbers, with NaN for gaps; or positions in ``levels``, with −1 for none."""
        column = pd.Series(data.sizes) if self.is_bag_size else data.meta[self.name]
        return self.values_of(column, data.ids)

    def values_of(self, column: pd.Series, ids: np.ndarray) -> np.ndarray:
        """The ``values`` of a column, whose bags have these ids."""
        if self.levels is None:
            numbers = _as_numbers(self.name, _with_dates(self.name, column))
            if np.isnan(numbers).any() and not self.has_gaps:
                self._warn_of_unseen(f"no value for bag {listing(ids[np.isnan(numbers)], 3)}")
            values = (numbers - self.center) / self.spread
            self._warn_of_far(ids, values)
            return values
        words = _as_words(column)
        codes = pd.Index(self.levels).get_indexer(words)
        if (codes < 0).any() and len(self.levels) < _MOST_LEVELS:
            self._warn_of_unseen(f"the value {listing(words[codes < 0].unique(), 3)}")
        return codes.astype(np.float64)

    def _warn_of_far(self, ids: np.ndarray, values: np.ndarray) -> None:
        is_far = np.abs(values) > _FAR_FACTOR * max(self.reach, 1)
        if is_far.any():
            warn(
                "shift",
                f"The covariate {self.name!r} of bag {listing(ids[is_far], 3)} lies far outside "
                "everything seen in training, so predictions may be confident and wrong. Check its "
                "units, and how missing values are written.",
            )

    def _warn_of_unseen(self, what: str) -> None:
        standing = "the mean" if self.levels is None else f"none of {listing(self.levels)}"
        warn(
            "unseen-category",
            f"The covariate {self.name!r} has {what}, which training never had. It counts as "
            f"{standing}. Check how it is written.",
        )

    def columns(self, values: np.ndarray) -> np.ndarray:
        """Some ``values`` as columns, in which two bags are about as far apart as √2."""
        if self.levels is not None:
            return values[:, None] == np.arange(len(self.levels))
        is_gap = np.isnan(values)
        filled = np.where(is_gap, 0, values)
        return np.c_[filled, is_gap] if self.has_gaps else filled[:, None]


def _as_words(column: pd.Series) -> pd.Series:
    """Text in one spelling, whichever type a reader gave it."""
    codes, distinct = pd.factorize(column)
    words = [without_zero_fraction(str(value).strip()) for value in distinct]
    words = ["" if word in MISSING_WORDS else word for word in words]
    words = [word.lower() if word.lower() in ("true", "false") else word for word in words]
    return pd.Series(np.array([*words, ""], object)[codes])


def _with_dates(name: str, column: pd.Series) -> pd.Series:
    """The column, or its dates if it is text such as 2020-02-14."""
    if column.dtype.kind != "O":
        return column
    words = _as_words(column)
    known = pd.Series(words[words != ""].unique(), dtype=object)
    if known.empty:
        return column
    if known.str.match(r"\d\d?[/.]\d\d?[/.]\d\d(\d\d)?\b").all():
        raise DataError(
            f"The covariate {name!r} has dates such as {known[0]!r}, whose day and month could "
            "be either way round. Write them as YYYY-MM-DD."
        )
    if not known.str.match(r"\d{4}-\d\d-\d\d").all():
        return column
    dates = pd.to_datetime(words, format="ISO8601", utc=True, errors="coerce")
    if (is_stray := dates.isna() & (words != "")).any():
        raise _not_a_number(name, words[is_stray].unique())
    return dates


def _refuse_stray_words(name: str, words: pd.Index) -> None:
    is_number = pd.to_numeric(words, errors="coerce").notna()
    strays = words[~is_number & (words != "")]
    if 0 < len(strays) < is_number.sum() and is_number.sum() > _MOST_NUMBERED_LEVELS:
        raise _not_a_number(name, strays)


def _as_numbers(name: str, column: pd.Series) -> np.ndarray:
    """Numbers in float64, with NaN for gaps. Dates and durations count in days."""
    if column.dtype.kind == "M":
        column = column - pd.Timestamp(0, tz=column.dt.tz)
    if column.dtype.kind == "m":
        column = column / pd.Timedelta(days=1)
    if column.dtype.kind not in "iuf":
        words = _as_words(column)
        column = pd.to_numeric(words, errors="coerce")
        is_stray = column.isna() & (words != "")
        if is_stray.any():
            raise _not_a_number(name, words[is_stray].unique())
    numbers = column.to_numpy(np.float64, na_value=np.nan)
    if np.isinf(numbers).any():
        raise _not_a_number(name, ["inf"])
    return numbers


def _not_a_number(name: str, words: Sequence[str]) -> DataError:
    return DataError(
        f"The covariate {name!r} holds numbers, but also {listing(words, 3)}. Mend that, or list "
        "it in na_values (--na-values) if it means a missing value."
    )
