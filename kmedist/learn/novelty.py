"""How unlike the training bags a new bag is, as a conformal p-value.

A bag has two nonconformity scores. One is the distance from a *sketch* of its embedding, a
random projection, to the nearest training bags' sketches. The other is the largest deviation of
any column's mean or spread, which are the bag's *moments*. The greater score is ranked among
those that training bags had while their groups were held out. Both allow for the sampling noise
of a small bag.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

from kmedist.compute.execution import compute
from kmedist.data import Collection
from kmedist.data.bag_statistics import means_and_deviations
from kmedist.data.bag_table import Header, constant
from kmedist.data.distributions import Distributions
from kmedist.data.matrices import Embeddings
from kmedist.data.rows import by_slices
from kmedist.data.sampling import choose_bags
from kmedist.data.space import Space
from kmedist.embedding.small_bags import are_summaries
from kmedist.kernels.features.views import Views
from kmedist.kernels.microaggregation import MIN_GROUP_ROWS, without_rows
from kmedist.learn.machine import block_if_few, embedding_rows, map_bags
from kmedist.store.generation import Generation
from kmedist.typing import Array

# The most bags that describe the training data, or a new cohort.
SAMPLE_BAGS = 512
_MIN_OF_A_CLASS = 8
_NOVEL_LEVEL = 0.05
_N_FOLDS = 20
_N_NEIGHBOURS = 3
# A mean or spread varies by at least this share of the points' own deviation.
_MIN_SCALE = 0.02
_ROUNDING = 1e-6
# The deviation of a value that training never saw vary.
_MAX_DEVIATION = 1e6
_MIN_DEVIATION = 0.1
_MIN_LOG_SPREAD = 0.05
# A moment this many times its 10-90% range from its median is a stray, such as a sentinel's.
_STRAY_RANGES = 10.0
# Held-out scores beyond this many interquartile ranges, on a log scale, are strays too.
_FENCE_RANGES = 3.0
_MAX_STRAY_SHARE = 0.05
# Trust falls from 1 to 0 as a score grows from the largest ordinary one to this multiple of it.
_NO_TRUST_RATIO = 2.0
MIN_NOVELTY_GROUPS = 5
_PREFIX = "novelty_"
_SKETCH_WIDTH = 48
_MOMENTS_VIEW = "moments_standard"


def column_moments(bags: Collection, space: Space) -> "Array | None":
    """Give each bag's d means and then its d spreads, or None if the data does not hold them."""
    features = space.features
    if isinstance(features, Views) and _MOMENTS_VIEW in features.names:
        # On the view's own scale, bags and their stored views give the same numbers.
        if isinstance(bags, Embeddings):
            return bags.values[:, features.columns[_MOMENTS_VIEW]]
        if isinstance(bags, Distributions):
            return embedding_rows(bags, features.only([_MOMENTS_VIEW]))
    if not isinstance(bags, Distributions):
        return None
    block = block_if_few(bags)
    return means_and_deviations(bags if block is None else block)


def sketch(embeddings: np.ndarray) -> np.ndarray:
    """Project embeddings on a few columns, in which they keep their distances up to a factor."""
    return embeddings @ sketch_projection(embeddings.shape[1])


@lru_cache(maxsize=8)
def sketch_projection(width: int) -> np.ndarray:
    if width <= _SKETCH_WIDTH:
        return np.eye(width)
    # Stored models depend on this matrix, and only RandomState's stream never changes.
    return np.random.RandomState(0).standard_normal((width, _SKETCH_WIDTH))


class ColumnScales(NamedTuple):
    """How the training bags' moments vary. Each field has the d means and then the d spreads.

    ``center`` is their mean, and ``between`` their standard deviation between bags. ``points``
    is the standard deviation of the column's points. ``class_offsets`` has a row for each class,
    in units of ``between``.
    """

    center: np.ndarray
    between: np.ndarray
    points: np.ndarray
    class_offsets: np.ndarray

    @classmethod
    def fit(cls, columns: np.ndarray, classes: np.ndarray, groups: np.ndarray) -> Self:
        columns = _without_strays(columns)
        means, spreads = np.split(columns, 2, axis=1)
        center = columns.mean(axis=0)
        rounding = _ROUNDING * np.abs(center[: means.shape[1]]) + 1e-150
        points = np.tile(np.sqrt(means.var(axis=0) + np.mean(spreads**2, axis=0)) + rounding, 2)
        least = np.maximum(_MIN_SCALE * points, np.tile(rounding, 2))
        between = np.maximum(columns.std(axis=0), least)
        offsets = _class_offsets((columns - center) / between, classes, groups)
        return cls(center, between, points, offsets)

    def deviations(self, columns: np.ndarray) -> np.ndarray:
        """Measure how far (bags, 2d) moments lie outside the classes' range, as (bags, 3).

        The columns are the largest deviation in units of ``between``; the largest in units of
        ``points``, which is the *reach*; and the position of the moment that has that reach.
        """
        standard = (columns - self.center) / self.between
        within = standard.clip(self.class_offsets.min(axis=0), self.class_offsets.max(axis=0))
        deviations = np.abs(standard - within)
        reaches = deviations * (self.between / self.points)
        largest = np.c_[deviations.max(axis=1), reaches.max(axis=1)]
        return np.c_[largest.clip(_MIN_DEVIATION, _MAX_DEVIATION), reaches.argmax(axis=1)]


def _without_strays(columns: np.ndarray) -> np.ndarray:
    """Replace wild moments by the median, or one bag's sentinel would set a column's scale."""
    low, median, high = np.quantile(columns, [0.1, 0.5, 0.9], axis=0, method="nearest")
    is_stray = (np.abs(columns - median) > _STRAY_RANGES * (high - low)) & (high > low)
    return np.where(is_stray, median, columns)


def ordinary_limit(held_out: np.ndarray) -> float:
    """Find the largest of some held-out scores, but for a few that lie far beyond the rest."""
    low, high = np.quantile(_logarithm(held_out), [0.25, 0.75])
    fence = np.exp(high + _FENCE_RANGES * max(high - low, _MIN_LOG_SPREAD))
    floor = np.quantile(held_out, 1 - _MAX_STRAY_SHARE, method="lower")
    return float(np.clip(fence, floor, held_out.max()))


class SamplingNoise(NamedTuple):
    """How much of the variation between the training bags comes from their few points.

    ``share`` is that part of the variance, ``size`` the harmonic mean of the bags' sizes, and
    ``smallest`` the least of them.
    """

    share: float = 0.0
    size: float = 1.0
    smallest: float = 1.0

    @classmethod
    def from_moments(cls, columns: np.ndarray, sizes: np.ndarray, classes: np.ndarray) -> Self:
        means, spreads = np.split(_without_strays(columns), 2, axis=1)
        noise = np.mean(spreads**2 / sizes[:, None], axis=0)
        # New bags are compared with their own class, so what lies between classes does not count.
        within = means - pd.DataFrame(means).groupby(classes).transform("mean").to_numpy()
        shares = noise / np.maximum(within.var(axis=0), noise + 1e-300)
        return cls(float(np.quantile(shares, 0.75)), float(1 / np.mean(1 / sizes)), sizes.min())

    def factors(self, sizes: np.ndarray) -> np.ndarray:
        """Say how many times farther than the training bags ordinary bags of these sizes stray."""
        return np.sqrt(1 + self.share * np.maximum(self.size / sizes - 1, 0), dtype=np.float32)


_NO_NOISE = SamplingNoise()


def sample_rows(classes: np.ndarray) -> np.ndarray:
    """Choose a sample of the training bags, topped up with a few of each rare class."""
    if len(classes) <= SAMPLE_BAGS:
        return np.arange(len(classes))
    shuffled = np.random.default_rng(0).permutation(len(classes))
    n_classes = int(classes.max()) + 1
    n_each = min(_MIN_OF_A_CLASS, SAMPLE_BAGS // n_classes)
    shuffled_classes = classes[shuffled]
    early = [
        shuffled[np.flatnonzero(shuffled_classes == code)[:n_each]]
        for code in range(n_classes if n_each else 0)
    ]
    return np.unique(np.concatenate([shuffled[:SAMPLE_BAGS], *early]))


def _distances(known: np.ndarray, sketches: np.ndarray) -> np.ndarray:
    """Return each sketch's mean distance to the nearest known ones, as (bags, 1)."""
    count = min(_N_NEIGHBOURS, len(known))
    nearest = np.partition(cdist(sketches, known), count - 1, axis=1)[:, :count]
    # Equal bags must tie, however their sums were rounded.
    return np.maximum(nearest.mean(axis=1, keepdims=True), 100 * _ROUNDING * np.abs(known).max())


class Nonconformity(NamedTuple):
    """New bags' nonconformity scores. Without their points, only ``distances`` is known.

    ``deviations`` is from ``ColumnScales.deviations``. ``sample`` has the moments of the bags at
    ``sampled_rows``.
    """

    distances: np.ndarray
    deviations: np.ndarray | None = None
    sampled_rows: np.ndarray | None = None
    sample: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class NoveltyModel:
    """A sample of the training bags, and their nonconformity scores while they were held out.

    ``held_out`` has each one's distance and, if the points were known, its deviation and reach.
    A model that was stored without ``class_shares`` trusts every bag.
    """

    groups: np.ndarray
    sketches: np.ndarray
    held_out: np.ndarray
    scales: ColumnScales | None = None
    noise: SamplingNoise = _NO_NOISE
    class_shares: np.ndarray | None = None

    @classmethod
    def fit(
        cls,
        sample: Collection,
        sketches: np.ndarray,
        columns: "Array | None",
        classes: np.ndarray,
        class_shares: np.ndarray,
    ) -> Self:
        """Describe some training bags, given their sketches, moments and classes' codes."""
        groups = np.arange(len(sample)) if sample.groups is None else pd.factorize(sample.groups)[0]
        moments = None if columns is None else compute(columns).astype(np.float64)
        # The sketch of a bag of one or two rows would give them away, as would its class's offset.
        is_summary = are_summaries(sample)
        n_rows = np.bincount(classes, np.where(is_summary, MIN_GROUP_ROWS, 1))
        classes = np.where(n_rows[classes] < MIN_GROUP_ROWS, n_rows.argmax(), classes)
        folds = groups % _N_FOLDS
        # With one group, nothing can be held out, and so nothing is ever novel.
        held_out = np.full((len(sample), 1 if columns is None else 3), np.inf)
        for fold in np.unique(folds) if groups.any() else ():
            test = folds == fold
            known = without_rows(sketches[~test], is_summary[~test])
            held_out[test, :1] = _distances(known, sketches[test])
            if moments is not None:
                scales = ColumnScales.fit(moments[~test], classes[~test], groups[~test])
                held_out[test, 1:] = scales.deviations(moments[test])[:, :2]
        sketches = without_rows(sketches, is_summary)
        if moments is None:
            return cls(groups, sketches, held_out, class_shares=class_shares)
        noise = SamplingNoise.from_moments(moments, sample.sizes, classes)
        held_out /= noise.factors(sample.sizes)[:, None]
        scales = ColumnScales.fit(moments, classes, groups)
        return cls(groups, sketches, held_out, scales, noise, class_shares)

    @property
    def n_groups(self) -> int:
        return int(self.groups.max()) + 1

    @property
    def novel_level(self) -> float:
        """The p-value up to which a bag is called novel: 0.05, or the least that it can have."""
        return max(_NOVEL_LEVEL, 1 / (self.n_groups + 1))

    def are_novel(self, pvalues: np.ndarray) -> np.ndarray:
        return pvalues <= self.novel_level * (1 + _ROUNDING)

    def distances(self, sketches: np.ndarray) -> np.ndarray:
        """Compute new bags' first nonconformity score from their sketches."""
        return _distances(self.sketches, sketches)[:, 0]

    def with_usual(self, moments: "Array | None", columns: list[int]) -> "Array | None":
        """Give some columns the training bags' moments, since filled-in values are no shift."""
        if moments is None or self.scales is None or not columns:
            return moments
        is_filled = np.tile(np.isin(np.arange(moments.shape[1] // 2), columns), 2)
        return np.where(is_filled, self.scales.center, moments)

    def nonconformity(
        self,
        distances: np.ndarray,
        moments: "Array | None",
        sizes: np.ndarray,
        identify: Callable[[], object],
    ) -> Nonconformity:
        """Join new bags' ``distances`` with the deviations of their ``column_moments``.

        ``identify`` tells these bags from any others, for a checkpoint.
        """
        if moments is None or self.scales is None:
            return self._for_size(Nonconformity(distances), sizes)
        sampled = choose_bags(None, len(distances), SAMPLE_BAGS, np.random.default_rng(0))
        function = partial(_measure_block, self.scales, sampled)
        deviations, sample = map_bags(
            function, moments, "Checking for a shift", lambda: ("shift", identify())
        )
        return self._for_size(Nonconformity(distances, deviations, sampled, sample), sizes)

    def _for_size(self, found: Nonconformity, sizes: np.ndarray) -> Nonconformity:
        """Scale the scores down, in place, by as much as their bags' sampling noise explains."""
        if sizes.min() < self.noise.size:
            factors = self.noise.factors(sizes)
            found.distances[:] /= factors
            if found.deviations is not None:
                found.deviations[:, :2] /= factors[:, None]
        return found

    def trust(self, found: Nonconformity, sizes: np.ndarray) -> np.ndarray:
        """Give each bag 1 if it is as ordinary as training bags were, and down to 0 if not.

        A bag that is smaller than any of them loses as much as its sampling noise is larger.
        """
        if self.class_shares is None or self.n_groups < MIN_NOVELTY_GROUPS:
            return constant(1, len(found.distances))
        ratios = (found.distances / self._limits[0]).astype(np.float32)
        if found.deviations is not None:
            ratios = np.maximum(ratios, found.deviations[:, 0] / self._limits[1], dtype=np.float32)
        trust = np.clip((_NO_TRUST_RATIO - ratios) / (_NO_TRUST_RATIO - 1), 0, 1)
        small = np.flatnonzero(sizes < self.noise.smallest)
        known_noise = self.noise.factors(np.array([self.noise.smallest]))
        trust[small] *= known_noise / self.noise.factors(sizes[small])
        return trust

    @cached_property
    def _limits(self) -> list[float]:
        return [ordinary_limit(column) for column in self.held_out.T]

    def pvalues(self, found: Nonconformity) -> np.ndarray:
        """Return the share of training groups, counting the bag as one, that were as unusual."""
        if self.n_groups == 1:
            return np.ones(len(found.distances))
        if found.deviations is None:
            return by_slices(self._distance_ranking.pvalues, found.distances)
        return by_slices(self._ranking.pvalues, found.distances, found.deviations[:, 0])

    @cached_property
    def _distance_ranking(self) -> "_Ranking":
        return _Ranking(self.held_out[:, :1], self.groups)

    @cached_property
    def _ranking(self) -> "_Ranking":
        return _Ranking(self.held_out[:, :2], self.groups)

    def header(self) -> Header:
        """Return the attributes and arrays that store it."""
        arrays = {"groups": self.groups, "sketches": self.sketches, "held_out": self.held_out}
        if self.scales is not None:
            arrays["scales"] = np.vstack(self.scales)
        if self.class_shares is not None:
            arrays |= {"noise": np.array(self.noise), "class_shares": self.class_shares}
        return {}, {_PREFIX + name: (values, None) for name, values in arrays.items()}

    @classmethod
    def from_store(cls, stored: Generation) -> Self | None:
        """Read it back. Return None if the model was stored without one."""
        arrays = {
            name.removeprefix(_PREFIX): array.read()
            for name, array in stored.arrays.items()
            if name.startswith(_PREFIX)
        }
        if not arrays:
            return None
        rows = arrays.get("scales")
        scales = None if rows is None else ColumnScales(rows[0], rows[1], rows[2], rows[3:])
        noise = SamplingNoise(*arrays.get("noise", ()))
        shares = arrays.get("class_shares")
        return cls(arrays["groups"], arrays["sketches"], arrays["held_out"], scales, noise, shares)


class _Ranking:
    """The training bags in order of their greatest score, each kind in units of its spread."""

    def __init__(self, held_out: np.ndarray, groups: np.ndarray) -> None:
        low, self._middle, high = np.quantile(_logarithm(held_out), [0.25, 0.5, 0.75], axis=0)
        self._unit = np.maximum(high - low, _MIN_LOG_SPREAD)
        scores = self._scores(held_out)
        order = np.argsort(scores)
        self._known_scores = scores[order]
        shares = 1 / np.bincount(groups)[groups[order]]
        as_unusual = np.r_[np.cumsum(shares[::-1])[::-1], 0]
        self._pvalues = np.minimum((1 + as_unusual) / (2 + groups.max()), 1)

    def _scores(self, found: np.ndarray) -> np.ndarray:
        return ((_logarithm(found) - self._middle) / self._unit).max(axis=1)

    def pvalues(self, *found: np.ndarray) -> np.ndarray:
        scores = self._scores(np.stack(found, axis=1))
        return self._pvalues[np.searchsorted(self._known_scores, scores - 1000 * _ROUNDING)]


def _class_offsets(standard: np.ndarray, classes: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Average each class's standardised moments, and shrink them by what chance explains."""
    offsets = []
    for code in np.unique(classes):
        is_member = classes == code
        means = standard[is_member].mean(axis=0)
        noise = (1 - is_member.mean()) / len(np.unique(groups[is_member]))
        offsets.append(means * (1 - noise / np.maximum(means**2, noise + 1e-300)))
    return np.array(offsets)


def _logarithm(found: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(found, 1e-300))


def _measure_block(
    scales: ColumnScales, sampled: np.ndarray, moments: np.ndarray, first_row: int
) -> list[np.ndarray]:
    """Return a block's deviations, and the moments of those of its bags that are ``sampled``."""
    rows = sampled[(first_row <= sampled) & (sampled < first_row + len(moments))] - first_row
    return [scales.deviations(moments).astype(np.float32), moments[rows]]
