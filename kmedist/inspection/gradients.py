"""A machine's score as a function of single points.

With a linear level 2 on a mean embedding that is the score itself, and otherwise its tangent at
each bag. Either way, the function is known only up to a constant for each bag.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from kmedist.compute.execution import compute
from kmedist.data import Distributions
from kmedist.data.reduction import BagReduction, reduce_bags
from kmedist.embedding.embed import plan_embedding
from kmedist.embedding.gram_job import GramJob
from kmedist.kernels import Block, Kernel
from kmedist.kernels.features import FeatureMap, Views
from kmedist.machines.exact import ExactMachine
from kmedist.machines.routes import Machine
from kmedist.machines.stack.machine import StackMachine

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
        for rows, strip in points.strips(self.features.max_bags_at_once or len(points)):
            sums = self.features.sums(strip)
            scores[rows] = np.einsum("ij,ij->i", sums, self.vectors[owners[rows]], dtype=np.float64)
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


# Takes points as one-point bags, and the position of the bag that each belongs to.
Tangent: TypeAlias = FeatureTangent | KernelTangent


def tangent_at(machine: Machine | StackMachine, data: Distributions, coef: np.ndarray) -> Tangent:
    """The function of points for some bags, each with the coefficients in its row of ``coef``."""
    if isinstance(machine, ExactMachine):
        return _kernel_tangent(machine, data, coef)
    if isinstance(machine, StackMachine):
        return _view_tangent(machine.views, data, partial(machine.gradients, coef))
    features = machine.space.features
    if not features.is_mean_embedding:
        level2 = machine.level2_features
        gradients = partial(level2.level2_gradient, coef) if level2 else lambda embeddings: coef
        return _view_tangent(features, data, gradients)
    if machine.level2_features is not None:
        embeddings = compute(plan_embedding(data, features)[0]).astype(np.float64)
        coef = machine.level2_features.level2_gradient(coef, embeddings)
    return FeatureTangent(features, features.on_sums(coef))


def _view_tangent(
    views: Views, data: Distributions, gradients: Callable[[np.ndarray], np.ndarray]
) -> FeatureTangent:
    """The tangent through the views' links. ``gradients`` gives the score's, at some embeddings."""
    reduction = BagReduction(partial=views.sums, width=views.sum_width)
    sums = reduce_bags(data, reduction).compute()
    embeddings = views.finish(sums).astype(np.float64)
    return FeatureTangent(views, views.pull_back(sums, gradients(embeddings)))


def _kernel_tangent(machine: ExactMachine, data: Distributions, coef: np.ndarray) -> KernelTangent:
    assert machine.bags is not None
    self_coef = np.zeros(len(data))
    if machine.level2 is not None:
        between = GramJob(data, machine.bags, machine.space, 0, machine.dtype).lazy_gram()
        self_coef, coef = machine.level2.level2_gradient(
            coef, compute(between.values), between.self_kernels, machine.support.self_kernels
        )
    support = machine.bags.as_block()
    return KernelTangent(machine.space.kernel, machine.dtype, support, coef, self_coef)
