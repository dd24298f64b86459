"""Machines that are sums of kernel values against some of the training bags."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Self

import dask.array as da
import numpy as np

from kmedist.compute.execution import compute
from kmedist.compute.graphs import in_row_blocks, matmul
from kmedist.data.bag_table import BagTable, Header
from kmedist.data.bags import Bags, Gaussians
from kmedist.data.collection import Collection
from kmedist.data.distributions import Distributions
from kmedist.data.matrices import Gram, GramAxis
from kmedist.data.space import Space
from kmedist.embedding.gram_job import GramJob
from kmedist.embedding.level2_fitting import apply_level2
from kmedist.embedding.low_rank import Factor, KernelSource, low_rank_factor
from kmedist.embedding.space_fitting import fit_space
from kmedist.errors import DataError, OptionError
from kmedist.kernels.kernel import Kernel
from kmedist.kernels.level2 import Finish
from kmedist.learn.explain.tangents import KernelTangent, Tangent
from kmedist.learn.kernel_machine.training import (
    KernelOptions,
    SolvedMachine,
    SolverReport,
    Training,
)
from kmedist.learn.machine import ScoringPlan
from kmedist.learn.novelty import sketch_projection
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
from kmedist.summary import Facts

HOLDS_TRAINING_ROWS = "training rows, for the exact kernel: share it only as you would the data"

_PREFIX = "support_"
# Up to so many bags, a factor keeps them all and is exact. More get the default rank.
_MAX_FULL_RANK = 2048
_DEFAULT_RANK = 1024


@dataclass(frozen=True, eq=False)
class ExactMachine(SolvedMachine):
    """A weighted sum of kernel values against the support bags, with (machines, bags) ``coef``.

    ``space`` is that of the Gram matrices that it reads, and ``finish`` the level 2 that it puts on
    them. ``support`` describes the bags that it needs. ``bags`` holds them, unless it was fitted on
    a Gram matrix.
    """

    finish: Finish
    dtype: str
    support: GramAxis
    bags: Distributions | None

    route = "exact"

    @property
    def level2(self) -> Kernel | None:
        return self.finish.level2 or self.space.finish.level2

    @property
    def can_score_points(self) -> bool:
        return self.bags is not None

    def plan_scoring(self, bags: Collection) -> ScoringPlan:
        if isinstance(bags, Gram):
            self.space.require_same(bags.space)
            columns = bags.column_side.find(self.support, "model's training bags")
            products = bags.values[:, columns]
            side = bags.row_side
        else:
            between = self._gram_against_support(bags)
            products = between.values
            side = between.row_side
        values = apply_level2(products, self.finish, side, self.support)
        # A row of products may span many blocks, so each is reduced where it lies.
        scores = matmul(values, self.coef.T)
        sketches = matmul(products, sketch_projection(products.shape[1]))
        rows = in_row_blocks(da.hstack([scores, sketches]), scores.chunks[0])
        return ScoringPlan(rows, partial(_split_columns, len(self.coef)))

    def _gram_against_support(self, bags: Collection) -> Gram:
        if self.bags is None:
            raise DataError(
                "This model was fitted on a Gram matrix, so it does not hold the training bags. "
                "Give it gram(new_bags, training_bags, like=model), or "
                "`kmedist gram NEW TRAINING --like MODEL`."
            )
        if not isinstance(bags, Distributions):
            raise DataError(
                "This model uses the exact kernel, so it cannot read embeddings. Give it the bags."
            )
        return GramJob(bags, self.bags, self.space, 0, self.dtype).lazy_gram()

    def tangent(self, bags: Distributions, coef: np.ndarray) -> Tangent:
        assert self.bags is not None
        self_coef = np.zeros(len(bags))
        if self.level2 is not None:
            between = self._gram_against_support(bags)
            self_coef, coef = self.level2.level2_gradient(
                coef, compute(between.values), between.self_kernels, self.support.self_kernels
            )
        return KernelTangent(self.space.kernel, self.dtype, self.bags.as_block(), coef, self_coef)

    def facts(self) -> Facts:
        if self.bags is None:
            return super().facts()
        return {"holds": HOLDS_TRAINING_ROWS} | super().facts()

    def header(self) -> Header:
        attributes, arrays = super().header()
        attributes |= {
            "level2_finish": self.finish.to_json(),
            "dtype": self.dtype,
            "support": None if self.bags is None else self.bags.kind,
        }
        if self.bags is not None:
            bag_attributes, bag_arrays = self.bags.header(_PREFIX)
            prefixed = {
                name: value for name, value in bag_attributes.items() if name.startswith(_PREFIX)
            }
            attributes = prefixed | attributes
            arrays |= bag_arrays
            for name, values in self.bags.points.arrays.items():
                arrays[_PREFIX + name] = (values, None)
        arrays |= self.support.arrays(_PREFIX)
        arrays["coef"] = (self.coef, ("machine", f"{_PREFIX}bag"))
        return attributes, arrays

    @classmethod
    def from_store(cls, stored: Generation) -> Self:
        attributes = stored.attributes
        kinds: dict[str, type[Distributions]] = {Bags.kind: Bags, Gaussians.kind: Gaussians}
        kind = kinds.get(attributes["support"])
        return cls(
            space=Space.from_store(stored),
            coef=stored.arrays["coef"].read(),
            error=attributes["error"],
            level2_error=attributes["level2_error"],
            report=SolverReport.from_store(stored),
            finish=Finish.from_json(attributes["level2_finish"]),
            dtype=attributes["dtype"],
            support=GramAxis.from_store(stored, _PREFIX),
            bags=None if kind is None else kind.from_store(stored, _PREFIX).in_memory(),
        )


def _split_columns(n_machines: int, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return rows[:, :n_machines], rows[:, n_machines:]


class ExactTraining(Training):
    """Training on a whole Gram matrix, or on a low-rank factor that ``stack`` keeps.

    ``embedded`` is the Gram matrix, or the bags if that would not fit. ``source`` is the bags, or
    the matrix again if those are not at hand.
    """

    def __init__(
        self, embedded: Collection, source: Collection, options: KernelOptions, stack: ExitStack
    ) -> None:
        self._options = options
        self._stack = stack
        self._rank = _asked_rank(options)
        self._bags = source if isinstance(source, Distributions) else None
        if isinstance(embedded, Gram):
            space = embedded.space
            self._error = embedded.error
            self._location = embedded.location
        else:
            assert self._bags is not None
            space = fit_space(self._bags, options.kernel, None, seed=options.seed).space
            self._error = 0.0
            self._location = None
        level2 = _level2_to_add(options, space)
        self._source = KernelSource(
            embedded, space, level2, options.level2_scale, options.seed, options.dtype
        )
        self._factor: Factor | None = None
        self._factor_error = 0.0
        self.kernel = space.kernel
        self.level2 = self._source.finish.level2 or space.finish.level2
        self.trainer = self._choose_trainer()

    def _choose_trainer(self) -> Trainer:
        options = self._options
        n_bags = len(self._source.data)
        if self._source.space.finish.unbiased:
            # The matrix may be indefinite. The factor drops the negative part, so that both solvers
            # get the same convex problem.
            return trainer_for(self._factored(), options.solver, options.max_iter, options.centred)
        is_automatic = options.solver == "auto"
        suits_libsvm = is_automatic and self._rank is None and gram_fits(n_bags)
        if options.solver != "libsvm" and not suits_libsvm:
            return self._trainer_on_factor()
        require_gram_fits(n_bags)
        matrix = self._source.block(slice(None), slice(None)).rechunk(-1, method="tasks")
        # Only an exact factor can polish libsvm's solution.
        can_polish = is_automatic and n_bags <= _MAX_FULL_RANK
        return GramTrainer(
            matrix, options.max_iter, self._trainer_on_factor if can_polish else None
        )

    def _trainer_on_factor(self) -> NewtonTrainer:
        return NewtonTrainer(self._factored(), self._options.max_iter)

    def _factored(self) -> BlockMatrix:
        n_bags = len(self._source.data)
        default_rank = n_bags if n_bags <= _MAX_FULL_RANK else _DEFAULT_RANK
        self._factor = low_rank_factor(self._source, self._rank or default_rank)
        factoring = materialize(self._factor.values, False, self._location, "Factoring")
        values, is_resident = self._stack.enter_context(factoring)
        self._factor_error = self._factor.error(values)
        return BlockMatrix(values, is_resident)

    def machine(
        self,
        problems: Sequence[Problem],
        solutions: Sequence[Solution],
        scale: np.ndarray,
        report: SolverReport,
    ) -> ExactMachine:
        """Keep only the bags that have any coefficient."""
        coef = np.zeros((len(solutions), len(self._source.data)))
        for row, problem, solution in zip(coef, problems, solutions, strict=True):
            if solution.coef is None or self._factor is None:
                row[:] = problem.row_coefficients(solution.duals)
            else:
                row[self._factor.landmarks] = self._factor.whitening @ solution.coef
        kept = np.flatnonzero(coef.any(axis=0)) if coef.any() else np.zeros(1, np.int64)
        bags = self._bags
        if bags is not None:
            bags = bags[kept].in_memory().with_table(BagTable.from_ids(bags.ids[kept]))
        return ExactMachine(
            space=self._source.space,
            coef=coef[:, kept] * scale[:, None],
            error=self._error,
            level2_error=self._factor_error,
            report=report,
            finish=self._source.finish,
            dtype=self._options.dtype,
            support=self._source.side(kept),
            bags=bags,
        )


def _asked_rank(options: KernelOptions) -> int | None:
    """Return the rank of the factor that ``level2_features`` asks for, if it does."""
    if options.level2_features is None:
        return None
    if not options.level2_features.uses_landmarks or options.solver == "libsvm":
        raise OptionError(
            "On the exact kernel, level2_features can only be Nystrom(rank), which makes a "
            "low-rank factor for the distributed solver. Leave it at 'auto'."
        )
    return options.level2_features.n_components


def _level2_to_add(options: KernelOptions, space: Space) -> Kernel | None:
    """Choose the level 2 to put on a space's values. A Gram matrix that has one keeps it."""
    wanted = options.level2
    present = space.finish.level2
    if present is None:
        return wanted
    if options.level2_scale != 1:
        raise OptionError(
            f"The Gram matrix already has the level 2 {present}, so level2_scale cannot vary. "
            "Give the bags, or a Gram matrix without a level 2."
        )
    if wanted is not None and not wanted.is_compatible(present):
        raise OptionError(
            f"The Gram matrix already has the level 2 {present}, which conflicts with {wanted}. "
            "Pass level2=None (--level2 linear) to use it as it is."
        )
    return None
