"""A weighted sample of each stratum, which does not depend on how the rows are cut into blocks."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from kmedist.compute.execution import run_graph
from kmedist.compute.graphs import add_tree
from kmedist.data.checks import check_finite, check_not_negative
from kmedist.data.rows import Rows
from kmedist.errors import DataError


@dataclass(frozen=True, eq=False)
class StratifiedSample:
    """Some rows of a table, by rising ``positions``, with weights that stand for all its rows.

    If it ``is_complete``, it has every row that has any weight, and the weights are theirs.
    """

    positions: np.ndarray
    x: np.ndarray
    strata: np.ndarray
    weights: np.ndarray
    is_complete: bool


class _Entrants(NamedTuple):
    """Rows that may yet be in the sample, with the priorities that decide it."""

    priorities: np.ndarray
    strata: np.ndarray
    positions: np.ndarray
    weights: np.ndarray
    x: np.ndarray


def tally(rows: Rows, n_strata: int) -> tuple[np.ndarray, np.ndarray]:
    """Each stratum's number of rows with any weight, and its total weight.

    ``rows.y`` holds the strata's codes. Every value is checked on the way.
    """
    counts, totals = rows.sum_blocks(_tally_block, n_strata, "Checking")
    if not totals.any():
        raise DataError("Every row has a weight of zero. Give some a positive weight.")
    return counts.astype(np.int64), totals


def _tally_block(
    n_strata: int, x: np.ndarray, y: np.ndarray, weights: np.ndarray, first_row: int
) -> list[np.ndarray]:
    check_finite(x, "the table", first_row)
    check_finite(weights, "the weights", first_row)
    check_not_negative(weights, first_row)
    strata = y[:, 0].astype(np.int64)
    return [np.bincount(strata, weights > 0, n_strata), np.bincount(strata, weights, n_strata)]


def draw_sample(rows: Rows, wanted: np.ndarray, counts: np.ndarray, seed: int) -> StratifiedSample:
    """``wanted`` of each stratum's ``counts`` rows, by priority sampling.

    That takes the rows with the highest weight / uniform. The next highest such priority is the
    threshold that makes their weights unbiased.
    """
    graph, keys = rows.tasks(_highest_of_block, (wanted + 1, seed))
    [entrants] = run_graph(
        graph, [add_tree(graph, keys, partial(_highest, wanted + 1))], "Sampling"
    )
    lowest_priorities = np.full(len(wanted), np.inf)
    np.minimum.at(lowest_priorities, entrants.strata, entrants.priorities)
    thresholds = np.where(counts > wanted, lowest_priorities, 0)[entrants.strata]
    kept = np.flatnonzero(entrants.priorities > thresholds)
    kept = kept[np.argsort(entrants.positions[kept])]
    return StratifiedSample(
        positions=entrants.positions[kept],
        x=entrants.x[kept],
        strata=entrants.strata[kept],
        weights=np.maximum(entrants.weights, thresholds)[kept],
        is_complete=bool((counts <= wanted).all()),
    )


def _uniforms(seed: int, first_row: int, count: int) -> np.ndarray:
    """Random numbers in (0, 1] that are fixed by the rows' positions."""
    return 1 - np.random.Generator(np.random.PCG64(seed).advance(first_row)).random(count)


def _highest_of_block(
    shared: tuple[np.ndarray, int],
    x: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    first_row: int,
) -> _Entrants:
    wanted, seed = shared
    entrants = _Entrants(
        priorities=weights / _uniforms(seed, first_row, len(x)),
        strata=y[:, 0].astype(np.int64),
        positions=first_row + np.arange(len(x)),
        weights=weights.astype(np.float64),
        x=x,
    )
    return _highest(wanted, entrants)


def _highest(wanted: np.ndarray, *parts: _Entrants) -> _Entrants:
    """The ``wanted`` entrants of each stratum that have the highest priorities, among all parts."""
    entrants = parts[0]
    if len(parts) > 1:
        entrants = _Entrants(*map(np.concatenate, zip(*parts, strict=True)))
    counts = np.bincount(entrants.strata, minlength=len(wanted))
    ends = np.cumsum(counts)
    by_stratum = np.argsort(entrants.strata, kind="stable")
    is_kept = entrants.priorities > 0
    for stratum in np.flatnonzero(counts > wanted):
        rows = by_stratum[ends[stratum] - counts[stratum] : ends[stratum]]
        ranked = np.argpartition(-entrants.priorities[rows], wanted[stratum])
        is_kept[rows[ranked[wanted[stratum] :]]] = False
    if is_kept.all():
        return entrants
    return _Entrants(*(values[is_kept] for values in entrants))
