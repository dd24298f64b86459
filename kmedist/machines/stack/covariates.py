"""What is known of whole bags, such as age and sex, as the features of one more kernel."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Self, TypeAlias

import numpy as np
import pandas as pd

from kmedist.data import Collection
from kmedist.data.bag_columns import bag_column, with_bag_columns
from kmedist.data.bag_table import Header
from kmedist.data.sampling import choose_bags, distinct_points
from kmedist.errors import DataError, OptionError, listing, warn
from kmedist.features import Nystrom
from kmedist.kernels import RBF
from kmedist.readers.numbers import MISSING_WORDS, without_zero_fraction
from kmedist.store.generation import Generation

CovariateNames: TypeAlias = str | Sequence[str] | None

BAG_SIZE = "size"
# Rarer values of a text column count as none of these.
_MOST_LEVELS = 100
# Text with more distinct numbers than this is taken for numbers with a stray word.
_MOST_NUMBERED_LEVELS = 10
_N_LANDMARKS = 128
_SAMPLE_BAGS = 1024
_ROWS_AT_ONCE = 2**14


def covariate_names(covariates: CovariateNames) -> list[str]:
    """The checked names in an estimator's ``covariates``."""
    if covariates is None:
        return []
    is_list = isinstance(covariates, list | tuple | np.ndarray | pd.Index)
    names = list(covariates) if is_list else [covariates]
    if not all(isinstance(name, str) for name in names):
        raise OptionError(
            "covariates takes the names of columns of the bags' meta, such as ['age', 'sex'], or "
            "'size'. Put the values themselves in meta= or a label table."
        )
    return list(dict.fromkeys(map(str, names)))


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

    @classmethod
    def fit(cls, name: str, column: pd.Series, is_bag_size: bool) -> Self:
        if column.isna().all():
            raise DataError(f"The covariate {name!r} has no value in any bag. Leave it out.")
        column = column.infer_objects()
        if column.dtype.kind not in "iufMm":
            counts = _as_words(column).value_counts().sort_index()
            _refuse_stray_words(name, counts.index)
            commonest = counts.sort_values(ascending=False, kind="stable").index[:_MOST_LEVELS]
            return cls(name, levels=sorted(commonest))
        numbers = _as_numbers(name, column)
        known = numbers[~np.isnan(numbers)]
        # Nothing can be learned from a constant, so no other value of it may count.
        spread = float(known.std()) if np.ptp(known) else 1e300
        has_gaps = len(known) < len(numbers)
        return cls(name, is_bag_size, None, float(known.mean()), spread, has_gaps)

    def values(self, data: Collection) -> np.ndarray:
        """Standardised numbers, with NaN for gaps; or positions in ``levels``, with −1 for none."""
        column = pd.Series(data.sizes) if self.is_bag_size else data.meta[self.name]
        if self.levels is None:
            numbers = _as_numbers(self.name, column)
            if np.isnan(numbers).any() and not self.has_gaps:
                self._warn_of_unseen(f"no value for bag {listing(data.ids[np.isnan(numbers)], 3)}")
            return (numbers - self.center) / self.spread
        words = _as_words(column)
        codes = pd.Index(self.levels).get_indexer(words)
        if (codes < 0).any() and len(self.levels) < _MOST_LEVELS:
            self._warn_of_unseen(f"the value {listing(words[codes < 0].unique(), 3)}")
        return codes.astype(np.float64)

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


@dataclass(frozen=True, eq=False)
class Covariates:
    """Features of a linear plus an RBF kernel on the covariates' columns. No label is used."""

    members: list[Covariate]
    kernel: RBF
    landmarks: np.ndarray
    whitening: np.ndarray

    @classmethod
    def fit(cls, data: Collection, names: list[str], seed: int) -> Self:
        """``size`` is the number of a bag's points, unless the bags have a column of that name."""
        _refuse_labels(data, names)
        counts_points = BAG_SIZE in names and bag_column(data, BAG_SIZE) is None
        columns = [name for name in names if name != BAG_SIZE or not counts_points]
        data = with_bag_columns(data, columns, "covariate")
        members = [
            Covariate.fit(name, data.meta[name], False)
            if name in columns
            else Covariate.fit(name, pd.Series(data.sizes), True)
            for name in names
        ]
        rows = choose_bags(None, len(data), _SAMPLE_BAGS, np.random.default_rng([seed, 24]))
        sample = _columns(members, _values(members, data[rows]))
        points, weights = distinct_points(sample, np.ones(len(sample)))
        # Two bags' columns are about this far apart.
        kernel = RBF(2**0.5)
        fitted = Nystrom(_N_LANDMARKS).fit_in_any_basis(kernel, points, weights, seed, "float32")
        return cls(members, kernel, fitted.arrays["landmarks"], fitted.arrays["whitening"])

    @property
    def names(self) -> list[str]:
        return [member.name for member in self.members]

    @property
    def column_names(self) -> list[str]:
        """The covariates that new bags must bring along."""
        return [member.name for member in self.members if not member.is_bag_size]

    def added_to(self, data: Collection) -> Collection:
        """The data with the covariates in its ``meta``. Any that is missing is named."""
        return with_bag_columns(data, self.column_names, "covariate")

    def values(self, data: Collection) -> np.ndarray:
        """A number for each bag and covariate, from which workers can make the ``features``."""
        return _values(self.members, self.added_to(data))

    def columns(self, values: np.ndarray) -> np.ndarray:
        """Some ``values`` as a plain table: standardised numbers, and one-hot text."""
        return _columns(self.members, values)

    def features(self, values: np.ndarray) -> np.ndarray:
        columns = self.columns(values)
        return np.hstack([columns, self.kernel.matrix(columns, self.landmarks) @ self.whitening])

    def scores(self, data: Collection, coef: np.ndarray) -> np.ndarray:
        """The (bags, machines) products of the bags' features and rows of coefficients."""
        batches = np.split(self.values(data), range(_ROWS_AT_ONCE, len(data), _ROWS_AT_ONCE))
        return np.vstack([self.features(batch) @ coef.T for batch in batches])

    def header(self) -> Header:
        attributes = {
            "covariates": [asdict(member) for member in self.members],
            "covariate_lengthscale": self.kernel.lengthscale,
        }
        return attributes, {
            "covariate_landmarks": (self.landmarks, None),
            "covariate_whitening": (self.whitening, None),
        }

    @classmethod
    def from_store(cls, stored: Generation) -> Self | None:
        if "covariates" not in stored.attributes:
            return None
        return cls(
            [Covariate(**member) for member in stored.attributes["covariates"]],
            RBF(stored.attributes["covariate_lengthscale"]),
            stored.arrays["covariate_landmarks"].read(),
            stored.arrays["covariate_whitening"].read(),
        )


def _refuse_labels(data: Collection, names: list[str]) -> None:
    labels = [name for name in names if name in ((data.recipe or {}).get("label") or ())]
    if labels:
        raise OptionError(f"{listing(labels)} is the label, so it is no covariate. Leave it out.")


def _values(members: list[Covariate], data: Collection) -> np.ndarray:
    return np.column_stack([member.values(data) for member in members])


def _columns(members: list[Covariate], values: np.ndarray) -> np.ndarray:
    columns = [member.columns(column) for member, column in zip(members, values.T, strict=True)]
    return np.hstack(columns) / len(members) ** 0.5
