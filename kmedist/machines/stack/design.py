"""Which bags each fit trains on, and which it holds out to choose penalties and weights."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

MOST_VALIDATION_BAGS = 4096
# A group up to this size is held out by a formula. With larger ones, folds of groups are refitted.
_LARGEST_SMALL_GROUP = 64
# Each cell of a pass has sums of its own, which bounds how many fits can share that pass.
_MOST_FITS_IN_A_PASS = 5


@dataclass(frozen=True, eq=False)
class Examples:
    """Each bag's targets, weight, group, stratum and any ``Covariates.values``.

    Groups and strata are codes from 0. Runs of ``set_size`` targets are one task, as classes are,
    and so share penalties and weights.
    """

    targets: np.ndarray
    weights: np.ndarray
    groups: np.ndarray
    strata: np.ndarray
    set_size: int
    covariates: np.ndarray | None = None

    @property
    def target_sets(self) -> list[slice]:
        starts = range(0, self.targets.shape[1], self.set_size)
        return [slice(start, start + self.set_size) for start in starts]

    def take(self, rows: np.ndarray | slice) -> "Examples":
        return Examples(
            self.targets[rows],
            self.weights[rows],
            self.groups[rows],
            self.strata[rows],
            self.set_size,
            None if self.covariates is None else self.covariates[rows],
        )


@dataclass(frozen=True, eq=False)
class Pass:
    """The plan of one pass over the bags, which sums them apart by ``cells``.

    Each fit trains on the cells that ``trained_cells`` lists for it. With ``refits``, it holds out
    each of its cells in turn, and otherwise each group.
    """

    cells: np.ndarray
    trained_cells: list[list[int]]
    refits: bool


def plan_passes(
    groups: np.ndarray,
    trains: Sequence[np.ndarray],
    inner_folds: Callable[[np.ndarray], np.ndarray],
) -> Iterator[Pass]:
    """The passes that fit on each array of rows, in order. ``inner_folds`` divides such rows."""
    if np.bincount(groups).max() > _LARGEST_SMALL_GROUP:
        for rows in trains:
            _, folds = np.unique(inner_folds(rows), return_inverse=True)
            cells = np.full(len(groups), -1, np.int8)
            cells[rows] = folds
            yield Pass(cells, [list(range(folds.max() + 1))], refits=True)
        return
    # Fits share a pass while the bags that they leave out do not overlap, as those of folds do not.
    left_out: list[np.ndarray] = []
    for rows in trains:
        mask = np.ones(len(groups), bool)
        mask[rows] = False
        if len(left_out) == _MOST_FITS_IN_A_PASS or any((mask & other).any() for other in left_out):
            yield _shared_pass(left_out)
            left_out = []
        left_out.append(mask)
    yield _shared_pass(left_out)


def _shared_pass(left_out: list[np.ndarray]) -> Pass:
    """The bags that fit i leaves out are cell i + 1, and those that every fit uses are cell 0."""
    cells = np.zeros(len(left_out[0]), np.int8)
    for fit, mask in enumerate(left_out):
        cells[mask] = fit + 1
    used = np.unique(cells).tolist()
    trained = [[cell for cell in used if cell != fit + 1] for fit in range(len(left_out))]
    return Pass(cells, trained, refits=False)


def validation_sample(examples: Examples, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows whose held-out residuals are computed, and weights with which they stand for all.

    Every stratum gets a like share of the sample, so a rare class is not missed. Small groups are
    taken whole.
    """
    n_bags = len(examples.weights)
    if n_bags <= MOST_VALIDATION_BAGS:
        return np.arange(n_bags), examples.weights
    units = examples.groups
    if np.bincount(units).max() > _LARGEST_SMALL_GROUP:
        units = np.arange(n_bags)
    counts = np.bincount(examples.strata)
    stratum_odds = MOST_VALIDATION_BAGS / np.count_nonzero(counts) / np.maximum(counts, 1)
    odds: np.ndarray = np.bincount(units, stratum_odds[examples.strata])
    odds /= np.bincount(units).clip(min=1)
    np.minimum(odds, 1, out=odds)
    is_drawn = np.random.default_rng([seed, 21]).random(len(odds)) < odds
    rows = np.flatnonzero(is_drawn[units])
    return rows, examples.weights[rows] / odds[units[rows]]
