"""A weighted sample of each stratum, which does not depend on the order of blocks or on how they are cut."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from kmedist.cluster.execution import run
from kmedist.cluster.graphs import add_tree
from kmedist.data.rows import Rows, check_finite, check_not_negative
from kmedist.errors import DataError


@dataclass(frozen=True, eq=False)
class StratifiedSample:
    """Rows in rising ``positions``. ``weights`` estimate the whole's, and are its own if it ``is_whole``."""

    positions: np.ndarray
    x: np.ndarray
    strata: np.ndarray
    weights: np.ndarray
    is_whole: bool


def tally(rows: Rows, n_strata: int) -> tuple[np.ndarray, np.ndarray]:
    """Each stratum's number of rows with any weight, and its total weight. ``rows.y`` holds the strata."""
    counts, totals = rows.total(_tally, n_strata, "Checking")
    if not totals.any():
        raise DataError("Every row has a weight of zero. Give some a positive weight.")
    return counts.astype(np.int64), totals


def _tally(
    n_strata: int, x: np.ndarray, y: np.ndarray, weights: np.ndarray, top: int
) -> list[np.ndarray]:
    check_finite(x, "the table", top)
    check_finite(weights, "the weights", top)
    check_not_negative(weights, top)
    return [
        np.bincount(y[:, 0].astype(np.int64), each, n_strata) for each in (weights > 0, weights)
    ]


def uniforms(seed: int, first: int, count: int) -> np.ndarray:
    """In (0, 1], and fixed by the rows' positions."""
    return 1 - np.random.Generator(np.random.PCG64(seed).advance(first)).random(count)


def draw(rows: Rows, wanted: np.ndarray, counts: np.ndarray, seed: int) -> StratifiedSample:
    """Priority sampling: the rows with the highest weight / uniform. The next highest gives unbiased weights."""
    graph, keys = rows.tasks(_highest_of_block, (wanted + 1, seed))
    [found] = run(graph, [add_tree(graph, keys, partial(_highest, wanted + 1))], "Sampling")
    priorities, strata, positions, weights, x = found
    thresholds = np.full(len(wanted), np.inf)
    np.minimum.at(thresholds, strata, priorities)
    thresholds = np.where(counts > wanted, thresholds, 0)[strata]
    kept = np.flatnonzero(priorities > thresholds)
    kept = kept[np.argsort(positions[kept])]
    return StratifiedSample(
        positions[kept],
        x[kept],
        strata[kept],
        np.maximum(weights, thresholds)[kept],
        bool((counts <= wanted).all()),
    )


def _highest_of_block(
    shared: Any, x: np.ndarray, y: np.ndarray, weights: np.ndarray, top: int
) -> list[np.ndarray]:
    wanted, seed = shared
    priorities = weights / uniforms(seed, top, len(x))
    return _highest(
        wanted,
        [
            priorities,
            y[:, 0].astype(np.int64),
            top + np.arange(len(x)),
            weights.astype(np.float64),
            x,
        ],
    )


def _highest(wanted: np.ndarray, *parts: list[np.ndarray]) -> list[np.ndarray]:
    arrays = (
        [np.concatenate(each) for each in zip(*parts, strict=True)] if len(parts) > 1 else parts[0]
    )
    priorities, strata = arrays[:2]
    counts, kept = np.bincount(strata, minlength=len(wanted)), priorities > 0
    order, ends = np.argsort(strata, kind="stable"), np.cumsum(counts)
    for stratum in np.flatnonzero(counts > wanted):
        own = order[ends[stratum] - counts[stratum] : ends[stratum]]
        kept[own[np.argpartition(-priorities[own], wanted[stratum])[wanted[stratum] :]]] = False
    return list(arrays) if kept.all() else [each[kept] for each in arrays]


def shared_out(size: int, masses: np.ndarray, most: np.ndarray) -> np.ndarray:
    """Whole numbers in proportion to ``masses``, each from 1 up to its ``most``, that sum to ``size`` if they can."""
    low, high, least = 0.0, (size + 1) / masses[most > 0].min(), np.minimum(most, 1)
    for _ in range(200):
        middle = (low * high) ** 0.5 if low else high / 1e30
        low, high = (
            (middle, high)
            if np.clip(np.round(middle * masses), least, most).sum() <= size
            else (low, middle)
        )
    sizes, more = (
        np.clip(np.round(each * masses), least, most).astype(np.int64) for each in (low, high)
    )
    sizes[np.flatnonzero(more > sizes)[: max(0, size - sizes.sum())]] += 1
    return sizes
