"""``KernelMachine``: one kernel, a loss, and a C that held-out bags choose."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kmedist.data.collection import Collection
from kmedist.kernels.lengthscale import EMBEDDING_RESOLUTION
from kmedist.learn.fit import Fit, Represented, TrainedSMM
from kmedist.learn.kernel_machine.c_path import ChosenC, CLike, choose_c, reported_c, standard_c
from kmedist.learn.kernel_machine.routes import (
    embed_for,
    for_many_fits,
    require_close_map,
    training,
)
from kmedist.learn.kernel_machine.training import (
    KernelOptions,
    SolvedMachine,
    SolverReport,
    Training,
)
from kmedist.learn.learner import Learner
from kmedist.learn.outcomes.calibration import Objective
from kmedist.learn.outcomes.outcome import Outcome
from kmedist.learn.splits.folds import inner_groups
from kmedist.solvers.problem import Problem, Solution

# The automatic C grows as the features' variance shrinks, and would learn their rounding.
_NEGLIGIBLE_C = 1e-6


@dataclass(frozen=True, eq=False)
class KernelFeatures(Represented):
    """The bags as a kernel machine with these ``options`` reads them."""

    options: KernelOptions

    @cached_property
    def for_folds(self) -> Represented:
        """The form that is quickest for fitting many subsets."""
        return Represented(self.bags, for_many_fits(self.embedded, self.options))


@dataclass(frozen=True, eq=False)
class KernelMachine(Learner[KernelFeatures]):
    """Minimises ½‖f‖² + C Σ weight × loss for each machine of an outcome."""

    options: KernelOptions
    objective: Objective
    c: CLike

    scores_other_bags = True

    def represent(self, bags: Collection) -> KernelFeatures:
        embedded = embed_for(bags, self.options)
        require_close_map(bags, embedded, self.options)
        return KernelFeatures(bags, embedded, self.options)

    def fit_many(
        self, features: KernelFeatures, outcome: Outcome, trains: Sequence[np.ndarray]
    ) -> Iterator[TrainedSMM]:
        for rows in trains:
            if len(rows) == len(outcome):
                yield TrainedSMM(self.fit(features.bags, features.embedded, outcome), features)
            else:
                yield self._fit_fold(features, outcome, rows)

    def _fit_fold(self, features: KernelFeatures, outcome: Outcome, rows: np.ndarray) -> TrainedSMM:
        train = features.for_folds.embedded[rows]
        return TrainedSMM(self.fit(train, train, outcome.take(rows)), features.for_folds)

    def fit(self, source: Collection, embedded: Collection, outcome: Outcome) -> Fit[SolvedMachine]:
        """Fit to all the bags of ``embedded``, which is their embeddings or Gram matrix.

        ``source`` is the bags themselves. In a fold, which needs no points, it is ``embedded``
        too.
        """
        outcome = outcome.with_objective(self.objective)
        with training(source, embedded, self.options) as matrix:
            choice = self._choose_c(matrix, source, outcome)
            c = reported_c(outcome, choice.c)
            if not isinstance(self.c, str):
                c = np.asarray(self.c, np.float64).tolist()
            unscaled = outcome.problems(outcome.weights)
            problems = [each.with_c(cost) for each, cost in zip(unscaled, choice.c, strict=True)]
            machine, solutions = self.solve(
                matrix, problems, outcome.scaling.scale, c, choice.starts
            )
        intercepts = outcome.scaling.apply(np.array([each.intercept for each in solutions]))
        if outcome.is_pairwise:
            scores = np.stack([solution.scores for solution in solutions], axis=1)
            intercepts -= np.average(scores, axis=0, weights=outcome.weights)
        machine.warn_of_shortfalls(self.options.tol)
        return Fit(machine, intercepts, outcome.calibrate(choice.held_out))

    def solve(
        self,
        matrix: Training,
        problems: list[Problem],
        scale: np.ndarray,
        c: float | list[float] | None,
        starts: list[Solution] | None = None,
    ) -> tuple[SolvedMachine, list[Solution]]:
        """Solve the problems to the full tolerance, and make a machine that reports this ``c``."""
        solutions = matrix.trainer.solve(problems, self.options.tol, starts)
        report = SolverReport.from_solutions(problems, solutions, scale, c, matrix.trainer.name)
        return matrix.machine(problems, solutions, scale, report), solutions

    def _choose_c(self, matrix: Training, source: Collection, outcome: Outcome) -> ChosenC:
        fixed_c = standard_c(outcome, self.c)
        if fixed_c is None and _differ_by_rounding(matrix, outcome.weights):
            fixed_c = np.full(outcome.n_machines, _NEGLIGIBLE_C)
        if fixed_c is not None and not outcome.needs_held_out_scores:
            return ChosenC.untested(fixed_c)
        return choose_c(matrix.trainer, outcome, inner_groups(source), fixed_c)


def _differ_by_rounding(matrix: Training, weights: np.ndarray) -> bool:
    """Say whether the bags' features, where their length is about 1, are in effect the same."""
    kernel = matrix.level2 or matrix.kernel
    return kernel.has_lengthscale and matrix.trainer.variance(weights) < EMBEDDING_RESOLUTION**2
