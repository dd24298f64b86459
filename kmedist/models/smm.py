"""What every support measure machine shares: its options, the steps of a fit, scores and storage."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import clone

from kmedist.data import Collection, Gram
from kmedist.data.bag_table import Header
from kmedist.embedding.feature_selection import warn_of_poor_features
from kmedist.errors import (
    OptionError,
    check_choice,
    check_dtype,
    check_integer,
    check_positive,
    check_seed,
    emit,
)
from kmedist.features import as_feature_map
from kmedist.inspection.explanation import Explanation, explain
from kmedist.kernels.level2 import as_level2
from kmedist.machines.options import RouteOptions
from kmedist.machines.routes import Machine, for_many_fits, machine_from_store, training
from kmedist.model_selection.c_path import ChosenC, CPath, inner_splits
from kmedist.model_selection.confounders import warn_of_parted_replicates
from kmedist.models.base import ConvergenceWarning, Model
from kmedist.solvers.trainers import SOLVERS, Trainer
from kmedist.store.generation import Generation
from kmedist.tasks.targets import Targets, drop_zero_weights, weights_of, with_targets

_REPORTED = ("C_", "solver_", "objective_", "duality_gap_", "n_iter_", "recipe_")
_ARRAYS = {"intercept_": ("machine",), "norms_": ("machine",), "duality_gaps_": ("iteration",)}


class SupportMeasureMachine(Model):
    """A subclass says what its labels mean, and what becomes of the scores."""

    task: ClassVar[str]
    # Each loss, and whether libsvm has it.
    _losses: ClassVar[dict[str, bool]]
    # Fitted arrays beside the machine's, and their dimensions.
    _arrays: ClassVar[dict[str, tuple[str, ...]]] = {}

    kernel: Any
    level2: Any
    C: Any
    features: Any
    level2_features: Any
    solver: str
    loss: str
    tol: float
    max_iter: int
    calibrate: bool
    random_state: Any
    dtype: Any

    def _keep_params(self, arguments: dict[str, Any]) -> None:
        for name in self._get_param_names():
            setattr(self, name, arguments[name])

    def _checked_options(self) -> RouteOptions:
        if not (isinstance(self.C, str) and self.C == "auto"):
            for each in self.C if self.task == "regression" and np.ndim(self.C) == 1 else [self.C]:
                check_positive("C, unless it is 'auto',", each)
        check_choice("solver", self.solver, SOLVERS)
        check_choice("loss", self.loss, list(self._losses))
        check_positive("tol", self.tol)
        if not isinstance(self.calibrate, bool | np.bool_):
            raise OptionError(f"calibrate must be True or False, not {self.calibrate!r}.")
        if self.solver == "libsvm" and not self._losses[self.loss]:
            raise OptionError(
                f"libsvm has no {self.loss!r} loss for {self.task}. Use solver='auto' or 'distributed'."
            )
        return RouteOptions(
            self.kernel,
            self.features,
            as_level2(self.level2),
            as_feature_map(self.level2_features),
            self.solver if self._losses[self.loss] else "distributed",
            check_integer("max_iter", self.max_iter),
            check_seed(self.random_state),
            check_dtype(self.dtype),
            centred=self.task != "anomaly",
        )

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """Fit to m bags.

        Parameters
        ----------
        X : Bags, Gaussians, Embeddings, Gram, list of (n_i, d) arrays, or (m, d) table
        y : array of m labels, default ``X.labels``
        sample_weight : array of shape (m,), optional
            Multiplies ``X.bag_weights``. A weight of 0 leaves a bag out.
        groups : array of shape (m,), default ``X.groups``
        """
        self._checked_options()
        data, targets = self._validate_data(X, y, sample_weight, groups)
        warn_of_parted_replicates(data)
        return self._fit_validated(data, targets)

    def _validate_data(
        self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None
    ) -> tuple[Collection, Targets]:
        """The bags that have any weight, and what is to be learned of them."""
        data = drop_zero_weights(with_targets(X, y, sample_weight, groups))
        return data, self._targets(data)

    def _targets(self, data: Any) -> Targets:
        raise NotImplementedError

    def _given_c(self, targets: Targets) -> np.ndarray | None:
        """Each machine's C in standard units, or None if it is to be chosen."""
        if isinstance(self.C, str):
            return None
        if np.ndim(self.C) and len(self.C) != len(targets.units.cost):
            raise OptionError(
                f"C has {len(self.C)} values for {len(targets.units.cost)} outputs. Give one, or one each."
            )
        return np.asarray(self.C, np.float64) / targets.units.cost

    def _fit_validated(
        self, data: Collection, targets: Targets, represented: Collection | None = None
    ) -> Self:
        options, weights, units = self._checked_options(), weights_of(data), targets.units
        given = self._given_c(targets)
        with training(data, weights, options, represented) as (machine, trainer):
            choice = self._choose(trainer, data, targets, options.seed)
            problems = [
                problem.times(c)
                for problem, c in zip(targets.problems(weights), choice.c, strict=True)
            ]
            solutions = trainer.solve(problems, self.tol, choice.starts)
            machine.adopt(problems, solutions)
        machine.coef = machine.coef * units.scale[:, None]
        self._adopt(machine)
        self.C_ = (
            self._reported_c(targets, choice.c)
            if given is None
            else np.asarray(self.C, np.float64).tolist()
        )
        self.intercept_ = units.offset + units.scale * [
            solution.intercept for solution in solutions
        ]
        penalties = [
            s.objective - p.objective(0, s.scores, s.intercept)
            for p, s in zip(problems, solutions, strict=True)
        ]
        self.norms_ = units.scale * np.sqrt(2 * np.maximum(penalties, 0))
        self.objective_ = float(units.scale**2 @ [solution.objective for solution in solutions])
        paths = [(*solution.earlier_gaps, solution.gap) for solution in solutions]
        longest = max(map(len, paths))
        self.duality_gaps_ = np.max(
            [np.pad(path, (0, longest - len(path)), "edge") for path in paths], axis=0
        )
        self.duality_gap_ = float(self.duality_gaps_[-1])
        self.n_iter_ = max(1, *(solution.n_iter for solution in solutions))
        self.solver_, self.recipe_ = trainer.name, data.recipe
        self._training_paths = data.input_paths
        self._complete(
            targets, weights, choice, np.stack([solution.scores for solution in solutions], axis=1)
        )
        self._warn_of_shortfalls()
        return self

    def _choose(self, trainer: Trainer, data: Collection, targets: Targets, seed: int) -> ChosenC:
        """C, and the scores of held-out bags if they are needed."""
        given = self._given_c(targets)
        holds_out = given is None or self._needs_held_out_scores(targets)
        splits = inner_splits(targets, data.groups, seed) if holds_out else []
        return CPath(trainer, targets, weights_of(data), splits, rebalance=True).choose(given)

    @staticmethod
    def _reported_c(targets: Targets, c: np.ndarray) -> Any:
        values = (c * targets.units.cost).tolist()
        return values[0] if targets.shares_c or len(values) == 1 else values

    def _needs_held_out_scores(self, targets: Any) -> bool:
        return self.calibrate

    def _complete(
        self, targets: Any, weights: np.ndarray, choice: ChosenC, scores: np.ndarray
    ) -> None:
        """Set the subclass's own fitted state. ``scores`` are the training bags', in standard units."""

    def _cross_fit(
        self, data: Collection, trains: Sequence[np.ndarray], advance: Callable[[], None]
    ) -> Iterator[tuple[int, "SupportMeasureMachine", Collection]]:
        """A model for each set of rows, and all the bags as it reads them. What uses no labels is done once."""
        represented = for_many_fits(data, self._checked_options())
        for split, rows in enumerate(trains):
            model = clone(self)
            yield (
                split,
                model._fit_validated(*model._validate_data(represented[rows]), represented[rows]),
                represented,
            )
            advance()

    def _warn_of_shortfalls(self) -> None:
        warn_of_poor_features("The level-2 feature map or low-rank factor", self.level2_error_)
        if self.duality_gap_ > self.tol:
            message = (
                f"The solver stopped after {self.n_iter_:,} iterations at a relative duality gap of "
                f"{self.duality_gap_:.1e}, short of tol={self.tol:g}. Raise max_iter or tol, or lower C."
            )
            emit(ConvergenceWarning(message, "not-converged"), stacklevel=5)

    def _all_scores(self, X: Any) -> np.ndarray:
        """(bags, machines)."""
        data = self._conformed(X)
        return self._machine.scores(data) + self.intercept_

    def _predicted_from(self, scores: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def predict(self, X: Any) -> np.ndarray:
        """Each bag's prediction."""
        return self._predicted_from(self._all_scores(X))

    def explain(self, X: Any, *, top: int | None = None, target: Any = None) -> Explanation:
        """Split each bag's score among its points.

        Parameters
        ----------
        X : Bags, Gaussians, list of (n_i, d) arrays, or (m, d) table
        top : int, optional
            Keep only this many points of each bag: those that push its score furthest in the direction that it took.
        target : class or output, optional
            Whose score to explain. By default the second of two classes, each bag's predicted class among more, or
            the first output.

        Returns
        -------
        Explanation
            With the tables ``points``, ``bags`` and ``columns``.
        """
        data = self._conformed(X)
        if isinstance(data, Gram) or not hasattr(data, "points"):
            raise OptionError(
                "Embeddings and Gram matrices do not hold the points. Give explain the bags themselves."
            )
        return explain(self, data, None if top is None else check_integer("top", top), target)

    def _adopt(self, machine: Machine) -> None:
        self._machine, self.coef_, self.error_ = machine, machine.coef, machine.error
        self.level2_, self.level2_error_ = machine.level2, machine.level2_error
        self._adopt_space(machine.space)

    def _fitted_header(self) -> Header:
        attributes, arrays = self._machine.header()
        own = _ARRAYS | self._arrays
        arrays |= {name.strip("_"): (getattr(self, name), axes) for name, axes in own.items()}
        return attributes | {name.rstrip("_"): getattr(self, name) for name in _REPORTED}, arrays

    def _restore(self, stored: Generation) -> None:
        self._adopt(machine_from_store(stored))
        for name in _ARRAYS | self._arrays:
            setattr(self, name, stored.arrays[name.strip("_")].read())
        for name in _REPORTED:
            setattr(self, name, stored.attributes[name.rstrip("_")])
