"""The automatic SMMs, which stack a machine on each view and have nothing to tune."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import clone

from kmedist.data import Collection, Distributions, Embeddings
from kmedist.data.bag_table import Header, scaled
from kmedist.data.covariates import CovariateNames, Covariates, counts_points, covariate_names
from kmedist.data.space import Space
from kmedist.embedding.embed import embed
from kmedist.errors import DataError, check_seed, withholding_warnings
from kmedist.inspection.importance import covariate_importance
from kmedist.inspection.novelty import Oddities, Reference
from kmedist.kernels.features import Views
from kmedist.machines.stack.design import Examples
from kmedist.machines.stack.machine import StackMachine
from kmedist.machines.stack.permuted import held_out_scores, permuted_scores
from kmedist.machines.stack.training import StackFit, StackTrainer
from kmedist.model_selection.c_path import ChosenC
from kmedist.model_selection.calibration import log_odds_scaling
from kmedist.model_selection.cross_validation import Memo, SplitFit, memoised
from kmedist.model_selection.folds import Repeat
from kmedist.model_selection.splits import INNER_FOLDS, assign_folds, inner_groups
from kmedist.models.classifier import SMMClassifier
from kmedist.models.regressor import SMMRegressor
from kmedist.models.smm import SupportMeasureMachine, TargetsT
from kmedist.solvers.losses import Loss, loss_named
from kmedist.store.generation import Generation
from kmedist.tasks.classification import Classes, ClassWeight
from kmedist.tasks.outputs import Outputs
from kmedist.tasks.targets import Targets, Units, weights_of
from kmedist.typing import Seed

_FEWEST_BAGS = 3
# The fitted arrays that it stores beside its task's own, and their dimensions.
_STACK_ARRAYS = {"intercept_": ("machine",), "_view_losses": ("view",), "_view_weights": ("view",)}
_ALONE_ARRAYS = {"_alone_coef": ("machine", "covariate_feature"), "_alone_intercept": ("machine",)}


class AutoSMM(SupportMeasureMachine[TargetsT]):
    """An SMM whose machine is a stack. Its labels, calibration and outputs are its task's SMM's."""

    default_baselines: ClassVar = ("forest_on_summaries",)
    covariates: CovariateNames
    _machine: StackMachine  # type: ignore[assignment]
    calibrate = True
    epsilon: float | str = "auto"

    def _checked_loss(self) -> Loss:
        return loss_named("ridge")

    def _check_params(self) -> None:
        check_seed(self.random_state)
        covariate_names(self.covariates)

    @property
    def views_(self) -> pd.DataFrame:
        sees = {view.name: view.description for view in self.features_.views.values()}
        if self._covariates is not None:
            sees["covariates"] = f"the covariates alone: {', '.join(self._covariates.names)}"
        columns = {
            "view": list(sees),
            "loss": self._view_losses,
            "weight": self._view_weights,
            "sees": list(sees.values()),
        }
        table = pd.DataFrame(columns)
        return table.sort_values(["weight", "loss"], ascending=[False, True], ignore_index=True)

    @property
    def _covariates(self) -> Covariates | None:
        return self._machine.covariates

    @property
    def covariate_columns_(self) -> list[str]:
        """The columns that a reader is to carry along from new files."""
        return [] if self._covariates is None else self._covariates.column_names

    def _find_size_limit(self, data: Collection, targets: TargetsT) -> int | None:
        if counts_points(covariate_names(self.covariates), data):
            return None
        return super()._find_size_limit(data, targets)

    def _fit_validated(
        self, data: Collection, targets: TargetsT, represented: Collection | None = None
    ) -> Self:
        everything = [_positions(data)]
        trainer = self._trainer(data, everything, None)
        fits = trainer.fits(self._examples(data, targets), everything)
        self._adopt_stack(next(fits), targets.units, data, targets)
        self._remember(trainer.data, trainer.data, *self._classes_of(data, targets))
        return self

    def _cross_fit(
        self,
        data: Collection,
        trains: Sequence[np.ndarray],
        advance: Callable[[], None],
        memo: Memo | None = None,
    ) -> Iterator[SplitFit]:
        """Fit a clone on each array of rows. The folds share the views, and each pass over them."""
        data, targets = self._validate_data(data)
        trainer = self._trainer(data, trains, memo)
        fits = trainer.fits(self._examples(data, targets), trains)
        for split, (rows, fit) in enumerate(zip(trains, fits, strict=True)):
            model = clone(self)
            fit = replace(fit, held_out=np.searchsorted(rows, fit.held_out))
            model._adopt_stack(fit, targets.units, *model._validate_data(data[rows]))
            yield split, model, trainer.data
            advance()

    @property
    def _refits_together(self) -> bool:
        """Whether ``_refit_together`` applies: the bags' weights must not follow their labels."""
        return getattr(self, "class_weight", None) is None

    def _refit_together(
        self, data: Collection, repeat: Repeat, memo: Memo, orders: Iterable[np.ndarray]
    ) -> Iterator[tuple[np.ndarray, Outputs]]:
        """A ``Refitter`` that takes many orders of the labels as further targets of one fit.

        Calibration would not change the order of the scores, and is left out.
        """
        data, targets = self._validate_data(data)
        trainer = self._trainer(data, repeat.trains, memo)
        examples = self._examples(data, targets)
        for order, scores in permuted_scores(
            trainer, examples, repeat.trains, repeat.folds, orders
        ):
            yield order, {"scores": targets.units.offset + targets.units.scale * scores}

    def _scores_for_targets(
        self, data: Collection, repeat: Repeat, memo: Memo, all_targets: Iterable[np.ndarray]
    ) -> Iterator[np.ndarray]:
        """Give the held-out scores of stacks that learn each of these targets, not the labels."""
        data, targets = self._validate_data(data)
        trainer = self._trainer(data, repeat.trains, memo)
        # The classes' weights follow the true labels, which no permutation may be favoured by.
        examples = replace(self._examples(data, targets), weights=weights_of(data))
        return held_out_scores(trainer, examples, repeat.trains, repeat.folds, all_targets)

    def _trainer(
        self, data: Collection, trains: Sequence[np.ndarray], memo: Memo | None
    ) -> StackTrainer:
        groups = _group_codes(data)
        for rows in trains:
            _require_enough(groups[rows])
        return memoised(memo, "trainer", self._new_trainer, data)

    def _new_trainer(self, data: Collection) -> StackTrainer:
        seed = check_seed(self.random_state)
        names = covariate_names(self.covariates)
        covariates = Covariates.fit(data, names, seed) if names else None
        if covariates is not None:
            data = covariates.added_to(data)
        represented, space = _in_views(data, seed)
        return StackTrainer(represented, space, covariates, _inner_folds, seed)

    def _examples(self, data: Collection, targets: Targets) -> Examples:
        values, factors = targets.for_least_squares()
        set_size = values.shape[1] if targets.shares_c else 1
        weights = scaled(weights_of(data), factors)
        return Examples(values, weights, _group_codes(data), targets.strata, set_size)

    def _adopt_stack(
        self, fit: StackFit, units: Units, data: Collection, targets: TargetsT
    ) -> None:
        """Keep a stack that was fitted to ``data``, with its targets in these units."""
        # The sample's weights include the classes', which the task applies by itself.
        _, factors = targets.for_least_squares()
        weights = np.zeros(len(data))
        weights[fit.held_out] = fit.held_out_weights / factors[fit.held_out]
        if (alone := fit.covariates_alone) is not None:
            alone_units = self._score_units(fit, alone.held_out_scores, units, targets)
            self._alone_coef = alone_units.scale[:, None] * alone.coef
            self._alone_intercept = alone_units.offset + alone_units.scale * alone.intercepts
        units = self._score_units(fit, fit.held_out_scores, units, targets)
        self._adopt_machine(fit.machine.scaled(units.scale))
        self.intercept_ = units.offset + units.scale * fit.intercepts
        self._view_losses = fit.view_losses
        self._view_weights = fit.view_weights
        self.recipe_ = data.recipe
        self._training_paths = data.input_paths

        scores = units.offset + units.scale * fit.held_out_scores
        scores = (scores - targets.units.offset) / targets.units.scale
        held_out = ChosenC(np.ones(scores.shape[1]), fit.held_out, scores)
        self._finish_fit(targets, weights, held_out, scores)

    def _score_units(
        self, fit: StackFit, scores: np.ndarray, units: Units, targets: TargetsT
    ) -> Units:
        """The conversion to the model's scores from some held-out ones, fitted in ``units``."""
        return units

    def _completed(self, point_scores: np.ndarray, data: Collection) -> np.ndarray:
        scores = super()._completed(point_scores, data)
        if self._covariates is None:
            return scores
        return scores + self._covariates.scores(data, self._machine.covariate_coef)

    def _trust(self, data: Collection, reference: Reference, oddities: Oddities) -> np.ndarray:
        trust = super()._trust(data, reference, oddities)
        if self._covariates is None or reference.class_shares is None:
            return trust
        # Scoring gives the same warnings.
        with withholding_warnings():
            values = self._covariates.values(data)
        for member, column in zip(self._covariates.members, values.T, strict=True):
            trust = np.where(member.are_far(column), 0, trust)
        return trust

    def _covariate_importance(self, data: Collection, machines: np.ndarray) -> dict[str, float]:
        if self._covariates is None:
            return {}
        coef = self._machine.covariate_coef
        return covariate_importance(self._covariates, coef, data, machines)

    def _outputs_without_points(self, data: Collection) -> Outputs:
        """The outputs of the machine that was fitted to the covariates alone."""
        assert self._covariates is not None
        scores = self._alone_intercept + self._covariates.scores(data, self._alone_coef)
        return {"prediction": self._predicted_from(scores), "scores": scores}

    def _adopt_machine(self, machine: StackMachine) -> None:  # type: ignore[override]
        self._machine = machine
        self._adopt_space(machine.space)

    def _warn_of_shortfalls(self) -> None:
        """Its machines are solved exactly."""

    @property
    def _fitted_arrays(self) -> dict[str, tuple[str, ...]]:
        alone = {} if self._covariates is None else _ALONE_ARRAYS
        return _STACK_ARRAYS | alone | self._stored_arrays

    def _fitted_header(self) -> Header:
        attributes, arrays = self._machine_header()
        for name, dimensions in self._fitted_arrays.items():
            arrays[name.strip("_")] = (getattr(self, name), dimensions)
        return attributes | {"recipe": self.recipe_}, arrays

    def _restore(self, stored: Generation) -> None:
        self._adopt_machine(StackMachine.from_store(stored))
        self._restore_memory(stored)
        for name in self._fitted_arrays:
            setattr(self, name, stored.arrays[name.strip("_")].read())
        self.recipe_ = stored.attributes["recipe"]


def _inner_folds(examples: Examples, seed: int) -> np.ndarray:
    return assign_folds(examples.strata, examples.groups, INNER_FOLDS, seed)


def _positions(data: Collection) -> np.ndarray:
    return np.arange(len(data), dtype=np.int32 if len(data) < 2**31 else np.int64)


def _group_codes(data: Collection) -> np.ndarray:
    groups = inner_groups(data)
    return _positions(data) if groups is None else pd.factorize(groups)[0]


def _require_enough(groups: np.ndarray) -> None:
    if len(groups) < _FEWEST_BAGS:
        raise DataError(
            f"Weighing the views takes at least {_FEWEST_BAGS} bags, to hold some out "
            f"(n_samples={len(groups)}). Give more bags."
        )
    if not np.ptp(groups):
        raise DataError(
            "All the training bags are in one group, so none can be held out to weigh the views. "
            "Give finer groups, or none."
        )


def _in_views(data: Collection, seed: int) -> tuple[Collection, Space]:
    """The views of the bags, or the bags if their views do not fit in memory; and their space."""
    if isinstance(data, Distributions):
        embeddings = embed(data, features="views", random_state=seed)
        return embeddings if embeddings.is_cheap_to_read else data, embeddings.space
    if isinstance(data, Embeddings) and isinstance(data.features, Views):
        return data, data.space
    raise DataError(
        f"The automatic SMM learns from views, and this is {data}. Give it the bags, or embed them "
        "with features='views' (--features views)."
    )


class AutoSMMClassifier(AutoSMM, SMMClassifier):
    """A classifier of distributions that needs no tuning.

    Each bag is embedded in several ways, or *views*: its overall and finer shape, the sizes of its
    populations, its rare points, each column's distribution, and the columns' dependence. Each
    view gets a kernel machine, and their scores are averaged by how well they predict held-out
    bags. Groups stay together throughout. ``decision_function`` gives log odds.

    Parameters
    ----------
    covariates : sequence of str, optional
        Columns of ``X.meta`` to learn from beside the points: numbers or text, with any gaps.
        "size" is the number of a bag's points, unless ``meta`` has such a column.
    class_weight : None, "balanced" or {class: weight}
        Multiplies the bags' weights. Probabilities are then those of the reweighted classes.
    random_state : int

    Attributes
    ----------
    classes_ : array of shape (n_classes,)
    views_ : DataFrame
        For each ``view``, heaviest first: its held-out ``loss``, a squared error in which 1 is
        that of a constant guess; its ``weight``; and what it ``sees``, in plain words.

    Examples
    --------
    One point in fifty sets the second class apart:

    >>> rng = np.random.default_rng(0)
    >>> y = np.arange(40) % 2
    >>> X = rng.normal(size=(40, 200, 3))
    >>> X[y == 1, :4] = 3
    >>> AutoSMMClassifier().fit(X[:30], y[:30]).score(X[30:], y[30:])
    1.0
    """

    def __init__(
        self,
        *,
        covariates: CovariateNames = None,
        class_weight: ClassWeight = None,
        random_state: Seed = 0,
    ) -> None:
        self.covariates = covariates
        self.class_weight = class_weight
        self.random_state = random_state

    def _score_units(
        self, fit: StackFit, scores: np.ndarray, units: Units, targets: Classes
    ) -> Units:
        codes = targets.codes[fit.held_out]
        factors, intercepts = log_odds_scaling(scores, codes, fit.held_out_weights)
        return replace(units, offset=intercepts, scale=factors)


class AutoSMMRegressor(AutoSMM, SMMRegressor):
    """A regression on distributions that needs no tuning, for one output or several.

    It works as ``AutoSMMClassifier`` does, and weighs the views for each output apart.

    Parameters
    ----------
    covariates : sequence of str, optional
        As for ``AutoSMMClassifier``.
    random_state : int

    Attributes
    ----------
    outputs_ : array of str
        The label columns' names, or else "y0", "y1" and so on.
    views_ : DataFrame
        As for ``AutoSMMClassifier``, with the mean over the outputs.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> spread = rng.uniform(1, 3, 60)
    >>> X = rng.normal(size=(60, 200, 2)) * spread[:, None, None]
    >>> model = AutoSMMRegressor().fit(X[:45], spread[:45])
    >>> model.score(X[45:], spread[45:]) > 0.95, model.predict_interval(X[45:]).shape
    (True, (15, 2))
    """

    def __init__(self, *, covariates: CovariateNames = None, random_state: Seed = 0) -> None:
        self.covariates = covariates
        self.random_state = random_state
