"""The automatic SMMs, which stack a machine on each view and have nothing to tune."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import clone

from kmedist.data import Collection, Distributions, Embeddings
from kmedist.data.bag_table import Header
from kmedist.data.space import Space
from kmedist.embedding.embed import embed
from kmedist.errors import DataError, check_seed
from kmedist.features import Views
from kmedist.machines.stack.design import Examples
from kmedist.machines.stack.machine import StackMachine
from kmedist.machines.stack.training import StackFit, fit_stacks
from kmedist.model_selection.c_path import ChosenC
from kmedist.model_selection.calibration import log_odds_scaling
from kmedist.model_selection.confounders import warn_of_telling_sizes
from kmedist.model_selection.cross_validation import SplitFit
from kmedist.model_selection.splits import INNER_FOLDS, assign_folds
from kmedist.models.classifier import SMMClassifier
from kmedist.models.regressor import SMMRegressor
from kmedist.models.smm import SupportMeasureMachine, TargetsT
from kmedist.solvers.losses import Loss, loss_named
from kmedist.store.generation import Generation
from kmedist.tasks import TASKS
from kmedist.tasks.classification import Classes, ClassWeight
from kmedist.tasks.targets import Targets, Units, known_labels, weights_of
from kmedist.typing import Seed

_FEWEST_BAGS = 3
# The fitted arrays that it stores beside its task's own, and their dimensions.
_STACK_ARRAYS = {"intercept_": ("machine",), "_view_losses": ("view",), "_view_weights": ("view",)}


class AutoSMM(SupportMeasureMachine[TargetsT]):
    """An SMM whose machine is a stack. Its labels, calibration and outputs are its task's SMM's."""

    default_baselines: ClassVar = ("forest_on_summaries",)
    calibrate = True
    epsilon: float | str = "auto"

    def _checked_loss(self) -> Loss:
        return loss_named("ridge")

    def _check_params(self) -> None:
        check_seed(self.random_state)

    @property
    def views_(self) -> pd.DataFrame:
        views = self.features_.views.values()
        table = pd.DataFrame(
            {
                "view": [view.name for view in views],
                "loss": self._view_losses,
                "weight": self._view_weights,
                "sees": [view.description for view in views],
            }
        )
        return table.sort_values(["weight", "loss"], ascending=[False, True], ignore_index=True)

    def _fit_validated(
        self, data: Collection, targets: TargetsT, represented: Collection | None = None
    ) -> Self:
        _, fits = self._fit_stacks(data, targets, [np.arange(len(data))])
        # The more points a bag has, the nearer the nearest one lies to each landmark.
        warn_of_telling_sizes(data, known_labels(data), TASKS[self.task].predicts_classes)
        self._adopt_stack(next(fits), targets.units, data, targets)
        return self

    def _cross_fit(
        self, data: Collection, trains: Sequence[np.ndarray], advance: Callable[[], None]
    ) -> Iterator[SplitFit]:
        """Fit a clone on each array of rows. The folds share the views, and each pass over them."""
        data, targets = self._validate_data(data)
        represented, fits = self._fit_stacks(data, targets, trains)
        for split, (rows, fit) in enumerate(zip(trains, fits, strict=True)):
            model = clone(self)
            fit = replace(fit, held_out=np.searchsorted(rows, fit.held_out))
            model._adopt_stack(fit, targets.units, *model._validate_data(data[rows]))
            yield split, model, represented
            advance()

    def _fit_stacks(
        self, data: Collection, targets: Targets, trains: Sequence[np.ndarray]
    ) -> tuple[Collection, Iterator[StackFit]]:
        """The bags in the form that is cheapest to read again, and a stack for each train."""
        seed = check_seed(self.random_state)
        groups = np.arange(len(data)) if data.groups is None else pd.factorize(data.groups)[0]
        for rows in trains:
            _require_enough(groups[rows])
        represented, space = _in_views(data, seed)
        values, factors = targets.for_least_squares()
        weights = weights_of(data) * factors
        examples = Examples(values, weights, groups, targets.strata, targets.shares_c)

        def inner_folds(rows: np.ndarray) -> np.ndarray:
            return assign_folds(targets.strata[rows], groups[rows], INNER_FOLDS, seed)

        return represented, fit_stacks(represented, space, examples, trains, inner_folds, seed)

    def _adopt_stack(
        self, fit: StackFit, units: Units, data: Collection, targets: TargetsT
    ) -> None:
        """Keep a stack that was fitted to ``data``, with its targets in these units."""
        # The sample's weights include the classes', which the task applies by itself.
        _, factors = targets.for_least_squares()
        weights = np.zeros(len(data))
        weights[fit.held_out] = fit.held_out_weights / factors[fit.held_out]
        units = self._score_units(fit, units, targets)
        self._adopt_machine(replace(fit.machine, coef=fit.machine.coef * units.scale[:, None]))
        self.intercept_ = units.offset + units.scale * fit.intercepts
        self._view_losses = fit.view_losses
        self._view_weights = fit.view_weights
        self.recipe_ = data.recipe
        self._training_paths = data.input_paths

        scores = units.offset + units.scale * fit.held_out_scores
        scores = (scores - targets.units.offset) / targets.units.scale
        held_out = ChosenC(np.ones(scores.shape[1]), fit.held_out, scores)
        self._finish_fit(targets, weights, held_out, scores)

    def _score_units(self, fit: StackFit, units: Units, targets: TargetsT) -> Units:
        """The conversion to the model's scores from the stack's, which was fitted in ``units``."""
        return units

    def _adopt_machine(self, machine: StackMachine) -> None:  # type: ignore[override]
        self._machine = machine  # type: ignore[assignment]
        self._adopt_space(machine.space)

    def _warn_of_shortfalls(self) -> None:
        """Its machines are solved exactly."""

    def _fitted_header(self) -> Header:
        attributes, arrays = self._machine.header()
        for name, dimensions in (_STACK_ARRAYS | self._stored_arrays).items():
            arrays[name.strip("_")] = (getattr(self, name), dimensions)
        return attributes | {"recipe": self.recipe_}, arrays

    def _restore(self, stored: Generation) -> None:
        self._adopt_machine(StackMachine.from_store(stored))
        for name in _STACK_ARRAYS | self._stored_arrays:
            setattr(self, name, stored.arrays[name.strip("_")].read())
        self.recipe_ = stored.attributes["recipe"]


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

    def __init__(self, *, class_weight: ClassWeight = None, random_state: Seed = 0) -> None:
        self.class_weight = class_weight
        self.random_state = random_state

    def _score_units(self, fit: StackFit, units: Units, targets: Classes) -> Units:
        codes = targets.codes[fit.held_out]
        factors, intercepts = log_odds_scaling(fit.held_out_scores, codes, fit.held_out_weights)
        return replace(units, offset=intercepts, scale=factors)


class AutoSMMRegressor(AutoSMM, SMMRegressor):
    """A regression on distributions that needs no tuning, for one output or several.

    It works as ``AutoSMMClassifier`` does, and weighs the views for each output apart.

    Parameters
    ----------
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

    def __init__(self, *, random_state: Seed = 0) -> None:
        self.random_state = random_state
