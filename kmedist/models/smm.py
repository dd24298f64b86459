"""What every support measure machine shares: its options, the steps of a fit, and its scores."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import ClassVar, Generic, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from sklearn.base import clone

from kmedist.data import Collection, Distributions
from kmedist.data.bag_table import Header
from kmedist.data.sampling import limit_sizes
from kmedist.embedding.space_fitting import refuse_views, warn_of_poor_features
from kmedist.errors import (
    OptionError,
    check_choice,
    check_dtype,
    check_integer,
    check_positive,
    check_seed,
    emit,
)
from kmedist.inspection.explanation import ExplainedScore, Explanation, explain
from kmedist.kernels.features import as_feature_map
from kmedist.kernels.features.feature_map import is_exact
from kmedist.kernels.lengthscale import EMBEDDING_RESOLUTION
from kmedist.kernels.level2 import as_level2
from kmedist.machines.exact import ExactMachine
from kmedist.machines.options import RouteOptions
from kmedist.machines.routes import (
    Machine,
    for_many_fits,
    machine_from_store,
    represent,
    require_close_map,
    training,
)
from kmedist.model_selection.bag_sizes import size_limit
from kmedist.model_selection.c_path import ChosenC, CLike, choose_c, reported_c
from kmedist.model_selection.cross_validation import Memo, SplitFit, memoised
from kmedist.model_selection.splits import inner_groups
from kmedist.model_selection.training_digests import TrainingDigests
from kmedist.models.base import ConvergenceWarning
from kmedist.models.scoring import ScoringModel
from kmedist.solvers.losses import Loss, loss_named, margin_losses
from kmedist.solvers.problem import Problem, Solution
from kmedist.solvers.trainers import SOLVERS, Trainer
from kmedist.store.generation import Generation
from kmedist.tasks import TASKS
from kmedist.tasks.targets import Label, Targets, Units, drop_zero_weights, weights_of, with_targets
from kmedist.typing import DataLike, FeaturesLike, KernelLike, Seed

TargetsT = TypeVar("TargetsT", bound=Targets)

# The fitted attributes that every machine stores: as JSON, and as arrays with these dimensions.
_STORED_VALUES = ("C_", "solver_", "objective_", "duality_gap_", "n_iter_", "recipe_")
_STORED_ARRAYS = {
    "intercept_": ("machine",),
    "norms_": ("machine",),
    "duality_gaps_": ("iteration",),
}
# The automatic C grows as the features' variance shrinks, and would learn their rounding.
_NEGLIGIBLE_C = 1e-6


class SupportMeasureMachine(ScoringModel, Generic[TargetsT]):
    """The base of the SMMs. A subclass says what its labels mean, and what becomes of the scores.

    A fit reads the labels (``_targets``), chooses C (``_choose_c``), solves a problem for each
    machine, and lets the subclass calibrate (``_finish_fit``).
    """

    # The name of one of ``kmedist.tasks.TASKS``.
    task: ClassVar[str]
    # False where the origin of the feature space matters.
    _is_centred: ClassVar[bool] = True
    # The subclass's own fitted arrays, and their dimensions.
    _stored_arrays: ClassVar[dict[str, tuple[str, ...]]] = {}

    kernel: KernelLike
    level2: "KernelLike | None"
    C: CLike
    features: "FeaturesLike | None"
    level2_features: FeaturesLike
    solver: str
    loss: str
    tol: float
    max_iter: int
    calibrate: bool
    random_state: Seed
    dtype: DTypeLike

    C_: float | list[float] | None

    def _keep_params(self, arguments: Mapping[str, object]) -> None:
        """Set each parameter of the constructor as an attribute, given its ``locals()``."""
        for name in self._get_param_names():
            setattr(self, name, arguments[name])

    @classmethod
    def _loss_names(cls) -> list[str]:
        """The values that ``loss`` may take."""
        return margin_losses()

    def _checked_loss(self) -> Loss:
        check_choice("loss", self.loss, self._loss_names())
        return loss_named(self.loss)

    def _suits_libsvm(self, loss: Loss) -> bool:
        """Whether libsvm can solve this machine's problems with this loss."""
        return loss.is_hinge

    def _c_values(self) -> list[CLike]:
        """The values in a ``C`` that is not "auto", each of which must be a positive number."""
        return [self.C]

    def _check_params(self) -> None:
        """Refuse bad parameters before the data is looked at."""
        self._checked_options()

    def _checked_options(self) -> RouteOptions:
        """Check the parameters, and give those that decide how the bags are represented."""
        if not (isinstance(self.C, str) and self.C == "auto"):
            for c in self._c_values():
                check_positive("C, unless it is 'auto',", c)
        check_choice("solver", self.solver, SOLVERS)
        suits_libsvm = self._suits_libsvm(self._checked_loss())
        check_positive("tol", self.tol)
        if not isinstance(self.calibrate, bool | np.bool_):
            raise OptionError(f"calibrate must be True or False, not {self.calibrate!r}.")
        if self.solver == "libsvm" and not suits_libsvm:
            raise OptionError(
                f"libsvm has no {self.loss!r} loss for {self.task}. "
                "Use solver='auto' or 'distributed'."
            )
        refuse_views(self.level2_features, "Level 2", "Leave level2_features at 'auto'.")
        return RouteOptions(
            kernel=self.kernel,
            features=None if is_exact(self.features) else self.features,
            level2=as_level2(self.level2),
            level2_features=as_feature_map(self.level2_features),
            solver=self.solver if suits_libsvm else "distributed",
            max_iter=check_integer("max_iter", self.max_iter),
            seed=check_seed(self.random_state),
            dtype=check_dtype(self.dtype),
            centred=self._is_centred,
        )

    def fit(
        self,
        X: DataLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Fit to m bags.

        Parameters
        ----------
        X : Bags, Gaussians, Embeddings, Gram, list of (n_i, d) arrays, or (m, d) table
        y : array of m labels, default ``X.labels``
        sample_weight : array of shape (m,), optional
            Multiplies ``X.bag_weights``. A weight of 0 leaves a bag out.
        groups : array of shape (m,), default ``X.groups``
        """
        self._check_params()
        data, targets = self._validate_data(X, y, sample_weight, groups)
        return self._fit_and_digest(data, targets)

    def _fit_and_digest(self, data: Collection, targets: TargetsT) -> Self:
        """Fit to the bags, thinned if their sizes call for it, and keep digests of them whole."""
        self.size_limit_ = self._find_size_limit(data, targets)
        self._fit_validated(limit_sizes(data, self.size_limit_), targets)
        self.training_digests_ = TrainingDigests.from_bags(data)
        return self

    def _find_size_limit(self, data: Collection, targets: TargetsT) -> int | None:
        """The number of points to thin the bags to, if their sizes would give the labels away."""
        if data.labels is None:
            return None
        are_classes = TASKS[self.task].predicts_classes
        return size_limit(data, data.labels, are_classes, check_seed(self.random_state))

    def _validate_data(
        self,
        X: DataLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> tuple[Collection, TargetsT]:
        """The bags that have any weight, and what is to be learned of them."""
        data = drop_zero_weights(with_targets(X, y, sample_weight, groups))
        return data, self._targets(data)

    def _targets(self, data: Collection) -> TargetsT:
        """What is to be learned of labelled bags."""
        raise NotImplementedError

    def _standard_c(self, targets: Targets) -> np.ndarray | None:
        """Each machine's C in standard units, or None if it is to be chosen."""
        if isinstance(self.C, str):
            return None
        c = np.asarray(self.C, np.float64)
        n_machines = len(targets.units.cost)
        if c.ndim and len(c) != n_machines:
            raise OptionError(
                f"C has {len(c)} values for {n_machines} outputs. Give one, or one each."
            )
        return c / targets.units.cost

    def _fit_validated(
        self, data: Collection, targets: TargetsT, represented: Collection | None = None
    ) -> Self:
        """Fit to what ``_validate_data`` gave. ``represented`` is its embeddings or Gram matrix."""
        if represented is None:
            represented = represent(data, self._checked_options())
            # A search brings its own map, which has won on held-out bags however rough it is.
            require_close_map(data, represented, self._checked_options())
        self._fit_machine(data, targets, represented)
        self._remember(data, represented, *self._classes_of(data, targets))
        return self

    def _classes_of(self, data: Collection, targets: TargetsT) -> tuple[np.ndarray, np.ndarray]:
        """Each bag's class, and each class's share of the weight. Most tasks have one class."""
        return np.zeros(len(data), np.int16), np.ones(1)

    def _fit_machine(self, data: Collection, targets: TargetsT, represented: Collection) -> Self:
        """All of a fit but what ``novelty`` needs, which a fold does without."""
        options = self._checked_options()
        weights = weights_of(data)
        fixed_c = self._standard_c(targets)
        with training(data, weights, options, represented) as (machine, trainer):
            choice = self._choose_c(machine, trainer, data, targets)
            problems = [
                problem.times(c)
                for problem, c in zip(targets.problems(weights), choice.c, strict=True)
            ]
            solutions = trainer.solve(problems, self.tol, choice.starts)
            machine.adopt(problems, solutions)
        machine.coef = machine.coef * targets.units.scale[:, None]
        self._adopt_machine(machine)
        self._adopt_solutions(problems, solutions, targets.units)
        if fixed_c is None:
            self.C_ = reported_c(targets, choice.c)
        else:
            self.C_ = np.asarray(self.C, np.float64).tolist()
        self.solver_ = trainer.name
        self.recipe_ = data.recipe
        self._training_paths = data.input_paths
        scores = np.stack([solution.scores for solution in solutions], axis=1)
        self._finish_fit(targets, weights, choice, scores)
        self._warn_of_shortfalls()
        return self

    def _choose_c(
        self, machine: Machine, trainer: Trainer, data: Collection, targets: TargetsT
    ) -> ChosenC:
        """C, and the scores of held-out bags if they are needed."""
        fixed_c = self._standard_c(targets)
        if fixed_c is None and _differ_by_rounding(machine, trainer, weights_of(data)):
            fixed_c = np.full(len(targets.units.cost), _NEGLIGIBLE_C)
        if fixed_c is not None and not self._needs_held_out_scores(targets):
            return ChosenC.untested(fixed_c)
        seed = check_seed(self.random_state)
        return choose_c(trainer, targets, weights_of(data), inner_groups(data), fixed_c, seed)

    def _needs_held_out_scores(self, targets: TargetsT) -> bool:
        return self.calibrate

    def _adopt_machine(self, machine: Machine) -> None:
        """Keep a fitted machine, and set the public attributes that describe it."""
        self._machine = machine
        self.coef_ = machine.coef
        self.error_ = machine.error
        self.level2_ = machine.level2
        self.level2_error_ = machine.level2_error
        self._adopt_space(machine.space)

    @property
    def _holds_training_rows(self) -> bool:
        return isinstance(self._machine, ExactMachine) and self._machine.bags is not None

    def _adopt_solutions(
        self, problems: list[Problem], solutions: list[Solution], units: Units
    ) -> None:
        """Set the intercepts and the solver's figures, in the labels' own units."""
        intercepts = [solution.intercept for solution in solutions]
        self.intercept_ = units.offset + units.scale * intercepts
        # The objective, less its other terms, is half the squared norm.
        penalties = [
            solution.objective - problem.objective(0, solution.scores, solution.intercept)
            for problem, solution in zip(problems, solutions, strict=True)
        ]
        self.norms_ = units.scale * np.sqrt(2 * np.maximum(penalties, 0))
        self.objective_ = float(units.scale**2 @ [solution.objective for solution in solutions])
        self.duality_gaps_ = _largest_gaps(solutions)
        self.duality_gap_ = float(self.duality_gaps_[-1])
        self.n_iter_ = max(1, *(solution.n_iter for solution in solutions))

    def _finish_fit(
        self, targets: TargetsT, weights: np.ndarray, choice: ChosenC, scores: np.ndarray
    ) -> None:
        """Set the subclass's fitted state. ``scores`` are the training bags', in standard units."""

    def _warn_of_shortfalls(self) -> None:
        warn_of_poor_features("The level-2 feature map or low-rank factor", self.level2_error_)
        if self.duality_gap_ > self.tol:
            message = (
                f"The solver stopped after {self.n_iter_:,} iterations at a relative duality gap "
                f"of {self.duality_gap_:.1e}, short of tol={self.tol:g}. "
                "Raise max_iter or tol, or lower C."
            )
            emit(ConvergenceWarning(message, "not-converged"), stacklevel=5)

    def _cross_fit(
        self,
        data: Collection,
        trains: Sequence[np.ndarray],
        advance: Callable[[], None],
        memo: Memo | None = None,
    ) -> Iterator[SplitFit]:
        """Fit a clone on each array of rows. What uses no labels is computed once for all."""
        represented = memoised(memo, "represented", for_many_fits, data, self._checked_options())
        represented = represented.with_table(data.table)
        for split, rows in enumerate(trains):
            model = clone(self)
            train = represented[rows]
            model._fit_machine(*model._validate_data(train), train)
            yield split, model, represented
            advance()

    def _predicted_from(self, scores: np.ndarray) -> np.ndarray:
        """The predictions that follow from ``_all_scores``."""
        raise NotImplementedError

    def predict(self, X: DataLike) -> np.ndarray:
        """Each bag's prediction."""
        return self._predicted_from(self._all_scores(X))

    def _explained_score(
        self, data: Collection, scores: np.ndarray, target: Label | None
    ) -> ExplainedScore:
        """The score of each bag that ``explain`` is to split, and the loss that it incurs."""
        raise NotImplementedError

    def _covariate_importance(self, data: Collection, machines: np.ndarray) -> dict[str, float]:
        """Weigh each of the model's covariates, as ``explain`` weighs the columns."""
        return {}

    def explain(
        self, X: DataLike, *, top: int | None = None, target: Label | None = None
    ) -> Explanation:
        """Split each bag's score among its points.

        Parameters
        ----------
        X : Bags, Gaussians, list of (n_i, d) arrays, or (m, d) table
        top : int, optional
            Keep only this many points of each bag: those that push its score furthest in the
            direction that it took.
        target : class or output, optional
            Whose score to explain. By default the second of two classes, each bag's predicted
            class among more, or the first output.

        Returns
        -------
        Explanation
            With the tables ``points``, ``bags`` and ``columns``.
        """
        data = self._conformed(X)
        if not isinstance(data, Distributions):
            raise OptionError(
                "Embeddings and Gram matrices do not hold the points. "
                "Give explain the bags themselves."
            )
        return explain(self, data, None if top is None else check_integer("top", top), target)

    def _fitted_header(self) -> Header:
        attributes, arrays = self._machine_header()
        for name, dimensions in (_STORED_ARRAYS | self._stored_arrays).items():
            arrays[name.strip("_")] = (getattr(self, name), dimensions)
        values = {name.strip("_"): getattr(self, name) for name in _STORED_VALUES}
        return attributes | values, arrays

    def _restore(self, stored: Generation) -> None:
        self._adopt_machine(machine_from_store(stored))
        self._restore_memory(stored)
        for name in _STORED_ARRAYS | self._stored_arrays:
            setattr(self, name, stored.arrays[name.strip("_")].read())
        for name in _STORED_VALUES:
            setattr(self, name, stored.attributes[name.strip("_")])


def _differ_by_rounding(machine: Machine, trainer: Trainer, weights: np.ndarray) -> bool:
    """Whether the bags' features, where those have a length of about 1, are in effect the same."""
    kernel = machine.level2 or machine.space.kernel
    return kernel.has_lengthscale and trainer.variance(weights) < EMBEDDING_RESOLUTION**2


def _largest_gaps(solutions: list[Solution]) -> np.ndarray:
    """The largest duality gap of any machine, before each iteration and at the end."""
    histories = [(*solution.earlier_gaps, solution.gap) for solution in solutions]
    longest = max(map(len, histories))
    padded = [np.pad(history, (0, longest - len(history)), "edge") for history in histories]
    return np.max(padded, axis=0)
