"""The automatic SMMs, which weigh several views of each bag, and have nothing to tune."""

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
from kmedist.learn.detection.learner import Detectors
from kmedist.learn.detection.machine import DetectorMachine
from kmedist.learn.labels import drop_zero_weights, open_labelled
from kmedist.learn.learner import Learner
from kmedist.learn.outcomes.calibration import ClassWeight, Objective
from kmedist.learn.outcomes.outcome import Outcome
from kmedist.learn.outcomes.ranks import Ranks
from kmedist.learn.outcomes.survival import Survival, SurvivalCurves
from kmedist.learn.outcomes.survival_metrics import concordance
from kmedist.learn.smm import (
    DEFAULT_CONTAMINATION,
    Classifier,
    OneClass,
    Ranker,
    Regressor,
    SupportMeasureMachine,
    check_share,
)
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

    def learner(self) -> Learner[Any]:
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
        facts = self.facts()
        # The table describes the features better than their internal names do.
        fields = {"features": facts.pop("features"), "views": json_records(views)}
        return Summary(facts=facts, tables=tables, fields=fields)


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

    It works as ``AutoSMMClassifier`` does, and allows for censoring. The labels come from
    ``read_bags(label=, event=)``, or are a record array or frame of ``event`` and ``time``, as in
    scikit-survival. ``predict`` gives each bag's risk: the logarithm of its hazard ratio against a
    typical training bag, which is higher for earlier events.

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
        bags = drop_zero_weights(open_labelled(X, Survival.as_labels(y), sample_weight, like=self))
        known = Survival.from_cohort(bags, None)
        found = concordance(known.times, known.events, self.predict(bags), known.weights)
        if found is None:
            raise DataError(
                "No bag had its event while another was still followed, so there is no "
                "concordance. Give more bags."
            )
        return found.value


class AutoSMMRanker(Ranker[StackMachine], AutoSMM):
    """Learns a score that puts bags in order, from ordered labels or from pairs, with no tuning.

    It works as ``AutoSMMRegressor`` does, on the labels' ranks. Pairs first give each of their bags
    a strength, and other bags are left out. ``predict`` gives the score.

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
    >>> import numpy as np
    >>> rng = np.random.default_rng(0)
    >>> grade = np.arange(40) % 4
    >>> X = rng.normal(size=(40, 200, 2)) * (1 + grade[:, None, None])
    >>> AutoSMMRanker().fit(X[:30], grade[:30]).score(X[30:], grade[30:])
    1.0
    """

    def _fit(self, learner: Learner[Any], all_bags: Collection, outcome: Outcome) -> Self:
        assert isinstance(outcome, Ranks)
        if outcome.given_pairs is None:
            return super()._fit(learner, all_bags, outcome)
        strengths, is_paired = outcome.as_strengths()
        return super()._fit(learner, drop_zero_weights(all_bags)[is_paired], strengths)


class AutoOneClassSMM(OneClass[StackMachine], AutoSMM):
    """Finds bags that are unlike the rest in any of their views, with no tuning.

    In each view, a bag's distance to the nearest 15% of the training bags becomes a standard score,
    and about the largest of those counts. So a change of shape, a rare population, and for events
    an odd count or total each show. A small sample's noise does not. ``predict`` gives −1 for an
    anomaly and 1 otherwise.

    Parameters
    ----------
    covariates : sequence of str, optional
        As for ``AutoSMMClassifier``. A bag is then also unusual if its covariates are, or if its
        points are for such covariates.
    contamination : float between 0 and 1
        The share of new bags, drawn as the training bags were, to call anomalies.
    random_state : int

    Attributes
    ----------
    offset_ : float
        For bags as large as the training bags, ``decision_function`` is ``score_samples`` less it.
    views_ : DataFrame
        For each ``view``, heaviest first: its ``weight``, which is its share of the training bags
        that were flagged; and what it ``sees``, in plain words.

    Examples
    --------
    Only in the last bag do the two columns go together:

    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(50, 200, 2))
    >>> X[-1, :, 1] = 0.8 * X[-1, :, 0] + 0.6 * X[-1, :, 1]
    >>> int(AutoOneClassSMM().fit(X).decision_function(X).argmin())
    49
    """

    def __init__(
        self,
        *,
        covariates: CovariateNames = None,
        contamination: float = DEFAULT_CONTAMINATION,
        random_state: Seed = 0,
    ) -> None:
        self.covariates = covariates
        self.contamination = contamination
        self.random_state = random_state

    def objective(self) -> Objective:
        contamination = check_share("contamination", self.contamination)
        return replace(super().objective(), contamination=contamination)

    def learner(self) -> Detectors:
        return Detectors(self.covariate_names, self.objective())

    def size_limit_for(self, bags: Collection, outcome: Outcome) -> int | None:
        return self.learner().size_limit(bags)

    def _read_machine(self, stored: Generation) -> DetectorMachine:
        return DetectorMachine.from_store(stored)

    @property
    def views_(self) -> pd.DataFrame:
        return self.fit_.machine.members.sort_values("weight", ascending=False, ignore_index=True)

    @property
    def covariate_columns_(self) -> list[str]:
        covariates = cast(DetectorMachine, self.fit_.machine).covariates
        return [] if covariates is None else covariates.column_names


def views_table(views: pd.DataFrame, n_fits: int) -> SummaryTable:
    """Tabulate the views that have weight, from the mean of some fits' ``views_``."""
    title = "The views that carried the weight"
    shown = views[views["weight"] >= _MIN_WEIGHT_SHOWN]
    rows = [
        [Entry(view.sees, bar=view.weight), Entry(f"{view.weight:.0%}")]
        for view in shown.itertuples()
    ]
    if "loss" not in views:
        caption = "Each view's share of the held-out training bags that were flagged."
        headings = ["what the view sees", "share"]
        return SummaryTable("views", "The views that flagged bags", headings, rows, caption=caption)
    for entries, loss in zip(rows, shown["loss"], strict=True):
        entries.append(Entry(f"{loss:.2f}"))
    caption = (
        f"The model looks at each bag in {len(views)} ways, and weighs them by how well they "
        "predict held-out bags. A view's error alone is 1 if it does no better than a constant "
        "guess. Views overlap, so one with little weight may still see the difference."
    )
    if n_fits > 1:
        caption += " Figures are means over the folds."
    headings = ["what the view sees", "weight", "error alone"]
    return SummaryTable("views", title, headings, rows, caption=caption)
