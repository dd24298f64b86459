"""A machine's score as a function of single points: itself for a linear level 2, or else its tangent at each bag.

Each function is known only up to a constant for each bag.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from kmedist.cluster.execution import compute
from kmedist.data import Distributions
from kmedist.embedding.gram import lazy_gram
from kmedist.embedding.gram_job import GramJob
from kmedist.embedding.plan import plan_embedding
from kmedist.errors import OptionError
from kmedist.features import FeatureMap, Nystrom, RandomFeatures
from kmedist.kernels import Block, Kernel, Polynomial, Stationary
from kmedist.kernels.level2 import Finish, squared_mmd
from kmedist.machines.exact import ExactMachine
from kmedist.machines.routes import Machine

_STEP, _SAME_BAG = 1e-4, 1e-6


@dataclass(frozen=True, eq=False)
class OnFeatures:
    """``vectors`` has a row for each bag."""

    features: FeatureMap
    vectors: np.ndarray
    needs_own_bag = False

    def __call__(self, points: Block, owners: np.ndarray, own_bag: Any) -> np.ndarray:
        return np.einsum(
            "ij,ij->i", self.features.sums(points), self.vectors[owners], dtype=np.float64
        )


@dataclass(frozen=True, eq=False)
class OnBags:
    """For each bag, ``vectors`` weighs the kernel values against the support bags, and ``own`` that against itself."""

    kernel: Kernel
    dtype: str
    support: Block
    vectors: np.ndarray
    own: np.ndarray

    @property
    def needs_own_bag(self) -> bool:
        return bool(self.own.any())

    def __call__(self, points: Block, owners: np.ndarray, own_bag: Any) -> np.ndarray:
        values = np.einsum(
            "ij,ij->i",
            self.kernel.pair_sums(points, self.support, self.dtype),
            self.vectors[owners],
        )
        for bag in np.unique(owners) if self.needs_own_bag else ():
            start, stop = np.searchsorted(owners, [bag, bag + 1])
            within = self.kernel.pair_sums(points.rows(start, stop)[1], own_bag(bag), self.dtype)
            values[start:stop] += self.own[bag] * within[:, 0]
        return values


def linearised(machine: Machine, data: Distributions, coef: np.ndarray) -> OnFeatures | OnBags:
    """``coef`` has a row for each bag."""
    if isinstance(machine, ExactMachine):
        assert machine.bags is not None
        own = np.zeros(len(data))
        if machine.level2 is not None:
            between = lazy_gram(
                GramJob(data, machine.bags, machine.space, 0, machine.dtype), Finish()
            )
            selves = between.self_kernels, machine.support.self_kernels
            own, coef = _tangent(machine.level2, coef, compute(between.values), *selves)
        return OnBags(machine.space.kernel, machine.dtype, machine.bags.as_block(), coef, own)
    features = machine.space.features
    if machine.level2_features is not None:
        embeddings = compute(plan_embedding(data, features)[0]).astype(np.float64)
        coef = _gradients(machine.level2_features, coef, embeddings)
    return OnFeatures(features, features.on_sums(coef))


def _gradients(level2: FeatureMap, coef: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
    if isinstance(level2, RandomFeatures):
        frequencies = level2.arrays["frequencies"] / level2.kernel.lengthscale
        cosines, sines = np.split(level2.embed(Block.of_points(embeddings)), 2, axis=1)
        on_cosines, on_sines = np.split(coef, 2, axis=1)
        return (on_sines * cosines - on_cosines * sines) @ frequencies
    assert isinstance(level2, Nystrom)
    landmarks = level2.arrays["landmarks"]
    selves = (np.einsum("ij,ij->i", each, each) for each in (embeddings, landmarks))
    own, others = _tangent(level2.kernel, level2.on_sums(coef), embeddings @ landmarks.T, *selves)
    return own[:, None] * embeddings + others @ landmarks


def _tangent(
    level2: Kernel, coef: np.ndarray, products: np.ndarray, *selves: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The gradient of Σ_j coef_j level2(μ, μ_j), as a multiple of μ and one of each μ_j."""
    if isinstance(level2, Polynomial):
        return np.zeros(len(coef)), coef * level2.degree * (products + level2.offset) ** (
            level2.degree - 1
        )
    if not isinstance(level2, Stationary):
        raise OptionError(
            f"explain needs the slope of level 2, which {level2} does not give. Use a built-in kernel."
        )
    squared = np.maximum(squared_mmd(products, *selves) / level2.lengthscale**2, _SAME_BAG)
    rise = level2.of_squared_distance(squared * (1 + _STEP)) - level2.of_squared_distance(
        squared * (1 - _STEP)
    )
    # Where μ is μ_j the gradient is zero, or, at the Laplacian's peak, best taken as zero.
    others = (
        -coef * np.where(squared > _SAME_BAG, rise / (_STEP * squared), 0) / level2.lengthscale**2
    )
    return -others.sum(axis=1), others
