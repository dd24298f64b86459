"""``Machine``: the fitted function inside an SMM, and how it is applied to any number of bags.

Whatever is computed of a bag is written once, as a NumPy function of a matrix with a row for each
bag. ``map_bags`` calls it here for a few bags in memory, and on the workers' blocks for others.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from kmedist import context
from kmedist.compute.execution import one_blas_thread
from kmedist.compute.graphs import add_task, add_value, graph_of, row_bounds, row_key, unique_name
from kmedist.compute.progress import StageLike
from kmedist.data.bag_table import Header
from kmedist.data.bags import Bags
from kmedist.data.collection import Collection
from kmedist.data.covariates import Covariates
from kmedist.data.distributions import Distributions
from kmedist.data.space import Space
from kmedist.embedding.embed import plan_embedding
from kmedist.embedding.space_fitting import asks_for_views
from kmedist.kernels.blocks import Block
from kmedist.kernels.features.feature_map import FeatureMap
from kmedist.kernels.kernel import Kernel
from kmedist.learn.explain.tangents import Tangent
from kmedist.store.checkpoints import resumable_rows
from kmedist.summary import Facts
from kmedist.typing import Array

# Up to these, a graph would cost more than the work.
_FEW_BAGS = 32
_FEW_VALUES = 2**16


class ScoringPlan(NamedTuple):
    """A matrix with a row for each bag, and the function that scores a block of its rows.

    ``score`` returns (bags, machines) scores, and the embeddings that novelty compares bags by.
    """

    rows: Array
    score: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class CovariatePart(NamedTuple):
    """What some bags' ``covariates`` add to the scores of the machine ``without`` them.

    ``added`` turns any (bags, covariates) values for those bags into (bags, machines) scores.
    """

    covariates: Covariates
    added: Callable[[np.ndarray], np.ndarray]
    without: "Machine"


class Machine(ABC):
    """Scoring functions of a bag's points, without their intercepts.

    Each is linear in some features, with a row of ``coef``. ``space`` has the columns, the kernel
    and the feature map that bags are conformed to and embedded in.
    """

    # The name that stores give this kind of machine.
    route: ClassVar[str]

    space: Space
    coef: np.ndarray

    @property
    @abstractmethod
    def level2(self) -> Kernel | None:
        """The kernel between embeddings, or None if the score is linear in them."""

    @property
    def is_linear(self) -> bool:
        """Whether a bag's score is the weighted mean of those that its points would get alone."""
        return self.level2 is None and not asks_for_views(self.space.features)

    @property
    def can_score_points(self) -> bool:
        """False if it scores only a Gram matrix, since it holds no training bags."""
        return True

    @abstractmethod
    def plan_scoring(self, bags: Collection) -> ScoringPlan:
        """Plan to score conformed bags, or their embeddings or Gram matrix."""

    @property
    def needs_points(self) -> bool:
        """Whether a part of the score is not in ``plan_scoring``, but in ``score_points``."""
        return False

    def score_points(self, bags: Collection) -> np.ndarray:
        """Compute the part of the (bags, machines) scores that takes passes of its own."""
        return np.zeros((len(bags), len(self.coef)))

    @abstractmethod
    def tangent(self, bags: Distributions, coef: np.ndarray) -> Tangent:
        """Linearise the score at each bag, which has its own row of coefficients in ``coef``."""

    def covariate_part(self, bags: Distributions) -> CovariatePart | None:
        """Set apart what covariates do to some bags' scores, if the machine itself reads any."""
        return None

    def risk_bounds(self, bags: Distributions, machines: np.ndarray) -> np.ndarray | None:
        """Bound each bag's risk deviation under its machine. Return None if no bound is known."""
        return None

    @abstractmethod
    def facts(self) -> Facts:
        """Give what a description of the model says of this machine, as JSON values."""

    @abstractmethod
    def header(self) -> Header:
        """Return the attributes and arrays that store this machine."""


def block_if_few(bags: Collection) -> Block | None:
    """Return the bags as one block if they are few and in memory, and else None."""
    if not isinstance(bags, Bags) or context.current().dry_run_folder:
        return None
    if bags.points.is_lazy or bags.points.has("words"):
        return None
    if len(bags) > _FEW_BAGS or bags.sizes.sum() * bags.n_columns > _FEW_VALUES:
        return None
    return bags.as_piece(bags.weight_totals).block(dict(bags.points.arrays))


def embedding_rows(bags: Distributions, features: FeatureMap) -> Array:
    """Embed bags: at once if they are few, and otherwise lazily."""
    block = block_if_few(bags)
    if block is None:
        return plan_embedding(bags, features)[0]
    with one_blas_thread():
        return features.embed(block)


def map_bags(
    function: Callable[[np.ndarray, int], Sequence[np.ndarray]],
    rows: Array,
    stage: StageLike,
    identify: Callable[[], object],
) -> list[np.ndarray]:
    """Call ``function(block, first_row)`` on each block of ``rows``, and join its arrays by rows.

    Only the results leave the workers. A job that keeps checkpoints goes on from those that it had,
    and ``identify`` gives whatever they depend on.
    """
    if isinstance(rows, np.ndarray):
        with one_blas_thread():
            return list(function(rows, 0))
    graph = graph_of(rows)
    shared = add_value(graph, unique_name("function"), function)
    name = unique_name("map")
    keys = [
        add_task(graph, (name, block), _call, shared, row_key(rows, block), first_row=int(start))
        for block, start in enumerate(row_bounds(rows)[:-1])
    ]
    runs = resumable_rows(graph, keys, stage, lambda: (identify(), rows.chunks))
    by_array = list(zip(*runs, strict=True))
    # Each array's parts are let go as soon as they are joined.
    return [np.concatenate(by_array.pop(0)) for _ in range(len(by_array))]


def _call(
    function: Callable[[np.ndarray, int], Sequence[np.ndarray]], block: np.ndarray, first_row: int
) -> Sequence[np.ndarray]:
    return function(block, first_row)
