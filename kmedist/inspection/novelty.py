"""How unlike the training bags a new bag is, as a conformal p-value.

A bag has two *oddities*: the distance from its sketch to the nearest training bags', and the
largest deviation of any column's mean or spread. The greater is ranked among those that training
bags had while their groups were held out. Both allow for the sampling noise of a small bag.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import dask.array as da
import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

from kmedist.compute.execution import compute
from kmedist.compute.graphs import (
    add_task,
    add_value,
    graph_of,
    map_rows,
    row_bounds,
    row_key,
    unique_name,
)
from kmedist.data import Collection
from kmedist.data.bag_table import constant
from kmedist.data.rows import by_slices
from kmedist.data.sampling import choose_bags
from kmedist.embedding.small_bags import are_summaries
from kmedist.inspection.descriptors import block_sketch, sketch
from kmedist.kernels.microaggregation import MIN_GROUP_ROWS, without_rows
from kmedist.store.checkpoints import resumable_rows
from kmedist.store.generation import Generation

# The most bags that describe the training data, or a new cohort.
SAMPLE_BAGS = 512
_FEWEST_OF_A_CLASS = 8
_NOVEL_LEVEL = 0.05
_N_FOLDS = 20
_N_NEIGHBOURS = 3
# A mean or spread varies by at least this share of the points' own deviation.
_LEAST_SCALE = 0.02
_ROUNDING = 1e-6
# The deviation of a value that training never saw vary.
_LARGEST_DEVIATION = 1e6
_LEAST_DEVIATION = 0.1
_LEAST_LOG_SPREAD = 0.05
# A descriptor this many times its 10-90% range from its median is a stray, such as a sentinel's.
_STRAY_RANGES = 10.0
# Held-out oddities beyond this many interquartile ranges, on a log scale, are strays too.
_FENCE_RANGES = 3.0
_MAX_STRAY_SHARE = 0.05
# Trust falls from 1 to 0 as an oddity grows from the largest ordinary one to this multiple of it.
_NO_TRUST_RATIO = 2.0
MIN_GROUPS = 5
_PREFIX = "novelty_"


class ColumnScales(NamedTuple):
    """For each column's mean and then its spread: the ``center``, the deviation ``between`` bags,
    the deviation of the column's ``points``, and each class's offset in units of the former.
    """

    center: np.ndarray
    between: np.ndarray
    points: np.ndarray
    class_offsets: np.ndarray

    @classmethod
    def of(cls, columns: np.ndarray, classes: np.ndarray, groups: np.ndarray) -> Self:
        columns = _without_strays(columns)
        means, spreads = np.split(columns, 2, axis=1)
        center = columns.mean(axis=0)
        rounding = _ROUNDING * np.abs(center[: means.shape[1]]) + 1e-150
        points = np.tile(np.sqrt(means.var(axis=0) + np.mean(spreads**2, axis=0)) + rounding, 2)
        least = np.maximum(_LEAST_SCALE * points, np.tile(rounding, 2))
        between = np.maximum(columns.std(axis=0), least)
        offsets = _class_offsets((columns - center) / between, classes, groups)
        return cls(center, between, points, offsets)

    def oddities(self, columns: np.ndarray) -> np.ndarray:
        """For each bag: its largest deviation from the classes' range, in the bags' units; its
        largest in the points' units, or its *reach*; and which descriptor has that.
        """
        standard = (columns - self.center) / self.between
        within = standard.clip(self.class_offsets.min(axis=0), self.class_offsets.max(axis=0))
        deviations = np.abs(standard - within)
        reaches = deviations * (self.between / self.points)
        largest = np.c_[deviations.max(axis=1), reaches.max(axis=1)]
        return np.c_[largest.clip(_LEAST_DEVIATION, _LARGEST_DEVIATION), reaches.argmax(axis=1)]


def _without_strays(columns: np.ndarray) -> np.ndarray:
    """Replace wild descriptors by the median, or one bag's sentinel would set a column's scale."""
    low, median, high = np.quantile(columns, [0.1, 0.5, 0.9], axis=0, method="nearest")
    is_stray = (np.abs(columns - median) > _STRAY_RANGES * (high - low)) & (high > low)
    return np.where(is_stray, median, columns)


def ordinary_limit(held_out: np.ndarray) -> float:
    """Find the largest of some held-out oddities, but for a few that lie far beyond the rest."""
    low, high = np.quantile(_logarithm(held_out), [0.25, 0.75])
    fence = np.exp(high + _FENCE_RANGES * max(high - low, _LEAST_LOG_SPREAD))
    floor = np.quantile(held_out, 1 - _MAX_STRAY_SHARE, method="lower")
    return float(np.clip(fence, floor, held_out.max()))


class SamplingNoise(NamedTuple):
    """The ``share`` of the variance between training bags that is sampling noise, the harmonic
    mean ``size`` of those bags, and the ``smallest`` size.
    """

    share: float = 0.0
    size: float = 1.0
    smallest: float = 1.0

    @classmethod
    def from_descriptors(cls, columns: np.ndarray, sizes: np.ndarray, classes: np.ndarray) -> Self:
        means, spreads = np.split(_without_strays(columns), 2, axis=1)
        noise = np.mean(spreads**2 / sizes[:, None], axis=0)
        # New bags are compared with their own class, so what lies between classes does not count.
        within = means - pd.DataFrame(means).groupby(classes).transform("mean").to_numpy()
        shares = noise / np.maximum(within.var(axis=0), noise + 1e-300)
        return cls(float(np.quantile(shares, 0.75)), float(1 / np.mean(1 / sizes)), sizes.min())

    def factors(self, sizes: np.ndarray) -> np.ndarray:
        """How many times farther than the training bags ordinary bags of these sizes stray."""
        return np.sqrt(1 + self.share * np.maximum(self.size / sizes - 1, 0), dtype=np.float32)


_NO_NOISE = SamplingNoise()


def reference_rows(classes: np.ndarray) -> np.ndarray:
    """A sample of the training bags, topped up with a few of each rare class."""
    if len(classes) <= SAMPLE_BAGS:
        return np.arange(len(classes))
    shuffled = np.random.default_rng(0).permutation(len(classes))
    n_classes = int(classes.max()) + 1
    n_each = min(_FEWEST_OF_A_CLASS, SAMPLE_BAGS // n_classes)
    shuffled_classes = classes[shuffled]
    early = [
        shuffled[np.flatnonzero(shuffled_classes == code)[:n_each]]
        for code in range(n_classes if n_each else 0)
    ]
    return np.unique(np.concatenate([shuffled[:SAMPLE_BAGS], *early]))


def _distances(known: np.ndarray, sketches: np.ndarray) -> np.ndarray:
    """Each sketch's mean distance to the nearest known ones, as (bags, 1)."""
    count = min(_N_NEIGHBOURS, len(known))
    nearest = np.partition(cdist(sketches, known), count - 1, axis=1)[:, :count]
    # Equal bags must tie, however their sums were rounded.
    return np.maximum(nearest.mean(axis=1, keepdims=True), 100 * _ROUNDING * np.abs(known).max())


class Oddities(NamedTuple):
    """What was found of new bags. Without the points, ``columns`` and ``sample`` are None.

    ``columns`` is as ``ColumnScales.oddities`` gives it, and ``sample`` has the descriptors of the
    bags at ``sampled_rows``.
    """

    distances: np.ndarray
    columns: np.ndarray | None = None
    sampled_rows: np.ndarray | None = None
    sample: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Reference:
    """A sample of the training bags, and their oddities while they were held out.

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
        embeddings: da.Array,
        columns: da.Array | None,
        classes: np.ndarray,
        class_shares: np.ndarray,
    ) -> Self:
        """Describe some training bags, given their embeddings, descriptors and classes' codes."""
        groups = np.arange(len(sample)) if sample.groups is None else pd.factorize(sample.groups)[0]
        sketches = compute(sketch(embeddings))
        descriptors = None if columns is None else compute(columns).astype(np.float64)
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
            if descriptors is not None:
                scales = ColumnScales.of(descriptors[~test], classes[~test], groups[~test])
                held_out[test, 1:] = scales.oddities(descriptors[test])[:, :2]
        sketches = without_rows(sketches, is_summary)
        if descriptors is None:
            return cls(groups, sketches, held_out, class_shares=class_shares)
        noise = SamplingNoise.from_descriptors(descriptors, sample.sizes, classes)
        held_out /= noise.factors(sample.sizes)[:, None]
        scales = ColumnScales.of(descriptors, classes, groups)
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

    def distances(self, embeddings: da.Array) -> da.Array:
        """New bags' first oddity, as a lazy (bags, 1) array."""
        return map_rows(sketch(embeddings), _distances, self.sketches, 1, np.float64)

    def oddities(
        self,
        distances: np.ndarray,
        columns: da.Array | None,
        sizes: np.ndarray,
        identify: Callable[[], object],
    ) -> Oddities:
        """Both oddities of new bags. Only those, and a sample's descriptors, leave the workers.

        ``identify`` tells these bags from any others, for a checkpoint.
        """
        if columns is None or self.scales is None:
            return self._for_size(Oddities(distances), sizes)
        sampled = choose_bags(None, len(distances), SAMPLE_BAGS, np.random.default_rng(0))
        graph = graph_of(columns)
        scales = add_value(graph, unique_name("scales"), self.scales)
        bounds = row_bounds(columns)
        name = unique_name("oddities")
        keys = []
        for block, rows in enumerate(np.split(sampled, np.searchsorted(sampled, bounds[1:-1]))):
            inputs = (scales, row_key(columns, block))
            keys.append(add_task(graph, (name, block), _judge, *inputs, rows=rows - bounds[block]))
        runs = resumable_rows(
            graph, keys, "Checking for a shift", lambda: ("shift", identify(), columns.chunks)
        )
        oddities, samples = zip(*runs, strict=True)
        found = Oddities(distances, np.vstack(oddities), sampled, np.vstack(samples))
        return self._for_size(found, sizes)

    def block_oddities(
        self, embeddings: np.ndarray, columns: np.ndarray, sizes: np.ndarray
    ) -> Oddities:
        """Both oddities of a few new bags, which are in memory."""
        distances = _distances(self.sketches, block_sketch(embeddings))[:, 0]
        if self.scales is None:
            return Oddities(distances)
        found = Oddities(distances, self.scales.oddities(columns), np.arange(len(columns)), columns)
        return self._for_size(found, sizes)

    def _for_size(self, oddities: Oddities, sizes: np.ndarray) -> Oddities:
        """Scale oddities down, in place, by as much as their bags' sampling noise explains."""
        if sizes.min() < self.noise.size:
            factors = self.noise.factors(sizes)
            oddities.distances[:] /= factors
            if oddities.columns is not None:
                oddities.columns[:, :2] /= factors[:, None]
        return oddities

    def trust(self, oddities: Oddities, sizes: np.ndarray) -> np.ndarray:
        """Give each bag 1 if it is no odder than training bags were, and down to 0 if it is.

        A bag that is smaller than any of them loses as much as its sampling noise is larger.
        """
        if self.class_shares is None or self.n_groups < MIN_GROUPS:
            return constant(1, len(oddities.distances))
        ratios = (oddities.distances / self._limits[0]).astype(np.float32)
        if oddities.columns is not None:
            ratios = np.maximum(ratios, oddities.columns[:, 0] / self._limits[1], dtype=np.float32)
        trust = np.clip((_NO_TRUST_RATIO - ratios) / (_NO_TRUST_RATIO - 1), 0, 1)
        small = np.flatnonzero(sizes < self.noise.smallest)
        known_noise = self.noise.factors(np.array([self.noise.smallest]))
        trust[small] *= known_noise / self.noise.factors(sizes[small])
        return trust

    @cached_property
    def _limits(self) -> list[float]:
        return [ordinary_limit(column) for column in self.held_out.T]

    def pvalues(self, oddities: Oddities) -> np.ndarray:
        """The share of the training groups, counting the bag itself as one, that were as odd."""
        if self.n_groups == 1:
            return np.ones(len(oddities.distances))
        if oddities.columns is None:
            return by_slices(self._distance_ranking.pvalues, oddities.distances)
        return by_slices(self._ranking.pvalues, oddities.distances, oddities.columns[:, 0])

    @cached_property
    def _distance_ranking(self) -> "_Ranking":
        return _Ranking(self.held_out[:, :1], self.groups)

    @cached_property
    def _ranking(self) -> "_Ranking":
        return _Ranking(self.held_out[:, :2], self.groups)

    def arrays(self) -> dict[str, tuple[np.ndarray, None]]:
        """The arrays that store it."""
        arrays = {"groups": self.groups, "sketches": self.sketches, "held_out": self.held_out}
        if self.scales is not None:
            arrays["scales"] = np.vstack(self.scales)
        if self.class_shares is not None:
            arrays |= {"noise": np.array(self.noise), "class_shares": self.class_shares}
        return {_PREFIX + name: (values, None) for name, values in arrays.items()}

    @classmethod
    def from_store(cls, stored: Generation) -> Self | None:
        """None for a model of version 0.1.0."""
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
    """The training bags in order of their greatest oddity, each kind in units of its spread."""

    def __init__(self, held_out: np.ndarray, groups: np.ndarray) -> None:
        low, self._middle, high = np.quantile(_logarithm(held_out), [0.25, 0.5, 0.75], axis=0)
        self._unit = np.maximum(high - low, _LEAST_LOG_SPREAD)
        scores = self._scores(held_out)
        order = np.argsort(scores)
        self._known_scores = scores[order]
        shares = 1 / np.bincount(groups)[groups[order]]
        as_odd = np.r_[np.cumsum(shares[::-1])[::-1], 0]
        self._pvalues = np.minimum((1 + as_odd) / (2 + groups.max()), 1)

    def _scores(self, oddities: np.ndarray) -> np.ndarray:
        return ((_logarithm(oddities) - self._middle) / self._unit).max(axis=1)

    def pvalues(self, *oddities: np.ndarray) -> np.ndarray:
        scores = self._scores(np.stack(oddities, axis=1))
        return self._pvalues[np.searchsorted(self._known_scores, scores - 1000 * _ROUNDING)]


def _class_offsets(standard: np.ndarray, classes: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each class's mean of standardised descriptors, shrunk by as much as chance could explain."""
    offsets = []
    for code in np.unique(classes):
        is_member = classes == code
        means = standard[is_member].mean(axis=0)
        noise = (1 - is_member.mean()) / len(np.unique(groups[is_member]))
        offsets.append(means * (1 - noise / np.maximum(means**2, noise + 1e-300)))
    return np.array(offsets)


def _judge(
    scales: ColumnScales, columns: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    return scales.oddities(columns).astype(np.float32), columns[rows]


def _logarithm(oddities: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(oddities, 1e-300))
