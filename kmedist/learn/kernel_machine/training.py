"""What the two routes of a kernel machine share: on explicit features, and on the exact kernel."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from sklearn import exceptions

from kmedist.compute.execution import compute
from kmedist.data.bag_statistics import bag_moments
from kmedist.data.bag_table import Header
from kmedist.data.description import settings_of
from kmedist.data.distributions import Distributions
from kmedist.data.space import Space
from kmedist.embedding.space_fitting import warn_of_poor_features
from kmedist.errors import KmedistWarning, emit
from kmedist.kernels.features.feature_map import FeatureMap
from kmedist.kernels.gaussians import variances_of
from kmedist.kernels.kernel import Kernel
from kmedist.learn.machine import Machine
from kmedist.solvers.problem import Problem, Solution
from kmedist.solvers.trainers import Trainer
from kmedist.store.generation import Generation
from kmedist.summary import Facts
from kmedist.typing import FeaturesLike, KernelLike


class ConvergenceWarning(KmedistWarning, exceptions.ConvergenceWarning):
    """The solver stopped before it reached the duality gap that was asked for."""


@dataclass(frozen=True)
class KernelOptions:
    """The checked parameters that decide how a kernel machine is represented and trained.

    ``kernel`` and ``features`` are as the user gave them, since "auto" depends on the data.
    ``features=None`` is the exact kernel. ``centred`` is false where the origin of the feature
    space matters. ``level2_scale`` multiplies the fitted level-2 lengthscale.
    """

    kernel: KernelLike
    features: "FeaturesLike | None"
    level2: Kernel | None
    level2_features: FeatureMap | None
    solver: str
    tol: float
    max_iter: int
    seed: int
    dtype: str
    centred: bool = True
    level2_scale: float = 1.0


@dataclass(frozen=True, eq=False)
class SolverReport:
    """What the solver reached, in the labels' own units.

    ``norms`` has each machine's ‖f‖. ``duality_gaps`` has the largest gap of any machine, before
    each iteration and at the end.
    """

    c: float | list[float] | None
    solver: str
    objective: float
    n_iter: int
    norms: np.ndarray
    duality_gaps: np.ndarray

    @classmethod
    def from_solutions(
        cls,
        problems: Sequence[Problem],
        solutions: Sequence[Solution],
        scale: np.ndarray,
        c: float | list[float] | None,
        solver: str,
    ) -> Self:
        # The objective, less its other terms, is half the squared norm.
        penalties = [
            solution.objective - problem.objective(0, solution.scores, solution.intercept)
            for problem, solution in zip(problems, solutions, strict=True)
        ]
        histories = [(*solution.earlier_gaps, solution.gap) for solution in solutions]
        longest = max(map(len, histories))
        padded = [np.pad(history, (0, longest - len(history)), "edge") for history in histories]
        return cls(
            c=c,
            solver=solver,
            objective=float(scale**2 @ [solution.objective for solution in solutions]),
            n_iter=max(1, *(solution.n_iter for solution in solutions)),
            norms=scale * np.sqrt(2 * np.maximum(penalties, 0)),
            duality_gaps=np.max(padded, axis=0),
        )

    @classmethod
    def from_store(cls, stored: Generation) -> Self:
        return cls(
            c=stored.attributes["C"],
            solver=stored.attributes["solver"],
            objective=stored.attributes["objective"],
            n_iter=stored.attributes["n_iter"],
            norms=stored.arrays["norms"].read(),
            duality_gaps=stored.arrays["duality_gaps"].read(),
        )

    @property
    def duality_gap(self) -> float:
        return float(self.duality_gaps[-1])

    def header(self) -> Header:
        attributes = {
            "C": self.c,
            "solver": self.solver,
            "objective": self.objective,
            "duality_gap": self.duality_gap,
            "n_iter": self.n_iter,
        }
        return attributes, {
            "norms": (self.norms, ("machine",)),
            "duality_gaps": (self.duality_gaps, ("iteration",)),
        }


@dataclass(frozen=True, eq=False)
class SolvedMachine(Machine):
    """A machine on one kernel.

    ``error`` is that of its feature map, and ``level2_error`` that of its second map or its
    low-rank factor.
    """

    space: Space
    coef: np.ndarray
    error: float
    level2_error: float
    report: SolverReport

    def risk_bounds(self, bags: Distributions, machines: np.ndarray) -> np.ndarray | None:
        """Compute 2 L ‖f‖ σ for each bag, if the score is linear and of known steepness.

        σ is the bag's spread, in units within which a function of norm 1 changes by at most L.
        """
        units = self.space.kernel.lipschitz_units(bags.n_columns) if self.is_linear else None
        if units is None:
            return None
        features = self.space.features
        lipschitz_constant = 1.0 if features is None else features.lipschitz_constant
        if bags.points.has("covariances"):
            variances = variances_of(bags.as_block())
        else:
            variances = compute(bag_moments(bags, full=False)[1])
        spreads = np.sqrt((variances / units**2).sum(axis=1))
        return 2 * lipschitz_constant * self.report.norms[machines] * spreads

    def warn_of_shortfalls(self, tol: float) -> None:
        """Warn of a poor level-2 map, and of a solver that stopped short of ``tol``."""
        warn_of_poor_features("The level-2 feature map or low-rank factor", self.level2_error)
        report = self.report
        if report.duality_gap > tol:
            message = (
                f"The solver stopped after {report.n_iter:,} iterations at a relative duality gap "
                f"of {report.duality_gap:.1e}, short of tol={tol:g}. "
                "Raise max_iter or tol, or lower C."
            )
            emit(ConvergenceWarning(message, "not-converged"), stacklevel=5)

    def facts(self) -> Facts:
        report = self.report
        return {
            "level2": settings_of(self.level2),
            "level2_error": self.level2_error,
            "C": report.c,
            "solver": report.solver,
            # JSON has no infinity.
            "duality_gap": report.duality_gap if np.isfinite(report.duality_gap) else None,
            "n_iter": report.n_iter,
        }

    def header(self) -> Header:
        attributes, arrays = self.space.header()
        report_attributes, report_arrays = self.report.header()
        attributes |= {"route": self.route, "error": self.error, "level2_error": self.level2_error}
        return attributes | report_attributes, arrays | report_arrays


class Training(ABC):
    """A matrix of training bags that the workers hold, and a ``trainer`` that solves on it.

    ``kernel`` is the kernel on points, and ``level2`` the fitted one between embeddings.
    """

    trainer: Trainer
    kernel: Kernel
    level2: Kernel | None

    @abstractmethod
    def machine(
        self,
        problems: Sequence[Problem],
        solutions: Sequence[Solution],
        scale: np.ndarray,
        report: SolverReport,
    ) -> SolvedMachine:
        """Make a machine of the trainer's solutions, with their scores multiplied by ``scale``."""
