"""Coding each column's values as bins or categories, and points as coordinates.

Every test and rule of ``compare`` works on *codes*. In each column, code 0 is a gap, and the others
are bins of numbers or categories of text. The codes also give each point *coordinates*, on a common
scale, in the space where regions are found.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
from scipy import special

from kmedist.data import Distributions
from kmedist.data.points import offsets_of, rows_of
from kmedist.data.preprocessing import GAP, TABLE, Preprocessor, Transform, by_function
from kmedist.hashing import fingerprint
from kmedist.kernels import Block
from kmedist.kernels.features.scalings import rank_knots
from kmedist.kernels.gaussians import POINTS_PER_GAUSSIAN, as_points
from kmedist.loops.codes import bin_columns

_N_EDGES = 64
# From this many columns on, each has fewer edges.
_MANY_COLUMNS = 100
_N_COARSE_EDGES = 16
# From this many columns on, distances are mostly noise, and a short rule says little.
_MIN_WIDE_COLUMNS = 64
# Points are taken a strip at a time, which stays in cache and bounds the memory.
_STRIP_VALUES = 2**16
# Two categories lie as far apart as two deviations of a number. So do a gap and the median.
_CATEGORY_COORDINATE = 2**0.5
_GAP_COORDINATE = 2.0
_MAX_STANDARD_SCORE = 6.0
# A column is lumpy if it has no more distinct values than this, or one with this share of it.
_FEW_VALUES = 10
_LARGE_TIE = 0.25


class CodedColumn(ABC):
    """One of the data's own columns, with a code for each of its values.

    A *condition* on a column is a set of its codes that can be put in words, such as "age > 40".
    """

    name: str

    @property
    @abstractmethod
    def n_codes(self) -> int:
        """The number of codes, including that of a gap."""

    @property
    @abstractmethod
    def conditions(self) -> np.ndarray:
        """A (conditions, codes) mask of where each holds. The second half negates the first."""

    @abstractmethod
    def describe(self, condition: int) -> str:
        """Put one of the ``conditions`` in words."""

    @property
    @abstractmethod
    def coordinates(self) -> np.ndarray:
        """The (codes, k) place of each code in the space where regions are found."""

    @property
    @abstractmethod
    def coordinate_names(self) -> list[str]:
        """A name for each of the k ``coordinates``."""


@dataclass(frozen=True, eq=False)
class NumberColumn(CodedColumn):
    """A column of numbers, in quantile bins. Code c is for values with c − 1 ``edges`` below them.

    Attributes
    ----------
    position : int
        The column's place among those of the points.
    transform : Transform or None
        What the reader applied to the file's values.
    edges, cuts : ndarray
        The bins' edges in the points' units, and in the file's units, where they are round numbers.
    scores : ndarray of shape (bins,)
        Each bin's coordinate. The scale lies between that of ranks, which tames skew, and the
        values' own, which keeps clusters apart.
    examples : ndarray of shape (bins, k)
        Evenly ranked values from each bin, in the file's units. A store has none.
    is_lumpy : bool
        Whether it has so many ties that its quantiles could hide a change.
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
        values: np.ndarray,
        weights: np.ndarray,
        n_edges: int,
    ) -> Self:
        """Place up to ``n_edges`` edges among a sample of the column's ``values``."""
        # A column of nothing but gaps is fitted as if it held one 0.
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
        """Read a quantile from each row of (rows, bins) ``shares``. It is a value of the data."""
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
class TextColumn(CodedColumn):
    """A column of text, which the points hold one-hot at ``positions``. Code c is word c − 1."""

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
    """Choose a round number just below the least of some sorted knots, and at or above each."""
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
    """Pick ``count`` values at even ranks within each bin, as (bins, count).

    ``distinct`` has the sorted values, and ``masses`` their weights. An empty bin takes the nearest
    value of another.
    """
    reached = np.r_[0, np.cumsum(masses)]
    bounds = reached[np.r_[0, np.searchsorted(distinct, edges, side="right"), len(distinct)]]
    levels = bounds[:-1, None] + np.diff(bounds)[:, None] * (np.arange(count) + 0.5) / count
    places = np.searchsorted(reached[1:], levels).clip(0, len(distinct) - 1)
    return distinct[places].astype(np.float64)


def _bin_scores(
    bins: np.ndarray, n_bins: int, values: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Average each bin's normal score (from its rank) and its standard score (from its values).

    ``bins`` has the bin of each of the ``values``. Empty bins are interpolated.
    """
    weights = weights / weights.sum()
    masses = np.bincount(bins, weights, n_bins)
    is_used = masses > 0
    # Dividing by the range first keeps the squares of very large or very small units finite.
    units = (values - values[0]) / (np.ptp(values) or 1)
    units -= weights @ units
    units /= np.sqrt(weights @ units**2) or 1
    standard = np.bincount(bins, weights * units, n_bins)[is_used] / masses[is_used]
    normal = special.ndtri(np.clip(np.cumsum(masses) - masses / 2, 1e-6, 1 - 1e-6)[is_used])
    blended = (normal + np.clip(standard, -_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE)) / 2
    return np.interp(np.arange(n_bins), np.flatnonzero(is_used), blended)


def _names_of_ages(preprocessor: Preprocessor | None) -> dict[str, str]:
    """Name the columns of events that hold ages in place of times."""
    timing = None if preprocessor is None else preprocessor.timing
    if timing is None:
        return {}
    names = {timing.column: f"age ({timing.column})"}
    return names | {name: f"age in days ({name})" for name in timing.dates}


@dataclass(frozen=True, eq=False)
class Coding:
    """The coding of all the columns: first those of numbers, and then those of text.

    If rows come from several tables, ``tables`` has the names of each one's columns.
    """

    numbers: list[NumberColumn]
    texts: list[TextColumn]
    tables: Mapping[str, list[str]] = field(default_factory=dict)

    @classmethod
    def fit(cls, data: Distributions, points: np.ndarray, weights: np.ndarray) -> Self:
        """Fit the columns of ``data`` to a sample of its (n, d) ``points`` and (n,) ``weights``."""
        names = data.columns or [f"column {i}" for i in range(data.n_columns)]
        positions = {name: i for i, name in enumerate(names)}
        preprocessor = data.preprocessor
        transforms = {} if preprocessor is None else preprocessor.steps_of(Transform)
        texts = []
        if preprocessor is not None:
            for name, words in preprocessor.categories.items():
                own = [positions.pop(output) for output in preprocessor.outputs_of(name)]
                texts.append(TextColumn(name, own, words))
        n_edges = _N_EDGES if len(positions) < _MANY_COLUMNS else _N_COARSE_EDGES
        ages = _names_of_ages(preprocessor)
        numbers = [
            NumberColumn.fit(
                ages.get(name, name), i, transforms.get(name), points[:, i], weights, n_edges
            )
            for name, i in positions.items()
        ]
        tables = (
            {} if preprocessor is None or TABLE not in preprocessor.columns else preprocessor.tables
        )
        tables = {table: [ages.get(name, name) for name in own] for table, own in tables.items()}
        return cls(numbers, texts, tables if len(tables) > 1 else {})

    def foreign_shares(self, name: str, shares: Sequence[np.ndarray]) -> np.ndarray | None:
        """Give each unit's share of rows from tables that lack a column, or None if none does.

        ``shares`` has the (units, codes) tally of each column.
        """
        lacking = [table for table, own in self.tables.items() if name not in own]
        if len(lacking) in (0, len(self.tables)):
            return None
        place = next(i for i, column in enumerate(self.texts) if column.name == TABLE)
        is_lacking = np.isin(self.texts[place].words, lacking)
        return shares[len(self.numbers) + place][:, 1:] @ is_lacking

    @cached_property
    def columns(self) -> list[CodedColumn]:
        return [*self.numbers, *self.texts]

    @property
    def is_wide(self) -> bool:
        """Whether regions are also sought among principal components."""
        return len(self.columns) >= _MIN_WIDE_COLUMNS

    def subset(self, columns: Sequence[int]) -> "Coding":
        """Make the coding of the ``columns`` at some sorted positions."""
        first_text = len(self.numbers)
        return Coding(
            [self.numbers[i] for i in columns if i < first_text],
            [self.texts[i - first_text] for i in columns if i >= first_text],
        )

    @cached_property
    def code_bounds(self) -> np.ndarray:
        """Where each column's codes begin among all the columns', and last where they end."""
        return offsets_of(np.array([column.n_codes for column in self.columns]))

    @cached_property
    def _edges(self) -> np.ndarray:
        """The numbers' edges as rows, padded to a power of two for the binary search."""
        longest = max((len(column.edges) for column in self.numbers), default=1)
        edges = np.full((len(self.numbers), 2 ** (longest - 1).bit_length()), np.inf)
        for row, column in zip(edges, self.numbers, strict=True):
            row[: len(column.edges)] = column.edges
        return edges

    def number_values(self, points: np.ndarray) -> np.ndarray:
        """Select the columns of numbers from (n, d) points."""
        return points[:, [column.position for column in self.numbers]] if self.texts else points

    def in_own_units(self, points: np.ndarray) -> np.ndarray:
        """Undo the reader's transforms on the columns of numbers, and put 0 in their gaps."""
        values = self.number_values(points).astype(np.float64)
        values[values == GAP] = 0
        for transform, positions in self._transformed:
            values[:, positions] = transform.invert(values[:, positions])
        return values

    @cached_property
    def _transformed(self) -> list[tuple[Transform, list[int]]]:
        """Each of the reader's transforms, with its places among the columns of numbers."""
        numbered = enumerate(self.numbers)
        return by_function({i: own.transform for i, own in numbered if own.transform is not None})

    @property
    def identity(self) -> str:
        """A fingerprint of the codes and their coordinates, for checkpoints."""
        return fingerprint(self._edges, self._lookup, [list(text.words) for text in self.texts])

    def codes(self, points: np.ndarray) -> np.ndarray:
        """Code (n, d) points, giving (n, columns)."""
        codes = [bin_columns(self.number_values(points), self._edges, GAP)]
        for column in self.texts:
            numbered = np.arange(1, column.n_codes, dtype=points.dtype)
            codes.append((points[:, column.positions] @ numbered).astype(np.uint16)[:, None])
        return np.hstack(codes)

    @cached_property
    def coordinate_owners(self) -> np.ndarray:
        """The column that each coordinate belongs to."""
        widths = [column.coordinates.shape[1] for column in self.columns]
        return np.repeat(np.arange(len(widths)), widths)

    @cached_property
    def coordinate_names(self) -> list[str]:
        return [name for column in self.columns for name in column.coordinate_names]

    @cached_property
    def _lookup(self) -> tuple[np.ndarray, np.ndarray]:
        """Each coordinate's value for each code, end to end, and where each coordinate's begin."""
        tables = [table for column in self.columns for table in column.coordinates.T]
        starts = offsets_of(np.array([len(table) for table in tables]))[:-1]
        return np.concatenate(tables).astype(np.float32), starts

    def coordinates(self, codes: np.ndarray) -> np.ndarray:
        """Turn (n, columns) codes into (n, coordinates) places."""
        values, starts = self._lookup
        return values.take(codes.take(self.coordinate_owners, axis=1) + starts)

    def mean_coordinates(self, shares: np.ndarray) -> np.ndarray:
        """Average each coordinate, given the share of each code of each column, end to end."""
        values, starts = self._lookup
        owners = self.coordinate_owners
        codes = rows_of(self.code_bounds[owners], np.diff(self.code_bounds)[owners])
        return np.add.reduceat(values * shares[codes], starts)

    def describe_excess(self, coordinate: int, is_higher: bool) -> str:
        """Say that some points lie higher or lower along a coordinate than the others do."""
        name = self.coordinate_names[coordinate]
        if name == self.columns[self.coordinate_owners[coordinate]].name:
            return f"{'high' if is_higher else 'low'} {name}"
        return f"{'often' if is_higher else 'seldom'} {name}"

    def strips(self, block: Block) -> Iterator[tuple[slice, Block]]:
        """Cut a block into strips that fit the cache. Yield each one's bags and its points.

        Words are replaced by their vectors, and Gaussians by a few points each.
        """
        width = len(self.coordinate_owners)
        values_per_row = width * (1 if block.covariances is None else POINTS_PER_GAUSSIAN)
        for bags, strip in block.strips(max(256, _STRIP_VALUES // values_per_row)):
            yield bags, as_points(strip.expand_words())
