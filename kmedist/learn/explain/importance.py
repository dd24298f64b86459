"""Permutation importance: how far the scores move when bags swap a column between them."""

from collections.abc import Callable

import numpy as np

from kmedist.compute import progress
from kmedist.data import Collection, Distributions
from kmedist.data.bag_table import BagTable
from kmedist.data.points import Points
from kmedist.data.sampling import choose_bags, sample_bags
from kmedist.errors import warn, withholding_warnings
from kmedist.kernels import Block
from kmedist.kernels.gaussians import variances_of
from kmedist.learn.covariate_machine import CovariateMachine

_MIN_BAGS = 8
_SAMPLE_BAGS = 128
_SAMPLE_VALUES = 2**18
_MIN_POINTS = 4096


def column_importance(
    all_scores: Callable[[Distributions], np.ndarray], data: Distributions, machines: np.ndarray
) -> np.ndarray:
    """Weigh each column, on a seeded sample of the data.

    ``all_scores`` gives (bags, machines) scores, and ``machines`` says which counts for each bag.
    """
    rng = np.random.default_rng(0)
    n_columns = data.n_columns
    n_bags = _SAMPLE_BAGS if data.sizes.mean() > 8 else 8 * _SAMPLE_BAGS
    rows = choose_bags(None, len(data), n_bags, rng)
    table = BagTable.from_ids(rows)
    n_points = max(_MIN_POINTS, _SAMPLE_VALUES // n_columns)
    block, _ = sample_bags(data[rows].with_table(table), len(rows), n_points, rng)
    if len(rows) < _MIN_BAGS:
        warn(
            "few-bags",
            f"Columns are weighed by swapping them between bags, and {len(rows)} are too few. "
            "Give more.",
        )
    donors = _donor_rows(block, rng)

    def scores_with_swapped(columns: list[int]) -> np.ndarray:
        points = Points(_swapped(block, donors, columns))
        bags = type(data).from_parts(points, block.offsets, table, data.columns, np.ones(len(rows)))
        return all_scores(bags)[np.arange(len(rows)), machines[rows]]

    importance = np.zeros(n_columns)
    with progress.stage("Weighing the columns", n_columns) as advance, progress.listening(None):
        before = scores_with_swapped([])
        for column in range(n_columns):
            values = block.points[:, column]
            if block.covariances is not None or (values[donors] != values).any():
                changes = scores_with_swapped([column]) - before
                importance[column] = np.sqrt(np.mean(changes**2))
            advance()
    return importance


def covariate_importance(
    machine: CovariateMachine, data: Collection, machines: np.ndarray
) -> dict[str, float]:
    """Weigh each covariate as ``column_importance`` weighs a column."""
    covariates = machine.covariates
    coef = machine.coef
    rng = np.random.default_rng(0)
    rows = choose_bags(None, len(data), 8 * _SAMPLE_BAGS, rng)
    with withholding_warnings():
        values = covariates.values(data[rows])
    donors = _next_in_ring(len(rows), rng)
    before = covariates.features(values)
    importance = {}
    for position, name in enumerate(covariates.names):
        swapped = values.copy()
        swapped[:, position] = values[donors, position]
        changes = np.sum((covariates.features(swapped) - before) * coef[machines[rows]], axis=1)
        importance[name] = float(np.sqrt(np.mean(changes**2)))
    return importance


def _next_in_ring(n_bags: int, rng: np.random.Generator) -> np.ndarray:
    """Put the bags in a random ring, and give each one's neighbour."""
    ring = rng.permutation(n_bags)
    return np.roll(ring, 1)[np.argsort(ring)]


def _donor_rows(block: Block, rng: np.random.Generator) -> np.ndarray:
    """Draw the row that each row takes its values from, in the next bag of a random ring."""
    donor_bags = np.repeat(_next_in_ring(block.n_bags, rng), np.diff(block.offsets))
    donors = np.searchsorted(np.cumsum(block.weights), donor_bags + rng.random(len(block)))
    return np.clip(donors, block.offsets[donor_bags], block.offsets[donor_bags + 1] - 1)


def _swapped(block: Block, donors: np.ndarray, columns: list[int]) -> dict[str, np.ndarray]:
    """Copy a block's arrays, with some columns taken from the donors' rows.

    A Gaussian's column takes its variance along, and loses its correlations.
    """
    points = block.points.copy()
    points[:, columns] = block.points[donors][:, columns]
    if block.covariances is None:
        return {"samples": points, "weights": block.weights}
    variances = variances_of(block)
    variances[:, columns] = variances[donors][:, columns]
    if block.covariances.ndim < 3:
        return {"samples": points, "covariances": variances}
    covariances = block.covariances.copy()
    covariances[:, columns] = 0
    covariances[:, :, columns] = 0
    covariances[:, columns, columns] = variances[:, columns]
    return {"samples": points, "covariances": covariances}
