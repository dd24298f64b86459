"""Machines that are sums of kernel values against some of the training bags."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np

from kmedist.cluster.execution import compute
from kmedist.cluster.graphs import times
from kmedist.data import Bags, Collection, Distributions, Gaussians, Gram
from kmedist.data.bag_table import BagTable, Header
from kmedist.data.gram import GramAxis
from kmedist.data.space import Space
from kmedist.embedding.gram import lazy_gram
from kmedist.embedding.gram_job import GramJob
from kmedist.embedding.low_rank import Factor, KernelSource, finished, low_rank_factor
from kmedist.embedding.space import fit_space
from kmedist.errors import DataError, OptionError
from kmedist.features import Nystrom
from kmedist.kernels import Kernel
from kmedist.kernels.level2 import Finish
from kmedist.machines.options import RouteOptions
from kmedist.solvers.matrix import BlockMatrix
from kmedist.solvers.problem import Problem, Solution
from kmedist.solvers.trainers import (
    GramTrainer,
    NewtonTrainer,
    Trainer,
    gram_fits,
    require_gram_fits,
    trainer_for,
)
from kmedist.store.generation import Generation
from kmedist.store.scratch import materialize

_PREFIX = "support_"
_MOST_FULL_RANK, _DEFAULT_RANK = 2048, 1024


@dataclass(eq=False)
class ExactMachine:
    """``space`` is that of the Gram matrices that it reads; ``finish`` is the level 2 that it puts on them.

    ``support`` describes the bags that it needs, and ``bags`` holds them, unless it was fitted on a Gram matrix.
    """

    route: ClassVar[str] = "exact"

    space: Space
    finish: Finish
    dtype: str
    error: float
    level2_error: float = 0.0
    coef: Any = None
    support: Any = None
    bags: Distributions | None = None
    _source: Any = field(default=None, repr=False)
    _factor: Factor | None = field(default=None, repr=False)

    @property
    def level2(self) -> Kernel | None:
        return self.finish.level2 or self.space.finish.level2

    @classmethod
    @contextmanager
    def training(
        cls, gram: Gram | None, bags: Distributions | None, options: RouteOptions
    ) -> Iterator[tuple[Self, Trainer]]:
        """From a Gram matrix, from bags, or from bags whose Gram matrix is at hand."""
        rank = _rank(options)
        if gram is None:
            assert bags is not None
            source = KernelSource(
                bags,
                fit_space(bags, options.kernel, None, seed=options.seed).space,
                options.seed,
                options.dtype,
            )
        else:
            source = KernelSource(gram, gram.space, options.seed, options.dtype)
        source.fit_level2(_level2_to_add(options, source.space), options.level2_scale)
        machine = cls(
            source.space,
            source.finish,
            options.dtype,
            gram.error if gram else 0.0,
            bags=bags,
            _source=source,
        )
        count = len(source.data)
        with ExitStack() as stack:

            def factor_matrix() -> BlockMatrix:
                machine._factor = factor = low_rank_factor(
                    source, rank or (count if count <= _MOST_FULL_RANK else _DEFAULT_RANK)
                )
                values, resident = stack.enter_context(
                    materialize(factor.values, False, gram.location if gram else None, "Factoring")
                )
                machine.level2_error = factor.error(values)
                return BlockMatrix(values, resident)

            def factored() -> NewtonTrainer:
                return NewtonTrainer(factor_matrix(), options.max_iter)

            if source.space.finish.unbiased:
                # It may be indefinite. The factor drops the negative part, so both solvers get one convex problem.
                yield (
                    machine,
                    trainer_for(factor_matrix(), options.solver, options.max_iter, options.centred),
                )
            elif options.solver == "libsvm" or (
                options.solver == "auto" and rank is None and gram_fits(count)
            ):
                require_gram_fits(count)
                whole = source.block(slice(None), slice(None)).rechunk(-1, method="tasks")
                # The factor is exact only while it can keep every bag.
                polish = options.solver == "auto" and count <= _MOST_FULL_RANK
                yield machine, GramTrainer(whole, options.max_iter, factored if polish else None)
            else:
                yield machine, factored()

    def adopt(self, problems: Sequence[Problem], solutions: Sequence[Solution]) -> None:
        coef = np.zeros((len(solutions), len(self._source.data)))
        for row, problem, solution in zip(coef, problems, solutions, strict=True):
            if solution.coef is None or self._factor is None:
                row[:] = problem.row_coefficients(solution.duals)
            else:
                row[self._factor.landmarks] = self._factor.whitening @ solution.coef
        kept = np.flatnonzero(coef.any(axis=0)) if coef.any() else np.zeros(1, np.int64)
        self.coef, self.support = coef[:, kept], self._source.side(kept)
        if self.bags is not None:
            self.bags = self.bags[kept].in_memory().with_table(BagTable.of_ids(self.bags.ids[kept]))
        self._source = self._factor = None

    def scores(self, data: Collection) -> np.ndarray:
        """(bags, machines), without intercepts. Only the scores leave the workers."""
        data = data.with_columns(self.space.columns, self.space.n_columns)
        if isinstance(data, Gram):
            self.space.require_same(data.space)
            values, rows = (
                data.values[:, data.column_side.find(self.support, "model's training bags")],
                data.row_side,
            )
        elif self.bags is not None and isinstance(data, Distributions):
            between = lazy_gram(GramJob(data, self.bags, self.space, 0, self.dtype), Finish())
            values, rows = between.values, between.row_side
        elif self.bags is None:
            raise DataError(
                "This model was fitted on a Gram matrix, so it does not hold the training bags. Give it "
                "gram(new_bags, training_bags, like=model), or `kmedist gram NEW TRAINING --like MODEL`."
            )
        else:
            raise DataError(
                "This model uses the exact kernel, so it cannot read embeddings. Give it the bags."
            )
        return compute(
            times(finished(values, self.finish, rows, self.support), self.coef.T), "Predicting"
        )

    def header(self) -> Header:
        attributes, arrays = self.space.header()
        attributes |= {
            "route": self.route,
            "level2_finish": self.finish.to_json(),
            "dtype": self.dtype,
        }
        attributes |= {
            "error": self.error,
            "level2_error": self.level2_error,
            "support": self.bags and self.bags.kind,
        }
        if self.bags is not None:
            described, held = self.bags.header(_PREFIX)
            attributes = {
                name: value for name, value in described.items() if name.startswith(_PREFIX)
            } | attributes
            arrays |= held | {
                _PREFIX + name: (values, None) for name, values in self.bags.points.arrays.items()
            }
        return attributes, arrays | self.support.arrays(_PREFIX) | {
            "coef": (self.coef, ("machine", f"{_PREFIX}bag"))
        }

    @classmethod
    def from_store(cls, stored: Generation) -> Self:
        attributes = stored.attributes
        kind: Any = {Bags.kind: Bags, Gaussians.kind: Gaussians}.get(attributes["support"])
        return cls(
            Space.from_store(stored),
            Finish.from_json(attributes["level2_finish"]),
            *(attributes[name] for name in ("dtype", "error", "level2_error")),
            coef=stored.arrays["coef"].read(),
            support=GramAxis.from_store(stored, _PREFIX),
            bags=kind and kind.from_store(stored, _PREFIX).in_memory(),
        )  # type: ignore[misc]


def _rank(options: RouteOptions) -> int | None:
    if options.level2_features is None:
        return None
    if not isinstance(options.level2_features, Nystrom) or options.solver == "libsvm":
        raise OptionError(
            "On the exact kernel, level2_features can only be Nystrom(rank), which makes a low-rank factor for the "
            "distributed solver. Leave it at 'auto'."
        )
    return options.level2_features.n_components


def _level2_to_add(options: RouteOptions, space: Space) -> Kernel | None:
    """A Gram matrix that has a level 2 already is used as it is."""
    wanted = options.level2
    if space.finish.level2 is None:
        return wanted
    if options.level2_scale != 1:
        raise OptionError(
            f"The Gram matrix already has the level 2 {space.finish.level2}, so level2_scale cannot vary. "
            "Give the bags, or a Gram matrix without a level 2."
        )
    if wanted is not None and not wanted.covers(space.finish.level2):
        raise OptionError(
            f"The Gram matrix already has the level 2 {space.finish.level2}, which conflicts with {wanted}. "
            "Pass level2=None (--level2 linear) to use it as it is."
        )
    return None
