"""A machine's score as a function of single points.

With a linear level 2 on a mean embedding that is the score itself, and otherwise its tangent at
each bag. Either way, the function is known only up to a constant for each bag.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np

from kmedist.data import Distributions
from kmedist.data.reduction import BagReduction, reduce_bags
from kmedist.kernels import Block, Kernel
from kmedist.kernels.features import FeatureMap, Views

# The features of so many points stay in cache.
_STRIP_ROWS = 256

# Gives all the rows of the bag at a position.
BagLookup: TypeAlias = Callable[[int], Block]


@dataclass(frozen=True, eq=False)
class FeatureTangent:
    """Scores a point by its features' inner product with its bag's row of ``vectors``."""

    features: FeatureMap
    vectors: np.ndarray
    needs_whole_bags = False

    def __call__(self, points: Block, owners: np.ndarray, whole_bag: BagLookup) -> np.ndarray:
        scores = np.empty(len(points))
        n_rows = min(self.features.max_bags_at_once or _STRIP_ROWS, _STRIP_ROWS)
        for rows, strip in points.strips(n_rows):
            sums = self.features.sums(strip)
            own = owners[rows]
            if own[0] == own[-1]:
                # One bag's vector need not be copied for each of its points.
                scores[rows] = sums @ self.vectors[own[0]].astype(np.float64, copy=False)
            else:
                scores[rows] = np.einsum("ij,ij->i", sums, self.vectors[own], dtype=np.float64)
        return scores


@dataclass(frozen=True, eq=False)
class KernelTangent:
    """Scores a point by its kernel values against the support bags, and against its own bag.

    Each bag has a row of ``support_coef`` and an entry of ``self_coef``, which weigh those values.
    """

    kernel: Kernel
    dtype: str
    support: Block
    support_coef: np.ndarray
    self_coef: np.ndarray

    @property
    def needs_whole_bags(self) -> bool:
        return bool(self.self_coef.any())

    def __call__(self, points: Block, owners: np.ndarray, whole_bag: BagLookup) -> np.ndarray:
        against_support = self.kernel.pair_sums(points, self.support, self.dtype)
        scores = np.einsum("ij,ij->i", against_support, self.support_coef[owners])
        if self.needs_whole_bags:
            for bag in np.unique(owners):
                start, stop = np.searchsorted(owners, [bag, bag + 1])
                _, members = points.rows(start, stop)
                against_bag = self.kernel.pair_sums(members, whole_bag(bag), self.dtype)
                scores[start:stop] += self.self_coef[bag] * against_bag[:, 0]
        return scores


@dataclass(frozen=True, eq=False)
class TangentSum:
    """The tangent of a sum of scores."""

    parts: list["Tangent"]

    @property
    def needs_whole_bags(self) -> bool:
        return any(part.needs_whole_bags for part in self.parts)

    def __call__(self, points: Block, owners: np.ndarray, whole_bag: BagLookup) -> np.ndarray:
        return np.sum([part(points, owners, whole_bag) for part in self.parts], axis=0)


class Tangent(Protocol):
    """Scores points, given as one-point bags, and the position of the bag that each belongs to."""

    @property
    def needs_whole_bags(self) -> bool:
        """Whether it calls ``whole_bag``."""

    def __call__(self, points: Block, owners: np.ndarray, whole_bag: BagLookup) -> np.ndarray: ...


def view_tangent(
    views: Views, data: Distributions, gradients: Callable[[np.ndarray], np.ndarray]
) -> FeatureTangent:
    """Pull a score's gradient back through the views' links, to the points' features.

    ``gradients`` gives the score's gradient at each of some embeddings.
    """
    reduction = BagReduction(partial=views.sums, width=views.sum_width)
    sums = reduce_bags(data, reduction).compute()
    embeddings = views.finish(sums).astype(np.float64)
    return FeatureTangent(views, views.pull_back(sums, gradients(embeddings)))
