"""A machine's score as a function of single points.

With a linear level 2 that is the score itself, and otherwise its tangent at each bag. Either way,
the function is known only up to a constant for each bag.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from kmedist.cluster.execution import compute
from kmedist.data import Distributions
from kmedist.embedding.gram_job import GramJob
from kmedist.embedding.plan import plan_embedding
from kmedist.features import FeatureMap
from kmedist.kernels import Block, Kernel
from kmedist.machines.exact import ExactMachine
from kmedist.machines.routes import Machine

# Gives all the rows of the bag at a position.
BagLookup: TypeAlias = Callable[[int], Block]


@dataclass(frozen=True, eq=False)
class FeatureTangent:
    """Scores a point by its features' inner product with its bag's row of ``vectors``."""

    features: FeatureMap
    vectors: np.ndarray
    needs_whole_bags = False

    def __call__(self, points: Block, owners: np.ndarray, whole_bag: BagLookup) -> np.ndarray:
        sums = self.features.sums(points)
        return np.einsum("ij,ij->i", sums, self.vectors[owners], dtype=np.float64)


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


def tangent_at(machine: Machine, data: Distributions, coef: np.ndarray) -> Tangent:
    """The function of points for some bags, each with the coefficients in its row of ``coef``."""
    if isinstance(machine, ExactMachine):
        return _kernel_tangent(machine, data, coef)
    features = machine.space.features
    if machine.level2_features is not None:
        embeddings = compute(plan_embedding(data, features)[0]).astype(np.float64)
        coef = machine.level2_features.level2_gradient(coef, embeddings)
    return FeatureTangent(features, features.on_sums(coef))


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
