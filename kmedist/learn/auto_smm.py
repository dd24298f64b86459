"""The automatic SMMs, whose learner is a stack, and which have nothing to tune."""

import copy
from dataclasses import replace
from typing import Any, Self, cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from kmedist.data.collection import Collection
from kmedist.data.covariates import CovariateNames, covariate_names
from kmedist.data.events import Events
from kmedist.errors import DataError, check_seed
from kmedist.learn.labels import drop_zero_weights, open_labelled
from kmedist.learn.learner import Learner
from kmedist.learn.outcomes.calibration import ClassWeight, Objective
from kmedist.learn.outcomes.outcome import Outcome
from kmedist.learn.outcomes.survival import Survival, SurvivalCurves
from kmedist.learn.outcomes.survival_metrics import concordance
from kmedist.learn.smm import Classifier, Regressor, SupportMeasureMachine
from kmedist.learn.stack.learner import Stack
from kmedist.learn.stack.machine import StackMachine, heaviest_first
from kmedist.learn.stack.signatures import Signatures
from kmedist.store.generation import Generation
from kmedist.summary import Entry, Summary, SummaryTable, json_records
from kmedist.typing import DataLike, Seed

# A smaller weight would be shown as 0%.
_MIN_WEIGHT_SHOWN = 0.005


class AutoSMM(SupportMeasureMachine[StackMachine]):
    """An SMM that stacks members. A subclass need only name its ``outcome_type``."""

    def __init__(self, *, covariates: CovariateNames = None, random_state: Seed = 0) -> None:
        self.covariates = covariates
        self.random_state = random_state

    @property
    def covariate_names(self) -> list[str]:
        return covariate_names(self.covariates)

    def objective(self) -> Objective:
        return Objective(seed=check_seed(self.random_state))

    def learner(self) -> Stack:
        return Stack(self.covariate_names, self.objective())

    def _fit(self, learner: Learner[Any], all_bags: Collection, outcome: Outcome) -> Self:
        if isinstance(all_bags, Events):
            # A stack reads its bags several times, and their order means nothing to it.
            bags = drop_zero_weights(all_bags)
            order = bags.reading_order()
            return super()._fit(learner, bags[order], outcome.take(order))
        return super()._fit(learner, all_bags, outcome)

    def _read_machine(self, stored: Generation) -> StackMachine:
        return StackMachine.from_store(stored)

    @property
    def views_(self) -> pd.DataFrame:
        return heaviest_first(self.fit_.machine.members)

    def summarize(self) -> Summary:
        views = self.views_
        tables = [views_table(views, 1)]
        return Summary(facts=self.facts(), tables=tables, fields={"views": json_records(views)})


class AutoSMMClassifier(Classifier[StackMachine], AutoSMM):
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

    >>> import numpy as np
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

    def objective(self) -> Objective:
        return replace(super().objective(), class_weight=self.class_weight)


class AutoSMMRegressor(Regressor[StackMachine], AutoSMM):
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
    >>> import numpy as np
    >>> rng = np.random.default_rng(0)
    >>> spread = rng.uniform(1, 3, 60)
    >>> X = rng.normal(size=(60, 200, 2)) * spread[:, None, None]
    >>> model = AutoSMMRegressor().fit(X[:45], spread[:45])
    >>> model.score(X[45:], spread[45:]) > 0.95, model.predict_interval(X[45:]).shape
    (True, (15, 2))
    """


class AutoSMMSurvival(AutoSMM):
    """A model of the time to an event, such as a relapse, that needs no tuning.

    It works as ``AutoSMMClassifier`` does, and allows for censoring. The labels are a record array
    of ``event`` and ``time``, as in scikit-survival, or come from ``read_bags(label=, event=)``.
    ``predict`` gives each bag's risk: the logarithm of its hazard ratio against a typical training
    bag, which is higher for earlier events.

    Parameters
    ----------
    covariates : sequence of str, optional
        As for ``AutoSMMClassifier``.
    random_state : int

    Attributes
    ----------
    views_ : DataFrame
        As for ``AutoSMMClassifier``.

    Examples
    --------
    The wider a bag's points are spread, the sooner its event comes:

    >>> import numpy as np
    >>> rng = np.random.default_rng(0)
    >>> spread = rng.uniform(1, 3, 80)
    >>> X = rng.normal(size=(80, 50, 2)) * spread[:, None, None]
    >>> months = rng.exponential(400 / spread**4)
    >>> y = np.rec.fromarrays([months < 60, months.clip(max=60)], names="event,time")
    >>> model = AutoSMMSurvival().fit(X[:60], y[:60])
    >>> model.score(X[60:], y[60:]) > 0.7, model.predict_survival(X[60:], [12, 36]).shape
    (True, (20, 2))
    """

    outcome_type = Survival

    def learner(self) -> Stack:
        return Stack(self.covariate_names, self.objective(), (Signatures,))

    def reporting_at(self, times: ArrayLike) -> Self:
        """Give the same fitted model, whose tables have the chances of survival at these times."""
        self._require_fitted()
        curves = cast(SurvivalCurves, self.fit_.calibration)
        model = copy.copy(self)
        model.fit_ = replace(self.fit_, calibration=curves.at_times(times))
        return model

    def predict_survival(self, X: DataLike, times: ArrayLike) -> np.ndarray:
        """Give each bag's chance of being free of the event after each time, as (m, times).

        As a bag strays from the training bags its curve moves towards their Kaplan-Meier curve,
        and a far one gets just that.
        """
        return self.reporting_at(times).outputs(X)["probabilities"]

    def score(
        self, X: DataLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """Measure Harrell's concordance. ``y`` defaults to ``X.labels``."""
        bags = drop_zero_weights(open_labelled(X, y, sample_weight, like=self))
        known = Survival.from_cohort(bags, None)
        found = concordance(known.times, known.events, self.predict(bags), known.weights)
        if found is None:
            raise DataError(
                "No bag had its event while another was still followed, so there is no "
                "concordance. Give more bags."
            )
        return found.value


def views_table(views: pd.DataFrame, n_fits: int) -> SummaryTable:
    """Tabulate the views that have weight, from the mean of some fits' ``views_``."""
    title = "The views that carried the weight"
    shown = views[views["weight"] >= _MIN_WEIGHT_SHOWN]
    rows = [
        [Entry(view.sees, bar=view.weight), Entry(f"{view.weight:.0%}"), Entry(f"{view.loss:.2f}")]
        for view in shown.itertuples()
    ]
    caption = (
        f"The model looks at each bag in {len(views)} ways, and weighs them by how well they "
        "predict held-out bags. A view's error alone is 1 if it does no better than a constant "
        "guess. Views overlap, so one with little weight may still see the difference."
    )
    if n_fits > 1:
        caption += " Figures are means over the folds."
    headings = ["what the view sees", "weight", "error alone"]
    return SummaryTable("views", title, headings, rows, caption=caption)
