"""The SMM's two rivals, which see points in place of distributions: an SVM on the means, and one on drawn points."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import clone

from kmedist.data import Bags, Collection, Distributions
from kmedist.data.bag_table import BagTable
from kmedist.data.sampling import sample_bags
from kmedist.embedding.embed import embed
from kmedist.kernels.gaussians import draw_points
from kmedist.models.parameters import estimator_for
from kmedist.models.search import SMMSearchCV

BASELINES = ("svm_on_means", "augmented_svm")
_DRAWS = 10
_SHARED = ("loss", "class_weight", "epsilon", "nu", "contamination")


def point_machine(estimator: Any, task: str, seed: int) -> Any:
    """An RBF machine with the estimator's loss, whose lengthscale is tuned if the estimator's is."""
    is_tuned = hasattr(estimator, "param_grid")
    params = (estimator.estimator if is_tuned else estimator).get_params(deep=False)
    shared = {name: params[name] for name in _SHARED if name in params and "level2" in params}
    machine = estimator_for(task)(level2=None, random_state=seed, **shared)
    return SMMSearchCV(machine, random_state=seed) if is_tuned and task != "anomaly" else machine


def bag_means(bags: Distributions) -> Bags:
    """Each bag as the one point at its mean."""
    means = Bags(embed(bags, kernel="linear").values, np.arange(len(bags) + 1))
    return means.with_table(bags.table)


def drawn_points(data: Distributions, seed: int) -> np.ndarray:
    """Ten points from each bag or Gaussian, as (bags, 10, d)."""
    rng, (ordered, restore) = np.random.default_rng([seed, 8]), data.in_source_order()
    block, _ = sample_bags(
        ordered.with_table(BagTable.of_ids(ordered.ids)), len(data), 4 * _DRAWS * len(data), rng
    )
    if block.covariances is not None:
        points = draw_points(block, _DRAWS, rng)
    else:
        draws = (np.arange(block.n_bags * _DRAWS) + rng.random(block.n_bags * _DRAWS)) / _DRAWS
        rows = np.searchsorted(np.cumsum(block.weights), draws).reshape(-1, _DRAWS)
        points = block.points[np.clip(rows, block.offsets[:-1, None], block.offsets[1:, None] - 1)]
    return points if restore is None else points[restore]


class Augmented:
    """Trains on drawn points, each with its bag's label. A bag's score is the mean of its drawn points' scores."""

    def __init__(self, machine: Any, seed: int) -> None:
        self._machine, self._seed = machine, seed

    def _cross_fit(
        self, data: Any, trains: Sequence[np.ndarray], advance: Callable[[], None]
    ) -> Iterator[tuple[int, Any, Collection]]:
        points = drawn_points(data, self._seed).reshape(-1, data.n_columns)
        bags, owners = (
            Bags(points, _DRAWS * np.arange(len(data) + 1)),
            np.repeat(np.arange(len(data)), _DRAWS),
        )
        table = data.table.take(owners)
        # A bag's points stay together in the inner folds too.
        groups = owners if data.groups is None else table.groups
        table = replace(
            table, ids=np.arange(len(points)), groups=groups, bag_weights=table.bag_weights / _DRAWS
        )
        singles = Bags(points, np.arange(len(points) + 1)).with_table(table)
        for split, rows in enumerate(trains):
            yield split, clone(self._machine).fit(singles[np.isin(owners, rows)]), bags
            advance()
