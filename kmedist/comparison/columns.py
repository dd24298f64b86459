"""The data's own columns, each with its values coded as bins or categories. Code 0 is a gap."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import special

from kmedist.data.preprocessing import GAP, Transform
from kmedist.kernels.features.scalings import rank_knots

# Two categories lie as far apart as two deviations of a number. So do a gap and the median.
_CATEGORY_COORDINATE = 2**0.5
_GAP_COORDINATE = 2.0
_STANDARD_REACH = 6.0
_FEW_VALUES = 10
_LARGE_TIE = 0.25


class Column(ABC):
    """A *condition* on a column is a set of its codes, which can be put in words."""

    name: str

    @property
    @abstractmethod
    def n_codes(self) -> int: ...

    @property
    @abstractmethod
    def conditions(self) -> np.ndarray:
        """Whether each condition holds for each code. The second half negate the first."""

    @abstractmethod
    def describe(self, condition: int) -> str: ...

    @property
    @abstractmethod
    def coordinates(self) -> np.ndarray:
        """A row for each code, which places it in the space where regions are found."""

    @property
    @abstractmethod
    def coordinate_names(self) -> list[str]: ...


@dataclass(frozen=True, eq=False)
class Numbers(Column):
    """A column of numbers. Code c is for those with c − 1 ``edges`` below them.

    ``cuts`` are the edges in the units of the files, where they are round. ``scores`` place each
    bin on a scale between that of ranks, which tames skew, and the values' own, which keeps
    clusters apart. ``examples`` has evenly ranked values of each bin, in the files' units.
    """

    name: str
    position: int
    transform: Transform | None
    edges: np.ndarray
    cuts: np.ndarray
    scores: np.ndarray
    examples: np.ndarray
    has_gaps: bool
    # Whether ties would hide a change from its quantiles.
    is_lumpy: bool

    @classmethod
    def fit(
        cls,
        name: str,
        position: int,
        transform: Transform | None,
        sample: tuple[np.ndarray, np.ndarray],
        n_edges: int,
    ) -> Self:
        """``sample`` has this column's values and their weights."""
        values, weights = sample
        is_known = values != GAP
        values = values[is_known] if is_known.any() else np.zeros(1)
        weights = weights[is_known] if is_known.any() else np.ones(1)
        knots = np.unique(rank_knots(values, weights)[0])
        if len(knots) >= n_edges:
            knots = knots[np.linspace(0, len(knots) - 2, n_edges - 1).round().astype(np.int64)]
        cuts = _round_cuts(transform.invert(knots) if transform else knots)
        edges = transform.apply(cuts) if transform else cuts.copy()
        edges[1:] = np.maximum(edges[1:], knots)

        distinct, codes = np.unique(values, return_inverse=True)
        masses = np.bincount(codes, weights)
        is_lumpy = len(distinct) <= _FEW_VALUES or masses.max() > _LARGE_TIE * weights.sum()
        scores = _bin_scores(np.searchsorted(edges, values), len(edges) + 1, values, weights)
        examples = _bin_examples(distinct, masses, edges, n_edges // 2)
        if transform:
            examples = transform.invert(examples)
        return cls(
            name, position, transform, edges, cuts, scores, examples, not is_known.all(), is_lumpy
        )

    @property
    def n_codes(self) -> int:
        return len(self.edges) + 2

    @cached_property
    def conditions(self) -> np.ndarray:
        codes = np.arange(self.n_codes)
        above = codes > np.arange(1, len(self.edges) + 1)[:, None]
        return np.vstack([codes == 0, above, codes > 0, ~above & (codes > 0)])

    def describe(self, condition: int) -> str:
        is_opposite, place = divmod(condition, len(self.edges) + 1)
        if place == 0:
            return f"{self.name} is {'not ' if is_opposite else ''}missing"
        return f"{self.name} {'<=' if is_opposite else '>'} {self.cuts[place - 1]:z.15g}"

    @cached_property
    def coordinates(self) -> np.ndarray:
        columns = [np.r_[0, self.scores]]
        if self.has_gaps:
            columns.append(_GAP_COORDINATE * (np.arange(self.n_codes) == 0))
        return np.column_stack(columns).astype(np.float32)

    @property
    def coordinate_names(self) -> list[str]:
        return [self.name, self.describe(0)] if self.has_gaps else [self.name]

    @property
    def has_few_values(self) -> bool:
        """Whether each value of the sample has a bin to itself."""
        return len(self.edges) <= _FEW_VALUES + 1

    def quantiles(self, shares: np.ndarray, level: float) -> np.ndarray:
        """A quantile for each row of bins' shares. It is always a value that the data has."""
        n_bins, n_examples = self.examples.shape
        # A level often falls just between two bins, where rounding must not decide.
        level -= 1e-9
        reached = np.cumsum(shares, axis=1)
        bins = np.minimum((reached < level).sum(axis=1), n_bins - 1)
        rows = np.arange(len(shares))
        within = 1 - (reached[rows, bins] - level) / shares[rows, bins].clip(1e-12)
        places = np.clip(within * n_examples, 0, n_examples - 1).astype(np.int64)
        return self.examples[bins, places]


@dataclass(frozen=True, eq=False)
class Categories(Column):
    """A column of text, which the points hold one-hot at some ``positions``."""

    name: str
    positions: list[int]
    words: Sequence[str]

    @property
    def n_codes(self) -> int:
        return len(self.words) + 1

    @cached_property
    def conditions(self) -> np.ndarray:
        alone = np.eye(self.n_codes, dtype=bool)
        return np.vstack([alone, ~alone])

    def describe(self, condition: int) -> str:
        is_opposite, code = divmod(condition, self.n_codes)
        word = repr(self.words[code - 1]) if code else "missing"
        return f"{self.name} is {'not ' if is_opposite else ''}{word}"

    @cached_property
    def coordinates(self) -> np.ndarray:
        return _CATEGORY_COORDINATE * np.eye(self.n_codes, dtype=np.float32)

    @property
    def coordinate_names(self) -> list[str]:
        return [self.describe(code) for code in range(self.n_codes)]


def _round_cuts(knots: np.ndarray) -> np.ndarray:
    """A number of few digits just below the least knot, and then one at or just above each."""
    gaps = np.diff(knots)
    last_gap = gaps[-1] if len(gaps) else 1e-3 * max(abs(knots[0]), 1)
    first_gap = gaps[0] if len(gaps) else last_gap
    lows = np.r_[knots[0] - first_gap, knots]
    widths = np.maximum(np.r_[first_gap, gaps, last_gap] / 2, 1e-300)
    cuts = lows
    for power in (-1, 0, 1, 2, 3):
        steps = 10.0 ** (np.floor(np.log10(widths)) + power)
        rounded = np.ceil(lows / steps - 1e-9) * steps
        cuts = np.where(np.abs(rounded - lows) < widths, rounded, cuts)
    return cuts


def _bin_examples(
    distinct: np.ndarray, masses: np.ndarray, edges: np.ndarray, count: int
) -> np.ndarray:
    """Values at even ranks within each bin. An empty bin has the nearest value of another."""
    reached = np.r_[0, np.cumsum(masses)]
    bounds = reached[np.r_[0, np.searchsorted(distinct, edges, side="right"), len(distinct)]]
    levels = bounds[:-1, None] + np.diff(bounds)[:, None] * (np.arange(count) + 0.5) / count
    places = np.searchsorted(reached[1:], levels).clip(0, len(distinct) - 1)
    return distinct[places].astype(np.float64)


def _bin_scores(
    bins: np.ndarray, n_bins: int, values: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """The mean of each bin's normal score and its standard score."""
    weights = weights / weights.sum()
    masses = np.bincount(bins, weights, n_bins)
    is_used = masses > 0
    # Dividing by the range first keeps the squares of very large or very small units finite.
    units = (values - values[0]) / (np.ptp(values) or 1)
    units -= weights @ units
    units /= np.sqrt(weights @ units**2) or 1
    standard = np.bincount(bins, weights * units, n_bins)[is_used] / masses[is_used]
    normal = special.ndtri(np.clip(np.cumsum(masses) - masses / 2, 1e-6, 1 - 1e-6)[is_used])
    blended = (normal + np.clip(standard, -_STANDARD_REACH, _STANDARD_REACH)) / 2
    return np.interp(np.arange(n_bins), np.flatnonzero(is_used), blended)
