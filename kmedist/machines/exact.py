"""Machines that are sums of kernel values against some of the training bags."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import ClassVar, Self

import dask.array as da
import numpy as np

from kmedist.compute.graphs import matmul
from kmedist.data import Bags, Collection, Distributions, Gaussians, Gram
from kmedist.data.bag_table import BagTable, Header
from kmedist.data.matrices import GramAxis
from kmedist.data.space import Space, conform
from kmedist.embedding.gram_job import GramJob
from kmedist.embedding.level2_fitting import apply_level2
from kmedist.embedding.low_rank import Factor, KernelSource, low_rank_factor
from kmedist.embedding.space_fitting import fit_space
from kmedist.errors import DataError, OptionError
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
# Up to so many bags, a factor keeps them all and is exact. More get the default rank.
_MOST_FULL_RANK = 2048
_DEFAULT_RANK = 1024


@dataclass(eq=False)
class ExactMachine:
    """A weighted sum of kernel values against the support bags, with (machines, bags) ``coef``.

    ``space`` is that of the Gram matrices that it reads, and ``finish`` the level 2 that it puts on
    them. ``support`` describes the bags that it needs. ``bags`` holds them, unless it was fitted on
    a Gram matrix.
    """

    route: ClassVar[str] = "exact"

    space: Space
    finish: Finish
    dtype: str
    error: float
    level2_error: float = 0.0
    coef: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))
    support: GramAxis = field(default_factory=lambda: GramAxis(*np.empty((3, 0))))
    bags: Distributions | None = None
    # These two are set only during training.
    _source: KernelSource | None = field(default=None, repr=False)
    _factor: Factor | None = field(default=None, repr=False)

    @property
    def level2(self) -> Kernel | None:
        return self.finish.level2 or self.space.finish.level2

    @classmethod
    @contextmanager
    def training(
        cls, gram: Gram | None, bags: Distributions | None, options: RouteOptions
    ) -> Iterator[tuple[Self, Trainer]]:
        """A machine that lacks only its coefficients, and a trainer to find them.

        It takes a Gram matrix, bags, or bags and their Gram matrix.
        """
        rank = _asked_rank(options)
        data: Collection
        if gram is None:
            assert bags is not None
            data = bags
            space = fit_space(bags, options.kernel, None, seed=options.seed).space
        else:
            data = gram
            space = gram.space
        level2 = _level2_to_add(options, space)
        source = KernelSource(
            data, space, level2, options.level2_scale, options.seed, options.dtype
        )
        error = 0.0 if gram is None else gram.error
        machine = cls(space, source.finish, options.dtype, error, bags=bags, _source=source)
        with ExitStack() as stack:
            yield machine, machine._trainer(source, options, rank, stack)

    def _trainer(
        self, source: KernelSource, options: RouteOptions, rank: int | None, stack: ExitStack
    ) -> Trainer:
        """A trainer on the whole Gram matrix, or on a low-rank factor that ``stack`` holds."""
        n_bags = len(source.data)
        keeps_every_bag = n_bags <= _MOST_FULL_RANK
        default_rank = n_bags if keeps_every_bag else _DEFAULT_RANK
        location = source.data.location if isinstance(source.data, Gram) else None

        def factor_matrix() -> BlockMatrix:
            self._factor = low_rank_factor(source, rank or default_rank)
            factoring = materialize(self._factor.values, False, location, "Factoring")
            values, is_resident = stack.enter_context(factoring)
            self.level2_error = self._factor.error(values)
            return BlockMatrix(values, is_resident)

        def on_factor() -> NewtonTrainer:
            return NewtonTrainer(factor_matrix(), options.max_iter)

        if source.space.finish.unbiased:
            # The matrix may be indefinite. The factor drops the negative part, so that both solvers
            # get the same convex problem.
            return trainer_for(factor_matrix(), options.solver, options.max_iter, options.centred)
        is_automatic = options.solver == "auto"
        if options.solver == "libsvm" or (is_automatic and rank is None and gram_fits(n_bags)):
            require_gram_fits(n_bags)
            matrix = source.block(slice(None), slice(None)).rechunk(-1, method="tasks")
            # Only an exact factor can polish libsvm's solution.
            polisher = on_factor if is_automatic and keeps_every_bag else None
            return GramTrainer(matrix, options.max_iter, polisher)
        return on_factor()

    def adopt(self, problems: Sequence[Problem], solutions: Sequence[Solution]) -> None:
        """Take the coefficients that the trainer found, and keep only the bags that have any."""
        assert self._source is not None
        coef = np.zeros((len(solutions), len(self._source.data)))
        for row, problem, solution in zip(coef, problems, solutions, strict=True):
            if solution.coef is None or self._factor is None:
                row[:] = problem.row_coefficients(solution.duals)
            else:
                row[self._factor.landmarks] = self._factor.whitening @ solution.coef
        kept = np.flatnonzero(coef.any(axis=0)) if coef.any() else np.zeros(1, np.int64)
        self.coef = coef[:, kept]
        self.support = self._source.side(kept)
        if self.bags is not None:
            self.bags = (
                self.bags[kept].in_memory().with_table(BagTable.from_ids(self.bags.ids[kept]))
            )
        self._source = None
        self._factor = None

    def lazy_scores(self, data: Collection) -> tuple[da.Array, da.Array]:
        """The (bags, machines) scores, without intercepts; and the kernel values that give them."""
        data = conform(data, self.space)
        if isinstance(data, Gram):
            self.space.require_same(data.space)
            columns = data.column_side.find(self.support, "model's training bags")
            products = data.values[:, columns]
            rows = data.row_side
        elif self.bags is None:
            raise DataError(
                "This model was fitted on a Gram matrix, so it does not hold the training bags. "
                "Give it gram(new_bags, training_bags, like=model), or "
                "`kmedist gram NEW TRAINING --like MODEL`."
            )
        elif isinstance(data, Distributions):
            between = GramJob(data, self.bags, self.space, 0, self.dtype).lazy_gram()
            products = between.values
            rows = between.row_side
        else:
            raise DataError(
                "This model uses the exact kernel, so it cannot read embeddings. Give it the bags."
            )
        values = apply_level2(products, self.finish, rows, self.support)
        return matmul(values, self.coef.T), products

    def header(self) -> Header:
        """The attributes and arrays that store this machine, with its support bags."""
        attributes, arrays = self.space.header()
        attributes |= {
            "route": self.route,
            "level2_finish": self.finish.to_json(),
            "dtype": self.dtype,
            "error": self.error,
            "level2_error": self.level2_error,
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
            finish=Finish.from_json(attributes["level2_finish"]),
            dtype=attributes["dtype"],
            error=attributes["error"],
            level2_error=attributes["level2_error"],
            coef=stored.arrays["coef"].read(),
            support=GramAxis.from_store(stored, _PREFIX),
            bags=None if kind is None else kind.from_store(stored, _PREFIX).in_memory(),
        )


def _asked_rank(options: RouteOptions) -> int | None:
    """The rank of the factor that ``level2_features`` asks for, if it does."""
    if options.level2_features is None:
        return None
    if not options.level2_features.uses_landmarks or options.solver == "libsvm":
        raise OptionError(
            "On the exact kernel, level2_features can only be Nystrom(rank), which makes a "
            "low-rank factor for the distributed solver. Leave it at 'auto'."
        )
    return options.level2_features.n_components


def _level2_to_add(options: RouteOptions, space: Space) -> Kernel | None:
    """The level 2 to put on a space's values. A Gram matrix that has one is used as it is."""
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
