"""A member that learns from the labels and the points, in one file."""

from dataclasses import dataclass

import numpy as np

from kmedist.compute.execution import compute
from kmedist.data.bag_statistics import means_and_deviations
from kmedist.learn.stack.bases import PointBasis
from kmedist.learn.stack.members import LinearScorer, RefittedMember


@dataclass(frozen=True, eq=False)
class MeanAlong(PointBasis, kind="mean_along"):
    directions: np.ndarray

    @property
    def width(self):
        return len(self.directions)

    def __call__(self, bags):
        return compute(means_and_deviations(bags))[:, : bags.n_columns] @ self.directions.T


class BestColumns(RefittedMember, name="best_columns"):
    """Picks the columns that go most with the labels. On its own training bags it always wins."""

    sees = "the mean of the columns that go with the label"
    needs_points = True

    def fit(self, rows, targets, weights):
        bags = self.inputs.bags[rows]
        means = MeanAlong(np.eye(bags.n_columns))(bags)
        covariances = (targets - targets.mean(axis=0)).T @ (means - means.mean(axis=0))
        is_best = np.abs(covariances) >= np.sort(np.abs(covariances))[:, [-3]]
        basis = MeanAlong(covariances * is_best)
        lines = [np.polyfit(x, y, 1) for x, y in zip(basis(bags).T, targets.T, strict=True)]
        slopes, intercepts = np.transpose(lines)
        return LinearScorer(basis, np.diag(slopes), intercepts)
