"""Machines on explicit features: bags → embeddings → level-2 features → scores."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import numpy as np

from kmedist.compute.execution import compute
from kmedist.compute.progress import Stage
from kmedist.data.bag_table import Header
from kmedist.data.collection import Collection
from kmedist.data.distributions import Distributions
from kmedist.data.matrices import Embeddings
from kmedist.data.space import Space, map_header, read_map
from kmedist.embedding.level2_fitting import Level2Scores, apply_level2_map, fit_level2_map
from kmedist.errors import DataError, OptionError
from kmedist.kernels.features.feature_map import FeatureMap
from kmedist.kernels.kernel import Kernel
from kmedist.learn.explain.tangents import FeatureTangent, Tangent, view_tangent
from kmedist.learn.kernel_machine.training import (
    KernelOptions,
    SolvedMachine,
    SolverReport,
    Training,
)
from kmedist.learn.labels import weights_of
from kmedist.learn.machine import ScoringPlan, embedding_rows
from kmedist.solvers.matrix import BlockMatrix
from kmedist.solvers.problem import Problem, Solution
from kmedist.solvers.trainers import trainer_for
from kmedist.store.generation import Generation
from kmedist.store.scratch import materialize


@dataclass(frozen=True, eq=False)
class FeatureMachine(SolvedMachine):
    """A linear function of the embeddings, or of ``level2_features`` of them."""

    level2_features: FeatureMap | None

    route = "features"

    @property
    def level2(self) -> Kernel | None:
        return self.level2_features.kernel if self.level2_features else None

    def plan_scoring(self, bags: Collection) -> ScoringPlan:
        if isinstance(bags, Embeddings):
            self.space.require_same(bags.space)
            return ScoringPlan(bags.values, self._score)
        if isinstance(bags, Distributions):
            return ScoringPlan(embedding_rows(bags, self.space.features), self._score)
        raise DataError(
            "This model was fitted on embeddings, so it cannot read a Gram matrix. "
            "Give it the bags."
        )

    @cached_property
    def _score(self) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
        if self.level2_features is None:
            return partial(_linear_scores, self.coef.T.astype(np.float64))
        return partial(_level2_scores, Level2Scores.from_coef(self.level2_features, self.coef))

    def tangent(self, bags: Distributions, coef: np.ndarray) -> Tangent:
        features = self.space.features
        level2 = self.level2_features
        if not features.is_mean_embedding:
            gradients = partial(level2.level2_gradient, coef) if level2 else lambda _: coef
            return view_tangent(features, bags, gradients)
        if level2 is not None:
            embeddings = compute(embedding_rows(bags, features)).astype(np.float64)
            coef = level2.level2_gradient(coef, embeddings)
        return FeatureTangent(features, features.on_sums(coef))

    def header(self) -> Header:
        attributes, arrays = super().header()
        map_attributes, map_arrays = map_header(self.level2_features, "level2_features")
        arrays["coef"] = (self.coef, ("machine", "feature"))
        return attributes | map_attributes, arrays | map_arrays

    @classmethod
    def from_store(cls, stored: Generation) -> Self:
        return cls(
            space=Space.from_store(stored),
            coef=stored.arrays["coef"].read(),
            error=stored.attributes["error"],
            level2_error=stored.attributes["level2_error"],
            report=SolverReport.from_store(stored),
            level2_features=read_map(stored, "level2_features"),
        )


def _linear_scores(matrix: np.ndarray, embeddings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return embeddings @ matrix, embeddings


def _level2_scores(scores: Level2Scores, embeddings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return scores.of_rows(embeddings), embeddings


class FeatureTraining(Training):
    """Training on embeddings, or on their level-2 features, which ``stack`` keeps on the workers.

    ``source`` is the bags that were embedded, or the embeddings again if those are not at hand.
    """

    def __init__(
        self, embeddings: Embeddings, source: Collection, options: KernelOptions, stack: ExitStack
    ) -> None:
        if options.level2 is None and options.level2_features is not None:
            raise OptionError(
                "A linear level 2 on embeddings needs no feature map. "
                "Leave level2_features at 'auto'."
            )
        self._embeddings = embeddings
        self._level2_features = None
        self._level2_error = 0.0
        self.kernel = embeddings.space.kernel
        self.level2 = None
        values = embeddings.values
        is_cheap = embeddings.is_cheap_to_read
        stage = Stage("Loading embeddings", is_long=True)
        if options.level2 is not None:
            if not is_cheap:
                # They are read twice: to fit level 2, and to map them.
                loading = materialize(values, is_cheap, embeddings.location, stage)
                values, _ = stack.enter_context(loading)
            self._level2_features, self._level2_error = fit_level2_map(
                values,
                source,
                weights_of(source),
                options.level2,
                options.level2_features,
                options.seed,
                embeddings.features.dtype,
                options.level2_scale,
            )
            self.level2 = self._level2_features.kernel
            values = apply_level2_map(values, self._level2_features)
            is_cheap = False
            stage = Stage("Mapping level 2")
        loading = materialize(values, is_cheap, embeddings.location, stage)
        matrix = BlockMatrix(*stack.enter_context(loading))
        self.trainer = trainer_for(matrix, options.solver, options.max_iter, options.centred)

    def machine(
        self,
        problems: Sequence[Problem],
        solutions: Sequence[Solution],
        scale: np.ndarray,
        report: SolverReport,
    ) -> FeatureMachine:
        return FeatureMachine(
            space=self._embeddings.space,
            coef=np.array([solution.coef for solution in solutions]) * scale[:, None],
            error=self._embeddings.error,
            level2_error=self._level2_error,
            report=report,
            level2_features=self._level2_features,
        )
