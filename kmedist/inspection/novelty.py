"""How unlike the training bags a new bag is, as a conformal p-value.

A bag has two *oddities*: the distance from its sketch to the nearest training bags', and the
largest deviation of any column's mean or spread. The greater is ranked among those that training
bags had while their groups were held out.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import dask.array as da
import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

from kmedist.cluster.execution import compute
from kmedist.cluster.graphs import (
    add_task,
    add_value,
    graph_of,
    map_rows,
    row_bounds,
    row_key,
    unique_name,
)
from kmedist.data import Collection
from kmedist.data.rows import by_slices
from kmedist.data.sampling import choose_bags
from kmedist.inspection.descriptors import block_sketch, sketch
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


def reference_rows(classes: np.ndarray) -> np.ndarray:
    """A sample of the training bags, topped up with a few of each rare class."""
    if len(classes) <= SAMPLE_BAGS:
        return np.arange(len(classes))
    shuffled = np.random.default_rng(0).permutation(len(classes))
    n_each = min(_FEWEST_OF_A_CLASS, SAMPLE_BAGS // (classes.max() + 1))
    shuffled_classes = classes[shuffled]
    early = [
        shuffled[np.flatnonzero(shuffled_classes == code)[:n_each]]
        for code in range(classes.max() + 1 if n_each else 0)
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
    """

    groups: np.ndarray
    sketches: np.ndarray
    held_out: np.ndarray
    scales: ColumnScales | None = None

    @classmethod
    def fit(
        cls, sample: Collection, embeddings: da.Array, columns: da.Array | None, classes: np.ndarray
    ) -> Self:
        """Describe some training bags, given their embeddings, descriptors and classes' codes."""
        groups = np.arange(len(sample)) if sample.groups is None else pd.factorize(sample.groups)[0]
        sketches = compute(sketch(embeddings))
        descriptors = None if columns is None else compute(columns).astype(np.float64)
        folds = groups % _N_FOLDS
        # With one group, nothing can be held out, and so nothing is ever novel.
        held_out = np.full((len(sample), 1 if columns is None else 3), np.inf)
        for fold in np.unique(folds) if groups.any() else ():
            test = folds == fold
            held_out[test, :1] = _distances(sketches[~test], sketches[test])
            if descriptors is not None:
                scales = ColumnScales.of(descriptors[~test], classes[~test], groups[~test])
                held_out[test, 1:] = scales.oddities(descriptors[test])[:, :2]
        if descriptors is None:
            return cls(groups, sketches, held_out)
        return cls(groups, sketches, held_out, ColumnScales.of(descriptors, classes, groups))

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
        self, distances: np.ndarray, columns: da.Array | None, identify: Callable[[], object]
    ) -> Oddities:
        """Both oddities of new bags. Only those, and a sample's descriptors, leave the workers.

        ``identify`` tells these bags from any others, for a checkpoint.
        """
        if columns is None or self.scales is None:
            return Oddities(distances)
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
        return Oddities(distances, np.vstack(oddities), sampled, np.vstack(samples))

    def block_oddities(self, embeddings: np.ndarray, columns: np.ndarray) -> Oddities:
        """Both oddities of a few new bags, which are in memory."""
        distances = _distances(self.sketches, block_sketch(embeddings))[:, 0]
        if self.scales is None:
            return Oddities(distances)
        return Oddities(distances, self.scales.oddities(columns), np.arange(len(columns)), columns)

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
        """The arrays that store it, which version 0.1.0 passes over."""
        arrays = {"groups": self.groups, "sketches": self.sketches, "held_out": self.held_out}
        if self.scales is not None:
            arrays["scales"] = np.vstack(self.scales)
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
        return cls(arrays["groups"], arrays["sketches"], arrays["held_out"], scales)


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
