"""Machines that are linear in explicit features: bags → embeddings → level-2 features → scores."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Self

import dask.array as da
import numpy as np

from kmedist.cluster.graphs import map_rows
from kmedist.cluster.planning import Resources
from kmedist.cluster.running import compute, persist
from kmedist.data import Collection, Embeddings
from kmedist.data.stored_maps import map_header, read_map
from kmedist.data.table import Header
from kmedist.embedding.level2 import apply_level2, fit_level2
from kmedist.embedding.plan import plan_embedding
from kmedist.embedding.space import Space
from kmedist.errors import DataError
from kmedist.kernels import FeatureMap, Kernel
from kmedist.solvers.matrix import BlockMatrix
from kmedist.solvers.problem import HingeProblem, Solution
from kmedist.solvers.trainers import Trainer, trainer_for
from kmedist.store.reading import Generation
from kmedist.store.scratch import spilled


@dataclass(frozen=True)
class RouteOptions:
    level2: Kernel | None
    level2_features: FeatureMap | None
    solver: str
    max_iter: int
    seed: int


@dataclass(eq=False)
class FeatureMachine:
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
    def training(cls, data: Embeddings, weights: np.ndarray, options: RouteOptions) -> Iterator[tuple[Self, Trainer]]:
        """A machine that lacks only its coefficients, and a trainer on its features."""
        machine, beside = cls(Space.of(data), data.error), data.stored.store if data.stored else None
        with ExitStack() as stack:

            def at_hand(values: da.Array, cheap: bool, label: str) -> tuple[da.Array, bool]:
                if Resources.current().can_hold(values.nbytes):
                    return persist(values, label), True
                return values if cheap else stack.enter_context(spilled(values, beside, label)), False

            values, cheap, label = data.values, data.is_cheap_to_read, "Loading embeddings"
            if options.level2 is not None:
                values = values if cheap else at_hand(values, cheap, label)[0]
                machine.level2_features, machine.level2_error = fit_level2(
                    values, weights, options.level2, options.level2_features, options.seed, data.features.dtype
                )
                values, cheap, label = apply_level2(values, machine.level2_features), False, "Mapping level 2"
            yield (machine, trainer_for(BlockMatrix(*at_hand(values, cheap, label)), options.solver, options.max_iter))

    def adopt(self, problems: Sequence[HingeProblem], solutions: Sequence[Solution]) -> None:
        self.coef = np.stack([solution.coef for solution in solutions])  # type: ignore[misc]

    def scores(self, data: Collection) -> np.ndarray:
        """(bags, machines), without intercepts. Only the scores leave the workers."""
        assert self.space.features is not None
        data = data.with_columns(self.space.columns, self.space.n_columns)
        if isinstance(data, Embeddings):
            if data.features != self.space.features:
                raise DataError(
                    f"These embeddings come from another fitted kernel or feature map ({data.kernel}, {data.features}) "
                    f"than the model's ({self.space.kernel}, {self.space.features}). Give the bags, or embed "
                    "them with like=model (--like)."
                )
            values = data.values
        else:
            values, _ = plan_embedding(data, self.space.features)  # type: ignore[arg-type]
        if self.level2_features is not None:
            values = apply_level2(values, self.level2_features)
        return compute(map_rows(values, _scores, self.coef, len(self.coef), np.float64), "Predicting")

    def header(self) -> Header:
        first, first_arrays = map_header(self.space.features, "features")
        second, second_arrays = map_header(self.level2_features, "level2_features")
        own = {"columns": self.space.columns, "error": self.error, "level2_error": self.level2_error}
        return first | second | own, first_arrays | second_arrays | {"coef": (self.coef, ("machine", "feature"))}

    @classmethod
    def from_store(cls, stored: Generation) -> Self:
        attributes, features = stored.attributes, read_map(stored, "features")
        assert features is not None
        columns = attributes["columns"] and tuple(attributes["columns"])
        return cls(
            Space(features.kernel, features, columns, features.n_columns),
            attributes["error"],
            read_map(stored, "level2_features"),
            attributes["level2_error"],
            stored.arrays["coef"].read(),
        )


def _scores(coef: np.ndarray, block: np.ndarray) -> np.ndarray:
    return block @ coef.T
