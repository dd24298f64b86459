"""Machines on explicit features: bags → embeddings → level-2 features → scores."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import ClassVar, Self

import dask.array as da
import numpy as np

from kmedist.compute.graphs import matmul
from kmedist.compute.progress import Stage
from kmedist.data import Collection, Distributions, Embeddings
from kmedist.data.bag_table import Header
from kmedist.data.space import Space, conform, map_header, read_map
from kmedist.embedding.embed import plan_embedding
from kmedist.embedding.level2_fitting import Level2Scores, apply_level2_map, fit_level2_map
from kmedist.errors import DataError, OptionError
from kmedist.kernels import Block, Kernel
from kmedist.kernels.features import FeatureMap
from kmedist.machines.options import RouteOptions
from kmedist.solvers.matrix import BlockMatrix
from kmedist.solvers.problem import Problem, Solution
from kmedist.solvers.trainers import Trainer, trainer_for
from kmedist.store.generation import Generation
from kmedist.store.scratch import materialize


@dataclass(eq=False)
class FeatureMachine:
    """A linear function of the embeddings, or of ``level2_features`` of them.

    ``coef`` is (machines, features). The errors are those of the two feature maps.
    """

    route: ClassVar[str] = "features"

    space: Space
    error: float
    level2_features: FeatureMap | None = None
    level2_error: float = 0.0
    coef: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))
    _known_scores: tuple[np.ndarray, Level2Scores] | None = field(default=None, init=False)

    @property
    def level2(self) -> Kernel | None:
        return self.level2_features.kernel if self.level2_features else None

    @classmethod
    @contextmanager
    def training(
        cls, data: Embeddings, source: Collection, weights: np.ndarray, options: RouteOptions
    ) -> Iterator[tuple[Self, Trainer]]:
        """A machine that lacks only its coefficients, and a trainer on its features.

        ``source`` is the bags that ``data`` embeds, or ``data`` itself if those are not at hand.
        """
        if options.level2 is None and options.level2_features is not None:
            raise OptionError(
                "A linear level 2 on embeddings needs no feature map. "
                "Leave level2_features at 'auto'."
            )
        machine = cls(data.space, data.error)
        values = data.values
        is_cheap = data.is_cheap_to_read
        stage = Stage("Loading embeddings", is_long=True)
        with ExitStack() as stack:
            if options.level2 is not None:
                if not is_cheap:
                    # They are read twice: to fit level 2, and to map them.
                    loading = materialize(values, is_cheap, data.location, stage)
                    values, _ = stack.enter_context(loading)
                machine.level2_features, machine.level2_error = fit_level2_map(
                    values,
                    source,
                    weights,
                    options.level2,
                    options.level2_features,
                    options.seed,
                    data.features.dtype,
                    options.level2_scale,
                )
                values = apply_level2_map(values, machine.level2_features)
                is_cheap = False
                stage = Stage("Mapping level 2")
            loading = materialize(values, is_cheap, data.location, stage)
            matrix = BlockMatrix(*stack.enter_context(loading))
            yield machine, trainer_for(matrix, options.solver, options.max_iter, options.centred)

    def adopt(self, problems: Sequence[Problem], solutions: Sequence[Solution]) -> None:
        """Take the coefficients that the trainer found, one solution for each machine."""
        self.coef = np.array([solution.coef for solution in solutions])

    def lazy_scores(self, data: Collection) -> tuple[da.Array, da.Array]:
        """The (bags, machines) scores, without intercepts; and the embeddings that give them."""
        data = conform(data, self.space)
        if isinstance(data, Embeddings):
            self.space.require_same(data.space)
            values = data.values
        elif isinstance(data, Distributions):
            values, _ = plan_embedding(data, self.space.features)
        else:
            raise DataError(
                "This model was fitted on embeddings, so it cannot read a Gram matrix. "
                "Give it the bags."
            )
        if self.level2_features is None:
            return matmul(values, self.coef.T), values
        return self._level2_scores().lazily(values), values

    def _level2_scores(self) -> Level2Scores:
        """The function on the embeddings, which is worked out again only for new coefficients."""
        assert self.level2_features is not None
        if self._known_scores is None or self._known_scores[0] is not self.coef:
            self._known_scores = (
                self.coef,
                Level2Scores.from_coef(self.level2_features, self.coef),
            )
        return self._known_scores[1]

    def block_scores(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """What ``lazy_scores`` gives, for conformed bags that are in memory."""
        embeddings = self.space.features.embed(block)
        if self.level2_features is None:
            return embeddings @ self.coef.T.astype(np.float64), embeddings
        return self._level2_scores().of_rows(embeddings), embeddings

    def header(self) -> Header:
        """The attributes and arrays that store this machine."""
        attributes, arrays = self.space.header()
        map_attributes, map_arrays = map_header(self.level2_features, "level2_features")
        attributes |= map_attributes
        attributes |= {"route": self.route, "error": self.error, "level2_error": self.level2_error}
        arrays |= map_arrays
        arrays["coef"] = (self.coef, ("machine", "feature"))
        return attributes, arrays

    @classmethod
    def from_store(cls, stored: Generation) -> Self:
        return cls(
            space=Space.from_store(stored),
            error=stored.attributes["error"],
            level2_features=read_map(stored, "level2_features"),
            level2_error=stored.attributes["level2_error"],
            coef=stored.arrays["coef"].read(),
        )
