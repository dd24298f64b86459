"""Machines that are linear in explicit features: bags → embeddings → level-2 features → scores."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from kmedist.cluster.execution import compute
from kmedist.cluster.graphs import times
from kmedist.data import Collection, Distributions, Embeddings
from kmedist.data.bag_table import Header
from kmedist.data.space import Space
from kmedist.data.stored_features import map_header, read_map
from kmedist.embedding.level2 import apply_level2, fit_level2
from kmedist.embedding.plan import plan_embedding
from kmedist.errors import DataError, OptionError
from kmedist.features import FeatureMap
from kmedist.kernels import Kernel
from kmedist.machines.options import RouteOptions
from kmedist.solvers.matrix import BlockMatrix
from kmedist.solvers.problem import Problem, Solution
from kmedist.solvers.trainers import Trainer, trainer_for
from kmedist.store.generation import Generation
from kmedist.store.scratch import materialize


@dataclass(eq=False)
class FeatureMachine:
    route: ClassVar[str] = "features"

    space: Space
    error: float
    level2_features: FeatureMap | None = None
    level2_error: float = 0.0
    coef: Any = None

    @property
    def level2(self) -> Kernel | None:
        return self.level2_features.kernel if self.level2_features else None

    @classmethod
    @contextmanager
    def training(
        cls, data: Embeddings, weights: np.ndarray, options: RouteOptions
    ) -> Iterator[tuple[Self, Trainer]]:
        """A machine that lacks only its coefficients, and a trainer on its features."""
        if options.level2 is None and options.level2_features is not None:
            raise OptionError(
                "A linear level 2 on embeddings needs no feature map. Leave level2_features at 'auto'."
            )
        machine = cls(data.space, data.error)
        values, cheap, label = data.values, data.is_cheap_to_read, "Loading embeddings"
        with ExitStack() as stack:
            if options.level2 is not None:
                if not cheap:
                    values, _ = stack.enter_context(
                        materialize(values, cheap, data.location, label)
                    )
                machine.level2_features, machine.level2_error = fit_level2(
                    values,
                    weights,
                    options.level2,
                    options.level2_features,
                    options.seed,
                    data.features.dtype,
                    options.level2_scale,
                )
                values, cheap, label = (
                    apply_level2(values, machine.level2_features),
                    False,
                    "Mapping level 2",
                )
            matrix = BlockMatrix(
                *stack.enter_context(materialize(values, cheap, data.location, label))
            )
            yield machine, trainer_for(matrix, options.solver, options.max_iter, options.centred)

    def adopt(self, problems: Sequence[Problem], solutions: Sequence[Solution]) -> None:
        self.coef = np.stack([solution.coef for solution in solutions])  # type: ignore[misc]

    def scores(self, data: Collection) -> np.ndarray:
        """(bags, machines), without intercepts. Only the scores leave the workers."""
        data = data.with_columns(self.space.columns, self.space.n_columns)
        if isinstance(data, Embeddings):
            self.space.require_same(data.space)
            values = data.values
        elif isinstance(data, Distributions):
            values, _ = plan_embedding(data, self.space.features)
        else:
            raise DataError(
                "This model was fitted on embeddings, so it cannot read a Gram matrix. Give it the bags."
            )
        if self.level2_features is not None:
            values = apply_level2(values, self.level2_features)
        return compute(times(values, self.coef.T), "Predicting")

    def header(self) -> Header:
        (first, first_arrays), (second, second_arrays) = (
            self.space.header(),
            map_header(self.level2_features, "level2_features"),
        )
        own = {"route": self.route, "error": self.error, "level2_error": self.level2_error}
        return first | second | own, first_arrays | second_arrays | {
            "coef": (self.coef, ("machine", "feature"))
        }

    @classmethod
    def from_store(cls, stored: Generation) -> Self:
        errors, coef = stored.attributes, stored.arrays["coef"].read()
        return cls(
            Space.from_store(stored),
            errors["error"],
            read_map(stored, "level2_features"),
            errors["level2_error"],
            coef,
        )
